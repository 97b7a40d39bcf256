//! What a pass saw.

use std::collections::{BTreeMap, BTreeSet};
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
    pub advice: Vec<(InstanceId, Advice)>,
    /// Which of the spec's alarms are firing. `None` if CloudWatch did not say.
    pub firing: Option<BTreeSet<String>>,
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
    /// Capacity Rebalancing is on, so EKS replaces and drains Spot instances too.
    pub rebalances: bool,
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

/// An early warning about an instance that still works.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Advice {
    /// A rebalance recommendation. Often nothing follows.
    AtRisk {
        since: Timestamp,
    },
    Maintenance {
        starts_at: Timestamp,
    },
}

impl Advice {
    pub fn lapses_at(&self) -> Timestamp {
        match *self {
            Advice::AtRisk { since } => since + minutes(10),
            // The start is only the earliest that AWS may act.
            Advice::Maintenance { starts_at } => starts_at + minutes(24 * 60),
        }
    }
}

/// A Spot interruption warning, which cannot be read again.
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
