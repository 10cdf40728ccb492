//! A vCPU's log: its layout in guest memory, and reading it back.
//!
//! Only its own vCPU writes it, and only that vCPU's thread reads it, between two runs. The guest can reach it all the
//! same, so nothing in it is trusted. The cursor, the counters and each entry's tag have values that a stray write is
//! unlikely to leave, which shows damage at no cost to a stub.

use std::sync::Arc;
use std::time::Instant;

use iced_x86::Instruction;

use super::Annex;
use super::entries::{self, Run, Word};
use super::shortcut::Shortcut;
use crate::addr::PhysAddr;
use crate::probe::hook::Hook;
use crate::probe::live::{Engine, Firing, Logged};
use crate::probe::plan::Needs;
use crate::sync::lock;
use crate::vm::{Ram, Reading, Vcpu};
use crate::x86::{Memory, flags};
use crate::{text, units};

/// Where the next entry goes, from the [`limit`]. So it is negative while there is room, and a stub takes a trap at once
/// if it is anything else.
pub(super) const CURSOR: u64 = 0;
/// A byte that is 1 while a stub that could be interrupted has the log.
pub(super) const BUSY: u64 = 8;
pub(super) const INTERRUPT_FLAG: u64 = 12;
pub(super) const SAVED: u64 = 16;
/// Operands of a condition that wait their turn.
pub(super) const SPILLED: u64 = 128;
/// Words that count hits with no record. They fill the first quarter, and entries the rest.
pub(super) const COUNTERS: u64 = 512;
/// What a counter starts from.
const NO_HITS: u64 = 0x5b5a_c3a7_9e37_79b9;
/// More than any CPU can count.
const HITS_PER_NS: u128 = 2;
/// Room past the limit, for the entries of the hit that reaches it.
pub(super) const SLACK: u64 = 4096;
/// How often a vCPU's log is reported as damaged.
const MAX_NOTES: u32 = 8;

fn first_entry(annex: &Annex) -> u64 {
    annex.log_size / 4
}

pub(super) fn limit(annex: &Annex) -> u64 {
    annex.log_size - SLACK
}

pub(super) fn room(annex: &Annex) -> u64 {
    limit(annex) - first_entry(annex)
}

pub(super) fn counters(annex: &Annex) -> usize {
    ((first_entry(annex) - COUNTERS) / 8) as usize
}

/// Makes an empty log at `start`.
pub(super) fn format(annex: &Annex, ram: &Ram, start: PhysAddr) {
    ram.write(start + COUNTERS, &NO_HITS.to_le_bytes().repeat(counters(annex)));
    reset_head(annex, ram, start);
}

fn reset_head(annex: &Annex, ram: &Ram, start: PhysAddr) {
    ram.write(start + CURSOR, &room(annex).wrapping_neg().to_le_bytes());
    ram.write(start + BUSY, &[0]);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Half {
    Whole,
    /// Before an instruction whose result the next entry has.
    First,
    Second,
}

/// One kind of entry. Its words are the TSC, the event's tag, and what `needs` lists, in that order.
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
    vcpu: u32,
    start: PhysAddr,
    /// How many bytes of entries have been fired.
    fired: u64,
    /// When the vCPU entered the guest, if it has since the log was read.
    entered_ns: Option<u64>,
    tallied_at: Instant,
    /// The last entry was a first half.
    is_halfway: bool,
    notes: u32,
    /// A copy of the shared list, which spares each entry its lock.
    events: Vec<Arc<Event>>,
    buffer: Vec<u8>,
    runs: Vec<Run>,
}

impl Log {
    pub fn new(engine: &Engine, vcpu: u32) -> Self {
        Self {
            vcpu,
            start: engine.vm.layout.log(vcpu),
            fired: 0,
            entered_ns: None,
            tallied_at: Instant::now(),
            is_halfway: false,
            notes: 0,
            events: Vec::new(),
            buffer: Vec::new(),
            runs: Vec::new(),
        }
    }

    /// The vCPU is about to run, so later records of other vCPUs have to wait for what it logs.
    pub fn expect(&mut self, engine: &Engine) {
        if self.entered_ns.is_none() && engine.jumps.are_in_use() {
            self.entered_ns = Some(engine.recorder.expect_rows(self.vcpu));
        }
    }

    /// Fires the hits that have been logged since the last call.
    pub fn fire(&mut self, firing: &mut Firing<'_>, engine: &Engine, vcpu: &Vcpu<'_>) {
        let Some(annex) = engine.jumps.annex.get() else { return };
        let (ram, capacity) = (&engine.vm.ram, room(annex) + SLACK);
        let stated = Some(self.word(ram, CURSOR).wrapping_add(room(annex)));
        // Without the cursor, the entries end where the zeros begin, which counts as damage.
        let length =
            stated.filter(|it| (self.fired..capacity).contains(it) && it.is_multiple_of(8)).unwrap_or(capacity);
        if length > self.fired {
            self.buffer.resize((length - self.fired) as usize, 0);
            ram.read(self.start + first_entry(annex) + self.fired, &mut self.buffer);
            self.find_runs(engine);
            self.fire_runs(firing, engine, annex, vcpu);
        }
        self.fired = length;
        if !annex.code.contains(&vcpu.cpu.pc()) {
            self.rewind(engine);
        }
        if self.entered_ns.take().is_some() {
            engine.recorder.expect_no_rows(self.vcpu);
        }
    }

    fn find_runs(&mut self, engine: &Engine) {
        let size_of = |number: usize| {
            if number >= self.events.len() {
                self.events.extend_from_slice(&lock(&engine.jumps.built).events[self.events.len()..]);
            }
            self.events.get(number).map(|event| event.size() as usize / 8)
        };
        entries::find_runs(self.buffer.as_chunks().0, size_of, &mut self.runs);
    }

    /// The clock by which the entries were stamped. That is the host's, unless they show otherwise.
    fn read_clock(&self, engine: &Engine, vcpu: &Vcpu<'_>) -> Reading {
        let read = || engine.vm.clock.read(|| engine.recorder.now());
        let (reading, words) = (read(), self.buffer.as_chunks::<8>().0);
        let Some((first, last)) = self.runs.first().zip(self.runs.last()) else { return reading };
        let last = last.words.end - self.events[last.event].size() as usize / 8;
        let [first, last] = [first.words.start, last].map(|index| u64::from_le_bytes(words[index]));
        if reading.spans(self.entered_ns.unwrap_or(0), first, last) {
            return reading;
        }
        vcpu.tsc_offset().map_or(reading, |offset| read().shifted(offset))
    }

    fn fire_runs(&mut self, firing: &mut Firing<'_>, engine: &Engine, annex: &Annex, vcpu: &Vcpu<'_>) {
        let reading = self.read_clock(engine, vcpu);
        let time_of = |entry: &[Word]| reading.time_of(u64::from_le_bytes(entry[0]));
        let mut time_ns = self.entered_ns.unwrap_or(reading.ns);
        let mut cpu = annex.template.clone();
        // In ring 3, some hosts show their own flags in these places.
        let fixed = if cpu.ring() == 3 { flags::IF | flags::IOPL } else { 0 };
        let mut replay = firing.replay(vcpu);
        let (words, mut end, mut gap) = (self.buffer.as_chunks::<8>().0, 0, None);
        // An entry must not be paired with one from before a gap.
        let mut skip = |from_ns: u64, to_ns: u64, is_halfway: &mut bool| {
            gap = Some((gap.map_or(from_ns, |(earlier, _)| earlier), to_ns.max(from_ns)));
            *is_halfway = false;
            engine.abandon_calls();
        };
        for run in &self.runs {
            let event = &*self.events[run.event];
            if std::mem::replace(&mut end, run.words.end) != run.words.start {
                skip(time_ns, time_of(&words[run.words.start..]), &mut self.is_halfway);
            }
            let entries = words[run.words.clone()].chunks_exact(event.size() as usize / 8);
            if let Some(shortcut) = event.shortcut.as_ref().filter(|_| replay.has_nothing_to_add(event)) {
                let rows = entries.map(|entry| {
                    time_ns = time_of(entry).max(time_ns);
                    (time_ns, shortcut.record(&entry[2..]))
                });
                engine.recorder.record_slim(self.vcpu, rows);
                continue;
            }
            for entry in entries {
                if !std::mem::replace(&mut self.is_halfway, event.half == Half::First) && event.half == Half::Second {
                    continue;
                }
                let mut logged = entry[2..].iter();
                let mut next = || logged.next().map_or(0, |word| u64::from_le_bytes(*word));
                event.registers().for_each(|index| cpu.general[index] = next());
                if event.needs.flags {
                    cpu.rflags = next() & !fixed | annex.template.rflags & fixed;
                }
                let top_of_stack = event.needs.top_of_stack.then(next);
                time_ns = time_of(entry).max(time_ns);
                let (loads, values) = (&event.needs.loads, logged.as_slice());
                replay.fire(event, &mut cpu, Logged { time_ns, top_of_stack, loads, values, task: None });
            }
        }
        if end != words.len() {
            skip(time_ns, reading.ns, &mut self.is_halfway);
        }
        if let Some((from_ns, to_ns)) = gap {
            let [from, to] = [from_ns, to_ns].map(|ns| units::seconds(ns, 6));
            let loss =
                format!("hits from {from}s to {to}s may be missing, and calls open then count as never returned");
            self.report_damage(engine, &loss);
        }
    }

    /// Empties the log, which must have been read, unless a stub that is using it has been interrupted.
    pub fn rewind(&mut self, engine: &Engine) {
        static ZEROS: [u8; 1 << 14] = [0; _];
        let (ram, Some(annex)) = (&engine.vm.ram, engine.jumps.annex.get()) else { return };
        if self.fired > 0 && self.word(ram, BUSY) & 0xff != 1 {
            // A damaged cursor could otherwise make old entries count again.
            for offset in (0..self.fired).step_by(ZEROS.len()) {
                let zeros = &ZEROS[..ZEROS.len().min((self.fired - offset) as usize)];
                ram.write(self.start + first_entry(annex) + offset, zeros);
            }
            reset_head(annex, ram, self.start);
            self.fired = 0;
        }
    }

    /// Accounts for the hits that stubs have only counted.
    pub fn tally(&mut self, engine: &Engine) {
        let most = std::mem::replace(&mut self.tallied_at, Instant::now()).elapsed().as_nanos() * HITS_PER_NS;
        let (counters, mut damaged) = (&lock(&engine.jumps.built).counters, 0);
        self.buffer.resize(8 * counters.len(), 0);
        engine.vm.ram.read(self.start + COUNTERS, &mut self.buffer);
        let counts = self.buffer.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word).wrapping_sub(NO_HITS));
        for (index, (count, (site, why))) in (0..).zip(counts.zip(counters)).filter(|(_, (count, _))| *count > 0) {
            if u128::from(count) <= most {
                engine.recorder.tally_many(self.vcpu, *site, *why, count);
            } else {
                damaged += 1;
            }
            engine.vm.ram.write(self.start + COUNTERS + 8 * index, &NO_HITS.to_le_bytes());
        }
        if damaged > 0 {
            let (counts, now) = (text::count(damaged, "count"), units::seconds(engine.recorder.now(), 6));
            self.report_damage(
                engine,
                &format!("{counts} of hits without a record lost the tick that ended at {now}s"),
            );
        }
    }

    fn report_damage(&mut self, engine: &Engine, loss: &str) {
        if self.notes <= MAX_NOTES {
            let loss = if self.notes < MAX_NOTES { loss } else { "later hits may be missing too" };
            engine.recorder.note(format!("the guest wrote over the jump probes' log of vCPU {}: {loss}", self.vcpu));
            self.notes += 1;
        }
    }

    fn word(&self, ram: &Ram, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        ram.read(self.start + offset, &mut bytes);
        u64::from_le_bytes(bytes)
    }
}
