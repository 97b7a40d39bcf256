//! What is never disturbed, and what Spotfall tells Kubernetes.

use spotfall_core::announce::About;

use crate::prelude::*;

fn events(story: &Story) -> Vec<(&'static str, String)> {
    let kind = |about: &About| if matches!(about, About::Pod(_)) { "pod" } else { "node" };
    story.world().cluster.events.iter().map(|(_, event)| (kind(&event.about), event.reason.clone())).collect()
}

fn ray_head() -> Workload {
    let mut head = Workload { is_ray_head: true, restartable: true, ..Workload::gpu(1) };
    head.requirements.requests.gpus = 0;
    head
}

#[test]
fn a_ray_head_on_a_quiet_node_is_never_moved() {
    let cpu = json!({ "cpu_node_instance_types": ["m5.2xlarge"], "cpu_node_min_size": 0, "cpu_node_desired_size": 2 });
    let mut story = Story::new(spec(8, cpu), &[PLENTY]);
    let web = Workload { is_ray_head: false, restartable: false, ..ray_head() };
    story.run(minutes(5)).deploy(APP, ray_head()).deploy("web", web).run(minutes(5));
    assert_eq!((story.fewest_ready_during(minutes(120)), story.evictions()), (1, 0));
    assert!(story.blockers().iter().any(|blocker| matches!(blocker, Blocker::Protected { .. })));
    assert!(!story.waits().contains(&WaitReason::RayHeadOnSpot));
}

#[test]
fn a_ray_head_on_spot_raises_a_warning() {
    let cpu = json!({ "cpu_capacity_type": "SPOT", "cpu_node_min_size": 0, "cpu_node_desired_size": 0 });
    let mut story = Story::new(spec(8, cpu), &[PLENTY]);
    story.deploy(APP, ray_head()).run(minutes(10));
    assert!(story.waits().contains(&WaitReason::RayHeadOnSpot));
    assert!(events(&story).contains(&("node", "RayHeadOnSpot".to_owned())));
}

#[test]
fn zones_left_uneven_by_a_scale_in_disturb_no_job() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY, 0]);
    story.scale(4).run(minutes(10)).world().fleet.set_spot(ZONES[1], PLENTY);
    story.deploy("brief", Workload::gpu(2)).run(minutes(10)).deploy("brief", Workload::gpu(0));
    assert_eq!((story.fewest_ready_during(minutes(60)), story.zones()), (4, vec![ZONES[0].to_owned(); 4]));
    // Auto Scaling rebalances zones only within a group that spans several.
    let world = story.world();
    for group in world.fleet.groups.values() {
        assert!(group.node_group.subnets.iter().all(|subnet| world.fleet.subnets[subnet] == group.zone));
    }
}

#[test]
fn waits_and_decisions_become_events_once_each() {
    let mut story = Story::new(spec(1, json!({})), &[PLENTY]);
    story.scale(2).run(minutes(20)).set_spot(0).run(seconds(1));
    let told = events(&story);
    let told: Vec<_> = told.iter().map(|(about, reason)| (*about, reason.as_str())).collect();
    assert_eq!(told[..3], [("pod", "NodeComing"), ("pod", "AtLimit"), ("node", "Evacuate")]);
}

#[test]
fn a_long_wait_is_told_again_before_its_event_expires() {
    let mut story = Story::new(spec(0, json!({})), &[PLENTY]);
    assert_eq!(events(story.scale(1).run(minutes(120))).len(), 3);
}

#[test]
fn events_that_cannot_be_written_hold_nothing_up() {
    let mut story = Story::new(spec(1, json!({})), &[PLENTY]);
    story.intercept(
        |call, _| if call.operation == "CreateEvent" { Fate::Fail(FaultKind::Denied) } else { Fate::Succeed },
    );
    assert_eq!(story.scale(2).run(minutes(6)).ready(), 1);
    assert!(story.world().status().capacity.is_some_and(|capacity| capacity.failures[0].contains("CreateEvent")));
}
