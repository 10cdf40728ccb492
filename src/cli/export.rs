//! `guestflow export`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use super::filters::Filters;
use crate::error::{Result, bail};
use crate::report::Format;
use crate::text;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The recording
    #[arg(value_name = "REC")]
    recording: PathBuf,
    /// gflow, jsonl or csv [default: the extension of OUT]
    #[arg(long)]
    format: Option<Format>,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    filters: Filters,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let format = self.format.map_or_else(|| Format::of_path(&self.output), Ok)?;
        let to_stdout = self.output.as_os_str() == "-";
        if to_stdout && format == Format::Gflow && io::stdout().is_terminal() {
            bail!("a recording is not text; name a file with -o");
        }
        let records = super::open(&self.recording)?.export(&self.filters.into(), format, &self.output)?;
        if !to_stdout {
            super::say(&format!("wrote {} to {}", text::count(records, "record"), self.output.display()));
        }
        Ok(0)
    }
}
