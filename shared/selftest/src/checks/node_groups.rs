//! What EKS and Auto Scaling let Spotfall do to a managed node group.

use spotfall_core::reason::LaunchError;
use spotfall_core::spec::InterruptionHandling;
use spotfall_engine::selftest::seen::Refused;

use super::launching::is_aws_answer;
use super::{Evidence, Finding, between, confirmed, failed, skipped};
use crate::step::Step;

impl Evidence<'_> {
    pub(super) fn of_node_groups(&self) -> Vec<(&'static str, Finding)> {
        let rows = [
            ("detach", self.detach()),
            ("scale_in_protection", self.scale_in_protection()),
            ("capacity_rebalancing", self.capacity_rebalancing()),
            ("auto_scaling_launch", self.auto_scaling_launch()),
            ("auto_scaling_refusal", self.auto_scaling_refusal()),
        ];
        rows.map(|(name, finding)| (name, if self.course.is_fleet { self.in_other_mode() } else { finding })).into()
    }

    fn is_shared(&self) -> bool {
        self.spec.interruption_handling == InterruptionHandling::Shared
    }

    fn detach(&self) -> Finding {
        let Some(node) = self.node().filter(|node| node.notice_at.is_some()) else { return self.not_reached() };
        if node.was_detached && !node.was_terminated_early {
            confirmed("the instance left its Auto Scaling group, and its node stayed Ready")
        } else if self.is_shared() {
            skipped("with interruption_handling: shared, Auto Scaling may take the instance out of service first")
        } else if node.was_terminated_early {
            failed("the instance could not be detached, so it was terminated before its two minutes were up")
        } else if self.has_waited_for(Step::Detach) {
            failed("the instance was never seen running outside its Auto Scaling group")
        } else {
            self.not_reached()
        }
    }

    fn scale_in_protection(&self) -> Finding {
        match self.node().and_then(|node| node.protection) {
            Some(protection) if protection.holds => {
                confirmed("it was set on the instance, and was still there when last read")
            }
            Some(_) if self.has_had_time_to_settle() => {
                failed("it was set on the instance, and was not there when read back")
            }
            _ => self.not_reached(),
        }
    }

    fn capacity_rebalancing(&self) -> Finding {
        let word = |is_on| if is_on { "on" } else { "off" };
        let (read, set) = (&self.course.seen.rebalances, self.is_shared());
        if read.contains(&!set) {
            failed(format!("it was set {}, and read back {}", word(set), word(!set)))
        } else if read.is_empty() {
            self.not_reached()
        } else {
            confirmed(format!("it stayed {}, as it was set", word(set)))
        }
    }

    fn auto_scaling_launch(&self) -> Finding {
        let is_unanswered = |refused: &&Refused| refused.error == LaunchError::Late && refused.answer.is_none();
        match (self.course.seen.refusals.iter().find(is_unanswered), self.node()) {
            (Some(late), _) => failed(format!("a request got neither an instance nor a refusal in {}", waited(late))),
            (None, Some(node)) => confirmed(format!("it launched within {}", between(node.asked_at, node.launched_at))),
            (None, None) => self.not_reached(),
        }
    }

    fn auto_scaling_refusal(&self) -> Finding {
        let refusals = || self.course.seen.refusals.iter();
        let late = refusals().find_map(|refused| Some((refused, refused.answer.as_ref()?)));
        match (late, refusals().find(|refused| is_aws_answer(&refused.error))) {
            (Some((late, (at, message))), _) => failed(format!(
                "a refusal showed after {}, and Spotfall had given the request up after {}: {message}",
                between(late.asked_at, *at),
                waited(late)
            )),
            (None, Some(refused)) => {
                confirmed(format!("it refused within {}; no retry is waited for", waited(refused)))
            }
            (None, None) => skipped("AWS refused no launch"),
        }
    }
}

fn waited(refused: &Refused) -> String {
    between(refused.asked_at, refused.withdrawn_at)
}
