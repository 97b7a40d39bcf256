//! A model of kube-scheduler: oldest pod first, onto the emptiest node that passes. It leaves out pod affinity.

use std::collections::BTreeMap;

use spotfall_core::kubernetes::{Node, Placement, Pod, PodTerm};
use spotfall_core::names::ZONE_LABEL;
use spotfall_core::time::Timestamp;

use crate::cluster::{Cluster, Workload};

pub(crate) fn schedule(cluster: &mut Cluster, now: Timestamp) {
    if cluster.pods.iter().all(|life| life.instance.is_some()) {
        return;
    }
    let open = cluster.nodes.iter().filter(|(_, node)| node.ready && !node.unschedulable);
    let mut free: BTreeMap<_, _> = open.map(|(id, node)| (id, node.allocatable.clone())).collect();
    for life in &cluster.pods {
        if let Some(room) = life.instance.as_ref().and_then(|id| free.get_mut(id)) {
            room.subtract(&life.pod.requirements.requests);
        }
    }
    for index in 0..cluster.pods.len() {
        let life = &cluster.pods[index];
        let Some(workload) = cluster.workloads.get(&life.workload).filter(|_| life.instance.is_none()) else {
            continue;
        };
        let requests = &life.pod.requirements.requests;
        let fitting = free.iter_mut().filter(|(id, room)| {
            let node = &cluster.nodes[**id];
            room.short_of(requests).is_none()
                && admits(node, &life.pod, workload)
                && suits_neighbours(cluster, node, &life.pod)
        });
        let Some((&id, room)) = fitting.max_by_key(|(_, room)| room.cpu_millis) else {
            cluster.pods[index].pod.placement = Placement::Unschedulable;
            continue;
        };
        room.subtract(requests);
        let life = &mut cluster.pods[index];
        life.pod.placement = Placement::Bound(cluster.nodes[id].name.clone());
        life.instance = Some(id.clone());
        life.ready_at = Some(now + workload.start);
    }
}

fn admits(node: &Node, pod: &Pod, workload: &Workload) -> bool {
    let label = |key: &str| node.labels.get(key).map(String::as_str);
    pod.requirements.unmet(label).is_none()
        && pod.requirements.unreachable_volume(label).is_none()
        && pod.requirements.untolerated(&node.taints).is_none()
        && workload.hidden_zone.as_deref().is_none_or(|zone| label(ZONE_LABEL) == Some(zone))
}

fn suits_neighbours(cluster: &Cluster, node: &Node, pod: &Pod) -> bool {
    let beside = |node: &Node, term: &PodTerm, with_terminating: bool| {
        let matching = cluster
            .pods
            .iter()
            .filter(|life| term.matches(&life.pod) && (with_terminating || life.pod.deletion.is_none()));
        let hosts = matching.filter_map(|life| cluster.nodes.get(life.instance.as_ref()?));
        hosts.filter(|host| host.labels.get(&term.topology_key) == node.labels.get(&term.topology_key)).count()
    };
    let rules = &pod.requirements.neighbours;
    rules.anti_affinity.iter().all(|term| beside(node, term, true) == 0)
        && rules.spread.iter().all(|spread| {
            let least = cluster.nodes.values().map(|other| beside(other, &spread.term, false)).min().unwrap_or(0);
            beside(node, &spread.term, false) < least + spread.max_skew as usize
        })
}
