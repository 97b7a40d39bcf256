//! Rights, the network, and how EC2 answers.

use std::time::Duration;

use spotfall_core::reason::LaunchError;
use spotfall_core::spec::Group;
use spotfall_core::time::minutes;
use spotfall_engine::FaultKind;

use super::{Evidence, Finding, between, confirmed, failed, skipped};
use crate::sequence::Ending;

/// What the caps allow for.
const LISTING_LAG: Duration = minutes(5);
const UNREACHABLE: [&str; 2] = ["kubernetes_unreachable", "unreachable_endpoint"];

impl Evidence<'_> {
    pub(super) fn of_launching(&self) -> Vec<(&'static str, Finding)> {
        let of_fleets = |finding: Finding| if self.course.is_fleet { finding } else { self.in_other_mode() };
        vec![
            ("iam_policies", self.iam_policies()),
            ("attribute_condition", self.attribute_condition()),
            ("network", self.network()),
            ("launch_failures", self.launch_failures()),
            ("fleet_user_data", of_fleets(self.fleet_user_data())),
            ("image_owner", of_fleets(self.image_owner())),
            ("listing_delay", of_fleets(self.listing_delay())),
        ]
    }

    /// For a row of the launch mode that the copied group does not have.
    pub(super) fn in_other_mode(&self) -> Finding {
        self.in_other_group(|group: &Group| group.is_fleet() != self.course.is_fleet)
    }

    /// What AWS said against the test node. What the provisioner got over, as while a new role takes effect, is left out.
    pub(super) fn complaints(&self) -> impl Iterator<Item = String> {
        let refusals = self.course.seen.refusals.iter().map(|refused| refused.error.to_string());
        refusals.chain(self.trouble().filter(|_| self.course.ending == Ending::Stuck).map(str::to_owned))
    }

    fn denials(&self) -> impl Iterator<Item = String> {
        let is_denial = |text: &String| {
            ["AccessDenied", "UnauthorizedOperation", "not authorized"].iter().any(|it| text.contains(it))
        };
        self.course.seen.denied.clone().into_iter().chain(self.complaints().filter(is_denial))
    }

    fn iam_policies(&self) -> Finding {
        match self.denials().next() {
            Some(denial) => failed(denial),
            None if self.node().is_none() => self.not_reached(),
            None => confirmed("no call of the functions' was denied before the removal"),
        }
    }

    /// A write that goes through shows nothing by itself, since the user's rights may have no condition.
    fn attribute_condition(&self) -> Finding {
        match (&self.course.denial, &self.course.stray_write) {
            (Some(denial), _) => failed(format!("your rights do not let the command write its request: {denial}")),
            (None, Some(fault)) if fault.kind == FaultKind::Denied => {
                confirmed("the request was written, and a write of another attribute was denied")
            }
            (None, Some(fault)) if fault.kind != FaultKind::Conflict => skipped(fault.to_string()),
            (None, _) => skipped("your rights on the state table have no such condition"),
        }
    }

    fn network(&self) -> Finding {
        let (seen, provisioning) = (&self.course.seen, self.course.status.provisioning.as_ref());
        let unreachable = provisioning.filter(|run| UNREACHABLE.contains(&run.reason.as_deref().unwrap_or_default()));
        let fault = seen.unlisted.as_ref().or(unreachable.and_then(|run| run.message.as_ref()));
        match fault.filter(|_| self.course.ending == Ending::Stuck) {
            Some(fault) => failed(format!("the functions cannot read the cluster: {fault}")),
            None if !self.is_in_a_vpc => skipped("the functions are in no VPC, so they use the public endpoint"),
            None if seen.has_listed => confirmed("the functions reached AWS and the cluster from their VPC"),
            None => self.not_reached(),
        }
    }

    fn launch_failures(&self) -> Finding {
        let errors = || self.course.seen.refusals.iter().map(|refused| &refused.error);
        match (
            errors().find(|error| matches!(error, LaunchError::Unrecognised { .. })),
            errors().find(|it| is_aws_answer(it)),
        ) {
            (Some(error), _) => failed(format!("its wording was not recognised: {error}")),
            (None, Some(error)) => confirmed(format!("a refusal was read as: {error}")),
            (None, None) => skipped("AWS refused no launch"),
        }
    }

    fn fleet_user_data(&self) -> Finding {
        self.by_booting("a node joined with it")
    }

    fn image_owner(&self) -> Finding {
        match self.denials().find(|denial| denial.contains("image/")) {
            Some(denial) => failed(denial),
            None if self.copied().is_some_and(|group| group.node.ami.is_some()) => {
                skipped("the group names its own ami")
            }
            None if self.node().is_some() => confirmed("IAM allowed a launch from Amazon's image"),
            None => self.not_reached(),
        }
    }

    fn listing_delay(&self) -> Finding {
        let Some(node) = self.node() else { return self.not_reached() };
        match node.listed_at {
            _ if node.listed_at.unwrap_or(self.course.ended_at).since(node.launched_at) > LISTING_LAG => {
                failed("EC2 did not list the instance within the five minutes that the caps allow for")
            }
            Some(at) => confirmed(format!("EC2 listed the instance within {}", between(node.launched_at, at))),
            None => self.not_reached(),
        }
    }
}

/// The others are Spotfall's own conclusions.
pub(super) fn is_aws_answer(error: &LaunchError) -> bool {
    matches!(
        error,
        LaunchError::Shortage
            | LaunchError::Quota { .. }
            | LaunchError::Misconfigured { .. }
            | LaunchError::Unrecognised { .. }
    )
}
