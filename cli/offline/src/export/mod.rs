//! `spotfall history --export`: what a cluster saw, in the formats that `simulate` reads.

mod counts;
mod demand;
mod prices;
mod weather;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;
use spotfall_core::spec::Spec;
use spotfall_core::time::{Timestamp, minutes};
use spotfall_engine::handlers::TIMER_PERIOD;
use spotfall_engine::store::Inventory;
use spotfall_engine::usage::sums::{By, Sums};
use spotfall_engine::usage::{Period, start_of_hour};
use spotfall_sim::world::FIRST_TICK;

use crate::input::Refusal;
use crate::terminal::{paragraphs, section};
use crate::{Report, document, spreadsheet};

const WEEK: Duration = minutes(7 * 24 * 60);
const SPEC: &str = "spec.yaml";
const DEMAND: &str = "demand.csv";
const PRICES: &str = "prices.json";
const SPOT: &str = "spot";

pub struct Export<'a> {
    /// The one in force.
    pub spec: &'a Spec,
    pub inventory: &'a Inventory,
    pub span: Range<Timestamp>,
    /// In any order.
    pub periods: Vec<Period>,
}

pub fn span(since: Option<Duration>, now: Timestamp) -> Range<Timestamp> {
    start_of_hour(now - since.unwrap_or(WEEK))..now
}

impl Export<'_> {
    pub fn write(mut self, folder: &Path) -> Result<Report, Refusal> {
        // Not even its own: the spec there may have been edited, and an old trace would add a zone.
        if let Some(path) = [SPEC, DEMAND, PRICES, SPOT].map(|name| folder.join(name)).iter().find(|it| it.exists()) {
            return Err(Refusal::of(path, "is there already; export to a new folder"));
        }
        self.cut_to_the_record();
        let (periods, span) = (&self.periods, &self.replayed_span());
        let jobs = demand::rows(periods, span);
        if jobs.is_empty() {
            let cluster = &self.spec.cluster_name;
            return Err(Refusal(format!(
                "no GPU pod of {cluster} is on record since {}; try a longer --since",
                self.span.start
            )));
        }
        let demand = spreadsheet::csv(&demand::HEADER, jobs).map_err(|error| Refusal(error.to_string()))?;
        let mut files = vec![(folder.join(SPEC), document::to_yaml(&json!(self.spec))?), (folder.join(DEMAND), demand)];
        let path = |name: &str| folder.join(name).display().to_string();
        let mut options = vec![("--demand", path(DEMAND))];

        let zones = weather::zones(periods, span);
        let step = weather::step(zones.len(), span);
        for (name, zone) in &zones {
            files.push((folder.join(SPOT).join(format!("{name}_seen.json")), zone.trace(span, step).to_string()));
        }
        options.extend((!zones.is_empty()).then(|| ("--spot", path(SPOT))));
        if let Some(history) = prices::history(self.spec, periods, span.start) {
            files.push((folder.join(PRICES), format!("{history:#}")));
            options.push(("--prices", path(PRICES)));
        }
        options.extend(prices::ratio(periods).map(|ratio| ("--spot-price-ratio", format!("{ratio:.4}"))));
        options.extend(self.usual(|period| period.boot_seconds).map(|time| ("--boot", time)));
        options.extend(self.usual(|period| period.pod_start_seconds).map(|time| ("--pod-start", time)));
        options.push(("--duration", format!("{}s", span.end.since(span.start).as_secs())));
        for (path, text) in &files {
            let written =
                path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, text));
            written.map_err(|error| Refusal::of(path, error))?;
        }

        let options = options.into_iter().flat_map(|(name, value)| [name.to_owned(), value]);
        let command = ["spotfall".to_owned(), "simulate".to_owned(), path(SPEC)].into_iter().chain(options).collect();
        let known = zones.iter().map(|(name, zone)| (*name, zone.known_share(span))).collect();
        Ok(self.report(files.into_iter().map(|(path, _)| path).collect(), command, known))
    }

    fn cut_to_the_record(&mut self) {
        let Range { start, end } = self.span;
        self.periods.retain(|period| start < period.to && period.from < end);
        self.periods.sort_by_key(|period| period.from);
        if let Some((first, last)) = self.periods.first().zip(self.periods.last()) {
            self.span = start.max(first.from)..end.min(last.to);
        }
    }

    /// It starts up to a minute early, so that the replay's passes come when the cluster's did. The weather is known
    /// only at those times, and a few seconds can decide whether a group goes back to Spot.
    fn replayed_span(&self) -> Range<Timestamp> {
        let Range { start, end } = self.span;
        let Some(second) = demand::timers_second(&self.periods, &self.span) else { return start..end };
        let early = ((start + FIRST_TICK).0 - second).rem_euclid(TIMER_PERIOD.as_secs().cast_signed());
        Timestamp(start.0 - early)..end
    }

    /// The median over the periods.
    fn usual(&self, seconds: impl Fn(&Period) -> Option<u64>) -> Option<String> {
        let mut all: Vec<_> = self.periods.iter().filter_map(seconds).collect();
        all.sort_unstable();
        all.get(all.len() / 2).map(|seconds| format!("{seconds}s"))
    }

    fn report(&self, files: Vec<PathBuf>, command: Vec<String>, known: Vec<(&String, f64)>) -> Report {
        let mut sums = Sums::new(By::Group, self.span.clone());
        self.periods.iter().for_each(|period| sums.add(period));
        let (Range { start, end }, spent) = (&self.span, sums.total().spent_usd);
        let unknowns = self.unknowns(&known, &sums);
        let line = Vec::from_iter(command.iter().map(|word| for_a_shell(word))).join(" ");
        let cluster = &self.spec.cluster_name;
        let text = paragraphs([
            Some(format!("From {start} to {end}, the GPU nodes of {cluster} cost ${spent:.2}.")),
            section("Written", files.iter().map(|path| path.display())),
            section("To replay it, run this. Then change the spec, and run it again", [line]),
            section("What the record cannot tell", &unknowns),
        ]);
        let files = Vec::from_iter(files.iter().map(|path| path.display().to_string()));
        let json = json!({
            "from": start, "to": end, "spent_usd": spent, "files": files, "command": command, "notes": unknowns,
        });
        Report { text, json, succeeded: true }
    }

    fn unknowns(&self, known: &[(&String, f64)], sums: &Sums) -> Vec<String> {
        let of_fleets = self.inventory.fleets.iter().flat_map(|fleets| fleets.pools());
        let pools = self.inventory.pools.iter().cloned().chain(of_fleets);
        let mut never: BTreeSet<_> = pools.filter(|it| it.is_spot() && it.shape.has_gpus()).map(|it| it.zone).collect();
        known.iter().for_each(|(zone, _)| _ = never.remove(*zone));
        let shares = Vec::from_iter(known.iter().map(|(zone, share)| format!("{zone} {:.0}%", share * 100.0)));
        let mut notes = if known.is_empty() {
            vec!["No zone was asked for Spot, so the replay generates its weather.".to_owned()]
        } else {
            vec![
                format!("A zone is known only while it held or refused a node: {} of the time.", shares.join(", ")),
                "A zone that refused nothing may not have had more, yet the replay gives it plenty.".to_owned(),
                "The weather is of a zone as a whole, so it says little of instance types that did not run.".to_owned(),
            ]
        };
        if !known.is_empty() && !never.is_empty() {
            let zones = Vec::from_iter(never).join(", ");
            notes.push(format!("Spot was never asked for in {zones}, so the replay has no nodes there."));
        }
        if sums.unknown_gpu_hours >= 0.005 {
            let hours = sums.unknown_gpu_hours;
            notes.push(format!("For {hours:.2} GPU hours no pass saw the pods, so the demand stays as it was."));
        }
        notes.extend([
            "Pods are replayed by their GPUs alone, and end when they did, however long they wait.".to_owned(),
            "The replay starts with no nodes and today's spec. It has no pause, freeze or broken node.".to_owned(),
        ]);
        notes
    }
}

fn for_a_shell(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[test]
fn a_folders_name_stays_one_word_in_the_printed_command() {
    assert_eq!(["week/spot", "my week", "it's $HOME"].map(for_a_shell), ["week/spot", "'my week'", r"'it'\''s $HOME'"]);
}
