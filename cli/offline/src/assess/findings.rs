//! What the command says, in the one form that its text, its JSON and its page are made from.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use spotfall_core::time::HOURS_A_MONTH;
use spotfall_core::units::{Rate, count, counted};

use super::blockers::{Blocked, Effect};
use super::costs::{Costs, total};
use super::estimate::{Estimate, Fate};
use super::nodes::Source;

pub const CENT: u64 = 10_000;
pub const DOLLAR: u64 = 1_000_000;

pub struct Findings<'a, 'v> {
    /// `None` if nothing names it.
    pub cluster: Option<String>,
    /// The dearest first.
    pub rows: Vec<Row<'a>>,
    pub all: Row<'a>,
    pub idle_nodes: u32,
    pub pending_pods: u32,
    /// Those that hold the dearest nodes first.
    pub blockers: Vec<Alike<'a, 'v>>,
    /// What the nodes cost that have a blocker.
    pub blocked: Rate,
    pub warnings: Vec<String>,
    pub assumptions: Vec<String>,
}

/// The nodes of one group, or those of one source that have none.
#[derive(Default)]
pub struct Row<'a> {
    pub group: Option<&'a str>,
    pub sources: BTreeSet<Source<'a>>,
    /// How many nodes there are of each type.
    pub types: BTreeMap<&'a str, u32>,
    pub nodes: u32,
    pub spot_nodes: u32,
    pub gpus: u32,
    pub idle_gpus: u32,
    pub costs: Costs,
}

/// The pods of one workload that are blocked in the same way. There is at least one.
pub struct Alike<'a, 'v> {
    pub pods: Vec<&'a Blocked<'v>>,
    /// Of the nodes that they run on.
    pub hourly_cost: Rate,
}

impl<'a, 'v> Findings<'a, 'v> {
    pub fn of(
        estimate: &'a Estimate<'v>,
        cluster: Option<String>,
        warnings: Vec<String>,
        assumptions: Vec<String>,
    ) -> Self {
        let (mut rows, mut all) = (BTreeMap::<_, Row>::new(), Row::default());
        for (node, verdict) in estimate.nodes.iter().zip(&estimate.verdicts) {
            let row =
                rows.entry((verdict.group, verdict.group.is_none().then_some(node.source))).or_insert_with(|| Row {
                    group: verdict.group.map(|group| estimate.groups[group].name.as_str()),
                    costs: verdict.group.map(|group| estimate.moves[group]).unwrap_or_default(),
                    ..Row::default()
                });
            for row in [row, &mut all] {
                row.sources.insert(node.source);
                *row.types.entry(node.instance_type.unwrap_or("unknown")).or_default() += 1;
                (row.nodes, row.spot_nodes) = (row.nodes + 1, row.spot_nodes + u32::from(node.is_spot()));
                (row.gpus, row.idle_gpus) = (row.gpus + node.gpus, row.idle_gpus + node.idle_gpus);
                row.costs = row.costs + verdict.own_costs();
            }
        }
        let mut rows = Vec::from_iter(rows.into_values());
        rows.sort_by_key(|row| Reverse(row.costs.now()));
        all.costs = rows.iter().map(|row| row.costs).sum();

        // A node that is paid for has no saving to block.
        let on_nodes = estimate.verdicts.iter().enumerate().flat_map(|(node, verdict)| {
            let counts = |blocked: &&Blocked| blocked.effect == Effect::NoFit || !verdict.is_paid_for();
            verdict.blockers.iter().filter(counts).map(move |blocked| (blocked, Some(node)))
        });
        let (mut alike, mut held) = (BTreeMap::<_, (Vec<_>, BTreeSet<_>)>::new(), BTreeSet::new());
        for (blocked, node) in on_nodes.chain(estimate.pending_blockers.iter().map(|blocked| (blocked, None))) {
            let pod = blocked.pod;
            let workload = pod.deployment.as_deref().or(pod.controller()).unwrap_or(&pod.uid);
            let (pods, nodes) = alike.entry((&pod.namespace, workload, &blocked.cause, &blocked.fix)).or_default();
            pods.push(blocked);
            nodes.extend(node);
            held.extend(node);
        }
        let cost = |nodes: BTreeSet<usize>| total(nodes.into_iter().map(|node| estimate.verdicts[node].charge.hourly));
        let mut blockers =
            Vec::from_iter(alike.into_values().map(|(pods, nodes)| Alike { pods, hourly_cost: cost(nodes) }));
        blockers.sort_by_key(|alike| Reverse(alike.hourly_cost));
        let idle_nodes = count(estimate.verdicts.iter().filter(|verdict| verdict.fate() == Fate::Idle));
        let (pending_pods, blocked) = (count(&estimate.pending), cost(held));
        Findings { cluster, rows, all, idle_nodes, pending_pods, blockers, blocked, warnings, assumptions }
    }

    /// The answer in two sentences.
    pub fn summary(&self) -> String {
        let (all, month) = (&self.all, self.all.costs.rounded(HOURS_A_MONTH, DOLLAR));
        if all.nodes == 0 {
            return "The cluster has no GPU node, so there is nothing to save.".to_owned();
        }
        let saving = match self.share_saved() {
            0 => "Spotfall would save next to nothing on the pods as they are".to_owned(),
            share => format!(
                "With Spotfall the same pods would cost about {}, which is {share}% less",
                dollars(month.with_spotfall, DOLLAR)
            ),
        };
        let (nodes, cost, gpus) =
            (counted(all.nodes, "GPU node"), dollars(month.now(), DOLLAR), counted(all.gpus, "GPU"));
        let verbs = (if all.nodes == 1 { "costs" } else { "cost" }, if all.idle_gpus == 1 { "is" } else { "are" });
        format!("{nodes} {} {cost} a month, and {} of {gpus} {} idle. {saving}.", verbs.0, all.idle_gpus, verbs.1)
    }

    /// In percent, rounded down.
    pub fn share_saved(&self) -> u64 {
        (self.all.costs.saved().0 * 100).checked_div(self.all.costs.now().0).unwrap_or(0)
    }

    /// Each line of the sum: its name, and its amount an hour and a month.
    pub fn sum(&self) -> [(&'static str, String, String); 5] {
        let (hour, month) = (self.all.costs.rounded(1, CENT), self.all.costs.rounded(HOURS_A_MONTH, DOLLAR));
        let line = |name, sign: &str, part: fn(Costs) -> Rate| {
            let amount = |rate: Rate, unit| format!("{}{}", if rate.0 == 0 { "" } else { sign }, dollars(rate, unit));
            (name, amount(part(hour), CENT), amount(part(month), DOLLAR))
        };
        [
            line("Now", "", Costs::now),
            line("Idle nodes", "-", |costs| costs.idle_nodes),
            line("Better fit", "-", |costs| costs.better_fit),
            line("Spot", "-", |costs| costs.spot),
            line("With Spotfall", "", |costs| costs.with_spotfall),
        ]
    }

    pub fn blocked_in_words(&self) -> String {
        let pods = BTreeSet::from_iter(self.blockers.iter().flat_map(|alike| &alike.pods).map(|it| &it.pod.uid));
        format!("{}, on nodes that cost {} an hour", counted(count(pods), "pod"), dollars(self.blocked, CENT))
    }

    pub fn json(&self) -> Value {
        let costs = |costs: Costs| json!({ "now": costs.now().usd(), "with_spotfall": costs.with_spotfall.usd() });
        let row = |row: &Row| {
            json!({
                "group": row.group,
                "sources": row.sources,
                "instance_types": row.types,
                "nodes": row.nodes,
                "spot_nodes": row.spot_nodes,
                "gpus": { "total": row.gpus, "idle": row.idle_gpus },
                "hourly_cost": costs(row.costs),
            })
        };
        let Costs { idle_nodes, better_fit, spot, .. } = self.all.costs;
        json!({
            "cluster": self.cluster,
            "nodes": { "total": self.all.nodes, "idle": self.idle_nodes, "spot": self.all.spot_nodes },
            "gpus": { "total": self.all.gpus, "idle": self.all.idle_gpus },
            "hourly_cost": costs(self.all.costs),
            "hourly_savings": { "idle_nodes": idle_nodes.usd(), "better_fit": better_fit.usd(), "spot": spot.usd() },
            "groups": Vec::from_iter(self.rows.iter().map(row)),
            "pending_pods": self.pending_pods,
            "blockers": Vec::from_iter(self.blockers.iter().flat_map(|alike| &alike.pods)),
            "warnings": self.warnings,
            "assumptions": self.assumptions,
        })
    }
}

impl Row<'_> {
    pub fn name(&self) -> &str {
        self.group.unwrap_or("(no group)")
    }

    /// Such as `Karpenter gpu`, or only `Karpenter` if the group has that name too.
    pub fn launched_by(&self) -> String {
        let in_words = |source: &Source| match source.name.filter(|name| Some(*name) != self.group) {
            Some(name) if self.sources.len() == 1 => format!("{} {name}", source.manager),
            _ => source.manager.to_string(),
        };
        Vec::from_iter(BTreeSet::from_iter(self.sources.iter().map(in_words))).join(", ")
    }

    /// Such as `3 g5.xlarge, 1 g5.2xlarge (2 on Spot)`.
    pub fn nodes_in_words(&self) -> String {
        let types = Vec::from_iter(self.types.iter().map(|(name, nodes)| format!("{nodes} {name}"))).join(", ");
        if self.spot_nodes == 0 { types } else { format!("{types} ({} on Spot)", self.spot_nodes) }
    }

    /// Now and with Spotfall, for an hour.
    pub fn costs_in_words(&self) -> [String; 2] {
        [self.costs.now(), self.costs.with_spotfall].map(|rate| dollars(rate, CENT))
    }
}

impl Alike<'_, '_> {
    pub fn first(&self) -> &Blocked<'_> {
        self.pods[0]
    }

    pub fn names(&self) -> String {
        let (first, others) = (self.first().pod.full_name(), self.pods.len() - 1);
        if others == 0 { first } else { format!("{first} and {others} more") }
    }

    pub fn effect(&self) -> String {
        let cost = dollars(self.hourly_cost, CENT);
        match (self.first().effect, self.first().node()) {
            (_, None) => "pending, and would get no node".to_owned(),
            (Effect::NoFit, _) => format!("would get no node, so {cost} an hour stays as it is"),
            (Effect::KeepsNode, _) => format!("keeps {cost} an hour as it is"),
            (Effect::NoSpot, _) => format!("keeps {cost} an hour off Spot"),
        }
    }
}

/// Such as `$1,234` or `$1,234.50`, to the nearest `unit`.
pub fn dollars(amount: Rate, unit: u64) -> String {
    let cents = (amount.0 + unit / 2) / unit * unit / CENT;
    let digits = (cents / 100).to_string();
    let threes = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    let fraction = if unit == CENT { format!(".{:02}", cents % 100) } else { String::new() };
    format!("${}{fraction}", Vec::from_iter(threes).join(","))
}
