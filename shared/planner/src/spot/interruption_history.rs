//! How long each Spot offering's instances have lasted, and what that says about buying there.
//!
//! Spot capacity that has lasted tends to go on lasting, so the hazard is taken to fall with the time since the last
//! interruption: `shape / (uptime + SCALE)`. The shape is learnt. It is the number of interruptions over the sum of
//! `ln(1 + lasted / SCALE)`, drawn towards the whole group's figure, which is drawn towards a prior.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::notice::Advice;
use spotfall_core::offering::Offering;
use spotfall_core::spec::Group;
use spotfall_core::time::{Timestamp, minutes, span};
use spotfall_core::units::{PoolName, Rate};

use crate::backoff::Backoff;
use crate::cluster::{Cluster, ManagedNode};
use crate::disruption::serves_after_a_notice;

const SCALE: Duration = minutes(10);
const PRIOR_SHAPE: f64 = 0.5;
/// How many interruptions it takes to weigh as much as what was believed before.
const PRIOR_WEIGHT: f64 = 2.0;
const UPTIMES_KEPT: usize = 16;
const REMEMBERED_FOR: Duration = minutes(7 * 24 * 60);
/// The uptime at which offerings are compared.
const TYPICAL_UPTIME: Duration = minutes(60);
pub(super) const TYPICAL_BOOT: Duration = minutes(3);
/// For pods that have not been seen to start.
pub(super) const TYPICAL_START_UP: Duration = minutes(2);
/// An offering that loses an instance this soon, before any pod was Ready on it, backs off for longer.
const EARLY: Duration = minutes(15);
/// Above what an offering with no record has to wait, at usual prices.
pub(crate) const ORDINARY_WAIT: Duration = minutes(60);
const LONGEST_WAIT: Duration = minutes(24 * 60);

pub type HistoryMemory = BTreeMap<PoolName, Uptimes>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Uptimes {
    /// Since when it has had instances with none interrupted.
    #[serde(rename = "held_since")]
    up_since: Option<Timestamp>,
    /// Oldest first.
    #[serde(rename = "holds")]
    past: Vec<Uptime>,
    /// When each of its recent notices came, oldest first. Only groups with spares have a use for them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notices: Vec<Timestamp>,
}

/// A time in which an offering had instances and lost none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Uptime {
    #[serde(with = "span")]
    lasted: Duration,
    ended_at: Timestamp,
    /// Otherwise Spotfall gave the instances up, and they might have lasted longer.
    reclaimed: bool,
}

pub(crate) struct InterruptionHistory<'a> {
    cluster: &'a Cluster<'a>,
    memory: HistoryMemory,
    /// By offering: what interruptions are expected to add to a node's price.
    premiums: Vec<u64>,
    /// By group: the shape that all its offerings show together.
    group_shapes: BTreeMap<&'a str, f64>,
}

impl<'a> InterruptionHistory<'a> {
    pub fn new(cluster: &'a Cluster<'a>, mut memory: HistoryMemory) -> Self {
        cluster.keep_offerings(&mut memory);
        InterruptionHistory {
            cluster,
            memory,
            premiums: vec![0; cluster.offerings.len()],
            group_shapes: BTreeMap::new(),
        }
    }

    pub fn into_memory(mut self) -> HistoryMemory {
        self.memory.retain(|_, uptimes| *uptimes != Uptimes::default());
        self.memory
    }

    /// Call once for each new notice.
    pub fn note_interruption(&mut self, node: &ManagedNode, backoff: &mut Backoff) {
        if node.offering.settings.is_some_and(|group| group.spare_nodes > 0) {
            self.memory.entry(node.offering.name.clone()).or_default().notices.push(self.cluster.now);
        }
        if let Some(lasted) = self.end_uptime(node.offering, true) {
            let never_served = node.work().all(|pod| !pod.ready && pod.start_up.is_none());
            backoff.note_interruption(node.offering, lasted < EARLY && never_served);
        }
    }

    pub fn update(&mut self, backoff: &Backoff) {
        let (cluster, now) = (self.cluster, self.cluster.now);
        let spot = || cluster.offerings.iter().filter(|offering| offering.is_spot());
        for offering in spot() {
            if offering.status.running == 0 {
                self.end_uptime(offering, false);
            } else if !backoff.holds(offering) {
                // Notices that come close together are one interruption.
                self.memory.entry(offering.name.clone()).or_default().up_since.get_or_insert(now);
            }
        }
        for uptimes in self.memory.values_mut() {
            uptimes.past.retain(|uptime| now.since(uptime.ended_at) < REMEMBERED_FOR);
            uptimes.notices.retain(|at| now.since(*at) < Advice::AT_RISK_FOR);
        }

        let shape_of = |name: &'a String| {
            (name.as_str(), estimate(PRIOR_SHAPE, cluster.offerings_of(name).flat_map(|offering| self.past(offering))))
        };
        self.group_shapes = cluster.groups.keys().map(shape_of).collect();

        let mut slowest = BTreeMap::new();
        for node in cluster.nodes.iter().filter(|node| node.slowest_start().is_some()) {
            let known = slowest.entry(node.group()).or_insert(node);
            *known = std::cmp::max_by_key(*known, node, |node| node.slowest_start());
        }
        for offering in spot() {
            let Some(group) = offering.settings else { continue };
            let cost = cost_of_an_interruption(group, slowest.get(offering.group).copied());
            // Only risk beyond the prior is charged, so that sound offerings tie and share the nodes.
            let hazard = (self.shape(offering, None) - PRIOR_SHAPE).max(0.0) / (TYPICAL_UPTIME + SCALE).as_secs_f64();
            let premium = hazard * cost * offering.on_demand_price.0 as f64;
            self.premiums[offering.index] = premium as u64;
        }
    }

    /// Until when each of its recent notices puts its other instances at risk, soonest first.
    pub fn notices_lapse_at(&self, offering: &Offering) -> impl Iterator<Item = Timestamp> {
        let notices = self.memory.get(offering.name).into_iter().flat_map(|uptimes| &uptimes.notices);
        notices.map(|at| *at + Advice::AT_RISK_FOR)
    }

    /// What one more node adds to the bill, lost work included. A reservation is paid for already.
    pub fn expected_price(&self, offering: &Offering) -> Rate {
        Rate(if offering.is_reserved() { 0 } else { offering.price.0.saturating_add(self.premiums[offering.index]) })
    }

    /// When `node` may move to the offering, if that loses nothing and has an instance from now at the latest.
    /// `None` if no wait would do.
    pub fn trusted_at(&self, offering: &Offering, node: &ManagedNode) -> Option<Timestamp> {
        Some(self.up_since(offering).unwrap_or(self.cluster.now) + self.required_uptime(offering, node)?)
    }

    /// As `trusted_at`, once the group has Spot that is proven. A second zone then keeps the replicas from being lost
    /// together, which is worth more than the rest of an ordinary wait. One with a bad record still has to wait it out.
    pub fn trusted_as_second_at(&self, offering: &Offering, node: &ManagedNode) -> Option<Timestamp> {
        let (required, is_the_users) =
            (self.required_uptime(offering, node)?, offering.settings?.return_after.is_some());
        let shortened = if node.hands_over { Duration::ZERO } else { required.min(SCALE) };
        let required = if required <= ORDINARY_WAIT && !is_the_users { shortened } else { required };
        Some(self.up_since(offering).unwrap_or(self.cluster.now) + required)
    }

    /// The uptime at which the saving per hour overtakes the hazard times the cost of an interruption.
    fn required_uptime(&self, offering: &Offering, node: &ManagedNode) -> Option<Duration> {
        let group = offering.settings?;
        if group.return_after.is_some() {
            return group.return_after;
        }
        if node.is_idle() {
            return Some(Duration::ZERO);
        }
        let saving = 1.0 - offering.price.usd() / offering.on_demand_price.usd();
        let uptime = self.shape_so_far(offering) * cost_of_an_interruption(group, Some(node)) / saving;
        let uptime = Duration::try_from_secs_f64(uptime.round()).ok()?.saturating_sub(SCALE);
        // A return that loses no time risks only the next notice, and `Savings` bounds what those may cost. By `SCALE`
        // the hazard has halved, and waiting on buys little more.
        (uptime <= LONGEST_WAIT).then_some(if node.hands_over { uptime.min(SCALE) } else { uptime })
    }

    fn up_since(&self, offering: &Offering) -> Option<Timestamp> {
        self.memory.get(offering.name)?.up_since
    }

    /// Returns how long it lasted, if one was under way.
    fn end_uptime(&mut self, offering: &Offering, reclaimed: bool) -> Option<Duration> {
        let (uptimes, now) = (self.memory.get_mut(offering.name)?, self.cluster.now);
        let lasted = now.since(uptimes.up_since.take()?).min(REMEMBERED_FOR);
        uptimes.past.push(Uptime { lasted, ended_at: now, reclaimed });
        if uptimes.past.len() > UPTIMES_KEPT {
            uptimes.past.remove(0);
        }
        Some(lasted)
    }

    /// The longer an offering runs without an interruption, the less its earlier ones count. That stops at the
    /// prior: it is never trusted sooner for the very wait that tests it.
    fn shape_so_far(&self, offering: &Offering) -> f64 {
        let now = self.cluster.now;
        let current =
            self.up_since(offering).map(|since| Uptime { lasted: now.since(since), ended_at: now, reclaimed: false });
        self.shape(offering, current.as_ref()).max(self.shape(offering, None).min(PRIOR_SHAPE))
    }

    fn shape(&self, offering: &Offering, current: Option<&Uptime>) -> f64 {
        let of_group = self.group_shapes.get(offering.group).copied().unwrap_or(PRIOR_SHAPE);
        estimate(of_group, self.past(offering).iter().chain(current))
    }

    fn past(&self, offering: &Offering) -> &[Uptime] {
        self.memory.get(offering.name).map_or(&[], |uptimes| &uptimes.past)
    }
}

fn estimate<'u>(prior: f64, uptimes: impl Iterator<Item = &'u Uptime>) -> f64 {
    let (losses, exposure) = uptimes.fold((PRIOR_WEIGHT, PRIOR_WEIGHT / prior), |(losses, exposure), uptime| {
        (losses + f64::from(u8::from(uptime.reclaimed)), exposure + uptime.lasted.div_duration_f64(SCALE).ln_1p())
    });
    losses / exposure
}

/// In seconds of the node's On-Demand price: the outage after a notice, and the restart or the overlap on the way back.
/// Late draining shortens the outage, and that is left as a gain rather than spent on more risk.
pub(super) fn cost_of_an_interruption(group: &Group, node: Option<&ManagedNode>) -> f64 {
    let start_up = node.and_then(ManagedNode::slowest_start).unwrap_or(TYPICAL_START_UP);
    let (downtime, overlap) = match node.filter(|node| node.hands_over) {
        Some(node) => ((TYPICAL_BOOT + start_up).saturating_sub(serves_after_a_notice(node)), start_up),
        None => (TYPICAL_BOOT + 2 * start_up, Duration::ZERO),
    };
    f64::from(group.downtime_cost) * downtime.as_secs_f64() + overlap.as_secs_f64()
}
