//! The nodes that are on their way out, or may soon be.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use spotfall_core::reason::DisruptionReason;
use spotfall_core::time::Timestamp;
use spotfall_core::units::InstanceId;

use super::Urgency;
use super::hand_over::{Failures, SentReleases};
use super::problems::Broken;
use super::repairs::RecentRepairs;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// Ready nodes that have no work.
    pub idle_since: BTreeMap<InstanceId, Timestamp>,
    /// The first pass of those in a row that Kubernetes has not answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unanswered_since: Option<Timestamp>,
    /// Nodes whose replacement has been asked for.
    pub moves: BTreeMap<InstanceId, Move>,
    /// Nodes that are cordoned, to go when their jobs end: for another group, or with a retired pool.
    pub yielding_since: BTreeMap<InstanceId, Timestamp>,
    pub drains: BTreeMap<InstanceId, Drain>,
    /// Nodes left alone for a while, after a move or a drain ran out of time.
    #[serde(rename = "spared_until")]
    pub resting_until: BTreeMap<InstanceId, Timestamp>,
    /// When a cordon was last sent, until it can no longer land and none of ours shows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cordoned_at: Option<Timestamp>,
    /// A released pod, or the cordon for one, may exist.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hands_over: bool,
    /// When a release was last sent, until it can no longer land.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sent_releases: SentReleases,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failed_hand_overs: Failures,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub broken: BTreeMap<InstanceId, Broken>,
    /// By group.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub repairs: BTreeMap<String, RecentRepairs>,
    /// In groups with budgets, nodes that booted during a move and have had no pod.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unused_replacements: BTreeSet<InstanceId>,
}

impl Memory {
    /// Whether a cordon or a released pod of ours may be in place.
    pub fn holds_anything(&self) -> bool {
        let is_repairing = self.broken.values().any(|broken| broken.under_repair);
        let has_work = !self.drains.is_empty() || !self.yielding_since.is_empty() || self.hands_over || is_repairing;
        has_work || self.cordoned_at.is_some()
    }

    /// Whether the node stays cordoned though it is not being drained.
    pub(super) fn keeps_cordoned(&self, id: &InstanceId) -> bool {
        self.yielding_since.contains_key(id) || self.broken.get(id).is_some_and(|broken| broken.under_repair)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Move {
    #[serde(rename = "purpose", with = "purpose")]
    pub reason: DisruptionReason,
    pub since: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    #[serde(rename = "cause")]
    pub reason: DisruptionReason,
    #[serde(default, skip_serializing_if = "Urgency::can_wait")]
    pub urgency: Urgency,
    /// The node, if this drain is what cordons it.
    pub cordoned_node: Option<String>,
    /// When it began, or last made headway.
    pub since: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pods_left: Option<u32>,
    pub cordon_seen_at: Option<Timestamp>,
    pub terminated_at: Option<Timestamp>,
}

/// A stored move spells two reasons otherwise than a drain does.
mod purpose {
    use serde::de::IntoDeserializer;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use spotfall_core::reason::DisruptionReason;

    const SPELLINGS: [(DisruptionReason, &str); 2] =
        [(DisruptionReason::PoolRetired, "leave_retired_pool"), (DisruptionReason::Underused, "consolidate")];

    pub fn serialize<S: Serializer>(reason: &DisruptionReason, serializer: S) -> Result<S::Ok, S::Error> {
        match SPELLINGS.iter().find(|(known, _)| known == reason) {
            Some((_, spelling)) => spelling.serialize(serializer),
            None => reason.serialize(serializer),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DisruptionReason, D::Error> {
        let text = String::deserialize(deserializer)?;
        match SPELLINGS.iter().find(|(_, spelling)| *spelling == text) {
            Some((reason, _)) => Ok(*reason),
            None => DisruptionReason::deserialize(text.into_deserializer()),
        }
    }
}
