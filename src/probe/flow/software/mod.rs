//! The source for any host: a trap on each branch, and the packets that a CPU would have made of it.
//!
//! Between two [`stops`] a vCPU can only run straight on or be interrupted, so each handler has a trap as well.

mod collector;
mod interrupts;
mod stops;
mod traps;

use self::collector::SoftwareCollector;
use self::traps::Traps;
use super::code::Code;
use super::source::{Collector, SYNC_EVERY, Setting, Settings, Source};
use crate::error::Result;
use crate::pt::encoder::Encoder;
use crate::recording::branches::StreamInfo;
use crate::symbols::{CodeRange, Program};
use crate::vm::{Hold, Vcpu};

const BUFFER: Setting = Setting {
    name: "buffer",
    about: "bytes that a vCPU gathers before it writes them",
    default: 64 << 10,
    range: (4 << 10, 1 << 30),
};

#[derive(Default)]
pub(super) struct Software {
    buffer: usize,
    sync_every: u64,
    traps: Traps,
}

impl Source for Software {
    fn name(&self) -> &'static str {
        "software"
    }

    fn schema(&self) -> &'static [Setting] {
        &[BUFFER, SYNC_EVERY]
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn prepare(&mut self, ranges: Vec<CodeRange>, settings: &Settings, program: &Program) -> Result<Vec<CodeRange>> {
        (self.buffer, self.sync_every) = (settings.get(&BUFFER) as usize, settings.get(&SYNC_EVERY));
        self.traps.plan(&ranges, program).map(|()| ranges)
    }

    fn arm(&self, code: &Code, hold: &Hold<'_>, is_needed: bool) -> Result<()> {
        self.traps.arm(code, hold, is_needed)
    }

    fn collector<'e>(&'e self, code: &'e Code, _: &Vcpu<'_>) -> Result<(StreamInfo, Box<dyn Collector + 'e>)> {
        let collector = SoftwareCollector::new(&self.traps, code, Encoder::new(self.sync_every), self.buffer);
        Ok((StreamInfo { timing: Encoder::TIMING, ..StreamInfo::default() }, Box::new(collector)))
    }
}
