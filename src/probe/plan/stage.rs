//! The moments at which a probe captures, and what one of them must keep for a later one.

use iced_x86::Register as Iced;

use crate::expr::{Expr, Storage};
use crate::symbols::Operand;
use crate::x86::Register;

/// Which of a probe's records the captures are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    Instruction,
    Entry,
    Block,
    Return,
    /// A `blocks` probe's exit by a jump, when the result is yet to be computed.
    TailCall,
}

/// What must be kept from a call's entry, beside the general registers, to show its arguments at its return.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Kept {
    /// So many bytes from the stack pointer up.
    pub stack: usize,
    pub vectors: bool,
}

impl Kept {
    const MAX_STACK: u64 = 4096;

    /// With what a value of `size` bytes in `storage` needs.
    pub(super) fn with(self, storage: &Storage<Operand>, size: u64) -> Self {
        match storage {
            Storage::Bits(bits) => self.with_inputs(bits),
            Storage::Memory(addr) => self.with_inputs(addr).with_bytes(addr, size),
            Storage::Pieces(pieces) => {
                pieces.iter().fold(self, |kept, it| kept.with(&it.storage, it.bytes.end - it.bytes.start))
            }
        }
    }

    fn with_inputs(self, expr: &Expr<Operand>) -> Self {
        let kept = match expr {
            Expr::Input(Operand::Register(Register::Xmm(_))) => Self { vectors: true, ..self },
            Expr::Load(size, addr) => self.with_bytes(addr, *size as u64),
            _ => self,
        };
        expr.operands().iter().fold(kept, Self::with_inputs)
    }

    fn with_bytes(self, addr: &Expr<Operand>, size: u64) -> Self {
        match addr.base_and_offset() {
            (Expr::Input(Operand::Register(Register::General(Iced::RSP | Iced::ESP))), offset @ 0..) if size > 0 => {
                let end = (offset as u64).saturating_add(size).min(Self::MAX_STACK);
                Self { stack: self.stack.max(end as usize), ..self }
            }
            _ => self,
        }
    }
}
