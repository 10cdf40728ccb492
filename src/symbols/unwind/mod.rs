//! Walking the guest's stack.

mod prologue;

use iced_x86::Register;

use super::Program;
use crate::addr::VirtAddr;
use crate::x86::{Bitness, Cpu, Memory, paging};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    Stack,
    Frame,
}

/// How to get from a function's registers to its caller's.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rule {
    pub base: Base,
    /// From the base register to the caller's stack pointer, from which the other offsets count.
    pub frame: i64,
    pub return_address: i64,
    /// `None` if the frame pointer still is the caller's.
    pub saved_bp: Option<i64>,
}

impl Program {
    /// Up to `frames` addresses: where `cpu` is, then the return addresses, as long as they lie in known code.
    pub fn unwind(&self, cpu: &Cpu, memory: &impl Memory, frames: usize) -> Vec<VirtAddr> {
        self.unwind_through(&[], cpu, memory, frames)
    }

    /// The same for a stack that may pass through a kernel's `modules`.
    pub fn unwind_through(&self, modules: &[&Self], cpu: &Cpu, memory: &impl Memory, frames: usize) -> Vec<VirtAddr> {
        self.unwind_by_orc(modules, cpu, memory, frames).unwrap_or_else(|| self.unwind_moved(0, cpu, memory, frames))
    }

    /// The same by call-frame rules, for code that runs `slide` bytes from where it was linked.
    pub fn unwind_moved(&self, slide: u64, cpu: &Cpu, memory: &impl Memory, frames: usize) -> Vec<VirtAddr> {
        let bitness = cpu.bitness();
        let stack_base = cpu.address_part(Register::SS).unwrap_or(0);
        let read = |offset: u64| {
            paging::read_int(cpu, memory, cpu.wrap(stack_base.wrapping_add(offset & bitness.mask())), bitness.word())
        };
        let [mut sp, mut bp] = [Register::RSP, Register::RBP].map(|register| cpu.get(register) & bitness.mask());
        let mut is_innermost = true;
        let caller = |pc: &VirtAddr| {
            let rule = self.rule(pc.back(slide), std::mem::take(&mut is_innermost), bitness)?;
            let caller_sp = if rule.base == Base::Stack { sp } else { bp }.wrapping_add_signed(rule.frame);
            let return_address = cpu.code_address(read(caller_sp.wrapping_add_signed(rule.return_address))?);
            // Stacks grow down, so this ends any cycle.
            if caller_sp <= sp || !self.is_text(self.linked(return_address.back(slide).back(1))) {
                return None;
            }
            // In an epilogue the slot is named even after it was popped, when an interrupt may have reused it.
            if let Some(slot) =
                rule.saved_bp.map(|offset| caller_sp.wrapping_add_signed(offset)).filter(|slot| *slot >= sp)
            {
                bp = read(slot)?;
            }
            sp = caller_sp;
            Some(return_address)
        };
        std::iter::successors(Some(cpu.pc()), caller).take(frames).collect()
    }

    fn rule(&self, pc: VirtAddr, is_innermost: bool, bitness: Bitness) -> Option<Rule> {
        self.rules.get((pc, is_innermost, bitness as u8), || {
            // A call may be the last instruction of its function.
            let inside = self.linked(if is_innermost { pc } else { pc.back(1) });
            let mut files = self.files.iter().filter(|_| bitness == self.bitness);
            let stated = files.find_map(|file| {
                let addr = file.unshifted(inside)?;
                file.call_frames(bitness).rule(addr, bitness)
            });
            stated.unwrap_or_else(|| Some(self.rule_from_code(self.linked(pc), inside, bitness)))
        })
    }
}
