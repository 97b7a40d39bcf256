//! Seeded storms of faults. The world's audit holds throughout, and once the faults end Spotfall must converge and fall silent.

use crate::prelude::*;

const CAP: u32 = 12;

fn storm(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let behaviour = Behaviour {
        launch_delay: seconds(random.u64(0..20)),
        refusal_delay: seconds(random.u64(1..90)),
        launch_retry: seconds(random.u64(5..60)),
        terminating_wait: seconds(random.u64(0..2) * 120),
        detach_works: random.u8(..4) > 0,
        protection_works: random.u8(..4) > 0,
        ..Behaviour::default()
    };
    let big = json!({ "instance_types": ["g5.12xlarge"], "max_size": 2, "return_after": "5m" });
    let groups = json!({ "main": { "min_size": random.u32(..2), "return_after": "5m" }, "big": big });
    let changes =
        json!({ "gpu_policy_max_per_group": 8, "gpu_policy_surge": random.u32(..2) * 4, "gpu_worker_groups": groups });
    let mut story = Story::with(spec(CAP, changes), &[3, 3], behaviour, seed);

    let mut dice = random.fork();
    story.intercept(move |call, _| match dice.u8(..100) {
        0 => Fate::Fail(FaultKind::Throttled),
        1 => Fate::Fail(FaultKind::Unknown),
        2 if call.writes => Fate::LandUnseen,
        3 if call.writes => Fate::LandAndDie,
        _ => Fate::Succeed,
    });
    for _ in 0..25 {
        match random.u8(..5) {
            0 => {
                story.deploy("main", Workload { max_unavailable: Some(2), ..in_group("main", random.u32(..12)) });
            }
            1 => {
                story.deploy("big", Workload { one_at_a_time: true, ..in_group("big", random.u32(..10)) });
            }
            2 | 3 => story.world().fleet.set_spot(ZONES[random.usize(..2)], random.u32(..3) * 2),
            _ => {
                let mut world = story.world();
                (world.event_copies, world.event_delay) = (random.u32(..3), seconds(random.u64(..60)));
                world.fleet.behaviour.on_demand_available = random.u8(..4) > 0;
            }
        }
        let end = story.now() + seconds(random.u64(10..400));
        let unsafe_plan = story.0.run_watching(end, |world| {
            world
                .status()
                .capacity
                .is_some_and(|capacity| capacity.failures.iter().any(|failure| failure.contains("safety check")))
        });
        assert!(!unsafe_plan, "seed {seed}: the checker refused a plan");
    }

    story.world().interceptor = None;
    story.world().fleet.behaviour.on_demand_available = true;
    story.deploy("main", in_group("main", 3));
    story.deploy("big", in_group("big", 0));
    story.run(minutes(3)).set_spot(PLENTY).run(minutes(60));
    assert_eq!(story.world().record.violations, [""; 0], "seed {seed}");
    let ready = story.world().cluster.ready_replicas("main");
    assert_eq!((ready, story.nodes()), (3, (3, 0)), "seed {seed}");
    story.assert_at_rest();
}

/// `SPOTFALL_STORMS` sets how many.
#[test]
fn storms_of_faults_break_no_promise_and_end_in_rest() {
    let storms = std::env::var("SPOTFALL_STORMS").map_or(30, |count| count.parse().unwrap());
    (0..storms).for_each(storm);
}
