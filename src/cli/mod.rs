//! The command line. Each command parses its arguments, calls the library and prints.

use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::error::{Error, Result};
use crate::files;

mod calls;
mod check;
mod choice;
#[cfg(feature = "kvm")]
mod ctl;
#[cfg(feature = "kvm")]
mod demo;
mod diff;
mod disasm;
#[cfg(feature = "kvm")]
mod doctor;
mod export;
mod filters;
mod flow;
mod graph;
mod import;
mod info;
mod init;
mod open;
mod print;
mod progress;
mod reference;
mod report;
#[cfg(feature = "kvm")]
mod run;
#[cfg(feature = "kvm")]
mod screen;
#[cfg(feature = "kvm")]
mod session;
mod setup;
mod stats;
mod stderr;
mod symbols;
#[cfg(feature = "kvm")]
mod terminal;
#[cfg(all(test, feature = "kvm"))]
mod tests;

const EXAMPLES: &str = "Examples:
  guestflow demo
  guestflow init kernel.elf && guestflow run -c probes.toml
  guestflow calls trace.gflow
  guestflow export trace.gflow -o trace.html";

/// Boots an x86-64 guest under KVM and records what it does at the places you name
#[derive(Parser)]
#[command(name = "guestflow", version, after_help = EXAMPLES)]
struct Cli {
    /// Say more about what guestflow does; repeat for more still (RUST_LOG also works)
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 900)]
    verbose: u8,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trace a built-in guest and show a short report
    #[cfg(feature = "kvm")]
    Demo,
    /// Test what this host's KVM can do
    #[cfg(feature = "kvm")]
    Doctor(doctor::Args),
    /// Write a commented probe file to start from
    Init(init::Args),
    /// List a guest's symbols, with types and source lines
    Symbols(symbols::Args),
    /// Show a function's instructions, with offsets and source lines
    Disasm(disasm::Args),
    /// Boot a guest and record its probes
    #[cfg(feature = "kvm")]
    Run(run::Args),
    /// Steer a guest while it runs
    #[cfg(feature = "kvm")]
    Ctl(ctl::Args),
    /// List each probe's sites without booting
    Check(check::Args),
    /// Show how a recording was made, how the guest ended, and each probe's account
    Info(info::Args),
    /// List records
    Report(report::Args),
    /// Write records to a file, for other programs or as a smaller recording
    Export(export::Args),
    /// Show each vCPU's calls as a tree, with arguments, results and durations
    Calls(calls::Args),
    /// Show counts and durations, or a histogram of a value
    Stats(stats::Args),
    /// Show where two recordings first part, and which counts, blocks and values differ
    Diff(diff::Args),
    /// Draw a function's flow graph, with its code and counts
    Graph(graph::Args),
    /// List the instructions that ran, from the branch trace
    Flow(flow::Args),
    /// Make a recording of an Intel PT trace from LLDB, perf or elsewhere
    Import(import::Args),
    /// Print the JSON Schema of the probe file, for an editor
    #[command(after_help = "Example:\n  guestflow schema > probes.schema.json")]
    Schema,
    /// Print a script that completes guestflow's commands in a shell
    #[command(after_help = "Example:\n  source <(guestflow completions bash)")]
    Completions {
        /// Which shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    #[command(after_help = "Example:\n  guestflow man | man -l -")]
    Man,
}

impl Command {
    fn run(self) -> Result<u8> {
        match self {
            #[cfg(feature = "kvm")]
            Self::Demo => demo::run(),
            #[cfg(feature = "kvm")]
            Self::Doctor(args) => args.run(),
            #[cfg(feature = "kvm")]
            Self::Run(args) => args.run(),
            #[cfg(feature = "kvm")]
            Self::Ctl(args) => args.run(),
            Self::Init(args) => args.run(),
            Self::Symbols(args) => args.run(),
            Self::Disasm(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Info(args) => args.run(),
            Self::Report(args) => args.run(),
            Self::Export(args) => args.run(),
            Self::Calls(args) => args.run(),
            Self::Stats(args) => args.run(),
            Self::Diff(args) => args.run(),
            Self::Graph(args) => args.run(),
            Self::Flow(args) => args.run(),
            Self::Import(args) => args.run(),
            Self::Schema => reference::schema(),
            Self::Completions { shell } => reference::completions(Cli::command(), shell),
            Self::Man => reference::man(Cli::command()),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) if usage.use_stderr() => {
            let message = usage.to_string();
            match message.strip_prefix("error: ") {
                Some(mistake) => print::say(mistake.trim_end()),
                None => _ = usage.print(),
            }
            return print::FAILURE.into();
        }
        Err(help) => {
            let printed = help.print().map_err(|cause| files::failed_write(files::STDOUT, &cause));
            return exit_code(printed.map(|()| 0).map_err(Error::from));
        }
    };
    let log = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(stderr::open).log_internal_errors(false);
    let filter = log_filter(&std::env::var("RUST_LOG").unwrap_or_default(), cli.verbose);
    tracing_subscriber::registry().with(log).with(filter).init();
    let outcome = cli.command.run();
    progress::clear();
    let code = exit_code(outcome);
    stderr::finish();
    code
}

fn exit_code(outcome: Result<u8>) -> ExitCode {
    match outcome {
        Ok(code) => code.into(),
        Err(error) if error.is_broken_pipe() => ExitCode::SUCCESS,
        Err(error) => {
            print::say(&error.to_string());
            print::FAILURE.into()
        }
    }
}

/// `rust_log` is a list of `level` and `target=level`. `-v` replaces its bare level, and leaves its targets alone.
fn log_filter(rust_log: &str, verbosity: u8) -> Targets {
    let levels = [LevelFilter::WARN, LevelFilter::INFO, LevelFilter::DEBUG, LevelFilter::TRACE];
    let level = levels[usize::from(verbosity).min(levels.len() - 1)];
    let is_valid = |item: &&str| {
        item.parse::<Targets>().map_err(|error| print::say(&format!("ignoring `{item}` in RUST_LOG: {error}"))).is_ok()
    };
    let items = Vec::from_iter(rust_log.split(',').map(str::trim).filter(|item| !item.is_empty()).filter(is_valid));
    let filter: Targets = items.join(",").parse().unwrap_or_default();
    if verbosity > 0 || items.is_empty() { filter.with_default(level) } else { filter }
}
