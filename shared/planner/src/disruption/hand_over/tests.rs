use spotfall_core::kubernetes::{Deletion, Deployment, Deployments, DisruptionBudget, Placement, Released};
use spotfall_core::spec::Lifecycle;

use crate::fixture::prelude::*;

/// One replica on a fallback node, whose Spot replacement node is Ready and proven.
fn returning() -> Case {
    let mut case = Case::new(json!({ "hand_over": true, "return_after": "10s" }));
    case.busy_node(ON_DEMAND_A);
    case.view.pods[0].deployment = Some("app".to_owned());
    let (namespace, name) = ("default".to_owned(), "app".to_owned());
    let all = vec![Deployment { namespace, name, replicas: 1, max_surge: 1, is_rolling_out: false }];
    case.view.deployments = Some(Deployments { all, quotas: Vec::new() });
    case.node(SPOT_A);
    case
}

fn deployment(case: &mut Case) -> &mut Deployment {
    &mut case.view.deployments.as_mut().unwrap().all[0]
}

/// The pod has just been released.
fn released() -> Case {
    let mut case = returning();
    case.plan();
    assert_eq!(case.plan_after(seconds(10)).drains().len(), 1);
    (case.view.nodes[0].unschedulable, case.view.nodes[0].cordoned_by_us) = (true, true);
    let plan = case.plan();
    assert_eq!((plan.hand_overs(), plan.evictions()), ((1, 0), 0));
    case.view.pods[0].released = Some(Released { at: case.now, ready_replicas: 1 });
    case
}

fn start_replacement(case: &mut Case) {
    let pod = case.pending_pod();
    (pod.deployment, pod.placement) = (Some("app".to_owned()), Placement::Bound("i-1".to_owned()));
}

#[test]
fn an_only_replica_is_evicted_once_its_replacement_is_ready_and_no_node_is_bought_meanwhile() {
    let mut case = released();
    start_replacement(&mut case);
    assert_eq!(case.plan_after(minutes(9)).actions, []);
    case.view.pods[1].ready = true;
    assert_eq!(case.plan().evictions(), 1);
}

#[test]
fn a_release_that_may_still_land_counts_against_the_surge() {
    for (wait, expected) in [(30, "default/app-0"), (31, "default/other")] {
        let mut case = released();
        case.view.pods[0].released = None;
        let mut other = case.view.pods[0].clone();
        (other.name, other.uid) = ("other".to_owned(), "other".to_owned());
        case.view.pods.insert(0, other);
        deployment(&mut case).replicas = 2;
        let released = case.plan_after(seconds(wait)).decisions.into_iter().filter_map(|decision| match decision {
            Decision::HandOver { pod, .. } => Some(pod),
            _ => None,
        });
        assert_eq!(Vec::from_iter(released), [expected]);
    }
}

#[test]
fn a_spent_budget_keeps_no_hand_over_from_starting() {
    let mut case = returning();
    case.view.budgets.push(DisruptionBudget { namespace: "default".to_owned(), ..DisruptionBudget::default() });
    case.plan();
    assert_eq!(case.plan_after(seconds(10)).drains().len(), 1);
}

#[test]
fn an_only_replica_that_cannot_run_twice_stays_and_says_why() {
    let mut case = returning();
    deployment(&mut case).max_surge = 0;
    assert_eq!(
        case.plan().blockers(),
        [Blocker::NoHandOver { pod: "default/app-0".to_owned(), why: NoHandOver::NoSurge }]
    );
    case.view.deployments = None;
    assert_eq!(case.plan().blockers(), [Blocker::DeploymentsUnknown]);
}

#[test]
fn a_pause_a_rollout_and_a_replacement_that_is_never_made_each_give_the_pod_back() {
    let changes: [fn(&mut Case); 3] = [
        |case| case.spec.lifecycle = Lifecycle::Paused,
        |case| deployment(case).is_rolling_out = true,
        |case| case.now = case.now + minutes(1),
    ];
    for change in changes {
        let mut case = released();
        change(&mut case);
        let plan = case.plan();
        assert_eq!((plan.hand_overs(), plan.evictions()), ((0, 1), 0));
        assert!(case.memory.layers.disruption.holds_anything());
    }
}

#[test]
fn a_replacement_that_never_turns_ready_is_given_up_and_not_tried_again_soon() {
    let mut case = released();
    start_replacement(&mut case);
    case.plan();
    let plan = case.plan_after(minutes(10));
    assert_eq!((plan.hand_overs(), plan.evictions()), ((0, 1), 0));
    case.view.pods.truncate(1);
    case.view.pods[0].released = None;
    assert!(matches!(case.plan_after(minutes(59)).blockers()[..], [Blocker::HandOverFailed { .. }]));
}

#[test]
fn on_a_notice_a_pod_serves_until_its_grace_period_needs_the_rest() {
    let mut case = returning();
    case.view.pods[0].grace = seconds(30);
    case.notice(&"i-0".into());
    let plan = case.plan();
    assert_eq!((plan.hand_overs(), plan.evictions()), ((1, 0), 0));
    case.view.pods[0].released = Some(Released { at: case.now, ready_replicas: 1 });
    assert_eq!([79, 1].map(|wait| case.plan_after(seconds(wait)).evictions()), [0, 1]);
}

#[test]
fn a_ready_replacement_forgives_no_failure_while_the_eviction_is_refused() {
    let mut case = released();
    start_replacement(&mut case);
    case.plan();
    case.plan_after(minutes(10));
    let mut again = released();
    again.memory.layers.disruption.failed_hand_overs = case.memory.layers.disruption.failed_hand_overs;
    start_replacement(&mut again);
    again.view.pods[1].ready = true;
    assert_eq!(again.plan().evictions(), 1);
    assert_eq!(again.memory.layers.disruption.failed_hand_overs.len(), 1);
    again.view.pods[0].deletion = Some(Deletion { requested_at: again.now, grace_ends_at: again.now });
    again.plan();
    assert!(again.memory.layers.disruption.failed_hand_overs.is_empty());
}
