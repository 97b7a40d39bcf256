//! Pod affinity, anti-affinity and spread, over the pods that are placed and those that this plan places.
//!
//! As in the scheduler, a zone is a domain only once it has a node.

use std::collections::{BTreeMap, BTreeSet};

use crate::kubernetes::{Node, Pod, PodTerm, Spread, Taint};
use crate::names::{EBS_ZONE_LABEL, HOSTNAME_LABEL, ZONE_LABEL};
use crate::pool::Pool;

/// A node, real or to come.
#[derive(Clone, Copy)]
pub(super) enum Site<'a> {
    Node(&'a Node),
    Planned { pool: &'a Pool, serial: usize },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Domain<'a> {
    Named(&'a str),
    /// The host name that a planned node will get.
    Unborn(usize),
}

impl<'a> Site<'a> {
    pub fn label(self, key: &str) -> Option<&'a str> {
        match self {
            // The EBS driver adds its label some time after the node is Ready.
            Site::Node(_) if key == EBS_ZONE_LABEL => self.label(ZONE_LABEL),
            Site::Node(node) => node.labels.get(key).map(String::as_str),
            Site::Planned { pool, .. } => pool.label(pool.instance_types.first()?, key),
        }
    }

    pub fn taints(self) -> &'a [Taint] {
        match self {
            Site::Node(node) => &node.taints,
            Site::Planned { pool, .. } => &pool.taints,
        }
    }

    fn domain(self, key: &str) -> Option<Domain<'a>> {
        match self {
            Site::Planned { serial, .. } if key == HOSTNAME_LABEL => Some(Domain::Unborn(serial)),
            _ => self.label(key).map(Domain::Named),
        }
    }
}

#[derive(Clone, Copy)]
struct Resident<'a> {
    site: Site<'a>,
    pod: &'a Pod,
    copies: u64,
}

/// Who is where. It only grows, so that a `Leeway` need read each entry once.
#[derive(Default)]
pub(super) struct Crowd<'a> {
    sites: Vec<Site<'a>>,
    residents: Vec<Resident<'a>>,
    /// The residents that have anti-affinity, which binds even pods with no rules of their own.
    repellers: Vec<Resident<'a>>,
    /// Nodes that this plan empties.
    pub vacated: BTreeSet<&'a str>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct CrowdSize {
    sites: usize,
    residents: usize,
    repellers: usize,
}

impl<'a> Crowd<'a> {
    pub fn add_site(&mut self, site: Site<'a>, pods: &[&'a Pod]) {
        self.sites.push(site);
        pods.iter().for_each(|pod| self.add_pods(site, pod, 1));
    }

    pub fn add_pods(&mut self, site: Site<'a>, pod: &'a Pod, copies: u64) {
        let resident = Resident { site, pod, copies };
        self.residents.push(resident);
        if !pod.requirements.neighbours.anti_affinity.is_empty() {
            self.repellers.push(resident);
        }
    }

    pub fn size(&self) -> CrowdSize {
        CrowdSize { sites: self.sites.len(), residents: self.residents.len(), repellers: self.repellers.len() }
    }

    pub fn truncate(&mut self, size: CrowdSize) {
        self.sites.truncate(size.sites);
        self.residents.truncate(size.residents);
        self.repellers.truncate(size.repellers);
    }

    fn stays(&self, site: Site) -> bool {
        !matches!(site, Site::Node(node) if self.vacated.contains(node.name.as_str()))
    }
}

/// By topology key.
#[derive(Clone, Default)]
struct Domains<'a>(BTreeMap<&'a str, BTreeSet<Domain<'a>>>);

impl<'a> Domains<'a> {
    fn add(&mut self, site: Site<'a>, terms: impl Iterator<Item = &'a PodTerm>) {
        for key in terms.map(|term| term.topology_key.as_str()) {
            if let Some(domain) = site.domain(key) {
                self.0.entry(key).or_default().insert(domain);
            }
        }
    }

    fn holds(&self, site: Site<'a>, key: &str) -> bool {
        self.0.get(key).zip(site.domain(key)).is_some_and(|(domains, domain)| domains.contains(&domain))
    }
}

/// Where other pods leave one pod free to go.
#[derive(Clone)]
pub(super) struct Leeway<'a> {
    pod: &'a Pod,
    read: CrowdSize,
    barred: Domains<'a>,
    /// Domains with a pod that meets all its affinity terms.
    inviting: Domains<'a>,
    /// One for each spread constraint.
    tallies: Vec<Tally<'a>>,
}

#[derive(Clone, Default)]
struct Tally<'a> {
    counts: BTreeMap<Domain<'a>, u64>,
    /// The two emptiest domains, so that there is one to compare any domain with.
    emptiest: Vec<(u64, Domain<'a>)>,
}

/// The kind of rule that keeps a pod out, and its topology key.
pub(super) type Breach<'a> = (&'static str, &'a str);

impl<'a> Leeway<'a> {
    pub fn new(pod: &'a Pod, crowd: &Crowd<'a>) -> Self {
        let tallies = vec![Tally::default(); pod.requirements.neighbours.spread.len()];
        let mut leeway = Leeway {
            pod,
            read: CrowdSize::default(),
            barred: Domains::default(),
            inviting: Domains::default(),
            tallies,
        };
        leeway.catch_up(crowd);
        leeway
    }

    pub fn catch_up(&mut self, crowd: &Crowd<'a>) {
        let (pod, rules) = (self.pod, &self.pod.requirements.neighbours);
        let read = std::mem::replace(&mut self.read, crowd.size());
        for other in crowd.repellers.iter().skip(read.repellers).filter(|other| crowd.stays(other.site)) {
            let terms = other.pod.requirements.neighbours.anti_affinity.iter().filter(|term| term.matches(pod));
            self.barred.add(other.site, terms);
        }
        if rules.is_empty() || read == self.read {
            return;
        }
        let residents = || crowd.residents.iter().skip(read.residents).filter(|other| crowd.stays(other.site));
        for other in residents() {
            self.barred.add(other.site, rules.anti_affinity.iter().filter(|term| term.matches(other.pod)));
            if rules.affinity.iter().all(|term| term.matches(other.pod)) {
                self.inviting.add(other.site, rules.affinity.iter());
            }
        }
        for (spread, tally) in rules.spread.iter().zip(&mut self.tallies) {
            let sites = crowd.sites.iter().skip(read.sites).filter(|site| crowd.stays(**site)).map(|site| (*site, 0));
            let pods = residents().filter(|other| other.pod.deletion.is_none() && spread.term.matches(other.pod));
            for (site, copies) in sites.chain(pods.map(|other| (other.site, other.copies))) {
                if let Some(domain) = site.domain(&spread.term.topology_key).filter(|_| is_counted(pod, spread, site)) {
                    *tally.counts.entry(domain).or_default() += copies;
                }
            }
            tally.emptiest.clear();
            for (&domain, &pods) in &tally.counts {
                tally.emptiest.push((pods, domain));
                tally.emptiest.sort();
                tally.emptiest.truncate(2);
            }
        }
    }

    /// How many such pods may go to `site`, one after another.
    pub fn headroom(&self, site: Site<'a>) -> Result<u64, Breach<'a>> {
        let rules = &self.pod.requirements.neighbours;
        if let Some(key) = self.barred.0.keys().find(|key| self.barred.holds(site, key)) {
            return Err(("anti-affinity or a host port", key));
        }
        // The first of a set that is drawn to itself may go anywhere.
        let goes_first = self.inviting.0.is_empty() && rules.affinity.iter().all(|term| term.matches(self.pod));
        let invited = |key| (goes_first && site.domain(key).is_some()) || self.inviting.holds(site, key);
        if let Some(term) = rules.affinity.iter().find(|term| !invited(&term.topology_key)) {
            return Err(("pod affinity", &term.topology_key));
        }
        let repels_itself =
            rules.anti_affinity.iter().any(|term| term.matches(self.pod) && site.domain(&term.topology_key).is_some());
        let mut room = if repels_itself { 1 } else { u64::MAX };
        for (spread, tally) in rules.spread.iter().zip(&self.tallies) {
            let left =
                site.domain(&spread.term.topology_key).map_or(0, |domain| tally.headroom(spread, domain, self.pod));
            if left == 0 {
                return Err(("its spread constraint", &spread.term.topology_key));
            }
            room = room.min(left);
        }
        Ok(room)
    }

    /// How many of the pods that it is spread among are in the site's domains already.
    pub fn crowding(&self, site: Site<'a>) -> u64 {
        let spreads = self.pod.requirements.neighbours.spread.iter().zip(&self.tallies);
        spreads.filter_map(|(spread, tally)| tally.counts.get(&site.domain(&spread.term.topology_key)?)).sum()
    }
}

impl<'a> Tally<'a> {
    fn headroom(&self, spread: &Spread, domain: Domain<'a>, pod: &Pod) -> u64 {
        let here = self.counts.get(&domain).copied();
        let domains = self.counts.len() + usize::from(here.is_none());
        let least_elsewhere = if domains < spread.min_domains as usize {
            Some(0)
        } else {
            self.emptiest.iter().find(|(_, other)| *other != domain).map(|(pods, _)| *pods)
        };
        let Some(least) = least_elsewhere else { return u64::MAX };
        match (least + u64::from(spread.max_skew)).checked_sub(here.unwrap_or(0)) {
            Some(left) if spread.term.matches(pod) => left,
            Some(_) => u64::MAX,
            None => 0,
        }
    }
}

fn is_counted<'a>(pod: &'a Pod, spread: &Spread, site: Site<'a>) -> bool {
    let requirements = &pod.requirements;
    requirements.neighbours.spread.iter().all(|any| site.domain(&any.term.topology_key).is_some())
        && (!spread.honours_selectors || requirements.unmet(|key| site.label(key)).is_none())
        && (!spread.honours_taints || requirements.untolerated(site.taints()).is_none())
}
