//! A spec that is in force, and that this release would refuse if it were new.

use spotfall_engine::ports::{Expect, Key};
use spotfall_engine::status::SpecState;

use crate::prelude::*;

#[test]
fn it_keeps_scaling_and_failing_over_and_can_be_paused_and_resumed() {
    let mut story = Story::new(spec(4, json!({})), &[PLENTY]);
    let key = Key { cluster: CLUSTER, item: "accepted" };
    let mut accepted = story.world().state.list(key).next().unwrap().body.as_ref().clone();
    accepted["spec"]["gpu_worker_groups"]["main"]["gang_timeout"] = "1m".into();
    story.world().state.put(key, accepted, Expect::Anything).unwrap();
    let row = |lifecycle: &str| {
        spec(4, json!({ "lifecycle": lifecycle, "gpu_worker_groups": { "main": { "gang_timeout": "1m" } } }))
    };

    for (lifecycle, replicas, ready) in [("active", 1, 1), ("paused", 2, 1), ("active", 2, 2)] {
        story.world().put_spec(row(lifecycle));
        story.run(minutes(1)).scale(replicas).run(minutes(12));
        let verdict = story.world().status().spec.unwrap();
        assert_eq!((verdict.state, story.ready()), (SpecState::Accepted, ready), "{lifecycle}");
        assert!(verdict.warnings.iter().any(|warning| warning.path == "gpu_worker_groups.main.gang_timeout"));
    }
    story.set_spot(0).run(minutes(12));
    assert_eq!((story.ready(), story.nodes()), (2, (0, 2)));
}
