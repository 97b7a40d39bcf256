//! AWS and Kubernetes as their documentation describes them, at their least helpful.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use spotfall_core::time::Timestamp;
use spotfall_engine::ports::{Expect, Key};
use spotfall_sim::fleet::{Ending, Signal};
use spotfall_sim::payloads;
use spotfall_sim::world::{Call, World};

use crate::prelude::*;

const PRICES: Key = Key { cluster: CLUSTER, item: "cache#prices" };
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

fn handling(word: &str, cap: u32) -> serde_json::Value {
    spec(cap, json!({ "interruption_handling": word }))
}

fn fail(story: &mut Story, operations: &'static [&'static str], kind: FaultKind) {
    story.intercept(move |call, _| if operations.contains(&call.operation) { Fate::Fail(kind) } else { Fate::Succeed });
}

/// Throttles an operation by a token bucket, as AWS does. Returns whether each call so far got through.
fn throttle(story: &mut Story, operation: &'static str, burst: u64, a_second: u64) -> Rc<RefCell<Vec<bool>>> {
    let calls = Rc::new(RefCell::new(Vec::new()));
    let (seen, mut tokens, mut filled_at) = (Rc::clone(&calls), burst, story.now());
    story.intercept(move |call, world| {
        if call.operation != operation {
            return Fate::Succeed;
        }
        let waited = world.now().since(std::mem::replace(&mut filled_at, world.now()));
        let left = burst.min(tokens + waited.as_secs() * a_second).checked_sub(1);
        tokens = left.unwrap_or(0);
        seen.borrow_mut().push(left.is_some());
        if left.is_some() { Fate::Succeed } else { Fate::Fail(FaultKind::Throttled) }
    });
    calls
}

fn desired(story: &Story) -> u32 {
    story.world().fleet.groups.values().map(|group| group.desired).sum()
}

fn failures(story: &Story) -> Vec<String> {
    story.world().status().capacity.map(|capacity| capacity.failures).unwrap_or_default()
}

/// When the first pod was told to stop.
fn signalled_at(story: &Story) -> Option<Timestamp> {
    let world = story.world();
    let lives = world.cluster.past_pods.iter().chain(&world.cluster.pods);
    lives.filter_map(|life| life.pod.deletion).map(|deletion| deletion.requested_at).min()
}

#[test]
fn instances_that_end_at_launch_are_a_failed_launch_whose_cause_is_named() {
    // With no delay, the group is never seen short of an instance.
    for launch_delay in [Duration::ZERO, seconds(15)] {
        let behaviour = Behaviour { launches_are_cancelled: true, launch_delay, ..Behaviour::default() };
        let mut story = Story::with(spec(8, json!({})), &[PLENTY], behaviour, 1);
        story.scale(1).run(minutes(120));
        let names_the_cause = |wait: &WaitReason| wait.to_string().contains("Client error on launch");
        assert!(story.waits().iter().any(names_the_cause), "{:?}", story.waits());
        assert!(story.ever_launched() <= 30, "Auto Scaling alone would launch over 200: {}", story.ever_launched());

        story.world().fleet.behaviour.launches_are_cancelled = false;
        assert_eq!(story.run(minutes(90)).ready(), 1);
    }
}

#[test]
fn an_ended_instance_that_a_lifecycle_hook_keeps_listed_takes_no_room_under_the_cap() {
    let behaviour = Behaviour { hook_wait: minutes(30), ..Behaviour::default() };
    let mut story = Story::with(spec(1, json!({})), &[PLENTY], behaviour, 1);
    story.scale(1).run(minutes(10)).scale(0);
    story.run_until(minutes(10), |world| world.fleet.running.is_empty());
    assert_eq!((story.scale(1).run(minutes(8)).ready(), story.peak_gpus()), (1, 1));

    let id = story.ids().remove(0);
    story.world().fleet.fail(&id);
    story.run(minutes(8));
    let gpus = story.world().status().capacity.map(|capacity| capacity.gpus.0);
    assert_eq!((story.ready(), story.ever_launched(), gpus), (1, 3, Some(1)));
}

#[test]
fn a_terminating_instance_counts_for_as_long_as_it_runs_or_ec2_does_not_say() {
    for (terminating_wait, answers) in [(minutes(15), true), (seconds(30), false)] {
        let behaviour = Behaviour { terminating_wait, hook_wait: minutes(15), ..Behaviour::default() };
        let mut story = Story::with(spec(1, json!({})), &[PLENTY], behaviour, 1);
        story.scale(1).run(minutes(10)).scale(0);
        story.run_until(minutes(10), |world| world.fleet.running.iter().all(|instance| instance.is_terminating()));
        fail(&mut story, if answers { &[] } else { &["DescribeInstances"] }, FaultKind::Throttled);
        assert_eq!(story.scale(1).run(minutes(14)).ever_launched(), 1);
        assert_eq!((story.run(minutes(10)).ready(), story.peak_gpus()), (1, 1));
    }
}

/// Two busy nodes and an idle one. The first is cordoned by someone else, and perhaps labelled.
fn with_a_cordoned_node(group: serde_json::Value, labelled: bool) -> Story {
    let mut story = Story::new(spec(8, main_group(group)), &[PLENTY]);
    story.scale(3).run(minutes(10)).scale(2).run(seconds(15));
    let busy = story.world().cluster.pods[0].instance.clone();
    for instance in story.world().fleet.running.iter_mut().filter(|each| labelled && busy.as_ref() == Some(&each.id)) {
        instance.labels.insert(EXCLUDED.to_owned(), "true".to_owned());
    }
    story.world().cluster.nodes.values_mut().for_each(|node| node.unschedulable = node.instance == busy);
    story
}

#[test]
fn an_update_by_eks_is_known_by_its_cordon_and_label_until_eks_has_been_asked() {
    let mut story = with_a_cordoned_node(json!({}), true);
    story.run(minutes(9));
    assert_eq!(story.nodes(), (3, 0));
    assert!(story.blockers().contains(&Blocker::PoolUpdating));
    assert_eq!(story.run(minutes(20)).nodes(), (2, 0), "EKS says that there is no update");
}

#[test]
fn a_cordon_alone_or_with_a_label_of_the_specs_is_no_update() {
    for group in [json!({}), json!({ "labels": { EXCLUDED: "true" } })] {
        assert_eq!(with_a_cordoned_node(group, false).run(minutes(9)).nodes(), (2, 0));
    }
}

#[test]
fn a_notice_lowers_the_desired_capacity_once_whoever_takes_the_instance_out_of_service() {
    let is_detach = |call: Call| matches!(call.change, Some(PoolChange::Detach { .. }));
    // Auto Scaling does it at the notice, or just before Spotfall's call arrives, or never.
    for (at_the_notice, at_the_call) in [(true, false), (false, true), (false, false)] {
        for (spot_left, nodes) in [(2, (2, 2)), (PLENTY, (4, 0))] {
            let behaviour = Behaviour { replaces_noticed_at_once: at_the_notice, ..Behaviour::default() };
            let mut story = Story::with(handling("shared", 4), &[PLENTY, 0], behaviour, 1);
            story.scale(4).run(minutes(10)).world().fleet.set_spot(ZONES[1], spot_left - 2);
            story.intercept(move |call, world| {
                world.fleet.behaviour.replaces_noticed_at_once |= at_the_call && is_detach(call);
                Fate::Succeed
            });
            let ids = story.ids();
            ids[..2].iter().for_each(|id| story.world().fleet.reclaim(id));
            story.world().fleet.set_spot(ZONES[0], spot_left);
            story.run(minutes(10));

            assert_eq!((story.nodes(), desired(&story), story.ready()), (nodes, 4, 4));
            assert_eq!((story.ever_launched(), story.peak_gpus()), (6, 4));
            assert!(ids[2..].iter().all(|id| story.ids().contains(id)), "a node without a notice was lost");
            let is_reclaimed = |ends: Option<(_, Ending)>| ends.is_some_and(|(_, ending)| ending == Ending::Reclaimed);
            assert!(story.world().fleet.ended.iter().all(|each| is_reclaimed(each.ends)), "two minutes were cut short");
        }
    }
}

#[test]
fn a_notice_amid_two_thousand_events_of_others_is_answered_in_seconds() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    let (id, now) = (story.scale(1).run(minutes(10)).ids().remove(0), story.now());
    let look_ups = throttle(&mut story, "DescribeInstances", 100, 20);
    for number in 0..2000 {
        let signal = Signal::Notice { instance: format!("i-theirs{number}").as_str().into() };
        story.world().deliver(Function::Interruption, payloads::of_signal(&signal, now), seconds(1));
    }
    story.world().fleet.reclaim(&id);
    story.run(seconds(25));
    assert_eq!((story.evictions(), story.world().dead_letters.len()), (1, 0));
    assert!(look_ups.borrow().len() < 400);
}

#[test]
fn a_notice_whose_look_up_fails_for_half_a_minute_is_tried_again_in_seconds() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    story.scale(1).run(minutes(10)).set_spot(0);
    fail(&mut story, &["DescribeInstances"], FaultKind::Throttled);
    assert_eq!(story.run(seconds(30)).evictions(), 0);
    story.world().interceptor = None;
    assert_eq!(story.run(seconds(11)).evictions(), 1);
}

#[test]
fn a_recommendation_long_before_its_notice_is_not_covered_all_that_time() {
    let mut story = Story::new(handling("exclusive", 8), &[1]);
    let id = story.scale(1).run(minutes(10)).ids().remove(0);
    story.world().fleet.put_at_risk(&id);
    assert_eq!(story.run(minutes(5)).nodes(), (1, 1));
    assert_eq!(story.run(minutes(15)).ids(), [id]);
    story.run(minutes(100)).set_spot(0).run(minutes(8));
    assert_eq!((story.nodes(), story.ready(), story.evictions()), ((0, 1), 1, 1));
}

fn many_types() -> Vec<String> {
    let sizes = ["xlarge", "2xlarge", "4xlarge", "8xlarge", "16xlarge"];
    ["g5", "g6", "g6e"].iter().flat_map(|family| sizes.map(|size| format!("{family}.{size}"))).collect()
}

fn on_demand_prices(world: &World) -> usize {
    world
        .state
        .get(PRICES)
        .and_then(|item| item.body["answer"]["on_demand"].as_object())
        .map_or(0, serde_json::Map::len)
}

#[test]
fn on_demand_prices_are_asked_for_within_the_rate_limit_and_outlast_an_outage() {
    let mut story = Story::bare(&[PLENTY], Behaviour::default());
    let calls = throttle(&mut story, "GetProducts", 10, 5);
    story.world().put_spec(spec(8, main_group(json!({ "instance_types": many_types() }))));
    story.run(minutes(5));
    let known = on_demand_prices(&story.world());
    assert!(known >= many_types().len());
    assert_eq!(*calls.borrow(), vec![true; known], "each once, and none throttled");

    // As an earlier release stored it, so that every price is due.
    let mut stored = story.world().state.get(PRICES).unwrap().body.as_ref().clone();
    stored["answer"].as_object_mut().unwrap().remove("on_demand_due").unwrap();
    story.world().state.put(PRICES, stored, Expect::Anything).unwrap();
    let calls = throttle(&mut story, "GetProducts", 0, 0);
    assert_eq!(on_demand_prices(&story.run(minutes(21)).world()), known);
    assert!(calls.borrow().len() >= known);
}

#[test]
fn an_on_demand_price_that_could_not_be_read_is_asked_for_again_in_the_next_run() {
    let mut story = Story::bare(&[PLENTY], Behaviour::default());
    fail(&mut story, &["GetProducts"], FaultKind::Throttled);
    story.world().put_spec(spec(8, json!({})));
    assert_eq!(on_demand_prices(&story.run(minutes(5)).world()), 0);
    story.world().interceptor = None;
    assert!(on_demand_prices(&story.run(minutes(11)).world()) > 0);
}

#[test]
fn old_spot_prices_expire_which_stops_growth_and_costs_no_running_pod() {
    // The prices alone cannot be read, or the provisioner does not get that far.
    for broken in [&["DescribeSpotPriceHistory"], &["DescribeCluster"]] {
        // A node costs about a dollar an hour On-Demand, and a third of that on Spot.
        let limits = json!({ "max_hourly_cost": 1.5, "gpu_worker_groups": { "main": { "max_spot_price": 0.5 } } });
        let mut story = Story::new(spec(8, limits), &[PLENTY]);
        story.scale(3).run(minutes(10));
        fail(&mut story, broken, FaultKind::Denied);
        let is_told = |story: &Story| failures(story).iter().any(|failure| failure.starts_with("Spot prices"));
        assert!(!is_told(story.run(minutes(30))));
        assert!(is_told(story.run(minutes(41))));
        story.scale(4).run(minutes(60));
        assert_eq!((story.nodes(), story.ready(), story.evictions()), ((3, 0), 3, 0));

        story.world().interceptor = None;
        assert!(!is_told(story.run(minutes(20))));
        assert_eq!((story.nodes(), story.ready()), ((4, 0), 4));
    }
}

fn large(nodes: u32) -> Story {
    let mut story = Story::new(spec(nodes, main_group(json!({ "max_size": nodes }))), &[PLENTY]);
    assert_eq!(story.scale(nodes).run(minutes(10)).nodes(), (nodes, 0));
    story
}

#[test]
fn a_hundred_and_fifty_idle_nodes_are_terminated_in_two_calls() {
    let mut story = large(150);
    let calls = Rc::new(RefCell::new(0));
    let counter = Rc::clone(&calls);
    story.intercept(move |call, _| {
        *counter.borrow_mut() += u32::from(matches!(call.change, Some(PoolChange::Terminate { .. })));
        Fate::Succeed
    });
    story.scale(0).run(minutes(10));
    assert_eq!((story.nodes(), desired(&story), *calls.borrow()), ((0, 0), 0, 2));
}

#[test]
fn a_termination_that_lands_late_behind_stale_reads_is_not_sent_again() {
    let mut story = large(3);
    let calls = Rc::new(RefCell::new(0));
    let counter = Rc::clone(&calls);
    story.intercept(move |call, _| match call.change {
        Some(PoolChange::Terminate { .. }) => {
            *counter.borrow_mut() += 1;
            Fate::LandLate(seconds(29))
        }
        _ if call.operation == "DescribeAutoScalingGroups" => Fate::Stale,
        _ => Fate::Succeed,
    });
    story.scale(2).run(minutes(15));
    assert_eq!((story.nodes(), desired(&story), story.ever_launched(), *calls.borrow()), ((2, 0), 2, 3, 1));
}

#[test]
fn a_pass_with_more_calls_than_it_has_time_for_stops_and_leaves_the_rest_to_the_next() {
    let mut story = large(200);
    story.intercept(|call, world| {
        if call.operation == "Cordon" {
            world.call_time = seconds(1);
        }
        Fate::Succeed
    });
    story.set_spot(0);
    let says_so = |world: &World| {
        world.status().capacity.is_some_and(|seen| seen.failures.iter().any(|each| each.contains("the next pass")))
    };
    story.run_until(minutes(1), says_so);
    story.run_until(minutes(1), |world| world.cluster.nodes.values().all(|node| node.unschedulable));
    assert_eq!(story.evictions(), 200);
}

const OUTAGES: [&[&str]; 4] = [
    &["DescribeAutoScalingGroups"],
    &["ListPods"],
    &["DescribeAutoScalingGroups", "ListPods"],
    &["ListPods", "ListBudgets"],
];

#[test]
fn a_notice_drains_its_node_and_no_other_without_auto_scaling_or_the_full_listing() {
    for (broken, kind) in OUTAGES.into_iter().flat_map(|each| [(each, FaultKind::Unknown), (each, FaultKind::Denied)]) {
        let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
        let id = story.scale(2).run(minutes(10)).ids().remove(0);
        fail(&mut story, broken, kind);
        story.world().fleet.reclaim(&id);
        story.run(seconds(2));
        let nodes = story.world().cluster.nodes.clone();
        let cordoned: Vec<_> = nodes.into_iter().filter(|(_, node)| node.unschedulable).map(|(id, _)| id).collect();
        assert_eq!((cordoned, story.evictions()), (vec![id], 1), "without {broken:?}");
    }
}

#[test]
fn without_auto_scaling_a_pod_still_gets_sigterm_neither_late_nor_early() {
    let held = Workload { max_unavailable: Some(0), stop: seconds(30), ..Workload::gpu(1) };
    let late =
        json!({ "interruption_handling": "exclusive", "gpu_worker_groups": { "main": { "drain_before": "40s" } } });
    for (changes, workload) in [(json!({}), held), (late, Workload::gpu(1))] {
        let mut story = Story::new(spec(8, changes), &[PLENTY]);
        let deadline = story.deploy(APP, workload).run(minutes(10)).set_spot(0).now() + minutes(2);
        fail(&mut story, &["DescribeAutoScalingGroups"], FaultKind::Denied);
        assert_eq!(signalled_at(story.run(minutes(2))), Some(deadline - seconds(40)));
    }
}

#[test]
fn a_slow_listing_does_not_hold_up_the_drain_of_a_notice() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    let noticed_at = story.scale(1).run(minutes(10)).set_spot(0).now();
    story.world().list_gap = seconds(8);
    story.run(minutes(8));
    assert!(signalled_at(&story).is_some_and(|at| at <= noticed_at + seconds(5)));
    assert_eq!((story.nodes(), story.ready(), story.evictions()), ((0, 1), 1, 1));
}

#[test]
fn a_cluster_that_is_paused_or_only_observed_is_not_drained_in_an_outage() {
    for lifecycle in ["paused", "observe"] {
        let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
        story.scale(1).run(minutes(10)).world().put_spec(spec(8, json!({ "lifecycle": lifecycle })));
        fail(story.run(minutes(1)), &["DescribeAutoScalingGroups"], FaultKind::Unknown);
        assert_eq!(story.set_spot(0).run(minutes(1)).evictions(), 0);
    }
}
