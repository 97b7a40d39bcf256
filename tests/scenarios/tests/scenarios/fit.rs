//! Pods whose place depends on more than their requests.

use std::collections::BTreeSet;

use spotfall_core::kubernetes::{PodTerm, Requirement, Requirements, Resources, Spread, Toleration};
use spotfall_core::names::{HOSTNAME_LABEL, ZONE_LABEL};

use crate::prelude::*;

fn own_kind(topology_key: &str) -> PodTerm {
    PodTerm { topology_key: topology_key.to_owned(), namespaces: None, selector: vec![Requirement::equals("app", APP)] }
}

#[test]
fn eight_pods_on_gpus_sliced_in_four_take_two_nodes_and_two_gpus_of_the_cap() {
    let mut story =
        Story::new(spec(2, main_group(json!({ "instance_types": ["g5.2xlarge"], "gpu_time_slices": 4 }))), &[PLENTY]);
    story.scale(8).run(minutes(10));
    assert_eq!((story.ever_launched(), story.ready(), story.peak_gpus()), (2, 8, 2));
    assert_eq!(story.world().status().capacity.map(|capacity| capacity.gpus.0), Some(2));
}

#[test]
fn a_change_of_slices_leaves_only_the_device_plugin_that_is_wanted() {
    let mut story = Story::new(spec(2, main_group(json!({ "gpu_time_slices": 4 }))), &[PLENTY]);
    story.world().put_spec(spec(2, main_group(json!({ "gpu_time_slices": 2 }))));
    story.run(minutes(5));
    assert_eq!(Vec::from_iter(story.world().cluster.device_plugins.values().map(|(_, slices)| *slices)), [2]);
}

#[test]
fn an_empty_group_is_chosen_by_selector_toleration_and_the_disk_that_daemon_sets_leave() {
    let group = |disk_size: u32| {
        let taints = json!([{ "key": "team", "effect": "NO_SCHEDULE" }]);
        json!({ "instance_types": ["g5.xlarge"], "max_size": 2, "disk_size": disk_size, "labels": { "team": "a" }, "taints": taints })
    };
    let mut story =
        Story::new(spec(8, json!({ "gpu_worker_groups": { "a-tight": group(300), "roomy": group(400) } })), &[PLENTY]);
    let requests = Resources { storage_bytes: 20 << 30, ..Resources::default() };
    story.world().cluster.daemon_sets =
        vec![Requirements { requests, tolerations: vec![Toleration::default()], ..Requirements::default() }];
    let mut workload = Workload::gpu(1);
    workload.requirements.requests.storage_bytes = 260 << 30;
    workload.requirements.selector = vec![Requirement::equals("team", "a")];
    workload.requirements.tolerations = vec![Toleration { key: Some("team".to_owned()), ..Toleration::default() }];
    story.deploy(APP, workload).run(minutes(10));
    assert_eq!(
        (story.ever_launched(), story.ready(), story.instances()[0].labels["gpu-group"].as_str()),
        (1, 1, "roomy")
    );
}

#[test]
fn a_volume_in_a_zone_without_spot_gets_one_on_demand_node_there() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY, 0, 0]);
    story.deploy(APP, with_a_volume_in(ZONES[2])).run(minutes(60));
    assert_eq!(
        (story.zones(), story.nodes(), story.ready(), story.ever_launched()),
        (vec![ZONES[2].to_owned()], (0, 1), 1, 1)
    );
}

#[test]
fn pods_that_repel_each_other_get_a_node_each_in_one_go() {
    let mut story = Story::new(spec(16, main_group(json!({ "instance_types": ["g5.12xlarge"] }))), &[PLENTY]);
    let mut workload = Workload::gpu(3);
    workload.requirements.neighbours.anti_affinity = vec![own_kind(HOSTNAME_LABEL)];
    assert_eq!(story.deploy(APP, workload).run(minutes(6)).ready(), 3);
    story.assert_at_rest();
    assert_eq!((story.ever_launched(), story.evictions()), (3, 0));
}

#[test]
fn a_fourth_pod_that_repels_three_zones_is_told_so_and_gets_no_node() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY; 3]);
    let mut workload = Workload::gpu(4);
    workload.requirements.neighbours.anti_affinity = vec![own_kind(ZONE_LABEL)];
    story.deploy(APP, workload).run(minutes(30));
    assert_eq!((story.ever_launched(), story.ready()), (3, 3));
    assert!(matches!(story.waits()[..], [WaitReason::Neighbours { .. }]));
}

#[test]
fn a_zone_spread_holds_when_one_zone_loses_its_spot() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY; 3]);
    let mut workload = Workload::gpu(6);
    let spread = Spread {
        term: own_kind(ZONE_LABEL),
        max_skew: 1,
        min_domains: 3,
        honours_selectors: true,
        honours_taints: false,
    };
    workload.requirements.neighbours.spread = vec![spread];
    story.deploy(APP, workload).run(minutes(10)).world().fleet.set_spot(ZONES[0], 0);
    story.run(minutes(6));
    assert_eq!((story.ready(), story.nodes(), story.ever_launched()), (6, (4, 2), 8));
    assert_eq!(BTreeSet::from_iter(story.zones()).len(), 3);
}

#[test]
fn one_node_without_gpus_is_replaced_and_when_none_has_any_the_group_halts_and_says_so() {
    let mut story = Story::new(spec(8, json!({})), &[PLENTY, PLENTY]);
    let first = story.scale(2).run(seconds(5)).ids().remove(0);
    story.world().cluster.broken_instances.push(first);
    assert_eq!((story.run(minutes(25)).ready(), story.ever_launched()), (2, 3));

    story.world().cluster.drivers_broken = true;
    story.scale(4).run(minutes(40));
    assert_eq!((story.ever_launched(), story.instances().len()), (7, 2));
    assert!(matches!(story.waits()[..], [WaitReason::Halted { .. }]));
    assert!(story.world().cluster.events.iter().any(|(_, event)| event.reason == "Halted" && event.is_warning));
    assert!(story.run(minutes(240)).ever_launched() <= 10);

    story.world().cluster.drivers_broken = false;
    assert_eq!(story.run(minutes(300)).ready(), 4);
}
