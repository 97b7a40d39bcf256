//! A pass's part in a selftest: it notes what it sees of the group, and ends the run if that is in anyone's way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use spotfall_core::controls::Control;
use spotfall_core::gpus::GpuSetup;
use spotfall_core::kubernetes::{ClusterView, GPU_DRIVER, Node, NodeDevices, Owner, Placement, Pod};
use spotfall_core::names::{
    COMPUTE_TYPE_LABEL, EFA_RESOURCE, INSTANCE_TYPE_LABEL, NEURON_RESOURCE, SELFTEST_GROUP as GROUP,
};
use spotfall_core::notice::Notice;
use spotfall_core::pool::{Pool, PoolState};
use spotfall_core::reason::{Decision, LaunchError, Limit, Subject, Wait, WaitReason};
use spotfall_core::time::{POLL, Timestamp, minutes};
use spotfall_core::units::{InstanceId, PoolName};
use spotfall_launch::fleets::shortened;
use spotfall_launch::node_groups::{InstanceState, PoolChange};
use spotfall_planner::backoff::Failures;

use super::seen::{Offered, Protection, Refused, SeenNode};
use super::{APP, NAMESPACE, SEEN, Selftest, VOLUME_APP};
use crate::handlers::wake;
use crate::pass::Reconcile;
use crate::ports::Queue;
use crate::round::{Round, Snapshot};
use crate::store::Store;
use crate::{Fault, FaultKind, Outcome};

/// What is still there this long after a run is left to the provisioner's timer.
const HURRIED_FOR: Duration = minutes(60);
const MAX_GUESTS: usize = 5;
/// Under a pool's shortest back-off, so that a refusal in this time is of the launch that was withdrawn.
const ANSWER_AWAITED_FOR: Duration = minutes(2);
/// Above a pool's longest back-off. An older refusal may have been mended since.
const REFUSAL_STANDS_FOR: Duration = minutes(60);

/// What is left for the end of the pass.
#[derive(Default)]
pub(super) struct Chores {
    /// An Auto Scaling group, and its instance.
    protect: Option<(String, InstanceId)>,
    /// The places in `Seen::refusals` of late launches, each with its Auto Scaling group.
    await_answers: Vec<(usize, String)>,
    wake_provisioner: bool,
}

impl Selftest {
    /// After a round's calls, so that it has what a fleet answered.
    pub fn look(&mut self, snapshot: &Snapshot, round: &mut Round, now: Timestamp) {
        let pool_of = |name: &PoolName| snapshot.all_pools().find(|pool| pool.name == *name);
        let instances = snapshot.instances(&round.memory.fleets).into_iter();
        let instances: Vec<_> = instances.filter_map(|(id, pool, _)| Some((id, pool_of(pool)?))).collect();
        let (own, others): (Vec<_>, Vec<_>) = instances.into_iter().partition(|(_, pool)| pool.group == GROUP);
        if let Some(view) = &snapshot.kubernetes {
            let nodes: Vec<_> = own.iter().filter_map(|(id, _)| node_of(view, id)).collect();
            let guests = view.pods.iter().filter(|pod| is_guest(pod) && nodes.iter().any(|node| is_on(pod, node)));
            self.seen.guests = guests.take(MAX_GUESTS).map(Pod::full_name).collect();
        }
        if self.is_running {
            self.note_launches(&own, round, now);
            self.note_late_launches(snapshot, now);
            self.note_instances(&own, snapshot, round, now);
            if let Some(view) = &snapshot.kubernetes {
                self.note_pods(view, round, now);
                let with_nodes = self.note_others(&others, view, round);
                self.note_reservations(snapshot, &with_nodes, round, now);
            }
            let guest = self.seen.guests.first().map(|pod| format!("{pod} tolerates every taint, and is on its node"));
            let crowded = || round.waits.iter().find(|wait| is_crowded_out(wait, !own.is_empty())).map(Wait::to_string);
            self.seen.gave_way = self.seen.gave_way.take().or(guest).or_else(crowded);
        }
        let is_over = !self.is_running || self.seen.gave_way.is_some();
        let is_leaving = is_over && (self.is_running || self.seen.guests.is_empty());
        let is_recent = now.since(self.request.ends_at.min(self.request.held_until)) < HURRIED_FOR;
        self.chores.wake_provisioner = is_recent && (is_leaving || (!is_over && self.seen.pod_created_at.is_none()));
        if !is_over || self.chores.wake_provisioner {
            round.wake.after(POLL);
        }
    }

    pub fn note_shifts(&mut self, read: &Outcome<Vec<Control>>) {
        self.seen.has_read_shifts |= read.is_ok();
        self.seen.shifts_fault = read.as_ref().err().cloned();
    }

    fn note_launches(&mut self, own: &[(&InstanceId, &Pool)], round: &Round, now: Timestamp) {
        let seen = &mut self.seen;
        // A round may withdraw one pool's request and ask another pool, in either order.
        let asked_before = seen.asked_at;
        let mut asked_now = BTreeSet::new();
        for decision in &round.decisions {
            match decision {
                Decision::Launch { pool, .. } if pool.group == GROUP => {
                    seen.asked_at = Some(now);
                    asked_now.insert(&pool.name);
                }
                Decision::Withdraw { pool, trouble: Some(error), .. } if pool.group == GROUP => {
                    let is_alike = |known: &Refused| {
                        known.capacity_type == pool.capacity_type
                            && std::mem::discriminant(&known.error) == std::mem::discriminant(error)
                            && (*error != LaunchError::Late || known.pool == pool.name)
                    };
                    if !seen.refusals.iter().any(is_alike) {
                        seen.refusals.push(Refused {
                            pool: pool.name.clone(),
                            capacity_type: pool.capacity_type,
                            error: error.clone(),
                            asked_at: asked_before.filter(|_| !asked_now.contains(&pool.name)).unwrap_or(now),
                            withdrawn_at: now,
                            answer: None,
                        });
                    }
                }
                _ => {}
            }
        }
        for &(id, pool) in own {
            if seen.nodes.iter().all(|known| known.id != *id) {
                seen.nodes.push(SeenNode {
                    id: id.clone(),
                    zone: pool.zone.clone(),
                    capacity_type: pool.capacity_type,
                    asked_at: seen.asked_at.unwrap_or(now),
                    launched_at: now,
                    listed_at: None,
                    joined_at: None,
                    devices: Vec::new(),
                    pod_ready_at: None,
                    protection: None,
                    notice_at: None,
                    evacuated_at: None,
                    was_detached: false,
                    was_terminated_early: false,
                });
            }
        }
    }

    /// A pass reads no failures of a group that it has stopped asking.
    fn note_late_launches(&mut self, snapshot: &Snapshot, now: Timestamp) {
        let awaited = self.seen.refusals.iter().enumerate().filter(|(_, it)| {
            it.error == LaunchError::Late && it.answer.is_none() && now < it.withdrawn_at + ANSWER_AWAITED_FOR
        });
        self.chores.await_answers = awaited
            .filter_map(|(place, it)| Some((place, snapshot.scaling_groups.get(&it.pool)?.name.clone())))
            .collect();
    }

    fn note_instances(&mut self, own: &[(&InstanceId, &Pool)], snapshot: &Snapshot, round: &Round, now: Timestamp) {
        for known in &mut self.seen.nodes {
            let id = known.id.clone();
            let pool = own.iter().find(|(each, _)| **each == id).map(|(_, pool)| *pool);
            let view = snapshot.kubernetes.as_ref();
            let node = view.and_then(|view| node_of(view, &id)).filter(|node| node.ready);
            let runs_the_pod = view.zip(node).is_some_and(|(view, node)| {
                view.pods.iter().any(|pod| is_of(pod, APP) && pod.ready && is_on(pod, node))
            });
            known.listed_at = known.listed_at.or(snapshot.fleet_instances.iter().any(|it| it.id == id).then_some(now));
            known.joined_at = known.joined_at.or(node.map(|_| now));
            known.pod_ready_at = known.pod_ready_at.or(runs_the_pod.then_some(now));
            known.was_terminated_early |= round
                .decisions
                .iter()
                .any(|decision| matches!(decision, Decision::TerminateEarly { instance, .. } if *instance == id));

            if let Some(notice) = snapshot.notices.get(&id) {
                known.notice_at = Some(notice.deadline - Notice::WARNING);
                known.evacuated_at.get_or_insert(now);
                let scaling = snapshot.scaling_groups.get(&notice.pool);
                let has_left = scaling.is_some_and(|group| group.instances.iter().all(|each| each.id != id));
                known.was_detached |= has_left && node.is_some() && now < notice.deadline;
                continue;
            }
            let Some(pool) = pool else { continue };
            if let Some(node) = node {
                known.devices = offered(pool, node);
            }
            let Some(scaling) = snapshot.scaling_groups.get(&pool.name) else { continue };
            if pool.is_spot() {
                self.seen.rebalances.insert(scaling.rebalances);
            }
            let instance = scaling.instances.iter().find(|it| it.id == id && it.state == InstanceState::InService);
            match (instance, &mut known.protection) {
                (Some(instance), Some(protection)) => protection.holds = instance.protected,
                (Some(_), None) => self.chores.protect = Some((scaling.name.clone(), id)),
                (None, _) => {}
            }
        }
    }

    fn note_pods(&mut self, view: &ClusterView, round: &Round, now: Timestamp) {
        let seen = &mut self.seen;
        let pod = view.pods.iter().find(|pod| is_of(pod, APP) && pod.deletion.is_none());
        let wait =
            round.pod_waits.iter().find(|wait| wait.pods.iter().any(|it| Some(&it.uid) == pod.map(|pod| &pod.uid)));
        seen.has_listed = true;
        seen.pod_created_at = seen.pod_created_at.or(pod.map(|_| now));
        seen.pod_wait = wait.map(|wait| wait.reason.clone());
        seen.volume_is_mounted |= view.pods.iter().any(|pod| is_of(pod, VOLUME_APP) && pod.ready);
    }

    /// The cluster's own nodes show what one test node cannot. Returns the pools that have a Ready one.
    fn note_others<'p>(
        &mut self,
        others: &[(&InstanceId, &'p Pool)],
        view: &ClusterView,
        round: &Round,
    ) -> BTreeSet<&'p PoolName> {
        let pools: BTreeMap<_, _> = others.iter().copied().collect();
        let mut with_nodes = BTreeSet::new();
        for node in view.nodes.iter().filter(|node| node.ready) {
            self.seen.has_auto_mode_node |= node.labels.get(COMPUTE_TYPE_LABEL).is_some_and(|kind| kind == "auto");
            let Some(&pool) = node.instance.as_ref().and_then(|id| pools.get(id)) else { continue };
            with_nodes.insert(&pool.name);
            let has_drifted = pool.outdated || round.reports.get(&pool.group).is_some_and(|report| report.drifted > 0);
            if !has_drifted && !offered(pool, node).iter().any(Offered::is_short) {
                self.seen.working_groups.insert(pool.group.clone());
            }
            // A reservation's instances go where the reservation is.
            self.seen.has_placed_node |=
                !has_drifted && pool.build.options.placement_group && pool.reservation.is_none();
        }
        with_nodes
    }

    fn note_reservations(
        &mut self,
        snapshot: &Snapshot,
        with_nodes: &BTreeSet<&PoolName>,
        round: &Round,
        now: Timestamp,
    ) {
        let seen = &mut self.seen;
        (seen.reservations.refused, seen.blocks.refused) = (None, None);
        for (pool, reservation) in snapshot.all_pools().filter_map(|pool| Some((pool, pool.reservation.as_ref()?))) {
            let reserved = if reservation.is_block { &mut seen.blocks } else { &mut seen.reservations };
            if with_nodes.contains(&pool.name) {
                reserved.has_had_a_node = true;
            } else if reserved.refused.is_none() && pool.state == PoolState::Usable && !pool.outdated {
                let error =
                    round.memory.pools.get(&pool.name).and_then(|memory| standing_refusal(&memory.failures, now));
                reserved.refused = error.map(|error| (reservation.id.clone(), error.clone()));
            }
        }
    }

    /// At the end of a pass. `unlisted` is why it did not see Kubernetes, and `faults` are its other failures.
    pub async fn report(
        mut self,
        ports: &Reconcile<'_>,
        store: Store<'_>,
        unlisted: Option<&Fault>,
        faults: Vec<&Fault>,
    ) -> Outcome<()> {
        let mut protected = Ok(());
        if let Some((group, id)) = self.chores.protect.take() {
            let change = PoolChange::Protect { instances: vec![id.clone()], protected: true };
            protected = ports.auto_scaling.change(&group, &change).await;
            // A call that may have been lost is made again, and any other is judged by what is read back.
            let is_made = !protected.as_ref().is_err_and(Fault::is_transient);
            if let Some(known) = self.seen.nodes.iter_mut().find(|known| is_made && known.id == id) {
                known.protection = Some(Protection { asked_at: ports.context.clock.now(), holds: false });
            }
        }
        let mut unanswered = Vec::new();
        for (place, group) in std::mem::take(&mut self.chores.await_answers) {
            let failures = ports.auto_scaling.recent_failures(&group).await.map_err(|fault| unanswered.push(fault));
            let late = &mut self.seen.refusals[place];
            // `asked_at` is from the end of the round that asked.
            let answer = failures.into_iter().flatten().find(|failure| failure.at + POLL >= late.asked_at);
            late.answer = answer.map(|failure| (ports.context.clock.now(), shortened(&failure.message)));
        }
        if self.is_running {
            let mut faults = faults.into_iter().chain(protected.as_ref().err()).chain(&unanswered);
            let denied = faults.find(|fault| fault.kind == FaultKind::Denied).map(Fault::to_string);
            self.seen.denied = self.seen.denied.take().or(denied);
            self.seen.unlisted = unlisted.map(Fault::to_string);
        }
        // After the run there is nothing else to note, and the provisioner may have deleted the item.
        let guests_before = self.stored.value.as_ref().map(|seen| seen.guests.as_slice()).unwrap_or_default();
        if self.is_running || guests_before != self.seen.guests {
            Fault::allow(FaultKind::Conflict, store.replace(SEEN, &mut self.stored, Some(self.seen)).await)?;
        }
        if self.chores.wake_provisioner {
            wake(ports.context, Queue::Provision, store.cluster).await?;
        }
        protected
    }
}

/// Why a reservation's pool was last refused, unless that was for capacity, or may have passed by itself.
fn standing_refusal(failures: &Failures, now: Timestamp) -> Option<&LaunchError> {
    let last = failures.last.as_ref().filter(|last| now.since(last.at) < REFUSAL_STANDS_FOR)?;
    let stands = match &last.error {
        LaunchError::Misconfigured { .. } => failures.lasting_errors > 0,
        LaunchError::Unrecognised { message } => message.to_lowercase().contains("reservation"),
        _ => false,
    };
    stands.then_some(&last.error)
}

/// Whether something waits at a limit or a quota that the selftest shares with the cluster's own groups.
fn is_crowded_out(wait: &Wait, has_a_node: bool) -> bool {
    let is_own = matches!(&wait.subject, Subject::Pods { names, .. }
        if names.iter().all(|name| name.starts_with(&format!("{NAMESPACE}/{APP}-"))));
    let is_at_a_limit =
        matches!(wait.reason.limit(), Some(Limit::TotalCap { .. } | Limit::HourlyCost { .. } | Limit::SpokenFor));
    let is_at_a_quota = matches!(wait.reason, WaitReason::NoCapacity { trouble: LaunchError::Quota { .. }, .. });
    // Its own pod waits at a full cap until the instance with the notice has been detached.
    if is_own { is_at_a_limit && !has_a_node } else { is_at_a_limit || (is_at_a_quota && has_a_node) }
}

/// The accelerators and adapters that a node of the pool should offer.
fn offered(pool: &Pool, node: &Node) -> Vec<Offered> {
    let instance_type = node.labels.get(INSTANCE_TYPE_LABEL).or(pool.instance_types.first());
    let (instance_type, gpus) = (instance_type.map_or("", String::as_str), pool.shape.gpus);
    let resource = |(name, expected): (String, u64)| Offered { shown: node.allocatable.device(&name), name, expected };
    let setup = GpuSetup::from_labels(&pool.labels);
    let accelerators = if pool.shape.neuron {
        resource((NEURON_RESOURCE.to_owned(), gpus.0.into()))
    } else {
        setup.resource(instance_type, gpus).map(resource).unwrap_or_else(|| Offered {
            name: GPU_DRIVER.to_owned(),
            shown: node.devices.as_ref().map_or(0, NodeDevices::count),
            expected: setup.devices(instance_type, gpus).count.into(),
        })
    };
    let adapters = resource((EFA_RESOURCE.to_owned(), pool.build.efa_interfaces.into()));
    [accelerators, adapters].into_iter().filter(|each| each.expected > 0).collect()
}

fn node_of<'v>(view: &'v ClusterView, id: &InstanceId) -> Option<&'v Node> {
    view.nodes.iter().find(|node| node.instance.as_ref() == Some(id))
}

fn is_of(pod: &Pod, app: &str) -> bool {
    pod.namespace == NAMESPACE && pod.labels.get("app").is_some_and(|own| own == app)
}

fn is_guest(pod: &Pod) -> bool {
    pod.owner != Owner::Node && pod.deletion.is_none() && !is_of(pod, APP) && !is_of(pod, VOLUME_APP)
}

fn is_on(pod: &Pod, node: &Node) -> bool {
    matches!(&pod.placement, Placement::Bound(name) if *name == node.name)
}
