//! Checks that a cluster may be adopted, and works out where its pools go.

use std::collections::BTreeSet;

use spotfall_core::layout::{self, Network};
use spotfall_core::pool::Pool;

use super::{Halt, Run};
use crate::ports::{Cluster, Endpoint};

impl Run<'_> {
    /// Recording the endpoint lets passes run, and taking it away stops them.
    pub(super) async fn adopt(&mut self) -> Result<(Cluster, Endpoint), Halt> {
        let described = self.ports.eks.cluster(self.store.cluster).await?;
        let adopted = self.consent(described);
        let endpoint = adopted.as_ref().ok().map(|(_, endpoint)| endpoint.clone());
        // A spec that merely forgot `create_cluster: false` must not stop the failover of a cluster already adopted.
        if self.spec.create_cluster && (endpoint.is_some() || self.inventory.value.endpoint.is_none()) {
            return Err(Halt::CreationUnsupported);
        }
        self.record(|inventory| inventory.endpoint = endpoint).await?;
        adopted
    }

    fn consent(&self, described: Option<Cluster>) -> Result<(Cluster, Endpoint), Halt> {
        let deployment = self.ports.context.deployment;
        let cluster = described.ok_or_else(|| Halt::NoCluster { region: deployment.region.clone() })?;
        if !deployment.manages(&cluster.tags) {
            return Err(Halt::NotTagged { arn: cluster.arn, deployment: deployment.name.clone() });
        }
        if !cluster.takes_access_entries {
            return Err(Halt::NoAccessEntries { cluster: self.store.cluster.to_owned() });
        }
        if cluster.ipv6 {
            return Err(Halt::Ipv6);
        }
        match cluster.endpoint.clone() {
            Some(endpoint) if matches!(cluster.status.as_str(), "ACTIVE" | "UPDATING") => Ok((cluster, endpoint)),
            _ => Err(Halt::ClusterNotUp { status: cluster.status }),
        }
    }

    pub(super) async fn lay_out(&self, cluster: &Cluster) -> Result<Vec<Pool>, Halt> {
        let wrong = |field, id: &str| Halt::WrongNetwork { field, id: id.to_owned(), vpc_id: cluster.vpc_id.clone() };
        if let Some(vpc_id) = self.spec.vpc_id.as_ref().filter(|id| **id != cluster.vpc_id) {
            return Err(wrong("vpc_id", vpc_id));
        }
        let named = &self.spec.worker_node_subnet_ids;
        let groups = self.spec.groups();
        let types: BTreeSet<_> =
            groups.values().flat_map(|group| group.offers()).flat_map(|(_, types)| types).cloned().collect();
        let types: Vec<_> = types.into_iter().collect();
        let ec2 = self.ports.ec2;
        let (subnets, offerings) = futures::try_join!(
            ec2.subnets(if named.is_empty() { &cluster.subnets } else { named }),
            ec2.offerings(&types)
        )?;
        if let Some(id) =
            named.iter().find(|id| !subnets.iter().any(|subnet| subnet.id == **id && subnet.vpc_id == cluster.vpc_id))
        {
            return Err(wrong("worker_node_subnet_ids", id));
        }

        let mut network = Network::new();
        for subnet in subnets {
            network.entry(subnet.zone).or_default().subnets.insert(subnet.id);
        }
        for (zone, instance_type) in offerings {
            if let Some(zone) = network.get_mut(&zone) {
                zone.instance_types.insert(instance_type);
            }
        }
        Ok(layout::pools(self.spec, &network, self.ports.context.clock.now())?)
    }
}
