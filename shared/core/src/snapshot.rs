//! What a pass saw.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::kubernetes::ClusterView;
use crate::pool::Pool;
use crate::time::{Timestamp, minutes};
use crate::units::{InstanceId, PoolName};

#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub pools: Vec<Pool>,
    /// Only groups that carry Spotfall's tags for this cluster.
    pub scaling_groups: BTreeMap<PoolName, ScalingGroup>,
    pub notices: BTreeMap<InstanceId, Notice>,
    /// What EC2 says of instances whose notice is overdue. One that it did not answer for is left out.
    pub overdue: BTreeMap<InstanceId, Fate>,
    /// `None` unless every listing came back whole. Unknown is not empty.
    pub kubernetes: Option<ClusterView>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ScalingGroup {
    pub name: String,
    pub tags: BTreeMap<String, String>,
    pub desired: u32,
    pub instances: Vec<Instance>,
    pub launches_suspended: bool,
    /// Read only while the group is short of its desired size.
    pub failures: Vec<LaunchFailure>,
}

impl ScalingGroup {
    pub fn is_empty(&self) -> bool {
        self.desired == 0 && self.instances.is_empty()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Instance {
    pub id: InstanceId,
    pub state: InstanceState,
    pub protected: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstanceState {
    Pending,
    InService,
    /// Terminating, detaching or on standby: it may still run, but holds no slot of desired.
    Leaving,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LaunchFailure {
    pub at: Timestamp,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Alive,
    Gone,
}

/// A Spot interruption warning: the one fact that cannot be read again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub pool: PoolName,
    pub deadline: Timestamp,
}

impl Notice {
    pub const WARNING: Duration = minutes(2);

    /// By now the instance should be gone.
    pub fn overdue_at(&self) -> Timestamp {
        self.deadline + minutes(1)
    }
}
