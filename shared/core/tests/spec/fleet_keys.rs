//! A group's own image, settings, network and limits.

use serde_json::{Value, json};
use spotfall_core::catalog::lookup;
use spotfall_core::spec::{LaunchMode, NodeOptions, Spec};
use spotfall_core::units::GpuCount;

use super::{accepted, lines, paths, verdict, with_group};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

pub fn with_every_key() -> Value {
    with_group(json!({
        "launch_mode": "fleet",
        "instance_requirements": {
            "families": ["g6", "g6e"],
            "gpu_names": ["l4", "l40s"],
            "gpus": { "max": 1 },
            "gpu_memory": { "min": "24G" },
            "excluded_types": ["*.16xlarge"],
        },
        "max_size": 4,
        "max_gpus": 3,
        "weight": 50,
        "spare_nodes": 1,
        "spare_fallback": false,
        "hand_over": true,
        "expire_after": "1440h",
        "prefetch_images": ["busybox"],
        "subnet_ids": ["subnet-0a"],
        "security_group_ids": ["sg-0a"],
        "tags": { "team": "search" },
        "startup_taints": [{ "key": "example.com/not-ready", "effect": "NoExecute" }],
        "node_role_arn": "arn:aws:iam::111122223333:role/nodes/gpu",
        "parallel_image_pulls": false,
        "ami": "resolve:ssm:/spotfall/images/gpu",
        "user_data": "#!/bin/bash\r\necho ready\r\n",
        "kubelet": { "max_pods": 20, "system_reserved": { "cpu": 1 }, "eviction_hard": { "nodefs.available": "15%" } },
        "containerd_disk_size": 100,
        "data_volume_snapshot_id": "snap-0a",
    }))
}

fn in_fleet(mut keys: Value) -> Value {
    keys["launch_mode"] = "fleet".into();
    keys
}

#[test]
fn every_key_is_kept_and_reads_as_itself() {
    let spec = accepted(with_every_key());
    let group = &spec.gpu_worker_groups["a"];
    assert_eq!((spec.gpu_cap(Some(group)), spec.gpu_cap(None), spec.hands_over()), (GpuCount(3), GpuCount(8), true));
    assert_eq!((group.node.ami.as_deref(), group.node.pinned_ami()), (Some("/spotfall/images/gpu"), None));
    assert_eq!(group.node.user_data.as_deref(), Some("#!/bin/bash\necho ready\n"));
    assert_eq!(group.expire_after.map(|lifetime| lifetime.as_secs()), Some(1440 * 3600));
    assert_eq!(accepted(json!(spec)), spec);
    assert_eq!(serde_json::from_value::<Spec>(json!(spec)).unwrap(), spec);
}

#[test]
fn a_spec_without_the_keys_stays_on_node_groups_that_are_built_as_before() {
    for group in accepted(json!({})).groups().values() {
        assert_eq!((group.launch_mode, group.node.differences()), (LaunchMode::NodeGroup, vec![]));
    }
    assert!(accepted(json!({ "cpu_launch_mode": "Fleet" })).groups()["cpu"].is_fleet());
    let never = verdict(json!({}), json!({ "expire_after": "Never", "kubelet": {}, "user_data": " " })).spec;
    assert_eq!(never, verdict(json!({}), json!({})).spec);
}

#[test]
fn what_eks_decides_for_a_node_group_needs_fleet_mode() {
    for (key, keys) in [
        ("ami", json!({ "ami": "ami-0a1b2c3d" })),
        ("user_data", json!({ "user_data": "#!/bin/sh\ntrue" })),
        ("kubelet", json!({ "kubelet": { "max_pods": 20 } })),
        ("data_volume_snapshot_id", json!({ "data_volume_snapshot_id": "snap-0a", "ami_family": "bottlerocket" })),
        ("gpu_time_slices", json!({ "gpu_time_slices": 2, "ami_family": "bottlerocket" })),
    ] {
        let errors = verdict(json!({}), keys.clone()).errors;
        assert_eq!(paths(&errors), [key]);
        assert!(errors[0].message.contains("launch_mode: fleet"), "{}", errors[0]);
        assert_eq!(verdict(json!({}), in_fleet(keys)).errors, []);
    }
}

#[test]
fn a_wrong_value_is_refused_at_its_key() {
    let script = |bytes| format!("#!/bin/sh\n{}", "#".repeat(bytes));
    let many = |count, value: &str| Value::from_iter((0..count).map(|index| (format!("{index:a>60}"), value)));
    let taint = |key| json!([{ "key": key, "effect": "NO_SCHEDULE" }]);
    for (keys, path) in [
        (json!({ "weight": 101 }), "weight"),
        (json!({ "spare_nodes": 5 }), "spare_nodes"),
        (json!({ "max_gpus": 1, "min_size": 2 }), "min_size"),
        (json!({ "expire_after": "2m" }), "expire_after"),
        (json!({ "subnet_ids": ["sg-0a"] }), "subnet_ids[0]"),
        (json!({ "security_group_ids": ["sg-1", "sg-2", "sg-3", "sg-4"] }), "security_group_ids"),
        (json!({ "node_role_arn": "arn:aws:iam::111122223333:user/ann" }), "node_role_arn"),
        (json!({ "node_role_arn": "arn:aws:iam::111122223333:role/{{resolve:ssm:a}}" }), "node_role_arn"),
        (json!({ "ami": "al2023@latest" }), "ami"),
        (json!({ "ami": "ami-0a", "instance_types": ["g5.xlarge", "g5g.xlarge"] }), "ami"),
        (json!({ "user_data": script(8192) }), "user_data"),
        (json!({ "user_data": script(8000), "labels": many(30, &"v".repeat(60)) }), "user_data"),
        (json!({ "user_data": "#!/bin/sh\ncurl https://ann:hunter2@example.com" }), "user_data"),
        (json!({ "user_data": script(1).replace('#', "echo "), "ami_family": "bottlerocket" }), "user_data"),
        (json!({ "data_volume_snapshot_id": "snap-0a" }), "data_volume_snapshot_id"),
        (json!({ "startup_taints": taint("nvidia.com/gpu") }), "startup_taints"),
        (json!({ "startup_taints": taint("karpenter.sh/unregistered") }), "startup_taints"),
        (json!({ "labels": { "node-role.kubernetes.io/gpu": "true" } }), "labels.node-role.kubernetes.io/gpu"),
        (json!({ "labels": { "spotfall/fleet": "b" } }), "labels.spotfall/fleet"),
        (json!({ "labels": { "karpenter.k8s.aws/ec2nodeclass": "a" } }), "labels.karpenter.k8s.aws/ec2nodeclass"),
        (json!({ "labels": { "eks.amazonaws.com/nodeclass": "a" } }), "labels.eks.amazonaws.com/nodeclass"),
        (json!({ "tags": { "karpenter.sh/nodepool": "a" } }), "tags.karpenter.sh/nodepool"),
        (json!({ "tags": { "spotfall:group": "b" } }), "tags.spotfall:group"),
        (json!({ "tags": { "kubernetes.io/cluster/b": "owned" } }), "tags.kubernetes.io/cluster/b"),
        (json!({ "tags": many(30, "v") }), "tags"),
        (json!({ "kubelet": { "kube_reserved": { "gpu": 1 } } }), "kubelet.kube_reserved.gpu"),
        (json!({ "kubelet": { "kube_reserved": { "memory": "500m" } } }), "kubelet.kube_reserved.memory"),
        (json!({ "kubelet": { "eviction_hard": { "pid.available": "110%" } } }), "kubelet.eviction_hard.pid.available"),
        (json!({ "kubelet": { "image_gc_high_threshold_percent": 70 } }), "kubelet.image_gc_low_threshold_percent"),
        (json!({ "kubelet": { "system_reserved": { "memory": "9e30" } } }), "kubelet"),
    ] {
        let errors = verdict(json!({ "tags": { "team": "search" } }), in_fleet(keys)).errors;
        assert_eq!(paths(&errors), [path], "{errors:?}");
    }
    let errors = verdict(json!({ "tags": { "karpenter.sh/nodeclaim": "a" } }), json!({})).errors;
    assert_eq!(paths(&errors), ["tags.karpenter.sh/nodeclaim"]);
}

#[test]
fn bottlerocket_takes_fewer_kubelet_settings_than_amazon_linux() {
    for (key, name, value, is_refused) in [
        ("kube_reserved", "pid", "1000", true),
        ("system_reserved", "cpu", "5e-1", true),
        ("system_reserved", "memory", "1E9", true),
        ("system_reserved", "memory", "1e9", false),
        ("eviction_hard", "nodefs.available", "100%", true),
        ("eviction_hard", "nodefs.available", "0%", false),
        ("eviction_hard", "pid.available", "1000", false),
    ] {
        let errors = |family| {
            verdict(json!({}), in_fleet(json!({ "ami_family": family, "kubelet": { key: { name: value } } }))).errors
        };
        let path = format!("kubelet.{key}.{name}");
        assert_eq!(paths(&errors("bottlerocket")), Vec::from_iter(is_refused.then_some(path.as_str())), "{value}");
        assert!(errors("al2023").is_empty(), "{value}");
    }
}

#[test]
fn a_key_that_cannot_do_all_that_it_says_draws_a_warning() {
    let toml = "[settings.kubernetes]\nmax-pods = 10";
    for (keys, path) in [
        (json!({ "max_gpus": 101 }), "max_gpus"),
        (json!({ "expire_after": "30m" }), "expire_after"),
        (json!({ "enable_ssm": true, "node_role_arn": "arn:aws:iam::111122223333:role/gpu" }), "enable_ssm"),
        (json!({ "ami_family": "bottlerocket", "user_data": toml }), "user_data"),
    ] {
        let verdict = verdict(json!({}), in_fleet(keys));
        assert_eq!((paths(&verdict.warnings), verdict.errors), (vec![path], vec![]));
    }
}

#[test]
fn a_fleet_may_drain_late_whatever_eks_does_to_node_groups() {
    let errors = |keys| verdict(json!({ "interruption_handling": "shared" }), keys).errors.len();
    assert_eq!([errors(json!({ "drain_before": "30s" })), errors(in_fleet(json!({ "drain_before": "30s" })))], [1, 0]);
}

#[test]
fn a_group_may_name_its_node_pool_and_may_not_belie_karpenters_other_labels() {
    let errors = |is_on: bool, key: &str, value: &str| {
        verdict(json!({ "karpenter_labels": is_on }), json!({ "labels": { key: value } })).errors.len()
    };
    for (key, value, expected) in [
        ("karpenter.sh/nodepool", "default", 0),
        ("karpenter.sh/capacity-type", "spot", 1),
        ("karpenter.k8s.aws/instance-family", "g5", 0),
        ("karpenter.k8s.aws/instance-family", "g6", 1),
        ("karpenter.k8s.aws/instance-ebs-bandwidth", "3500", 0),
    ] {
        assert_eq!([errors(true, key, value), errors(false, key, value)], [expected, 0], "{key}={value}");
    }
}

#[test]
fn only_an_image_reference_is_prefetched() {
    let digest = format!("nginx:1.27@sha256:{}", "0f".repeat(32));
    let errors = |image: &str| lines(&verdict(json!({}), json!({ "prefetch_images": [image] })).errors);
    for image in ["busybox", "vllm/vllm-openai:v0.9.1", "localhost:5000/a/b_c:Latest", "public.ecr.aws/a/b", &digest] {
        assert_eq!(errors(image), [""; 0]);
    }
    for image in ["", "Nginx", "a b", "a:", "a//b", "https://example.com/a", "a@sha256:0f", "$(HOME)", "a:1:2", "-a"] {
        assert_eq!(errors(image).len(), 1, "{image}");
    }
}

#[test]
fn the_kubelets_settings_change_what_a_node_offers() {
    let found = lookup("g5.xlarge").unwrap();
    let usual = found.allocatable_with(200, &NodeOptions::default());
    assert_eq!(
        (usual.cpu_millis, usual.memory_bytes, usual.storage_bytes, usual.pods),
        (3920, 14_162 * MIB, 178 * GIB, 58)
    );
    let room = |kubelet| {
        let spec = verdict(json!({}), in_fleet(json!({ "kubelet": kubelet }))).spec.unwrap();
        let room = found.allocatable_with(200, &spec.gpu_worker_groups["a"].node);
        (room.cpu_millis, room.memory_bytes / MIB, room.storage_bytes / GIB, room.pods)
    };
    assert_eq!(room(json!({ "max_pods": 8 })), (3920, 14_162 + 11 * 50, 178, 8));
    assert_eq!(
        room(json!({ "kube_reserved": { "cpu": "500m", "memory": "1Gi" } })),
        (3500, 15_155 - 1024 - 100, 178, 58)
    );
    assert_eq!(room(json!({ "system_reserved": { "cpu": 1, "ephemeral-storage": "8Gi" } })), (2920, 14_162, 170, 58));
    let thresholds = json!({ "memory.available": "25%", "nodefs.available": "50Gi" });
    assert_eq!(room(json!({ "eviction_hard": thresholds })), (3920, 14_262 - 4096, 148, 58));
}
