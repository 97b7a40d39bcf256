use crate::prelude::*;

fn of_types(types: &[&str], changes: serde_json::Value) -> Story {
    let mut group = json!({ "instance_types": types });
    merge(&mut group, changes);
    Story::new(spec(16, main_group(group)), &[PLENTY])
}

#[test]
fn two_half_empty_nodes_become_one() {
    for (consolidate, nodes) in [(true, 1), (false, 2)] {
        let mut story = of_types(&["g5.12xlarge"], json!({ "consolidate": consolidate }));
        story.scale(8).run(minutes(10)).scale(4);
        assert!(story.fewest_ready_during(minutes(30)) >= 2);
        assert_eq!((story.nodes(), story.ready(), story.ever_launched()), ((nodes, 0), 4, 2));
        story.assert_at_rest();
    }
}

#[test]
fn a_large_node_with_one_pod_left_is_swapped_for_a_small_one() {
    let mut story = of_types(&["g5.xlarge", "g5.12xlarge"], json!({}));
    let mut large = Workload::gpu(1);
    large.requirements.requests.gpus = 3;
    story.deploy("large", large).deploy(APP, restartable()).run(minutes(10));
    story.deploy("large", Workload::gpu(0)).run(minutes(20));
    assert_eq!((story.instances().len(), story.instances()[0].gpus.0, story.ready()), (1, 1, 1));
    story.assert_at_rest();
}

#[test]
fn pods_that_may_not_move_are_not_consolidated() {
    let job = Workload { work: Some(minutes(600)), ..Workload::gpu(8) };
    let protected = Workload { do_not_disrupt: true, ..Workload::gpu(8) };
    for workload in [job, protected] {
        let mut story = of_types(&["g5.12xlarge"], json!({}));
        story.deploy(APP, workload).run(minutes(10)).scale(4).run(minutes(60));
        assert_eq!((story.nodes(), story.evictions(), story.blockers().len()), ((2, 0), 0, 2));
    }
}
