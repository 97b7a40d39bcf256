//! One storm, and the calm after it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use spotfall_core::names::GROUP_TAG;
use spotfall_core::reason::{Decision, DisruptionReason, LaunchCause, RepairWait, WaitReason};
use spotfall_core::time::{Timestamp, minutes, seconds};
use spotfall_core::units::{CapacityType, count};
use spotfall_scenarios::{PLENTY, ZONES, in_group, main_group, spec};
use spotfall_sim::flaws::Flaw;
use spotfall_sim::weather::Weather;
use spotfall_sim::world::{CALL_TIME, World};
use spotfall_sim::{START, Simulation};

use crate::kinds::{Focus, Kind, Modes};
use crate::recovery::Trial;
use crate::{mishaps, users};

const STEPS: u32 = 40;
/// Above the longest that a pool backs off for, plus the moves that follow.
const CONVERGENCE: Duration = minutes(180);
const SILENCE: Duration = minutes(30);
/// Above a dead pass's lease and a notice's two minutes.
const STANDING_DOWN: Duration = minutes(10);
const SQUEEZE: Duration = minutes(15);
const LAST_REPLICAS: u32 = 3;

pub type Tally = BTreeMap<&'static str, u64>;

pub struct Outcome {
    pub faults: Vec<String>,
    pub tally: Tally,
}

/// A flaw comes with words of the fault that it must cause, at which the storm ends.
pub fn run(seed: u64, kind: Kind, flaw: Option<(Flaw, &str)>, tells: bool) -> Outcome {
    // Where a panic aborts, this is the only word of which storm it was.
    std::panic::set_hook(Box::new(move |panic| eprintln!("seed {seed}: {panic}")));
    let dice = &mut Rng::with_seed(seed);
    let weather = Weather::steady(ZONES[..2].iter().map(|zone| (*zone, 4)));
    let mut behaviour = mishaps::behaviour(dice);
    behaviour.eks_repairs = kind.topic.is_some() && dice.u8(..3) == 0;
    let mut simulation =
        Simulation::new(spec(8, json!({})), weather, behaviour, seed).expect("the spec is provisioned");
    let tally = Rc::new(RefCell::new(Tally::new()));
    {
        let world = &mut *simulation.world();
        users::add_foreign_group(world).expect("the foreign group is created");
        users::add_reservation(world);
        world.flaw = flaw.map(|(flaw, _)| flaw);
        world.limits.bind_on_acceptance = true;
        world.put_spec(users::random_spec(dice, kind));
        kind.focus.deploy(world, dice);
        world.unruly_delivery = Some(dice.fork());
        world.interceptor = Some(mishaps::interceptor(dice.fork(), kind.focus, Rc::clone(&tally), tells));
    }
    let has_shown = |world: &World| {
        flaw.is_some_and(|(_, words)| world.record.violations.iter().any(|fault| fault.contains(words)))
    };
    let mut faults = rage(&mut simulation, dice, kind, has_shown);
    if dice.bool() {
        faults.extend(pause(&mut simulation));
    }
    if kind.focus == Focus::Breakage {
        squeeze(&mut simulation, dice, kind.modes);
    }
    // A flaw has shown by now, if it is going to.
    if flaw.is_none() {
        if let Some(trial) = kind.topic.map(|topic| Trial::draw(topic, dice, kind.modes)) {
            clear_up(&mut simulation, LAST_REPLICAS, trial.spec());
            let deadline = end_of_halts(&simulation.world()) + CONVERGENCE;
            faults.extend(trial.run(&mut simulation, deadline));
        }
        faults.extend(calm(&mut simulation, dice, kind.modes));
        faults.extend(simulation.world().miscounts());
    }

    let world = simulation.world();
    if tells {
        println!("{}{:#?}", world.record.story(), world.status().capacity);
    }
    let mut tally = tally.take();
    tally.insert("simulated hours", world.now().since(START).as_secs() / 3600);
    tally.insert("instances", (world.fleet.running.len() + world.fleet.ended.len()) as u64);
    tally.insert("notices", count(world.fleet.ended.iter().filter(|ended| ended.noticed_at.is_some())).into());
    tally.insert("fleet requests", world.fleet.requests.len() as u64);
    let claims = world.cluster.past_pods.iter().filter(|life| !life.pod.requirements.claims.is_empty());
    tally.insert("pods that were bound with a claim", count(claims.filter(|life| life.instance.is_some())).into());
    for (_, decision) in world.record.decisions() {
        let what = match decision {
            Decision::HandOver { .. } => "hand-overs",
            Decision::Restore { .. } => "hand-overs that were undone",
            Decision::Launch { cause: LaunchCause::Spare, .. } => "requests for spares",
            Decision::Launch { cause: LaunchCause::SpareAfterNotice, .. } => "requests for spares after a notice",
            Decision::Drain { cause: DisruptionReason::Drifted, .. } => "drains for drift",
            Decision::Drain { cause: DisruptionReason::Expired, .. } => "drains for expiry",
            Decision::Drain { cause: DisruptionReason::Requested, .. } => "drains on request",
            Decision::CallOff { why: spotfall_core::reason::CallOff::Frozen, .. } => "drains that a freeze stopped",
            Decision::StartControl { .. } => "controls and zonal shifts",
            Decision::Repair { .. } => "repairs",
            Decision::BookRequest { .. } => "requests that were Provisioned",
            Decision::FailRequest { .. } => "requests that failed",
            Decision::StopRollout { .. } => "rollouts that were stopped",
            _ => continue,
        };
        *tally.entry(what).or_default() += 1;
    }
    Outcome { faults: world.record.violations.iter().cloned().chain(faults).collect(), tally }
}

fn rage(simulation: &mut Simulation, dice: &mut Rng, kind: Kind, has_shown: impl Fn(&World) -> bool) -> Vec<String> {
    let released = |world: &World| count(world.cluster.pods.iter().filter(|life| life.pod.released.is_some()));
    for _ in 0..STEPS {
        if has_shown(&simulation.world()) {
            break;
        }
        if let Some(topic) = kind.topic.filter(|_| dice.u8(..5) < 2) {
            topic.act(&mut simulation.world(), dice);
        } else if !kind.focus.act(simulation, dice) {
            act(&mut simulation.world(), dice, kind);
        }
        let pause = if dice.bool() { dice.u64(1..40) } else { dice.u64(40..600) };
        let end = simulation.world().now() + seconds(pause);
        let (before, meddles) = (released(&simulation.world()), dice.u8(..3) == 0);
        // A hand-over is too short for chance to hit it often.
        if simulation.run_watching(end, |world| meddles && released(world) > before) {
            simulation.run_for(seconds(dice.u64(..150)));
            users::meddle(&mut simulation.world(), dice);
            simulation.run_until(end);
        }
        // The plan's own check keeps such a plan from the world, and it is a bug all the same.
        let failures = simulation.world().status().capacity.unwrap_or_default().failures;
        if let Some(refusal) = failures.into_iter().find(|failure| failure.contains("safety check")) {
            return vec![refusal];
        }
    }
    Vec::new()
}

fn act(world: &mut World, dice: &mut Rng, kind: Kind) {
    match dice.u8(..if kind.modes == Modes::NodeGroups { 25 } else { 28 }) {
        0 | 1 => users::change_spec(world, dice, kind),
        2..11 => users::change_workload(world, dice),
        11 | 12 => mishaps::break_node(world, dice),
        13 => mishaps::change_latency(world, dice),
        14..24 => mishaps::strike(world, dice),
        24 => users::meddle(world, dice),
        _ => mishaps::change_ec2(world, dice),
    }
}

/// Broken nodes stay broken.
fn end_faults(world: &mut World) {
    (world.interceptor, world.unruly_delivery) = (None, None);
    (world.call_time, world.list_gap) = (CALL_TIME, Duration::ZERO);
}

/// Paused in the thick of it, Spotfall must call off its drains. The calm would hide a cordon, as it empties the nodes.
fn pause(simulation: &mut Simulation) -> Vec<String> {
    {
        let world = &mut *simulation.world();
        end_faults(world);
        world.put_spec(spec(8, json!({ "lifecycle": "paused" })));
    }
    simulation.run_for(STANDING_DOWN);
    let world = simulation.world();
    let cordons = world.cluster.nodes.values().filter(|node| node.cordoned_by_us);
    let strays = world.stray_pods().into_iter().map(|stray| format!("after a pause, {stray}"));
    cordons.map(|node| format!("a pause leaves a cordon on {}", node.name)).chain(strays).collect()
}

/// Ends every fault and shortage, and all of Spotfall's workloads but one small service.
fn clear_up(simulation: &mut Simulation, replicas: u32, document: Value) {
    {
        let world = &mut *simulation.world();
        end_faults(world);
        mishaps::mend_ec2(&mut world.fleet);
        world.cluster.kept_claims.clear();
        world.cluster.workloads.retain(|name, _| name == users::FOREIGN);
        world.cluster.workloads.insert("last".to_owned(), in_group("main", replicas));
        world.put_spec(document);
    }
    simulation.run_for(minutes(3));
    ZONES[..2].iter().for_each(|zone| simulation.world().fleet.set_spot(zone, PLENTY));
}

/// Spares fill the cap, and then another group's pod comes. The audit counts only minutes in which no call fails, and a
/// storm has too few of those for it to judge what lasts too long.
fn squeeze(simulation: &mut Simulation, dice: &mut Rng, modes: Modes) {
    let main = json!({ "launch_mode": modes.draw(dice), "spare_nodes": 2 });
    let other = json!({ "launch_mode": modes.draw(dice), "instance_types": ["g6.xlarge"], "max_size": 2 });
    clear_up(simulation, 2, spec(4, json!({ "gpu_worker_groups": { "main": main, "other": other } })));
    simulation.run_for(SQUEEZE);
    simulation.world().cluster.workloads.insert("other".to_owned(), in_group("other", 1));
    simulation.run_for(SQUEEZE);
}

/// With the faults over and one small service left, Spotfall must hold just its nodes and spares, on Spot, and then do
/// nothing.
fn calm(simulation: &mut Simulation, dice: &mut Rng, modes: Modes) -> Vec<String> {
    let (mode, hand_over, spares) = (modes.draw(dice), dice.bool(), dice.u32(..4) / 3);
    let main = json!({ "launch_mode": mode, "return_after": "5m", "hand_over": hand_over, "spare_nodes": spares });
    clear_up(simulation, LAST_REPLICAS, spec(8, main_group(main)));

    let deadline = end_of_halts(&simulation.world()) + CONVERGENCE;
    let (mut writes, mut quiet_since) = (u64::MAX, START);
    let is_silent = simulation.run_watching(deadline + SILENCE, |world| {
        if std::mem::replace(&mut writes, world.infrastructure_writes) != writes || !unrest(world, spares).is_empty() {
            quiet_since = world.now();
        }
        world.now().since(quiet_since) >= SILENCE
    });
    let mut faults = unrest(&simulation.world(), spares);
    if !is_silent && faults.is_empty() {
        faults.push("it never fell silent".to_owned());
    }
    faults
}

/// A group whose nodes the storm kept from booting is rightly halted, and one whose replacements it broke rightly pauses
/// its repairs. Either can outlast any backoff. A fault can keep a halt out of the history, so status is asked too.
fn end_of_halts(world: &World) -> Timestamp {
    let decided = world.record.decisions().filter_map(|(_, decision)| match decision {
        Decision::Halt { until, .. } => Some(*until),
        _ => None,
    });
    let shown =
        world.status().capacity.unwrap_or_default().waits.into_iter().filter_map(|wait| match wait.detail.reason {
            WaitReason::Halted { until, .. }
            | WaitReason::Broken { wait: RepairWait::ReplacementsBreak { until }, .. } => Some(until),
            _ => None,
        });
    decided.chain(shown).fold(world.now(), Timestamp::max)
}

fn unrest(world: &World, spares: u32) -> Vec<String> {
    let ours = || world.fleet.running.iter().filter(|instance| instance.tags.contains_key(GROUP_TAG));
    let (nodes, on_spot) = (count(ours()), count(ours().filter(|each| each.capacity_type == CapacityType::Spot)));
    let ready = world.cluster.ready_replicas("last");
    let mut faults = world.leftovers();
    if [nodes, on_spot, ready + spares] != [LAST_REPLICAS + spares; 3] {
        let wanted = format!("{ready} of {LAST_REPLICAS} pods and {spares} spares");
        faults.push(format!("no convergence: {wanted} on {nodes} nodes, {on_spot} of them Spot"));
    }
    faults
}
