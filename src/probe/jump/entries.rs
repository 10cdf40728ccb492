//! Making hits of a log's entries: by a shortcut where there is one, and otherwise as a trap would.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::{FlowControl, Instruction, Register};

use super::catalog::{EntryKind, Half};
use super::intact::{Found, Intact};
use super::region::StubRegion;
use crate::probe::hit::{FloatRegisters, HitContext, HitHandler, Logged, Shortcuts, Unfinished, Word};
use crate::probe::plan::Role;
use crate::recording::VcpuRows;
use crate::vm::Reading;
use crate::x86::{self, Cpu, flags};

/// How many words of entries are packed before the writer may have its turn.
const WORDS_PER_TURN: usize = 4096;

/// A vCPU's way through a stop of the branch trace, as a stub has logged it.
pub(crate) struct Passage<'a> {
    pub time_ns: u64,
    pub instruction: &'a Instruction,
    /// Only its mode and rip are of that time.
    pub cpu: &'a Cpu,
    /// Otherwise the vCPU stands before the instruction.
    pub has_completed: bool,
}

/// Of one vCPU.
#[derive(Default)]
pub(super) struct Entries {
    /// A copy of the shared list, which spares each entry its lock.
    kinds: Vec<Arc<EntryKind>>,
    pub shortcuts: Shortcuts,
    /// A logged hit that waits for its second half. Traps may come in between, so they have their own.
    hit: Unfinished,
    /// The last entry was a first half.
    is_halfway: bool,
    /// The time and the registers of the last entry, and how many there have been since the log was read.
    pub time_ns: u64,
    pub cpu: Cpu,
    pub count: u64,
}

impl Entries {
    pub fn add_kind(&mut self, vcpu: u32, kind: Arc<EntryKind>) {
        self.shortcuts.add_kind(vcpu, &kind.instruction, &kind.hooks, &kind.needs, kind.is_filtered);
        self.kinds.push(kind);
    }

    /// Entries of `log` are lost here, so no later one may be paired with an earlier one.
    pub fn break_pairs(&mut self, log: &[Word], hits: &mut HitHandler<'_>) {
        self.is_halfway = false;
        self.shortcuts.hand_over(log, &self.cpu, hits);
        hits.calls.open.abandon_all();
    }

    /// Takes entries from `log` for one turn, or until it finds what has no shortcut. Returns that.
    #[inline(never)]
    pub fn take_shortcuts(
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
            hits.overhead.count_entries(1);
            if !self.shortcuts.take(kind, rest.words, words.start + 2..words.end, &self.cpu, hits, rows) {
                break Some(Found::Entry(kind, words));
            } else if let Some(run) = rest.run_of(kind, WORDS_PER_TURN / words.len()) {
                let taken = self.shortcuts.take_run(kind, run.map(|entry| timed(reading, entry)), hits, rows);
                rest.skip_run([kind], taken);
                count += taken as u64;
                hits.overhead.count_entries(taken as u64);
            } else if let Some(kinds) = self.shortcuts.kinds_of_last_call(kind)
                && let Some(run) = rest.run_of_pairs(kinds, WORDS_PER_TURN / 8)
            {
                let calls = run.map(|[entry, exit]| [timed(reading, entry), timed(reading, exit)]);
                let taken = self.shortcuts.take_calls(kind, calls, hits, rows);
                rest.skip_run(kinds, taken);
                count += 2 * taken as u64;
            }
        };
        (*log, self.time_ns, self.count) = (rest, rows.time_ns(), self.count + count);
        declined
    }

    /// Such an entry has no hooks.
    pub fn is_traced(&self, kind: usize) -> bool {
        self.kinds[kind].is_traced
    }

    /// Tells `trace` of an `entry` of this `kind`.
    pub fn trace(&mut self, kind: usize, entry: &[Word], trace: &mut dyn FnMut(Passage<'_>)) {
        let (EntryKind { instruction, needs, half, .. }, time_ns) = (&*self.kinds[kind], self.time_ns);
        let logged = Logged { time_ns, words: &entry[2..], needs, task: None };
        if *half != Half::Second {
            self.cpu.rip = instruction.ip();
            trace(Passage { time_ns, instruction, cpu: &self.cpu, has_completed: false });
        }
        if *half != Half::First {
            let flags = if needs.flags { u64::from_le_bytes(logged.words[needs.flags_word()]) } else { 0 };
            self.cpu.rip = successor(instruction, flags, &logged);
            trace(Passage { time_ns, instruction, cpu: &self.cpu, has_completed: true });
        }
    }

    /// Gives the handler the entry of this `kind` that has these `words` of the `log`.
    pub fn handle(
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

/// The time of an entry, and the words that its kind needs.
#[inline(always)]
fn timed<'a>(reading: &Reading, entry: &'a [Word]) -> (u64, &'a [Word]) {
    (reading.time_of(u64::from_le_bytes(entry[0])), &entry[2..])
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
    if instruction.flow_control() != FlowControl::Next {
        let popped = instruction.stack_pointer_increment().into();
        cpu.set(Register::RSP, cpu.get(Register::RSP).wrapping_add_signed(popped));
    }
    cpu.rip = successor(instruction, cpu.rflags, logged);
    hits.after(hit, HitContext { logged: Some(logged), ..HitContext::new(guest, floats, cpu) });
}

/// Where `instruction` leads with these `flags`.
fn successor(instruction: &Instruction, flags: u64, logged: &Logged<'_>) -> u64 {
    match instruction.flow_control() {
        FlowControl::Next => instruction.next_ip(),
        FlowControl::Return => logged.top_of_stack().unwrap_or_default(),
        _ if x86::holds(instruction.condition_code(), flags) => instruction.near_branch_target(),
        _ => instruction.next_ip(),
    }
}
