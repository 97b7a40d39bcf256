//! Reads AWS and Kubernetes into a snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use spotfall_core::capacity::Overdue;
use spotfall_core::controls::Control;
use spotfall_core::fleet::FleetPoolKey;
use spotfall_core::layout::Fleets;
use spotfall_core::notice::Notice;
use spotfall_core::pool::Pool;
use spotfall_core::spec::Spec;
use spotfall_core::time::seconds;
use spotfall_core::units::{InstanceId, PoolName, count};
use spotfall_launch::fleets::FleetInstance;
use spotfall_launch::node_groups::{Instance, InstanceState, ScalingGroup};

use crate::handlers::wake;
use crate::pass::Reconcile;
use crate::ports::{Kubernetes, Queue, RunningInstance};
use crate::round::Snapshot;
use crate::store::Store;
use crate::{Fault, FaultKind, Outcome};

/// A failover waits no longer than this to hear of zonal shifts.
const SHIFTS_WAIT: Duration = seconds(2);

pub(crate) struct Observation {
    pub snapshot: Snapshot,
    /// Why the snapshot has no view of Kubernetes.
    pub kubernetes_fault: Option<Fault>,
    /// What else could not be read. The plan does without it.
    pub faults: Vec<Fault>,
}

/// What the provisioner has built.
#[derive(Default)]
pub(crate) struct Pools {
    pub of_node_groups: Vec<Pool>,
    pub of_fleets: Vec<Pool>,
    pub fleets: Option<Fleets>,
}

impl Pools {
    /// With nothing observed yet.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { pools: self.of_node_groups.clone(), fleet_pools: self.of_fleets.clone(), ..Snapshot::default() }
    }
}

/// Fails only if the instances or the state table cannot be read: without them, the caps are unknown.
pub(crate) async fn observe(
    ports: &Reconcile<'_>,
    store: Store<'_>,
    spec: &Spec,
    pools: &Pools,
    kubernetes: Result<&dyn Kubernetes, &Fault>,
) -> Outcome<Observation> {
    let view = async { kubernetes.map_err(Fault::clone)?.view(spec.has_dra()).await };
    let deployments = kubernetes.ok().filter(|_| spec.hands_over()).map(Kubernetes::deployments_and_quotas);
    let (aws, fleet_instances, advice, mut view, deployments, (firing, alarm_fault)) = futures::join!(
        instances(ports, store, &pools.of_node_groups),
        fleet_instances(ports, store.cluster, pools),
        store.advice_and_controls(),
        view,
        OptionFuture::from(deployments),
        firing(ports, spec)
    );
    let Snapshot { scaling_groups, notices, overdue, .. } = aws?;
    let (advice, controls) = advice?;
    let mut faults = Vec::from_iter(alarm_fault.into_iter().chain(controls.as_ref().err().cloned()));
    if let (Ok(view), Some(deployments)) = (&mut view, deployments) {
        faults.extend(deployments.map(|deployments| view.deployments = Some(deployments)).err());
    }
    let kubernetes_fault = view.as_ref().err().cloned();
    let snapshot = Snapshot {
        scaling_groups,
        fleet_instances: fleet_instances?,
        catalog: pools
            .fleets
            .as_ref()
            .filter(|_| spec.karpenter_labels)
            .map(|it| it.catalog.clone())
            .unwrap_or_default(),
        notices,
        advice,
        controls: controls.ok().map(|stored| stored.controls),
        firing,
        overdue,
        kubernetes: view.ok(),
        ..pools.snapshot()
    };
    Ok(Observation { snapshot, kubernetes_fault, faults })
}

async fn fleet_instances(ports: &Reconcile<'_>, cluster: &str, pools: &Pools) -> Outcome<Vec<FleetInstance>> {
    if pools.fleets.is_none() {
        return Ok(Vec::new());
    }
    let deployment = ports.context.deployment;
    let listed = ports.ec2.fleet_instances(&deployment.tags_for(cluster)).await?;
    let ours = listed.into_iter().filter(|instance| deployment.cluster_of(&instance.tags) == Some(cluster));
    // EC2 lists them in no fixed order, and the planner breaks ties by theirs.
    let by_id: BTreeMap<_, _> =
        ours.filter_map(RunningInstance::of_a_fleet).map(|each| (each.id.clone(), each)).collect();
    Ok(by_id.into_values().collect())
}

/// The snapshot's Auto Scaling groups and notices, with what EC2 says of the instances that should be ending.
async fn instances(ports: &Reconcile<'_>, store: Store<'_>, pools: &[Pool]) -> Outcome<Snapshot> {
    let (groups, notices) = futures::join!(scaling_groups(ports, store.cluster, pools), store.notices());
    let (notices, mut scaling_groups, now) = (notices?, groups?, ports.context.clock.now());
    let is_overdue = |notice: &Notice| notice.overdue_at() <= now && FleetPoolKey::of(&notice.pool).is_none();
    let overdue = || notices.iter().filter(|(_, notice)| is_overdue(notice)).map(|(id, _)| id);
    // One that has a notice is off the caps already.
    let is_leaving = |each: &Instance| each.state == InstanceState::Leaving && !notices.contains_key(&each.id);
    let leaving = scaling_groups.values().flat_map(|group| &group.instances).filter(|each| is_leaving(each));
    let ending: Vec<_> = leaving.map(|each| each.id.clone()).chain(overdue().cloned()).collect();
    let failures = join_all(scaling_groups.values_mut().map(|group| read_failures(ports, group)));
    let (alive, _) = futures::join!(alive(ports, &ending), failures);
    let Some(alive) = alive else { return Ok(Snapshot { scaling_groups, notices, ..Snapshot::default() }) };

    // EKS's lifecycle hook can keep an instance listed as terminating for half an hour after it has ended.
    for group in scaling_groups.values_mut() {
        group.instances.retain(|each| !(is_leaving(each) && alive.get(&each.id) == Some(&false)));
    }
    let state = |id: &InstanceId| if alive.get(id) == Some(&true) { Overdue::Running } else { Overdue::Gone };
    let overdue = overdue().map(|id| (id.clone(), state(id))).collect();
    Ok(Snapshot { scaling_groups, notices, overdue, ..Snapshot::default() })
}

async fn scaling_groups(
    ports: &Reconcile<'_>,
    cluster: &str,
    pools: &[Pool],
) -> Outcome<BTreeMap<PoolName, ScalingGroup>> {
    let names: Vec<_> = pools.iter().filter_map(|pool| pool.scaling_group.clone()).collect();
    let listed = if names.is_empty() { Vec::new() } else { ports.auto_scaling.groups(&names).await? };
    let (tagged, untagged): (Vec<_>, Vec<_>) =
        listed.into_iter().partition(|group| ports.context.deployment.cluster_of(&group.tags) == Some(cluster));
    // Without its tags a group may not be changed, and leaving it out would hide its GPUs from the caps.
    if let Some(group) = untagged.iter().find(|group| !group.is_empty()) {
        wake(ports.context, Queue::Provision, cluster).await?;
        return Err(Fault::new(
            FaultKind::Conflict,
            format!("read {}", group.name),
            "it has lost Spotfall's tags, which the provisioner will put back",
        ));
    }
    let pool_of = |group: &ScalingGroup| pools.iter().find(|pool| pool.scaling_group.as_ref() == Some(&group.name));
    Ok(tagged.into_iter().filter_map(|group| Some((pool_of(&group)?.name.clone(), group))).collect())
}

/// Also while the group looks full: an instance that ends at launch is replaced at once, by another that will.
async fn read_failures(ports: &Reconcile<'_>, group: &mut ScalingGroup) {
    let in_service = count(group.instances.iter().filter(|each| each.state == InstanceState::InService));
    if group.desired > in_service || (group.desired > 0 && count(&group.instances) > in_service) {
        // Without them, a failed launch is still caught once it is late.
        let read = ports.auto_scaling.recent_failures(&group.name).await;
        group.failures = read.inspect_err(|fault| tracing::warn!(%fault)).unwrap_or_default();
    }
}

/// The spec's alarms that are firing, if CloudWatch says, and what is amiss.
async fn firing(ports: &Reconcile<'_>, spec: &Spec) -> (Option<BTreeSet<String>>, Option<Fault>) {
    let names: Vec<_> = spec.alarms.keys().cloned().collect();
    let states = if names.is_empty() { Ok(BTreeMap::new()) } else { ports.alarms.firing(&names).await };
    match states {
        Ok(states) => {
            let missing = names.iter().find(|name| !states.contains_key(*name));
            let fault = missing.map(|name| {
                Fault::new(FaultKind::NotFound, format!("alarms.{name}"), "CloudWatch has no alarm of this name")
            });
            (Some(states.into_iter().filter_map(|(name, firing)| firing.then_some(name)).collect()), fault)
        }
        Err(fault) => (None, Some(fault)),
    }
}

pub(crate) async fn zonal_shifts(ports: &Reconcile<'_>, cluster_arn: Option<&str>) -> Outcome<Vec<Control>> {
    let Some(arn) = cluster_arn else { return Ok(Vec::new()) };
    ports.context.clock.within(SHIFTS_WAIT, "read zonal shifts", ports.zonal_shifts.applied(arn)).await
}

/// Whether each that EC2 knows is alive. `None` if EC2 did not answer.
async fn alive(ports: &Reconcile<'_>, ids: &[InstanceId]) -> Option<BTreeMap<InstanceId, bool>> {
    let found = if ids.is_empty() { Ok(Vec::new()) } else { ports.ec2.instances(ids).await };
    let found = found.inspect_err(|fault| tracing::warn!(%fault)).ok()?;
    Some(found.into_iter().map(|instance| (instance.id.clone(), instance.is_alive())).collect())
}
