//! What a selftest would launch, whether the cluster has room for it, and the most that it can cost.

use std::time::Duration;

use spotfall_core::addons::{self, EBS_DRIVER};
use spotfall_core::layout::Fleets;
use spotfall_core::names::SELFTEST_GROUP;
use spotfall_core::pool::{Pool, PoolState};
use spotfall_core::spec::{Group, Lifecycle, Spec};
use spotfall_core::time::{HOURS_A_MONTH, Timestamp, minutes};
use spotfall_core::units::Rate;
use spotfall_engine::round::Memory;
use spotfall_engine::selftest::Request;
use spotfall_engine::status::{Phase, Status};
use spotfall_engine::store::Inventory;

use crate::Refused;
use crate::removal::REMOVAL_LIMIT;

const RUN_LIMIT: Duration = minutes(45);
/// A run whose command has died ends after this long.
pub(crate) const HOLD: Duration = minutes(5);
/// One node, and its replacement.
const NODES: f64 = 2.0;
/// Each zone takes two of the cluster's node groups.
const NODE_GROUP_ZONES: usize = 2;
/// Five action-minutes at the dearest Region's price. The action runs for about two.
const EXPERIMENT_USD: f64 = 0.60;
/// Those of io2 in us-east-1, the dearest kind of volume that a group can have.
const MONTHLY_USD_PER_GIB: f64 = 0.125;
const MONTHLY_USD_PER_IOPS: f64 = 0.065;

/// What the state table has on the cluster.
pub(crate) struct Standing {
    pub spec: Spec,
    pub status: Status,
    pub inventory: Inventory,
    pub memory: Memory,
    pub now: Timestamp,
}

impl Standing {
    pub fn check_lifecycle(&self) -> Result<(), Refused> {
        let state = match self.spec.lifecycle {
            Lifecycle::Active => return Ok(()),
            Lifecycle::Observe => "is only observed, so Spotfall launches nothing in it; apply lifecycle: active first",
            Lifecycle::Paused => "is paused, so Spotfall launches nothing in it; run `spotfall resume` first",
            Lifecycle::Destroy => "is partly or wholly destroyed",
        };
        Err(Refused(format!("{} {state}", self.spec.cluster_name)))
    }

    fn check_health(&self) -> Result<(), Refused> {
        let name = &self.spec.cluster_name;
        if let Some(run) = self.status.provisioning.as_ref().filter(|run| run.phase == Phase::Blocked) {
            let why = run.message.as_deref().unwrap_or_default();
            return Err(Refused(format!("the provisioning of {name} is blocked: {why}")));
        }
        let mut controls =
            self.memory.controls.iter().filter(|known| known.ended.is_none()).map(|known| &known.control);
        if let Some(control) = controls.find(|control| control.is_in_force(self.now)) {
            return Err(Refused(format!("Spotfall has been asked to {control}; run the selftest afterwards")));
        }
        if self.spec.groups().contains_key(SELFTEST_GROUP) {
            return Err(Refused(format!("the spec has a group named {SELFTEST_GROUP}, which the selftest needs")));
        }
        Ok(())
    }

    fn check_room(&self, pool: &Pool) -> Result<(), Refused> {
        let (spec, capacity) = (&self.spec, self.status.capacity.clone().unwrap_or_default());
        let (gpus, price) = (pool.shape.gpus, pool.list_price_micros);
        let limit = if capacity.gpus + gpus > spec.gpu_policy_max_total {
            format!(
                "{gpus}, and {} of gpu_policy_max_total's {} are in use",
                capacity.gpus.0, spec.gpu_policy_max_total.0
            )
        } else if let Some(cap) = spec.cost_cap().filter(|cap| Rate(capacity.hourly_cost().0 + price.0) > *cap) {
            format!("up to {price}, and {} of max_hourly_cost's {cap} is in use", capacity.hourly_cost())
        } else {
            return Ok(());
        };
        Err(Refused(format!("the selftest's node needs {limit}; it takes no room from other pods, so try again later")))
    }
}

pub(crate) struct Proposal {
    pub like: String,
    pub group: Group,
    pub instance_type: String,
    zones: Vec<String>,
    with_volume: bool,
    on_demand_price: Rate,
}

impl Proposal {
    /// It keeps to a type and to zones that the group has pools for, which EC2 is known to offer.
    pub fn of(standing: &Standing, wanted: Option<&str>) -> Result<Proposal, Refused> {
        standing.check_lifecycle()?;
        standing.check_health()?;
        let Standing { spec, inventory, .. } = standing;
        let groups = &spec.gpu_worker_groups;
        if groups.is_empty() {
            return Err(Refused(format!("{} has no GPU group to test", spec.cluster_name)));
        }
        if let Some(name) = wanted.filter(|name| !groups.contains_key(*name)) {
            let names = Vec::from_iter(groups.keys().map(String::as_str)).join(", ");
            return Err(Refused(format!("there is no GPU group {name}; the groups are {names}")));
        }
        let of_fleets = inventory.fleets.as_ref().map(Fleets::pools).unwrap_or_default();
        let is_usable = |pool: &&Pool| {
            pool.state == PoolState::Usable && !pool.outdated && wanted.is_none_or(|name| pool.group == name)
        };
        let pools = || inventory.pools.iter().chain(&of_fleets).filter(is_usable);
        let candidates =
            pools().filter_map(|pool| Some((pool, groups.get(&pool.group)?, pool.instance_types.first()?)));
        let (pool, group, instance_type) =
            candidates.min_by_key(|(pool, ..)| pool.list_price_micros).ok_or_else(|| {
                Refused("there is no pool to copy yet; try again once `spotfall status` says ready".to_owned())
            })?;
        standing.check_room(pool)?;

        let alike = pools().filter(|other| other.group == pool.group && other.instance_types.contains(instance_type));
        let mut zones: Vec<_> = alike.map(|other| other.zone.clone()).collect();
        zones.sort();
        zones.dedup();
        if !group.is_fleet() {
            zones.truncate(NODE_GROUP_ZONES);
        }
        Ok(Proposal {
            like: pool.group.clone(),
            group: group.clone(),
            instance_type: instance_type.clone(),
            zones,
            with_volume: spec.create_cluster && addons::wanted(spec).contains_key(EBS_DRIVER),
            on_demand_price: pool.list_price_micros,
        })
    }

    pub fn request(&self, now: Timestamp) -> Request {
        Request {
            started_at: now,
            ends_at: now + RUN_LIMIT,
            held_until: now + HOLD,
            like: self.like.clone(),
            instance_type: self.instance_type.clone(),
            zones: self.zones.clone(),
            with_volume: self.with_volume,
        }
    }

    /// Both nodes On-Demand, for as long as a run and its removal may take.
    pub fn most_usd(&self) -> f64 {
        let node = &self.group.node;
        let gib = self.group.disk_size + node.containerd_disk_size.unwrap_or(0);
        let iops = node.disk_iops.unwrap_or(0) * (1 + u32::from(node.containerd_disk_size.is_some()));
        let volumes =
            (f64::from(gib) * MONTHLY_USD_PER_GIB + f64::from(iops) * MONTHLY_USD_PER_IOPS) / HOURS_A_MONTH as f64;
        let hours = (RUN_LIMIT + REMOVAL_LIMIT).as_secs_f64() / 3600.0;
        ((NODES * hours * (self.on_demand_price.usd() + volumes) + EXPERIMENT_USD) * 100.0).ceil() / 100.0
    }

    pub fn in_words(&self, cluster: &str, region: &str) -> String {
        let Proposal { like, instance_type, on_demand_price, .. } = self;
        let volume = if self.with_volume { ", and one with an EBS volume of 1 GiB" } else { "" };
        format!(
            "In {cluster} ({region}), the selftest will:\n  \
             launch one Spot {instance_type} in {}, built like group {like}, in the tainted group {SELFTEST_GROUP};\n  \
             run a pod with one GPU on it{volume};\n  \
             interrupt it with AWS Fault Injection Service, and launch one replacement;\n  \
             remove all of this, also after Ctrl-C.\n\
             It uses On-Demand if Spot cannot be had, and stops if one of your pods needs its room.\n\
             It can cost up to ${:.2}: two nodes for an hour at {on_demand_price}, their volumes and the experiment.",
            self.zones.join(" or "),
            self.most_usd()
        )
    }
}
