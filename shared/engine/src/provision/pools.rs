//! Creates, mends and retires the node groups behind the pools.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use spotfall_core::catalog::Catalog;
use spotfall_core::layout::{self, Ground, Site};
use spotfall_core::names::{GROUP_TAG, POOL_PREFIX, POOL_TAG, ZONE_TAG, fingerprint};
use spotfall_core::notice::Advice;
use spotfall_core::pool::{Pool, PoolState};
use spotfall_core::spec::InterruptionHandling;
use spotfall_core::time::minutes;
use spotfall_core::units::{PoolName, count};
use spotfall_launch::node_groups::{InstanceState, PoolChange, ScalingGroup};

use super::nodes::{NodeSetup, taints_at_start};
use super::{Halt, Run, lacks};
use crate::ports::{NodeGroup, NodeGroupStatus};
use crate::{Fault, FaultKind, Outcome, Tags, selftest};

/// A pass that began before a pool was retired may still grow it. By now any such pass has ended.
const RETIREMENT_GRACE: Duration = minutes(2);
/// A pool that fails again and again is rebuilt only in the first part of each period, to bound the churn.
const REBUILD_PERIOD: Duration = minutes(15);
const REBUILD_WINDOW: Duration = minutes(2);
/// EKS adds these, and they would have Cluster Autoscaler resize our groups.
const AUTOSCALER_TAG_PREFIX: &str = "k8s.io/cluster-autoscaler/";

/// What AWS has for one pool.
#[derive(Clone, Copy)]
struct Found<'a> {
    node_group: &'a NodeGroup,
    scaling: Option<&'a ScalingGroup>,
}

impl Found<'_> {
    fn is_empty(&self) -> bool {
        self.scaling.is_none_or(ScalingGroup::is_empty)
    }
}

/// Auto Scaling lists an instance that has ended for up to half an hour.
fn staying_instances(scaling: &ScalingGroup) -> u32 {
    count(scaling.instances.iter().filter(|instance| instance.state != InstanceState::Leaving))
}

fn succeeds(new: &Pool, old: &Pool) -> bool {
    (&new.group, &new.zone, new.capacity_type) == (&old.group, &old.zone, old.capacity_type)
}

/// Whether what takes over from `old` is built: the pools in its place, or with none there, all that are wanted.
fn is_replaced(old: &Pool, wanted: &[Pool]) -> bool {
    let mut heirs: Vec<_> = wanted.iter().filter(|new| succeeds(new, old)).map(|new| new.state).collect();
    if heirs.is_empty() {
        heirs = wanted.iter().map(|new| new.state).collect();
    }
    are_built(&heirs)
}

pub(super) fn are_built(heirs: &[PoolState]) -> bool {
    heirs.is_empty() || (heirs.contains(&PoolState::Usable) && !heirs.contains(&PoolState::Creating))
}

impl Run<'_> {
    pub(super) async fn converge_pools(
        &mut self,
        ground: Ground<'_>,
        wanted: &[Pool],
        nodes: &NodeSetup<'_>,
    ) -> Result<(), Halt> {
        let node_groups = self.ports.eks.node_groups(self.store.cluster, POOL_PREFIX).await?;
        let (ours, others): (Vec<_>, Vec<_>) = node_groups.into_iter().partition(|group| self.is_ours(&group.tags));
        if let Some(taken) = others.iter().find(|group| wanted.iter().any(|pool| pool.name == group.name)) {
            return Err(Halt::NameTaken { what: format!("the node group {}", taken.name) });
        }
        let names: Vec<_> = ours.iter().filter_map(|group| group.scaling_group.clone()).collect();
        let scaling_groups = self.ports.auto_scaling.groups(&names).await?;
        let scaling_of = |group: &NodeGroup| {
            scaling_groups.iter().find(|scaling| Some(&scaling.name) == group.scaling_group.as_ref())
        };
        let found: BTreeMap<_, _> =
            ours.iter().map(|group| (&group.name, Found { node_group: group, scaling: scaling_of(group) })).collect();

        // Recorded before they are created, so that a run that dies here leaves nothing that a later one cannot find.
        let unrecorded: Vec<_> = wanted
            .iter()
            .filter(|pool| self.recorded(&pool.name).is_none())
            .map(|pool| self.as_found(pool, found.get(&pool.name).copied()))
            .collect();
        self.record(|inventory| inventory.pools.extend(unrecorded)).await?;
        let obsolete = self.obsolete(ground, wanted, &ours);
        let is_busy = |pool: &Pool| found.get(&pool.name).is_some_and(|found| !found.is_empty());

        // One pool's trouble holds up no other. Under a tight quota, the successors of busy pools get the room.
        let mut order: Vec<_> = wanted.iter().collect();
        order.sort_by_key(|pool| !obsolete.iter().any(|old| is_busy(old) && succeeds(pool, old)));
        let mut halts = Vec::new();
        for pool in order {
            let found = found.get(&pool.name).copied();
            halts.extend(self.build(pool, &self.as_found(pool, found), found, nodes, ground.catalog).await.err());
        }
        let quota = halts.iter().position(|halt| matches!(halt, Halt::Fault(fault) if fault.kind == FaultKind::Quota));
        let needed = wanted.len();
        let mut pools: Vec<_> = wanted.iter().map(|pool| self.as_found(pool, found.get(&pool.name).copied())).collect();

        let staying: Vec<_> =
            wanted.iter().chain(obsolete.iter().filter(|pool| found.contains_key(&pool.name))).collect();
        let (groups, awaits_a_fleet) = (self.spec.groups(), self.awaits_a_fleet());
        for pool in obsolete.iter().cloned() {
            let has_heirs = match groups.get(&pool.group) {
                Some(group) if group.is_fleet() => self.has_fleet(&pool.group),
                group => is_replaced(&pool, &pools[..needed]) && (group.is_some() || !awaits_a_fleet),
            };
            // New pools come first, unless the quota leaves room for them only once empty old ones have gone.
            let retire = pool.state == PoolState::Retired || has_heirs || (quota.is_some() && !is_busy(&pool));
            let found = found.get(&pool.name).copied();
            let pool = Pool { outdated: true, ..pool };
            let pool = if retire { self.in_state(&pool, PoolState::Retired) } else { pool };
            if let Some(scaling) = found.and_then(|found| found.scaling) {
                halts.extend(self.claim(&pool, scaling).await.err().map(Halt::from));
            }
            match self.remove_if_due(&pool, found, &staying).await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(fault) => halts.push(fault.into()),
            }
            let node_group = found.map(|found| found.node_group);
            pools.push(Pool {
                scaling_group: node_group.and_then(|group| group.scaling_group.clone()),
                updating: node_group.is_some_and(|group| group.status == NodeGroupStatus::Updating),
                repaired_by_eks: node_group.is_some_and(|group| group.repairs),
                ..pool
            });
        }
        let retiring = pools.len() - needed;
        let size = |pool: &Pool| found.get(&pool.name).and_then(|found| found.scaling).map_or(0, staying_instances);
        self.report.sizes = Some(pools.iter().map(|pool| (pool.clone(), size(pool))).collect());
        self.report
            .output("node_groups", ours.iter().map(|group| (&group.name, group.status)).collect::<BTreeMap<_, _>>());
        let has_repair = |pool: &&Pool| groups.get(&pool.group).is_some_and(|group| group.repair);
        self.report.warnings.extend(pools.iter().filter(|pool| pool.repaired_by_eks).filter(has_repair).map(|pool| {
            format!(
                "EKS's node repair is on for the node group {}, so Spotfall leaves its broken nodes to EKS",
                pool.name
            )
        }));
        self.record(|inventory| inventory.pools = pools).await?;

        match quota.map(|index| halts.swap_remove(index)) {
            Some(Halt::Fault(fault)) => Err(Halt::NodeGroupQuota { needed, fault }),
            _ => match halts.iter().position(|halt| !matches!(halt, Halt::PoolsBusy { .. })) {
                Some(index) => Err(halts.swap_remove(index)),
                None if !halts.is_empty() => Err(Halt::PoolsBusy { count: halts.len() }),
                None if retiring > 0 => Err(Halt::PoolsRetiring { count: retiring }),
                None => Ok(()),
            },
        }
    }

    /// The pool as passes should see it, which is as it is and not as it is wanted.
    fn as_found(&self, wanted: &Pool, found: Option<Found>) -> Pool {
        use NodeGroupStatus::{Active, CreateFailed, Creating, Degraded, DeleteFailed, Deleting, Updating};
        let before = self.recorded(&wanted.name).map(|pool| pool.state);
        let unbuilt = if before.is_none_or(|state| state == PoolState::Creating) {
            PoolState::Creating
        } else {
            PoolState::Rebuilding
        };
        let Some(Found { node_group, scaling }) = found else { return self.in_state(wanted, unbuilt) };
        let state = match node_group.status {
            Active | Degraded | Updating if scaling.is_some() => PoolState::Usable,
            Active | Degraded | Updating | Creating => unbuilt,
            CreateFailed | Deleting | DeleteFailed => PoolState::Rebuilding,
        };
        Pool {
            labels: node_group.labels.clone(),
            taints: node_group
                .taints
                .iter()
                .filter(|taint| !wanted.build.options.startup_taints.contains(taint))
                .cloned()
                .collect(),
            scaling_group: node_group.scaling_group.clone(),
            updating: node_group.status == Updating,
            repaired_by_eks: node_group.repairs,
            ..self.in_state(wanted, state)
        }
    }

    async fn build(
        &self,
        wanted: &Pool,
        current: &Pool,
        found: Option<Found<'_>>,
        nodes: &NodeSetup<'_>,
        catalog: &Catalog,
    ) -> Result<(), Halt> {
        let (eks, cluster) = (self.ports.eks, self.store.cluster);
        let busy = Err(Halt::PoolsBusy { count: 1 });
        let Some(found @ Found { node_group, scaling }) = found else {
            return self.create(wanted, nodes, catalog).await.and(busy);
        };
        let is_claimed = match scaling {
            Some(scaling) => self.claim(wanted, scaling).await?,
            None => false,
        };
        let lost_its_group = scaling.is_none() && node_group.status == NodeGroupStatus::Degraded;
        if lost_its_group || matches!(node_group.status, NodeGroupStatus::CreateFailed | NodeGroupStatus::DeleteFailed)
        {
            let into_period = self.now().since(current.state_since).as_secs() % REBUILD_PERIOD.as_secs();
            if found.is_empty() && into_period < REBUILD_WINDOW.as_secs() {
                eks.delete_node_group(cluster, &wanted.name).await?;
            }
            return Err(Halt::PoolFailed { pool: wanted.name.clone(), issues: node_group.health_issues.join("; ") });
        }
        if current.state != PoolState::Usable {
            return busy;
        }
        let (tags, taints) = (self.tags_of_group(&wanted.group), taints_at_start(wanted));
        if lacks(&node_group.tags, &tags) {
            eks.add_tags(&node_group.arn, &tags).await?;
        }
        if wanted.labels != current.labels || BTreeSet::from_iter(&taints) != BTreeSet::from_iter(&node_group.taints) {
            if !current.updating {
                eks.relabel_node_group(cluster, node_group, &wanted.labels, &taints).await?;
            }
            return busy;
        }
        // Passes spare a pool that is being updated, so they need to learn soon that it is over.
        if current.updating || !is_claimed { busy } else { Ok(()) }
    }

    async fn create(&self, pool: &Pool, nodes: &NodeSetup<'_>, catalog: &Catalog) -> Result<(), Halt> {
        let name = self.template_name(&pool.name);
        let template = nodes.template(pool, name, self.placement_group(pool), self.tags_of(pool), catalog)?;
        self.ensure_placement_group(template.placement_group.as_deref()).await?;
        match self.ports.ec2.launch_template_tags(&template.name).await? {
            None => self.ports.ec2.create_launch_template(&template).await?,
            Some(tags) if self.is_ours(&tags) => {}
            Some(_) => return Err(Halt::NameTaken { what: format!("the launch template {}", template.name) }),
        }
        let group = nodes.node_group(pool, template)?;
        Ok(self.ports.eks.create_node_group(self.store.cluster, &group).await?)
    }

    /// A node group's tags do not reach its Auto Scaling group, and IAM lets a pass change only groups that have ours.
    /// Returns false if turning Capacity Rebalancing off has to wait.
    async fn claim(&self, pool: &Pool, scaling: &ScalingGroup) -> Outcome<bool> {
        let mut wanted = self.tags_of(pool);
        wanted.retain(|key, _| !key.starts_with(AUTOSCALER_TAG_PREFIX));
        if lacks(&scaling.tags, &wanted) {
            self.ports.auto_scaling.add_tags(&scaling.name, &wanted).await?;
        }
        let shared = self.spec.interruption_handling == InterruptionHandling::Shared;
        let differs = pool.is_spot() && scaling.rebalances != shared;
        let must_wait = differs && !shared && self.may_be_replacing(pool, scaling).await?;
        if differs && !must_wait {
            if !shared {
                self.protect_instances(scaling).await?;
            }
            self.ports.auto_scaling.set_rebalancing(&scaling.name, shared).await?;
        }
        let discovery: Vec<_> =
            scaling.tags.keys().filter(|key| key.starts_with(AUTOSCALER_TAG_PREFIX)).cloned().collect();
        if !discovery.is_empty() {
            self.ports.auto_scaling.remove_tags(&scaling.name, &discovery).await?;
        }
        Ok(!must_wait)
    }

    /// Capacity Rebalancing, turned off while it runs a replacement beside an instance, leaves Auto Scaling one too
    /// many. After a warning, that replacement can be launched at any moment, or be missing from a stale read.
    async fn may_be_replacing(&self, pool: &Pool, scaling: &ScalingGroup) -> Outcome<bool> {
        let (notices, advice) = futures::try_join!(self.store.notices(), self.store.advice())?;
        let is_at_risk = |advice: &Advice| matches!(advice, Advice::AtRisk { .. }) && self.now() < advice.lapses_at();
        Ok(staying_instances(scaling) > scaling.desired
            || notices.values().any(|notice| notice.pool == pool.name && self.now() < notice.deadline)
            || advice
                .iter()
                .any(|(id, advice)| is_at_risk(advice) && scaling.instances.iter().any(|each| each.id == *id)))
    }

    /// A replacement can also be launched for a warning that is not on record. This makes it the one that Auto Scaling
    /// ends. A pass lifts the protection.
    async fn protect_instances(&self, scaling: &ScalingGroup) -> Outcome<()> {
        let in_service = scaling.instances.iter().filter(|instance| instance.state == InstanceState::InService);
        let instances: Vec<_> = in_service.map(|instance| instance.id.clone()).collect();
        if instances.is_empty() {
            return Ok(());
        }
        self.ports.auto_scaling.change(&scaling.name, &PoolChange::Protect { instances, protected: true }).await
    }

    /// Pools that are recorded, or tagged as ours, and that the spec does not call for.
    fn obsolete(&self, ground: Ground, wanted: &[Pool], ours: &[NodeGroup]) -> Vec<Pool> {
        let unrecorded = ours.iter().filter(|group| self.recorded(&group.name).is_none()).filter_map(|group| {
            let site = Site {
                zone: group.tags.get(ZONE_TAG)?,
                subnets: group.subnets.clone(),
                capacity_type: group.capacity_type,
                reservation: None,
            };
            let pool =
                layout::recover(group.name.clone(), group.tags.get(GROUP_TAG)?, site, &group.instance_types, ground)?;
            Some(Pool { labels: group.labels.clone(), taints: group.taints.clone(), state: PoolState::Retired, ..pool })
        });
        self.inventory
            .value
            .pools
            .iter()
            .cloned()
            .chain(unrecorded)
            .filter(|pool| wanted.iter().all(|kept| kept.name != pool.name))
            .collect()
    }

    /// Returns whether nothing is left of the pool.
    async fn remove_if_due(&self, pool: &Pool, found: Option<Found<'_>>, staying: &[&Pool]) -> Outcome<bool> {
        let Some(found) = found else {
            self.delete_placement_group(pool, staying).await?;
            return self.delete_template(&pool.name).await.map(|()| true);
        };
        let grace = selftest::grace(&pool.group, RETIREMENT_GRACE);
        let due = pool.state == PoolState::Retired && self.now().since(pool.state_since) >= grace;
        // A detached instance still needs its pool on record, to be drained by.
        if due
            && found.is_empty()
            && found.node_group.status != NodeGroupStatus::Deleting
            && !self.store.notices().await?.values().any(|notice| notice.pool == pool.name)
        {
            Fault::allow(FaultKind::Conflict, self.ports.eks.delete_node_group(self.store.cluster, &pool.name).await)?;
        }
        Ok(false)
    }

    pub(super) async fn delete_template(&self, pool: &PoolName) -> Outcome<()> {
        self.delete_launch_template(&self.template_name(pool)).await
    }

    pub(super) async fn delete_launch_template(&self, name: &str) -> Outcome<()> {
        if self.ports.ec2.launch_template_tags(name).await?.is_some_and(|tags| self.is_ours(&tags)) {
            self.ports.ec2.delete_launch_template(name).await?;
        }
        Ok(())
    }

    fn in_state(&self, pool: &Pool, state: PoolState) -> Pool {
        let state_since = self
            .recorded(&pool.name)
            .filter(|before| before.state == state)
            .map_or(self.now(), |before| before.state_since);
        Pool { state, state_since, ..pool.clone() }
    }

    fn recorded(&self, name: &PoolName) -> Option<&Pool> {
        self.inventory.value.pools.iter().find(|pool| pool.name == *name)
    }

    fn tags_of(&self, pool: &Pool) -> Tags {
        let own = [(POOL_TAG, &pool.name.0), (GROUP_TAG, &pool.group), (ZONE_TAG, &pool.zone)]
            .map(|(key, value)| (key.to_owned(), value.clone()));
        self.tags_of_group(&pool.group).into_iter().chain(own).collect()
    }

    /// Launch template names are shared by every cluster in the Region.
    fn template_name(&self, pool: &PoolName) -> String {
        format!("{pool}-{}", fingerprint(&[&self.ports.context.deployment.name, self.store.cluster]))
    }
}
