//! `guestflow info`.

use std::path::PathBuf;

use super::{open, print};
use crate::error::Result;
use crate::report::info::{self, timeline};

const EXAMPLES: &str = "Examples:
  guestflow info trace.gflow
  guestflow info trace.gflow --json | jq .probes";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The recording
    #[arg(value_name = "REC")]
    recording: PathBuf,
    /// Print one JSON object, with the hits of every site
    #[arg(long)]
    json: bool,
    /// List which task and address space ran on each vCPU, and the images that came and went
    #[arg(long)]
    timeline: bool,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let recording = open::whole(&self.recording)?;
        print::to_stdout(|out| {
            if self.timeline {
                return timeline::write(&recording, self.json, out);
            } else if self.json {
                return info::json::write(&recording, out);
            }
            info::write_facts(&recording, out)?;
            info::crash::write(&recording, print::width(), out)?;
            info::summary::write(&recording, usize::MAX, print::width(), out)
        })
    }
}
