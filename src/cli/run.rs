//! `guestflow run`.

use std::path::PathBuf;

use super::session::Session;
use super::setup::Setup;
use crate::config::{self, CpuMode};
use crate::error::Result;

const EXAMPLES: &str = "Examples:
  guestflow run kernel.elf -p heap_alloc --when call
  guestflow run -c probes.toml -o boot.gflow --timeout 10s
  guestflow run kernel.elf -p 'heap_*' --live
  guestflow run -c probes.toml --control guest.sock
  guestflow run kernel.elf --gdb 1234";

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
    /// Wait before the first instruction for GDB or LLDB, at a Unix socket or a port of the loopback address
    #[arg(long, value_name = "SOCKET|PORT")]
    gdb: Option<String>,
    /// Which registers the debugger gets (default: those of the guest's code)
    #[arg(long, requires = "gdb", value_name = "MODE", value_parser = |name: &str| config::choose("mode", name, CpuMode::NAMES))]
    gdb_mode: Option<CpuMode>,
    /// Write an ELF core if the guest crashes
    #[arg(long, value_name = "FILE")]
    core: Option<PathBuf>,
    #[command(flatten)]
    setup: Setup,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let Self { output, live, control, paused, gdb, gdb_mode, core, setup } = self;
        let (control, gdb, core) = (control.as_deref(), gdb.as_deref(), core.as_deref());
        let session = Session { interactive: true, live, control, paused, gdb, gdb_mode, core, epilogue: None };
        session.run(&setup.into_config()?, &output)
    }
}
