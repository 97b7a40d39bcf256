//! The record of what ran, what pods asked for and what Spot gave, for `spotfall cost` and `history --export`.
//!
//! It is brought up to date once a pass has released its lease, or beside a slow one, so it holds up no failover. All
//! that changes is in one item, which is replaced on condition, so a crash or a repeated pass counts nothing twice.

mod amounts;
mod demand;
mod meter;
mod nodes;
mod period;
mod shares;
mod spot;
mod steps;
pub mod sums;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use futures::future::{Either, OptionFuture, join_all, select, try_join_all};
use spotfall_core::kubernetes::{ClusterView, Pod};
use spotfall_core::spec::{Lifecycle, Spec};
use spotfall_core::time::{Timestamp, minutes, seconds};

pub use self::demand::Workload;
pub use self::meter::Meter;
use self::meter::{Listing, Seen};
pub use self::period::{HOUR, Period, start_of_hour};
pub use self::spot::Zone;
pub use self::steps::Steps;
use crate::Outcome;
use crate::handlers::TIMER_PERIOD;
use crate::market::Heard;
use crate::pass::Reconcile;
use crate::ports::{Endpoint, Expect};
use crate::round::{Round, Snapshot};
use crate::store::{Accepted, Inventory, Store};

pub const USAGE: &str = "usage";
/// Thirteen months, so that a month can be set beside the same one a year before.
pub const KEPT_FOR: Duration = minutes(400 * 24 * 60);
/// From the start of the invocation. What is not written by then is left to the next pass.
const DEADLINE: Duration = seconds(26);
/// A pass that has taken this long may leave no time after it, and EC2 forgets an ended instance within the hour.
const SLOW_PASS: Duration = seconds(10);
/// A cluster with no GPU node and no GPU pod has only its last ends to put on record, so most of its passes skip it.
const TICKS_PER_READ_WHEN_EMPTY: i64 = 5;

/// The name of the item that holds the period that starts at this time.
pub fn item_of(from: Timestamp) -> String {
    format!("{USAGE}#{from}")
}

/// What a pass leaves for the record.
pub(crate) struct Visit {
    cluster: String,
    accepted: Option<Accepted>,
    endpoint: Option<Endpoint>,
    is_under_way: bool,
    /// Its last round, if that was completed.
    pub round: Option<(Snapshot, Round)>,
}

impl Visit {
    pub fn of(cluster: &str, accepted: Option<&Accepted>, inventory: &Inventory) -> Visit {
        Visit {
            cluster: cluster.to_owned(),
            accepted: accepted.cloned(),
            endpoint: inventory.endpoint.clone(),
            is_under_way: false,
            round: None,
        }
    }

    pub fn under_way(cluster: &str, accepted: Option<&Accepted>, inventory: &Inventory) -> Visit {
        Visit { is_under_way: true, ..Visit::of(cluster, accepted, inventory) }
    }

    fn is_empty(&self) -> bool {
        self.round.as_ref().is_some_and(|(snapshot, round)| {
            let instances = snapshot.instances(&round.memory.fleets).into_iter().map(|(_, pool, _)| pool);
            let in_use: HashSet<_> = instances.chain(snapshot.fleet_instances.iter().map(|it| &it.pool)).collect();
            !snapshot.all_pools().any(|pool| pool.shape.has_gpus() && in_use.contains(&pool.name))
                && snapshot.kubernetes.as_ref().is_some_and(|view| !view.pods.iter().any(Pod::uses_gpus))
        })
    }
}

/// Runs the passes, and if they are slow, puts on record meanwhile what EC2 shows for those that have `begun`.
pub(crate) async fn beside<T>(
    ports: &Reconcile<'_>,
    passes: impl Future<Output = T>,
    begun: &RefCell<Vec<Visit>>,
    started: Timestamp,
) -> T {
    match select(pin!(passes), ports.context.clock.after(SLOW_PASS)).await {
        Either::Left((response, _)) => response,
        Either::Right((_, passes)) => futures::join!(record(ports, begun.take(), started), passes).1,
    }
}

/// A failure loses little, as the next pass sums from where the item stands, by EC2's own times.
pub(crate) async fn record(ports: &Reconcile<'_>, visits: Vec<Visit>, started: Timestamp) {
    let clock = ports.context.clock;
    let all = join_all(visits.iter().map(async |visit| {
        if let Err(fault) = update(ports, visit).await {
            tracing::warn!(cluster = visit.cluster, %fault, "the record of usage is left to the next pass");
        }
    }));
    let time_left = (started + DEADLINE).since(clock.now());
    if time_left.is_zero() || clock.within(time_left, "record usage", async { Ok(all.await) }).await.is_err() {
        tracing::warn!("the record of usage is left to the next pass, for time");
    }
}

async fn update(ports: &Reconcile<'_>, visit: &Visit) -> Outcome<()> {
    let Some(Accepted { spec, repriced_at }) = &visit.accepted else { return Ok(()) };
    let (store, now) = (Store { table: ports.table, cluster: &visit.cluster }, ports.context.clock.now());
    if (now.0 / TIMER_PERIOD.as_secs().cast_signed()) % TICKS_PER_READ_WHEN_EMPTY != 0 && visit.is_empty() {
        return Ok(());
    }
    let mut stored = store.read::<Meter>(USAGE).await?;
    let mut meter = stored.value.take().unwrap_or_else(|| Meter::new(now));
    if now < meter.at() {
        return Ok(());
    }
    // A paused pass observes nothing, while its nodes go on costing.
    let paused = visit.endpoint.as_ref().filter(|_| visit.round.is_none() && spec.lifecycle == Lifecycle::Paused);
    let is_unobserved = paused.is_some() || (visit.is_under_way && visit.endpoint.is_some());
    let is_due = meter.wants_a_listing(visit.round.as_ref(), is_unobserved, now);
    if visit.is_under_way && !is_due && meter.pricing() == &spec.pricing {
        return Ok(());
    }
    let closed = meter.take_closed();
    let file = async |period: &Period| {
        store.write_until(&item_of(period.from), period, Expect::Anything, period.to + KEPT_FOR).await
    };
    let (filed, listing, own_view) = futures::join!(
        try_join_all(closed.iter().map(file)),
        OptionFuture::from(is_due.then(|| list(ports, store, visit))),
        OptionFuture::from(paused.filter(|_| is_due).map(|endpoint| view(ports, store.cluster, spec, endpoint)))
    );
    filed?;
    let (listing, own_view) = (listing.transpose()?, own_view.flatten());
    let view = visit.round.as_ref().and_then(|(snapshot, _)| snapshot.kubernetes.as_ref()).or(own_view.as_ref());
    let is_gone = visit.endpoint.is_none() || spec.lifecycle == Lifecycle::Destroy;
    let nothing = ClusterView::default();
    let view = view.or(is_gone.then_some(&nothing));
    let seen = Seen { spec, repriced_at: *repriced_at, listing, view, round: visit.round.as_ref() };
    if meter.advance(seen, now) || !closed.is_empty() {
        store.write_until(USAGE, &meter, stored.unchanged(), now + KEPT_FOR).await?;
    }
    Ok(())
}

async fn list(ports: &Reconcile<'_>, store: Store<'_>, visit: &Visit) -> Outcome<Listing> {
    let deployment = ports.context.deployment;
    let tags = deployment.tags_for(store.cluster);
    let (mut instances, mut heard) = futures::try_join!(ports.ec2.tagged_instances(&tags), Heard::read(store))?;
    instances.retain(|instance| deployment.cluster_of(&instance.tags) == Some(store.cluster));
    visit.round.iter().flat_map(|(snapshot, _)| snapshot.all_pools()).for_each(|pool| heard.add_spot_prices_of(pool));
    Ok(Listing { instances, heard })
}

async fn view(ports: &Reconcile<'_>, cluster: &str, spec: &Spec, endpoint: &Endpoint) -> Option<ClusterView> {
    let read = async { ports.kubernetes.connect(cluster, endpoint).await?.view(spec.has_dra()).await };
    read.await.inspect_err(|fault| tracing::warn!(%fault, "the pods of a paused cluster were not counted")).ok()
}
