//! Nothing but a spec change replaces a pool.

use std::collections::BTreeSet;

use serde_json::Value;
use spotfall_engine::ports::{Expect, Key};
use spotfall_engine::status::Phase;
use spotfall_sim::Simulation;
use spotfall_sim::weather::Weather;

use crate::prelude::*;
use crate::whole_cluster::apply;

fn with_types(types: &[&str]) -> Value {
    spec(8, main_group(json!({ "instance_types": types })))
}

fn pools(story: &Story) -> BTreeSet<String> {
    story.world().fleet.groups.keys().map(|name| name.0.clone()).collect()
}

fn withdraw(story: &Story, zone: &str, instance_type: &str) {
    story.world().fleet.not_offered.insert((zone.to_owned(), instance_type.to_owned()));
}

/// A job runs in each of the group's zones.
fn start(story: &mut Story, spec: Value) {
    apply(story.run(minutes(10)), spec, Phase::Ready);
    story.deploy(APP, Workload { work: Some(minutes(24 * 60)), ..Workload::gpu(3) }).run(minutes(10));
    assert_eq!(story.ready(), 3);
}

fn key(item: &str) -> Key<'_> {
    Key { cluster: CLUSTER, item }
}

/// Has the provisioner ask EC2 again, as it does each day.
#[track_caller]
fn assert_nothing_moves(story: &mut Story) {
    let before = (pools(story), story.ids(), 0);
    let cached: Vec<_> = story.world().state.list(key("cache#")).map(|item| item.name.clone()).collect();
    assert!(!cached.is_empty());
    cached.iter().for_each(|item| story.world().state.delete(key(item), Expect::Anything).expect("deleted"));
    story.run(minutes(45));
    assert_eq!((pools(story), story.ids(), story.evictions()), before);
    assert_eq!(story.world().status().provisioning.map(|status| status.phase), Some(Phase::Ready));
}

#[test]
fn a_zone_gains_a_type_and_only_a_type_that_the_spec_gains_replaces_its_pools() {
    let mut story = Story::bare(&[PLENTY; 2], Behaviour::default());
    withdraw(&story, ZONES[0], "g6.xlarge");
    start(&mut story, with_types(&["g5.xlarge", "g6.xlarge"]));
    story.world().fleet.not_offered.clear();
    assert_nothing_moves(&mut story);

    let before = pools(&story);
    apply(&mut story, with_types(&["g6.xlarge", "g5.2xlarge", "g5.xlarge"]), Phase::Ready);
    assert!(pools(&story).is_superset(&before), "a type of another size has pools of its own");
    story.scale(0).run(minutes(15));
    apply(&mut story, with_types(&["g6.xlarge", "g5.xlarge", "g4dn.xlarge"]), Phase::Ready);
    assert!(pools(&story).is_disjoint(&before));
}

#[test]
fn a_zone_loses_one_of_the_types_or_all() {
    let mut story = Story::bare(&[PLENTY; 2], Behaviour::default());
    start(&mut story, with_types(&["g5.xlarge", "g6.xlarge"]));
    for (zone, instance_type) in [(ZONES[0], "g6.xlarge"), (ZONES[1], "g6.xlarge"), (ZONES[1], "g5.xlarge")] {
        withdraw(&story, zone, instance_type);
    }
    assert_nothing_moves(&mut story);
}

#[test]
fn an_earlier_zone_that_starts_to_offer_the_type_displaces_none_of_the_three() {
    let weather = Weather::steady(ZONES.into_iter().chain(["us-east-1d"]).map(|zone| (zone, PLENTY)));
    let mut story = Story(Simulation::bare(CLUSTER, weather, Behaviour::default(), 1));
    withdraw(&story, ZONES[0], "g5.xlarge");
    start(&mut story, with_types(&["g5.xlarge"]));
    assert_eq!(story.zones(), ["us-east-1b", "us-east-1c", "us-east-1d"]);
    story.world().fleet.not_offered.clear();
    assert_nothing_moves(&mut story);
}

#[test]
fn a_catalogue_gives_a_type_another_price_and_another_size() {
    let mut story = Story::bare(&[PLENTY], Behaviour::default());
    start(&mut story, with_types(&["g5.xlarge", "g6.xlarge"]));
    let mut changed = story.world().fleet.catalog.get("g5.xlarge").unwrap().clone();
    (changed.vcpus, changed.on_demand_usd) = (6, Some(0.79));
    story.world().fleet.catalog.0.insert(changed.name.clone(), changed);
    assert_nothing_moves(&mut story);
    assert!(story.world().inventory().pools.iter().all(|pool| pool.instance_types[0] == "g5.xlarge"));
}

#[test]
fn pools_that_version_0_1_0_recorded_stand_when_a_zone_has_gained_a_type() {
    let mut story = Story::bare(&[PLENTY], Behaviour::default());
    withdraw(&story, ZONES[0], "g6.xlarge");
    start(&mut story, with_types(&["g5.xlarge", "g6.xlarge"]));
    record_as_version_0_1_0(&story);
    story.world().fleet.not_offered.clear();
    assert_nothing_moves(&mut story);
}

#[test]
fn a_type_that_is_added_before_the_first_run_after_an_upgrade_counts() {
    let mut story = Story::new(with_types(&["g5.xlarge"]), &[PLENTY]);
    let before = pools(&story);
    record_as_version_0_1_0(&story);
    apply(&mut story, with_types(&["g5.xlarge", "g6.xlarge"]), Phase::Ready);
    assert!(pools(&story).is_disjoint(&before));
    assert!(story.world().inventory().pools.iter().all(|pool| pool.instance_types.len() == 2));
}

fn record_as_version_0_1_0(story: &Story) {
    let mut world = story.world();
    let mut inventory = world.state.get(key("inventory")).expect("it is provisioned").body.as_ref().clone();
    for pool in inventory["pools"].as_array_mut().into_iter().flatten() {
        pool.as_object_mut().and_then(|pool| pool.remove("types_in_spec")).expect("it is recorded");
    }
    world.state.put(key("inventory"), inventory, Expect::Anything).expect("stored");
}

/// A name that differs here would replace every user's nodes on an upgrade.
#[test]
fn pools_have_the_names_that_version_0_1_0_gave_them() {
    for (group, spot, on_demand) in [
        (json!({}), "b9b5e850", "9f8ff837"),
        (json!({ "instance_types": ["g6.xlarge", "g5.xlarge"] }), "259dacc8", "9f393d5d"),
        (json!({ "instance_types": ["p5.4xlarge"], "efa": true }), "6072fbb3", "10b5f488"),
    ] {
        let names = [format!("spotfall-main-1a-spot-{spot}"), format!("spotfall-main-1a-od-{on_demand}")];
        assert_eq!(pools(&Story::new(spec(8, main_group(group)), &[PLENTY])), BTreeSet::from(names));
    }
}
