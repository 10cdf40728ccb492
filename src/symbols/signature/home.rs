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

pub(super) fn general(name: Iced) -> Storage<Operand> {
    register(Register::General(name))
}

pub(super) fn on_stack(offset: u64) -> Storage<Operand> {
    behind(general(Iced::RSP), 8).at(offset)
}

/// What the pointer of `word` bytes in `storage` leads to.
pub(super) fn behind(pointer: Storage<Operand>, word: u64) -> Storage<Operand> {
    Storage::Memory(pointer.integer(word))
}

impl Pointer {
    /// What it leads to.
    pub fn target(self, word: u64) -> Storage<Operand> {
        match self {
            Self::Register(name) => behind(general(name), word),
            Self::Stack(offset) => behind(on_stack(offset as u64), word),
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

    /// The registers and stack slots that the caller fills for `storage`.
    pub fn carriers(storage: &Storage<Operand>) -> impl Iterator<Item = Self> + use<> {
        Self::all(storage).into_iter().map(|(_, home)| home.carrier())
    }

    /// The one that it fills for this: the home of the pointer, if the argument is behind one.
    pub fn carrier(self) -> Self {
        match self {
            Self::Register(_) | Self::Memory(STACK, _) => self,
            Self::Memory(Pointer::Register(name), _) => Self::Register(Register::General(name)),
            Self::Memory(Pointer::Stack(offset), _) => Self::Memory(STACK, offset),
        }
    }
}
