//! Which pools a spec calls for.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::{Catalog, InstanceType};
use crate::kubernetes::Labels;
use crate::names::{GPU_RESOURCE, GPU_SLICES_LABEL, NODE_KIND_LABEL, POOL_PREFIX, fingerprint, slug};
use crate::pool::{Pool, PoolState, Shape};
use crate::spec::{GPU_DISK_GIB, Group, Spec};
use crate::time::Timestamp;
use crate::units::{CapacityType, PoolName, Rate};
use crate::version::Version;

/// Each zone multiplies the node groups, and a cluster may have 30 by default.
const DEFAULT_ZONES: usize = 3;

#[derive(Debug, Clone, Default)]
pub struct Zone {
    pub subnets: BTreeSet<String>,
    pub instance_types: BTreeSet<String>,
    /// Dollars an hour, by instance type.
    pub spot_prices: BTreeMap<String, f64>,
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

/// What a layout depends on, beside the spec.
#[derive(Clone, Copy)]
pub struct Ground<'a> {
    pub network: &'a Network,
    pub catalog: &'a Catalog,
    /// The control plane's, which new node groups must match.
    pub version: Version,
    pub now: Timestamp,
}

/// The CPU group's come first, since the cluster's own pods wait for them.
pub fn pools(spec: &Spec, ground: Ground) -> Result<Vec<Pool>, LayoutError> {
    let mut pools = Vec::new();
    for (name, group) in &spec.groups() {
        if let Some(zone) = group.zones.iter().find(|zone| !ground.network.contains_key(*zone)) {
            return Err(LayoutError::NoSubnet { group: name.clone(), zone: zone.clone() });
        }
        for (capacity_type, type_names) in group.offers() {
            let before = pools.len();
            for types in by_shape(type_names, ground.catalog).into_values() {
                let zones =
                    ground.network.iter().filter(|(zone, _)| group.zones.is_empty() || group.zones.contains(zone));
                let placed = zones.filter_map(|(zone_name, zone)| {
                    let offered: Vec<_> =
                        types.iter().copied().filter(|found| zone.instance_types.contains(&found.name)).collect();
                    let site = Site { zone: zone_name, subnets: zone.subnets.iter().cloned().collect(), capacity_type };
                    let mut pool = pool(name, site, &offered, group.disk_size, ground)?;
                    pool.allocatable.gpus *= u64::from(group.gpu_time_slices);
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
    pools.sort_by_key(|pool| pool.shape.has_gpus());
    Ok(pools)
}

/// How many pools the spec needs if every zone offers every type.
pub fn most_pools(spec: &Spec, catalog: &Catalog) -> usize {
    spec.groups()
        .values()
        .map(|group| zone_limit(group) * group.offers().map(|(_, types)| by_shape(types, catalog).len()).sum::<usize>())
        .sum()
}

fn zone_limit(group: &Group) -> usize {
    if group.zones.is_empty() { DEFAULT_ZONES } else { group.zones.len() }
}

fn shape_of(found: &InstanceType) -> Shape {
    Shape { gpus: found.nvidia_gpus, vcpus: found.vcpus, architecture: found.architecture }
}

fn by_shape<'c>(names: &[String], catalog: &'c Catalog) -> BTreeMap<Shape, Vec<&'c InstanceType>> {
    let mut types: Vec<_> = names.iter().filter_map(|name| catalog.get(name)).collect();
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
pub fn recover(name: PoolName, group: &str, site: Site, instance_types: &[String], ground: Ground) -> Option<Pool> {
    let (_, types) = by_shape(instance_types, ground.catalog).pop_last()?;
    Some(Pool { name, ..pool(group, site, &types, GPU_DISK_GIB, ground)? })
}

fn pool(group: &str, site: Site, types: &[&InstanceType], disk_gib: u32, ground: Ground) -> Option<Pool> {
    let cheapest = types.first()?;
    let mut allocatable = cheapest.allocatable(disk_gib);
    for other in types {
        allocatable.lower_to(&other.allocatable(disk_gib));
    }
    let spot_price = |found: &InstanceType| {
        let zone = ground.network.get(site.zone).filter(|_| site.capacity_type == CapacityType::Spot)?;
        zone.spot_prices.get(&found.name).copied().map(Rate::of_usd)
    };
    let price = |found: &InstanceType| spot_price(found).unwrap_or(Rate::of_usd(found.hourly_usd()));
    Some(Pool {
        spot_price_micros: types.iter().copied().filter_map(spot_price).min(),
        highest_price_micros: types.iter().copied().map(price).max(),
        list_price_micros: Rate::of_usd(cheapest.hourly_usd()),
        name: pool_name(group, &site, types, &format!("{disk_gib} GiB, {}", ground.version)),
        group: group.to_owned(),
        zone: site.zone.to_owned(),
        capacity_type: site.capacity_type,
        shape: shape_of(cheapest),
        instance_types: types.iter().map(|found| found.name.clone()).collect(),
        subnets: site.subnets,
        disk_gib,
        labels: Labels::new(),
        taints: Vec::new(),
        allocatable,

        state: PoolState::Creating,
        state_since: ground.now,
        outdated: false,
        updating: false,
        scaling_group: None,
    })
}

/// The name covers all that cannot be changed in place, so a change to any of it makes a new pool.
/// That includes the version: EKS's own upgrade would launch nodes with no regard for the caps.
fn pool_name(group: &str, site: &Site, types: &[&InstanceType], image: &str) -> PoolName {
    // In name order: a new price list must not replace anyone's nodes.
    let types: BTreeSet<_> = types.iter().map(|found| found.name.as_str()).collect();
    let parts: Vec<_> = [group, site.capacity_type.api_name(), image]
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
    let slices = (group.gpu_time_slices > 1).then(|| (GPU_SLICES_LABEL.to_owned(), group.gpu_time_slices.to_string()));
    let standard = standard.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned()));
    standard.chain(slices).chain(group.labels.clone()).collect()
}
