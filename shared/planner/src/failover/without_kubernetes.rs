//! Fails over from what AWS alone shows: nothing is removed, and each lost node is replaced by one like it.

use std::collections::BTreeMap;
use std::time::Duration;

use spotfall_core::offering::Offering;
use spotfall_core::pool::Shape;
use spotfall_core::reason::{LaunchCause, Subject, WaitReason};
use spotfall_core::time::minutes;

use super::Memory;
use crate::cluster::{BOOT_TIMEOUT, Cluster};
use crate::context::Context;
use crate::scheduling::{Headroom, Score};

/// A node may have had work during an outage, so its idle time starts again afterwards. If a listing that fails now and
/// then did that too, an idle node would bill for ever.
const OUTAGE: Duration = minutes(2);
/// What an unusable node has left after an outage, at least, since its kubelet could not report. With all of its time
/// again, outages that recur would keep a dead one billing.
const TIME_TO_REPORT: Duration = minutes(5);

pub(crate) fn remember_sizes(cx: &Context, memory: &mut Memory) {
    for group in cx.cluster.groups.keys() {
        let sizes = by_shape(cx.cluster, group, |offering| cx.sizes.after_moves(offering));
        memory.last_known.insert(group.clone(), sizes.into_iter().collect());
    }
}

pub(crate) fn without_kubernetes(cx: &mut Context, memory: &mut Memory) {
    cx.plan.wait(Subject::Cluster, WaitReason::KubernetesUnknown);
    cx.disruptions.call_off_idle_drains(&mut cx.sizes, &mut cx.plan);
    if cx.disruptions.note_no_answer() >= OUTAGE {
        cx.disruptions.forget_what_is_idle();
        let earliest = cx.cluster.now - (BOOT_TIMEOUT - TIME_TO_REPORT);
        memory.unready_since.values_mut().for_each(|since| *since = earliest.max(*since));
    }
    for group in cx.cluster.groups.keys() {
        let requested = || by_shape(cx.cluster, group, |offering| offering.status.requested()).into_iter().collect();
        let known = memory.last_known.entry(group.clone()).or_insert_with(requested);
        restore(cx, group, known);
    }
    for group in cx.cluster.groups.keys() {
        let missing = cx.sizes.short_of_minimum(group);
        launch(cx, group, |_| true, missing, LaunchCause::MinimumSize);
    }
}

fn restore(cx: &mut Context, group: &str, known: &[(Shape, u32)]) {
    let present = by_shape(cx.cluster, group, |offering| cx.sizes.staying(offering));
    // Bounded by the total, since a fallback offering may be of another shape.
    let mut missing = known.iter().map(|(_, nodes)| nodes).sum::<u32>().saturating_sub(present.values().sum());
    for &(shape, nodes) in known {
        let lost = nodes.saturating_sub(present.get(&shape).copied().unwrap_or(0)).min(missing);
        let has_own_fallback = cx.cluster.offerings_of(group).any(|each| each.is_fallback() && each.shape == shape);
        let is_alike = |offering: &Offering| {
            offering.shape == shape
                || (!has_own_fallback && offering.is_fallback() && offering.shape.gpus == shape.gpus)
        };
        launch(cx, group, is_alike, lost, LaunchCause::LastKnownSize);
        missing -= lost;
    }
}

fn by_shape(cluster: &Cluster, group: &str, nodes: impl Fn(&Offering) -> u32) -> BTreeMap<Shape, u32> {
    let mut sizes = BTreeMap::new();
    for offering in cluster.offerings_of(group).filter(|offering| nodes(offering) > 0) {
        *sizes.entry(offering.shape).or_default() += nodes(offering);
    }
    sizes
}

fn launch(cx: &mut Context, group: &str, suits: impl Fn(&Offering) -> bool, nodes: u32, cause: LaunchCause) {
    let offerings: Vec<_> = cx.cluster.offerings_of(group).filter(|each| !each.is_retired() && suits(each)).collect();
    for _ in 0..nodes {
        match cx.chooser().choose(&offerings, Headroom::Now, |_| Score::ANY) {
            Ok(choice) => cx.sizes.launch(choice, cause),
            Err(reason) => return cx.plan.wait(Subject::Group { name: group.to_owned() }, reason),
        }
    }
}
