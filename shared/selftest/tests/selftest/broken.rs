//! Each behaviour is broken in turn. Just its rows must fail, and nothing may be left.

use serde_json::json;
use spotfall_core::reservation::Reservation;
use spotfall_core::time::{Timestamp, minutes, seconds};
use spotfall_engine::selftest::{APP, VOLUME_APP};
use spotfall_engine::{Fault, FaultKind};
use spotfall_scenarios::{PLENTY, Story, changed, fleet, in_group, in_mode};
use spotfall_selftest::Verdict::{Confirmed, Failed, Skipped};
use spotfall_selftest::{Conclusion, Report};
use spotfall_sim::fleet::Behaviour;
use spotfall_sim::world::{Fate, Function};

use crate::account::{Account, assert_says, named};
use crate::passing::created_cluster;

fn on_fleets() -> Account {
    Account::new(fleet(4, json!({})))
}

fn on_node_groups() -> Account {
    Account::new(in_mode("node_group", 4, json!({})))
}

fn behaving(account: Account, change: impl FnOnce(&mut Behaviour)) -> Account {
    account.world(|world| change(&mut world.fleet.behaviour));
    account
}

/// Until the selftest gives up.
fn failing(account: Account, function: Function, operation: &'static str, kind: FaultKind) -> Account {
    account.story().intercept(move |call, _| {
        if call.function == function && call.operation == operation { Fate::Fail(kind) } else { Fate::Succeed }
    });
    account.when("Removing", |account| account.world(|world| world.interceptor = None));
    account
}

#[track_caller]
fn fails(account: &Account, rows: &[&str]) -> Report {
    let report = account.report();
    assert_eq!((named(&report, Failed), report.result), (rows.to_vec(), Conclusion::Failed));
    assert_eq!(account.leftovers(), [""; 0]);
    report
}

#[test]
fn a_node_group_that_cannot_be_created() {
    let account = behaving(on_node_groups(), |aws| aws.node_group_quota = 5);
    assert_says(&fails(&account, &["group_built"]), "group_built", Failed, "quota");
}

#[test]
fn a_launch_that_iam_denies() {
    let account = failing(on_fleets(), Function::Reconcile, "CreateFleet", FaultKind::Denied);
    assert_says(&fails(&account, &["launch", "iam_policies"]), "iam_policies", Failed, "CreateFleet");
}

#[test]
fn a_cluster_that_passes_cannot_reach() {
    fails(&failing(on_fleets(), Function::Reconcile, "ListPods", FaultKind::Unknown), &["group_built", "network"]);
}

#[test]
fn no_quota_fails_at_once() {
    for account in [on_fleets(), on_node_groups()] {
        let account = behaving(account, |aws| (aws.spot_vcpu_quota, aws.on_demand_vcpu_quota) = (0, 0));
        let start = account.story().now();
        let report = fails(&account, &["launch"]);
        assert_says(&report, "launch", Failed, "quota");
        assert_says(&report, "launch_failures", Confirmed, "quota");
        assert!(account.story().now().since(start) < minutes(10));
    }
}

#[test]
fn no_spot_is_no_failure_and_no_pass() {
    let account = on_node_groups();
    account.story().set_spot(0);
    let report = account.report();
    assert_eq!((report.result, account.leftovers()), (Conclusion::Incomplete, Vec::new()));
    assert_says(&report, "launch", Confirmed, "On-Demand");
    assert_says(&report, "auto_scaling_refusal", Confirmed, "refused within");
    assert_says(&report, "spot_notice", Skipped, "no capacity");
    assert_says(&report, "failover", Skipped, "no Spot");
}

#[test]
fn nor_is_no_capacity_at_all() {
    let account = behaving(on_fleets(), |aws| aws.on_demand_available = false);
    account.story().set_spot(0);
    let report = account.report();
    assert_eq!((report.result, account.leftovers()), (Conclusion::Incomplete, Vec::new()));
    assert_says(&report, "launch", Skipped, "no capacity");
}

#[test]
fn a_refusal_in_new_words() {
    let account = behaving(on_node_groups(), |aws| aws.refusal_text = "Account 123456789012 is out of luck".to_owned());
    account.story().set_spot(0);
    assert_says(&fails(&account, &["launch_failures"]), "launch_failures", Failed, "Account <account> is out of luck");
}

#[test]
fn auto_scaling_that_neither_launches_nor_refuses() {
    fails(&behaving(on_node_groups(), |aws| aws.launch_delay = minutes(60)), &["launch", "auto_scaling_launch"]);
}

#[test]
fn a_refusal_that_shows_after_spotfall_has_given_up() {
    let account = behaving(on_node_groups(), |aws| aws.refusal_delay = seconds(70));
    account.story().set_spot(0);
    let report = fails(&account, &["auto_scaling_refusal"]);
    assert_says(&report, "auto_scaling_refusal", Failed, "InsufficientInstanceCapacity");
    assert_says(&report, "auto_scaling_launch", Confirmed, "launched within");
}

#[test]
fn a_placement_group_fails_by_a_refusal_of_its_own_and_not_by_a_shortage() {
    let placed = || Account::new(fleet(4, json!({ "placement_group": true })));
    let account = placed();
    account.story().intercept(|call, world| {
        if call.operation == "CreateFleet" {
            world.fleet.placement_groups.clear();
        }
        Fate::Succeed
    });
    fails(&account, &["launch", "placement_group"]);

    let account = placed();
    account.story().set_spot(0);
    assert_says(&account.report(), "placement_group", Confirmed, "launched into one");
}

/// A pod has just asked for a node in it.
fn with_a_reservation(change: impl FnOnce(&mut Story)) -> Account {
    let group = json!({
        "launch_mode": "fleet", "instance_types": ["g5.2xlarge"], "max_size": 1,
        "capacity_reservation_ids": ["cr-0a1b2c3d"], "reservations_only": true,
    });
    let mut story = Story::bare(&[PLENTY, PLENTY], Behaviour::default());
    story.world().fleet.reservations.push(Reservation {
        id: "cr-0a1b2c3d".to_owned(),
        zone: "us-east-1a".to_owned(),
        instance_type: "g5.2xlarge".to_owned(),
        instances: 1,
        is_block: false,
        starts_at: Timestamp::default(),
        ends_at: None,
        placement_group_arn: None,
    });
    story
        .put_spec(changed(fleet(8, json!({})), json!({ "gpu_worker_groups": { "reserved": group } })))
        .run(minutes(20));
    change(&mut story);
    story.deploy("reserved", in_group("reserved", 1));
    Account::of(story)
}

#[test]
fn a_reservation_fails_by_a_recent_refusal_and_not_by_an_old_or_a_mended_one() {
    let refused = || {
        let account = with_a_reservation(|story| {
            story.intercept(|call, _| match call.operation {
                "CreateFleet" => Fate::Fail(FaultKind::Invalid),
                _ => Fate::Succeed,
            });
        });
        account.pass(minutes(1));
        account.world(|world| world.interceptor = None);
        account
    };
    let unwanted = || {
        let account = refused();
        account.story().deploy("reserved", in_group("reserved", 0));
        account
    };
    assert_says(&fails(&unwanted(), &["reservation"]), "reservation", Failed, "cr-0a1b2c3d");
    assert_says(&refused().report(), "reservation", Confirmed, "Ready node");
    let old = unwanted();
    old.story().run(minutes(60));
    assert_says(&old.report(), "reservation", Skipped, "no reserved slot");
}

#[test]
fn an_instance_that_aws_takes_back_first_fails_nothing_that_had_no_time() {
    let mut account = created_cluster();
    account.never_ready = Some(VOLUME_APP);
    account.when("settings back", |account| {
        let id = account.test_instances().remove(0).id;
        account.world(|world| world.fleet.reclaim(&id));
    });
    let report = account.report();
    assert_eq!(report.result, Conclusion::Passed);
    assert_says(&report, "ebs_driver", Skipped, "took the instance back");
}

#[test]
fn a_node_that_never_joins() {
    let account =
        behaving(Account::new(fleet(4, json!({ "ami_family": "bottlerocket" }))), |aws| aws.boot = minutes(60));
    fails(&account, &["node_joins", "fleet_user_data", "bottlerocket"]);
}

#[test]
fn devices_that_never_show() {
    for (group, rows) in [
        (json!({}), &["pod_runs", "device_plugin"][..]),
        (json!({ "gpu_allocation": "dra" }), &["pod_runs", "dra_driver"]),
        (json!({ "instance_types": ["inf2.xlarge"] }), &["pod_runs", "neuron"]),
        (json!({ "instance_types": ["g5.8xlarge"], "efa": true }), &["pod_runs", "device_plugin", "efa"]),
    ] {
        let account = Account::new(fleet(4, group));
        account.world(|world| world.cluster.drivers_broken = true);
        fails(&account, rows);
    }
}

#[test]
fn gpus_that_are_not_cut_up() {
    let mig = json!({ "instance_types": ["p4d.24xlarge"], "mig_profile": "1g.5gb" });
    for (group, row) in [(json!({ "gpu_time_slices": 4 }), "time_slicing"), (mig, "mig")] {
        let account = Account::new(fleet(8, group));
        account.world(|world| world.cluster.mig = Some(("nvidia.com/gpu".to_owned(), 1)));
        assert_says(&fails(&account, &[row]), row, Failed, "should offer");
    }
}

#[test]
fn a_pod_that_never_sees_its_device_or_its_volume() {
    for (mut account, app, row) in [(on_fleets(), APP, "pod_runs"), (created_cluster(), VOLUME_APP, "ebs_driver")] {
        account.never_ready = Some(app);
        fails(&account, &[row]);
    }
}

#[test]
fn an_experiment_that_is_denied_fails_or_sends_nothing() {
    let denial = "AccessDeniedException: arn:aws:sts::123456789012:assumed-role/admin/me may not";
    for (experiment, words) in [
        (Err(Fault::new(FaultKind::Denied, "StartExperiment", denial)), "arn:aws:sts::<account>:assumed-role"),
        (Ok(Some("Target resolution returned empty set".to_owned())), "empty set"),
        (Ok(None), "no notice reached"),
    ] {
        let mut account = on_fleets();
        (account.experiment, account.sends_notices) = (experiment, false);
        assert_says(&fails(&account, &["spot_notice"]), "spot_notice", Failed, words);
    }
}

#[test]
fn a_replacement_that_never_comes_up() {
    let account = on_fleets();
    account.when("pod to be Ready", |account| account.world(|world| world.fleet.behaviour.boot = minutes(60)));
    fails(&account, &["failover"]);
}

#[test]
fn an_instance_that_cannot_be_detached_or_protected() {
    fails(&behaving(on_node_groups(), |aws| aws.detach_works = false), &["detach"]);
    fails(&behaving(on_node_groups(), |aws| aws.protection_works = false), &["scale_in_protection"]);
}

#[test]
fn capacity_rebalancing_that_turns_itself_on() {
    let account = on_node_groups();
    account.story().intercept(|_, world| {
        let is_early =
            world.fleet.running.iter().all(|instance| instance.noticed_at.is_none()) && world.fleet.ended.is_empty();
        let running = Vec::from_iter(world.fleet.running.iter().map(|instance| instance.pool.clone()));
        world.fleet.groups.iter_mut().for_each(|(name, group)| group.rebalances = is_early && running.contains(name));
        Fate::Succeed
    });
    fails(&account, &["capacity_rebalancing"]);
}

#[test]
fn an_instance_that_is_listed_late() {
    let account = behaving(on_fleets(), |aws| aws.listing_delay = minutes(6));
    let report = account.report();
    assert!(named(&report, Failed).contains(&"listing_delay"));
    account.pass(minutes(10));
    assert_eq!(account.leftovers(), [""; 0]);
}

#[test]
fn a_metric_of_another_name_and_expressions_that_cloudwatch_refuses() {
    let mut account = on_fleets();
    account.has_the_metric = false;
    account.math = Err(Fault::new(FaultKind::Invalid, "GetMetricData", "ValidationError: Error in expression"));
    fails(&account, &["pending_pods_metric", "alarm_math", "dashboard"]);
}

#[test]
fn expressions_with_no_values_confirm_nothing() {
    let mut account = on_fleets();
    account.math = Ok(false);
    assert_says(&account.report(), "dashboard", Skipped, "no value");
}

#[test]
fn what_cannot_be_deleted_is_named_and_goes_once_it_can() {
    let account = on_fleets();
    account.story().intercept(|call, _| match call.operation {
        "DeleteLaunchTemplate" => Fate::Fail(FaultKind::Denied),
        _ => Fate::Succeed,
    });
    let report = account.report();
    assert_eq!(named(&report, Failed), ["cleanup"]);
    assert_says(&report, "cleanup", Failed, "DeleteLaunchTemplate");
    account.world(|world| world.interceptor = None);
    account.pass(minutes(2));
    assert_eq!(account.leftovers(), [""; 0]);
}
