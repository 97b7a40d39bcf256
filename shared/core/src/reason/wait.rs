//! Things that are not happening yet, each with what holds it up.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Blocker, DisruptionReason, LaunchError, Limit, NodeProblem, RepairWait};
use crate::action::PodRef;
use crate::controls::Control;
use crate::pool::PoolRef;
use crate::time::Timestamp;
use crate::units::{InstanceId, Rate, counted};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub subject: Subject,
    pub reason: WaitReason,
}

/// Every unbound pod of a wait, which itself names only the first few.
#[derive(Debug, Clone)]
pub struct PodWait {
    pub pods: Vec<PodRef>,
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
    /// A ProvisioningRequest, with its namespace.
    Request {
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
    /// Empty nodes of a kind that seems to fit did not take the pod, so buying for it backs off.
    SchedulerDisagrees,
    NoPoolFits {
        causes: Vec<String>,
    },
    /// Pools fit the pod, but other pods' places rule them out.
    Neighbours {
        rule: String,
    },
    /// No node would help.
    Withheld {
        by: String,
    },
    /// Other nodes are leaving or making way.
    RoomComing {
        limit: Limit,
    },
    /// Its gang gets all its nodes or none.
    GangShort {
        gang: String,
        cause: Box<WaitReason>,
    },
    /// Fewer of its gang's pods want a node than they declare. After `until`, those that do get theirs.
    GangMembersMissing {
        gang: String,
        pods: u32,
        size: u32,
        until: Option<Timestamp>,
    },
    GangResting {
        gang: String,
        until: Timestamp,
    },
    /// A ProvisioningRequest has its room, and its pods have yet to be bound.
    Booked {
        until: Timestamp,
    },
    NoPodTemplate {
        name: String,
    },
    CapacityNotFound,
    Halted {
        group: String,
        until: Timestamp,
    },
    /// After a halt, one node has to come up before more are bought.
    TrialNode {
        group: String,
    },
    OnDemandStopped {
        alarm: String,
    },
    /// Controls rule out every pool that fits.
    Avoided {
        by: Box<Control>,
    },
    /// It is not Spotfall's demand.
    AutoMode,
    ReservationNotStarted {
        reservation: String,
        starts_at: Timestamp,
    },
    ReservationFull {
        reservation: String,
    },
    ReservationEnding {
        reservation: String,
    },
    SpotTooDear {
        pool: PoolRef,
        price: Rate,
        ceiling: Rate,
    },
    /// A spare may only be on Spot, and none is worth asking for.
    NoSpotForSpare,
    PoolsNotReady,
    PoolShrinking,
    AtLimit {
        limit: Limit,
    },
    NoCapacity {
        pool: PoolRef,
        trouble: LaunchError,
        retry_at: Timestamp,
    },
    FallbackDelayed {
        until: Timestamp,
    },
    Replacement,
    /// Its Spot replacement's pool has to last until then.
    Probation {
        pool: PoolRef,
        until: Timestamp,
    },
    Covered,
    Uncovered {
        blocker: Blocker,
    },
    Yielding {
        to: String,
    },
    RayHeadOnSpot,
    /// Its repair has not begun, or has stopped.
    Broken {
        problem: NodeProblem,
        wait: RepairWait,
    },
    Draining {
        cause: DisruptionReason,
        pods_left: u32,
    },
    /// Its pods go on serving until their replacements are Ready.
    HandingOver {
        pods: u32,
    },
    /// Its replacement is pulling `prefetch_images`.
    Prefetching,
    /// The node is drained, and its next pods would wait for these.
    VolumesAttached {
        volumes: u32,
    },
    CannotMove {
        wanted: DisruptionReason,
        blocker: Blocker,
    },
    OverLimit {
        limit: Limit,
    },
    KubernetesUnknown,
}

impl WaitReason {
    /// The limit that is in the way, if one is.
    pub fn limit(&self) -> Option<&Limit> {
        match self {
            WaitReason::AtLimit { limit } | WaitReason::RoomComing { limit } => Some(limit),
            WaitReason::GangShort { cause, .. } => cause.limit(),
            _ => None,
        }
    }

    /// The `kind` that it has in JSON.
    pub fn code(&self) -> String {
        serde_json::json!(self)["kind"].as_str().unwrap_or_default().to_owned()
    }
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
            Subject::Request { name } => write!(f, "ProvisioningRequest {name}")?,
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
            WaitReason::SchedulerDisagrees => f.write_str(
                "it stayed pending beside empty nodes that should fit, so it gets at most five nodes a day; \
                 see the pod's events for the cause, and delete the pod to try again at once",
            ),
            WaitReason::NoPoolFits { causes } if causes.is_empty() => f.write_str("the spec has no group"),
            WaitReason::NoPoolFits { causes } => write!(f, "no pool fits ({})", causes.join("; ")),
            WaitReason::Neighbours { rule } => write!(f, "{rule} rules out every new node"),
            WaitReason::Withheld { by } => write!(f, "it is held back by {by}, which no node would change"),
            WaitReason::RoomComing { limit } => write!(f, "{limit}, and other nodes are making way"),
            WaitReason::GangShort { gang, cause } => write!(f, "no zone can hold all of the gang {gang}: {cause}"),
            WaitReason::GangMembersMissing { gang, pods, size, until } => {
                write!(f, "only {pods} of the {size} pods of the gang {gang} are there, and it waits for the rest")?;
                until.map_or(Ok(()), |until| write!(f, " until {until}"))
            }
            WaitReason::GangResting { gang, until } => {
                write!(f, "the gang {gang} gave up its nodes, and tries again at {until}")
            }
            WaitReason::Booked { until } => write!(f, "its room is held until its pods are bound, or until {until}"),
            WaitReason::NoPodTemplate { name } => write!(f, "the PodTemplate {name} does not exist"),
            WaitReason::CapacityNotFound => f.write_str(
                "the Ready nodes have no room for it, and the class check-capacity launches none; \
                 best-effort-atomic-scale-up.autoscaling.x-k8s.io does",
            ),
            WaitReason::Halted { group, until } => {
                write!(
                    f,
                    "new nodes of group {group} never become usable, so none is launched until {until}; check the device plugin and the nodes' logs"
                )
            }
            WaitReason::TrialNode { group } => write!(f, "group {group} was halted, and tries one node first"),
            WaitReason::OnDemandStopped { alarm } => write!(f, "the alarm {alarm} stops On-Demand growth"),
            WaitReason::Avoided { by } => write!(f, "every pool that fits is ruled out, as Spotfall is to {by}"),
            WaitReason::Probation { pool, until } => {
                write!(f, "it returns to Spot if its replacement ({pool}) lasts until {until}")
            }
            WaitReason::Covered => f.write_str("AWS says that it is at risk, so room is held for its pods"),
            WaitReason::Uncovered { blocker } => {
                write!(f, "AWS says that it is at risk, and it has no cover: {blocker}")
            }
            WaitReason::Yielding { to } => {
                write!(f, "it takes no new pods, and makes way for group {to} when its own end")
            }
            WaitReason::RayHeadOnSpot => f.write_str(
                "a Ray head is on Spot, and a notice would end its whole Ray cluster; select capacity-class=on_demand",
            ),
            WaitReason::Broken { problem, wait } => write!(f, "{problem}: {wait}"),
            WaitReason::AutoMode => {
                f.write_str("EKS Auto Mode serves it; to have Spotfall do so, select a group's label")
            }
            WaitReason::ReservationNotStarted { reservation, starts_at } => {
                write!(f, "{reservation} starts at {starts_at}")
            }
            WaitReason::ReservationFull { reservation } => write!(f, "{reservation} is full"),
            WaitReason::ReservationEnding { reservation } => write!(f, "{reservation} is at its end"),
            WaitReason::SpotTooDear { pool, price, ceiling } => {
                write!(f, "Spot ({pool}) costs up to {price}, and max_spot_price is {ceiling}")
            }
            WaitReason::NoSpotForSpare => f.write_str(
                "Spot does not pay or is too small for its pods, and spare_fallback is false, so no spare is bought",
            ),
            WaitReason::PoolsNotReady => f.write_str("the pools that fit are still being created"),
            WaitReason::PoolShrinking => {
                f.write_str("the pool that fits is being resized, and can grow once that shows")
            }
            WaitReason::AtLimit { limit } => limit.fmt(f),
            WaitReason::NoCapacity { pool, trouble, retry_at } => {
                write!(f, "{trouble} ({pool}); the next try is at {retry_at}")
            }
            WaitReason::FallbackDelayed { until } => {
                write!(f, "Spot is out, and fallback_after holds On-Demand back until {until}")
            }
            WaitReason::Replacement => f.write_str("its replacement is on its way"),
            WaitReason::Draining { cause, pods_left } => {
                write!(f, "draining because {cause}, with {} left", counted(*pods_left, "pod"))
            }
            WaitReason::HandingOver { pods } => {
                write!(f, "it goes on serving until the replacements of {} are Ready", counted(*pods, "pod"))
            }
            WaitReason::Prefetching => f.write_str("its replacement is pulling prefetch_images"),
            WaitReason::VolumesAttached { volumes } => {
                write!(f, "it is drained, and waits for {} to be detached", counted(*volumes, "volume"))
            }
            WaitReason::CannotMove { wanted: DisruptionReason::Drifted, blocker: Blocker::WouldLoseWork { pod } } => {
                write!(
                    f,
                    "it has drifted, and stays for as long as {pod} runs, which is part of a job or a Ray cluster"
                )
            }
            WaitReason::CannotMove { wanted, blocker } => {
                let wanted = match wanted {
                    DisruptionReason::ReturnToSpot => "return to Spot",
                    DisruptionReason::PoolRetired => "leave its retired pool",
                    DisruptionReason::Maintenance => "leave before its maintenance",
                    DisruptionReason::BlockEnding => "leave before its Capacity Block ends",
                    DisruptionReason::FillReservation => "move to a reservation or a prepaid node",
                    DisruptionReason::OnDemandFloor => "move to On-Demand",
                    DisruptionReason::SpotTooDear => "leave Spot that costs more than max_spot_price",
                    DisruptionReason::Unusable => "be removed, though it is unusable",
                    DisruptionReason::Repair => "be replaced, though it is broken and cordoned",
                    DisruptionReason::Drifted => "be replaced, though it has drifted",
                    DisruptionReason::Expired => "be replaced, though it is older than expire_after",
                    DisruptionReason::Requested => "be replaced on request",
                    DisruptionReason::Underused => "be consolidated",
                    _ => "be removed",
                };
                write!(f, "cannot {wanted}: {blocker}")
            }
            WaitReason::OverLimit { limit } => write!(f, "above a limit and draining back: {limit}"),
            WaitReason::KubernetesUnknown => {
                f.write_str("Kubernetes is not answering, so nothing is removed and only lost nodes are replaced")
            }
        }
    }
}
