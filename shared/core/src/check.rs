//! Checks a plan before anything acts on it. It shares no code with the planner, so that one mistake cannot pass both.

use std::collections::{BTreeMap, BTreeSet};

use crate::action::{Action, PoolChange};
use crate::kubernetes::{Node, Placement, Pod};
use crate::memory::Memory;
use crate::plan::Plan;
use crate::pool::Pool;
use crate::snapshot::{InstanceState, ScalingGroup, Snapshot};
use crate::spec::Spec;
use crate::time::Timestamp;
use crate::units::{GpuCount, InstanceId, PoolName, Rate, count};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it would take {scope} to {charged}, above {allowed}")]
    AboveCap { scope: String, charged: GpuCount, allowed: GpuCount },
    #[error("it would take the nodes' cost to {charged}, above {allowed}")]
    AboveCost { charged: Rate, allowed: Rate },
    #[error("it would delete {0}, whose instance has no notice")]
    Unnoticed(String),
    #[error("it would touch {0}, which is not Spotfall's")]
    NotOurs(String),
    #[error("it would take {0} out of service without a finished drain or a notice")]
    Undrained(InstanceId),
    #[error("it would lower {0} below its instances, and leave Auto Scaling to choose which to end")]
    BelowMembers(PoolName),
    #[error("it would raise {0} without having stored the intent")]
    Unrecorded(PoolName),
}

/// `before` is the memory that the plan started from.
pub fn check(spec: &Spec, snapshot: &Snapshot, before: &Memory, plan: &Plan, now: Timestamp) -> Result<(), Violation> {
    let mut raised = BTreeMap::new();
    for action in &plan.actions {
        match action {
            Action::Scale { pool, change } => {
                let scaling = snapshot
                    .scaling_groups
                    .get(pool)
                    .filter(|_| snapshot.pools.iter().any(|known| known.name == *pool));
                let scaling = scaling.ok_or_else(|| Violation::NotOurs(pool.to_string()))?;
                match *change {
                    PoolChange::SetDesired { desired } if desired > scaling.desired => {
                        raised.insert(pool, desired);
                    }
                    _ => check_change(snapshot, pool, scaling, change, now)?,
                }
            }
            Action::Drain { node, evict, .. } => {
                let on_node = |uid: &str| pods_on(snapshot, node).any(|pod| pod.uid == uid);
                if !is_our_node(snapshot, node) || !evict.iter().all(|pod| on_node(&pod.uid)) {
                    return Err(Violation::NotOurs(node.clone()));
                }
            }
            Action::DeletePod { node, pod } => {
                let noticed = instance_of(snapshot, node).is_some_and(|id| snapshot.notices.contains_key(id));
                if !noticed || pods_on(snapshot, node).all(|other| other.uid != pod.uid) {
                    return Err(Violation::Unnoticed(pod.name.clone()));
                }
            }
            Action::Uncordon { node } => {
                let remembered = before.drains.values().any(|drain| drain.cordoned_node.as_ref() == Some(node));
                if !remembered && !is_our_node(snapshot, node) {
                    return Err(Violation::NotOurs(node.clone()));
                }
            }
            Action::Reap { instance } => {
                if snapshot.notices.get(instance).is_none_or(|notice| now < notice.deadline) {
                    return Err(Violation::Undrained(instance.clone()));
                }
            }
            Action::ForgetNotice { .. } => {}
        }
    }
    check_caps(spec, snapshot, plan, &raised)
}

fn check_change(
    snapshot: &Snapshot,
    pool: &PoolName,
    scaling: &ScalingGroup,
    change: &PoolChange,
    now: Timestamp,
) -> Result<(), Violation> {
    let require_listed = |id: &InstanceId| {
        scaling
            .instances
            .iter()
            .find(|instance| instance.id == *id)
            .map(drop)
            .ok_or_else(|| Violation::NotOurs(id.to_string()))
    };
    let noticed = |id: &InstanceId| snapshot.notices.contains_key(id);
    match change {
        PoolChange::SetDesired { desired } if *desired < running(snapshot, scaling, false) => {
            Err(Violation::BelowMembers(pool.clone()))
        }
        PoolChange::Detach { instances } => instances.iter().try_for_each(|id| {
            require_listed(id)?;
            if noticed(id) { Ok(()) } else { Err(Violation::Undrained(id.clone())) }
        }),
        PoolChange::Terminate { instance, .. } => {
            require_listed(instance)?;
            let drained =
                |node: &Node| node.unschedulable && !pods_on(snapshot, &node.name).any(|pod| pod.holds_node(now));
            let seen_empty = snapshot.kubernetes.as_ref().is_some_and(|view| {
                view.nodes
                    .iter()
                    .filter(|node| node.instance.as_ref() == Some(instance))
                    .max_by_key(|node| node.created_at)
                    .is_none_or(drained)
            });
            if noticed(instance) || seen_empty { Ok(()) } else { Err(Violation::Undrained(instance.clone())) }
        }
        PoolChange::Protect { instances, .. } => instances.iter().try_for_each(require_listed),
        PoolChange::SetDesired { .. } | PoolChange::SuspendLaunches | PoolChange::ResumeLaunches => Ok(()),
    }
}

fn check_caps(
    spec: &Spec,
    snapshot: &Snapshot,
    plan: &Plan,
    raised: &BTreeMap<&PoolName, u32>,
) -> Result<(), Violation> {
    let intended = |pool: &PoolName| {
        plan.memory.pools.get(pool).and_then(|memory| memory.intent.as_ref()).map_or(0, |intent| intent.desired)
    };
    if let Some((pool, _)) = raised.iter().find(|(pool, desired)| intended(pool) < **desired) {
        return Err(Violation::Unrecorded((*pool).clone()));
    }
    let nodes = |pool: &Pool| {
        let (desired, members, leaving) = snapshot.scaling_groups.get(&pool.name).map_or((0, 0, 0), |scaling| {
            (scaling.desired, running(snapshot, scaling, false), running(snapshot, scaling, true))
        });
        desired.max(members).max(intended(&pool.name)) + leaving
    };
    let charged = Rate(snapshot.pools.iter().map(|pool| pool.highest_price().0 * u64::from(nodes(pool))).sum());
    if let Some(allowed) = spec.cost_cap().filter(|allowed| !raised.is_empty() && charged > *allowed) {
        return Err(Violation::AboveCost { charged, allowed });
    }
    let charge = |pool: &Pool| pool.shape.gpus * nodes(pool);
    let replacing = |pool: &Pool| {
        snapshot.scaling_groups.get(&pool.name).is_some_and(|scaling| {
            scaling.instances.iter().any(|instance| plan.memory.moves.contains_key(&instance.id))
        })
    };
    let within = |scope: String, cap: GpuCount, pools: Vec<&Pool>| {
        let charged = pools.iter().copied().map(charge).sum();
        let allowed = if pools.iter().copied().any(replacing) { cap + spec.gpu_policy_surge } else { cap };
        if charged > allowed { Err(Violation::AboveCap { scope, charged, allowed }) } else { Ok(()) }
    };

    let grown: BTreeSet<_> = snapshot
        .pools
        .iter()
        .filter(|pool| pool.shape.has_gpus() && raised.contains_key(&pool.name))
        .map(|pool| &pool.group)
        .collect();
    for group in grown {
        within(
            format!("group {group}"),
            spec.gpu_policy_max_per_group,
            snapshot.pools.iter().filter(|pool| pool.group == *group).collect(),
        )?;
        within("the cluster".to_owned(), spec.gpu_policy_max_total, snapshot.pools.iter().collect())?;
    }
    Ok(())
}

/// Instances without a notice that are, or are not, on their way out.
fn running(snapshot: &Snapshot, scaling: &ScalingGroup, leaving: bool) -> u32 {
    count(scaling.instances.iter().filter(|instance| {
        !snapshot.notices.contains_key(&instance.id) && (instance.state == InstanceState::Leaving) == leaving
    }))
}

fn pods_on<'a>(snapshot: &'a Snapshot, node: &'a str) -> impl Iterator<Item = &'a Pod> {
    snapshot
        .kubernetes
        .iter()
        .flat_map(|view| &view.pods)
        .filter(move |pod| matches!(&pod.placement, Placement::Bound(name) if name == node))
}

fn instance_of<'a>(snapshot: &'a Snapshot, node: &str) -> Option<&'a InstanceId> {
    snapshot.kubernetes.as_ref()?.nodes.iter().find(|found| found.name == node)?.instance.as_ref()
}

fn is_our_node(snapshot: &Snapshot, name: &str) -> bool {
    instance_of(snapshot, name).is_some_and(|id| {
        snapshot.notices.contains_key(id)
            || snapshot
                .scaling_groups
                .values()
                .flat_map(|scaling| &scaling.instances)
                .any(|instance| instance.id == *id)
    })
}
