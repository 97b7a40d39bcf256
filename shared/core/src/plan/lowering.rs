//! Lowers a pool's desired size without costing it a busy node.
//!
//! If a launch lands just as desired drops, Auto Scaling ends an instance of its own choosing. So every
//! instance is first protected from scale-in, which leaves only the newcomer to choose. EKS does not promise
//! to keep that protection, so it is read back, and if it is missing, launches are suspended as well.

use std::time::Duration;

use super::draft::Draft;
use super::drains::TERMINATE_RETRY;
use super::ledger::Stretch;
use super::requests::POLL;
use super::survey::{Machine, PoolView, Survey};
use crate::action::PoolChange;
use crate::memory::{Lowered, SlotRelease};
use crate::reason::Decision;
use crate::snapshot::{Instance, InstanceState};
use crate::time::{minutes, seconds};
use crate::units::InstanceId;

/// Enough for the usual ways down: protect, suspend, detach and withdraw, and one more try.
const URGENT_ROUNDS: u32 = 5;
const DETACH_ATTEMPTS: u32 = 2;
/// Time for a detach to show, or for throttling to pass.
const DETACH_RETRY: Duration = seconds(3);
/// Protection that has not shown by then is asked for again rather than given up on.
const PROTECTION_READ_BACK: Duration = seconds(30);
/// Left on, protection would get in the way of EKS's own upgrades.
const PROTECTION_LIFETIME: Duration = minutes(2);

/// Whether growth should wait a round, so that demand is withdrawn before it is placed elsewhere.
/// A withdrawal that keeps failing stops holding it up: its slots stay charged instead.
/// Nor does a notice hold it up when there is room for the replacement beside the slot that is lost.
pub(super) fn comes_first(survey: &Survey, draft: &Draft) -> bool {
    let mut doubled = draft.ledger.clone();
    survey.pools.iter().for_each(|view| doubled.add(view, view.noticed_slots()));
    survey.pools.iter().any(|view| {
        let rounds = draft.memory.pools.get(&view.pool.name).map_or(0, |memory| memory.lowering_rounds);
        let can_wait = draft.withdrawals[view.index] == 0 && doubled.passed(survey, view, 0, Stretch::NONE).is_none();
        has_slots_to_free(view, draft) && rounds < URGENT_ROUNDS && !can_wait
    })
}

fn has_slots_to_free(view: &PoolView, draft: &Draft) -> bool {
    // With a raise still in flight, a lower target could be overtaken by it.
    view.settled && !draft.resized.contains(&view.index) && view.noticed_slots() + draft.withdrawals[view.index] > 0
}

pub(super) fn lower(survey: &Survey, draft: &mut Draft) {
    for view in &survey.pools {
        if view.outdated {
            // The withdrawal may yet land, so the guards stay.
            draft.wake_in(POLL);
            continue;
        }
        if !has_slots_to_free(view, draft) {
            lift_guards(view, draft);
            continue;
        }
        let memory = draft.pool_memory(view);
        memory.lowering_rounds = memory.lowering_rounds.saturating_add(1);
        let urgent = memory.lowering_rounds <= URGENT_ROUNDS;
        draft.resized.insert(view.index);

        let actions_before = draft.actions.len();
        step_down(survey, view, draft);
        draft.again |= urgent && draft.actions.len() > actions_before;
        draft.wake_in(POLL);
    }
}

pub(super) fn stand_down(survey: &Survey, draft: &mut Draft) {
    survey.pools.iter().for_each(|view| lift_guards(view, draft));
}

fn step_down(survey: &Survey, view: &PoolView, draft: &mut Draft) {
    let machines: Vec<_> = survey.machines.iter().filter(|machine| machine.pool.index == view.index).collect();
    if !guard(survey, view, &machines, draft) {
        return;
    }
    // Protection that was already there has to outlast this lowering too.
    let memory = draft.pool_memory(view);
    memory.protected_at = memory.protected_at.map(|_| survey.now);
    if view.noticed_slots() > 0 {
        take_out_noticed(view, &machines, draft);
    } else {
        let nodes = draft.withdrawals[view.index];
        let trouble = draft.cooling(view).map(|(trouble, _)| trouble.clone());
        let desired = view.desired - nodes;
        draft.pool_memory(view).lowered = Some(Lowered { desired, at: survey.now });
        draft.change(view, PoolChange::SetDesired { desired });
        draft.decisions.push(Decision::Withdraw { pool: view.pool.reference(), nodes, trouble });
    }
}

/// Once in a plan, and with no wait for the protection to show.
pub(super) fn protect_all(view: &PoolView, draft: &mut Draft) {
    let listed = view.scaling.iter().flat_map(|scaling| &scaling.instances);
    let exposed = listed.filter(|instance| instance.state == InstanceState::InService && !instance.protected);
    let instances: Vec<_> = exposed.map(|instance| instance.id.clone()).collect();
    let now = draft.now;
    if instances.len() > 1 && draft.pool_memory(view).protected_at.replace(now) != Some(now) {
        draft.change(view, PoolChange::Protect { instances, protected: true });
    }
}

/// Whether desired can drop now. If not, takes the next step towards that.
fn guard(survey: &Survey, view: &PoolView, machines: &[&Machine], draft: &mut Draft) -> bool {
    // One that is still booting counts too: held by a lifecycle hook, it could join and take a pod before it ends.
    let members = machines.iter().filter(|machine| machine.is_member());
    let exposed = members.filter_map(|machine| machine.instance).filter(|instance| !instance.protected);
    // Auto Scaling refuses protection to an instance that is not in service yet.
    let (protectable, too_new): (Vec<&Instance>, Vec<_>) =
        exposed.partition(|instance| instance.state == InstanceState::InService);
    if (protectable.is_empty() && too_new.is_empty()) || view.scaling.is_some_and(|scaling| scaling.launches_suspended)
    {
        return true;
    }
    let memory = draft.pool_memory(view);
    let just_tried =
        memory.lowering_rounds > 1 && memory.protected_at.is_some_and(|at| survey.now.since(at) < PROTECTION_READ_BACK);
    if !protectable.is_empty() {
        memory.protected_at = Some(survey.now);
        let instances = protectable.iter().map(|instance| instance.id.clone()).collect();
        draft.change(view, PoolChange::Protect { instances, protected: true });
    }
    if just_tried || !too_new.is_empty() {
        draft.change(view, PoolChange::SuspendLaunches);
    }
    false
}

/// Detaching leaves the pods their two minutes. It is unverified on managed node groups, hence the fallback.
fn take_out_noticed(view: &PoolView, machines: &[&Machine], draft: &mut Draft) {
    let mut detach: Vec<InstanceId> = Vec::new();
    let mut holders: Vec<_> =
        machines.iter().filter(|machine| machine.in_group() && machine.notice.is_some()).collect();
    // Those already tried come first, or a stale read would have another take the same slot out again.
    holders.sort_by_key(|machine| draft.memory.noticed.get(machine.id).is_none_or(|release| release.attempts == 0));
    for machine in holders.into_iter().take(view.noticed_slots() as usize) {
        let release = draft.memory.noticed.get(machine.id).cloned().unwrap_or_default();
        if !draft.reached(release.next_at) {
            continue;
        }
        // One instance that is not in service would fail the whole call.
        let detachable = machine.instance.is_some_and(|instance| instance.state == InstanceState::InService);
        let pause = if detachable && release.attempts < DETACH_ATTEMPTS {
            detach.push(machine.id.clone());
            DETACH_RETRY
        } else {
            draft.change(view, PoolChange::Terminate { instance: machine.id.clone(), decrement: true });
            draft
                .decisions
                .push(Decision::TerminateEarly { instance: machine.id.clone(), pool: view.pool.reference() });
            TERMINATE_RETRY
        };
        draft
            .memory
            .noticed
            .insert(machine.id.clone(), SlotRelease { attempts: release.attempts + 1, next_at: draft.now + pause });
    }
    if !detach.is_empty() {
        draft.change(view, PoolChange::Detach { instances: detach });
    }
}

fn lift_guards(view: &PoolView, draft: &mut Draft) {
    draft.pool_memory(view).lowering_rounds = 0;
    let Some(scaling) = view.scaling else { return };
    // This also undoes the suspension that Auto Scaling imposes after a day of failed launches.
    if scaling.launches_suspended {
        draft.change(view, PoolChange::ResumeLaunches);
    }
    let Some(protected_at) = draft.pool_memory(view).protected_at else { return };
    if view.surplus() > 0 || draft.now < protected_at + PROTECTION_LIFETIME {
        return;
    }
    let protected =
        scaling.instances.iter().filter(|instance| instance.protected && instance.state == InstanceState::InService);
    let instances: Vec<_> = protected.map(|instance| instance.id.clone()).collect();
    if instances.is_empty() {
        draft.pool_memory(view).protected_at = None;
    } else {
        draft.change(view, PoolChange::Protect { instances, protected: false });
    }
}
