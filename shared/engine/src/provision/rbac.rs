//! What the functions may do in a cluster. Each name is that of a group, its ClusterRole and their binding.

use serde_json::{Value, json};

pub(super) const RECONCILE_GROUP: &str = "spotfall:reconcile";
pub(super) const POD_WATCH_GROUP: &str = "spotfall:pod-watch";

pub(super) fn for_reconcile() -> [Value; 2] {
    let rules = [
        rule("", "nodes", &["list", "patch"]),
        rule("", "pods", &["list", "delete"]),
        rule("", "pods/eviction", &["create"]),
        rule("", "persistentvolumes", &["list"]),
        rule("", "events", &["create"]),
        rule("apps", "daemonsets", &["list"]),
        rule("policy", "poddisruptionbudgets", &["list"]),
    ];
    bound_role(RECONCILE_GROUP, &rules)
}

pub(super) fn for_pod_watch() -> [Value; 2] {
    bound_role(POD_WATCH_GROUP, &[rule("", "pods", &["watch"])])
}

fn rule(group: &str, resource: &str, verbs: &[&str]) -> Value {
    json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs })
}

fn bound_role(name: &str, rules: &[Value]) -> [Value; 2] {
    let metadata = json!({ "name": name, "labels": { "app.kubernetes.io/managed-by": "spotfall" } });
    [
        json!({ "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": metadata, "rules": rules }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name },
            "subjects": [{ "apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": name }],
        }),
    ]
}
