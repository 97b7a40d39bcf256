"""Stands in for the EBS driver, for pods' ephemeral volumes. Kubernetes' own controllers bind and release them."""

from .control_plane import Kubernetes
from .gpus import Object

DRIVER = "ebs.csi.aws.com"
VOLUMES = "/api/v1/persistentvolumes"


class EbsDriver:
    def __init__(self, kubernetes: Kubernetes) -> None:
        self.kubernetes = kubernetes
        self.works = True
        self.volumes: set[str] = set()

    def sync(self, pods: list[Object]) -> None:
        unbound = [pod for pod in pods if "nodeName" not in pod["spec"]]
        if self.works and any("ephemeral" in each for pod in unbound for each in pod["spec"].get("volumes", [])):
            for claim in self.kubernetes.items("/api/v1/persistentvolumeclaims"):
                self.provision(claim)
        for volume in self.kubernetes.items(VOLUMES) if self.volumes else []:
            name = volume["metadata"]["name"]
            if name in self.volumes and volume["status"]["phase"] == "Released":
                self.kubernetes.request("DELETE", f"{VOLUMES}/{name}")
                self.volumes.remove(name)

    def provision(self, claim: Object) -> None:
        """Once the scheduler has chosen a node."""
        metadata, wanted = claim["metadata"], claim["spec"]
        name, notes = f"pvc-{metadata['uid']}", metadata.get("annotations", {})
        if name in self.volumes or notes.get("volume.kubernetes.io/storage-provisioner") != DRIVER:
            return
        spec = {
            "storageClassName": wanted["storageClassName"],
            "accessModes": wanted["accessModes"],
            "capacity": wanted["resources"]["requests"],
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
            "persistentVolumeReclaimPolicy": "Delete",
            "csi": {"driver": DRIVER, "volumeHandle": name},
        }
        made_by = {"pv.kubernetes.io/provisioned-by": DRIVER}
        self.kubernetes.request("POST", VOLUMES, {"metadata": {"name": name, "annotations": made_by}, "spec": spec})
        self.volumes.add(name)
