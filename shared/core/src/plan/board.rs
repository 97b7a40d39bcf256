//! What every step that places pods or takes nodes away works on.

use super::disruption::Disruptions;
use super::draft::Draft;
use super::supply::{Mark, Supply};
use super::survey::{Machine, PoolView, Survey};
use crate::reason::{DrainCause, LaunchCause};

pub(super) struct Board<'p, 'a> {
    pub survey: &'p Survey<'a>,
    pub draft: &'p mut Draft,
    pub supply: Supply<'a>,
    pub disruptions: Disruptions<'a>,
    pub launched: Vec<(PoolView<'a>, LaunchCause)>,
}

/// A point that placements and launches can be taken back to.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Checkpoint {
    pub supply: Mark,
    launches: usize,
}

impl<'a> Board<'_, 'a> {
    /// Returns the new node's position in the supply.
    pub fn launch(&mut self, view: &PoolView<'a>, cause: LaunchCause) -> usize {
        self.draft.launch(view, cause);
        self.launched.push((*view, cause));
        self.supply.add_node(view)
    }

    pub fn drain(&mut self, machine: &Machine<'a>, cause: DrainCause) {
        self.supply.vacate(machine);
        self.disruptions.reserve(machine);
        self.draft.start_drain(machine, cause);
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { supply: self.supply.mark(), launches: self.launched.len() }
    }

    pub fn launched_since(&self, checkpoint: Checkpoint) -> impl Iterator<Item = PoolView<'a>> {
        self.launched[checkpoint.launches..].iter().map(|(view, _)| *view)
    }

    pub fn roll_back(&mut self, checkpoint: Checkpoint) {
        self.supply.roll_back(checkpoint.supply);
        for (view, cause) in self.launched.drain(checkpoint.launches..) {
            self.draft.take_back_launch(&view, cause);
        }
    }
}
