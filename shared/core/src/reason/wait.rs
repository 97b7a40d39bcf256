//! Things that are not happening yet, each with what holds it up.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{DrainCause, Trouble};
use crate::pool::PoolRef;
use crate::time::Timestamp;
use crate::units::{GpuCount, InstanceId, counted};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub subject: Subject,
    pub reason: WaitReason,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Subject {
    /// Pods with the same requirements, and the names of the first few.
    Pods {
        count: u32,
        names: Vec<String>,
    },
    Instance {
        id: InstanceId,
    },
    Group {
        name: String,
    },
    Cluster,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum WaitReason {
    NodeComing,
    /// A Ready node has room, so the next step is the scheduler's.
    Scheduler,
    /// Empty nodes that seem to fit did not take the pod.
    SchedulerDisagrees,
    NoPoolFits {
        causes: Vec<String>,
    },
    PoolsNotReady,
    PoolShrinking,
    AtLimit {
        limit: Limit,
    },
    NoCapacity {
        pool: PoolRef,
        trouble: Trouble,
        retry_at: Timestamp,
    },
    FallbackDelayed {
        until: Timestamp,
    },
    Replacement,
    Draining {
        cause: DrainCause,
        pods_left: u32,
    },
    CannotMove {
        wanted: DrainCause,
        blocker: Blocker,
    },
    OverLimit {
        limit: Limit,
    },
    KubernetesUnknown,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Limit {
    GroupCap { group: String, cap: GpuCount, charged: GpuCount },
    TotalCap { cap: GpuCount, charged: GpuCount },
    MaxSize { group: String, max_size: u32 },
    FallbackMaxSize { group: String, max_size: u32 },
}

/// What keeps a node from being drained by choice.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Blocker {
    Protected {
        pod: String,
        by: String,
    },
    NoController {
        pod: String,
    },
    Budget {
        budget: String,
    },
    SiblingsStarting {
        pod: String,
    },
    FitsNowhereElse {
        pod: String,
    },
    /// Other pods wait at the limit, and would take the replacement.
    OthersWaiting,
    NoRoom {
        limit: Limit,
    },
    Resting {
        until: Timestamp,
    },
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subject {
            Subject::Pods { count: 1, names } => write!(f, "pod {}", names.join(", "))?,
            Subject::Pods { count, names } => {
                write!(f, "{count} pods such as {}", names.first().map_or("", String::as_str))?
            }
            Subject::Instance { id } => write!(f, "instance {id}")?,
            Subject::Group { name } => write!(f, "group {name}")?,
            Subject::Cluster => f.write_str("the cluster")?,
        }
        write!(f, ": {}", self.reason)
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            WaitReason::NodeComing => f.write_str("a node is on its way"),
            WaitReason::Scheduler => f.write_str("a Ready node has room; waiting for the scheduler"),
            WaitReason::SchedulerDisagrees => {
                f.write_str("the scheduler refused empty nodes that seem to fit; see the pod's events for a volume, affinity or spread rule")
            }
            WaitReason::NoPoolFits { causes } if causes.is_empty() => f.write_str("the spec has no group"),
            WaitReason::NoPoolFits { causes } => write!(f, "no pool fits ({})", causes.join("; ")),
            WaitReason::PoolsNotReady => f.write_str("the pools that fit are still being created"),
            WaitReason::PoolShrinking => f.write_str("the pool that fits is being lowered, and can grow once that shows"),
            WaitReason::AtLimit { limit } => limit.fmt(f),
            WaitReason::NoCapacity { pool, trouble, retry_at } => write!(f, "{trouble} ({pool}); the next try is at {retry_at}"),
            WaitReason::FallbackDelayed { until } => write!(f, "Spot is out, and fallback_after holds On-Demand back until {until}"),
            WaitReason::Replacement => f.write_str("its replacement is on its way"),
            WaitReason::Draining { cause, pods_left } => write!(f, "draining because {cause}, with {} left", counted(*pods_left, "pod")),
            WaitReason::CannotMove { wanted, blocker } => {
                let wanted = match wanted {
                    DrainCause::ReturnToSpot => "return to Spot",
                    DrainCause::PoolRetired => "leave its retired pool",
                    DrainCause::Idle | DrainCause::OverLimit | DrainCause::Unusable => "be removed",
                };
                write!(f, "cannot {wanted}: {blocker}")
            }
            WaitReason::OverLimit { limit } => write!(f, "above a limit and draining back: {limit}"),
            WaitReason::KubernetesUnknown => f.write_str("Kubernetes is not answering, so nothing is removed and only lost nodes are replaced"),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Limit::GroupCap { group, cap, charged } => {
                write!(f, "group {group} has {charged} against its cap of {}", cap.0)
            }
            Limit::TotalCap { cap, charged } => write!(f, "the cluster has {charged} against its cap of {}", cap.0),
            Limit::MaxSize { group, max_size } => write!(f, "group {group} may have {}", counted(*max_size, "node")),
            Limit::FallbackMaxSize { group, max_size } => {
                write!(f, "group {group} may have {}", counted(*max_size, "On-Demand node"))
            }
        }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Blocker::Protected { pod, by } => write!(f, "{pod} is protected by {by}"),
            Blocker::NoController { pod } => write!(f, "nothing would create {pod} again"),
            Blocker::Budget { budget } => write!(f, "the disruption budget {budget} allows no eviction now"),
            Blocker::SiblingsStarting { pod } => write!(f, "other replicas of {pod} are not Ready yet"),
            Blocker::FitsNowhereElse { pod } => write!(f, "{pod} has nowhere else to run"),
            Blocker::OthersWaiting => f.write_str("other pods wait at a limit and would take its replacement"),
            Blocker::NoRoom { limit: limit @ (Limit::GroupCap { .. } | Limit::TotalCap { .. }) } => {
                write!(f, "{limit}, and gpu_policy_surge leaves no room for the replacement")
            }
            Blocker::NoRoom { limit } => write!(f, "{limit}, and one more as a replacement"),
            Blocker::Resting { until } => write!(f, "it waits until {until} to try"),
        }
    }
}
