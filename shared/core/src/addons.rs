//! Which EKS add-ons a created cluster gets.

use std::collections::BTreeMap;

use serde_json::json;

use crate::spec::{Addon, Spec};

pub const EBS_DRIVER: &str = "aws-ebs-csi-driver";
pub const EBS_SERVICE_ACCOUNT: &str = "ebs-csi-controller-sa";
/// No node becomes Ready without these. Every other add-on stays degraded until there are nodes.
const BEFORE_NODES: [&str; 3] = ["vpc-cni", "kube-proxy", "eks-pod-identity-agent"];

pub fn comes_before_nodes(name: &str) -> bool {
    BEFORE_NODES.contains(&name)
}

/// The spec's add-ons, over those that no cluster can do without.
pub fn wanted(spec: &Spec) -> BTreeMap<String, Addon> {
    let values = |name: &str| match name {
        "coredns" => Some(json!({ "replicaCount": 4 }).to_string()),
        "vpc-cni" => {
            Some(json!({ "env": { "ENABLE_PREFIX_DELEGATION": "true", "WARM_PREFIX_TARGET": "1" } }).to_string())
        }
        _ => None,
    };
    let always =
        BEFORE_NODES.into_iter().chain(["coredns"]).chain(spec.cluster.enable_ebs_csi_driver.then_some(EBS_DRIVER));
    let defaults =
        always.map(|name| (name.to_owned(), Addon { configuration_values: values(name), ..Addon::default() }));
    defaults.chain(spec.cluster.eks_addons.clone().into_iter().flatten()).collect()
}

/// Orders versions such as `v1.19.2-eksbuild.10`.
pub fn is_older(version: &str, than: &str) -> bool {
    let numbers = |text: &str| {
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect::<Vec<u64>>()
    };
    numbers(version) < numbers(than)
}
