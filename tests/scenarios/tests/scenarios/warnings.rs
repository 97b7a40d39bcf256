//! Notices, rebalance recommendations and scheduled maintenance.

use spotfall_engine::ports::NodeGroupStatus;
use spotfall_sim::fleet::{Ending, Fleet};

use spotfall_engine::status::Phase;
use spotfall_sim::world::World;

use crate::prelude::*;
use crate::whole_cluster::is_in;

fn exclusive(group: serde_json::Value) -> serde_json::Value {
    spec(8, main_group(group))
}

fn shared() -> serde_json::Value {
    spec(8, json!({ "interruption_handling": "shared" }))
}

#[test]
fn a_protected_trainer_gets_its_replacement_at_once_and_sigterm_in_time_to_checkpoint() {
    let trainer = Workload { stop: seconds(60), ..Workload::gpu(1) };
    for trainer in
        [Workload { do_not_disrupt: true, ..trainer.clone() }, Workload { max_unavailable: Some(0), ..trainer }]
    {
        let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
        let deadline = story.deploy(APP, trainer).run(minutes(10)).set_spot(0).now() + minutes(2);
        assert_eq!(story.run(seconds(1) + LAUNCH).nodes(), (1, 1));
        story.run(minutes(6));
        let signalled_at = story.world().cluster.past_pods[0].pod.deletion.map(|deletion| deletion.requested_at);
        assert!(signalled_at.is_some_and(|at| at + seconds(60) < deadline));
        assert_eq!((story.ever_launched(), story.ready()), (2, 1));
    }
}

#[test]
fn with_late_draining_a_job_that_has_45_seconds_left_finishes_under_a_doubled_notice() {
    let mut story = Story::new(exclusive(json!({ "drain_before": "30s" })), &[PLENTY]);
    story.world().event_copies = 2;
    let cordons = std::rc::Rc::new(std::cell::Cell::new(0));
    let counter = cordons.clone();
    story.intercept(move |call, _| {
        counter.set(counter.get() + u32::from(call.operation == "Cordon"));
        Fate::Succeed
    });
    story.deploy(APP, Workload { work: Some(minutes(10)), ..Workload::gpu(1) });
    story.run_until(minutes(6), |world| world.cluster.ready_replicas(APP) == 1);
    story.run(minutes(10) - seconds(45)).set_spot(0).run(minutes(3));
    assert!(story.world().cluster.past_pods[0].finished);
    assert_eq!((cordons.get(), story.ever_launched(), story.evictions()), (1, 2, 0));
    assert_eq!(story.run(minutes(10)).nodes(), (0, 0));
}

#[test]
fn with_late_draining_a_service_serves_until_thirty_seconds_before_the_end() {
    let mut story = Story::new(exclusive(json!({ "drain_before": "30s" })), &[PLENTY]);
    story.scale(1).run(minutes(10)).set_spot(0);
    assert_eq!((story.fewest_ready_during(seconds(89)), story.nodes()), (1, (1, 1)));
    assert_eq!(story.run(seconds(2)).evictions(), 1);
}

#[test]
fn capacity_rebalancing_follows_the_spec_and_a_late_drain_waits_for_it_to_be_off() {
    let rebalancing = |story: &Story| story.world().fleet.groups.values().filter(|group| group.rebalances).count();
    let mut story = Story::new(exclusive(json!({ "drain_before": "30s" })), &[PLENTY]);
    assert_eq!(rebalancing(story.scale(1).run(minutes(11))), 0);
    story
        .world()
        .fleet
        .groups
        .values_mut()
        .for_each(|group| group.rebalances = group.node_group.capacity_type == CapacityType::Spot);
    assert_eq!(story.set_spot(0).run(seconds(1)).evictions(), 1);
    assert_eq!(rebalancing(story.run(minutes(11))), 0);
    story.world().put_spec(shared());
    assert_eq!(rebalancing(story.run(minutes(1))), 1);
}

#[test]
fn capacity_rebalancing_is_not_turned_off_just_after_a_warning() {
    let rebalancing = |story: &Story| story.world().fleet.groups.values().filter(|group| group.rebalances).count();
    for warn in [Fleet::put_at_risk, Fleet::reclaim] {
        let mut story = Story::new(shared(), &[1]);
        let id = story.scale(1).run(minutes(10)).ids().remove(0);
        warn(&mut story.world().fleet, &id);
        story.run(seconds(5)).world().put_spec(exclusive(json!({})));
        assert_eq!(rebalancing(story.run(minutes(1))), 1);
        assert_eq!(rebalancing(story.run(minutes(25))), 0);
    }
}

#[test]
fn a_replacement_launched_just_as_capacity_rebalancing_is_turned_off_is_the_one_that_goes() {
    let mut story = Story::new(shared(), &[PLENTY]);
    let busy = story.scale(1).run(minutes(10)).instances().remove(0);
    let (id, pool) = (busy.id.clone(), busy.pool.clone());
    story.intercept(move |call, world| {
        if call.operation == "UpdateAutoScalingGroup" && world.fleet.groups[&pool].rebalances {
            world.fleet.put_at_risk(&id);
            world.fleet.launch(&pool);
        }
        Fate::Succeed
    });
    story.world().put_spec(exclusive(json!({})));
    story.run(minutes(1));
    assert!(story.ever_launched() > 1 && !story.world().fleet.groups[&busy.pool].rebalances);
    story.run(minutes(9));
    assert!(story.ids().contains(&busy.id));
    assert_eq!((story.ready(), story.evictions()), (1, 0));
    assert!(story.instances().iter().all(|instance| !instance.protected));
}

#[test]
fn a_spec_is_not_ready_until_capacity_rebalancing_is_off_which_follows_the_end_of_the_notice_at_once() {
    let rebalances = |world: &World| world.fleet.groups.values().any(|group| group.rebalances);
    let mut story = Story::new(shared(), &[1]);
    let id = story.scale(1).run(minutes(11)).ids().remove(0);
    story.world().fleet.reclaim(&id);
    story.run(seconds(5)).world().put_spec(exclusive(json!({})));
    assert!(is_in(Phase::InProgress)(&story.run(minutes(1)).world()));
    story.run_until(seconds(90), is_in(Phase::Ready));
    assert!(!rebalances(&story.world()));
}

#[test]
fn a_recommendation_that_nothing_follows_leaves_no_paid_or_cordoned_node_behind() {
    for document in [shared(), exclusive(json!({}))] {
        let mut story = Story::new(document, &[1]);
        let id = story.scale(1).run(minutes(10)).ids().remove(0);
        story.world().fleet.put_at_risk(&id);
        assert_eq!((story.run(minutes(4)).nodes(), story.waits()), ((1, 1), vec![WaitReason::Covered]));
        assert_eq!((story.fewest_ready_during(minutes(15)), story.ids()), (1, vec![id]));
        story.assert_at_rest();
    }
}

#[test]
fn cover_lets_the_pod_start_again_at_once_when_the_notice_does_come() {
    let mut story = Story::new(exclusive(json!({})), &[PLENTY]);
    let id = story.scale(1).run(minutes(10)).ids().remove(0);
    story.world().fleet.put_at_risk(&id);
    story.run(minutes(4)).set_spot(0).run(seconds(125));
    assert_eq!((story.ready(), story.ever_launched()), (1, 2));
}

#[test]
fn ekss_own_answer_to_a_recommendation_is_not_doubled() {
    let mut story = Story::new(shared(), &[PLENTY, PLENTY]);
    let id = story.scale(1).run(minutes(10)).ids().remove(0);
    story.world().fleet.put_at_risk(&id);
    story.run(minutes(20));
    assert_eq!((story.ever_launched(), story.nodes(), story.ready()), (2, (1, 0), 1));
    story.assert_at_rest();
}

#[test]
fn a_node_is_replaced_before_its_maintenance_and_a_protected_pod_stays_until_the_deadline() {
    for (do_not_disrupt, earliest, latest) in [(false, 120, 110), (true, 10, 8)] {
        let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
        let id = story.deploy(APP, Workload { do_not_disrupt, ..Workload::gpu(1) }).run(minutes(10)).ids().remove(0);
        let starts_at = story.now() + minutes(300);
        story.world().fleet.schedule_maintenance(&id, starts_at);
        assert_eq!((story.run(minutes(310)).ready(), story.evictions(), story.nodes()), (1, 1, (1, 0)));
        let Some((ended_at, Ending::Terminated)) = story.world().fleet.ended[0].ends else {
            panic!("AWS got there first")
        };
        assert!((minutes(latest)..=minutes(earliest)).contains(&starts_at.since(ended_at)));
    }
}

#[test]
fn a_postponement_of_maintenance_stands_when_the_first_event_comes_after_it() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    let id = story.deploy(APP, Workload { do_not_disrupt: true, ..Workload::gpu(1) }).run(minutes(10)).ids().remove(0);
    for (lead, delay) in [(minutes(30), minutes(2)), (minutes(600), seconds(1))] {
        let starts_at = story.now() + lead;
        story.world().event_delay = delay;
        story.world().fleet.schedule_maintenance(&id, starts_at);
        story.run(seconds(30));
    }
    assert_eq!((story.run(minutes(60)).evictions(), story.ids()), (0, vec![id]));
}

#[test]
fn a_pool_that_eks_is_updating_is_not_scaled_in_and_its_loss_is_replaced_elsewhere() {
    let mut story = Story::new(exclusive(json!({})), &[PLENTY, 0]);
    story.scale(3).run(minutes(10)).world().fleet.set_spot(ZONES[1], PLENTY);
    let pool = story.instances()[0].pool.clone();
    let set_status = |story: &mut Story, status| {
        story.world().fleet.groups.entry(pool.clone()).and_modify(|group| group.node_group.status = status);
    };
    set_status(&mut story, NodeGroupStatus::Updating);
    story.run(minutes(11)).scale(2).run(minutes(15));
    assert_eq!((story.nodes(), story.blockers()), ((3, 0), vec![Blocker::PoolUpdating]));
    for id in story.ids().iter().take(2) {
        story.world().fleet.reclaim(id);
    }
    story.run(minutes(6));
    assert_eq!((story.zones(), story.ready()), (vec![ZONES[0].to_owned(), ZONES[1].to_owned()], 2));
    story.scale(0).run(minutes(15));
    assert_eq!(story.zones(), [ZONES[0]]);
    set_status(&mut story, NodeGroupStatus::Active);
    assert_eq!(story.run(minutes(2)).nodes(), (0, 0));
}
