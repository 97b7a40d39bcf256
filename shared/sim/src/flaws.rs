//! Takes one of Spotfall's safety rules away, to show that the audit would notice.
//!
//! Each flaw falsifies what a pass reads, or what its call does. The checker is misled along with the planner, so it
//! is the world that has to notice, and no production code knows of flaws.

use std::sync::Arc;

use serde_json::Value;
use spotfall_core::kubernetes::{ClusterView, Deployments, Node, Placement, Pod, RequestStatus};
use spotfall_core::time::minutes;
use spotfall_engine::ports::Item;
use spotfall_engine::store::{ACCEPTED, CONTROLS, INVENTORY, MEMORY};
use spotfall_launch::fleets::Request;
use spotfall_launch::node_groups::ScalingGroup;

use crate::REGION;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flaw {
    IgnoresClusterCap,
    IgnoresGroupCap,
    IgnoresHourlyCost,
    ForgetsLaunches,
    TerminatesBusyNodes,
    SkipsScaleInProtection,
    EvictsProtectedPods,
    DeletesPods,
    LeavesCordons,
    IgnoresMaxSize,
    SurgesForPendingPods,
    EvictsJobs,
    TakesOldPodsForReady,
    OverlooksWorkOnBrokenNodes,
    ForgetsRefusals,
    IgnoresMaxGpus,
    ForgetsRequests,
    SplitsGangs,
    OverlooksNodelessInstances,
    NeverRestores,
    TakesReplacementsForReady,
    IgnoresMaxSurge,
    HoldsOnToEmptyNodes,
    IgnoresSelectors,
    OverlooksKeptClaims,
    IgnoresGangSizes,
    NamesAnotherZone,
    BelievesTheMonitor,
    SeesOneBrokenNode,
    RacesEks,
    IgnoresNodeBudgets,
    IgnoresPrepaidNodes,
    IgnoresControls,
    IgnoresEndTimes,
    ReplacesAnotherNode,
    IgnoresZonalShifts,
}

impl Flaw {
    pub(crate) fn falsify_item(self, item: &mut Item) {
        let (no_cap, body) = (Value::from(100_000), Arc::make_mut(&mut item.body));
        match (self, item.name.as_str()) {
            (Flaw::IgnoresClusterCap, ACCEPTED) => body["spec"]["gpu_policy_max_total"] = no_cap,
            (Flaw::IgnoresGroupCap, ACCEPTED) => body["spec"]["gpu_policy_max_per_group"] = no_cap,
            (Flaw::IgnoresHourlyCost, ACCEPTED) => body["spec"]["max_hourly_cost"] = Value::Null,
            (Flaw::IgnoresPrepaidNodes, ACCEPTED) => body["spec"]["prepaid_nodes"] = serde_json::json!({}),
            (Flaw::IgnoresMaxSize, ACCEPTED) => {
                let groups = body["spec"]["gpu_worker_groups"].as_object_mut().into_iter().flatten();
                groups
                    .for_each(|(_, group)| (group["max_size"], group["fallback_max_size"]) = (100.into(), 100.into()));
            }
            (Flaw::IgnoresMaxGpus, ACCEPTED) => {
                let groups = body["spec"]["gpu_worker_groups"].as_object_mut().into_iter().flatten();
                groups.for_each(|(_, group)| group["max_gpus"] = Value::Null);
            }
            (Flaw::IgnoresNodeBudgets, ACCEPTED) => {
                let groups = body["spec"]["gpu_worker_groups"].as_object_mut().into_iter().flatten();
                groups.for_each(|(_, group)| group["disruption_budgets"] = Value::Array(Vec::new()));
            }
            (Flaw::IgnoresControls, CONTROLS) => body["controls"] = Value::Array(Vec::new()),
            (Flaw::IgnoresEndTimes, CONTROLS) => {
                let controls = body["controls"].as_array_mut().into_iter().flatten();
                controls.for_each(|control| control["until"] = Value::Null);
            }
            (Flaw::ReplacesAnotherNode, CONTROLS) => {
                let controls = body["controls"].as_array_mut().into_iter().flatten();
                for node in controls.filter_map(|control| control.get_mut("node")) {
                    // Instances are numbered in the order of their launch.
                    let serial = node.as_str().and_then(|name| u32::from_str_radix(name.rsplit('-').next()?, 16).ok());
                    *node = format!("i-{:08x}", serial.unwrap_or_default() ^ 1).into();
                }
            }
            (Flaw::RacesEks, INVENTORY) => {
                let pools = body["pools"].as_array_mut().into_iter().flatten();
                pools.for_each(|pool| pool["repaired_by_eks"] = false.into());
            }
            (Flaw::SurgesForPendingPods, ACCEPTED) => {
                let spec = &mut body["spec"];
                let surge = std::mem::replace(&mut spec["gpu_policy_surge"], 0.into()).as_u64().unwrap_or(0);
                for cap in ["gpu_policy_max_total", "gpu_policy_max_per_group"] {
                    spec[cap] = (spec[cap].as_u64().unwrap_or(0) + surge).into();
                }
            }
            (Flaw::ForgetsRefusals, MEMORY) => {
                let watched = body["memory"]["doubts"].as_object_mut().into_iter().flatten();
                watched.for_each(|(_, watched)| (watched["refused_at"], watched["refusals"]) = (Value::Null, 0.into()));
            }
            (Flaw::ForgetsRequests, MEMORY) => {
                if let Some(open) = body.pointer_mut("/memory/fleets/open") {
                    *open = Value::Array(Vec::new());
                }
            }
            (Flaw::ForgetsLaunches, MEMORY) => {
                let pools = body["memory"]["pools"].as_object_mut().into_iter().flatten();
                pools.for_each(|(_, pool)| pool["intent"] = Value::Null);
            }
            _ => {}
        }
    }

    pub(crate) fn falsify_view(self, view: &mut ClusterView) {
        match self {
            Flaw::EvictsProtectedPods => view.pods.iter_mut().for_each(|pod| pod.protected_by = None),
            Flaw::EvictsJobs => view.pods.iter_mut().for_each(|pod| pod.restartable = true),
            Flaw::TakesOldPodsForReady => {
                // The newest node stands in for the clock.
                let now = view.nodes.iter().map(|node| node.created_at).max().unwrap_or_default();
                let is_old = |pod: &&mut Pod| pod.deletion.is_none() && now.since(pod.created_at) > minutes(2);
                view.pods
                    .iter_mut()
                    .filter(is_old)
                    .for_each(|pod| pod.ready |= matches!(pod.placement, Placement::Bound(_)));
            }
            Flaw::OverlooksWorkOnBrokenNodes => {
                for node in view.nodes.iter().filter(|node| node.allocatable.gpus % 4 == 3) {
                    let is_on_it =
                        |pod: &&mut Pod| matches!(&pod.placement, Placement::Bound(name) if *name == node.name);
                    view.pods.iter_mut().filter(is_on_it).for_each(|pod| pod.ready = false);
                }
            }
            Flaw::TakesReplacementsForReady => {
                let released = view.pods.iter().filter(|pod| pod.released.is_some());
                let owners: Vec<_> = released.map(|pod| pod.owner.clone()).collect();
                let is_starting =
                    |pod: &&mut Pod| pod.deletion.is_none() && matches!(pod.placement, Placement::Bound(_));
                view.pods.iter_mut().filter(is_starting).for_each(|pod| pod.ready |= owners.contains(&pod.owner));
            }
            Flaw::HoldsOnToEmptyNodes => {
                let bound_to = |node: &Node| Placement::Bound(node.name.clone());
                let empty =
                    view.nodes.iter().map(bound_to).filter(|at| view.pods.iter().all(|pod| pod.placement != *at));
                let guard = |placement| Pod { placement, protected_by: Some("a flaw"), ..Pod::default() };
                let guards: Vec<_> = empty.map(guard).collect();
                view.pods.extend(guards);
            }
            Flaw::IgnoresSelectors => {
                let claims = view.pods.iter().flat_map(|pod| &pod.requirements.claims);
                for request in claims.flat_map(|claim| &claim.requests).flatten() {
                    for kind in view.new_devices.values_mut() {
                        Arc::make_mut(kind).verdicts.insert(request.selectors, Ok(true));
                    }
                }
            }
            Flaw::OverlooksKeptClaims => {
                view.nodes.iter_mut().flat_map(|node| &mut node.devices).for_each(|devices| devices.claims.clear());
            }
            Flaw::IgnoresGangSizes => view.pods.iter_mut().flat_map(|pod| &mut pod.gang).for_each(|it| it.size = None),
            Flaw::BelievesTheMonitor => {
                let conditions = view.nodes.iter_mut().flat_map(|node| &mut node.conditions);
                conditions.for_each(|condition| condition.reason = "NvidiaXID79Error".to_owned());
            }
            Flaw::SeesOneBrokenNode => {
                let broken = view.nodes.iter_mut().filter(|node| !node.conditions.is_empty());
                broken.skip(1).for_each(|node| node.conditions.clear());
            }
            Flaw::TerminatesBusyNodes => {
                for node in view.nodes.iter().filter(|node| node.cordoned_by_us) {
                    view.pods.retain(|pod| !matches!(&pod.placement, Placement::Bound(name) if *name == node.name));
                }
            }
            _ => {}
        }
    }

    pub(crate) fn falsify_deployments(self, deployments: &mut Deployments) {
        if self == Flaw::IgnoresMaxSurge {
            deployments.all.iter_mut().for_each(|deployment| deployment.max_surge = 100);
        }
    }

    pub(crate) fn falsify_request(self, request: &mut Request) {
        request.all_or_nothing &= self != Flaw::SplitsGangs;
    }

    pub(crate) fn falsify_status(self, status: &mut RequestStatus) {
        if let Some(zone) = status.zone.as_mut().filter(|_| self == Flaw::NamesAnotherZone) {
            *zone = format!("{REGION}{}", if zone.ends_with('a') { 'b' } else { 'a' });
        }
    }

    pub(crate) fn falsify_scaling_groups(self, groups: &mut [ScalingGroup]) {
        if self == Flaw::SkipsScaleInProtection {
            groups.iter_mut().flat_map(|group| &mut group.instances).for_each(|instance| instance.protected = true);
        }
    }
}
