//! The tables that set Spotfall beside the peers.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rayon::prelude::*;
use spotfall_core::time::{minutes, seconds};
use spotfall_offline::demand::{self, Change};
use spotfall_sim::fleet::Behaviour;
use spotfall_sim::recommendations::Recommendations;
use spotfall_sim::weather::{PLENTY, Weather};

use crate::contest::{Contest, Policy, recommendations};
use crate::score::{Score, cost_floor, geometric_mean};
use crate::trace::{Trace, entries, stem};
use crate::{chart, hand_over, print_table};

pub const STEADY_REPLICAS: u32 = 4;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Steady,
    HandOver,
    ZonePairs,
    Demand,
    Delays,
    FirstNode,
    SpotHedge,
}

pub fn run(data: &Path, only: Option<Part>, chart: Option<&Path>) -> Result<(), Box<dyn Error>> {
    let traces =
        entries(&data.join("spot"))?.iter().map(|folder| Trace::read(folder)).collect::<Result<Vec<_>, _>>()?;
    let wants = |part| only.is_none_or(|only| only == part);
    if wants(Part::Steady) {
        let panels = steady(&traces);
        chart.map(|path| std::fs::write(path, chart::trade_off(&panels))).transpose()?;
    }
    if wants(Part::HandOver) {
        hand_over::on_whole_traces(&traces);
    }
    if wants(Part::ZonePairs) {
        hand_over::on_zone_pairs(&traces);
    }
    if wants(Part::Demand) {
        let mut files = entries(&data.join("demand"))?;
        files.retain(|path| path.extension().is_some_and(|extension| extension == "csv"));
        with_demand(&traces, &files)?;
    }
    if wants(Part::Delays) {
        across_delays(&traces);
    }
    if wants(Part::FirstNode) {
        first_node();
    }
    if wants(Part::SpotHedge) {
        by_spothedges_protocol(&traces);
    }
    Ok(())
}

/// A table's heading, and its figure of a score.
type Measure = (&'static str, fn(&Score) -> String);

const LOST: Measure = ("Lost (%)", |score| format!("{:.2}", score.lost));
const COST: Measure = ("Cost (%)", |score| format!("{:.1}", score.cost));
const MOVES: Measure = ("Moves", |score| score.moves.to_string());
const AVAILABILITY: Measure = ("Availability (%)", |score| format!("{:.3}", score.availability));

/// One table for each measure. The cost floors, if any, go under the costs.
fn print_scores(measures: &[Measure], columns: &[String], rows: &[(&str, Vec<Score>)], floors: &[f64]) {
    for (heading, figure) in measures {
        let has_floors = *heading == COST.0 && !floors.is_empty();
        let floors = has_floors.then(|| row("Cost floor", floors.iter().map(|floor| format!("{floor:.1}"))));
        let rows = rows.iter().map(|(name, scores)| row(name, scores.iter().map(figure)));
        print_table(&row(heading, columns.to_vec()), rows.chain(floors));
    }
}

fn names(traces: &[Trace]) -> Vec<String> {
    traces.iter().map(|trace| trace.name.clone()).collect()
}

fn on_each<'a>(traces: &'a [Trace], run: impl Fn(&'a Trace) -> Score + Send + Sync) -> Vec<Score> {
    traces.par_iter().map(run).collect()
}

/// Geometric means of the shares, and the plain mean of the moves.
fn mean(scores: &[Score]) -> Score {
    let of = |share: fn(&Score) -> f64| geometric_mean(scores.iter().map(share));
    let moves = scores.iter().map(|score| score.moves).sum::<u32>() / scores.len().max(1) as u32;
    let availability = of(|score| score.availability);
    Score { lost: of(|score| score.lost), cost: of(|score| score.cost), availability, moves, first_launch_s: None }
}

fn row(name: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    std::iter::once(name.to_owned()).chain(cells).collect()
}

fn steady(traces: &[Trace]) -> Vec<chart::Panel> {
    println!("Steady:\n");
    let demand = [Change::service(0, STEADY_REPLICAS)];
    let panel = |trace: &Trace| {
        let contest = trace.contest(&demand);
        let scores = Policy::ALL.map(|policy| contest.run(policy));
        chart::Panel { title: trace.name.clone(), floor: cost_floor(&contest), scores }
    };
    let panels: Vec<_> = traces.par_iter().map(panel).collect();
    let of_policy =
        |(index, policy): (usize, Policy)| (policy.name(), panels.iter().map(|panel| panel.scores[index]).collect());
    let rows: Vec<_> = Policy::ALL.into_iter().enumerate().map(of_policy).collect();
    print_scores(&[LOST, COST, MOVES], &names(traces), &rows, &Vec::from_iter(panels.iter().map(|panel| panel.floor)));
    panels
}

fn with_demand(traces: &[Trace], files: &[PathBuf]) -> Result<(), Box<dyn Error>> {
    println!("Job traces, as means over the Spot traces:\n");
    let demands = files.iter().map(|path| demand::read(path).map(|read| read.changes));
    let demands = demands.collect::<Result<Vec<_>, _>>()?;
    let of_policy = |policy: Policy| {
        let of_demand = |demand| mean(&on_each(traces, |trace| trace.contest(demand).run(policy)));
        (policy.name(), demands.iter().map(Vec::as_slice).map(of_demand).collect())
    };
    let floor = |demand| geometric_mean(traces.iter().map(|trace| cost_floor(&trace.contest(demand))));
    let floors: Vec<_> = demands.iter().map(Vec::as_slice).map(floor).collect();
    let columns: Vec<_> = files.iter().map(|path| stem(path)).collect();
    print_scores(&[LOST, COST, MOVES], &columns, &Policy::ALL.map(of_policy), &floors);
    Ok(())
}

fn across_delays(traces: &[Trace]) {
    println!("Steady, as means over the Spot traces:\n");
    let timed = |launch, refusal, retry| Behaviour {
        launch_delay: seconds(launch),
        refusal_delay: seconds(refusal),
        launch_retry: seconds(retry),
        ..Behaviour::default()
    };
    let none = || recommendations(0, 0.0);
    let worlds = [
        ("Launch in 15 s, refusal in 10 s, retry in 60 s", timed(15, 10, 60), none()),
        ("Launch in 10 s, refusal in 30 s, retry in 10 s", timed(10, 30, 10), none()),
        ("Launch in 30 s, refusal in 120 s, retry in 300 s", timed(30, 120, 300), none()),
        ("Recommendations 5 min ahead, none false", Behaviour::default(), recommendations(5, 0.0)),
        ("Recommendations 15 min ahead, 2 false a day", Behaviour::default(), recommendations(15, 2.0)),
        ("Only false ones, 6 a day", Behaviour::default(), recommendations(0, 6.0)),
    ];
    let policies = [Policy::FleetHandingOver, Policy::Spotfall, Policy::Karpenter, Policy::ClusterAutoscaler];
    let demand = [Change::service(0, STEADY_REPLICAS)];
    let of_world = |(name, behaviour, recommendations): (&'static str, Behaviour, Recommendations)| {
        let contest = |trace| Contest {
            behaviour: behaviour.clone(),
            recommendations: recommendations.clone(),
            ..Trace::contest(trace, &demand)
        };
        let scores = |policy| on_each(traces, |trace| contest(trace).run(policy));
        (name, policies.map(|policy| mean(&scores(policy))).to_vec())
    };
    print_scores(&[LOST, COST, MOVES], &policies.map(|policy| policy.name().to_owned()), &worlds.map(of_world), &[]);
}

fn first_node() {
    println!("Seconds from a first pod to its node's launch, as a mean over its arrival within a minute:\n");
    let entrants = [
        (Policy::Fleet.name(), Policy::Fleet, false),
        ("Spotfall, fleet mode, with `pod_watch`", Policy::Fleet, true),
        (Policy::Spotfall.name(), Policy::Spotfall, false),
        ("Spotfall, node groups, with `pod_watch`", Policy::Spotfall, true),
        (Policy::Karpenter.name(), Policy::Karpenter, false),
        (Policy::ClusterAutoscaler.name(), Policy::ClusterAutoscaler, false),
        (Policy::SpotHedge.name(), Policy::SpotHedge, false),
    ];
    let of_entrant = |(name, policy, pod_watch)| {
        let mean_wait = |spot| {
            let weather = Weather::steady(spotfall_scenarios::ZONES.map(|zone| (zone, spot)));
            let wait = |second| {
                let demand = [Change { at: minutes(1) + seconds(second), ..Change::service(0, 1) }];
                Contest { pod_watch, ..Contest::new(&weather, &demand, minutes(30)) }.run(policy).first_launch_s
            };
            let total: Option<u64> = (0..60u64).into_par_iter().map(wait).sum();
            total.map_or("never".to_owned(), |total| format!("{:.0}", total as f64 / 60.0))
        };
        row(name, [PLENTY, 0].map(mean_wait))
    };
    print_table(&["", "Spot to be had", "Three zones out"], entrants.map(of_entrant));
}

fn by_spothedges_protocol(traces: &[Trace]) {
    println!("SpotHedge's protocol:\n");
    let demand = [Change::service(0, 3)];
    let behaviour = Behaviour { boot: seconds(120), notice: Duration::ZERO, ..Behaviour::default() };
    let contest = |trace| Contest {
        behaviour: behaviour.clone(),
        pod_start: Duration::ZERO,
        pod_watch: true,
        length: Trace::two_weeks(trace),
        ..Trace::contest(trace, &demand)
    };
    let of_policy = |policy: Policy| (policy.name(), on_each(traces, |trace| contest(trace).run(policy)));
    let floors: Vec<_> = traces.iter().map(|trace| cost_floor(&contest(trace))).collect();
    let policies = [
        Policy::FleetWithSpotSpareAndQuickReturn,
        Policy::FleetWithSpotSpare,
        Policy::FleetWithSpare,
        Policy::Fleet,
        Policy::SpotHedge,
    ];
    print_scores(&[AVAILABILITY, COST], &names(traces), &policies.map(of_policy), &floors);
}
