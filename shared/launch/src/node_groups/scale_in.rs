//! Keeps a lower desired capacity from costing a busy node.
//!
//! If a launch lands just as the desired capacity drops, Auto Scaling ends an instance of its own choosing. So every
//! instance is first protected from scale-in, which leaves only the newcomer to choose. EKS does not promise
//! to keep that protection, so it is read back, and if it is missing, launches are suspended as well.

use std::time::Duration;

use spotfall_core::names::SELFTEST_GROUP;
use spotfall_core::time::{minutes, seconds};
use spotfall_core::units::InstanceId;

use super::desired_capacity::NodeGroup;
use super::{Calls, Instance, InstanceState, PoolChange};

/// Enough for the usual ways down: protect, suspend, detach and cancel, and one more try.
pub(super) const URGENT_ROUNDS: u32 = 5;
/// Protection that has not shown by then is asked for again rather than given up on.
const PROTECTION_READ_BACK: Duration = seconds(30);
/// Left on, protection would get in the way of EKS's own upgrades.
const PROTECTION_LIFETIME: Duration = minutes(2);

impl NodeGroup<'_> {
    /// Whether the desired capacity can drop now. If not, takes the next step towards that.
    pub fn guard(&mut self, calls: &mut Calls) -> bool {
        // One that is still booting counts too: held by a lifecycle hook, it could join and take a pod before it ends.
        let exposed =
            self.in_group().filter(|instance| !instance.protected && !self.notices.contains_key(&instance.id));
        // Auto Scaling refuses protection to an instance that is not in service yet.
        let (protectable, too_new): (Vec<&Instance>, Vec<_>) =
            exposed.partition(|instance| instance.state == InstanceState::InService);
        let is_suspended = self.scaling.is_some_and(|scaling| scaling.launches_suspended);
        if (protectable.is_empty() && too_new.is_empty()) || is_suspended {
            // Protection that was already there has to outlast this lowering too.
            self.memory.protected_at = self.memory.protected_at.map(|_| self.now);
            return true;
        }
        let just_tried = self.memory.lowering_rounds > 1
            && self.memory.protected_at.is_some_and(|at| self.now.since(at) < PROTECTION_READ_BACK);
        if !protectable.is_empty() {
            self.memory.protected_at = Some(self.now);
            let instances = protectable.iter().map(|instance| instance.id.clone()).collect();
            self.change(PoolChange::Protect { instances, protected: true }, calls);
        }
        if just_tried || !too_new.is_empty() {
            self.change(PoolChange::SuspendLaunches, calls);
        }
        false
    }

    /// Once in a round, and with no wait for the protection to show.
    pub fn protect_all(&mut self, calls: &mut Calls) {
        let instances = self.in_service(false);
        if instances.len() > 1 && self.memory.protected_at.replace(self.now) != Some(self.now) {
            self.change(PoolChange::Protect { instances, protected: true }, calls);
        }
    }

    pub fn lift_guards(&mut self, calls: &mut Calls) {
        self.memory.lowering_rounds = 0;
        let Some(scaling) = self.scaling else { return };
        // This also undoes the suspension that Auto Scaling imposes after a day of failed launches.
        if scaling.launches_suspended {
            self.change(PoolChange::ResumeLaunches, calls);
        }
        let instances = self.in_service(true);
        // Provisioning protects instances too, as it turns Capacity Rebalancing off.
        // A selftest's protection stays, since it is there to show that EKS leaves it alone.
        if !instances.is_empty() && self.offering.group != SELFTEST_GROUP {
            self.memory.protected_at.get_or_insert(self.now);
        }
        let Some(protected_at) = self.memory.protected_at else { return };
        if self.offering.status.surplus > 0 || self.now < protected_at + PROTECTION_LIFETIME {
            return;
        }
        if instances.is_empty() {
            self.memory.protected_at = None;
        } else {
            self.change(PoolChange::Protect { instances, protected: false }, calls);
        }
    }

    fn in_service(&self, protected: bool) -> Vec<InstanceId> {
        let is_wanted = |each: &&Instance| each.state == InstanceState::InService && each.protected == protected;
        self.in_group().filter(is_wanted).map(|instance| instance.id.clone()).collect()
    }
}
