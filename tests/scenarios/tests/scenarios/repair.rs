//! Broken nodes are replaced, and neither work nor money is lost over it.

use std::time::Duration;

use serde_json::Value;
use spotfall_core::time::Timestamp;
use spotfall_core::units::InstanceId;
use spotfall_engine::telemetry::Metric;
use spotfall_sim::cluster::NodeFault;

use crate::prelude::*;

/// Its nodes are past the time that a boot may take.
fn running(document: Value, workload: Workload) -> Story {
    let (mut story, replicas) = (Story::new(document, &[PLENTY; 2]), workload.replicas);
    assert_eq!(story.deploy(APP, workload).run(minutes(20)).ready(), replicas);
    story
}

fn of_eight_gpus(cap: u32) -> Value {
    spec(cap, main_group(json!({ "instance_types": ["g5.48xlarge"], "consolidate": false })))
}

/// Breaks the first `nodes` nodes.
fn break_nodes(story: &mut Story, nodes: usize, fault: GpuFault) -> Vec<InstanceId> {
    let ids = story.ids()[..nodes].to_vec();
    for id in &ids {
        story.break_gpu(id, fault);
    }
    ids
}

/// Its pods crash-loop, as they do on a GPU that has gone.
fn fail_pods(story: &Story, on: &[InstanceId], pods: usize) {
    let (now, mut world) = (story.now(), story.world());
    let there = world.cluster.pods.iter_mut().filter(|life| life.instance.as_ref().is_some_and(|id| on.contains(id)));
    there.take(pods).for_each(|life| life.failing_since = Some(now));
}

fn repairs(story: &Story) -> Vec<Timestamp> {
    story.times_of(|decision| matches!(decision, Decision::Repair { .. }))
}

fn repair_waits(story: &Story) -> Vec<RepairWait> {
    let of_repair = |wait| if let WaitReason::Broken { wait, .. } = wait { Some(wait) } else { None };
    story.waits().into_iter().filter_map(of_repair).collect()
}

fn cordoned(story: &Story) -> usize {
    story.world().cluster.nodes.values().filter(|node| node.unschedulable).count()
}

fn whole_minutes(span: Duration) -> u64 {
    span.as_secs() / 60
}

#[test]
fn a_node_that_the_agent_calls_broken_is_replaced_new_node_first() {
    let faults = [
        (GpuFault::Xid(79), 10),
        (GpuFault::DoubleBit, 10),
        (GpuFault::Condition("AcceleratedHardwareReady", "DCGMHealthCode120"), 10),
        (GpuFault::Condition("StorageReady", "InstanceStoreIOError"), 30),
    ];
    for mode in MODES {
        for (fault, wait) in faults {
            let mut story = running(in_mode(mode, 8, json!({})), Workload::gpu(4));
            let (broken, broke_at) = (break_nodes(&mut story, 1, fault), story.now());
            assert_eq!(story.fewest_ready_during(minutes(45)), 3);
            assert_eq!(Vec::from_iter(repairs(&story).iter().map(|at| whole_minutes(at.since(broke_at)))), [wait]);
            assert!(story.has_replaced(&broken));
            assert_eq!((story.ready(), story.ever_launched(), story.evictions()), (4, 5, 1));
            let moved = story.world().cluster.pods.last().cloned().unwrap();
            assert_eq!(moved.bound_at, Some(moved.pod.created_at), "its node was there first");
            story.assert_at_rest();
        }
    }
}

#[test]
fn a_repair_shows_in_status_events_and_a_metric() {
    let mut story = running(spec(8, json!({})), Workload::gpu(2));
    break_nodes(&mut story, 1, GpuFault::Xid(79));
    let until = story.now() + minutes(10);
    let broken = |story: &Story| (story.capacity().reports["main"].broken, story.world().metrics[&Metric::BrokenNodes]);
    assert_eq!(broken(story.run(minutes(2))), (1, 1.0));
    assert_eq!(repair_waits(&story), [RepairWait::TooRecent { until }]);
    assert_eq!(broken(story.run(minutes(20))), (0, 0.0));

    let world = story.world();
    let told = world.cluster.events.iter().map(|(_, event)| event).filter(|event| event.is_warning);
    let told = told.filter(|event| event.message.contains("AcceleratedHardwareReady is False (NvidiaXID79Error)"));
    assert_eq!(Vec::from_iter(told.map(|event| event.reason.as_str())), ["Broken", "Repair"]);
    let published = Vec::from_iter(world.published.iter().filter(|event| event.detail_type == "Node Repair"));
    assert!(matches!(published[..], [one] if one.detail["decision"]["problem"]["reason"] == "NvidiaXID79Error"));
}

#[test]
fn neither_the_monitors_own_fault_nor_a_programs_replaces_a_node() {
    for fault in [GpuFault::MonitorDown, GpuFault::Xid(31)] {
        let mut story = running(spec(8, json!({})), Workload::gpu(2));
        break_nodes(&mut story, 1, fault);
        assert_eq!((story.fewest_ready_during(minutes(7 * 60)), story.ever_launched()), (2, 2));
        assert_eq!((story.waits(), cordoned(&story)), (vec![], 0));
    }
}

#[test]
fn a_fault_still_counts_when_it_takes_the_monitor_down_with_it() {
    let mut story = running(spec(8, json!({})), Workload::gpu(2));
    let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
    story.run(minutes(3)).break_gpu(&broken[0], GpuFault::MonitorDown);
    assert!(story.run(minutes(20)).has_replaced(&broken));
}

#[test]
fn a_node_that_recovers_is_kept_and_uncordoned() {
    for (after, launched) in [(minutes(9), 2), (minutes(11), 3)] {
        let mut story = running(spec(8, json!({})), Workload::gpu(2));
        let (old, broken) = (story.ids(), break_nodes(&mut story, 1, GpuFault::NvLink));
        story.run(after).mend_gpu(&broken[0]);
        assert_eq!((story.run(minutes(20)).ids(), story.evictions(), story.ever_launched()), (old, 0, launched));
        story.assert_at_rest();
    }
}

#[test]
fn replicas_leave_a_node_that_lacks_a_gpu_a_quarter_at_a_time() {
    let mut story = running(of_eight_gpus(16), Workload::gpu(4));
    let broken = break_nodes(&mut story, 1, GpuFault::Missing);
    assert_eq!(story.run(minutes(5)).fewest_ready_during(minutes(40)), 3);
    assert!(story.has_replaced(&broken));
    assert_eq!((story.ready(), story.ever_launched(), repairs(&story).len()), (4, 2, 1));
    story.assert_at_rest();
}

#[test]
fn a_node_that_loses_its_only_gpu_is_repaired_too() {
    let mut story = running(spec(8, json!({})), Workload::gpu(2));
    let broken = break_nodes(&mut story, 1, GpuFault::Missing);
    assert!(story.run(minutes(18)).has_replaced(&broken));
    assert_eq!((story.ready(), story.ever_launched(), repairs(&story).len()), (2, 3, 1));
}

#[test]
fn an_only_replica_that_comes_up_though_the_device_plugin_is_down_is_not_evicted() {
    let mut story = running(spec(8, json!({})), Workload::gpu(1));
    let ids = story.ids();
    story.world().cluster.broken_instances.push(ids[0].clone());
    story.world().cluster.nodes.get_mut(&ids[0]).unwrap().allocatable.gpus = 0;
    fail_pods(&story, &ids, 1);
    story.run_until(minutes(14), |world| world.fleet.running.len() == 2);
    story.world().cluster.pods.iter_mut().for_each(|life| life.failing_since = None);
    assert_eq!((story.run(minutes(120)).ready(), story.evictions(), story.ever_launched()), (1, 0, 2));
    assert_eq!(story.ids(), ids);
}

#[test]
fn a_node_that_goes_silent_during_its_repair_does_not_wait_out_the_grace() {
    let mut story = running(spec(8, json!({})), Workload { stop: minutes(6 * 60), ..Workload::gpu(2) });
    let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
    story.run_until(minutes(20), |world| world.cluster.pods.iter().any(|life| life.pod.deletion.is_some()));
    let since = story.now();
    story.world().cluster.faults.insert(broken[0].clone(), NodeFault::Silent { since });
    assert_eq!((story.run(minutes(30)).has_replaced(&broken), story.ready(), story.ever_launched()), (true, 2, 3));
}

#[test]
fn with_repair_off_a_move_does_not_wait_for_the_room_on_a_broken_node() {
    let mut story = running(changed(of_eight_gpus(24), main_group(json!({ "repair": false }))), Workload::gpu(1));
    let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
    story.deploy("filler", Workload::gpu(7)).run(minutes(5)).scale(2).run(minutes(10));
    story.deploy("filler", Workload::gpu(0)).run(minutes(5));
    let (sound, starts_at) = (story.ids().into_iter().find(|id| !broken.contains(id)), story.now() + minutes(100));
    story.world().fleet.schedule_maintenance(&sound.unwrap(), starts_at);
    let is_for_it = |decision: &Decision| matches!(decision, Decision::Launch { cause: LaunchCause::Maintenance, .. });
    assert_eq!(story.run(minutes(3)).times_of(is_for_it).len(), 1);
}

#[test]
fn moves_that_take_turns_do_not_keep_an_empty_broken_node_that_nobody_repairs() {
    for repair in [true, false] {
        let mut story = Story::new(spec(8, main_group(json!({ "return_after": "10m", "repair": repair }))), &[0]);
        story.scale(3).run(minutes(20)).set_spot(PLENTY);
        story.run_until(minutes(60), |world| world.cluster.nodes.len() == 4);
        let broken = break_nodes(story.run(minutes(5)), 4, GpuFault::Xid(119));
        assert_eq!(story.nodes(), (1, 3));
        assert!(story.run(minutes(120)).has_replaced(&broken), "repair: {repair}");
        assert_eq!((story.nodes(), story.ready()), ((3, 0), 3));
    }
}

#[test]
fn a_replica_that_fails_on_the_broken_gpu_does_not_hold_its_siblings_there() {
    let mut story = running(of_eight_gpus(16), Workload { max_unavailable: Some(1), ..Workload::gpu(4) });
    let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
    fail_pods(&story, &broken, 1);
    assert_eq!(story.fewest_ready_during(minutes(45)), 3);
    assert_eq!((story.has_replaced(&broken), story.ready(), story.ever_launched()), (true, 4, 2));
}

#[test]
fn a_job_keeps_a_broken_node_until_it_ends_and_no_other_joins_it() {
    let job = |pods| Workload { work: Some(minutes(9 * 60)), ..Workload::gpu(pods) };
    let mut story = running(of_eight_gpus(16), job(6));
    let broken = break_nodes(&mut story, 1, GpuFault::Missing);
    assert_eq!((story.fewest_ready_during(minutes(7 * 60)), story.ever_launched(), cordoned(&story)), (6, 1, 1));
    assert!(matches!(story.blockers()[..], [Blocker::WouldLoseWork { .. }]));

    assert_eq!((story.deploy("next", job(1)).run(minutes(10)).ready_of("next"), story.ever_launched()), (1, 2));
    assert!(story.run(minutes(100)).has_replaced(&broken));
    assert_eq!(story.evictions(), 0);
}

#[test]
fn what_the_gate_protects_holds_a_broken_node() {
    let pair = || Workload::gpu(2);
    for (workload, is_replaced) in [
        (Workload::gpu(1), false),
        (Workload { do_not_disrupt: true, ..pair() }, false),
        (Workload { max_unavailable: Some(0), ..pair() }, false),
        (Workload { is_gang: true, ..pair() }, false),
        (Workload { is_ray_worker: true, ..pair() }, false),
        (restartable(), true),
        (Workload { work: Some(minutes(600)), ..restartable() }, true),
    ] {
        let mut story = running(of_eight_gpus(16), workload.clone());
        let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
        assert_eq!(story.run(minutes(60)).has_replaced(&broken), is_replaced, "{workload:?}");
        let expected = if is_replaced { (2, 1, 0) } else { (1, 0, 1) };
        assert_eq!((story.ever_launched(), story.evictions(), story.blockers().len()), expected, "{workload:?}");
    }
}

#[test]
fn an_only_replica_moves_if_the_broken_gpu_is_its_own_or_it_can_hand_over() {
    let hands_over = changed(of_eight_gpus(16), main_group(json!({ "hand_over": true })));
    for (document, fewest) in [(spec(8, json!({})), 0), (hands_over, 1)] {
        let mut story = running(document, Workload::gpu(1));
        let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
        assert_eq!(story.fewest_ready_during(minutes(30)), fewest);
        assert_eq!((story.has_replaced(&broken), story.ready(), story.ever_launched()), (true, 1, 2));
    }
}

#[test]
fn at_the_cap_the_broken_node_goes_first_even_while_other_pods_wait() {
    for others in [0, 1] {
        let mut story = running(spec(2, json!({})), Workload::gpu(2));
        let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
        assert!(story.deploy("other", Workload::gpu(others)).run(minutes(30)).has_replaced(&broken));
        assert_eq!((story.ready() + story.ready_of("other"), story.peak_gpus(), story.ever_launched()), (2, 2, 3));
    }
}

#[test]
fn with_no_capacity_a_node_stays_while_its_pod_is_ready_and_goes_once_it_is_not() {
    let mut story = running(spec(8, main_group(json!({ "on_demand_fallback": false }))), Workload::gpu(1));
    story.set_spot(1).world().fleet.set_spot(ZONES[1], 0);
    let broken = break_nodes(&mut story, 1, GpuFault::Xid(79));
    assert_eq!((story.run(minutes(60)).ids(), story.evictions()), (broken.clone(), 0));
    fail_pods(&story, &broken, 1);
    assert_eq!((story.run(minutes(20)).has_replaced(&broken), story.ready()), (true, 1));
}

#[test]
fn an_empty_node_that_min_size_keeps_is_replaced_new_node_first() {
    for fault in [GpuFault::Xid(79), GpuFault::Missing] {
        let document = changed(of_eight_gpus(16), main_group(json!({ "min_size": 1 })));
        let mut story = running(document, Workload::gpu(0));
        let broken = break_nodes(&mut story, 1, fault);
        assert!(story.run(minutes(20)).has_replaced(&broken));
        assert_eq!((story.nodes(), story.ever_launched(), story.peak_gpus()), ((1, 0), 2, 16));
    }
}

#[test]
fn repairs_stop_above_a_fifth_of_the_group_rounded_up() {
    for (nodes, most) in [(2, 1), (4, 1), (5, 1), (6, 2), (10, 2), (11, 3)] {
        for broken in [most, most + 1] {
            let mut story = running(fleet(16, json!({})), Workload::gpu(nodes));
            let ids = break_nodes(&mut story, broken as usize, GpuFault::Xid(79));
            story.run(minutes(60));
            if broken == most {
                assert!(story.has_replaced(&ids), "{broken} of {nodes}");
                assert_eq!((story.ready(), story.ever_launched() as u32), (nodes, nodes + broken));
            } else {
                assert_eq!(repair_waits(&story), vec![RepairWait::TooManyBroken { broken, nodes }; ids.len()]);
                assert_eq!((story.ever_launched() as u32, cordoned(&story)), (nodes, 0));
            }
        }
    }
}

#[test]
fn while_repairs_are_stopped_only_nodes_that_have_been_dead_for_six_hours_go() {
    let mut story = running(spec(8, json!({})), Workload::gpu(4));
    let broken = break_nodes(&mut story, 4, GpuFault::Xid(79));
    fail_pods(&story, &broken[..2], 2);
    assert_eq!(story.run(minutes(359)).ever_launched(), 4);
    assert!(story.run(minutes(30)).has_replaced(&broken[..2]));
    assert_eq!((story.ready(), story.evictions(), story.ever_launched()), (4, 2, 6));
    let ends = story.times_of(|decision| matches!(decision, Decision::Terminate { .. }));
    assert!(ends[0] <= repairs(&story)[1], "one at a time");
}

#[test]
fn replacements_that_break_too_are_tried_ever_later() {
    // Before any pod has moved there, and after.
    for lasts in [minutes(0), minutes(25)] {
        let mut story = running(fleet(8, json!({})), Workload::gpu(1));
        let mut broken = Vec::new();
        for _ in 0..23 * 60 {
            let due = |instance: &spotfall_sim::fleet::Instance| instance.launched_at + lasts <= story.now();
            let ids = Vec::from_iter(story.instances().into_iter().filter(due).map(|instance| instance.id));
            for id in ids {
                if !broken.contains(&id) {
                    story.break_gpu(broken.push_mut(id), GpuFault::Xid(79));
                }
            }
            story.run(minutes(1));
        }
        let gaps = Vec::from_iter(story.launches()[1..].windows(2).map(|pair| pair[1].since(pair[0])));
        assert_eq!(Vec::from_iter(gaps.iter().map(|gap| whole_minutes(*gap - lasts) / 30)), [1, 8, 24]);
        assert!(matches!(repair_waits(&story)[..], [RepairWait::ReplacementsBreak { .. }]));
    }
}

#[test]
fn a_node_group_that_eks_repairs_is_left_to_eks_but_for_what_eks_ignores() {
    let ignored = GpuFault::Condition("AcceleratedHardwareReady", "DCGMHealthCode120");
    for (fault, own_repairs) in [(GpuFault::Xid(79), 0), (ignored, 1)] {
        let behaviour = Behaviour { eks_repairs: true, ..Behaviour::default() };
        let mut story = Story::with(spec(8, json!({})), &[PLENTY], behaviour, 1);
        let broken = break_nodes(story.scale(2).run(minutes(20)), 1, fault);
        assert_eq!(repair_waits(story.run(minutes(5))) == [RepairWait::LeftToEks], own_repairs == 0);
        assert!(story.run(minutes(30)).has_replaced(&broken));
        assert_eq!((repairs(&story).len(), story.ready(), story.nodes()), (own_repairs, 2, (2, 0)));
    }
}

#[test]
fn turning_repair_off_or_pausing_lifts_its_cordon() {
    for change in [main_group(json!({ "repair": false })), json!({ "lifecycle": "paused" })] {
        let mut story = running(spec(8, json!({})), Workload { work: Some(minutes(600)), ..Workload::gpu(1) });
        break_nodes(&mut story, 1, GpuFault::Xid(79));
        assert_eq!(cordoned(story.run(minutes(15))), 1);
        assert_eq!((cordoned(story.put_spec(spec(8, change)).run(minutes(3))), story.ready()), (0, 1));
    }
}
