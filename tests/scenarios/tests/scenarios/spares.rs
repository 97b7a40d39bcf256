//! `spare_nodes`, `prefetch_images`, and the times that status measures.

use std::time::Duration;

use serde_json::Value;
use spotfall_core::units::count;

use crate::prelude::*;

pub fn with_spares(mode: &str, cap: u32, spares: u32) -> Value {
    in_mode(mode, cap, json!({ "spare_nodes": spares }))
}

pub fn spares(story: &Story) -> u32 {
    story.capacity().reports.get("main").map_or(0, |report| report.spares)
}

fn bound_at_once(story: &Story) -> u32 {
    count(story.world().cluster.pods.iter().filter(|life| life.bound_at == Some(life.pod.created_at)))
}

#[test]
fn a_new_pod_binds_at_once_and_the_spare_is_made_up_afterwards() {
    for mode in MODES {
        let mut story = Story::new(with_spares(mode, 8, 2), &[PLENTY; 2]);
        assert_eq!((story.run(minutes(30)).nodes(), story.ever_launched(), spares(&story)), ((2, 0), 2, 2));
        assert_eq!(bound_at_once(story.scale(2).run(seconds(1))), 2);
        assert_eq!((story.run(minutes(6)).nodes(), spares(&story)), ((4, 0), 2));
        story.assert_at_rest();
        assert_eq!((story.scale(0).run(minutes(20)).nodes(), story.ever_launched()), ((2, 0), 4));
        assert_eq!(story.put_spec(with_spares(mode, 8, 0)).run(minutes(20)).nodes(), (0, 0));
    }
}

#[test]
fn a_spare_stays_away_from_the_work_so_a_displaced_pod_binds_at_once() {
    for mode in MODES {
        let mut story = Story::new(with_spares(mode, 8, 1), &[PLENTY; 2]);
        assert_eq!(story.scale(1).run(minutes(10)).zones(), ZONES[..2]);
        let busy = story.world().cluster.pods[0].instance.clone();
        let zone = story.instances().into_iter().find(|instance| Some(&instance.id) == busy.as_ref()).unwrap().zone;
        story.world().fleet.set_spot(&zone, 0);
        story.run(seconds(125));
        assert_eq!((story.ready(), bound_at_once(&story)), (1, 1));
        assert_eq!((story.run(minutes(6)).nodes(), spares(&story)), ((2, 0), 1));
    }
}

#[test]
fn the_fleet_for_a_spare_names_the_zone_of_the_work_only_once_the_others_have_refused() {
    for (elsewhere, asked) in [(PLENTY, vec![2]), (0, vec![2, 1])] {
        let mut story = Story::new(with_spares("fleet", 8, 0), &[PLENTY; 3]);
        let before = story.scale(1).run(minutes(10)).requests().len();
        ZONES[1..3].iter().for_each(|zone| story.world().fleet.set_spot(zone, elsewhere));
        story.put_spec(with_spares("fleet", 8, 1)).run(minutes(5));
        let zones_named: Vec<_> = story.requests()[before..].iter().map(|request| request.overrides.len()).collect();
        assert_eq!((zones_named, story.nodes(), spares(&story)), (asked, (2, 0), 1));
    }
}

#[test]
fn a_spare_that_is_wanted_together_with_a_pods_node_keeps_away_from_the_zone_that_the_fleet_gives() {
    for spot in [[0, PLENTY, PLENTY], [PLENTY, 0, PLENTY], [PLENTY, PLENTY, 0], [PLENTY; 3]] {
        for ignores_priority in [false, true] {
            let behaviour = Behaviour { ignores_priority, ..Behaviour::default() };
            let mut story = Story::with(with_spares("fleet", 8, 1), &spot, behaviour, 1);
            let zones = story.scale(1).run(seconds(5)).zones();
            assert!(matches!(&zones[..], [one, other] if one != other), "{zones:?} with Spot {spot:?}");
            assert_eq!((story.run(minutes(10)).ready(), story.ever_launched(), spares(&story)), (1, 2, 1));
        }
    }
}

#[test]
fn a_spare_beside_the_work_changes_zones_once_another_has_spot_and_is_never_missing() {
    for mode in MODES {
        let mut story = Story::new(with_spares(mode, 8, 1), &[PLENTY, 0]);
        assert_eq!((story.scale(1).run(minutes(100)).nodes(), story.ever_launched()), ((2, 0), 2), "{mode}");
        assert_eq!(story.zones(), [ZONES[0]; 2]);
        story.set_spot(PLENTY);
        assert!((0..90).all(|_| spares(story.run(seconds(30))) == 1), "{mode}");
        assert_eq!(story.zones(), ZONES[..2]);
        assert_eq!((story.ever_launched(), story.evictions()), (3, 0));
        story.assert_at_rest();
    }
}

#[test]
fn a_zone_with_no_spot_is_asked_for_the_spare_twice_an_hour() {
    let mut story = Story::new(with_spares("fleet", 8, 1), &[PLENTY, 0]);
    let before = story.scale(1).run(minutes(10)).requests().len();
    assert_eq!(story.run(minutes(120)).requests().len() - before, 4);
}

#[test]
fn with_a_spare_and_hand_over_a_notice_costs_a_quick_pod_nothing() {
    for mode in MODES {
        let mut story = Story::new(in_mode(mode, 8, json!({ "spare_nodes": 1, "hand_over": true })), &[PLENTY; 2]);
        story.deploy(APP, Workload { start: seconds(60), ..Workload::gpu(1) }).run(minutes(10));
        let busy = story.world().cluster.pods[0].instance.clone().unwrap();
        story.world().fleet.reclaim(&busy);
        assert_eq!((story.fewest_ready_during(minutes(10)), story.nodes(), story.pods()), (1, (2, 0), 1));
    }
}

#[test]
fn a_spare_that_gets_a_notice_is_replaced() {
    for mode in MODES {
        let mut story = Story::new(with_spares(mode, 1, 1), &[PLENTY; 2]);
        let old = story.run(minutes(10)).ids();
        story.world().fleet.reclaim(&old[0]);
        assert!(story.run(minutes(6)).has_replaced(&old));
        assert_eq!((story.nodes(), spares(&story), story.peak_gpus()), ((1, 0), 1, 1));
    }
}

#[test]
fn a_spare_is_on_demand_only_while_there_is_no_spot() {
    for mode in MODES {
        let mut story = Story::new(with_spares(mode, 8, 1), &[0; 2]);
        assert_eq!(story.run(minutes(10)).nodes(), (0, 1));
        assert_eq!((story.set_spot(PLENTY).run(minutes(60)).nodes(), spares(&story)), ((1, 0), 1));
        story.assert_at_rest();
    }
}

#[test]
fn spares_keep_inside_every_limit_and_use_no_surge() {
    for mode in MODES {
        for limited in [
            changed(with_spares(mode, 3, 2), json!({ "gpu_policy_surge": 2 })),
            changed(with_spares(mode, 8, 2), main_group(json!({ "max_size": 3 }))),
            changed(with_spares(mode, 8, 2), json!({ "max_hourly_cost": 1.2 })),
        ] {
            let mut story = Story::new(limited.clone(), &[PLENTY]);
            story.scale(2).run(minutes(20));
            assert_eq!((story.ready(), story.ever_launched(), spares(&story)), (2, 3, 1), "{limited}");
        }
    }
}

#[test]
fn spares_are_the_first_to_give_way_under_a_short_cap() {
    for mode in MODES {
        let other = json!({ "launch_mode": mode, "instance_types": ["g6.xlarge"], "max_size": 8 });
        let groups = json!({ "gpu_worker_groups": { "main": { "priority": 5 }, "other": other } });
        let mut story = Story::new(changed(with_spares(mode, 3, 2), groups), &[PLENTY]);
        story.deploy(APP, in_group("main", 1)).run(minutes(10));
        story.deploy("other", in_group("other", 2)).run(minutes(10));
        assert_eq!((story.ready(), story.ready_of("other"), story.evictions(), spares(&story)), (1, 2, 0, 0));
        assert_eq!((story.ever_launched(), story.peak_gpus()), (5, 3));
        assert_eq!(spares(story.deploy("other", in_group("other", 0)).run(minutes(25))), 2);
    }
}

#[test]
fn a_lowered_cap_takes_the_spare_and_no_pod() {
    let mut story = Story::new(with_spares("fleet", 3, 1), &[PLENTY]);
    story.scale(2).run(minutes(10)).put_spec(with_spares("fleet", 2, 1));
    assert_eq!((story.fewest_ready_during(minutes(5)), story.nodes()), (2, (2, 0)));
    story.assert_at_rest();
}

#[test]
fn a_spare_does_not_keep_a_group_from_returning_to_spot() {
    let group = json!({ "spare_nodes": 1, "hand_over": true, "return_after": "5m" });
    for cap in [3, 8] {
        let mut story = Story::new(fleet(cap, group.clone()), &[0; 2]);
        assert_eq!(story.scale(2).run(minutes(10)).nodes(), (0, 3));
        assert_eq!((story.set_spot(PLENTY).fewest_ready_during(minutes(120)), story.nodes()), (2, (3, 0)));
        story.assert_at_rest();
    }
}

#[test]
fn no_pod_returns_to_the_only_spot_node_which_would_leave_the_spare_on_demand() {
    for mode in MODES {
        let mut story = Story::new(in_mode(mode, 8, json!({ "spare_nodes": 1, "return_after": "5m" })), &[0]);
        assert_eq!(story.scale(2).run(minutes(10)).nodes(), (0, 3));
        story.set_spot(1).run(minutes(60));
        assert_eq!((story.nodes(), story.ever_launched(), story.evictions()), ((1, 2), 4, 0), "{mode}");
        story.set_spot(2).run(minutes(60));
        assert_eq!((story.nodes(), story.ever_launched(), story.evictions()), ((2, 1), 5, 1), "{mode}");
        assert_eq!((story.set_spot(PLENTY).run(minutes(60)).nodes(), spares(&story)), ((3, 0), 1));
    }
}

#[test]
fn a_spare_that_has_been_replaced_is_not_billed_for_long() {
    let mut story = Story::new(with_spares("fleet", 8, 1), &[PLENTY, 0]);
    story.scale(1).run(minutes(10)).set_spot(PLENTY);
    story.run_until(minutes(40), |world| !world.fleet.ended.is_empty());
    let ready_at = story.instances().iter().map(|instance| instance.ready_at).max().unwrap();
    let lingered = story.world().fleet.ended[0].ends.unwrap().0.since(ready_at);
    assert!(lingered <= seconds(20), "{lingered:?}");
}

/// From its new node being Ready until the pod is bound there.
fn wait_for_a_move(mode: &str, prefetch: Duration) -> Duration {
    let group = json!({ "prefetch_images": ["example.com/model:1"], "hand_over": true, "return_after": "1m" });
    let mut story = Story::after_a_drought(in_mode(mode, 8, group), Workload::gpu(1));
    story.world().fleet.behaviour.prefetch = prefetch;
    story.run_until(minutes(20), |world| world.fleet.running.len() == 2).run(minutes(6));
    assert!(story.waits().contains(&WaitReason::Prefetching), "{:?}", story.waits());
    assert_eq!((story.fewest_ready_during(minutes(25)), story.nodes()), (1, (1, 0)));
    let bound_at = story.world().cluster.pods.iter().find(|life| life.workload == APP).and_then(|life| life.bound_at);
    bound_at.expect("it is bound").since(story.instances()[0].ready_at)
}

#[test]
fn no_pod_moves_to_a_node_until_that_has_its_images_or_a_quarter_of_an_hour_has_passed() {
    for mode in MODES {
        assert!((minutes(7)..=minutes(10)).contains(&wait_for_a_move(mode, minutes(8))));
        assert!((minutes(11)..=minutes(17)).contains(&wait_for_a_move(mode, minutes(600))));
    }
}

#[test]
fn prefetching_holds_up_no_pending_pod_and_keeps_no_idle_node() {
    let slow = Behaviour { prefetch: minutes(600), ..Behaviour::default() };
    let mut story = Story::with(fleet(8, json!({ "prefetch_images": ["example.com/model:1"] })), &[PLENTY], slow, 1);
    assert_eq!(story.scale(1).run(minutes(6)).ready(), 1);
    assert_eq!(story.scale(0).run(minutes(15)).nodes(), (0, 0));
}

#[test]
fn status_shows_the_measured_times_to_boot_and_to_start_a_pod() {
    for mode in MODES {
        let behaviour = Behaviour { boot: seconds(400), driver_start: seconds(90), ..Behaviour::default() };
        let mut story = Story::with(in_mode(mode, 8, json!({})), &[PLENTY], behaviour, 1);
        story.deploy(APP, Workload { start: seconds(70), ..Workload::gpu(2) }).run(minutes(12));
        let report = &story.capacity().reports["main"];
        // A node group's launch is seen only by the next pass.
        assert!(report.boot_seconds.is_some_and(|boot| boot.abs_diff(400) <= 20), "{report:?} in {mode}");
        assert_eq!(report.pod_start_seconds, Some(70));
    }
}
