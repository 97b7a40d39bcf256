//! How long each Spot pool's instances have lasted, and what that says about buying there.
//!
//! Spot capacity that has lasted tends to go on lasting, so a pool's hazard is taken to fall with the time since it
//! last lost an instance: `shape / (age + SCALE)`. The shape is learnt. It is the number of losses over the sum of
//! `ln(1 + lasted / SCALE)`, drawn towards the whole group's figure, which is drawn towards a prior.

use std::time::Duration;

use super::draft::Draft;
use super::survey::{Machine, PoolView, Survey};
use crate::kubernetes::Pod;
use crate::memory::Hold;
use crate::spec::Group;
use crate::time::{Timestamp, minutes};

const SCALE: Duration = minutes(10);
const PRIOR_SHAPE: f64 = 0.5;
/// How many losses it takes to weigh as much as what was believed before.
const PRIOR_WEIGHT: f64 = 2.0;
const HOLDS_KEPT: usize = 16;
const REMEMBERED_FOR: Duration = minutes(7 * 24 * 60);
/// The age at which pools are compared.
const TYPICAL_AGE: Duration = minutes(60);
const TYPICAL_BOOT: Duration = minutes(3);
/// For pods that have not been seen to start.
const TYPICAL_START_UP: Duration = minutes(2);
/// A pool that loses an instance this soon, before any pod was Ready on it, is passed over for longer.
const SHORT_LIFE: Duration = minutes(15);
const LONGEST_PROBATION: Duration = minutes(24 * 60);

/// Call once for each new notice.
pub(super) fn note_loss(machine: &Machine, draft: &mut Draft) {
    let now = draft.now;
    let is_young = draft.pool_memory(&machine.pool).held_since.is_some_and(|since| now.since(since) < SHORT_LIFE);
    let of_no_use = is_young && machine.work().all(|pod| !pod.ready && pod.start_up.is_none());
    if end_hold(&machine.pool, draft, true) {
        let memory = draft.pool_memory(&machine.pool);
        memory.short_lives = if of_no_use { memory.short_lives + 1 } else { 0 };
    }
}

pub(super) fn track(survey: &Survey, draft: &mut Draft) {
    let mut start_ups = vec![None; survey.pools.len()];
    for machine in &survey.machines {
        start_ups[machine.pool.index] = start_ups[machine.pool.index].max(slowest_start(machine.work()));
    }
    for view in survey.pools.iter().filter(|view| view.pool.is_spot()) {
        if view.members == 0 {
            end_hold(view, draft, false);
        } else if draft.cooling(view).is_none() {
            // Notices that come close together are one loss.
            draft.pool_memory(view).held_since.get_or_insert(survey.now);
        }
        draft.pool_memory(view).holds.retain(|hold| survey.now.since(hold.ended_at) < REMEMBERED_FOR);
    }
    for view in survey.pools.iter().filter(|view| view.pool.is_spot()) {
        let Some(group) = view.group else { continue };
        let start_up = survey.pools_of(&view.pool.group).filter_map(|other| start_ups[other.index]).max();
        // Only risk beyond the prior is charged, so that sound pools tie and share the nodes.
        let hazard = (shape(survey, draft, view, None) - PRIOR_SHAPE).max(0.0) / (TYPICAL_AGE + SCALE).as_secs_f64();
        let premium = hazard * cost_of_a_loss(group, start_up) * view.pool.list_price_micros.0 as f64;
        draft.premiums[view.index] = premium as u64;
    }
}

/// How long the pool must have kept its instances before `machine` moves there. `None` if no wait would do.
///
/// That is the age at which the saving per hour overtakes the hazard times the cost of a loss.
pub(super) fn probation(survey: &Survey, draft: &Draft, view: &PoolView, machine: &Machine) -> Option<Duration> {
    let group = view.group?;
    if group.return_after.is_some() {
        return group.return_after;
    }
    if machine.is_idle() {
        return Some(Duration::ZERO);
    }
    let saving = 1.0 - view.pool.price().usd() / view.pool.list_price_micros.usd();
    let age = shape_so_far(survey, draft, view) * cost_of_a_loss(group, slowest_start(machine.work())) / saving;
    let age = Duration::try_from_secs_f64(age.round()).ok()?.saturating_sub(SCALE);
    (age <= LONGEST_PROBATION).then_some(age)
}

/// When the pool will have passed a probation of `length`, if it loses nothing and starts now at the latest.
pub(super) fn trusted_at(draft: &Draft, view: &PoolView, length: Duration) -> Timestamp {
    draft.memory.pools.get(&view.pool.name).and_then(|memory| memory.held_since).unwrap_or(draft.now) + length
}

fn end_hold(view: &PoolView, draft: &mut Draft, reclaimed: bool) -> bool {
    let now = draft.now;
    let memory = draft.pool_memory(view);
    let Some(since) = memory.held_since.take() else { return false };
    memory.holds.push(Hold { lasted: now.since(since).min(REMEMBERED_FOR), ended_at: now, reclaimed });
    if memory.holds.len() > HOLDS_KEPT {
        memory.holds.remove(0);
    }
    true
}

/// The stretch under way counts against a bad record, so that a pool that has settled is not held to it for hours.
/// It stops at the prior: a pool is never trusted sooner for the very wait that tests it.
fn shape_so_far(survey: &Survey, draft: &Draft, view: &PoolView) -> f64 {
    let recorded = shape(survey, draft, view, None);
    let held_since = draft.memory.pools.get(&view.pool.name).and_then(|memory| memory.held_since);
    let under_way =
        held_since.map(|since| Hold { lasted: draft.now.since(since), ended_at: draft.now, reclaimed: false });
    shape(survey, draft, view, under_way.as_ref()).max(recorded.min(PRIOR_SHAPE))
}

fn shape(survey: &Survey, draft: &Draft, view: &PoolView, under_way: Option<&Hold>) -> f64 {
    let holds = |view: &PoolView| draft.memory.pools.get(&view.pool.name).map_or(&[][..], |memory| &memory.holds);
    let of_group = estimate(PRIOR_SHAPE, survey.pools_of(&view.pool.group).flat_map(holds));
    estimate(of_group, holds(view).iter().chain(under_way))
}

fn estimate<'h>(prior: f64, holds: impl Iterator<Item = &'h Hold>) -> f64 {
    let (losses, exposure) = holds.fold((PRIOR_WEIGHT, PRIOR_WEIGHT / prior), |(losses, exposure), hold| {
        (losses + f64::from(u8::from(hold.reclaimed)), exposure + hold.lasted.div_duration_f64(SCALE).ln_1p())
    });
    losses / exposure
}

fn slowest_start<'p>(pods: impl Iterator<Item = &'p Pod>) -> Option<Duration> {
    pods.filter_map(|pod| pod.start_up).max()
}

/// In seconds of the node's On-Demand price: the outage after a notice, and the restart on the way back.
/// Late draining shortens the outage, and that is left as a gain rather than spent on more risk.
fn cost_of_a_loss(group: &Group, start_up: Option<Duration>) -> f64 {
    let downtime = TYPICAL_BOOT + 2 * start_up.unwrap_or(TYPICAL_START_UP);
    f64::from(group.downtime_cost) * downtime.as_secs_f64()
}
