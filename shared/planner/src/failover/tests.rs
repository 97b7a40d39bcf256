use crate::fixture::prelude::*;

#[test]
fn a_notice_evicts_even_a_protected_pod_and_replaces_its_node_from_another_offering() {
    let mut case = Case::new(json!({}));
    let node = case.busy_node(SPOT_A);
    case.view.pods[0].protected_by = Some("an annotation");
    case.notice(&node);
    let plan = case.plan();
    assert_eq!(plan.evictions(), 1);
    assert_eq!(plan.launches(), [(SPOT_B, 1, LaunchCause::DisplacedPods)]);
    assert!(matches!(plan.decisions[..], [Decision::Evacuate { .. }]));
    assert_eq!(case.plan().decisions, [], "a notice is recorded once");
}

#[test]
fn an_instance_that_never_joins_is_given_up_after_fifteen_minutes() {
    let mut case = Case::new(json!({}));
    let instance = case.instance(SPOT_A);
    case.plan();
    assert_eq!(case.plan_after(minutes(14)).drains(), []);
    let plan = case.plan_after(minutes(1));
    assert_eq!(plan.actions, [Action::Terminate { offering: SPOT_A, instance, reason: DisruptionReason::Unusable }]);
}

#[test]
fn silent_nodes_go_one_at_a_time_and_one_whose_pod_is_ready_stays() {
    let mut case = Case::new(json!({}));
    let [_, first, _] = [case.busy_node(SPOT_A), case.node(SPOT_A), case.node(SPOT_A)];
    case.view.nodes.iter_mut().for_each(|node| node.ready = false);
    case.plan();
    assert_eq!(case.plan_after(minutes(15)).drains(), [(first, DisruptionReason::Unusable)]);
}

#[test]
fn without_kubernetes_a_lost_node_is_replaced_and_an_idle_one_is_kept() {
    let mut case = Case::new(json!({}));
    let [lost, _] = [case.busy_node(SPOT_A), case.node(SPOT_B)];
    case.plan();
    case.kubernetes_answers = false;
    case.notice(&lost);
    let plan = case.plan_after(minutes(30));
    assert_eq!(plan.launches(), [(SPOT_B, 1, LaunchCause::LastKnownSize)]);
    assert_eq!(plan.drains(), []);
}

#[test]
fn outages_of_kubernetes_do_not_keep_an_instance_that_never_joins() {
    let mut case = Case::new(json!({}));
    let id = case.instance(SPOT_A);
    case.plan();
    for _ in 0..3 {
        case.kubernetes_answers = false;
        case.plan_after(minutes(1));
        case.plan_after(minutes(10));
        case.kubernetes_answers = true;
        assert_eq!(case.plan_after(minutes(1)).drains(), []);
    }
    assert_eq!(case.plan_after(seconds(239)).drains(), [], "its kubelet has five minutes to report");
    assert_eq!(case.plan_after(seconds(1)).drains(), [(id, DisruptionReason::Unusable)]);
}

#[test]
fn an_outage_of_kubernetes_restarts_the_timer_of_an_idle_node_and_a_failed_listing_does_not() {
    for (unanswered, ended) in [(seconds(0), 1), (seconds(119), 1), (minutes(2), 0)] {
        let mut case = Case::new(json!({ "scale_down_after": "15m" }));
        case.node(SPOT_B);
        case.plan();
        for _ in 0..2 {
            case.kubernetes_answers = false;
            case.plan_after(minutes(1));
            case.plan_after(unanswered);
            case.kubernetes_answers = true;
            case.plan_after(minutes(3) - unanswered);
        }
        assert_eq!(case.plan_after(minutes(7)).drains().len(), ended, "{unanswered:?}");
    }
}
