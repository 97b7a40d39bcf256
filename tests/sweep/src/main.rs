//! The fault sweep: one storm for each seed, judged by what the simulated world shows.

mod controls;
mod flaws;
mod kinds;
mod mishaps;
mod recovery;
mod storm;
mod topics;
mod users;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use spotfall_core::time::parse_span;

use crate::kinds::Kind;
use crate::storm::Tally;
use crate::topics::Topic;

/// A storm mostly copies and drops JSON, and takes half as long again with the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MOST_FAILURES: u32 = 10;

#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value = "0")]
    from: u64,
    /// How many seeds to run. With 1, the storm's timeline is printed
    #[arg(long, default_value = "300")]
    seeds: u64,
    /// Run for this long instead, such as 30m
    #[arg(long, value_parser = parse_span, conflicts_with = "seeds")]
    time: Option<Duration>,
    /// Pass over the seeds that have none of these topics
    #[arg(long, value_delimiter = ',')]
    topics: Vec<Topic>,
    /// Give no seed a topic, which is quicker
    #[arg(long, conflicts_with_all = ["topics", "flaws"])]
    no_topics: bool,
    /// Take each safety rule away in turn, and fail unless one of the seeds notices
    #[arg(long, conflicts_with = "time")]
    flaws: bool,
}

fn main() -> ExitCode {
    let Arguments { from, seeds, time, topics, no_topics, flaws } = Arguments::parse();
    let is_wanted = |topic: Option<Topic>| topics.is_empty() || topic.is_some_and(|topic| topics.contains(&topic));
    if flaws {
        return if flaws::run(from..from + seeds, is_wanted) { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let started = Instant::now();
    let (mut tally, mut storms, mut failures) = (Tally::new(), 0, 0);
    for seed in (from..).filter(|seed| is_wanted(Topic::of(*seed))) {
        if failures >= MOST_FAILURES || time.map_or(storms >= seeds, |time| started.elapsed() >= time) {
            break;
        }
        storms += 1;
        let kind = Kind { topic: Topic::of(seed).filter(|_| !no_topics), ..Kind::of(seed) };
        let faults = std::panic::catch_unwind(|| storm::run(seed, kind, None, seeds == 1)).map_or(
            vec!["a panic".to_owned()],
            |outcome| {
                outcome.tally.into_iter().for_each(|(what, times)| *tally.entry(what).or_default() += times);
                outcome.faults
            },
        );
        failures += u32::from(!faults.is_empty());
        faults.iter().take(3).for_each(|fault| println!("seed {seed}: {fault}"));
    }
    tally.iter().for_each(|(what, times)| println!("{times:>12}  {what}"));
    println!("{storms} storms from seed {from} in {} s, and {failures} failed", started.elapsed().as_secs());
    if failures == 0 {
        return ExitCode::SUCCESS;
    }
    println!("To see one: --from SEED --seeds 1");
    ExitCode::FAILURE
}
