//! Why a provisioning run stopped short, and what a person can do about it.

use std::time::Duration;

use spotfall_core::layout::LayoutError;
use spotfall_core::names::MANAGED_BY_TAG;
use spotfall_core::time::minutes;
use spotfall_core::units::PoolName;

use super::POLL;
use crate::status::Phase;
use crate::{Fault, FaultKind};

#[derive(Debug, Clone, thiserror::Error)]
pub enum Halt {
    #[error("lifecycle is not active, so nothing is changed")]
    NotActive,
    #[error("this release does not create clusters; set create_cluster to false to adopt one that exists")]
    CreationUnsupported,
    #[error("there is no EKS cluster of this name in {region}")]
    NoCluster { region: String },
    #[error(
        "the cluster's owner has not agreed to its adoption; they can run: aws eks tag-resource --resource-arn {arn} --tags {MANAGED_BY_TAG}={deployment}"
    )]
    NotTagged { arn: String, deployment: String },
    #[error(
        "the cluster does not take access entries; run: aws eks update-cluster-config --name {cluster} --access-config authenticationMode=API_AND_CONFIG_MAP"
    )]
    NoAccessEntries { cluster: String },
    #[error("the cluster uses IPv6, and the node role that this release creates serves IPv4 alone")]
    Ipv6,
    #[error("the cluster is {status}")]
    ClusterNotUp { status: String },
    #[error("{field}: {id} is not in the cluster's VPC, {vpc_id}")]
    WrongNetwork { field: &'static str, id: String, vpc_id: String },
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error("waiting for the CloudFormation stack {stack}")]
    FoundationBusy { stack: String },
    #[error("the CloudFormation stack {stack} is {cause}; its events say why")]
    FoundationFailed { stack: String, cause: String },
    #[error("{what} exists, but is not tagged as this deployment's; remove it or rename the group")]
    NameTaken { what: String },
    #[error("waiting for the access entry to take effect ({0})")]
    AccessPending(Fault),
    #[error("the API server does not answer ({fault}); {advice}")]
    KubernetesUnreachable { fault: Fault, advice: &'static str },
    #[error("waiting for {count} node groups to be created or changed")]
    PoolsBusy { count: usize },
    #[error("waiting for {count} retired node groups to empty")]
    PoolsRetiring { count: usize },
    #[error("the node group {pool} failed and will be built again ({issues})")]
    PoolFailed { pool: PoolName, issues: String },
    #[error(
        "the spec needs {needed} node groups, and EKS refused one ({fault}); raise the quota, or name fewer zones or instance sizes"
    )]
    NodeGroupQuota { needed: usize, fault: Fault },
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl Halt {
    pub(super) fn of_kubernetes(fault: Fault, public_endpoint: bool) -> Halt {
        let advice = if public_endpoint {
            "check that its public access CIDRs admit the functions"
        } else {
            "its endpoint is private, so deploy with SubnetIds and SecurityGroupIds that can reach it on port 443"
        };
        match fault.kind {
            FaultKind::Denied => Halt::AccessPending(fault),
            FaultKind::Unknown => Halt::KubernetesUnreachable { fault, advice },
            _ => Halt::Fault(fault),
        }
    }

    /// The `reason` in status. Scripts may rely on it.
    pub fn code(&self) -> &'static str {
        match self {
            Halt::NotActive => "not_active",
            Halt::CreationUnsupported => "creation_unsupported",
            Halt::NoCluster { .. } => "no_cluster",
            Halt::NotTagged { .. } => "not_tagged",
            Halt::NoAccessEntries { .. } => "no_access_entries",
            Halt::Ipv6 => "ipv6_unsupported",
            Halt::ClusterNotUp { .. } => "cluster_not_up",
            Halt::WrongNetwork { .. } => "wrong_network",
            Halt::Layout(_) => "no_zone",
            Halt::FoundationBusy { .. } => "foundation_busy",
            Halt::FoundationFailed { .. } => "foundation_failed",
            Halt::NameTaken { .. } => "name_taken",
            Halt::AccessPending(_) => "access_pending",
            Halt::KubernetesUnreachable { .. } => "kubernetes_unreachable",
            Halt::PoolsBusy { .. } => "pools_busy",
            Halt::PoolsRetiring { .. } => "pools_retiring",
            Halt::PoolFailed { .. } => "pool_failed",
            Halt::NodeGroupQuota { .. } => "node_group_quota",
            Halt::Fault(_) => "call_failed",
        }
    }

    pub(super) fn phase(&self) -> Phase {
        match self {
            Halt::NotActive => Phase::Paused,
            Halt::FoundationBusy { .. }
            | Halt::AccessPending(_)
            | Halt::PoolsBusy { .. }
            | Halt::PoolsRetiring { .. }
            | Halt::ClusterNotUp { .. } => Phase::InProgress,
            Halt::Fault(fault) if fault.is_transient() => Phase::InProgress,
            _ => Phase::Blocked,
        }
    }

    /// `None` leaves the next try to the sweep.
    pub(super) fn retry_after(&self) -> Option<Duration> {
        match self {
            Halt::NotActive | Halt::CreationUnsupported | Halt::Ipv6 | Halt::FoundationFailed { .. } => None,
            Halt::PoolsRetiring { .. } | Halt::ClusterNotUp { .. } => Some(minutes(1)),
            _ if self.phase() == Phase::InProgress => Some(POLL),
            // Someone is probably following the status message, and waiting to see it clear.
            _ => Some(minutes(1)),
        }
    }
}
