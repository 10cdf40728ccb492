//! `guestflow import`.

use std::path::PathBuf;

use super::print;
use crate::addr::VirtAddr;
use crate::error::{Error, Result};
use crate::pt::Import;
use crate::{text, units};

const EXAMPLES: &str = "Examples:
  guestflow import perf.data --sysroot /mnt/target -o trace.gflow
  guestflow import bundle/trace.json -o trace.gflow
  guestflow import trace.pt --image kernel.elf --cpu 6/85 -o trace.gflow";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// An LLDB trace bundle, a perf.data file or a raw Intel PT stream; - is standard input
    source: PathBuf,
    /// Where to write the recording
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The code of a raw stream, the kernel of a perf.data file, or the guest that either traced
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// Where the image starts, if it is flat or was moved
    #[arg(long, value_name = "ADDR", requires = "image", value_parser = units::parse_offset)]
    load_address: Option<u64>,
    /// The folder in which to look for the files that perf.data names [default: /]
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// The CPU that made the trace, for its errata, such as 6/85/4
    #[arg(long, value_name = "FAMILY/MODEL[/STEPPING]", value_parser = processor)]
    cpu: Option<(u16, u8, u8)>,
}

fn processor(text: &str) -> Result<(u16, u8, u8)> {
    let numbers = text.split('/').map(|part| u8::try_from(units::parse_number(part)?).ok()).collect::<Option<Vec<_>>>();
    match numbers.as_deref() {
        Some(&[family, model]) => Ok((family.into(), model, 0)),
        Some(&[family, model, stepping]) => Ok((family.into(), model, stepping)),
        _ => Err(Error::new("write the numbers from /proc/cpuinfo, such as 6/85/4")),
    }
}

impl Args {
    pub fn run(self) -> Result<u8> {
        let mut import = self.image.into_iter().fold(Import::new(self.source), Import::image);
        import = self.load_address.map(VirtAddr).into_iter().fold(import, Import::load_address);
        import = self.sysroot.into_iter().fold(import, Import::sysroot);
        if let Some((family, model, stepping)) = self.cpu {
            import = import.cpu(family, model, stepping);
        }
        let recording = import.write(&self.output)?;
        recording.notes().iter().for_each(|note| print::say(&format!("note: {note}")));
        let trace = recording.branch_trace()?;
        let (streams, size) = (trace.streams().count() as u64, trace.streams().map(|stream| stream.size()).sum());
        let (streams, size) = (text::count(streams, "stream"), text::count(size, "byte"));
        print::say(&format!("wrote {streams} of {size} in all to {}", self.output.display()));
        Ok(0)
    }
}
