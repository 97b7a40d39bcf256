//! Asks the functions for a selftest, keeps the request alive, and follows it to its end.

use std::time::Duration;

use serde_json::json;
use spotfall_core::names::pending_pods_alarm;
use spotfall_core::reason::WaitReason;
use spotfall_core::spec::Lifecycle;
use spotfall_core::time::{Timestamp, minutes, seconds};
use spotfall_core::units::CapacityType;
use spotfall_engine::ports::Expect;
use spotfall_engine::selftest::seen::Seen;
use spotfall_engine::selftest::{REQUEST, Request};
use spotfall_engine::status::{Phase, Status};
use spotfall_engine::store::{ACCEPTED, Accepted};
use spotfall_engine::{Fault, FaultKind, Outcome};

use crate::proposal::{HOLD, Proposal};
use crate::removal::is_running_already;
use crate::step::{Step, tested};
use crate::{POLL, Refused, Selftest};

/// The provisioner tries again each minute, and one late answer from Kubernetes blocks it.
const BLOCKED_FOR: Duration = minutes(2);
/// The alarm stays in a state for a minute at least.
const ALARM_POLL: Duration = seconds(15);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Ending {
    Finished,
    /// The step did not end in time, or cannot.
    Stuck,
    /// For a cause that says nothing of the step.
    Stopped(String),
}

/// All that the command has learnt of a run.
pub(crate) struct Course {
    pub request: Request,
    pub is_fleet: bool,
    pub seen: Seen,
    pub status: Status,
    pub step: Step,
    step_since: Timestamp,
    blocked_since: Option<Timestamp>,
    pub ending: Ending,
    pub ended_at: Timestamp,
    /// Of a write of the request.
    pub denial: Option<Fault>,
    /// How a write of an attribute that no request has was refused.
    pub stray_write: Option<Fault>,
    /// The provisioner tries a failed update again, and status does not show the failure meanwhile.
    pub foundation_failure: Option<String>,
    template: Option<String>,
    experiment: Option<String>,
    pub experiment_failure: Option<String>,
    /// Whether the alarm on pending pods has fired. `None` if CloudWatch has no such alarm.
    pub alarm: Outcome<Option<bool>>,
    alarm_due_at: Timestamp,
}

impl Course {
    /// Why no failover was seen, if none was.
    pub fn unfinished(&self) -> Option<String> {
        match &self.ending {
            Ending::Stopped(why) => Some(why.clone()),
            Ending::Stuck => Some(format!("it got no further than {}", self.step.in_words())),
            Ending::Finished => {
                let was_spot = tested(&self.seen).is_some_and(|node| node.capacity_type == CapacityType::Spot);
                (!was_spot).then(|| "no Spot instance could be had, so none was interrupted".to_owned())
            }
        }
    }

    /// Whether AWS took the instance back of its own accord, before the selftest was ready for that.
    pub fn was_forestalled(&self) -> bool {
        self.template.is_none() && tested(&self.seen).is_some_and(|node| node.notice_at.is_some())
    }

    fn is_stuck(&self, now: Timestamp) -> bool {
        let mut refusals = self.seen.refusals.iter();
        let has_no_fallback = matches!(self.seen.pod_wait, Some(WaitReason::NoCapacity { .. }))
            && refusals.any(|refused| refused.capacity_type == CapacityType::OnDemand && refused.error.is_lasting());
        let is_blocked = self.step == Step::Build && self.blocked_since.is_some_and(|at| now.since(at) >= BLOCKED_FOR);
        has_no_fallback
            || is_blocked
            || self.experiment_failure.is_some()
            || now >= self.request.ends_at.min(self.step_since + self.step.patience())
    }
}

impl Selftest<'_> {
    pub(crate) async fn follow(&self, proposal: &Proposal) -> Result<Course, Refused> {
        let now = self.clock.now();
        let request = proposal.request(now);
        let mut course = Course {
            seen: Seen::of(&request, None),
            request,
            is_fleet: proposal.group.is_fleet(),
            status: Status::default(),
            step: Step::Build,
            step_since: now,
            blocked_since: None,
            ending: Ending::Finished,
            ended_at: now,
            denial: None,
            stray_write: None,
            foundation_failure: None,
            template: None,
            experiment: None,
            experiment_failure: None,
            alarm: Ok(Some(false)),
            alarm_due_at: now,
        };
        match self.write_request(&mut course, Expect::Absent).await {
            Err(fault) if fault.kind == FaultKind::Conflict => return Err(is_running_already(self.store.cluster)),
            Err(fault) if fault.kind == FaultKind::Denied => {
                return Ok(Course { ending: Ending::Stopped(fault.to_string()), ..course });
            }
            // One that may have landed is followed, since it would launch a node.
            Err(fault) if fault.kind != FaultKind::Unknown => return Err(fault.into()),
            _ => {}
        }
        // No item has this revision, so nothing is written. IAM answers before DynamoDB does.
        let stray = self.store.write(REQUEST, &json!({ "spec": "none" }), Expect::Revision("none")).await;
        course.stray_write = stray.err();
        self.tell_step(&course);
        course.ending = loop {
            self.clock.after(POLL).await;
            if self.operator.has_interrupted() {
                break Ending::Stopped("it was interrupted".to_owned());
            }
            match self.advance(&mut course).await {
                Ok(None) => {}
                Ok(Some(ending)) => break ending,
                Err(fault) if fault.is_transient() && course.request.is_open(self.clock.now()) => {}
                Err(fault) => break Ending::Stopped(fault.to_string()),
            }
        };
        course.ended_at = self.clock.now();
        Ok(course)
    }

    async fn write_request(&self, course: &mut Course, expect: Expect<'_>) -> Outcome<()> {
        let written = self.store.write(REQUEST, &course.request, expect).await;
        course.denial = written.as_ref().err().filter(|fault| fault.kind == FaultKind::Denied).cloned();
        written.map(drop)
    }

    async fn advance(&self, course: &mut Course) -> Outcome<Option<Ending>> {
        let stopped = |why: &str| Ok(Some(Ending::Stopped(why.to_owned())));
        let (stored, accepted, seen, status) = futures::try_join!(
            self.store.read::<Request>(REQUEST),
            self.store.read::<Accepted>(ACCEPTED),
            self.seen(&course.request),
            self.status()
        )?;
        let now = self.clock.now();
        // The provisioner deletes the item once it has cleared up.
        if seen != Seen::of(&course.request, None) {
            course.seen = seen;
        }
        let foundation = status.provisioning.as_ref().and_then(|run| run.conditions.get("foundation"));
        if let Some(failed) = foundation.filter(|it| it.reason.as_deref() == Some("foundation_failed")) {
            course.foundation_failure.clone_from(&failed.message);
        }
        let is_blocked = status.provisioning.as_ref().is_some_and(|run| run.phase == Phase::Blocked);
        (course.status, course.blocked_since) = (status, is_blocked.then(|| course.blocked_since.unwrap_or(now)));
        if let Some(why) = &course.seen.gave_way {
            return stopped(&format!("it gave way, since {why}"));
        }
        let Some(Accepted { spec, .. }) = accepted.value.filter(|it| it.spec.lifecycle == Lifecycle::Active) else {
            return stopped("the cluster is no longer active");
        };
        if course.request.group(&spec).is_none() {
            return stopped("the spec no longer has the group or the instance type that it copied");
        }
        let is_held = |request: &Request| request.started_at == course.request.started_at && now < request.held_until;
        let Some(request) = stored.value.clone().filter(is_held) else {
            return stopped("its request lapsed");
        };
        course.request = Request { held_until: now + HOLD, ..request };
        self.write_request(course, stored.unchanged()).await?;

        let step = Step::of(&course.seen, course.is_fleet, course.request.with_volume, now);
        if step != course.step {
            (course.step, course.step_since) = (step, now);
            self.tell_step(course);
        }
        self.watch_alarm(course).await;
        if step == Step::Notice {
            match self.interrupt(course).await {
                Ok(failure) => course.experiment_failure = failure,
                Err(fault) if fault.is_transient() => {}
                Err(fault) => course.experiment_failure = Some(fault.to_string()),
            }
        }
        Ok(if step == Step::Done { Some(Ending::Finished) } else { course.is_stuck(now).then_some(Ending::Stuck) })
    }

    /// Goes on from where an earlier call stopped, and returns why the experiment has failed, if it has.
    async fn interrupt(&self, course: &mut Course) -> Outcome<Option<String>> {
        let Some(node) = tested(&course.seen) else { return Ok(None) };
        let template = match &course.template {
            Some(template) => template,
            None => course.template.insert(self.experiments.create_template(&node.id, &self.tags()).await?),
        };
        let experiment = match &course.experiment {
            Some(experiment) => experiment,
            None => course.experiment.insert(self.experiments.start(template).await?),
        };
        self.experiments.failure(experiment).await
    }

    async fn watch_alarm(&self, course: &mut Course) {
        let now = self.clock.now();
        if course.alarm != Ok(Some(true)) && now >= course.alarm_due_at {
            course.alarm_due_at = now + ALARM_POLL;
            let name = [pending_pods_alarm(&self.deployment.name, self.store.cluster)];
            course.alarm = self.alarms.firing(&name).await.map(|states| states.into_values().next());
        }
    }

    fn tell_step(&self, course: &Course) {
        if course.step != Step::Done {
            let seconds = course.step_since.since(course.request.started_at).as_secs();
            self.tell(&format!("{:>3}:{:02}  {}", seconds / 60, seconds % 60, course.step.in_words()));
        }
    }
}
