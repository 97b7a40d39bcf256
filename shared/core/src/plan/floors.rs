//! Nodes that are kept whether or not a pod asks for them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::choice::{Budget, Merit, choose};
use super::draft::Draft;
use super::survey::{PoolView, Survey};
use crate::pool::Shape;
use crate::reason::{LaunchCause, Subject};
use crate::time::minutes;

/// `desired_size` is only a starting size. It holds for long enough to be reached, by fallback if need be.
const STARTING_PERIOD: Duration = minutes(10);

pub(super) fn floor(survey: &Survey, draft: &Draft, name: &str) -> u32 {
    let Some(group) = survey.groups.get(name) else { return 0 };
    let started_at = draft.memory.groups.get(name).and_then(|memory| memory.started_at);
    let has_started = started_at.is_some_and(|at| survey.now.since(at) >= STARTING_PERIOD);
    let kept_warm = survey.firing().filter_map(|(_, effect)| effect.keep_warm.get(name).copied());
    kept_warm.fold(if has_started { group.min_size } else { group.desired_size }, u32::max)
}

/// A node that is being replaced still counts here. Finding its replacement is up to `moves`.
pub(super) fn shortfall(survey: &Survey, draft: &Draft, name: &str) -> u32 {
    let nodes = survey.pools_of(name).map(|view| draft.staying(view) + draft.promised(view)).sum();
    floor(survey, draft, name).saturating_sub(nodes)
}

pub(super) fn note_starts(survey: &Survey, draft: &mut Draft) {
    for view in survey.pools.iter().filter(|view| view.is_usable()) {
        draft.group_memory(&view.pool.group).started_at.get_or_insert(survey.now);
    }
}

/// For when Kubernetes does not answer. Otherwise floors take their turn in `growth`.
pub(super) fn keep_minimum(survey: &Survey, draft: &mut Draft) {
    for name in survey.groups.keys() {
        let missing = shortfall(survey, draft, name);
        launch(survey, draft, name, &current_pools(survey, name, |_| true), missing, LaunchCause::MinimumSize);
    }
}

pub(super) fn remember_sizes(survey: &Survey, draft: &mut Draft) {
    for name in survey.groups.keys() {
        draft.group_memory(name).last_known =
            Some(by_shape(survey, name, |view| draft.lasting(view)).into_iter().collect());
    }
}

/// Fails over from what AWS alone shows: each lost node is replaced by one like it.
pub(super) fn restore_last_known(survey: &Survey, draft: &mut Draft) {
    for name in survey.groups.keys() {
        let present = by_shape(survey, name, |view| draft.staying(view));
        let memory = draft.group_memory(name);
        let known = memory
            .last_known
            .get_or_insert_with(|| by_shape(survey, name, |view| view.desired).into_iter().collect())
            .clone();
        // Bounded by the total, since a fallback pool may be of another shape.
        let mut missing = known.iter().map(|(_, nodes)| nodes).sum::<u32>().saturating_sub(present.values().sum());
        for (shape, nodes) in known {
            let lost = nodes.saturating_sub(present.get(&shape).copied().unwrap_or(0)).min(missing);
            let has_own_fallback = survey.pools_of(name).any(|view| view.is_fallback() && view.pool.shape == shape);
            let alike = |view: &PoolView| {
                view.pool.shape == shape
                    || (!has_own_fallback && view.is_fallback() && view.pool.shape.gpus == shape.gpus)
            };
            launch(survey, draft, name, &current_pools(survey, name, alike), lost, LaunchCause::LastKnownSize);
            missing -= lost;
        }
    }
}

fn current_pools<'a>(survey: &Survey<'a>, group: &str, wanted: impl Fn(&PoolView) -> bool) -> Vec<PoolView<'a>> {
    survey.pools_of(group).filter(|view| !view.is_retired() && wanted(view)).copied().collect()
}

fn by_shape(survey: &Survey, group: &str, nodes: impl Fn(&PoolView) -> u32) -> BTreeMap<Shape, u32> {
    let mut sizes = BTreeMap::new();
    for view in survey.pools_of(group).filter(|view| nodes(view) > 0) {
        *sizes.entry(view.pool.shape).or_default() += nodes(view);
    }
    sizes
}

fn launch<'a>(
    survey: &Survey<'a>,
    draft: &mut Draft,
    group: &str,
    pools: &[PoolView<'a>],
    nodes: u32,
    cause: LaunchCause,
) {
    for _ in 0..nodes {
        match choose(survey, draft, pools, Budget::Now, |_, _| Merit::ANY) {
            Ok(pool) => draft.launch(&pool, cause),
            Err(reason) => return draft.wait(Subject::Group { name: group.to_owned() }, reason),
        }
    }
}
