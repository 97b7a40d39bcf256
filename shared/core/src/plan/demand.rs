//! The pods that need a node: those the scheduler cannot place, and those about to lose theirs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::draft::Draft;
use super::supply::{Ask, Bin, Supply};
use super::survey::{PoolView, Survey};
use crate::kubernetes::{ClusterView, Owner, Placement, Pod};
use crate::memory::Doubt;
use crate::reason::{DrainCause, LaunchCause};
use crate::time::{Timestamp, minutes, seconds};

/// How long the scheduler gets to use room that we can see, before we take it to know better.
const SCHEDULER_GRACE: Duration = seconds(30);
const DOUBT_LIFETIME: Duration = minutes(60);
/// Keeps the memory item small. Pods beyond it wait for a place.
const MAX_DOUBTS: usize = 300;

/// Pods that are interchangeable to the planner.
pub(super) struct Class<'a> {
    pub ask: Ask<'a>,
    pub cause: LaunchCause,
    /// Set for pods that the scheduler keeps off nodes that seem to fit: where not to try again.
    pub ruled_out: Option<BTreeSet<String>>,
    /// Oldest first. The first `placed` of them have room.
    pub pods: Vec<&'a Pod>,
    pub placed: usize,
}

impl<'a> Class<'a> {
    pub fn unplaced(&self) -> &[&'a Pod] {
        &self.pods[self.placed..]
    }

    pub fn rules_out(&self, view: &PoolView) -> bool {
        self.ruled_out.as_ref().is_some_and(|places| places.contains(&place(view)))
    }

    /// How many of the unplaced pods `bin` can take.
    pub fn takers(&self, bin: &Bin, draft: &Draft) -> usize {
        let refused = self.ruled_out.is_some()
            && (bin.pool.is_some_and(|view| self.rules_out(&view))
                || (bin.node.is_some() && idle_for(bin, draft).is_none_or(|idle| idle >= SCHEDULER_GRACE)));
        if refused {
            0
        } else {
            self.unplaced().len().min(usize::try_from(bin.room_for(self.ask)).unwrap_or(usize::MAX))
        }
    }
}

/// In the order of service: by pod priority, then group priority; running pods before new ones; large before small.
pub(super) fn classes<'a>(
    survey: &Survey<'a>,
    view: &'a ClusterView,
    draft: &mut Draft,
    supply: &Supply<'a>,
) -> Vec<Class<'a>> {
    let pending: Vec<_> = view
        .pods
        .iter()
        .filter(|pod| pod.placement == Placement::Unschedulable && pod.deletion.is_none() && pod.owner != Owner::Node)
        .collect();
    let waiting: BTreeSet<_> = pending.iter().map(|pod| pod.uid.as_str()).collect();
    draft
        .memory
        .doubts
        .retain(|uid, doubt| waiting.contains(uid.as_str()) && survey.now.since(doubt.since) < DOUBT_LIFETIME);

    let mut alike = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in pending {
        let ask = Ask { requirements: &pod.requirements, zone: None };
        alike
            .entry((pod.priority, LaunchCause::PendingPods, ask, ruled_out(pod, ask, draft, supply)))
            .or_default()
            .push(pod);
    }
    for (pod, ask) in displaced(survey, view, draft) {
        alike.entry((pod.priority, LaunchCause::DisplacedPods, ask, None)).or_default().push(pod);
    }

    let mut classes = Vec::new();
    for ((priority, cause, ask, ruled_out), mut pods) in alike {
        pods.sort_by_key(|pod| pod.created_at);
        let fitting = survey.pools.iter().filter(|pool| supply.template(pool).room_for(ask) > 0);
        let group_priority = fitting.filter_map(|pool| pool.group).map(|group| group.priority).max();
        let rank = Reverse((priority, group_priority, cause == LaunchCause::DisplacedPods, &ask.requirements.requests));
        classes.push((rank, Class { ask, cause, ruled_out, pods, placed: 0 }));
    }
    classes.sort_by_key(|(rank, _)| *rank);
    classes.into_iter().map(|(_, class)| class).collect()
}

/// Starts the scheduler's grace for pending pods that were just given room on a Ready node.
pub(super) fn start_doubts(pods: &[&Pod], draft: &mut Draft) {
    for pod in pods.iter().filter(|pod| pod.placement == Placement::Unschedulable) {
        if draft.memory.doubts.len() < MAX_DOUBTS {
            draft
                .memory
                .doubts
                .entry(pod.uid.clone())
                .or_insert(Doubt { since: draft.now, ruled_out: BTreeSet::new() });
        }
        draft.wake_in(SCHEDULER_GRACE);
    }
}

/// If even an empty node does not take the pod, another like it would not either.
fn ruled_out(pod: &Pod, ask: Ask, draft: &mut Draft, supply: &Supply) -> Option<BTreeSet<String>> {
    let doubt = draft.memory.doubts.get(&pod.uid).filter(|doubt| draft.now.since(doubt.since) >= SCHEDULER_GRACE)?;
    let spurned = supply.bins.iter().filter(|bin| {
        bin.empty && idle_for(bin, draft).is_some_and(|idle| idle >= SCHEDULER_GRACE) && bin.room_for(ask) > 0
    });
    let places: BTreeSet<_> =
        spurned.filter_map(|bin| bin.pool.as_ref().map(place)).chain(doubt.ruled_out.iter().cloned()).collect();
    draft.memory.doubts.get_mut(&pod.uid)?.ruled_out.clone_from(&places);
    Some(places)
}

fn idle_for(bin: &Bin, draft: &Draft) -> Option<Duration> {
    draft.memory.idle_since.get(bin.instance?).map(|&since| draft.now.since(since))
}

fn place(view: &PoolView) -> String {
    format!("{}/{}", view.pool.group, view.pool.zone)
}

/// Pods on leaving nodes that will be created again, and have not been yet.
///
/// A ReplicaSet makes the successor as soon as the eviction starts, and a StatefulSet only once the pod is
/// gone. Setting successors off against terminating pods counts each replica once in both cases.
fn displaced<'a>(survey: &Survey<'a>, view: &'a ClusterView, draft: &Draft) -> Vec<(&'a Pod, Ask<'a>)> {
    let mut needs = Vec::new();
    let mut terminating = BTreeMap::<&str, (Timestamp, Vec<_>)>::new();
    for machine in &survey.machines {
        let drained = draft.memory.drains.get(machine.id).is_some_and(|drain| drain.cause != DrainCause::Idle);
        for &pod in machine.workloads.iter().filter(|_| drained || machine.notice.is_some()) {
            let Some(controller) = pod.controller() else { continue };
            let need = (pod, Ask::leaving(pod, machine));
            match pod.deletion {
                None => needs.push(need),
                Some(deletion) => {
                    let (earliest, pods) = terminating.entry(controller).or_insert((deletion.requested_at, Vec::new()));
                    *earliest = deletion.requested_at.min(*earliest);
                    pods.push(need);
                }
            }
        }
    }
    for pod in view.pods.iter().filter(|pod| pod.deletion.is_none()) {
        let Some((earliest, pods)) = pod.controller().and_then(|controller| terminating.get_mut(controller)) else {
            continue;
        };
        // A successor that the scheduler has not looked at yet is counted nowhere else.
        if pod.created_at >= *earliest && pod.placement != Placement::Undecided {
            pods.pop();
        }
    }
    needs.extend(terminating.into_values().flat_map(|(_, pods)| pods));
    needs
}
