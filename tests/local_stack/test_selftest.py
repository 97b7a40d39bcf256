"""`spotfall selftest`, against the deployed functions and models of Fault Injection Service and CloudWatch.

Each run is dear, so it breaks all the behaviours that do not hide each other. The tests play the passing of time: they
move a stored time up where the command would wait minutes for it.
"""

import contextlib
import json
import re
import signal
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from harness.cloudwatch import CloudWatch
from harness.deployment import create_stack
from harness.ec2_face import tag_map
from harness.fleet import BEHAVIOUR, Refused
from harness.gpus import A10G, Gpus
from harness.launches import tagged
from harness.processes import process, run
from harness.runtime import wake_ups
from harness.stack import CLUSTER, ZONES, local_stack, session_of
from harness.support import ACCOUNT, BIN, PATIENCE, REGION, ROOT, serve, wait_for, wait_to_see
from ministack.core.iam_evaluator import EvalContext, evaluate, parse_policy_document

NAME = "spotfall-selftest"
NEURON = "aws.amazon.com/neuron"
PODS = "/api/v1/namespaces/default/pods"
QUICK = BEHAVIOUR | {"boot": "1s", "driver_start": "0s", "notice": "1h"}
QUICK |= {"node_group_change": "0s", "cluster_change": "0s"}
FLEET = {"launch_mode": "fleet", "zones": ZONES[:1], "max_size": 2}
GROUPS = {
    "inference": FLEET
    | {"instance_types": ["g6.xlarge"], "capacity_type": "ON_DEMAND"}
    | {"ami_family": "bottlerocket", "instance_store_raid0": True},
    "batch": {"instance_types": ["g5.12xlarge"], "zones": ZONES, "max_size": 1}
    | {"gpu_allocation": "dra", "containerd_disk_size": 100},
    "training": FLEET | {"instance_types": ["p5.4xlarge"], "mig_profile": "1g.10gb", "gpu_time_slices": 2, "efa": True},
    "neuron": FLEET | {"instance_types": ["inf1.6xlarge"], "capacity_reservation_ids": ["cr-a", "cr-ablock"]},
    "unsuited": FLEET
    | {"instance_types": ["g5.xlarge"], "capacity_reservation_ids": ["cr-b", "cr-bblock"], "reservations_only": True},
}
SPEC = {
    "cluster_name": CLUSTER,
    "auto_mode": True,
    "enable_ebs_csi_driver": True,
    "emr_on_eks": {"namespace": "spark"},
    "gpu_worker_groups": GROUPS,
}
OF_FLEETS = {"fleet_user_data", "image_owner", "listing_delay"}
OF_NODE_GROUPS = {
    "detach",
    "scale_in_protection",
    "capacity_rebalancing",
    "auto_scaling_launch",
    "auto_scaling_refusal",
}
BROKEN = set()


def breaks(*rows):
    """Gives a test the rows that must fail, and no other may."""
    BROKEN.update(rows)
    return pytest.mark.parametrize("rows", [set(rows)], ids=["+".join(rows)])


def reserve(stack, group):
    now = datetime.now(UTC)
    for name in group.get("capacity_reservation_ids", []):
        place = {"zone": ZONES[0], "instance_type": group["instance_types"][0], "instances": 1}
        end = f"{now + timedelta(days=1):%FT%TZ}" if name.endswith("block") else None
        times = {"is_block": bool(end), "starts_at": f"{now:%FT%TZ}", "ends_at": end}
        stack.fleet("reserve", reservation={"id": name, **place, **times})


def add_pod(stack, name, group, device="nvidia.com/gpu", count=1):
    container = {"name": "main", "image": "main", "resources": {"limits": {device: count}}}
    spec = {"nodeSelector": {"gpu-group": group}, "containers": [container]}
    stack.kubernetes.request("POST", PODS, {"metadata": {"name": name, "labels": {"app": "own"}}, "spec": spec})


@pytest.fixture(scope="module")
def running(tmp_path_factory, zipped):
    """A created cluster that uses all that the selftest checks, with three pods of the user's and none on Spot."""
    folder, parameters = tmp_path_factory.mktemp("selftest"), ["CreateNetwork=true", "AllowAutoMode=true"]
    with local_stack(folder, CLUSTER, [*ZONES, "us-east-1c"], *parameters, source=zipped, deploy=create_stack) as stack:
        stack.use_the_deployments_network()
        stack.fleet("behave", behaviour=QUICK)
        stack.add_auto_mode_node()
        for group in GROUPS.values():
            reserve(stack, group)
        stack.converge(SPEC)
        stack.change_cluster(zonal_shift=True)
        add_pod(stack, "inference", "inference")
        for name in ("reserved", "in-a-block"):
            add_pod(stack, name, "neuron", NEURON, 4)
        stack.hurry("Provision", "zonal shift", lambda: item(stack, "inventory").get("zonal_shift_arn"))
        stack.hurry("Reconcile", "the user's pods", lambda: len(stack.running_on("own")) == 3)

        def may_interrupt(role, arn, tags):
            found = stack.spotfall.clients["iam"].get_role_policy(RoleName=role.split("/")[-1], PolicyName="selftest")
            context = EvalContext(role, "AssumedRole", ACCOUNT, "ec2:SendSpotInstanceInterruptions", arn, REGION)
            context.service_context = tagged(tags)
            return evaluate(context, [parse_policy_document(found["PolicyDocument"])]).decision == "Allow"

        stack.face.services["fis"].may_interrupt = may_interrupt
        yield stack


@pytest.fixture
def stack(running):
    """After each test, all is as it was before: in AWS, in Kubernetes and in both tables."""
    running.fleet("behave", behaviour=QUICK)
    running.set_spot(100)
    before = everything(running)
    yield running
    assert not running.face.faults, running.face.faults.pop()
    wait_to_see(lambda: everything(running), before)


@pytest.fixture
def cloudwatch(stack):
    return CloudWatch(stack.spotfall.clients["cloudwatch"])


def everything(stack):
    def uids(path):
        return {each["metadata"]["name"]: each["metadata"]["uid"] for each in stack.kubernetes.items(path)}

    paths = [f"/api/v1/{kind}" for kind in ("nodes", "pods", "persistentvolumes", "persistentvolumeclaims")]
    paths += [f"/apis/apps/v1/{kind}" for kind in ("deployments", "daemonsets")]
    paths += ["/apis/storage.k8s.io/v1/storageclasses", "/apis/resource.k8s.io/v1/resourceclaimtemplates"]
    return {
        "instances": [each["id"] for each in stack.fleet("running")],
        "node groups": sorted(stack.fleet("node_groups")),
        "launch templates": sorted(stack.fleet("templates")),
        "placement groups": sorted(stack.fleet("placement_groups")),
        "experiment templates": sorted(stack.face.services["fis"].templates),
        "kubernetes": list(map(uids, paths)),
        "row": stack.spotfall.specs.get_item(Key={"cluster_name": CLUSTER})["Item"],
        "items": stack.spotfall.items(CLUSTER, "selftest"),
    }


def item(stack, name):
    return stack.spotfall.state.get_item(Key={"cluster_name": CLUSTER, "item": name}).get("Item", {})


def seen(stack):
    return item(stack, "selftest#seen")


def pools_with(stack, key):
    return [name for name, pool in item(stack, "memory")["memory"]["pools"].items() if pool.get(key)]


def move_up(stack, name, path, minutes=0, key=None):
    """Sets a stored time to this long ago. In the path, `#key` stands for `key`, and `#at` for the reserved word."""
    time = datetime.now(UTC) - timedelta(minutes=minutes)
    names = {alias: word for alias, word in {"#key": key, "#at": "at"}.items() if alias in path}
    stack.spotfall.state.update_item(
        Key={"cluster_name": CLUSTER, "item": name},
        UpdateExpression=f"SET {path} = :time, revision = :revision",
        ExpressionAttributeValues={":time": f"{time:%FT%TZ}", ":revision": uuid.uuid4().hex},
        **({"ExpressionAttributeNames": names} if names else {}),
    )


def keys_with_the_manuals_condition(stack, is_for_the_selftest):
    """Of a user who may do anything but write to a table, and has the statement in docs/security.md for that."""
    manual = (ROOT / "docs/security.md").read_text()
    [statement] = [json.loads(each) for each in re.findall(r"```json(.*?)```", manual, re.S) if "Attributes" in each]
    statement["Resource"] = stack.spotfall.state.table_arn
    if is_for_the_selftest:
        listed = re.search(r"For \[the selftest\]\S+ list (.*?) in place of `controls`", manual, re.S)[1]
        attributes = statement["Condition"]["ForAllValues:StringEquals"]["dynamodb:Attributes"]
        attributes.remove("controls")
        attributes += re.findall(r"`(\w+)`", listed)
    policy = {"Statement": [{"Effect": "Allow", "NotAction": "dynamodb:PutItem", "Resource": "*"}, statement]}
    iam, user = stack.spotfall.clients["iam"], uuid.uuid4().hex
    iam.create_user(UserName=user)
    iam.put_user_policy(UserName=user, PolicyName="own", PolicyDocument=json.dumps({"Version": "2012-10-17", **policy}))
    key = iam.create_access_key(UserName=user)["AccessKey"]
    return {"AWS_ACCESS_KEY_ID": key["AccessKeyId"], "AWS_SECRET_ACCESS_KEY": key["SecretAccessKey"]}


def refusing(kind, message):
    def refuse(_request):
        raise Refused(kind, message)

    return refuse


def let_notices_run_out(stack):
    stack.end_notices()
    for notice in stack.spotfall.items(CLUSTER, "notice#"):
        stack.spotfall.state.delete_item(Key={"cluster_name": CLUSTER, "item": notice["item"]})


def let_cordons_settle(stack):
    """A drain waits five seconds for the scheduler to see its cordon."""

    def settling():
        drains = item(stack, "memory")["memory"].get("drains", {})
        recently = f"{datetime.now(UTC) - timedelta(seconds=5):%FT%TZ}"
        return [instance for instance, drain in drains.items() if (drain.get("cordon_seen_at") or "") > recently]

    if settling():
        with stack.held("Reconcile"):
            for instance in settling():
                move_up(stack, "memory", "memory.drains.#key.cordon_seen_at", minutes=1, key=instance)


class Command:
    def __init__(self, stack, child, out, errors):
        self.stack, self.child, self.out, self.errors = stack, child, out, errors

    def reaches(self, words, condition=lambda: True):
        def is_there():
            has_ended = self.child.poll() is not None
            said = self.errors.read_text()
            assert words in said or not has_ended, said + self.out.read_text()
            return words in said and condition()

        self.stack.hurry("Reconcile", words, is_there)

    def stops_waiting_for_the_node_to_settle(self):
        with self.stack.held("Reconcile"):
            move_up(self.stack, "selftest#seen", "nodes[0].pod_ready_at", minutes=6)

    def runs_out_of_time(self):
        with self.stack.held("Provision"):
            move_up(self.stack, "selftest", "ends_at")
            self.reaches("Removing what the selftest made")

    def ends(self, code):
        def has_ended():
            let_notices_run_out(self.stack)
            let_cordons_settle(self.stack)
            return self.child.poll() is not None

        self.reaches("Removing what the selftest made")
        self.stack.hurry("Reconcile", "end", has_ended)
        out, errors = self.out.read_text(), self.errors.read_text()
        print(errors, out)
        assert self.child.returncode == code and ACCOUNT not in out + errors
        return out

    def checks(self, code):
        return json.loads(self.ends(code))["checks"]

    def failed(self):
        return {row["check"]: row["message"] for row in self.checks(1) if row["verdict"] == "failed"}


@pytest.fixture
def selftest(stack, cloudwatch, tmp_path):
    with contextlib.ExitStack() as started:
        environment = stack.spotfall.environment | {
            "AWS_ENDPOINT_URL_CLOUDWATCH": started.enter_context(serve(cloudwatch))
        }

        def start(*arguments, **keys):
            out, errors = tmp_path / "out", tmp_path / "errors"
            files = {"stdout": started.enter_context(out.open("w")), "stderr": started.enter_context(errors.open("w"))}
            command = [BIN / "spotfall", "selftest", "--yes", *arguments]
            return Command(stack, started.enter_context(process(command, env=environment | keys, **files)), out, errors)

        yield start


def declined(stack):
    """With no terminal and no --yes."""
    return run([BIN / "spotfall", "selftest"], code=1, timeout=PATIENCE, env=stack.spotfall.environment).stderr


def test_it_says_what_it_would_launch_and_cost_and_asks(stack):
    writes = len(stack.calls("ec2:CreateLaunchTemplate"))
    said = declined(stack)
    assert "one Spot g6.xlarge" in said and "up to $2.28" in said and "nothing was launched" in said
    assert len(stack.calls("ec2:CreateLaunchTemplate")) == writes and not stack.spotfall.items(CLUSTER, "selftest")


def test_each_row_that_it_prints_is_broken_by_a_test(stack, selftest):
    command = selftest("--json", **keys_with_the_manuals_condition(stack, is_for_the_selftest=False))
    assert {row["check"] for row in command.checks(1)} == BROKEN


def test_it_passes_on_a_fleet_and_prints_a_table(stack, selftest):
    table = selftest("--group", "training", **keys_with_the_manuals_condition(stack, is_for_the_selftest=True)).ends(0)
    confirmed = {line.split()[1] for line in table.splitlines() if line.startswith("confirmed")}
    assert confirmed == BROKEN - OF_NODE_GROUPS - {"launch_failures", "dra_driver", "second_volume"}
    assert "run with --group batch" in table and "The selftest passed" in table


def test_it_passes_on_node_groups_with_one_zone_short_of_spot(stack, selftest):
    stack.fleet("set_spot", zone=ZONES[0], capacity=0)
    confirmed = {
        row["check"] for row in selftest("--json", "--group", "batch").checks(0) if row["verdict"] == "confirmed"
    }
    assert confirmed == BROKEN - OF_FLEETS - {"attribute_condition", "mig", "time_slicing", "efa", "placement_group"}


@breaks("attribute_condition", "alarm_math", "dashboard")
def test_a_request_that_may_not_be_written_and_expressions_that_are_refused(stack, selftest, cloudwatch, rows):
    cloudwatch.takes_expressions = False
    assert (
        selftest("--json", **keys_with_the_manuals_condition(stack, is_for_the_selftest=False)).failed().keys() == rows
    )


@breaks("detach", "scale_in_protection", "capacity_rebalancing", "dra_driver", "failover")
def test_node_groups_that_keep_no_setting_one_gpu_of_four_and_no_pod_on_the_replacement(
    stack, selftest, monkeypatch, rows
):
    stack.fleet("behave", behaviour=QUICK | {"detach_works": False, "protection_works": False})
    monkeypatch.setattr(stack.face.services["autoscaling"], "update_auto_scaling_group", lambda _: None)
    monkeypatch.setattr(Gpus, "of", lambda *_: Gpus(A10G, 1))
    command = selftest("--json", "--group", "batch")
    command.reaches("reading the node's settings", lambda: seen(stack)["volume_is_mounted"])
    monkeypatch.setattr(stack.kubelets, "starting", {NAME})
    # With it on, Auto Scaling would replace the instance before any try at detaching it.
    for group in stack.fleet.scaling_groups():
        stack.fleet("set_rebalancing", group=group["name"], on=False)
    command.stops_waiting_for_the_node_to_settle()
    command.reaches("on a replacement", lambda: seen(stack)["nodes"][0]["was_terminated_early"])
    command.runs_out_of_time()
    assert command.failed().keys() == rows


@breaks("launch", "iam_policies", "image_owner", "launch_failures", "placement_group", "reservation", "capacity_block")
def test_fleets_that_are_refused(stack, selftest, monkeypatch, rows):
    def refuse(request):
        if "unsuited" in request["LaunchTemplateConfigs"][0]["LaunchTemplateSpecification"]["LaunchTemplateName"]:
            code, message = "InvalidParameterValue", "The reservation is for another platform."
        elif "SpotOptions" in request:
            code, message = "NeverSeenBefore", "The placement group does not take this instance."
        else:
            raise Refused(
                "Denied", f"UnauthorizedOperation: arn:aws:sts::{ACCOUNT}:assumed-role/r may not use image/ami-1"
            )
        return {"Errors": [{"ErrorCode": code, "ErrorMessage": message}]}

    def refused():
        return [pool for pool in pools_with(stack, "setback") if "unsuited" in pool]

    monkeypatch.setattr(stack.face.services["ec2"], "create_fleet", refuse)
    add_pod(stack, "unsuited", "unsuited")
    stack.hurry("Reconcile", "both refusals", lambda: len(refused()) == 2)
    stack.kubernetes.request("DELETE", f"{PODS}/unsuited")
    failed = selftest("--json", "--group", "training").failed()
    with stack.held("Reconcile"):
        for pool in refused():
            move_up(stack, "memory", "memory.pools.#key.setback.#at", minutes=61, key=pool)
    assert failed.keys() == rows
    assert "arn:aws:sts::<account>:assumed-role" in failed["iam_policies"]
    assert "cr-b:" in failed["reservation"] and "cr-bblock:" in failed["capacity_block"]


@breaks("group_built", "network")
def test_a_cluster_that_refuses_the_passes(stack, selftest, monkeypatch, rows):
    with monkeypatch.context() as broken:
        broken.delitem(stack.authenticator.sessions, session_of(stack.spotfall.functions["Reconcile"])[0])
        stack.hurry("Reconcile", "refusal", lambda: stack.waits("kubernetes_unknown"))
        command = selftest("--json")
        command.reaches("building the group", lambda: seen(stack).get("unlisted"))
        command.runs_out_of_time()
    assert command.failed().keys() == rows


@breaks("node_joins", "fleet_user_data", "bottlerocket", "raid0", "auto_mode", "listing_delay")
def test_an_instance_that_is_not_listed_and_never_joins(stack, selftest, monkeypatch, rows):
    ec2 = stack.face.services["ec2"]

    def without_it(request, describe=ec2.describe_instances):
        found = describe(request)["Reservations"]
        return {"Reservations": [each for each in found if NAME not in tag_map(each["Instances"][0]["Tags"]).values()]}

    monkeypatch.setattr(stack.kubelets, "register", lambda *_: None)
    with monkeypatch.context() as broken:
        broken.setattr(ec2, "describe_instances", without_it)
        command = selftest("--json")
        command.reaches("waiting for its node to join")
        with stack.held("Reconcile"):
            move_up(stack, "selftest#seen", "nodes[0].launched_at", minutes=6)
        command.runs_out_of_time()
    assert command.failed().keys() == rows


@breaks("auto_scaling_refusal", "auto_scaling_launch", "node_joins", "second_volume", "auto_mode")
def test_auto_scaling_that_refuses_late_or_never_and_a_node_that_never_joins(stack, selftest, monkeypatch, rows):
    scaling = stack.face.services["autoscaling"]

    def late_or_never(request, describe=scaling.describe_scaling_activities):
        """Only the first group that was asked shows its refusal, and only once the request is withdrawn."""
        first = stack.calls("autoscaling:SetDesiredCapacity")[earlier_calls]["AutoScalingGroupName"]
        [group] = stack.fleet("scaling_groups", names=[request["AutoScalingGroupName"]])
        return describe(request) if group["name"] == first and not group["desired"] else {"Activities": []}

    def gives_up_both_zones():
        for pool in pools_with(stack, "unfilled"):
            move_up(stack, "memory", "memory.pools.#key.unfilled.progress_at", minutes=1, key=pool)
        stack.spotfall.invoke("Reconcile", wake_ups(CLUSTER))
        return len(seen(stack)["refusals"]) == 2

    earlier_calls = len(stack.calls("autoscaling:SetDesiredCapacity"))
    stack.set_spot(0)
    monkeypatch.setattr(scaling, "describe_scaling_activities", late_or_never)
    monkeypatch.setattr(stack.kubelets, "register", lambda *_: None)
    command = selftest("--json", "--group", "batch")
    command.reaches("waiting for an instance")
    with stack.held("Reconcile"):
        wait_for("two late launches", gives_up_both_zones)
    command.reaches("waiting for its node to join", lambda: seen(stack)["refusals"][0]["answer"])
    command.runs_out_of_time()
    assert command.failed().keys() == rows


@breaks("pod_runs", "device_plugin")
def test_a_device_plugin_that_offers_nothing(stack, selftest, monkeypatch, rows):
    monkeypatch.setattr(stack.kubelets.nvidia, "run", lambda *_: {})
    command = selftest("--json")
    command.reaches("waiting for the pod to be Ready")
    command.runs_out_of_time()
    assert command.failed().keys() == rows


@breaks(
    *("mig", "time_slicing", "efa", "ebs_driver", "emr_on_eks"),
    *("zonal_shift", "pending_pods_metric", "spot_notice", "cleanup"),
)
def test_all_that_can_break_around_a_pod_that_runs(stack, selftest, cloudwatch, monkeypatch, rows):
    fis, shifts = stack.face.services["fis"], stack.face.services["arc-zonal-shift"]
    cloudwatch.alarms_fire = False
    with monkeypatch.context() as broken:
        broken.setattr(stack.kubelets.nvidia, "run", lambda *_: {"nvidia.com/gpu": "1"})
        broken.setattr("harness.kubelets.DEVICES", [])
        broken.setattr(stack.kubelets.ebs, "works", False)
        broken.setattr(shifts, "get_managed_resource", refusing("Invalid", "not a resource identifier"))
        broken.setattr(fis, "may_interrupt", lambda *_: False)
        broken.setattr(fis, "delete_experiment_template", refusing("Denied", "not allowed"))
        command = selftest("--json", "--group", "training")
        command.reaches("reading the node's settings")
        stack.update("emr_on_eks", {"namespace": "closed-to-emr"})
        stack.provisioning_reaches("blocked", "foundation_failed")
        with stack.held("Reconcile"):
            move_up(stack, "selftest#seen", "pod_created_at", minutes=10)
        command.stops_waiting_for_the_node_to_settle()
        command.reaches("Removing what the selftest made")
        stack.update("emr_on_eks", SPEC["emr_on_eks"])
        failed = command.failed()
    stack.provisioning_reaches("ready")
    declined(stack)
    assert failed.keys() == rows and "is not authorized" in failed["spot_notice"]


@breaks("neuron")
def test_one_neuron_device_of_four_and_ctrl_c_which_removes_everything(stack, selftest, monkeypatch, rows):
    def with_one(node, instance, pods, advertise=stack.kubelets.advertise):
        advertise(node, instance | {"allocatable": instance["allocatable"] | {"extended": {NEURON: 1}}}, pods)

    fis = stack.face.services["fis"]
    monkeypatch.setattr(stack.kubelets, "advertise", with_one)
    monkeypatch.setattr(fis, "interrupt", lambda _: {"status": "running"})
    own, command = len(stack.fleet("running")), selftest("--json", "--group", "neuron")
    command.reaches("reading the node's settings", lambda: seen(stack)["volume_is_mounted"])
    command.stops_waiting_for_the_node_to_settle()
    command.reaches("interrupting", lambda: fis.templates)
    command.child.send_signal(signal.SIGINT)
    assert command.failed().keys() == rows
    assert len(stack.fleet("running")) == own and not fis.templates and not stack.spotfall.items(CLUSTER, "selftest")


def test_a_run_that_is_killed_lapses_and_the_next_deletes_its_template(stack, selftest, monkeypatch):
    fis = stack.face.services["fis"]
    monkeypatch.setattr(fis, "interrupt", lambda _: {"status": "running"})
    own, command = len(stack.fleet("running")), selftest()
    command.reaches("interrupting", lambda: fis.templates)
    command.child.kill()
    wait_for("its death", lambda: command.child.poll() is not None)
    move_up(stack, "selftest", "held_until")
    stack.hurry("Reconcile", "removal", lambda: let_cordons_settle(stack) or not item(stack, "selftest"))
    assert len(stack.fleet("running")) == own and fis.templates

    with stack.held("Reconcile"), stack.held("Provision"):
        command = selftest()
        wait_for("its request", lambda: item(stack, "selftest"))
        command.child.send_signal(signal.SIGINT)
        wait_for("its removal", lambda: "Removing" in command.errors.read_text())
    assert "incomplete: it was interrupted" in command.ends(1) and not fis.templates
