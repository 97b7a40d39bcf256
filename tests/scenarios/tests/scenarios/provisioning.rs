use spotfall_core::pool::PoolState;
use spotfall_engine::ports::{NodeGroupStatus, StackState};
use spotfall_engine::status::{Phase, ProvisioningStatus, SpecState};
use spotfall_sim::payloads;

use crate::prelude::*;
use crate::whole_cluster::{apply, built, created, empty_account, is_in};

fn provisioning(story: &Story) -> ProvisioningStatus {
    story.world().status().provisioning.expect("the provisioner has run")
}

#[test]
fn a_pool_degraded_by_an_old_shortage_is_used_again() {
    let mut story = Story::new(spec(8, json!({})), &[0]);
    story.scale(1).run(minutes(6)).scale(0).run(minutes(15));
    assert!(story.world().fleet.groups.values().any(|group| group.node_group.status == NodeGroupStatus::Degraded));

    story.world().fleet.behaviour.launch_delay = seconds(25);
    story.set_spot(PLENTY).scale(1).run(minutes(8));
    assert_eq!((story.nodes(), story.ready()), ((1, 0), 1));
}

#[test]
fn a_pool_whose_creation_failed_blocks_nothing_and_is_rebuilt() {
    let mut story = Story::bare(&[PLENTY], Behaviour::default());
    story.world().put_spec(spec(8, json!({})));
    story.intercept(|_, world| {
        let mut spot = world
            .fleet
            .groups
            .values_mut()
            .map(|group| &mut group.node_group)
            .filter(|group| group.capacity_type == CapacityType::Spot);
        if let Some(group) = spot.find(|group| group.status == NodeGroupStatus::Active) {
            group.status = NodeGroupStatus::CreateFailed;
        }
        Fate::Succeed
    });
    story.deploy(APP, restartable()).run(minutes(20));
    assert_eq!((story.nodes(), story.ready()), ((0, 1), 1));
    assert_eq!(provisioning(&story).reason.as_deref(), Some("pool_failed"));

    story.world().interceptor = None;
    story.run(minutes(90));
    assert_eq!((provisioning(&story).phase, story.nodes()), (Phase::Ready, (1, 0)));
}

/// The operation fails until this long after it was first called.
fn failing_at_first(operation: &'static str, kind: FaultKind, span: std::time::Duration) -> Story {
    let (mut story, mut first) = (empty_account(Behaviour::default()), None);
    story.intercept(move |call, world| {
        let fails = call.operation == operation && world.now().since(*first.get_or_insert(world.now())) < span;
        if fails { Fate::Fail(kind) } else { Fate::Succeed }
    });
    story.world().put_spec(created(8, json!({})));
    story
}

/// As `apply --wait` does.
fn wait(story: &mut Story) -> ProvisioningStatus {
    provisioning(story.run_until(minutes(90), |world| is_in(Phase::Ready)(world) || is_in(Phase::Blocked)(world)))
}

#[test]
fn what_aws_refuses_while_a_role_or_a_tag_is_new_does_not_end_a_wait() {
    for (operation, kind) in [
        ("CreateStack", FaultKind::Denied),
        ("CreateCluster", FaultKind::Denied),
        ("CreateCluster", FaultKind::Invalid),
        ("CreateAccessEntry", FaultKind::Invalid),
        ("CreateAddon", FaultKind::Invalid),
        ("CreateNodegroup", FaultKind::Invalid),
        ("CreateNodegroup", FaultKind::NotFound),
    ] {
        assert_eq!(wait(&mut failing_at_first(operation, kind, minutes(6))).phase, Phase::Ready, "{operation}");
    }
    let mut story = empty_account(Behaviour { failed_creations: 2, ..Behaviour::default() });
    story.world().put_spec(created(8, json!({})));
    assert_eq!(wait(&mut story).phase, Phase::Ready);
}

#[test]
fn a_refusal_that_lasts_blocks_after_ten_minutes() {
    for (operation, step) in [("CreateCluster", "cluster"), ("CreateNodegroup", "pools"), ("ListDaemonSets", "access")]
    {
        let mut story = failing_at_first(operation, FaultKind::Denied, minutes(600));
        let status = wait(&mut story);
        assert_eq!((status.phase, status.conditions[step].phase), (Phase::Blocked, Phase::Blocked));
        let waited = story.now().since(status.failing_since[step]);
        assert!((minutes(10)..=minutes(11)).contains(&waited), "{operation}: {waited:?}");
    }
}

#[test]
fn a_node_group_that_fails_each_time_blocks_though_it_is_rebuilt_in_between() {
    let mut story = Story::bare(&[PLENTY], Behaviour { failed_creations: u32::MAX, ..Behaviour::default() });
    story.world().put_spec(spec(8, json!({})));
    story.run_until(minutes(15), is_in(Phase::Blocked));
    assert_eq!(provisioning(&story).reason.as_deref(), Some("pool_failed"));
}

#[test]
fn what_preflight_is_refused_blocks_at_once() {
    let mut story = failing_at_first("DescribeSubnets", FaultKind::NotFound, minutes(600));
    story.run_until(minutes(1), is_in(Phase::Blocked));
}

#[test]
fn a_rollback_that_failed_is_continued_at_a_slow_pace_and_the_update_then_goes_through() {
    let fail_rollback = |world: &mut spotfall_sim::world::World| {
        world.stacks.values_mut().for_each(|stack| stack.state = StackState::RollbackFailed("it failed".to_owned()));
    };
    let mut story = built(created(8, json!({})));
    let tries = std::rc::Rc::new(std::cell::Cell::new(0));
    let seen = tries.clone();
    story.intercept(move |call, world| {
        fail_rollback(world);
        seen.set(seen.get() + u32::from(call.operation == "ContinueUpdateRollback"));
        Fate::Succeed
    });
    let status = apply(&mut story, created(8, json!({ "enable_efs_csi_driver": true })), Phase::Blocked);
    assert_eq!((status.reason.as_deref(), tries.get()), (Some("foundation_failed"), 1));
    assert_eq!(story.scale(1).run(minutes(60)).ready(), 1);
    assert!((3..=5).contains(&tries.get()), "{tries:?}");

    story.world().interceptor = None;
    fail_rollback(&mut story.world());
    story.run_until(minutes(45), is_in(Phase::Ready));
    assert!(provisioning(&story).outputs.contains_key("efs_csi_driver_iam_role_arn"));
}

#[test]
fn a_refused_spec_leaves_the_last_accepted_one_in_force() {
    let mut story = Story::new(spec(2, json!({})), &[PLENTY]);
    story.world().put_spec(spec(8, json!({ "region": "eu-west-1" })));
    story.scale(4).run(minutes(15));
    let status = story.world().status().spec.unwrap();
    assert_eq!((status.state, status.errors[0].path.as_str(), story.nodes()), (SpecState::Refused, "region", (2, 0)));
}

#[test]
fn a_spec_change_that_the_stream_lost_is_found_by_the_timer() {
    let mut story = Story::new(spec(1, json!({})), &[PLENTY]);
    story.world().event_copies = 0;
    story.world().put_spec(spec(3, json!({})));
    assert_eq!(story.scale(3).run(minutes(12)).nodes(), (3, 0));
}

#[test]
fn a_deleted_row_a_pause_or_a_withdrawn_tag_stops_every_change_and_destroys_nothing() {
    let stops: [fn(&mut spotfall_sim::world::World); 4] = [
        |world| {
            world.specs.clear();
            world.deliver(Function::SpecChange, payloads::stream_record(CLUSTER), seconds(0));
        },
        |world| world.put_spec(spec(8, json!({ "lifecycle": "paused" }))),
        |world| world.put_spec(spec(8, json!({ "lifecycle": "observe" }))),
        |world| world.fleet.plane().unwrap().cluster.tags.clear(),
    ];
    for stop in stops {
        let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
        story.scale(1).run(minutes(10));
        stop(&mut story.world());
        story.run(minutes(11)).scale(4).assert_at_rest();
        assert_eq!((story.nodes(), story.ready()), ((1, 0), 1));
    }
}

#[test]
fn new_instance_types_replace_the_pools_new_node_first() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    story.scale(2).run(minutes(10));
    story.world().put_spec(spec(8, main_group(json!({ "instance_types": ["g6.xlarge"] }))));
    assert_eq!(story.fewest_ready_during(minutes(30)), 1);
    assert!(story.instances().iter().all(|instance| instance.instance_type == "g6.xlarge"));
    let world = story.world();
    assert_eq!((world.fleet.running.len(), world.fleet.groups.len(), world.fleet.templates.len()), (2, 2, 2));
}

#[test]
fn a_dropped_group_keeps_its_nodes_until_its_successor_can_be_built() {
    let renamed = |zone| {
        spec(
            8,
            json!({ "gpu_worker_groups": { "main": null, "next": { "instance_types": ["g5.xlarge"], "max_size": 4, "zones": [zone] } } }),
        )
    };
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    story.scale(2).run(minutes(10));
    story.world().put_spec(renamed("us-east-1z"));
    assert_eq!(story.fewest_ready_during(minutes(30)), 2);
    assert_eq!(provisioning(&story).reason.as_deref(), Some("no_zone"));

    story.world().put_spec(renamed(ZONES[0]));
    story.run(minutes(20));
    assert_eq!((story.ready(), story.nodes(), provisioning(&story).phase), (2, (2, 0), Phase::Ready));
    assert!(story.instances().iter().all(|instance| instance.labels["gpu-group"] == "next"));
}

#[test]
fn the_node_group_quota_is_named_and_the_pools_that_fit_are_used() {
    let mut story = Story::bare(&[PLENTY; 3], Behaviour { node_group_quota: 4, ..Behaviour::default() });
    story.world().put_spec(spec(8, json!({})));
    story.scale(1).run(minutes(20));
    let status = provisioning(&story);
    assert_eq!((status.phase, status.reason.as_deref(), story.ready()), (Phase::Blocked, Some("node_group_quota"), 1));
    assert_eq!(status.pools.values().filter(|state| **state == PoolState::Usable).count(), 4);
}

#[test]
fn a_provisioner_that_dies_after_any_write_ends_with_the_same_resources() {
    for fatal_write in 1.. {
        let mut story = Story::bare(&[PLENTY; 2], Behaviour::default());
        let writes = std::rc::Rc::new(std::cell::Cell::new(0));
        let seen = writes.clone();
        story.intercept(move |call, _| {
            let counts = call.writes && call.function == Function::Provision;
            seen.set(seen.get() + u32::from(counts));
            if counts && seen.get() == fatal_write { Fate::LandAndDie } else { Fate::Succeed }
        });
        story.world().put_spec(spec(8, json!({})));
        story.run_until(minutes(25), |world| {
            world.status().provisioning.is_some_and(|status| status.phase == Phase::Ready)
        });
        let world = story.world();
        assert_eq!(
            (world.fleet.groups.len(), world.fleet.templates.len(), world.stacks.len()),
            (4, 4, 1),
            "write {fatal_write}"
        );
        if writes.get() < fatal_write {
            assert!(fatal_write > 20);
            break;
        }
    }
}

#[test]
fn a_spot_pool_that_cannot_be_created_does_not_hold_up_the_fallback() {
    let zoned = |zones: &[&str]| spec(8, main_group(json!({ "zones": zones })));
    let mut story =
        Story::with(zoned(&ZONES[..1]), &[PLENTY; 2], Behaviour { node_group_quota: 2, ..Behaviour::default() }, 1);
    story.scale(1).run(minutes(10)).world().put_spec(zoned(&ZONES[..2]));
    story.run(minutes(1)).set_spot(0).run(minutes(6));
    assert_eq!((story.nodes(), story.ready()), ((0, 1), 1));
}

#[test]
fn a_pause_in_the_middle_of_a_drain_leaves_no_cordon() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    story.scale(1).run(minutes(10)).scale(0);
    story.run_until(minutes(10), |world| world.cluster.nodes.values().any(|node| node.unschedulable));
    story.world().put_spec(spec(8, json!({ "lifecycle": "paused" })));
    story.run(minutes(1)).assert_at_rest();
    assert_eq!(story.nodes(), (1, 0));
}

#[test]
fn a_pause_lifts_the_cordon_of_a_drain_that_was_called_off_in_an_outage() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY]);
    story.scale(1).run(minutes(10)).scale(0);
    story.intercept(|call, world| {
        let is_out = world.cluster.nodes.values().any(|node| node.unschedulable);
        match call.operation {
            "ListPods" | "Uncordon" if is_out => Fate::Fail(FaultKind::Unknown),
            _ => Fate::Succeed,
        }
    });
    story.run_until(minutes(10), |world| world.cluster.nodes.values().any(|node| node.unschedulable));
    story.run(minutes(2)).put_spec(spec(8, json!({ "lifecycle": "paused" }))).run(minutes(2));
    story.world().interceptor = None;
    story.run(minutes(2)).assert_at_rest();
    assert_eq!(story.nodes(), (1, 0));
}

#[test]
fn a_scaling_group_that_loses_its_tags_still_counts_against_the_cap() {
    let mut story = Story::new(spec(2, json!({})), &[PLENTY; 2]);
    story.scale(2).run(minutes(11));
    story
        .world()
        .fleet
        .groups
        .values_mut()
        .filter(|group| group.zone == ZONES[0])
        .for_each(|group| group.scaling_tags.clear());
    story.scale(4).run(minutes(5));
    assert_eq!((story.peak_gpus(), story.world().status().capacity.unwrap().failures), (2, vec![]));
}

#[test]
fn a_stream_record_of_an_older_spec_never_rolls_the_cluster_back() {
    let mut story = Story::new(spec(1, json!({})), &[PLENTY]);
    story.world().put_spec(spec(3, json!({})));
    story.scale(3).run(minutes(10));
    let mut late = spotfall_sim::payloads::stream_record(CLUSTER);
    late["Records"][0]["dynamodb"]["NewImage"] =
        json!({ "cluster_name": { "S": CLUSTER }, "gpu_policy_max_total": { "N": "1" } });
    story.world().deliver(Function::SpecChange, late, seconds(0));
    assert_eq!((story.fewest_ready_during(minutes(20)), story.world().dead_letters.len()), (3, 0));
}
