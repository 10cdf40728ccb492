//! `guestflow diff`.

use std::path::PathBuf;

use super::filters::{Filters, explain_if_unmatched};
use super::{open, print};
use crate::error::{Result, bail};
use crate::report::diff::{Diff, Options};

/// The exit status when the recordings differ.
const DIFFER: u8 = 1;
const TABLE_ROWS: usize = 10;

const EXAMPLES: &str = "Examples:
  guestflow diff good.gflow bad.gflow
  guestflow diff good.gflow bad.gflow --ignore-addresses --ignore now --probe 'heap_*'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// One recording
    a: PathBuf,
    /// Another, with the same probes, of the same guest or of another build
    b: PathBuf,
    /// Compare only whether an address is null
    #[arg(long)]
    ignore_addresses: bool,
    /// Do not compare the value of this name or, with `line`, lines of source; may be repeated
    #[arg(long, value_name = "NAME")]
    ignore: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The most vCPUs or tasks, and rows of each table [default: 10, and all with --json]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    filters: Filters,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (a, mut b) = (open::for_records(&self.a)?, open::for_records(&self.b)?);
        // Both are read at once, and there is one progress bar.
        b.progress = |_, _| {};
        let options =
            Options { filter: self.filters.into(), ignores_addresses: self.ignore_addresses, ignored: self.ignore };
        let diff = Diff::new([&a, &b], &options)?;
        if diff.is_empty() && diff.records == [0; 2] && !a.has_counted_hits(&options.filter)? {
            explain_if_unmatched(&a, &options.filter)?;
            bail!("there are no records to compare; `guestflow info` has each probe's hits");
        }
        let limit = self.limit.unwrap_or(if self.json { usize::MAX } else { TABLE_ROWS });
        for recording in [&a, &b].into_iter().filter(|it| it.accounts().iter().any(|account| account.evicted > 0)) {
            print::say(&format!(
                "warning: {} has evicted records, so the two may start at different points",
                recording.name
            ));
        }
        if [&a, &b].iter().all(|it| it.has_branch_trace()) {
            print::say(
                "warning: the branch traces are not compared; `guestflow flow --records` makes a recording of each",
            );
        }
        let printed = print::to_stdout(|out| {
            if self.json { diff.write_json(limit, out) } else { diff.write_text(limit, print::width(), out) }
        });
        // A reader that leaves early must not turn a difference into none.
        printed.or_else(|error| if error.is_broken_pipe() { Ok(0) } else { Err(error) })?;
        if diff.is_certain() {
            return Ok(DIFFER);
        } else if !a.is_complete() || !b.is_complete() {
            bail!("a recording is incomplete, so it is unknown whether the runs differ");
        }
        Ok(0)
    }
}
