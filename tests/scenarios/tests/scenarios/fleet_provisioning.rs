//! What the provisioner builds for fleet groups, and how it takes that away again.

use std::collections::BTreeSet;

use serde_json::Value;
use spotfall_core::layout::FleetState;
use spotfall_core::names::{GROUP_TAG, POOL_TAG};
use spotfall_core::pool::PoolState;
use spotfall_core::spec::SubnetCeiling;
use spotfall_core::version::Version;
use spotfall_engine::ports::{Access, Expect, Key, LaunchTemplate};
use spotfall_engine::status::{Phase, ProvisioningStatus};
use spotfall_sim::world::Call;

use crate::prelude::*;
use crate::whole_cluster::{apply, built, created, is_in};

const ROLE: &str = "arn:aws:iam::000000000000:role/teams/vision-nodes";

fn with_groups(groups: Value) -> Value {
    changed(fleet(32, json!({})), json!({ "gpu_worker_groups": groups }))
}

fn other_fleet(changes: Value) -> Value {
    changed(json!({ "launch_mode": "fleet", "instance_types": ["g6.xlarge"], "max_size": 4 }), changes)
}

fn running(document: Value, replicas: u32) -> Story {
    let mut story = Story::new(document, &[PLENTY; 2]);
    story.scale(replicas).run(minutes(10));
    assert_eq!(story.ready(), replicas);
    story
}

fn provisioning(story: &Story) -> ProvisioningStatus {
    story.world().status().provisioning.unwrap_or_default()
}

fn templates(story: &Story, group: &str) -> Vec<LaunchTemplate> {
    story.world().fleet.templates.values().filter(|template| template.tags[GROUP_TAG] == group).cloned().collect()
}

fn node_entries(story: &Story) -> Vec<String> {
    let world = story.world();
    let entries = world.fleet.control_plane.iter().flat_map(|plane| &plane.access);
    entries.filter(|(_, (access, _))| *access == Access::Node).map(|(role, _)| role.clone()).collect()
}

fn manifests(story: &Story, name: &str) -> Vec<Value> {
    let is_named = |manifest: &&Value| manifest["metadata"]["name"].as_str().is_some_and(|own| own.starts_with(name));
    story.world().cluster.manifests.values().filter(is_named).cloned().collect()
}

fn failing(story: &mut Story, operation: &'static str) {
    let fails = move |call: Call| call.function == Function::Provision && call.operation == operation;
    story.intercept(move |call, _| if fails(call) { Fate::Fail(FaultKind::Throttled) } else { Fate::Succeed });
}

fn destroyed(document: Value) -> Value {
    changed(document, json!({ "lifecycle": "destroy" }))
}

#[track_caller]
fn assert_nothing_is_left(story: &Story) {
    assert_eq!((story.ids(), node_entries(story)), (Vec::new(), Vec::new()));
    let world = story.world();
    assert!(world.fleet.templates.is_empty() && world.fleet.placement_groups.is_empty() && world.stacks.is_empty());
    assert_eq!(world.inventory().fleets, None);
}

#[test]
fn each_kind_of_node_boots_the_image_that_aws_publishes_for_it() {
    let al2023 =
        |kind: &str| format!("/aws/service/eks/optimized-ami/1.34/amazon-linux-2023/{kind}/recommended/image_id");
    let bottlerocket = |kind: &str| format!("/aws/service/bottlerocket/aws-k8s-1.34{kind}/latest/image_id");
    for (kind, instance_type, family, parameter) in [
        ("gpu", "g5.xlarge", "al2023", al2023("x86_64/nvidia")),
        ("gpu", "g5g.xlarge", "al2023", al2023("arm64/nvidia")),
        ("gpu", "inf2.xlarge", "al2023", al2023("x86_64/neuron")),
        ("cpu", "m7g.large", "al2023", al2023("arm64/standard")),
        ("gpu", "g5g.xlarge", "bottlerocket", bottlerocket("-nvidia/arm64")),
        ("cpu", "m5.large", "bottlerocket", bottlerocket("/x86_64")),
    ] {
        let group = other_fleet(json!({ "instance_types": [instance_type], "ami_family": family }));
        let story = Story::new(spec(8, json!({ format!("{kind}_worker_groups"): { "other": group } })), &[PLENTY]);
        let images: Vec<_> = templates(&story, "other").into_iter().map(|it| it.joining.unwrap().image).collect();
        let published = story.world().fleet.image(&parameter).unwrap();
        assert_eq!(images, [published.clone(), published], "{parameter}");
    }
}

#[test]
fn a_template_has_all_that_a_node_needs_to_join_and_zones_and_types_share_it() {
    let taint = json!([{ "key": "example.com/starting", "effect": "NO_SCHEDULE" }]);
    let group =
        json!({ "instance_types": ["g5.xlarge", "g6.xlarge"], "startup_taints": taint, "tags": { "team": "vision" } });
    let story = Story::new(fleet(8, group), &[PLENTY; 6]);
    let found = templates(&story, "main");
    let markets: BTreeSet<_> =
        found.iter().map(|it| it.joining.as_ref().unwrap().labels["eks.amazonaws.com/capacityType"].as_str()).collect();
    assert_eq!((found.len(), markets), (2, ["ON_DEMAND", "SPOT"].into()));
    let (template, joining) = (&found[0], found[0].joining.as_ref().unwrap());
    assert_eq!((joining.cluster.as_str(), joining.service_cidr.as_str()), (CLUSTER, "172.20.0.0/16"));
    assert_eq!(
        Vec::from_iter(joining.taints.iter().map(|it| it.key.as_str())),
        ["nvidia.com/gpu", "example.com/starting"]
    );
    assert_eq!(template.security_groups, ["sg-00000001"]);
    assert_eq!(
        (template.tags["team"].as_str(), template.tags["kubernetes.io/cluster/ml"].as_str()),
        ("vision", "owned")
    );
    assert!(!template.tags.contains_key(POOL_TAG));
    assert_eq!(node_entries(&story), ["fleetnoderolearn"]);
    assert_eq!(provisioning(&story).pools, [("main/*".into(), PoolState::Usable)].into());
    assert_eq!(story.world().inventory().fleets.unwrap().pools().len(), 2 * 6 * 2);
}

#[test]
fn a_groups_own_image_must_be_of_its_types_architecture() {
    let group = |types: &[&str]| fleet(8, json!({ "instance_types": types, "ami": "/ours/arm64/image" }));
    let mut story = Story::bare(&[PLENTY], Behaviour::default());
    let status = apply(&mut story, group(&["g5.xlarge"]), Phase::Blocked);
    assert_eq!((status.reason.as_deref(), templates(&story, "main").len()), (Some("wrong_architecture"), 0));

    apply(&mut story, group(&["g5g.xlarge"]), Phase::Ready);
    let own = story.world().fleet.image("/ours/arm64/image").unwrap().id;
    assert_eq!(story.scale(1).run(minutes(10)).instances()[0].image, own);
}

#[test]
fn a_group_that_cannot_be_built_goes_on_as_it_was_and_holds_up_no_other() {
    for (change, reason) in [
        (json!({ "ami": "/ours/no-such-image", "instance_types": ["g4dn.xlarge"] }), "no_such_image"),
        (json!({ "subnet_ids": ["subnet-0badbad0"] }), "wrong_network"),
        (json!({ "security_group_ids": ["sg-0badbad0"] }), "wrong_network"),
        (json!({ "zones": ["us-east-1f"] }), "no_zone"),
    ] {
        let mut story = running(fleet(32, json!({})), 1);
        story.0.deployment.ceilings.security_group_ids = vec!["*".to_owned()];
        let node_group = json!({ "instance_types": ["g6.xlarge"], "max_size": 4 });
        let groups = json!({ "main": change, "other": other_fleet(json!({})), "third": node_group });
        assert_eq!(apply(&mut story, with_groups(groups), Phase::Blocked).reason.as_deref(), Some(reason));
        story.deploy(APP, in_group("main", 2)).deploy("b", in_group("other", 1)).deploy("c", in_group("third", 1));
        story.run(minutes(15));
        assert_eq!((story.ready(), story.ready_of("b"), story.ready_of("c"), story.evictions()), (2, 1, 1, 0));
        assert_eq!(story.instances().iter().filter(|instance| instance.instance_type == "g5.xlarge").count(), 2);
    }
}

#[test]
fn while_images_cannot_be_looked_up_the_last_one_serves_and_other_changes_still_count() {
    let mut story = running(fleet(8, json!({})), 1);
    failing(&mut story, "DescribeImages");
    let status = apply(&mut story, fleet(8, json!({ "labels": { "tier": "gold" } })), Phase::Ready);
    assert!(status.warnings.iter().any(|warning| warning.contains("stays on the image")), "{status:?}");
    let image = story.instances()[0].image.clone();
    story.scale(2).run(minutes(10));
    assert!(story.instances().iter().any(|instance| instance.labels.contains_key("tier") && instance.image == image));
}

#[test]
fn a_template_that_was_deleted_comes_back_and_an_old_one_goes_after_its_nodes() {
    let mut story = running(fleet(8, json!({})), 2);
    let names = |story: &Story| BTreeSet::from_iter(story.world().fleet.templates.keys().cloned());
    let first = names(&story);
    story.world().fleet.templates.clear();
    assert_eq!(names(story.run(minutes(11))), first);

    story.world().fleet.publish_image();
    let last = names(story.run(minutes(70)));
    assert!(last.is_disjoint(&first) && last.len() == 2, "{last:?}");
    assert_eq!(BTreeSet::from_iter(story.world().inventory().fleets.unwrap().templates.into_keys()), last);
}

#[test]
fn new_tags_reach_new_nodes_and_replace_none() {
    let mut story = running(fleet(8, json!({})), 2);
    let before = story.ids();
    story
        .put_spec(changed(fleet(8, json!({ "tags": { "team": "a" } })), json!({ "commit_sha": "abc" })))
        .run(minutes(35));
    assert_eq!((story.ids(), templates(&story, "main").len()), (before, 2));
    story.scale(3).run(minutes(5));
    assert_eq!(story.instances()[2].tags["team"], "a");
}

#[test]
fn old_nodes_stay_until_what_takes_over_is_built_in_either_direction() {
    for (from, to, operation) in
        [("node_group", "fleet", "CreateLaunchTemplate"), ("fleet", "node_group", "CreateNodegroup")]
    {
        let mut story = running(in_mode(from, 8, json!({})), 2);
        let old = story.ids();
        failing(&mut story, operation);
        story.put_spec(in_mode(to, 8, json!({}))).run(minutes(15)).scale(3).run(minutes(8));
        assert_eq!((story.ready(), story.evictions()), (3, 0), "the old way still launches");

        story.world().interceptor = None;
        story.run(minutes(90));
        assert!(story.has_replaced(&old) && story.ready() == 3 && is_in(Phase::Ready)(&story.world()));
        let is_fleet = to == "fleet";
        let has_no_node_group = story.world().fleet.groups.is_empty();
        assert_eq!((has_no_node_group, node_entries(&story).len()), (is_fleet, is_fleet.into()));
        assert!(story.world().fleet.templates.values().all(|template| template.joining.is_some() == is_fleet));
    }
}

#[test]
fn a_removed_group_keeps_its_access_its_groups_and_its_plugins_until_its_last_node_has_gone() {
    let efa = other_fleet(json!({ "instance_types": ["p5.4xlarge"], "efa": true, "enable_ssm": true }));
    let mut story = Story::new(with_groups(json!({ "other": efa })), &[PLENTY; 2]);
    story.deploy(APP, Workload { do_not_disrupt: true, ..in_group("other", 1) }).run(minutes(10));
    let held = |story: &Story| {
        let outputs = Vec::from_iter(story.world().stacks.values().flat_map(|stack| stack.outputs.clone().into_keys()));
        let plugins = manifests(story, "spotfall-efa-device-plugin").len();
        let own = outputs.iter().filter(|name| name.starts_with("SecurityGroup")).count();
        let placement_groups = story.world().fleet.placement_groups.len();
        (own, placement_groups, plugins, node_entries(story).len())
    };
    assert_eq!((story.ready(), held(&story)), (1, (1, 2, 1, 2)));

    story.put_spec(with_groups(json!({}))).run(minutes(40));
    assert_eq!((story.ready(), held(&story)), (1, (1, 2, 1, 2)));
    assert_eq!(provisioning(&story).reason.as_deref(), Some("pools_retiring"));
    assert_eq!(story.world().inventory().fleets.unwrap().groups["other"].state, FleetState::Retired);

    story.scale(0).run(minutes(45));
    assert_eq!((held(&story), provisioning(&story).phase), ((0, 0, 0, 1), Phase::Ready));
    assert!(!story.world().inventory().fleets.unwrap().groups.contains_key("other"));
}

#[test]
fn a_users_role_is_let_in_again_if_eks_shuts_it_out_and_is_never_shut_out_by_spotfall() {
    let mut story = Story::bare(&[PLENTY], Behaviour::default());
    story.0.deployment.ceilings.node_role_arns = vec![ROLE.to_owned()];
    let document = fleet(8, json!({ "node_role_arn": ROLE }));
    apply(&mut story, document.clone(), Phase::Ready);
    story.world().fleet.plane().unwrap().access.remove(ROLE).unwrap();
    story.run(minutes(11)).scale(1).run(minutes(10));
    assert_eq!((story.ready(), node_entries(&story)), (1, vec![ROLE.to_owned()]));
    apply(&mut story, destroyed(document), Phase::Destroyed);
    assert_eq!(node_entries(&story), [ROLE]);
}

#[test]
fn security_groups_must_be_in_the_vpc_and_come_beside_the_clusters_own() {
    for mode in MODES {
        let mut story = Story::bare(&[PLENTY], Behaviour::default());
        story.0.deployment.ceilings.security_group_ids = vec!["*".to_owned()];
        let vpc = story.world().fleet.vpc_id.clone();
        let known = [("sg-0000aaaa".to_owned(), vpc), ("sg-0000bbbb".to_owned(), "vpc-0000ffff".to_owned())];
        story.world().fleet.security_groups.extend(known);
        let naming = |id: &str| in_mode(mode, 8, json!({ "security_group_ids": [id] }));
        let message = apply(&mut story, naming("sg-0000bbbb"), Phase::Blocked).message.unwrap();
        assert!(message.starts_with("security_group_ids: sg-0000bbbb is not in"), "{message}");
        apply(&mut story, naming("sg-0000aaaa"), Phase::Ready);
        assert_eq!(templates(&story, "main")[0].security_groups, ["sg-00000001", "sg-0000aaaa"]);
    }
}

#[test]
fn a_fleet_is_not_built_in_subnets_that_iam_would_refuse() {
    let mut story = Story::bare(&[PLENTY; 2], Behaviour::default());
    story.0.deployment.ceilings.subnets = SubnetCeiling::Listed(vec!["subnet-00000001".to_owned()]);
    let message = apply(&mut story, fleet(8, json!({})), Phase::Blocked).message.unwrap();
    assert!(message.contains("subnet-00000002") && message.contains("AllowedSubnetIds"), "{message}");
    apply(&mut story, fleet(8, json!({ "subnet_ids": ["subnet-00000001"] })), Phase::Ready);
}

#[test]
fn images_are_pulled_in_parallel_where_the_node_is_large_enough_and_the_image_is_awss() {
    for mode in MODES {
        for (keys, expected) in [
            (json!({ "instance_types": ["m5.xlarge"] }), true),
            (json!({ "instance_types": ["m5.large"] }), false),
            (json!({ "instance_types": ["m5.xlarge"], "parallel_image_pulls": false }), false),
        ] {
            let group = other_fleet(changed(keys, json!({ "launch_mode": mode })));
            let story = Story::new(spec(8, json!({ "cpu_worker_groups": { "other": group } })), &[PLENTY]);
            assert_eq!(Vec::from_iter(templates(&story, "other").iter().map(|it| it.pulls_in_parallel)), [expected; 2]);
        }
    }
    for (asked, expected) in [(Value::Null, false), (json!(true), true)] {
        let story = Story::new(fleet(8, json!({ "ami": "ami-0a1b2c3d", "parallel_image_pulls": asked })), &[PLENTY]);
        assert_eq!(templates(&story, "main")[0].pulls_in_parallel, expected);
    }
}

#[test]
fn a_cluster_of_fleet_groups_alone_comes_up_is_upgraded_nodes_first_and_is_destroyed() {
    let at = |version: &str| {
        let mode = json!({ "cpu_launch_mode": "fleet", "kubernetes_version": version });
        created(8, changed(main_group(json!({ "launch_mode": "fleet" })), mode))
    };
    let mut story = built(at("1.33"));
    assert!(
        story.world().fleet.groups.is_empty() && story.world().fleet.plane().unwrap().addons.contains_key("coredns")
    );
    story.deploy(APP, Workload { do_not_disrupt: true, ..Workload::gpu(1) }).run(minutes(20));
    // One g5.xlarge at a third of $1.006 and one m5.xlarge at $0.192, for 730 hours.
    assert_eq!(provisioning(&story).monthly_cost.unwrap().instances_usd, 385);

    let version = |story: &Story| story.world().fleet.plane().unwrap().cluster.version;
    story.put_spec(at("1.35")).run(minutes(90));
    assert_eq!(version(&story), Version(34), "a node of 1.33 holds the second step");
    assert_eq!(story.world().inventory().addons_version, Some(Version(33)));
    story.scale(0).run_until(minutes(180), is_in(Phase::Ready));
    assert_eq!((version(&story), story.world().inventory().addons_version), (Version(35), Some(Version(35))));

    apply(&mut story, destroyed(at("1.35")), Phase::Destroyed);
    assert_nothing_is_left(&story);
}

#[test]
fn a_destroy_waits_for_instances_that_ec2_lists_late() {
    let document = fleet(8, json!({ "placement_group": true, "prefetch_images": ["vllm/vllm-openai:v1"] }));
    let behaviour = Behaviour { listing_delay: minutes(4), ..Behaviour::default() };
    let mut story = Story::with(document.clone(), &[PLENTY; 2], behaviour, 1);
    story.scale(3).run_until(minutes(5), |world| !world.fleet.running.is_empty());
    apply(&mut story, destroyed(document), Phase::Destroyed);
    assert_nothing_is_left(&story);
    assert_eq!(manifests(&story, "spotfall"), [Value::Null; 0]);
}

#[test]
fn a_destroy_ends_the_instances_of_a_cluster_that_was_deleted_by_hand() {
    let mut story = running(fleet(8, json!({})), 2);
    story.put_spec(destroyed(fleet(8, json!({})))).world().fleet.control_plane = None;
    story.run_until(minutes(30), is_in(Phase::Destroyed));
    assert_nothing_is_left(&story);
}

#[test]
fn a_build_and_a_destroy_that_die_after_any_write_leave_nothing() {
    let document = fleet(8, json!({ "placement_group": true, "min_size": 1 }));
    for fatal in 1.. {
        let mut story = Story::bare(&[PLENTY], Behaviour::default());
        let has_died = story.die_after_write(fatal);
        story.put_spec(document.clone()).run_until(minutes(40), |world| !world.fleet.running.is_empty());
        apply(&mut story, destroyed(document.clone()), Phase::Destroyed);
        assert_nothing_is_left(&story);
        if !has_died.get() {
            break;
        }
    }
}

#[test]
fn instances_are_found_by_their_tags_when_the_record_is_lost_and_the_spec_has_no_fleet() {
    let mut story = running(fleet(8, json!({})), 1);
    story.scale(0).world().state.delete(Key { cluster: CLUSTER, item: "inventory" }, Expect::Anything).unwrap();
    story.put_spec(spec(8, json!({}))).run(minutes(30));
    assert_eq!(story.ids(), []);
}

#[test]
fn observing_proposes_fleets_and_builds_nothing() {
    let mut story = Story::bare(&[PLENTY; 2], Behaviour::default());
    story.put_spec(changed(fleet(8, json!({})), json!({ "lifecycle": "observe" }))).scale(2).run(minutes(30));
    let expected = "create launch templates for the fleet group main, in us-east-1a, us-east-1b";
    assert!(provisioning(&story).withheld.iter().any(|line| line == expected));
    assert!(story.capacity().withheld.iter().any(|it| matches!(it.detail, Decision::Launch { .. })));
    let writes = story.world().infrastructure_writes;
    assert_eq!((writes, story.world().inventory().fleets), (0, None));

    story.put_spec(fleet(8, json!({}))).run(minutes(15));
    assert_eq!((story.ready(), story.world().inventory().proposed_fleets), (2, None));
}

#[test]
fn two_hundred_types_in_six_zones_are_all_priced_and_fit_in_the_state_table() {
    let broad = |category: &str| json!({ "launch_mode": "fleet", "max_size": 4, "instance_requirements": { "categories": [category] } });
    let groups = json!({ "c": broad("c"), "m": broad("m"), "r": broad("r") });
    let mut story = Story::bare(&[PLENTY; 6], Behaviour::default());
    let status = apply(&mut story, changed(fleet(8, json!({})), json!({ "cpu_worker_groups": groups })), Phase::Ready);
    assert_eq!(status.pools.len(), 4);
    story.run(minutes(12));
    let world = story.world();
    let item = |item: &str| world.state.get(Key { cluster: CLUSTER, item }).unwrap().body.as_ref().clone();
    let fleets = world.inventory().fleets.unwrap();
    assert!(fleets.catalog.0.len() > 190 && fleets.templates.len() <= 30, "{}", fleets.templates.len());
    assert_eq!(item("cache#prices")["answer"]["on_demand_due"].as_object().unwrap().len(), fleets.catalog.0.len());
    assert!(item("inventory").to_string().len() < 200_000);
}

#[test]
fn new_spot_prices_reach_a_fleets_pools() {
    let mut story = Story::new(fleet(8, json!({})), &[PLENTY]);
    story.world().fleet.zone_price_ratios.insert(ZONES[0].to_owned(), 0.5);
    let pools = story.run(minutes(45)).world().inventory().fleets.unwrap().pools();
    assert_eq!(Vec::from_iter(pools.iter().map(|pool| pool.price().0)), [503_000, 1_006_000]);
}

#[test]
fn prefetching_needs_no_shell_and_no_rights_and_goes_with_its_key() {
    for mode in MODES {
        let images = ["registry.example.com/model:1", "registry.example.com/distroless:2"];
        let mut story = running(in_mode(mode, 8, json!({ "prefetch_images": images })), 1);
        let template = manifests(&story, "spotfall-prefetch-main-")[0]["spec"]["template"].clone();
        let (pod, steps) = (&template["spec"], template["spec"]["initContainers"].as_array().unwrap());
        assert_eq!(Vec::from_iter(steps[1..].iter().map(|step| step["image"].as_str().unwrap())), images);
        assert_eq!(steps[1]["command"], json!([steps[0]["command"][2]]), "it runs what the first step copied");
        assert_eq!(steps[1]["resources"]["requests"], json!({ "cpu": "1m", "memory": "8Mi" }));
        assert_eq!([&pod["automountServiceAccountToken"], &pod["securityContext"]["runAsNonRoot"]], [false, true]);
        let pulling = |story: &Story| {
            let pods = story.world().cluster.view().pods;
            pods.iter().filter(|pod| pod.labels.contains_key("spotfall/prefetch") && pod.ready).count()
        };
        assert_eq!(pulling(&story), 1);

        let before = story.ids();
        apply(&mut story, in_mode(mode, 8, json!({})), Phase::Ready);
        assert_eq!(
            (manifests(&story, "spotfall-prefetch").len(), pulling(story.run(minutes(1))), story.ids()),
            (0, 0, before)
        );
    }
}

#[test]
fn pods_may_be_patched_only_while_a_group_hands_over() {
    let may_patch = |story: &Story| {
        let roles = manifests(story, "spotfall:reconcile");
        let mut rules = roles.iter().filter_map(|role| role["rules"].as_array()).flatten();
        rules.any(|rule| rule["resources"] == json!(["pods"]) && rule["verbs"] == json!(["patch"]))
    };
    let mut story = Story::new(fleet(8, json!({})), &[PLENTY]);
    for hand_over in [false, true, false] {
        apply(&mut story, fleet(8, json!({ "hand_over": hand_over })), Phase::Ready);
        assert_eq!(may_patch(&story), hand_over);
    }
}
