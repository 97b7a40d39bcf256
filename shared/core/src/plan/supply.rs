//! The room that there is or soon will be: on Ready nodes, on booting ones, and in requests.

use super::draft::Draft;
use super::survey::{Machine, PoolView, Stage, Survey};
use super::templates;
use crate::kubernetes::{ClusterView, Node, Pod, Requirements, Resources};
use crate::names::ZONE_LABEL;
use crate::pool::Pool;
use crate::units::InstanceId;

/// What a pod asks of a node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ask<'a> {
    pub requirements: &'a Requirements,
    /// The zone that it must stay in.
    pub zone: Option<&'a str>,
}

impl<'a> Ask<'a> {
    /// For a pod that leaves `machine`. Volumes are not read, so any claim is taken to be zonal.
    pub fn leaving(pod: &'a Pod, machine: &Machine<'a>) -> Ask<'a> {
        Ask { requirements: &pod.requirements, zone: pod.claims_volume.then_some(&machine.pool.pool.zone) }
    }

    /// Why a new node of `pool` would not take the pod, whatever room it has.
    fn refusal(&self, pool: &Pool) -> Option<String> {
        if let Some(zone) = self.zone.filter(|zone| *zone != pool.zone) {
            return Some(format!("its volume is in {zone}"));
        }
        // AWS chooses among the pool's types, so each of them has to do.
        if let Some(unmet) =
            pool.instance_types.iter().find_map(|name| self.requirements.unmet(|key| pool.label(name, key)))
        {
            return Some(format!("it selects {unmet}"));
        }
        self.requirements.untolerated(&pool.taints).map(|taint| format!("it does not tolerate {taint}"))
    }
}

/// One node's room.
#[derive(Clone)]
pub(super) struct Bin<'a> {
    /// `None` for someone else's node.
    pub pool: Option<PoolView<'a>>,
    /// `None` while it is only a request.
    pub instance: Option<&'a InstanceId>,
    /// Set once it is Ready. Until then the pool says what it will be like.
    pub node: Option<&'a Node>,
    pub free: Resources,
    /// It has no workload, real or planned.
    pub empty: bool,
    /// This plan counts on it.
    pub claimed: bool,
}

impl Bin<'_> {
    /// How many such pods it can take.
    pub fn room_for(&self, ask: Ask) -> u64 {
        let room = self.free.room_for(&ask.requirements.requests);
        let admits = || match (self.node, self.pool) {
            (Some(node), _) => {
                let label = |key: &str| node.labels.get(key).map(String::as_str);
                ask.zone.is_none_or(|zone| label(ZONE_LABEL) == Some(zone))
                    && ask.requirements.unmet(label).is_none()
                    && ask.requirements.untolerated(&node.taints).is_none()
            }
            (None, pool) => pool.is_some_and(|view| ask.refusal(view.pool).is_none()),
        };
        if room > 0 && admits() { room } else { 0 }
    }

    pub fn claim(&mut self, ask: Ask, pods: u64) {
        self.free.subtract_times(&ask.requirements.requests, pods);
        self.empty = false;
        self.claimed = true;
    }
}

pub(super) struct Supply<'a> {
    /// Soonest usable first.
    pub bins: Vec<Bin<'a>>,
    /// By pool index: a new node, less what DaemonSets will take of it.
    templates: Vec<Bin<'a>>,
}

impl<'a> Supply<'a> {
    pub fn new(survey: &Survey<'a>, view: &'a ClusterView, draft: &mut Draft) -> Self {
        let new_node = |(pool, free): (&PoolView<'a>, _)| Bin {
            pool: Some(*pool),
            instance: None,
            node: None,
            free,
            empty: true,
            claimed: false,
        };
        let templates: Vec<_> =
            survey.pools.iter().zip(templates::free_room(survey, view, draft)).map(new_node).collect();
        let open = |machine: &&Machine| {
            !draft.is_draining(machine) && machine.node.is_none_or(|node| !node.unschedulable || node.cordoned_by_us)
        };
        let mut bins = Vec::new();
        for (node, pods) in survey.foreign.iter().filter(|(node, _)| node.ready && !node.unschedulable) {
            bins.push(Bin {
                pool: None,
                instance: None,
                node: Some(node),
                free: less(&node.allocatable, pods),
                empty: false,
                claimed: false,
            });
        }
        for stage in [Stage::Ready, Stage::Booting] {
            for machine in survey.members().filter(open).filter(|machine| machine.stage == stage) {
                let node = machine.node.filter(|_| stage == Stage::Ready);
                let free = match node {
                    Some(node) => less(&node.allocatable, &machine.pods),
                    None => less(&templates[machine.pool.index].free, &machine.workloads),
                };
                bins.push(Bin {
                    pool: Some(machine.pool),
                    instance: Some(machine.id),
                    node,
                    free,
                    empty: machine.workloads.is_empty(),
                    claimed: false,
                });
            }
        }
        for pool in &survey.pools {
            bins.extend(std::iter::repeat_n(&templates[pool.index], draft.awaited(pool) as usize).cloned());
        }
        Supply { bins, templates }
    }

    pub fn template(&self, view: &PoolView) -> &Bin<'a> {
        &self.templates[view.index]
    }

    /// Why a new node of the pool would not take the pod.
    pub fn misfit(&self, view: &PoolView, ask: Ask) -> Option<String> {
        ask.refusal(view.pool).or_else(|| {
            let (resource, free, wanted) = self.template(view).free.short_of(&ask.requirements.requests)?;
            let amount = |amount: u64| match resource {
                "cpu" => format!("{amount}m"),
                "memory" | "ephemeral-storage" => format!("{}Mi", amount >> 20),
                _ => amount.to_string(),
            };
            Some(format!(
                "it asks for {} of {resource}, and a {} has {} free",
                amount(wanted),
                view.pool.instance_types.join(" or "),
                amount(free)
            ))
        })
    }
}

fn less(room: &Resources, pods: &[&Pod]) -> Resources {
    let mut free = room.clone();
    for pod in pods {
        free.subtract(&pod.requirements.requests);
    }
    free
}
