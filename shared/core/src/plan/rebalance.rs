//! Makes room under a limit for a group that waits, from nodes that have less claim to it.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::board::Board;
use super::draft::Draft;
use super::floors::{floor, shortfall};
use super::ledger::{Ledger, Stretch};
use super::supply::Ask;
use super::survey::{Machine, PoolView, Stage};
use crate::reason::{Decision, DrainCause, Limit, WaitReason};
use crate::time::{Timestamp, minutes};
use crate::units::InstanceId;

/// A group evicts others only if one of its pools has launched without trouble for this long. Otherwise the GPUs
/// would go back and forth for as long as its shortage lasted.
const TROUBLE_FREE: Duration = minutes(30);
/// After this long, another node yields beside it, whose jobs may be shorter. The first to empty goes.
const YIELD_REVIEW: Duration = minutes(30);

/// How a node gives up its share, least harmful first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Idle,
    Evict,
    /// It is cordoned, so that its group's queue does not refill it, and goes when its pods end.
    Yield,
}

pub(super) struct Rebalancer<'a> {
    /// Groups that pods are waiting for.
    backlog: BTreeSet<&'a str>,
    /// A node goes on yielding only if this plan chooses it again.
    was_yielding: BTreeMap<InstanceId, Timestamp>,
}

/// Who wants the room.
struct Claimant<'c, 'a> {
    pool: &'c PoolView<'a>,
    ask: Option<&'c Ask<'a>>,
    below_floor: bool,
    may_evict: bool,
}

impl<'a> Rebalancer<'a> {
    pub fn new(draft: &mut Draft, backlog: BTreeSet<&'a str>) -> Self {
        Rebalancer { backlog, was_yielding: std::mem::take(&mut draft.memory.yielding_since) }
    }

    /// Whether there will be room for all of `nodes`, once those that are leaving, and any that this chooses, have gone.
    pub fn make_room(
        &self,
        board: &mut Board<'_, 'a>,
        nodes: &[PoolView<'a>],
        ask: Option<&Ask<'a>>,
        limit: &Limit,
    ) -> bool {
        let (survey, draft) = (board.survey, &*board.draft);
        let Some(pool) = nodes.first() else { return false };
        let untroubled = |view: &PoolView| {
            let is_quiet = draft.last_setback(view).is_none_or(|at| survey.now.since(at) >= TROUBLE_FREE);
            view.pool.shape.gpus == pool.pool.shape.gpus && view.is_usable() && is_quiet
        };
        let claimant = Claimant {
            pool,
            ask,
            below_floor: shortfall(survey, draft, &pool.pool.group) > 0,
            may_evict: survey.pools_of(&pool.pool.group).any(untroubled),
        };
        let mut future = Ledger::default();
        survey.pools.iter().for_each(|view| future.add(view, draft.due(view)));
        nodes.iter().for_each(|view| future.add(view, 1));

        let checkpoint = board.checkpoint();
        let (mut chosen, mut passed_over) = (Vec::new(), BTreeSet::new());
        while let Some(limit) = nodes.iter().find_map(|view| future.passed(survey, view, 0, Stretch::NONE)) {
            let candidates =
                survey.members().filter(|machine| eases(&limit, &machine.pool) && !passed_over.contains(machine.id));
            let candidates =
                candidates.filter_map(|machine| Some((machine, self.way(board, machine, &claimant, &future)?)));
            let Some((machine, way)) =
                candidates.min_by_key(|(machine, way)| (*way, self.rank(machine, &future, survey.now)))
            else {
                board.roll_back(checkpoint);
                return false;
            };
            passed_over.insert(machine.id);
            if way != Way::Idle || board.supply.vacate_onto_ready_nodes(machine).is_ok() {
                future.remove(&machine.pool, 1);
                chosen.push((machine, way));
            }
        }
        for (machine, way) in chosen {
            self.take(board, machine, way, &pool.pool.group);
        }
        nodes.iter().for_each(|view| board.draft.promise(view, limit));
        true
    }

    /// Keeps the cordons on nodes that were slow to empty, for as long as their group has to yield.
    pub fn keep_overdue(&self, board: &mut Board) {
        let (survey, draft) = (board.survey, &mut *board.draft);
        let yielding: BTreeSet<_> =
            survey.members().filter(|machine| draft.is_yielding(machine)).map(Machine::group_name).collect();
        for machine in survey.members().filter(|machine| yielding.contains(machine.group_name()) && !machine.is_idle())
        {
            let overdue = self.was_yielding.get(machine.id).filter(|since| survey.now.since(**since) >= YIELD_REVIEW);
            if let Some(&since) = overdue.filter(|_| !draft.is_draining(machine)) {
                draft.memory.yielding_since.entry(machine.id.clone()).or_insert(since);
            }
        }
    }

    fn way(
        &self,
        board: &Board<'_, 'a>,
        machine: &Machine<'a>,
        claimant: &Claimant<'_, 'a>,
        future: &Ledger,
    ) -> Option<Way> {
        let (draft, name) = (&*board.draft, machine.group_name());
        let (own, theirs) = (future.usage(name), future.usage(&claimant.pool.pool.group));
        let is_spoken_for = draft.is_draining(machine) || draft.is_moving(machine) || draft.is_yielding(machine);
        if machine.stage != Stage::Ready
            || is_spoken_for
            || board.supply.is_claimed(machine)
            || own.nodes <= floor(board.survey, draft, name)
        {
            return None;
        }
        let may_drain = || board.disruptions.blocker(machine, draft).is_none();
        if machine.is_idle() {
            let would_do =
                claimant.ask.zip(board.supply.bin_of(machine)).is_some_and(|(ask, bin)| bin.room_if_open(ask) > 0);
            return (!would_do && may_drain()).then_some(Way::Idle);
        }
        let (group, other) = (machine.pool.group?, claimant.pool.group?);
        let has_less_claim = match group.priority.cmp(&other.priority) {
            _ if name == claimant.pool.pool.group => false,
            Ordering::Less if group.preemptible && claimant.may_evict && may_drain() => return Some(Way::Evict),
            Ordering::Less => true,
            _ if claimant.below_floor => true,
            // Never past even, or the two would take turns.
            Ordering::Equal => own.gpus >= theirs.gpus + machine.pool.pool.shape.gpus,
            Ordering::Greater => false,
        };
        let will_empty = machine.work().all(|pod| pod.runs_to_completion);
        (has_less_claim && will_empty && self.backlog.contains(name)).then_some(Way::Yield)
    }

    /// Those that yield already, then from the lowest priority and the largest holder, the node with the youngest work.
    fn rank(&self, machine: &Machine, future: &Ledger, now: Timestamp) -> impl Ord + use<> {
        let started_at = machine.work().map(|pod| pod.created_at).min();
        (
            self.yielding_since(machine, now).is_none(),
            self.was_yielding.contains_key(machine.id),
            machine.pool.group.map(|group| group.priority),
            Reverse((future.usage(machine.group_name()).gpus, started_at, machine.pool.pool.price())),
        )
    }

    fn yielding_since(&self, machine: &Machine, now: Timestamp) -> Option<Timestamp> {
        self.was_yielding.get(machine.id).copied().filter(|since| now.since(*since) < YIELD_REVIEW)
    }

    fn take(&self, board: &mut Board<'_, 'a>, machine: &Machine<'a>, way: Way, to: &str) {
        if !self.was_yielding.contains_key(machine.id) {
            let (instance, pool) = (machine.id.clone(), machine.pool.pool.reference());
            board.draft.decisions.push(Decision::Reassign { instance, pool, to: to.to_owned() });
        }
        match way {
            Way::Idle => board.drain(machine, DrainCause::Idle),
            Way::Evict => board.drain(machine, DrainCause::Preempted),
            Way::Yield => {
                let now = board.survey.now;
                board.draft.start_yielding(machine, self.yielding_since(machine, now).unwrap_or(now));
                board.draft.wait(machine.subject(), WaitReason::Yielding { to: to.to_owned() });
            }
        }
    }
}

/// Whether one node fewer in the pool would help under `limit`.
fn eases(limit: &Limit, view: &PoolView) -> bool {
    match limit {
        Limit::GroupCap { group, .. } | Limit::MaxSize { group, .. } => view.pool.group == *group,
        Limit::FallbackMaxSize { group, .. } => view.pool.group == *group && view.is_fallback(),
        Limit::TotalCap { .. } | Limit::SpokenFor => view.pool.shape.has_gpus(),
        Limit::HourlyCost { .. } => true,
    }
}
