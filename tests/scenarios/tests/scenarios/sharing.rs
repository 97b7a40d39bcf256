//! Groups under a cap that is too short for them all, and the limit on cost.

use crate::prelude::*;

fn two_groups(cap: u32, main: serde_json::Value, other: serde_json::Value) -> serde_json::Value {
    let mut groups = json!({ "main": main, "other": { "instance_types": ["g5.xlarge"], "max_size": 64 } });
    merge(&mut groups["other"], other);
    spec(cap, json!({ "gpu_worker_groups": groups }))
}

#[test]
fn three_groups_that_each_want_the_whole_cap_split_it_the_same_way_every_time() {
    for seed in 1..6 {
        let big = json!({ "instance_types": ["g5.12xlarge"], "max_size": 4 });
        let mut document = two_groups(16, json!({}), json!({}));
        document["gpu_worker_groups"]["big"] = big;
        let mut story = Story::with(document, &[0, 0], Behaviour::default(), seed);
        for name in ["big", "main", "other"] {
            story.deploy(name, in_group(name, 16));
        }
        story.run(minutes(15));
        assert_eq!((["big", "main", "other"].map(|name| story.ready_of(name)), story.peak_gpus()), ([4, 6, 6], 16));
        story.assert_at_rest();
    }
}

#[test]
fn an_idle_node_gives_its_gpu_to_a_waiting_group_at_once() {
    let mut story = Story::new(two_groups(2, json!({ "scale_down_after": "6h" }), json!({})), &[PLENTY]);
    story.deploy(APP, in_group("main", 2)).run(minutes(10)).scale(1).run(minutes(10));
    story.deploy("other", in_group("other", 1)).run(minutes(7));
    assert_eq!((story.ready(), story.ready_of("other"), story.peak_gpus(), story.evictions()), (1, 1, 2, 0));
}

#[test]
fn a_replacement_in_the_surge_is_not_taken_for_a_group_that_it_would_give_no_room() {
    let document = |instance_type: &str| {
        let main = json!({ "instance_types": [instance_type] });
        changed(two_groups(2, main, json!({})), json!({ "gpu_policy_surge": 1 }))
    };
    let mut story = Story::new(document("g5.xlarge"), &[PLENTY]);
    story.deploy(APP, in_group("main", 2)).run(minutes(10)).deploy("other", in_group("other", 1));
    story.put_spec(document("g6.xlarge")).run(minutes(45));
    assert!(story.instances().iter().all(|instance| instance.instance_type == "g6.xlarge"));
    assert_eq!((story.ready(), story.ever_launched()), (2, 4));
}

#[test]
fn a_higher_priority_takes_from_a_preemptible_group_down_to_its_min_size() {
    let mut story =
        Story::new(two_groups(4, json!({ "preemptible": true, "min_size": 1 }), json!({ "priority": 1 })), &[PLENTY]);
    story.deploy(APP, in_group("main", 4)).run(minutes(10)).deploy("other", in_group("other", 4)).run(minutes(10));
    assert_eq!((story.ready(), story.ready_of("other"), story.peak_gpus(), story.evictions()), (1, 3, 4, 3));
    story.assert_at_rest();
    assert_eq!(story.deploy("other", in_group("other", 0)).run(minutes(10)).ready(), 4);
}

#[test]
fn a_group_that_is_not_preemptible_keeps_its_running_pods() {
    let mut story = Story::new(two_groups(2, json!({}), json!({ "priority": 1 })), &[PLENTY]);
    story.deploy(APP, in_group("main", 2)).run(minutes(10)).deploy("other", in_group("other", 1));
    assert_eq!(story.fewest_ready_during(minutes(60)), 2);
    assert!(matches!(story.waits()[..], [WaitReason::AtLimit { .. }]));
}

#[test]
fn a_queue_that_never_empties_does_not_starve_its_equal_and_the_two_do_not_take_turns() {
    let mut story = Story::new(two_groups(4, json!({}), json!({})), &[PLENTY]);
    let queue = |group| Workload { work: Some(minutes(20)), ..in_group(group, 60) };
    story.deploy(APP, queue("main")).run(minutes(10)).deploy("other", queue("other")).run(minutes(25));
    let settled = story.ids();
    assert_eq!(story.instances().iter().filter(|instance| instance.labels["gpu-group"] == "other").count(), 2);
    assert_eq!((story.run(minutes(180)).ids(), story.evictions(), story.peak_gpus()), (settled, 0, 4));
}

#[test]
fn a_priority_that_cannot_launch_does_not_evict_again_and_again() {
    let other = json!({ "priority": 1, "on_demand_fallback": false, "zones": [ZONES[1]] });
    let mut story = Story::new(two_groups(2, json!({ "preemptible": true, "zones": [ZONES[0]] }), other), &[PLENTY, 0]);
    story.deploy(APP, in_group("main", 2)).run(minutes(10)).deploy("other", in_group("other", 2)).run(minutes(240));
    assert!(story.evictions() <= 2 * 240 / 30, "{} evictions", story.evictions());
}

#[test]
fn the_hourly_cost_holds_on_spot_and_through_a_fallback() {
    // A g5.xlarge is $1.006 On-Demand, and a third of that on Spot.
    let mut story = Story::new(spec(16, json!({ "max_hourly_cost": 2.1 })), &[PLENTY]);
    assert_eq!(story.scale(8).run(minutes(10)).nodes(), (6, 0));
    assert!(matches!(story.waits()[..], [WaitReason::AtLimit { limit: Limit::HourlyCost { .. } }]));
    assert_eq!(story.set_spot(0).run(minutes(10)).nodes(), (0, 2));
}

#[test]
fn fallback_nodes_that_fill_the_hourly_cost_make_way_for_more_on_spot() {
    let mut story = Story::new(spec(16, json!({ "max_hourly_cost": 2.1 })), &[0]);
    assert_eq!(story.scale(6).run(minutes(10)).nodes(), (0, 2));
    story.set_spot(PLENTY).run(minutes(240));
    assert_eq!((story.nodes(), story.ready(), story.evictions()), ((6, 0), 6, 2));
}

#[test]
fn a_rise_in_the_spot_price_drains_back_under_the_hourly_cost() {
    let mut story = Story::new(spec(16, json!({ "max_hourly_cost": 2.1 })), &[PLENTY]);
    story.scale(6).run(minutes(10)).world().fleet.behaviour.spot_price_ratio = 0.5;
    assert_eq!((story.run(minutes(70)).nodes(), story.ready()), ((4, 0), 4));
    story.assert_at_rest();
}

#[test]
fn a_service_never_yields_since_its_pods_would_never_end() {
    let mut story = Story::new(two_groups(2, json!({}), json!({})), &[PLENTY]);
    story.deploy(APP, in_group("main", 4)).run(minutes(10)).deploy("other", in_group("other", 1)).run(minutes(60));
    assert_eq!((story.ready(), story.ready_of("other")), (2, 0));
    story.assert_at_rest();
}

#[test]
fn a_long_job_on_the_node_that_yields_does_not_keep_the_other_group_waiting() {
    let mut story = Story::new(two_groups(2, json!({}), json!({})), &[PLENTY]);
    let jobs = |length, replicas| Workload { work: Some(minutes(length)), ..in_group("main", replicas) };
    // The youngest work yields first, and that is the long job.
    story.deploy(APP, jobs(25, 1)).run(minutes(6)).deploy("long", jobs(6000, 1)).run(minutes(6)).scale(40);
    story.deploy("other", in_group("other", 1)).run(minutes(75));
    assert_eq!((story.ready_of("other"), story.ready_of("long"), story.evictions()), (1, 1, 0));
}
