//! `guestflow run`.

use std::path::PathBuf;

use super::session::Session;
use super::setup::Setup;
use crate::error::Result;

const EXAMPLES: &str = "Examples:
  guestflow run kernel.elf -p heap_alloc --when call
  guestflow run -c probes.toml -o boot.gflow --timeout 10s
  guestflow run kernel.elf -p 'heap_*' --live
  guestflow run -c probes.toml --control guest.sock";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Where to write the recording
    #[arg(short, long, value_name = "OUT", default_value = "trace.gflow")]
    output: PathBuf,
    /// Also print each record as it happens, on standard error
    #[arg(long)]
    live: bool,
    /// Listen at this Unix socket for `guestflow ctl`
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,
    /// Wait before the first instruction until `guestflow ctl SOCKET resume`
    #[arg(long, requires = "control")]
    paused: bool,
    #[command(flatten)]
    setup: Setup,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let Self { output, live, control, paused, setup } = self;
        let session = Session { interactive: true, live, control: control.as_deref(), paused, epilogue: None };
        session.run(&setup.into_config()?, &output)
    }
}
