//! `guestflow flow`.

use std::path::PathBuf;

use super::choice::one_of;
use super::filters::Input;
use super::{open, print};
use crate::error::Result;
use crate::report::flow::{Listing, Style};
use crate::report::{Filter, Format};
use crate::text;

/// How many items `--around` shows before its record.
const ITEMS_BEFORE: usize = 32;
const STYLES: &[(&str, Style)] = &[("table", Style::Table), ("jsonl", Style::Jsonl)];

const EXAMPLES: &str = "Examples:
  guestflow flow trace.gflow --vcpu 0 --backwards --limit 40
  guestflow flow trace.gflow --around 17
  guestflow flow trace.gflow --records calls.gflow";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("what").args(["around", "packets", "sideband", "records"]))]
pub(super) struct Args {
    /// Show the path that led to this record
    #[arg(long, value_name = "SEQ")]
    around: Option<u64>,
    /// Start at the end
    #[arg(long, conflicts_with_all = ["packets", "sideband", "records"])]
    backwards: bool,
    /// How to show the rows
    #[arg(long, default_value = "table", ignore_case = true, value_parser = one_of(STYLES))]
    format: Style,
    /// Stop after this many rows; with --around, how many to show before the record [default there: 32]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Show the packets instead
    #[arg(long)]
    packets: bool,
    /// Show the sideband records instead: mappings, forks, execs and switches
    #[arg(long)]
    sideband: bool,
    /// Write the calls and blocks as a recording of their own, for any other command to read
    #[arg(long, value_name = "OUT")]
    records: Option<PathBuf>,
    #[command(flatten)]
    input: Input,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (recording, filter) = (open::whole(&self.input.recording)?, Filter::from(self.input.filters));
        if let Some(output) = &self.records {
            recording.protect(output)?;
            let records = recording.branch_trace()?.to_records()?.export(&filter, Format::Gflow, output)?;
            print::say(&format!("wrote {} to {}", text::count(records, "record"), output.display()));
            return Ok(0);
        }
        let listing = Listing { recording: &recording, filter, is_backwards: self.backwards, style: self.format };
        let limit = self.limit.unwrap_or(usize::MAX);
        print::to_stdout(|out| match self.around {
            Some(seq) => listing.write_around(seq, self.limit.unwrap_or(ITEMS_BEFORE), out),
            None if self.packets => listing.write_packets(limit, out),
            None if self.sideband => listing.write_sideband(limit, out),
            None if listing.write(limit, out)? == 0 && limit > 0 && !listing.filter.is_empty() => {
                print::say("no row matches every filter; for either, add --any");
                Ok(())
            }
            None => Ok(()),
        })
    }
}
