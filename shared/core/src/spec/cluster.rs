//! Settings of the control plane. They matter only to a cluster that Spotfall creates.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::{Fields, Reading, choice, flag, text, text_like, whole};
use super::syntax;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterSettings {
    pub control_plane_subnet_ids: Vec<String>,
    pub kubernetes_version: Option<String>,
    pub cluster_endpoint_public_access: bool,
    pub kms_key_arn: Option<String>,
    pub enable_cloudwatch_logs: bool,
    pub log_retention_days: u32,
    pub eks_addons: Option<BTreeMap<String, Addon>>,
    pub enable_ebs_csi_driver: bool,
    pub enable_oidc_thumbprint_management: bool,
    pub enable_cluster_autoscaler: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Addon {
    pub configuration_values: Option<String>,
    pub resolve_conflicts_on_create: Option<String>,
    pub resolve_conflicts_on_update: Option<String>,
}

pub(super) fn read(fields: &Fields) -> ClusterSettings {
    ClusterSettings {
        control_plane_subnet_ids: fields.list("control_plane_subnet_ids", syntax::subnet_id).unwrap_or_default(),
        kubernetes_version: fields.get("kubernetes_version", version),
        cluster_endpoint_public_access: fields.get("cluster_endpoint_public_access", flag).unwrap_or(false),
        kms_key_arn: fields
            .get("kms_key_arn", text_like("the ARN of a KMS key", |arn| arn.is_empty() || arn.starts_with("arn:")))
            .filter(|arn| !arn.is_empty()),
        enable_cloudwatch_logs: fields.get("enable_cloudwatch_logs", flag).unwrap_or(true),
        log_retention_days: fields.get("log_retention_days", whole(0, 3653)).unwrap_or(365),
        eks_addons: fields
            .entries("eks_addons", |_, addon, path| Fields::open(addon, path, fields.findings, read_addon)),
        enable_ebs_csi_driver: fields.get("enable_ebs_csi_driver", flag).unwrap_or(true),
        enable_oidc_thumbprint_management: fields.get("enable_oidc_thumbprint_management", flag).unwrap_or(false),
        enable_cluster_autoscaler: fields.get("enable_cluster_autoscaler", flag).unwrap_or(true),
    }
}

fn read_addon(fields: &Fields) -> Addon {
    const RESOLUTIONS: [(&str, &str); 3] = [("NONE", "NONE"), ("OVERWRITE", "OVERWRITE"), ("PRESERVE", "PRESERVE")];
    let resolution = |key| fields.get(key, choice(&RESOLUTIONS)).map(str::to_owned);
    Addon {
        configuration_values: fields
            .get("configuration_values", |value| if value.is_object() { Ok(value.to_string()) } else { text(value) }),
        resolve_conflicts_on_create: resolution("resolve_conflicts_on_create"),
        resolve_conflicts_on_update: resolution("resolve_conflicts_on_update"),
    }
}

fn version(value: &Value) -> Reading<String> {
    let is_version =
        |text: &str| text.strip_prefix("1.").is_some_and(|minor| minor.len() == 2 && minor.parse::<u8>().is_ok());
    match value {
        Value::Number(number) if is_version(&number.to_string()) => Ok(number.to_string()),
        other => text_like("a version such as \"1.34\"", is_version)(other),
    }
}
