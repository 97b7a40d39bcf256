//! Workloads from users' manifests, whose pods are as Spotfall's own reader has them, and their budgets.

use std::collections::BTreeMap;
use std::sync::Arc;

use spotfall_core::kubernetes::{DisruptionBudget, NewDevices, Owner, Placement, Pod};
use spotfall_core::time::Timestamp;
use spotfall_core::units::count;
use spotfall_workloads::Budget;

use super::matching::all_hold;
use super::{Claim, Cluster, PodLife, Workload};

#[derive(Debug, Clone)]
pub struct Template {
    /// What the record counts its pods under.
    pub name: String,
    pub pod: Pod,
    /// The physical GPUs that each pod stands for, which is a fraction for a slice.
    pub gpus: f64,
}

impl Template {
    /// Gives a new pod all that the manifest says, and leaves it its name and its age.
    pub(super) fn stamp(&self, new: Pod) -> Pod {
        let given = self.pod.clone();
        Pod {
            name: new.name,
            uid: new.uid,
            created_at: new.created_at,
            requirements: new.requirements,
            deployment: new.deployment,
            owner: if given.owner == Owner::Nobody { Owner::Nobody } else { new.owner },
            placement: if matches!(given.placement, Placement::Withheld(_)) { given.placement } else { new.placement },
            ready: false,
            deletion: None,
            bound_at: None,
            start_up: None,
            released: None,
            consumes: None,
            ..given
        }
    }
}

impl Workload {
    /// `kinds` has the verdicts of the manifests' selectors on each kind of device.
    pub fn of(template: Template, replicas: u32, kinds: &Arc<NewDevices>) -> Workload {
        let (pod, usual) = (&template.pod, Workload::gpu(replicas));
        Workload {
            namespace: pod.namespace.clone(),
            requirements: pod.requirements.clone(),
            claim: Claim::of_manifest(&pod.requirements.claims, kinds),
            stop: usual.stop.min(pod.grace),
            has_exclusive_volume: pod.has_exclusive_volume,
            template: Some(Arc::new(template)),
            ..usual
        }
    }

    /// The physical GPUs that each pod stands for.
    pub fn gpus_each(&self) -> f64 {
        self.template.as_ref().map_or(self.requirements.requests.gpus as f64, |template| template.gpus)
    }

    /// The pod that a manifest gave it.
    pub fn given_pod(&self) -> Option<&Pod> {
        self.template.as_ref().map(|template| &template.pod)
    }
}

fn covers(budget: &Budget, pod: &Pod) -> bool {
    budget.namespace == pod.namespace && all_hold(&budget.selector, &pod.labels)
}

impl Cluster {
    /// Each workload with its Ready pods that do its work. A gang's do none until it has the members that it needs.
    pub(crate) fn at_work(&self) -> Vec<(&Workload, u32)> {
        let mut ready = BTreeMap::<_, u32>::new();
        self.pods.iter().filter(|life| life.pod.ready).for_each(|life| *ready.entry(&life.workload).or_default() += 1);
        if let Some(pooled) = &self.pooled {
            return vec![(pooled, pooled.replicas.min(ready.values().sum()))];
        }
        // A replica beyond those that are asked for serves no demand.
        let counted = |(name, workload)| (workload, ready.get(name).copied().unwrap_or(0));
        let mut all: Vec<(&Workload, u32)> = self.workloads.iter().map(counted).collect();
        let mut gangs = BTreeMap::<_, (u32, u32)>::new();
        for (workload, ready) in &mut all {
            *ready = workload.replicas.min(*ready);
            if let Some(gang) = workload.given_pod().and_then(Pod::gang_name) {
                let tally = gangs.entry(gang).or_default();
                *tally = (tally.0 + workload.replicas, tally.1 + *ready);
            }
        }
        for (workload, ready) in &mut all {
            let Some(gang) = workload.given_pod().and_then(|pod| pod.gang.as_ref()) else { continue };
            let (members, ready_members) = gangs[gang.name.as_str()];
            let needed = match gang.size {
                size if !gang.works_in_part => members.max(size.unwrap_or(0)),
                Some(size) if gang.size_is_minimum => size,
                _ => 1,
            };
            *ready = if ready_members < needed { 0 } else { *ready };
        }
        all
    }

    /// Since when the pod has worked without a break. A manifest's gang starts again when it loses a member.
    pub(super) fn at_work_since(&self, life: &PodLife, workload: &Workload) -> Option<Timestamp> {
        let since = |life: &PodLife| life.ready_at.filter(|_| life.stopped_at.or(life.failing_since).is_none());
        let Some(gang) = workload.given_pod().and_then(|pod| pod.gang.as_ref()) else { return since(life) };
        if gang.works_in_part && gang.size.is_none_or(|size| size <= 1 || !gang.size_is_minimum) {
            return since(life);
        }
        let is_member = |pod: &Pod| pod.gang_name() == Some(&gang.name);
        let parts = self.workloads.values().filter(|part| part.given_pod().is_some_and(is_member));
        let members: u32 = parts.map(|part| part.replicas).sum();
        let mut times: Vec<_> = self.pods.iter().filter(|other| is_member(&other.pod)).filter_map(since).collect();
        times.sort();
        let needed = gang.size.filter(|_| gang.works_in_part).unwrap_or(members).min(members);
        Some(since(life)?.max(*times.get(needed.checked_sub(1)? as usize)?))
    }

    pub(super) fn listed_budgets(&self) -> impl Iterator<Item = DisruptionBudget> {
        self.budgets.iter().map(|budget| DisruptionBudget {
            namespace: budget.namespace.clone(),
            name: budget.name.clone(),
            selector: budget.selector.clone(),
            disruptions_allowed: u32::try_from(self.to_spare_under(budget)).unwrap_or(0),
        })
    }

    /// The API server evicts no pod that two budgets cover.
    pub(crate) fn budgets_refuse(&self, pod: &Pod) -> bool {
        let mut covering = self.budgets.iter().filter(|budget| covers(budget, pod));
        covering.next().is_some_and(|one| covering.next().is_some() || self.to_spare_under(one) < i64::from(pod.ready))
    }

    fn to_spare_under(&self, budget: &Budget) -> i64 {
        let covered = self.workloads.values().filter(|it| it.given_pod().is_some_and(|pod| covers(budget, pod)));
        let expected = covered.map(|workload| workload.replicas).sum();
        let pods = || self.pods.iter().map(|life| &life.pod).filter(|pod| covers(budget, pod));
        let to_spare = i64::from(count(pods().filter(|pod| pod.ready))) - i64::from(budget.desired_healthy(expected));
        // Only a pod that has a controller tells the budget how many to expect.
        if pods().any(|pod| pod.released.is_none()) { to_spare } else { to_spare.min(0) }
    }
}
