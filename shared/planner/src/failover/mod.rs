//! Step: nodes that AWS is taking back, nodes that do not work, and carrying on while Kubernetes does not answer.

mod notices;
#[cfg(test)]
mod tests;
mod unusable;
mod without_kubernetes;

use std::collections::{BTreeMap, BTreeSet};

use spotfall_core::pool::Shape;
use spotfall_core::time::Timestamp;
use spotfall_core::units::InstanceId;

pub(crate) use self::notices::{answer_notices, evacuate};
pub(crate) use self::unusable::remove_unusable_nodes;
pub(crate) use self::without_kubernetes::{remember_sizes, without_kubernetes};
use crate::cluster::Cluster;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Memory {
    /// Instances whose notice has been answered.
    pub noticed: BTreeSet<InstanceId>,
    pub unready_since: BTreeMap<InstanceId, Timestamp>,
    /// Each group's nodes by shape when Kubernetes last answered.
    pub last_known: BTreeMap<String, Vec<(Shape, u32)>>,
    /// By group: how long its latest node took to be usable.
    pub boot_seconds: BTreeMap<String, u64>,
}

impl Memory {
    pub(crate) fn forget_what_is_gone(&mut self, cluster: &Cluster) {
        self.noticed.retain(|id| cluster.capacity.notices.contains_key(id));
        cluster.keep_members(&mut self.unready_since);
        cluster.keep_groups(&mut self.last_known);
        cluster.keep_groups(&mut self.boot_seconds);
    }
}
