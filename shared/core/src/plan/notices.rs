//! Empties nodes that AWS is about to take back. `lowering` frees their slots, and `growth` replaces them.

use std::time::Duration;

use super::draft::Draft;
use super::drains::{EVICTION_RETRY, drain_action};
use super::outlook;
use super::survey::{Machine, Survey};
use crate::action::Action;
use crate::kubernetes::Node;
use crate::memory::SlotRelease;
use crate::reason::{Decision, Trouble, WaitReason};
use crate::snapshot::{Fate, Notice};
use crate::time::seconds;

/// For the wake-up and the call, on top of a pod's grace period.
const SIGNAL_MARGIN: Duration = seconds(10);
/// A budget gets at least this long to let an eviction through.
const EVICTION_CHANCE: Duration = seconds(5);

pub(super) fn evacuate(survey: &Survey, draft: &mut Draft) {
    for machine in &survey.machines {
        let Some(notice) = machine.notice else {
            if machine.pool.pool.is_spot() && machine.evictable().any(|pod| pod.is_ray_head) {
                draft.wait(machine.subject(), WaitReason::RayHeadOnSpot);
            }
            continue;
        };
        if !draft.memory.noticed.contains_key(machine.id) {
            draft.memory.noticed.insert(machine.id.clone(), SlotRelease::default());
            outlook::note_loss(machine, draft);
            draft.set_back(&machine.pool, Trouble::Reclaimed);
            draft.decisions.push(Decision::Evacuate {
                instance: machine.id.clone(),
                pool: machine.pool.pool.reference(),
                deadline: notice.deadline,
            });
        }
        if let Some(node) = machine.node {
            empty(survey, machine, node, notice, draft);
        }
    }
    settle_overdue(survey, draft);
}

/// No pod is spared: the instance ends regardless, and a pod that is never told cannot save its work.
fn empty(survey: &Survey, machine: &Machine, node: &Node, notice: &Notice, draft: &mut Draft) {
    let lead = machine
        .pool
        .group
        .filter(|_| !machine.pool.is_rebalanced())
        .map_or(Notice::WARNING, |group| group.drain_before);
    let evict_at = notice.deadline - lead;
    let evicting = lead >= Notice::WARNING || draft.reached(evict_at);
    if let Some(action) = drain_action(machine, node, |_| evicting) {
        draft.actions.push(action);
        draft.wake_in(EVICTION_RETRY);
    }
    let budgets = || survey.kubernetes.iter().flat_map(|view| &view.budgets);
    for pod in machine.evictable().filter(|pod| budgets().any(|budget| budget.covers(pod))) {
        let signal_at = (notice.deadline - pod.grace - SIGNAL_MARGIN).max(evict_at + EVICTION_CHANCE);
        if draft.reached(signal_at) && node.unschedulable && draft.now < notice.deadline {
            draft.actions.push(Action::DeletePod { node: node.name.clone(), pod: pod.into() });
            draft.decisions.push(Decision::Signal { instance: machine.id.clone(), pod: pod.full_name() });
        }
    }
}

fn settle_overdue(survey: &Survey, draft: &mut Draft) {
    for (id, notice) in &survey.snapshot.notices {
        let Some(&fate) = survey.snapshot.overdue.get(id) else { continue };
        // A lifecycle hook can keep a dead instance listed for half an hour. Its notice keeps it off the caps.
        let listed = survey
            .snapshot
            .scaling_groups
            .get(&notice.pool)
            .is_some_and(|scaling| scaling.instances.iter().any(|instance| instance.id == *id));
        if fate == Fate::Alive {
            draft.actions.push(Action::Reap { instance: id.clone() });
            draft.decisions.push(Decision::Reap { instance: id.clone() });
        } else if !listed {
            draft.actions.push(Action::ForgetNotice { instance: id.clone() });
        }
    }
}
