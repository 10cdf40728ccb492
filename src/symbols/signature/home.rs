//! The few kinds of place in which an argument arrives, as storage and back.

use iced_x86::Register as Iced;

use crate::expr::{Binary, Expr, Storage};
use crate::symbols::Operand;
use crate::x86::Register;

/// Where a byte is at a function's entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Home {
    Register(Register),
    /// This far from a pointer.
    Memory(Pointer, i64),
}

/// An address, by where it is at a function's entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Pointer {
    Register(Iced),
    /// On the stack, this far above the stack pointer.
    Stack(i64),
}

pub(super) const STACK: Pointer = Pointer::Register(Iced::RSP);

pub(super) fn register(register: Register) -> Storage<Operand> {
    Storage::Bits(Expr::Input(Operand::Register(register)))
}

pub(super) fn on_stack(offset: u64) -> Storage<Operand> {
    behind(register(Register::General(Iced::RSP)), 8).at(offset)
}

/// What the pointer of `word` bytes in `storage` leads to.
pub(super) fn behind(pointer: Storage<Operand>, word: u64) -> Storage<Operand> {
    Storage::Memory(pointer.integer(word))
}

impl Pointer {
    /// What it leads to.
    pub fn target(self, word: u64) -> Storage<Operand> {
        match self {
            Self::Register(general) => behind(register(Register::General(general)), word),
            Self::Stack(offset) => behind(on_stack(offset as u64), word),
        }
    }

    /// Where the pointer itself is.
    pub fn home(self) -> Home {
        match self {
            Self::Register(general) => Home::Register(Register::General(general)),
            Self::Stack(offset) => Home::Memory(STACK, offset),
        }
    }
}

impl Home {
    /// Of the first byte of `storage`, unless that is computed.
    pub fn of(storage: &Storage<Operand>) -> Option<Self> {
        match storage {
            Storage::Bits(Expr::Input(Operand::Register(register))) => Some(Self::Register(*register)),
            Storage::Bits(Expr::Binary(Binary::ShiftRight, operands)) => Self::of(&Storage::Bits(operands[0].clone())),
            Storage::Bits(_) => None,
            Storage::Pieces(pieces) => Self::of(&pieces.first().filter(|piece| piece.bytes.start == 0)?.storage),
            Storage::Memory(addr) => match addr.base_and_offset() {
                (Expr::Input(Operand::Register(Register::General(base))), offset) => {
                    Some(Self::Memory(Pointer::Register(*base), offset))
                }
                (Expr::Load(_, slot), offset) => match Self::of(&Storage::Memory((**slot).clone()))? {
                    Self::Memory(STACK, slot) => Some(Self::Memory(Pointer::Stack(slot), offset)),
                    _ => None,
                },
                _ => None,
            },
        }
    }

    /// Of each piece of `storage`, with the piece's offset.
    pub fn all(storage: &Storage<Operand>) -> Vec<(u64, Self)> {
        match storage {
            Storage::Pieces(pieces) => {
                pieces.iter().filter_map(|piece| Some((piece.bytes.start, Self::of(&piece.storage)?))).collect()
            }
            whole => Vec::from_iter(Self::of(whole).map(|home| (0, home))),
        }
    }

    /// The register or the stack slot that the caller fills for it.
    pub fn carrier(self) -> Self {
        match self {
            Self::Memory(pointer, _) if pointer != STACK => pointer.home(),
            direct => direct,
        }
    }
}
