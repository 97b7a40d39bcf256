//! From API objects to the little that the planner needs of them.

use k8s_openapi::api::{apps::v1 as apps, core::v1 as api, policy::v1 as policy};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use spotfall_core::kubernetes::{
    Deletion, DisruptionBudget, Node, Owner, Placement, Pod, Requirement, Taint, TaintEffect,
};
use spotfall_core::names::CORDON_ANNOTATION;
use spotfall_core::time::{Timestamp, seconds};
use spotfall_engine::ports::{DaemonSet, Deployment};

use crate::requirements::{expression, requirements, resources};

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const MIRROR_POD: &str = "kubernetes.io/config.mirror";

fn timestamp(time: &Time) -> Timestamp {
    Timestamp(time.0.as_second())
}

fn annotation<'m>(metadata: &'m ObjectMeta, key: &str) -> Option<&'m str> {
    metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

pub(crate) fn node(node: api::Node) -> Option<Node> {
    let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
    let taint = |taint: api::Taint| {
        Some(Taint {
            effect: TaintEffect::parse(&taint.effect)?,
            key: taint.key,
            value: taint.value.unwrap_or_default(),
        })
    };
    Some(Node {
        // aws:///us-east-1a/i-0123456789abcdef0
        instance: spec
            .provider_id
            .as_deref()
            .filter(|id| id.starts_with("aws://"))
            .and_then(|id| id.rsplit('/').next())
            .map(Into::into),
        created_at: node.metadata.creation_timestamp.as_ref().map(timestamp).unwrap_or_default(),
        taints: spec.taints.into_iter().flatten().filter_map(taint).collect(),
        allocatable: resources(status.allocatable.iter().flatten()),
        ready: status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        unschedulable: spec.unschedulable.unwrap_or(false),
        cordoned_by_us: annotation(&node.metadata, CORDON_ANNOTATION).is_some(),
        labels: node.metadata.labels.unwrap_or_default(),
        name: node.metadata.name?,
    })
}

pub(crate) fn pod(pod: api::Pod) -> Option<Pod> {
    let (metadata, spec, status) = (pod.metadata, pod.spec?, pod.status.unwrap_or_default());
    let deletion = metadata.deletion_timestamp.as_ref().map(timestamp).map(|grace_ends_at| Deletion {
        requested_at: grace_ends_at - seconds(metadata.deletion_grace_period_seconds.unwrap_or(0).unsigned_abs()),
        grace_ends_at,
    });
    Some(Pod {
        created_at: metadata.creation_timestamp.as_ref().map(timestamp).unwrap_or_default(),
        owner: owner(&metadata),
        priority: spec.priority.unwrap_or(0),
        requirements: requirements(&spec),
        placement: placement(&spec, &status),
        ready: status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        deletion,
        protected_by: protection(&metadata),
        claims_volume: spec.volumes.iter().flatten().any(|volume| volume.persistent_volume_claim.is_some()),
        depends_on_neighbours: depends_on_neighbours(&spec),
        labels: metadata.labels.unwrap_or_default(),
        namespace: metadata.namespace?,
        name: metadata.name?,
        uid: metadata.uid?,
    })
}

fn owner(metadata: &ObjectMeta) -> Owner {
    match metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true)) {
        _ if annotation(metadata, MIRROR_POD).is_some() => Owner::Node,
        Some(owner) if matches!(owner.kind.as_str(), "DaemonSet" | "Node") => Owner::Node,
        Some(owner) => Owner::Controller(owner.uid.clone()),
        None => Owner::Nobody,
    }
}

fn placement(spec: &api::PodSpec, status: &api::PodStatus) -> Placement {
    let refused = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| condition.type_ == "PodScheduled" && condition.reason.as_deref() == Some("Unschedulable"));
    let preempting = status.nominated_node_name.as_ref().is_some_and(|name| !name.is_empty());
    match spec.node_name.as_ref().filter(|name| !name.is_empty()) {
        Some(node) => Placement::Bound(node.clone()),
        None if refused && !preempting => Placement::Unschedulable,
        None => Placement::Undecided,
    }
}

fn protection(metadata: &ObjectMeta) -> Option<&'static str> {
    if annotation(metadata, DO_NOT_DISRUPT).is_some_and(|value| value != "false") {
        Some(DO_NOT_DISRUPT)
    } else if annotation(metadata, SAFE_TO_EVICT) == Some("false") {
        Some(SAFE_TO_EVICT)
    } else {
        metadata
            .labels
            .as_ref()?
            .get("ray.io/node-type")
            .filter(|role| *role == "head")
            .map(|_| "its role as a Ray head")
    }
}

fn depends_on_neighbours(spec: &api::PodSpec) -> bool {
    let affinity = spec.affinity.as_ref();
    let attracted = affinity.and_then(|affinity| {
        affinity.pod_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
    });
    let repelled = affinity.and_then(|affinity| {
        affinity.pod_anti_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
    });
    attracted.into_iter().chain(repelled).any(|terms| !terms.is_empty())
        || spec.topology_spread_constraints.iter().flatten().any(|spread| spread.when_unsatisfiable == "DoNotSchedule")
        || spec
            .containers
            .iter()
            .flat_map(|container| container.ports.iter().flatten())
            .any(|port| port.host_port.is_some())
        || spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty())
}

pub(crate) fn daemon_set(daemon_set: apps::DaemonSet) -> Option<DaemonSet> {
    let template = daemon_set.spec?.template.spec?;
    Some(DaemonSet {
        requirements: requirements(&template),
        images: template.containers.into_iter().filter_map(|container| container.image).collect(),
        namespace: daemon_set.metadata.namespace?,
        name: daemon_set.metadata.name?,
    })
}

pub(crate) fn deployment(deployment: apps::Deployment) -> Option<Deployment> {
    let template = deployment.spec.filter(|spec| spec.replicas != Some(0))?.template.spec?;
    Some(Deployment {
        images: template.containers.into_iter().filter_map(|container| container.image).collect(),
        namespace: deployment.metadata.namespace?,
        name: deployment.metadata.name?,
    })
}

/// `None` for a budget with no selector, which covers no pod. An empty selector covers them all.
pub(crate) fn budget(budget: policy::PodDisruptionBudget) -> Option<DisruptionBudget> {
    let selector = budget.spec?.selector?;
    let by_label = selector.match_labels.iter().flatten().map(|(key, value)| Requirement::equals(key, value));
    let by_expression = selector
        .match_expressions
        .iter()
        .flatten()
        .map(|found| expression(&found.key, &found.operator, found.values.as_deref()));
    let current = budget.status.filter(|status| status.observed_generation >= budget.metadata.generation);
    Some(DisruptionBudget {
        selector: by_label.chain(by_expression).collect(),
        disruptions_allowed: current
            .and_then(|status| u32::try_from(Option::from(status.disruptions_allowed).unwrap_or(0)).ok())
            .unwrap_or(0),
        namespace: budget.metadata.namespace?,
        name: budget.metadata.name?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(metadata: Value, status: Value) -> Pod {
        let mut object =
            json!({ "metadata": metadata, "spec": { "containers": [{ "name": "main" }] }, "status": status });
        for key in ["namespace", "name", "uid"] {
            object["metadata"][key] = "x".into();
        }
        pod(serde_json::from_value(object).unwrap()).unwrap()
    }

    #[test]
    fn only_a_pod_that_the_scheduler_refused_is_demand() {
        let scheduled = |reason| json!([{ "type": "PodScheduled", "status": "False", "reason": reason }]);
        let placement = |status| read(json!({}), status).placement;
        assert_eq!(placement(json!({ "conditions": scheduled("Unschedulable") })), Placement::Unschedulable);
        assert_eq!(placement(json!({ "conditions": scheduled("SchedulingGated") })), Placement::Undecided);
        assert_eq!(
            placement(json!({ "conditions": scheduled("Unschedulable"), "nominatedNodeName": "a" })),
            Placement::Undecided
        );
        assert_eq!(placement(json!({})), Placement::Undecided);
    }

    #[test]
    fn the_other_autoscalers_marks_and_ray_heads_are_honoured() {
        let protected = |metadata| read(metadata, json!({})).protected_by.is_some();
        assert!(protected(json!({ "annotations": { DO_NOT_DISRUPT: "true" } })));
        assert!(protected(json!({ "annotations": { SAFE_TO_EVICT: "false" } })));
        assert!(protected(json!({ "labels": { "ray.io/node-type": "head" } })));
        assert!(!protected(
            json!({ "annotations": { SAFE_TO_EVICT: "true" }, "labels": { "ray.io/node-type": "worker" } })
        ));
    }

    #[test]
    fn a_deletion_is_dated_from_its_request() {
        let pod =
            read(json!({ "deletionTimestamp": "1970-01-01T00:10:00Z", "deletionGracePeriodSeconds": 90 }), json!({}));
        assert_eq!(pod.deletion, Some(Deletion { requested_at: Timestamp(510), grace_ends_at: Timestamp(600) }));
    }
}
