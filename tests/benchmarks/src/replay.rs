//! Whether a week that is exported and replayed costs what it did.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use clap::Parser;
use rayon::prelude::*;
use serde_json::{Value, json};
use spotfall_core::spec;
use spotfall_core::time::{minutes, seconds};
use spotfall_offline::demand::{self, Change};
use spotfall_offline::export::Export;
use spotfall_offline::simulate;
use spotfall_scenarios::{ZONES, changed, in_mode, main_group};
use spotfall_sim::cluster::Workload;
use spotfall_sim::contestant::Contestant;
use spotfall_sim::fleet::Behaviour;
use spotfall_sim::recommendations::Recommendations;
use spotfall_sim::weather::{Climate, Weather};
use spotfall_sim::{START, Simulation};

use crate::print_table;
use crate::trace::{Trace, entries, stem};

const WEEK: Duration = minutes(7 * 24 * 60);
const BOUND: f64 = 0.03;
const CAP: u32 = 64;
/// None of these is the default of `simulate`, so the replay has only what the export tells it.
const SEED: u64 = 7;
const SHIFT: Duration = seconds(23);
const BOOT: Duration = seconds(240);
const POD_START: Duration = seconds(200);

struct Case {
    name: String,
    spec: Value,
    /// In order of time.
    demand: Vec<(Duration, String, Workload)>,
}

#[derive(Parser)]
struct Replay {
    #[command(flatten)]
    arguments: simulate::Arguments,
}

/// Fails if any replay is off by more than the bound.
pub fn run(data: Option<&Path>) -> Result<(), Box<dyn Error>> {
    let zones = ZONES.map(str::to_owned);
    let generated = |climate: Climate| (format!("Generated, {climate}"), climate.generate(&zones, WEEK, SEED), WEEK);
    let mut weathers = Vec::from(Climate::ALL.map(generated));
    let mut cases = vec![steady(), varying(WEEK), mixed_jobs(WEEK)];
    if let Some(data) = data {
        for folder in entries(&data.join("spot"))?.iter().filter(|path| path.is_dir()) {
            let trace = Trace::read(folder)?;
            let length = trace.two_weeks().min(WEEK);
            weathers.push((format!("`{}`", trace.name), trace.weather, length));
        }
        let files = entries(&data.join("demand"))?;
        let path =
            files.iter().find(|path| path.extension().is_some_and(|it| it == "csv")).ok_or("there are no jobs")?;
        let job = |change: Change| (change.at, change.workload.clone(), change.pods());
        let demand = demand::read(path)?.changes.into_iter().map(job).collect();
        cases.push(Case { name: format!("`{}`", stem(path)), spec: in_mode("fleet", CAP, json!({})), demand });
    }
    let of_weather = |(_, weather, length): &(String, Weather, Duration)| {
        cases.par_iter().map(|case| difference(case, weather, *length)).collect::<Result<Vec<_>, _>>()
    };
    let differences: Vec<_> = weathers.par_iter().map(of_weather).collect::<Result<_, _>>()?;
    let header: Vec<_> = ["Spot weather"].into_iter().chain(cases.iter().map(|case| case.name.as_str())).collect();
    let row = |((name, ..), differences): (&(String, _, _), &Vec<f64>)| {
        [name.clone()].into_iter().chain(differences.iter().map(|each| format!("{:+.1}%", each * 100.0))).collect()
    };
    print_table(&header, weathers.iter().zip(&differences).map(row));
    match differences.iter().flatten().filter(|each| each.abs() > BOUND).count() {
        0 => Ok(()),
        misses => Err(format!("{misses} replays are off by more than {}%", BOUND * 100.0).into()),
    }
}

fn steady() -> Case {
    let demand = vec![(Duration::ZERO, "service".to_owned(), Workload::gpu(4))];
    Case { name: "Steady, node groups".to_owned(), spec: in_mode("node_group", CAP, json!({})), demand }
}

/// A service that changes size about twice an hour, at times above its cap.
fn varying(length: Duration) -> Case {
    let (mut dice, mut demand, mut at, mut replicas) = (fastrand::Rng::with_seed(SEED), Vec::new(), Duration::ZERO, 5);
    while at < length {
        demand.push((at, "service".to_owned(), Workload::gpu(replicas)));
        (at, replicas) =
            (at + seconds(dice.u64(300..3600)), (replicas + dice.u32(..=6)).saturating_sub(3).clamp(1, 12));
    }
    Case { name: "Varying, hand-over".to_owned(), spec: in_mode("fleet", 10, json!({ "hand_over": true })), demand }
}

/// Jobs of one or four GPUs that may not be moved, with a discount and prepaid nodes.
fn mixed_jobs(length: Duration) -> Case {
    let (mut dice, mut demand, mut at) = (fastrand::Rng::with_seed(SEED), Vec::new(), Duration::ZERO);
    while at < length {
        let name = format!("job-{}", demand.len());
        let mut job = Workload { do_not_disrupt: true, ..Workload::gpu(dice.u32(1..=2)) };
        job.requirements.requests.gpus = [1, 1, 4][dice.usize(..3)];
        let end = at + seconds(dice.u64(1200..20_000));
        demand.extend([(at, name.clone(), job.clone()), (end, name, Workload { replicas: 0, ..job })]);
        at += seconds(dice.u64(60..5400));
    }
    demand.sort_by_key(|(at, ..)| *at);
    let prices = json!({ "on_demand_discount": "20%", "prepaid_nodes": { "g5.xlarge": 1 } });
    let spec = in_mode("fleet", CAP, json!({ "instance_types": ["g5.xlarge", "g5.12xlarge"] }));
    Case { name: "Jobs of two sizes".to_owned(), spec: changed(spec, prices), demand }
}

/// The replay's cost above the run's, as a share of it.
fn difference(case: &Case, weather: &Weather, length: Duration) -> Result<f64, String> {
    let failed = |error: &dyn Error| format!("{}: {error}", case.name);
    let document = changed(case.spec.clone(), main_group(json!({ "zones": Vec::from_iter(weather.zones()) })));
    let spec = spec::parse(&document).spec.ok_or("the spec is refused")?;
    let behaviour = Behaviour { boot: BOOT, ..Behaviour::default() };
    let simulation = Simulation::new(document, weather.clone(), behaviour, SEED).map_err(|error| failed(&error))?;
    let mut run = Contestant::spotfall(simulation, Recommendations::none());
    for (at, name, workload) in case.demand.iter().take_while(|(at, ..)| *at < length) {
        run.run_until(START + SHIFT + *at, &mut |_| {});
        run.deploy(name, Workload { start: POD_START, ..workload.clone() });
    }
    run.run_until(START + SHIFT + length, &mut |_| {});
    let world = run.simulation.world();
    if let Some(miscount) = world.miscounts().first() {
        return Err(format!("{}: {miscount}", case.name));
    }

    let folder = tempfile::tempdir().map_err(|error| failed(&error))?;
    let (span, periods) = (START + SHIFT..world.now(), world.usage());
    let export = Export { spec: &spec, inventory: &world.inventory(), span, periods };
    let exported = export.write(folder.path()).map_err(|error| failed(&error))?.json;
    let words = exported["command"].as_array().into_iter().flatten().skip(1).filter_map(Value::as_str);
    let replay = Replay::try_parse_from(words).map_err(|error| failed(&error))?;
    let replayed = simulate::run(&replay.arguments).map_err(|error| failed(&error))?.json;
    let cost = |summary: &Value| -> f64 {
        ["spot_cost_usd", "on_demand_cost_usd"].iter().filter_map(|key| summary[key].as_f64()).sum()
    };
    Ok(cost(&replayed) / cost(&json!(world.record.summary(&world.fleet, &world.cluster, 0.0))) - 1.0)
}

#[test]
fn some_hours_with_droughts_cost_the_same_when_exported_and_replayed() {
    let length = minutes(4 * 60);
    let mut weather = Weather::periodic(&ZONES, minutes(90), minutes(60), minutes(10), length);
    weather.set(ZONES[0], START + minutes(140), 2);
    for case in [steady(), mixed_jobs(length)] {
        let difference = difference(&case, &weather, length).unwrap();
        assert!(difference.abs() < BOUND, "{}: {difference}", case.name);
    }
}
