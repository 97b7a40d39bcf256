//! Step: keeps `spare_nodes` empty nodes ahead of demand. It comes after all who need a node, so spares get only the room
//! that is left, and give way like any idle node.

mod demand;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use spotfall_core::offering::Offering;
use spotfall_core::reason::{Subject, WaitReason};
use spotfall_core::spec::Lifecycle;
use spotfall_core::time::{POLL, minutes};
use spotfall_core::units::count;

use self::demand::{Demand, NewSpare, Place};
use crate::backoff::Rollout;
use crate::caps::Sizes;
use crate::cluster::ManagedNode;
use crate::context::Context;
use crate::scheduling::{Headroom, NodeInfo, Scheduler, Score};

/// How long Spot that has refused gets to come back, before a spare goes first for it or changes zones.
const SPOT_REST: Duration = minutes(30);

/// The nodes that pods are waiting for. One that only a move waits for is still a spare, since a pod that loses its node
/// can have it.
pub(crate) struct ForPods<'a> {
    claimed: Vec<bool>,
    /// The groups in which EC2 has yet to choose the zone of such a node.
    zone_unknown: BTreeSet<&'a str>,
}

impl<'a> ForPods<'a> {
    pub fn of(scheduler: &Scheduler, sizes: &Sizes<'a>) -> Self {
        let choices = sizes.launches().iter().map(|launch| &launch.choice);
        let open =
            choices.filter(|it| it.best.is_spot() && it.alternatives.iter().any(|other| other.zone != it.best.zone));
        ForPods {
            claimed: scheduler.nodes().iter().map(|info| info.claimed).collect(),
            zone_unknown: open.map(|choice| choice.best.group).collect(),
        }
    }

    fn has(&self, position: usize) -> bool {
        self.claimed.get(position) == Some(&true)
    }
}

/// Best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    Prepaid,
    Good,
    /// It would be interrupted together with the work, and is kept until another zone has Spot.
    BesideWork,
    /// It is kept until Spot can be had.
    Fallback,
    /// It has drifted, or AWS has scheduled its end.
    ToReplace,
}

/// How many of a group's nodes in each zone have work, have work coming, or are at risk.
type WorkByZone<'a> = BTreeMap<&'a str, u64>;

struct Spare {
    fitness: Fitness,
    is_fallback: bool,
    is_ready: bool,
    position: usize,
}

/// `is_at_limit` says whether pods that could run in a group are waiting at a limit.
pub(crate) fn keep<'a>(
    cx: &mut Context<'a>,
    scheduler: &mut Scheduler<'a>,
    for_pods: &ForPods,
    is_at_limit: impl Fn(&str) -> bool,
) {
    let cluster = cx.cluster;
    for (name, group) in cluster.groups.iter().filter(|(_, group)| group.spare_nodes > 0) {
        let demand = Demand::of(cx, name, group);
        let work_in = work_by_zone(cx, scheduler, for_pods, name);
        let mut spares = find(cx, scheduler, for_pods, name, &work_in);
        demand.leave_out_fallbacks(&mut spares);
        let (wanted, new) = (demand.total(), demand.to_launch(&spares));
        let has_room = new.is_empty() || is_at_limit(name) || launch(cx, scheduler, for_pods, name, &new, &work_in);
        // With no room for a better one beside it, the worst has to go first.
        let goes_first = !has_room
            && demand.met(&spares, Fitness::BesideWork) < wanted
            && spares.len() == wanted
            && spares.iter().all(|spare| spare.is_ready)
            && is_at_rest(cx, name)
            && (demand.met(&spares, Fitness::Fallback) < wanted || is_worth_asking_for_spot(cx, name));
        let kept = wanted - usize::from(goes_first);
        // Otherwise one that is being replaced stays until its replacement is Ready.
        let ready = || spares.iter().filter(|spare| spare.is_ready).take(kept);
        ready().chain(spares.iter().take(kept)).for_each(|spare| scheduler.reserve(spare.position));
        // No event says that the replacement is Ready, and both are billed until a pass sees it.
        if ready().count() == kept && spares.iter().take(kept).any(|spare| !spare.is_ready) {
            cx.plan.wake.after(POLL);
        }
        cx.plan.report(name).spares = count(ready());
    }
}

fn is_at_rest(cx: &Context, group: &str) -> bool {
    let is_leaving =
        |node: &ManagedNode| !node.is_member || cx.disruptions.is_draining(node) || cx.disruptions.is_moving(node);
    cx.cluster.nodes.iter().all(|node| node.group() != group || !is_leaving(node))
}

fn has_rested(cx: &Context, spot: &Offering) -> bool {
    cx.backoff.last_failure(spot).is_none_or(|at| cx.cluster.now.since(at) >= SPOT_REST)
}

fn is_worth_asking_for_spot(cx: &Context, group: &str) -> bool {
    let mut spot = cx.cluster.offerings_of(group).filter(|offering| offering.is_spot() && offering.is_usable());
    cx.cluster.groups.get(group).is_some_and(|settings| cx.sizes.on_demand_size(group) > settings.on_demand_floor)
        && spot.all(|offering| has_rested(cx, offering))
}

fn find<'a>(
    cx: &Context<'a>,
    scheduler: &Scheduler<'a>,
    for_pods: &ForPods,
    group: &str,
    work_in: &WorkByZone,
) -> Vec<Spare> {
    let (mut surplus, may_swap) = (BTreeMap::new(), cx.cluster.controls.freeze().is_none());
    let spare = |(position, info): (usize, &NodeInfo<'a>)| {
        let offering = info.offering.filter(|offering| offering.group == group && !offering.is_retired())?;
        let is_taken = for_pods.has(position)
            || info.managed.is_some_and(|node| !node.is_idle() || cx.disruptions.is_moving(node));
        if is_taken || !info.open {
            return None;
        }
        let prepaid = info.managed.map_or(offering.prepaid, |node| cx.sizes.prepaid_type(node));
        let is_prepaid = prepaid.filter(|_| offering.may_use_prepaid()).is_some_and(|prepaid| {
            let beyond = surplus.entry(prepaid.instance_type).or_insert_with(|| cx.sizes.beyond(prepaid));
            *beyond -= 1;
            *beyond < 0
        });
        let is_fallback = may_swap && offering.is_fallback() && !is_prepaid;
        let fitness = if info.managed.is_some_and(|node| is_to_replace(cx, node)) {
            Fitness::ToReplace
        } else if is_prepaid {
            Fitness::Prepaid
        } else if is_fallback {
            Fitness::Fallback
        } else if may_swap && offering.is_spot() && work_in.contains_key(offering.zone) {
            Fitness::BesideWork
        } else {
            Fitness::Good
        };
        Some(Spare { fitness, is_fallback, is_ready: info.object().is_some(), position })
    };
    let mut spares: Vec<_> = scheduler.nodes().iter().enumerate().filter_map(spare).collect();
    // Those that are held for a move first, as they stay anyway.
    spares.sort_by_key(|spare| (spare.fitness, !scheduler.nodes()[spare.position].claimed));
    spares
}

fn is_to_replace(cx: &Context, node: &ManagedNode) -> bool {
    let is_out_of_date =
        (node.has_drifted() || node.is_expired(cx.cluster.now)) && cx.cluster.controls.freeze().is_none();
    node.maintenance_at().is_some()
        || node.offering.is_ending_block(cx.cluster.now)
        || (is_out_of_date && !matches!(cx.backoff.rollout(node.offering), Rollout::Stopped { .. }))
}

fn work_by_zone<'a>(cx: &Context<'a>, scheduler: &Scheduler<'a>, for_pods: &ForPods, group: &str) -> WorkByZone<'a> {
    let counts = |node: &ManagedNode| !node.is_idle() || node.is_at_risk();
    let working = cx.cluster.members_of(group).filter(|node| counts(node)).map(|node| node.offering);
    let awaited = scheduler.nodes().iter().enumerate();
    let awaited = awaited.filter(|(position, info)| for_pods.has(*position) && !info.managed.is_some_and(counts));
    let mut work_in = BTreeMap::new();
    for offering in working.chain(awaited.filter_map(|(_, info)| info.offering)).filter(|it| it.group == group) {
        *work_in.entry(offering.zone).or_default() += 1;
    }
    work_in
}

/// Returns false if a limit keeps it from launching any.
fn launch<'a>(
    cx: &mut Context<'a>,
    scheduler: &mut Scheduler<'a>,
    for_pods: &ForPods,
    group: &str,
    new: &[NewSpare],
    work_in: &WorkByZone,
) -> bool {
    let cluster = cx.cluster;
    // The pass that follows a fleet call knows which zones to keep away from. An observer makes no such call.
    if for_pods.zone_unknown.contains(group) && cluster.spec.lifecycle == Lifecycle::Active {
        return true;
    }
    let largest = cluster.members_of(group).flat_map(|node| node.work()).max_by_key(|pod| &pod.requirements.requests);
    let needs = largest.map(|pod| scheduler.requirements(pod));
    let mut offerings: Vec<_> = cluster.offerings_of(group).filter(|offering| !offering.is_retired()).collect();
    let fits =
        |offering: &&Offering| needs.as_ref().is_none_or(|needs| scheduler.template(offering).misfit(needs).is_none());
    if offerings.iter().any(fits) {
        offerings.retain(fits);
    }
    for (number, spare) in new.iter().enumerate() {
        let fallbacks = offerings.iter().filter(|offering| cx.sizes.would_fall_back(offering));
        let fallbacks: BTreeSet<_> = fallbacks.map(|offering| offering.index).collect();
        let score = |offering: &Offering| {
            let beside = work_in.get(offering.zone).copied().filter(|_| offering.is_spot()).unwrap_or(0);
            // Spot beside the work still comes before On-Demand.
            let spread_count = if fallbacks.contains(&offering.index) { u64::MAX } else { beside };
            Score { spread_count, ..Score::ANY }
        };
        let spot_pays = cx.chooser().spot_pays(group);
        if spare.place >= Place::OnSpot {
            // A prepaid node that only the floor could have would not count as a spare.
            let saves = |it: &Offering| match it.is_spot() {
                true => spot_pays && !it.is_undercut,
                false => !it.is_fallback() || it.may_use_prepaid(),
            };
            offerings.retain(|offering| !fallbacks.contains(&offering.index) && saves(offering));
        }
        if spare.place == Place::InAnotherZone {
            offerings.retain(|it| it.is_spot() && !work_in.contains_key(it.zone) && has_rested(cx, it));
        }
        match cx.chooser().choose(&offerings, Headroom::Now, score) {
            Ok(mut choice) => {
                // EC2 goes by a Spot pool's depth before its priority, so the request must not name a busier zone.
                let beside = score(choice.best).spread_count;
                choice.alternatives.retain(|other| score(other).spread_count <= beside);
                let position = scheduler.launch(choice, spare.cause, &mut cx.sizes);
                scheduler.reserve(position);
            }
            Err(reason) => {
                let has_room = number > 0 || reason.limit().is_none();
                if spare.is_missing {
                    let is_by_choice = offerings.is_empty() && !fallbacks.is_empty();
                    let reason = if is_by_choice { WaitReason::NoSpotForSpare } else { reason };
                    cx.plan.wait(Subject::Group { name: group.to_owned() }, reason);
                }
                return has_room;
            }
        }
    }
    true
}
