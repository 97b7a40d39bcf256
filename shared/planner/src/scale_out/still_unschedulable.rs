//! Bounds what is bought for pods that stay pending beside the nodes that were bought for them, whatever the cause.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::kubernetes::{Placement, Pod, Requirements};
use spotfall_core::names::fingerprint;
use spotfall_core::offering::Offering;
use spotfall_core::time::{Timestamp, minutes, seconds};
use spotfall_core::units::count;
use spotfall_core::wake::Wake;

use crate::cluster::{Cluster, NodeState};
use crate::scheduling::{NodeInfo, PodRequirements, Scheduler};

/// How long kube-scheduler gets to use room that we can see, before we take it to know better.
const SCHEDULER_GRACE: Duration = seconds(30);
/// From joining until a node is usable and kube-scheduler has had its grace, as a rule.
const JOINING: Duration = minutes(3);
/// The first tries go to one zone or group after another with no wait, as the cause is often one of place.
const QUICK_TRIES: u32 = 3;
const SHORT_BACKOFF: Duration = minutes(60);
/// With the quick tries, it makes five in the first day.
const LONG_BACKOFF: Duration = minutes(8 * 60);
/// Keeps the memory item small. Half of it is kept for workloads that have been refused.
const MAX_WORKLOADS: usize = 400;

/// By `key`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct StillUnschedulable(BTreeMap<String, Watched>);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Watched {
    /// When they were first seen to have room on a Ready node.
    since: Timestamp,
    ruled_out: RuledOut,
    /// When a new node last failed to take them. A pod that came later gets its own chance.
    refused_at: Option<Timestamp>,
    refusals: u32,
    /// How many were pending. Once there are fewer, one may have been bound, so the count starts again.
    pods: u32,
}

/// `group/zone` pairs where even an empty node did not take the pod, so that another like it would not.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RuledOut(BTreeSet<String>);

/// What may be done for a pending pod.
#[derive(Clone)]
pub(super) enum Verdict {
    /// It is demand. With a value, kube-scheduler has had its chance to use the room that there is.
    Serve(Option<RuledOut>),
    /// A node has just come up for it.
    WaitForScheduler,
    BackOff,
}

/// Pods of one owner that ask for the same fare alike, so a thousand replicas take one entry.
fn key(pod: &Pod) -> String {
    let (namespace, owner) = owner(pod);
    fingerprint(&[namespace, owner, &format!("{:?}", pod.requirements)])
}

/// A rollout that is stuck has pending pods in two ReplicaSets, which would each be bought for.
fn owner(pod: &Pod) -> (&str, &str) {
    (&pod.namespace, pod.deployment.as_deref().or(pod.controller()).unwrap_or(&pod.uid))
}

fn by_workload<'a>(pods: impl Iterator<Item = &'a Pod>) -> impl Iterator<Item = Vec<&'a Pod>> {
    let mut alike = BTreeMap::<(_, &Requirements), Vec<_>>::new();
    pods.for_each(|pod| alike.entry((owner(pod), &pod.requirements)).or_default().push(pod));
    alike.into_values().map(|mut pods| {
        pods.sort_by_key(|pod| pod.created_at);
        pods
    })
}

impl StillUnschedulable {
    /// Starts kube-scheduler's grace for pending pods that were just given room on a Ready node.
    pub fn watch(&mut self, pods: &[&Pod], now: Timestamp, wake: &mut Wake) {
        for pods in by_workload(pods.iter().copied().filter(|pod| pod.placement == Placement::Unschedulable)) {
            if self.0.len() < MAX_WORKLOADS / 2 {
                self.0.entry(key(pods[0])).or_insert(Watched { since: now, ..Watched::default() });
            }
            wake.after(SCHEDULER_GRACE);
        }
    }

    pub fn judge<'a>(
        &mut self,
        pending: Vec<&'a Pod>,
        cluster: &Cluster<'a>,
        scheduler: &Scheduler<'a>,
        wake: &mut Wake,
    ) -> Vec<(&'a Pod, Verdict)> {
        let mut before = std::mem::take(&mut self.0);
        let ready: Vec<_> =
            scheduler.nodes().iter().filter(|info| info.offering.is_some() && info.object().is_some()).collect();
        let empty: Vec<_> = ready.iter().copied().filter(|info| info.empty && info.idle_for.is_some()).collect();
        let is_closed_early =
            |info: &&NodeInfo| !info.open && info.managed.is_some_and(|node| node.state == NodeState::Booting);
        let closed_early: Vec<_> = scheduler.nodes().iter().filter(is_closed_early).collect();
        if before.is_empty() && empty.is_empty() && closed_early.is_empty() {
            return pending.into_iter().map(|pod| (pod, Verdict::Serve(None))).collect();
        }
        let mut verdicts = Vec::new();
        for pods in by_workload(pending.into_iter()) {
            let (key, needs) = (key(pods[0]), scheduler.requirements(pods[0]));
            let has_room = || ready.iter().any(|info| info.room_for(&needs) > 0);
            let mut watched = (before.remove(&key)).filter(|watched| {
                watched.covered(&pods) >= watched.pods.max(1) && (watched.refusals > 0 || has_room())
            });
            let evidence = Evidence { needs: &needs, scheduler, now: cluster.now };
            let mut is_too_soon = closed_early.iter().any(|info| evidence.came_for_it(info));
            for info in if watched.is_some() { &ready } else { &empty } {
                match evidence.was_refused_by(info, watched.as_ref()) {
                    Some(true) => {
                        let first = Watched { since: cluster.now - SCHEDULER_GRACE, ..Watched::default() };
                        watched.get_or_insert(first).note_refusal(info, cluster.now);
                    }
                    Some(false) => is_too_soon = true,
                    None => {}
                }
            }
            let covered = watched.as_ref().map_or(0, |watched| watched.covered(&pods));
            let verdict = watched.as_mut().map_or(Verdict::Serve(None), |watched| watched.verdict(&evidence, cluster));
            // One node is enough to find out, unless they need each other.
            let tries_one = needs.pod.gang.is_none() && watched.as_ref().is_some_and(|watched| watched.refusals > 0);
            for (position, pod) in (0..).zip(pods) {
                let verdict = match &verdict {
                    _ if is_too_soon => Verdict::WaitForScheduler,
                    _ if position >= covered => Verdict::Serve(None),
                    _ if position > 0 && tries_one => Verdict::BackOff,
                    verdict => verdict.clone(),
                };
                verdicts.push((pod, verdict));
            }
            if is_too_soon {
                wake.after(SCHEDULER_GRACE);
            }
            if let Some(watched) = watched.filter(|_| self.0.len() < MAX_WORKLOADS) {
                self.0.insert(key, Watched { pods: covered, ..watched });
            }
        }
        verdicts
    }
}

/// What the nodes show about one kind of pod.
struct Evidence<'e, 'a> {
    needs: &'e PodRequirements<'a>,
    scheduler: &'e Scheduler<'a>,
    now: Timestamp,
}

impl<'a> Evidence<'_, 'a> {
    fn would_buy(&self, offering: &Offering) -> bool {
        !offering.is_retired() && self.scheduler.template(offering).room_for(self.needs) > 0
    }

    fn came_for_it(&self, info: &NodeInfo) -> bool {
        let is_new =
            info.managed.and_then(|node| node.object).is_some_and(|node| node.created_at >= self.needs.pod.created_at);
        is_new && info.empty && info.offering.is_some_and(|offering| self.would_buy(offering))
    }

    /// `Some(false)` if that will be known once kube-scheduler has had its grace, and `None` if the node says nothing.
    fn was_refused_by(&self, info: &NodeInfo<'a>, watched: Option<&Watched>) -> Option<bool> {
        let node = info.object()?;
        let stood_empty = info.empty && info.idle_for.is_some_and(|idle| idle >= SCHEDULER_GRACE);
        if info.room_for(self.needs) > 0 {
            let since = watched.filter(|watched| watched.has_had_grace(self.now))?.since;
            // Other pods may fill each new node before it has stood empty.
            let came_since = node.created_at > since && self.now.since(node.created_at) >= JOINING;
            return (stood_empty || (came_since && !info.empty)).then_some(true);
        }
        // The real node is not what its offering promised, so another would be bought in its place, and another.
        (info.idle_for.is_some() && self.came_for_it(info)).then_some(stood_empty)
    }
}

impl Watched {
    /// How many of `pods`, which are oldest first, it is about.
    fn covered(&self, pods: &[&Pod]) -> u32 {
        count(pods.iter().take_while(|pod| pod.created_at <= self.refused_at.unwrap_or(self.since)))
    }

    fn has_had_grace(&self, now: Timestamp) -> bool {
        now.since(self.since) >= SCHEDULER_GRACE
    }

    fn note_refusal(&mut self, info: &NodeInfo, now: Timestamp) {
        self.ruled_out.0.extend(info.offering.map(place));
        // Nodes that were there together are one try.
        if info.object().is_some_and(|node| Some(node.created_at) > self.refused_at) {
            (self.refused_at, self.refusals) = (Some(now), self.refusals + 1);
        }
    }

    fn verdict(&mut self, evidence: &Evidence, cluster: &Cluster) -> Verdict {
        let Some(refused_at) = self.refused_at else {
            return Verdict::Serve(self.has_had_grace(cluster.now).then(RuledOut::default));
        };
        let is_untried = |offering: &Offering| evidence.would_buy(offering) && !self.ruled_out.has_offering(offering);
        let any_untried = cluster.offerings.iter().any(is_untried);
        let backoff = match (self.refusals < QUICK_TRIES, any_untried) {
            (true, true) => Duration::ZERO,
            (true, false) => SHORT_BACKOFF,
            (false, _) => LONG_BACKOFF,
        };
        if cluster.now < refused_at + backoff {
            return Verdict::BackOff;
        }
        if !any_untried {
            self.ruled_out.0.clear();
        }
        Verdict::Serve(Some(self.ruled_out.clone()))
    }
}

impl RuledOut {
    pub fn has_offering(&self, offering: &Offering) -> bool {
        self.0.contains(&place(offering))
    }

    /// Whether kube-scheduler has had its chance to put the pod here, or on a node like it.
    pub fn has_node(&self, info: &NodeInfo) -> bool {
        info.offering.is_some_and(|offering| self.has_offering(offering))
            || (info.object().is_some() && info.idle_for.is_none_or(|idle| idle >= SCHEDULER_GRACE))
    }
}

fn place(offering: &Offering) -> String {
    format!("{}/{}", offering.group, offering.zone)
}
