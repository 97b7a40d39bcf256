//! The demand, as a list of jobs.

use std::collections::BTreeMap;
use std::ops::Range;

use spotfall_core::time::Timestamp;
use spotfall_engine::handlers::TIMER_PERIOD;
use spotfall_engine::usage::Period;

use super::counts::Counts;
use crate::spreadsheet::Cell;

pub(super) const HEADER: [&str; 7] = ["start_s", "end_s", "gpus", "gpus_per_pod", "group", "restartable", "workload"];

#[derive(Default)]
struct Workload<'a> {
    pods: Counts,
    gpus_per_pod: u32,
    group: Option<&'a str>,
    restartable: bool,
}

fn workloads<'p>(periods: &'p [Period], span: &Range<Timestamp>) -> BTreeMap<&'p String, Workload<'p>> {
    let mut workloads = BTreeMap::<_, Workload>::new();
    for period in periods {
        for (name, seen) in &period.demand {
            let workload = workloads.entry(name).or_default();
            workload.pods.extend(period, &seen.pods, span);
            (workload.gpus_per_pod, workload.group) = (seen.gpus_per_pod, seen.group.as_deref().or(workload.group));
            workload.restartable |= seen.restartable;
        }
    }
    workloads
}

/// The second of each minute at which the cluster's timer comes, if any pod has ended. An end is put on record half
/// a minute before the pass that saw it, and most passes are the timer's.
pub(super) fn timers_second(periods: &[Period], span: &Range<Timestamp>) -> Option<i64> {
    let mut ends = BTreeMap::<_, u32>::new();
    for (_, end, _) in workloads(periods, span).values().flat_map(|workload| jobs(&workload.pods)) {
        let seen_at = end + TIMER_PERIOD / 2;
        *ends.entry(seen_at.0 % TIMER_PERIOD.as_secs().cast_signed()).or_default() += u32::from(end < span.end);
    }
    ends.into_iter().filter(|(_, ends)| *ends > 0).max_by_key(|(_, ends)| *ends).map(|(second, _)| second)
}

/// In order of their start.
pub(super) fn rows(periods: &[Period], span: &Range<Timestamp>) -> Vec<Vec<Cell>> {
    let (workloads, mut all) = (workloads(periods, span), Vec::new());
    for (name, workload) in &workloads {
        all.extend(jobs(&workload.pods).into_iter().map(|job| (job, *name, workload)));
    }
    all.sort_by_key(|((start, ..), ..)| *start);
    let second = |time: Timestamp| Cell::Number(time.since(span.start).as_secs_f64());
    let row = |((start, end, pods), name, workload): ((_, _, u32), &String, &Workload)| {
        vec![
            second(start),
            second(end),
            Cell::Number(f64::from(pods) * f64::from(workload.gpus_per_pod)),
            Cell::Number(workload.gpus_per_pod.into()),
            Cell::Text(workload.group.unwrap_or_default().to_owned()),
            Cell::Text(workload.restartable.to_string()),
            Cell::Text(name.clone()),
        ]
    };
    all.into_iter().map(row).collect()
}

/// Each with its start, its end and its pods. The pods that came last go first.
fn jobs(pods: &Counts) -> Vec<(Timestamp, Timestamp, u32)> {
    let (mut running, mut jobs, mut count) = (Vec::new(), Vec::new(), 0);
    for (&time, &wanted) in &pods.0 {
        if wanted > count {
            running.push((time, wanted - count));
            count = wanted;
        }
        while count > wanted
            && let Some((start, pods)) = running.pop()
        {
            let ending = pods.min(count - wanted);
            jobs.push((start, time, ending));
            running.extend((pods > ending).then_some((start, pods - ending)));
            count -= ending;
        }
    }
    jobs
}

#[test]
fn a_count_that_rises_and_falls_becomes_jobs_that_add_up_to_it() {
    let counts = Counts([(0, 3), (10, 10), (20, 2), (30, 0)].map(|(time, pods)| (Timestamp(time), pods)).into());
    let found: Vec<_> = jobs(&counts).into_iter().map(|(start, end, pods)| (start.0, end.0, pods)).collect();
    assert_eq!(found, [(10, 20, 7), (0, 20, 1), (0, 30, 2)]);
}
