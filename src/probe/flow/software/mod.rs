//! The source for any host: a trap or a jump on each branch, and the packets that a CPU would have made of it.
//!
//! Between two [`stops`] a vCPU can only run straight on or be interrupted, so each handler has a trap as well.

mod collector;
mod interrupts;
mod jumps;
mod stops;
mod traps;

use self::collector::SoftwareCollector;
use self::jumps::Jumps;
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

const JUMPS: Setting =
    Setting { name: "jumps", about: "use jumps where they are safe, and not traps alone", default: 1, range: (0, 1) };

#[derive(Default)]
pub(super) struct Software {
    buffer: usize,
    sync_every: u64,
    traps: Traps,
    jumps: Option<Jumps>,
}

impl Source for Software {
    fn name(&self) -> &'static str {
        "software"
    }

    fn schema(&self) -> &'static [Setting] {
        &[BUFFER, SYNC_EVERY, JUMPS]
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn prepare(&mut self, ranges: Vec<CodeRange>, settings: &Settings, program: &Program) -> Result<Vec<CodeRange>> {
        (self.buffer, self.sync_every) = (settings.get(&BUFFER) as usize, settings.get(&SYNC_EVERY));
        self.jumps = (settings.get(&JUMPS) == 1).then(Jumps::default);
        self.traps.plan(&ranges, program).map(|()| ranges)
    }

    fn arm(&self, code: &Code, hold: &Hold<'_>, is_needed: bool) -> Result<()> {
        self.traps.arm(code, hold, is_needed)?;
        let stops = Vec::from_iter((0..code.regions.len()).map(|region| self.traps.stops_in(region)));
        match &self.jumps {
            Some(jumps) if is_needed => jumps.arm(code, hold, &stops),
            Some(jumps) => jumps.disarm(code, hold),
            None => Ok(()),
        }
    }

    fn follow_rewrites(&self, code: &Code) -> Result<bool> {
        self.jumps.as_ref().map_or(Ok(false), |jumps| jumps.follow_rewrites(code))
    }

    fn collector<'e>(&'e self, code: &'e Code, _: &Vcpu<'_>) -> Result<(StreamInfo, Box<dyn Collector + 'e>)> {
        let collector = SoftwareCollector::new(&self.traps, code, Encoder::new(self.sync_every), self.buffer);
        Ok((StreamInfo { timing: Encoder::TIMING, ..StreamInfo::default() }, Box::new(collector)))
    }
}
