//! Starts a pod's replacement while the pod still serves. docs/hand-over.md gives the reasons.
//!
//! All that a hand-over needs is written on the released pod, so any round can carry it on. A released pod that no round
//! wants is given back.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::action::Write;
use spotfall_core::kubernetes::{Deployment, Pod, Released};
use spotfall_core::reason::{Blocker, Decision, NoHandOver};
use spotfall_core::time::{LANDING_TIME, POLL, Timestamp, minutes};

use crate::cluster::{Cluster, ManagedNode};
use crate::plan::Plan;

/// A ReplicaSet creates a pod within seconds, unless something refuses it.
const CREATION_TIMEOUT: Duration = minutes(1);
/// After each hand-over in a row that did not finish. The last is repeated, which makes at most five tries in a day.
const RESTS: [Duration; 3] = [minutes(60), minutes(4 * 60), minutes(12 * 60)];
const REMEMBERED_FOR: Duration = minutes(24 * 60);
/// Keeps the memory item small.
const MAX_REMEMBERED: usize = 200;

/// By the uid of the ReplicaSet.
pub type Failures = BTreeMap<String, Failure>;

/// By the uid of the pod: when a release was sent that no listing has shown, and that may still land.
pub type SentReleases = BTreeMap<String, Timestamp>;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    at: Timestamp,
    in_a_row: usize,
    /// No replacement was created. Otherwise one was, and it never turned Ready.
    was_refused: bool,
}

/// How a pod that has not been released can leave its node.
pub(super) enum Way<'a> {
    HandOver(&'a Deployment),
    /// With no cause, it is not Ready, and so has nothing to hand over.
    StopFirst(Option<NoHandOver>),
    Wait(Blocker),
}

/// Of one ReplicaSet, without the pods that are stopping.
#[derive(Default)]
struct Replicas {
    owned: u32,
    /// Released or not.
    ready: u32,
    released: u32,
    /// Those of `owned` whose release may still land.
    in_doubt: u32,
    /// How many have to stay Ready: the most that its released pods name, or that it owns now.
    to_keep: u32,
}

pub(super) struct HandOvers<'a> {
    cluster: &'a Cluster<'a>,
    pub failures: Failures,
    pub sent: SentReleases,
    by_controller: HashMap<&'a str, Replicas>,
    /// The uids of the released pods that this plan goes on with.
    wanted: HashSet<&'a str>,
    /// The namespaces with a released pod. Until it has gone, it takes up their quota.
    overlapping: HashSet<&'a str>,
    /// Those in which this plan has released one.
    released_in: HashSet<&'a str>,
}

impl<'a> HandOvers<'a> {
    pub fn new(cluster: &'a Cluster<'a>, mut failures: Failures, mut sent: SentReleases) -> Self {
        sent.retain(|_, at| cluster.now.since(*at) <= LANDING_TIME);
        failures.retain(|_, failure| cluster.now.since(failure.at) < REMEMBERED_FOR);
        let mut by_controller = HashMap::<_, Replicas>::new();
        let pods = cluster.kubernetes.iter().filter(|_| cluster.deployments.are_listed).flat_map(|view| &view.pods);
        let overlapping = pods.clone().filter(|pod| pod.released.is_some()).map(|pod| pod.namespace.as_str()).collect();
        let handed_over = pods.clone().filter(|pod| pod.released.is_some() && pod.deletion.is_some());
        handed_over.filter_map(Pod::controller).for_each(|controller| _ = failures.remove(controller));
        for pod in pods.filter(|pod| pod.deployment.is_some() && pod.deletion.is_none()) {
            let Some(controller) = pod.controller() else { continue };
            let replicas = by_controller.entry(controller).or_default();
            replicas.ready += u32::from(pod.ready);
            match pod.released {
                Some(released) => {
                    sent.remove(&pod.uid);
                    (replicas.released, replicas.to_keep) =
                        (replicas.released + 1, replicas.to_keep.max(released.ready_replicas))
                }
                None => {
                    replicas.owned += 1;
                    replicas.in_doubt += u32::from(sent.contains_key(&pod.uid));
                }
            }
        }
        for replicas in by_controller.values_mut() {
            replicas.to_keep = replicas.to_keep.max(replicas.ready.saturating_sub(replicas.released));
        }
        let (wanted, released_in) = Default::default();
        HandOvers { cluster, failures, sent, by_controller, wanted, overlapping, released_in }
    }

    pub fn way(&self, pod: &'a Pod) -> Way<'a> {
        let failure = pod.controller().and_then(|controller| self.failures.get(controller));
        let until = |failure: &Failure| failure.at + RESTS[failure.in_a_row.clamp(1, RESTS.len()) - 1];
        let failure = failure.filter(|failure| self.cluster.now < until(failure));
        match (self.cluster.deployments.can_run_twice(pod), failure) {
            _ if !pod.ready => Way::StopFirst(None),
            _ if pod.deployment.is_some() && !self.cluster.deployments.are_listed => {
                Way::Wait(Blocker::DeploymentsUnknown)
            }
            (Err(NoHandOver::Quota { .. }), _) if self.overlapping.contains(pod.namespace.as_str()) => {
                Way::Wait(Blocker::OthersLeaving)
            }
            (Err(why), _) => Way::StopFirst(Some(why)),
            (_, Some(Failure { was_refused: true, .. })) => Way::StopFirst(Some(NoHandOver::ReplacementRefused)),
            (_, Some(failure)) => Way::Wait(Blocker::HandOverFailed { pod: pod.full_name(), until: until(failure) }),
            (Ok(Deployment { is_rolling_out: true, namespace, name, .. }), _) => {
                Way::Wait(Blocker::RollingOut { deployment: format!("{namespace}/{name}") })
            }
            (Ok(deployment), None) => Way::HandOver(deployment),
        }
    }

    /// What a quota has left shows only once the last replacement has been created.
    pub fn has_surge_left(&self, pod: &Pod, deployment: &Deployment) -> bool {
        let namespace = pod.namespace.as_str();
        let own = u32::from(self.sent.contains_key(&pod.uid));
        self.of(pod).is_some_and(|it| it.released + it.in_doubt.saturating_sub(own) < deployment.max_surge)
            && !(self.released_in.contains(namespace) && self.cluster.deployments.has_a_quota(namespace))
    }

    pub fn has_released(&self) -> bool {
        !self.released_in.is_empty()
    }

    pub fn release(&mut self, pod: &'a Pod) -> Released {
        self.released_in.insert(&pod.namespace);
        self.overlapping.insert(&pod.namespace);
        let replicas = self.by_controller.entry(pod.controller().unwrap_or_default()).or_default();
        replicas.released += 1;
        replicas.in_doubt = replicas.in_doubt.saturating_sub(self.sent.remove(&pod.uid).is_some().into());
        if self.sent.len() < MAX_REMEMBERED {
            self.sent.insert(pod.uid.clone(), self.cluster.now);
        }
        Released { at: self.cluster.now, ready_replicas: replicas.to_keep }
    }

    /// Whether enough replicas are Ready without this released pod. If so, it is counted as gone.
    pub fn take_if_replaced(&mut self, pod: &'a Pod) -> bool {
        let deployment = self.cluster.deployments.of(pod).filter(|deployment| !deployment.is_rolling_out);
        let replicas = pod.controller().and_then(|controller| self.by_controller.get_mut(controller));
        let (Some(released), Some(deployment), Some(replicas)) = (pod.released, deployment, replicas) else {
            return false;
        };
        let is_replaced = !pod.ready || replicas.ready > released.ready_replicas.min(deployment.replicas);
        if is_replaced {
            replicas.ready -= u32::from(pod.ready);
            self.wanted.insert(&pod.uid);
        }
        is_replaced
    }

    /// Keeps the pod released, unless its Deployment has changed under it or has made no replacement.
    pub fn go_on_with(&mut self, pod: &'a Pod) {
        let Cluster { deployments, now, .. } = self.cluster;
        let deployment = deployments.of(pod).filter(|deployment| !deployment.is_rolling_out);
        let is_short =
            |deployment: &Deployment| self.of(pod).is_none_or(|replicas| replicas.owned < deployment.replicas);
        if deployment.is_some_and(is_short) && pod.released.is_some_and(|it| now.since(it.at) >= CREATION_TIMEOUT) {
            self.note_failure(pod, true);
        } else if deployment.is_some() || !deployments.are_listed {
            self.keep(pod);
        }
    }

    pub fn keep(&mut self, pod: &'a Pod) {
        self.wanted.insert(&pod.uid);
    }

    pub fn note_failure(&mut self, pod: &Pod, was_refused: bool) {
        let (Some(controller), at) = (pod.controller(), self.cluster.now) else { return };
        let before = self.failures.get(controller).copied();
        // Several of its pods can fail together, and one can be seen again before it is given back.
        let in_a_row = before.map_or(1, |before| before.in_a_row + usize::from(at.since(before.at) >= RESTS[0]));
        if before.is_some() || self.failures.len() < MAX_REMEMBERED {
            self.failures.insert(controller.to_owned(), Failure { at, in_a_row, was_refused });
        }
    }

    /// A pod whose instance is ending is left alone: its ReplicaSet would delete the replacement in its favour.
    pub fn restore_the_rest(&self, plan: &mut Plan) {
        for node in self.cluster.members() {
            for pod in released(node).filter(|pod| !self.wanted.contains(pod.uid.as_str())) {
                plan.write(Write::Restore { pod: pod.into() });
                plan.decisions.push(Decision::Restore { instance: node.id.clone(), pod: pod.full_name() });
                plan.wake.after(POLL);
                let failure = pod.controller().and_then(|controller| self.failures.get(controller));
                if failure.is_some_and(|failure| failure.was_refused && failure.at == self.cluster.now) {
                    let (instance, why) = (node.id.clone(), NoHandOver::ReplacementRefused);
                    plan.decisions.push(Decision::NoHandOver { instance, pod: pod.full_name(), why });
                }
            }
        }
    }

    fn of(&self, pod: &Pod) -> Option<&Replicas> {
        self.by_controller.get(pod.controller()?)
    }
}

pub(super) fn released<'a>(node: &ManagedNode<'a>) -> impl Iterator<Item = &'a Pod> {
    node.evictable().filter(|pod| pod.released.is_some())
}
