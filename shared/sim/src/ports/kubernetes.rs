use async_trait::async_trait;
use serde_json::Value;
use spotfall_core::action::PodRef;
use spotfall_core::kubernetes::ClusterView;
use spotfall_engine::Outcome;
use spotfall_engine::ports::{Connector, DaemonSet, Deployment, Endpoint, Eviction, Kubernetes};

use super::{Connection, Effect};

#[async_trait(?Send)]
impl Connector for Connection {
    async fn connect(&self, _cluster: &str, _endpoint: &Endpoint) -> Outcome<Box<dyn Kubernetes>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Kubernetes for Connection {
    async fn view(&self) -> Outcome<ClusterView> {
        self.read("ListPods", |world| world.cluster.view()).await
    }

    async fn set_cordon(&self, name: &str, cordoned: bool) -> Outcome<()> {
        self.write(if cordoned { "Cordon" } else { "Uncordon" }, |world| {
            for node in world.cluster.nodes.values_mut().filter(|node| node.name == name) {
                (node.unschedulable, node.cordoned_by_us) = (cordoned, cordoned);
            }
            Ok(())
        })
        .await
    }

    async fn evict(&self, pod: &PodRef) -> Outcome<Eviction> {
        self.write("Evict", |world| Ok(world.cluster.evict(&pod.uid, world.fleet.now))).await
    }

    async fn daemon_sets(&self) -> Outcome<Vec<DaemonSet>> {
        self.read("ListDaemonSets", |_| Vec::new()).await
    }

    async fn deployments(&self) -> Outcome<Vec<Deployment>> {
        self.read("ListDeployments", |world| world.cluster.deployments.clone()).await
    }

    async fn delete(&self, manifest: &Value) -> Outcome<()> {
        self.write("Delete", |world| Ok(world.cluster.manifests.remove(manifest["kind"].as_str().unwrap_or_default())))
            .await
            .map(drop)
    }

    /// Applying what is already there changes nothing, so it is not counted as a write.
    async fn apply(&self, manifest: &Value) -> Outcome<()> {
        let kind = manifest["kind"].as_str().unwrap_or_default();
        let unchanged = self.world.borrow().cluster.manifests.get(kind) == Some(manifest);
        let effect = if unchanged { Effect::Read } else { Effect::Infrastructure(None) };
        self.call("Apply", effect, |world| Ok(world.cluster.manifests.insert(kind.to_owned(), manifest.clone())))
            .await
            .map(drop)
    }
}
