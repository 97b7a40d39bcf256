//! The `usage` item: what runs now, and the sums that have no item of their own yet.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spotfall_core::kubernetes::ClusterView;
use spotfall_core::spec::{Pricing, Spec};
use spotfall_core::time::{Timestamp, minutes};

use super::amounts::{Amounts, add, total};
use super::nodes::{LISTING_LAG, Nodes, STILL_LISTED};
use super::period::{HOUR, Period, start_of_hour};
use super::shares::Shares;
use super::{demand, spot};
use crate::market::Heard;
use crate::ports::RunningInstance;
use crate::round::{Round, Snapshot};

/// While anything runs or waits, the item is written this often even if nothing changes, so that a gap shows.
const REFRESH: Duration = minutes(10);
/// For this long after they were last seen, nodes and pods are taken to be as they were.
const TRUSTED_FOR: Duration = minutes(15);
const LISTINGS_APART: Duration = minutes(1);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Meter {
    /// The sums go up to here.
    at: Timestamp,
    listed_at: Timestamp,
    pods_seen_at: Timestamp,
    nodes: Nodes,
    pods: Shares,
    spot: BTreeMap<String, spot::Latest>,
    open: Period,
    /// They never change again, so the next pass can write each to its own item any number of times.
    closed: Vec<Period>,
}

pub(super) struct Listing {
    pub instances: Vec<RunningInstance>,
    pub heard: Heard,
}

pub(super) struct Seen<'a> {
    pub spec: &'a Spec,
    pub repriced_at: Option<Timestamp>,
    pub listing: Option<Listing>,
    pub view: Option<&'a ClusterView>,
    pub round: Option<&'a (Snapshot, Round)>,
}

impl Meter {
    /// It reaches back as far as EC2 lists every instance.
    pub(super) fn new(now: Timestamp) -> Meter {
        let at = now - STILL_LISTED;
        let open = Period { from: start_of_hour(at), to: start_of_hour(at) + HOUR, ..Period::default() };
        Meter { at, listed_at: at + LISTING_LAG, open, ..Meter::default() }
    }

    pub(super) fn at(&self) -> Timestamp {
        self.at
    }

    pub(super) fn pricing(&self) -> &Pricing {
        &self.nodes.pricing
    }

    /// The start of its first period. The items before that are all there.
    pub fn first_period(&self) -> Timestamp {
        self.closed.first().unwrap_or(&self.open).from
    }

    /// If passes have stopped while something ran: when the last one did.
    pub fn stopped_at(&self, now: Timestamp) -> Option<Timestamp> {
        (!self.is_idle() && now > self.at + TRUSTED_FOR).then_some(self.at)
    }

    /// Those that have no item of their own, up to `now`.
    pub fn into_periods(mut self, now: Timestamp) -> Vec<Period> {
        if self.stopped_at(now).is_none() {
            self.run_to(now);
        }
        self.closed.push(Period { to: self.at, ..self.open });
        self.closed.retain(|period| !period.is_empty());
        self.closed
    }

    pub(super) fn take_closed(&mut self) -> Vec<Period> {
        std::mem::take(&mut self.closed)
    }

    fn is_idle(&self) -> bool {
        self.nodes.running().next().is_none() && self.open.demand.values().all(|it| it.pods.latest() == 0)
    }

    pub(super) fn wants_a_listing(
        &self,
        round: Option<&(Snapshot, Round)>,
        is_unobserved: bool,
        now: Timestamp,
    ) -> bool {
        let differs = |(snapshot, round): &(Snapshot, Round)| {
            let pools: HashSet<_> = snapshot.all_pools().filter(|it| it.shape.has_gpus()).map(|it| &it.name).collect();
            let instances = snapshot.instances(&round.memory.fleets).into_iter();
            let staying = instances.filter(|(_, pool, is_leaving)| !is_leaving && pools.contains(pool));
            staying.map(|(id, ..)| id).collect::<HashSet<_>>() != self.nodes.running().collect()
        };
        let may_have_missed = is_unobserved || !self.is_idle() || !self.nodes.is_empty() || self.at > self.listed_at;
        let age = now.since(self.listed_at);
        (age >= REFRESH && may_have_missed) || (age >= LISTINGS_APART && round.is_some_and(differs))
    }

    /// Returns whether it has to be stored. Time alone changes nothing that a reader cannot work out.
    pub(super) fn advance(&mut self, Seen { spec, repriced_at, listing, view, round }: Seen, now: Timestamp) -> bool {
        let since = repriced_at.unwrap_or_default().max(self.at);
        let mut has_changed = self.nodes.set_pricing(&spec.pricing, since) || listing.is_some();
        if self.is_idle() && self.pods_seen_at != Timestamp::default() {
            // With no pod and no node, nothing was written.
            self.pods_seen_at = now;
        }
        if let Some(listing) = &listing {
            self.take_in(listing, now);
        }
        self.run_to(now);
        if let Some(view) = view {
            has_changed |= self.note_pods(spec, view, round, now);
        }
        if let Some(seen @ (_, round)) = round {
            has_changed |= spot::note(&mut self.open, &mut self.spot, seen, now);
            let (open, reports) = (&mut self.open, || round.reports.values());
            open.boot_seconds = reports().filter_map(|it| it.boot_seconds).max().or(open.boot_seconds);
            open.pod_start_seconds = reports().filter_map(|it| it.pod_start_seconds).max().or(open.pod_start_seconds);
        }
        has_changed
    }

    /// A launch or an end may lie before `at`. What that changes is put into the open period.
    fn take_in(&mut self, Listing { instances, heard }: &Listing, now: Timestamp) {
        let horizon = self.listed_at - LISTING_LAG;
        if self.is_idle() {
            // Or the first minutes of a node would be spread over the days before it.
            let launches = instances.iter().filter(|it| it.is_running() || it.launched_at >= horizon);
            self.run_to(launches.map(|it| it.launched_at).fold(now, Timestamp::min));
        }
        let counted = self.nodes.between(horizon, self.at);
        self.open.estimated_ends += self.nodes.update(instances, heard, self.listed_at, now);
        add(&mut self.open.nodes, &self.nodes.between(horizon, self.at), 1);
        add(&mut self.open.nodes, &counted, -1);
        self.open.nodes.retain(|_, amounts| *amounts != Amounts::default());
        self.run_to(now);
        self.nodes.forget_ended(now);
        self.nodes.reprice(heard);
        self.listed_at = now;
    }

    fn note_pods(
        &mut self,
        spec: &Spec,
        view: &ClusterView,
        round: Option<&(Snapshot, Round)>,
        now: Timestamp,
    ) -> bool {
        let rates = self.nodes.running_rates();
        let (pods, waits) = (Shares::of(view, &rates), round.map_or(&[][..], |(_, round)| &round.pod_waits));
        let has_new_demand = demand::note(&mut self.open, spec, demand::wanted(spec, view, waits, &rates), now);
        let is_due = !self.is_idle() && now.since(self.pods_seen_at) >= REFRESH;
        let has_changed = has_new_demand || is_due || pods != self.pods;
        (self.pods, self.pods_seen_at) = (pods, now);
        has_changed
    }

    fn run_to(&mut self, time: Timestamp) {
        while self.at < time {
            self.sum_up_to(time.min(self.open.to));
            if self.at == self.open.to {
                let next = self.open.next(time);
                let closed = std::mem::replace(&mut self.open, next);
                self.closed.extend(Some(closed).filter(|period| !period.is_empty()));
            }
        }
    }

    fn sum_up_to(&mut self, time: Timestamp) {
        let trusted_until = (self.pods_seen_at + TRUSTED_FOR).clamp(self.at, time);
        let (seen, unseen) = (self.nodes.between(self.at, trusted_until), self.nodes.between(trusted_until, time));
        // Pods end with their nodes, which a pass that comes late learns of first.
        let possible = total(&seen).gpus.checked_div(total(&self.pods.groups).gpus).unwrap_or(0);
        if let seconds @ 1.. = possible.min(trusted_until.0 - self.at.0) {
            self.open.pods.add(&self.pods, seconds);
        }
        add(&mut self.open.nodes, &seen, 1);
        add(&mut self.open.nodes, &unseen, 1);
        add(&mut self.open.unknown, &unseen, 1);
        for pool in
            self.nodes.pools().iter().filter(|it| seen.contains_key(&it.group) || unseen.contains_key(&it.group))
        {
            if let Some(price) = pool.spot_price {
                let zone = self.open.spot.entry(pool.zone.clone()).or_default();
                zone.prices.insert(pool.instance_type.clone(), (price, pool.list_price));
            }
        }
        self.at = time;
    }
}
