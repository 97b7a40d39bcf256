//! Everything outside Spotfall, moved forward together.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use spotfall_core::action::PoolChange;
use spotfall_core::spec::{self, Lifecycle, Spec};
use spotfall_core::time::{Timestamp, seconds};
use spotfall_core::units::GpuCount;
use spotfall_engine::events::Wake;
use spotfall_engine::handlers::SWEEP_PERIOD;
use spotfall_engine::ports::{Key, Stack};
use spotfall_engine::status::Status;
use spotfall_engine::store::{self, STATUS};
use spotfall_engine::{FaultKind, Outcome};

use crate::cluster::Cluster;
use crate::fleet::{Ending, Fleet, Signal};
use crate::record::{Record, charged_cost, charged_gpus};
pub use crate::services::{Delivery, Function, StateTable};
use crate::{START, payloads};

/// How long the scheduler's metric takes to reach an alarm. It is not documented.
const METRIC_LAG: Duration = seconds(90);
/// Spotfall keeps each price to a millionth of a dollar.
const ROUNDING_USD: f64 = 0.001;

/// The pod watch function is not run. Its wake-up is modelled, as coming this long after a refusal.
const WATCH_LAG: Duration = seconds(2);

/// A call that a function is about to make.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    pub function: Function,
    pub operation: &'static str,
    pub writes: bool,
    pub change: Option<&'a PoolChange>,
}

/// What becomes of a call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Succeed,
    Fail(FaultKind),
    /// It takes effect, and the caller sees a timeout.
    LandUnseen,
    /// It takes effect, and the function dies there.
    LandAndDie,
}

pub type Interceptor = Box<dyn FnMut(Call, &mut World) -> Fate>;

pub struct World {
    pub fleet: Fleet,
    pub cluster: Cluster,
    pub specs: BTreeMap<String, Value>,
    pub state: StateTable,
    pub stacks: BTreeMap<String, Stack>,
    /// Users' CloudWatch alarms, and whether each is firing.
    pub alarms: BTreeMap<String, bool>,
    pub deliveries: Vec<Delivery>,
    pub dead_letters: Vec<Value>,
    pub record: Record,
    /// Sees every call first. It may change the world, to stage a race.
    pub interceptor: Option<Interceptor>,
    /// How many times each event and alarm is delivered: 0 loses them all. The sweep always comes.
    pub event_copies: u32,
    pub event_delay: Duration,
    /// Calls that changed AWS or Kubernetes.
    pub infrastructure_writes: u64,
    /// The last valid spec, which requests are audited against.
    limits: Option<Spec>,
    next_sweep: Timestamp,
    alarm_firing: bool,
    watch_woke_at: Option<Timestamp>,
}

impl World {
    pub(crate) fn new(fleet: Fleet) -> World {
        World {
            fleet,
            cluster: Cluster::default(),
            specs: BTreeMap::new(),
            state: StateTable::default(),
            stacks: BTreeMap::new(),
            alarms: BTreeMap::new(),
            deliveries: Vec::new(),
            dead_letters: Vec::new(),
            record: Record::default(),
            interceptor: None,
            event_copies: 1,
            event_delay: seconds(1),
            infrastructure_writes: 0,
            limits: None,
            // Off the minute, so that it does not happen to coincide with every step of a trace.
            next_sweep: START + SWEEP_PERIOD / 2,
            alarm_firing: false,
            watch_woke_at: None,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.fleet.now
    }

    /// Writes the cluster's row, as a user would.
    pub fn put_spec(&mut self, document: Value) {
        self.limits = spec::parse_with(&document, &self.fleet.catalog).spec.or(self.limits.take());
        let cluster = self.fleet.cluster_name.clone();
        self.publish(Function::SpecChange, &payloads::stream_record(&cluster), Duration::ZERO);
        self.specs.insert(cluster, document);
    }

    pub fn status(&self) -> Status {
        let item = self.state.get(Key { cluster: &self.fleet.cluster_name, item: STATUS });
        item.and_then(|item| store::decode(item).ok()).unwrap_or_default()
    }

    pub fn deliver(&mut self, function: Function, payload: Value, delay: Duration) {
        self.deliveries.push(Delivery { function, payload, due: self.now() + delay, attempts: 0 });
    }

    pub(crate) fn next_change(&self) -> Timestamp {
        let deliveries = self.deliveries.iter().map(|delivery| delivery.due);
        deliveries
            .chain(self.fleet.next_change())
            .chain(self.cluster.next_change(self.now()))
            .fold(self.next_sweep, Timestamp::min)
    }

    pub(crate) fn advance_to(&mut self, time: Timestamp) {
        self.record.pass_time(&self.fleet, &self.cluster, time);
        self.fleet.now = time;
        self.settle();
        if time >= self.next_sweep {
            self.next_sweep = self.next_sweep + SWEEP_PERIOD;
            self.deliver(Function::PendingPods, payloads::sweep(time), Duration::ZERO);
        }
    }

    /// Lets AWS and Kubernetes react to whatever just changed.
    pub fn settle(&mut self) {
        let now = self.now();
        self.fleet.advance(now);
        for signal in std::mem::take(&mut self.fleet.signals) {
            self.audit_ending(&signal);
            self.publish(Function::Interruption, &payloads::of_signal(&signal, now), self.event_delay);
        }
        self.cluster.advance(now, &self.fleet.running);
        // An alarm acts on transitions only, so one stuck pod masks all later demand.
        let pending = self.cluster.pods.iter().any(|life| life.instance.is_none());
        if !std::mem::replace(&mut self.alarm_firing, pending) && pending {
            self.publish(Function::PendingPods, &payloads::alarm(&self.fleet.cluster_name, now), METRIC_LAG);
        }
        let just_refused = self.cluster.pods.iter().any(|life| life.instance.is_none() && life.pod.created_at == now);
        if just_refused
            && self.limits.as_ref().is_some_and(|spec| spec.pod_watch)
            && self.watch_woke_at.replace(now) != Some(now)
        {
            self.deliver(
                Function::Reconcile,
                payloads::queue_message(&Wake::of(&self.fleet.cluster_name).body()),
                WATCH_LAG,
            );
        }
        self.record.note_peak(&self.fleet);
        self.record.narrate(&self.fleet, &self.cluster);
    }

    /// An Auto Scaling call, audited against the caps.
    pub(crate) fn change_pool(&mut self, scaling_group: &str, change: &PoolChange) -> Outcome<()> {
        let owned = |fleet: &Fleet| {
            charged_gpus(fleet).into_iter().map(|(group, gpus)| (group.to_owned(), gpus)).collect::<BTreeMap<_, _>>()
        };
        let (before, cost_before) = (owned(&self.fleet), charged_cost(&self.fleet));
        self.fleet.change(scaling_group, change)?;
        let after = owned(&self.fleet);
        let Some(spec) = &self.limits else { return Ok(()) };
        let cost = charged_cost(&self.fleet);
        if cost > cost_before && spec.max_hourly_cost.is_some_and(|limit| cost > limit + ROUNDING_USD) {
            self.record
                .violations
                .push(format!("at {} s, a request took the cost to ${cost:.2} an hour", self.elapsed()));
        }
        let total: GpuCount = after.values().copied().sum();
        for (group, &gpus) in after.iter().filter(|(group, gpus)| before.get(*group) < Some(gpus)) {
            if gpus > spec.gpu_policy_max_per_group + spec.gpu_policy_surge
                || total > spec.gpu_policy_max_total + spec.gpu_policy_surge
            {
                self.record.violations.push(format!(
                    "at {} s, a request took {group} to {gpus} and the cluster to {total}",
                    self.elapsed()
                ));
            }
        }
        Ok(())
    }

    fn audit_ending(&mut self, signal: &Signal) {
        let Signal::Ended { instance, ending: ending @ (Ending::Terminated | Ending::ScaledIn), noticed: false } =
            signal
        else {
            return;
        };
        if self.limits.as_ref().is_some_and(|spec| spec.lifecycle == Lifecycle::Destroy) {
            return;
        }
        if let Some(life) = self.cluster.pods.iter().find(|life| life.instance.as_ref() == Some(instance)) {
            self.record.violations.push(format!(
                "at {} s, {instance} ended ({ending:?}) under {}",
                self.elapsed(),
                life.pod.name
            ));
        }
    }

    fn elapsed(&self) -> u64 {
        self.now().since(START).as_secs()
    }

    fn publish(&mut self, function: Function, payload: &Value, delay: Duration) {
        for _ in 0..self.event_copies {
            self.deliver(function, payload.clone(), delay);
        }
    }
}
