//! From a variable's place after the prologue back to the one in which it arrived.

use iced_x86::Register as Iced;

use super::abi::Abi;
use super::home::{Home, Pointer, register};
use super::prologue::{Address, Base, Byte, MAX_COPY, State};
use crate::addr::VirtAddr;
use crate::expr::{Expr, Piece, Storage};
use crate::symbols::{Operand, Program};
use crate::x86::Register;

impl State {
    /// The address that `addr` comes to with these registers, and the memory of `end`.
    fn evaluate(&self, addr: &Expr<Operand>, end: &Self) -> Option<Address> {
        let (base, offset) = addr.base_and_offset();
        let (base, more) = match base {
            Expr::Input(Operand::Register(Register::General(register))) => self.pointer_in(*register)?,
            Expr::Input(Operand::AtEntry(Register::General(register))) => {
                (Base::Given(Pointer::Register(*register)), 0)
            }
            Expr::Load(_, slot) => self.as_address(&end.load(self.evaluate(slot, end)?, 8, true))?,
            _ => return None,
        };
        Some((base, more.wrapping_add(offset)))
    }

    /// Where the first `size` bytes of `storage` have come from.
    fn bytes(&self, storage: &Storage<Operand>, size: u64, end: &Self, is_fixed: bool) -> Vec<Byte> {
        let mut bytes = match storage {
            Storage::Bits(Expr::Input(Operand::Register(held))) => match *held {
                _ if is_fixed => end.first_writes.get(&held.full()).cloned(),
                Register::General(register) => self.get(register),
                Register::Xmm(number) => self.get(Iced::XMM0 + number as u32),
                _ => None,
            },
            Storage::Bits(_) => None,
            Storage::Memory(addr) => self.evaluate(addr, end).map(|address| end.load(address, size, true)),
            Storage::Pieces(pieces) => {
                let mut bytes = Vec::new();
                for piece in pieces.iter().filter(|piece| piece.bytes.start < size) {
                    bytes.resize(piece.bytes.start as usize, Byte::Unknown);
                    let length = piece.bytes.end.min(size) - piece.bytes.start;
                    bytes.extend(self.bytes(&piece.storage, length, end, is_fixed));
                }
                Some(bytes)
            }
        }
        .unwrap_or_default();
        bytes.resize(size as usize, Byte::Unknown);
        bytes
    }

    /// Where a variable was at the entry, given its `storage` now and which of its bytes are `used`.
    ///
    /// `end` is the last state that could be followed, since the variable may be written only later. One that
    /// `is_fixed` in a register has what was first written there.
    pub fn origin(&self, storage: &Storage<Operand>, used: &[bool], end: &Self, is_fixed: bool) -> Storage<Operand> {
        let bytes = self.bytes(storage, used.len() as u64, end, is_fixed);
        // Each byte's home, and where in that the variable would start.
        let homes = bytes.iter().zip(0..).filter(|(_, at)| used[*at as usize]).map(|(byte, at): (_, i64)| {
            let in_register = |register, index: u8| Some((Home::Register(register), i64::from(index) - at));
            let is_argument = |register| carries_arguments(register, self.word);
            let found = match *byte {
                Byte::OfAddress((Base::Given(Pointer::Register(general)), 0), index) if is_argument(general) => {
                    in_register(Register::General(general), index)
                }
                Byte::OfVector(number @ ..8, index) => in_register(Register::Xmm(number), index),
                Byte::Loaded(Pointer::Register(general), _) if general != Iced::RSP && !is_argument(general) => None,
                Byte::Loaded(pointer, offset) => Some((Home::Memory(pointer, 0), offset.wrapping_sub(at))),
                _ => None,
            };
            (at as u64, found)
        });
        let homes = Vec::from_iter(homes);
        let runs = Vec::from_iter(homes.chunk_by(|a, b| a.1 == b.1));
        let piece = |run: &&[(u64, Option<(Home, i64)>)]| {
            let (start, (home, shift)) = (run[0].0, run[0].1?);
            let whole = match home {
                Home::Register(held) => register(held),
                Home::Memory(pointer, _) => pointer.target(self.word as u64),
            };
            Some(Piece { bytes: start..run[run.len() - 1].0 + 1, storage: whole.at(start.wrapping_add_signed(shift)) })
        };
        let mut pieces = Vec::from_iter(runs.iter().filter_map(piece));
        let is_whole = runs.len() == 1 && pieces.first().is_some_and(|only| only.bytes.start == 0);
        if is_whole { pieces.remove(0).storage } else { Storage::Pieces(pieces) }
    }
}

impl Program {
    /// Whether the instructions from `addr` to the next branch or call write to the `size` bytes in `storage`.
    pub(in crate::symbols) fn is_written_soon(&self, storage: &Storage<Operand>, size: u64, addr: VirtAddr) -> bool {
        match storage {
            Storage::Bits(_) => false,
            Storage::Pieces(pieces) => {
                pieces.iter().any(|it| self.is_written_soon(&it.storage, it.bytes.end - it.bytes.start, addr))
            }
            Storage::Memory(start) => {
                let [now, end] = [Some(addr), None].map(|end| State::run(self, addr, end));
                let is_written = |(base, start): Address| {
                    (0..size.min(MAX_COPY))
                        .any(|index| end.memory.contains_key(&(base, start.wrapping_add(index as i64))))
                };
                now.evaluate(start, &now).is_some_and(is_written)
            }
        }
    }
}

/// Whether some convention passes an argument in `register`.
pub(super) fn carries_arguments(register: Iced, word: usize) -> bool {
    let registers = if word == 8 { Abi::SystemV } else { Abi::Regparm(3) }.registers();
    registers.contains(&register)
}
