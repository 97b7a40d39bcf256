//! Runs one policy through one week of one world.

use std::time::Duration;

use serde_json::{Value, json};
use spotfall_core::time::minutes;
use spotfall_offline::demand::Change;
use spotfall_scenarios::{changed, merge, spec};
use spotfall_sim::cluster::Workload;
use spotfall_sim::contestant::Contestant;
use spotfall_sim::fleet::Behaviour;
use spotfall_sim::peers::{Model, Supply};
use spotfall_sim::recommendations::Recommendations;
use spotfall_sim::weather::Weather;
use spotfall_sim::{START, Simulation};

use crate::score::{Score, score};

/// Above any demand, since the peers' limits are not alike.
const CAP: u32 = 128;
const SEED: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    Spotfall,
    SpotfallDrainingLate,
    SpotfallOnDemand,
    Fleet,
    FleetHandingOver,
    FleetWithSpare,
    FleetWithSpotSpare,
    /// As SpotHedge, it returns to Spot without waiting to see it last.
    FleetWithSpotSpareAndQuickReturn,
    Karpenter,
    KarpenterWhenEmpty,
    ClusterAutoscaler,
    SpotHedge,
}

impl Policy {
    pub const ALL: [Policy; 8] = [
        Policy::FleetHandingOver,
        Policy::Fleet,
        Policy::Spotfall,
        Policy::SpotfallDrainingLate,
        Policy::Karpenter,
        Policy::KarpenterWhenEmpty,
        Policy::ClusterAutoscaler,
        Policy::SpotHedge,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Policy::Spotfall => "Spotfall, node groups",
            Policy::SpotfallDrainingLate => "Spotfall, node groups, draining late",
            Policy::SpotfallOnDemand => "Spotfall, On-Demand only",
            Policy::Fleet => "Spotfall, fleet mode",
            Policy::FleetHandingOver => "Spotfall, fleet mode, hand-over",
            Policy::FleetWithSpare => "Spotfall, fleet mode, one spare",
            Policy::FleetWithSpotSpare => "Spotfall, fleet mode, one spare on Spot",
            Policy::FleetWithSpotSpareAndQuickReturn => "Spotfall, fleet mode, one spare on Spot, quick return",
            Policy::Karpenter => Model::Karpenter.name(),
            Policy::KarpenterWhenEmpty => Model::KarpenterWhenEmpty.name(),
            Policy::ClusterAutoscaler => Model::ClusterAutoscaler.name(),
            Policy::SpotHedge => Model::SpotHedge.name(),
        }
    }

    /// What it sets in the spec's group.
    fn keys(self) -> Value {
        match self {
            Policy::SpotfallDrainingLate => json!({ "drain_before": "30s" }),
            Policy::SpotfallOnDemand => json!({ "capacity_type": "ON_DEMAND" }),
            Policy::Fleet => json!({ "launch_mode": "fleet" }),
            Policy::FleetHandingOver => json!({ "launch_mode": "fleet", "hand_over": true }),
            Policy::FleetWithSpare => json!({ "launch_mode": "fleet", "hand_over": true, "spare_nodes": 1 }),
            Policy::FleetWithSpotSpare => changed(Policy::FleetWithSpare.keys(), json!({ "spare_fallback": false })),
            Policy::FleetWithSpotSpareAndQuickReturn => {
                changed(Policy::FleetWithSpotSpare.keys(), json!({ "return_after": "1m" }))
            }
            _ => json!({}),
        }
    }
}

/// Rebalance recommendations, as the flags of `spotfall simulate` give them.
pub fn recommendations(lead_minutes: u64, false_per_day: f64) -> Recommendations {
    Recommendations::new(minutes(lead_minutes), false_per_day, SEED)
}

#[derive(Clone)]
pub struct Contest<'a> {
    pub weather: &'a Weather,
    pub demand: &'a [Change],
    pub length: Duration,
    pub behaviour: Behaviour,
    pub pod_start: Duration,
    pub recommendations: Recommendations,
    pub pod_watch: bool,
}

impl<'a> Contest<'a> {
    pub fn new(weather: &'a Weather, demand: &'a [Change], length: Duration) -> Self {
        let (behaviour, recommendations) = (Behaviour::default(), Recommendations::none());
        Contest { weather, demand, length, behaviour, pod_start: minutes(2), recommendations, pod_watch: false }
    }

    pub fn run(&self, policy: Policy) -> Score {
        let mut contestant = self.prepare(policy);
        for change in self.demand.iter().take_while(|change| change.at < self.length) {
            contestant.run_until(START + change.at, &mut |_| {});
            let workload = Workload { start: self.pod_start, restartable: true, ..Workload::gpu(change.replicas) };
            contestant.deploy(&change.workload, workload);
        }
        contestant.run_until(START + self.length, &mut |_| {});
        score(&contestant.simulation.world(), self)
    }

    /// Every policy gets the pools that Spotfall's provisioner builds. For a peer, Spotfall is then taken away.
    fn prepare(&self, policy: Policy) -> Contestant {
        let mut group = json!({ "max_size": CAP, "zones": Vec::from_iter(self.weather.zones()) });
        merge(&mut group, policy.keys());
        let changes = json!({ "pod_watch": self.pod_watch, "gpu_worker_groups": { "main": group } });
        let simulation = Simulation::new(spec(CAP, changes), self.weather.clone(), self.behaviour.clone(), SEED)
            .expect("the benchmark's spec is provisioned");
        let model = match policy {
            Policy::Karpenter => Model::Karpenter,
            Policy::KarpenterWhenEmpty => Model::KarpenterWhenEmpty,
            Policy::ClusterAutoscaler => Model::ClusterAutoscaler,
            Policy::SpotHedge => Model::SpotHedge,
            _ => return Contestant::spotfall(simulation, self.recommendations.clone()),
        };
        let supply = Supply::of_node_groups(&mut simulation.world());
        Contestant::model(model, supply, simulation, self.recommendations.clone())
    }
}
