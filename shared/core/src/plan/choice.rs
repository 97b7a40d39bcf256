//! Which pool the next node comes from.

use std::time::Duration;

use super::draft::Draft;
use super::ledger::{Ledger, Stretch};
use super::requests::POLL;
use super::survey::{PoolView, Survey};
use crate::pool::PoolState;
use crate::reason::WaitReason;
use crate::time::minutes;

/// A new Spot pool is worth waiting for this long. One that takes longer is stuck.
const BUILD_TIME: Duration = minutes(10);

/// The pool among `fitting` that does the most for its price, or else the most telling reason why none can grow.
pub(super) fn choose<'a>(
    survey: &Survey<'a>,
    draft: &mut Draft,
    fitting: &[PoolView<'a>],
    budget: Option<(&Ledger, Stretch)>,
    usefulness: impl Fn(&PoolView, &Draft) -> u64,
) -> Result<PoolView<'a>, WaitReason> {
    let (ledger, stretch) = budget.unwrap_or((&draft.ledger, Stretch::NONE));
    let (mut open, mut obstacles) = (Vec::new(), Vec::new());
    for view in fitting {
        match obstacle(survey, draft, ledger, stretch, view) {
            None => open.push(*view),
            Some(reason) => obstacles.push(reason),
        }
    }
    let mut best = None;
    for view in &open {
        if view.is_fallback() {
            match may_fall_back(view, fitting, &open, draft) {
                Ok(true) => {}
                Ok(false) => continue,
                Err(delay) => {
                    obstacles.push(delay);
                    continue;
                }
            }
        }
        let cost = u128::from(view.pool.relative_price()) * 1_000_000 / u128::from(usefulness(view, draft).max(1));
        // Among equals, the emptiest pool: one zone's loss then takes less, and all zones are asked at once.
        let last_setback = draft
            .memory
            .pools
            .get(&view.pool.name)
            .and_then(|memory| memory.setback.as_ref())
            .map(|setback| setback.at);
        let rank = (cost, draft.staying(view), last_setback);
        if best.as_ref().is_none_or(|(least, _)| rank < *least) {
            best = Some((rank, *view));
        }
    }
    best.map(|(_, view)| view).ok_or_else(|| most_telling(obstacles, draft))
}

fn obstacle(survey: &Survey, draft: &Draft, ledger: &Ledger, stretch: Stretch, view: &PoolView) -> Option<WaitReason> {
    if !view.is_usable() {
        return Some(WaitReason::PoolsNotReady);
    }
    if let Some(limit) = ledger.passed(survey, view, 1, stretch) {
        return Some(WaitReason::AtLimit { limit });
    }
    if let Some((trouble, retry_at)) = draft.cooling(view) {
        return Some(WaitReason::NoCapacity { pool: view.pool.reference(), trouble: trouble.clone(), retry_at });
    }
    draft.is_shrinking(view).then_some(WaitReason::PoolShrinking)
}

/// On-Demand is for when Spot has been tried, or when no Spot pool fits.
fn may_fall_back(
    fallback: &PoolView,
    fitting: &[PoolView],
    open: &[PoolView],
    draft: &mut Draft,
) -> Result<bool, WaitReason> {
    let spot = || fitting.iter().filter(|view| view.pool.is_spot() && view.pool.group == fallback.pool.group);
    let being_built =
        |view: &PoolView| view.pool.state == PoolState::Creating && draft.now.since(view.pool.state_since) < BUILD_TIME;
    let is_out = |view: &PoolView| draft.cooling(view).is_some() || !(view.is_usable() || being_built(view));
    let any_out = spot().any(is_out);
    let untried = |view: &&PoolView| {
        let soon_open = (being_built(view) && !any_out) || (draft.is_shrinking(view) && !is_out(view));
        soon_open || open.iter().any(|other| other.index == view.index)
    };
    // Once Spot of this shape is out, Spot of other shapes competes with On-Demand on price.
    if spot().filter(untried).any(|view| view.pool.shape == fallback.pool.shape || !any_out) {
        return Ok(false);
    }
    if !any_out {
        return Ok(true);
    }
    let now = draft.now;
    draft.spot_out.insert(fallback.pool.group.clone());
    let since = *draft.group_memory(&fallback.pool.group).spot_out_since.get_or_insert(now);
    let until = since + fallback.group.map(|group| group.fallback_after).unwrap_or_default();
    if draft.reached(until) { Ok(true) } else { Err(WaitReason::FallbackDelayed { until }) }
}

fn most_telling(obstacles: Vec<WaitReason>, draft: &mut Draft) -> WaitReason {
    for obstacle in &obstacles {
        match obstacle {
            WaitReason::NoCapacity { retry_at, .. } => draft.wake_at(*retry_at),
            WaitReason::PoolShrinking => draft.wake_in(POLL),
            _ => {}
        }
    }
    let rank = |reason: &WaitReason| match reason {
        WaitReason::NoCapacity { trouble, .. } if trouble.is_lasting() => 0,
        WaitReason::FallbackDelayed { .. } => 1,
        WaitReason::AtLimit { .. } => 2,
        WaitReason::NoCapacity { .. } => 3,
        _ => 4,
    };
    obstacles.into_iter().min_by_key(rank).unwrap_or(WaitReason::PoolsNotReady)
}
