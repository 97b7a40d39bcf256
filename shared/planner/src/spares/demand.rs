//! How many spares a group should have now, and which it has to launch for that.

use std::iter::repeat_n;

use spotfall_core::offering::Offering;
use spotfall_core::reason::LaunchCause;
use spotfall_core::spec::Group;

use super::{Fitness, Spare};
use crate::context::Context;

#[derive(Clone, Copy)]
pub(super) struct Demand {
    spare_nodes: usize,
    spare_fallback: bool,
    after_notices: usize,
}

/// Where a new spare may be, narrowest last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Anywhere,
    OnSpot,
    InAnotherZone,
}

pub(super) struct NewSpare {
    pub place: Place,
    pub cause: LaunchCause,
    /// Otherwise it takes the place of a worse one.
    pub is_missing: bool,
}

impl Demand {
    /// EC2 often takes a pool back in stages, so for each node that one has just lost, another with work may follow.
    pub fn of(cx: &mut Context, name: &str, group: &Group) -> Demand {
        let cluster = cx.cluster;
        let may_follow = |offering: &Offering| {
            let working = cluster.members_of(name).filter(|it| it.offering.index == offering.index && !it.is_idle());
            let count = cx.history.notices_lapse_at(offering).zip(working).count();
            cx.history.notices_lapse_at(offering).take(count).for_each(|time| cx.plan.wake.at(time));
            count
        };
        Demand {
            spare_nodes: group.spare_nodes as usize,
            spare_fallback: group.spare_fallback,
            after_notices: cluster.offerings_of(name).map(may_follow).sum(),
        }
    }

    pub fn total(self) -> usize {
        self.spare_nodes.max(self.after_notices)
    }

    /// Without `spare_fallback`, a fallback node is a spare only after a notice, and until a better one is Ready.
    pub fn leave_out_fallbacks(self, spares: &mut Vec<Spare>) {
        if !self.spare_fallback {
            let others = spares.iter().filter(|spare| spare.is_ready && spare.fitness < Fitness::Fallback).count();
            let mut places = others..self.after_notices;
            spares.retain(|spare| !spare.is_fallback || places.next().is_some());
        }
    }

    /// How many of the spares that are wanted are at least that fit.
    pub fn met(self, spares: &[Spare], fitness: Fitness) -> usize {
        spares.iter().filter(|spare| spare.fitness <= fitness).count().min(self.total())
    }

    /// In the order of `Place`. Spares above `spare_nodes` do not stay long enough to be worth swapping.
    pub fn to_launch(self, spares: &[Spare]) -> Vec<NewSpare> {
        let [good, cheap, usable] =
            [Fitness::Good, Fitness::BesideWork, Fitness::Fallback].map(|it| self.met(spares, it));
        let may_fall_back = if self.spare_fallback { self.total() } else { self.after_notices };
        let anywhere = may_fall_back.saturating_sub(usable);
        let places = repeat_n(Place::Anywhere, anywhere)
            .chain(repeat_n(Place::OnSpot, self.spare_nodes.saturating_sub(cheap + anywhere)))
            .chain(repeat_n(Place::InAnotherZone, cheap.min(self.spare_nodes).saturating_sub(good)));
        let new = |(place, ahead): (Place, usize)| {
            let is_for_a_notice = place == Place::Anywhere && (ahead >= self.spare_nodes || !self.spare_fallback);
            let cause = if is_for_a_notice { LaunchCause::SpareAfterNotice } else { LaunchCause::Spare };
            NewSpare { place, cause, is_missing: ahead < self.total() }
        };
        places.zip(usable..).map(new).collect()
    }
}
