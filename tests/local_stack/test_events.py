"""Samples and bad records, sent to the deployed functions."""

import json

import pytest
from harness.stack import CLUSTER
from harness.support import ROOT, wait_for

pytestmark = pytest.mark.usefixtures("adopted")

SAMPLES = sorted((ROOT / "events").glob("*/*.json"))
ON_THE_BUS = [path for path in SAMPLES if '"detail-type"' in path.read_text() and path.stem != "sweep"]


def function_of(sample):
    return sample.parent.name.title().replace("-", "")


def name(sample):
    return f"{sample.parent.name}/{sample.stem}"


def message(identifier, body):
    return {"eventSource": "aws:sqs", "messageId": identifier, "body": body}


@pytest.mark.parametrize("sample", SAMPLES, ids=name)
def test_each_sample_is_handled_by_its_function(stack, sample):
    assert stack.spotfall.invoke(function_of(sample), json.loads(sample.read_text())) in (
        None,
        {"batchItemFailures": []},
    )
    assert stack.spotfall.take_dead_letters() == []


@pytest.mark.parametrize("sample", ON_THE_BUS, ids=name)
def test_each_bus_sample_matches_a_rule_of_its_function(stack, sample):
    assert stack.spotfall.targets(json.loads(sample.read_text())) == [function_of(sample)]


@pytest.mark.parametrize("route", ["eventbridge", "direct", "sns"])
def test_an_alarm_wakes_a_pass_by_each_route(stack, route):
    def passes():
        return sum(call.action == "autoscaling:DescribeAutoScalingGroups" for call in stack.face.calls)

    # Each alarm is answered within seconds, so the one-minute sweep cannot pass for three of them.
    event = json.loads((ROOT / f"events/pending-pods/alarm-{route}.json").read_text())
    for _ in range(3):
        before = passes()
        if route == "sns":
            stack.spotfall.clients["sns"].publish(
                TopicArn=stack.spotfall.outputs["AlarmTopicArn"], Message=event["Records"][0]["Sns"]["Message"]
            )
        elif route == "direct":
            stack.spotfall.invoke("PendingPods", event)
        else:
            stack.spotfall.publish(event)
        wait_for("pass", lambda before=before: passes() > before, 10)


def test_a_malformed_message_on_the_real_queue_goes_to_the_dead_letter_queue(stack):
    stack.spotfall.clients["sqs"].send_message(QueueUrl=stack.spotfall.ids["ReconcileQueue"], MessageBody="{not json")
    [letter] = wait_for("dead letter", stack.spotfall.take_dead_letters, 20)
    assert "not a wake-up" in letter["cause"]
    assert json.loads(letter["record"])["body"] == "{not json"


def test_a_malformed_stream_record_does_not_hold_up_its_batch(stack):
    def record(number, keys):
        return {"eventSource": "aws:dynamodb", "dynamodb": {"Keys": keys, "SequenceNumber": number}}

    batch = [record("1", {"id": {"N": "7"}}), record("2", {"cluster_name": {"S": "long-gone"}})]
    assert stack.spotfall.invoke("SpecChange", {"Records": batch}) == {"batchItemFailures": []}
    assert stack.spotfall.status("long-gone", "spec")["state"] == "deleted"
    assert len(stack.spotfall.take_dead_letters()) == 1


def test_only_the_failing_clusters_messages_are_reported(stack):
    stack.spotfall.state.put_item(
        Item={"cluster_name": "from-the-future", "item": "accepted", "revision": "1", "format": 99}
    )
    batch = [message(cluster, json.dumps({"cluster_name": cluster})) for cluster in ("from-the-future", CLUSTER)]
    assert stack.spotfall.invoke("Reconcile", {"Records": batch}) == {
        "batchItemFailures": [{"itemIdentifier": "from-the-future"}]
    }


def test_no_outside_sample_fails_a_function_or_changes_the_fleet(stack, outside_data):
    samples = sorted(outside_data.glob("events/*/*.json"))
    assert samples
    before = len(stack.face.calls)
    for sample in samples:
        for function in stack.spotfall.functions:
            assert stack.spotfall.invoke(function, json.loads(sample.read_text())) in (
                None,
                {"batchItemFailures": []},
            ), sample
    assert [
        call.action
        for call in stack.face.calls[before:]
        if ":Describe" not in call.action and ":List" not in call.action
    ] == []
    stack.spotfall.take_dead_letters()
