//! Gives up on nodes that never became usable, or have stopped being so.

use spotfall_core::reason::DisruptionReason::Unusable;
use spotfall_core::reason::WaitReason;
use spotfall_core::time::Timestamp;

use super::Memory;
use crate::cluster::{BOOT_TIMEOUT, ManagedNode, NodeState};
use crate::context::Context;
use crate::disruption::{LONGEST_DEAD, Urgency, is_left_to_eks};

pub(crate) fn remove_unusable_nodes(cx: &mut Context, memory: &mut Memory) {
    let now = cx.cluster.now;
    for node in cx.cluster.members() {
        if node.is_ready() {
            if let Some(since) = memory.unready_since.remove(node.id) {
                cx.backoff.note_usable_node(node.offering);
                let booted_at = usable_since(node).filter(|_| node.object.is_some_and(|it| it.created_at > since));
                memory.boot_seconds.extend(booted_at.map(|at| (node.group().to_owned(), at.since(since).as_secs())));
            }
            continue;
        }
        let unusable_for = now.since(*memory.unready_since.entry(node.id.clone()).or_insert(now));
        let patience = if is_left_to_eks(node) { LONGEST_DEAD } else { BOOT_TIMEOUT };
        let is_due = unusable_for >= patience || (node.is_silent() && cx.cluster.controls.asks_to_replace(node));
        if !is_due || cx.disruptions.is_draining(node) || cx.disruptions.is_to_be_repaired(node) {
            continue;
        }
        // A silent node may only be cut off, with its protected pods still at work.
        let urgency = if node.is_silent() && unusable_for >= LONGEST_DEAD { Urgency::Now } else { Urgency::CanWait };
        match cx.disruptions.allow(node, Unusable, urgency) {
            Ok(permit) => {
                if node.state == NodeState::Booting {
                    cx.plan.decisions.extend(cx.backoff.note_failed_boot(node));
                }
                cx.drain(permit);
            }
            Err(blocker) => cx.plan.wait(node.subject(), WaitReason::CannotMove { wanted: Unusable, blocker }),
        }
    }
}

/// GPUs show after a node turns Ready, and Kubernetes keeps no time for that. A pod that waited for them binds at once.
fn usable_since(node: &ManagedNode) -> Option<Timestamp> {
    node.object?.ready_since.max(node.work().filter_map(|pod| pod.bound_at).min())
}
