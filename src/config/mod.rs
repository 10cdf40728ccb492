//! What to run and what to probe: built by a program, or read from a probe file.

mod callback;
mod file;
mod flags;
mod flow;
mod guest;
mod machine;
mod probe;
mod source;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use callback::Inspect;
pub use callback::{CallbackResult, Hit};
pub(crate) use flags::ProbeFlags;
pub use flow::Flow;
pub use guest::{CpuMode, Guest, Ring};
pub(crate) use guest::{ScreenFormat, parse_timeout};
pub use machine::{DiskBus, Firmware, Machine};
pub(crate) use probe::Subject;
pub use probe::{Mechanism, Module, On, Probe, When};
pub(crate) use source::{ProbeFile, Text};
pub(crate) use table::{SCHEMA, choose};

/// The name of the module that `[trace]` describes, and that probes join unless they name another.
pub(crate) const DEFAULT_MODULE: &str = "trace";

/// The most frames that a probe may record.
pub(crate) const MAX_STACK: u32 = 256;

/// A guest and its probes.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Config {
    /// The guest and the machine that it runs on.
    pub guest: Guest,
    /// The probes, by module.
    pub modules: Vec<Module>,
    /// Samples to take per second and vCPU, if any.
    pub sample_rate: Option<u32>,
    /// The branch trace to record, if any.
    pub flow: Option<Flow>,
    pub(crate) source: Option<Arc<ProbeFile>>,
}

impl Config {
    /// `guest`, with no probes yet.
    pub fn new(guest: Guest) -> Self {
        Self { guest, ..Self::default() }
    }

    /// The files that a run reads, and so must not overwrite.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        let Guest { image, firmware, initrd, kernel_modules, programs, cdroms, .. } = &self.guest;
        let firmware = firmware.iter().filter_map(|it| if let Firmware::File(path) = it { Some(path) } else { None });
        let lists = [initrd, kernel_modules, programs, cdroms].into_iter().flatten();
        let guest_files = [image].into_iter().chain(firmware).chain(lists).chain(self.guest.symbol_files());
        guest_files.chain(self.guest.disks()).chain(self.source.as_ref().map(|source| &source.path))
    }
}
