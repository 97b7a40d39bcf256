//! Spot never costs more than it saves.

use std::time::Duration;

use spotfall_core::catalog;
use spotfall_sim::record::Summary;
use spotfall_sim::weather::Weather;
use spotfall_sim::{START, Simulation};

use crate::prelude::*;

fn replay(weather: Weather, spot_price_ratio: f64, workload: Workload, length: Duration) -> Summary {
    replay_with(Behaviour { spot_price_ratio, ..Behaviour::default() }, weather, workload, length)
}

fn replay_with(behaviour: Behaviour, weather: Weather, workload: Workload, length: Duration) -> Summary {
    let mut story = Story(Simulation::new(spec(8, json!({})), weather, behaviour, 1).expect("it is provisioned"));
    story.deploy(APP, Workload { restartable: true, ..workload }).run(length);
    let world = story.world();
    world.record.summary(&world.fleet, &world.cluster, catalog::lookup("g5.xlarge").expect("it is known").hourly_usd())
}

fn starting_in(start: Duration, replicas: u32) -> Workload {
    Workload { start, ..Workload::gpu(replicas) }
}

#[test]
fn spot_that_is_always_somewhere_but_never_lasts_is_given_up() {
    let length = minutes(12 * 60);
    for (start, served) in [(minutes(2), 0.95), (minutes(30), 0.85)] {
        let weather = Weather::periodic(&ZONES, minutes(30), minutes(30), minutes(20), length);
        let summary = replay(weather, 0.4, starting_in(start, 4), length);
        assert!(summary.served > served && summary.cost_ratio < Some(1.05), "{summary:?}");
    }
}

#[test]
fn it_is_given_up_too_when_each_notice_comes_only_as_its_instance_ends() {
    let length = minutes(12 * 60);
    let behaviour = Behaviour { notice: Duration::ZERO, ..Behaviour::default() };
    let weather = Weather::periodic(&ZONES, minutes(30), minutes(30), minutes(20), length);
    let summary = replay_with(behaviour, weather, Workload::gpu(4), length);
    assert!(summary.served > 0.95 && summary.cost_ratio < Some(1.05), "{summary:?}");
}

#[test]
fn a_pod_that_is_gone_before_its_notice_comes_is_charged_its_start_all_the_same() {
    for (mode, notice) in MODES.into_iter().flat_map(|mode| [(mode, minutes(2)), (mode, Duration::ZERO)]) {
        let behaviour = Behaviour { notice, ..Behaviour::default() };
        let mut story = Story::with(in_mode(mode, 8, json!({})), &[PLENTY; 2], behaviour, 1);
        let lost = story.deploy(APP, starting_in(minutes(15), 1)).run(minutes(30)).ids();
        story.world().fleet.reclaim(&lost[0]);
        assert_eq!(story.run(minutes(10)).nodes(), (0, 1), "{mode}, with a notice of {notice:?}");
    }
}

#[test]
fn trials_that_keep_failing_stop_before_they_cost_a_twentieth_of_the_bill() {
    let length = minutes(12 * 60);
    for up in [12, 29, 45] {
        let weather = Weather::periodic(&ZONES[..1], minutes(up), minutes(1), Duration::ZERO, length);
        let summary = replay(weather, 0.4, Workload::gpu(1), length);
        assert!(summary.cost_ratio < Some(1.05) && summary.served > 0.96, "{up}: {summary:?}");
    }
}

#[test]
fn no_node_waits_empty_for_longer_than_the_group_can_afford() {
    let mut story = Story::new(spec(8, json!({})), &[0]);
    story.deploy(APP, starting_in(minutes(40), 2)).run(minutes(20)).set_spot(PLENTY).run(minutes(8 * 60));
    assert_eq!(story.ever_launched(), 2);
    assert!(matches!(story.blockers()[..], [Blocker::SpotHasNotPaid { .. }, _]));
}

#[test]
fn slow_pods_on_dear_spot_cost_no_more_than_on_demand() {
    let length = minutes(24 * 60);
    let weather = Weather::droughts(&ZONES.map(str::to_owned), length, 1);
    let summary = replay(weather, 0.7, starting_in(minutes(15), 4), length);
    assert!(summary.cost_ratio <= Some(1.0), "{summary:?}");
}

#[test]
fn a_pod_that_fits_many_groups_does_not_wait_for_all_their_pools_to_refuse() {
    let group = |index| (format!("group-{index}"), json!({ "instance_types": ["g5.xlarge"], "max_size": 1 }));
    let groups: serde_json::Map<_, _> = (0..8).map(group).collect();
    let mut story = Story::new(spec(8, json!({ "gpu_worker_groups": groups })), &[0; 3]);
    story.scale(1).run_until(minutes(8), |world| !world.fleet.running.is_empty());
    assert!(story.times_of(is_on_demand_launch)[0] <= story.launches()[0] + minutes(4));
}

#[test]
fn spot_is_not_bought_at_the_on_demand_price() {
    let summary = replay(Weather::steady([(ZONES[0], PLENTY)]), 1.0, Workload::gpu(2), minutes(30));
    assert!(summary.spot_cost_usd == 0.0 && summary.on_demand_cost_usd > 0.0);
}

#[test]
fn what_spot_has_saved_pays_for_staying_on_it_through_a_bad_hour() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY; 3]);
    story.scale(1).run(minutes(8 * 60));
    for _ in 0..3 {
        let id = story.ids().remove(0);
        story.world().fleet.reclaim(&id);
        assert_eq!(story.run(minutes(15)).nodes(), (1, 0));
    }
}

#[test]
fn a_group_that_gave_spot_up_tries_it_again_when_it_said_it_would() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY; 3]);
    story.set_spot(0).deploy(APP, restartable()).run(minutes(10));
    for _ in 0..4 {
        story.set_spot(PLENTY).run(minutes(25)).set_spot(0).run(minutes(5));
    }
    let [Blocker::SpotHasNotPaid { until }] = story.set_spot(PLENTY).blockers()[..] else {
        panic!("it is still trying")
    };
    story.0.run_until(until - minutes(2));
    assert_eq!(story.nodes(), (0, 1));
    assert_eq!(story.run(minutes(5)).nodes(), (1, 1));
    assert!(until < START + minutes(12 * 60));
}

#[test]
fn status_counts_a_node_that_waits_empty_against_the_saving() {
    let mut story = Story::new(spec(8, json!({})), &[0]);
    assert_eq!(story.scale(2).run(minutes(10)).set_spot(PLENTY).run(minutes(20)).nodes(), (1, 2));
    let pools = story.world().status().capacity.unwrap().pools;
    let (cost, on_demand) = pools
        .values()
        .fold((0, 0), |(cost, other), pool| (cost + pool.cost_micros.0, other + pool.on_demand_cost_micros.0));
    assert_eq!((cost * 6 + on_demand / 2) / on_demand, 7, "two nodes and a third, for the work of two");
}

#[test]
fn an_outage_is_the_time_with_no_pod_ready() {
    let mut weather = Weather::steady([(ZONES[0], 1)]);
    weather.set(ZONES[0], START + minutes(30), 0);
    let summary = replay(weather, 0.4, Workload::gpu(1), minutes(60));
    let lost = ((1.0 - summary.served) * 3600.0).round() as u64;
    // Each of the two is a launch, a boot and a start, and a few seconds to see the need.
    assert!(summary.outage_s == lost && (315..lost - 314).contains(&summary.longest_outage_s), "{summary:?}");
}
