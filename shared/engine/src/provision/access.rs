//! Lets the functions and the spec's administrators into Kubernetes, and installs what nodes need there.

use std::collections::BTreeSet;

use spotfall_core::pool::Pool;

use super::report::Step;
use super::{Halt, RECONCILE_GROUP, Run, manifests};
use crate::Outcome;
use crate::ports::{Access, Cluster, Endpoint};

impl Run<'_> {
    pub(super) async fn prepare_access(
        &mut self,
        cluster: &Cluster,
        endpoint: &Endpoint,
        pools: &[Pool],
    ) -> Result<(), Halt> {
        let (eks, settings) = (self.ports.eks, self.ports.settings);
        // Only a cluster administrator may hand out RBAC.
        eks.grant(self.store.cluster, &settings.provision_role, &Access::ClusterAdmin, &self.tags).await?;
        eks.grant(self.store.cluster, &settings.reconcile_role, &Access::Group(RECONCILE_GROUP.to_owned()), &self.tags)
            .await?;
        let admitted = self.admit_administrators().await;
        self.report.note(Step::Access, admitted.map_err(Halt::from));

        let explain = |fault| Halt::of_kubernetes(fault, cluster.config.public_endpoint);
        let kubernetes = self.ports.kubernetes.connect(self.store.cluster, endpoint).await.map_err(explain)?;
        let (daemon_sets, deployments) =
            futures::try_join!(kubernetes.daemon_sets(), kubernetes.deployments()).map_err(explain)?;
        self.record(|inventory| inventory.installed = true).await?;
        let plugin = manifests::device_plugin(&daemon_sets, pools, &settings.device_plugin_image);
        for manifest in manifests::reconcile_rbac().iter().chain(&plugin) {
            kubernetes.apply(manifest).await.map_err(explain)?;
        }
        self.report.warnings.extend(deployments.iter().filter_map(manifests::rival_warning));
        Ok(())
    }

    /// Never on an adopted cluster, where writing a spec would otherwise be a way to become its administrator.
    async fn admit_administrators(&mut self) -> Outcome<()> {
        let (eks, settings, deployment) = (self.ports.eks, self.ports.settings, self.ports.context.deployment);
        let is_a_function = |arn: &&String| [&settings.provision_role, &settings.reconcile_role].contains(arn);
        let wanted: BTreeSet<_> = self
            .spec
            .cluster
            .admin_principal_arns
            .iter()
            .filter(|arn| self.spec.create_cluster && !is_a_function(arn))
            .cloned()
            .collect();
        for former in self.inventory.value.admins.difference(&wanted) {
            eks.revoke(self.store.cluster, former, &deployment.tags_for(self.store.cluster)).await?;
        }
        self.record(|inventory| inventory.admins.clone_from(&wanted)).await?;
        let mut outcome = Ok(());
        for admin in &wanted {
            outcome = outcome.and(eks.grant(self.store.cluster, admin, &Access::ClusterAdmin, &self.tags).await);
        }
        outcome
    }
}
