//! `spotfall validate`

use std::path::PathBuf;

use serde_json::json;
use spotfall_core::spec::{self, Verdict};
use spotfall_core::units::{count, counted};

use crate::{Report, document};

#[derive(clap::Args)]
pub struct Arguments {
    /// A YAML, JSON or .tfvars file
    spec: PathBuf,
}

pub fn run(arguments: &Arguments) -> Report {
    let verdict = match document::read(&arguments.spec) {
        Ok(document) => spec::parse(&document),
        Err(refusal) => Verdict::refused("", refusal.to_string()),
    };
    let errors = verdict.errors.iter().map(|error| format!("error: {error}"));
    let mut lines: Vec<_> =
        errors.chain(verdict.warnings.iter().map(|warning| format!("warning: {warning}"))).collect();
    lines.push(match &verdict.spec {
        Some(spec) => format!(
            "Accepted: {}, with {} under a cap of {}.",
            spec.cluster_name,
            counted(count(&spec.gpu_worker_groups), "GPU group"),
            spec.gpu_policy_max_total
        ),
        None => format!("Refused, with {}.", counted(count(&verdict.errors), "error")),
    });
    Report { text: lines.join("\n"), succeeded: verdict.spec.is_some(), json: json!(verdict) }
}
