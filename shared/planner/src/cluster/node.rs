//! An instance of Spotfall's, with its node and pods.

use std::cell::OnceCell;
use std::time::Duration;

use spotfall_core::capacity::{Capacity, Instance};
use spotfall_core::fleet::Revision;
use spotfall_core::gpus::{GpuSetup, is_discovery_label};
use spotfall_core::kubernetes::{Labels, Node, Pod, Resources, Taint, TaintEffect};
use spotfall_core::names::{EFA_RESOURCE, INSTANCE_TYPE_LABEL, PREFETCH_LABEL};
use spotfall_core::notice::{Advice, Notice};
use spotfall_core::offering::Offering;
use spotfall_core::reason::{DisruptionReason, Subject};
use spotfall_core::time::{Timestamp, minutes};
use spotfall_core::units::InstanceId;

use super::gpus::{self, MissingGpus};

/// How long a new instance has to become a usable node. EKS gives a node group the same.
pub(crate) const BOOT_TIMEOUT: Duration = minutes(15);
/// From this long before maintenance, a node is drained whatever runs on it: AWS would stop it with no SIGTERM.
const DRAIN_BEFORE_MAINTENANCE: Duration = minutes(10);
const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NodeState {
    Booting,
    Ready,
    /// Not usable, and past its boot or gone silent.
    Broken,
}

pub(crate) struct ManagedNode<'a> {
    pub id: &'a InstanceId,
    pub offering: &'a Offering<'a>,
    /// It has no notice, and is not leaving.
    pub is_member: bool,
    /// It is out of service, or on its way there.
    pub is_leaving: bool,
    pub notice: Option<&'a Notice>,
    /// What has not lapsed.
    pub advice: Vec<Advice>,
    /// `None` until it has joined, and while Kubernetes does not answer.
    pub object: Option<&'a Node>,
    pub pods: Vec<&'a Pod>,
    /// Those of `pods` that a drain has to wait for.
    pub workloads: Vec<&'a Pod>,
    pub state: NodeState,
    pub revision: Option<&'a Revision>,
    /// Its group has `hand_over`, and all its work can run twice.
    pub hands_over: bool,
    /// A claim is allocated on it, or may be for all that is known.
    has_claims: bool,
    discovery: OnceCell<Labels>,
}

impl<'a> ManagedNode<'a> {
    pub(super) fn new(
        capacity: &'a Capacity<'a>,
        instance: &Instance<'a>,
        object: Option<&'a Node>,
        pods: Vec<&'a Pod>,
        advice: Vec<Advice>,
        now: Timestamp,
    ) -> Self {
        let (id, offering) = (instance.id, &capacity.offerings[instance.offering]);
        let notice = capacity.notices.get(id);
        let workloads: Vec<_> = pods.iter().copied().filter(|pod| pod.holds_node(now)).collect();
        let state = object.map_or(NodeState::Booting, |node| state(offering, node, &workloads, now));
        let is_member = !instance.leaving && notice.is_none();
        let has_claims = object.is_some_and(|node| match &node.devices {
            Some(devices) => !devices.claims.is_empty(),
            None => GpuSetup::from_labels(&node.labels).is_dra(),
        });
        let (revision, hands_over, discovery) = (instance.revision, false, OnceCell::new());
        ManagedNode {
            id,
            offering,
            is_member,
            is_leaving: instance.leaving,
            notice,
            advice,
            object,
            pods,
            workloads,
            state,
            revision,
            hands_over,
            has_claims,
            discovery,
        }
    }

    pub fn has_hand_over(&self) -> bool {
        self.offering.settings.is_some_and(|group| group.hand_over)
    }

    pub fn has_drifted(&self) -> bool {
        self.revision.zip(self.offering.revision).is_some_and(|(own, newest)| own != newest)
    }

    pub fn is_expired(&self, now: Timestamp) -> bool {
        let lifetime = self.offering.settings.and_then(|group| group.expire_after);
        self.object.zip(lifetime).is_some_and(|(node, lifetime)| now.since(node.created_at) >= lifetime)
    }

    pub fn is_at_risk(&self) -> bool {
        self.advice.iter().any(|advice| matches!(advice, Advice::AtRisk { .. }))
    }

    /// An image that cannot be pulled holds a new node up no longer than a boot may.
    pub fn is_prefetching(&self, now: Timestamp) -> bool {
        self.offering.settings.is_some_and(|group| !group.prefetch_images.is_empty())
            && self.object.is_some_and(|node| now.since(node.created_at) < BOOT_TIMEOUT)
            && !self.pods.iter().any(|pod| pod.ready && pod.labels.contains_key(PREFETCH_LABEL))
    }

    /// The labels of its instance type, unless it has them all.
    pub fn missing_labels(&self) -> Option<&'a Labels> {
        missing_labels(self.offering, self.object?)
    }

    /// A label of GPU feature discovery that it lacks, and is given once a pod reads it.
    pub fn due_label(&self, key: &str) -> Option<&str> {
        let node = self.object.filter(|node| is_discovery_label(key) && !node.labels.contains_key(key))?;
        self.discovery.get_or_init(|| self.offering.discovery_labels_of(&node.labels)).get(key).map(String::as_str)
    }

    /// `None` too while its kubelet is not Ready.
    pub fn missing_gpus(&self) -> Option<MissingGpus> {
        gpus::missing(self.offering, self.object.filter(|node| node.ready)?)
    }

    pub fn uses_at_most_half_its_gpus(&self) -> bool {
        let Some(node) = self.object else { return false };
        if GpuSetup::from_labels(&node.labels).is_dra() {
            return node.devices.as_ref().is_some_and(|all| 2 * all.free() >= all.count());
        }
        let mut used = Resources::default();
        self.work().for_each(|pod| used.add(&pod.requirements.requests));
        used.accelerators().into_iter().zip(node.allocatable.accelerators()).all(|(used, room)| used <= room / 2)
    }

    pub fn group(&self) -> &'a str {
        self.offering.group
    }

    pub fn is_ready(&self) -> bool {
        self.state == NodeState::Ready
    }

    /// The pods that this node is there for.
    pub fn work(&self) -> impl Iterator<Item = &'a Pod> {
        let is_work =
            |pod: &&Pod| pod.uses_gpus() || !pod.requirements.claims.is_empty() || !self.offering.shape.has_gpus();
        self.workloads.iter().copied().filter(is_work)
    }

    /// It joined, and its kubelet no longer reports. No pod on it can be stopped.
    pub fn is_silent(&self) -> bool {
        self.object.is_some_and(|node| node.taints.iter().any(|taint| taint.key == UNREACHABLE_TAINT))
    }

    /// Of its pods that have been seen to start.
    pub fn slowest_start(&self) -> Option<Duration> {
        self.work().filter_map(|pod| pod.start_up).max()
    }

    pub fn is_idle(&self) -> bool {
        self.work().next().is_none() && !self.has_claims
    }

    pub fn evictable(&self) -> impl Iterator<Item = &'a Pod> {
        self.workloads.iter().copied().filter(|pod| pod.deletion.is_none())
    }

    pub fn maintenance_at(&self) -> Option<Timestamp> {
        let start =
            |advice: &Advice| if let Advice::Maintenance { starts_at } = advice { Some(*starts_at) } else { None };
        self.advice.iter().filter_map(start).min()
    }

    /// Why it has to go now, whatever runs on it.
    pub fn past_deadline(&self, now: Timestamp) -> Option<DisruptionReason> {
        let of_block = self.offering.reservation.and_then(|reservation| reservation.drain_deadline());
        let of_maintenance = self.maintenance_at().map(|start| start - DRAIN_BEFORE_MAINTENANCE);
        [(of_block, DisruptionReason::BlockEnding), (of_maintenance, DisruptionReason::Maintenance)]
            .into_iter()
            .find_map(|(deadline, reason)| (deadline? <= now).then_some(reason))
    }

    pub fn subject(&self) -> Subject {
        Subject::Instance { id: self.id.clone() }
    }
}

/// Whether the scheduler may bind it to a cordoned node.
pub(crate) fn tolerates_cordon(pod: &Pod) -> bool {
    let cordon = Taint { key: CORDON_TAINT.to_owned(), value: String::new(), effect: TaintEffect::NoSchedule };
    pod.requirements.untolerated(&[cordon]).is_none()
}

fn missing_labels<'a>(offering: &Offering<'a>, node: &Node) -> Option<&'a Labels> {
    let only = offering.instance_types.first().filter(|_| offering.instance_types.len() == 1);
    let labels = offering.type_labels?.get(node.labels.get(INSTANCE_TYPE_LABEL).or(only)?)?;
    labels.iter().any(|(key, value)| node.labels.get(key) != Some(value)).then_some(labels)
}

fn state(offering: &Offering, node: &Node, workloads: &[&Pod], now: Timestamp) -> NodeState {
    let young = now.since(node.created_at) < BOOT_TIMEOUT;
    // GPUs show only once their plugin or driver has registered, and drivers hold a new node behind taints of their own.
    let has_devices =
        gpus::missing(offering, node).is_none() && (!offering.options.efa || node.allocatable.device(EFA_RESOURCE) > 0);
    let is_start_up_taint =
        |taint: &Taint| taint.repels() && taint.key != CORDON_TAINT && !offering.taints.contains(taint);
    let is_declared = |taint: &Taint| offering.options.startup_taints.iter().any(|own| own.key == taint.key);
    let is_held = |taint: &Taint| is_start_up_taint(taint) && (young || is_declared(taint));
    let starting_up = (workloads.is_empty() && node.taints.iter().any(is_held))
        || (young && missing_labels(offering, node).is_some());
    if node.ready && has_devices && !starting_up {
        NodeState::Ready
    } else if young && node.taints.iter().all(|taint| taint.key != UNREACHABLE_TAINT) {
        NodeState::Booting
    } else {
        NodeState::Broken
    }
}
