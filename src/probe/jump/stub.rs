//! The generated code for one span: each of its instructions in turn, with logging around those that have hooks.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::Register::{CR3, EAX, EDX, RAX, RBX, RCX, RSP};
use iced_x86::{Code, FlowControl, Instruction};

use super::assembler::{Assembler, Label, at, emit};
use super::catalog::{Catalog, EntryKind, Half};
use super::frame::{Frame, fetch_variable};
use super::region::{COUNTERS, CURSOR, SLACK, StubRegion};
use super::{condition, intact, reads, stack};
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::expr::Expr;
use crate::probe::breakpoint::Breakpoint;
use crate::probe::hook::Hook;
use crate::probe::plan::{Environment, Input, Needs};
use crate::recording::{SiteId, Unrecorded};
use crate::vm::TrapInstruction;

/// What a stub is built from.
#[derive(PartialEq)]
pub(super) struct HookedSpan {
    pub bytes: Vec<u8>,
    pub instructions: Box<[Hooked]>,
}

#[derive(PartialEq)]
pub(super) struct Hooked {
    pub instruction: Instruction,
    pub hooks: Box<[Arc<Hook>]>,
    pub breakpoints: Box<[Arc<Breakpoint>]>,
    /// It is a stop of the branch trace.
    pub is_traced: bool,
}

impl Hooked {
    /// If one of these holds, the vCPU is to stop in a debugger, and so takes a trap.
    pub fn stop_conditions(&self) -> impl Iterator<Item = &Expr<Input>> {
        let of_hooks = self.hooks.iter().filter(|hook| hook.probe.spec.stop).map(|hook| &hook.point.captures.condition);
        of_hooks.chain(self.breakpoints.iter().map(|breakpoint| &breakpoint.condition)).flatten()
    }
}

impl HookedSpan {
    pub fn start(&self) -> VirtAddr {
        VirtAddr(self.instructions[0].instruction.ip())
    }
}

pub(super) struct Stub {
    pub span: HookedSpan,
    pub code: Range<VirtAddr>,
    pub instructions: Box<[Relocated]>,
}

/// One instruction of the span, within the stub.
pub(super) struct Relocated {
    /// Its address in the guest's code.
    pub original: VirtAddr,
    /// The start of the code that logs its hit, and the instruction's own copy.
    pub entry: VirtAddr,
    pub copy: VirtAddr,
    /// The trap that a hit goes to if it cannot be logged.
    pub fallback: Option<VirtAddr>,
}

pub(super) struct Builder<'a> {
    pub region: &'a StubRegion,
    pub catalog: &'a mut Catalog,
    pub trap: TrapInstruction,
    /// Keeps `rdtsc` from running ahead of the load by which another vCPU's work was seen.
    pub fences: bool,
    pub code: Assembler,
}

/// The ways to the trap that takes a hit which cannot be logged.
struct Fallbacks {
    /// The log is full, a pointer cannot be followed, or the vCPU is to stop.
    log_is_claimed: Label,
    /// An interrupted stub is using the log, or the CPU is in ring 3.
    log_is_unusable: Label,
}

impl Builder<'_> {
    /// The stub and its code, if it can lie at `start`.
    pub fn build(mut self, span: HookedSpan, start: VirtAddr) -> Option<(Stub, Vec<u8>)> {
        let (frame, mut labels) = (Frame(self.region), Vec::new());
        for hooked @ Hooked { instruction, hooks, breakpoints, is_traced } in &span.instructions {
            let entry = self.code.here();
            let fallbacks = (!hooks.is_empty() || !breakpoints.is_empty() || *is_traced)
                .then(|| Fallbacks { log_is_claimed: self.code.label(), log_is_unusable: self.code.label() });
            let copy = match &fallbacks {
                Some(fallbacks) => self.probed(hooked, fallbacks)?,
                None => self.copy(instruction),
            };
            labels.push((VirtAddr(instruction.ip()), entry, copy, fallbacks));
        }
        self.code.jump(VirtAddr(span.instructions.last()?.instruction.next_ip()));
        let mut fall_back = |Fallbacks { log_is_claimed, log_is_unusable }| {
            self.code.bind(log_is_claimed);
            frame.release(&mut self.code);
            self.code.bind(log_is_unusable);
            frame.abandon(&mut self.code);
            let trap = self.code.here();
            self.code.add(Instruction::with_declare_byte(self.trap.bytes()));
            trap
        };
        let labels =
            labels.into_iter().map(|(addr, entry, copy, fallbacks)| (addr, entry, copy, fallbacks.map(&mut fall_back)));
        let labels = Vec::from_iter(labels);
        let assembled = self.code.finish(start)?;
        let instructions = labels.into_iter().map(|(original, entry, copy, fallback)| Relocated {
            original,
            entry: assembled.address(entry),
            copy: assembled.address(copy),
            fallback: fallback.map(|trap| assembled.address(trap)),
        });
        let stub =
            Stub { span, instructions: instructions.collect(), code: start..start + assembled.code.len() as u64 };
        Some((stub, assembled.code))
    }

    /// A call pushes its own return address, so that no stub is ever on the stack.
    fn copy(&mut self, instruction: &Instruction) -> Label {
        let (code, back) = (&mut self.code, instruction.next_ip());
        let label = code.here();
        if instruction.is_call_near() {
            emit!(code, Pushq_imm32, back as i32);
            if back as i32 as u64 != back && code.word() == 8 {
                emit!(code, Mov_rm32_imm32, at(RSP, 4), (back >> 32) as u32);
            }
            code.jump(VirtAddr(instruction.near_branch_target()));
        } else {
            code.copy(*instruction);
        }
        label
    }

    /// Returns the label of the instruction's copy.
    fn probed(&mut self, hooked: &Hooked, fallbacks: &Fallbacks) -> Option<Label> {
        let (instruction, hooks) = (&hooked.instruction, &hooked.hooks[..]);
        let (frame, mut needs) = (Frame(self.region), Needs::default());
        hooks.iter().filter_map(|hook| hook.point.jump.as_ref().ok()).for_each(|jump| needs.merge(&jump.needs));
        let waits = hooked.is_traced || hooks.iter().any(|hook| hook.waits_for_completion());
        // Where a branch leads follows from what is known before it. After anything else, the stub logs again.
        let has_two_halves = waits && instruction.flow_control() == FlowControl::Next;
        needs.flags |= waits && instruction.is_jcc_short_or_near();
        needs.top_of_stack |= waits && instruction.flow_control() == FlowControl::Return;
        let (is_traced, half) = (hooked.is_traced, Half::Whole);
        let whole =
            EntryKind { instruction: *instruction, hooks: hooks.into(), needs, half, is_filtered: false, is_traced };
        let needs = &whole.needs;

        frame.open(&mut self.code, needs.flags, fallbacks.log_is_unusable);
        for condition in hooked.stop_conditions() {
            condition::compile(condition, frame, &mut self.code)?;
            emit!(self.code, Test_rm64_r64, RAX, RAX);
            self.code.branch(Code::Jne_rel32_64, fallbacks.log_is_claimed);
        }
        let done = self.code.label();
        let filtered = hooks.first().filter(|hook| hooks.len() == 1 && self.filter(hook, needs, done));
        if (!hooks.is_empty() || is_traced) && !filtered.is_some_and(|hook| hook.probe.spec.count_only) {
            (2 * whole.size() <= SLACK).then_some(())?;
            emit!(self.code, Mov_r64_rm64, RCX, at(RBX, CURSOR));
            emit!(self.code, Cmp_rm64_imm32, RCX, -(self.region.room() as i32));
            self.code.branch(Code::Jb_rel32_64, fallbacks.log_is_claimed);
            let half = if has_two_halves { Half::First } else { Half::Whole };
            self.log(EntryKind { half, is_filtered: filtered.is_some(), ..whole.clone() }, fallbacks)?;
        }
        let mut copy = None;
        if has_two_halves {
            frame.suspend(&mut self.code);
            copy = Some(self.copy(instruction));
            frame.resume(&mut self.code, needs.flags);
            emit!(self.code, Mov_r64_rm64, RCX, at(RBX, CURSOR));
            let needs = Needs { top_of_stack: false, reads: Vec::new(), stack: None, ..needs.clone() };
            self.log(EntryKind { half: Half::Second, needs, ..whole }, fallbacks)?;
        }
        self.code.bind(done);
        frame.release(&mut self.code);
        frame.restore(&mut self.code);
        Some(copy.unwrap_or_else(|| self.copy(instruction)))
    }

    /// Counts the hits of `hook` that get no record, and sends them to `done`. False if that is left to the host.
    fn filter(&mut self, hook: &Hook, needs: &Needs, done: Label) -> bool {
        let (frame, condition) = (Frame(self.region), hook.point.captures.condition.as_ref());
        let can_filter = hook.point.jump.as_ref().is_ok_and(|jump| jump.is_independent)
            && hook.probe.module.takes_every_hit()
            && self.catalog.counters.len() + 2 <= self.region.counters()
            && condition.is_none_or(|condition| {
                !needs.follows_pointer(condition) && condition::compiles(condition, self.region)
            });
        let Some(site) = hook.before.filter(|_| can_filter) else { return false };
        if let Some(condition) = condition {
            let holds = self.code.label();
            condition::compile(condition, frame, &mut self.code);
            emit!(self.code, Test_rm64_r64, RAX, RAX);
            self.code.branch(Code::Jne_rel32_64, holds);
            self.count(hook, site, Unrecorded::Filtered);
            self.code.branch(Code::Jmp_rel32_64, done);
            self.code.bind(holds);
        }
        if hook.probe.spec.count_only {
            self.count(hook, site, Unrecorded::Counted);
        }
        true
    }

    fn count(&mut self, hook: &Hook, site: SiteId, why: Unrecorded) {
        emit!(self.code, Inc_rm64, at(RBX, COUNTERS + 8 * self.catalog.counters.len() as u64));
        self.catalog.counters.push((hook.probe.id, site, why));
    }

    /// Appends an entry, given the log's cursor in rcx. The entry counts only once it is whole.
    fn log(&mut self, kind: EntryKind, fallbacks: &Fallbacks) -> Option<()> {
        let (frame, code, start) = (Frame(self.region), &mut self.code, self.region.limit());
        emit!(code, Add_r64_rm64, RCX, RBX);
        if self.fences {
            emit!(code, Lfence);
        }
        emit!(code, Rdtsc);
        emit!(code, Mov_rm32_r32, at(RCX, start), EAX);
        emit!(code, Mov_rm32_r32, at(RCX, start + 4), EDX);
        code.store_number(RCX, start + 8, intact::tag(self.catalog.kinds.len()) as i32);
        let mut next = start + 16;
        let mut store = |code: &mut Assembler, register| {
            code.store(RCX, next, register);
            next += 8;
        };
        for index in kind.needs.register_numbers() {
            let holder = frame.fetch(code, RAX + index as u32);
            store(code, holder);
        }
        if kind.needs.flags {
            frame.fetch_flags(code);
            store(code, RAX);
        }
        if kind.needs.top_of_stack {
            let holder = frame.fetch(code, RSP);
            if matches!(self.region.environment, Environment::OwnTables(_)) {
                // A function that is entered by a jump may have an empty stack, with nothing mapped above it.
                emit!(code, Test_EAX_imm32, EAX, PAGE_SIZE as u32 - 1);
                code.branch(Code::Je_rel32_64, fallbacks.log_is_claimed);
            }
            emit!(code, Mov_r64_rm64, RAX, at(holder, 0));
            store(code, RAX);
        }
        if kind.needs.space {
            if self.region.template.ring() == 0 {
                emit!(code, Mov_r64_cr, RAX, CR3);
            } else {
                emit!(code, Xor_r32_rm32, EAX, EAX);
            }
            store(code, RAX);
        }
        for load in &kind.needs.loads {
            fetch_variable(code, *load)?;
            store(code, RAX);
        }
        reads::log(&kind.needs, start + 16, fallbacks.log_is_claimed, frame, code)?;
        stack::log(&kind.needs, start + 16, fallbacks.log_is_claimed, frame, code)?;
        emit!(code, Add_rm64_imm32, at(RBX, CURSOR), kind.size() as i32);
        self.catalog.kinds.push(kind.into());
        Some(())
    }
}
