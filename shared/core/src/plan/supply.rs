//! The room that there is or soon will be: on Ready nodes, on booting ones, and in requests.

use std::collections::HashMap;

use super::draft::Draft;
use super::neighbours::{Breach, Crowd, CrowdSize, Leeway, Site};
use super::survey::{Machine, PoolView, Stage, Survey};
use super::templates;
use crate::kubernetes::{ClusterView, Node, Placement, Pod, Resources};
use crate::names::ZONE_LABEL;
use crate::reason::Blocker;
use crate::units::InstanceId;

/// What a pod asks of a node.
#[derive(Clone)]
pub(super) struct Ask<'a> {
    pub pod: &'a Pod,
    /// The zone that its gang is in.
    pub zone: Option<&'a str>,
    leeway: Leeway<'a>,
}

impl<'a> Ask<'a> {
    pub fn breach(&self, bin: &Bin<'a>) -> Option<Breach<'a>> {
        self.leeway.headroom(bin.site).err()
    }

    pub fn crowding(&self, bin: &Bin<'a>) -> u64 {
        self.leeway.crowding(bin.site)
    }

    /// Why the node would not take the pod, whatever its room and its neighbours.
    fn refusal(&self, site: Site<'a>) -> Option<String> {
        let requirements = &self.pod.requirements;
        let by_labels = |label: &dyn Fn(&str) -> Option<&'a str>| {
            let unmet = requirements.unmet(label).map(|unmet| format!("it selects {unmet}"));
            unmet.or_else(|| requirements.unreachable_volume(label).map(|unmet| format!("its volume needs {unmet}")))
        };
        let refusal = match site {
            Site::Node(_) => by_labels(&|key| site.label(key)),
            // AWS chooses among the pool's types, so each of them has to do.
            Site::Planned { pool, .. } => {
                pool.instance_types.iter().find_map(|name| by_labels(&|key| pool.label(name, key)))
            }
        };
        refusal.or_else(|| requirements.untolerated(site.taints()).map(|taint| format!("it does not tolerate {taint}")))
    }
}

/// One node's room.
#[derive(Clone)]
pub(super) struct Bin<'a> {
    /// `None` for someone else's node.
    pub pool: Option<PoolView<'a>>,
    /// `None` while it is only a request.
    pub instance: Option<&'a InstanceId>,
    /// A real node only once it is Ready. Until then the pool says what it will be like.
    site: Site<'a>,
    free: Resources,
    /// It has no workload, real or planned.
    pub empty: bool,
    /// This plan counts on it.
    pub claimed: bool,
    /// It takes new pods.
    pub open: bool,
}

impl<'a> Bin<'a> {
    pub fn node(&self) -> Option<&'a Node> {
        if let Site::Node(node) = self.site { Some(node) } else { None }
    }

    /// Nothing that AWS has launched stands behind it yet.
    pub fn is_request(&self) -> bool {
        self.pool.is_some() && self.instance.is_none()
    }

    /// How many such pods it can take.
    pub fn room_for(&self, ask: &Ask<'a>) -> u64 {
        if self.open { self.room_if_open(ask) } else { 0 }
    }

    pub fn room_if_open(&self, ask: &Ask<'a>) -> u64 {
        let room = self.free.room_for(&ask.pod.requirements.requests);
        let in_zone = || ask.zone.is_none_or(|zone| self.site.label(ZONE_LABEL) == Some(zone));
        if room > 0 && in_zone() && ask.refusal(self.site).is_none() {
            room.min(ask.leeway.headroom(self.site).unwrap_or(0))
        } else {
            0
        }
    }

    pub fn take(&mut self, pod: &Pod, copies: u64) {
        self.free.subtract_times(&pod.requirements.requests, copies);
        self.empty = false;
        self.claimed = true;
    }
}

pub(super) struct Supply<'a> {
    /// Soonest usable first.
    bins: Vec<Bin<'a>>,
    by_instance: HashMap<&'a InstanceId, usize>,
    /// By pool index: a new node, less what DaemonSets will take of it.
    templates: Vec<Bin<'a>>,
    crowd: Crowd<'a>,
    /// Each bin as it was before each change, so that a trial can be taken back.
    undo: Vec<(usize, Bin<'a>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Mark {
    bins: usize,
    undo: usize,
    crowd: CrowdSize,
}

impl<'a> Supply<'a> {
    pub fn new(survey: &Survey<'a>, view: &'a ClusterView, draft: &mut Draft) -> Self {
        let template = |(pool, free): (&PoolView<'a>, _)| Bin {
            pool: Some(*pool),
            instance: None,
            site: Site::Planned { pool: pool.pool, serial: usize::MAX },
            free,
            empty: true,
            claimed: false,
            open: true,
        };
        let templates = survey.pools.iter().zip(templates::free_room(survey, view, draft)).map(template).collect();
        let mut supply = Supply {
            bins: Vec::new(),
            by_instance: HashMap::new(),
            templates,
            crowd: Crowd::default(),
            undo: Vec::new(),
        };
        for (node, pods) in &survey.foreign {
            let (site, free) = (Site::Node(node), less(&node.allocatable, pods));
            let open = node.ready && !node.unschedulable;
            supply.add(Bin { pool: None, instance: None, site, free, empty: false, claimed: false, open }, pods);
        }
        for stage in [Stage::Ready, Stage::Booting, Stage::Broken] {
            for machine in survey.members().filter(|machine| machine.stage == stage && !draft.is_draining(machine)) {
                supply.add_machine(machine, draft);
            }
        }
        for pool in &survey.pools {
            for _ in 0..draft.awaited(pool) {
                supply.add_node(pool);
            }
        }
        supply
    }

    fn add_machine(&mut self, machine: &Machine<'a>, draft: &Draft) {
        let template = self.template(&machine.pool);
        let (site, free, pods) = match machine.node.filter(|_| machine.stage != Stage::Booting) {
            Some(node) => (Site::Node(node), less(&node.allocatable, &machine.pods), &machine.pods),
            None => (self.next_site(&machine.pool), less(&template.free, &machine.workloads), &machine.workloads),
        };
        let open = machine.stage != Stage::Broken
            && !draft.memory.yielding_since.contains_key(machine.id)
            && machine.node.is_none_or(|node| !node.unschedulable || node.cordoned_by_us);
        let empty = machine.workloads.is_empty();
        self.by_instance.insert(machine.id, self.bins.len());
        self.add(
            Bin { instance: Some(machine.id), site, free, empty, open, ..self.template(&machine.pool).clone() },
            pods,
        );
    }

    fn add(&mut self, bin: Bin<'a>, pods: &[&'a Pod]) {
        self.crowd.add_site(bin.site, pods);
        self.bins.push(bin);
    }

    fn next_site(&self, view: &PoolView<'a>) -> Site<'a> {
        Site::Planned { pool: view.pool, serial: self.bins.len() }
    }

    /// Returns its position.
    pub fn add_node(&mut self, view: &PoolView<'a>) -> usize {
        self.add(Bin { site: self.next_site(view), ..self.template(view).clone() }, &[]);
        self.bins.len() - 1
    }

    pub fn bins(&self) -> &[Bin<'a>] {
        &self.bins
    }

    pub fn bin_of(&self, machine: &Machine) -> Option<&Bin<'a>> {
        self.by_instance.get(machine.id).map(|&position| &self.bins[position])
    }

    pub fn is_claimed(&self, machine: &Machine) -> bool {
        self.bin_of(machine).is_some_and(|bin| bin.claimed)
    }

    pub fn template(&self, view: &PoolView) -> &Bin<'a> {
        &self.templates[view.index]
    }

    pub fn ask(&self, pod: &'a Pod) -> Ask<'a> {
        Ask { pod, zone: None, leeway: Leeway::new(pod, &self.crowd) }
    }

    /// Tells `ask` of the pods and nodes that were planned since it was last told.
    pub fn refresh(&self, ask: &mut Ask<'a>) {
        ask.leeway.catch_up(&self.crowd);
    }

    pub fn claim(&mut self, position: usize, pod: &'a Pod, copies: u64) {
        self.edit(position).take(pod, copies);
        self.crowd.add_pods(self.bins[position].site, pod, copies);
    }

    /// Counts on a node, with no pod for it.
    pub fn reserve(&mut self, position: usize) {
        self.edit(position).claimed = true;
    }

    /// Gives a pod the room that the scheduler is clearing for it. Returns false if that node is leaving.
    pub fn honour_nomination(&mut self, pod: &'a Pod) -> bool {
        let Placement::Nominated(name) = &pod.placement else { return false };
        let position = self.bins.iter().position(|bin| bin.open && bin.node().is_some_and(|node| node.name == *name));
        position.map(|position| self.claim(position, pod, 1)).is_some()
    }

    /// For the rest of this plan, the node offers no room and its pods are nobody's neighbours.
    pub fn vacate(&mut self, machine: &Machine<'a>) {
        let Some(&position) = self.by_instance.get(machine.id) else { return };
        self.edit(position).open = false;
        self.crowd.vacated.extend(self.bins[position].node().map(|node| node.name.as_str()));
    }

    /// Vacates the node if its pods fit on other Ready nodes.
    pub fn vacate_onto_ready_nodes(&mut self, machine: &Machine<'a>) -> Result<(), Blocker> {
        let mark = self.mark();
        self.vacate(machine);
        for pod in machine.evictable() {
            let ask = self.ask(pod);
            match self.bins.iter().position(|bin| bin.node().is_some() && bin.room_for(&ask) > 0) {
                Some(position) if !pod.claims_devices => self.claim(position, pod, 1),
                _ => {
                    self.roll_back(mark);
                    return Err(Blocker::FitsNowhereElse { pod: pod.full_name() });
                }
            }
        }
        Ok(())
    }

    pub fn mark(&self) -> Mark {
        Mark { bins: self.bins.len(), undo: self.undo.len(), crowd: self.crowd.size() }
    }

    /// The bins that have changed since `mark`, as they were before.
    pub fn changed_since(&self, mark: Mark) -> impl Iterator<Item = &Bin<'a>> {
        self.undo[mark.undo..].iter().map(|(_, before)| before)
    }

    pub fn roll_back(&mut self, mark: Mark) {
        for (position, before) in self.undo.drain(mark.undo..).rev() {
            if let Some(node) = before.node() {
                self.crowd.vacated.remove(node.name.as_str());
            }
            self.bins[position] = before;
        }
        self.bins.truncate(mark.bins);
        self.crowd.truncate(mark.crowd);
    }

    fn edit(&mut self, position: usize) -> &mut Bin<'a> {
        self.undo.push((position, self.bins[position].clone()));
        &mut self.bins[position]
    }

    /// Why a new node of the pool would not take the pod, its neighbours aside.
    pub fn misfit(&self, view: &PoolView, ask: &Ask<'a>) -> Option<String> {
        let template = self.template(view);
        ask.refusal(template.site).or_else(|| {
            let (resource, free, wanted) = template.free.short_of(&ask.pod.requirements.requests)?;
            let amount = |amount: u64| match resource {
                "cpu" => format!("{amount}m"),
                "memory" | "ephemeral-storage" => format!("{}Mi", amount >> 20),
                _ => amount.to_string(),
            };
            let types = view.pool.instance_types.join(" or ");
            Some(format!("it asks for {} of {resource}, and a {types} has {} free", amount(wanted), amount(free)))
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
