//! Things that Spotfall did, each with its cause.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{LaunchError, Limit, NoHandOver, NodeProblem, RequestFailure};
use crate::controls::{Control, ControlEnd};
use crate::pool::PoolRef;
use crate::time::Timestamp;
use crate::units::{InstanceId, counted};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Decision {
    Launch {
        pool: PoolRef,
        nodes: u32,
        cause: LaunchCause,
        fallback: bool,
        /// How many other pools the same request names.
        #[serde(default)]
        alternatives: u32,
    },
    /// What a fleet gave.
    Launched {
        pool: PoolRef,
        instance_type: String,
        nodes: u32,
    },
    /// A launch is cancelled. With no error, the nodes are simply no longer wanted.
    Withdraw {
        pool: PoolRef,
        nodes: u32,
        trouble: Option<LaunchError>,
    },
    Evacuate {
        instance: InstanceId,
        pool: PoolRef,
        deadline: Timestamp,
    },
    /// Detaching did not free a noticed instance's slot.
    TerminateEarly {
        instance: InstanceId,
        pool: PoolRef,
    },
    Reap {
        instance: InstanceId,
    },
    Drain {
        instance: InstanceId,
        pool: PoolRef,
        cause: DisruptionReason,
    },
    CallOff {
        instance: InstanceId,
        why: CallOff,
    },
    Terminate {
        instance: InstanceId,
        pool: PoolRef,
        cause: DisruptionReason,
    },
    LimitReached {
        limit: Limit,
        pods: u32,
    },
    /// A node's share of a limit goes to a group that waits.
    Reassign {
        instance: InstanceId,
        pool: PoolRef,
        to: String,
    },
    /// A disruption budget still refuses, and the instance is about to end.
    Signal {
        instance: InstanceId,
        pod: String,
    },
    Halt {
        group: String,
        until: Timestamp,
    },
    /// No node has come up on what the group's new nodes are built from.
    StopRollout {
        group: String,
        image: String,
        until: Timestamp,
    },
    HandOver {
        instance: InstanceId,
        pod: String,
    },
    /// A hand-over is undone.
    Restore {
        instance: InstanceId,
        pod: String,
    },
    NoHandOver {
        instance: InstanceId,
        pod: String,
        why: NoHandOver,
    },
    Repair {
        instance: InstanceId,
        pool: PoolRef,
        problem: NodeProblem,
    },
    /// A ProvisioningRequest is `Provisioned`.
    BookRequest {
        request: String,
        zone: Option<String>,
    },
    FailRequest {
        request: String,
        why: RequestFailure,
    },
    EndBooking {
        request: String,
        /// How many of its pods were not bound in time.
        unbound: u32,
    },
    /// A pass has taken up a control or a zonal shift. The instance is that of a node to replace.
    StartControl {
        control: Control,
        instance: Option<InstanceId>,
    },
    EndControl {
        control: Control,
        instance: Option<InstanceId>,
        why: ControlEnd,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaunchCause {
    PendingPods,
    DisplacedPods,
    MinimumSize,
    /// Kubernetes is not answering, so lost nodes are replaced like for like.
    LastKnownSize,
    ReturnToSpot,
    PoolRetired,
    Maintenance,
    Cover,
    OnDemandFloor,
    Consolidation,
    BlockEnding,
    FillReservation,
    SpotTooDear,
    Drifted,
    Expired,
    Spare,
    SpareAfterNotice,
    ProvisioningRequest,
    Repair,
    Requested,
}

/// Why a node is replaced or drained, most pressing first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DisruptionReason {
    /// A Spot notice.
    Interruption,
    Unusable,
    OverLimit,
    Preempted,
    GangIncomplete,
    /// With `spotfall replace`.
    Requested,
    Maintenance,
    BlockEnding,
    /// The node monitoring agent says that it is broken, or it has lost a GPU.
    Repair,
    /// Room is held ready in case a notice follows a rebalance recommendation. The node itself is left alone.
    Cover,
    PoolRetired,
    /// Its price is above `max_spot_price`.
    SpotTooDear,
    OnDemandFloor,
    FillReservation,
    Underused,
    ReturnToSpot,
    /// Its image, its settings or its version of Kubernetes is not what a new node would have.
    Drifted,
    /// It is older than `expire_after`.
    Expired,
    Idle,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallOff {
    PodArrived,
    KubernetesUnknown,
    OutOfTime,
    NoLongerNeeded,
    Paused,
    PoolUpdating,
    Frozen,
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Decision::Launch { pool, nodes, cause, fallback, alternatives } => {
                let why = if *fallback { ", as Spot cannot be had" } else { "" };
                write!(f, "ask for {} ({pool}", counted(*nodes, "node"))?;
                if *alternatives > 0 {
                    write!(f, ", or {}", counted(*alternatives, "other pool"))?;
                }
                write!(f, ") {cause}{why}")
            }
            Decision::Launched { pool, instance_type, nodes } => {
                write!(f, "EC2 gave {nodes} x {instance_type} ({pool})")
            }
            Decision::StopRollout { group, image, until } => write!(
                f,
                "replace no drifted node of group {group} until {until}: a new node on {image} never became usable"
            ),
            Decision::HandOver { instance, pod } => {
                write!(f, "start a replacement for {pod} while it serves on {instance}")
            }
            Decision::Restore { instance, pod } => write!(f, "give {pod} on {instance} back to its ReplicaSet"),
            Decision::NoHandOver { pod, why, .. } => write!(f, "stop {pod} before its replacement starts: {why}"),
            Decision::Withdraw { pool, nodes, trouble } => {
                write!(f, "withdraw the request for {} ({pool}): ", counted(*nodes, "node"))?;
                match trouble {
                    Some(trouble) => trouble.fmt(f),
                    None => f.write_str("not wanted any more"),
                }
            }
            Decision::Evacuate { instance, pool, .. } => {
                write!(f, "Spot notice for {instance} ({pool}): cordon, evict and replace")
            }
            Decision::TerminateEarly { instance, pool } => {
                write!(f, "terminate {instance} ({pool}) before its notice ends: it could not be detached")
            }
            Decision::BookRequest { request, zone } => {
                write!(f, "hold room for the ProvisioningRequest {request}")?;
                zone.iter().try_for_each(|zone| write!(f, " in {zone}"))
            }
            Decision::FailRequest { request, why } => write!(f, "fail the ProvisioningRequest {request}: {why}"),
            Decision::EndBooking { request, unbound } => {
                write!(f, "stop holding room for the ProvisioningRequest {request}: ")?;
                match unbound {
                    0 => f.write_str("its pods are bound"),
                    _ => write!(f, "its booking ended with {} not bound", counted(*unbound, "pod")),
                }
            }
            Decision::Repair { instance, pool, problem } => {
                write!(f, "cordon and replace {instance} ({pool}): {problem}")
            }
            Decision::StartControl { control, .. } => control.fmt(f),
            Decision::EndControl { control, why, .. } => write!(f, "stop following {}: {why}", control.kind),
            Decision::Reap { instance } => write!(f, "terminate {instance}: it outlived its notice"),
            Decision::Drain { instance, pool, cause } => write!(f, "drain {instance} ({pool}): {cause}"),
            Decision::CallOff { instance, why } => write!(f, "keep {instance} after all: {why}"),
            Decision::Terminate { instance, pool, .. } => write!(f, "terminate {instance} ({pool}): it is drained"),
            Decision::LimitReached { limit, pods } => write!(f, "{} must wait: {limit}", counted(*pods, "pod")),
            Decision::Reassign { instance, pool, to } => write!(f, "{instance} ({pool}) is to make way for group {to}"),
            Decision::Signal { instance, pod } => {
                write!(f, "delete {pod} despite its disruption budget, so that it gets SIGTERM before {instance} ends")
            }
            Decision::Halt { group, until } => {
                write!(f, "launch nothing for group {group} until {until}: its new nodes never become usable")
            }
        }
    }
}

impl fmt::Display for LaunchCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            LaunchCause::PendingPods => "for pending pods",
            LaunchCause::DisplacedPods => "for pods that are losing their node",
            LaunchCause::MinimumSize => "to keep the group's size",
            LaunchCause::LastKnownSize => "to replace what was lost while Kubernetes is not answering",
            LaunchCause::ReturnToSpot => "to return to Spot",
            LaunchCause::PoolRetired => "to replace a node of a retired pool",
            LaunchCause::Maintenance => "to replace a node before its maintenance",
            LaunchCause::BlockEnding => "to replace a node before its Capacity Block ends",
            LaunchCause::FillReservation => "to use a reservation or a prepaid node",
            LaunchCause::Cover => "to cover a node that AWS says is at risk",
            LaunchCause::SpotTooDear => "to replace a node that costs more than max_spot_price",
            LaunchCause::Drifted => "to replace a node that has drifted",
            LaunchCause::Expired => "to replace a node that is older than expire_after",
            LaunchCause::ProvisioningRequest => "for a ProvisioningRequest",
            LaunchCause::Repair => "to replace a node that is broken",
            LaunchCause::Requested => "to replace a node on request",
            LaunchCause::Spare => "to keep spare_nodes",
            LaunchCause::SpareAfterNotice => "to have a spare in case more notices follow",
            LaunchCause::OnDemandFloor => "to keep the On-Demand floor",
            LaunchCause::Consolidation => "to replace an underused node with a cheaper one",
        })
    }
}

impl fmt::Display for DisruptionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            DisruptionReason::Interruption => "AWS is taking it back",
            DisruptionReason::Cover => "AWS says that it is at risk",
            DisruptionReason::Repair => "it is broken",
            DisruptionReason::Requested => "someone asked for it to be replaced",
            DisruptionReason::Idle => "it is idle",
            DisruptionReason::ReturnToSpot => "its pods return to Spot",
            DisruptionReason::PoolRetired => "its pool is retired",
            DisruptionReason::SpotTooDear => "it costs more than max_spot_price",
            DisruptionReason::Drifted => "its image, settings or Kubernetes version is out of date",
            DisruptionReason::Expired => "it is older than expire_after",
            DisruptionReason::OverLimit => "there are more nodes than the spec allows",
            DisruptionReason::Unusable => "it has been unusable for too long",
            DisruptionReason::Maintenance => "AWS has scheduled maintenance on it",
            DisruptionReason::OnDemandFloor => "the group is below its On-Demand floor",
            DisruptionReason::Underused => "its pods fit elsewhere for less",
            DisruptionReason::BlockEnding => "its Capacity Block is about to end",
            DisruptionReason::FillReservation => "a reservation or a prepaid node has room for its pods",
            DisruptionReason::Preempted => "a group of higher priority needs its GPUs",
            DisruptionReason::GangIncomplete => "its gang cannot be completed in this zone",
        })
    }
}

impl fmt::Display for CallOff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            CallOff::PodArrived => "a pod arrived that must stay",
            CallOff::KubernetesUnknown => "Kubernetes is not answering",
            CallOff::PoolUpdating => "EKS is updating its node group",
            CallOff::Paused => "the cluster is no longer active",
            CallOff::Frozen => "the cluster is frozen",
            CallOff::OutOfTime => "its pods could not be moved in time",
            CallOff::NoLongerNeeded => "the reason to remove it has passed",
        })
    }
}
