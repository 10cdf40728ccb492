//! From one vCPU's stops to packets.

use std::sync::atomic::Ordering::Relaxed;

use iced_x86::Instruction;

use super::interrupts::{Handlers, Suspended};
use super::traps::Traps;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::probe::flow::code::Code;
use crate::probe::flow::source::Collector;
use crate::probe::jump::Passage;
use crate::probe::patch::View;
use crate::pt::branch::{Branch, Exit};
use crate::pt::encoder::{Encoder, Position};
use crate::recording::Chunker;
use crate::sync::lock;
use crate::x86::{Cpu, MAX_INSTRUCTION};

pub(super) struct SoftwareCollector<'e> {
    traps: &'e Traps,
    code: &'e Code,
    encoder: Encoder,
    /// How many bytes of packets it gathers before it passes them on.
    buffer: usize,
    handlers: Handlers,
    is_on: bool,
    /// The traps' `armings` as of the last stop.
    armings: u64,
}

fn position(cpu: &Cpu) -> Position {
    Position { ip: cpu.pc().0, bitness: cpu.bitness(), cr3: cpu.page_table_root().page().0 }
}

impl<'e> SoftwareCollector<'e> {
    pub fn new(traps: &'e Traps, code: &'e Code, encoder: Encoder, buffer: usize) -> Self {
        Self { traps, code, encoder, buffer, handlers: Handlers::default(), is_on: false, armings: 0 }
    }

    /// Sets the encoder's clock. If the traps have been away meanwhile, what was known is void.
    fn catch_up(&mut self) {
        self.catch_up_to(self.code.target.recorder.now());
    }

    fn catch_up_to(&mut self, time_ns: u64) {
        self.encoder.at(time_ns);
        let armings = self.traps.armings.load(Relaxed);
        if std::mem::replace(&mut self.armings, armings) != armings {
            self.encoder.disable(None);
            self.handlers = Handlers::default();
        }
    }

    /// Whether execution gets from `from` to `to`, which is in `region`, without meeting a stop.
    fn leads(&self, region: usize, from: VirtAddr, to: VirtAddr) -> bool {
        let stops = self.traps.stops_in(region);
        let next_stop = stops.get(stops.partition_point(|stop| *stop < from));
        (self.code.regions[region].range.addrs.start..=to).contains(&from) && next_stop.is_none_or(|stop| *stop >= to)
    }

    /// Where the trace stands, if that leads to where `cpu` does.
    fn origin(&self, region: usize, cpu: &Cpu) -> Option<VirtAddr> {
        self.encoder.position().map(|at| VirtAddr(at.ip)).filter(|from| self.leads(region, *from, cpu.pc()))
    }

    /// Brings the trace to where `cpu` stands, if it is known how it got there or if it `may_enter` right there.
    fn reach(&mut self, cpu: &Cpu, may_enter: bool) -> Result<()> {
        let region = self.code.locate(cpu);
        let origin = region.and_then(|region| self.origin(region, cpu));
        if origin.is_none() && self.encoder.position().is_some() {
            self.lose_track(cpu);
        }
        let Some(region) = region else { return Ok(()) };
        let memory = View(&self.code.target.patches);
        let resumed = || lock(&self.traps.waiting).resume(&memory, cpu, |from| self.leads(region, from, cpu.pc()));
        let Some(from) = origin.or_else(resumed).or(may_enter.then(|| cpu.pc())) else { return Ok(()) };
        self.verify(region, from)?;
        if origin.is_none() {
            self.encoder.enable(Position { ip: from.0, ..position(cpu) });
        }
        self.encoder.advance(cpu.pc().0);
        Ok(())
    }

    /// Makes sure that the traps, and the recording, fit the code from `from` to the next stop.
    fn verify(&mut self, index: usize, from: VirtAddr) -> Result<()> {
        let (region, stops) = (&self.code.regions[index], self.traps.stops_in(index));
        let stop = stops.get(stops.partition_point(|stop| *stop < from)).map_or(region.range.addrs.end, |stop| *stop);
        let stretch = from..stop + MAX_INSTRUCTION as u64;
        if !region.has_changed(&self.code.target.patches, stretch.clone()) {
            return Ok(());
        }
        let hold = self.code.target.pause.hold();
        let now = self.code.target.recorder.now();
        // All that ran up to here must decode against the old bytes, and the rest against the new.
        if self.encoder.position().is_some() {
            self.encoder.sync();
        }
        self.encoder.at(now);
        if region.has_changed(&self.code.target.patches, stretch) {
            self.code.update(region, now);
            self.traps.replan(self.code, &hold, index)?;
        }
        Ok(())
    }

    /// `cpu` stands at the start of a handler, for which `suspended` was left.
    fn interrupt(&mut self, suspended: Suspended, cpu: &Cpu) -> Result<()> {
        self.reach(&suspended.cpu, false)?;
        if self.code.locate(&suspended.cpu).is_some() {
            lock(&self.traps.waiting).add(suspended);
        }
        match self.code.locate(cpu) {
            Some(_) => self.encoder.interrupt(position(cpu)),
            None => self.encoder.disable(Some(cpu.pc().0)),
        }
        Ok(())
    }

    /// `instruction` has led to `cpu`, which stands in the traced code if it `is_inside`.
    fn complete(&mut self, cpu: &Cpu, instruction: &Instruction, is_inside: bool) {
        match self.encoder.position().map(|from| Branch::of(instruction, from.ip)) {
            Some(branch) if is_inside => self.encoder.branch(&branch, position(cpu)),
            Some(branch) => self.encoder.leave(&branch, Some(cpu.pc().0)),
            None if is_inside && self.is_on => self.encoder.enable(position(cpu)),
            None => {}
        }
    }

    fn lose_track(&mut self, cpu: &Cpu) {
        let warning = "a vCPU left the branch trace unseen, which shows there as an overflow";
        self.code.target.warnings.once(warning, cpu.pc());
        self.encoder.overflow();
    }

    fn watch_handlers(&mut self, cpu: &Cpu) -> Result<()> {
        let target = &self.code.target;
        let handlers = self.handlers.update(&View(&target.patches), &target.program, cpu);
        handlers.map_or(Ok(()), |handlers| self.traps.watch_handlers(target, handlers))
    }
}

impl Collector for SoftwareCollector<'_> {
    fn switch(&mut self, is_on: bool) -> Result<()> {
        self.is_on = is_on;
        self.catch_up();
        self.encoder.disable(None);
        Ok(())
    }

    fn before(&mut self, cpu: &Cpu, _: &Instruction) -> Result<()> {
        self.catch_up();
        let region = self.code.locate(cpu);
        if !self.is_on {
            return region.map_or(Ok(()), |region| self.verify(region, cpu.pc()));
        } else if region.and_then(|region| self.origin(region, cpu)).is_none()
            && let Some(suspended) = self.handlers.interrupted(&View(&self.code.target.patches), cpu)
        {
            self.interrupt(suspended, cpu)?;
        }
        let was_enabled = self.encoder.position().is_some();
        self.reach(cpu, true)?;
        if region.is_some() && !was_enabled { self.watch_handlers(cpu) } else { Ok(()) }
    }

    fn after(&mut self, cpu: &Cpu, instruction: &Instruction) -> Result<()> {
        self.catch_up();
        let region = self.code.locate(cpu);
        self.complete(cpu, instruction, region.is_some());
        let Some(region) = region else { return Ok(()) };
        if Branch::of(instruction, 0).exit == Exit::FarReturn {
            lock(&self.traps.waiting).forget(cpu);
        }
        self.verify(region, cpu.pc())?;
        if self.is_on { self.watch_handlers(cpu) } else { Ok(()) }
    }

    /// Stubs run only where nothing interrupts the code, maps other code in its place or has rewritten it.
    fn logged(&mut self, &Passage { time_ns, instruction, cpu, has_completed }: &Passage<'_>) {
        self.catch_up_to(time_ns);
        let region = self.code.region_at(cpu.pc());
        if has_completed {
            return self.complete(cpu, instruction, region.is_some());
        }
        let Some(region) = region.filter(|_| self.is_on) else { return };
        if self.origin(region, cpu).is_none() {
            if self.encoder.position().is_some() {
                self.lose_track(cpu);
            }
            self.encoder.enable(position(cpu));
        }
        self.encoder.advance(cpu.pc().0);
    }

    fn suspend(&mut self, cpu: &Cpu) -> Result<()> {
        self.finish(cpu)
    }

    fn go_on(&mut self, cpu: &Cpu) -> Result<()> {
        self.catch_up();
        let starts_here = self.encoder.position().is_none() && self.code.locate(cpu).is_some();
        if starts_here { self.before(cpu, &Instruction::default()) } else { Ok(()) }
    }

    fn finish(&mut self, cpu: &Cpu) -> Result<()> {
        self.catch_up();
        let interrupted = self.handlers.interrupted(&View(&self.code.target.patches), cpu);
        if let Some(suspended) = interrupted.filter(|_| self.is_on) {
            self.interrupt(suspended, cpu)?;
        }
        // The registers may be lost, as after a triple fault on AMD. The trace then ends at the last stop.
        let is_reachable = |region| self.encoder.position().is_none() || self.origin(region, cpu).is_some();
        if self.is_on && self.code.locate(cpu).is_some_and(is_reachable) {
            self.reach(cpu, false)?;
        }
        self.encoder.disable(None);
        Ok(())
    }

    fn drain(&mut self, chunker: &mut Chunker<'_>, is_due: bool) -> Result<()> {
        if is_due || self.encoder.bytes.len() >= self.buffer {
            chunker.write(&self.encoder.bytes)?;
            self.encoder.bytes.clear();
        }
        Ok(())
    }
}
