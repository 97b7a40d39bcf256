use crate::prelude::*;

fn bound_to(effect: serde_json::Value, spot: u32) -> Story {
    let story = Story::new(spec(8, json!({ "alarms": { "bound": effect } })), &[spot]);
    story.world().alarms.insert("bound".to_owned(), false);
    story
}

fn set_firing(story: &mut Story, firing: bool) -> &mut Story {
    story.world().alarms.insert("bound".to_owned(), firing);
    story
}

#[test]
fn nodes_are_kept_warm_for_as_long_as_an_alarm_fires() {
    let mut story = bound_to(json!({ "keep_warm": { "main": 3 } }), PLENTY);
    assert_eq!(story.run(minutes(5)).nodes(), (0, 0));
    assert_eq!(set_firing(&mut story, true).run(minutes(1)).nodes(), (3, 0));
    assert_eq!((story.run(minutes(60)).nodes(), story.ever_launched()), ((3, 0), 3));
    assert_eq!(set_firing(&mut story, false).run(minutes(2)).nodes(), (0, 0));
}

#[test]
fn a_budget_alarm_stops_on_demand_growth_and_takes_nothing_away() {
    let mut story = bound_to(json!({ "stop_on_demand_growth": true }), 0);
    story.scale(1).run(minutes(10));
    assert_eq!(set_firing(&mut story, true).scale(3).run(minutes(9)).nodes(), (0, 1));
    assert!(story.waits().contains(&WaitReason::OnDemandStopped { alarm: "bound".to_owned() }));
    assert_eq!(story.set_spot(1).run(minutes(5)).nodes(), (1, 1));
    assert_eq!(set_firing(&mut story, false).run(minutes(5)).nodes(), (1, 2));
}

#[test]
fn while_cloudwatch_does_not_answer_an_alarm_is_as_it_last_was() {
    let mut story = bound_to(json!({ "keep_warm": { "main": 1 } }), PLENTY);
    set_firing(&mut story, true).run(minutes(5));
    story.intercept(
        |call, _| if call.operation == "DescribeAlarms" { Fate::Fail(FaultKind::Unknown) } else { Fate::Succeed },
    );
    assert_eq!(story.run(minutes(30)).nodes(), (1, 0));
}

#[test]
fn an_alarm_that_does_not_exist_is_reported() {
    let mut story =
        Story::new(spec(8, json!({ "alarms": { "misspelt": { "stop_on_demand_growth": true } } })), &[PLENTY]);
    let failures = story.run(minutes(1)).world().status().capacity.unwrap_or_default().failures;
    assert_eq!(failures, ["alarms.misspelt: CloudWatch has no alarm of this name"]);
}
