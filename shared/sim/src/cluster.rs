//! Kubernetes: kubelets, workload controllers, disruption budgets and a scheduler that spreads.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use spotfall_core::kubernetes::{
    ClusterView, Deletion, DisruptionBudget, Node, Owner, Placement, Pod, Requirement, Requirements, Resources, Taint,
};
use spotfall_core::names::ZONE_LABEL;
use spotfall_core::time::{Timestamp, seconds};
use spotfall_core::units::{InstanceId, count};
use spotfall_engine::ports::{Deployment, Eviction};

use crate::fleet::Instance;

const NAMESPACE: &str = "default";
const WORKLOAD_LABEL: &str = "app";

/// Replicas of one pod, kept running by a controller.
#[derive(Debug, Clone)]
pub struct Workload {
    pub replicas: u32,
    pub requirements: Requirements,
    /// From being bound until Ready.
    pub start: Duration,
    /// From SIGTERM until the pod lets go of its node. It serves nothing meanwhile.
    pub stop: Duration,
    pub max_unavailable: Option<u32>,
    pub do_not_disrupt: bool,
    /// Like a StatefulSet, it replaces a pod only once that has gone.
    pub one_at_a_time: bool,
    /// A volume ties it to this zone, which the scheduler knows and the pod's spec does not show.
    pub volume_zone: Option<String>,
}

impl Workload {
    /// Pods of one GPU, one CPU and 4 GiB.
    pub fn gpu(replicas: u32) -> Workload {
        let requests = Resources { gpus: 1, cpu_millis: 1000, memory_bytes: 4 << 30, pods: 1, ..Resources::default() };
        Workload {
            replicas,
            requirements: Requirements { requests, ..Requirements::default() },
            start: seconds(120),
            stop: seconds(10),
            max_unavailable: None,
            do_not_disrupt: false,
            one_at_a_time: false,
            volume_zone: None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct PodLife {
    pub pod: Pod,
    pub workload: String,
    pub instance: Option<InstanceId>,
    /// May lie ahead, and never come.
    pub ready_at: Option<Timestamp>,
    pub stopped_at: Option<Timestamp>,
    pub evicted: bool,
}

#[derive(Default)]
pub struct Cluster {
    pub workloads: BTreeMap<String, Workload>,
    pub pods: Vec<PodLife>,
    pub past_pods: Vec<PodLife>,
    pub nodes: BTreeMap<InstanceId, Node>,
    pub daemon_sets: Vec<Requirements>,
    /// Other people's controllers.
    pub deployments: Vec<Deployment>,
    /// What has been applied, by kind.
    pub manifests: BTreeMap<String, Value>,
    /// A taint that a new node has until its boot is over.
    pub start_up_taint: Option<Taint>,
    /// No node that joins from now on shows its GPUs.
    pub drivers_broken: bool,
    /// CPU that every new node lacks, for a cause that Spotfall cannot see in advance.
    pub hidden_cpu_millis: u64,
    serial: u32,
}

impl Cluster {
    pub fn advance(&mut self, now: Timestamp, instances: &[Instance]) {
        self.run_kubelets(now, instances);
        self.run_controllers(now);
        self.schedule(now);
        for life in &mut self.pods {
            life.pod.ready = life.stopped_at.is_none() && life.ready_at.is_some_and(|time| time <= now);
        }
    }

    pub fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        self.pods
            .iter()
            .flat_map(|life| [life.ready_at, life.pod.deletion.map(|deletion| deletion.grace_ends_at)])
            .flatten()
            .filter(|time| *time > now)
            .min()
    }

    pub fn ready_replicas(&self, workload: &str) -> u32 {
        count(self.pods.iter().filter(|life| life.pod.ready && life.workload == workload))
    }

    pub fn view(&self) -> ClusterView {
        let budget = |(name, workload): (&String, &Workload)| {
            Some(DisruptionBudget {
                namespace: NAMESPACE.to_owned(),
                name: name.clone(),
                selector: vec![Requirement::equals(WORKLOAD_LABEL, name)],
                disruptions_allowed: self.disruptions_allowed(name, workload)?,
            })
        };
        ClusterView {
            nodes: self.nodes.values().cloned().collect(),
            pods: self.pods.iter().map(|life| life.pod.clone()).collect(),
            daemon_sets: self.daemon_sets.clone(),
            budgets: self.workloads.iter().filter_map(budget).collect(),
        }
    }

    pub fn evict(&mut self, uid: &str, now: Timestamp) -> Eviction {
        let Some(index) = self.pods.iter().position(|life| life.pod.uid == uid && life.stopped_at.is_none()) else {
            return Eviction::Done;
        };
        let life = &self.pods[index];
        let workload = self.workloads.get(&life.workload);
        if life.pod.ready && workload.and_then(|workload| self.disruptions_allowed(&life.workload, workload)) == Some(0)
        {
            return Eviction::Later;
        }
        self.pods[index].evicted = true;
        stop(&mut self.pods[index], workload.map(|workload| workload.stop).unwrap_or_default(), now);
        Eviction::Done
    }

    fn disruptions_allowed(&self, name: &str, workload: &Workload) -> Option<u32> {
        Some(workload.max_unavailable?.saturating_sub(workload.replicas.saturating_sub(self.ready_replicas(name))))
    }

    fn run_kubelets(&mut self, now: Timestamp, instances: &[Instance]) {
        self.nodes.retain(|id, node| node.instance.is_none() || instances.iter().any(|instance| instance.id == *id));
        for instance in instances.iter().filter(|instance| instance.joins_at <= now) {
            let node = self.nodes.entry(instance.id.clone()).or_insert_with(|| Node {
                name: format!("node-{}", instance.id),
                instance: Some(instance.id.clone()),
                created_at: now,
                allocatable: Resources {
                    gpus: 0,
                    cpu_millis: instance.allocatable.cpu_millis.saturating_sub(self.hidden_cpu_millis),
                    ..instance.allocatable.clone()
                },
                ready: true,
                ..Node::default()
            });
            let booted = instance.ready_at <= now;
            if booted && !self.drivers_broken && self.manifests.contains_key("DaemonSet") {
                node.allocatable.gpus = instance.allocatable.gpus;
            }
            if node.labels != instance.labels {
                node.labels.clone_from(&instance.labels);
            }
            node.taints.clone_from(&instance.taints);
            node.taints.extend(self.start_up_taint.clone().filter(|_| !booted));
        }
        let gone = |life: &mut PodLife| {
            life.instance.as_ref().is_some_and(|id| !self.nodes.contains_key(id))
                || life.pod.deletion.is_some_and(|deletion| deletion.grace_ends_at <= now)
        };
        for mut life in self.pods.extract_if(.., gone) {
            life.stopped_at.get_or_insert(now);
            self.past_pods.push(life);
        }
    }

    fn run_controllers(&mut self, now: Timestamp) {
        let mut present = BTreeMap::<&str, u32>::new();
        // A workload that shrinks keeps its Ready pods, and of those its oldest.
        let mut order: Vec<_> = self.pods.iter_mut().collect();
        order.sort_by_key(|life| (life.stopped_at.is_some(), life.instance.is_none(), !life.pod.ready));
        for life in order {
            let Some((name, workload)) = self.workloads.get_key_value(&life.workload) else {
                stop(life, Duration::ZERO, now);
                continue;
            };
            let present = present.entry(name).or_default();
            if *present >= workload.replicas {
                stop(life, workload.stop, now);
            } else if life.stopped_at.is_none() || workload.one_at_a_time {
                *present += 1;
            }
        }
        self.past_pods.extend(
            self.pods.extract_if(.., |life| life.pod.deletion.is_some_and(|deletion| deletion.grace_ends_at <= now)),
        );
        for (name, workload) in &self.workloads {
            for _ in present.get(name.as_str()).copied().unwrap_or(0)..workload.replicas {
                self.serial += 1;
                self.pods.push(new_pod(name, workload, self.serial, now));
            }
        }
    }

    fn schedule(&mut self, now: Timestamp) {
        if self.pods.iter().all(|life| life.instance.is_some()) {
            return;
        }
        let mut free: BTreeMap<_, _> = self
            .nodes
            .iter()
            .filter(|(_, node)| node.ready && !node.unschedulable)
            .map(|(id, node)| (id, node.allocatable.clone()))
            .collect();
        for life in &self.pods {
            if let Some(room) = life.instance.as_ref().and_then(|id| free.get_mut(id)) {
                room.subtract(&life.pod.requirements.requests);
            }
        }
        for life in self.pods.iter_mut().filter(|life| life.instance.is_none()) {
            let Some(workload) = self.workloads.get(&life.workload) else { continue };
            let requests = &workload.requirements.requests;
            let fitting = free
                .iter_mut()
                .filter(|(id, room)| room.short_of(requests).is_none() && admits(&self.nodes[**id], workload));
            match fitting.max_by_key(|(_, room)| room.cpu_millis) {
                None => life.pod.placement = Placement::Unschedulable,
                Some((&id, room)) => {
                    room.subtract(requests);
                    life.pod.placement = Placement::Bound(self.nodes[id].name.clone());
                    life.instance = Some(id.clone());
                    life.ready_at = Some(now + workload.start);
                }
            }
        }
    }
}

fn admits(node: &Node, workload: &Workload) -> bool {
    workload.requirements.unmet(|key| node.labels.get(key).map(String::as_str)).is_none()
        && workload.requirements.untolerated(&node.taints).is_none()
        && workload.volume_zone.as_ref().is_none_or(|zone| node.labels.get(ZONE_LABEL) == Some(zone))
}

fn stop(life: &mut PodLife, grace: Duration, now: Timestamp) {
    if life.stopped_at.is_none() {
        life.stopped_at = Some(now);
        life.pod.ready = false;
        life.pod.deletion = Some(Deletion {
            requested_at: now,
            grace_ends_at: if life.instance.is_some() { now + grace } else { now },
        });
    }
}

fn new_pod(name: &str, workload: &Workload, serial: u32, now: Timestamp) -> PodLife {
    let pod = Pod {
        namespace: NAMESPACE.to_owned(),
        name: format!("{name}-{serial}"),
        uid: serial.to_string(),
        created_at: now,
        labels: [(WORKLOAD_LABEL.to_owned(), name.to_owned())].into(),
        owner: Owner::Controller(name.to_owned()),
        requirements: workload.requirements.clone(),
        protected_by: workload.do_not_disrupt.then_some("karpenter.sh/do-not-disrupt"),
        claims_volume: workload.volume_zone.is_some(),
        ..Pod::default()
    };
    PodLife { pod, workload: name.to_owned(), instance: None, ready_at: None, stopped_at: None, evicted: false }
}
