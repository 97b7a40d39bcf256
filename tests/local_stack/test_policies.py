"""The deployed roles' conditions, judged by ministack's policy evaluator. AWS's own has not seen them."""

import json
from datetime import UTC, datetime

import pytest
from harness.support import (
    ACCOUNT,
    REGION,
    ROOT,
    assert_lints,
    example,
    on_node_groups,
    wait_for,
    wait_to_see,
    workload,
)
from ministack.core.iam_evaluator import EvalContext, evaluate, parse_policy_document

CLUSTER = f"arn:aws:eks:{REGION}:{ACCOUNT}:cluster/any"
NODE_GROUP = f"arn:aws:eks:{REGION}:{ACCOUNT}:nodegroup/any/spotfall-any/1"
SCALING_GROUP = f"arn:aws:autoscaling:{REGION}:{ACCOUNT}:autoScalingGroup:1:autoScalingGroupName/any"
ADMIN = f"arn:aws:iam::{ACCOUNT}:role/platform"
INSTANCE = f"arn:aws:ec2:{REGION}:{ACCOUNT}:instance/i-1"
LAUNCH_TEMPLATE = f"arn:aws:ec2:{REGION}:{ACCOUNT}:launch-template/lt-1"

LOGS = {"Lambda writes the logs": "logs:CreateLogStream logs:PutLogEvents"}
POLLING = {"Lambda polls the queue": "sqs:ReceiveMessage sqs:DeleteMessage sqs:GetQueueAttributes"}
IN_A_VPC = {
    "Lambda joins the VPC": "ec2:CreateNetworkInterface ec2:DeleteNetworkInterface ec2:DescribeNetworkInterfaces",
    "The same": "ec2:AssignPrivateIpAddresses ec2:UnassignPrivateIpAddresses ec2:DescribeSubnets",
    "AWS's policy for that has it too": "logs:CreateLogGroup",
}
# For each function, why it holds the actions that no run here shows as a call.
UNSEEN = {
    "SpecChange": {
        **LOGS,
        "Lambda finds the stream": "dynamodb:DescribeStream dynamodb:ListStreams",
        "Lambda polls it": "dynamodb:GetRecords dynamodb:GetShardIterator",
    },
    "Interruption": {**LOGS, **POLLING},
    "PendingPods": LOGS,
    "PodWatch": {**LOGS, **IN_A_VPC},
    "Reconcile": {
        **LOGS,
        **IN_A_VPC,
        **POLLING,
        "Lowering a pool that has busy nodes": "autoscaling:SetInstanceProtection",
        "The same, if protection does not hold": "autoscaling:SuspendProcesses autoscaling:ResumeProcesses",
        "Called for a spec's alarms, in CBOR, where ministack names no action": "cloudwatch:DescribeAlarms",
        "A cluster has zonal shift enabled, as in test_controls.py": "arc-zonal-shift:GetManagedResource",
        "A fleet's node that goes before its cluster does": "ec2:TerminateInstances",
        "CreateFleet checks them": "ec2:RunInstances ec2:CreateTags iam:PassRole",
        "An account's first Spot request": "iam:CreateServiceLinkedRole",
        "EBS uses a key of the user's as the caller": "kms:CreateGrant kms:Decrypt kms:DescribeKey "
        "kms:GenerateDataKeyWithoutPlaintext kms:ReEncryptFrom kms:ReEncryptTo",
    },
    "Provision": {
        **LOGS,
        **IN_A_VPC,
        **POLLING,
        "Someone has changed the groups of reconcile's access entry": "eks:UpdateAccessEntry",
        "Turning Capacity Rebalancing off in a pool that has nodes": "autoscaling:SetInstanceProtection",
        "What spec-change cached of instance types is a day old": "ec2:DescribeInstanceTypes",
        "Handing a role to EKS or CloudFormation": "iam:PassRole",
        "CloudFormation checks them for a stack's tags": "cloudformation:TagResource cloudformation:UntagResource",
        "The rollback of a foundation's update has failed": "cloudformation:ContinueUpdateRollback",
        "An account's first cluster and first node group": "iam:CreateServiceLinkedRole",
        "CreateNodegroup checks them": "ec2:RunInstances ec2:CreateTags iam:GetRole iam:ListAttachedRolePolicies",
        "EKS reads the template as the caller": "ec2:DescribeLaunchTemplateVersions ec2:DescribeKeyPairs",
        "EKS reads the network as the caller": "ec2:DescribeRouteTables ec2:DescribeSecurityGroups ec2:DescribeVpcs",
        "EKS checks them on an encrypted CreateCluster": "kms:DescribeKey kms:CreateGrant",
        "Creating an add-on with Pod Identity": "eks:CreatePodIdentityAssociation",
        "Changing one": "eks:UpdatePodIdentityAssociation eks:DeletePodIdentityAssociation",
    },
}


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
        ("Provision", "autoscaling:UpdateAutoScalingGroup", SCALING_GROUP),
        ("Provision", "autoscaling:SetInstanceProtection", SCALING_GROUP),
        ("Reconcile", "autoscaling:SetDesiredCapacity", SCALING_GROUP),
        ("Reconcile", "autoscaling:TerminateInstanceInAutoScalingGroup", SCALING_GROUP),
        ("Reconcile", "ec2:TerminateInstances", INSTANCE),
        ("Reconcile", "ec2:CreateFleet", LAUNCH_TEMPLATE),
        ("Reconcile", "ec2:RunInstances", LAUNCH_TEMPLATE),
        ("Reconcile", "ec2:RunInstances", f"arn:aws:ec2:{REGION}::snapshot/snap-1"),
        ("Provision", "ec2:TerminateInstances", INSTANCE),
    ],
)
def test_a_change_needs_this_deployments_tag(adopted, function, action, resource):
    assert allows(adopted, function, action, resource, managed_by="spotfall")
    assert not allows(adopted, function, action, resource, managed_by="another")
    assert not allows(adopted, function, action, resource, managed_by=None)


@pytest.mark.parametrize(
    "action", ["eks:DeleteCluster", "eks:UpdateClusterConfig", "eks:UpdateClusterVersion", "eks:CreateAddon"]
)
def test_an_adopted_cluster_cannot_be_changed_or_deleted(adopted, action):
    assert not allows(adopted, "Provision", action, CLUSTER, managed_by="spotfall")


def test_provision_cannot_let_another_role_into_an_adopted_cluster(adopted):
    assert not allows(
        adopted, "Provision", "eks:CreateAccessEntry", CLUSTER, "spotfall", f"arn:aws:iam::{ACCOUNT}:role/other"
    )


def test_the_foundation_that_was_really_created_passes_cfn_lint(adopted, tmp_path):
    assert_lints(adopted.foundation(), tmp_path)


def boundary(stack):
    version = stack.spotfall.clients["iam"].get_policy_version(PolicyArn=stack.spotfall.ids["Boundary"], VersionId="v1")
    return version["PolicyVersion"]["Document"]


@pytest.mark.parametrize(
    ("action", "resource", "kinds"),
    [
        ("ec2:DeleteVolume", "*", "ebs eks"),
        ("ec2:CreateSnapshot", "*", "ebs eks"),
        ("elasticloadbalancing:DeleteLoadBalancer", "*", "ebs eks"),
        ("ec2:RunInstances", INSTANCE, ""),
        ("iam:PassRole", f"arn:aws:iam::{ACCOUNT}:role/spotfall-auto-1", ""),
        ("iam:PassRole", f"arn:aws:iam::{ACCOUNT}:role/admin", ""),
        ("s3:GetObject", f"arn:aws:s3:::spotfall-{ACCOUNT}-logs-1/a", "ebs eks sa"),
        ("s3:GetObject", "arn:aws:s3:::payroll/a", ""),
        ("secretsmanager:GetSecretValue", f"arn:aws:secretsmanager:{REGION}:{ACCOUNT}:secret:spotfall/a", "ebs eks sa"),
        ("secretsmanager:GetSecretValue", f"arn:aws:secretsmanager:{REGION}:{ACCOUNT}:secret:payroll", ""),
        ("route53:ChangeResourceRecordSets", "arn:aws:route53:::hostedzone/Z1", ""),
    ],
)
def test_the_boundary_gives_a_role_whose_policies_a_spec_chooses_the_least(adopted, action, resource, kinds):
    def is_allowed(kind):
        role = f"arn:aws:iam::{ACCOUNT}:role/spotfall-{kind}-1"
        context = EvalContext(role, "AssumedRole", ACCOUNT, action, resource, REGION)
        context.service_context = {"aws:principalarn": role, "aws:resourceaccount": ACCOUNT}
        return evaluate(context, [parse_policy_document(boundary(adopted))]).decision == "Allow"

    assert list(filter(is_allowed, ["ebs", "eks", "sa"])) == kinds.split()


def test_the_boundary_leaves_room_under_iams_size_limit_for_long_names_and_zones(adopted):
    assert len(json.dumps(boundary(adopted), separators=(",", ":"))) < 6144 - 1500


@pytest.mark.parametrize(
    ("verb", "resource", "allowed"),
    [
        ("list", "pods", True),
        ("patch", "nodes", True),
        ("delete", "nodes", False),
        ("create", "pods", False),
        ("list", "secrets", False),
        ("list", "resourceclaims.resource.k8s.io", True),
        ("patch", "resourceclaims.resource.k8s.io/status", False),
        ("create", "resourceslices.resource.k8s.io", False),
        ("patch", "provisioningrequests.autoscaling.x-k8s.io/status", True),
        ("patch", "provisioningrequests.autoscaling.x-k8s.io", False),
        ("delete", "provisioningrequests.autoscaling.x-k8s.io", False),
    ],
)
def test_reconcile_gets_narrow_rbac(adopted, verb, resource, allowed):
    entry = adopted.authenticator.entries[adopted.spotfall.functions["Reconcile"]["Role"]]
    assert entry["policies"] == []
    # A refusal shows nothing until the API server has taken the role in.
    wait_for("role", lambda: adopted.kubernetes.allows(entry["groups"], verb="list", resource="pods"))
    name, _, subresource = resource.partition("/")
    name, _, group = name.partition(".")
    asked = {"verb": verb, "group": group, "resource": name, "subresource": subresource}
    assert adopted.kubernetes.allows(entry["groups"], **asked) == allowed


def cause_every_call(account):
    """The shortest life of a cluster in which each function does all that it can."""
    request, deployments = account.kubernetes.request, "/apis/apps/v1/namespaces/default/deployments"

    def called(function, action):
        return lambda: action in account.actions_of(function)

    place = {"zone": "us-east-1a", "instance_type": "g5.xlarge", "instances": 1}
    times = {"is_block": False, "starts_at": f"{datetime.now(UTC):%FT%TZ}", "ends_at": None}
    account.fleet("reserve", reservation={"id": "cr-open", **place, **times})
    spec = on_node_groups(example("spec.yaml")) | {"create_cluster": True}
    spec |= {"cpu_launch_mode": "fleet", "cpu_node_min_size": 1, "cpu_node_desired_size": 1}
    spec |= {"pod_watch": True, "interruption_handling": "exclusive", "admin_principal_arns": [ADMIN]}
    groups = spec["gpu_worker_groups"]
    groups["inference"]["scale_down_after"] = "10s"
    groups["reserved"] = {"instance_types": ["g5.xlarge"], "zones": ["us-east-1a"], "placement_group": True}
    groups["reserved"] |= {"capacity_reservation_ids": ["cr-open"], "max_size": 1}
    # The timer might have the provisioner judge the spec before the stream does.
    with account.unprompted():
        account.write(spec)
    account.provisioning_reaches("ready")

    groups["inference"]["labels"] = {"team": "vision"}
    spec |= {"admin_principal_arns": [], "enable_ebs_csi_driver": False, "cluster_endpoint_public_access": True}
    spec |= {"public_access_cidrs": ["203.0.113.0/24"]}
    account.converge(
        spec | {"tags": {"Team": "vision"}, "eks_addons": {"coredns": {"configuration_values": {"replicaCount": 1}}}}
    )

    request("POST", deployments, workload(1))
    wait_to_see(lambda: account.running_on("inference"), ["SPOT"])
    account.take_spot_away()
    wait_to_see(lambda: account.running_on("inference"), ["ON_DEMAND"])
    account.hurry("Reconcile", "failed launch", called("Interruption", "autoscaling:DescribeAutoScalingGroups"))
    account.hurry("Reconcile", "look at its cause", called("Reconcile", "autoscaling:DescribeScalingActivities"))
    recommendation = json.loads((ROOT / "events/interruption/rebalance-recommendation.json").read_text())
    [noticed] = account.noticed()
    account.spotfall.invoke("Interruption", recommendation | {"detail": {"instance-id": noticed}})
    account.end_notices()

    unfit = {"name": "large", "image": "large", "resources": {"requests": {"cpu": 1000}}}
    request("POST", "/api/v1/namespaces/default/pods", {"metadata": {"name": "large"}, "spec": {"containers": [unfit]}})
    request("DELETE", f"{deployments}/inference")
    account.hurry("Reconcile", "removal", called("Reconcile", "autoscaling:TerminateInstanceInAutoScalingGroup"))
    wait_for("word from the watch", called("PodWatch", "sqs:SendMessage"))
    account.spotfall.invoke("PendingPods", json.loads((ROOT / "events/pending-pods/sweep.json").read_text()))

    account.update("kubernetes_version", "1.35")
    account.hurry("Provision", "upgrade", called("Provision", "eks:UpdateClusterVersion"))
    account.update("lifecycle", "destroy")
    account.provisioning_reaches("destroyed", "destroyed")


def test_the_calls_seen_and_the_actions_granted_account_for_each_other(new_account):
    account = new_account("ml-prod")
    cause_every_call(account)
    assert UNSEEN.keys() == account.spotfall.functions.keys()
    faults = {}
    for function, reasons in UNSEEN.items():
        called, allowed = set(account.actions_of(function)), account.spotfall.granted(function)
        explained = {action for actions in reasons.values() for action in actions.split()}
        faults[f"{function} makes calls that its role lacks"] = called - allowed
        faults[f"{function} lacks what AWS needs it to hold"] = explained - allowed
        faults[f"{function} holds actions that nothing explains"] = allowed - called - explained
    assert {fault: actions for fault, actions in faults.items() if actions} == {}
