//! What passes have observed during a selftest. It holds facts, and the command judges them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use spotfall_core::reason::{LaunchError, WaitReason};
use spotfall_core::time::Timestamp;
use spotfall_core::units::{CapacityType, InstanceId, PoolName};

use super::Request;
use crate::Fault;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seen {
    /// The request's `started_at`.
    pub run: Timestamp,
    /// Some pass has listed the cluster.
    pub has_listed: bool,
    /// Why the latest pass could not.
    pub unlisted: Option<String>,
    /// The first call that a pass was denied.
    pub denied: Option<String>,
    pub pod_created_at: Option<Timestamp>,
    /// What the pod waits for now.
    pub pod_wait: Option<WaitReason>,
    /// When a node was last asked for.
    pub asked_at: Option<Timestamp>,
    /// The first of each kind, and the first late launch of each pool.
    pub refusals: Vec<Refused>,
    /// Oldest first.
    pub nodes: Vec<SeenNode>,
    pub volume_is_mounted: bool,
    /// Each setting of Capacity Rebalancing that was read of a Spot instance's node group.
    pub rebalances: BTreeSet<bool>,
    /// The spec's groups that have had a Ready node with all its devices, while none of their nodes had drifted.
    pub working_groups: BTreeSet<String>,
    pub reservations: Reserved,
    pub blocks: Reserved,
    /// One of the cluster's own has been Ready in a placement group of Spotfall's.
    pub has_placed_node: bool,
    pub has_auto_mode_node: bool,
    /// Some pass has read the cluster's zonal shifts.
    pub has_read_shifts: bool,
    /// Why the latest pass could not.
    pub shifts_fault: Option<Fault>,
    /// Other people's pods on its nodes now, which only a toleration of every taint lets in.
    pub guests: Vec<String>,
    /// Why the functions ended the run.
    pub gave_way: Option<String>,
}

impl Seen {
    /// Without what an earlier run left.
    pub fn of(request: &Request, stored: Option<Seen>) -> Seen {
        let run = request.started_at;
        stored.filter(|seen| seen.run == run).unwrap_or(Seen { run, ..Seen::default() })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Refused {
    pub pool: PoolName,
    pub capacity_type: CapacityType,
    pub error: LaunchError,
    pub asked_at: Timestamp,
    pub withdrawn_at: Timestamp,
    /// For a launch that was late: when Auto Scaling's refusal showed after all, and its words.
    pub answer: Option<(Timestamp, String)>,
}

/// Of the cluster's own nodes in reservations, or in Capacity Blocks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reserved {
    pub has_had_a_node: bool,
    /// The id of one that has no Ready node, and why AWS has lately refused to launch into it. Never a shortage.
    pub refused: Option<(String, LaunchError)>,
}

/// Each time is that of the first pass that saw the thing, unless it says otherwise.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SeenNode {
    pub id: InstanceId,
    pub zone: String,
    pub capacity_type: CapacityType,
    pub asked_at: Timestamp,
    pub launched_at: Timestamp,
    /// For a fleet's instance.
    pub listed_at: Option<Timestamp>,
    pub joined_at: Option<Timestamp>,
    /// As last seen before any notice.
    pub devices: Vec<Offered>,
    pub pod_ready_at: Option<Timestamp>,
    pub protection: Option<Protection>,
    /// When EC2 issued its notice.
    pub notice_at: Option<Timestamp>,
    pub evacuated_at: Option<Timestamp>,
    /// It was Ready outside its Auto Scaling group.
    pub was_detached: bool,
    pub was_terminated_early: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Offered {
    /// A resource's name, or a DRA driver's.
    pub name: String,
    pub shown: u64,
    pub expected: u64,
}

impl Offered {
    pub fn is_short(&self) -> bool {
        self.shown < self.expected
    }
}

/// Scale-in protection, which a pass sets only to read it back.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Protection {
    pub asked_at: Timestamp,
    /// As last read before any notice.
    pub holds: bool,
}
