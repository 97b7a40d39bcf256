//! On-Demand and Spot prices, kept in the state table between runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use serde::{Deserialize, Serialize};
use spotfall_core::catalog::{Catalog, lookup};
use spotfall_core::pool::Pool;
use spotfall_core::spec::Spec;
use spotfall_core::time::{HOURS_A_MONTH, Timestamp, minutes};
use spotfall_core::units::Rate;

use crate::market::Cached;
use crate::ports::{Expect, Prices};
use crate::status::MonthlyCost;
use crate::store::Store;
use crate::{Fault, FaultKind, Outcome};

pub(crate) const PRICES: &str = "cache#prices";

/// Early enough for a few of the provisioner's runs to fail before the prices expire.
const SPOT_REFRESH: Duration = minutes(30);
const SPOT_LIFETIME: Duration = minutes(70);
/// They seldom change, so the last one serves for as long as AWS gives no other.
const ON_DEMAND_REFRESH: Duration = minutes(24 * 60);
const ON_DEMAND_RETRY: Duration = minutes(1);
/// The Price List API takes a burst of ten calls, and then five a second. The rest wait for the next run.
const ON_DEMAND_AT_ONCE: usize = 10;
/// List prices, for a version in standard support and for gp3 in us-east-1.
const CONTROL_PLANE_HOURLY_USD: f64 = 0.10;
const VOLUME_MONTHLY_USD_PER_GIB: f64 = 0.08;

/// Dollars an hour.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PriceList {
    pub on_demand: BTreeMap<String, f64>,
    /// When each type's On-Demand price is next asked for.
    #[serde(default)]
    on_demand_due: BTreeMap<String, Timestamp>,
    /// By zone, then by instance type.
    pub spot: BTreeMap<String, BTreeMap<String, f64>>,
    /// Stored as the item's own time.
    #[serde(skip)]
    pub spot_read_at: Timestamp,
    /// Some type's On-Demand price has never been asked for.
    #[serde(skip)]
    pub has_types_to_ask_for: bool,
}

/// Prices are a nicety: a VPC with no NAT gateway may have no way to the Price List API.
pub(crate) async fn prices(
    source: &dyn Prices,
    store: Store<'_>,
    names: BTreeSet<String>,
    now: Timestamp,
) -> Outcome<PriceList> {
    let before = store.read_or_default::<Cached<PriceList>>(PRICES).await?.value;
    let (mut known, wanted) = (before.clone(), Vec::from_iter(names.iter().cloned()));
    let is_due = !names.is_empty() && (!names.is_subset(&known.asked) || now.since(known.at) >= SPOT_REFRESH);
    let spot = OptionFuture::from(is_due.then(|| source.spot(&wanted)));
    match futures::join!(spot, known.answer.refresh_on_demand(source, &names, now)).0 {
        Some(Ok(found)) => {
            (known.at, known.asked, known.answer.spot) = (now, names, BTreeMap::new());
            for (zone, name, price) in found {
                known.answer.spot.entry(zone).or_default().entry(name).or_insert(price);
            }
        }
        Some(Err(fault)) => tracing::warn!(%fault, "Spot prices could not be read"),
        None => {}
    }
    if now.since(known.at) > SPOT_LIFETIME {
        known.answer.spot.clear();
    }
    if known != before {
        store.write(PRICES, &known, Expect::Anything).await?;
    }
    let has_types_to_ask_for = wanted.iter().any(|name| !known.answer.on_demand_due.contains_key(name));
    Ok(PriceList { spot_read_at: known.at, has_types_to_ask_for, ..known.answer })
}

/// Takes old Spot prices off the pools, and says so. A pass does this itself, as the provisioner may be what is stuck.
pub(crate) fn expire(pools: &mut [Pool], priced_at: Timestamp, now: Timestamp) -> Option<Fault> {
    if now.since(priced_at) <= SPOT_LIFETIME || !pools.iter().any(Pool::is_spot) {
        return None;
    }
    for pool in pools.iter_mut().filter(|pool| pool.is_spot()) {
        pool.spot_price_micros = None;
        pool.highest_price_micros = Some(pool.highest_price().max(pool.list_price_micros));
    }
    let message = format!(
        "the provisioner has brought none in the last {} minutes, so a new Spot node counts at the On-Demand price \
         against max_hourly_cost and max_spot_price",
        SPOT_LIFETIME.as_secs() / 60
    );
    Some(Fault::new(FaultKind::Unknown, "Spot prices", message))
}

impl PriceList {
    async fn refresh_on_demand(&mut self, source: &dyn Prices, names: &BTreeSet<String>, now: Timestamp) {
        self.on_demand_due.retain(|name, _| names.contains(name));
        let due_at = |name: &String| self.on_demand_due.get(name).copied().unwrap_or_default();
        let mut due: Vec<_> = names.iter().filter(|name| due_at(name) <= now).collect();
        due.sort_by_key(|name| due_at(name));
        due.truncate(ON_DEMAND_AT_ONCE);
        for (name, answer) in join_all(due.into_iter().map(async |name| (name, source.on_demand(name).await))).await {
            let answer = answer.inspect_err(|fault| tracing::warn!(%fault));
            let pause = if answer.is_ok() { ON_DEMAND_REFRESH } else { ON_DEMAND_RETRY };
            self.on_demand_due.insert(name.clone(), now + pause);
            self.on_demand.extend(answer.ok().flatten().map(|price| (name.clone(), price)));
        }
    }

    pub fn put_into(&self, catalog: &mut Catalog) {
        for found in catalog.0.values_mut() {
            let listed = || lookup(&found.name)?.on_demand_usd;
            found.on_demand_usd = self.on_demand.get(&found.name).copied().or_else(listed);
        }
    }

    /// Each pool is priced at its cheapest type.
    pub fn monthly_cost(&self, sizes: &[(Pool, u32)], spec: &Spec) -> MonthlyCost {
        let (mut running, mut volumes, mut from_live_prices) = (Vec::new(), 0.0, true);
        for (pool, nodes) in sizes.iter().filter(|(_, nodes)| *nodes > 0) {
            let list = if pool.is_spot() { self.spot.get(&pool.zone) } else { Some(&self.on_demand) };
            let live = pool.instance_types.iter().filter_map(|name| list?.get(name).copied()).min_by(f64::total_cmp);
            from_live_prices &= live.is_some();
            let (cheapest, price) = (pool.instance_types.first(), live.map_or(pool.price(), Rate::of_usd));
            running.extend((0..*nodes).map(|_| (cheapest.map_or("", String::as_str), pool.billed_as(), price)));
            volumes += f64::from(*nodes * (pool.disk_gib + pool.build.options.containerd_disk_size.unwrap_or(0)))
                * VOLUME_MONTHLY_USD_PER_GIB;
        }
        let instances =
            spec.pricing.bill(running).iter().map(|node| node.hourly.usd() * HOURS_A_MONTH as f64).sum::<f64>();
        let control_plane = if spec.create_cluster { CONTROL_PLANE_HOURLY_USD * HOURS_A_MONTH as f64 } else { 0.0 };
        let [control_plane_usd, instances_usd, volumes_usd] =
            [control_plane, instances, volumes].map(|usd| usd.round() as u64);
        MonthlyCost {
            total_usd: control_plane_usd + instances_usd + volumes_usd,
            control_plane_usd,
            instances_usd,
            volumes_usd,
            from_live_prices,
        }
    }
}
