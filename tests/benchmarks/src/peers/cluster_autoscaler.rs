//! A model of Cluster Autoscaler 1.36 on managed node groups, with the priority expander set to prefer Spot.

use std::collections::BTreeMap;
use std::time::Duration;

use spotfall_core::time::{Timestamp, minutes, seconds};
use spotfall_core::units::{CapacityType, InstanceId, PoolName, count};
use spotfall_sim::fleet::Fleet;
use spotfall_sim::world::World;

use super::{Peer, drain_noticed, pending, pools, vacant};

const SCAN: Duration = seconds(10);
const GPU_POD_DELAY: Duration = seconds(30);
const REFRESH: Duration = seconds(60);
const BACKOFFS: [Duration; 4] = [minutes(5), minutes(10), minutes(20), minutes(30)];
const BACKOFF_RESET: Duration = minutes(180);
/// Both how long a node must be unneeded, and the pause after a scale-up.
const SCALE_DOWN_DELAY: Duration = minutes(10);

#[derive(Default)]
pub struct ClusterAutoscaler {
    next_scan: Timestamp,
    next_refresh: Timestamp,
    /// When each pool last failed, and its step in `BACKOFFS`.
    failed: BTreeMap<PoolName, (Timestamp, usize)>,
    short_since: BTreeMap<PoolName, Timestamp>,
    scaled_up_at: Timestamp,
    unneeded_since: BTreeMap<InstanceId, Timestamp>,
}

fn unfilled(fleet: &Fleet, pool: &PoolName) -> u32 {
    let members = fleet.running.iter().filter(|each| each.pool == *pool && each.ends.is_none() && !each.at_risk);
    fleet.groups[pool].desired.saturating_sub(count(members))
}

fn resize(fleet: &mut Fleet, pool: &PoolName, by: i32) {
    fleet.groups.entry(pool.clone()).and_modify(|group| group.desired = group.desired.saturating_add_signed(by));
}

impl ClusterAutoscaler {
    fn back_off_failed(&mut self, fleet: &mut Fleet) {
        let now = fleet.now;
        for (pool, since) in &self.short_since {
            if fleet.groups[pool].failures.iter().any(|(shows_at, failure)| *shows_at <= now && failure.at >= *since) {
                resize(fleet, pool, -unfilled(fleet, pool).cast_signed());
                let recent = self.failed.get(pool).filter(|(at, _)| now.since(*at) < BACKOFF_RESET);
                let step = recent.map_or(0, |(_, step)| (step + 1).min(BACKOFFS.len() - 1));
                self.failed.insert(pool.clone(), (now, step));
            }
        }
    }

    fn scale_up(&mut self, world: &mut World) {
        let now = world.now();
        let waiting = count(pending(world).into_iter().filter(|created_at| now.since(*created_at) >= GPU_POD_DELAY));
        let requested: u32 = world.fleet.groups.keys().map(|pool| unfilled(&world.fleet, pool)).sum();
        let lacking = waiting.saturating_sub(requested + count(vacant(world)));
        let by_priority = [CapacityType::Spot, CapacityType::OnDemand].map(|each| pools(&world.fleet, each)).concat();
        let is_open = |pool: &PoolName| self.failed.get(pool).is_none_or(|(at, step)| now >= *at + BACKOFFS[*step]);
        if let Some((pool, _)) = by_priority.iter().find(|(pool, _)| lacking > 0 && is_open(pool)) {
            resize(&mut world.fleet, pool, lacking.cast_signed());
            self.scaled_up_at = now;
        }
    }

    fn scale_down(&mut self, world: &mut World) {
        let now = world.now();
        let unneeded: Vec<_> = vacant(world).filter(|each| each.ready_at <= now).cloned().collect();
        self.unneeded_since.retain(|id, _| unneeded.iter().any(|instance| instance.id == *id));
        for instance in unneeded {
            let since = *self.unneeded_since.entry(instance.id.clone()).or_insert(now);
            if now.since(since.max(self.scaled_up_at)) >= SCALE_DOWN_DELAY {
                world.fleet.terminate(&instance.id);
                resize(&mut world.fleet, &instance.pool, if instance.at_risk { 0 } else { -1 });
            }
        }
    }

    fn note_shortfalls(&mut self, fleet: &Fleet) {
        self.short_since.retain(|pool, _| unfilled(fleet, pool) > 0);
        for pool in fleet.groups.keys().filter(|pool| unfilled(fleet, pool) > 0) {
            self.short_since.entry(pool.clone()).or_insert(fleet.now);
        }
    }
}

impl Peer for ClusterAutoscaler {
    fn act(&mut self, world: &mut World, _: u32) {
        // This is the managed group's doing.
        drain_noticed(world);
        let now = world.now();
        self.note_shortfalls(&world.fleet);
        if now >= self.next_scan {
            self.next_scan = now + SCAN;
            if now >= self.next_refresh {
                self.next_refresh = now + REFRESH;
                self.back_off_failed(&mut world.fleet);
            }
            self.scale_up(world);
            self.scale_down(world);
            self.note_shortfalls(&world.fleet);
        }
    }

    fn next_step(&self, _: Timestamp) -> Option<Timestamp> {
        Some(self.next_scan)
    }
}
