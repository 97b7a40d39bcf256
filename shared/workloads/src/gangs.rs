//! Tells a multi-node job by the marks that its controller or scheduler puts on its pods.

use k8s_openapi::api::core::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use spotfall_core::kubernetes::Gang;

use crate::objects::annotation;

/// Names a gang, or with `none`, overrules every other mark.
pub(crate) const OWN_MARK: &str = "spotfall/gang";
pub(crate) const LEADER_WORKER_GROUP: &str = "leaderworkerset.sigs.k8s.io/group-key";
pub(crate) const LEADER_WORKER_SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
pub(crate) const TRAINING_JOB: &str = "training.kubeflow.org/job-name";
pub(crate) const RAY_REPLICA: &str = "ray.io/worker-group-replica-name";
/// The training operator sets it for a job with an elastic policy, which runs with any number of workers.
const ELASTIC_VARIABLE: &str = "PET_RDZV_BACKEND";
const KUEUE_GROUP: &str = "kueue.x-k8s.io/pod-group-name";
const SCHEDULERS_GROUPS: [&str; 2] = ["scheduling.x-k8s.io/pod-group", "scheduling.k8s.io/group-name"];

pub(crate) fn gang(metadata: &ObjectMeta, spec: &api::PodSpec) -> Option<Gang> {
    let mark = |key: &str| {
        metadata.labels.as_ref().and_then(|labels| labels.get(key)).map(String::as_str).or(annotation(metadata, key))
    };
    // Volcano makes up a group of this form for any pod that it schedules.
    let scheduled = SCHEDULERS_GROUPS.into_iter().find_map(mark).filter(|name| !name.starts_with("podgroup-"));
    let is_elastic = || {
        spec.containers
            .iter()
            .flat_map(|container| container.env.iter().flatten())
            .any(|variable| variable.name == ELASTIC_VARIABLE)
    };
    let name = mark(OWN_MARK)
        .or(mark(LEADER_WORKER_GROUP).filter(|_| mark(LEADER_WORKER_SIZE) != Some("1")))
        .or(mark(RAY_REPLICA))
        .or(scheduled)
        .or(mark(KUEUE_GROUP))
        .or(mark(TRAINING_JOB).filter(|_| !is_elastic()))
        .filter(|name| *name != "none")?;
    Some(Gang { name: format!("{}/{name}", metadata.namespace.as_deref()?), has_scheduler: scheduled.is_some() })
}
