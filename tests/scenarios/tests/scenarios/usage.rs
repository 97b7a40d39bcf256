//! The record behind `spotfall cost`, against the world's own instances. `tests/sweep` adds every fault at once.

use std::cell::Cell;
use std::rc::Rc;

use spotfall_engine::ports::{Expect, Key};
use spotfall_engine::usage::USAGE;
use spotfall_engine::usage::sums::{By, IDLE, UNKNOWN};
use spotfall_sim::record::gpu_instances;

use crate::crashes::after_each_write;
use crate::prelude::*;

#[track_caller]
fn assert_exact(story: &Story) {
    let world = story.world();
    let lives = gpu_instances(&world.fleet).into_iter().map(|instance| {
        instance.ends.map_or(world.now(), |(end, _)| end.min(world.now())).since(instance.launched_at).as_secs()
    });
    assert_eq!((world.cost(By::Group).total().gpu_hours * 3600.0).round() as u64, lives.sum::<u64>());
    assert_eq!(world.miscounts(), [""; 0]);
}

fn hours(story: &Story, by: &str, name: &str) -> f64 {
    story.world().cost(by.parse().expect("a kind of sum")).rows.get(name).map_or(0.0, |sum| sum.gpu_hours)
}

fn in_namespace(namespace: &str, replicas: u32) -> Workload {
    Workload { namespace: namespace.to_owned(), ..Workload::gpu(replicas) }
}

#[test]
fn each_team_pays_for_its_pods_time_and_boots_and_empty_nodes_are_idle() {
    for mode in MODES {
        let mut story = Story::new(in_mode(mode, 8, json!({})), &[PLENTY]);
        story.deploy("a", in_namespace("research", 2)).deploy("b", in_namespace("serving", 1)).run(minutes(50));
        story.deploy("a", in_namespace("research", 0)).set_spot(0).run(minutes(30));
        assert_exact(&story);
        let bound = |workload: &str| -> f64 {
            let world = story.world();
            let pods = world.cluster.past_pods.iter().chain(&world.cluster.pods).filter(|it| it.workload == workload);
            let times = pods.filter_map(|it| Some(it.stopped_at.unwrap_or(world.now()).since(it.bound_at?)));
            times.map(|time| time.as_secs_f64() / 3600.0).sum()
        };
        for (workload, namespace) in [("a", "research"), ("b", "serving")] {
            let counted = hours(&story, "namespace", namespace);
            assert!((counted - bound(workload)).abs() < 0.04, "{mode}: {counted}, and not {}", bound(workload));
            assert_eq!(hours(&story, "label:app", workload), counted);
        }
        assert!(hours(&story, "namespace", IDLE) > 4.0 * 3.0 / 60.0, "four boots");
        assert_eq!(hours(&story, "namespace", UNKNOWN), 0.0);
    }
}

#[test]
fn a_crash_after_any_write_at_the_turn_of_an_hour_counts_nothing_twice() {
    let writes = after_each_write(|fatal| {
        let mut story = Story::new(fleet(2, json!({})), &[PLENTY]);
        story.world().event_copies = 2;
        // With no row the timer starts no pass, which makes the wait for the hour quick.
        let rows = std::mem::take(&mut story.world().specs);
        story.run(minutes(55)).world().specs = rows;
        let has_died = story.scale(1).run(seconds(270)).die_after_write(fatal);
        story.scale(2).run(seconds(70)).world().interceptor = None;
        assert_exact(story.run(minutes(5)));
        has_died.get()
    });
    assert!(writes > 10, "{writes}");
}

#[test]
fn a_paused_cluster_goes_on_being_counted_with_the_nodes_that_aws_replaces() {
    let mut story = Story::new(spec(4, json!({})), &[PLENTY]);
    story.scale(2).run(minutes(10)).put_spec(spec(4, json!({ "lifecycle": "paused" }))).run(minutes(20));
    let victim = story.ids()[0].clone();
    story.world().fleet.reclaim(&victim);
    assert_exact(story.run(minutes(100)));
    assert_eq!((story.ever_launched(), hours(&story, "namespace", UNKNOWN)), (3, 0.0));
    assert!(hours(&story, "namespace", "default") > 4.0);
}

#[test]
fn a_node_that_comes_and_goes_while_no_pass_runs_is_counted() {
    let mut story = Story::new(spec(4, json!({})), &[PLENTY]);
    story.scale(1).run(minutes(10));
    let is_down = |function| function == Function::Reconcile;
    story.intercept(move |call, _| if is_down(call.function) { Fate::Fail(FaultKind::Denied) } else { Fate::Succeed });
    for _ in 0..2 {
        let victim = story.run(minutes(20)).ids()[0].clone();
        story.world().fleet.fail(&victim);
    }
    story.run(minutes(10)).world().interceptor = None;
    assert_exact(story.run(minutes(5)));
    assert_eq!(story.ever_launched(), 3);
    assert!(hours(&story, "namespace", UNKNOWN) > 0.4);
}

#[test]
fn passes_that_use_all_their_time_for_hours_still_have_their_nodes_counted() {
    for mode in MODES {
        let mut story = Story::new(in_mode(mode, 4, json!({})), &[PLENTY]);
        story.scale(2).run(minutes(20)).scale(1).world().call_time = seconds(5);
        let victim = story.run(minutes(2)).ids()[1].clone();
        story.world().fleet.fail(&victim);
        story.run(minutes(80)).world().call_time = seconds(0);
        assert_exact(story.run(minutes(25)));
        assert_eq!(story.world().cost(By::Group).estimated_ends, 0);
    }
}

#[test]
fn prices_that_hold_for_a_few_minutes_of_slow_passes_are_counted() {
    let with = |discount: &str| changed(fleet(4, json!({})), json!({ "on_demand_discount": discount }));
    let mut story = Story::new(with("10%"), &[0]);
    story.scale(2).run(minutes(12)).world().call_time = seconds(6);
    story.put_spec(with("60%")).run(minutes(4)).put_spec(with("20%")).run(minutes(4)).world().call_time = seconds(0);
    assert_exact(story.run(minutes(2)));
}

#[test]
fn a_type_that_has_left_the_spec_keeps_its_price_while_its_nodes_stay() {
    for mode in MODES {
        let mut story = Story::new(in_mode(mode, 4, json!({})), &[PLENTY]);
        // Nothing is put on record until the pause, in which no pass reads the pools and their prices.
        story.intercept(|call, _| match call.operation {
            "DescribeInstances" if call.trip > 3 => Fate::Fail(FaultKind::Unknown),
            _ => Fate::Succeed,
        });
        story.deploy(APP, Workload { do_not_disrupt: true, ..Workload::gpu(1) }).run(minutes(5));
        let other = in_mode(mode, 4, json!({ "instance_types": ["g6.xlarge"] }));
        story.put_spec(other.clone()).run(minutes(2));
        story.put_spec(changed(other, json!({ "lifecycle": "paused" }))).run(minutes(1)).world().interceptor = None;
        assert_exact(story.run(minutes(20)));
        assert_eq!(story.instances()[0].instance_type, "g5.xlarge");
    }
}

#[test]
fn a_destroyed_cluster_stops_costing_and_keeps_its_record() {
    for mode in MODES {
        let mut story = Story::new(in_mode(mode, 4, json!({})), &[PLENTY]);
        let destroy = changed(in_mode(mode, 4, json!({})), json!({ "lifecycle": "destroy" }));
        story.scale(2).run(minutes(10)).put_spec(destroy).run(minutes(40));
        assert_eq!(story.nodes(), (0, 0));
        assert_exact(&story);
    }
}

#[test]
fn a_record_that_cannot_be_read_holds_up_no_failover() {
    let mut story = Story::new(fleet(2, json!({})), &[PLENTY]);
    story.scale(2).run(minutes(6));
    let key = Key { cluster: CLUSTER, item: USAGE };
    story.world().state.put(key, json!({ "format": 2 }), Expect::Anything).unwrap();
    story.set_spot(0).run(seconds(5));
    assert_eq!((story.nodes(), story.capacity().failures), ((2, 2), Vec::new()));
}

#[test]
fn ec2_is_listed_for_the_record_only_once_the_lease_is_free() {
    let mut story = Story::new(spec(2, json!({})), &[PLENTY]);
    let listings = Rc::new(Cell::new(0));
    let seen = Rc::clone(&listings);
    story.intercept(move |call, world| {
        if (call.function, call.operation) == (Function::Reconcile, "DescribeInstances") {
            assert!(world.state.get(Key { cluster: CLUSTER, item: "lease#reconcile" }).is_none());
            seen.set(seen.get() + 1);
        }
        Fate::Succeed
    });
    story.scale(1).run(minutes(25));
    assert_eq!(listings.get(), 4, "for the pod, for its node, and then every ten minutes");
}

#[test]
fn nothing_is_written_for_a_cluster_that_has_emptied() {
    let mut story = Story::new(spec(2, json!({})), &[PLENTY]);
    let revisions = |story: &Story| {
        let world = story.world();
        Vec::from_iter(world.state.list(Key { cluster: CLUSTER, item: USAGE }).map(|item| item.revision.clone()))
    };
    assert_eq!(revisions(story.run(minutes(15))), [""; 0]);
    let before = revisions(story.scale(1).run(minutes(5)).scale(0).run(minutes(35)));
    assert_eq!((before.len(), revisions(story.run(minutes(80)))), (1, before.clone()));
    assert_exact(&story);
}

#[test]
fn an_observed_cluster_records_its_demand_and_no_cost() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    story.put_spec(spec(8, json!({ "lifecycle": "observe" }))).run(minutes(1)).scale(3).run(minutes(5));
    let usage = story.world().usage();
    let steps = usage.iter().flat_map(|period| period.demand["default/app"].pods.iter());
    assert_eq!(Vec::from_iter(steps), [(story.now() - minutes(5), 3)]);
    assert_eq!(story.world().cost(By::Group).rows.len(), 0);
}

#[test]
fn a_node_has_its_pools_price_when_the_cached_prices_lack_its_type() {
    let mut story = Story::new(spec(2, json!({})), &[PLENTY]);
    story
        .run(minutes(1))
        .world()
        .state
        .delete(Key { cluster: CLUSTER, item: "cache#prices" }, Expect::Anything)
        .unwrap();
    assert_exact(story.scale(1).run(minutes(7)));
}
