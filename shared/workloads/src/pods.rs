//! A pod: where it stands with the scheduler, and how it may be treated.

use std::time::Duration;

use k8s_openapi::api::{apps::v1 as apps, core::v1 as api};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use spotfall_core::interruption::Interruption;
use spotfall_core::kubernetes::{Deletion, Owner, Placement, Pod, Requirements};
use spotfall_core::time::{minutes, seconds};

use crate::dra::claim_sources;
use crate::hand_over::{Replica, keeper};
use crate::objects::{annotation, timestamp};
use crate::references::{Admission, UnresolvedPod};
use crate::requirements::requirements;
use crate::volumes::{Claim, Mount};
use crate::{gangs, neighbours};

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const RESTARTABLE: &str = "spotfall/restartable";
/// The second is what Kueue's older releases write.
const CONSUMES_REQUEST: [&str; 2] = [
    "autoscaling.x-k8s.io/consume-provisioning-request",
    "cluster-autoscaler.kubernetes.io/consume-provisioning-request",
];
const MIRROR_POD: &str = "kubernetes.io/config.mirror";
pub(crate) const RAY_ROLE: &str = "ray.io/node-type";
/// A pod that turned Ready later than this has most likely been Ready before.
const LONGEST_START_UP: Duration = minutes(60);

pub fn pod(pod: api::Pod) -> Option<UnresolvedPod> {
    let (metadata, spec, status) = (pod.metadata, pod.spec?, pod.status.unwrap_or_default());
    let (namespace, name) = (metadata.namespace.clone()?, metadata.name.clone()?);
    let mut labels = metadata.labels.clone().unwrap_or_default();
    labels.extend(neighbours::host_port_labels(&spec));
    let requirements =
        Requirements { neighbours: neighbours::rules(&spec, &namespace, &labels), ..requirements(&spec) };
    let ray_role = labels.get(RAY_ROLE).map(String::as_str);
    let (is_ray_head, is_ray_worker) = (ray_role == Some("head"), ray_role == Some("worker"));
    let ready = condition(&status, "Ready").filter(|ready| ready.status == "True");
    let changed_at = |condition: Option<&api::PodCondition>| condition?.last_transition_time.as_ref().map(timestamp);
    let bound_at = changed_at(condition(&status, "PodScheduled").filter(|scheduled| scheduled.status == "True"));
    let start_up = changed_at(ready).zip(bound_at).map(|(ready, bound)| ready.since(bound));
    let placement = placement(&spec, &status);
    let mounts = mounts(&spec, &name, &placement);
    let replica = Replica::of(&metadata);
    let membership = gangs::membership(&metadata, &spec, &requirements.requests);
    let pod = Pod {
        created_at: metadata.creation_timestamp.as_ref().map(timestamp).unwrap_or_default(),
        owner: owner(&metadata),
        priority: spec.priority.unwrap_or(0),
        ready: ready.is_some(),
        deletion: metadata.deletion_timestamp.as_ref().map(timestamp).map(|grace_ends_at| Deletion {
            requested_at: grace_ends_at - seconds(metadata.deletion_grace_period_seconds.unwrap_or(0).unsigned_abs()),
            grace_ends_at,
        }),
        protected_by: protection(&metadata).or(is_ray_head.then_some("its role as a Ray head")),
        restartable: [RESTARTABLE, SAFE_TO_EVICT].into_iter().find_map(|key| annotation(&metadata, key))
            == Some("true"),
        // KubeRay's autoscaler has workers never restart, yet they last as long as their Ray cluster.
        runs_to_completion: ray_role.is_none() && spec.restart_policy.as_ref().is_some_and(|policy| policy != "Always"),
        gang: None,
        bound_at,
        start_up: start_up.filter(|span| *span <= LONGEST_START_UP),
        grace: seconds(spec.termination_grace_period_seconds.unwrap_or(30).unsigned_abs()),
        consumes: CONSUMES_REQUEST.into_iter().find_map(|key| annotation(&metadata, key)).map(str::to_owned),
        deployment: replica.as_ref().map(|replica| replica.deployment.to_owned()),
        released: replica.and_then(|replica| replica.released),
        // Its claims are looked at when it is resolved.
        has_exclusive_volume: spec.volumes.iter().flatten().any(|volume| volume.aws_elastic_block_store.is_some()),
        interruption: Interruption::read(|key| annotation(&metadata, key)),
        uid: metadata.uid?,
        is_ray_head,
        is_ray_worker,
        requirements,
        placement,
        labels,
        namespace,
        name,
    };
    let (claims, namespace_selectors) = (claim_sources(&spec, &status), neighbours::namespace_selectors(&spec));
    Some(UnresolvedPod { pod, mounts, claims, namespace_selectors, membership, admission: None })
}

/// A pod of a manifest or a template, which the API server has not seen.
pub(crate) fn unadmitted(given: api::Pod) -> Option<UnresolvedPod> {
    let admission = given.spec.as_ref().map(Admission::of);
    Some(UnresolvedPod { admission, ..pod(given)? })
}

/// The pod that the DaemonSet would put on a new node, under the DaemonSet's name.
pub fn daemon_pod(daemon_set: apps::DaemonSet) -> Option<UnresolvedPod> {
    let (template, own) = (daemon_set.spec?.template, daemon_set.metadata);
    let metadata = ObjectMeta {
        namespace: own.namespace,
        name: own.name,
        uid: Some(own.uid.unwrap_or_default()),
        ..template.metadata.unwrap_or_default()
    };
    let mut read = unadmitted(api::Pod { metadata, spec: template.spec, status: None })?;
    read.pod.owner = Owner::Node;
    // One that names its node runs on no other.
    (!matches!(read.pod.placement, Placement::Bound(_))).then_some(read)
}

pub fn is_unschedulable(pod: &api::Pod) -> bool {
    pod.spec
        .as_ref()
        .zip(pod.status.as_ref())
        .is_some_and(|(spec, status)| placement(spec, status) == Placement::Unschedulable)
}

fn condition<'s>(status: &'s api::PodStatus, kind: &str) -> Option<&'s api::PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

fn mounts(spec: &api::PodSpec, pod_name: &str, placement: &Placement) -> Vec<Mount> {
    let mount = |volume: &api::Volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(claim), _) => Some(Mount { claim: claim.claim_name.clone(), template: None, is_ephemeral: false }),
        // An ephemeral volume ends with its pod, so it does not tie the successor of a running one.
        (_, Some(ephemeral)) if !matches!(placement, Placement::Bound(_)) => Some(Mount {
            claim: format!("{pod_name}-{}", volume.name),
            template: ephemeral.volume_claim_template.as_ref().map(|template| Claim::of(&template.spec)),
            is_ephemeral: true,
        }),
        _ => None,
    };
    spec.volumes.iter().flatten().filter_map(mount).collect()
}

fn owner(metadata: &ObjectMeta) -> Owner {
    match keeper(metadata) {
        _ if annotation(metadata, MIRROR_POD).is_some() => Owner::Node,
        Some(owner) if matches!(owner.kind.as_str(), "DaemonSet" | "Node") => Owner::Node,
        Some(owner) => Owner::Controller(owner.uid.clone()),
        None => Owner::Nobody,
    }
}

fn placement(spec: &api::PodSpec, status: &api::PodStatus) -> Placement {
    let named = |name: &Option<String>| name.clone().filter(|name| !name.is_empty());
    let scheduled = condition(status, "PodScheduled");
    // As with a selector that fails on any one device. The scheduler then tries no other node.
    let has_failed_on_claims = |found: &api::PodCondition| {
        found.reason.as_deref() == Some("SchedulerError")
            && found.message.as_ref().is_some_and(|message| message.contains("\"DynamicResources\" filter"))
    };
    let refusal = scheduled.filter(|found| found.reason.as_deref() == Some("Unschedulable"));
    let says = |words: &str| {
        refusal.and_then(|refusal| refusal.message.as_ref()).is_some_and(|message| message.contains(words))
    };
    if let Some(node) = named(&spec.node_name) {
        Placement::Bound(node)
    } else if spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty()) {
        Placement::Withheld("a scheduling gate")
    } else if says("unbound immediate PersistentVolumeClaims") || says("persistentvolumeclaim \"") {
        Placement::Withheld("a volume claim that is missing or not bound")
    } else if scheduled.is_some_and(has_failed_on_claims) {
        Placement::Withheld("the scheduler's error over its resource claims")
    } else if let Some(node) = named(&status.nominated_node_name) {
        Placement::Nominated(node)
    } else if refusal.is_some() {
        Placement::Unschedulable
    } else {
        Placement::Undecided
    }
}

fn protection(metadata: &ObjectMeta) -> Option<&'static str> {
    if annotation(metadata, DO_NOT_DISRUPT).is_some_and(|value| value != "false") {
        Some(DO_NOT_DISRUPT)
    } else {
        (annotation(metadata, SAFE_TO_EVICT) == Some("false")).then_some(SAFE_TO_EVICT)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use spotfall_core::time::Timestamp;

    use super::*;

    fn read(metadata: Value, status: Value) -> Pod {
        let container = json!({ "name": "main", "resources": { "limits": { "nvidia.com/gpu": "1" } } });
        let mut object = json!({ "metadata": metadata, "spec": { "containers": [container] }, "status": status });
        for key in ["namespace", "name", "uid"] {
            object["metadata"][key] = "x".into();
        }
        pod(serde_json::from_value(object).unwrap()).unwrap().pod
    }

    #[test]
    fn only_a_pod_that_the_scheduler_refused_for_want_of_a_node_is_demand() {
        let refused = |message| json!([{ "type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message }]);
        let placement = |status| read(json!({}), status).placement;
        assert_eq!(placement(json!({ "conditions": refused("0/3 nodes are available") })), Placement::Unschedulable);
        assert!(matches!(
            placement(json!({ "conditions": refused("persistentvolumeclaim \"a\" not found") })),
            Placement::Withheld(_)
        ));
        assert_eq!(
            placement(json!({ "conditions": refused(""), "nominatedNodeName": "a" })),
            Placement::Nominated("a".into())
        );
        assert_eq!(placement(json!({})), Placement::Undecided);
    }

    #[test]
    fn the_other_autoscalers_marks_and_ray_heads_are_honoured() {
        let protected = |metadata| read(metadata, json!({})).protected_by.is_some();
        assert!(protected(json!({ "annotations": { DO_NOT_DISRUPT: "true" } })));
        assert!(protected(json!({ "annotations": { SAFE_TO_EVICT: "false" } })));
        assert!(protected(json!({ "annotations": { SAFE_TO_EVICT: "true" }, "labels": { RAY_ROLE: "head" } })));
        assert!(!protected(json!({ "annotations": { SAFE_TO_EVICT: "true" }, "labels": { RAY_ROLE: "worker" } })));
    }

    #[test]
    fn a_deletion_is_dated_from_its_request() {
        let pod =
            read(json!({ "deletionTimestamp": "1970-01-01T00:10:00Z", "deletionGracePeriodSeconds": 90 }), json!({}));
        assert_eq!(pod.deletion, Some(Deletion { requested_at: Timestamp(510), grace_ends_at: Timestamp(600) }));
    }

    #[test]
    fn a_pod_that_the_scheduler_refused_has_not_been_bound() {
        let bound_at = |status| {
            let scheduled =
                json!({ "type": "PodScheduled", "status": status, "lastTransitionTime": "1970-01-01T00:02:00Z" });
            read(json!({}), json!({ "conditions": [scheduled] })).bound_at.map(|at| at.0)
        };
        assert_eq!(["True", "False"].map(bound_at), [Some(120), None]);
    }

    #[test]
    fn readiness_that_came_back_days_later_is_no_start_up_time() {
        let at = |kind, time| json!({ "type": kind, "status": "True", "lastTransitionTime": time });
        let start_up = |ready| {
            read(json!({}), json!({ "conditions": [at("PodScheduled", "2026-01-01T00:00:00Z"), at("Ready", ready)] }))
                .start_up
        };
        assert_eq!([start_up("2026-01-01T00:08:00Z"), start_up("2026-01-03T00:00:00Z")], [Some(minutes(8)), None]);
    }
}
