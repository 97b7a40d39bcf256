//! Bounds what is launched for a pod that seems to fit, yet stays pending for a cause that the planner cannot see.

use std::collections::BTreeSet;
use std::time::Duration;

use super::draft::Draft;
use super::supply::{Bin, Supply};
use super::survey::PoolView;
use crate::kubernetes::{Node, Placement, Pod};
use crate::memory::Doubt;
use crate::time::{minutes, seconds};

/// How long the scheduler gets to use room that we can see, before we take it to know better.
const SCHEDULER_GRACE: Duration = seconds(30);
/// From joining until a node is usable and the scheduler has had its grace, as a rule.
const JOINING: Duration = minutes(3);
const DOUBT_LIFETIME: Duration = minutes(60);
/// Keeps the memory item small. Pods beyond it wait for a place.
const MAX_DOUBTS: usize = 300;

pub(super) fn forget_all_but(pending: &[&Pod], draft: &mut Draft) {
    let waiting: BTreeSet<_> = pending.iter().map(|pod| pod.uid.as_str()).collect();
    let now = draft.now;
    draft.memory.doubts.retain(|uid, doubt| waiting.contains(uid.as_str()) && now.since(doubt.since) < DOUBT_LIFETIME);
}

/// Starts the scheduler's grace for pending pods that were just given room on a Ready node.
pub(super) fn start(pods: &[&Pod], draft: &mut Draft) {
    for pod in pods.iter().filter(|pod| pod.placement == Placement::Unschedulable) {
        if draft.memory.doubts.len() < MAX_DOUBTS {
            let doubt = Doubt { since: draft.now, ruled_out: BTreeSet::new() };
            draft.memory.doubts.entry(pod.uid.clone()).or_insert(doubt);
        }
        draft.wake_in(SCHEDULER_GRACE);
    }
}

/// `None` while the scheduler has its grace. If even an empty node does not take the pod, another like it would not.
pub(super) fn ruled_out<'a>(pod: &'a Pod, draft: &mut Draft, supply: &Supply<'a>) -> Option<BTreeSet<String>> {
    let doubt = draft.memory.doubts.get(&pod.uid).filter(|doubt| draft.now.since(doubt.since) >= SCHEDULER_GRACE)?;
    let ask = supply.ask(pod);
    let spurned = supply.bins().iter().filter(|bin| {
        let stood_empty = bin.empty && idle_for(bin, draft).is_some_and(|idle| idle >= SCHEDULER_GRACE);
        // Other pods may fill each new node before it has stood empty.
        let came_since = |node: &Node| node.created_at > doubt.since && draft.now.since(node.created_at) >= JOINING;
        (stood_empty || bin.node().is_some_and(came_since)) && bin.room_for(&ask) > 0
    });
    let places: BTreeSet<_> =
        spurned.filter_map(|bin| bin.pool.as_ref().map(place)).chain(doubt.ruled_out.iter().cloned()).collect();
    draft.memory.doubts.get_mut(&pod.uid)?.ruled_out.clone_from(&places);
    Some(places)
}

/// Whether the scheduler has had its chance to put a doubted pod here, or on a node like it.
pub(super) fn is_spurned(bin: &Bin, ruled_out: &BTreeSet<String>, draft: &Draft) -> bool {
    bin.pool.is_some_and(|view| ruled_out.contains(&place(&view)))
        || (bin.node().is_some() && idle_for(bin, draft).is_none_or(|idle| idle >= SCHEDULER_GRACE))
}

pub(super) fn place(view: &PoolView) -> String {
    format!("{}/{}", view.pool.group, view.pool.zone)
}

fn idle_for(bin: &Bin, draft: &Draft) -> Option<Duration> {
    draft.memory.idle_since.get(bin.instance?).map(|&since| draft.now.since(since))
}
