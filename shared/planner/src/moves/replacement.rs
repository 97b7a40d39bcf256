//! Finds room for the pods of a node that is to be replaced, on other nodes or new ones.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use spotfall_core::kubernetes::Pod;
use spotfall_core::offering::Offering;
use spotfall_core::reason::DisruptionReason::{
    self, BlockEnding, Cover, Drifted, Expired, FillReservation, Maintenance, OnDemandFloor, PoolRetired, Repair,
    ReturnToSpot, SpotTooDear, Underused,
};
use spotfall_core::reason::{Blocker, LaunchCause, Limit, WaitReason};
use spotfall_core::time::{Timestamp, minutes};
use spotfall_core::units::count;

use super::MOVE_TIMEOUT;
use super::prepaid::Standing;
use super::reasons::is_above_max_spot_price;
use crate::caps::{Surge, Usage};
use crate::cluster::ManagedNode;
use crate::context::Context;
use crate::scheduling::{Headroom, NodeInfo, PodRequirements, Scheduler, Score};
use crate::spot::ORDINARY_WAIT;

/// How soon a Spot offering that had nothing is asked again for a node to return to.
const RETRY_SPOT_AFTER: Duration = minutes(5);
/// New nodes must cost at most this many hundredths of the one that they are to consolidate.
const CONSOLIDATED_PRICE: u64 = 80;
const REFUSALS_BEFORE_CROWDING: usize = 2;

pub(super) enum Failure {
    Blocked(Blocker),
    NoNode(WaitReason),
    /// Every offering that the pods fit is above `max_spot_price`.
    AllTooDear,
}

#[derive(Default)]
pub(super) struct Room<'a> {
    /// Some of it is not Ready yet.
    pub coming: bool,
    pub prefetching: bool,
    /// The Spot offering that has yet to last long enough, and when it will have.
    pub unproven: Option<(&'a Offering<'a>, Timestamp)>,
    launched: bool,
    /// What the nodes that are there for this move alone cost.
    price: u64,
}

pub(super) struct Replacement<'a> {
    pub node: &'a ManagedNode<'a>,
    pub reason: DisruptionReason,
    /// Whether a node may be bought from a Spot offering that is not proven. One at a time is enough to prove it.
    pub may_try_spot: bool,
    pub is_under_way: bool,
    pub prepaid: Standing,
}

/// By offering, when pods may be moved there. `None` is never.
type TrustedAt = [Option<Timestamp>];

impl<'a> Replacement<'a> {
    /// Claims and launches all that is needed, or nothing.
    pub fn arrange(&self, cx: &mut Context<'a>, scheduler: &mut Scheduler<'a>) -> Result<Room<'a>, Failure> {
        let checkpoint = scheduler.checkpoint(&cx.sizes);
        self.try_to_arrange(cx, scheduler).inspect_err(|_| scheduler.roll_back(checkpoint, &mut cx.sizes))
    }

    pub fn is_target(&self, offering: &Offering) -> bool {
        let suits = match self.reason {
            OnDemandFloor => offering.counts_for_on_demand_floor(),
            FillReservation => offering.is_reserved() || offering.prepaid.is_some(),
            Underused => offering.capacity_type == self.node.offering.capacity_type,
            ReturnToSpot => offering.is_spot(),
            // Being up to date is not worth leaving a prepaid node for, or Spot that is cheaper.
            Drifted | Expired if self.prepaid.is_prepaid => !offering.is_spot(),
            Drifted | Expired => offering.is_spot() || !self.node.offering.is_spot() || self.node.offering.is_undercut,
            _ => true,
        };
        suits && offering.group == self.node.group() && !offering.is_retired() && !offering.outdated
    }

    /// What is left to wait for when other pods have its replacement: that it is Ready, and that its offering is proven.
    pub fn taken_by_others(&self, cx: &Context<'a>, scheduler: &Scheduler<'a>) -> Room<'a> {
        let in_use = cx.cluster.offerings.iter().filter(|offering| cx.sizes.staying(offering) > 0);
        let first =
            in_use.filter_map(|offering| Some((offering, self.trusted_at(cx, offering)?))).min_by_key(|(_, at)| *at);
        let is_coming =
            |info: &NodeInfo| info.object().is_none() && info.offering.is_some_and(|each| self.is_target(each));
        let coming = scheduler.nodes().iter().any(is_coming);
        Room { coming, unproven: first.filter(|(_, at)| *at > cx.cluster.now), ..Room::default() }
    }

    fn try_to_arrange(&self, cx: &mut Context<'a>, scheduler: &mut Scheduler<'a>) -> Result<Room<'a>, Failure> {
        let (now, group) = (cx.cluster.now, self.node.group());
        let mut trusted: Vec<_> = cx.cluster.offerings.iter().map(|offering| self.trusted_at(cx, offering)).collect();
        let is_proven = |each: &Offering| each.status.running > 0 && trusted[each.index].is_some_and(|at| at <= now);
        if self.reason == ReturnToSpot && cx.cluster.offerings_of(group).any(is_proven) {
            for offering in cx.cluster.offerings_of(group) {
                trusted[offering.index] =
                    trusted[offering.index].and(cx.history.trusted_as_second_at(offering, self.node));
            }
        }
        let mut room = Room::default();
        scheduler.vacate(self.node);
        let mut pods: Vec<_> =
            self.node.evictable().filter(|pod| !pod.is_expendable() && pod.released.is_none()).collect();
        pods.sort_by_key(|pod| Reverse(&pod.requirements.requests));
        for (index, pod) in pods.iter().enumerate() {
            let is_broken = |info: &NodeInfo| info.managed.is_some_and(|node| cx.disruptions.is_broken(node));
            let needs = self.requirements(scheduler, pod);
            let only_spares_are_left = self.only_spares_are_left(scheduler);
            let offers = scheduler.nodes().iter().enumerate().filter_map(|(position, info)| {
                let at = trusted[info.offering?.index].filter(|_| self.takes(cx, info, &needs, &room))?;
                // On probation it is still empty, and so serves as both.
                let is_spare = only_spares_are_left && self.is_empty_target(info) && at <= now;
                Some((is_spare, is_broken(info), at.max(now), position))
            });
            let (is_broken, position) = match offers.min() {
                Some((false, is_broken, _, position)) => (is_broken, position),
                spare => match (self.launch(cx, scheduler, &mut room, &trusted, &pods[index..]), spare) {
                    (Err(Failure::Blocked(Blocker::NoRoom { .. })), Some((_, is_broken, _, at))) => (is_broken, at),
                    (launched, _) => (false, launched?),
                },
            };
            // Passing it over would buy node after node if they all break. Its repair has a back-off.
            room.coming |= is_broken;
            room.count_on(&scheduler.nodes()[position], &trusted, now);
            scheduler.claim(position, pod, 1);
        }
        let minimum = cx.sizes.minimum(group);
        if !room.launched && cx.sizes.size(group) < minimum {
            let position = self.launch(cx, scheduler, &mut room, &trusted, &[])?;
            room.count_on(&scheduler.nodes()[position], &trusted, now);
            scheduler.reserve(position);
        }
        room.coming |= cx.sizes.ready(group) < minimum + u32::from(self.node.is_ready());
        // Waiting pods would take one replacement after another, up to the surge, and be evicted once the move ends.
        if room.launched
            && self.is_under_way
            && self.reason != Cover
            && let Some(limit) = limit_passed_after_moves(cx, self.node)
        {
            return Err(Failure::Blocked(Blocker::NoRoom { limit }));
        }
        Ok(room)
    }

    /// A return that took a spare would save nothing if Spot had no more, as the next spare could be On-Demand. So it buys
    /// another node first, unless a limit leaves no room for that.
    fn only_spares_are_left(&self, scheduler: &Scheduler) -> bool {
        let wanted =
            self.node.offering.settings.filter(|group| group.spare_fallback).map_or(0, |group| group.spare_nodes);
        let empty = scheduler.nodes().iter().filter(|info| self.is_empty_target(info));
        self.reason == ReturnToSpot && wanted > 0 && count(empty) <= wanted
    }

    fn is_empty_target(&self, info: &NodeInfo) -> bool {
        info.empty && info.open && info.managed.is_some_and(|node| self.is_target(node.offering))
    }

    fn trusted_at(&self, cx: &Context, offering: &Offering) -> Option<Timestamp> {
        match self.reason {
            _ if !self.is_target(offering) || offering.is_ending_block(cx.cluster.now) => None,
            _ if is_above_max_spot_price(offering) => None,
            FillReservation if !offering.is_reserved() && !self.prepaid.unused.contains(&offering.index) => None,
            ReturnToSpot => cx.history.trusted_at(offering, self.node),
            _ => Some(Timestamp::default()),
        }
    }

    fn requirements(&self, scheduler: &Scheduler<'a>, pod: &'a Pod) -> PodRequirements<'a> {
        let mut needs = scheduler.requirements(pod);
        needs.zone = (pod.gang.is_some() || pod.has_unknown_claims()).then_some(self.node.offering.zone);
        needs
    }

    fn takes(&self, cx: &Context, info: &NodeInfo<'a>, needs: &PodRequirements<'a>, room: &Room) -> bool {
        let is_leaving = |node: &ManagedNode| {
            let is_no_better = match self.reason {
                Drifted | Expired => node.has_drifted() || node.is_expired(cx.cluster.now),
                _ => node.is_at_risk(),
            };
            // One move after another would wait for its repair, and keep it from going when it is empty.
            let stays_broken = cx.disruptions.broken_for(node).is_some_and(|time| {
                time >= MOVE_TIMEOUT || (!node.is_idle() && node.offering.settings.is_some_and(|group| !group.repair))
            });
            let is_to_go = cx.disruptions.is_moving(node) || cx.cluster.controls.asks_to_replace(node);
            is_no_better || stays_broken || is_to_go || cx.disruptions.takes_no_pods(node)
        };
        // An empty node is the nearest that we can get to honouring claims that we do not model.
        let suits = if info.empty {
            info.offering.is_some_and(|each| self.saves(each, room))
        } else {
            !needs.pod.has_unknown_claims()
        };
        suits && info.room_for(needs) > 0 && !info.managed.is_some_and(is_leaving)
    }

    fn saves(&self, offering: &Offering, room: &Room) -> bool {
        let (new, old) = (room.price + offering.price.0, self.node.offering.price.0);
        match self.reason {
            ReturnToSpot => new < old,
            Underused => new * 100 <= old * CONSOLIDATED_PRICE,
            _ => true,
        }
    }

    /// Adds a node for the first of `pods`, and returns its position.
    fn launch(
        &self,
        cx: &mut Context<'a>,
        scheduler: &mut Scheduler<'a>,
        room: &mut Room,
        trusted: &TrustedAt,
        pods: &[&'a Pod],
    ) -> Result<usize, Failure> {
        let needs: Vec<_> = pods.iter().map(|pod| self.requirements(scheduler, pod)).collect();
        let fits =
            |offering: &Offering| needs.first().is_none_or(|first| scheduler.template(offering).room_for(first) > 0);
        let group = self.node.group();
        let at_risk =
            cx.cluster.members_of(group).take_while(|_| self.reason == Cover).filter(|node| node.is_at_risk());
        let zones_at_risk = at_risk.map(|node| node.offering.zone).collect();
        let mut offerings: Vec<_> =
            cx.cluster.offerings_of(group).filter(|each| self.may_buy(each, &zones_at_risk) && fits(each)).collect();
        if offerings.is_empty() {
            return Err(pods.first().map_or(Failure::NoNode(WaitReason::PoolsNotReady), |pod| {
                Failure::Blocked(Blocker::FitsNowhereElse { pod: pod.full_name() })
            }));
        }
        let avoided_by = offerings.first().and_then(|first| cx.cluster.controls.against(first));
        offerings.retain(|offering| cx.cluster.controls.against(offering).is_none());
        if let Some(by) = avoided_by.filter(|_| offerings.is_empty()) {
            return Err(Failure::Blocked(Blocker::Avoided { by: Box::new(by.clone()) }));
        }
        if self.reason == SpotTooDear && offerings.iter().all(|offering| is_above_max_spot_price(offering)) {
            return Err(Failure::AllTooDear);
        }
        offerings.retain(|offering| self.saves(offering, room) && trusted[offering.index].is_some());
        if self.reason == FillReservation {
            offerings.retain(|offering| offering.is_reserved() || cx.sizes.has_prepaid_room(offering));
        }
        if self.reason == ReturnToSpot {
            self.spread_out(cx, scheduler, &mut offerings, trusted, pods.first().copied());
            self.narrow_for_return(cx, &mut offerings, trusted).map_err(Failure::Blocked)?;
        }
        if offerings.is_empty() {
            return Err(Failure::Blocked(Blocker::NotWorthIt));
        }
        let pods_held = |offering: &Offering| {
            let mut info = scheduler.template(offering).clone();
            let mut work = 0;
            for needs in &needs {
                let taken = info.room_for(needs).min(1);
                info.take(needs.pod, taken);
                work += taken;
            }
            Score { work, ..Score::ANY }
        };
        let choice = cx.chooser().choose(&offerings, Headroom::Replacement, pods_held).map_err(|wait| match wait {
            WaitReason::AtLimit { limit } => Failure::Blocked(Blocker::NoRoom { limit }),
            other => Failure::NoNode(other),
        })?;
        room.launched = true;
        Ok(scheduler.launch(choice, launch_cause(self.reason), &mut cx.sizes))
    }

    fn may_buy(&self, offering: &Offering, zones_at_risk: &BTreeSet<&str>) -> bool {
        let waits_for_spot =
            offering.is_fallback() && offering.settings.is_some_and(|group| !group.fallback_after.is_zero());
        // Spot in a zone that is at risk would be no cover, and a mere risk does not end a wait for Spot.
        let is_at_risk = offering.is_spot() && zones_at_risk.contains(offering.zone);
        self.is_target(offering) && (self.reason != Cover || !(is_at_risk || waits_for_spot))
    }

    /// Leaves out the zones that have half of the pod's replicas on Spot, while another is worth trying.
    fn spread_out(
        &self,
        cx: &Context,
        scheduler: &Scheduler,
        offerings: &mut Vec<&Offering>,
        trusted: &TrustedAt,
        pod: Option<&Pod>,
    ) {
        let now = cx.cluster.now;
        let is_worth_trying = |offering: &Offering| {
            let wait = trusted[offering.index].unwrap_or(now).since(now);
            wait <= ORDINARY_WAIT
                && offering.is_usable()
                && !cx.backoff.holds(offering)
                && rested_at(cx, offering) <= now
                && cx.savings.affordable_at(self.node, offering, wait) <= now
        };
        let Some(pod) = pod.filter(|_| offerings.iter().any(|offering| is_worth_trying(offering))) else { return };
        let (others, on_spot) = scheduler.replicas_like(pod);
        let is_crowded = |offering: &Offering| on_spot.get(offering.zone).is_some_and(|there| 2 * there > others);
        // Node groups refuse one at a time. With many zones, the first would be due again before the last had answered.
        let refused = offerings.iter().filter(|it| !it.launches_at_once && !is_crowded(it) && rested_at(cx, it) > now);
        if BTreeSet::from_iter(refused.map(|it| it.zone)).len() >= REFUSALS_BEFORE_CROWDING
            && offerings.iter().any(|it| is_crowded(it))
        {
            return;
        }
        let is_roomy = |offering: &&Offering| !is_crowded(offering) && is_worth_trying(offering);
        if offerings.iter().any(is_roomy) {
            offerings.retain(is_roomy);
        }
    }

    /// Leaves the offerings that the group can afford to try and that are due to be asked again. If any of those is
    /// proven, it leaves only the proven ones.
    fn narrow_for_return(
        &self,
        cx: &mut Context,
        offerings: &mut Vec<&Offering>,
        trusted: &TrustedAt,
    ) -> Result<(), Blocker> {
        let now = cx.cluster.now;
        let is_proven = |offering: &&Offering| trusted[offering.index].is_some_and(|at| at <= now);
        let affordable_at = |offering: &&Offering| {
            cx.savings.affordable_at(self.node, offering, trusted[offering.index].unwrap_or(now).since(now))
        };
        if let Some(until) = offerings.iter().map(affordable_at).min().filter(|until| *until > now) {
            return Err(if self.may_try_spot { Blocker::SpotHasNotPaid { until } } else { Blocker::SpotUnproven });
        }
        offerings.retain(|offering| affordable_at(offering) <= now);
        let due_at = |offering: &&Offering| {
            rested_at(cx, offering).max(trusted[offering.index].filter(|_| !self.may_try_spot).unwrap_or(now))
        };
        if let Some(until) = offerings.iter().map(due_at).min().filter(|until| *until > now) {
            cx.plan.wake.at(until);
            return Err(if self.may_try_spot { Blocker::Resting { until } } else { Blocker::SpotUnproven });
        }
        offerings.retain(|offering| due_at(offering) <= now);
        if offerings.iter().any(is_proven) {
            offerings.retain(is_proven);
        }
        Ok(())
    }
}

impl<'a> Room<'a> {
    fn count_on(&mut self, info: &NodeInfo<'a>, trusted: &TrustedAt, now: Timestamp) {
        let Some(offering) = info.offering else { return };
        self.coming |= info.object().is_none();
        self.prefetching |= info.managed.is_some_and(|node| node.is_prefetching(now));
        self.price += if info.empty { offering.price.0 } else { 0 };
        let latest = self.unproven.map_or(now, |(_, until)| until);
        if let Some(until) = trusted[offering.index].filter(|until| *until > latest) {
            self.unproven = Some((offering, until));
        }
    }
}

fn limit_passed_after_moves(cx: &Context, node: &ManagedNode) -> Option<Limit> {
    let left = Usage::of(cx.cluster, |offering| cx.sizes.after_moves(offering).saturating_sub(offering.status.surplus));
    left.passed(node.offering, 0, Surge::NONE)
}

fn rested_at(cx: &Context, offering: &Offering) -> Timestamp {
    let return_after = offering.settings.and_then(|group| group.return_after);
    let pause = return_after.map_or(RETRY_SPOT_AFTER, |wait| wait.min(RETRY_SPOT_AFTER));
    cx.backoff.last_failure(offering).map_or(cx.cluster.now, |at| at + pause)
}

fn launch_cause(reason: DisruptionReason) -> LaunchCause {
    match reason {
        Maintenance => LaunchCause::Maintenance,
        BlockEnding => LaunchCause::BlockEnding,
        Repair => LaunchCause::Repair,
        DisruptionReason::Requested => LaunchCause::Requested,
        Cover => LaunchCause::Cover,
        PoolRetired => LaunchCause::PoolRetired,
        SpotTooDear => LaunchCause::SpotTooDear,
        OnDemandFloor => LaunchCause::OnDemandFloor,
        FillReservation => LaunchCause::FillReservation,
        Underused => LaunchCause::Consolidation,
        ReturnToSpot => LaunchCause::ReturnToSpot,
        Drifted => LaunchCause::Drifted,
        Expired => LaunchCause::Expired,
        _ => LaunchCause::DisplacedPods,
    }
}
