//! Finding the frame of an interrupt by following its handler to the `iret`. Entry stubs seldom have call frame
//! information, and the frame pointer skips the function that was interrupted.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashSet;

use super::prologue::growth;
use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::stack::{Base, Offsets};
use crate::x86::{self, Bitness};

const MAX_INSTRUCTIONS: usize = 256;

/// The stack on the way out of a handler, in terms of the registers where that way starts.
#[derive(Clone, Copy)]
struct StackState {
    base: Base,
    sp: i64,
    /// Where the frame pointer has been restored from.
    saved_bp: Option<i64>,
}

impl StackState {
    /// `None` if the stack pointer is lost by `instruction`.
    fn after(self, instruction: &Instruction, word: i64) -> Option<Self> {
        let sources = [instruction.op1_register(), instruction.memory_base()].map(Register::full_register);
        let is_from = |register| sources.contains(&register);
        let displacement = i64::from(instruction.memory_displacement32() as i32);
        let from_frame = |sp| self.saved_bp.is_none().then_some(Self { base: Base::Frame, sp, saved_bp: None });
        let moved = |saved_bp| Some(Self { sp: self.sp - growth(instruction)?, saved_bp, ..self });
        let loads = instruction.op_count() == 2 && instruction.op1_kind() == OpKind::Memory;
        match (instruction.mnemonic(), instruction.op0_register().full_register()) {
            (Mnemonic::Leave, _) => from_frame(word).map(|left| Self { saved_bp: Some(0), ..left }),
            (Mnemonic::Lea, Register::RSP) if is_from(Register::RBP) => from_frame(displacement),
            (Mnemonic::Lea, Register::RSP) if is_from(Register::RSP) => {
                Some(Self { sp: self.sp + displacement, ..self })
            }
            (Mnemonic::Mov, Register::RSP) if is_from(Register::RBP) && !loads => from_frame(0),
            (Mnemonic::Mov, Register::RBP) if is_from(Register::RSP) => {
                // Before the frame is set up, what is pushed later is not on the stack yet.
                loads.then_some(Self { saved_bp: Some(self.sp + displacement), ..self })
            }
            (Mnemonic::Pop, Register::RBP) => moved(Some(self.sp)),
            (Mnemonic::Popad, _) => moved(Some(self.sp + 2 * word)),
            _ => moved(self.saved_bp),
        }
    }
}

impl Program {
    /// Where the `iret` that `pc` leads to takes its frame from, if it leads to one.
    pub(super) fn interrupt_return(&self, pc: VirtAddr, bitness: Bitness) -> Option<Offsets> {
        let word = bitness.word() as i64;
        let (mut pending, mut seen) =
            (vec![(pc, StackState { base: Base::Stack, sp: 0, saved_bp: None })], FxHashSet::default());
        while let Some((addr, stack)) = pending.pop().filter(|_| seen.len() < MAX_INSTRUCTIONS) {
            let instruction = x86::decode(self.code(addr), addr.0, bitness);
            let (next, target) = (VirtAddr(instruction.next_ip()), VirtAddr(instruction.near_branch_target()));
            let is_iret = matches!(instruction.mnemonic(), Mnemonic::Iret | Mnemonic::Iretd | Mnemonic::Iretq);
            let successors = match instruction.flow_control() {
                _ if !seen.insert(addr) => continue,
                // Code that pushes a frame of its own uses `iret` as a jump.
                _ if is_iret && stack.sp >= 0 => {
                    let frame = stack.sp + word;
                    let saved_bp = stack.saved_bp.map(|at| at - frame);
                    return Some(Offsets { base: stack.base, frame, return_address: -word, saved_bp });
                }
                FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => vec![next],
                FlowControl::ConditionalBranch => vec![target, next],
                FlowControl::UnconditionalBranch => vec![target],
                _ => continue,
            };
            // After a call that never returns, the next function may be a handler.
            let stays = |to: &VirtAddr| {
                *to != next || self.sized_function(addr).is_none_or(|function| function.range().contains(to))
            };
            let after = stack.after(&instruction, word);
            pending.extend(successors.into_iter().filter(stays).filter_map(|to| Some((to, after?))));
        }
        None
    }
}
