//! Packs the pods that need a node: first into the room there is, then onto the cheapest new nodes.

use std::collections::{BTreeMap, BTreeSet};

use super::choice::choose;
use super::demand::{self, Class};
use super::draft::Draft;
use super::supply::{Bin, Supply};
use super::survey::{PoolView, Survey};
use crate::kubernetes::{ClusterView, Pod};
use crate::reason::{Decision, Subject, WaitReason};
use crate::units::count;

const NAMES_SHOWN: usize = 3;

/// The controllers of pods that a limit keeps waiting, by the groups that they could run in.
pub(super) type HeldBack<'a> = BTreeMap<&'a str, BTreeSet<Option<&'a str>>>;

pub(super) fn serve<'a>(
    survey: &Survey<'a>,
    draft: &mut Draft,
    supply: &mut Supply<'a>,
    view: &'a ClusterView,
) -> HeldBack<'a> {
    let mut classes = demand::classes(survey, view, draft, supply);
    let on_ready: Vec<_> = classes.iter_mut().map(|class| use_existing_room(class, supply, draft)).collect();

    let mut held_back = HeldBack::new();
    let mut first_limit = None;
    let mut pods_at_limit = 0;
    for index in 0..classes.len() {
        let fitting = fitting_pools(survey, supply, &classes[index]);
        let outcome = match &fitting {
            Ok(fitting) => launch_for(survey, draft, supply, &mut classes[index..], fitting),
            Err(reason) => Err(reason.clone()),
        };
        let class = &classes[index];
        report(draft, &class.pods[..on_ready[index]], WaitReason::Scheduler);
        report(draft, &class.pods[on_ready[index]..class.placed], WaitReason::NodeComing);
        let Err(reason) = outcome else { continue };
        if let WaitReason::AtLimit { limit } = &reason {
            first_limit.get_or_insert(limit.clone());
            pods_at_limit += count(class.unplaced());
            for pool in fitting.iter().flatten() {
                held_back
                    .entry(&pool.pool.group)
                    .or_default()
                    .extend(class.unplaced().iter().map(|pod| pod.controller()));
            }
        }
        report(draft, class.unplaced(), reason);
    }

    let was_at_limit = std::mem::replace(&mut draft.memory.at_limit, first_limit.is_some());
    draft.decisions.extend(
        first_limit.filter(|_| !was_at_limit).map(|limit| Decision::LimitReached { limit, pods: pods_at_limit }),
    );
    held_back
}

/// Returns how many pods found room on nodes that are Ready.
fn use_existing_room(class: &mut Class, supply: &mut Supply, draft: &mut Draft) -> usize {
    let mut on_ready = 0;
    for bin in &mut supply.bins {
        if class.unplaced().is_empty() {
            break;
        }
        let taken = place(class, bin, draft);
        on_ready += if bin.node.is_some() { taken } else { 0 };
    }
    demand::start_doubts(&class.pods[..on_ready], draft);
    on_ready
}

fn place(class: &mut Class, bin: &mut Bin, draft: &Draft) -> usize {
    let taken = class.takers(bin, draft);
    if taken > 0 {
        bin.claim(class.ask, taken as u64);
        class.placed += taken;
    }
    taken
}

fn fitting_pools<'a>(survey: &Survey<'a>, supply: &Supply, class: &Class) -> Result<Vec<PoolView<'a>>, WaitReason> {
    let mut fitting = Vec::new();
    if class.unplaced().is_empty() {
        return Ok(fitting);
    }
    let mut causes = BTreeMap::new();
    for view in survey.pools.iter().filter(|view| !view.is_retired()) {
        match supply.misfit(view, class.ask).or_else(|| wasted_gpus(view, class)) {
            // A group's pools go from small to large, and the largest says most.
            Some(cause) => {
                causes.insert(&view.pool.group, cause);
            }
            None => fitting.push(*view),
        }
    }
    if fitting.is_empty() {
        return Err(WaitReason::NoPoolFits {
            causes: causes.into_iter().map(|(group, cause)| format!("{group}: {cause}")).collect(),
        });
    }
    fitting.retain(|view| !class.rules_out(view));
    if fitting.is_empty() { Err(WaitReason::SchedulerDisagrees) } else { Ok(fitting) }
}

/// A pod that merely tolerates GPU nodes is no reason to buy one.
fn wasted_gpus(view: &PoolView, class: &Class) -> Option<String> {
    let requirements = class.ask.requirements;
    let selects_pool = requirements.label_requirements().any(|requirement| {
        let is_pool_label = view.pool.labels.contains_key(&requirement.key) && requirement.key != "capacity-class";
        is_pool_label && !requirement.accepts(None)
    });
    (view.pool.shape.has_gpus() && requirements.requests.gpus == 0 && !selects_pool)
        .then(|| "it asks for no GPU and selects none of the group's labels".to_owned())
}

/// Launches until the first of `classes` is placed, filling what is left of each node from the others.
fn launch_for<'a>(
    survey: &Survey<'a>,
    draft: &mut Draft,
    supply: &mut Supply<'a>,
    classes: &mut [Class],
    fitting: &[PoolView<'a>],
) -> Result<(), WaitReason> {
    while !classes[0].unplaced().is_empty() {
        let pool = choose(survey, draft, fitting, None, |view, draft| {
            work_done(supply.template(view).clone(), classes, draft)
        })?;
        draft.launch(&pool, classes[0].cause);
        let mut bin = supply.template(&pool).clone();
        for class in classes.iter_mut() {
            place(class, &mut bin, draft);
        }
        supply.bins.push(bin);
    }
    Ok(())
}

/// How much of the waiting work one new node would hold: GPUs for a GPU pod, else CPU and memory at AWS's going rate.
fn work_done(mut bin: Bin, classes: &[Class], draft: &Draft) -> u64 {
    let counts_gpus = classes[0].ask.requirements.requests.gpus > 0;
    let mut work = 0;
    for class in classes {
        let taken = class.takers(&bin, draft) as u64;
        bin.claim(class.ask, taken);
        let requests = &class.ask.requirements.requests;
        work += taken
            * if counts_gpus { requests.gpus } else { 1 + requests.cpu_millis + (requests.memory_bytes >> 20) / 10 };
    }
    work
}

fn report(draft: &mut Draft, pods: &[&Pod], reason: WaitReason) {
    if !pods.is_empty() {
        draft.wait(
            Subject::Pods {
                count: count(pods),
                names: pods.iter().take(NAMES_SHOWN).map(|pod| pod.full_name()).collect(),
            },
            reason,
        );
    }
}
