//! From a document, however it was stored, to a verdict.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use super::fields::{Fields, Findings, choice, flag, text, text_like, whole};
use super::groups::{GroupReader, at_most};
use super::{Finding, InterruptionHandling, Lifecycle, PolicyMode, Spec, cluster, policy, syntax};
use crate::names::is_cluster_name;
use crate::units::GpuCount;

/// AWS allows 50 on a resource, and Spotfall and EKS add their own.
const MAX_TAGS: usize = 30;
const MAX_SUBNETS: usize = 30;
const MAX_SPEC_BYTES: usize = 64 * 1024;

#[derive(Debug, Clone, Serialize)]
pub struct Verdict {
    pub errors: Vec<Finding>,
    pub warnings: Vec<Finding>,
    /// Present exactly when there are no errors.
    pub spec: Option<Spec>,
}

impl Verdict {
    pub fn refused(path: &str, message: String) -> Verdict {
        Verdict { errors: vec![Finding { path: path.to_owned(), message }], warnings: Vec::new(), spec: None }
    }
}

pub fn parse(document: &Value) -> Verdict {
    let bytes = document.to_string().len();
    if bytes > MAX_SPEC_BYTES {
        return Verdict::refused("", format!("the spec is {bytes} bytes as JSON; the limit is {MAX_SPEC_BYTES}"));
    }
    let findings = Findings::default();
    let spec = Fields::open(document, "", &findings, read);
    if let Some(spec) = spec.as_ref().filter(|_| findings.errors.borrow().is_empty()) {
        policy::review(spec, &findings);
    }
    let errors = findings.errors.into_inner();
    Verdict { spec: spec.filter(|_| errors.is_empty()), errors, warnings: findings.warnings.into_inner() }
}

fn read(fields: &Fields) -> Spec {
    const LIFECYCLES: [(&str, Lifecycle); 4] = [
        ("active", Lifecycle::Active),
        ("observe", Lifecycle::Observe),
        ("paused", Lifecycle::Paused),
        ("destroy", Lifecycle::Destroy),
    ];
    const MODES: [(&str, PolicyMode); 2] = [("runtime", PolicyMode::Runtime), ("strict", PolicyMode::Strict)];
    const HANDLINGS: [(&str, InterruptionHandling); 2] =
        [("shared", InterruptionHandling::Shared), ("exclusive", InterruptionHandling::Exclusive)];
    const ENVIRONMENTS: [(&str, &str); 3] = [("dev", "dev"), ("staging", "staging"), ("production", "production")];

    let gpus = |key, default| GpuCount(fields.get(key, whole(0, 100_000)).unwrap_or(default));
    let tag_value = |key| {
        fields
            .get(key, text_like("text that fits in an AWS tag", syntax::is_tag_text))
            .filter(|value| !value.is_empty())
    };
    let create_cluster = fields.get("create_cluster", flag).unwrap_or(true);
    let enable_gpu_nodes = fields.get("enable_gpu_nodes", flag).unwrap_or(true);
    let blocked = fields.list("blocked_instance_types", text).unwrap_or_default();
    let groups = GroupReader { blocked: &blocked };
    // Passing over a spending limit with a warning would cost real money.
    if fields.has("max_hourly_cost") {
        fields
            .error("max_hourly_cost", "is not enforced by this release; limit spending with the GPU caps and max_size");
    }

    let spec = Spec {
        cluster_name: fields
            .get(
                "cluster_name",
                text_like("up to 100 letters, digits, '-' or '_', starting with a letter or digit", is_cluster_name),
            )
            .unwrap_or_else(|| "ray-ml-cluster".to_owned()),
        create_cluster,
        lifecycle: fields.get("lifecycle", choice(&LIFECYCLES)).unwrap_or(Lifecycle::Active),
        region: fields.get("region", text_like("a Region such as us-east-1", syntax::is_place)),
        vpc_id: fields.get("vpc_id", text_like("a VPC id such as vpc-0a1b2c3d", |id| syntax::is_id("vpc-", id))),
        worker_node_subnet_ids: fields.list("worker_node_subnet_ids", syntax::subnet_id).unwrap_or_default(),
        gpu_policy_max_per_group: gpus("gpu_policy_max_per_group", 8),
        gpu_policy_max_total: gpus("gpu_policy_max_total", 24),
        gpu_policy_mode: fields.get("gpu_policy_mode", choice(&MODES)).unwrap_or(PolicyMode::Runtime),
        gpu_policy_surge: gpus("gpu_policy_surge", 0),
        interruption_handling: fields
            .get("interruption_handling", choice(&HANDLINGS))
            .unwrap_or(InterruptionHandling::Shared),
        pod_watch: fields.get("pod_watch", flag).unwrap_or(false),
        enable_gpu_nodes,
        gpu_worker_groups: groups.gpu_groups(fields, enable_gpu_nodes),
        cpu_nodes: groups.cpu_nodes(fields, create_cluster),
        environment: fields.get("environment", choice(&ENVIRONMENTS)).unwrap_or("production").to_owned(),
        commit_sha: tag_value("commit_sha"),
        repo_name: tag_value("repo_name"),
        tags: fields.string_map("tags", syntax::tag),
        cluster: cluster::read(fields),
        blocked_instance_types: blocked,
    };
    let mut folded = BTreeSet::new();
    for key in spec.tags.keys().filter(|key| !folded.insert(key.to_lowercase())) {
        fields.error(&format!("tags.{key}"), "differs from another tag only in case, which IAM refuses");
    }
    at_most(fields, "tags", spec.tags.len(), MAX_TAGS);
    at_most(fields, "worker_node_subnet_ids", spec.worker_node_subnet_ids.len(), MAX_SUBNETS);
    spec
}
