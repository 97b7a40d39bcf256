//! Models of other capacity managers, from their source and papers. None of the real ones was run.
//!
//! They know only single-GPU nodes and pods. They read the world directly, so they have no event delay.

mod cluster_autoscaler;
mod karpenter;
mod spothedge;

pub use cluster_autoscaler::ClusterAutoscaler;
pub use karpenter::Karpenter;
use spotfall_core::time::Timestamp;
use spotfall_core::units::{CapacityType, InstanceId, PoolName};
use spotfall_sim::fleet::{Fleet, Instance};
use spotfall_sim::world::World;
pub use spothedge::SpotHedge;

pub trait Peer {
    /// Called whenever the world changes, and every 10 s. `wanted` is the demand in replicas.
    fn act(&mut self, world: &mut World, wanted: u32);

    /// A time after `now` at which it has something to do.
    fn next_step(&self, _now: Timestamp) -> Option<Timestamp> {
        None
    }
}

/// With their zones.
fn pools(fleet: &Fleet, capacity_type: CapacityType) -> Vec<(PoolName, String)> {
    let alike = fleet.groups.iter().filter(|(_, group)| group.node_group.capacity_type == capacity_type);
    alike.map(|(name, group)| (name.clone(), group.zone.clone())).collect()
}

/// As an EC2 call of its own would, outside Auto Scaling.
fn launch(fleet: &mut Fleet, pool: &PoolName) -> Option<InstanceId> {
    let id = fleet.launch(pool)?;
    fleet.running.last_mut()?.attached = false;
    Some(id)
}

fn launch_on_demand(fleet: &mut Fleet) -> Option<InstanceId> {
    launch(fleet, &pools(fleet, CapacityType::OnDemand).first()?.0)
}

fn is_cordoned(world: &World, instance: &Instance) -> bool {
    world.cluster.nodes.get(&instance.id).is_some_and(|node| node.unschedulable)
}

fn is_busy(world: &World, id: &InstanceId) -> bool {
    world.cluster.pods.iter().any(|life| life.instance.as_ref() == Some(id))
}

/// Instances that have no pod, and will take one.
fn vacant(world: &World) -> impl Iterator<Item = &Instance> {
    let lasting = world.fleet.running.iter().filter(|instance| instance.ends.is_none());
    lasting.filter(|instance| !is_cordoned(world, instance) && !is_busy(world, &instance.id))
}

/// When each pod that has no node was created.
fn pending(world: &World) -> Vec<Timestamp> {
    world.cluster.pods.iter().filter(|life| life.instance.is_none()).map(|life| life.pod.created_at).collect()
}

fn drain(world: &mut World, id: &InstanceId) {
    let now = world.now();
    world.cluster.nodes.entry(id.clone()).and_modify(|node| node.unschedulable = true);
    let residents = world.cluster.pods.iter().filter(|life| life.instance.as_ref() == Some(id));
    for uid in Vec::from_iter(residents.map(|life| life.pod.uid.clone())) {
        world.cluster.evict(&uid, now);
    }
    world.settle();
}

/// Returns the zones of those that it had not drained before.
fn drain_noticed(world: &mut World) -> Vec<String> {
    let noticed = world.fleet.running.iter().filter(|each| each.noticed_at.is_some() && !is_cordoned(world, each));
    let noticed: Vec<_> = noticed.map(|instance| (instance.id.clone(), instance.zone.clone())).collect();
    noticed.iter().for_each(|(id, _)| drain(world, id));
    noticed.into_iter().map(|(_, zone)| zone).collect()
}
