use crate::fixture::prelude::*;

#[test]
fn a_spare_is_bought_away_from_the_work_and_then_kept() {
    let mut case = Case::new(json!({ "spare_nodes": 1 }));
    case.busy_node(SPOT_A);
    assert_eq!(case.plan().launches(), [(SPOT_B, 1, LaunchCause::Spare)]);
    case.node(SPOT_B);
    case.plan();
    let plan = case.plan_after(minutes(30));
    assert_eq!((plan.launches(), plan.drains(), plan.reports["main"].spares), (vec![], vec![], 1));
}

#[test]
fn a_spare_that_a_pod_takes_is_made_up_unless_the_group_is_full() {
    for (max_size, launches) in [(2, 1), (1, 0)] {
        let mut case = Case::new(json!({ "spare_nodes": 1, "max_size": max_size }));
        case.node(SPOT_A);
        case.pending_pod();
        assert_eq!(case.plan().launches().len(), launches);
    }
}

#[test]
fn an_on_demand_spare_stays_until_one_on_spot_is_ready() {
    let mut case = Case::new(json!({ "spare_nodes": 1 }));
    let on_demand = case.node(ON_DEMAND_A);
    assert_eq!(case.plan().launches(), [(SPOT_A, 1, LaunchCause::Spare)]);
    case.status[SPOT_A].launching = 1;
    assert_eq!(case.plan_after(minutes(6)).drains(), []);
    case.status[SPOT_A].launching = 0;
    case.node(SPOT_A);
    assert_eq!(case.plan().drains(), [(on_demand, DisruptionReason::Idle)]);
}

#[test]
fn a_spare_beside_the_work_stays_until_one_in_another_zone_is_ready() {
    let mut case = Case::new(json!({ "spare_nodes": 1 }));
    case.busy_node(SPOT_A);
    let beside = case.node(SPOT_A);
    assert_eq!(case.plan().launches(), [(SPOT_B, 1, LaunchCause::Spare)]);
    case.status[SPOT_B].launching = 1;
    assert_eq!(case.plan_after(minutes(6)).drains(), []);
    case.status[SPOT_B].launching = 0;
    case.node(SPOT_B);
    assert_eq!(case.plan().drains(), [(beside, DisruptionReason::Idle)]);
}

#[test]
fn a_spare_beside_the_work_stays_if_the_group_is_full_or_every_zone_has_work() {
    for (max_size, busy) in [(2, vec![SPOT_A]), (8, vec![SPOT_A, SPOT_A, SPOT_B])] {
        let mut case = Case::new(json!({ "spare_nodes": 1, "max_size": max_size }));
        busy.into_iter().for_each(|offering| _ = case.busy_node(offering));
        case.node(SPOT_A);
        assert_eq!(case.plan().launches(), []);
        let plan = case.plan_after(minutes(60));
        assert_eq!((plan.launches(), plan.drains()), (vec![], vec![]));
    }
}

#[test]
fn an_expired_spare_goes_first_where_the_group_has_no_room_for_another() {
    let mut case = Case::new(json!({ "spare_nodes": 1, "max_size": 1, "expire_after": "2h" }));
    let spare = case.node(SPOT_A);
    case.plan();
    assert_eq!(case.plan_after(minutes(59)).drains(), []);
    assert_eq!(case.plan_after(minutes(1)).drains(), [(spare, DisruptionReason::Idle)]);
}

#[test]
fn each_notice_calls_for_a_spare_while_its_pool_has_that_much_work_left() {
    for (lost, left, spares) in [(1, 4, 1), (2, 4, 2), (3, 4, 3), (3, 2, 2), (3, 0, 1)] {
        let mut case = Case::new(json!({ "spare_nodes": 1, "max_size": 16 }));
        (0..left).for_each(|_| _ = case.busy_node(SPOT_A));
        (0..4).for_each(|_| _ = case.node(SPOT_B));
        for _ in 0..lost {
            let id = case.node(SPOT_A);
            case.notice(&id);
        }
        assert_eq!(case.plan().reports["main"].spares, spares, "{lost} lost and {left} left");
        assert_eq!(case.plan_after(minutes(9)).reports["main"].spares, spares);
        assert_eq!(case.plan_after(minutes(1)).reports["main"].spares, 1);
    }
}

#[test]
fn a_fallback_spare_is_not_given_up_for_spot_that_is_only_asked_for() {
    let mut case = Case::new(json!({ "spare_nodes": 1, "spare_fallback": false }));
    case.busy_node(SPOT_A);
    let (on_demand, lost) = (case.node(ON_DEMAND_A), case.node(SPOT_A));
    case.notice(&lost);
    case.status[SPOT_B].launching = 1;
    case.plan();
    assert_eq!(case.plan_after(minutes(6)).drains(), []);
    case.status[SPOT_B].launching = 0;
    case.node(SPOT_B);
    assert_eq!(case.plan().drains(), [(on_demand, DisruptionReason::Idle)]);
}

#[test]
fn an_expired_spare_does_not_keep_its_fallback_replacement_from_counting() {
    let mut case = Case::new(json!({ "spare_nodes": 1, "spare_fallback": false, "expire_after": "1h" }));
    case.busy_node(SPOT_A);
    let (_expired, lost) = (case.node(SPOT_B), case.node(SPOT_A));
    case.notice(&lost);
    case.status[ON_DEMAND_A].launching = 1;
    assert_eq!(case.plan().launches(), [(SPOT_B, 1, LaunchCause::Spare)], "only the usual swap for Spot");
}
