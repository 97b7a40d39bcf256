//! Whether a node's pods may be moved by choice.

use std::collections::HashMap;

use super::draft::Draft;
use super::survey::{BOOT_TIMEOUT, Machine, Survey};
use crate::kubernetes::{ClusterView, DisruptionBudget, Owner, Placement, Pod};
use crate::reason::Blocker;
use crate::time::Timestamp;

/// At most one in this many of a workload's pods is moved at a time, whatever its budget allows.
const MOVING_SHARE: u32 = 4;

pub(super) struct Disruptions<'a> {
    /// Each budget, with what it allows after the drains under way.
    budgets: Vec<(&'a DisruptionBudget, u32)>,
    workloads: HashMap<&'a str, Replicas>,
}

#[derive(Default)]
struct Replicas {
    total: u32,
    disturbed: u32,
}

pub(super) fn at_a_time(replicas: u32) -> u32 {
    (replicas / MOVING_SHARE).max(1)
}

/// A pod that has been failing for long is not about to come up, and waiting for it would never end.
pub(super) fn is_starting(pod: &Pod, now: Timestamp) -> bool {
    !pod.ready && pod.deletion.is_none() && now.since(pod.created_at) < 2 * BOOT_TIMEOUT
}

pub(super) fn pod_that_must_stay(machine: &Machine) -> Option<Blocker> {
    machine.evictable().find_map(|pod| match (pod.protected_by, &pod.owner) {
        (Some(by), _) => Some(Blocker::Protected { pod: pod.full_name(), by: by.to_owned() }),
        (None, Owner::Nobody) => Some(Blocker::NoController { pod: pod.full_name() }),
        (None, Owner::Node | Owner::Controller(_)) => None,
    })
}

impl<'a> Disruptions<'a> {
    pub fn new(survey: &Survey<'a>, view: &'a ClusterView, draft: &Draft) -> Self {
        let mut workloads = HashMap::<_, Replicas>::new();
        for pod in view.pods.iter().filter(|pod| matches!(pod.placement, Placement::Bound(_))) {
            let Some(controller) = pod.controller() else { continue };
            let replicas = workloads.entry(controller).or_default();
            replicas.total += u32::from(!pod.is_ray_head);
            replicas.disturbed += u32::from(is_starting(pod, survey.now));
        }
        let budgets = view.budgets.iter().map(|budget| (budget, budget.disruptions_allowed)).collect();
        let mut disruptions = Disruptions { budgets, workloads };
        for machine in survey.machines.iter().filter(|machine| machine.notice.is_some() || draft.is_draining(machine)) {
            disruptions.reserve(machine);
        }
        disruptions
    }

    pub fn blocker(&self, machine: &Machine, draft: &Draft) -> Option<Blocker> {
        let resting = || draft.memory.spared_until.get(machine.id).map(|&until| Blocker::Resting { until });
        let spent_budget = || {
            let (budget, _) = self
                .budgets
                .iter()
                .find(|(budget, left)| *left == 0 && machine.evictable().any(|pod| budget.covers(pod)))?;
            Some(Blocker::Budget { budget: format!("{}/{}", budget.namespace, budget.name) })
        };
        let updating = machine.pool.updating.then_some(Blocker::PoolUpdating);
        pod_that_must_stay(machine).or(updating).or_else(spent_budget).or_else(resting)
    }

    /// A pod for which a restart means an outage or lost work, and that has not opted in.
    pub fn not_worth_a_restart(&self, machine: &Machine) -> Option<Blocker> {
        let is_alone = |pod: &Pod| {
            pod.controller()
                .and_then(|controller| self.workloads.get(controller))
                .is_none_or(|replicas| replicas.total < 2)
        };
        machine.evictable().filter(|pod| !pod.restartable).find_map(|pod| {
            if pod.runs_to_completion || pod.gang.is_some() {
                Some(Blocker::WouldLoseWork { pod: pod.full_name() })
            } else {
                is_alone(pod).then(|| Blocker::OnlyReplica { pod: pod.full_name() })
            }
        })
    }

    /// Moving a Ready pod while its siblings are starting could take the whole service down.
    pub fn siblings_starting(&self, machine: &Machine) -> Option<Blocker> {
        let pod = machine.evictable().filter(|pod| pod.ready).find(|pod| {
            let replicas = pod.controller().and_then(|controller| self.workloads.get(controller));
            replicas.is_some_and(|replicas| replicas.disturbed >= at_a_time(replicas.total))
        })?;
        Some(Blocker::SiblingsStarting { pod: pod.full_name() })
    }

    /// Counts the machine's pods as already gone, for the rest of this plan.
    pub fn reserve(&mut self, machine: &Machine) {
        for pod in machine.evictable() {
            for (_, left) in self.budgets.iter_mut().filter(|(budget, _)| budget.covers(pod)) {
                *left = left.saturating_sub(1);
            }
            if let Some(replicas) = pod.controller().and_then(|controller| self.workloads.get_mut(controller)) {
                replicas.disturbed += 1;
            }
        }
    }
}
