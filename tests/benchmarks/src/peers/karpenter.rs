//! A model of Karpenter 1.14.

use std::collections::BTreeMap;
use std::time::Duration;

use spotfall_core::time::{Timestamp, minutes, seconds};
use spotfall_core::units::{CapacityType, InstanceId};
use spotfall_sim::fleet::Fleet;
use spotfall_sim::world::World;

use super::{Peer, drain, drain_noticed, is_busy, is_cordoned, launch, launch_on_demand, pending, pools, vacant};

/// The shortest of its batch window.
const BATCH: Duration = seconds(1);
const UNAVAILABLE_FOR: Duration = minutes(3);
/// Between choosing to disrupt a node and doing so.
const VALIDATION: Duration = seconds(15);
/// Its default budget is a tenth of the nodes, rounded up.
const BUDGET_SHARE: usize = 10;

pub struct Karpenter {
    /// False for `consolidationPolicy: WhenEmpty`.
    returns_to_spot: bool,
    unavailable_until: BTreeMap<String, Timestamp>,
    batch_ends: Option<Timestamp>,
    validation_ends: Option<Timestamp>,
    /// Each On-Demand node that is being replaced, and its replacement.
    moves: BTreeMap<InstanceId, InstanceId>,
    /// Nodes that it has drained by choice.
    leaving: Vec<InstanceId>,
}

impl Karpenter {
    pub fn new(returns_to_spot: bool) -> Karpenter {
        let (unavailable_until, moves, leaving) = Default::default();
        Karpenter { returns_to_spot, unavailable_until, batch_ends: None, validation_ends: None, moves, leaving }
    }

    fn is_offered(&self, zone: &str, now: Timestamp) -> bool {
        self.unavailable_until.get(zone).is_none_or(|until| *until <= now)
    }

    /// One fleet call tries every zone. EC2 picks the deepest pool.
    fn launch_spot(&mut self, fleet: &mut Fleet) -> Option<InstanceId> {
        let mut offered = pools(fleet, CapacityType::Spot);
        offered.retain(|(_, zone)| self.is_offered(zone, fleet.now));
        let open = offered.iter().filter(|(_, zone)| fleet.spot_room(zone) > 0);
        if let Some((pool, _)) = open.max_by_key(|(_, zone)| fleet.spot_room(zone)) {
            return launch(fleet, pool);
        }
        self.unavailable_until.extend(offered.into_iter().map(|(_, zone)| (zone, fleet.now + UNAVAILABLE_FOR)));
        None
    }

    fn spare(&self, world: &World) -> Vec<InstanceId> {
        let ids = vacant(world).map(|instance| instance.id.clone());
        ids.filter(|id| self.moves.values().all(|replacement| replacement != id)).collect()
    }

    fn provision(&mut self, world: &mut World, at_once: bool) {
        let lacking = pending(world).len().saturating_sub(self.spare(world).len());
        if lacking == 0 {
            self.batch_ends = None;
        } else if at_once || *self.batch_ends.get_or_insert(world.now() + BATCH) <= world.now() {
            self.batch_ends = None;
            for _ in 0..lacking {
                self.launch_spot(&mut world.fleet).or_else(|| launch_on_demand(&mut world.fleet));
            }
        }
    }

    fn finish_moves(&mut self, world: &mut World) {
        for (old, new) in std::mem::take(&mut self.moves) {
            let replacement = world.fleet.running.iter().find(|each| each.id == new && each.ends.is_none());
            match replacement.map(|instance| instance.ready_at <= world.now()) {
                None => {}
                Some(false) => drop(self.moves.insert(old, new)),
                Some(true) => {
                    drain(world, &old);
                    self.leaving.push(old);
                }
            }
        }
        for id in Vec::from_iter(self.leaving.extract_if(.., |id| !is_busy(world, id))) {
            world.fleet.terminate(&id);
        }
    }

    fn disrupt(&mut self, world: &mut World) {
        let (now, running) = (world.now(), &world.fleet.running);
        let disrupted = self.moves.len() + running.iter().filter(|instance| is_cordoned(world, instance)).count();
        let budget = running.len().div_ceil(BUDGET_SHARE).saturating_sub(disrupted);
        let mut empty = if pending(world).is_empty() { self.spare(world) } else { Vec::new() };
        empty.retain(|id| running.iter().any(|instance| instance.id == *id && instance.ready_at <= now));
        let on_demand = running.iter().filter(|each| each.capacity_type == CapacityType::OnDemand);
        let movable = on_demand
            .filter(|each| is_busy(world, &each.id) && !is_cordoned(world, each) && !self.moves.contains_key(&each.id))
            .map(|instance| instance.id.clone())
            .next()
            .filter(|_| self.returns_to_spot && world.fleet.weather.zones().any(|zone| self.is_offered(zone, now)));
        if budget == 0 || (empty.is_empty() && movable.is_none()) {
            self.validation_ends = None;
        } else if *self.validation_ends.get_or_insert(now + VALIDATION) <= now {
            self.validation_ends = None;
            empty.iter().take(budget).for_each(|id| world.fleet.terminate(id));
            if let Some(old) = movable.filter(|_| empty.is_empty()) {
                let new = self.launch_spot(&mut world.fleet);
                self.moves.extend(new.map(|new| (old, new)));
            }
        }
    }
}

impl Peer for Karpenter {
    fn act(&mut self, world: &mut World, _: u32) {
        let zones = drain_noticed(world);
        let is_noticed = !zones.is_empty();
        self.unavailable_until.extend(zones.into_iter().map(|zone| (zone, world.now() + UNAVAILABLE_FOR)));
        self.finish_moves(world);
        self.provision(world, is_noticed);
        self.disrupt(world);
    }

    fn next_step(&self, _: Timestamp) -> Option<Timestamp> {
        self.batch_ends.into_iter().chain(self.validation_ends).min()
    }
}
