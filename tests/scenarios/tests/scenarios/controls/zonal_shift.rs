//! AWS's zonal shift, of which no event tells.

use std::cell::RefCell;
use std::rc::Rc;

use spotfall_sim::cluster::NodeFault;

use super::*;

const READ: &str = "GetManagedResource";

/// The provisioner has seen that zonal shift is enabled, and what the first zone's id is.
fn enabled(document: Value, replicas: u32) -> Story {
    let mut story = Story::new(document, &[PLENTY; 2]);
    story.world().fleet.zone_ids.insert(ZONES[0].to_owned(), "use1-az4".to_owned());
    story.world().enable_zonal_shift(true);
    assert_eq!(story.scale(replicas).run(minutes(11)).ready(), replicas);
    story
}

fn shift(story: &mut Story, span: Option<Duration>) -> &mut Story {
    story.world().start_zonal_shift(ZONES[0], span);
    story
}

fn fail_reads(story: &mut Story) -> &mut Story {
    story.intercept(|call, _| if call.operation == READ { Fate::Fail(FaultKind::Throttled) } else { Fate::Succeed })
}

#[test]
fn new_nodes_stay_out_of_the_zone_until_a_shift_or_an_autoshift_ends_with_every_event_lost() {
    for (mode, span) in MODES.into_iter().zip([Some(minutes(10)), None]) {
        let mut story = enabled(in_mode(mode, 8, json!({})), 0);
        story.world().event_copies = 0;
        shift(&mut story, span).scale(2).deploy("tied", with_a_volume_in(ZONES[0])).run(minutes(9));
        assert_eq!(story.zones(), [ZONES[1]; 2]);
        let shifted = ControlKind::ZonalShift { zone: ZONES[0].to_owned() };
        assert!(matches!(&story.waits()[..], [WaitReason::Avoided { by }] if by.kind == shifted));
        story.run(minutes(1)).world().end_zonal_shift();
        assert_eq!(story.run(minutes(8)).ready_of("tied"), 1);
        assert_eq!(on_record(&story), [None, Some(span.map_or(ControlEnd::Lifted, |_| ControlEnd::Expired))]);
    }
}

#[test]
fn a_failed_read_fails_no_pass_and_leaves_the_shift_as_last_known() {
    let mut story = enabled(fleet(8, json!({})), 0);
    fail_reads(shift(&mut story, None).run(minutes(1))).scale(2).run(minutes(7));
    assert_eq!((story.ready(), story.zones()), (2, vec![ZONES[1].to_owned(); 2]));
    assert!(story.capacity().failures[0].starts_with(READ));
    // Once the owner has disabled it, there is nothing to read.
    story.world().enable_zonal_shift(false);
    assert_eq!(story.run(minutes(11)).capacity().failures, [""; 0]);
    assert_eq!(on_record(&story), [None, Some(ControlEnd::Lifted)]);
}

#[test]
fn it_is_read_beside_the_rest_and_only_for_a_cluster_that_has_it_enabled() {
    let calls_of_a_pass = |mut story: Story| {
        let calls = Rc::new(RefCell::new(Vec::new()));
        let seen = Rc::clone(&calls);
        story.intercept(move |call, _| {
            seen.borrow_mut().extend((call.function == Function::Reconcile).then_some((call.operation, call.trip)));
            Fate::Succeed
        });
        story.run(minutes(1));
        calls.take()
    };
    let mut with = calls_of_a_pass(enabled(fleet(8, json!({})), 0));
    assert_eq!(Vec::from_iter(with.extract_if(.., |(operation, _)| *operation == READ)), [(READ, 2)]);
    assert_eq!(with, calls_of_a_pass(running(fleet(8, json!({})), 0)));
}

#[test]
fn the_zones_nodes_are_left_alone_unless_their_gpus_are_needed_elsewhere() {
    for mode in MODES {
        let mut story = enabled(in_mode(mode, 2, json!({})), 0);
        story.deploy(APP, with_a_volume_in(ZONES[0])).run(minutes(7));
        assert_eq!(shift(&mut story, Some(HOUR)).scale(0).run(minutes(15)).zones(), [ZONES[0]]);
        assert_eq!(story.blockers(), [Blocker::ZonalShift { zone: ZONES[0].to_owned() }]);
        assert_eq!((story.deploy(APP, Workload::gpu(2)).run(minutes(10)).ready(), story.nodes()), (2, (2, 0)));
        assert_eq!(story.zones(), [ZONES[1]; 2]);
    }
}

#[test]
fn no_pod_binds_to_an_instance_that_is_shutting_down_when_the_shift_ends() {
    let mut story = enabled(spec(1, json!({})), 0);
    story.world().fleet.behaviour.terminating_wait = minutes(2);
    story.deploy(APP, with_a_volume_in(ZONES[0])).run(minutes(7));
    shift(&mut story, Some(HOUR)).scale(0).run(minutes(1)).deploy(APP, Workload::gpu(1));
    story.run_until(minutes(5), |world| world.fleet.running.iter().any(|instance| instance.ends.is_some()));
    story.run(seconds(30)).world().end_zonal_shift();
    assert_eq!((story.run(minutes(10)).ready(), story.ever_launched()), (1, 2));
    assert_eq!(story.world().cluster.past_pods.len(), 1, "only the first workload's pod has ended");
}

#[test]
fn no_pod_waits_for_a_node_that_was_booting_there_and_its_failure_stops_nothing() {
    let mut story = enabled(fleet(8, json!({})), 0);
    story.world().fleet.set_spot(ZONES[1], 0);
    let id = story.scale(1).run_until(minutes(2), |world| !world.fleet.running.is_empty()).ids().remove(0);
    story.world().cluster.faults.insert(id, NodeFault::NeverJoins);
    assert_eq!(shift(story.set_spot(PLENTY), Some(HOUR)).run(minutes(8)).ready(), 1);
    assert_eq!(story.run(minutes(12)).zones(), [ZONES[1]]);
    assert!(story.times_of(|it| matches!(it, Decision::StopRollout { .. } | Decision::Halt { .. })).is_empty());
}

#[test]
fn no_pod_is_evicted_for_a_replacement_that_the_shift_has_cordoned() {
    let mut story = enabled(changed(fleet(2, json!({})), json!({ "gpu_policy_surge": 1 })), 0);
    set(story.set_spot(0), avoiding(ZONES[0]), minutes(10)).scale(2).run(minutes(10));
    story.world().fleet.set_spot(ZONES[0], PLENTY);
    story.run_until(minutes(20), |world| world.cluster.nodes.len() == 3);
    assert_eq!(shift(&mut story, Some(HOUR)).fewest_ready_during(minutes(25)), 2);
    assert_eq!((story.zones(), story.evictions()), (vec![ZONES[1].to_owned(); 2], 0));
}
