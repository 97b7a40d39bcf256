"""Stands in for the kubelet of every instance in the fleet, and for the cloud's node controller."""

import ipaddress
from datetime import UTC, datetime

from .ebs import EbsDriver
from .helm import HelmPods
from .nvidia import NvidiaPods

EFFECTS = {"NO_SCHEDULE": "NoSchedule", "PREFER_NO_SCHEDULE": "PreferNoSchedule", "NO_EXECUTE": "NoExecute"}
DEVICES = ["neuron", "efa"]
# A Service lists only pods with an address, and refuses a loopback one. These are reserved for tests, and never used.
POD_ADDRESSES = ipaddress.ip_network("198.18.0.0/15")


def node_name(instance):
    return f"node-{instance['id']}"


def is_unschedulable(pod):
    return any(condition.get("reason") == "Unschedulable" for condition in pod["status"].get("conditions", []))


class Kubelets:
    def __init__(self, kubernetes):
        self.kubernetes = kubernetes
        self.ebs = EbsDriver(kubernetes)
        self.helm = HelmPods(kubernetes)
        self.nvidia = NvidiaPods(kubernetes)
        self.addresses = POD_ADDRESSES.hosts()
        self.starting = set()  # The `app` labels whose new pods do not get to run yet.

    def sync(self, instances, pods):
        now = datetime.now(UTC)
        joined = {node_name(each): each for each in instances if datetime.fromisoformat(each["joins_at"]) <= now}
        nodes = {node["metadata"]["name"]: node for node in self.kubernetes.items("/api/v1/nodes")}
        for name in nodes.keys() - joined.keys():
            self.kubernetes.request("DELETE", f"/api/v1/nodes/{name}")
        for name, instance in joined.items():
            if name not in nodes:
                self.register(name, instance)
                continue
            if datetime.fromisoformat(instance["ready_at"]) <= now:
                self.advertise(nodes[name], instance, [pod for pod in pods if pod["spec"].get("nodeName") == name])
        for pod in pods:
            self.run(pod, joined)
        self.ebs.sync(pods)

    def advertise(self, node, instance, pods):
        """A device shows only where the DaemonSet controller and the scheduler really put its plugin."""
        running = [pod["metadata"]["name"] for pod in pods]
        plugins = [device for device in DEVICES if any(f"{device}-device-plugin" in name for name in running)]
        extended = instance["allocatable"].get("extended", {})
        devices = {
            name: str(amount) for name, amount in extended.items() if amount and any(each in name for each in plugins)
        }
        devices |= self.nvidia.run(node, instance, pods)
        new = {name: amount for name, amount in devices.items() if name not in node["status"]["allocatable"]}
        if new:
            status = {"status": {"capacity": new, "allocatable": new}}
            self.kubernetes.request("PATCH", f"/api/v1/nodes/{node['metadata']['name']}/status", status)

    def register(self, name, instance):
        room, now = instance["allocatable"], f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        resources = {
            "cpu": f"{room['cpu_millis']}m",
            "memory": str(room["memory_bytes"]),
            "ephemeral-storage": str(room["storage_bytes"]),
            "pods": str(room["pods"]),
            **{name: str(amount) for name, amount in room.get("extended", {}).items() if "hugepages" in name},
        }
        node = {
            "metadata": {"name": name, "labels": {**instance["labels"], "kubernetes.io/hostname": name}},
            "spec": {
                "providerID": f"aws:///{instance['zone']}/{instance['id']}",
                "taints": [{**taint, "effect": EFFECTS[taint["effect"]]} for taint in instance["taints"]],
            },
            "status": {
                "capacity": resources,
                "allocatable": resources,
                "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now}],
            },
        }
        self.kubernetes.request("POST", "/api/v1/nodes", node)

    def run(self, pod, joined):
        node, metadata = pod["spec"].get("nodeName"), pod["metadata"]
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        if node and (node not in joined or "deletionTimestamp" in metadata):
            self.kubernetes.request("DELETE", path, {"gracePeriodSeconds": 0}, missing_ok=True)
        elif (
            node and pod["status"]["phase"] == "Pending" and metadata.get("labels", {}).get("app") not in self.starting
        ):
            conditions = [{"type": kind, "status": "True"} for kind in ("PodScheduled", "Ready")]
            address = str(next(self.addresses))
            status = {"phase": "Running", "conditions": conditions, "podIP": address, "podIPs": [{"ip": address}]}
            self.kubernetes.request("PATCH", f"{path}/status", {"status": status}, missing_ok=True)
            self.helm.start(pod, path)
