//! Takes a node out by name: cordon, read its pods again, evict, terminate.

use std::time::Duration;

use spotfall_core::action::{Action, PodRef, Write};
use spotfall_core::kubernetes::{Node, Pod, Released};
use spotfall_core::names::SELFTEST_GROUP;
use spotfall_core::reason::{CallOff, Decision, DisruptionReason, WaitReason};
use spotfall_core::time::{LANDING_TIME, TERMINATE_RETRY, Timestamp, minutes, seconds};
use spotfall_core::units::count;

use super::gate::{job_that_stays, pod_that_stays};
use super::hand_over::{HandOvers, Way, released};
use super::problems::Broken;
use super::rules::{Budgets, Pacing, Rules, Urgency, rules};
use super::workloads::Workloads;
use super::{DRAIN_TIMEOUT, Disruptions, Drain};
use crate::caps::Sizes;
use crate::cluster::{BOOT_TIMEOUT, ManagedNode, tolerates_cordon};
use crate::plan::Plan;

pub(super) const EVICTION_RETRY: Duration = seconds(10);
/// The scheduler works from a cache, and can still bind a pod just after the cordon.
const CORDON_SETTLE: Duration = seconds(5);
/// A refusal that lasts this long is no longer just one eviction waiting for the last.
const BUDGET_PATIENCE: Duration = minutes(1);
/// How long budgets may keep pods that are not Ready on an unusable node.
const NOT_READY_PATIENCE: Duration = minutes(3);
/// A volume that is cut off with its instance takes Kubernetes six minutes to give to the next pod.
const DETACH_TIMEOUT: Duration = minutes(2);

/// Evicting such a pod would only bring the next one back, so it ends with the node.
pub(super) fn came_back(pod: &Pod, evictions_began: Timestamp) -> bool {
    pod.created_at >= evictions_began && tolerates_cordon(pod)
}

/// What is done to a pod of a cordoned node.
pub(super) enum Step {
    Release(Released),
    Evict,
}

/// Adds the cordon that the node still needs, and the step that is due for each pod. Returns whether there was any.
pub(super) fn cordon_and<'a>(
    node: &ManagedNode<'a>,
    object: &Node,
    plan: &mut Plan,
    mut step: impl FnMut(&'a Pod) -> Option<Step>,
) -> bool {
    let (cordon, mut release, mut evict) = (!object.unschedulable, Vec::new(), Vec::new());
    for (pod, step) in node.evictable().filter_map(|pod| Some((pod, step(pod)?))) {
        match step {
            Step::Release(released) => {
                release.push((PodRef::from(pod), released));
                plan.decisions.push(Decision::HandOver { instance: node.id.clone(), pod: pod.full_name() });
            }
            Step::Evict => evict.push(PodRef::from(pod)),
        }
    }
    let is_needed = cordon || !release.is_empty() || !evict.is_empty();
    if is_needed {
        plan.write(Write::Drain { node: object.name.clone(), cordon, release, evict });
    }
    is_needed
}

/// The next step for a pod of a node that is being drained. A released pod that gets none may be given back.
fn step_in_a_drain<'a>(
    pod: &'a Pod,
    (pacing, hands_over): (Pacing, bool),
    workloads: &mut Workloads<'a>,
    hand_overs: &mut HandOvers<'a>,
) -> Option<Step> {
    if pod.released.is_some() {
        let is_due = hand_overs.take_if_replaced(pod) || pacing == Pacing::Together;
        match (is_due, hands_over) {
            (true, _) => hand_overs.keep(pod),
            (_, true) => hand_overs.go_on_with(pod),
            _ => {}
        }
        return is_due.then_some(Step::Evict);
    }
    match hands_over.then(|| hand_overs.way(pod)) {
        Some(Way::HandOver(deployment)) => (hand_overs.has_surge_left(pod, deployment) && workloads.admits(pod))
            .then(|| Step::Release(hand_overs.release(pod))),
        Some(Way::Wait(_)) => None,
        Some(Way::StopFirst(_)) | None => (pacing == Pacing::Together || workloads.admits(pod)).then_some(Step::Evict),
    }
}

/// The next step for a pod of a node at risk, which goes on serving unless a notice comes.
fn step_in_an_overlap<'a>(pod: &'a Pod, hand_overs: &mut HandOvers<'a>) -> Option<Step> {
    if pod.released.is_some() {
        hand_overs.go_on_with(pod);
        return None;
    }
    // Given back, it may be the one that its ReplicaSet deletes.
    let Way::HandOver(deployment) = hand_overs.way(pod) else { return None };
    (pod.protected_by.is_none() && hand_overs.has_surge_left(pod, deployment))
        .then(|| Step::Release(hand_overs.release(pod)))
}

/// Returns whether there was a cordon of ours to lift.
fn uncordon(node: &ManagedNode, plan: &mut Plan) -> bool {
    let cordoned = node.object.filter(|object| object.cordoned_by_us);
    cordoned.map(|object| plan.write(Write::Uncordon { node: object.name.clone() })).is_some()
}

impl Disruptions<'_> {
    pub(super) fn call_off_groundless_drains(&mut self, sizes: &mut Sizes, plan: &mut Plan) {
        let (cluster, now) = (self.cluster, self.cluster.now);
        for node in cluster.members() {
            let Some(drain) = self.drain_of(node) else { continue };
            let broken = self.memory.broken.get(node.id);
            let of_its_own = || drain.reason_to_stop(node, broken, &self.workloads, &self.hand_overs, now);
            if let Some(why) = self.control_that_stops(node, drain).or_else(of_its_own) {
                self.call_off(node, why, sizes, plan);
            }
        }
    }

    /// Notes that Kubernetes has not answered this pass, and returns for how long it has not.
    pub fn note_no_answer(&mut self) -> Duration {
        self.cluster.now.since(*self.memory.unanswered_since.get_or_insert(self.cluster.now))
    }

    pub fn forget_what_is_idle(&mut self) {
        self.memory.idle_since.clear();
    }

    /// Without the pod list, nothing shows that an idle node is still idle.
    pub fn call_off_idle_drains(&mut self, sizes: &mut Sizes, plan: &mut Plan) {
        for node in self.cluster.members() {
            let Some(Drain { reason: DisruptionReason::Idle, terminated_at: None, cordoned_node, .. }) =
                self.drain_of(node)
            else {
                continue;
            };
            if let Some(node) = cordoned_node.clone() {
                plan.write(Write::Uncordon { node });
            }
            self.call_off(node, CallOff::KubernetesUnknown, sizes, plan);
        }
    }

    /// Leaves no cordon or released pod behind when Spotfall is told to keep its hands off.
    pub fn stand_down(&mut self, sizes: &mut Sizes, plan: &mut Plan) {
        self.hand_overs.restore_the_rest(plan);
        for node in self.cluster.members() {
            if self.drain_of(node).is_some_and(|drain| drain.waits_for_termination(plan)) {
                continue;
            }
            if uncordon(node, plan) {
                plan.wake.after(EVICTION_RETRY);
            } else if self.cluster.kubernetes.is_some() {
                // The record goes last, as it is what brings a pass back to try again.
                self.memory.yielding_since.remove(node.id);
                self.memory.broken.remove(node.id);
                if self.is_draining(node) {
                    self.call_off(node, CallOff::Paused, sizes, plan);
                }
            }
        }
    }

    /// Call last. A cordon outlives its drain's record when the call to lift it fails, and a pause must still find it.
    pub fn note_cordons(&mut self, plan: &Plan) {
        let (cluster, cordoned_at) = (self.cluster, &mut self.memory.cordoned_at);
        if plan.actions.iter().any(|action| matches!(action, Action::Write(Write::Drain { cordon: true, .. }))) {
            *cordoned_at = Some(cluster.now);
        } else if cluster.members().any(|node| node.object.is_some_and(|object| object.cordoned_by_us)) {
            cordoned_at.get_or_insert(cluster.now);
        } else if cluster.kubernetes.is_some() {
            cordoned_at.take_if(|sent| cluster.now >= *sent + LANDING_TIME);
        }
    }

    pub fn advance_drains(&mut self, sizes: &Sizes, plan: &mut Plan) {
        let (cluster, now) = (self.cluster, self.cluster.now);
        let Some(view) = cluster.kubernetes else { return };
        // Here only the pods that are really going count as down, or each drain would wait for the others.
        let mut workloads = Workloads::default();
        if !self.memory.drains.is_empty() {
            workloads = Workloads::new(cluster, view);
            cluster.nodes.iter().filter(|node| node.notice.is_some()).for_each(|node| workloads.count_as_down(node));
        }
        for node in cluster.members() {
            if let Some(drain) = self.memory.drains.get_mut(node.id) {
                if drain.empty(node, &mut workloads, &mut self.hand_overs, plan, now) {
                    drain.terminate(node, sizes, plan, now);
                }
            } else if let Some(object) = node.object.filter(|_| self.overlapping.contains(node.id)) {
                cordon_and(node, object, plan, |pod| step_in_an_overlap(pod, &mut self.hand_overs));
            } else if !self.takes_no_pods(node) {
                // Whatever became of the drain, our cordon must not outlive it.
                uncordon(node, plan);
            } else if let Some(object) = node.object {
                cordon_and(node, object, plan, |_| None);
            }
        }
        self.cordon_what_ends_in_a_shifted_zone(plan);
        self.hand_overs.restore_the_rest(plan);
    }

    /// EKS lifts its own cordons when the shift ends, and a pod would then bind to an instance that is shutting down.
    fn cordon_what_ends_in_a_shifted_zone(&self, plan: &mut Plan) {
        let is_ending = |node: &&ManagedNode| !node.is_member && node.notice.is_none();
        let nodes = self.cluster.nodes.iter().filter(|node| self.cluster.controls.is_shifted(node.offering));
        for object in nodes.filter(is_ending).filter_map(|node| node.object).filter(|object| !object.cordoned_by_us) {
            plan.write(Write::Drain {
                node: object.name.clone(),
                cordon: true,
                release: Vec::new(),
                evict: Vec::new(),
            });
        }
    }
}

impl Drain {
    fn rules(&self, node: &ManagedNode, now: Timestamp) -> Option<Rules> {
        let urgency = match self.reason {
            // AWS can put a deadline off, as well as let it come.
            DisruptionReason::Maintenance | DisruptionReason::BlockEnding if node.past_deadline(now).is_some() => {
                Urgency::Now
            }
            DisruptionReason::Maintenance | DisruptionReason::BlockEnding if self.urgency == Urgency::Now => {
                Urgency::CanWait
            }
            _ => self.urgency,
        };
        rules(self.reason, urgency)
    }

    fn reason_to_stop<'a>(
        &self,
        node: &ManagedNode<'a>,
        broken: Option<&Broken>,
        workloads: &Workloads,
        hand_overs: &HandOvers<'a>,
        now: Timestamp,
    ) -> Option<CallOff> {
        let rules = self.rules(node, now)?;
        // A paced drain makes no headway while the last pod's successor starts.
        let starting = node.evictable().filter(|_| rules.replicas == Pacing::Quarter).filter_map(|pod| pod.start_up);
        let stuck = now.since(self.since) >= DRAIN_TIMEOUT + 2 * starting.max().unwrap_or_default()
            && node.evictable().any(|pod| self.waits_for(pod, node, rules, now));
        let must_stay = || {
            pod_that_stays(node, rules).or_else(|| job_that_stays(node, rules, broken, workloads, hand_overs)).is_some()
        };
        match self.reason {
            // The last call to terminate it may still land.
            _ if self.terminated_at.is_some_and(|at| now < at + TERMINATE_RETRY) => None,
            _ if node.offering.status.updating && self.terminated_at.is_none() => Some(CallOff::PoolUpdating),
            DisruptionReason::Unusable if node.is_ready() => Some(CallOff::NoLongerNeeded),
            // A silent node goes as an unusable one, whose drain does not wait out grace periods.
            DisruptionReason::Repair if broken.is_none() || node.is_silent() => Some(CallOff::NoLongerNeeded),
            DisruptionReason::Requested if node.is_silent() => Some(CallOff::NoLongerNeeded),
            DisruptionReason::Idle if !node.is_idle() => Some(CallOff::PodArrived),
            _ if must_stay() => Some(CallOff::PodArrived),
            _ => stuck.then_some(CallOff::OutOfTime),
        }
    }

    /// Whether the instance has to outlast this pod of its node.
    fn waits_for(&self, pod: &Pod, node: &ManagedNode, rules: Rules, now: Timestamp) -> bool {
        match pod.deletion {
            Some(_) => pod.ready || self.reason != DisruptionReason::Unusable || !node.is_silent(),
            None if self.cordon_seen_at.is_some_and(|at| came_back(pod, at)) => false,
            None if pod.ready || rules.budgets != Budgets::IfReady => true,
            None => self.cordon_seen_at.is_none_or(|at| now.since(at) < NOT_READY_PATIENCE),
        }
    }

    /// Returns whether the node is cordoned and empty.
    fn empty<'a>(
        &mut self,
        node: &ManagedNode<'a>,
        workloads: &mut Workloads<'a>,
        hand_overs: &mut HandOvers<'a>,
        plan: &mut Plan,
        now: Timestamp,
    ) -> bool {
        let mut wait = WaitReason::Draining { cause: self.reason, pods_left: count(&node.workloads) };
        let is_empty = match node.object.zip(self.rules(node, now)) {
            // Its taint does what a cordon would.
            None if node.group() == SELFTEST_GROUP => true,
            // A lifecycle hook can keep a terminated instance running, and it would then join with no cordon.
            None => self.reason == DisruptionReason::Unusable || now.since(self.since) >= BOOT_TIMEOUT,
            // Evictions wait until the cordon shows, and the pods have been read again.
            Some((object, _)) if !object.unschedulable => {
                cordon_and(node, object, plan, |_| None);
                // Only the first try hurries: a cordon that keeps failing must not spin the pass.
                plan.wake.again |= self.cordoned_node.replace(object.name.clone()).is_none();
                self.cordon_seen_at = None;
                false
            }
            Some((object, rules)) => {
                let is_first_round = self.cordon_seen_at.is_none();
                let began = *self.cordon_seen_at.get_or_insert(now);
                let manner = (rules.replicas, rules.hands_over && node.has_hand_over());
                cordon_and(node, object, plan, |pod| {
                    let is_due = is_first_round || !came_back(pod, began) || pod.released.is_some();
                    is_due.then(|| step_in_a_drain(pod, manner, workloads, hand_overs))?
                });
                if let pods @ 1.. = count(released(node)) {
                    wait = WaitReason::HandingOver { pods };
                }
                let pods_left = count(node.workloads.iter().filter(|pod| self.waits_for(pod, node, rules, now)));
                if self.pods_left.replace(pods_left) > Some(pods_left) {
                    self.since = now;
                }
                self.name_budget(node, workloads, plan, now);
                let volumes = if node.is_silent() || pods_left > 0 { 0 } else { object.attached_volumes };
                let is_detaching = volumes > 0 && now.since(self.since) < DETACH_TIMEOUT;
                if is_detaching {
                    wait = WaitReason::VolumesAttached { volumes };
                }
                plan.wake.reached(began + CORDON_SETTLE) && pods_left == 0 && !is_detaching
            }
        };
        if !is_empty {
            plan.wait(node.subject(), wait);
            plan.wake.after(EVICTION_RETRY);
        }
        is_empty
    }

    fn name_budget(&self, node: &ManagedNode, workloads: &Workloads, plan: &mut Plan, now: Timestamp) {
        if now.since(self.since) >= BUDGET_PATIENCE
            && let Some(blocker) =
                node.evictable().filter(|pod| pod.released.is_none()).find_map(|pod| workloads.budget_in_the_way(pod))
        {
            plan.wait(node.subject(), WaitReason::CannotMove { wanted: self.reason, blocker });
        }
    }

    fn terminate(&mut self, node: &ManagedNode, sizes: &Sizes, plan: &mut Plan, now: Timestamp) {
        if self.waits_for_termination(plan) {
            return;
        }
        plan.wake.after(CORDON_SETTLE);
        if sizes.can_terminate_in(node.offering) {
            self.terminated_at = Some(now);
            let (offering, instance) = (node.offering.index, node.id.clone());
            plan.actions.push(Action::Terminate { offering, instance, reason: self.reason });
        }
    }

    fn waits_for_termination(&self, plan: &mut Plan) -> bool {
        self.terminated_at.is_some_and(|at| !plan.wake.reached(at + TERMINATE_RETRY))
    }
}
