"""The release binaries under races, kills and a storm. Each test starts where the one before it ended."""

import contextlib
import socket
import threading

from harness.fleet import BEHAVIOUR
from harness.kubelets import is_unschedulable
from harness.runtime import wake_ups
from harness.stack import CLUSTER
from harness.support import LOOPBACK, example, wait_for

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
RACERS = 20
FEW, MANY = 4, 200


def spec(cap, **group):
    document = {**example("spec.yaml"), "gpu_policy_max_per_group": cap, "gpu_policy_max_total": cap}
    document["gpu_worker_groups"]["inference"].update(max_size=450, **group)
    return document


def scale(stack, replicas):
    stack.kubernetes.request("PATCH", f"{DEPLOYMENTS}/inference", {"spec": {"replicas": replicas}})


def refused_pods(stack):
    return sum(map(is_unschedulable, stack.kubernetes.items("/api/v1/pods")))


@contextlib.contextmanager
def queue_held(stack):
    """So that only the test's own processes run passes."""
    stack.spotfall.set_trigger("Reconcile", False)
    try:
        wait_for("free lease", lambda: not stack.spotfall.items(CLUSTER, "lease#reconcile"))
        yield
    finally:
        stack.spotfall.set_trigger("Reconcile", True)


def race_and_kill(stack, fatal_action):
    """Wakes 20 functions at once. All are killed when the action has landed, before its caller hears of it."""
    killed = threading.Event()
    with contextlib.ExitStack() as running:
        racers = [running.enter_context(stack.reconcile_process()) for _ in range(RACERS)]

        def kill_all(action):
            if action == fatal_action:
                for racer in racers:
                    racer.child.kill()
                killed.set()

        def wake_the_idle():
            for racer in racers:
                if racer.events.empty():
                    racer.events.put(wake_ups(CLUSTER))
            return killed.wait(3)

        stack.face.after_call = kill_all
        try:
            wait_for(fatal_action, wake_the_idle)
        finally:
            stack.face.after_call = lambda _action: None
    assert stack.spotfall.items(CLUSTER, "lease#reconcile"), "the holder died with the lease"


def test_twenty_passes_at_once_and_a_kill_after_the_first_request_stay_at_the_cap(large):
    large.adopt(spec(FEW))
    large.fleet("behave", behaviour={**BEHAVIOUR, "notice": "120s"})
    workload = example("workload.yaml")
    workload["spec"]["replicas"] = FEW + 2
    with queue_held(large):
        large.kubernetes.request("POST", DEPLOYMENTS, workload)
        wait_for("refused pods", lambda: refused_pods(large) == FEW + 2)
        race_and_kill(large, "autoscaling:SetDesiredCapacity")
    wait_for("pass that takes over the lease", lambda: large.status("capacity").get("gpus") == FEW, 180)
    wait_for("pods up to the cap", lambda: large.running_on("inference") == ["SPOT"] * FEW, 180)
    assert (large.peak_gpus, len(large.fleet("running"))) == (FEW, FEW)


def test_a_kill_in_the_middle_of_a_failover_loses_nothing_and_doubles_nothing(large):
    with queue_held(large):
        large.set_spot(0)
        wait_for("notices", lambda: len(large.spotfall.items(CLUSTER, "notice#")) == FEW)
        race_and_kill(large, "autoscaling:DetachInstances")
    wait_for("pods On-Demand", lambda: large.running_on("inference") == ["ON_DEMAND"] * FEW, 180)
    assert (large.peak_gpus, sum(not each["noticed_at"] for each in large.fleet("running"))) == (FEW, FEW)


def test_a_cluster_that_never_answers_does_not_delay_another_in_its_batch(large):
    with queue_held(large), socket.create_server((LOOPBACK, 0)) as silent, large.reconcile_process() as function:
        for name in ("accepted", "inventory"):
            [item] = large.spotfall.items(CLUSTER, name)
            if name == "inventory":
                item["endpoint"]["url"] = f"https://{LOOPBACK}:{silent.getsockname()[1]}"
                item["pools"] = []
            # It sorts first.
            large.spotfall.state.put_item(Item={**item, "cluster_name": "broken"})
        scale(large, FEW + 3)

        def waiting():
            return sum(wait["subject"].get("count", 0) for wait in large.status("capacity")["waits"])

        wait_for("refused pod", lambda: refused_pods(large) == 3)
        function.events.put(wake_ups("broken", CLUSTER))
        wait_for("end of the healthy cluster's pass", lambda: waiting() == 3)
        assert large.spotfall.status("broken", "capacity") == {}
        assert function.reply() == {"batchItemFailures": []}
        assert "no answer" in large.spotfall.status("broken", "capacity")["failures"][0]


def test_a_storm_that_takes_two_hundred_nodes_at_the_cap_is_replaced_in_full(large):
    scale(large, 0)
    large.set_spot(MANY)
    large.spotfall.specs.put_item(Item=spec(MANY, scale_down_after="10s"))
    wait_for("empty cluster", lambda: not large.fleet("running"), 180)
    # So short a return_after ends the wait that the earlier notices put both zones under.
    large.spotfall.specs.put_item(Item=spec(MANY, return_after="30s"))
    wait_for("spec", lambda: "30s" in str(large.spotfall.items(CLUSTER, "accepted")))
    scale(large, MANY)
    wait_for("pods on Spot", lambda: large.running_on("inference") == ["SPOT"] * MANY, 400)

    doomed = {f"node-{each['id']}" for each in large.fleet("running")}
    large.set_spot(0)

    def drained():
        nodes = large.kubernetes.items("/api/v1/nodes")
        cordoned = {node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable")}
        return cordoned >= doomed and "SPOT" not in large.running_on("inference")

    wait_for("cordons and evictions inside the notice", drained, 120)
    wait_for("pods On-Demand", lambda: large.running_on("inference") == ["ON_DEMAND"] * MANY, 400)
    assert (large.peak_gpus, sum(not each["noticed_at"] for each in large.fleet("running"))) == (MANY, MANY)
    assert large.spotfall.take_dead_letters() == []
