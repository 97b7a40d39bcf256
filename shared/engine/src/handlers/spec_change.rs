//! The specs table's stream.

use std::collections::BTreeSet;

use aws_lambda_events::streams::{DynamoDbBatchItemFailure, DynamoDbEventResponse};
use futures::future::LocalBoxFuture;
use serde_json::Value;

use super::{dead_letter, pass_over, wake};
use crate::admission::admit;
use crate::events::{self, Event};
use crate::ports::{Ec2, Queue, Specs, Table};
use crate::store::Store;
use crate::{Context, FaultKind, Outcome};

pub struct SpecChange<'a> {
    pub context: Context<'a>,
    pub specs: &'a dyn Specs,
    pub table: &'a dyn Table,
    pub ec2: &'a dyn Ec2,
}

impl SpecChange<'_> {
    /// Boxed, or every crate that awaits it would compile the reading of specs again.
    pub fn handle<'s>(&'s self, batch: &'s Value) -> LocalBoxFuture<'s, DynamoDbEventResponse> {
        Box::pin(self.serve(batch))
    }

    async fn serve(&self, batch: &Value) -> DynamoDbEventResponse {
        let mut response = DynamoDbEventResponse::default();
        let mut seen = BTreeSet::new();
        for record in events::parse(batch) {
            let outcome = match &record.event {
                Event::SpecChange { cluster } if seen.insert(cluster.clone()) => {
                    match self.admit_and_wake(cluster).await {
                        // Retries would hold up every other cluster's changes in the shard.
                        Err(fault) if fault.kind == FaultKind::Invalid => {
                            dead_letter(self.context, record.raw, &fault.to_string()).await
                        }
                        other => other,
                    }
                }
                Event::Malformed { cause } => dead_letter(self.context, record.raw, cause).await,
                other => {
                    pass_over(other);
                    continue;
                }
            };
            if let Err(fault) = outcome {
                tracing::error!(%fault, subject = record.event.subject(), "the record will be retried");
                let mut failure = DynamoDbBatchItemFailure::default();
                failure.item_identifier = record.id;
                response.batch_item_failures.push(failure);
            }
        }
        response
    }

    async fn admit_and_wake(&self, cluster: &str) -> Outcome<()> {
        if admit(self.context, self.specs, self.ec2, Store { table: self.table, cluster }).await?.is_some() {
            futures::try_join!(
                wake(self.context, Queue::Provision, cluster),
                wake(self.context, Queue::Reconcile, cluster)
            )?;
        }
        Ok(())
    }
}
