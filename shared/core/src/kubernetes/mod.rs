//! The parts of a Kubernetes cluster that decisions depend on.

mod deployments;
mod devices;
mod neighbours;
mod requests;
mod resources;
mod scheduling;

use std::collections::BTreeMap;
use std::time::Duration;

pub use deployments::{Deployment, Deployments, Released, ResourceQuota};
pub use devices::{
    DeviceClaim, DeviceConstraint, DeviceKind, DeviceRequest, Devices, GPU_DRIVER, NewDevices, NodeDevices, SelectorsId,
};
pub use neighbours::{HOST_PORT_PREFIX, NeighbourRules, PodTerm, Spread};
pub use requests::{
    PodSet, ProvisioningRequest, RequestClass, RequestCondition, RequestConditionKind, RequestRef, RequestStatus,
};
pub use resources::{Resources, parse_quantity_millis};
pub use scheduling::{NodeTerms, Operator, Requirement, Requirements, Taint, TaintEffect, Toleration};

use crate::interruption::Interruption;
use crate::time::Timestamp;
use crate::units::InstanceId;

pub type Labels = BTreeMap<String, String>;

/// Cluster Autoscaler's default.
const LOWEST_PRIORITY_FOR_A_NODE: i32 = -10;

/// A complete listing. A partial one is never built: see `Snapshot::kubernetes`.
#[derive(Debug, Clone, Default)]
pub struct ClusterView {
    pub nodes: Vec<Node>,
    /// Every pod that has not finished.
    pub pods: Vec<Pod>,
    /// The pod that each DaemonSet would put on a new node, under the DaemonSet's name.
    pub daemon_sets: Vec<Pod>,
    pub budgets: Vec<DisruptionBudget>,
    /// Read only while some group has `hand_over`.
    pub deployments: Option<Deployments>,
    /// Empty unless resource claims were read.
    pub new_devices: NewDevices,
    pub requests: Vec<ProvisioningRequest>,
}

#[derive(Debug, Clone, Default)]
pub struct Node {
    pub name: String,
    pub instance: Option<InstanceId>,
    pub created_at: Timestamp,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub ready: bool,
    /// When it last turned Ready, while it is.
    pub ready_since: Option<Timestamp>,
    pub unschedulable: bool,
    pub cordoned_by_us: bool,
    /// CSI volumes that have yet to be detached from it.
    pub attached_volumes: u32,
    /// `None` unless ResourceSlices and claims were read.
    pub devices: Option<NodeDevices>,
    /// Those of the node monitoring agent's that are False.
    pub conditions: Vec<NodeCondition>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeCondition {
    /// Its type, such as `AcceleratedHardwareReady`.
    pub kind: String,
    pub reason: String,
    pub since: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Placement {
    /// Not yet tried by the scheduler.
    #[default]
    Undecided,
    /// It waits for something that no node would bring, such as a scheduling gate.
    Withheld(&'static str),
    /// The scheduler is preempting pods on this node to make room for it.
    Nominated(String),
    Unschedulable,
    Bound(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Owner {
    /// Nothing creates this pod again once it is evicted.
    #[default]
    Nobody,
    /// A DaemonSet or mirror pod, which lives and dies with its node.
    Node,
    /// The uid of the controller that keeps it running.
    Controller(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deletion {
    pub requested_at: Timestamp,
    pub grace_ends_at: Timestamp,
}

/// A multi-node job, whose pods are of no use without each other.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gang {
    /// With its namespace.
    pub name: String,
    /// Members that are bound may be enough to work with, as they are when a gang scheduler has bound them.
    pub works_in_part: bool,
    /// How many members its pods declare.
    pub size: Option<u32>,
    /// It starts once `size` members have a node, however many more there are.
    pub size_is_minimum: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub created_at: Timestamp,
    pub labels: Labels,
    pub owner: Owner,
    pub priority: i32,
    pub requirements: Requirements,
    pub placement: Placement,
    pub ready: bool,
    pub deletion: Option<Deletion>,
    /// The annotation or label that asks for this pod never to be moved by choice.
    pub protected_by: Option<&'static str>,
    /// It has opted in to restarts that save money, whatever else would spare it.
    pub restartable: bool,
    /// It belongs to a job, so a restart loses what it has done.
    pub runs_to_completion: bool,
    pub is_ray_head: bool,
    /// A restart ends its actors, and any training run that they are part of.
    pub is_ray_worker: bool,
    pub gang: Option<Gang>,
    pub bound_at: Option<Timestamp>,
    /// How long it took from being bound until Ready.
    pub start_up: Option<Duration>,
    /// From SIGTERM until it is killed.
    pub grace: Duration,
    /// The ProvisioningRequest, in its namespace, whose nodes it is to run on.
    pub consumes: Option<String>,
    /// The Deployment whose ReplicaSet made it.
    pub deployment: Option<String>,
    /// It is handing over to a replacement. `owner` is still its ReplicaSet.
    pub released: Option<Released>,
    /// It has a claim that only one node, or one pod, can mount.
    pub has_exclusive_volume: bool,
    /// What its annotations say of its node.
    pub interruption: Option<Interruption>,
}

impl Pod {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn matches(&self, selector: &[Requirement]) -> bool {
        selector.iter().all(|requirement| requirement.accepts(self.labels.get(&requirement.key).map(String::as_str)))
    }

    /// Its Deployment's namespace and name.
    pub fn deployment_key(&self) -> Option<(&str, &str)> {
        Some((&self.namespace, self.deployment.as_deref()?))
    }

    pub fn gang_name(&self) -> Option<&str> {
        self.gang.as_ref().map(|gang| gang.name.as_str())
    }

    pub fn uses_gpus(&self) -> bool {
        self.requirements.requests.has_accelerators()
            || self.requirements.claims.iter().any(|claim| !claim.requests.is_empty())
    }

    /// The planner cannot tell where else it would run.
    pub fn has_unknown_claims(&self) -> bool {
        self.requirements.claims.iter().any(|claim| claim.unknown.is_some())
    }

    /// It is there to use room that others leave, so no node is bought for it.
    pub fn is_expendable(&self) -> bool {
        self.priority < LOWEST_PRIORITY_FOR_A_NODE
    }

    pub fn controller(&self) -> Option<&str> {
        match &self.owner {
            Owner::Controller(uid) => Some(uid),
            Owner::Nobody | Owner::Node => None,
        }
    }

    /// Whether a drain has to wait for this pod.
    pub fn holds_node(&self, now: Timestamp) -> bool {
        // A dead kubelet or a stuck finalizer leaves the object behind long after the processes are gone.
        let overstayed = self.deletion.is_some_and(|deletion| now.since(deletion.grace_ends_at).as_secs() >= 60);
        self.owner != Owner::Node && !overstayed
    }
}

#[derive(Debug, Clone, Default)]
pub struct DisruptionBudget {
    pub namespace: String,
    pub name: String,
    pub selector: Vec<Requirement>,
    pub disruptions_allowed: u32,
}

impl DisruptionBudget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.namespace && pod.matches(&self.selector)
    }
}
