//! A model of kube-scheduler: by priority and then by age, onto the emptiest node that passes. It leaves out pod
//! affinity and preemption.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use spotfall_core::kubernetes::{Node, Placement, Pod, PodTerm};
use spotfall_core::names::ZONE_LABEL;
use spotfall_core::time::Timestamp;

use super::gpus::Slice;
use super::matching::{Room, admits, is_counted_by, selects, tolerates_cordon};
use super::{Cluster, PodLife};

pub(super) fn schedule(cluster: &mut Cluster, now: Timestamp) {
    if cluster.pods.iter().all(|life| life.instance.is_some()) {
        return;
    }
    let mut free = BTreeMap::new();
    for (id, node) in cluster.nodes.iter().filter(|(_, node)| node.ready) {
        free.insert(id, cluster.room_on(node, cluster.published(id)));
    }
    for life in &cluster.pods {
        if let Some(room) = life.instance.as_ref().and_then(|id| free.get_mut(id)) {
            room.give_to(&life.pod);
        }
    }
    // Where one replica found no node, so will the next.
    let mut refused = BTreeSet::new();
    let waits = |life: &PodLife| life.instance.is_none() && !matches!(life.pod.placement, Placement::Withheld(_));
    let mut queue = Vec::from_iter((0..cluster.pods.len()).filter(|index| waits(&cluster.pods[*index])));
    queue.sort_by_key(|index| Reverse(cluster.pods[*index].pod.priority));
    for index in queue {
        let life = &cluster.pods[index];
        let Some((name, workload)) = cluster.workloads.get_key_value(&life.workload) else { continue };
        let pod = &life.pod;
        let fitting = free.iter_mut().filter(|(id, room)| {
            room.holds(pod) && {
                let node = &cluster.nodes[**id];
                (!node.unschedulable || tolerates_cordon(pod))
                    && admits(node, pod)
                    && workload.hidden_zone.iter().all(|zone| node.labels.get(ZONE_LABEL) == Some(zone))
                    && suits_neighbours(cluster, node, pod)
                    && cluster.allocate(life, id).is_some()
            }
        });
        let is_known = refused.contains(name) && pod.requirements == workload.requirements;
        let Some((&id, room)) = (!is_known).then(|| fitting.max_by_key(|(_, room)| room.cpu_millis())).flatten() else {
            refused.extend((pod.requirements == workload.requirements).then_some(name));
            cluster.pods[index].pod.placement = Placement::Unschedulable;
            continue;
        };
        room.give_to(pod);
        let devices = cluster.allocate(life, id).unwrap_or(0);
        let life = &mut cluster.pods[index];
        life.devices = devices;
        life.pod.placement = Placement::Bound(cluster.nodes[id].name.clone());
        life.instance = Some(id.clone());
        (life.bound_at, life.pod.bound_at) = (Some(now), Some(now));
    }
}

impl Cluster {
    /// What DaemonSets leave of the node.
    pub(super) fn room_on(&self, node: &Node, slice: Option<Slice>) -> Room {
        let mut room = Room::of(node);
        room.add_gpus(slice.filter(|slice| slice.serves_plain_requests).map_or(0, |slice| slice.count));
        self.daemon_sets.iter().filter(|daemon| admits(node, daemon)).for_each(|daemon| room.give_to(daemon));
        room
    }

    /// How many pods like this one the zone's nodes would hold, up to `most`, beside those for which `stays` holds.
    pub(crate) fn room_in(&self, zone: &str, like: &PodLife, most: u32, stays: impl Fn(&PodLife) -> bool) -> u32 {
        let is_in_zone = |node: &Node| node.labels.get(ZONE_LABEL).is_some_and(|own| own == zone);
        let mut held = 0;
        for (id, node) in self.nodes.iter().filter(|(_, node)| is_in_zone(node) && admits(node, &like.pod)) {
            let (mut room, slice) = (Room::of(node), self.published(id));
            let mut free = slice.map_or(0, |slice| slice.count);
            let mut claims = BTreeSet::new();
            for life in self.pods.iter().filter(|life| life.instance.as_ref() == Some(id) && stays(life)) {
                room.give_to(&life.pod);
                free = free.saturating_sub(if claims.insert(life.claim_name()) { life.devices } else { 0 });
            }
            while held < most && room.holds(&like.pod) {
                if let Some(claim) = &like.claim {
                    let Some(taken) = slice.and_then(|it| claim.allocate(it.device, it.count, free)) else { break };
                    free -= if claim.is_shared { 0 } else { taken };
                }
                room.give_to(&like.pod);
                held += 1;
            }
        }
        held
    }
}

fn suits_neighbours(cluster: &Cluster, node: &Node, pod: &Pod) -> bool {
    let beside = |node: &Node, term: &PodTerm, with_terminating: bool| {
        let matching = cluster
            .pods
            .iter()
            .filter(|life| is_counted_by(term, &life.pod) && (with_terminating || life.pod.deletion.is_none()));
        let hosts = matching.filter_map(|life| cluster.nodes.get(life.instance.as_ref()?));
        let daemons = cluster.daemon_sets.iter().filter(|daemon| is_counted_by(term, daemon) && admits(node, daemon));
        hosts.filter(|host| host.labels.get(&term.topology_key) == node.labels.get(&term.topology_key)).count()
            + daemons.count()
    };
    let rules = &pod.requirements.neighbours;
    rules.anti_affinity.iter().all(|term| beside(node, term, true) == 0)
        && rules.spread.iter().all(|spread| {
            let counted = cluster.nodes.values().filter(|other| {
                (!spread.honours_selectors || selects(pod, &other.labels))
                    && (!spread.honours_taints || (admits(other, pod) && !other.unschedulable))
            });
            let least = counted.map(|other| beside(other, &spread.term, false)).min().unwrap_or(0);
            beside(node, &spread.term, false) < least + spread.max_skew as usize
        })
}
