//! Lowers a pool's desired size without costing it a busy node.
//!
//! If a launch lands just as desired drops, Auto Scaling ends an instance of its own choosing. So every
//! instance that could have pods is first protected from scale-in, which leaves only the newcomer to
//! choose. EKS does not promise to keep that protection, so it is read back, and if it is missing,
//! launches are suspended instead.

use std::time::Duration;

use super::draft::Draft;
use super::requests::POLL;
use super::survey::{Machine, PoolView, Survey};
use crate::action::PoolChange;
use crate::reason::Decision;
use crate::snapshot::{InstanceState, ScalingGroup};
use crate::time::{minutes, seconds};
use crate::units::InstanceId;

/// Enough for the longest way down: protect, suspend, two detaches, terminate, withdraw.
const URGENT_ROUNDS: u32 = 6;
const DETACH_ATTEMPTS: u32 = 2;
/// Protection that has not shown by then is asked for again rather than given up on.
const PROTECTION_READ_BACK: Duration = seconds(30);
/// Left on, protection would get in the way of EKS's own upgrades.
const PROTECTION_LIFETIME: Duration = minutes(2);

/// Whether growth should wait a round, so that demand is withdrawn before it is placed elsewhere.
/// A withdrawal that keeps failing stops holding it up: its slots stay charged instead.
pub(super) fn comes_first(survey: &Survey, draft: &Draft) -> bool {
    survey.pools.iter().any(|view| {
        let rounds = draft.memory.pools.get(&view.pool.name).map_or(0, |memory| memory.lowering_rounds);
        has_slots_to_free(view, draft) && rounds < URGENT_ROUNDS
    })
}

fn has_slots_to_free(view: &PoolView, draft: &Draft) -> bool {
    // With a raise still in flight, a lower target could be overtaken by it.
    view.settled && !draft.resized.contains(&view.index) && view.noticed_slots() + draft.withdrawals[view.index] > 0
}

pub(super) fn lower(survey: &Survey, draft: &mut Draft) {
    for view in &survey.pools {
        let Some(scaling) = view.scaling else { continue };
        if !has_slots_to_free(view, draft) {
            draft.pool_memory(view).lowering_rounds = 0;
            lift_guards(view, scaling, draft);
            continue;
        }
        let memory = draft.pool_memory(view);
        memory.lowering_rounds = memory.lowering_rounds.saturating_add(1);
        draft.again |= memory.lowering_rounds <= URGENT_ROUNDS;
        draft.wake_in(POLL);
        draft.resized.insert(view.index);

        let machines: Vec<_> = survey.machines.iter().filter(|machine| machine.pool.index == view.index).collect();
        if !scaling.launches_suspended && !guard(survey, view, &machines, draft) {
            continue;
        }
        if view.noticed_slots() > 0 {
            take_out_noticed(view, &machines, draft);
        } else {
            let nodes = draft.withdrawals[view.index];
            let trouble = draft.cooling(view).map(|(trouble, _)| trouble.clone());
            draft.change(view, PoolChange::SetDesired { desired: view.desired - nodes });
            draft.decisions.push(Decision::Withdraw { pool: view.pool.reference(), nodes, trouble });
        }
    }
}

/// Whether desired can drop now. If not, takes the next step towards that.
fn guard(survey: &Survey, view: &PoolView, machines: &[&Machine], draft: &mut Draft) -> bool {
    let could_have_pods =
        |machine: &&&Machine| machine.is_member() && (survey.kubernetes.is_none() || machine.node.is_some());
    let exposed: Vec<_> = machines
        .iter()
        .filter(could_have_pods)
        .filter_map(|machine| machine.instance)
        .filter(|instance| !instance.protected)
        .collect();
    if exposed.is_empty() {
        return true;
    }
    let now = survey.now;
    let memory = draft.pool_memory(view);
    let just_tried =
        memory.lowering_rounds > 1 && memory.protected_at.is_some_and(|at| now.since(at) < PROTECTION_READ_BACK);
    // Auto Scaling refuses protection to an instance that is not in service yet.
    if just_tried || exposed.iter().any(|instance| instance.state != InstanceState::InService) {
        draft.change(view, PoolChange::SuspendLaunches);
    } else {
        memory.protected_at = Some(now);
        draft.change(
            view,
            PoolChange::Protect {
                instances: exposed.iter().map(|instance| instance.id.clone()).collect(),
                protected: true,
            },
        );
    }
    false
}

/// Detaching leaves the pods their two minutes. It is unverified on managed node groups, hence the fallback.
fn take_out_noticed(view: &PoolView, machines: &[&Machine], draft: &mut Draft) {
    let mut detach: Vec<InstanceId> = Vec::new();
    for machine in machines
        .iter()
        .filter(|machine| machine.in_group() && machine.notice.is_some())
        .take(view.noticed_slots() as usize)
    {
        let attempts = draft.memory.noticed.entry(machine.id.clone()).or_default();
        *attempts += 1;
        if *attempts <= DETACH_ATTEMPTS {
            detach.push(machine.id.clone());
        } else {
            draft.change(view, PoolChange::Terminate { instance: machine.id.clone(), decrement: true });
            draft
                .decisions
                .push(Decision::TerminateEarly { instance: machine.id.clone(), pool: view.pool.reference() });
        }
    }
    if !detach.is_empty() {
        draft.change(view, PoolChange::Detach { instances: detach });
    }
}

fn lift_guards(view: &PoolView, scaling: &ScalingGroup, draft: &mut Draft) {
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
