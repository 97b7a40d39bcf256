//! Times how long each node has been unusable or idle, and gives up on the unusable.

use super::draft::Draft;
use super::drains::DRAIN_TIMEOUT;
use super::survey::{BOOT_TIMEOUT, Machine, Stage, Survey};
use crate::memory::Drain;
use crate::reason::{DrainCause, Trouble};

pub(super) fn track(survey: &Survey, draft: &mut Draft) {
    for machine in survey.members() {
        let ready = machine.stage == Stage::Ready;
        if ready && machine.is_idle() {
            draft.memory.idle_since.entry(machine.id.clone()).or_insert(survey.now);
        } else {
            draft.memory.idle_since.remove(machine.id);
        }
        if !ready {
            let since = *draft.memory.unready_since.entry(machine.id.clone()).or_insert(survey.now);
            if !draft.is_draining(machine) && survey.now.since(since) >= BOOT_TIMEOUT {
                give_up_on(machine, draft);
            }
        } else if draft.memory.unready_since.remove(machine.id).is_some() {
            draft.pool_memory(&machine.pool).strikes = 0;
        }
    }
}

/// While Kubernetes does not answer, a node may be anything, so its clocks start again afterwards.
pub(super) fn lose_track(draft: &mut Draft) {
    draft.memory.idle_since.clear();
    draft.memory.unready_since.clear();
}

fn give_up_on(machine: &Machine, draft: &mut Draft) {
    // A crashed device plugin hides the GPUs from Kubernetes, not from the pods that have them.
    let still_working =
        machine.work().any(|pod| pod.ready) || machine.evictable().any(|pod| pod.protected_by.is_some());
    let under_way = |drain: &Drain| drain.cause == DrainCause::Unusable && draft.now.since(drain.since) < DRAIN_TIMEOUT;
    // Many nodes failing together points at the network, and they may all be running still.
    let one_at_a_time = machine.stage == Stage::Broken && draft.memory.drains.values().any(under_way);
    if still_working || one_at_a_time {
        return;
    }
    if machine.stage == Stage::Booting {
        draft.set_back(&machine.pool, Trouble::NodeNeverReady);
    }
    draft.start_drain(machine, DrainCause::Unusable);
}
