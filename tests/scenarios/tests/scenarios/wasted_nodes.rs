//! No node is bought, or kept, for nothing.

use spotfall_core::kubernetes::{Taint, TaintEffect, Toleration};
use spotfall_sim::cluster::NodeFault;

use crate::prelude::*;

const DAY: u64 = 24 * 60;

fn unbindable(replicas: u32) -> Workload {
    Workload { hidden_zone: Some("elsewhere".to_owned()), ..Workload::gpu(replicas) }
}

fn told(story: &Story, words: &str) -> bool {
    story.world().cluster.events.iter().any(|(_, event)| event.message.contains(words))
}

#[test]
fn a_pod_that_never_binds_gets_at_most_five_nodes_a_day_in_any_number_of_zones() {
    for zones in [1, 3] {
        let mut story = Story::new(spec(8, json!({})), &[PLENTY; 3][..zones]);
        assert_eq!(story.deploy(APP, unbindable(1)).run(minutes(DAY)).ever_launched(), 5);
        assert_eq!((story.nodes(), story.waits()), ((0, 0), vec![WaitReason::SchedulerDisagrees]));
        assert!(told(&story, "at most five nodes a day"));
    }
}

#[test]
fn so_does_a_pod_that_each_real_node_turns_out_not_to_fit() {
    let mut story = Story::new(spec(8, main_group(json!({ "scale_down_after": "10s" }))), &[PLENTY; 3]);
    story.intercept(|_, world| {
        world.cluster.nodes.values_mut().for_each(|node| node.unschedulable = true);
        Fate::Succeed
    });
    // Someone's automation cordons each new node before its GPUs show.
    story.world().fleet.behaviour.driver_start = minutes(2);
    assert_eq!(story.scale(1).run(minutes(DAY)).ever_launched(), 5);
    assert_eq!(story.waits(), [WaitReason::SchedulerDisagrees]);
}

#[test]
fn and_so_does_one_whose_nodes_never_lose_a_taint() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY; 3]);
    story.world().cluster.start_up_taint =
        Some(Taint { key: "agent/not-ready".into(), value: String::new(), effect: TaintEffect::NoSchedule });
    story.world().fleet.behaviour.boot = minutes(2 * DAY);
    story.world().fleet.behaviour.driver_start = minutes(2 * DAY - 2);
    assert_eq!(story.scale(1).run(minutes(DAY)).ever_launched(), 5);
}

#[test]
fn after_the_first_try_one_node_stands_for_all_the_replicas() {
    let mut story = Story::new(spec(32, json!({})), &[PLENTY; 3]);
    assert!((21..=24).contains(&story.deploy(APP, unbindable(20)).run(minutes(10 * 60)).ever_launched()));
}

#[test]
fn the_backoff_holds_up_no_other_pod_and_ends_when_the_pod_is_deleted() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY; 3]);
    story.deploy(APP, unbindable(1)).run(minutes(30));
    assert_eq!(story.deploy("other", Workload::gpu(1)).run(minutes(7)).ready_of("other"), 1);
    story.deploy(APP, Workload::gpu(1)).world().cluster.pods.retain(|life| life.workload != APP);
    assert_eq!(story.run(minutes(7)).ready(), 1);
}

#[test]
fn a_pod_that_binds_to_its_draining_node_again_is_evicted_once() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    let old = story.scale(1).run(minutes(10)).ids().remove(0);
    let mut clinging = Workload { restartable: true, start: seconds(5), ..Workload::gpu(1) };
    (clinging.requirements.requests.gpus, clinging.requirements.tolerations) = (0, vec![Toleration::default()]);
    story.deploy("clinging", clinging).run(minutes(2));
    // Over the cap, there is no other node for it.
    story.world().put_spec(spec(0, json!({})));
    story.run(minutes(5));
    assert_eq!((story.ids().contains(&old), story.evictions()), (false, 2));
}

#[test]
fn a_dead_node_does_not_wait_out_its_pods_grace_or_budget() {
    let slow_to_stop = Workload { stop: minutes(6 * 60), max_unavailable: Some(0), ..Workload::gpu(1) };
    let mut never_deleted = Workload { max_unavailable: Some(0), ..Workload::gpu(1) };
    never_deleted.requirements.tolerations = vec![Toleration::default()];
    let protected = Workload { do_not_disrupt: true, ..never_deleted.clone() };
    for (workload, limit) in [(slow_to_stop, 20), (never_deleted, 23), (protected, 6 * 60 + 8)] {
        let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
        let id = story.deploy(APP, workload).run(minutes(10)).ids().remove(0);
        let since = story.now();
        story.world().cluster.faults.insert(id, NodeFault::Silent { since });
        story.run_until(minutes(limit), |world| !world.fleet.ended.is_empty()).run(minutes(7));
        assert_eq!((story.nodes(), story.ready()), ((1, 0), 1));
    }
}

#[test]
fn a_broken_node_is_not_held_by_the_budget_that_its_failing_pod_keeps_unmet() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    let id =
        story.deploy(APP, Workload { max_unavailable: Some(0), ..Workload::gpu(1) }).run(minutes(20)).ids().remove(0);
    story.world().cluster.faults.insert(id, NodeFault::LosesGpu);
    assert_eq!((story.run(minutes(30)).nodes(), story.ready(), story.ever_launched()), ((1, 0), 1, 2));
    assert!(told(&story, "the disruption budget default/app"));
}

#[test]
fn no_replacement_is_bought_for_a_pod_under_two_budgets() {
    let mut story = Story::new(spec(8, json!({})), &[0]);
    story.deploy(APP, Workload { max_unavailable: Some(1), has_two_budgets: true, ..Workload::gpu(2) });
    assert_eq!(story.run(minutes(10)).set_spot(PLENTY).run(minutes(240)).ever_launched(), 2);
    assert!(matches!(story.blockers()[..], [Blocker::OverlappingBudgets { .. }, _]));
    assert!(told(&story, "default/app and default/app-again"));
}

#[test]
fn a_paced_drain_is_given_up_when_the_first_successor_never_turns_ready() {
    let mut story = Story::new(spec(16, main_group(json!({ "instance_types": ["g5.12xlarge"] }))), &[0]);
    story.scale(4).run(minutes(10)).deploy(APP, Workload { start: minutes(30 * DAY), ..Workload::gpu(4) });
    assert_eq!((story.set_spot(PLENTY).fewest_ready_during(minutes(240)), story.ever_launched()), (3, 2));
    assert!(story.world().cluster.nodes.values().all(|node| !node.unschedulable));
}

#[test]
fn a_lowered_max_spot_price_moves_running_nodes_or_with_no_fallback_ends_all_but_the_last_replica() {
    for (on_demand_fallback, nodes, fewest) in [(true, (0, 4), 3), (false, (1, 0), 1)] {
        let mut story =
            Story::new(spec(8, main_group(json!({ "on_demand_fallback": on_demand_fallback }))), &[PLENTY; 2]);
        let lowered = json!({ "on_demand_fallback": on_demand_fallback, "max_spot_price": 0.2 });
        story.scale(4).run(minutes(10)).world().put_spec(spec(8, main_group(lowered)));
        assert_eq!((story.fewest_ready_during(minutes(45)), story.nodes()), (fewest, nodes));
    }
}

#[test]
fn a_node_that_is_too_dear_and_holds_all_the_replicas_is_not_drained_again_and_again() {
    let group =
        |price| json!({ "instance_types": ["g5.12xlarge"], "on_demand_fallback": false, "max_spot_price": price });
    let mut story = Story::new(spec(8, main_group(group(5.0))), &[PLENTY]);
    story.scale(2).run(minutes(10)).world().put_spec(spec(8, main_group(group(0.5))));
    assert_eq!(story.run(minutes(60)).evictions(), 0);
    assert!(matches!(story.blockers()[..], [Blocker::FitsNowhereElse { .. }]));
}

#[test]
fn a_stuck_rollout_of_a_pod_that_never_binds_is_one_workload_to_try_for() {
    let mut story = Story::new(fleet(8, json!({ "scale_down_after": "1m" })), &[PLENTY]);
    story.deploy(APP, unbindable(1));
    story.run(seconds(1)).world().cluster.roll_out(APP);
    assert_eq!((story.run(minutes(10)).pods(), story.ever_launched()), (2, 2));
    assert_eq!(story.run(minutes(70)).ever_launched(), 3, "after the first try, one node is enough to find out");
}
