//! One pass over one cluster: observe, plan, check, commit, apply.

use std::cell::RefCell;
use std::time::Duration;

use aws_lambda_events::sqs::SqsBatchResponse;
use futures::channel::oneshot;
use futures::future::{LocalBoxFuture, OptionFuture};
use serde_json::Value;
use spotfall_core::announce;
use spotfall_core::layout::Fleets;
use spotfall_core::names::fingerprint;
use spotfall_core::pool::Pool;
use spotfall_core::reason::Decision;
use spotfall_core::spec::{Lifecycle, Spec};
use spotfall_core::time::{Timestamp, seconds};
use spotfall_core::units::PoolName;
use spotfall_core::wake::Wake;
use spotfall_launch::fleets::Answer;
use spotfall_launch::node_groups::ScalingGroup;

use crate::announcer::{self, News};
use crate::apply::{Applied, CALL_DEADLINE, apply, record};
use crate::capacity::{self, MAX_LISTED, listed};
use crate::evacuation::{Evacuated, Evacuation};
use crate::handlers::wake;
use crate::interruptions;
use crate::observe::{Observation, Pools, observe, zonal_shifts};
use crate::ports::{Alarms, AutoScaling, Connector, Ec2, EventBus, Kubernetes, Queue, Table, ZonalShifts};
use crate::prices;
use crate::round::{Round, Snapshot, Violation, decide};
use crate::selftest::{self, Selftest};
use crate::status::{self, CapacityStatus, Status};
use crate::store::{ACCEPTED, Accepted, HistoryEntry, INVENTORY, Inventory, MEMORY, Remembered, STATUS, Store, Stored};
use crate::telemetry::{self, Metric, Outgoing, Scope};
use crate::usage::{self, Visit};
use crate::worker::Worker;
use crate::{Context, Fault, FaultKind, Outcome};

/// The function's timeout of 30 s, and time for a call that it left in flight to land.
pub const LEASE: Duration = seconds(35);
/// No round starts after this, so that the last one ends inside the timeout.
const ROUND_DEADLINE: Duration = seconds(12);
/// A pass that runs later than this past the deadline leaves its Kubernetes Events out.
const EVENTS_GRACE: Duration = seconds(5);
const MAX_ROUNDS: u32 = 8;
const AFTER_A_FLEET: Duration = seconds(1);

pub struct Reconcile<'a> {
    pub context: Context<'a>,
    pub table: &'a dyn Table,
    pub auto_scaling: &'a dyn AutoScaling,
    pub ec2: &'a dyn Ec2,
    pub alarms: &'a dyn Alarms,
    pub zonal_shifts: &'a dyn ZonalShifts,
    pub kubernetes: &'a dyn Connector,
    pub bus: &'a dyn EventBus,
}

impl Reconcile<'_> {
    /// Boxed, or every crate that awaits it would compile the whole pass again.
    pub fn handle<'s>(&'s self, batch: &'s Value) -> LocalBoxFuture<'s, SqsBatchResponse> {
        Box::pin(self.serve(batch))
    }

    async fn serve(&self, batch: &Value) -> SqsBatchResponse {
        let started = self.context.clock.now();
        let worker = Worker {
            context: self.context,
            table: self.table,
            queue: Queue::Reconcile,
            name: "reconcile",
            lease: LEASE,
        };
        let (begun, visits) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
        let read = async |store: Store<'_>| {
            let (accepted, inventory, selftest) = futures::try_join!(
                store.read(ACCEPTED),
                store.read_or_default(INVENTORY),
                selftest::Request::read(store)
            )?;
            // Before the lease is had, since taking over that of a pass that timed out is slow too.
            begun.borrow_mut().push(Visit::under_way(store.cluster, accepted.value.as_ref(), &inventory.value));
            Outcome::Ok(((accepted.value, inventory.value), selftest))
        };
        let pass = async |store: Store<'_>, read: Outcome<((Option<Accepted>, Inventory), _)>| {
            let (read, selftest) = read?;
            let mut visit = Visit::of(store.cluster, read.0.as_ref(), &read.1);
            let next = self.run(&worker, store, read, selftest, started, &mut visit).await;
            visits.borrow_mut().push(visit);
            let next = next?;
            self.context.metrics.record(Scope::Deployment, &[(Metric::Passes, 1.0)]);
            Ok(next)
        };
        let response = usage::beside(self, worker.serve_with(batch, read, pass), &begun, started).await;
        usage::record(self, visits.take(), started).await;
        response
    }

    async fn run(
        &self,
        worker: &Worker<'_>,
        store: Store<'_>,
        (accepted, inventory): (Option<Accepted>, Inventory),
        selftest: Option<selftest::Request>,
        started: Timestamp,
        visit: &mut Visit,
    ) -> Outcome<Option<Timestamp>> {
        let Inventory { endpoint, zonal_shift_arn, pools, fleets, proposed, proposed_fleets, priced_at, .. } =
            inventory;
        let (Some(Accepted { mut spec, .. }), Some(endpoint)) = (accepted, endpoint) else { return Ok(None) };
        let is_active = spec.lifecycle == Lifecycle::Active;
        // An active pass reads its memory beside the rest, which saves a round trip.
        let remembered = if is_active { None } else { Some(store.read_or_default::<Remembered>(MEMORY).await?) };
        // Whatever Spotfall was in the middle of is let go before it stops acting.
        if remembered.as_ref().is_some_and(|remembered| remembered.value.memory.holds_anything()) {
            spec.lifecycle = Lifecycle::Paused;
        } else if spec.lifecycle.is_hands_off() {
            return Ok(None);
        }
        let selftest = Selftest::lay_over(&mut spec, selftest.filter(|_| is_active), store, started).await?;
        let is_observing = spec.lifecycle == Lifecycle::Observe;
        let in_use = proposed_fleets.as_ref().filter(|_| is_observing).or(fleets.as_ref());
        let of_fleets = in_use.map(Fleets::pools).unwrap_or_default();
        let mut pools = Pools { of_node_groups: pools, of_fleets, fleets };
        let price_fault = priced_at.filter(|_| is_active).and_then(|at| {
            prices::expire(&mut pools.of_fleets, at, started).or(prices::expire(&mut pools.of_node_groups, at, started))
        });
        let kubernetes = self.kubernetes.connect(store.cluster, &endpoint).await;
        let kubernetes = kubernetes.as_deref();
        let (planned, has_planned) = oneshot::channel();
        let mut pass = Pass {
            ports: self,
            store,
            spec: &spec,
            pools: &pools,
            proposed: if is_observing { &proposed } else { &[] },
            zonal_shift_arn: zonal_shift_arn.as_deref(),
            kubernetes,
            started,
            planned: Some(planned),
            selftest,
            unlisted: None,
            unread: Vec::new(),
            news: News::default(),
            outgoing: Vec::new(),
            seen: None,
            last_round: &mut visit.round,
            has_memory: remembered.is_some(),
            remembered: remembered.unwrap_or_default(),
            confirmed: Vec::new(),
            failures: Vec::new(),
        };
        let evacuation = kubernetes.ok().filter(|_| is_active).map(|kubernetes| Evacuation {
            ports: self,
            store,
            spec: &spec,
            pools: &pools,
            kubernetes,
            started,
        });
        let (outcome, evacuated) = pass.run_beside(evacuation, has_planned).await;
        pass.failures.extend(evacuated.faults);
        interruptions::add_events(&mut pass.outgoing, &evacuated.annotations, self.context, store.cluster);
        // A pass that fails is retried on a schedule that knows nothing of a notice's deadline.
        if let Some(time) = evacuated.wake {
            pass.failures.extend(worker.schedule(store, time).await.err());
        }
        if let Some(selftest) = pass.selftest.take() {
            let faults = outcome.as_ref().err().into_iter().chain(&pass.unread).chain(&pass.failures).collect();
            let reported = selftest.report(self, store, pass.unlisted.as_ref(), faults).await;
            pass.failures.extend(reported.err());
        }
        if !pass.outgoing.is_empty() {
            pass.failures.extend(self.bus.publish(&pass.outgoing).await.err());
        }

        let failures: Vec<_> = outcome
            .as_ref()
            .err()
            .into_iter()
            .chain(&pass.unlisted)
            .chain(&pass.unread)
            .chain(&price_fault)
            .chain(&pass.failures)
            .take(MAX_LISTED)
            .map(Fault::to_string)
            .collect();
        // A pass that could not see Kubernetes ends well, but has scaled for no pod.
        if outcome.is_ok() && pass.unlisted.is_some() && is_active {
            telemetry::report_failed_pass(self.context.metrics, store.cluster);
        }
        let seen = pass.seen.filter(|_| outcome.is_ok());
        if let Some(capacity) = &seen {
            telemetry::report_capacity(self.context.metrics, store.cluster, &spec, capacity);
        }
        status::update(store, self.context.clock.now(), |status| {
            let capacity = seen.clone().or(status.capacity.take()).unwrap_or_default();
            status.capacity = Some(CapacityStatus { failures: failures.clone(), ..capacity });
        })
        .await?;
        let wake = outcome?;
        Ok(match spec.lifecycle {
            Lifecycle::Observe => None,
            _ if wake.again => Some(self.context.clock.now()),
            _ => wake.earliest,
        })
    }
}

struct Pass<'a> {
    ports: &'a Reconcile<'a>,
    store: Store<'a>,
    spec: &'a Spec,
    pools: &'a Pools,
    proposed: &'a [Pool],
    zonal_shift_arn: Option<&'a str>,
    kubernetes: Result<&'a dyn Kubernetes, &'a Fault>,
    started: Timestamp,
    /// Tells the evacuation that it is not needed.
    planned: Option<oneshot::Sender<()>>,
    selftest: Option<Selftest>,
    /// Once Kubernetes has failed to list, later rounds do not wait for it again.
    unlisted: Option<Fault>,
    /// What else the last round could not read.
    unread: Vec<Fault>,
    news: News,
    outgoing: Vec<Outgoing>,
    /// By the last round.
    seen: Option<CapacityStatus>,
    last_round: &'a mut Option<(Snapshot, Round)>,
    has_memory: bool,
    remembered: Stored<Remembered>,
    /// The pools whose changes in the last round are known to have landed.
    confirmed: Vec<PoolName>,
    failures: Vec<Fault>,
}

impl Pass<'_> {
    async fn run_beside(
        &mut self,
        evacuation: Option<Evacuation<'_>>,
        has_planned: oneshot::Receiver<()>,
    ) -> (Outcome<Wake>, Evacuated) {
        let rounds = async {
            let outcome = self.run().await;
            self.planned = None;
            outcome
        };
        let beside = OptionFuture::from(evacuation.as_ref().map(|evacuation| evacuation.unless(has_planned)));
        let (outcome, evacuated) = futures::join!(rounds, beside);
        let evacuated = match (evacuated.flatten(), &evacuation) {
            (Some(evacuated), _) => evacuated,
            // The first round had a plan, and a later one had none.
            (None, Some(evacuation)) if outcome.is_err() || self.unlisted.is_some() => evacuation.run().await,
            (None, _) => Evacuated::default(),
        };
        (outcome, evacuated)
    }

    async fn run(&mut self) -> Outcome<Wake> {
        let clock = self.ports.context.clock;
        let deadline = self.started + ROUND_DEADLINE;
        let mut round = 1;
        loop {
            let wake = self.round(round).await?;
            if !wake.again
                || round == MAX_ROUNDS
                || clock.now() >= deadline
                || self.spec.lifecycle == Lifecycle::Observe
            {
                if let Some(kubernetes) = self.kubernetes.ok().filter(|_| clock.now() < deadline + EVENTS_GRACE) {
                    let published =
                        announcer::publish(self.store, kubernetes, std::mem::take(&mut self.news), clock.now());
                    self.failures.extend(published.await.err());
                }
                return Ok(wake);
            }
            round += 1;
        }
    }

    async fn observe(&mut self, number: u32) -> Outcome<Snapshot> {
        let (context, kubernetes) = (self.ports.context, self.unlisted.as_ref().map_or(self.kubernetes, Err));
        let memory = OptionFuture::from((!self.has_memory).then(|| self.store.read_or_default(MEMORY)));
        // Later rounds go by memory.
        let shifts = OptionFuture::from((number == 1).then(|| zonal_shifts(self.ports, self.zonal_shift_arn)));
        let (observation, memory, shifts) =
            futures::join!(observe(self.ports, self.store, self.spec, self.pools, kubernetes), memory, shifts);
        if let Some(remembered) = memory.transpose()? {
            (self.remembered, self.has_memory) = (remembered, true);
        }
        let Observation { mut snapshot, kubernetes_fault, faults } = observation?;
        (self.unlisted, self.unread) = (kubernetes_fault, faults);
        if let Some((selftest, read)) = self.selftest.as_mut().zip(shifts.as_ref()) {
            selftest.note_shifts(read);
        }
        self.failures.extend(shifts.transpose().map(|shifts| snapshot.zonal_shifts = shifts).err());
        snapshot.round = fingerprint(&[self.store.cluster, context.invocation, &format!("{} {number}", self.started)]);
        for pool in self.proposed {
            snapshot.pools.push(pool.clone());
            snapshot.scaling_groups.insert(pool.name.clone(), ScalingGroup::default());
        }
        let launches = &self.remembered.value.memory.fleets;
        // Leaving it out would hide its GPUs from the caps.
        if let Some(pool) = self.pools.fleets.as_ref().and_then(|fleets| snapshot.recover_pools(fleets, launches)) {
            wake(context, Queue::Provision, self.store.cluster).await?;
            let cause = "its instance type is not known, which the provisioner will look up";
            return Err(Fault::new(FaultKind::Conflict, format!("count {pool}"), cause));
        }
        Ok(snapshot)
    }

    async fn round(&mut self, number: u32) -> Outcome<Wake> {
        // Before the next is read, as two views of a large cluster would double a pass's memory.
        *self.last_round = None;
        let snapshot = self.observe(number).await?;
        let mut round = self.act_on(&snapshot, number).await?;
        if let Some(selftest) = &mut self.selftest {
            selftest.look(&snapshot, &mut round, self.ports.context.clock.now());
        }
        Ok(self.last_round.insert((snapshot, round)).1.wake)
    }

    async fn act_on(&mut self, snapshot: &Snapshot, number: u32) -> Outcome<Round> {
        let (kubernetes, now) = (self.kubernetes, self.ports.context.clock.now());

        let mut memory = self.remembered.value.memory.clone();
        for pool in self.confirmed.drain(..) {
            memory.pools.entry(pool).or_default().node_group.raise_in_doubt = None;
        }
        let mut round = decide(self.spec, snapshot, &memory, now).map_err(Violation::into_fault)?;
        self.seen = Some(capacity::status(self.spec, snapshot, &round));
        if self.spec.lifecycle == Lifecycle::Observe {
            return self.record_withheld(&round, now).await.and(Ok(round));
        }
        self.store.replace(MEMORY, &mut self.remembered, Remembered { memory: round.memory.clone() }).await?;
        if let Some(planned) = self.planned.take().filter(|_| snapshot.kubernetes.is_some()) {
            // Nothing listens once the evacuation has begun its calls.
            planned.send(()).ok();
        }
        let stops_a_rollout = round.decisions.iter().any(|decision| matches!(decision, Decision::StopRollout { .. }));
        if stops_a_rollout || round.memory.narrower.asks_for_more_than(&memory.narrower) {
            self.failures.extend(wake(self.ports.context, Queue::Provision, self.store.cluster).await.err());
        }

        let deadline = self.started + CALL_DEADLINE;
        let Applied { faults, mut confirmed, answers } =
            apply(self.ports, self.store, kubernetes, snapshot, &round, deadline).await;
        // This round's calls say nothing of an earlier one's.
        confirmed.retain(|pool| memory.pools.get(pool).is_none_or(|before| before.node_group.raise_in_doubt.is_none()));
        self.confirmed = confirmed;
        let settled = self.settle(snapshot, &mut round, answers).await;
        // The logs have it too, and a failover must not stop for its own record.
        self.failures.extend(record(self.ports, self.store, (now, number), &round, &faults).await.err());
        self.failures.extend(faults);
        self.news.decisions.extend(announce::decisions(&round.decisions, snapshot.kubernetes.as_ref()));
        self.news.waits = announce::waits(&round.waits, &round.pod_waits, snapshot.kubernetes.as_ref());
        let (context, cluster) = (self.ports.context, self.store.cluster);
        interruptions::add_events(&mut self.outgoing, &round.annotations, context, cluster);
        self.outgoing.extend(round.decisions.iter().filter_map(|decision| Outgoing::of(decision, context, cluster)));
        settled.map(|()| round)
    }

    /// Stores what the fleets answered. After a refusal, the next round asks elsewhere at once.
    async fn settle(&mut self, snapshot: &Snapshot, round: &mut Round, answers: Vec<Answer>) -> Outcome<()> {
        if answers.is_empty() {
            return Ok(());
        }
        let now = self.ports.context.clock.now();
        for (request, answer) in round.requests.iter().zip(answers) {
            let decisions = round.memory.fleets.settle(&request.token, answer, &snapshot.fleet_pools, now);
            decisions.iter().for_each(|decision| tracing::info!(%decision));
            round.wake.again |= decisions.iter().any(|decision| matches!(decision, Decision::Withdraw { .. }));
            round.decisions.extend(decisions);
        }
        // What came may not be the first choice, and a request that got no answer is sent again.
        round.wake.at(now + AFTER_A_FLEET);
        self.seen = Some(capacity::status(self.spec, snapshot, round));
        self.store.replace(MEMORY, &mut self.remembered, Remembered { memory: round.memory.clone() }).await
    }

    /// Keeps what was seen and nothing that was decided, and notes each new set of decisions once.
    async fn record_withheld(&mut self, round: &Round, now: Timestamp) -> Outcome<()> {
        let memory = self.remembered.value.memory.clone().with_timers_of(&round.memory);
        self.store.replace(MEMORY, &mut self.remembered, Remembered { memory }).await?;
        let decisions = listed(&round.decisions);
        if decisions.is_empty() {
            return Ok(());
        }
        let before = self.store.read_or_default::<Status>(STATUS).await?.value.capacity.unwrap_or_default();
        if before.withheld == decisions {
            return Ok(());
        }
        let pass = self.ports.context.invocation.to_owned();
        let entry = HistoryEntry { at: now, pass, decisions, failures: Vec::new(), withheld: true };
        self.store.add_history(&entry, 1).await
    }
}
