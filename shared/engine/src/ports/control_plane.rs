//! EKS and CloudFormation.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use spotfall_core::foundation::Foundation;
use spotfall_core::kubernetes::{Labels, Taint};
use spotfall_core::units::{CapacityType, PoolName};

use super::Endpoint;
use crate::{Outcome, Tags};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cluster {
    pub arn: String,
    pub status: String,
    pub tags: Tags,
    /// Absent until the control plane is up.
    pub endpoint: Option<Endpoint>,
    pub public_endpoint: bool,
    pub takes_access_entries: bool,
    pub ipv6: bool,
    pub vpc_id: String,
    pub subnets: Vec<String>,
}

/// What a role may do in Kubernetes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    ClusterAdmin,
    /// Whatever RBAC gives this group.
    Group(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum NodeGroupStatus {
    Creating,
    Active,
    Updating,
    Degraded,
    CreateFailed,
    Deleting,
    DeleteFailed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeGroup {
    pub name: PoolName,
    pub status: NodeGroupStatus,
    pub capacity_type: CapacityType,
    pub instance_types: Vec<String>,
    pub subnets: Vec<String>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub tags: Tags,
    pub scaling_group: Option<String>,
    pub health_issues: Vec<String>,
}

/// Always created with no nodes, so that a shortage cannot fail the creation.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewNodeGroup {
    pub name: PoolName,
    pub capacity_type: CapacityType,
    pub instance_types: Vec<String>,
    pub subnets: Vec<String>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub tags: Tags,
    pub ami_type: String,
    pub max_size: u32,
    pub node_role: String,
    pub launch_template: String,
}

#[async_trait(?Send)]
pub trait Eks {
    async fn cluster(&self, cluster: &str) -> Outcome<Option<Cluster>>;
    /// Does nothing if the role has this access already.
    async fn grant(&self, cluster: &str, role: &str, access: &Access, tags: &Tags) -> Outcome<()>;
    async fn node_groups(&self, cluster: &str, name_prefix: &str) -> Outcome<Vec<NodeGroup>>;
    async fn create_node_group(&self, cluster: &str, group: &NewNodeGroup) -> Outcome<()>;
    async fn relabel_node_group(
        &self,
        cluster: &str,
        group: &NodeGroup,
        labels: &Labels,
        taints: &[Taint],
    ) -> Outcome<()>;
    async fn delete_node_group(&self, cluster: &str, name: &PoolName) -> Outcome<()>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StackState {
    Busy,
    Ready,
    /// It never came up, and can only be deleted.
    CreateFailed(String),
    /// A person has to look at it.
    Stuck(String),
}

#[derive(Debug, Clone)]
pub struct Stack {
    pub state: StackState,
    pub tags: Tags,
    pub outputs: BTreeMap<String, String>,
}

#[async_trait(?Send)]
pub trait Stacks {
    async fn describe(&self, name: &str) -> Outcome<Option<Stack>>;
    async fn create(&self, foundation: &Foundation, tags: &Tags) -> Outcome<()>;
    async fn update(&self, foundation: &Foundation, tags: &Tags) -> Outcome<()>;
    async fn delete(&self, name: &str) -> Outcome<()>;
}
