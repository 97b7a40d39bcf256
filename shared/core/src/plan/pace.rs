//! Evicts the replicas that share a node a few at a time, so that a move never takes a whole service down.

use std::collections::BTreeMap;

use super::disruption::{at_a_time, is_starting};
use crate::kubernetes::{ClusterView, Placement, Pod};
use crate::memory::Memory;
use crate::time::Timestamp;

/// By controller: how many replicas there are, and how many of them are stopping or starting.
pub(super) struct Pace<'a>(BTreeMap<&'a str, (u32, u32)>);

impl<'a> Pace<'a> {
    pub fn new(view: &'a ClusterView, now: Timestamp, memory: &Memory) -> Self {
        let mut workloads = BTreeMap::<_, (u32, u32)>::new();
        let pods = if memory.drains.values().any(|drain| drain.cause.is_move()) { &view.pods[..] } else { &[] };
        // Replicas that a limit keeps pending are not about to start.
        for pod in pods.iter().filter(|pod| matches!(pod.placement, Placement::Bound(_) | Placement::Undecided)) {
            let Some(controller) = pod.controller() else { continue };
            let (total, disturbed) = workloads.entry(controller).or_default();
            *total += 1;
            *disturbed += u32::from(is_starting(pod, now) || (pod.deletion.is_some() && pod.holds_node(now)));
        }
        Pace(workloads)
    }

    /// Counts the pod as evicted if it may be.
    pub fn admits(&mut self, pod: &Pod) -> bool {
        match pod.controller().filter(|_| pod.ready).and_then(|controller| self.0.get_mut(controller)) {
            Some((total, disturbed)) if *disturbed >= at_a_time(*total) => false,
            Some((_, disturbed)) => {
                *disturbed += 1;
                true
            }
            None => true,
        }
    }
}
