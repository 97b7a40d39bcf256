//! Empties nodes that AWS is about to take back. `lowering` frees their slots, and `growth` replaces them.

use super::draft::Draft;
use super::drains::{EVICTION_RETRY, drain_action};
use super::survey::Survey;
use crate::action::Action;
use crate::memory::SlotRelease;
use crate::reason::{Decision, Trouble};
use crate::snapshot::Fate;

pub(super) fn evacuate(survey: &Survey, draft: &mut Draft) {
    for machine in &survey.machines {
        let Some(notice) = machine.notice else { continue };
        if !draft.memory.noticed.contains_key(machine.id) {
            draft.memory.noticed.insert(machine.id.clone(), SlotRelease::default());
            draft.set_back(&machine.pool, Trouble::Reclaimed);
            draft.decisions.push(Decision::Evacuate {
                instance: machine.id.clone(),
                pool: machine.pool.pool.reference(),
                deadline: notice.deadline,
            });
        }
        if let Some(action) = machine.node.and_then(|node| drain_action(machine, node, true)) {
            draft.actions.push(action);
            draft.wake_in(EVICTION_RETRY);
        }
    }
    settle_overdue(survey, draft);
}

fn settle_overdue(survey: &Survey, draft: &mut Draft) {
    for (id, notice) in &survey.snapshot.notices {
        let Some(&fate) = survey.snapshot.overdue.get(id) else { continue };
        // A lifecycle hook can keep a dead instance listed for half an hour. Its notice keeps it off the caps.
        let listed = survey
            .snapshot
            .scaling_groups
            .get(&notice.pool)
            .is_some_and(|scaling| scaling.instances.iter().any(|instance| instance.id == *id));
        if fate == Fate::Alive {
            draft.actions.push(Action::Reap { instance: id.clone() });
            draft.decisions.push(Decision::Reap { instance: id.clone() });
        } else if !listed {
            draft.actions.push(Action::ForgetNotice { instance: id.clone() });
        }
    }
}
