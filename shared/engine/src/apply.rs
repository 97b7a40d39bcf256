//! Makes a round's calls. A failed one is only reported: the next round sees what really happened.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use futures::stream::{self, StreamExt};
use spotfall_core::action::{PodRef, Write};
use spotfall_core::kubernetes::Released;
use spotfall_core::reason::LaunchError;
use spotfall_core::time::{Timestamp, seconds};
use spotfall_core::units::{InstanceId, PoolName};
use spotfall_launch::fleets::{Answer, Reply, shortened};
use spotfall_launch::node_groups::PoolChange;

use crate::capacity::{MAX_LISTED, listed};
use crate::pass::Reconcile;
use crate::ports::{AutoScaling, INSTANCES_PER_TERMINATE, Kubernetes};
use crate::round::{Round, Snapshot};
use crate::store::{HistoryEntry, Store};
use crate::{Fault, FaultKind, Outcome, interruptions};

/// A storm of notices must not open a connection for every pod at once.
pub(crate) const NODES_AT_ONCE: usize = 16;
/// No call starts later than this into a pass, so that it ends inside the timeout with its status written.
pub(crate) const CALL_DEADLINE: Duration = seconds(22);
/// `CreateFleet` has this much longer to answer than any other call.
const FLEET_TAKES_LONGER: Duration = seconds(5);
/// For all the nodes that are not being drained. The next round may have a replacement to ask for, and goes on with them.
const ANNOTATING: Duration = seconds(2);

pub(crate) struct Applied {
    pub faults: Vec<Fault>,
    /// The pools that Auto Scaling took every change to.
    pub confirmed: Vec<PoolName>,
    /// In the order of the round's requests.
    pub answers: Vec<Answer>,
}

pub(crate) async fn apply(
    ports: &Reconcile<'_>,
    store: Store<'_>,
    kubernetes: Result<&dyn Kubernetes, &Fault>,
    snapshot: &Snapshot,
    round: &Round,
    deadline: Timestamp,
) -> Applied {
    round.decisions.iter().for_each(|decision| tracing::info!(%decision));
    let in_time_by = |deadline: Timestamp| {
        let late = || Fault::new(FaultKind::Throttled, "make the remaining calls", "left to the next pass, for time");
        if ports.context.clock.now() < deadline { Ok(()) } else { Err(late()) }
    };
    let in_time = || in_time_by(deadline);
    let mut by_group = BTreeMap::<_, Vec<&PoolChange>>::new();
    for (pool, change) in &round.changes {
        if let Some(group) = snapshot.scaling_groups.get(pool) {
            by_group.entry((pool, &group.name)).or_default().push(change);
        }
    }
    // Pools go side by side, and each pool's calls in order: Auto Scaling refuses overlapping changes.
    let scaling = join_all(by_group.into_iter().map(async |((pool, group), changes)| {
        let mut faults = Vec::new();
        for call in changes.chunk_by(|a, b| share_a_call(a, b)).flat_map(|alike| alike.chunks(INSTANCES_PER_TERMINATE))
        {
            let made = async {
                in_time()?;
                change(ports.auto_scaling, group, call).await
            };
            faults.extend(made.await.err());
        }
        (pool, faults)
    }));
    let tags = &ports.context.deployment.tags_for(store.cluster);
    let fleets = join_all(round.requests.iter().map(async |request| {
        in_time_by(deadline - FLEET_TAKES_LONGER)?;
        ports.ec2.create_fleet(request, tags).await
    }));
    // One by one, since one instance that EC2 does not know yet would fail a whole call.
    let terminations = stream::iter(&round.terminations).map(async |instance| {
        in_time()?;
        ports.ec2.terminate(instance).await
    });
    let annotate = |annotation| async move {
        in_time()?;
        interruptions::annotate(kubernetes.map_err(Fault::clone)?, ports.context.clock, annotation).await
    };
    let drains =
        round.writes.iter().filter_map(|it| if let Write::Drain { node, .. } = it { Some(node) } else { None });
    let mut of_drains = BTreeMap::from_iter(drains.map(|node| (node, None)));
    let mut of_the_rest = Vec::new();
    for annotation in &round.annotations {
        match of_drains.get_mut(&annotation.node) {
            Some(of_drain) => _ = of_drain.get_or_insert(annotation),
            None => of_the_rest.push(annotation),
        }
    }
    let annotations = stream::iter(of_the_rest).map(annotate).buffer_unordered(NODES_AT_ONCE);
    let others = stream::iter(&round.writes).map(async |write| {
        in_time()?;
        match write {
            Write::Drain { node, cordon, release, evict } => {
                let told = of_drains.get(node).copied().flatten().map(annotate);
                drain(kubernetes.map_err(Fault::clone)?, node, *cordon, told, release, evict).await
            }
            Write::Restore { pod } => kubernetes.map_err(Fault::clone)?.restore(pod).await,
            Write::Label { node, labels } => kubernetes.map_err(Fault::clone)?.label(node, labels).await,
            Write::DeletePod { pod, .. } => kubernetes.map_err(Fault::clone)?.delete_pod(pod).await,
            Write::Uncordon { node } => kubernetes.map_err(Fault::clone)?.set_cordon(node, false).await,
            Write::Answer { request, status } => kubernetes.map_err(Fault::clone)?.answer(request, status).await,
            Write::TerminateOverdue { instance } => ports.ec2.terminate(instance).await,
            Write::ForgetNotice { instance } => store.forget_notice(instance).await,
        }
    });
    let (scaling, replies, terminations, others, annotations) = futures::join!(
        scaling,
        fleets,
        terminations.buffer_unordered(NODES_AT_ONCE).collect::<Vec<_>>(),
        others.buffer_unordered(NODES_AT_ONCE).collect::<Vec<_>>(),
        annotations.take_until(ports.context.clock.after(ANNOTATING)).collect::<Vec<_>>()
    );
    let confirmed = scaling.iter().filter(|(_, faults)| faults.is_empty()).map(|(pool, _)| (*pool).clone()).collect();
    let mut faults: Vec<_> = scaling.into_iter().flat_map(|(_, faults)| faults).collect();
    faults.extend(replies.iter().filter_map(|reply| reply.as_ref().err()).cloned());
    faults.extend(terminations.into_iter().chain(others).chain(annotations).filter_map(Result::err));
    faults.dedup();
    faults.iter().for_each(|fault| tracing::warn!(%fault, "an action failed"));
    Applied { faults, confirmed, answers: replies.into_iter().map(answer).collect() }
}

fn answer(reply: Outcome<Reply>) -> Answer {
    let message = |fault: &Fault| shortened(&fault.message);
    match reply {
        Ok(reply) => Answer::Reply(reply),
        Err(fault) if fault.is_transient() => Answer::Unknown,
        Err(fault) if fault.kind == FaultKind::Quota => {
            Answer::Rejected(LaunchError::Quota { message: message(&fault) })
        }
        Err(fault) => Answer::Rejected(LaunchError::Misconfigured { message: message(&fault) }),
    }
}

/// Adds a round to the history, under its time and number, if it decided anything.
pub(crate) async fn record(
    ports: &Reconcile<'_>,
    store: Store<'_>,
    (at, number): (Timestamp, u32),
    round: &Round,
    faults: &[Fault],
) -> Outcome<()> {
    if round.decisions.is_empty() {
        return Ok(());
    }
    let entry = HistoryEntry {
        at,
        pass: ports.context.invocation.to_owned(),
        decisions: listed(&round.decisions),
        failures: faults.iter().take(MAX_LISTED).map(Fault::to_string).collect(),
        withheld: false,
    };
    store.add_history(&entry, number).await
}

fn termination(change: &PoolChange) -> Option<(&InstanceId, bool)> {
    if let PoolChange::Terminate { instance, decrement } = change { Some((instance, *decrement)) } else { None }
}

fn share_a_call(a: &PoolChange, b: &PoolChange) -> bool {
    termination(a).zip(termination(b)).is_some_and(|((_, a), (_, b))| a == b)
}

async fn change(auto_scaling: &dyn AutoScaling, group: &str, call: &[&PoolChange]) -> Outcome<()> {
    if let [only] = call {
        return auto_scaling.change(group, only).await;
    }
    let terminations = call.iter().filter_map(|change| termination(change));
    let instances: Vec<_> = terminations.clone().map(|(instance, _)| instance.clone()).collect();
    auto_scaling.terminate_all(group, &instances, terminations.clone().all(|(_, decrement)| decrement)).await
}

async fn drain(
    kubernetes: &dyn Kubernetes,
    node: &str,
    cordon: bool,
    annotation: Option<impl Future<Output = Outcome<()>>>,
    release: &[(PodRef, Released)],
    evict: &[PodRef],
) -> Outcome<()> {
    // Beside the cordon, the annotation costs no round trip. If it fails, the drain goes on.
    let cordon = OptionFuture::from(cordon.then(|| kubernetes.set_cordon(node, true)));
    let (annotated, cordoned) = futures::join!(OptionFuture::from(annotation), cordon);
    cordoned.transpose()?;
    let releases = join_all(release.iter().map(|(pod, released)| kubernetes.release(pod, *released)));
    let (releases, evictions) = futures::join!(releases, join_all(evict.iter().map(|pod| kubernetes.evict(pod))));
    evictions.into_iter().map(|eviction| eviction.map(drop)).chain(releases).chain(annotated).collect()
}
