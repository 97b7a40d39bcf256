//! What Spot has saved each group, less what it has cost in downtime and in nodes that waited empty.
//!
//! The interruption history guesses what Spot will do, and some weather proves any guess wrong. This bounds the harm
//! in all weather: a group that has lost too much stays On-Demand until it can afford another try.
//!
//! Amounts are in seconds of the group's work at On-Demand prices, so they keep their meaning as the group scales.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::notice::Notice;
use spotfall_core::offering::Offering;
use spotfall_core::reason::DisruptionReason::{Cover, ReturnToSpot};
use spotfall_core::spec::Group;
use spotfall_core::time::{Timestamp, seconds};
use spotfall_core::units::Rate;

use super::interruption_history::{TYPICAL_BOOT, TYPICAL_START_UP, cost_of_an_interruption};
use crate::cluster::{Cluster, ManagedNode};
use crate::disruption::{Disruptions, serves_after_a_notice};

const HOUR: f64 = 3600.0;
/// A group may be this far behind On-Demand, and still put pods on Spot that is not proven.
const TOLERATED_LOSS: f64 = HOUR;
/// It may be this far behind, and still buy a node to prove Spot with.
const TOLERATED_LOSS_FOR_A_TRIAL: f64 = 3.0 * HOUR;
/// No return starts that would leave it further behind than this, if the Spot were lost as soon as the pods had moved.
const WORST_LOSS: f64 = 6.0 * HOUR;
/// How far its bill alone may be above On-Demand's before a trial, and after it.
const TOLERATED_BILL: (f64, f64) = (HOUR / 6.0, HOUR);
/// Beyond this, old savings would pay for days of bad weather, and one bad day would bar Spot for a month.
const REMEMBERED: (f64, f64) = (-12.0 * HOUR, 24.0 * HOUR);
/// Losses are written off at this share of the On-Demand bill, which is what finding out that Spot is back may cost.
const WRITE_OFF: f64 = 0.02;
/// From a drain until its instance no longer counts against the limits.
const TYPICAL_TERMINATION: Duration = seconds(60);

/// By group.
pub type SavingsMemory = BTreeMap<String, Balance>;

/// It changes at a steady rate between events, so a cluster at rest needs no write.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Balance {
    at: Timestamp,
    /// With downtime, and without.
    saved: i64,
    saved_on_the_bill: i64,
    /// What both gain each second, in thousandths.
    rate: i64,
    /// What downtime was counted at. Another value starts the count again.
    downtime_cost: u32,
    /// Of the group's slowest pod, for a notice that comes after its node's pods have gone.
    #[serde(default)]
    pod_start_seconds: u64,
}

impl Balance {
    fn grown(&self, amount: i64, now: Timestamp) -> f64 {
        let gained = self.rate as f64 / 1000.0 * now.since(self.at).as_secs_f64();
        (amount as f64 + gained).clamp(REMEMBERED.0, REMEMBERED.1)
    }

    fn reaches(&self, amount: i64, needed: f64, now: Timestamp) -> Timestamp {
        if self.grown(amount, now) >= needed {
            return now;
        }
        let rate = (self.rate as f64 / 1000.0).max(WRITE_OFF);
        (self.at + seconds(((needed - amount as f64) / rate) as u64)).max(now + seconds(1))
    }

    fn charge(&mut self, downtime: f64, bill: f64, now: Timestamp) {
        self.saved = (self.grown(self.saved, now) - downtime - bill).max(REMEMBERED.0).round() as i64;
        self.saved_on_the_bill = (self.grown(self.saved_on_the_bill, now) - bill).round() as i64;
        self.at = now;
    }
}

pub(crate) struct Savings<'a> {
    cluster: &'a Cluster<'a>,
    memory: SavingsMemory,
    on_demand_bills: BTreeMap<&'a str, Rate>,
}

/// `return_after` is the user's own rule, and with no fallback there is nothing to choose.
fn is_weighed(group: &Group) -> bool {
    group.falls_back() && group.return_after.is_none()
}

impl<'a> Savings<'a> {
    pub fn new(cluster: &'a Cluster<'a>, mut memory: SavingsMemory) -> Self {
        cluster.keep_groups(&mut memory);
        memory.retain(|name, balance| {
            cluster
                .groups
                .get(name)
                .is_some_and(|group| is_weighed(group) && group.downtime_cost == balance.downtime_cost)
        });
        Savings { cluster, memory, on_demand_bills: on_demand_bills(cluster) }
    }

    pub fn into_memory(self) -> SavingsMemory {
        self.memory
    }

    /// Whether the group's next node should be Spot, if it can have On-Demand too.
    pub fn favour_spot(&self, group: &str) -> bool {
        self.memory.get(group).is_none_or(|balance| balance.grown(balance.saved, self.cluster.now) >= -TOLERATED_LOSS)
    }

    /// When the group can afford to return `node` to an offering whose new node must first wait empty for `wait`.
    pub fn affordable_at(&self, node: &ManagedNode, offering: &Offering, wait: Duration) -> Timestamp {
        let now = self.cluster.now;
        let Some((group, balance)) = offering.settings.zip(self.memory.get(offering.group)) else { return now };
        let restarts = if node.is_idle() { 0.0 } else { cost_of_an_interruption(group, Some(node)) };
        if wait.is_zero() {
            return balance.reaches(balance.saved, restarts * self.share(node) - WORST_LOSS, now);
        }
        // Once the offering is proven, the whole group follows.
        let waiting = wait.as_secs_f64() * offering.price.usd() / self.on_demand_bill(offering.group);
        let needed = waiting + (restarts - WORST_LOSS).max(-TOLERATED_LOSS_FOR_A_TRIAL);
        let needed_on_the_bill = (waiting - TOLERATED_BILL.1).max(-TOLERATED_BILL.0);
        balance.reaches(balance.saved, needed, now).max(balance.reaches(
            balance.saved_on_the_bill,
            needed_on_the_bill,
            now,
        ))
    }

    /// Call once for each new notice.
    pub fn note_interruption(&mut self, node: &ManagedNode, disruptions: &Disruptions) {
        let now = self.cluster.now;
        // A pod that is still starting loses what it has done so far.
        let restart = node.work().map(|pod| match pod.start_up {
            None if !pod.ready => now.since(node.object.map_or(now, |it| it.created_at).max(pod.created_at)),
            start_up => start_up.unwrap_or(TYPICAL_START_UP),
        });
        let is_awaited = !node.is_ready() && !self.holds_room(node.group(), disruptions);
        // A notice can come so late that the instance has ended, and nothing shows what ran on it.
        let unseen = self.memory.get(node.group()).filter(|_| node.is_leaving).map_or(0, |it| it.pod_start_seconds);
        if let Some(restart) = restart.max().or(is_awaited.then_some(seconds(unseen))) {
            let has_handed_over = !node.is_idle() && node.work().all(|pod| pod.released.is_some());
            let downtime = if has_handed_over { Duration::ZERO } else { TYPICAL_BOOT + restart };
            let served = if node.is_leaving { Duration::ZERO } else { serves_after_a_notice(node) };
            self.charge(node, downtime.saturating_sub(served), Notice::WARNING);
        }
    }

    /// Call once, as the drain begins.
    pub fn note_return(&mut self, node: &ManagedNode, goes_first: bool) {
        let start_up = node.slowest_start().unwrap_or(TYPICAL_START_UP);
        match (node.is_idle(), goes_first) {
            (true, _) => {}
            (_, true) => self.charge(node, gap(node), Duration::ZERO),
            _ if node.hands_over => self.charge(node, Duration::ZERO, start_up),
            _ => self.charge(node, start_up, Duration::ZERO),
        }
    }

    /// Whether the group would still buy Spot after the node had gone first.
    pub fn can_afford_a_gap(&self, node: &ManagedNode) -> bool {
        self.memory.get(node.group()).is_none_or(|balance| {
            let cost = f64::from(balance.downtime_cost) * gap(node).as_secs_f64() * self.share(node);
            balance.grown(balance.saved, self.cluster.now) - cost >= -TOLERATED_LOSS
        })
    }

    /// Sets the rate at which each group gains from now on.
    pub fn update(&mut self, disruptions: &Disruptions) {
        let (cluster, now) = (self.cluster, self.cluster.now);
        for (name, group) in cluster.groups.iter().filter(|(_, group)| is_weighed(group)) {
            let holds_room = self.holds_room(name, disruptions);
            let gain = |node: &ManagedNode| match node.is_idle() {
                false => node.offering.on_demand_price.usd() - node.offering.price.usd(),
                true if holds_room => -node.offering.price.usd(),
                true => 0.0,
            };
            let on_spot = cluster.members_of(name).filter(|node| node.offering.is_spot());
            let rate =
                (1000.0 * (on_spot.map(gain).sum::<f64>() / self.on_demand_bill(name) + WRITE_OFF)).round() as i64;
            let fresh = Balance {
                at: now,
                saved: 0,
                saved_on_the_bill: 0,
                rate,
                downtime_cost: group.downtime_cost,
                pod_start_seconds: 0,
            };
            let balance = self.memory.entry(name.clone()).or_insert(fresh);
            if balance.rate != rate {
                balance.charge(0.0, 0.0, now);
                balance.rate = rate;
            }
            if let Some(start) = cluster.members_of(name).filter_map(ManagedNode::slowest_start).max() {
                balance.pod_start_seconds = start.as_secs();
            }
        }
    }

    /// `overlap` is for how long the node is paid for beside its replacement.
    fn charge(&mut self, node: &ManagedNode, downtime: Duration, overlap: Duration) {
        let share = self.share(node);
        if let Some(balance) = self.memory.get_mut(node.group()) {
            let downtime = f64::from(balance.downtime_cost) * downtime.as_secs_f64();
            balance.charge(downtime * share, overlap.as_secs_f64() * share, self.cluster.now);
        }
    }

    /// Whether the group's empty Spot nodes are there only because of Spot.
    fn holds_room(&self, group: &str, disruptions: &Disruptions) -> bool {
        let mut moves = self.cluster.members_of(group).filter_map(|node| disruptions.move_of(node));
        moves.any(|under_way| matches!(under_way.reason, ReturnToSpot | Cover))
    }

    fn share(&self, node: &ManagedNode) -> f64 {
        (node.offering.on_demand_price.usd() / self.on_demand_bill(node.group())).min(1.0)
    }

    fn on_demand_bill(&self, group: &str) -> f64 {
        self.on_demand_bills.get(group).copied().unwrap_or_default().usd().max(f64::MIN_POSITIVE)
    }
}

/// How long a node's pods are down if it has to go before its replacement is asked for.
pub(crate) fn gap(node: &ManagedNode) -> Duration {
    let fallback_after = node.offering.settings.map(|group| group.fallback_after).unwrap_or_default();
    TYPICAL_TERMINATION + fallback_after + TYPICAL_BOOT + node.slowest_start().unwrap_or(TYPICAL_START_UP)
}

/// By group, of the nodes that have work, or of those that are booting for some if they cost more.
fn on_demand_bills<'a>(cluster: &Cluster<'a>) -> BTreeMap<&'a str, Rate> {
    let mut bills = BTreeMap::<_, [u64; 3]>::new();
    for node in &cluster.nodes {
        let ([working, booting, any_one], price) =
            (bills.entry(node.group()).or_default(), node.offering.on_demand_price.0);
        *working += if node.is_idle() { 0 } else { price };
        *booting += if node.is_ready() { 0 } else { price };
        *any_one = price;
    }
    bills.into_iter().map(|(group, bills)| (group, Rate(bills.into_iter().fold(0, u64::max)))).collect()
}
