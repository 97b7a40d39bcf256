//! Drains the nodes that have a notice when a pass has no plan that does.
//!
//! A plan needs listings of every instance and of the whole cluster, and a notice waits for neither. This needs only the
//! notices, the nodes and their pods. Its calls can be made twice, so it may overlap a plan that is merely slow.

use std::pin::pin;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{Either, OptionFuture, pending, select};
use futures::stream::{self, StreamExt};
use spotfall_core::kubernetes::ClusterView;
use spotfall_core::spec::Spec;
use spotfall_core::time::{Timestamp, seconds};

use crate::apply::{CALL_DEADLINE, NODES_AT_ONCE, apply, record};
use crate::observe::Pools;
use crate::pass::Reconcile;
use crate::ports::Kubernetes;
use crate::round::{self, Annotation, Snapshot};
use crate::store::Store;
use crate::{Fault, Outcome};

/// Most passes have their plan by then, and so pay nothing for this.
const HEAD_START: Duration = seconds(3);
/// From the start of the pass. It leaves time for the evictions.
const READ_DEADLINE: Duration = seconds(16);
/// The API server enforces budgets whether or not they were read, and without Deployments pods are just evicted.
const BUDGETS_WAIT: Duration = seconds(3);
/// After a listing that failed.
const RETRY: Duration = seconds(5);
/// In history, where a plan's rounds count from 1.
const ROUND: u32 = 0;

pub(crate) struct Evacuation<'a> {
    pub ports: &'a Reconcile<'a>,
    pub store: Store<'a>,
    pub spec: &'a Spec,
    pub pools: &'a Pools,
    pub kubernetes: &'a dyn Kubernetes,
    /// Of the pass.
    pub started: Timestamp,
}

#[derive(Default)]
pub(crate) struct Evacuated {
    pub faults: Vec<Fault>,
    /// When an eviction is to be tried again, or a pod's last moment for SIGTERM comes.
    pub wake: Option<Timestamp>,
    pub annotations: Vec<Annotation>,
}

impl Evacuation<'_> {
    /// The pass sends on `planned` once it has a plan that drains, and drops the sender if it will have none.
    /// Returns `None` if the plan came first.
    pub async fn unless(&self, mut planned: oneshot::Receiver<()>) -> Option<Evacuated> {
        if let Either::Left((Ok(()), _)) = select(&mut planned, self.ports.context.clock.after(HEAD_START)).await {
            return None;
        }
        let has_plan = async {
            if planned.await.is_err() {
                pending::<()>().await;
            }
        };
        let seen = match select(pin!(has_plan), pin!(self.observe())).await {
            Either::Left(_) => return None,
            Either::Right((seen, _)) => seen,
        };
        Some(self.drain(seen).await)
    }

    pub async fn run(&self) -> Evacuated {
        self.drain(self.observe().await).await
    }

    /// A node whose pods cannot be listed holds up no other, so there can be faults beside the snapshot.
    async fn observe(&self) -> (Snapshot, Vec<Fault>) {
        let clock = self.ports.context.clock;
        let mut notices = match self.store.notices().await {
            Ok(notices) => notices,
            Err(fault) => return (Snapshot::default(), vec![fault]),
        };
        notices.retain(|_, notice| clock.now() < notice.overdue_at());
        if notices.is_empty() {
            return Default::default();
        }
        let deadline = self.started + READ_DEADLINE;
        let nodes_and_pods = async {
            let mut nodes = self.by(deadline, self.kubernetes.nodes()).await?;
            nodes.retain(|node| node.instance.as_ref().is_some_and(|id| notices.contains_key(id)));
            let lists = stream::iter(&nodes).map(|node| self.by(deadline, self.kubernetes.pods_on(&node.name)));
            let pods: Vec<_> = lists.buffer_unordered(NODES_AT_ONCE).collect().await;
            Outcome::Ok((nodes, pods))
        };
        let soon = clock.now() + BUDGETS_WAIT;
        let deployments = self.spec.hands_over().then(|| self.by(soon, self.kubernetes.deployments_and_quotas()));
        let (listed, budgets, deployments) =
            futures::join!(nodes_and_pods, self.by(soon, self.kubernetes.budgets()), OptionFuture::from(deployments));

        let (mut view, mut faults) = (ClusterView::default(), Vec::new());
        faults.extend(budgets.map(|budgets| view.budgets = budgets).err());
        faults.extend(deployments.transpose().map(|deployments| view.deployments = deployments).err());
        match listed {
            Ok((nodes, lists)) => {
                view.nodes = nodes;
                faults.extend(lists.into_iter().filter_map(|pods| pods.map(|pods| view.pods.extend(pods)).err()));
            }
            Err(fault) => faults.push(fault),
        }
        let mut snapshot = Snapshot { notices, kubernetes: Some(view), ..self.pools.snapshot() };
        if let Some(fleets) = &self.pools.fleets {
            snapshot.recover_pools(fleets, &Default::default());
        }
        (snapshot, faults)
    }

    async fn drain(&self, (snapshot, mut faults): (Snapshot, Vec<Fault>)) -> Evacuated {
        if snapshot.notices.is_empty() {
            return Evacuated { faults, ..Evacuated::default() };
        }
        let now = self.ports.context.clock.now();
        let mut round = match round::evacuate(self.spec, &snapshot, now) {
            Ok(round) => round,
            Err(violation) => return Evacuated { faults: vec![violation.into_fault()], ..Evacuated::default() },
        };
        if !faults.is_empty() {
            round.wake.after(RETRY);
        }
        let deadline = self.started + CALL_DEADLINE;
        faults.extend(apply(self.ports, self.store, Ok(self.kubernetes), &snapshot, &round, deadline).await.faults);
        let recorded = record(self.ports, self.store, (now, ROUND), &round, &faults).await;
        faults.extend(recorded.err());
        Evacuated { faults, wake: round.wake.earliest, annotations: round.annotations }
    }

    async fn by<T>(&self, deadline: Timestamp, list: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let clock = self.ports.context.clock;
        clock.within(deadline.since(clock.now()), "list what a notice drains", list).await
    }
}
