//! `guestflow init`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::print;
use super::setup::Image;
use crate::error::{Result, bail};
use crate::files;
use crate::probe::starter;
use crate::symbols::Program;

const EXAMPLES: &str = "Examples:
  guestflow init kernel.elf && guestflow run -c probes.toml
  guestflow init boot.bin --flat real --symbols boot.elf -o boot.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(flatten)]
    image: Image,
    /// The file to write, which must be new, or - for standard output
    #[arg(short, long, value_name = "OUT", default_value = "probes.toml")]
    output: PathBuf,
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let (name, to_stdout) = (self.output.display(), self.output.as_os_str() == "-");
        if !to_stdout && self.output.symlink_metadata().is_ok() {
            bail!("{name} exists already; remove it, or choose another name with -o");
        }
        let mut guest = self.image.into_guest();
        let program = Arc::new(Program::load(&guest)?);
        // Paths in a probe file are relative to it.
        if let Some(folder) = self.output.parent().filter(|folder| !["", "."].map(Path::new).contains(folder)) {
            for path in [&mut guest.image].into_iter().chain(&mut guest.symbols).chain(&mut guest.more_symbols) {
                *path = path.strip_prefix(folder).map_or_else(|_| std::path::absolute(&path), |it| Ok(it.into()))?;
            }
        }
        files::write_whole(&self.output, |out| starter::write(&guest, &program, out))?;
        if !to_stdout {
            print::say(&format!("wrote {name}; next: guestflow run -c {name} && guestflow calls trace.gflow"));
        }
        Ok(0)
    }
}
