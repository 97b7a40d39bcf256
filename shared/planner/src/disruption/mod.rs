//! Permission to evict, and the drains, moves, repairs and cordons that are under way.

mod controls;
mod drains;
mod gate;
mod hand_over;
mod memory;
mod node_budgets;
mod notices;
mod pods;
mod problems;
mod repairs;
mod rules;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use spotfall_core::kubernetes::ClusterView;
use spotfall_core::reason::{CallOff, Decision, DisruptionReason, NoHandOver};
use spotfall_core::time::{LANDING_TIME, STALE_READS, Timestamp, minutes};
use spotfall_core::units::InstanceId;

pub(crate) use self::gate::{Permit, share_of};
use self::hand_over::{HandOvers, Way, released};
pub use self::memory::{Drain, Memory, Move};
use self::node_budgets::NodeBudgets;
pub(crate) use self::notices::serves_after_a_notice;
pub use self::pods::{Eviction, evictions};
pub(crate) use self::problems::is_left_to_eks;
pub(crate) use self::repairs::LONGEST_DEAD;
pub use self::rules::Urgency;
use self::workloads::Workloads;
use crate::caps::{Change, Sizes};
use crate::cluster::{Cluster, ManagedNode};
use crate::plan::Plan;

const DRAIN_TIMEOUT: Duration = minutes(10);
const REST_AFTER_TIMEOUT: Duration = minutes(30);

pub(crate) struct Disruptions<'a> {
    cluster: &'a Cluster<'a>,
    memory: Memory,
    /// These three are empty until `review`. Only notices are answered before that, and they ask nothing of them.
    workloads: Workloads<'a>,
    node_budgets: NodeBudgets<'a>,
    to_repair: HashSet<&'a InstanceId>,
    hand_overs: HandOvers<'a>,
    /// Nodes at risk whose pods this plan starts a second time, on their cover.
    overlapping: HashSet<&'a InstanceId>,
}

impl<'a> Disruptions<'a> {
    /// Also tells `sizes` which members are staying.
    pub fn new(cluster: &'a Cluster<'a>, mut memory: Memory, sizes: &mut Sizes) -> Self {
        if !memory.drains.is_empty() {
            // A terminating instance keeps its drain, so that a stale read of it cannot get it uncordoned.
            let listed: HashSet<_> =
                cluster.nodes.iter().filter(|node| node.notice.is_none()).map(|node| node.id).collect();
            memory.drains.retain(|id, _| listed.contains(id));
        }
        memory.resting_until.retain(|_, until| cluster.now < *until);
        cluster.keep_members(&mut memory.moves);
        cluster.keep_members(&mut memory.broken);
        cluster.keep_groups(&mut memory.repairs);
        for timers in [&mut memory.idle_since, &mut memory.yielding_since, &mut memory.resting_until] {
            cluster.keep_members(timers);
        }
        for node in cluster.members() {
            match memory.drains.get(node.id).map(|drain| drain.terminated_at) {
                None => sizes.note(node, Change::Kept),
                Some(Some(at)) if cluster.now.since(at) < STALE_READS => sizes.note(node, Change::JustTerminated),
                Some(_) => {}
            }
            if let Some(under_way) = memory.moves.get(node.id) {
                sizes.note(node, Change::MoveStarted);
                if under_way.since > cluster.now {
                    sizes.note(node, Change::MovePostponed);
                }
            }
        }
        let (failures, sent) =
            (std::mem::take(&mut memory.failed_hand_overs), std::mem::take(&mut memory.sent_releases));
        let hand_overs = HandOvers::new(cluster, failures, sent);
        let (workloads, node_budgets, to_repair, overlapping) = Default::default();
        Disruptions { cluster, memory, workloads, node_budgets, to_repair, hand_overs, overlapping }
    }

    pub fn into_memory(self) -> Memory {
        let Disruptions { cluster, mut memory, hand_overs, overlapping, .. } = self;
        repairs::forget_the_excess(&mut memory.broken);
        let is_under_way = hand_overs.has_released() || !overlapping.is_empty();
        let released_at = is_under_way.then_some(cluster.now).or(memory.released_at);
        let released_at = released_at.filter(|at| cluster.now.since(*at) <= LANDING_TIME);
        let is_left = |node: &ManagedNode| {
            let is_overlaps_cordon = memory.hands_over
                && node.object.is_some_and(|object| object.cordoned_by_us)
                && !(memory.drains.contains_key(node.id) || memory.keeps_cordoned(node.id));
            is_overlaps_cordon || released(node).next().is_some()
        };
        let hands_over =
            released_at.is_some() || cluster.kubernetes.map_or(memory.hands_over, |_| cluster.members().any(is_left));
        Memory {
            hands_over,
            released_at,
            sent_releases: hand_overs.sent,
            failed_hand_overs: hand_overs.failures,
            ..memory
        }
    }

    /// Cordons the node and releases its pods, for as long as each plan asks. It evicts nothing.
    pub fn overlap(&mut self, node: &ManagedNode<'a>) {
        self.overlapping.insert(node.id);
    }

    /// Whether a released pod is on a node that is staying.
    pub fn has_unfinished_overlap(&self) -> bool {
        self.cluster.members().any(|node| !self.is_draining(node) && released(node).next().is_some())
    }

    /// Names the first pod that has to stop before its replacement starts, in a group that has `hand_over`.
    pub fn why_no_hand_over(&self, node: &ManagedNode<'a>, urgency: Urgency) -> Option<Decision> {
        let mut serving = node.work().filter(|pod| node.has_hand_over() && pod.ready && pod.released.is_none());
        serving.find_map(|pod| {
            let why = match self.hand_overs.way(pod) {
                Way::StopFirst(why) => why?,
                _ => (urgency == Urgency::GoesFirst).then_some(NoHandOver::NoRoom)?,
            };
            Some(Decision::NoHandOver { instance: node.id.clone(), pod: pod.full_name(), why })
        })
    }

    /// Calls off each drain whose grounds have gone, and takes stock of what is down, idle or broken.
    pub fn review(&mut self, view: &'a ClusterView, sizes: &mut Sizes, plan: &mut Plan) {
        let cluster = self.cluster;
        self.memory.unanswered_since = None;
        self.workloads = Workloads::new(cluster, view);
        self.node_budgets = NodeBudgets::new(cluster);
        self.note_unused_replacements();
        self.find_broken_nodes();
        self.call_off_groundless_drains(sizes, plan);
        for node in &cluster.nodes {
            if node.notice.is_some() || self.is_draining(node) {
                self.workloads.count_as_down(node);
            }
        }
        for node in cluster.members() {
            if node.is_ready() && node.is_idle() {
                self.memory.idle_since.entry(node.id.clone()).or_insert(cluster.now);
            } else {
                self.memory.idle_since.remove(node.id);
            }
        }
        self.choose_repairs(sizes, plan);
    }

    pub fn idle_since(&self, node: &ManagedNode) -> Option<Timestamp> {
        self.memory.idle_since.get(node.id).copied()
    }

    pub fn drain_of(&self, node: &ManagedNode) -> Option<&Drain> {
        self.memory.drains.get(node.id)
    }

    pub fn is_draining(&self, node: &ManagedNode) -> bool {
        self.drain_of(node).is_some()
    }

    pub fn move_of(&self, node: &ManagedNode) -> Option<Move> {
        self.memory.moves.get(node.id).copied()
    }

    pub fn is_moving(&self, node: &ManagedNode) -> bool {
        self.move_of(node).is_some()
    }

    pub fn is_yielding(&self, node: &ManagedNode) -> bool {
        self.memory.yielding_since.contains_key(node.id)
    }

    /// It is yielding, or under repair.
    pub fn takes_no_pods(&self, node: &ManagedNode) -> bool {
        self.memory.keeps_cordoned(node.id)
    }

    pub fn start_drain(&mut self, permit: Permit<'a>, sizes: &mut Sizes, plan: &mut Plan) {
        let (node, (reason, urgency), since) = (permit.node(), permit.grounds(), self.cluster.now);
        self.workloads.count_as_down(node);
        self.end_move(node, sizes);
        sizes.note(node, Change::Drained);
        let (cordoned_node, pods_left, cordon_seen_at, terminated_at) = Default::default();
        let drain = Drain { reason, urgency, cordoned_node, since, pods_left, cordon_seen_at, terminated_at };
        self.memory.drains.insert(node.id.clone(), drain);
        plan.decisions.push(Decision::Drain {
            instance: node.id.clone(),
            pool: node.offering.reference(),
            cause: reason,
        });
        if rules::rules(reason, Urgency::CanWait).is_some_and(|rules| rules.hands_over) && urgency != Urgency::Now {
            plan.decisions.extend(self.why_no_hand_over(node, urgency));
        }
    }

    /// Ends the node's drain or move, and keeps it.
    pub fn call_off(&mut self, node: &ManagedNode, why: CallOff, sizes: &mut Sizes, plan: &mut Plan) {
        if why == CallOff::OutOfTime {
            self.memory.resting_until.insert(node.id.clone(), self.cluster.now + REST_AFTER_TIMEOUT);
            released(node).for_each(|pod| self.hand_overs.note_failure(pod, false));
        }
        if self.memory.drains.remove(node.id).is_some() {
            sizes.note(node, Change::Kept);
        }
        self.end_move(node, sizes);
        self.memory.idle_since.remove(node.id);
        plan.decisions.push(Decision::CallOff { instance: node.id.clone(), why });
    }

    pub fn start_move(&mut self, node: &ManagedNode, reason: DisruptionReason, sizes: &mut Sizes) {
        self.memory.moves.insert(node.id.clone(), Move { reason, since: self.cluster.now });
        sizes.note(node, Change::MoveStarted);
        if reason == DisruptionReason::Repair {
            self.memory.repairs.entry(node.group().to_owned()).or_default().started_at = self.cluster.now;
        }
    }

    /// Starts the move's clock only at `time`.
    pub fn postpone_move(&mut self, node: &ManagedNode, time: Timestamp) {
        self.memory.moves.entry(node.id.clone()).and_modify(|under_way| under_way.since = time);
    }

    pub fn end_move(&mut self, node: &ManagedNode, sizes: &mut Sizes) {
        if self.memory.moves.remove(node.id).is_some() {
            sizes.note(node, Change::MoveEnded);
        }
    }

    /// Cordons the node, and evicts nothing.
    pub fn start_yielding(&mut self, node: &ManagedNode, since: Timestamp, sizes: &mut Sizes) {
        self.memory.yielding_since.insert(node.id.clone(), since);
        sizes.note(node, Change::Yielding);
    }

    /// Returns the nodes that were yielding. Each is uncordoned unless this plan starts it again.
    pub fn end_all_yielding(&mut self) -> BTreeMap<InstanceId, Timestamp> {
        std::mem::take(&mut self.memory.yielding_since)
    }
}
