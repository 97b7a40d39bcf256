//! The lifetimes of the GPU instances, by EC2's own times, and what they cost.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::iter::repeat_n;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::names::GROUP_TAG;
use spotfall_core::pool::usual_spot_price;
use spotfall_core::spec::Pricing;
use spotfall_core::time::{Timestamp, minutes};
use spotfall_core::units::{CapacityType, GpuCount, InstanceId, Rate};

use super::amounts::{Amounts, ByName, MILLION};
use crate::market::Heard;
use crate::ports::RunningInstance;

/// How late EC2 may list a launch or an end.
pub(super) const LISTING_LAG: Duration = minutes(5);
/// How long it goes on listing an instance that has ended.
pub(super) const STILL_LISTED: Duration = minutes(60);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Nodes {
    pools: Vec<Pool>,
    pub pricing: Pricing,
    /// What held before that, and until when. A launch or an end from then can still be listed late.
    earlier: (Pricing, Timestamp),
}

/// Instances that cost the same. A node group of several types is several of these.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Pool {
    pub group: String,
    pub instance_type: String,
    pub zone: String,
    capacity_type: CapacityType,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_block: bool,
    gpus: GpuCount,
    pub list_price: Rate,
    pub spot_price: Option<Rate>,
    lives: BTreeMap<InstanceId, Life>,
}

/// The seconds of its launch and its end.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Life(i64, Option<i64>);

impl Life {
    fn covers(self, time: i64) -> bool {
        self.0 <= time && self.1.is_none_or(|end| time < end)
    }
}

impl Pool {
    fn key(&self) -> (&String, &String, &String, CapacityType, bool) {
        (&self.group, &self.instance_type, &self.zone, self.capacity_type, self.is_block)
    }

    /// Spot prices that have expired leave the last one standing.
    fn reprice(&mut self, heard: &Heard) {
        if let Some(found) = heard.catalog.get(&self.instance_type) {
            self.list_price = Rate::of_usd(found.hourly_usd());
        }
        if self.capacity_type == CapacityType::Spot {
            let price = heard.spot_price(&self.zone, &self.instance_type).map(Rate::of_usd);
            self.spot_price = price.or(self.spot_price).or(Some(usual_spot_price(self.list_price)));
        }
    }
}

impl Nodes {
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty()
    }

    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    pub fn running(&self) -> impl Iterator<Item = &InstanceId> {
        self.pools.iter().flat_map(|pool| &pool.lives).filter(|(_, life)| life.1.is_none()).map(|(id, _)| id)
    }

    /// Takes in a listing, which follows one at `last`. Returns how many ends had to be estimated.
    pub fn update(&mut self, listed: &[RunningInstance], heard: &Heard, last: Timestamp, now: Timestamp) -> u32 {
        let known: HashSet<_> = self.pools.iter().flat_map(|pool| pool.lives.keys()).cloned().collect();
        // One that ended long before the last listing has been counted, and forgotten.
        let is_new = |each: &&RunningInstance| {
            !known.contains(&each.id) && (each.is_running() || each.launched_at >= last - LISTING_LAG)
        };
        listed.iter().filter(is_new).for_each(|instance| self.add(instance, heard));

        let by_id: HashMap<_, _> = listed.iter().map(|instance| (&instance.id, instance)).collect();
        let mut estimated = 0;
        for (id, life) in self.pools.iter_mut().flat_map(|pool| &mut pool.lives) {
            let latest_end = match by_id.get(id) {
                Some(instance) if instance.is_running() || instance.ended_at.is_some() => {
                    life.1 = instance.ended_at.map(|end| end.0.max(life.0));
                    continue;
                }
                _ if life.1.is_some() => continue,
                Some(_) => now,
                // One listing that shows a new instance does not mean that the next will.
                None if now < Timestamp(life.0) + LISTING_LAG => continue,
                None => now - STILL_LISTED,
            };
            let earliest_end = last.0.max(life.0);
            life.1 = Some(earliest_end.midpoint(latest_end.0.max(earliest_end)));
            estimated += 1;
        }
        estimated
    }

    fn add(&mut self, instance: &RunningInstance, heard: &Heard) {
        let RunningInstance { instance_type, zone, capacity_type, is_in_block, .. } = instance;
        let gpus = heard.catalog.get(instance_type).map(|found| found.accelerators());
        let (Some(group), Some(gpus @ GpuCount(1..))) = (instance.tags.get(GROUP_TAG), gpus) else { return };
        let key = (group, instance_type, zone, *capacity_type, *is_in_block);
        let life = (instance.id.clone(), Life(instance.launched_at.0, None));
        match self.pools.iter_mut().find(|pool| pool.key() == key) {
            Some(pool) => pool.lives.extend([life]),
            None => {
                let mut pool = Pool {
                    group: group.clone(),
                    instance_type: instance_type.clone(),
                    zone: zone.clone(),
                    capacity_type: *capacity_type,
                    is_block: *is_in_block,
                    gpus,
                    list_price: Rate(0),
                    spot_price: None,
                    lives: [life].into(),
                };
                pool.reprice(heard);
                self.pools.push(pool);
            }
        }
    }

    /// Returns whether that may change what a node costs.
    pub fn set_pricing(&mut self, pricing: &Pricing, since: Timestamp) -> bool {
        if self.pricing == *pricing {
            return false;
        }
        self.earlier = (std::mem::replace(&mut self.pricing, pricing.clone()), since);
        !self.is_empty()
    }

    pub fn reprice(&mut self, heard: &Heard) {
        self.pools.iter_mut().for_each(|pool| pool.reprice(heard));
    }

    /// Drops the instances that no later listing can say anything new about.
    pub fn forget_ended(&mut self, now: Timestamp) {
        for pool in &mut self.pools {
            pool.lives.retain(|_, life| life.1.is_none_or(|end| Timestamp(end) >= now - LISTING_LAG));
        }
        self.pools.retain(|pool| !pool.lives.is_empty());
    }

    /// By group.
    pub fn between(&self, from: Timestamp, to: Timestamp) -> ByName {
        let lives = self.pools.iter().flat_map(|pool| pool.lives.values());
        let (earlier, until) = &self.earlier;
        let changes = lives.flat_map(|life| [Some(life.0), life.1]).flatten().chain([from.0, until.0, to.0]);
        let times: BTreeSet<_> = changes.filter(|time| (from.0..=to.0).contains(time)).collect();
        let mut sums = ByName::new();
        for (start, end) in times.iter().zip(times.iter().skip(1)) {
            let pricing = if *start < until.0 { earlier } else { &self.pricing };
            for (pool, nodes, each) in self.rates(pricing, |life| life.covers(*start)) {
                *sums.entry(pool.group.clone()).or_default() += each.times(nodes as i64).times(end - start);
            }
        }
        sums
    }

    /// Each running instance's group, GPUs and price.
    pub fn running_rates(&self) -> HashMap<&InstanceId, (&str, Amounts)> {
        let mut rates = HashMap::new();
        for (pool, _, each) in self.rates(&self.pricing, |life| life.1.is_none()) {
            let running = pool.lives.iter().filter(|(_, life)| life.1.is_none());
            rates.extend(running.map(|(id, _)| (id, (pool.group.as_str(), each))));
        }
        rates
    }

    /// Each pool with its number of such nodes, and the amounts of one. All the On-Demand nodes of a type share what
    /// is prepaid, since it belongs to none of them.
    fn rates(&self, pricing: &Pricing, counts: impl Fn(Life) -> bool) -> Vec<(&Pool, usize, Amounts)> {
        let sized = self.pools.iter().map(|pool| (pool, pool.lives.values().filter(|life| counts(**life)).count()));
        let mut pools: Vec<_> = sized.filter(|(_, nodes)| *nodes > 0).collect();
        pools.sort_by_key(|(pool, _)| pool.capacity_type == CapacityType::Spot);
        let nodes = || pools.iter().flat_map(|&(pool, nodes)| repeat_n(pool, nodes));
        // A Capacity Block, like Spot, takes no discount.
        let billed_as = |pool: &Pool| if pool.is_block { CapacityType::Spot } else { CapacityType::OnDemand };
        let charges = pricing.bill(nodes().map(|pool| (&*pool.instance_type, billed_as(pool), pool.list_price)));
        let mut by_type = BTreeMap::<_, (u64, u64)>::new();
        for (pool, charge) in nodes().zip(charges) {
            let (sum, nodes) = by_type.entry((&pool.instance_type, pool.capacity_type, pool.is_block)).or_default();
            (*sum, *nodes) = (*sum + charge.hourly.0, *nodes + 1);
        }
        let mut rates = Vec::new();
        for &(pool, nodes) in &pools {
            let (sum, alike) = by_type[&(&pool.instance_type, pool.capacity_type, pool.is_block)];
            let on_demand_cost = (sum / alike).cast_signed();
            let cost = pool.spot_price.map_or(on_demand_cost, |price| price.0.cast_signed());
            rates.push((pool, nodes, Amounts { gpus: i64::from(pool.gpus.0) * MILLION, cost, on_demand_cost }));
        }
        rates
    }
}
