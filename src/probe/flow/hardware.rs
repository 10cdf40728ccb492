//! The source for hosts with Intel PT: the CPU traces each vCPU's thread, within its address filters.

use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use iced_x86::Instruction;
use rustc_hash::FxHashSet;

use super::code::{Code, Target};
use super::source::{Collector, SYNC_EVERY, Setting, Settings, Source};
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::config::Text;
use crate::error::Result;
use crate::pt::branch::Branch;
use crate::pt::capture::{Drained, PerfEvent, Piece, Pmu, cover};
use crate::recording::Chunker;
use crate::recording::branches::{Fact, SidebandEvent, SidebandRecord, StreamInfo, Timing};
use crate::symbols::{CodeRange, Program};
use crate::sync::lock;
use crate::vm::Vcpu;
use crate::x86::Cpu;

const MAX_PROBED: usize = 1 << 20;
const BUFFER: Setting = Setting {
    name: "buffer",
    about: "bytes in each vCPU's ring, rounded up to a power of two",
    default: 4 << 20,
    range: (16 << 10, 1 << 30),
};
const CYCLES: Setting =
    Setting { name: "cycles", about: "time each packet, which places records better", default: 1, range: (0, 1) };

#[derive(Default)]
pub(super) struct Hardware {
    config: u64,
    buffer: usize,
    filters: Vec<Range<VirtAddr>>,
    /// The branches that the recording knows the VMM to carry out.
    probed: Mutex<FxHashSet<VirtAddr>>,
    /// When the code was last compared with the recording's. Nothing else is ordered by it.
    compared_ns: AtomicU64,
}

fn pmu() -> Result<Pmu> {
    Pmu::find(Path::new("/sys"))
}

impl Source for Hardware {
    fn name(&self) -> &'static str {
        "hardware"
    }

    fn schema(&self) -> &'static [Setting] {
        &[BUFFER, SYNC_EVERY, CYCLES]
    }

    fn check(&self) -> Result<()> {
        let pmu = pmu()?;
        PerfEvent::open(&pmu, pmu.config(SYNC_EVERY.default, false)?, &[], 4 * PAGE_SIZE as usize).map(drop)
    }

    fn prepare(&mut self, ranges: Vec<CodeRange>, settings: &Settings, program: &Program) -> Result<Vec<CodeRange>> {
        let pmu = pmu()?;
        self.config = pmu.config(settings.get(&SYNC_EVERY), settings.get(&CYCLES) == 1)?;
        self.buffer = settings.get(&BUFFER).next_power_of_two() as usize;
        self.filters = cover(&Vec::from_iter(ranges.into_iter().map(|range| range.addrs)), pmu.filters);
        PerfEvent::open(&pmu, self.config, &self.filters, self.buffer)?;
        let within = |filter: &Range<VirtAddr>| {
            program.code_ranges(&Text::new(format!("{}..{}", filter.start, filter.end.back(1))))
        };
        Ok(CodeRange::merge(self.filters.iter().map(within).collect::<Result<Vec<_>>>()?.concat()))
    }

    fn collector<'e>(&'e self, code: &'e Code, vcpu: &Vcpu<'_>) -> Result<(StreamInfo, Box<dyn Collector + 'e>)> {
        let pmu = pmu()?;
        let event = PerfEvent::open(&pmu, self.config, &self.filters, self.buffer)?;
        event.switch(true).and(event.switch(false))?;
        let (processor, crystal_ratio) = PerfEvent::processor();
        let (guest_offset, nominal_ratio) = (vcpu.tsc_offset()?, pmu.nominal_ratio());
        let timing = Timing { guest_offset, crystal_ratio, nominal_ratio, ..event.timing(code.target.recorder.now()) };
        let filters = self.filters.iter().map(|filter| (filter.start.0, filter.end.0 - 1)).collect();
        let info = StreamInfo { processor, timing, has_host: true, filters, ..StreamInfo::default() };
        Ok((info, Box::new(HardwareCollector { source: self, code, event, is_on: false })))
    }
}

struct HardwareCollector<'e> {
    source: &'e Hardware,
    code: &'e Code,
    event: PerfEvent,
    is_on: bool,
}

impl HardwareCollector<'_> {
    /// Nothing stops the guest when it rewrites its code, so the change is dated to the last look before it.
    fn compare_code(&self) {
        let since = self.source.compared_ns.swap(self.code.target.recorder.now(), Relaxed);
        for region in &self.code.regions {
            if region.has_changed(&self.code.target.patches, region.range.addrs.clone()) {
                self.code.update(region, since);
            }
        }
    }
}

impl Collector for HardwareCollector<'_> {
    fn switch(&mut self, is_on: bool) -> Result<()> {
        self.is_on = is_on;
        self.event.switch(is_on)
    }

    fn before(&mut self, cpu: &Cpu, instruction: &Instruction) -> Result<()> {
        let Target { recorder, warnings, .. } = &self.code.target;
        let is_new = || {
            let mut probed = lock(&self.source.probed);
            if probed.len() == MAX_PROBED {
                warnings.once("the branch trace puts back only 1,048,576 different probed branches", cpu.pc());
            }
            probed.len() < MAX_PROBED && probed.insert(cpu.pc())
        };
        if self.is_on && Branch::of(instruction, 0).exit.is_branch() && is_new() {
            let record = SidebandRecord { time_ns: recorder.now(), event: SidebandEvent::Probed(cpu.pc()) };
            recorder.add_fact(Fact::Sideband(record));
        }
        Ok(())
    }

    fn finish(&mut self, _: &Cpu) -> Result<()> {
        self.switch(false)
    }

    fn drain(&mut self, chunker: &mut Chunker<'_>, is_due: bool) -> Result<()> {
        if is_due {
            self.event.switch(false)?;
            self.compare_code();
        }
        let Drained { needs_restart, was_partial } = self.event.drain(|piece| match piece {
            Piece::Packets(bytes) => chunker.write(bytes),
            Piece::Gap => chunker.gap(),
        })?;
        let notes = [
            (needs_restart, "Intel PT's ring was full, so the branch trace has gaps; raise `buffer` under [flow]"),
            (was_partial, "this CPU's Intel PT stops while KVM is in use; set source = \"software\" under [flow]"),
        ];
        notes.into_iter().filter(|(is_so, _)| *is_so).for_each(|(_, note)| self.code.target.recorder.note(note.into()));
        if self.is_on && (needs_restart || is_due) { self.event.switch(true) } else { Ok(()) }
    }
}
