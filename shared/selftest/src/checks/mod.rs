//! The rows of the table. One is confirmed only by something that was observed.

mod features;
mod launching;
mod monitoring;
mod node_groups;
mod story;

use spotfall_core::spec::Spec;
use spotfall_core::time::Timestamp;
use spotfall_engine::selftest::seen::SeenNode;

use crate::metric_math::Math;
use crate::report::{Check, Verdict};
use crate::sequence::{Course, Ending};
use crate::step::{Step, tested};

type Finding = (Verdict, String);

pub(crate) struct Evidence<'a> {
    pub spec: &'a Spec,
    pub is_in_a_vpc: bool,
    pub has_zonal_shift: bool,
    pub course: &'a Course,
    /// What is left, if anything is.
    pub removal: Result<(), String>,
    pub math: Math,
}

impl Evidence<'_> {
    pub fn checks(&self) -> Vec<Check> {
        let all =
            [self.of_the_story(), self.of_launching(), self.of_node_groups(), self.of_features(), self.of_monitoring()];
        all.into_iter().flatten().map(|(check, (verdict, message))| Check { check, verdict, message }).collect()
    }

    fn node(&self) -> Option<&SeenNode> {
        tested(&self.course.seen)
    }

    fn is_stuck_at(&self, step: Step) -> bool {
        self.course.ending == Ending::Stuck && self.course.step == step
    }

    /// Whether what the step waits for has had all its time.
    fn has_waited_for(&self, step: Step) -> bool {
        self.course.step > step || self.is_stuck_at(step)
    }

    fn has_had_time_to_settle(&self) -> bool {
        self.has_waited_for(Step::Settle) && !self.course.was_forestalled()
    }

    fn not_reached(&self) -> Finding {
        skipped(match self.course.ending {
            Ending::Finished if self.course.was_forestalled() => "AWS took the instance back before this",
            Ending::Finished => "no Spot instance could be had",
            Ending::Stuck | Ending::Stopped(_) => "the selftest ended before this",
        })
    }
}

fn confirmed(message: impl Into<String>) -> Finding {
    (Verdict::Confirmed, message.into())
}

fn failed(message: impl Into<String>) -> Finding {
    (Verdict::Failed, message.into())
}

fn skipped(message: impl Into<String>) -> Finding {
    (Verdict::Skipped, message.into())
}

fn unused() -> Finding {
    skipped("the cluster does not use it")
}

fn between(from: Timestamp, to: Timestamp) -> String {
    format!("{} s", to.since(from).as_secs())
}
