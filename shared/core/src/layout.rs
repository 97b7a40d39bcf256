//! Which pools a spec calls for.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::{self, InstanceType};
use crate::kubernetes::Labels;
use crate::names::{GPU_RESOURCE, NODE_KIND_LABEL, POOL_PREFIX, fingerprint, slug};
use crate::pool::{Pool, PoolState, Shape};
use crate::spec::{Group, Spec};
use crate::time::Timestamp;
use crate::units::{CapacityType, PoolName};

/// Each zone multiplies the node groups, and a cluster may have 30 by default.
const DEFAULT_ZONES: usize = 3;

#[derive(Debug, Clone, Default)]
pub struct Zone {
    pub subnets: BTreeSet<String>,
    pub instance_types: BTreeSet<String>,
}

/// The zones that have a worker subnet, by name.
pub type Network = BTreeMap<String, Zone>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error(
        "group {group} names the zone {zone}, where there is no worker subnet; add one to worker_node_subnet_ids, or change zones"
    )]
    NoSubnet { group: String, zone: String },
    #[error("no zone of group {group} offers {instance_types}; choose other instance types or zones")]
    NotOffered { group: String, instance_types: String },
}

pub fn pools(spec: &Spec, network: &Network, now: Timestamp) -> Result<Vec<Pool>, LayoutError> {
    let mut pools = Vec::new();
    for (name, group) in &spec.groups() {
        if let Some(zone) = group.zones.iter().find(|zone| !network.contains_key(*zone)) {
            return Err(LayoutError::NoSubnet { group: name.clone(), zone: zone.clone() });
        }
        for (capacity_type, type_names) in group.offers() {
            let before = pools.len();
            for types in by_shape(type_names).into_values() {
                let zones = network.iter().filter(|(zone, _)| group.zones.is_empty() || group.zones.contains(zone));
                let placed = zones.filter_map(|(zone_name, zone)| {
                    let offered: Vec<_> =
                        types.iter().copied().filter(|found| zone.instance_types.contains(&found.name)).collect();
                    let subnets = zone.subnets.iter().cloned().collect();
                    let pool = pool(name, Site { zone: zone_name, subnets, capacity_type }, &offered, now)?;
                    Some(Pool {
                        labels: labels(name, group, capacity_type, pool.shape),
                        taints: group.taints.clone(),
                        ..pool
                    })
                });
                pools.extend(placed.take(zone_limit(group)));
            }
            if pools.len() == before {
                return Err(LayoutError::NotOffered { group: name.clone(), instance_types: type_names.join(", ") });
            }
        }
    }
    Ok(pools)
}

/// How many pools the spec needs if every zone offers every type.
pub fn most_pools(spec: &Spec) -> usize {
    spec.groups()
        .values()
        .map(|group| zone_limit(group) * group.offers().map(|(_, types)| by_shape(types).len()).sum::<usize>())
        .sum()
}

fn zone_limit(group: &Group) -> usize {
    if group.zones.is_empty() { DEFAULT_ZONES } else { group.zones.len() }
}

fn shape_of(found: &InstanceType) -> Shape {
    Shape { gpus: found.nvidia_gpus, vcpus: found.vcpus, architecture: found.architecture }
}

fn by_shape(names: &[String]) -> BTreeMap<Shape, Vec<&'static InstanceType>> {
    let mut types: Vec<_> = names.iter().filter_map(|name| catalog::lookup(name)).collect();
    types.sort_by(|a, b| a.hourly_usd().total_cmp(&b.hourly_usd()).then(a.name.cmp(&b.name)));
    let mut shapes = BTreeMap::<_, Vec<_>>::new();
    for found in types {
        shapes.entry(shape_of(found)).or_default().push(found);
    }
    shapes
}

pub struct Site<'a> {
    pub zone: &'a str,
    pub subnets: Vec<String>,
    pub capacity_type: CapacityType,
}

/// Describes a node group of Spotfall's that the state table has no record of, so that its GPUs are still counted.
pub fn recover(name: PoolName, group: &str, site: Site, instance_types: &[String], now: Timestamp) -> Option<Pool> {
    let (_, types) = by_shape(instance_types).pop_last()?;
    Some(Pool { name, ..pool(group, site, &types, now)? })
}

fn pool(group_name: &str, site: Site, types: &[&InstanceType], now: Timestamp) -> Option<Pool> {
    let cheapest = types.first()?;
    let shape = shape_of(cheapest);
    let mut allocatable = cheapest.allocatable(shape.disk_gib());
    for other in types {
        allocatable.lower_to(&other.allocatable(shape.disk_gib()));
    }
    Some(Pool {
        name: pool_name(group_name, &site, types),
        group: group_name.to_owned(),
        zone: site.zone.to_owned(),
        capacity_type: site.capacity_type,
        shape,
        instance_types: types.iter().map(|found| found.name.clone()).collect(),
        subnets: site.subnets,
        labels: Labels::new(),
        taints: Vec::new(),
        allocatable,
        list_price_micros: (cheapest.hourly_usd() * 1e6).round() as u64,
        state: PoolState::Creating,
        state_since: now,
        scaling_group: None,
    })
}

/// The name covers all that EKS cannot change in place, so a change to any of it makes a new pool.
fn pool_name(group: &str, site: &Site, types: &[&InstanceType]) -> PoolName {
    // In name order: a new price list must not replace anyone's nodes.
    let types: BTreeSet<_> = types.iter().map(|found| found.name.as_str()).collect();
    let parts: Vec<_> = [group, site.capacity_type.api_name()]
        .into_iter()
        .chain(types)
        .chain(site.subnets.iter().map(String::as_str))
        .collect();
    let capacity = if site.capacity_type == CapacityType::Spot { "spot" } else { "od" };
    let zone = site.zone.rsplit('-').next().unwrap_or(site.zone);
    PoolName(format!("{POOL_PREFIX}{}-{}-{capacity}-{}", slug(group, 28), slug(zone, 6), &fingerprint(&parts)[..8]))
}

fn labels(group_name: &str, group: &Group, capacity_type: CapacityType, shape: Shape) -> Labels {
    let capacity_class = capacity_type.api_name().to_lowercase();
    let standard: &[(&str, &str)] = if shape.has_gpus() {
        &[
            (NODE_KIND_LABEL, "gpu"),
            ("role", "gpu-worker"),
            ("workload-type", "gpu-intensive"),
            ("ray.io/node-type", "worker"),
            ("ray.io/resource-type", "gpu"),
            (GPU_RESOURCE, "true"),
            ("capacity-class", &capacity_class),
            ("gpu-group", group_name),
        ]
    } else {
        &[(NODE_KIND_LABEL, "cpu"), ("capacity-class", &capacity_class)]
    };
    standard.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).chain(group.labels.clone()).collect()
}
