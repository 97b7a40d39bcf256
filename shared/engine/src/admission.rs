//! Accepts or refuses what is in the specs table now.
//!
//! A stream record only says which row to look at, so records that come late or twice cannot roll a spec back.

use serde_json::Value;
use spotfall_core::spec::{self, Lifecycle, Spec, Verdict};

use crate::ports::Specs;
use crate::status::{self, SpecState, SpecStatus};
use crate::store::{ACCEPTED, Accepted, Store};
use crate::{Context, Deployment, Outcome};

/// Returns the spec in force.
pub(crate) async fn admit(context: Context<'_>, specs: &dyn Specs, store: Store<'_>) -> Outcome<Option<Spec>> {
    // Read before the row: if anyone accepts a newer row in between, the write below fails.
    let mut accepted = store.read::<Accepted>(ACCEPTED).await?;
    let report = match specs.read(store.cluster).await?.map(|row| judge(&row, store.cluster, context.deployment)) {
        Some(Verdict { spec: Some(spec), errors, warnings }) => {
            store.replace(ACCEPTED, &mut accepted, Some(Accepted { spec })).await?;
            SpecStatus { state: SpecState::Accepted, errors, warnings }
        }
        Some(Verdict { spec: None, errors, warnings }) => {
            tracing::warn!(cluster = store.cluster, ?errors, "the spec is refused");
            SpecStatus { state: SpecState::Refused, errors, warnings }
        }
        None => {
            let paused = accepted
                .value
                .clone()
                .map(|last| Accepted { spec: Spec { lifecycle: Lifecycle::Paused, ..last.spec } });
            store.replace(ACCEPTED, &mut accepted, paused).await?;
            SpecStatus { state: SpecState::Deleted, errors: Vec::new(), warnings: Vec::new() }
        }
    };
    status::update(store, context.clock.now(), |status| status.spec = Some(report.clone())).await?;
    Ok(accepted.value.map(|accepted| accepted.spec))
}

fn judge(row: &Value, key: &str, deployment: &Deployment) -> Verdict {
    let verdict = spec::parse(row);
    match &verdict.spec {
        Some(spec) if spec.cluster_name != key => {
            Verdict::refused("cluster_name", format!("{key:?} has spaces around it"))
        }
        Some(Spec { region: Some(region), .. }) if *region != deployment.region => {
            Verdict::refused("region", format!("is {region}, but this deployment serves {}", deployment.region))
        }
        _ => verdict,
    }
}
