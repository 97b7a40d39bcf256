//! An upgrade in the middle of things. Each story is played up to a moment, and there the state table is swapped for
//! what version 0.1.0 had stored at that moment. Never edit a file in `stored/`.

use serde_json::{Map, Value};
use spotfall_core::spec::parse;
use spotfall_engine::ports::{Expect, Item, Key};
use spotfall_engine::status::Phase;

use crate::prelude::*;
use crate::revisions::{documents, kept};
use crate::stored_format::assert_opens_whole;
use crate::whole_cluster::{created, empty_account, is_in};

/// At the cap, Spot has gone. The instances are detached, and their fallback nodes have just been asked for.
fn failing_over() -> Story {
    let mut story = Story::new(spec(4, main_group(json!({ "return_after": "5m" }))), &[PLENTY; 2]);
    story.scale(4).run(minutes(10));
    story.set_spot(0).run(seconds(2));
    story
}

/// Spot is back. One fallback node is being drained, and the next has its replacement under way.
fn moving() -> Story {
    let mut story = Story::new(spec(12, main_group(json!({ "return_after": "5m" }))), &[0; 2]);
    story.scale(8).run(minutes(10));
    story.set_spot(PLENTY).run_until(minutes(30), |world| world.cluster.nodes.values().any(|node| node.unschedulable));
    story
}

/// The cluster exists, and only some of its node groups do.
fn provisioning() -> Story {
    let mut story = empty_account(Behaviour::default());
    story.world().put_spec(created(4, json!({})));
    story.run_until(minutes(120), |world| !world.fleet.groups.is_empty());
    story
}

fn upgrade(story: &mut Story, stored: &str) {
    let items: Map<String, Value> = serde_json::from_str(stored).expect("JSON");
    let state = &mut story.world().state;
    let key = |item| Key { cluster: CLUSTER, item };
    let names: Vec<_> = state.list(key("")).map(|item| item.name.clone()).collect();
    names.iter().for_each(|name| state.delete(key(name), Expect::Anything).expect("deleted"));
    for (name, body) in &items {
        assert_opens_whole(&Item { name: name.clone(), revision: String::new(), body: body.clone().into() });
        state.put(key(name), body.clone(), Expect::Absent).expect("stored");
    }
}

#[test]
fn a_failover_goes_on_and_nothing_is_answered_or_bought_twice() {
    let mut story = failing_over();
    upgrade(&mut story, include_str!("stored/failover.json"));
    story.run(minutes(8));
    assert_eq!((story.ready(), story.nodes(), story.ever_launched()), (4, (0, 4), 8));
    assert_eq!(story.times_of(|decision| matches!(decision, Decision::Evacuate { .. })).len(), 4);
    assert_eq!(story.peak_gpus(), 4);
}

#[test]
fn a_move_goes_on_and_no_node_is_drained_twice() {
    let mut story = moving();
    upgrade(&mut story, include_str!("stored/move.json"));
    assert!(story.fewest_ready_during(minutes(60)) >= 6);
    assert_eq!((story.ready(), story.nodes(), story.ever_launched(), story.evictions()), (8, (8, 0), 16, 8));
    assert_eq!(story.times_of(|decision| matches!(decision, Decision::Drain { .. })).len(), 8);
    story.assert_at_rest();
}

#[test]
fn provisioning_goes_on_and_keeps_the_node_groups_that_it_had_begun() {
    let mut story = provisioning();
    let begun: Vec<_> = story.world().fleet.groups.keys().cloned().collect();
    upgrade(&mut story, include_str!("stored/provisioning.json"));
    assert!(!is_in(Phase::Ready)(&story.world()));
    story.run_until(minutes(120), is_in(Phase::Ready)).scale(1).run(minutes(10));
    assert_eq!(story.ready(), 1);
    let world = story.world();
    assert!(begun.iter().all(|name| world.fleet.groups.contains_key(name)));
    assert_eq!(world.fleet.groups.len(), world.inventory().pools.len());
}

#[test]
fn the_spec_in_force_is_the_first_revision_whatever_becomes_of_its_row() {
    for row in [Some(spec(2, json!({}))), Some(spec(2, json!({ "regoin": "x" }))), None] {
        let mut story = failing_over();
        upgrade(&mut story, include_str!("stored/failover.json"));
        let row = row.unwrap_or_else(|| story.world().specs[CLUSTER].clone());
        story.put_spec(row.clone()).run(seconds(30));
        let first = parse(&documents(&story)[0]).spec.expect("it can be applied");
        assert_eq!((first.gpu_policy_max_total.0, first.gpu_worker_groups["main"].return_after), (4, Some(minutes(5))));
        if parse(&row).spec.is_some() {
            assert_eq!(documents(&story).last(), Some(&row));
        } else {
            assert_eq!(Vec::from_iter(kept(&story).iter().map(|kept| kept.accepted_at)), [None]);
        }
    }
}
