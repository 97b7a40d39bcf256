"""Seeded specs and pods that between them use every scheduling feature that the planner models."""

import random

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TYPES = ["g4dn.xlarge", "g5.xlarge", "g5.2xlarge", "g6.4xlarge", "g6f.2xlarge", "g5.12xlarge", "p4d.24xlarge"]
RUNTIME_CLASS = {"metadata": {"name": "heavy"}, "handler": "heavy", "overhead": {"podFixed": {"cpu": "700m"}}}


class Workload:
    """Its pods select the label `case`, so that many workloads can share one scheduler."""

    def __init__(self, seed):
        self.dice, self.name = random.Random(seed), f"case-{seed}"
        self.volumes, self.claims = [], []
        self.groups = {f"group-{index}": self.group() for index in range(self.dice.randint(1, 2))}
        self.daemon = {"cpu": self.dice.choice(["100m", "600m"]), "memory": self.dice.choice(["200Mi", "2Gi"])}
        self.pods = [pod for index in range(self.dice.randint(1, 3)) for pod in self.app(index)]

    def spec(self):
        caps = {"gpu_policy_max_per_group": 1000, "gpu_policy_max_total": 1000}
        return {"create_cluster": False, **caps, "gpu_worker_groups": self.groups}

    def daemon_pod(self):
        container = {"name": "agent", "image": "agent", "resources": {"requests": self.daemon}}
        return {"containers": [container], "tolerations": [{"operator": "Exists"}]}

    def sometimes(self, chance=0.2):
        return self.dice.random() < chance

    def group(self):
        return {
            "instance_types": self.dice.sample(TYPES, self.dice.choice([1, 1, 2, 3])),
            "max_size": 100,
            "disk_size": self.dice.choice([100, 200]),
            "gpu_time_slices": self.dice.choice([1, 1, 1, 4, 64]),
            "labels": {"case": self.name},
            "taints": [{"key": "team", "value": "", "effect": "NoSchedule"}] * self.sometimes(),
        }

    def container(self, name, cpus, **amounts):
        amounts |= {"cpu": self.dice.choice(cpus), "memory": self.dice.choice(["256Mi", "1Gi", "3Gi", "6.5Gi", "13G"])}
        limits = {key: amount for key, amount in amounts.items() if key == "nvidia.com/gpu" or self.sometimes()}
        requests = {key: amount for key, amount in amounts.items() if key not in limits}
        return {"name": name, "image": name, "resources": {"requests": requests, "limits": limits}}

    def app(self, index):
        dice, app = self.dice, f"app-{index}"
        amounts = {"nvidia.com/gpu": str(dice.choice([0, 1, 1, 1, 1, 2, 4]))}
        if self.sometimes():
            amounts["ephemeral-storage"] = dice.choice(["30Gi", "85Gi"])
        main = self.container("main", ["10m", "500m", "1", "1900m", "3", "7"], **amounts)
        inits = [self.container(f"init-{number}", ["200m", "2"]) for number in range(dice.choice([0, 0, 1, 2]))]
        for init in inits:
            init |= {"restartPolicy": "Always"} if self.sometimes(0.5) else {}
        spec = {"containers": [main], "initContainers": inits, "nodeSelector": {"case": self.name}, "affinity": {}}
        if self.sometimes(0.8):
            spec["tolerations"] = [{"key": "team", "operator": "Exists"}]
        if self.sometimes():
            spec["runtimeClassName"] = "heavy"
        if self.sometimes():
            spec["nodeSelector"]["gpu-group"] = dice.choice(list(self.groups))
        if self.sometimes():
            expression = {"key": ZONE, "operator": dice.choice(["In", "NotIn"]), "values": dice.sample(ZONES, 2)}
            spec["affinity"]["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}}
        if self.sometimes(0.1):
            main["ports"] = [{"containerPort": 8000, "hostPort": 8000}]
        if self.sometimes(0.05):
            spec["schedulingGates"] = [{"name": "example.com/hold"}]
        self.tie_to_neighbours(spec, index)
        has_volume = self.sometimes(0.15)
        for replica in range(dice.choice([1, 2, 3, 5, 8])):
            name = f"{app}-{replica}"
            metadata = {"name": name, "namespace": self.name, "labels": {"app": app}}
            yield {"metadata": metadata, "spec": spec | ({"volumes": [self.volume(name)]} if has_volume else {})}

    def tie_to_neighbours(self, spec, index):
        def term(app_index):
            selector = {"matchLabels": {"app": f"app-{app_index}"}}
            return {"labelSelector": selector, "topologyKey": self.dice.choice([ZONE, HOST])}

        match self.dice.randrange(8):
            case 0:
                spec["affinity"]["podAntiAffinity"] = {REQUIRED: [term(self.dice.randint(0, index))]}
            case 1:
                spec["affinity"]["podAffinity"] = {REQUIRED: [term(self.dice.randint(0, index))]}
            case 2 | 3:
                spread = {**term(index), "maxSkew": self.dice.randint(1, 2), "whenUnsatisfiable": "DoNotSchedule"}
                spec["topologySpreadConstraints"] = [spread | ({"minDomains": 3} if self.sometimes(0.5) else {})]

    def volume(self, claim):
        name = f"{self.name}-{claim}"
        in_zone = {"key": "topology.ebs.csi.aws.com/zone", "operator": "In", "values": [self.dice.choice(ZONES)]}
        common = {"accessModes": ["ReadWriteOnce"], "storageClassName": "gp3"}
        volume = {
            "capacity": {"storage": "1Gi"},
            "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": name},
            "claimRef": {"namespace": self.name, "name": claim},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]}},
        }
        self.volumes.append({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": common | volume})
        metadata = {"name": claim, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        bound = {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
        self.claims.append({"metadata": metadata, "spec": common | bound})
        return {"name": "data", "persistentVolumeClaim": {"claimName": claim}}
