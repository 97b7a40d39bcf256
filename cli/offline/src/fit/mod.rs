//! `spotfall fit`: one run of the planner, on a cluster with no nodes and Spot to be had.

mod spot_risks;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;
use spotfall_core::karpenter;
use spotfall_core::kubernetes::{ClusterView, Pod, Resources};
use spotfall_core::pool::{Pool, PoolState};
use spotfall_core::reason::{LaunchCause, WaitReason};
use spotfall_core::spec::{Lifecycle, Pricing, Spec};
use spotfall_core::time::Timestamp;
use spotfall_core::units::{CapacityType, GpuCount, Rate, count, counted};
use spotfall_engine::round::{Memory, Round, Snapshot, Violation, decide};
use spotfall_launch::node_groups::ScalingGroup;
use spotfall_sim::START;

use crate::input::{Refusal, price_ratio};
use crate::{Report, assumed, document, manifests};

/// In a line of text. JSON has them all.
const MAX_TYPES_SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// A YAML, JSON or .tfvars file
    spec: PathBuf,
    /// Kubernetes manifests in YAML or JSON: files, folders, or - for standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The Spot price, as a share of On-Demand
    #[arg(long, value_name = "RATIO", default_value = "0.4", value_parser = price_ratio)]
    spot_price_ratio: f64,
}

#[derive(Serialize)]
struct Launch<'a> {
    #[serde(skip)]
    pool: &'a Pool,
    group: &'a str,
    zone: &'a str,
    capacity_type: CapacityType,
    /// All that may be launched, with the first choice first. The other figures are that one's.
    instance_types: Vec<&'a str>,
    nodes: u32,
    gpus: GpuCount,
    /// Those of `nodes` that add nothing to the cost.
    prepaid_nodes: u32,
    hourly_cost: f64,
    /// Of one node, before DaemonSets.
    allocatable: &'a Resources,
}

pub fn run(arguments: &Arguments) -> Result<Report, Refusal> {
    let spec = Spec { lifecycle: Lifecycle::Observe, ..document::read(&arguments.spec)?.accept()? };
    let manifests = manifests::read(&spec, &arguments.files)?;
    let (mut warnings, passed_over) =
        (Vec::from_iter(manifests.warnings.clone()), Vec::from_iter(manifests.passed_over.clone()));
    let (snapshot, plan) = plan(&spec, just_created(manifests.into_view()), arguments.spot_price_ratio)?;

    let is_kept_anyway = |cause| matches!(cause, LaunchCause::MinimumSize | LaunchCause::Spare);
    let pools = Vec::from_iter(snapshot.all_pools());
    let mut launch = launches(&plan, &pools, |cause| !is_kept_anyway(cause));
    let mut kept_anyway = launches(&plan, &pools, is_kept_anyway);
    price(launch.iter_mut().chain(&mut kept_anyway).collect(), &spec.pricing);
    let waits =
        || plan.pod_waits.iter().filter(|wait| !matches!(wait.reason, WaitReason::NodeComing | WaitReason::Scheduler));
    let unplaced = waits().flat_map(|wait| {
        let (reason, message) = (wait.reason.code(), wait.reason.to_string());
        wait.pods.iter().map(move |pod| json!({ "pod": format!("{}/{}", pod.namespace, pod.name), "reason": reason, "message": message }))
    });
    let unplaced: Vec<_> = unplaced.collect();
    let waiting: BTreeSet<_> = waits().flat_map(|wait| &wait.pods).map(|pod| &pod.uid).collect();
    let all_pods = || snapshot.kubernetes.iter().flat_map(|view| &view.pods);
    warnings.extend(karpenter_hint(&spec, all_pods().filter(|pod| waiting.contains(&pod.uid))));
    let placed = all_pods().filter(|pod| !waiting.contains(&pod.uid));
    let launched: Vec<_> = launch.iter().chain(&kept_anyway).map(|each| each.pool).collect();
    warnings.extend(spot_risks::warnings(placed, &launched, spec.karpenter_labels));
    let pods = count(plan.pod_waits.iter().flat_map(|wait| &wait.pods));
    let cost = Rate::of_usd(launch.iter().map(|each| each.hourly_cost).sum());

    let mut lines: Vec<_> = warnings.iter().map(|warning| format!("warning: {warning}")).collect();
    lines.extend(
        (!passed_over.is_empty())
            .then(|| format!("Passed over, as not known to create pods: {}", passed_over.join(", "))),
    );
    lines.extend(launch.iter().map(|each| format!("launch  {}", describe(each))));
    lines.extend(kept_anyway.iter().map(|each| format!("keep    {}, for the group's size or spares", describe(each))));
    for wait in waits() {
        let names: Vec<_> = wait.pods.iter().take(3).map(|pod| pod.name.as_str()).collect();
        let more = if wait.pods.len() > names.len() {
            format!(" and {} more", wait.pods.len() - names.len())
        } else {
            String::new()
        };
        lines.push(format!("wait    {}{more}: {}", names.join(", "), wait.reason));
    }
    lines.push(format!(
        "{} of {} would run, for {cost} at us-east-1 prices with Spot at {:.0}% of On-Demand{}.",
        pods - count(&unplaced),
        counted(pods, "pod"),
        arguments.spot_price_ratio * 100.0,
        spec.pricing.describe().map(|terms| format!("'s list price, and {terms}")).unwrap_or_default()
    ));
    let json = json!({
        "launch": launch,
        "kept_anyway": kept_anyway,
        "unplaced": unplaced,
        "pods": pods,
        "hourly_cost": cost.usd(),
        "warnings": warnings,
        "passed_over": passed_over,
    });
    Ok(Report { text: lines.join("\n"), json, succeeded: true })
}

/// Otherwise a gang would seem to have waited for its missing members since 1970.
fn just_created(mut view: ClusterView) -> ClusterView {
    let undated = view.pods.iter_mut().filter(|pod| pod.gang.is_some() && pod.created_at == Timestamp::default());
    undated.for_each(|pod| pod.created_at = START);
    view
}

fn describe(launch: &Launch) -> String {
    let Launch { nodes, group, zone, capacity_type, gpus, .. } = launch;
    let (shown, others) = launch.instance_types.split_at(launch.instance_types.len().min(MAX_TYPES_SHOWN));
    let more = if others.is_empty() { String::new() } else { format!(" or {}", counted(count(others), "other type")) };
    let (types, cost) = (shown.join(" or ") + &more, Rate::of_usd(launch.hourly_cost));
    let prepaid = if launch.prepaid_nodes > 0 { format!(", {} prepaid", launch.prepaid_nodes) } else { String::new() };
    format!("{nodes} x {types} ({group}, {capacity_type} in {zone}{prepaid}): {gpus}, {cost}")
}

/// The rows share the prepaid nodes, so they are priced together.
fn price(rows: Vec<&mut Launch>, pricing: &Pricing) {
    let nodes = rows.iter().flat_map(|row| {
        let node = (row.instance_types.first().copied().unwrap_or_default(), row.capacity_type, row.pool.price());
        std::iter::repeat_n(node, row.nodes as usize)
    });
    let mut charges = pricing.bill(nodes).into_iter();
    for row in rows {
        let own = Vec::from_iter(charges.by_ref().take(row.nodes as usize));
        row.prepaid_nodes = count(own.iter().filter(|charge| charge.is_prepaid));
        row.hourly_cost = Rate(own.iter().map(|charge| charge.hourly.0).sum()).usd();
    }
}

/// If pods ask for narrower pools, it plans again as if the provisioner had built them.
pub fn plan(spec: &Spec, view: ClusterView, spot_price_ratio: f64) -> Result<(Snapshot, Round), Refusal> {
    let network = assumed::network(spec, &view, spot_price_ratio);
    let fleet_pools = assumed::fleet_pools(spec, &network)?;
    let mut snapshot = Snapshot { kubernetes: Some(view), fleet_pools, ..Snapshot::default() };
    let mut plan_with = |narrowings: &BTreeSet<_>| -> Result<Round, Refusal> {
        let pools = assumed::pools(spec, &network, narrowings)?;
        snapshot.scaling_groups = pools.iter().map(|pool| (pool.name.clone(), ScalingGroup::default())).collect();
        snapshot.pools = pools.into_iter().map(|pool| Pool { state: PoolState::Usable, ..pool }).collect();
        Ok(decide(spec, &snapshot, &Memory::default(), START).map_err(Violation::into_fault)?)
    };
    let mut round = plan_with(&BTreeSet::new())?;
    if !round.memory.narrower.is_empty() {
        round = plan_with(&round.memory.narrower.wanted())?;
    }
    Ok((snapshot, round))
}

/// One row, not yet priced, for the launches that have the same first choice and the same types.
fn launches<'a>(plan: &Round, pools: &[&'a Pool], wanted: impl Fn(LaunchCause) -> bool) -> Vec<Launch<'a>> {
    let mut sizes = BTreeMap::<_, u32>::new();
    for launch in plan.launches.iter().filter(|launch| wanted(launch.cause)) {
        let choices = std::iter::once(&launch.offering).chain(&launch.alternatives);
        let mut seen = BTreeSet::new();
        let types = choices.filter_map(|index| pools.get(*index)).flat_map(|pool| &pool.instance_types);
        let types: Vec<_> = types.map(String::as_str).filter(|name| seen.insert(*name)).collect();
        *sizes.entry((launch.offering, types)).or_default() += launch.nodes;
    }
    let row = |((first, instance_types), nodes): ((usize, _), u32)| {
        let pool = *pools.get(first)?;
        Some(Launch {
            pool,
            group: &pool.group,
            zone: &pool.zone,
            capacity_type: pool.capacity_type,
            instance_types,
            nodes,
            gpus: pool.shape.gpus * nodes,
            prepaid_nodes: 0,
            hourly_cost: 0.0,
            allocatable: &pool.allocatable,
        })
    };
    sizes.into_iter().filter_map(row).collect()
}

fn karpenter_hint<'a>(spec: &Spec, waiting: impl Iterator<Item = &'a Pod>) -> Option<String> {
    let mut selectors =
        waiting.flat_map(|pod| pod.requirements.all_label_requirements().map(move |rule| (pod, &rule.key)));
    let (pod, key) = selectors.find(|(_, key)| karpenter::is_well_known(key)).filter(|_| !spec.karpenter_labels)?;
    Some(format!("{} selects on {key}, which nodes have only with karpenter_labels: true", pod.full_name()))
}
