//! The parts of a Kubernetes cluster that decisions depend on.

mod resources;
mod scheduling;

use std::collections::BTreeMap;

pub use resources::{Resources, parse_quantity_millis};
pub use scheduling::{Operator, Requirement, Requirements, Taint, TaintEffect, Toleration};

use crate::time::Timestamp;
use crate::units::InstanceId;

pub type Labels = BTreeMap<String, String>;

/// A complete listing. A partial one is never built: see `Snapshot::kubernetes`.
#[derive(Debug, Clone, Default)]
pub struct ClusterView {
    pub nodes: Vec<Node>,
    /// Every pod that has not finished.
    pub pods: Vec<Pod>,
    /// What each DaemonSet will ask of a new node.
    pub daemon_sets: Vec<Requirements>,
    pub budgets: Vec<DisruptionBudget>,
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
    pub unschedulable: bool,
    pub cordoned_by_us: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Placement {
    /// Not yet tried by the scheduler, gated, or about to preempt another pod. None of these is demand.
    #[default]
    Undecided,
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
    /// It claims a volume, which may tie it to its zone.
    pub claims_volume: bool,
    /// It has pod affinity, a hard spread constraint or a host port, none of which the planner models.
    pub depends_on_neighbours: bool,
}

impl Pod {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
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
        self.namespace == pod.namespace
            && self
                .selector
                .iter()
                .all(|requirement| requirement.accepts(pod.labels.get(&requirement.key).map(String::as_str)))
    }
}
