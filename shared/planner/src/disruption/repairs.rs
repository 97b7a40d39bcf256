//! Which broken nodes are to be replaced now. Those are cordoned, and `moves` replaces them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::reason::DisruptionReason::Repair;
use spotfall_core::reason::{Decision, RepairWait, WaitReason};
use spotfall_core::time::{Timestamp, minutes};
use spotfall_core::units::{InstanceId, count};

use super::problems::{Broken, is_left_to_eks};
use super::{Disruptions, Urgency};
use crate::caps::Sizes;
use crate::cluster::{ManagedNode, NodeState};
use crate::plan::Plan;

/// With more than one in this many broken, rounded up, the cause is likely to be one that new nodes would share.
const BROKEN_SHARE: u32 = 5;
/// A broken or silent node on which nothing works is taken to be dead after this long.
pub(crate) const LONGEST_DEAD: Duration = minutes(6 * 60);
/// A node that joins this soon after a repair starts is taken for its replacement.
const JOINS_WITHIN: Duration = minutes(45);
/// A replacement that lasts this long was sound.
const BREAKS_WITHIN: Duration = minutes(2 * 60);
/// The last is repeated. They keep a group whose replacements all break to four in a day.
const PAUSES: [Duration; 3] = [minutes(30), minutes(4 * 60), minutes(12 * 60)];
const REMEMBERED_FOR: Duration = minutes(24 * 60);
/// Keeps the memory item small. Those under repair are always kept.
const MAX_REMEMBERED: usize = 200;

/// Of one group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RecentRepairs {
    /// When a replacement was last asked for.
    pub(super) started_at: Timestamp,
    /// How many repairs have had a replacement that broke too, and when the last did.
    failed: usize,
    failed_at: Timestamp,
}

impl RecentRepairs {
    fn note_broken(&mut self, node: &ManagedNode, now: Timestamp) {
        let joined_at = node.object.map_or(now, |object| object.created_at);
        let is_a_replacement = (self.started_at..self.started_at + JOINS_WITHIN).contains(&joined_at);
        if is_a_replacement && now.since(joined_at) < BREAKS_WITHIN && self.failed_at < self.started_at {
            self.failed = if now.since(self.failed_at) < REMEMBERED_FOR { self.failed + 1 } else { 1 };
            self.failed_at = now;
        }
    }

    fn paused_until(&self) -> Option<Timestamp> {
        Some(self.failed_at + PAUSES[self.failed.checked_sub(1)?.min(PAUSES.len() - 1)])
    }
}

pub(super) fn forget_the_excess(broken: &mut BTreeMap<InstanceId, Broken>) {
    let mut room = 0..MAX_REMEMBERED;
    broken.retain(|_, broken| broken.under_repair || room.next().is_some());
}

impl<'a> Disruptions<'a> {
    pub(super) fn find_broken_nodes(&mut self) {
        let (cluster, now) = (self.cluster, self.cluster.now);
        self.memory.repairs.retain(|_, recent| now.since(recent.started_at) < REMEMBERED_FOR);
        let known = std::mem::take(&mut self.memory.broken);
        for node in cluster.members() {
            let Some(broken) = Broken::of(node, known.get(node.id), now) else { continue };
            if let Some(recent) = self.memory.repairs.get_mut(node.group()).filter(|_| !known.contains_key(node.id)) {
                recent.note_broken(node, now);
            }
            self.memory.broken.insert(node.id.clone(), broken);
        }
    }

    pub(super) fn choose_repairs(&mut self, sizes: &Sizes, plan: &mut Plan) {
        let cluster = self.cluster;
        for name in cluster.groups.keys() {
            let mut nodes: Vec<_> = cluster.members_of(name).filter(|node| self.is_broken(node)).collect();
            if nodes.is_empty() {
                continue;
            }
            let too_many = self.too_many_broken(name, sizes);
            let mut is_turn_taken = nodes.iter().any(|node| self.is_draining(node));
            // A node that has stopped reporting is an unusable one.
            nodes.retain(|node| !self.is_draining(node) && node.object.is_some_and(|object| object.ready));
            nodes.sort_by_key(|node| !self.is_moving(node));
            for node in nodes {
                let has_waited_enough = !is_turn_taken && self.is_long_dead(node);
                is_turn_taken |= has_waited_enough;
                let held_by = is_left_to_eks(node).then_some(RepairWait::LeftToEks).or_else(|| too_many.clone());
                self.repair_unless(held_by.filter(|_| !has_waited_enough), node, plan);
            }
        }
    }

    fn too_many_broken(&self, group: &str, sizes: &Sizes) -> Option<RepairWait> {
        let joined = || self.cluster.members_of(group).filter(|node| node.state != NodeState::Booting);
        let broken = count(joined().filter(|node| self.is_broken(node) || node.state == NodeState::Broken));
        // Neither a replacement nor a launch makes the group larger.
        let nodes = count(joined()).min(sizes.size(group)).max(broken);
        (broken > nodes.div_ceil(BROKEN_SHARE)).then_some(RepairWait::TooManyBroken { broken, nodes })
    }

    fn is_long_dead(&self, node: &'a ManagedNode<'a>) -> bool {
        self.broken_for(node).is_some_and(|time| time >= LONGEST_DEAD)
            && !node.work().any(|pod| pod.ready)
            && self.allow(node, Repair, Urgency::CanWait).is_ok()
    }

    fn repair_unless(&mut self, held_by: Option<RepairWait>, node: &ManagedNode<'a>, plan: &mut Plan) {
        let paused_until = self.memory.repairs.get(node.group()).and_then(RecentRepairs::paused_until);
        let Some(broken) = self.memory.broken.get_mut(node.id) else { return };
        let mut not_before = |until: Timestamp| (!plan.wake.reached(until)).then_some(until);
        let wait = (node.offering.settings.is_some_and(|group| !group.repair).then_some(RepairWait::TurnedOff))
            .or(held_by)
            .or_else(|| not_before(paused_until?).map(|until| RepairWait::ReplacementsBreak { until }))
            .or_else(|| not_before(broken.due_at()).map(|until| RepairWait::TooRecent { until }));
        let problem = broken.problem.clone();
        if let Some(wait) = wait {
            // A repair that is only put off keeps its cordon.
            broken.under_repair &= !matches!(wait, RepairWait::TurnedOff | RepairWait::LeftToEks);
            return plan.wait(node.subject(), WaitReason::Broken { problem, wait });
        }
        self.to_repair.insert(node.id);
        if !std::mem::replace(&mut broken.under_repair, true) {
            plan.decisions.push(Decision::Repair {
                instance: node.id.clone(),
                pool: node.offering.reference(),
                problem,
            });
        }
    }

    pub fn is_broken(&self, node: &ManagedNode) -> bool {
        self.memory.broken.contains_key(node.id)
    }

    pub fn broken_for(&self, node: &ManagedNode) -> Option<Duration> {
        self.memory.broken.get(node.id).map(|broken| self.cluster.now.since(broken.since))
    }

    pub fn is_to_be_repaired(&self, node: &ManagedNode) -> bool {
        self.to_repair.contains(node.id)
    }

    /// Whether each pod that the node is there for is down already, or has the broken GPU.
    pub fn has_nothing_to_lose(&self, node: &ManagedNode) -> bool {
        let broken = self.memory.broken.get(node.id);
        broken.is_some_and(|broken| node.work().all(|pod| !pod.ready || broken.is_on_gpu_of(pod, node)))
    }
}
