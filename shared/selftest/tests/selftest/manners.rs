//! It stops when it should, keeps out of the way, and clears up however it ends.

use serde_json::json;
use spotfall_core::kubernetes::{Requirement, Toleration};
use spotfall_core::names::SELFTEST_GROUP;
use spotfall_core::time::minutes;
use spotfall_engine::Tags;
use spotfall_engine::ports::{Expect, Key};
use spotfall_engine::selftest::REQUEST;
use spotfall_scenarios::{APP, CLUSTER, MODES, changed, fleet, in_mode};
use spotfall_selftest::Conclusion;
use spotfall_selftest::Verdict::Failed;
use spotfall_sim::cluster::Workload;

use crate::account::{Account, assert_says};

const STEPS: [&str; 3] = ["building", "to join", "on a replacement"];
const REQUEST_KEY: Key = Key { cluster: CLUSTER, item: REQUEST };

#[test]
fn ctrl_c_at_any_step_leaves_nothing() {
    for (mode, step) in MODES.into_iter().flat_map(|mode| STEPS.map(|step| (mode, step))) {
        let account = Account::new(in_mode(mode, 4, json!({})));
        account.when(step, |account| account.is_interrupted.set(true));
        let report = account.report();
        assert_eq!(report.message, "The selftest is incomplete: it was interrupted.");
        assert_eq!(account.leftovers(), [""; 0], "{mode}, {step}");
    }
}

#[test]
fn a_run_that_dies_lapses_by_itself_and_the_next_deletes_its_template_and_no_other() {
    for mode in MODES {
        let mut account = Account::new(in_mode(mode, 4, json!({})));
        let of_another_cluster = account.story().0.deployment.tags_for("other");
        let others =
            [("a", Tags::new()), ("b", of_another_cluster)].map(|(id, tags)| (id.into(), ("i-1".into(), tags)));
        account.templates.borrow_mut().extend(others);
        account.when("on a replacement", |account| account.is_killed.set(true));
        assert!(account.command(None).is_none());
        account.pass(minutes(10));
        assert!(matches!(account.leftovers().as_slice(), [template] if template.starts_with("EXT")));

        account.agrees = false;
        account.refusal(None);
        assert_eq!(Vec::from_iter(account.templates.borrow().keys()), ["a", "b"]);
    }
}

#[test]
fn a_run_just_after_one_died_clears_that_away_and_passes() {
    let account = Account::new(fleet(1, json!({})));
    account.when("on a replacement", |account| account.is_killed.set(true));
    assert!(account.command(None).is_none());
    assert_eq!((account.report().result, account.leftovers()), (Conclusion::Passed, Vec::new()));
}

#[test]
fn a_run_that_is_alive_is_left_alone() {
    let account = Account::new(fleet(4, json!({})));
    account.when("to join", |account| account.is_killed.set(true));
    assert!(account.command(None).is_none());
    account.meanwhile(|account| {
        account.world(|world| {
            let mut request = world.state.get(REQUEST_KEY).expect("the request").body.as_ref().clone();
            request["held_until"] = json!(world.now() + minutes(5));
            world.state.put(REQUEST_KEY, request, Expect::Anything).expect("stored");
        });
    });
    let refusal = account.command(None).expect("it ends").expect_err("it refuses").to_string();
    assert_eq!((refusal.as_str(), account.test_instances().len()), ("another selftest of ml is running", 1));
}

#[test]
fn it_refuses_a_cluster_that_is_not_active_or_has_no_room() {
    for (changes, replicas, words) in [
        (json!({ "lifecycle": "paused" }), 0, "spotfall resume"),
        (json!({ "lifecycle": "observe" }), 0, "only observed"),
        (json!({}), 2, "2 of gpu_policy_max_total's 2 are in use"),
        (json!({ "max_hourly_cost": 1.2 }), 1, "max_hourly_cost's $1.20"),
    ] {
        let account = Account::new(fleet(2, json!({})));
        account.story().put_spec(changed(fleet(2, json!({})), changes)).scale(replicas).run(minutes(2));
        let refusal = account.refusal(None);
        assert!(refusal.contains(words), "{refusal}");
    }
    assert!(Account::new(fleet(2, json!({}))).refusal(Some("mian")).ends_with("the groups are main"));
}

#[test]
fn it_gives_its_room_to_a_pod_that_meets_the_cap() {
    for mode in MODES {
        let account = Account::new(in_mode(mode, 1, json!({})));
        account.when("to join", |account| _ = account.story().scale(1));
        let report = account.report();
        assert_eq!((report.result, account.leftovers()), (Conclusion::Incomplete, Vec::new()));
        assert!(report.message.contains("gave way"));
        account.pass(minutes(6));
        let (created_at, launched_at) =
            account.world(|world| (world.cluster.pods[0].pod.created_at, world.fleet.running[0].launched_at));
        assert!(launched_at.since(created_at) <= minutes(2), "{:?}", launched_at.since(created_at));
        assert_eq!((account.story.borrow().ready(), account.story.borrow().peak_gpus()), (1, 1));
    }
}

#[test]
fn it_takes_no_idle_node_when_the_cap_fills_before_its_launch() {
    let account = Account::new(fleet(1, json!({ "scale_down_after": "2h" })));
    account.story().scale(1).run(minutes(6)).scale(0).run(minutes(1));
    let roomy = fleet(2, json!({ "scale_down_after": "2h" }));
    account.story().put_spec(roomy).run(minutes(1));
    let before = account.story().ids();
    account.when("building", |account| _ = account.story().put_spec(fleet(1, json!({ "scale_down_after": "2h" }))));
    assert!(account.report().message.contains("gave way"));
    assert_eq!(account.story().ids(), before);
}

#[test]
fn a_pod_that_tolerates_everything_is_neither_interrupted_nor_evicted() {
    let account = Account::new(fleet(4, json!({ "gpu_time_slices": 2 })));
    account.when("to join", |account| {
        let mut guest = Workload::gpu(1);
        guest.requirements.tolerations.push(Toleration::default());
        guest.requirements.selector.push(Requirement::equals("gpu-group", SELFTEST_GROUP));
        account.story().deploy(APP, guest);
    });
    assert_says(&account.report(), "cleanup", Failed, "stays for as long as default/app-");
    account.pass(minutes(15));
    let story = account.story.borrow();
    assert_eq!((story.ready(), story.evictions(), account.interrupted.borrow().len()), (1, 0, 0));
    drop(story);
    account.story().scale(0);
    account.pass(minutes(4));
    assert_eq!(account.leftovers(), [""; 0]);
}

#[test]
fn a_change_of_the_spec_meanwhile_stands_and_a_pause_holds_the_removal_until_it_ends() {
    let account = Account::new(fleet(4, json!({})));
    let paused = changed(fleet(6, json!({})), json!({ "lifecycle": "paused" }));
    account.when("to join", |account| _ = account.story().put_spec(paused));
    assert_says(&account.report(), "cleanup", Failed, "until the cluster is active again");
    account.story().put_spec(fleet(6, json!({})));
    account.pass(minutes(6));
    assert_eq!(account.leftovers(), [""; 0]);
    assert_eq!(account.story().capacity().gpu_cap.0, 6);
}

#[test]
fn a_request_launches_nothing_that_the_spec_lacks_and_one_that_is_unreadable_stops_no_pass() {
    let account = Account::new(fleet(8, json!({})));
    let (now, later) = (account.story.borrow().now(), account.story.borrow().now() + minutes(45));
    let larger = json!({
        "format": 1, "started_at": now, "ends_at": later, "held_until": later,
        "like": "main", "instance_type": "p4d.24xlarge", "zones": [], "with_volume": false,
    });
    for (replicas, request) in [(1, larger), (2, json!({ "format": 1, "like": 7 }))] {
        account.world(|world| world.state.put(REQUEST_KEY, request, Expect::Anything)).expect("stored");
        account.story().scale(replicas);
        account.pass(minutes(8));
        let story = account.story.borrow();
        assert_eq!((story.ready(), story.ever_launched()), (replicas, replicas as usize));
    }
}
