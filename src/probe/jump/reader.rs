//! Reading a vCPU's log back, on that vCPU's thread and between two runs, and handling each entry as a trap's hit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iced_x86::{FlowControl, Register};

use super::catalog::{EntryKind, Half};
use super::intact::{self, Run, Word};
use super::region::{BUSY, CURSOR, SLACK, StubRegion};
use super::stubs::Stubs;
use crate::addr::PhysAddr;
use crate::probe::hit::{FloatRegisters, HitContext, HitHandler, Logged, Unfinished};
use crate::units;
use crate::vm::{Clock, Reading, Vcpu};
use crate::x86::{self, Cpu, Memory, flags};

pub(crate) struct LogReader<'a> {
    stubs: &'a Stubs,
    clock: &'a Clock,
    vcpu: u32,
    start: PhysAddr,
    /// How many bytes of entries have been handled.
    handled: u64,
    /// When the vCPU entered the guest, if it has since the log was read.
    entered_ns: Option<u64>,
    /// A logged hit that waits for its second half. Traps may come in between, so they have their own.
    hit: Unfinished,
    /// The last entry was a first half.
    is_halfway: bool,
    /// A copy of the shared list, which spares each entry its lock.
    kinds: Vec<Arc<EntryKind>>,
    buffer: Vec<u8>,
    runs: Vec<Run>,
}

impl<'a> LogReader<'a> {
    pub fn new(stubs: &'a Stubs, clock: &'a Clock, vcpu: u32) -> Self {
        let (handled, entered_ns, hit, is_halfway, kinds, buffer, runs) = Default::default();
        let start = stubs.layout.log(vcpu);
        Self { stubs, clock, vcpu, start, handled, entered_ns, hit, is_halfway, kinds, buffer, runs }
    }

    /// The vCPU is about to run, so later records of other vCPUs have to wait for what it logs.
    pub fn expect_entries(&mut self) {
        if self.entered_ns.is_none() && self.stubs.are_in_use() {
            self.entered_ns = Some(self.stubs.recorder.expect_rows(self.vcpu));
        }
    }

    /// Handles the hits that have been logged since the last call.
    pub fn read(&mut self, hits: &mut HitHandler<'_>, vcpu: &Vcpu<'_>) {
        let (stubs, Some(region)) = (self.stubs, self.stubs.region.get()) else { return };
        let (stated, capacity) = (Some(self.word(CURSOR).wrapping_add(region.room())), region.room() + SLACK);
        // Without the cursor, the entries end where the zeros begin, which counts as damage.
        let length =
            stated.filter(|it| (self.handled..capacity).contains(it) && it.is_multiple_of(8)).unwrap_or(capacity);
        if length > self.handled {
            self.buffer.resize((length - self.handled) as usize, 0);
            stubs.ram.read(self.start + region.first_entry() + self.handled, &mut self.buffer);
            self.find_runs();
            self.handle_runs(hits, region, vcpu);
        }
        self.handled = length;
        if !region.code.contains(&vcpu.cpu.pc()) {
            self.empty();
        }
        if self.entered_ns.take().is_some() {
            stubs.recorder.expect_no_rows(self.vcpu);
        }
    }

    fn find_runs(&mut self) {
        let size_of = |number: usize| {
            if number >= self.kinds.len() {
                self.kinds.extend(self.stubs.kinds_from(self.kinds.len()));
            }
            self.kinds.get(number).map(|kind| kind.size() as usize / 8)
        };
        intact::find_runs(self.buffer.as_chunks().0, size_of, &mut self.runs);
    }

    /// The clock by which the entries were stamped. That is the host's, unless they show otherwise.
    fn read_clock(&self, vcpu: &Vcpu<'_>) -> Reading {
        let read = || self.clock.read(|| self.stubs.recorder.now());
        let (reading, words) = (read(), self.buffer.as_chunks::<8>().0);
        let Some((first, last)) = self.runs.first().zip(self.runs.last()) else { return reading };
        let last = last.words.end - self.kinds[last.kind].size() as usize / 8;
        let [first, last] = [first.words.start, last].map(|index| u64::from_le_bytes(words[index]));
        if reading.spans(self.entered_ns.unwrap_or(0), first, last) {
            return reading;
        }
        vcpu.tsc_offset().map_or(reading, |offset| read().shifted(offset))
    }

    fn handle_runs(&mut self, hits: &mut HitHandler<'_>, region: &StubRegion, vcpu: &Vcpu<'_>) {
        let reading = self.read_clock(vcpu);
        let time_of = |entry: &[Word]| reading.time_of(u64::from_le_bytes(entry[0]));
        let (mut time_ns, mut cpu) = (self.entered_ns.unwrap_or(reading.ns), region.template.clone());
        // In ring 3, some hosts show their own flags in these places.
        let fixed = if cpu.ring() == 3 { flags::IF | flags::IOPL } else { 0 };
        // A switch of tasks is a trap, so one task has made all the hits between two exits.
        hits.observe(&vcpu.cpu, &[]);
        let (task, open_calls) = (hits.rows.stamp.running.task.clone(), hits.calls.open);
        let (words, mut end, mut gap) = (self.buffer.as_chunks::<8>().0, 0, None);
        // An entry must not be paired with one from before a gap.
        let mut skip = |from_ns: u64, to_ns: u64, is_halfway: &mut bool| {
            gap = Some((gap.map_or(from_ns, |(earlier, _)| earlier), to_ns.max(from_ns)));
            *is_halfway = false;
            open_calls.abandon_all();
        };
        let mut entry_count = 0;
        for run in &self.runs {
            let kind = &*self.kinds[run.kind];
            if std::mem::replace(&mut end, run.words.end) != run.words.start {
                skip(time_ns, time_of(&words[run.words.start..]), &mut self.is_halfway);
            }
            let entries = words[run.words.clone()].chunks_exact(kind.size() as usize / 8);
            let probe = &kind.hooks[0].probe;
            entry_count += entries.len() as u64;
            if let Some(direct) = &kind.direct
                && hits.rows.stamp.is_empty()
                && probe.module.is_enabled()
            {
                hits.admission.add_hits(probe.id, entries.len() as u64);
                let rows = entries.map(|entry| {
                    time_ns = time_of(entry).max(time_ns);
                    (time_ns, direct.row(&entry[2..]))
                });
                self.stubs.recorder.record_slim(self.vcpu, rows);
                continue;
            }
            for entry in entries {
                if !std::mem::replace(&mut self.is_halfway, kind.half == Half::First) && kind.half == Half::Second {
                    continue;
                }
                let mut logged = entry[2..].iter();
                let mut next = || logged.next().map_or(0, |word| u64::from_le_bytes(*word));
                kind.registers().for_each(|index| cpu.general[index] = next());
                if kind.needs.flags {
                    cpu.rflags = next() & !fixed | region.template.rflags & fixed;
                }
                let top_of_stack = kind.needs.top_of_stack.then(next);
                time_ns = time_of(entry).max(time_ns);
                let (loads, values) = (&kind.needs.loads, logged.as_slice());
                let logged = Logged { time_ns, top_of_stack, loads, values, task: task.as_ref() };
                replay(hits, &mut self.hit, kind, &mut cpu, &logged, vcpu);
            }
        }
        self.stubs.runs.fetch_add(entry_count, Relaxed);
        if end != words.len() {
            skip(time_ns, reading.ns, &mut self.is_halfway);
        }
        if let Some((from_ns, to_ns)) = gap {
            let [from, to] = [from_ns, to_ns].map(|ns| units::seconds(ns, 6));
            let loss =
                format!("hits from {from}s to {to}s may be missing, and calls open then count as never returned");
            self.stubs.report_damage(self.vcpu, &loss);
        }
    }

    /// Empties the log, which must have been read, unless a stub that is using it has been interrupted.
    pub fn empty(&mut self) {
        static ZEROS: [u8; 1 << 14] = [0; _];
        let (ram, Some(region)) = (&self.stubs.ram, self.stubs.region.get()) else { return };
        if self.handled > 0 && self.word(BUSY) & 0xff != 1 {
            // A damaged cursor could otherwise make old entries count again.
            for offset in (0..self.handled).step_by(ZEROS.len()) {
                let zeros = &ZEROS[..ZEROS.len().min((self.handled - offset) as usize)];
                ram.write(self.start + region.first_entry() + offset, zeros);
            }
            region.reset_log(ram, self.start);
            self.handled = 0;
        }
    }

    fn word(&self, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        self.stubs.ram.read(self.start + offset, &mut bytes);
        u64::from_le_bytes(bytes)
    }
}

/// Handles one entry, whose registers are in `cpu`.
fn replay(
    hits: &mut HitHandler<'_>,
    hit: &mut Unfinished,
    kind: &EntryKind,
    cpu: &mut Cpu,
    logged: &Logged<'_>,
    floats: &dyn FloatRegisters,
) {
    let (guest, instruction) = (hits.guest, &kind.instruction);
    if kind.half != Half::Second {
        cpu.rip = instruction.ip();
        hits.before(hit, &kind.hooks, HitContext { logged: Some(logged), ..HitContext::new(guest, floats, cpu) });
    }
    if kind.half == Half::First || !hit.is_waiting() {
        return;
    }
    // A stub logs nothing after a branch, whose effect follows from the registers before it.
    let is_branch = instruction.flow_control() != FlowControl::Next;
    if is_branch {
        let popped = instruction.stack_pointer_increment().into();
        cpu.set(Register::RSP, cpu.get(Register::RSP).wrapping_add_signed(popped));
    }
    cpu.rip = match instruction.flow_control() {
        FlowControl::Return => logged.top_of_stack.unwrap_or_default(),
        _ if is_branch && x86::holds(instruction.condition_code(), cpu.rflags) => instruction.near_branch_target(),
        _ => instruction.next_ip(),
    };
    hits.after(hit, HitContext { logged: Some(logged), ..HitContext::new(guest, floats, cpu) });
}
