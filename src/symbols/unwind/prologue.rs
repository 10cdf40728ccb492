//! Finding a caller where there is no call frame information.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};

use crate::addr::VirtAddr;
use crate::symbols::stack::{Base, Offsets};
use crate::symbols::{Program, Symbol, SymbolKind};
use crate::x86::{self, Bitness};

/// How many instructions a prologue or epilogue is taken to have at most.
const MAX_STEPS: usize = 32;

fn is_on(instruction: &Instruction, mnemonic: Mnemonic, register: Register) -> bool {
    instruction.mnemonic() == mnemonic && instruction.op0_register().full_register() == register
}

fn sets_frame_pointer(instruction: &Instruction) -> bool {
    is_on(instruction, Mnemonic::Mov, Register::RBP) && instruction.op1_register().full_register() == Register::RSP
}

/// By how much `instruction` lowers the stack pointer, if that is plain to see.
pub(super) fn growth(instruction: &Instruction) -> Option<i64> {
    let constant = || instruction.try_immediate(1).ok().map(|bits| i64::from(bits as i32));
    match instruction.mnemonic() {
        Mnemonic::Call => Some(0),
        Mnemonic::Leave | Mnemonic::Enter => None,
        _ if instruction.op0_register().full_register() != Register::RSP => {
            Some(-i64::from(instruction.stack_pointer_increment()))
        }
        Mnemonic::Sub => constant(),
        Mnemonic::Add => constant().map(|amount| -amount),
        _ => None,
    }
}

impl Program {
    /// The offsets at `pc`, in the function around `inside`: the frame pointer's, unless that is not yet or no longer set.
    pub(super) fn offsets_from_code(&self, pc: VirtAddr, inside: VirtAddr, bitness: Bitness) -> Offsets {
        let word = bitness.word() as i64;
        let on_stack =
            |depth: i64, saved_bp| Offsets { base: Base::Stack, frame: depth + word, return_address: -word, saved_bp };
        let epilogue = self.in_epilogue(pc, inside, bitness).map(|depth| (depth, None));
        match epilogue.or_else(|| self.in_prologue(pc, inside, bitness)) {
            Some((depth, saved_bp)) => on_stack(depth, saved_bp),
            None if sets_frame_pointer(&x86::decode(self.code(pc), pc.0, bitness)) => on_stack(word, Some(-2 * word)),
            None => Offsets { base: Base::Frame, frame: 2 * word, return_address: -word, saved_bp: Some(-2 * word) },
        }
    }

    /// Whether a call ends at `addr`.
    pub(super) fn follows_a_call(&self, addr: VirtAddr) -> bool {
        let is_call = |found: Instruction| found.mnemonic() == Mnemonic::Call && found.next_ip() == addr.0;
        (2..=8).any(|length| is_call(self.decode(addr.back(length))))
    }

    /// How far the stack has grown and where the caller's frame pointer is, if no new one is set up before `pc`.
    fn in_prologue(&self, pc: VirtAddr, inside: VirtAddr, bitness: Bitness) -> Option<(i64, Option<i64>)> {
        let is_entry = |symbol: &&Symbol| {
            (symbol.kind == SymbolKind::Function || symbol.kind == SymbolKind::Label && symbol.is_global)
                && symbol.cold_part_of().is_none()
        };
        let Some(function) = self.containing(inside).filter(is_entry) else {
            let mut next = x86::sweep(self.code(pc), pc, bitness)
                .skip_while(|found| matches!(found.mnemonic(), Mnemonic::Endbr32 | Mnemonic::Endbr64));
            let starts_frame = is_on(&next.next()?, Mnemonic::Push, Register::RBP) && sets_frame_pointer(&next.next()?);
            return starts_frame.then_some((0, None));
        };
        let (mut depth, mut saved_bp) = (0, None);
        for (step, instruction) in self.listing(&(function.addr..pc), bitness).enumerate() {
            let leaves = matches!(instruction.flow_control(), FlowControl::Return | FlowControl::UnconditionalBranch);
            if step == MAX_STEPS || sets_frame_pointer(&instruction) || leaves && depth != 0 {
                return None;
            } else if !leaves {
                depth += growth(&instruction)?;
            }
            if is_on(&instruction, Mnemonic::Push, Register::RBP) {
                saved_bp.get_or_insert(-depth - bitness.word() as i64);
            }
        }
        Some((depth, saved_bp))
    }

    /// How much is left to pop, if the function is left after `pc` without its frame pointer being restored again.
    fn in_epilogue(&self, pc: VirtAddr, inside: VirtAddr, bitness: Bitness) -> Option<i64> {
        let mut depth = 0;
        for instruction in x86::sweep(self.code(pc), pc, bitness).take(MAX_STEPS) {
            let target = VirtAddr(instruction.near_branch_target());
            let is_function = |it: &Symbol| it.kind == SymbolKind::Function && it.cold_part_of().is_none();
            let is_tail_call = || self.table.at(target).any(is_function);
            match instruction.flow_control() {
                FlowControl::Return if pc == inside => return Some(depth),
                FlowControl::UnconditionalBranch if pc == inside && is_tail_call() => return Some(depth),
                FlowControl::Next if instruction.op0_register().full_register() != Register::RBP => {
                    depth -= growth(&instruction)?
                }
                _ => return None,
            }
        }
        None
    }
}
