//! Where the result is of a function that follows no convention: one that an optimiser has rewritten, or one in Rust.
//!
//! DWARF says nothing of results. But a register that a caller reads after the call holds what the callee left there.

use iced_x86::Register as Iced;

use super::abi::{Abi, Bank, Free, Layout, RESULTS, words};
use super::home::Home;
use crate::addr::VirtAddr;
use crate::expr::types::{Shape, Wide};
use crate::expr::{Expr, Storage};
use crate::symbols::code::callers::Use;
use crate::symbols::dwarf::{Compiler, Function};
use crate::symbols::{Operand, Program};
use crate::x86::{Bitness, Register};

impl Program {
    /// `taken` are the registers and slots in which the parameters are known to arrive.
    pub(super) fn unconventional_result(
        &self,
        function: &Function,
        entry: VirtAddr,
        is_rewritten: bool,
        taken: &[Home],
    ) -> Option<Storage<Operand>> {
        let layout = self.layout(function.result?)?;
        let storage = match function.compiler {
            Compiler::Rustc => rust_result(&layout, self.bitness)?,
            _ => Abi::candidates(function.convention, self.bitness).first()?.place(self, function).result?,
        };
        if let Storage::Memory(_) = storage {
            // LLVM keeps the pointer for the result in first place, but need not return it.
            let rdi = Register::General(Iced::RDI);
            let is_passed = self.bitness == Bitness::Bits64
                && function.compiler != Compiler::Gcc
                && !taken.contains(&Home::Register(rdi))
                && self.use_of(rdi, entry) >= Use::Unknown;
            return is_passed.then_some(Storage::Memory(Expr::Input(Operand::AtEntry(rdi))));
        }
        let is_there = |(_, home): (u64, Home)| {
            let Home::Register(register) = home else { return false };
            // GCC lets a caller keep a value of its own in a register that the callee is known to leave alone.
            self.is_result_read(entry, register) && (function.compiler != Compiler::Gcc || self.writes(entry, register))
        };
        let is_scalar =
            !matches!(layout.shape, Shape::Record(_) | Shape::Variants(_) | Shape::Array(_) | Shape::Wide(_));
        (is_scalar && !is_rewritten || Home::all(&storage).into_iter().all(is_there)).then_some(storage)
    }
}

/// Where rustc would put it: one or two scalars in a register each, and anything else packed, or else in memory.
fn rust_result(layout: &Layout, bitness: Bitness) -> Option<Storage<Operand>> {
    let word = bitness.word() as u64;
    let scalars = layout.scalars.iter().filter(|scalar| !scalar.bytes.is_empty());
    let mut parts = Vec::from_iter(scalars.map(|scalar| (Bank::of(&scalar.ty.shape), scalar.bytes.clone())));
    parts.sort_by_key(|(bank, bytes)| (bytes.start, bytes.end, *bank));
    parts.dedup();
    let are_apart = parts.windows(2).all(|pair| pair[0].1.end <= pair[1].1.start);
    let fit = parts.iter().all(|(_, bytes)| bytes.end - bytes.start <= word);
    match layout.shape {
        Shape::Wide(Wide::Vector) => None,
        _ if layout.size > 2 * word => Some(Storage::Memory(Expr::unavailable())),
        _ => {
            let are_scalars = parts.len() <= 2 && are_apart && fit && !layout.has_array;
            let vectors = 0..if bitness == Bitness::Bits64 { 2 } else { 0 };
            Free { general: &RESULTS, vectors }.take(&if are_scalars { parts } else { words(layout.size, word) })
        }
    }
}
