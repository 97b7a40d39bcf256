//! The gate's rules for pods whose nodes are not Spotfall's yet, so that a saving can be judged beforehand.

use std::collections::{BTreeMap, BTreeSet};

use spotfall_core::capacity::Capacity;
use spotfall_core::kubernetes::ClusterView;
use spotfall_core::reason::{Blocker, DisruptionReason};
use spotfall_core::spec::Spec;
use spotfall_core::time::Timestamp;

use super::gate::{as_a_job, by_its_kind};
use super::hand_over::{Failures, HandOvers, SentReleases, Way};
use super::rules::{Urgency, rules};
use super::workloads::Workloads;
use crate::cluster::{Cluster, Observed};

/// Whether a pod may be moved to save money, in a group with `hand_over`.
#[derive(Debug, Clone, PartialEq)]
pub enum Eviction {
    Allowed,
    /// Its disruption budget is spent, and only its replacement would raise it.
    AfterHandOver(Blocker),
    Refused(Blocker),
}

/// For each of the view's pods, in their order.
pub fn evictions(spec: &Spec, view: &ClusterView, now: Timestamp) -> Vec<Eviction> {
    let Some(rules) = rules(DisruptionReason::ReturnToSpot, Urgency::CanWait) else { return Vec::new() };
    let (groups, notices) = (&BTreeMap::new(), &BTreeMap::new());
    let capacity = &Capacity { offerings: Vec::new(), instances: Vec::new(), notices, overdue: Vec::new() };
    let (kubernetes, firing, controls, zonal_shifts) = (Some(view), None, None, None);
    let observed = Observed { spec, groups, capacity, kubernetes, advice: &[], firing, controls, zonal_shifts };
    let cluster = &Cluster::new(observed, &BTreeSet::new(), &[], now);
    let (workloads, hand_overs) =
        (Workloads::new(cluster, view), HandOvers::new(cluster, Failures::new(), SentReleases::new()));
    let judged = view.pods.iter().map(|pod| {
        let stays =
            by_its_kind(pod, rules).or_else(|| as_a_job(pod, rules, rules.hands_over, false, &workloads, &hand_overs));
        match (stays, workloads.budget_in_the_way(pod)) {
            (None, None) => Eviction::Allowed,
            (None, Some(budget @ Blocker::Budget { .. })) if !matches!(hand_overs.way(pod), Way::StopFirst(_)) => {
                Eviction::AfterHandOver(budget)
            }
            (Some(blocker), _) | (None, Some(blocker)) => Eviction::Refused(blocker),
        }
    });
    judged.collect()
}
