//! The generated code for one span: each of its instructions in turn, with logging around those that have hooks.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::Register::{EAX, EDX, RAX, RBX, RCX, RSP};
use iced_x86::{Code, FlowControl, Instruction};

use super::assembler::{Assembler, Label, at, emit};
use super::frame::{Frame, fetch_variable};
use super::log::{self, COUNTERS, CURSOR, Event, Half};
use super::shortcut::Shortcut;
use super::{Annex, Built, condition, entries};
use crate::addr::VirtAddr;
use crate::probe::hook::Hook;
use crate::probe::plan::Needs;
use crate::probe::sites::Patch;
use crate::recording::{SiteId, Unrecorded};

/// What a stub is built from.
pub(super) struct Recipe {
    pub bytes: Vec<u8>,
    pub instructions: Vec<(Instruction, Vec<Arc<Hook>>)>,
}

impl Recipe {
    pub fn is(&self, other: &Self) -> bool {
        let hooks = |recipe: &Self| Vec::from_iter(recipe.instructions.iter().flat_map(|it| &it.1).map(Arc::as_ptr));
        self.bytes == other.bytes && hooks(self) == hooks(other)
    }
}

pub(super) struct Stub {
    pub recipe: Recipe,
    pub code: Range<VirtAddr>,
    pub stations: Vec<Station>,
}

/// Where a stub deals with one instruction.
pub(super) struct Station {
    pub original: VirtAddr,
    pub entry: VirtAddr,
    pub copy: VirtAddr,
    /// The trap that a hit goes to if it cannot be logged.
    pub fallback: Option<VirtAddr>,
}

pub(super) struct Builder<'a> {
    pub annex: &'a Annex,
    pub built: &'a mut Built,
    pub patch: Patch,
    /// Keeps `rdtsc` from running ahead of the load by which another vCPU's work was seen.
    pub fences: bool,
    pub code: Assembler,
}

/// Where a station goes when its log is full, and when the log is not its to use.
struct Refusals {
    full: Label,
    refused: Label,
}

impl Builder<'_> {
    /// The stub and its code, if it can lie at `start`.
    pub fn build(mut self, recipe: Recipe, start: VirtAddr) -> Option<(Stub, Vec<u8>)> {
        let (frame, mut labels) = (Frame(self.annex), Vec::new());
        for (instruction, hooks) in &recipe.instructions {
            let entry = self.code.here();
            let refusals =
                (!hooks.is_empty()).then(|| Refusals { full: self.code.label(), refused: self.code.label() });
            let copy = match &refusals {
                Some(refusals) => self.probed(instruction, hooks, refusals)?,
                None => self.copy(instruction),
            };
            labels.push((VirtAddr(instruction.ip()), entry, copy, refusals));
        }
        self.code.jump(VirtAddr(recipe.instructions.last()?.0.next_ip()));
        let mut fall_back = |Refusals { full, refused }| {
            self.code.bind(full);
            frame.release(&mut self.code);
            self.code.bind(refused);
            frame.restore(&mut self.code);
            let trap = self.code.here();
            self.code.add(Instruction::with_declare_byte(self.patch.alone()));
            trap
        };
        let labels =
            labels.into_iter().map(|(addr, entry, copy, refusals)| (addr, entry, copy, refusals.map(&mut fall_back)));
        let labels = Vec::from_iter(labels);
        let assembled = self.code.finish(start)?;
        let stations = labels.into_iter().map(|(original, entry, copy, fallback)| Station {
            original,
            entry: assembled.address(entry),
            copy: assembled.address(copy),
            fallback: fallback.map(|trap| assembled.address(trap)),
        });
        let stub = Stub { recipe, stations: stations.collect(), code: start..start + assembled.code.len() as u64 };
        Some((stub, assembled.code))
    }

    /// A call pushes its own return address, so that no stub is ever on the stack.
    fn copy(&mut self, instruction: &Instruction) -> Label {
        let (code, back) = (&mut self.code, instruction.next_ip());
        let label = code.here();
        if instruction.is_call_near() {
            emit!(code, Pushq_imm32, back as i32);
            if back as i32 as u64 != back {
                emit!(code, Mov_rm32_imm32, at(RSP, 4), (back >> 32) as u32);
            }
            code.jump(VirtAddr(instruction.near_branch_target()));
        } else {
            code.add(Ok(*instruction));
        }
        label
    }

    /// Returns the label of the instruction's copy.
    fn probed(&mut self, instruction: &Instruction, hooks: &[Arc<Hook>], refusals: &Refusals) -> Option<Label> {
        let (frame, mut needs) = (Frame(self.annex), Needs::default());
        hooks.iter().filter_map(|hook| hook.point.jump.as_ref().ok()).for_each(|jump| needs.merge(&jump.needs));
        let waits = hooks.iter().any(|hook| hook.waits_for_completion());
        // Where a branch leads follows from what is known before it. After anything else, the stub logs again.
        let has_two_halves = waits && instruction.flow_control() == FlowControl::Next;
        needs.flags |= waits && instruction.is_jcc_short_or_near();
        needs.top_of_stack |= waits && instruction.flow_control() == FlowControl::Return;
        let event =
            |half| Event { instruction: *instruction, hooks: hooks.into(), needs: needs.clone(), half, shortcut: None };

        frame.open(&mut self.code, needs.flags, refusals.refused);
        let done = self.code.label();
        let sifted = hooks.first().filter(|hook| hooks.len() == 1 && self.sift(hook, done));
        if !sifted.is_some_and(|hook| hook.probe.spec.count_only) {
            (2 * event(Half::Whole).size() <= log::SLACK).then_some(())?;
            emit!(self.code, Mov_r64_rm64, RCX, at(RBX, CURSOR));
            emit!(self.code, Cmp_rm64_imm32, RCX, -(log::room(self.annex) as i32));
            self.code.branch(Code::Jb_rel32_64, refusals.full);
            let shortcut = sifted.and_then(|hook| Shortcut::of(hook, &needs));
            self.log(Event { shortcut, ..event(if has_two_halves { Half::First } else { Half::Whole }) })?;
        }
        let mut copy = None;
        if has_two_halves {
            frame.suspend(&mut self.code);
            copy = Some(self.copy(instruction));
            frame.resume(&mut self.code, needs.flags);
            emit!(self.code, Mov_r64_rm64, RCX, at(RBX, CURSOR));
            self.log(event(Half::Second))?;
        }
        self.code.bind(done);
        frame.release(&mut self.code);
        frame.restore(&mut self.code);
        Some(copy.unwrap_or_else(|| self.copy(instruction)))
    }

    /// Counts the hits of `hook` that get no record, and sends them to `done`. False if that is left to the host.
    fn sift(&mut self, hook: &Hook, done: Label) -> bool {
        let (frame, condition) = (Frame(self.annex), hook.point.captures.condition.as_ref());
        let is_compiled = |condition| condition::compile(condition, frame, &mut Assembler::default()).is_some();
        let can_sift = hook.point.jump.as_ref().is_ok_and(|jump| jump.is_independent)
            && hook.probe.module.takes_every_hit()
            && self.built.counters.len() + 2 <= log::counters(self.annex)
            && condition.is_none_or(is_compiled);
        let Some(site) = hook.first.filter(|_| can_sift) else { return false };
        if let Some(condition) = condition {
            let holds = self.code.label();
            condition::compile(condition, frame, &mut self.code);
            emit!(self.code, Test_rm64_r64, RAX, RAX);
            self.code.branch(Code::Jne_rel32_64, holds);
            self.count(site, Unrecorded::Filtered);
            self.code.branch(Code::Jmp_rel32_64, done);
            self.code.bind(holds);
        }
        if hook.probe.spec.count_only {
            self.count(site, Unrecorded::Counted);
        }
        true
    }

    fn count(&mut self, site: SiteId, why: Unrecorded) {
        emit!(self.code, Inc_rm64, at(RBX, COUNTERS + 8 * self.built.counters.len() as u64));
        self.built.counters.push((site, why));
    }

    /// Appends an entry, given the log's cursor in rcx. The entry counts only once it is whole.
    fn log(&mut self, event: Event) -> Option<()> {
        let (frame, code, start) = (Frame(self.annex), &mut self.code, log::limit(self.annex));
        emit!(code, Add_r64_rm64, RCX, RBX);
        if self.fences {
            emit!(code, Lfence);
        }
        emit!(code, Rdtsc);
        emit!(code, Mov_rm32_r32, at(RCX, start), EAX);
        emit!(code, Mov_rm32_r32, at(RCX, start + 4), EDX);
        emit!(code, Mov_rm64_imm32, at(RCX, start + 8), entries::tag(self.built.events.len()) as i32);
        let mut next = start + 16;
        let mut store = |code: &mut Assembler, register| {
            emit!(code, Mov_rm64_r64, at(RCX, next), register);
            next += 8;
        };
        for index in event.registers() {
            let holder = frame.fetch(code, RAX + index as u32);
            store(code, holder);
        }
        if event.needs.flags {
            frame.fetch_flags(code);
            store(code, RAX);
        }
        if event.needs.top_of_stack {
            let holder = frame.fetch(code, RSP);
            emit!(code, Mov_r64_rm64, RAX, at(holder, 0));
            store(code, RAX);
        }
        for load in &event.needs.loads {
            fetch_variable(code, *load)?;
            store(code, RAX);
        }
        emit!(code, Add_rm64_imm32, at(RBX, CURSOR), event.size() as i32);
        self.built.events.push(event.into());
        Some(())
    }
}
