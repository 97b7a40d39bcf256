//! What Spotfall installs in a cluster.

use serde_json::{Value, json};
use spotfall_core::names::NODE_KIND_LABEL;
use spotfall_core::pool::Pool;

use crate::ports::{DaemonSet, Deployment};

/// The Kubernetes group of the reconcile function's access entry.
pub const RECONCILE_GROUP: &str = "spotfall:reconcile";
const PLUGIN_NAME: &str = "spotfall-nvidia-device-plugin";
const PLUGIN_SOCKETS: &str = "/var/lib/kubelet/device-plugins";
/// The GPU Operator puts this on a node only after it has joined.
const OPERATOR_LABEL_PREFIX: &str = "nvidia.com/gpu.deploy.";

pub(super) fn reconcile_rbac() -> [Value; 2] {
    let rule = |group: &str, resource: &str, verbs: &[&str]| json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs });
    let metadata = json!({ "name": RECONCILE_GROUP, "labels": { "app.kubernetes.io/managed-by": "spotfall" } });
    [
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": metadata,
            "rules": [
                rule("", "nodes", &["list", "patch"]),
                rule("", "pods", &["list"]),
                rule("", "pods/eviction", &["create"]),
                rule("apps", "daemonsets", &["list"]),
                rule("policy", "poddisruptionbudgets", &["list"]),
            ],
        }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": RECONCILE_GROUP },
            "subjects": [{ "apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": RECONCILE_GROUP }],
        }),
    ]
}

/// The NVIDIA device plugin, for the GPU pools that no other one serves. Two on a node would fight over its socket.
pub(super) fn device_plugin(installed: &[DaemonSet], pools: &[Pool], image: &str) -> Option<Value> {
    let gpu_pools = pools.iter().filter(|pool| pool.shape.has_gpus());
    let (served, unserved): (Vec<_>, Vec<_>) =
        gpu_pools.partition(|pool| installed.iter().any(|other| serves(other, pool)));
    if unserved.is_empty() && installed.iter().all(|daemon_set| daemon_set.name != PLUGIN_NAME) {
        return None;
    }
    let mut conditions = vec![json!({ "key": NODE_KIND_LABEL, "operator": "In", "values": ["gpu"] })];
    if !served.is_empty() {
        let names: Vec<_> = served.iter().map(|pool| &pool.name).collect();
        conditions.push(json!({ "key": "eks.amazonaws.com/nodegroup", "operator": "NotIn", "values": names }));
    }
    let labels = json!({ "app.kubernetes.io/name": PLUGIN_NAME, "app.kubernetes.io/managed-by": "spotfall" });
    Some(json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": { "name": PLUGIN_NAME, "namespace": "kube-system", "labels": labels },
        "spec": {
            "selector": { "matchLabels": labels },
            "template": {
                "metadata": { "labels": labels },
                "spec": {
                    "priorityClassName": "system-node-critical",
                    "automountServiceAccountToken": false,
                    "tolerations": [{ "operator": "Exists" }],
                    "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [{ "matchExpressions": conditions }] } } },
                    "containers": [{
                        "name": "device-plugin",
                        "image": image,
                        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
                        "volumeMounts": [{ "name": "sockets", "mountPath": PLUGIN_SOCKETS }],
                    }],
                    "volumes": [{ "name": "sockets", "hostPath": { "path": PLUGIN_SOCKETS } }],
                },
            },
        },
    }))
}

/// Everything that Spotfall may have applied, named well enough to delete.
pub(super) fn all_installed() -> Vec<Value> {
    let plugin = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "name": PLUGIN_NAME, "namespace": "kube-system" } });
    reconcile_rbac().into_iter().chain([plugin]).collect()
}

pub(super) fn rival_warning(deployment: &Deployment) -> Option<String> {
    let rival = ["karpenter", "cluster-autoscaler"]
        .into_iter()
        .find(|rival| deployment.images.iter().any(|image| image.contains(rival)))?;
    let (namespace, name) = (&deployment.namespace, &deployment.name);
    Some(format!(
        "{namespace}/{name} runs {rival}, which may also buy nodes for the same pods, outside Spotfall's caps; keep its nodes from matching them"
    ))
}

fn serves(daemon_set: &DaemonSet, pool: &Pool) -> bool {
    // The plugin's image also runs feature discovery and the MPS daemon, neither of which advertises GPUs.
    let by_image = daemon_set.images.iter().any(|image| image.contains("nvidia/k8s-device-plugin"));
    let is_plugin = (by_image || daemon_set.name.contains("nvidia-device-plugin"))
        && !["discovery", "mps"].iter().any(|word| daemon_set.name.contains(word));
    let requirements = &daemon_set.requirements;
    let selects = |name: &String| {
        requirements.unmet(|key| pool.label(name, key)).is_none_or(|unmet| unmet.key.starts_with(OPERATOR_LABEL_PREFIX))
    };
    is_plugin
        && daemon_set.name != PLUGIN_NAME
        && pool.instance_types.iter().all(selects)
        && requirements.untolerated(&pool.taints).is_none()
}

#[cfg(test)]
mod tests {
    use spotfall_core::catalog::Catalog;
    use spotfall_core::kubernetes::{Requirement, Requirements, Toleration};
    use spotfall_core::layout::{self, Ground, Network, Zone};
    use spotfall_core::time::Timestamp;
    use spotfall_core::version::Version;

    use super::*;

    fn pools() -> Vec<Pool> {
        let spec =
            spotfall_core::spec::parse(&json!({ "create_cluster": false, "gpu_node_instance_types": ["g4dn.xlarge"] }))
                .spec
                .unwrap();
        let zone = Zone { subnets: ["subnet-1".to_owned()].into(), instance_types: ["g4dn.xlarge".to_owned()].into() };
        let network = &Network::from([("us-east-1a".to_owned(), zone)]);
        layout::pools(&spec, Ground { network, catalog: &Catalog::default(), version: Version(34), now: Timestamp(0) })
            .unwrap()
    }

    fn installed(selector: &[(&str, &str)]) -> [DaemonSet; 1] {
        let selector = selector.iter().map(|(key, value)| Requirement::equals(key, value)).collect();
        let requirements =
            Requirements { selector, tolerations: vec![Toleration::default()], ..Requirements::default() };
        [DaemonSet {
            namespace: "gpu".into(),
            name: "nvidia-device-plugin-daemonset".into(),
            images: Vec::new(),
            requirements,
        }]
    }

    #[test]
    fn a_plugin_that_reaches_the_pools_is_left_to_it() {
        assert_eq!(device_plugin(&installed(&[]), &pools(), "image"), None);
        assert_eq!(
            device_plugin(&installed(&[("nvidia.com/gpu.deploy.device-plugin", "true")]), &pools(), "image"),
            None
        );
    }

    #[test]
    fn nvidias_chart_finds_the_pools_by_the_label_that_the_image_sets() {
        let mut chart = installed(&[]);
        let labels = ["feature.node.kubernetes.io/pci-10de.present", "nvidia.com/gpu.present"];
        chart[0].requirements.affinity = labels.map(|label| vec![Requirement::equals(label, "true")]).into();
        assert_eq!(device_plugin(&chart, &pools(), "image"), None);
    }

    #[test]
    fn a_plugin_for_other_nodes_does_not_count() {
        assert!(device_plugin(&installed(&[("team", "vision")]), &pools(), "image").is_some());
    }

    #[test]
    fn pools_that_another_plugin_serves_are_left_out() {
        let pools = pools();
        let manifest = device_plugin(&installed(&[("capacity-class", "spot")]), &pools, "image").unwrap().to_string();
        for pool in &pools {
            assert_eq!(manifest.contains(&pool.name.0), pool.is_spot());
        }
    }
}
