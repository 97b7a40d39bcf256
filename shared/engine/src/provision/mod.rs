//! Makes what a spec calls for. Every step looks before it acts, so a run can stop anywhere and start again.

mod access;
mod addons;
mod cluster;
mod destroy;
mod device_plugin;
mod fleets;
mod foundation;
mod halt;
mod leftovers;
mod nodes;
mod placement;
mod pools;
mod prefetch;
mod preflight;
mod rbac;
mod rehearsal;
mod report;
mod selftest;
mod software;
mod wanted;

use std::cell::Cell;
use std::time::Duration;

use aws_lambda_events::sqs::SqsBatchResponse;
pub use halt::Halt;

use futures::future::LocalBoxFuture;
use serde_json::Value;
use spotfall_core::foundation::AlarmSettings;
use spotfall_core::spec::{Lifecycle, Spec};
use spotfall_core::time::{Timestamp, minutes, seconds};

use self::nodes::NodeSetup;
use self::report::{Report, Step};
use crate::admission::{Admitted, admit};
use crate::handlers::wake;
use crate::ports::{AutoScaling, Connector, Ec2, Eks, Prices, Queue, Specs, Stacks, Table};
use crate::round::Memory;
use crate::selftest::{Request, Selftest};
use crate::status::{self, Phase};
use crate::store::{Attempt, INVENTORY, Inventory, MEMORY, Remembered, Store, Stored};
use crate::telemetry::{self, Metric, Scope};
use crate::worker::Worker;
use crate::{Context, Outcome, Tags};

/// The function's timeout of 90 s, and time for a call that it left in flight to land.
pub const LEASE: Duration = seconds(95);
const POLL: Duration = seconds(10);
const RETRY_FAILED_UPDATE: Duration = minutes(15);

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub provision_role: String,
    pub reconcile_role: String,
    pub pod_watch_role: String,
    pub permissions_boundary: String,
    pub device_plugin_image: String,
    pub dra_driver_image: String,
    pub neuron_plugin_image: String,
    pub efa_plugin_image: String,
    pub helm_image: String,
    /// A static BusyBox.
    pub prefetch_image: String,
    pub alarms: AlarmSettings,
}

impl Settings {
    /// The functions' own, with the one that lets the others in last.
    fn roles(&self) -> [&String; 3] {
        [&self.pod_watch_role, &self.reconcile_role, &self.provision_role]
    }
}

pub struct Provision<'a> {
    pub context: Context<'a>,
    pub settings: &'a Settings,
    pub specs: &'a dyn Specs,
    pub table: &'a dyn Table,
    pub eks: &'a dyn Eks,
    pub ec2: &'a dyn Ec2,
    pub prices: &'a dyn Prices,
    pub auto_scaling: &'a dyn AutoScaling,
    pub stacks: &'a dyn Stacks,
    pub kubernetes: &'a dyn Connector,
}

impl Provision<'_> {
    /// Boxed, or every crate that awaits it would compile the whole provisioner again.
    pub fn handle<'s>(&'s self, batch: &'s Value) -> LocalBoxFuture<'s, SqsBatchResponse> {
        let worker = Worker {
            context: self.context,
            table: self.table,
            queue: Queue::Provision,
            name: "provision",
            lease: LEASE,
        };
        Box::pin(async move { worker.serve(batch, async |store| self.run(store).await).await })
    }

    async fn run(&self, store: Store<'_>) -> Outcome<Option<Timestamp>> {
        let Some(Admitted { mut spec, revision }) = admit(self.context, self.specs, self.ec2, store).await? else {
            return Ok(None);
        };
        let (inventory, request) =
            futures::try_join!(store.read_or_default::<Inventory>(INVENTORY), Request::read(store))?;
        let selftest = Selftest::lay_over(&mut spec, request, store, self.context.clock.now()).await?;
        let first_revision = inventory.revision.clone();
        let mut tags = spec.resource_tags();
        tags.extend(self.context.deployment.tags_for(store.cluster));
        let mut run = Run { ports: self, store, spec: &spec, tags, inventory, report: Report::default() };
        let selftest_is_gone = run.withdraw_selftest(selftest.as_ref()).await;
        let stopped_by = match spec.lifecycle {
            Lifecycle::Active => run.converge().await.err(),
            Lifecycle::Destroy => {
                let destroyed = run.destroy().await;
                Some(run.report.require(Step::Destroy, destroyed).err().unwrap_or(Halt::Destroyed))
            }
            Lifecycle::Observe => {
                run.rehearse().await;
                Some(Halt::NotActive)
            }
            Lifecycle::Paused => Some(Halt::NotActive),
        };
        run.advance_selftest(selftest.as_ref(), selftest_is_gone).await;

        let now = self.context.clock.now();
        let Run { report, inventory, .. } = run;
        let halts: Vec<_> = stopped_by.iter().chain(report.halts()).collect();
        halts.iter().for_each(|halt| tracing::info!(reason = halt.code(), %halt));
        let (was_unfinished, is_blocked) = (Cell::new(false), Cell::new(false));
        status::update(store, now, |status| {
            let earlier = status.provisioning.take().unwrap_or_default();
            was_unfinished.set(!matches!(earlier.phase, Phase::Ready | Phase::Paused | Phase::Destroyed));
            let latest = report.status(stopped_by.as_ref(), &inventory.value, revision.clone(), earlier, now);
            is_blocked.set(latest.phase == Phase::Blocked);
            status.provisioning = Some(latest);
        })
        .await?;
        let (metrics, metric) = (self.context.metrics, Metric::UnfinishedProvisioning);
        let unfinished = halts.iter().any(|halt| !matches!(halt.phase(), Phase::Paused | Phase::Destroyed));
        telemetry::report_trouble(metrics, store.cluster, metric, was_unfinished.get(), unfinished);
        // A destroy can be blocked by a foundation that has lost its alarms already.
        let is_untold = is_blocked.get() && (!inventory.value.has_alarms || spec.lifecycle == Lifecycle::Destroy);
        metrics.record(
            Scope::Deployment,
            &[(metric, unfinished.into()), (Metric::TroubleWithoutAlarms, is_untold.into())],
        );
        if inventory.revision != first_revision {
            wake(self.context, Queue::Reconcile, store.cluster).await?;
        }
        let for_prices = report.awaits_prices.then_some(POLL * 3);
        Ok(halts.iter().filter_map(|halt| halt.retry_after()).chain(for_prices).min().map(|delay| now + delay))
    }
}

/// One run for one cluster.
struct Run<'a> {
    ports: &'a Provision<'a>,
    store: Store<'a>,
    spec: &'a Spec,
    /// For everything that the run creates.
    tags: Tags,
    inventory: Stored<Inventory>,
    report: Report,
}

impl Run<'_> {
    /// An error stops the run. A step that later ones can do without only notes its trouble in the report.
    async fn converge(&mut self) -> Result<(), Halt> {
        self.record(|inventory| (inventory.proposed, inventory.proposed_fleets) = Default::default()).await?;
        let checked = self.preflight().await;
        let (found, site) = self.report.require(Step::Preflight, checked)?;
        let remembered = self.memory().await;
        let memory = self.report.require(Step::Preflight, remembered.map_err(Halt::from))?;
        let laid_out = self.wanted_pools(&site, &memory).await;
        let wanted = self.report.require(Step::Preflight, laid_out)?;

        let built = self.ensure_foundation(&site, found.as_ref()).await;
        let foundation = self.report.require(Step::Foundation, built)?;
        let running = self.ensure_cluster(found, &site, &foundation).await;
        let (cluster, endpoint) = self.report.require(Step::Cluster, running)?;
        self.report.describe(self.ports.context.deployment, self.spec, &cluster, &foundation);
        let surveyed = self.survey_fleets(&site).await;
        let mut fleets = self.report.require(Step::Preflight, surveyed.map_err(Halt::from))?;
        let (mut all_wanted, standing) = self.fleet_pools(&fleets);
        all_wanted.extend(wanted.iter().cloned());
        self.report.warnings.extend(preflight::unused_reservations(self.spec, &all_wanted));
        if cluster.auto_mode && !self.spec.cluster.auto_mode {
            self.report.warnings.push(
                "Auto Mode is on, and may buy nodes for the same pods; auto_mode: true leaves it those that it serves"
                    .to_owned(),
            );
        }
        let configured = self.configure_cluster(&cluster, &site, &foundation).await;
        self.report.note(Step::Cluster, configured);

        let prepared = self.prepare_access(&cluster, &endpoint, (all_wanted, standing), &memory).await;
        self.report.require(Step::Access, prepared)?;
        let networked = self.converge_addons(&cluster, &foundation, addons::Stage::BeforeNodes).await;
        self.report.require(Step::Addons, networked)?;

        let nodes = NodeSetup { cluster: &cluster, foundation: &foundation };
        self.build_fleets(&mut fleets, &nodes, &memory).await;
        let pooled = self.converge_pools(site.ground(self.now()), &wanted, &nodes).await;
        self.report.note(Step::Pools, pooled);
        self.finish_fleets(fleets, &wanted, &nodes).await;
        self.report.awaits_prices = self.inventory.value.fleets.is_some() && site.prices.has_types_to_ask_for;
        if self.report.sizes.is_some() {
            self.record(|inventory| inventory.priced_at = Some(site.prices.spot_read_at)).await?;
        }
        self.report.monthly_cost = self.report.sizes.as_ref().map(|sizes| site.prices.monthly_cost(sizes, self.spec));

        let completed = self.converge_addons(&cluster, &foundation, addons::Stage::AfterNodes).await;
        self.report.note(Step::Addons, completed);
        if self.has_software() {
            let installed = self.converge_software(&endpoint).await;
            self.report.note(Step::Software, installed);
        }
        let upgraded = self.upgrade(&cluster).await;
        self.report.note(Step::Version, upgraded);
        Ok(())
    }

    async fn record(&mut self, change: impl FnOnce(&mut Inventory)) -> Outcome<()> {
        let mut inventory = self.inventory.value.clone();
        change(&mut inventory);
        self.store.replace(INVENTORY, &mut self.inventory, inventory).await
    }

    /// What passes have learnt.
    async fn memory(&self) -> Outcome<Memory> {
        Ok(self.store.read_or_default::<Remembered>(MEMORY).await?.value.memory)
    }

    /// For what is made for one group.
    fn tags_of_group(&self, group: &str) -> Tags {
        let own = self.spec.gpu_worker_groups.get(group).or(self.spec.cpu_worker_groups.get(group));
        let mut tags = self.tags.clone();
        tags.extend(own.into_iter().flat_map(|group| group.tags.clone()));
        tags.extend(self.ports.context.deployment.tags_for(self.store.cluster));
        tags
    }

    /// Whether to send an update now. The same one is sent again after a failure, but not at once.
    async fn may_attempt(&mut self, subject: &str, content: &str, last_failed: bool) -> Outcome<bool> {
        let now = self.now();
        let last = self.inventory.value.attempts.get(subject);
        if last_failed && last.is_some_and(|last| last.content == content && now.since(last.at) < RETRY_FAILED_UPDATE) {
            return Ok(false);
        }
        self.record(|inventory| {
            inventory.attempts.extend([(subject.to_owned(), Attempt { content: content.to_owned(), at: now })])
        })
        .await?;
        Ok(true)
    }

    fn is_ours(&self, tags: &Tags) -> bool {
        self.ports.context.deployment.cluster_of(tags) == Some(self.store.cluster)
    }

    fn now(&self) -> Timestamp {
        self.ports.context.clock.now()
    }
}

/// Tags that others added are theirs, so only missing and changed ones count as drift.
fn lacks(present: &Tags, wanted: &Tags) -> bool {
    wanted.iter().any(|(key, value)| present.get(key) != Some(value))
}
