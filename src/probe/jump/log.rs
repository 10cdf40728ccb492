//! A vCPU's log: its layout in guest memory, and reading it back.
//!
//! Only its own vCPU writes it, and only that vCPU's thread reads it, between two runs. The guest can reach it all the
//! same, so nothing in it is trusted.

use std::sync::Arc;

use iced_x86::Instruction;

use super::Annex;
use super::shortcut::Shortcut;
use crate::addr::PhysAddr;
use crate::probe::hook::Hook;
use crate::probe::live::{Engine, Firing, Logged};
use crate::probe::plan::Needs;
use crate::sync::lock;
use crate::vm::{Ram, Vcpu};
use crate::x86::{Memory, flags};

/// How many bytes of entries there are, in 32 bits.
pub(super) const LENGTH: u64 = 0;
/// A byte that is set while a stub that could be interrupted has the log.
pub(super) const BUSY: u64 = 4;
pub(super) const INTERRUPT_FLAG: u64 = 8;
pub(super) const SAVED: u64 = 16;
/// Operands of a condition that wait their turn.
pub(super) const SPILLED: u64 = 128;
/// Words that count hits with no record. They fill the first quarter, and entries the rest.
pub(super) const COUNTERS: u64 = 512;

/// How many entries of one kind go to the recorder together.
const RUN: usize = 1024;

pub(super) fn entries(annex: &Annex) -> u64 {
    annex.log_size / 4
}

pub(super) fn capacity(annex: &Annex) -> u64 {
    annex.log_size - entries(annex)
}

pub(super) fn counters(annex: &Annex) -> usize {
    ((entries(annex) - COUNTERS) / 8) as usize
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Half {
    Whole,
    /// Before an instruction whose result the next entry has.
    First,
    Second,
}

/// One kind of entry. Its words are the TSC, the event's number, and what `needs` lists, in that order.
pub(crate) struct Event {
    pub instruction: Instruction,
    pub hooks: Vec<Arc<Hook>>,
    pub needs: Needs,
    pub half: Half,
    pub(super) shortcut: Option<Shortcut>,
}

impl Event {
    pub(super) fn registers(&self) -> impl Iterator<Item = usize> {
        let mut rest = self.needs.registers;
        std::iter::from_fn(move || {
            let index = (rest != 0).then(|| rest.trailing_zeros() as usize);
            rest &= rest.wrapping_sub(1);
            index
        })
    }

    pub(super) fn size(&self) -> u64 {
        8 * (2 + self.needs.words() as u64)
    }
}

pub(crate) struct Log {
    start: PhysAddr,
    /// How many bytes of entries have been fired.
    fired: u64,
    /// When the vCPU entered the guest, if it has since the log was read.
    entered_ns: Option<u64>,
    /// A copy of the shared list, which spares each entry its lock.
    events: Vec<Arc<Event>>,
    buffer: Vec<u8>,
}

impl Log {
    pub fn new(engine: &Engine, vcpu: u32) -> Self {
        let start = engine.vm.layout.log(vcpu);
        Self { start, fired: 0, entered_ns: None, events: Vec::new(), buffer: Vec::new() }
    }

    /// The vCPU is about to run, so later records of other vCPUs have to wait for what it logs.
    pub fn expect(&mut self, engine: &Engine, vcpu: u32) {
        if self.entered_ns.is_none() && engine.jumps.are_in_use() {
            self.entered_ns = Some(engine.recorder.expect_rows(vcpu));
        }
    }

    /// Fires the hits that have been logged since the last call.
    pub fn fire(&mut self, firing: &mut Firing<'_>, engine: &Engine, vcpu: &Vcpu<'_>) {
        let Some(annex) = engine.jumps.annex.get() else { return };
        let ram = &engine.vm.ram;
        let length = (self.word(ram, LENGTH) & 0xffff_ffff).min(capacity(annex));
        if length > self.fired {
            self.buffer.resize((length - self.fired) as usize, 0);
            ram.read(self.start + entries(annex) + self.fired, &mut self.buffer);
            if self.fire_buffer(firing, engine, annex, vcpu).is_none() {
                engine.warn_once("the guest wrote over the log of the jump probes, so hits are missing", vcpu.cpu.pc());
            }
        }
        self.fired = length;
        if !annex.code.contains(&vcpu.cpu.pc()) {
            self.rewind(ram);
        }
        if self.entered_ns.take().is_some() {
            engine.recorder.expect_no_rows(vcpu.index);
        }
    }

    fn fire_buffer(&mut self, firing: &mut Firing<'_>, engine: &Engine, annex: &Annex, vcpu: &Vcpu<'_>) -> Option<()> {
        let reading = engine.vm.clock.read(|| engine.recorder.now());
        let mut time_ns = self.entered_ns.unwrap_or(reading.ns);
        let mut cpu = annex.template.clone();
        // In ring 3, some hosts show their own flags in these places.
        let fixed = if cpu.ring() == 3 { flags::IF | flags::IOPL } else { 0 };
        let mut replay = firing.replay(vcpu);
        let mut words = self.buffer.as_chunks::<8>().0;
        while let Some(&[tsc, number]) = words.first_chunk() {
            let number = u64::from_le_bytes(number) as usize;
            if number >= self.events.len() {
                self.events.extend_from_slice(&lock(&engine.jumps.built).events[self.events.len()..]);
            }
            let event = self.events.get(number)?;
            if let Some(shortcut) = event.shortcut.as_ref().filter(|_| replay.has_nothing_to_add(event)) {
                let entries = words.chunks_exact(event.size() as usize / 8).take(RUN);
                let run = entries.take_while(|entry| u64::from_le_bytes(entry[1]) == number as u64).count();
                let entries = words.split_off(..run.max(1) * event.size() as usize / 8)?;
                let rows = entries.chunks_exact(event.size() as usize / 8).map(|entry| {
                    time_ns = reading.time_of(u64::from_le_bytes(entry[0])).max(time_ns);
                    (time_ns, shortcut.record(&entry[2..]))
                });
                engine.recorder.record_slim(vcpu.index, rows);
                continue;
            }
            let mut logged = words.split_off(..event.size() as usize / 8)?[2..].iter();
            let mut next = || logged.next().map_or(0, |word| u64::from_le_bytes(*word));
            event.registers().for_each(|index| cpu.general[index] = next());
            if event.needs.flags {
                cpu.rflags = next() & !fixed | annex.template.rflags & fixed;
            }
            let top_of_stack = event.needs.top_of_stack.then(next);
            time_ns = reading.time_of(u64::from_le_bytes(tsc)).max(time_ns);
            let (loads, values) = (&event.needs.loads, logged.as_slice());
            replay.fire(event, &mut cpu, Logged { time_ns, top_of_stack, loads, values, task: None });
        }
        Some(())
    }

    /// Empties the log, which must have been read, unless a stub that is using it has been interrupted.
    pub fn rewind(&mut self, ram: &Ram) {
        if self.fired > 0 && self.word(ram, BUSY) & 0xff == 0 {
            ram.write(self.start + LENGTH, &[0; 4]);
            self.fired = 0;
        }
    }

    /// Accounts for the hits that stubs have only counted.
    pub fn tally(&mut self, engine: &Engine, vcpu: u32) {
        let counters = &lock(&engine.jumps.built).counters;
        self.buffer.resize(8 * counters.len(), 0);
        engine.vm.ram.read(self.start + COUNTERS, &mut self.buffer);
        let counts = self.buffer.as_chunks().0.iter().map(|count| u64::from_le_bytes(*count));
        for (index, (count, (site, why))) in (0..).zip(counts.zip(counters)).filter(|(_, (count, _))| *count > 0) {
            engine.recorder.tally_many(vcpu, *site, *why, count);
            engine.vm.ram.write(self.start + COUNTERS + 8 * index, &[0; 8]);
        }
    }

    fn word(&self, ram: &Ram, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        ram.read(self.start + offset, &mut bytes);
        u64::from_le_bytes(bytes)
    }
}
