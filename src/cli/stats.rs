//! `guestflow stats`.

use super::filters::{Input, explain_if_unmatched};
use super::{open, print};
use crate::error::Result;
use crate::report::Stats;

const TABLE_ROWS: usize = 30;

const EXAMPLES: &str = "Examples:
  guestflow stats trace.gflow
  guestflow stats trace.gflow --probe alloc --by size";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Show a histogram of this expression, written as for --where
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    by: Option<String>,
    /// Show times with guestflow's own cost in them
    #[arg(long)]
    gross: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The most rows of each table [default: 30, and all with --json]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    input: Input,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (recording, filter) = (open::for_records(&self.input.recording)?, self.input.filters.into());
        let histogram = self.by.as_ref().map(|by| recording.histogram(&filter, by)).transpose()?.unwrap_or_default();
        let limit = self.limit.unwrap_or(if self.json { usize::MAX } else { TABLE_ROWS });
        let stats = if self.json || self.by.is_none() { recording.stats(&filter)? } else { Stats::default() };
        print::to_stdout(|out| match &self.by {
            _ if self.json => stats.write_json(&histogram, limit, out),
            Some(by) => histogram.write_table(by, limit, print::width(), out),
            None => stats.write_tables(limit, print::width(), self.gross, out),
        })?;
        if stats.is_empty() && histogram.counts.is_empty() {
            explain_if_unmatched(&recording, &filter)?;
        }
        Ok(0)
    }
}
