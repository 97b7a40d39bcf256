//! Makes what a spec calls for. Every step looks before it acts, so a run can stop anywhere and start again.

mod adoption;
mod foundation;
mod halt;
mod manifests;
mod pools;

use std::time::Duration;

use aws_lambda_events::sqs::SqsBatchResponse;
pub use halt::Halt;
pub use manifests::RECONCILE_GROUP;
use serde_json::Value;
use spotfall_core::pool::Pool;
use spotfall_core::spec::{Lifecycle, Spec};
use spotfall_core::time::{Timestamp, seconds};

use crate::admission::admit;
use crate::handlers::wake;
use crate::ports::{Access, AutoScaling, Cluster, Connector, Ec2, Eks, Endpoint, Queue, Specs, Stacks, Table};
use crate::status::{self, Phase, ProvisioningStatus};
use crate::store::{INVENTORY, Inventory, Store, Stored};
use crate::worker::Worker;
use crate::{Context, Outcome, Tags};

/// The function's timeout of 90 s, and time for a call that it left in flight to land.
pub const LEASE: Duration = seconds(95);
const POLL: Duration = seconds(10);

#[derive(Debug, Clone)]
pub struct Settings {
    pub provision_role: String,
    pub reconcile_role: String,
    pub device_plugin_image: String,
}

pub struct Provision<'a> {
    pub context: Context<'a>,
    pub settings: &'a Settings,
    pub specs: &'a dyn Specs,
    pub table: &'a dyn Table,
    pub eks: &'a dyn Eks,
    pub ec2: &'a dyn Ec2,
    pub auto_scaling: &'a dyn AutoScaling,
    pub stacks: &'a dyn Stacks,
    pub kubernetes: &'a dyn Connector,
}

impl Provision<'_> {
    pub async fn handle(&self, batch: &Value) -> SqsBatchResponse {
        let worker = Worker {
            context: self.context,
            table: self.table,
            queue: Queue::Provision,
            name: "provision",
            lease: LEASE,
        };
        worker.serve(batch, async |store| self.run(store).await).await
    }

    async fn run(&self, store: Store<'_>) -> Outcome<Option<Timestamp>> {
        let Some(spec) = admit(self.context, self.specs, store).await? else { return Ok(None) };
        let inventory = store.read_or_default::<Inventory>(INVENTORY).await?;
        let first_revision = inventory.revision.clone();
        let mut tags = spec.resource_tags();
        tags.extend(self.context.deployment.tags_for(store.cluster));
        let mut run = Run { ports: self, store, spec: &spec, tags, inventory };
        let halt = run.converge().await.err();

        let report = ProvisioningStatus {
            phase: halt.as_ref().map_or(Phase::Ready, Halt::phase),
            reason: halt.as_ref().map(|halt| halt.code().to_owned()),
            message: halt.as_ref().map(Halt::to_string),
            pools: run.inventory.value.pools.iter().map(|pool| (pool.name.clone(), pool.state)).collect(),
        };
        tracing::info!(phase = ?report.phase, detail = report.message, "provisioning");
        let now = self.context.clock.now();
        status::update(store, now, |status| status.provisioning = Some(report.clone())).await?;
        if run.inventory.revision != first_revision {
            wake(self.context, Queue::Reconcile, store.cluster).await?;
        }
        Ok(halt.and_then(|halt| halt.retry_after()).map(|delay| now + delay))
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
}

impl Run<'_> {
    async fn converge(&mut self) -> Result<(), Halt> {
        if self.spec.lifecycle != Lifecycle::Active {
            return Err(Halt::NotActive);
        }
        let (cluster, endpoint) = self.adopt().await?;
        let wanted = self.lay_out(&cluster).await?;
        let node_role = self.ensure_foundation().await?;
        self.prepare_kubernetes(&cluster, &endpoint, &wanted).await?;
        self.converge_pools(wanted, &node_role).await
    }

    async fn prepare_kubernetes(&self, cluster: &Cluster, endpoint: &Endpoint, pools: &[Pool]) -> Result<(), Halt> {
        let Provision { eks, settings, .. } = self.ports;
        // Only a cluster administrator may hand out RBAC.
        eks.grant(self.store.cluster, &settings.provision_role, &Access::ClusterAdmin, &self.tags).await?;
        eks.grant(self.store.cluster, &settings.reconcile_role, &Access::Group(RECONCILE_GROUP.to_owned()), &self.tags)
            .await?;
        let installed = async {
            let kubernetes = self.ports.kubernetes.connect(self.store.cluster, endpoint).await?;
            let plugin =
                manifests::device_plugin(&kubernetes.daemon_sets().await?, pools, &settings.device_plugin_image);
            for manifest in manifests::reconcile_rbac().iter().chain(&plugin) {
                kubernetes.apply(manifest).await?;
            }
            Ok(())
        };
        installed.await.map_err(|fault| Halt::of_kubernetes(fault, cluster.public_endpoint))
    }

    async fn record(&mut self, change: impl FnOnce(&mut Inventory)) -> Outcome<()> {
        let mut inventory = self.inventory.value.clone();
        change(&mut inventory);
        self.store.replace(INVENTORY, &mut self.inventory, inventory).await
    }

    fn is_ours(&self, tags: &Tags) -> bool {
        self.ports.context.deployment.cluster_of(tags) == Some(self.store.cluster)
    }
}
