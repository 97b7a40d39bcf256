"""All the parts, started together and joined by the events that AWS would send."""

import contextlib
import hashlib
import threading
import traceback
from datetime import UTC, datetime

from .authenticator import Authenticator
from .control_plane import control_plane
from .deployment import deployment
from .face import Face
from .fleet import fleet
from .kubelets import Kubelets, is_unschedulable
from .support import serve

CLUSTER = "ml-prod"
ZONES = ["us-east-1a", "us-east-1b"]


def alarm_event():
    metrics = [{"metricStat": {"metric": {"dimensions": {"ClusterName": CLUSTER}}}}]
    return {
        "source": "aws.cloudwatch",
        "detail-type": "CloudWatch Alarm State Change",
        "time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "detail": {"alarmName": "pending-pods", "state": {"value": "ALARM"}, "configuration": {"metrics": metrics}},
    }


def session_of(function):
    """The keys that ministack derives for a function's role."""
    digest = hashlib.sha256(f"{function['FunctionArn']}:{function['Role']}".encode()).hexdigest()
    return f"ASIA{digest[:16].upper()}", (function["Role"], hashlib.sha256(f"secret:{digest}".encode()).hexdigest())


class Stack:
    def __init__(self, folder, running):
        self.fleet = running.enter_context(fleet(CLUSTER, dict.fromkeys(ZONES, 100)))
        self.authenticator = Authenticator(CLUSTER)
        self.face = Face(self.fleet, self.authenticator.entries)
        self.kubernetes = running.enter_context(control_plane(folder, running.enter_context(serve(self.authenticator))))
        self.face.cluster.endpoint = self.kubernetes.endpoint()
        self.spotfall = running.enter_context(deployment(folder, running.enter_context(serve(self.face))))
        self.authenticator.sessions.update(map(session_of, self.spotfall.functions.values()))
        self.peak_gpus = 0

        self.stopping = threading.Event()
        clock = threading.Thread(target=self.keep_time, daemon=True)
        clock.start()
        running.callback(clock.join)
        running.callback(self.stopping.set)

    def keep_time(self):
        kubelets, alarm_firing = Kubelets(self.kubernetes), False
        while not self.stopping.wait(0.3):
            try:
                pods, instances = self.kubernetes.items("/api/v1/pods"), self.fleet("running")
                self.peak_gpus = max(self.peak_gpus, self.charged_gpus())
                kubelets.sync(instances, pods)
                events = self.fleet("take_signals")
                was_firing, alarm_firing = alarm_firing, any(map(is_unschedulable, pods))
                for event in events + [alarm_event()] * (alarm_firing and not was_firing):
                    self.spotfall.publish(event)
            except Exception:
                self.face.faults.append(traceback.format_exc())

    def charged_gpus(self):
        """As the caps count them. Every GPU type in these tests has one GPU."""
        groups = self.fleet.scaling_groups()
        noticed = {instance["id"] for instance in self.fleet("running") if instance["noticed_at"]}
        ours = [group for group in groups if group["tags"].get("spotfall:group") not in (None, "cpu")]
        return sum(
            max(group["desired"], sum(each["id"] not in noticed for each in group["instances"])) for group in ours
        )

    def set_spot(self, capacity):
        for zone in ZONES:
            self.fleet("set_spot", zone=zone, capacity=capacity)

    def status(self, section):
        return self.spotfall.status(CLUSTER, section)

    def running_on(self, app):
        """The capacity type under each of the app's Running pods."""
        nodes = {
            node["metadata"]["name"]: node["metadata"]["labels"] for node in self.kubernetes.items("/api/v1/nodes")
        }
        pods = self.kubernetes.items(f"/api/v1/pods?labelSelector=app%3D{app}&fieldSelector=status.phase%3DRunning")
        serving = [pod["spec"]["nodeName"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return sorted(nodes[name]["eks.amazonaws.com/capacityType"] for name in serving if name in nodes)


@contextlib.contextmanager
def local_stack(folder):
    with contextlib.ExitStack() as running:
        yield Stack(folder, running)
