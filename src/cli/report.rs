//! `guestflow report`.

use std::path::PathBuf;

use super::filters::Filters;
use super::print;
use crate::error::Result;
use crate::report::{csv, jsonl};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The recording
    #[arg(value_name = "REC")]
    recording: PathBuf,
    /// How to show the records
    #[arg(long, default_value = "table")]
    format: Format,
    /// Print only how many records there are
    #[arg(long)]
    count: bool,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Jsonl,
    Csv,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (recording, filter) = (super::open(&self.recording)?, self.filters.into());
        let limit = self.limit.unwrap_or(usize::MAX);
        super::to_stdout(|out| match self.format {
            _ if self.count => Ok(writeln!(out, "{}", recording.count(&filter)?.min(limit as u64))?),
            Format::Table => print::table(&recording, &filter, limit, out),
            Format::Jsonl => jsonl::write(recording.records(&filter)?.take(limit), out).map(drop),
            Format::Csv => csv::write(&recording, recording.records(&filter)?.take(limit), out).map(drop),
        })
    }
}
