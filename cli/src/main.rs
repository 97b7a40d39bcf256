//! The `spotfall` command. Exit 0 is success, 1 is refused input and 2 is wrong usage.

mod document;
mod fit;

mod inspect_event;
mod render;
mod simulate;
mod validate;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Keeps GPU workloads on Amazon EKS on the cheapest capacity, inside caps. These commands need no AWS account.
#[derive(Parser)]
#[command(name = "spotfall", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Check a spec, as the controller would
    Validate(validate::Arguments),
    /// Show what some workloads would launch on an empty cluster
    Fit(fit::Arguments),
    /// Show what the functions would make of an event
    InspectEvent(inspect_event::Arguments),
    /// Print the CloudFormation template of a cluster's foundation
    Render(render::Arguments),
    /// Run the controller against simulated Spot weather
    Simulate(Box<simulate::Arguments>),
}

/// What a command has to say.
struct Report {
    text: String,
    json: serde_json::Value,
    succeeded: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match &arguments.command {
        Command::Validate(arguments) => Ok(validate::run(arguments)),
        Command::Fit(arguments) => fit::run(arguments),
        Command::InspectEvent(arguments) => inspect_event::run(arguments),
        Command::Render(arguments) => render::run(arguments),
        Command::Simulate(arguments) => simulate::run(arguments),
    };
    let report = match outcome {
        Ok(report) => report,
        Err(refusal) => {
            eprintln!("error: {refusal}");
            return ExitCode::FAILURE;
        }
    };
    let printed = if arguments.json {
        writeln!(io::stdout(), "{:#}", report.json)
    } else {
        writeln!(io::stdout(), "{}", report.text)
    };
    match printed {
        // A closed pipe only means that `head` has seen enough.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            eprintln!("error: cannot write the output: {error}");
            ExitCode::FAILURE
        }
        _ if report.succeeded => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
