//! What people do to the cluster.

use fastrand::Rng;
use serde_json::{Value, json};
use spotfall_core::kubernetes::Requirement;
use spotfall_core::names::EFA_RESOURCE;
use spotfall_core::reservation::Reservation;
use spotfall_core::time::{minutes, seconds};
use spotfall_core::units::CapacityType;
use spotfall_engine::ports::{LaunchTemplate, NewNodeGroup};
use spotfall_engine::{Outcome, Tags};
use spotfall_launch::node_groups::PoolChange;
use spotfall_scenarios::{ZONES, in_group, merge, spec};
use spotfall_sim::START;
use spotfall_sim::cluster::Workload;
use spotfall_sim::world::World;

use crate::kinds::{Kind, Modes};

pub const FOREIGN: &str = "theirs";
const RESERVATION: &str = "cr-0000000a";

pub fn random_group(dice: &mut Rng, modes: Modes, instance_type: &str, max_size: u32) -> Value {
    json!({
        "launch_mode": modes.draw(dice),
        "instance_types": [instance_type],
        "max_size": max_size,
        "return_after": dice.bool().then_some("5m"),
        "priority": dice.u8(..2),
        "preemptible": dice.bool(),
        "scale_down_after": format!("{}m", dice.u8(1..10)),
        "hand_over": dice.u8(..3) > 0,
        "expire_after": (dice.u8(..3) == 0).then_some("1h"),
    })
}

fn random_main_group(dice: &mut Rng, modes: Modes) -> Value {
    let instance_type = if dice.u8(..4) == 0 { "g6.xlarge" } else { "g5.xlarge" };
    let mut main = random_group(dice, modes, instance_type, 12);
    let sizes = json!({
        "min_size": dice.u8(..2),
        "on_demand_floor": dice.u8(..4) / 3,
        "spare_nodes": dice.u8(..6).saturating_sub(3),
        "spare_fallback": dice.u8(..3) > 0,
        "max_gpus": (dice.u8(..6) == 0).then(|| dice.u8(2..=4)),
        "prefetch_images": (dice.u8(..6) == 0).then_some(["example.com/model:1"]),
        "startup_taints": (dice.u8(..8) == 0).then(|| json!([{ "key": "example.com/agent", "effect": "NoSchedule" }])),
    });
    merge(&mut main, sizes);
    match dice.u8(..8) {
        0 => main["max_size"] = dice.u8(2..5).into(),
        1 => main["max_spot_price"] = 0.2.into(),
        2 | 3 if instance_type == "g5.xlarge" => main["capacity_reservation_ids"] = json!([RESERVATION]),
        _ => {}
    }
    let several_types = match dice.u8(..4) {
        _ if main["launch_mode"] != "fleet" => json!({}),
        // One request may then bring 1 GPU or 4.
        0 => json!({ "instance_types": [instance_type, "g5.12xlarge"] }),
        1 => {
            json!({ "instance_types": null, "instance_requirements": { "families": ["g5", "g6"], "vcpus": { "max": 8 } } })
        }
        _ => json!({}),
    };
    merge(&mut main, several_types);
    main
}

pub fn random_spec(dice: &mut Rng, Kind { modes, focus, topic }: Kind) -> Value {
    let main = random_main_group(dice, modes);
    let mut big = (dice.u8(..8) > 0).then(|| random_group(dice, modes, "g5.12xlarge", 2));
    big.iter_mut().for_each(|big| big["efa"] = (dice.u8(..8) > 0).into());
    let mut odd = json!({ "instance_types": ["g4dn.xlarge"], "max_size": 2, "scale_down_after": "1m" });
    odd["launch_mode"] = modes.draw(dice).into();
    let team = (modes != Modes::NodeGroups).then(|| random_group(dice, Modes::Fleets, "g4dn.2xlarge", 3));
    let changes = json!({
        "gpu_policy_max_per_group": dice.u32(4..=8),
        "gpu_policy_surge": dice.u32(..3) * 2,
        "max_hourly_cost": (dice.u8(..4) == 0).then(|| dice.u32(6..14)),
        "interruption_handling": if dice.bool() { "shared" } else { "exclusive" },
        "pod_watch": dice.bool(),
        "karpenter_labels": modes == Modes::Both,
        "gpu_worker_groups": { "main": main, "big": big, "odd": odd, "team": team },
    });
    let mut document = spec(dice.u32(8..=14), changes);
    merge(&mut document, focus.spec_changes(dice, modes));
    topic.into_iter().fold(document, |document, topic| topic.add_to(document, dice, modes))
}

/// Some are paused, and some refused.
pub fn change_spec(world: &mut World, dice: &mut Rng, kind: Kind) {
    let mut document = random_spec(dice, kind);
    match dice.u8(..8) {
        0 => document["lifecycle"] = "paused".into(),
        1 => document["gpu_policy_max_totl"] = 1000.into(),
        _ => {}
    }
    world.put_spec(document);
}

pub fn change_workload(world: &mut World, dice: &mut Rng) {
    let (name, workload) = match dice.u8(..20) {
        0..3 => ("service", Workload { max_unavailable: Some(dice.u32(..3)), ..in_group("main", dice.u32(..10)) }),
        3 | 4 => ("stateful", Workload { one_at_a_time: true, stop: seconds(45), ..in_group("big", dice.u32(..10)) }),
        5 => ("protected", Workload { do_not_disrupt: true, ..in_group("main", dice.u32(..4)) }),
        6 => ("gang", Workload { is_gang: true, ..in_group("main", dice.u32(..2) * 3) }),
        7 | 8 => ("slow", Workload { start: minutes(12), ..in_group("main", dice.u32(..5)) }),
        9 => ("ray", Workload { is_ray_worker: true, ..in_group("main", dice.u32(..4)) }),
        10 => ("unbindable", Workload { hidden_zone: Some("nowhere".to_owned()), ..in_group("odd", 1) }),
        11 => ("efa", with_efa(Workload { is_gang: true, ..in_group("big", dice.u32(..3)) })),
        12 => (
            "long-jobs",
            Workload { work: Some(minutes(90)), restartable: dice.u8(..4) == 0, ..in_group("main", dice.u32(..4)) },
        ),
        13 | 14 => ("jobs", Workload { work: Some(minutes(6)), ..in_group("main", dice.u32(..6)) }),
        15 => ("team", Workload { is_gang: true, ..in_group("team", dice.u32(..4)) }),
        16 => ("single", Workload { start: minutes(4), ..in_group("main", 1) }),
        17 => ("restartable", Workload { restartable: true, ..in_group("main", 1) }),
        _ => that_cannot_run_twice(dice),
    };
    world.cluster.workloads.insert(name.to_owned(), workload);
}

pub fn that_cannot_run_twice(dice: &mut Rng) -> (&'static str, Workload) {
    let replicas = dice.u32(1..3);
    let usual = in_group("main", replicas);
    match dice.u8(..4) {
        0 => ("recreated", Workload { max_surge: Some(0), ..usual }),
        1 => ("with-a-volume", Workload { has_exclusive_volume: true, ..usual }),
        2 => ("under-a-quota", Workload { namespace: "metered".to_owned(), quota: Some(replicas), ..usual }),
        _ => ("refused", Workload { hidden_quota: Some(replicas), ..usual }),
    }
}

/// Changes a Deployment that is handing over, or else any, or pauses Spotfall.
pub fn meddle(world: &mut World, dice: &mut Rng) {
    let released = world.cluster.pods.iter().find(|life| life.pod.released.is_some() && life.stopped_at.is_none());
    let ours = world.cluster.workloads.iter().filter(|(name, workload)| *name != FOREIGN && workload.is_deployment());
    let any = dice.choice(Vec::from_iter(ours.map(|(name, _)| name)));
    let Some(name) = released.map(|life| &life.workload).or(any).cloned() else { return };
    let (is_handing_over, cluster) = (released.is_some(), &mut world.cluster);
    let Some(workload) = cluster.workloads.get_mut(&name) else { return };
    let what = match dice.u8(..6) {
        0 | 1 => {
            cluster.roll_out(&name);
            "is rolled out"
        }
        2 => {
            workload.replicas = dice.u32(..workload.replicas.max(1));
            "is scaled down"
        }
        3 => {
            cluster.workloads.remove(&name);
            "is deleted"
        }
        4 if is_handing_over => {
            let mut document = world.specs.values().next().cloned().unwrap_or_default();
            document["lifecycle"] = "paused".into();
            world.put_spec(document);
            "sees Spotfall paused"
        }
        _ => {
            workload.new_pods_never_ready ^= true;
            if workload.new_pods_never_ready { "gets pods that never turn Ready" } else { "gets sound pods again" }
        }
    };
    world.record.note(world.now(), format!("{name} {what}"));
}

fn with_efa(mut workload: Workload) -> Workload {
    workload.requirements.requests.extended.insert(EFA_RESOURCE.to_owned(), 1);
    workload
}

pub fn add_reservation(world: &mut World) {
    world.fleet.reservations.push(Reservation {
        id: RESERVATION.to_owned(),
        instance_type: "g5.xlarge".to_owned(),
        instances: 2,
        zone: ZONES[1].to_owned(),
        is_block: false,
        starts_at: START,
        ends_at: None,
        placement_group_arn: None,
    });
}

/// Someone else's Spot node group, with one busy node and one idle.
pub fn add_foreign_group(world: &mut World) -> Outcome<()> {
    let fleet = &mut world.fleet;
    let name = FOREIGN.to_owned();
    let template = LaunchTemplate { name: name.clone(), disk_gib: 100, ..LaunchTemplate::default() };
    fleet.create_launch_template(&template)?;
    fleet.create_node_group(&NewNodeGroup {
        name: FOREIGN.into(),
        capacity_type: CapacityType::Spot,
        instance_types: vec!["m5.xlarge".to_owned()],
        subnets: fleet.subnets.keys().take(1).cloned().collect(),
        labels: [("owner".to_owned(), name.clone())].into(),
        taints: Vec::new(),
        tags: Tags::new(),
        is_block: false,
        ami_type: Default::default(),
        max_size: 2,
        node_role: String::new(),
        launch_template: name.clone(),
    })?;
    let scaling_group = fleet.groups[&FOREIGN.into()].node_group.scaling_group.clone().unwrap_or_default();
    fleet.change(&scaling_group, &PoolChange::SetDesired { desired: 2 })?;
    let mut workload = Workload::gpu(1);
    workload.requirements.requests.gpus = 0;
    workload.requirements.selector = vec![Requirement::equals("owner", FOREIGN)];
    world.cluster.workloads.insert(name, workload);
    Ok(())
}
