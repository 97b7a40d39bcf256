//! Times how long each node has been unusable or idle, and gives up on the unusable.

use std::time::Duration;

use super::draft::Draft;
use super::drains::DRAIN_TIMEOUT;
use super::survey::{BOOT_TIMEOUT, Machine, Stage, Survey};
use crate::kubernetes::Owner;
use crate::memory::{Drain, FailedBoots};
use crate::reason::{Decision, DrainCause, Trouble, WaitReason};
use crate::time::{Timestamp, minutes};

/// One round of nodes that never come up may be bad luck. The next is not.
const ROUNDS_BEFORE_HALT: u32 = 2;
const HALT: Duration = minutes(30);
const MAX_DOUBLINGS: u32 = 4;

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
            draft.group_memory(machine.group_name()).failed_boots = None;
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
    let still_working = machine.work().any(|pod| pod.ready)
        || machine.evictable().any(|pod| pod.protected_by.is_some() || (pod.ready && pod.owner == Owner::Nobody));
    let under_way = |drain: &Drain| drain.cause == DrainCause::Unusable && draft.now.since(drain.since) < DRAIN_TIMEOUT;
    // Many nodes failing together points at the network, and they may all be running still.
    let one_at_a_time = machine.stage == Stage::Broken && draft.memory.drains.values().any(under_way);
    if still_working || one_at_a_time || machine.pool.updating {
        return;
    }
    if machine.stage == Stage::Booting {
        draft.set_back(&machine.pool, Trouble::NodeNeverReady);
        count_failed_boot(machine.group_name(), draft);
    }
    draft.start_drain(machine, DrainCause::Unusable);
}

fn count_failed_boot(group: &str, draft: &mut Draft) {
    let now = draft.now;
    let failed = &mut draft.group_memory(group).failed_boots;
    // A node that was launched before the last one was given up on belongs to the same round.
    if failed.is_some_and(|failed| now.since(failed.last_at) < BOOT_TIMEOUT) {
        return;
    }
    let failed = *failed.insert(FailedBoots { rounds: failed.map_or(0, |failed| failed.rounds) + 1, last_at: now });
    draft.decisions.extend(halted_until(failed).map(|until| Decision::Halt { group: group.to_owned(), until }));
}

fn halted_until(failed: FailedBoots) -> Option<Timestamp> {
    Some(failed.last_at + HALT * (1 << failed.rounds.checked_sub(ROUNDS_BEFORE_HALT)?.min(MAX_DOUBLINGS)))
}

/// Why the group may not launch, if its new nodes keep failing. After a halt, it tries one node at a time.
pub(super) fn halt(survey: &Survey, draft: &Draft, group: &str) -> Option<WaitReason> {
    let until = halted_until(draft.memory.groups.get(group)?.failed_boots?)?;
    if survey.now < until {
        return Some(WaitReason::Halted { group: group.to_owned(), until });
    }
    let staying: u32 = survey.pools_of(group).map(|view| draft.staying(view)).sum();
    (staying > draft.ready(survey, group)).then(|| WaitReason::TrialNode { group: group.to_owned() })
}
