//! Gives back what nothing needs: requests first, then nodes.

use std::collections::BTreeSet;

use super::disruption::Disruptions;
use super::draft::Draft;
use super::floors::floor;
use super::requests::POLL;
use super::supply::{Ask, Bin, Supply};
use super::survey::{Machine, Survey};
use crate::reason::{Blocker, CallOff, DrainCause, WaitReason};
use crate::units::InstanceId;

pub(super) fn shrink<'a>(
    survey: &Survey<'a>,
    draft: &mut Draft,
    supply: &mut Supply<'a>,
    disruptions: &mut Disruptions,
) {
    withdraw_unclaimed(survey, draft, supply);

    let mut due: Vec<_> = survey.members().filter(|machine| is_due(machine, draft)).collect();
    due.sort_by_key(|machine| (!machine.pool.is_retired(), std::cmp::Reverse(machine.pool.pool.relative_price())));
    let mut claimed = claimed_instances(&supply.bins);
    for machine in survey.members() {
        // The room that an earlier round found for its pods must not be given up in this one.
        let idle_drain = draft.memory.drains.get(machine.id).is_some_and(|drain| drain.cause == DrainCause::Idle);
        if idle_drain && rehouse(machine, supply, &mut claimed).is_some() {
            draft.call_off(machine, CallOff::NoLongerNeeded);
        }
    }
    for machine in due {
        let group = machine.group_name();
        let floor = floor(survey, draft, group);
        if claimed.contains(machine.id) || draft.size(survey, group) <= floor || draft.ready(survey, group) <= floor {
            continue;
        }
        if let Some(blocker) = disruptions.blocker(machine, draft).or_else(|| rehouse(machine, supply, &mut claimed)) {
            draft.wait(machine.subject(), WaitReason::CannotMove { wanted: DrainCause::Idle, blocker });
            continue;
        }
        supply.bins.retain(|bin| bin.instance != Some(machine.id));
        disruptions.reserve(machine);
        draft.start_drain(machine, DrainCause::Idle);
    }
}

fn is_due(machine: &Machine, draft: &mut Draft) -> bool {
    let Some(&since) = draft.memory.idle_since.get(machine.id) else { return false };
    let delay = machine
        .pool
        .group
        .filter(|_| !machine.pool.is_retired())
        .map(|group| group.scale_down_after)
        .unwrap_or_default();
    !draft.is_draining(machine) && !draft.is_moving(machine) && draft.reached(since + delay)
}

fn claimed_instances<'a>(bins: &[Bin<'a>]) -> BTreeSet<&'a InstanceId> {
    bins.iter().filter(|bin| bin.claimed).filter_map(|bin| bin.instance).collect()
}

/// An idle GPU node may still run pods that use no GPU. It goes only if they fit on other Ready nodes.
fn rehouse<'a>(
    machine: &Machine<'a>,
    supply: &mut Supply<'a>,
    claimed: &mut BTreeSet<&'a InstanceId>,
) -> Option<Blocker> {
    machine.evictable().next()?;
    let mut bins = supply.bins.clone();
    for pod in machine.evictable() {
        let ask = Ask::leaving(pod, machine);
        match bins
            .iter_mut()
            .find(|bin| bin.node.is_some() && bin.instance != Some(machine.id) && bin.room_for(ask) > 0)
        {
            Some(bin) if !pod.depends_on_neighbours => bin.claim(ask, 1),
            _ => return Some(Blocker::FitsNowhereElse { pod: pod.full_name() }),
        }
    }
    *claimed = claimed_instances(&bins);
    supply.bins = bins;
    None
}

fn withdraw_unclaimed(survey: &Survey, draft: &mut Draft, supply: &Supply) {
    for view in supply.bins.iter().filter(|bin| !bin.claimed && bin.instance.is_none()).filter_map(|bin| bin.pool) {
        // Between an eviction and the pod's successor, demand dips for a moment.
        let request = draft.memory.pools.get(&view.pool.name).and_then(|memory| memory.unfilled.as_ref());
        let stood_a_while = request.is_some_and(|request| survey.now.since(request.since) >= POLL);
        let spare = draft.size(survey, &view.pool.group) > floor(survey, draft, &view.pool.group);
        if stood_a_while && spare && draft.launched(&view) == 0 {
            draft.withdrawals[view.index] += 1;
        }
    }
}
