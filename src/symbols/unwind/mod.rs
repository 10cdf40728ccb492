//! Walking the guest's stack.

pub(super) mod frame_pointers;
mod handlers;
mod prologue;
mod rules;

use iced_x86::Register;

use super::linux::Orc;
use super::stack::{Base, End, Rule, Stack, StackFrame};
use super::{Program, SymbolKind};
use crate::addr::VirtAddr;
use crate::x86::{Cpu, Memory, paging};

/// A function's place on the stack.
#[derive(Clone, Copy)]
struct Level {
    frame: StackFrame,
    sp: u64,
    bp: u64,
}

struct Walker<'a> {
    program: &'a Program,
    /// How far the code runs from where it was linked.
    slide: u64,
    cpu: &'a Cpu,
    word_at: &'a dyn Fn(VirtAddr) -> Option<u64>,
}

impl Program {
    #[cfg(test)]
    pub fn unwind(&self, cpu: &Cpu, memory: &impl Memory, frames: usize) -> Vec<VirtAddr> {
        self.unwind_through(&[], cpu, memory, frames).frames.iter().map(|frame| frame.addr).collect()
    }

    /// Up to so many `frames`: where `cpu` is, then the return addresses, as long as they lie in known code. The stack may
    /// pass through a kernel's `modules`.
    pub fn unwind_through(&self, modules: &[&Self], cpu: &Cpu, memory: &impl Memory, frames: usize) -> Stack {
        if self.linux.as_ref().is_none_or(|linux| linux.orc.is_empty()) {
            return self.unwind_moved(0, cpu, memory, frames);
        }
        let programs = || [self, self.kernel()].into_iter().chain(modules.iter().copied());
        let table = |addr| Some(&programs().find(|program| program.is_text(addr))?.linux.as_ref()?.orc);
        Orc::unwind(table, cpu, memory, frames)
    }

    /// The same by call-frame rules, for code that runs `slide` bytes from where it was linked.
    pub fn unwind_moved(&self, slide: u64, cpu: &Cpu, memory: &impl Memory, frames: usize) -> Stack {
        self.unwind_by(slide, cpu, &|addr| paging::read_int(cpu, memory, addr, cpu.bitness().word()), frames)
    }

    /// The same for a stack of which only some words may be known.
    pub fn unwind_by(&self, slide: u64, cpu: &Cpu, word_at: &dyn Fn(VirtAddr) -> Option<u64>, frames: usize) -> Stack {
        let walker = Walker { program: self, slide, cpu, word_at };
        let [sp, bp] = [Register::RSP, Register::RBP].map(|register| cpu.get(register) & cpu.bitness().mask());
        let innermost = Level { frame: StackFrame { addr: cpu.pc(), is_return_address: false }, sp, bp };
        Stack::walk(innermost, |level| level.frame, |level| walker.caller(level), frames)
    }
}

impl Walker<'_> {
    fn word(&self) -> u64 {
        self.cpu.bitness().word() as u64
    }

    fn read(&self, offset: u64) -> Option<u64> {
        let (base, bitness) = (self.cpu.address_part(Register::SS).unwrap_or(0), self.cpu.bitness());
        (self.word_at)(self.cpu.wrap(base.wrapping_add(offset & bitness.mask())))
    }

    fn linked(&self, addr: VirtAddr) -> VirtAddr {
        self.program.linked(addr.back(self.slide))
    }

    fn caller(&self, level: &Level) -> Result<Level, End> {
        let (program, frame) = (self.program, level.frame);
        let is_first_function = || program.is_in_first_function(self.linked(frame.inside()));
        let unslid = StackFrame { addr: frame.addr.back(self.slide), ..frame };
        let (offsets, is_handler) = match program.rule(unslid, self.cpu.bitness()) {
            Rule::Call(offsets) => (offsets, false),
            Rule::Interrupt(offsets) => (offsets, true),
            Rule::Outermost => return Err(End::Outermost),
        };
        let base = if offsets.base == Base::Stack { level.sp } else { level.bp };
        let sp = base.wrapping_add_signed(offsets.frame);
        let slot = sp.wrapping_add_signed(offsets.return_address);
        // In an epilogue the slot is named even after it was popped, when an interrupt may have reused it.
        let saved_bp = offsets.saved_bp.map(|offset| sp.wrapping_add_signed(offset)).filter(|slot| *slot >= level.sp);
        let found = self.read(slot).zip(saved_bp.map_or(Some(level.bp), |slot| self.read(slot)));
        let is_null = base == 0 || found.is_some_and(|(addr, _)| addr == 0) && !is_handler;
        let end = || if is_null || is_first_function() { End::Outermost } else { End::Cut };
        // Stacks grow down, so this ends any cycle of calls.
        let (addr, bp) = found.filter(|_| sp > level.sp).ok_or_else(end)?;
        let addr = self.cpu.code_address(addr);
        let is_code = program.is_text(self.linked(addr.back(1)));
        let is_call = !is_handler && is_code && program.follows_a_call(self.linked(addr));
        match (!is_call).then(|| self.interrupted(slot, bp)).flatten() {
            Some(interrupted) => interrupted,
            None if is_code && !is_handler => Ok(Level { frame: StackFrame { addr, is_return_address: true }, sp, bp }),
            None => Err(end()),
        }
    }

    /// The code that the frame at `slot` has interrupted, if the CPU has pushed one there. A handler may have an error
    /// code and a vector's number below it.
    fn interrupted(&self, slot: u64, bp: u64) -> Option<Result<Level, End>> {
        /// Of the flags, the one that is always set and those that never are.
        const FIXED_FLAGS: u64 = !0x3f_7fd5;
        let own_cs = u64::from(self.cpu.segment(Register::CS).selector);
        (0..3).map(|skipped| slot.wrapping_add(skipped * self.word())).find_map(|start| {
            let field = |index: u64| self.read(start.wrapping_add(index * self.word()));
            let (addr, cs) = (self.cpu.code_address(field(0)?), field(1)? & 0xffff);
            let is_from_user = cs & 3 > own_cs & 3 && cs > 7;
            if field(2)? & FIXED_FLAGS != 2 || cs != own_cs && !is_from_user {
                return None;
            }
            // In 32-bit code, the stack pointer is pushed only if the ring changes.
            let sp = if self.word() == 8 || is_from_user { field(3)? } else { start.wrapping_add(3 * self.word()) };
            let level = Level { frame: StackFrame { addr, is_return_address: false }, sp, bp };
            let end = if is_from_user { End::Outermost } else { End::Cut };
            // Data among the text may be generated code, whose frames no rule describes.
            let is_data = self.program.containing(self.linked(addr)).is_some_and(|it| it.kind == SymbolKind::Data);
            Some(if self.program.is_text(self.linked(addr)) && !is_data { Ok(level) } else { Err(end) })
        })
    }
}
