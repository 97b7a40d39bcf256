//! How many nodes each group has and will have, against its limits and its minimum size.

mod minimum;
mod prepaid;
mod usage;

use std::collections::BTreeMap;

use spotfall_core::offering::Offering;
use spotfall_core::reason::{LaunchCause, Limit};
use spotfall_core::time::Timestamp;
use spotfall_core::units::{GpuCount, Rate};

pub(crate) use self::usage::{Surge, Usage};
use crate::cluster::{Cluster, ManagedNode};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Memory {
    /// When each group first had a usable offering. `desired_size` holds for a while from then.
    pub started_at: BTreeMap<String, Timestamp>,
}

/// The counts, kept up to date as the steps decide.
pub(crate) struct Sizes<'a> {
    cluster: &'a Cluster<'a>,
    memory: Memory,
    /// What was observed, with this plan's launches.
    usage: Usage<'a>,
    /// By offering.
    counts: Vec<Counts>,
    /// By instance type.
    prepaid: BTreeMap<&'a str, prepaid::OfType<'a>>,
    /// This plan's new nodes, in the order that they were decided.
    launches: Vec<NewLaunch<'a>>,
    /// The cluster's limit, if what is free under it is kept for nodes that others are making way for.
    spoken_for: Option<Limit>,
}

/// Where a node should come from.
pub(crate) struct Choice<'a> {
    pub best: &'a Offering<'a>,
    /// Those that the same request may name, best first.
    pub alternatives: Vec<&'a Offering<'a>>,
}

/// One node. It counts as one of its best offering.
pub(crate) struct NewLaunch<'a> {
    pub choice: Choice<'a>,
    pub cause: LaunchCause,
    /// The gang that it is for, if one request can ask for all of a gang's nodes.
    pub gang: Option<&'a str>,
    pub is_prepaid: bool,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    /// Members that are not being drained, and how many of those are Ready, being replaced or yielding.
    kept: u32,
    ready: u32,
    moving: u32,
    yielding: u32,
    /// Those of `moving` that wait for Spot to be proven, and so free nothing soon.
    postponed: u32,
    launched: u32,
    cancelled: u32,
    /// Nodes that will be launched once others have made way.
    promised: u32,
    /// An instance that was terminated a moment ago is still listed, so the rest may be out of date too.
    stale: bool,
}

/// What is happening to a member, as far as the counts care.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Kept,
    Drained,
    MoveStarted,
    MovePostponed,
    MoveEnded,
    Yielding,
    JustTerminated,
}

impl<'a> Sizes<'a> {
    /// No member is counted until it is noted as `Kept`.
    pub fn new(cluster: &'a Cluster<'a>, mut memory: Memory) -> Self {
        cluster.keep_groups(&mut memory.started_at);
        let counts = vec![Counts::default(); cluster.offerings.len()];
        let (usage, prepaid) = (Usage::observed(cluster), prepaid::by_type(cluster));
        Sizes { cluster, memory, usage, counts, prepaid, launches: Vec::new(), spoken_for: None }
    }

    pub fn into_memory(self) -> Memory {
        self.memory
    }

    pub fn usage(&self) -> &Usage<'a> {
        &self.usage
    }

    pub fn note(&mut self, node: &ManagedNode, change: Change) {
        self.note_prepaid(node, change);
        let (counts, ready) = (&mut self.counts[node.offering.index], u32::from(node.is_ready()));
        match change {
            Change::Kept => (counts.kept, counts.ready) = (counts.kept + 1, counts.ready + ready),
            Change::Drained => (counts.kept, counts.ready) = (counts.kept - 1, counts.ready - ready),
            Change::MoveStarted => counts.moving += 1,
            Change::MovePostponed => counts.postponed += 1,
            Change::MoveEnded => counts.moving -= 1,
            Change::Yielding => counts.yielding += 1,
            Change::JustTerminated => counts.stale = true,
        }
    }

    pub fn launch(&mut self, choice: Choice<'a>, cause: LaunchCause) {
        let (offering, is_prepaid) = (choice.best, self.has_prepaid_room(choice.best));
        self.launches.push(NewLaunch { choice, cause, gang: None, is_prepaid });
        self.counts[offering.index].launched += 1;
        self.usage.add(offering, 1);
    }

    pub fn launches(&self) -> &[NewLaunch<'a>] {
        &self.launches
    }

    pub fn launches_mut(&mut self) -> &mut [NewLaunch<'a>] {
        &mut self.launches
    }

    /// Drops each alternative that the limits have no room for. Returns the usage with every launch at its largest.
    pub fn limit_alternatives(&mut self) -> Usage<'a> {
        let (mut usage, is_spoken_for) = (self.usage.clone(), self.spoken_for.is_some());
        for Choice { best, alternatives } in self.launches.iter_mut().map(|launch| &mut launch.choice) {
            let beyond = |other: &Offering| {
                let gpus = GpuCount(other.shape.gpus.0.saturating_sub(best.shape.gpus.0));
                (gpus, Rate(other.highest_price.0.saturating_sub(best.highest_price.0)))
            };
            alternatives.retain(|other| {
                let (gpus, cost) = beyond(other);
                usage.has_room_for(best, gpus, cost) && !(is_spoken_for && gpus > GpuCount::ZERO)
            });
            let most = |(gpus, cost): (GpuCount, Rate), (more, dearer)| (gpus.max(more), cost.max(dearer));
            let (gpus, cost) = alternatives.iter().map(|other| beyond(other)).fold(Default::default(), most);
            usage.add_beside_nodes(best, gpus, cost);
        }
        usage
    }

    /// Takes back all but the first `kept` launches.
    pub fn take_back_launches(&mut self, kept: usize) {
        for offering in self.launches.drain(kept..).map(|launch| launch.choice.best) {
            self.counts[offering.index].launched -= 1;
            self.usage.remove(offering, 1);
        }
    }

    /// Gives up nodes that have been asked for. They count in `usage` until AWS shows that.
    pub fn cancel(&mut self, offering: &Offering, nodes: u32) {
        self.counts[offering.index].cancelled += nodes;
    }

    pub fn promise(&mut self, offering: &Offering, limit: &Limit) {
        self.counts[offering.index].promised += 1;
        if matches!(limit, Limit::TotalCap { .. } | Limit::HourlyCost { .. }) {
            self.spoken_for.get_or_insert(limit.clone());
        }
    }

    pub fn has_promised(&self) -> bool {
        self.counts.iter().any(|counts| counts.promised > 0)
    }

    pub fn is_spoken_for(&self, offering: &Offering) -> bool {
        let covers = |limit: &Limit| offering.shape.has_gpus() || matches!(limit, Limit::HourlyCost { .. });
        self.spoken_for.as_ref().is_some_and(covers)
    }

    pub fn launched(&self, offering: &Offering) -> u32 {
        self.counts[offering.index].launched
    }

    pub fn cancelled(&self, offering: &Offering) -> u32 {
        self.counts[offering.index].cancelled
    }

    /// Nodes that earlier plans asked for, and that are still wanted.
    pub fn awaited(&self, offering: &Offering) -> u32 {
        offering.status.launching - self.cancelled(offering)
    }

    pub fn has_open_launches(&self, offering: &Offering) -> bool {
        self.awaited(offering) + self.launched(offering) > 0
    }

    /// Whether it has cancelled launches or interrupted instances that still count.
    pub fn has_room_to_free(&self, offering: &Offering) -> bool {
        offering.status.interrupted + self.cancelled(offering) > 0
    }

    /// An offering takes one kind of change at a time, so it cannot grow meanwhile.
    pub fn is_shrinking(&self, offering: &Offering) -> bool {
        let is_stale = self.counts[offering.index].stale && !offering.launches_at_once;
        is_stale || offering.status.busy || self.has_room_to_free(offering)
    }

    pub fn can_terminate_in(&self, offering: &Offering) -> bool {
        offering.launches_at_once
            || !(offering.status.busy || self.launched(offering) > 0 || self.has_room_to_free(offering))
    }

    /// The nodes that the offering will have once the launches and drains under way are done.
    pub fn staying(&self, offering: &Offering) -> u32 {
        self.counts[offering.index].kept + self.awaited(offering) + self.launched(offering)
    }

    /// Those of `staying` that are not being replaced.
    pub fn after_moves(&self, offering: &Offering) -> u32 {
        self.staying(offering) - self.counts[offering.index].moving
    }

    /// Its nodes once the GPUs that are changing hands have done so.
    pub fn after_sharing(&self, offering: &Offering) -> u32 {
        let Counts { promised, yielding, postponed, moving, .. } = self.counts[offering.index];
        (self.after_moves(offering) + postponed.min(moving) + promised).saturating_sub(yielding)
    }

    /// The group's moving nodes that `after_sharing` counts as gone.
    pub fn soon_moved(&self, group: &str) -> u32 {
        self.sum(group, |offering| self.moving_from(offering).saturating_sub(self.counts[offering.index].postponed))
    }

    pub fn gpus_after_sharing(&self, group: &str) -> GpuCount {
        self.cluster.offerings_of(group).map(|offering| offering.shape.gpus * self.after_sharing(offering)).sum()
    }

    /// The group's size once everything under way is done, moves included.
    pub fn size(&self, group: &str) -> u32 {
        self.sum(group, |offering| self.after_moves(offering))
    }

    pub fn on_demand_size(&self, group: &str) -> u32 {
        self.sum(group, |offering| if offering.is_spot() { 0 } else { self.after_moves(offering) })
    }

    pub fn ready(&self, group: &str) -> u32 {
        self.sum(group, |offering| self.counts[offering.index].ready)
    }

    pub fn moving(&self, group: &str) -> u32 {
        self.sum(group, |offering| self.moving_from(offering))
    }

    pub fn yielding(&self, group: &str) -> u32 {
        self.sum(group, |offering| self.counts[offering.index].yielding)
    }

    pub fn moving_from(&self, offering: &Offering) -> u32 {
        self.counts[offering.index].moving
    }

    /// How far the limits are raised for the moves under way.
    pub fn surge(&self, offering: &Offering) -> Surge {
        Surge { group: self.moving(offering.group) > 0, cluster: self.counts.iter().any(|counts| counts.moving > 0) }
    }

    pub fn sum(&self, group: &str, nodes: impl Fn(&'a Offering<'a>) -> u32) -> u32 {
        self.cluster.offerings_of(group).map(nodes).sum()
    }
}
