//! When spares are On-Demand: after a notice, and with `spare_fallback`.

use serde_json::Value;
use spotfall_core::units::count;

use crate::prelude::*;
use crate::spares::{spares, with_spares};

fn with_a_spot_spare(mode: &str, changes: Value) -> Value {
    changed(in_mode(mode, 8, json!({ "spare_nodes": 1, "spare_fallback": false })), main_group(changes))
}

fn spares_after_notices(story: &Story) -> usize {
    story.times_of(|it| matches!(it, Decision::Launch { cause: LaunchCause::SpareAfterNotice, .. })).len()
}

#[test]
fn a_pool_that_goes_in_two_stages_finds_spares_ready_for_the_second() {
    for (mode, spare_fallback) in MODES.into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
        let mut story = Story::new(with_a_spot_spare(mode, json!({ "spare_fallback": spare_fallback })), &[PLENTY]);
        assert_eq!(story.scale(3).run(minutes(30)).nodes(), (4, 0));
        assert_eq!((story.set_spot(2).run(minutes(8)).nodes(), spares(&story)), ((2, 3), 2), "{mode}");
        assert!(spares_after_notices(&story) > 0);
        story.set_spot(0).run(seconds(150));
        let bound = count(story.world().cluster.pods.iter().filter(|life| life.instance.is_some()));
        assert_eq!((story.nodes().0, bound), (0, 3), "{mode}");
        assert_eq!(story.run(minutes(20)).nodes(), (0, 3 + u32::from(spare_fallback)), "{mode}");
    }
}

#[test]
fn spares_that_were_kept_after_a_notice_go_if_no_other_follows() {
    for (mode, spare_fallback) in MODES.into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
        let mut story = Story::new(with_a_spot_spare(mode, json!({ "spare_fallback": spare_fallback })), &[PLENTY]);
        story.scale(3).run(minutes(30)).set_spot(2).run(minutes(12));
        let kept = u32::from(spare_fallback);
        assert_eq!((story.nodes(), spares(&story)), ((2, 1 + kept), kept), "{mode}");
        assert_eq!(story.run(minutes(60)).ever_launched(), 7, "{mode}");
    }
}

#[test]
fn spares_after_a_notice_keep_inside_the_cap_and_are_only_for_groups_with_spares() {
    for mode in MODES {
        let mut story = Story::new(with_spares(mode, 4, 1), &[PLENTY]);
        story.scale(3).run(minutes(30)).set_spot(2).run(minutes(9));
        assert_eq!((story.nodes(), story.peak_gpus()), ((2, 2), 4), "{mode}");

        let mut story = Story::new(with_spares(mode, 8, 0), &[PLENTY]);
        story.scale(4).run(minutes(30)).set_spot(2).run(minutes(9));
        assert_eq!((story.nodes(), spares_after_notices(&story)), ((2, 2), 0), "{mode}");
    }
}

#[test]
fn without_spare_fallback_the_work_has_spot_first_and_the_spare_waits_for_more() {
    for mode in MODES {
        let mut story = Story::new(with_a_spot_spare(mode, json!({ "return_after": "5m" })), &[0]);
        assert_eq!((story.scale(2).run(minutes(30)).nodes(), story.ever_launched()), ((0, 2), 2), "{mode}");
        assert!(story.waits().iter().any(|wait| matches!(wait, WaitReason::NoCapacity { .. })), "{mode}");
        assert_eq!((story.set_spot(1).run(minutes(60)).nodes(), spares(&story)), ((1, 1), 0), "{mode}");
        assert_eq!((story.set_spot(PLENTY).run(minutes(60)).nodes(), spares(&story)), ((3, 0), 1), "{mode}");
        story.assert_at_rest();
    }
}

#[test]
fn without_spare_fallback_an_on_demand_floor_buys_no_spare() {
    for mode in MODES {
        for (falls_back, prepaid) in [(true, json!({})), (false, json!({ "g5.xlarge": 1 }))] {
            let spec = with_a_spot_spare(mode, json!({ "on_demand_floor": 1, "on_demand_fallback": falls_back }));
            let mut story = Story::new(changed(spec, json!({ "prepaid_nodes": prepaid })), &[0]);
            assert_eq!(story.run(minutes(60)).ever_launched(), 0, "{mode}, with prepaid nodes {prepaid}");
        }
    }
}

#[test]
fn without_spare_fallback_status_says_that_spot_does_not_pay() {
    let dear = Behaviour { spot_price_ratio: 1.0, ..Behaviour::default() };
    let mut story = Story::with(with_a_spot_spare("fleet", json!({})), &[PLENTY], dear, 1);
    assert_eq!(story.scale(1).run(minutes(30)).nodes(), (0, 1));
    assert_eq!(story.waits().into_iter().filter(|wait| *wait == WaitReason::NoSpotForSpare).count(), 1);
}
