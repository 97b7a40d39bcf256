"""One cluster's life on the local stack. Each test starts where the one before it ended."""

import json

import pytest
from harness.stack import CLUSTER, ZONES
from harness.support import ACCOUNT, example, wait_for

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
ZERO_BUDGET = {
    "metadata": {"name": "none"},
    "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "inference"}}},
}
CAP = 3


def spec(group=(), **changes):
    document = {**example("spec.yaml"), "gpu_policy_max_total": CAP, **changes}
    document["gpu_worker_groups"]["inference"].update(return_after="10s", scale_down_after="10s", **dict(group))
    return document


def waits(stack, kind):
    return [wait for wait in stack.status("capacity").get("waits", []) if wait["reason"]["kind"] == kind]


def our_instances(stack):
    return [instance for instance in stack.fleet("running") if instance["tags"]]


def test_a_bad_spec_is_refused_with_the_field_and_the_cause(stack):
    stack.spotfall.specs.put_item(Item=spec({"max_sise": 4}))
    status = wait_for("verdict", lambda: stack.status("spec"))
    assert status["state"] == "refused"
    assert status["errors"] == [
        {"path": "gpu_worker_groups.inference.max_sise", "message": "unknown key; did you mean max_size?"}
    ]
    assert {call.action for call in stack.face.calls} == {"ec2:DescribeInstanceTypes"}


def test_adoption_waits_for_the_owners_tag_and_for_access_entries(stack):
    stack.spotfall.specs.put_item(Item=spec())
    assert "aws eks tag-resource" in stack.provisioning_reaches("blocked", "not_tagged")["message"]
    stack.consent()
    stack.wake("ProvisionQueue")
    assert "API_AND_CONFIG_MAP" in stack.provisioning_reaches("blocked", "no_access_entries")["message"]
    assert {call.action for call in stack.face.calls} == {"ec2:DescribeInstanceTypes", "eks:DescribeCluster"}


def test_pools_are_built_empty_and_hardened(stack):
    stack.change_cluster(takes_access_entries=True)
    stack.wake("ProvisionQueue")
    assert list(stack.provisioning_reaches("ready")["pools"].values()) == ["usable"] * 2 * len(ZONES)

    for request in stack.calls("eks:CreateNodegroup"):
        assert request["scalingConfig"]["desiredSize"] == 0
        assert request["amiType"] == "AL2023_x86_64_NVIDIA"
        assert stack.spotfall.clients["iam"].get_role(RoleName=request["nodeRole"].split("/")[-1])
    templates = [request["LaunchTemplateData"] for request in stack.calls("ec2:CreateLaunchTemplate")]
    assert len(templates) == len(stack.calls("eks:CreateNodegroup")) == 2 * len(ZONES)
    for data in templates:
        assert data["MetadataOptions"] == {
            "HttpEndpoint": "enabled",
            "HttpTokens": "required",
            "HttpPutResponseHopLimit": 1,
        }
        assert data["BlockDeviceMappings"][0]["Ebs"]["Encrypted"]
    assert not any("cluster-autoscaler" in key for group in stack.fleet.scaling_groups() for key in group["tags"])
    assert stack.fleet("running") == []


@pytest.mark.parametrize(
    ("verb", "resource", "allowed"),
    [
        ("list", "pods", True),
        ("patch", "nodes", True),
        ("delete", "nodes", False),
        ("create", "pods", False),
        ("list", "secrets", False),
    ],
)
def test_reconcile_gets_narrow_rbac(stack, verb, resource, allowed):
    entry = stack.authenticator.entries[stack.spotfall.functions["Reconcile"]["Role"]]
    assert entry["policies"] == []
    review = {
        "spec": {
            "user": "reconcile",
            "groups": entry["groups"],
            "resourceAttributes": {"verb": verb, "resource": resource},
        }
    }
    assert (
        stack.kubernetes.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
            "allowed"
        ]
        == allowed
    )


def test_a_gpu_deployment_runs_on_spot(stack):
    stack.kubernetes.request("POST", DEPLOYMENTS, example("workload.yaml"))
    wait_for("pods on Spot", lambda: stack.running_on("inference") == ["SPOT"] * 2, 120)
    assert len(our_instances(stack)) == 2
    assert stack.authenticator.admitted == {
        stack.spotfall.functions[name]["Role"] for name in ("Provision", "Reconcile")
    }


def test_a_notice_with_spot_empty_moves_it_to_on_demand(stack):
    doomed = {f"node-{instance['id']}" for instance in our_instances(stack)}
    stack.set_spot(0)

    def cordoned():
        return {
            node["metadata"]["name"]
            for node in stack.kubernetes.items("/api/v1/nodes")
            if node["spec"].get("unschedulable")
        }

    wait_for("cordons", lambda: cordoned() == doomed, 15)
    wait_for("pods On-Demand", lambda: stack.running_on("inference") == ["ON_DEMAND"] * 2, 120)
    wait_for(
        "end of the Spot nodes", lambda: [each["capacity_type"] for each in our_instances(stack)] == ["ON_DEMAND"] * 2
    )


def test_pods_above_the_cap_wait_and_say_why(stack):
    stack.kubernetes.request("PATCH", f"{DEPLOYMENTS}/inference", {"spec": {"replicas": CAP + 2}})
    wait_for("pods up to the cap", lambda: stack.running_on("inference") == ["ON_DEMAND"] * CAP, 180)
    [wait] = wait_for("reason", lambda: waits(stack, "at_limit"))
    assert wait["subject"]["count"] == 2
    assert wait["reason"]["limit"] == {"kind": "total_cap", "cap": CAP, "charged": CAP}
    assert stack.peak_gpus == CAP


def test_kubectl_describe_would_show_why(stack):
    def told(kind):
        events = stack.kubernetes.items(f"/api/v1/events?fieldSelector=source%3Dspotfall,involvedObject.kind%3D{kind}")
        return {event["reason"]: event for event in events}

    event = wait_for("event on a pod", lambda: told("Pod").get("AtLimit"))
    pod = stack.kubernetes.request("GET", f"/api/v1/namespaces/default/pods/{event['involvedObject']['name']}")
    assert (event["involvedObject"]["uid"], event["type"]) == (pod["metadata"]["uid"], "Warning")
    assert f"its cap of {CAP}" in event["message"]
    assert "Spot notice" in told("Node")["Evacuate"]["message"]


def test_it_moves_back_when_spot_returns_and_a_budget_allows(stack):
    def blocked_by(kind):
        return any(wait["reason"]["blocker"]["kind"] == kind for wait in waits(stack, "cannot_move"))

    stack.set_spot(100)
    wait_for("word that the cap leaves no room for a replacement", lambda: blocked_by("no_room"), 120)
    stack.kubernetes.request("POST", BUDGETS, ZERO_BUDGET)
    stack.spotfall.specs.update_item(
        Key={"cluster_name": CLUSTER},
        UpdateExpression="SET gpu_policy_surge = :one",
        ExpressionAttributeValues={":one": 1},
    )
    wait_for("word that the budget is in the way", lambda: blocked_by("budget"), 120)
    assert stack.running_on("inference") == ["ON_DEMAND"] * CAP

    stack.kubernetes.request("DELETE", f"{BUDGETS}/none")
    stack.wake("ReconcileQueue")
    wait_for("pods back on Spot", lambda: stack.running_on("inference") == ["SPOT"] * CAP, 300)
    wait_for("end of the stand-ins", lambda: [each["capacity_type"] for each in our_instances(stack)] == ["SPOT"] * CAP)
    assert stack.peak_gpus == CAP + 1


def test_deleting_it_leaves_no_nodes(stack):
    stack.kubernetes.request("DELETE", f"{DEPLOYMENTS}/inference")
    # No alarm fires for this, so it is the schedule that finds it.
    wait_for("empty cluster", lambda: not stack.fleet("running") and not stack.kubernetes.items("/api/v1/nodes"), 180)
    assert {group["desired"] for group in stack.fleet.scaling_groups()} == {0}
    decisions = {
        decision["kind"] for entry in stack.spotfall.items(CLUSTER, "history#") for decision in entry["decisions"]
    }
    assert decisions >= {"launch", "evacuate", "withdraw", "limit_reached", "drain", "terminate"}


def test_an_alarm_keeps_a_node_warm_while_it_fires(stack):
    cloudwatch = stack.spotfall.clients["cloudwatch"]
    metric = {"Namespace": "Jobs", "MetricName": "Depth", "Statistic": "Maximum", "Period": 60, "EvaluationPeriods": 1}
    cloudwatch.put_metric_alarm(AlarmName="deep", Threshold=9, ComparisonOperator="GreaterThanThreshold", **metric)
    cloudwatch.set_alarm_state(AlarmName="deep", StateValue="ALARM", StateReason="a test")
    stack.spotfall.specs.put_item(Item=spec(alarms={"deep": {"keep_warm": {"inference": 1}}}))
    wait_for("warm node", lambda: len(our_instances(stack)) == 1)
    cloudwatch.set_alarm_state(AlarmName="deep", StateValue="OK", StateReason="a test")
    wait_for("empty cluster", lambda: not stack.fleet("running"), 180)


def test_pod_watch_asks_for_a_node_within_seconds_with_no_alarm(stack):
    stack.spotfall.specs.put_item(Item=spec(pod_watch=True, interruption_handling="exclusive"))
    role = stack.spotfall.functions["PodWatch"]["Role"]
    wait_for("watch", lambda: role in stack.authenticator.admitted, 150)
    workload = example("workload.yaml")
    workload["spec"]["replicas"] = 0
    # So long that SIGTERM is due at once when a notice comes, which the next test needs.
    workload["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 120
    stack.alarm_works = False
    try:
        # Three in a row, each once the passes for the last have died down, so that the sweep cannot pass for them.
        stack.kubernetes.request("POST", DEPLOYMENTS, workload)
        for replicas in range(1, CAP + 1):
            stack.kubernetes.request("PATCH", f"{DEPLOYMENTS}/inference", {"spec": {"replicas": replicas}})
            wait_for("request", lambda wanted=replicas: stack.charged_gpus() == wanted, 10)
            wait_for("pod", lambda wanted=replicas: len(stack.running_on("inference")) == wanted)
    finally:
        stack.alarm_works = True
    assert not any(group["rebalances"] for group in stack.fleet.scaling_groups())


def test_a_pod_under_a_zero_budget_is_deleted_before_its_instance_ends(stack):
    stack.kubernetes.request("POST", BUDGETS, ZERO_BUDGET)
    stack.set_spot(0)

    def signalled():
        entries = stack.spotfall.items(CLUSTER, "history#")
        return [entry for entry in entries if any(each["kind"] == "signal" for each in entry["decisions"])]

    assert wait_for("deletion", signalled, 120)[0]["failures"] == []
    wait_for("pods On-Demand", lambda: stack.running_on("inference") == ["ON_DEMAND"] * CAP, 120)
    for path in (f"{BUDGETS}/none", f"{DEPLOYMENTS}/inference"):
        stack.kubernetes.request("DELETE", path)
    stack.set_spot(100)
    wait_for("empty cluster", lambda: not stack.fleet("running"), 240)


def test_a_changed_spec_relabels_pools_and_adds_a_cpu_group(stack):
    changes = {"labels": {"team": "vision"}, "taints": [{"key": "team", "effect": "NoSchedule"}]}
    stack.spotfall.specs.put_item(
        Item=spec(changes, cpu_node_instance_types={"m5.xlarge"}, cpu_node_min_size=0, cpu_node_desired_size=0)
    )
    wait_for(
        "CPU pools", lambda: list(stack.status("provisioning")["pools"].values()) == ["usable"] * 3 * len(ZONES), 120
    )
    stack.provisioning_reaches("ready")
    for group in stack.fleet("node_groups").values():
        if group["tags"]["spotfall:group"] == "inference":
            assert group["labels"]["team"] == "vision"
            assert group["taints"] == [{"key": "team", "value": "", "effect": "NO_SCHEDULE"}]

    container = {"name": "web", "image": "web", "resources": {"requests": {"cpu": "1"}}}
    template = {"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}}
    web = {
        "metadata": {"name": "web"},
        "spec": {"replicas": 5, "selector": {"matchLabels": {"app": "web"}}, "template": template},
    }
    stack.kubernetes.request("POST", DEPLOYMENTS, web)
    wait_for("CPU pods", lambda: len(stack.running_on("web")) == 5, 120)
    assert [each["instance_type"] for each in our_instances(stack)] == ["m5.xlarge"] * 2


def test_someone_elses_instance_is_never_touched(stack):
    stack.fleet("create_template", template={"name": "theirs", "disk_gib": 20, "tags": {}})
    theirs = {
        "name": "spotfall-lookalike",
        "capacity_type": "SPOT",
        "instance_types": ["g5.xlarge"],
        "subnets": ["subnet-00000001"],
    }
    rest = {
        "labels": {},
        "taints": [],
        "tags": {},
        "ami_type": "",
        "max_size": 1,
        "node_role": f"arn:aws:iam::{ACCOUNT}:role/x",
    }
    stack.fleet("create_node_group", group={**theirs, **rest, "launch_template": "theirs"})
    scaling_group = stack.fleet("node_groups")[theirs["name"]]["scaling_group"]
    stack.fleet("change", group=scaling_group, change={"call": "set_desired", "desired": 1})
    [instance] = [each["id"] for each in stack.fleet("running") if not each["tags"]]
    node = f"/api/v1/nodes/node-{instance}"
    wait_for("their node", lambda: "spec" in stack.kubernetes.request("GET", node, missing_ok=True))

    stack.set_spot(0)
    wait_for(
        "look-up of its owner",
        lambda: any(instance in json.dumps(call) for call in stack.calls("ec2:DescribeInstances")),
    )
    for function in ("Provision", "Reconcile"):
        record = {"eventSource": "aws:sqs", "messageId": "1", "body": json.dumps({"cluster_name": CLUSTER})}
        assert stack.spotfall.invoke(function, {"Records": [record]}) == {"batchItemFailures": []}
    assert not stack.kubernetes.request("GET", node)["spec"].get("unschedulable")
    assert stack.spotfall.items(CLUSTER, f"notice#{instance}") == []
    writes = json.dumps([call.parameters for call in stack.face.calls if ":Describe" not in call.action])
    assert instance not in writes
    assert theirs["name"] not in writes


def test_destroy_takes_spotfall_out_and_leaves_the_cluster(stack):
    stack.spotfall.specs.put_item(Item=spec(lifecycle="destroy"))
    stack.provisioning_reaches("destroyed", "destroyed")
    assert (list(stack.fleet("node_groups")), list(stack.fleet("templates"))) == (["spotfall-lookalike"], ["theirs"])
    assert stack.fleet("cluster", name=CLUSTER)["status"] == "ACTIVE"
    assert stack.authenticator.entries == {}
    assert stack.kubernetes.items("/apis/apps/v1/daemonsets") == []
    assert "spotfall" not in json.dumps(stack.kubernetes.items("/apis/rbac.authorization.k8s.io/v1/clusterroles"))
    assert stack.spotfall.take_dead_letters() == []
