//! Finds nodes for pods, gangs and floors: first the room there is, then one new node at a time, each for whoever
//! has the best claim. Under a short cap, that order is what shares the GPUs out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::board::Board;
use super::choice::{Budget, Merit, choose};
use super::class::Class;
use super::gangs::{self, Gang};
use super::rebalance::Rebalancer;
use super::survey::PoolView;
use super::{demand, doubts, floors};
use crate::kubernetes::ClusterView;
use crate::reason::{Decision, LaunchCause, Subject, WaitReason};
use crate::units::{GpuCount, count};

/// The controllers of pods that a limit keeps waiting, by the groups that they could run in.
pub(super) type HeldBack<'a> = BTreeMap<&'a str, BTreeSet<Option<&'a str>>>;

#[derive(Clone, Copy)]
enum Contender {
    Class(usize),
    Gang(usize),
    Floor,
}

struct Growth<'g, 'p, 'a> {
    board: &'g mut Board<'p, 'a>,
    classes: Vec<Class<'a>>,
    gangs: Vec<Gang<'a>>,
    rebalancer: Rebalancer<'a>,
    /// Groups that cannot be brought up to their floor now.
    floors_given_up: BTreeSet<&'a str>,
}

pub(super) fn serve<'a>(board: &mut Board<'_, 'a>, view: &'a ClusterView) -> HeldBack<'a> {
    let classes = demand::classes(board, view);
    let (members, mut classes): (Vec<_>, Vec<_>) = classes.into_iter().partition(|class| class.ask.pod.gang.is_some());
    let gangs = gangs::gather(board, members);
    classes.iter_mut().for_each(|class| class.settle(board));

    let waiting = classes.iter().chain(gangs.iter().flat_map(|gang| &gang.classes));
    let backlog = waiting.filter(|class| class.wants_a_node()).flat_map(|class| &class.fitting);
    let rebalancer = Rebalancer::new(board.draft, backlog.map(|view| view.pool.group.as_str()).collect());
    let mut growth = Growth { board, classes, gangs, rebalancer, floors_given_up: BTreeSet::new() };
    growth.run();
    growth.rebalancer.keep_overdue(growth.board);
    growth.report()
}

impl<'a> Growth<'_, '_, 'a> {
    fn run(&mut self) {
        loop {
            let before = self.board.checkpoint();
            while let Some((group, contender)) = self.next() {
                match contender {
                    Contender::Class(index) => self.grow_class(index, group),
                    Contender::Gang(index) => self.gangs[index].grow(self.board, &mut self.rebalancer),
                    Contender::Floor => self.grow_floor(group),
                }
                self.classes
                    .iter_mut()
                    .filter(|class| !class.unplaced().is_empty())
                    .for_each(|class| class.settle(self.board));
            }
            if self.board.checkpoint() == before {
                break;
            }
            // The pods that they have to be beside may have been placed since.
            for class in &mut self.classes {
                class.stuck.take_if(|reason| matches!(reason, WaitReason::Neighbours { .. }));
            }
        }
        // These fit no pool, so no group ever stood for them.
        for gang in self.gangs.iter_mut().filter(|gang| gang.is_undecided()) {
            gang.grow(self.board, &mut self.rebalancer);
        }
    }

    /// Groups below their floor come first, then higher priorities, then whichever would hold the fewest GPUs.
    fn next(&self) -> Option<(&'a str, Contender)> {
        let (survey, draft) = (self.board.survey, &*self.board.draft);
        let claims = survey.groups.iter().filter_map(|(name, group)| {
            let below_floor = self.is_below_floor(name);
            let (contender, gpus, order) =
                self.first_in_line(name).or(below_floor.then_some((Contender::Floor, GpuCount::ZERO, usize::MAX)))?;
            let rank = (!below_floor, Reverse(group.priority), draft.gpus_due(survey, name) + gpus, order);
            Some((rank, (name.as_str(), contender)))
        });
        claims.min_by_key(|(rank, _)| *rank).map(|(_, next)| next)
    }

    /// With the fewest GPUs that serving it would add to the group, and its place in the order of service.
    fn first_in_line(&self, group: &str) -> Option<(Contender, GpuCount, usize)> {
        let least = |class: &Class| {
            class.fitting.iter().filter(|view| view.pool.group == group).map(|view| view.pool.shape.gpus).min()
        };
        let gang = self.gangs.iter().enumerate().filter(|(_, gang)| gang.is_undecided()).find_map(|(index, gang)| {
            let first = gang.classes.iter().find(|class| least(class).is_some())?;
            Some((first.ask.pod.priority, (Contender::Gang(index), least(first)?, 0)))
        });
        let class =
            self.classes.iter().enumerate().filter(|(_, class)| class.wants_a_node()).find_map(|(index, class)| {
                Some((class.ask.pod.priority, (Contender::Class(index), least(class)?, index)))
            });
        // On a tie the gang wins, as single pods can use what it leaves.
        class.into_iter().chain(gang).max_by_key(|(priority, _)| *priority).map(|(_, first)| first)
    }

    fn is_below_floor(&self, group: &str) -> bool {
        !self.floors_given_up.contains(group) && floors::shortfall(self.board.survey, self.board.draft, group) > 0
    }

    fn grow_class(&mut self, index: usize, group: &'a str) {
        // A node that the floor calls for anyway may as well be the one that these pods get.
        let for_floor = self.is_below_floor(group);
        let (class, board) = (&self.classes[index], &mut *self.board);
        let reason =
            match class.choose_pool(board, &self.classes, Budget::Now, |view| !for_floor || view.pool.group == group) {
                Ok(pool) => {
                    board.launch(&pool, class.cause);
                    return self.classes[index].settle(board);
                }
                Err(reason) => reason,
            };
        if let WaitReason::AtLimit { limit } = &reason {
            let mut groups: Vec<_> = class.fitting.iter().map(|view| view.pool.group.as_str()).collect();
            groups.dedup();
            groups.sort_by_key(|other| *other != group);
            for group in groups.into_iter().take(if for_floor { 1 } else { usize::MAX }) {
                if let Ok(pool) = class.choose_pool(board, &[], Budget::Vacant, |view| view.pool.group == group)
                    && self.rebalancer.make_room(board, &[pool], Some(&class.ask), limit)
                {
                    let pods = board.supply.template(&pool).room_for(&class.ask);
                    return self.classes[index].promise(pods, limit.clone());
                }
            }
        }
        if for_floor { self.grow_floor(group) } else { self.classes[index].stuck = Some(reason) }
    }

    fn grow_floor(&mut self, group: &'a str) {
        let board = &mut *self.board;
        let pools: Vec<_> = board.survey.pools_of(group).filter(|view| !view.is_retired()).copied().collect();
        let pick =
            |board: &mut Board<'_, 'a>, budget| choose(board.survey, board.draft, &pools, budget, |_, _| Merit::ANY);
        let reason = match pick(board, Budget::Now) {
            Ok(pool) => {
                board.launch(&pool, LaunchCause::MinimumSize);
                return;
            }
            Err(reason) => reason,
        };
        if let WaitReason::AtLimit { limit } = &reason
            && let Ok(pool) = pick(board, Budget::Vacant)
            && self.rebalancer.make_room(board, &[pool], None, limit)
        {
            return;
        }
        self.floors_given_up.insert(group);
        board.draft.wait(Subject::Group { name: group.to_owned() }, reason);
    }

    fn report(self) -> HeldBack<'a> {
        let draft = &mut *self.board.draft;
        self.classes.iter().for_each(|class| doubts::start(class.on_ready_nodes(), draft));
        // A gang scheduler binds nothing until it can bind everything.
        for gang in self.gangs.iter().filter(|gang| gang.is_on_ready_nodes()) {
            gang.classes.iter().for_each(|class| doubts::start(class.on_ready_nodes(), draft));
        }
        let mut held_back = HeldBack::new();
        let (mut first_limit, mut pods_at_limit) = (None, 0);
        for class in self.classes.iter().chain(self.gangs.iter().flat_map(|gang| &gang.classes)) {
            for (pods, reason) in class.outcomes() {
                if let Some(limit) = reason.limit() {
                    first_limit.get_or_insert(limit.clone());
                    pods_at_limit += count(pods);
                    for PoolView { pool, .. } in &class.fitting {
                        held_back.entry(&pool.group).or_default().extend(pods.iter().map(|pod| pod.controller()));
                    }
                }
                draft.pods_wait(pods, reason);
            }
        }
        let was_at_limit = std::mem::replace(&mut draft.memory.at_limit, first_limit.is_some());
        let reached = first_limit.filter(|_| !was_at_limit);
        draft.decisions.extend(reached.map(|limit| Decision::LimitReached { limit, pods: pods_at_limit }));
        held_back
    }
}
