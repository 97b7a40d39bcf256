//! A model of SpotHedge, from Mao, Xia et al., *SkyServe* (EuroSys 2025).
//!
//! It runs one replica on each instance, which serves until the instance ends. Any replica stands in for any other.

use std::collections::BTreeSet;

use spotfall_core::kubernetes::Requirement;
use spotfall_core::names::HOSTNAME_LABEL;
use spotfall_core::units::{CapacityType, InstanceId};
use spotfall_sim::cluster::Workload;
use spotfall_sim::fleet::Fleet;
use spotfall_sim::world::World;

use super::{Peer, launch, launch_on_demand, pools};

const SPARE: usize = 1;

pub struct SpotHedge {
    replica: Workload,
    /// Zones that have lately lost or refused an instance.
    avoided: BTreeSet<String>,
    ended_seen: usize,
}

/// Oldest first.
fn held(fleet: &Fleet, capacity_type: CapacityType) -> Vec<InstanceId> {
    fleet.running.iter().filter(|each| each.capacity_type == capacity_type).map(|each| each.id.clone()).collect()
}

impl SpotHedge {
    pub fn new(replica: Workload) -> SpotHedge {
        SpotHedge { replica, avoided: BTreeSet::new(), ended_seen: 0 }
    }

    /// In the emptiest zone that is not avoided, and failing that in any.
    fn launch_spot(&mut self, fleet: &mut Fleet) -> Option<InstanceId> {
        let mut pools = pools(fleet, CapacityType::Spot);
        pools.sort_by_key(|(pool, zone)| {
            (self.avoided.contains(zone), fleet.running.iter().filter(|each| each.pool == *pool).count())
        });
        for (pool, zone) in pools {
            if fleet.spot_room(&zone) > 0 {
                self.avoided.remove(&zone);
                return launch(fleet, &pool);
            }
            self.avoided.insert(zone);
        }
        None
    }
}

impl Peer for SpotHedge {
    fn act(&mut self, world: &mut World, wanted: u32) {
        let World { fleet, cluster, .. } = world;
        let lost = fleet.ended[self.ended_seen..].iter().filter(|instance| instance.noticed_at.is_some());
        self.avoided.extend(lost.map(|instance| instance.zone.clone()));
        self.ended_seen = fleet.ended.len();
        if fleet.weather.zones().count() < self.avoided.len() + 2 {
            self.avoided.clear();
        }

        let wanted = wanted as usize;
        let spot_target = if wanted == 0 { 0 } else { wanted + SPARE };
        let (spot, on_demand) = (held(fleet, CapacityType::Spot), held(fleet, CapacityType::OnDemand));
        let ready = cluster.pods.iter().filter(|life| life.pod.ready).filter_map(|life| life.instance.as_ref());
        let on_demand_target = wanted.min(spot_target.saturating_sub(ready.filter(|id| spot.contains(id)).count()));
        spot.iter().skip(spot_target).chain(on_demand.iter().skip(on_demand_target)).for_each(|id| fleet.terminate(id));
        for _ in spot.len()..spot_target {
            if self.launch_spot(fleet).is_none() {
                break;
            }
        }
        (on_demand.len()..on_demand_target).for_each(|_| drop(launch_on_demand(fleet)));

        cluster.workloads.retain(|name, _| fleet.running.iter().any(|instance| instance.id.0 == *name));
        for instance in &fleet.running {
            cluster.workloads.entry(instance.id.0.clone()).or_insert_with(|| {
                let mut replica = self.replica.clone();
                replica.requirements.selector =
                    vec![Requirement::equals(HOSTNAME_LABEL, &instance.labels[HOSTNAME_LABEL])];
                replica
            });
        }
    }
}
