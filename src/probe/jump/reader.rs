//! Reading a vCPU's log back, on that vCPU's thread and between two runs, and handling each entry as a trap's hit.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iced_x86::{FlowControl, Register};

use super::catalog::{EntryKind, Half};
use super::intact::{Found, Intact};
use super::region::{BUSY, CURSOR, SLACK, StubRegion};
use super::stubs::Stubs;
use crate::addr::PhysAddr;
use crate::probe::hit::{FloatRegisters, HitContext, HitHandler, Logged, Shortcuts, Unfinished, Word};
use crate::probe::plan::Role;
use crate::recording::VcpuRows;
use crate::units;
use crate::vm::{Clock, Reading, Vcpu};
use crate::x86::{self, Cpu, Memory, flags};

/// How many words of entries are packed before the writer may have its turn.
const WORDS_PER_TURN: usize = 4096;

pub(crate) struct LogReader<'a> {
    stubs: &'a Stubs,
    clock: &'a Clock,
    vcpu: u32,
    start: PhysAddr,
    /// How many bytes of entries have been handled.
    handled: u64,
    /// When the vCPU entered the guest, if it has since the log was read.
    entered_ns: Option<u64>,
    /// The probed pages, as this vCPU last told the stubs of them.
    probed: Option<Range<PhysAddr>>,
    /// The size in words of each kind of entry.
    sizes: Vec<u16>,
    buffer: Vec<u8>,
    entries: Entries,
}

/// Hands entries to the shortcuts or to the handler of hits.
#[derive(Default)]
struct Entries {
    /// A copy of the shared list, which spares each entry its lock.
    kinds: Vec<Arc<EntryKind>>,
    shortcuts: Shortcuts,
    /// A logged hit that waits for its second half. Traps may come in between, so they have their own.
    hit: Unfinished,
    /// The last entry was a first half.
    is_halfway: bool,
    /// The time and the registers of the last entry, and how many there have been since the log was read.
    time_ns: u64,
    cpu: Cpu,
    count: u64,
}

impl<'a> LogReader<'a> {
    pub fn new(stubs: &'a Stubs, clock: &'a Clock, vcpu: u32) -> Self {
        let (handled, entered_ns, probed, sizes, buffer, entries) = Default::default();
        let start = stubs.layout.log(vcpu);
        Self { stubs, clock, vcpu, start, handled, entered_ns, probed, sizes, buffer, entries }
    }

    /// The vCPU is about to run, so later records of other vCPUs have to wait for what it logs. All sites lie within `probed`.
    pub fn expect_entries(&mut self, probed: Range<PhysAddr>) {
        if !self.stubs.are_in_use() {
            return;
        } else if self.probed.as_ref() != Some(&probed) {
            self.stubs.set_probed(self.probed.insert(probed));
        }
        self.entered_ns.get_or_insert_with(|| self.stubs.recorder.expect_rows(self.vcpu));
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
            self.learn_kinds();
            self.handle_entries(hits, region, vcpu);
        }
        self.handled = length;
        if !region.code.contains(&vcpu.cpu.pc()) {
            self.empty();
        }
        if self.entered_ns.take().is_some() {
            stubs.recorder.expect_no_rows(self.vcpu);
        }
    }

    fn learn_kinds(&mut self) {
        for kind in self.stubs.kinds_from(self.sizes.len()) {
            let EntryKind { instruction, hooks, needs, is_filtered, .. } = &*kind;
            self.entries.shortcuts.add_kind(self.vcpu, instruction, hooks, needs, *is_filtered);
            self.sizes.push((kind.size() / 8) as u16);
            self.entries.kinds.push(kind);
        }
    }

    /// The clock by which the entries were stamped. That is the host's, unless they show otherwise.
    fn read_clock(&self, mut log: Intact<'_>, vcpu: &Vcpu<'_>) -> Reading {
        let read = || self.clock.read(|| self.stubs.recorder.now());
        let first = log.find_map(|found| if let Found::Entry(_, words) = found { Some(words.start) } else { None });
        let reading = read();
        let Some(first) = first else { return reading };
        let [first, last] = [first, log.last_start().unwrap_or(first)].map(|at| u64::from_le_bytes(log.words[at]));
        if reading.spans(self.entered_ns.unwrap_or(0), first, last) {
            return reading;
        }
        vcpu.tsc_offset().map_or(reading, |offset| read().shifted(offset))
    }

    fn handle_entries(&mut self, hits: &mut HitHandler<'_>, region: &StubRegion, vcpu: &Vcpu<'_>) {
        let mut log = Intact::new(self.buffer.as_chunks().0, &self.sizes);
        let (reading, entries, mut gap) = (self.read_clock(log, vcpu), &mut self.entries, None);
        entries.time_ns = self.entered_ns.unwrap_or(reading.ns);
        entries.cpu.clone_from(&region.template);
        // A switch of tasks is a trap, so one task has made all the hits between two exits.
        hits.observe(&vcpu.cpu, &[]);
        entries.shortcuts.begin(hits);
        while log.at < log.words.len() {
            match self
                .stubs
                .recorder
                .with_rows(self.vcpu, |rows| entries.take_shortcuts(&mut log, &reading, hits, rows))
            {
                Some(Found::Entry(kind, words)) => entries.handle(kind, log.words, words, region, hits, vcpu),
                Some(Found::Gap) => {
                    let to_ns =
                        log.words.get(log.at).map_or(reading.ns, |tsc| reading.time_of(u64::from_le_bytes(*tsc)));
                    gap = Some((gap.map_or(entries.time_ns, |(earlier, _)| earlier), to_ns.max(entries.time_ns)));
                    // An entry must not be paired with one from before a gap.
                    entries.is_halfway = false;
                    entries.shortcuts.hand_over(log.words, &entries.cpu, hits);
                    hits.calls.open.abandon_all();
                }
                None => {}
            }
        }
        entries.shortcuts.hand_over(log.words, &entries.cpu, hits);
        self.stubs.runs.fetch_add(std::mem::take(&mut entries.count), Relaxed);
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

impl Entries {
    /// Takes entries from `log` for one turn, or until it finds what has no shortcut. Returns that.
    #[inline(never)]
    fn take_shortcuts(
        &mut self,
        log: &mut Intact<'_>,
        reading: &Reading,
        hits: &mut HitHandler<'_>,
        rows: &mut VcpuRows,
    ) -> Option<Found> {
        // In variables of its own, the loop's state stays in registers.
        let (mut rest, mut count, stop) = (*log, 0, log.at + WORDS_PER_TURN);
        rows.advance(self.time_ns);
        let declined = loop {
            let found = if rest.at < stop { rest.next() } else { None };
            let Some(Found::Entry(kind, words)) = found else { break found };
            rows.advance(reading.time_of(u64::from_le_bytes(rest.words[words.start])));
            count += 1;
            if !self.shortcuts.take(kind, rest.words, words.start + 2..words.end, &self.cpu, hits, rows) {
                break Some(Found::Entry(kind, words));
            } else if let Some(run) = rest.run_of(kind, WORDS_PER_TURN / words.len()) {
                let timed = run.map(|entry| (reading.time_of(u64::from_le_bytes(entry[0])), &entry[2..]));
                let taken = self.shortcuts.take_run(kind, timed, hits, rows);
                rest.skip_run(taken);
                count += taken as u64;
            }
        };
        (*log, self.time_ns, self.count) = (rest, rows.time_ns(), self.count + count);
        declined
    }

    /// Gives the handler the entry of this `kind` that has these `words` of the `log`.
    fn handle(
        &mut self,
        kind: usize,
        log: &[Word],
        words: Range<usize>,
        region: &StubRegion,
        hits: &mut HitHandler<'_>,
        floats: &dyn FloatRegisters,
    ) {
        let (kind, words, cpu) = (&*self.kinds[kind], &log[words][2..], &mut self.cpu);
        if !std::mem::replace(&mut self.is_halfway, kind.half == Half::First) && kind.half == Half::Second {
            return;
        }
        if kind.hooks.iter().any(|hook| matches!(hook.point.role, Role::Entry(_) | Role::Exit(..))) {
            self.shortcuts.hand_over(log, cpu, hits);
        }
        let needs = &kind.needs;
        needs.register_numbers().zip(words).for_each(|(number, word)| cpu.general[number] = u64::from_le_bytes(*word));
        if needs.flags {
            // In ring 3, some hosts show their own flags in these places.
            let fixed = if cpu.ring() == 3 { flags::IF | flags::IOPL } else { 0 };
            cpu.rflags = u64::from_le_bytes(words[needs.flags_word()]) & !fixed | region.template.rflags & fixed;
        }
        let task = hits.rows.stamp.running.task.clone();
        let logged = Logged { time_ns: self.time_ns, words, needs, task: task.as_ref() };
        replay(hits, &mut self.hit, kind, cpu, &logged, floats);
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
        FlowControl::Return => logged.top_of_stack().unwrap_or_default(),
        _ if is_branch && x86::holds(instruction.condition_code(), cpu.rflags) => instruction.near_branch_target(),
        _ => instruction.next_ip(),
    };
    hits.after(hit, HitContext { logged: Some(logged), ..HitContext::new(guest, floats, cpu) });
}
