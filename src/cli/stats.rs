//! `guestflow stats`.

use super::filters::Input;
use super::{open, print};
use crate::error::Result;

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
        print::to_stdout(|out| match &self.by {
            _ if self.json => recording.stats(&filter)?.write_json(&histogram, limit, out),
            Some(by) => histogram.write_table(by, limit, print::width(), out),
            None => recording.stats(&filter)?.write_tables(limit, print::width(), out),
        })
    }
}
