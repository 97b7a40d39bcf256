//! Replaces a working node, new node first: an On-Demand stand-in by Spot, or a retired pool's node by a current one.

use std::time::Duration;

use super::choice::choose;
use super::disruption::Disruptions;
use super::draft::Draft;
use super::drains::REST_AFTER_TIMEOUT;
use super::floors::floor;
use super::growth::HeldBack;
use super::ledger::{Ledger, Stretch};
use super::supply::{Ask, Bin, Supply};
use super::survey::{Machine, PoolView, Stage, Survey};
use crate::kubernetes::Pod;
use crate::reason::{Blocker, CallOff, DrainCause, LaunchCause, WaitReason};
use crate::time::{Timestamp, minutes, seconds};

/// At most one in this many of a group's nodes is being replaced at a time.
const MOVING_SHARE: u32 = 4;
const MOVE_TIMEOUT: Duration = minutes(45);
const MOVE_POLL: Duration = seconds(15);

pub(super) fn advance<'a>(
    survey: &Survey<'a>,
    draft: &mut Draft,
    supply: &mut Supply<'a>,
    disruptions: &mut Disruptions,
    held_back: &HeldBack,
) {
    let mut machines: Vec<_> = survey.members().filter(|machine| !draft.is_draining(machine)).collect();
    machines.sort_by_key(|machine| !draft.is_moving(machine));
    for machine in machines {
        let Some(purpose) = Purpose::of(machine) else {
            draft.end_move(machine);
            continue;
        };
        let mut mover = Mover { survey, draft, supply, disruptions, machine, purpose };
        let held_up = match mover.draft.memory.moves.get(machine.id) {
            Some(&since) => mover.carry_on(since),
            None => mover.start(held_back),
        };
        if let Some(reason) = held_up {
            draft.wait(machine.subject(), reason);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    ReturnToSpot,
    LeaveRetiredPool,
}

impl Purpose {
    fn of(machine: &Machine) -> Option<Purpose> {
        if machine.stage != Stage::Ready || machine.pool.group.is_none() {
            None
        } else if machine.pool.is_retired() {
            Some(Purpose::LeaveRetiredPool)
        } else {
            machine.pool.is_fallback().then_some(Purpose::ReturnToSpot)
        }
    }

    fn causes(self) -> (LaunchCause, DrainCause) {
        match self {
            Purpose::ReturnToSpot => (LaunchCause::ReturnToSpot, DrainCause::ReturnToSpot),
            Purpose::LeaveRetiredPool => (LaunchCause::PoolRetired, DrainCause::PoolRetired),
        }
    }
}

/// Where the node's pods would go.
struct Rehousing<'a> {
    bins: Vec<Bin<'a>>,
    launches: Vec<PoolView<'a>>,
    all_ready: bool,
}

struct Mover<'m, 'a, 'd> {
    survey: &'m Survey<'a>,
    draft: &'m mut Draft,
    supply: &'m mut Supply<'a>,
    disruptions: &'m mut Disruptions<'d>,
    machine: &'m Machine<'a>,
    purpose: Purpose,
}

impl<'a> Mover<'_, 'a, '_> {
    fn start(&mut self, held_back: &HeldBack) -> Option<WaitReason> {
        let (survey, machine, group) = (self.survey, self.machine, self.machine.group_name());
        let size = self.draft.size(survey, group);
        let left_to_idle_out = machine.workloads.is_empty() && size > floor(survey, self.draft, group);
        if left_to_idle_out || self.draft.moving(survey, group) >= size.div_ceil(MOVING_SHARE) {
            return None;
        }
        if let Some(until) = self.too_soon() {
            self.draft.wake_at(until);
            return Some(self.blocked(Blocker::Resting { until }));
        }
        if let Some(blocker) = self.disruptions.blocker(machine, self.draft) {
            return Some(self.blocked(blocker));
        }
        // One of its own replicas taking the replacement costs nothing. A stranger would leave it without a node.
        let is_sibling = |controller: &Option<&str>| machine.work().any(|pod| pod.controller() == *controller);
        if !held_back.get(group).into_iter().flatten().all(is_sibling) {
            return Some(self.blocked(Blocker::OthersWaiting));
        }
        self.draft.start_move(machine);
        match self.rehouse() {
            Ok(rehousing) => self.proceed(rehousing),
            Err(reason) => {
                self.draft.end_move(machine);
                let no_room = matches!(reason, WaitReason::CannotMove { blocker: Blocker::NoRoom { .. }, .. });
                if no_room && self.may_go_first() { self.finish(true) } else { Some(reason) }
            }
        }
    }

    fn carry_on(&mut self, since: Timestamp) -> Option<WaitReason> {
        if self.survey.now.since(since) >= MOVE_TIMEOUT {
            self.draft.memory.spared_until.insert(self.machine.id.clone(), self.survey.now + REST_AFTER_TIMEOUT);
            self.draft.call_off(self.machine, CallOff::OutOfTime);
            return None;
        }
        match self.rehouse() {
            Ok(rehousing) => self.proceed(rehousing),
            // A waiting pod has the replacement. The group stands above its limit until this node goes.
            Err(_) if self.stands_above_limit() => {
                let coming = self.supply.bins.iter().any(|bin| bin.node.is_none() && self.is_target(bin.pool.as_ref()));
                self.finish(!coming)
            }
            Err(reason) => {
                self.draft.end_move(self.machine);
                Some(reason)
            }
        }
    }

    /// A retired node has to go even when the caps leave no room beside it. Then it goes first, and alone.
    fn may_go_first(&self) -> bool {
        let group = self.machine.group_name();
        let settled = |machine: &Machine| {
            machine.is_member()
                && machine.stage == Stage::Ready
                && !self.draft.is_draining(machine)
                && !self.draft.is_moving(machine)
        };
        self.purpose == Purpose::LeaveRetiredPool
            && self.survey.machines.iter().filter(|machine| machine.group_name() == group).all(settled)
            && self.survey.pools_of(group).all(|view| self.draft.awaited(view) + self.draft.launched(view) == 0)
            && self
                .survey
                .pools
                .iter()
                .any(|view| self.is_target(Some(view)) && view.is_usable() && self.draft.cooling(view).is_none())
    }

    /// When a stand-in will have served for `return_after`, if it has not yet.
    fn too_soon(&self) -> Option<Timestamp> {
        let until = self.machine.node?.created_at + self.machine.pool.group?.return_after;
        (self.purpose == Purpose::ReturnToSpot && self.survey.now < until).then_some(until)
    }

    /// Whether this move's replacement, and not another's or one of AWS's own, is what passes a limit.
    fn stands_above_limit(&self) -> bool {
        let mut staying = Ledger::default();
        for view in &self.survey.pools {
            staying.add(view, self.draft.staying(view).saturating_sub(view.surplus()));
        }
        for other in self.survey.members().filter(|other| self.draft.is_moving(other) && other.id != self.machine.id) {
            staying.remove(&other.pool, 1);
        }
        staying.passed(self.survey, &self.machine.pool, 0, Stretch::NONE).is_some()
    }

    fn is_target(&self, view: Option<&PoolView>) -> bool {
        view.is_some_and(|view| {
            view.pool.group == self.machine.group_name()
                && !(view.is_retired() || view.pool.outdated)
                && (view.pool.is_spot() || self.purpose == Purpose::LeaveRetiredPool)
        })
    }

    /// A restart is only worth it for a Spot pool that has been free of trouble for `return_after`.
    fn quiet_at(&self, view: &PoolView) -> Timestamp {
        let setback = self.draft.memory.pools.get(&view.pool.name).and_then(|memory| memory.setback.as_ref());
        match (self.purpose, setback, view.group) {
            (Purpose::ReturnToSpot, Some(setback), Some(group)) => setback.at + group.return_after,
            _ => Timestamp::default(),
        }
    }

    fn ask(&self, pod: &'a Pod) -> Ask<'a> {
        let ask = Ask::leaving(pod, self.machine);
        // An empty node in the same zone is the nearest we can get to honouring rules that we do not model.
        Ask { zone: ask.zone.or(pod.depends_on_neighbours.then_some(&self.machine.pool.pool.zone)), ..ask }
    }

    fn rehouse(&mut self) -> Result<Rehousing<'a>, WaitReason> {
        let (survey, group) = (self.survey, self.machine.group_name());
        let mut plan = Rehousing { bins: self.supply.bins.clone(), launches: Vec::new(), all_ready: true };
        let mut pods: Vec<_> = self.machine.evictable().collect();
        pods.sort_by_key(|pod| std::cmp::Reverse(&pod.requirements.requests));
        for (index, pod) in pods.iter().enumerate() {
            let ask = self.ask(pod);
            let takes = |bin: &Bin| {
                self.is_target(bin.pool.as_ref()) && (bin.empty || !pod.depends_on_neighbours) && bin.room_for(ask) > 0
            };
            let position = match plan.bins.iter().position(takes) {
                Some(position) => position,
                None => self.add_node(&mut plan, &pods[index..])?,
            };
            plan.bins[position].claim(ask, 1);
            plan.all_ready &= plan.bins[position].node.is_some();
        }
        let floor = floor(survey, self.draft, group);
        if plan.launches.is_empty() && self.draft.size(survey, group) < floor {
            let position = self.add_node(&mut plan, &[])?;
            plan.bins[position].claimed = true;
        }
        plan.all_ready &= self.draft.ready(survey, group) > floor;
        Ok(plan)
    }

    /// Adds a node for the first of `pods`, and returns its position.
    fn add_node(&mut self, plan: &mut Rehousing<'a>, pods: &[&'a Pod]) -> Result<usize, WaitReason> {
        let asks: Vec<_> = pods.iter().map(|pod| self.ask(pod)).collect();
        let spent: u64 = plan.launches.iter().map(|view| view.pool.relative_price()).sum();
        let saves = |view: &PoolView| {
            self.purpose == Purpose::LeaveRetiredPool
                || spent + view.pool.relative_price() < self.machine.pool.pool.relative_price()
        };
        let fits = |view: &PoolView| asks.first().is_none_or(|ask| self.supply.template(view).room_for(*ask) > 0);
        let mut pools: Vec<_> = self
            .survey
            .pools
            .iter()
            .copied()
            .filter(|view| self.is_target(Some(view)) && saves(view) && fits(view))
            .collect();
        let Some(until) = pools.iter().map(|view| self.quiet_at(view)).min() else {
            return Err(pods.first().map_or(WaitReason::PoolsNotReady, |pod| {
                self.blocked(Blocker::FitsNowhereElse { pod: pod.full_name() })
            }));
        };
        if !self.draft.reached(until) {
            return Err(self.blocked(Blocker::Resting { until }));
        }
        pools.retain(|view| self.quiet_at(view) <= self.survey.now);

        let mut ledger = self.draft.ledger.clone();
        plan.launches.iter().for_each(|view| ledger.add(view, 1));
        let supply = &*self.supply;
        let pods_held = |view: &PoolView, _: &Draft| {
            let mut bin = supply.template(view).clone();
            let mut held = 0;
            for &ask in &asks {
                let taken = bin.room_for(ask).min(1);
                bin.claim(ask, taken);
                held += taken;
            }
            held
        };
        let pool = choose(self.survey, self.draft, &pools, Some((&ledger, Stretch::REPLACEMENT)), pods_held).map_err(
            |reason| match reason {
                WaitReason::AtLimit { limit } => self.blocked(Blocker::NoRoom { limit }),
                other => other,
            },
        )?;
        plan.launches.push(pool);
        plan.bins.push(self.supply.template(&pool).clone());
        Ok(plan.bins.len() - 1)
    }

    fn proceed(&mut self, rehousing: Rehousing<'a>) -> Option<WaitReason> {
        self.supply.bins = rehousing.bins;
        for pool in &rehousing.launches {
            self.draft.launch(pool, self.purpose.causes().0);
        }
        self.finish(rehousing.all_ready && rehousing.launches.is_empty())
    }

    fn finish(&mut self, replacement_ready: bool) -> Option<WaitReason> {
        self.draft.wake_in(MOVE_POLL);
        if !replacement_ready {
            return Some(WaitReason::Replacement);
        }
        if let Some(blocker) = self
            .disruptions
            .blocker(self.machine, self.draft)
            .or_else(|| self.disruptions.siblings_starting(self.machine))
        {
            return Some(self.blocked(blocker));
        }
        self.supply.bins.retain(|bin| bin.instance != Some(self.machine.id));
        self.disruptions.reserve(self.machine);
        self.draft.start_drain(self.machine, self.purpose.causes().1);
        None
    }

    fn blocked(&self, blocker: Blocker) -> WaitReason {
        WaitReason::CannotMove { wanted: self.purpose.causes().1, blocker }
    }
}
