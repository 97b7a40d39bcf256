"""Starts ministack with what its CloudFormation lacks, and a record of the actions that it authorises."""

import gc
import json
import os
import uuid

from ministack.app import main
from ministack.core import iam_actions, iam_evaluator
from ministack.services.cloudformation import _stacks, changesets, engine, handlers, provisioners, stacks
from ministack.services.cloudformation.provisioners import _RESOURCE_HANDLERS

# Nothing stands behind these. cfn-lint checks their properties, and tests read them from the template.
PLACEHOLDERS = [
    *(f"AWS::EC2::{kind}" for kind in ("EIP", "NatGateway", "SecurityGroupIngress", "SecurityGroupEgress")),
    "AWS::EKS::PodIdentityAssociation",
    "AWS::IAM::OIDCProvider",
]


def placeholder(_logical_id, _properties, _stack_name):
    identifier = uuid.uuid4().hex
    return identifier, {"AllocationId": identifier}


def virtual_cluster(logical_id, properties, stack_name):
    """A placeholder too, which a test can have EMR refuse by its namespace's name."""
    if properties["ContainerProvider"]["Info"]["EksInfo"]["Namespace"] == "closed-to-emr":
        raise ValueError("Unauthorized to perform read namespace")
    return placeholder(logical_id, properties, stack_name)


def with_written_attributes(context_of):
    """ministack's `dynamodb:Attributes` has only the attributes that a read names."""

    def context(body):
        item = json.loads(body or "{}").get("Item")
        return context_of(body) | ({"dynamodb:Attributes": list(item)} if item else {})

    return context


def without_metric_math(alarm):
    """ministack refuses it, so such an alarm is made on its first metric alone."""
    first = next((each["MetricStat"]["Metric"] for each in alarm.get("Metrics", []) if "MetricStat" in each), {})
    return {**alarm, "Metrics": None, **first}


def with_joins(evaluate):
    """In a condition, ministack leaves `Fn::Join` as it is, so that no list parameter would ever be empty."""

    def joined(value, parameters):
        match value:
            case {"Fn::Join": [separator, {"Ref": name}]}:
                return separator.join(parameters[name]["Value"].split(","))
            case dict():
                return {key: joined(each, parameters) for key, each in value.items()}
            case list():
                return [joined(each, parameters) for each in value]
        return value

    def evaluate_joined(template, parameters):
        return evaluate({"Conditions": joined(template.get("Conditions", {}), parameters)}, parameters)

    return evaluate_joined


def keeping_attributes(update):
    """In a nested stack, ministack forgets the attributes of a resource that an update leaves as it is."""

    def update_and_keep(kind, physical_id, old, new, stack, logical_id=None, old_attrs=None):
        before = _stacks.get(stack, {}).get("_resources", {}).get(logical_id, {})
        return update(kind, physical_id, old, new, stack, logical_id, old_attrs or before.get("Attributes"))

    return update_and_keep


def recording(enforce):
    def record_and_enforce(access_key, action, *arguments, **options):
        with open(os.environ["ACTIONS_SEEN"], "a") as seen:
            print(access_key, action, file=seen)
        return enforce(access_key, action, *arguments, **options)

    return record_and_enforce


if __name__ == "__main__":
    gc.set_threshold(50_000)
    for kind in PLACEHOLDERS:
        _RESOURCE_HANDLERS[kind] = {"create": placeholder, "delete": lambda *_: None}
    _RESOURCE_HANDLERS["AWS::EMRContainers::VirtualCluster"] = {"create": virtual_cluster, "delete": lambda *_: None}
    alarms = _RESOURCE_HANDLERS["AWS::CloudWatch::Alarm"]
    create, update = alarms["create"], alarms["update"]
    alarms["create"] = lambda name, alarm, stack: create(name, without_metric_math(alarm), stack)
    alarms["update"] = lambda name, old, new, *rest, **more: update(name, old, without_metric_math(new), *rest, **more)
    for module in (changesets, engine, handlers, stacks):
        module._evaluate_conditions = with_joins(module._evaluate_conditions)
    provisioners._update_resource = keeping_attributes(provisioners._update_resource)
    iam_actions.dynamodb_service_context = with_written_attributes(iam_actions.dynamodb_service_context)
    iam_evaluator.enforce = recording(iam_evaluator.enforce)
    main()
