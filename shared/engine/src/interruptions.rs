//! Tells pods, and then EventBridge, what AWS has said of their node.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;
use spotfall_core::time::seconds;

use crate::ports::{Clock, Kubernetes};
use crate::round::Annotation;
use crate::telemetry::Outgoing;
use crate::{Context, Outcome};

/// The most that a node's evictions wait for its pods' annotations.
const PATIENCE: Duration = seconds(1);
/// Ten events must fit one call, whatever their pods are named.
const MAX_PODS_IN_AN_EVENT: usize = 50;

pub(crate) async fn annotate(kubernetes: &dyn Kubernetes, clock: &dyn Clock, annotation: &Annotation) -> Outcome<()> {
    let patches = join_all(annotation.pods.iter().map(|pod| kubernetes.annotate(pod, annotation.interruption)));
    let operation = format!("annotate the pods of {}", annotation.node);
    clock.within(PATIENCE, &operation, async { patches.await.into_iter().collect() }).await
}

/// Leaves out those that the pass has already, as a later round may try an annotation again.
pub(crate) fn add_events(outgoing: &mut Vec<Outgoing>, annotations: &[Annotation], context: Context, cluster: &str) {
    for Annotation { node, instance, interruption, pods } in annotations {
        let Some(interruption) = interruption else { continue };
        let listed = pods.iter().take(MAX_PODS_IN_AN_EVENT);
        let detail = json!({
            "deployment": context.deployment.name,
            "cluster": cluster,
            "pass": context.invocation,
            "interruption": {
                "kind": interruption.kind(),
                "deadline": interruption.deadline(),
                "instance": instance,
                "node": node,
                "pods": Vec::from_iter(listed.map(|pod| json!({ "namespace": pod.namespace, "name": pod.name }))),
                "omitted": pods.len().saturating_sub(MAX_PODS_IN_AN_EVENT),
            },
        });
        let event = Outgoing { detail_type: "Pod Interruption", detail };
        if !outgoing.contains(&event) {
            outgoing.push(event);
        }
    }
}
