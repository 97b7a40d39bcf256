//! A group of nodes, and the keys that make the CPU group.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::{Fields, Reading, dollars, duration, flag, is_default, text, text_like, variant, whole};
use super::group_reader::{GroupReader, Kind};
use super::keys::{Key, keys};
use super::schema::Span;
use super::{
    GPU_DISK_GIB, InstanceRequirements, MAX_GROUP_SIZE, MAX_SUBNETS, NodeBudget, NodeOptions, OpenPorts, disruption,
    gpus, nodes, requirements, syntax,
};
use crate::catalog::InstanceType;
use crate::kubernetes::{Labels, Taint, TaintEffect};
use crate::time::{minutes, optional_span, seconds, span};
use crate::units::{CapacityType, GpuCount};

const CPU_DISK_GIB: u32 = 100;
const MAX_LABELS: usize = 30;
const MAX_TAINTS: usize = 20;
const MAX_RESERVATIONS: usize = 10;
const MAX_ZONES: usize = 12;
const MAX_PREFETCHED_IMAGES: usize = 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LaunchMode {
    #[default]
    NodeGroup,
    Fleet,
}

keys! {
    #[serde(default)]
    pub struct Group(key, reader: &GroupReader, kind: Kind, usual: &Group) {
        /// `fleet` launches instances directly, and `node_group` through EKS managed node groups.
        launch_mode: LaunchMode = key.or(variant, usual.launch_mode),
        /// Chooses the types by what they have, in place of `instance_types`.
        #[serde(skip_serializing_if = "is_default")]
        instance_requirements: Option<InstanceRequirements> = key.map(InstanceRequirements::read),
        /// Required, unless there are `instance_requirements`.
        instance_types: Vec<String> = named_types(key, (reader, kind), launch_mode, instance_requirements.as_ref()),
        capacity_type: CapacityType = key.or(variant, usual.capacity_type),
        /// Nodes, Spot and On-Demand together.
        max_size: u32 [required] = key.or(size, MAX_GROUP_SIZE),
        /// Nodes that are kept even when idle.
        min_size: u32 = key.or(size, 0),
        /// Nodes that are held for the group's first ten minutes.
        desired_size: u32 =
            Sizes { min: min_size, desired: key.or(size, min_size), max: max_size }.review(key.fields, "").desired,
        /// Empty nodes that are kept Ready ahead of demand.
        spare_nodes: u32 = key.or(size, usual.spare_nodes),
        /// Whether a spare is On-Demand while Spot cannot be had. Those that are kept after a notice always may be.
        spare_fallback: bool = key.or(flag, usual.spare_fallback),
        /// The group's own cap on physical GPUs, up to `gpu_policy_max_per_group`.
        #[serde(skip_serializing_if = "is_default")]
        max_gpus: Option<GpuCount> = key.get(whole(0, 100_000)).map(GpuCount),
        /// The root volume, in GiB.
        disk_size: u32 = key.or(whole(20, 16_384), if kind == Kind::Cpu { CPU_DISK_GIB } else { usual.disk_size }),
        labels: Labels = key.at_most(MAX_LABELS, key.string_map(syntax::label)),
        #[schemars(with = "Vec<TaintKeys>")]
        taints: Vec<Taint> = taints(key).unwrap_or_else(|| reader.usual_taints(&instance_types)),
        /// On the group's instances and volumes, beside the cluster's tags.
        #[serde(skip_serializing_if = "is_default")]
        tags: BTreeMap<String, String> = super::tags(key),
        /// By default, the cluster's worker subnets.
        #[serde(skip_serializing_if = "is_default")]
        subnet_ids: Vec<String> = key.at_most(MAX_SUBNETS, key.list(syntax::subnet_id)),
        /// By default, those that have a subnet and offer the type: all in fleet mode, and otherwise the first three.
        zones: Vec<String> = key.at_most(MAX_ZONES, key.list(text_like("a zone name such as us-east-1a", syntax::is_place))),
        /// Pods of a higher group are served first when a cap is short.
        priority: i32 = key.or(whole(-1_000_000, 1_000_000), usual.priority),
        /// Where a pod fits several groups, the highest is preferred.
        weight: u32 = key.or(whole(0, 100), usual.weight),
        /// Whether On-Demand is bought while Spot cannot be had.
        on_demand_fallback: bool = key.or(flag, usual.on_demand_fallback),
        /// For the fallback nodes.
        fallback_instance_types: Vec<String> = {
            let is_a_copy = instance_requirements.is_some() && key.raw() == key.fields.raw("instance_types");
            let named = if is_a_copy { None } else { reader.types(key, kind, launch_mode) };
            named.unwrap_or_else(|| instance_types.clone())
        },
        /// The most fallback nodes.
        fallback_max_size: u32 = key.or(size, max_size),
        /// How long to wait for Spot before paying for On-Demand.
        #[serde(with = "span")]
        #[schemars(with = "Span")]
        fallback_after: Duration = key.or(duration, usual.fallback_after),
        /// This many of the nodes in use are On-Demand.
        on_demand_floor: u32 = key.or(size, usual.on_demand_floor),
        /// How long before a noticed instance ends its pods are evicted.
        #[serde(with = "span")]
        #[schemars(with = "Span")]
        drain_before: Duration = key.or(duration, usual.drain_before),
        /// How long Spot must have lasted before a return. Learnt, unless it is set.
        #[serde(with = "optional_span")]
        #[schemars(with = "Option<Span>")]
        return_after: Option<Duration> = key.get(wait),
        /// How long a node may be idle, or underused.
        #[serde(with = "span")]
        #[schemars(with = "Span")]
        scale_down_after: Duration = key.or(wait, usual.scale_down_after),
        /// The age at which a node is replaced. By default, never.
        #[serde(with = "optional_span", skip_serializing_if = "is_default")]
        #[schemars(with = "Option<Span>")]
        expire_after: Option<Duration> = key.get(lifetime).flatten(),
        /// Whether a Deployment's new pod is Ready before the one that moves is evicted.
        hand_over: bool = key.or(flag, usual.hand_over),
        /// Pulled onto spare and replacement nodes before any pod moves there.
        #[serde(skip_serializing_if = "is_default")]
        prefetch_images: Vec<String> = key.at_most(MAX_PREFETCHED_IMAGES, key.list(syntax::image_reference)),
        /// What an hour of a pod's downtime is worth, in hours of its node at the On-Demand price.
        downtime_cost: u32 = key.or(whole(0, 1000), usual.downtime_cost),
        /// Whether a higher priority may evict its pods.
        preemptible: bool = key.or(flag, usual.preemptible),
        /// Whether underused nodes are merged or swapped for cheaper ones.
        consolidate: bool = key.or(flag, usual.consolidate),
        /// How many nodes may be disrupted at once, for which reasons and when.
        #[serde(skip_serializing_if = "is_default")]
        disruption_budgets: Vec<NodeBudget> = disruption::read(key),
        /// Whether a node with a broken GPU, or another fault that the node monitoring agent reports, is replaced.
        repair: bool = key.or(flag, usual.repair),
        /// How long a gang may hold only some of its nodes.
        #[serde(with = "span")]
        #[schemars(with = "Span")]
        gang_timeout: Duration = key.or(wait, usual.gang_timeout),
        /// How many pods may share one GPU.
        gpu_time_slices: u32 = key.or(whole(1, 64), usual.gpu_time_slices),
        /// Dollars an hour for one node. No Spot is bought above it.
        max_spot_price: Option<f64> = key.get(dollars),
        /// On-Demand Capacity Reservations and Capacity Blocks, which are used first.
        capacity_reservation_ids: Vec<String> = key.at_most(MAX_RESERVATIONS, key.list(reservation_id)),
        /// Whether nothing is bought outside the reservations.
        reservations_only: bool = key.or(flag, usual.reservations_only),
        open_ports: Vec<OpenPorts> = nodes::open_ports(key),
        #[serde(flatten)]
        node: NodeOptions = NodeOptions::read(key.fields),
    }
}

keys! {
    pub(super) struct TaintKeys(given) {
        key: String [required] = given.get(text).unwrap_or_default(),
        value: String = given.get(text).unwrap_or_default(),
        /// NO_SCHEDULE, PREFER_NO_SCHEDULE or NO_EXECUTE, or as Kubernetes spells them.
        #[schemars(with = "String")]
        effect: TaintEffect [required] = given.or(taint_effect, TaintEffect::NoSchedule),
    }
}

keys! {
    /// A default gives way to the sizes that are set, so that `cpu_node_max_size: 1` alone is never an error.
    pub struct CpuNodes(key, reader: &GroupReader) {
        #[serde(default)]
        cpu_launch_mode: LaunchMode = key.get(variant).unwrap_or_default(),
        cpu_node_instance_types: Vec<String> = reader.types_or(key, Kind::Cpu, &["m5.xlarge", "m5.2xlarge"]),
        cpu_capacity_type: CapacityType = key.or(variant, CapacityType::OnDemand),
        cpu_node_max_size: u32 = key.or(size, 10),
        cpu_node_min_size: u32 = {
            let desired = key.fields.raw("cpu_node_desired_size").and_then(|desired| size(desired).ok());
            key.or(size, desired.into_iter().fold(cpu_node_max_size.min(2), u32::min))
        },
        cpu_node_desired_size: u32 = key.or(size, cpu_node_max_size.min(3).max(cpu_node_min_size)),
    }
}

// For keys that a stored spec lacks.
impl Default for Group {
    fn default() -> Group {
        Group::with_defaults(Vec::new(), CapacityType::Spot, Sizes { min: 0, desired: 0, max: 0 })
    }
}

impl Group {
    pub(super) fn with_defaults(instance_types: Vec<String>, capacity_type: CapacityType, sizes: Sizes) -> Group {
        Group {
            launch_mode: LaunchMode::NodeGroup,
            instance_requirements: None,
            fallback_instance_types: instance_types.clone(),
            instance_types,
            min_size: sizes.min,
            desired_size: sizes.desired,
            max_size: sizes.max,
            capacity_type,
            spare_nodes: 0,
            spare_fallback: true,
            max_gpus: None,
            disk_size: GPU_DISK_GIB,
            labels: Labels::new(),
            taints: Vec::new(),
            tags: BTreeMap::new(),
            subnet_ids: Vec::new(),
            zones: Vec::new(),
            priority: 0,
            weight: 0,
            on_demand_fallback: true,
            fallback_max_size: sizes.max,
            fallback_after: Duration::ZERO,
            on_demand_floor: 0,
            drain_before: minutes(2),
            return_after: None,
            scale_down_after: minutes(5),
            expire_after: None,
            hand_over: false,
            prefetch_images: Vec::new(),
            downtime_cost: 10,
            preemptible: false,
            consolidate: true,
            disruption_budgets: Vec::new(),
            repair: true,
            gang_timeout: minutes(10),
            gpu_time_slices: 1,
            max_spot_price: None,
            capacity_reservation_ids: Vec::new(),
            reservations_only: false,
            open_ports: Vec::new(),
            node: NodeOptions::default(),
        }
    }

    pub fn is_fleet(&self) -> bool {
        self.launch_mode == LaunchMode::Fleet
    }

    /// The key that chose its types.
    pub(super) fn types_key(&self) -> &'static str {
        if self.instance_requirements.is_some() { "instance_requirements" } else { "instance_types" }
    }

    /// Whether the spec allows the type, even if the limit on a group's types left it out.
    pub fn admits(&self, found: &InstanceType, capacity_type: CapacityType) -> bool {
        let meets_requirements = |wanted: &InstanceRequirements| wanted.admits(found, &self.node);
        self.offers().filter(|(offered, _)| *offered == capacity_type).any(|(_, types)| {
            types.contains(&found.name)
                || (types == self.instance_types && self.instance_requirements.as_ref().is_some_and(meets_requirements))
        })
    }

    pub fn needs_a_security_group(&self) -> bool {
        self.node.efa || !self.open_ports.is_empty()
    }

    pub fn falls_back(&self) -> bool {
        self.capacity_type == CapacityType::Spot && self.on_demand_fallback
    }

    /// Each kind of capacity that the group may buy, with its instance types.
    pub fn offers(&self) -> impl Iterator<Item = (CapacityType, &[String])> {
        let buys_on_demand =
            self.falls_back() || (self.capacity_type == CapacityType::Spot && self.on_demand_floor > 0);
        let fallback = buys_on_demand.then_some((CapacityType::OnDemand, self.fallback_instance_types.as_slice()));
        std::iter::once((self.capacity_type, self.instance_types.as_slice())).chain(fallback)
    }
}

impl CpuNodes {
    pub(super) fn sizes(&self) -> Sizes {
        Sizes { min: self.cpu_node_min_size, desired: self.cpu_node_desired_size, max: self.cpu_node_max_size }
    }

    pub(super) fn group(&self) -> Group {
        let group = Group::with_defaults(self.cpu_node_instance_types.clone(), self.cpu_capacity_type, self.sizes());
        Group { launch_mode: self.cpu_launch_mode, disk_size: CPU_DISK_GIB, ..group }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Sizes {
    pub min: u32,
    pub desired: u32,
    pub max: u32,
}

impl Sizes {
    /// `prefix` is what their keys start with.
    pub fn review(self, fields: &Fields, prefix: &str) -> Sizes {
        let Sizes { min, desired, max } = self;
        let [min_key, desired_key, max_key] = ["min", "desired", "max"].map(|name| format!("{prefix}{name}_size"));
        if min > max {
            fields.error(&min_key, format!("{min} is above {max_key} ({max})"));
        } else if !(min..=max).contains(&desired) {
            fields.error(&desired_key, format!("{desired} is not between {min_key} ({min}) and {max_key} ({max})"));
        }
        self
    }
}

/// Also judges the keys against each other.
pub(super) fn read(fields: &Fields, reader: &GroupReader, kind: Kind) -> Group {
    let faults = fields.findings.errors.borrow().len();
    let mut group = Group::read(fields, reader, kind, &Group::default());
    // Requirements that were read only in part would match the wrong types.
    let is_sound = fields.findings.errors.borrow().len() == faults && !fields.findings.is_full();
    if let Some(wanted) = group.instance_requirements.as_mut().filter(|_| is_sound) {
        group.instance_types = requirements::resolve(wanted, &group.node, (reader, kind), fields);
        if group.fallback_instance_types.is_empty() {
            group.fallback_instance_types.clone_from(&group.instance_types);
        }
        if !fields.has("taints") {
            group.taints = reader.usual_taints(&group.instance_types);
        }
    }
    nodes::review(fields, &group, reader.catalog);
    gpus::review(fields, &group, reader.catalog);
    if group.reservations_only && group.capacity_reservation_ids.is_empty() {
        fields.error("reservations_only", "needs capacity_reservation_ids");
    }
    if group.max_spot_price.is_some() && group.capacity_type != CapacityType::Spot {
        fields.warn("max_spot_price", "has no effect on an On-Demand group");
    }
    let sizes = [("max_size", group.max_size), ("fallback_max_size", group.fallback_max_size)];
    if let Some((key, size)) = sizes.into_iter().find(|(_, size)| group.on_demand_floor > *size) {
        fields.error("on_demand_floor", format!("{} is above {key} ({size})", group.on_demand_floor));
    }
    if group.spare_nodes > group.max_size {
        fields.error("spare_nodes", format!("{} is above max_size ({})", group.spare_nodes, group.max_size));
    }
    if group.max_gpus.is_some() && kind == Kind::Cpu {
        fields.warn("max_gpus", "has no effect on a CPU group");
    }
    group
}

/// None beside requirements, which are resolved once the group's other keys have been read.
fn named_types(
    key: Key,
    (reader, kind): (&GroupReader, Kind),
    mode: LaunchMode,
    wanted: Option<&InstanceRequirements>,
) -> Vec<String> {
    match (key.raw().is_some(), key.fields.has("instance_requirements")) {
        (true, false) => return reader.types(key, kind, mode).unwrap_or_default(),
        (false, false) => key.error("is required, unless there are instance_requirements"),
        (true, true) if !wanted.is_some_and(|wanted| wanted.resolved) => {
            key.fields.error("instance_requirements", "takes the place of instance_types; remove one of them");
        }
        (_, true) => {}
    }
    Vec::new()
}

/// Karpenter spells the default `Never`.
fn lifetime(value: &Value) -> Reading<Option<Duration>> {
    if text(value).is_ok_and(|word| word.eq_ignore_ascii_case("never")) { Ok(None) } else { duration(value).map(Some) }
}

pub(super) fn size(value: &Value) -> Reading<u32> {
    whole(0, MAX_GROUP_SIZE.into())(value)
}

fn wait(value: &Value) -> Reading<Duration> {
    Some(duration(value)?).filter(|span| *span >= seconds(10)).ok_or_else(|| "must be at least 10s".to_owned())
}

fn reservation_id(value: &Value) -> Reading<String> {
    text_like("a reservation id such as cr-0a1b2c3d", |id| syntax::is_id("cr-", id))(value)
}

pub(super) fn taints(key: Key) -> Option<Vec<Taint>> {
    let read = |fields: &Fields| {
        let TaintKeys { key, value, effect } = TaintKeys::read(fields);
        // A key that is missing, or is not text, has been refused already.
        if fields.raw("key").is_some_and(|key| text(key).is_ok()) {
            fields.findings.check(&fields.path_of("key"), syntax::key_and_value(&key, &value));
        }
        Taint { key, value, effect }
    };
    Some(key.at_most(MAX_TAINTS, key.maps(read)?))
}

fn taint_effect(value: &Value) -> Reading<TaintEffect> {
    TaintEffect::parse(&text(value)?)
        .ok_or_else(|| format!("expected NO_SCHEDULE, PREFER_NO_SCHEDULE or NO_EXECUTE, found {value}"))
}
