//! `guestflow report`.

use std::io::Write;

use super::filters::Input;
use super::{open, print};
use crate::error::{Error, Result, bail};
use crate::recording::{self, OpenEntries, Recording};
use crate::report::render::table::Table;
use crate::report::{Filter, csv, jsonl};

/// The exit status when `--fail-if-any` or `--fail-if-none` applies.
const ASSERTION_FAILED: u8 = 1;

const EXAMPLES: &str = "Examples:
  guestflow report trace.gflow --probe alloc --where 'size > 4096'
  guestflow report trace.gflow --time 1ms..2ms --format jsonl
  guestflow report trace.gflow --follow
  guestflow report trace.gflow --where 'retval < 0' --fail-if-any";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// How to show the records
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    /// Print only how many records there are
    #[arg(long)]
    count: bool,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Go on with new records as they are written, until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Exit with 1 if any record matches
    #[arg(long, conflicts_with = "fail_if_none")]
    fail_if_any: bool,
    /// Exit with 1 if no record matches
    #[arg(long)]
    fail_if_none: bool,
    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Jsonl,
    Csv,
}

/// The state of a listing, which `--follow` writes in many batches.
struct Output {
    filter: Filter,
    /// `None` only counts.
    format: Option<Format>,
    table: Table,
    remaining: u64,
    listed: u64,
    /// Whether a record has matched, even one that is not listed.
    has_match: bool,
    /// Set with `--follow`: the calls that earlier batches have begun.
    open_entries: Option<OpenEntries>,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (format, remaining) = (Some(self.format).filter(|_| !self.count), self.limit.unwrap_or(u64::MAX));
        if self.follow && format == Some(Format::Csv) {
            bail!("CSV cannot gain the columns of later probes; follow with --format jsonl");
        }
        let (filter, table) = (self.input.filters.into(), Table::new(print::width()));
        let open_entries = self.follow.then(OpenEntries::default);
        let mut output = Output { filter, format, table, remaining, listed: 0, has_match: false, open_entries };
        let mut is_whole = true;
        let outcome = print::to_stdout(|out| {
            if self.follow {
                let recording = recording::follow(&self.input.recording, |batch, is_last| {
                    // Until there are records, the probes that a filter names may be yet to come.
                    if is_last || batch.record_count() > 0 {
                        output.write(batch, out)?;
                    }
                    out.flush()?;
                    Ok(output.remaining > 0 || !output.has_match)
                })?;
                print::warnings(&recording);
                is_whole = recording.is_complete() && recording.caveats().is_empty();
            } else {
                let recording = open::for_filter(&self.input.recording, &output.filter)?;
                output.write(&recording, out)?;
                is_whole = recording.is_complete() && recording.caveats().is_empty();
            }
            match format {
                None => Ok(writeln!(out, "{}", output.listed)?),
                Some(Format::Table) => output.table.finish(out),
                Some(_) => Ok(()),
            }
        });
        // A reader that leaves early must not turn a failure into a success.
        let is_judged = outcome.as_ref().err().is_none_or(Error::is_broken_pipe);
        if is_judged && !output.has_match && !output.filter.is_empty() {
            // The listing may have passed over some of the file.
            let no_match = Recording::open(&self.input.recording)?.explain_no_match(&output.filter)?;
            if (no_match.is_impossible || no_match.has_counted) && self.fail_if_any {
                bail!("--fail-if-any could never fail: {}", no_match.why);
            }
            print::no_match(&no_match);
        }
        let complaint = match output.has_match {
            true if is_judged && self.fail_if_any => "a record matches, and --fail-if-any allows none",
            false if is_judged && self.fail_if_none => "no record matches, and --fail-if-none asks for one",
            false if is_judged && self.fail_if_any && !is_whole => {
                bail!("no record matches, but the recording is incomplete, so --fail-if-any cannot pass it")
            }
            _ => return outcome,
        };
        print::say(complaint);
        Ok(ASSERTION_FAILED)
    }
}

impl Output {
    fn write(&mut self, recording: &Recording, out: &mut dyn Write) -> Result<()> {
        let mut count = 0;
        if self.format.is_some() || self.open_entries.is_some() {
            let mut all = recording.records(&self.filter)?;
            self.open_entries.iter_mut().for_each(|open| all.swap_open_entries(open));
            let mut records = all.by_ref().peekable();
            self.has_match |= records.peek().is_some();
            let mut records = records.take(self.remaining as usize).inspect(|_| count += 1);
            match self.format {
                Some(Format::Table) => self.table.write(records, out)?,
                Some(Format::Jsonl) => _ = jsonl::write(records, out)?,
                Some(Format::Csv) => _ = csv::write(recording, records, out)?,
                None => records.try_for_each(|record| record.map(drop))?,
            }
            self.open_entries.iter_mut().for_each(|open| all.swap_open_entries(open));
        } else {
            let matches = recording.count(&self.filter)?;
            (self.has_match, count) = (self.has_match || matches > 0, matches.min(self.remaining));
        }
        (self.remaining, self.listed) = (self.remaining - count, self.listed + count);
        Ok(())
    }
}
