"""The deployed roles' conditions, judged by ministack's policy evaluator. AWS's own has not seen them."""

import json
import subprocess

import pytest
from harness.support import ACCOUNT, REGION, TOOLS
from ministack.core.iam_evaluator import EvalContext, evaluate, parse_policy_document

CLUSTER = f"arn:aws:eks:{REGION}:{ACCOUNT}:cluster/any"
NODE_GROUP = f"arn:aws:eks:{REGION}:{ACCOUNT}:nodegroup/any/spotfall-any/1"
SCALING_GROUP = f"arn:aws:autoscaling:{REGION}:{ACCOUNT}:autoScalingGroup:1:autoScalingGroupName/any"
INSTANCE = f"arn:aws:ec2:{REGION}:{ACCOUNT}:instance/i-1"


def allows(stack, function, action, resource, managed_by, principal=None):
    role = stack.spotfall.functions[function]["Role"]
    keys = {"aws:resourcetag/spotfall:managed-by": managed_by, "eks:principalarn": principal or role}
    context = EvalContext(role, "AssumedRole", ACCOUNT, action, resource, REGION)
    context.request_tags = {"spotfall:managed-by": "spotfall"}
    context.service_context = {key: value for key, value in keys.items() if value}
    return evaluate(context, list(map(parse_policy_document, stack.spotfall.policies(function)))).decision == "Allow"


@pytest.mark.parametrize(
    ("function", "action", "resource"),
    [
        ("Provision", "eks:CreateNodegroup", CLUSTER),
        ("Provision", "eks:CreateAccessEntry", CLUSTER),
        ("Provision", "eks:TagResource", CLUSTER),
        ("Provision", "eks:DeleteNodegroup", NODE_GROUP),
        ("Reconcile", "autoscaling:SetDesiredCapacity", SCALING_GROUP),
        ("Reconcile", "autoscaling:TerminateInstanceInAutoScalingGroup", SCALING_GROUP),
        ("Reconcile", "ec2:TerminateInstances", INSTANCE),
    ],
)
def test_a_change_needs_this_deployments_tag(stack, function, action, resource):
    assert allows(stack, function, action, resource, managed_by="spotfall")
    assert not allows(stack, function, action, resource, managed_by="another")
    assert not allows(stack, function, action, resource, managed_by=None)


def test_provision_cannot_let_another_role_into_a_cluster(stack):
    assert not allows(
        stack, "Provision", "eks:CreateAccessEntry", CLUSTER, "spotfall", f"arn:aws:iam::{ACCOUNT}:role/other"
    )


def test_the_foundation_that_was_really_created_passes_cfn_lint(stack, adopted, tmp_path):
    stacks = stack.spotfall.clients["cloudformation"]
    [name] = [
        found["StackName"] for found in stacks.describe_stacks()["Stacks"] if "-foundation-" in found["StackName"]
    ]
    template = tmp_path / "foundation.json"
    template.write_text(json.dumps(stacks.get_template(StackName=name)["TemplateBody"]))
    linted = subprocess.run([TOOLS / "build/bin/cfn-lint", template], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout
