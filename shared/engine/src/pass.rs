//! One pass over one cluster: observe, plan, check, commit, apply.

use std::time::Duration;

use aws_lambda_events::sqs::SqsBatchResponse;
use serde_json::Value;
use spotfall_core::announce;
use spotfall_core::check::check;
use spotfall_core::plan::{Plan, plan};
use spotfall_core::pool::Pool;
use spotfall_core::spec::{Lifecycle, Spec};
use spotfall_core::time::{Timestamp, seconds};

use crate::announcer::{self, News};
use crate::apply::apply;
use crate::observe::observe;
use crate::ports::{Alarms, AutoScaling, Connector, Ec2, Kubernetes, Queue, Table};
use crate::status::{self, CapacityStatus, Explained};
use crate::store::{ACCEPTED, Accepted, HistoryEntry, INVENTORY, Inventory, MEMORY, Remembered, Store, Stored};
use crate::worker::Worker;
use crate::{Context, Fault, FaultKind, Outcome};

/// The function's timeout of 30 s, and time for a call that it left in flight to land.
pub const LEASE: Duration = seconds(35);
/// No round starts after this, so that the last one ends inside the timeout.
const ROUND_DEADLINE: Duration = seconds(12);
/// A pass that runs later than this past the deadline leaves its Kubernetes Events out.
const EVENTS_GRACE: Duration = seconds(5);
const MAX_ROUNDS: u32 = 8;
/// Keeps status and history items far below DynamoDB's 400 KB.
const MAX_LISTED: usize = 100;

pub struct Reconcile<'a> {
    pub context: Context<'a>,
    pub table: &'a dyn Table,
    pub auto_scaling: &'a dyn AutoScaling,
    pub ec2: &'a dyn Ec2,
    pub alarms: &'a dyn Alarms,
    pub kubernetes: &'a dyn Connector,
}

impl Reconcile<'_> {
    pub async fn handle(&self, batch: &Value) -> SqsBatchResponse {
        let worker = Worker {
            context: self.context,
            table: self.table,
            queue: Queue::Reconcile,
            name: "reconcile",
            lease: LEASE,
        };
        worker.serve(batch, async |store| self.run(store).await).await
    }

    async fn run(&self, store: Store<'_>) -> Outcome<Option<Timestamp>> {
        let (accepted, inventory, remembered) = futures::try_join!(
            store.read::<Accepted>(ACCEPTED),
            store.read_or_default::<Inventory>(INVENTORY),
            store.read_or_default::<Remembered>(MEMORY)
        )?;
        let (Some(Accepted { mut spec }), Inventory { endpoint: Some(endpoint), pools, .. }) =
            (accepted.value, inventory.value)
        else {
            return Ok(None);
        };
        // Whatever Spotfall was in the middle of is let go before it stops acting.
        if spec.lifecycle != Lifecycle::Active && remembered.value.memory.holds_anything() {
            spec.lifecycle = Lifecycle::Paused;
        } else if spec.lifecycle.is_hands_off() {
            return Ok(None);
        }
        let kubernetes = self.kubernetes.connect(store.cluster, &endpoint).await;
        let mut pass = Pass {
            ports: self,
            store,
            spec: &spec,
            pools: &pools,
            kubernetes,
            unlisted: None,
            alarm_fault: None,
            news: News::default(),
            remembered,
            failures: Vec::new(),
        };
        let outcome = pass.run().await;

        let failures: Vec<_> = outcome
            .as_ref()
            .err()
            .into_iter()
            .chain(&pass.unlisted)
            .chain(&pass.alarm_fault)
            .chain(&pass.failures)
            .take(MAX_LISTED)
            .map(Fault::to_string)
            .collect();
        let seen = outcome.as_ref().ok().map(|plan| capacity_status(&spec, plan));
        status::update(store, self.context.clock.now(), |status| {
            let capacity = seen.clone().or(status.capacity.take()).unwrap_or_default();
            status.capacity = Some(CapacityStatus { failures: failures.clone(), ..capacity });
        })
        .await?;
        let plan = outcome?;
        Ok(match spec.lifecycle {
            Lifecycle::Observe => None,
            _ if plan.again => Some(self.context.clock.now()),
            _ => plan.wake_at,
        })
    }
}

struct Pass<'a> {
    ports: &'a Reconcile<'a>,
    store: Store<'a>,
    spec: &'a Spec,
    pools: &'a [Pool],
    kubernetes: Outcome<Box<dyn Kubernetes>>,
    /// Once Kubernetes has failed to list, later rounds do not wait for it again.
    unlisted: Option<Fault>,
    alarm_fault: Option<Fault>,
    news: News,
    remembered: Stored<Remembered>,
    failures: Vec<Fault>,
}

impl Pass<'_> {
    async fn run(&mut self) -> Outcome<Plan> {
        let clock = self.ports.context.clock;
        let deadline = clock.now() + ROUND_DEADLINE;
        let mut round = 1;
        loop {
            let plan = self.round(round).await?;
            if !plan.again
                || round == MAX_ROUNDS
                || clock.now() >= deadline
                || self.spec.lifecycle == Lifecycle::Observe
            {
                if let Some(kubernetes) =
                    self.kubernetes.as_deref().ok().filter(|_| clock.now() < deadline + EVENTS_GRACE)
                {
                    let published =
                        announcer::publish(self.store, kubernetes, std::mem::take(&mut self.news), clock.now());
                    self.failures.extend(published.await.err());
                }
                return Ok(plan);
            }
            round += 1;
        }
    }

    async fn round(&mut self, round: u32) -> Outcome<Plan> {
        let kubernetes = self.kubernetes.as_deref();
        let observation =
            observe(self.ports, self.store, self.spec, self.pools, self.unlisted.as_ref().map_or(kubernetes, Err))
                .await?;
        (self.unlisted, self.alarm_fault) = (observation.kubernetes_fault, observation.alarm_fault);
        let snapshot = &observation.snapshot;
        let now = self.ports.context.clock.now();

        let plan = plan(self.spec, snapshot, &self.remembered.value.memory, now);
        check(self.spec, snapshot, &self.remembered.value.memory, &plan, now).map_err(|violation| {
            Fault::new(FaultKind::Invalid, "the plan failed its safety check, which is a bug in Spotfall", violation)
        })?;
        if self.spec.lifecycle == Lifecycle::Observe {
            return Ok(plan);
        }
        self.store.replace(MEMORY, &mut self.remembered, Remembered { memory: plan.memory.clone() }).await?;

        plan.decisions.iter().for_each(|decision| tracing::info!(%decision));
        let faults = apply(self.ports, self.store, kubernetes, snapshot, &plan.actions).await;
        faults.iter().for_each(|fault| tracing::warn!(%fault, "an action failed"));
        if !plan.decisions.is_empty() {
            let entry = HistoryEntry {
                at: now,
                pass: self.ports.context.invocation.to_owned(),
                decisions: listed(&plan.decisions),
                failures: faults.iter().take(MAX_LISTED).map(Fault::to_string).collect(),
            };
            // The logs have it too, and a failover must not stop for its own record.
            self.failures.extend(self.store.add_history(&entry, round).await.err());
        }
        self.failures.extend(faults);
        self.news.decisions.extend(announce::decisions(&plan, snapshot));
        self.news.waits = announce::waits(&plan, snapshot);
        Ok(plan)
    }
}

fn capacity_status(spec: &Spec, plan: &Plan) -> CapacityStatus {
    CapacityStatus {
        gpus: plan.usage.values().map(|usage| usage.gpus).sum(),
        gpu_cap: spec.gpu_policy_max_total,
        groups: plan.usage.clone(),
        waits: listed(&plan.waits),
        withheld: if spec.lifecycle == Lifecycle::Observe { listed(&plan.decisions) } else { Vec::new() },
        failures: Vec::new(),
    }
}

fn listed<T: Clone + std::fmt::Display>(items: &[T]) -> Vec<Explained<T>> {
    items.iter().take(MAX_LISTED).cloned().map(Explained::from).collect()
}
