//! A multi-node job gets all its nodes in one zone, or holds none for long.

use std::collections::{BTreeMap, BTreeSet};

use super::board::Board;
use super::choice::{Budget, most_telling};
use super::class::Class;
use super::floors::floor;
use super::rebalance::Rebalancer;
use super::survey::{Machine, PoolView};
use crate::kubernetes::Pod;
use crate::memory::GangMemory;
use crate::names::ZONE_LABEL;
use crate::reason::{DrainCause, WaitReason};
use crate::spec::Group;
use crate::units::InstanceId;

const MAX_DOUBLINGS: u32 = 3;
/// Keeps the memory item small. Only gangs that hold nodes, or gave them up, are remembered.
const MAX_REMEMBERED: usize = 300;

/// The members of one gang that need a node.
pub(super) struct Gang<'a> {
    name: &'a str,
    pub classes: Vec<Class<'a>>,
    /// The classes before any pod had room, for a try in another zone.
    unplaced: Vec<Class<'a>>,
    /// Where its members run, or its nodes were asked for.
    zone: Option<&'a str>,
    /// Members run there, so no other zone will do.
    pinned: bool,
    /// Nodes that have nothing on them but the room that it is given.
    held: BTreeSet<&'a InstanceId>,
    decided: bool,
}

/// Gives each gang the room that there is in its zone, and lets go of those that have been short for too long.
pub(super) fn gather<'a>(board: &mut Board<'_, 'a>, members: Vec<Class<'a>>) -> Vec<Gang<'a>> {
    let mut gangs: Vec<Gang> = Vec::new();
    let mut positions = BTreeMap::new();
    for class in members {
        let name = class.ask.pod.gang_name().unwrap_or_default();
        let position = *positions.entry(name).or_insert(gangs.len());
        if position == gangs.len() {
            let (classes, unplaced, held) = Default::default();
            gangs.push(Gang { name, classes, unplaced, zone: None, pinned: false, held, decided: false });
        }
        gangs[position].unplaced.push(class);
    }
    let now = board.survey.now;
    board
        .draft
        .memory
        .gangs
        .retain(|name, memory| positions.contains_key(name.as_str()) || memory.resting_until > Some(now));
    let running = if gangs.is_empty() { BTreeMap::new() } else { running_zones(board) };
    for gang in &mut gangs {
        let mut memory = board.draft.memory.gangs.remove(gang.name).unwrap_or_default();
        gang.take_stock(board, running.get(gang.name).copied(), &mut memory);
        gang.remember(board, memory);
    }
    gangs
}

/// For each gang, the zone with the most members on nodes that are staying.
fn running_zones<'a>(board: &Board<'_, 'a>) -> BTreeMap<&'a str, &'a str> {
    let survey = board.survey;
    let ours = survey.members().filter(|machine| !board.draft.is_draining(machine));
    let ours = ours.map(|machine| (Some(&machine.pool.pool.zone), &machine.workloads));
    let mut members = BTreeMap::<_, u32>::new();
    for (zone, pods) in ours.chain(survey.foreign.iter().map(|(node, pods)| (node.labels.get(ZONE_LABEL), pods))) {
        for key in pods.iter().filter(|pod| pod.deletion.is_none()).filter_map(|pod| pod.gang_name().zip(zone)) {
            *members.entry(key).or_default() += 1;
        }
    }
    let mut members = Vec::from_iter(members);
    members.sort_by_key(|(_, pods)| *pods);
    members.into_iter().map(|((gang, zone), _)| (gang, zone.as_str())).collect()
}

impl<'a> Gang<'a> {
    pub fn is_undecided(&self) -> bool {
        !self.decided
    }

    pub fn is_on_ready_nodes(&self) -> bool {
        self.classes.iter().all(|class| class.on_ready_nodes().len() == class.pods.len())
    }

    fn pools(&self) -> impl Iterator<Item = &PoolView<'a>> {
        self.unplaced.iter().flat_map(|class| &class.fitting)
    }

    fn take_stock(&mut self, board: &mut Board<'_, 'a>, running_in: Option<&'a str>, memory: &mut GangMemory) {
        let now = board.survey.now;
        self.classes = self.unplaced.clone();
        if let Some(until) = memory.resting_until.filter(|until| !board.draft.reached(*until)) {
            return self.give_up(WaitReason::GangResting { gang: self.name.to_owned(), until });
        }
        let asked_in =
            self.pools().map(|view| view.pool.zone.as_str()).find(|zone| memory.zone.as_deref() == Some(zone));
        (self.zone, self.pinned) = (running_in.or(asked_in), running_in.is_some());
        let Some(zone) = self.zone else { return };

        let checkpoint = board.checkpoint();
        self.classes = in_zone(board, &self.unplaced, zone);
        let used = || board.supply.changed_since(checkpoint.supply);
        self.held = used().filter(|before| before.empty).filter_map(|before| before.instance).collect();
        self.decided = self.classes.iter().all(|class| class.unplaced().is_empty());
        if self.decided && !used().any(|before| before.is_request()) {
            memory.short_since = None;
        } else if self.pinned || !self.held.is_empty() {
            memory.short_since.get_or_insert(now);
        }

        let timeout =
            self.pools().find_map(|view| view.group).map_or(Group::default().gang_timeout, |group| group.gang_timeout);
        if memory.short_since.is_some_and(|since| board.draft.reached(since + timeout)) && self.may_be_released() {
            board.roll_back(checkpoint);
            // A member that may not be evicted would keep the gang in its zone, so resting would gain nothing.
            if self.release(board) {
                let until = now + timeout * (1 << memory.releases.min(MAX_DOUBLINGS));
                *memory =
                    GangMemory { resting_until: Some(until), releases: memory.releases + 1, ..GangMemory::default() };
                self.classes = self.unplaced.clone();
                self.give_up(WaitReason::GangResting { gang: self.name.to_owned(), until });
            } else {
                self.classes = in_zone(board, &self.unplaced, zone);
            }
        }
    }

    /// What a gang scheduler has bound is a working job, whatever else of it waits.
    fn may_be_released(&self) -> bool {
        !(self.pinned
            && self.unplaced.iter().filter_map(|class| class.ask.pod.gang.as_ref()).any(|gang| gang.has_scheduler))
    }

    /// Drains the nodes that are there for this gang alone. Returns false, having done nothing, if any may not be.
    fn release(&self, board: &mut Board<'_, 'a>) -> bool {
        let is_member = |pod: &Pod| pod.gang_name() == Some(self.name);
        let is_ours = |machine: &&Machine| {
            self.held.contains(machine.id) || (!machine.is_idle() && machine.work().all(is_member))
        };
        let machines: Vec<_> =
            board.survey.members().filter(is_ours).filter(|machine| !board.draft.is_draining(machine)).collect();
        let blocked =
            machines.iter().find_map(|machine| Some((machine, board.disruptions.blocker(machine, board.draft)?)));
        if let Some((machine, blocker)) = blocked {
            board.draft.wait(machine.subject(), WaitReason::CannotMove { wanted: DrainCause::GangIncomplete, blocker });
            return false;
        }
        machines.into_iter().for_each(|machine| let_go(board, machine));
        true
    }

    /// Launches all that it lacks in the zone where that costs least, or nothing.
    pub fn grow(&mut self, board: &mut Board<'_, 'a>, rebalancer: &mut Rebalancer<'a>) {
        self.decided = true;
        let cause = match self.best_attempt(board, Budget::Now) {
            Ok((attempt, _)) => {
                if let Ok(classes) = self.try_out(board, attempt, Budget::Now) {
                    self.classes = classes;
                    self.move_to(board, attempt.zone);
                }
                return;
            }
            Err(cause) => cause,
        };
        if let WaitReason::AtLimit { limit } = &cause
            && let Ok((_, nodes)) = self.best_attempt(board, Budget::Vacant)
            && rebalancer.make_room(board, &nodes, self.classes.first().map(|class| &class.ask), limit)
        {
            return self.classes.iter_mut().for_each(|class| class.promise(u64::MAX, limit.clone()));
        }
        self.give_up(WaitReason::GangShort { gang: self.name.to_owned(), cause: Box::new(cause) });
    }

    /// Every zone is tried on Spot before any falls back.
    fn best_attempt(
        &self,
        board: &mut Board<'_, 'a>,
        budget: Budget,
    ) -> Result<(Attempt<'a>, Vec<PoolView<'a>>), WaitReason> {
        let mut zones: BTreeSet<_> =
            self.pools().filter(|_| !self.pinned).map(|view| view.pool.zone.as_str()).collect();
        zones.extend(self.zone);
        let mut causes = Vec::new();
        for may_fall_back in [false, true] {
            causes.clear();
            let mut found = Vec::new();
            for &zone in &zones {
                let (attempt, checkpoint) = (Attempt { zone, may_fall_back }, board.checkpoint());
                match self.try_out(board, attempt, budget) {
                    Ok(_) => found.push((attempt, Vec::from_iter(board.launched_since(checkpoint)))),
                    Err(cause) => causes.push(cause),
                }
                board.roll_back(checkpoint);
            }
            let draft = &*board.draft;
            let best = found.into_iter().min_by_key(|(attempt, nodes)| {
                let cost: u64 = nodes.iter().map(|view| draft.expected_price(view).0).sum();
                let last_setback = nodes.iter().filter_map(|view| draft.last_setback(view)).max();
                (cost, self.zone != Some(attempt.zone), last_setback)
            });
            if let Some(best) = best {
                return Ok(best);
            }
        }
        let misfit = self.unplaced.iter().flat_map(Class::outcomes).map(|(_, reason)| reason).next();
        Err(misfit.unwrap_or_else(|| most_telling(causes, board.draft)))
    }

    fn try_out(
        &self,
        board: &mut Board<'_, 'a>,
        attempt: Attempt<'a>,
        budget: Budget,
    ) -> Result<Vec<Class<'a>>, WaitReason> {
        let mut classes = if self.zone == Some(attempt.zone) {
            self.classes.clone()
        } else {
            in_zone(board, &self.unplaced, attempt.zone)
        };
        classes.iter_mut().for_each(|class| class.settle(board));
        while let Some(class) = classes.iter().find(|class| !class.unplaced().is_empty()) {
            let pool =
                class.choose_pool(board, &classes, budget, |view| attempt.may_fall_back || !view.is_fallback())?;
            board.launch(&pool, class.cause);
            classes.iter_mut().for_each(|class| class.settle(board));
        }
        Ok(classes)
    }

    fn move_to(&mut self, board: &mut Board<'_, 'a>, zone: &'a str) {
        // Left to boot, the nodes in the old zone would take some of its pods.
        if self.zone.replace(zone) != Some(zone) {
            board
                .survey
                .members()
                .filter(|machine| self.held.contains(machine.id))
                .for_each(|machine| let_go(board, machine));
        }
        let memory = board.draft.memory.gangs.remove(self.name).unwrap_or_default();
        self.remember(board, GangMemory { zone: Some(zone.to_owned()), ..memory });
    }

    fn remember(&self, board: &mut Board, memory: GangMemory) {
        let gangs = &mut board.draft.memory.gangs;
        if memory != GangMemory::default() && gangs.len() < MAX_REMEMBERED {
            gangs.insert(self.name.to_owned(), memory);
        }
    }

    fn give_up(&mut self, reason: WaitReason) {
        self.decided = true;
        self.classes.iter_mut().for_each(|class| class.stuck = Some(reason.clone()));
    }
}

#[derive(Clone, Copy)]
struct Attempt<'a> {
    zone: &'a str,
    may_fall_back: bool,
}

fn in_zone<'a>(board: &mut Board<'_, 'a>, unplaced: &[Class<'a>], zone: &'a str) -> Vec<Class<'a>> {
    let mut classes = unplaced.to_vec();
    for class in &mut classes {
        class.ask.zone = Some(zone);
        class.settle(board);
    }
    classes
}

fn let_go<'a>(board: &mut Board<'_, 'a>, machine: &Machine<'a>) {
    let (survey, group) = (board.survey, machine.group_name());
    if !machine.pool.updating
        && !board.draft.is_draining(machine)
        && board.draft.size(survey, group) > floor(survey, board.draft, group)
    {
        board.drain(machine, DrainCause::GangIncomplete);
    }
}
