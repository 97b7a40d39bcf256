//! Spotfall's policy: from a spec, what was observed and memory, to actions, reasons and the next wake-up.
//!
//! It is pure, and knows of EC2 only as `Capacity`. Growth is only ever judged against what was *observed*. A plan
//! that frees room therefore does not spend it: the next round does, once AWS shows that the room is there.
//!
//! `take_steps` is the whole of it, and docs/decisions.md explains the steps in the same order.
//!
//! Internal to Spotfall. Nothing here is a public interface, and any release may change it.

// The layers, from the bottom up. Each uses only those listed before it, which `tests/layers.rs` checks.
mod plan;

mod cluster;

pub mod backoff;
pub mod caps;

pub mod disruption;

pub mod spot;

pub mod scheduling;

mod context;

// The steps. Only `scale_out` calls another, `sharing`.
pub mod failover;
mod labels;
pub mod launches;
pub mod moves;
mod report;
pub mod scale_out;
pub mod sharing;
mod shrink;
mod spares;

mod memory;

#[cfg(test)]
mod fixture;

use spotfall_core::time::Timestamp;

use self::cluster::Cluster;
pub use self::cluster::{KnownControl, Observed};
use self::context::Context;
pub use self::context::LayerMemory;
pub use self::memory::{Memory, StepMemory};
pub use self::plan::{Forgone, GroupReport, GroupUsage, Plan};
use self::scheduling::Scheduler;

/// Returns the plan, and the memory that has to be stored before it is carried out.
pub fn plan(observed: Observed, mut memory: Memory, now: Timestamp) -> (Plan, Memory) {
    if let Some(firing) = observed.firing {
        memory.firing.clone_from(firing);
    }
    let news = cluster::update_controls(&mut memory.controls, observed, now);
    let cluster = &Cluster::new(observed, &memory.firing, &memory.controls, now);
    memory.steps.forget_what_is_gone(cluster);
    let mut cx = Context::new(cluster, memory.layers);
    cx.plan.decisions.extend(news);
    cluster.controls.ends().for_each(|end| cx.plan.wake.at(end));
    if observed.spec.lifecycle.is_hands_off() {
        cx.disruptions.stand_down(&mut cx.sizes, &mut cx.plan);
    } else {
        take_steps(&mut cx, &mut memory.steps);
    }
    cx.disruptions.note_cordons(&cx.plan);
    let (plan, layers) = cx.finish();
    (plan, Memory { layers, ..memory })
}

/// Only empties the nodes that have a notice, for when the rest cannot be observed or planned. `observed` need hold no
/// more than those nodes and their pods.
pub fn evacuate(observed: Observed, now: Timestamp) -> Plan {
    let cluster = &Cluster::new(observed, &Default::default(), &[], now);
    let mut cx = Context::new(cluster, LayerMemory::default());
    failover::evacuate(&mut cx);
    cx.finish().0
}

fn take_steps(cx: &mut Context, memory: &mut StepMemory) {
    failover::answer_notices(cx, &mut memory.failover);
    launches::review(cx, &mut memory.launches);
    cx.history.update(&cx.backoff);
    cx.recommendations.update();
    cx.sizes.note_new_groups();
    if launches::must_free_room_first(cx) {
        return launches::cancel(cx);
    }

    if let Some(view) = cx.cluster.kubernetes {
        cx.disruptions.review(view, &mut cx.sizes, &mut cx.plan);
        labels::label_new_nodes(cx);
        failover::remove_unusable_nodes(cx, &mut memory.failover);
        sharing::drain_excess(cx, &mut memory.sharing);

        let scheduler = &mut Scheduler::new(cx.cluster, view, &cx.sizes, &cx.disruptions, &mut memory.templates);
        let at_limit = scale_out::launch_nodes(cx, scheduler, view, &mut memory.scale_out);
        let for_pods = spares::ForPods::of(scheduler, &cx.sizes);
        moves::replace_nodes(cx, scheduler, &at_limit, &mut memory.moves);
        spares::keep(cx, scheduler, &for_pods, |group| at_limit.contains_key(group));
        shrink::remove_what_is_idle(cx, scheduler, |offering| memory.launches.open_since(offering));
        scheduler.narrow_alternatives(&mut cx.sizes);
        cx.savings.update(&cx.disruptions);
        report::on_groups(cx, &memory.failover.boot_seconds);
        failover::remember_sizes(cx, &mut memory.failover);
    } else {
        failover::without_kubernetes(cx, &mut memory.failover);
    }

    launches::request(cx, &mut memory.launches);
    launches::cancel(cx);
    cx.disruptions.advance_drains(&cx.sizes, &mut cx.plan);
}
