//! Makes room under a limit for a group that waits, from nodes that have less claim to it.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use spotfall_core::names::SELFTEST_GROUP;
use spotfall_core::offering::Offering;
use spotfall_core::reason::{Decision, DisruptionReason, Limit, WaitReason};
use spotfall_core::time::{Timestamp, minutes};
use spotfall_core::units::{InstanceId, count};

use crate::caps::{Surge, Usage};
use crate::cluster::ManagedNode;
use crate::context::Context;
use crate::disruption::{Permit, Urgency};
use crate::scheduling::{PodRequirements, Scheduler};

/// A group evicts others only if one of its offerings has launched without an error for this long. Otherwise the
/// GPUs would go back and forth for as long as its shortage lasted.
const ERROR_FREE: Duration = minutes(30);
/// After this long, another node yields beside it, whose jobs may be shorter. The first to empty goes.
const YIELD_REVIEW: Duration = minutes(30);

/// How a node gives up its share.
enum Way<'a> {
    Idle(Permit<'a>),
    Evict(Permit<'a>),
    /// It is cordoned, so that its group's queue does not refill it, and goes when its pods end.
    Yield,
}

impl Way<'_> {
    fn harm(&self) -> u8 {
        match self {
            Way::Idle(_) => 0,
            Way::Evict(_) => 1,
            Way::Yield => 2,
        }
    }
}

pub(crate) struct Sharing<'a> {
    /// Groups that pods are waiting for.
    backlog: BTreeSet<&'a str>,
    /// A node goes on yielding only if this plan chooses it again.
    was_yielding: BTreeMap<InstanceId, Timestamp>,
}

/// Who wants the room.
struct Taker<'t, 'a> {
    offering: &'a Offering<'a>,
    needs: Option<&'t PodRequirements<'a>>,
    below_minimum: bool,
    may_evict: bool,
}

impl<'a> Sharing<'a> {
    pub fn new(cx: &mut Context, backlog: BTreeSet<&'a str>) -> Self {
        Sharing { backlog, was_yielding: cx.disruptions.end_all_yielding() }
    }

    /// Whether there will be room for all of `wanted`, once the nodes that are leaving, and any that this chooses, have gone.
    pub fn make_room(
        &self,
        cx: &mut Context<'a>,
        scheduler: &mut Scheduler<'a>,
        wanted: &[&'a Offering<'a>],
        needs: Option<&PodRequirements<'a>>,
        limit: &Limit,
    ) -> bool {
        let (cluster, now) = (cx.cluster, cx.cluster.now);
        // A selftest takes nothing, not even an idle node.
        let Some(&offering) = wanted.first().filter(|offering| offering.group != SELFTEST_GROUP) else { return false };
        let launches_well = |other: &Offering| {
            let is_error_free = cx.backoff.last_failure(other).is_none_or(|at| now.since(at) >= ERROR_FREE);
            other.shape.gpus == offering.shape.gpus && other.is_usable() && is_error_free
        };
        let below_minimum = cx.sizes.short_of_minimum(offering.group) > 0;
        let taker = Taker {
            offering,
            needs,
            below_minimum,
            may_evict: cluster.offerings_of(offering.group).any(launches_well),
        };
        let mut future = Usage::of(cluster, |offering| cx.sizes.after_sharing(offering));
        wanted.iter().for_each(|offering| future.add(offering, 1));

        let checkpoint = scheduler.checkpoint(&cx.sizes);
        let (mut chosen, mut tried) = (Vec::new(), BTreeSet::new());
        while let Some(limit) = wanted.iter().find_map(|offering| future.passed(offering, 0, Surge::NONE)) {
            let needed_for_moves = groups_whose_idle_nodes_are_replacements(cx, &tried);
            let candidates = cluster.members().filter(|node| {
                let is_a_replacement = node.is_idle() && needed_for_moves.contains(node.group());
                eases(&limit, node.offering, &future) && !tried.contains(node.id) && !is_a_replacement
            });
            let candidates =
                candidates.filter_map(|node| Some((node, self.way(cx, scheduler, node, &taker, &future)?)));
            let Some((node, way)) = candidates.min_by_key(|(node, way)| (way.harm(), self.rank(node, &future, now)))
            else {
                scheduler.roll_back(checkpoint, &mut cx.sizes);
                return false;
            };
            tried.insert(node.id);
            if !matches!(way, Way::Idle(_)) || scheduler.vacate_onto_ready_nodes(node, &mut cx.sizes).is_ok() {
                future.remove(node.offering, 1);
                chosen.push((node, way));
            }
        }
        for (node, way) in chosen {
            self.take(cx, scheduler, node, way, offering.group);
        }
        wanted.iter().for_each(|offering| cx.sizes.promise(offering, limit));
        true
    }

    /// Keeps the cordons on nodes that were slow to empty, for as long as their group has to yield.
    pub fn keep_overdue(&self, cx: &mut Context) {
        let Context { cluster, disruptions, sizes, .. } = cx;
        let yielding: BTreeSet<_> =
            cluster.members().filter(|node| disruptions.is_yielding(node)).map(ManagedNode::group).collect();
        for node in cluster
            .members()
            .filter(|node| yielding.contains(node.group()) && !node.is_idle() && !node.offering.is_retired())
        {
            let overdue = self.was_yielding.get(node.id).filter(|since| cluster.now.since(**since) >= YIELD_REVIEW);
            if let Some(&since) = overdue.filter(|_| !disruptions.is_draining(node) && !disruptions.is_yielding(node)) {
                disruptions.start_yielding(node, since, sizes);
            }
        }
    }

    fn way(
        &self,
        cx: &Context<'a>,
        scheduler: &Scheduler<'a>,
        node: &'a ManagedNode<'a>,
        taker: &Taker<'_, 'a>,
        future: &Usage,
    ) -> Option<Way<'a>> {
        let (disruptions, name) = (&cx.disruptions, node.group());
        let (own, theirs) = (future.of_group(name), future.of_group(taker.offering.group));
        let is_leaving = disruptions.is_draining(node) || disruptions.is_moving(node) || disruptions.is_yielding(node);
        if !node.is_ready() || is_leaving || scheduler.is_claimed(node) || own.nodes <= cx.sizes.minimum(name) {
            return None;
        }
        let permit = |reason| disruptions.allow(node, reason, Urgency::Now).ok();
        if node.is_idle() {
            let would_do =
                taker.needs.zip(scheduler.info(node)).is_some_and(|(needs, info)| info.room_if_open(needs) > 0);
            let would_do = would_do && !cx.cluster.controls.is_shifted(node.offering);
            return if would_do { None } else { permit(DisruptionReason::Idle).map(Way::Idle) };
        }
        let (group, other) =
            (node.offering.settings?, taker.offering.settings.filter(|_| name != taker.offering.group)?);
        if group.priority < other.priority
            && group.preemptible
            && taker.may_evict
            && let Some(permit) = permit(DisruptionReason::Preempted)
        {
            return Some(Way::Evict(permit));
        }
        let has_less_claim = match group.priority.cmp(&other.priority) {
            Ordering::Less => true,
            _ if taker.below_minimum => true,
            // Never past even, or the two would take turns.
            Ordering::Equal => own.gpus >= theirs.gpus + node.offering.shape.gpus,
            Ordering::Greater => false,
        };
        let will_empty = node.work().all(|pod| pod.runs_to_completion);
        (has_less_claim && will_empty && self.backlog.contains(name)).then_some(Way::Yield)
    }

    /// Those that yield already, then from the lowest priority and the largest holder, the node with the youngest work.
    fn rank(&self, node: &ManagedNode, future: &Usage, now: Timestamp) -> impl Ord + use<> {
        let started_at = node.work().map(|pod| pod.created_at).min();
        (
            self.yielding_since(node, now).is_none(),
            self.was_yielding.contains_key(node.id),
            node.offering.settings.map(|group| group.priority),
            Reverse((future.of_group(node.group()).gpus, started_at, node.offering.price)),
        )
    }

    fn yielding_since(&self, node: &ManagedNode, now: Timestamp) -> Option<Timestamp> {
        self.was_yielding.get(node.id).copied().filter(|since| now.since(*since) < YIELD_REVIEW)
    }

    fn take(&self, cx: &mut Context<'a>, scheduler: &mut Scheduler<'a>, node: &ManagedNode, way: Way<'a>, to: &str) {
        if !self.was_yielding.contains_key(node.id) {
            let (instance, pool) = (node.id.clone(), node.offering.reference());
            cx.plan.decisions.push(Decision::Reassign { instance, pool, to: to.to_owned() });
        }
        match way {
            Way::Idle(permit) | Way::Evict(permit) => cx.vacate_and_drain(scheduler, permit),
            Way::Yield => {
                let now = cx.cluster.now;
                cx.disruptions.start_yielding(node, self.yielding_since(node, now).unwrap_or(now), &mut cx.sizes);
                cx.plan.wait(node.subject(), WaitReason::Yielding { to: to.to_owned() });
            }
        }
    }
}

/// A moving node is counted as gone already, and goes only if its replacement stays. To take that would free nothing, and
/// the move would buy another.
fn groups_whose_idle_nodes_are_replacements<'a>(cx: &Context<'a>, taken: &BTreeSet<&InstanceId>) -> BTreeSet<&'a str> {
    let Context { cluster, disruptions, sizes, .. } = cx;
    let stays = |node: &&ManagedNode| {
        !(disruptions.is_draining(node) || disruptions.is_moving(node) || taken.contains(node.id))
    };
    let idle = |group| count(cluster.members_of(group).filter(|node| node.is_idle()).filter(stays));
    let groups = cluster.groups.keys().map(String::as_str);
    groups.filter(|group| sizes.soon_moved(group) > 0 && idle(group) <= sizes.soon_moved(group)).collect()
}

/// Whether one node fewer of the offering would help under `limit`.
fn eases(limit: &Limit, offering: &Offering, usage: &Usage) -> bool {
    match limit {
        Limit::GroupCap { group, .. } | Limit::MaxSize { group, .. } => offering.group == group,
        Limit::FallbackMaxSize { group, .. } => offering.group == group && offering.is_fallback(),
        Limit::TotalCap { .. } | Limit::SpokenFor => offering.shape.has_gpus(),
        Limit::HourlyCost { .. } => !usage.is_prepaid(offering),
    }
}
