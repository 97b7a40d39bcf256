//! EC2, Auto Scaling and Health events. Their rules match the whole account, so ownership is looked up.
//!
//! They come in batches from a queue. EC2 throttles the whole account's look-ups together, so a batch makes one.

use std::collections::{BTreeMap, BTreeSet};

use aws_lambda_events::sqs::SqsBatchResponse;
use futures::future::join_all;
use serde_json::Value;
use spotfall_core::notice::{Advice, Notice};
use spotfall_core::time::Timestamp;
use spotfall_launch::node_groups::ScalingGroup;

use super::{dead_letter, pass_over, wake};
use crate::events::{self, Event, Record};
use crate::ports::{AutoScaling, Ec2, Queue, RunningInstance, Table};
use crate::store::Store;
use crate::{Context, Fault, Outcome};

pub struct Interruption<'a> {
    pub context: Context<'a>,
    pub table: &'a dyn Table,
    pub ec2: &'a dyn Ec2,
    pub auto_scaling: &'a dyn AutoScaling,
}

/// What a batch is about.
struct Subjects {
    instances: Outcome<Vec<RunningInstance>>,
    groups: Outcome<Vec<ScalingGroup>>,
}

impl Interruption<'_> {
    /// Names the messages to deliver again. An event that came with no queue has no name, so its fault is returned.
    pub async fn handle(&self, payload: &Value) -> Outcome<SqsBatchResponse> {
        let records = events::parse(payload);
        let subjects = self.look_up(&records).await;
        // A pass takes longer to start than a notice to be stored, so this one finds it. The wake-up below makes sure.
        let early = self.noticed_clusters(&records, &subjects).into_iter();
        let early = join_all(early.map(|name| wake(self.context, Queue::Reconcile, name)));
        let (taken, _) = futures::join!(join_all(records.iter().map(|record| self.take(record, &subjects))), early);
        let clusters: BTreeSet<_> = taken.iter().flatten().flatten().copied().collect();
        let wakes = clusters.into_iter().map(async |name| (name, wake(self.context, Queue::Reconcile, name).await));
        let woken = BTreeMap::from_iter(join_all(wakes).await);

        let mut failed = BTreeSet::new();
        for (record, cluster) in records.iter().zip(taken) {
            let outcome = cluster.and_then(|name| name.and_then(|name| woken.get(name).cloned()).unwrap_or(Ok(())));
            if let Err(fault) = outcome {
                tracing::warn!(%fault, kind = record.event.kind(), subject = record.event.subject(), "an event failed");
                failed.insert(record.id.clone().ok_or(fault)?);
            }
        }
        let mut response = SqsBatchResponse::default();
        failed.into_iter().for_each(|id| response.add_failure(id));
        Ok(response)
    }

    fn noticed_clusters<'s>(&self, records: &[Record<'_>], subjects: &'s Subjects) -> BTreeSet<&'s str> {
        let has_a_notice = |found: &&RunningInstance| {
            records
                .iter()
                .any(|each| matches!(&each.event, Event::SpotNotice { instance, .. } if *instance == found.id))
        };
        let noticed = subjects.instances.iter().flatten().filter(has_a_notice);
        noticed.filter_map(|found| self.context.deployment.cluster_of(&found.tags)).collect()
    }

    async fn look_up(&self, records: &[Record<'_>]) -> Subjects {
        let ids = Vec::from_iter(BTreeSet::from_iter(records.iter().filter_map(|each| each.event.instance().cloned())));
        let group_of = |record: &Record| match &record.event {
            Event::LaunchFailure { scaling_group } => Some(scaling_group.clone()),
            _ => None,
        };
        let names = Vec::from_iter(BTreeSet::from_iter(records.iter().filter_map(group_of)));
        let (instances, groups) = futures::join!(
            async { if ids.is_empty() { Ok(Vec::new()) } else { self.ec2.instances(&ids).await } },
            async { if names.is_empty() { Ok(Vec::new()) } else { self.auto_scaling.groups(&names).await } }
        );
        Subjects { instances, groups }
    }

    /// Stores what cannot be read again, and returns the cluster to wake.
    async fn take<'s>(&self, record: &Record<'_>, subjects: &'s Subjects) -> Outcome<Option<&'s str>> {
        let (event, deployment) = (&record.event, self.context.deployment);
        let cluster = match (event, event.instance()) {
            (Event::Malformed { cause }, _) => {
                return dead_letter(self.context, record.raw, cause).await.map(|()| None);
            }
            (Event::LaunchFailure { scaling_group }, _) => {
                let groups = subjects.groups.as_ref().map_err(Fault::clone)?;
                let found = groups.iter().find(|group| group.name == *scaling_group);
                found.and_then(|group| deployment.cluster_of(&group.tags))
            }
            (_, Some(id)) => {
                // EC2 reads `*` and `?` in a filter as wildcards.
                let found = subjects.instances.as_ref().map_err(Fault::clone)?.iter().find(|found| found.id == *id);
                let ours = found.and_then(|found| Some((found, deployment.cluster_of(&found.tags)?)));
                if let Some((instance, cluster)) = ours {
                    self.store(Store { table: self.table, cluster }, instance, event).await?;
                }
                ours.map(|(_, cluster)| cluster)
            }
            (_, None) => None,
        };
        if cluster.is_none() {
            pass_over(event);
        }
        Ok(cluster)
    }

    async fn store(&self, store: Store<'_>, instance: &RunningInstance, event: &Event) -> Outcome<()> {
        let now = self.context.clock.now();
        match *event {
            Event::SpotNotice { issued_at, .. } => store_notice(store, instance, issued_at, now).await,
            Event::RebalanceRecommendation { issued_at, .. } => {
                let since = issued_at.unwrap_or(now).min(now);
                store.set_advice(&instance.id, "risk", Some(Advice::AtRisk { since }), since).await
            }
            Event::ScheduledMaintenance { starts_at, issued_at, .. } => {
                let advice = starts_at.map(|starts_at| Advice::Maintenance { starts_at });
                store.set_advice(&instance.id, "maintenance", advice, issued_at.unwrap_or(now).min(now)).await
            }
            _ => Ok(()),
        }
    }
}

async fn store_notice(
    store: Store<'_>,
    instance: &RunningInstance,
    issued_at: Timestamp,
    now: Timestamp,
) -> Outcome<()> {
    let Some(pool) = instance.pool() else { return Ok(()) };
    let notice = Notice { pool, deadline: issued_at.min(now) + Notice::WARNING };
    // An instance that still runs long after a replayed notice is not being reclaimed. One that has ended
    // already still counts against its pool, which would otherwise seem to have lasted.
    if now >= notice.overdue_at() {
        return Ok(());
    }
    tracing::info!(cluster = store.cluster, instance = %instance.id, deadline = %notice.deadline, "Spot notice");
    store.add_notice(&instance.id, &notice).await
}
