//! Everything outside Spotfall, moved forward together.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use spotfall_core::reason::DisruptionReason;
use spotfall_core::spec;
use spotfall_core::time::{Timestamp, seconds};
use spotfall_core::units::InstanceId;

use spotfall_engine::events::Wake;
use spotfall_engine::handlers::TIMER_PERIOD;
use spotfall_engine::ports::{Key, Stack};
use spotfall_engine::status::Status;
use spotfall_engine::store::{self, INVENTORY, Inventory, MEMORY, Remembered, STATUS};
use spotfall_engine::telemetry::{Metric, Outgoing};

use crate::audit::{Limits, MaintenanceEvent};
use crate::bill::Terms;
use crate::cluster::Cluster;
use crate::controls::OnCall;
use crate::faults::Lag;
pub use crate::faults::{Call, Fate, Interceptor};
use crate::flaws::Flaw;
use crate::fleet::{Fleet, Signal};
use crate::record::Record;
pub use crate::services::{Delivery, Function, StateTable};
use crate::{START, payloads};

/// How long the scheduler's metric takes to reach an alarm. It is not documented.
const METRIC_LAG: Duration = seconds(90);
pub const CALL_TIME: Duration = Duration::from_millis(30);
/// When the timer first comes. It is off the minute, so that it does not coincide with every step of a trace.
pub const FIRST_TICK: Duration = seconds(TIMER_PERIOD.as_secs() / 2);
const MOST_LATENESS_S: u64 = 150;

/// The pod watch function is not run. Its wake-up is modelled, as coming this long after a refusal.
const WATCH_LAG: Duration = seconds(2);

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
    /// What has been sent to EventBridge.
    pub published: Vec<Outgoing>,
    /// The last value of each, of the cluster or the deployment.
    pub metrics: BTreeMap<Metric, f64>,
    /// As the functions would log them. They are kept only once this is set.
    pub metric_lines: Option<Vec<Value>>,
    /// Sees every call first. It may change the world, to stage a race.
    pub interceptor: Option<Interceptor>,
    /// How many times each event and alarm is delivered: 0 loses them all. The timer always comes.
    pub event_copies: u32,
    pub event_delay: Duration,
    /// Calls that changed AWS or Kubernetes.
    pub infrastructure_writes: u64,
    /// If set, events and messages are lost, doubled, late and so reordered, by these dice.
    pub unruly_delivery: Option<fastrand::Rng>,
    /// What each round trip of a pass takes. The clock shows whole seconds.
    pub call_time: Duration,
    /// How far apart a pass's lists of nodes and of pods are read.
    pub list_gap: Duration,
    pub limits: Limits,
    pub flaw: Option<Flaw>,
    pub(crate) on_call: OnCall,
    pub(crate) lag: Lag,
    next_tick: Timestamp,
    alarm_firing: bool,
    watch_woke_at: Option<Timestamp>,
}

/// The little that the audit takes from Spotfall's memory: what it says that it is doing to a node, and since when.
pub(crate) struct Books(Remembered);

impl Books {
    pub fn drain_of(&self, id: &InstanceId) -> Option<(DisruptionReason, Timestamp)> {
        self.0.memory.disruption.drains.get(id).map(|drain| (drain.reason, drain.since))
    }

    pub fn is_under_repair(&self, id: &InstanceId) -> bool {
        self.0.memory.disruption.broken.get(id).is_some_and(|broken| broken.under_repair)
    }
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
            published: Vec::new(),
            metrics: BTreeMap::new(),
            metric_lines: None,
            interceptor: None,
            event_copies: 1,
            event_delay: seconds(1),
            infrastructure_writes: 0,
            unruly_delivery: None,
            call_time: CALL_TIME,
            list_gap: Duration::ZERO,
            limits: Limits::default(),
            flaw: None,
            on_call: OnCall::default(),
            lag: Lag::default(),
            next_tick: START + FIRST_TICK,
            alarm_firing: false,
            watch_woke_at: None,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.fleet.now
    }

    /// Writes the cluster's row, as a user would.
    pub fn put_spec(&mut self, document: Value) {
        self.limits.written = spec::parse_with(&document, &self.fleet.catalog).spec.or(self.limits.written.take());
        if let Some(spec) = &self.limits.written {
            self.record.terms = Terms::of(spec, &self.fleet.catalog);
        }
        let cluster = self.fleet.cluster_name.clone();
        self.publish(Function::SpecChange, &payloads::stream_record(&cluster), Duration::ZERO);
        self.specs.insert(cluster, document);
    }

    /// Leaves the pools to someone else: no function is given any more work, and no cap is audited.
    pub fn uninstall(&mut self) {
        self.specs.clear();
        self.deliveries.clear();
        (self.event_copies, self.limits) = (0, Limits::default());
    }

    pub fn status(&self) -> Status {
        self.stored(STATUS)
    }

    pub fn inventory(&self) -> Inventory {
        self.stored(INVENTORY)
    }

    pub(crate) fn books(&self) -> Books {
        Books(self.stored(MEMORY))
    }

    pub(crate) fn stored<T: DeserializeOwned + Default>(&self, item: &str) -> T {
        let item = self.state.get(Key { cluster: &self.fleet.cluster_name, item });
        item.and_then(|item| store::decode(item).ok()).unwrap_or_default()
    }

    pub fn deliver(&mut self, function: Function, payload: Value, delay: Duration) {
        self.deliveries.push(Delivery { function, payload, due: self.now() + delay, attempts: 0 });
    }

    pub(crate) fn next_change(&self) -> Timestamp {
        self.deliveries.iter().map(|delivery| delivery.due).fold(self.next_change_by_itself(), Timestamp::min)
    }

    fn next_change_by_itself(&self) -> Timestamp {
        (self.lag.next_landing().into_iter())
            .chain(self.fleet.next_change())
            .chain(self.cluster.next_change(self.now()))
            .fold(self.next_tick, Timestamp::min)
    }

    pub(crate) fn advance_to(&mut self, time: Timestamp) {
        self.record.pass_time(&self.fleet, &self.cluster, time);
        self.keep_for_stale_reads(time);
        self.fleet.now = time;
        self.settle();
        self.land_late_writes();
        if time >= self.next_tick {
            self.next_tick = self.next_tick + TIMER_PERIOD;
            self.repair_by_eks();
            self.audit_purchases();
            self.audit_held_nodes();
            self.audit_lingering();
            self.deliver(Function::PendingPods, payloads::timer(time), Duration::ZERO);
        }
    }

    /// Lets the world go on while a function waits for a call. What falls due meanwhile is handed out afterwards.
    pub(crate) fn wait_until(&mut self, time: Timestamp) {
        while self.now() < time {
            self.advance_to(self.next_change_by_itself().min(time));
        }
    }

    /// Lets AWS and Kubernetes react to whatever just changed.
    pub fn settle(&mut self) {
        let now = self.now();
        self.fleet.advance(now);
        for signal in std::mem::take(&mut self.fleet.signals) {
            self.audit_ending(&signal);
            if let Signal::AtRisk { instance } = &signal {
                self.record.note(now, format!("AWS says that {instance} is at risk"));
            }
            let event = payloads::of_signal(&signal, now);
            let arrives_at = self.publish(Function::Interruption, &event, self.event_delay);
            if let Signal::Maintenance { instance, starts_at } = signal {
                let fate = arrives_at.map_or("is lost".to_owned(), |at| format!("takes {} s", at.since(now).as_secs()));
                let lead = starts_at.since(now).as_secs();
                self.record.note(now, format!("AWS schedules maintenance on {instance} in {lead} s; the event {fate}"));
                let event = MaintenanceEvent { instance, starts_at, body: event.to_string(), handled_at: None };
                self.limits.maintenance.extend(arrives_at.map(|_| event));
            }
        }
        self.cordon_for_zonal_shift();
        self.cluster.advance(&self.fleet);
        // An alarm acts on transitions only, so one stuck pod masks all later demand.
        let pending = self.cluster.pods.iter().any(|life| life.instance.is_none());
        if !std::mem::replace(&mut self.alarm_firing, pending) && pending {
            self.publish(Function::PendingPods, &payloads::alarm(&self.fleet.cluster_name, now), METRIC_LAG);
        }
        let just_refused = self.cluster.pods.iter().any(|life| life.instance.is_none() && life.pod.created_at == now);
        let just_requested = self.cluster.requests.last().is_some_and(|request| request.created_at == now);
        if (just_refused || just_requested)
            && self.limits.written.as_ref().is_some_and(|spec| spec.pod_watch)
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

    /// Each copy of an event or a message, by how late it comes. Only events are ever lost.
    pub(crate) fn copies(&mut self, fewest: u32) -> Vec<Duration> {
        let Some(dice) = &mut self.unruly_delivery else { return vec![Duration::ZERO] };
        let copies = if dice.u8(..4) == 0 { dice.u32(fewest..=3) } else { 1 };
        (0..copies).map(|_| seconds(if dice.u8(..4) == 0 { dice.u64(..=MOST_LATENESS_S) } else { 0 })).collect()
    }

    /// Returns when the first copy arrives, if any does.
    pub(crate) fn publish(&mut self, function: Function, payload: &Value, delay: Duration) -> Option<Timestamp> {
        let copies: Vec<_> = (0..self.event_copies).flat_map(|_| self.copies(0)).collect();
        copies.iter().for_each(|&lateness| self.deliver(function, payload.clone(), delay + lateness));
        copies.into_iter().min().map(|lateness| self.now() + delay + lateness)
    }
}
