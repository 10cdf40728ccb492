//! Where the result is of a function that follows no convention: one that an optimiser has rewritten, or one in Rust.
//!
//! DWARF says nothing of results. But a register that a caller reads after the call holds what the callee left there.

use iced_x86::Register as Iced;

use super::abi::{Abi, FreeRegisters, Layout, Placement, RESULTS, RegisterClass, words};
use super::home::Home;
use crate::addr::VirtAddr;
use crate::expr::types::{Scalar, Shape, Wide};
use crate::expr::{Binary, Expr, Int, Storage};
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
        let rdi = Register::General(Iced::RDI);
        let placements: Vec<Placement> = match function.compiler {
            Compiler::Rustc if layout.size > 2 * self.bitness.word() as u64 => {
                vec![Placement { result_pointer: Some(rdi), ..Placement::default() }]
            }
            Compiler::Rustc => vec![Placement { result: rust_result(&layout, self.bitness), ..Placement::default() }],
            _ => {
                let candidates = Abi::candidates(function.convention, self.bitness, self.uses_microsoft_abi());
                candidates.iter().map(|abi| abi.place(self, function)).collect()
            }
        };
        let is_passed = |pointer: &Register| {
            !taken.contains(&Home::Register(*pointer)) && self.use_of(*pointer, entry) >= Use::Unknown
        };
        let is_there = |(_, home): (u64, Home)| {
            let Home::Register(register) = home else { return false };
            // GCC lets a caller keep a value of its own in a register that the callee is known to leave alone.
            self.is_result_read(entry, register) && (function.compiler != Compiler::Gcc || self.writes(entry, register))
        };
        let is_word = |it: &Scalar| it.ty.size == 8 && RegisterClass::of(&it.ty.shape) == RegisterClass::General;
        let is_pair = layout.size == 16 && !layout.has_array && layout.scalars.iter().all(is_word);
        // Every convention returns these alike.
        let is_plain = match &layout.shape {
            Shape::Record(_) | Shape::Variants(_) => function.compiler == Compiler::Rustc && is_pair,
            shape => !matches!(shape, Shape::Array(_) | Shape::Wide(_)),
        };
        placements.into_iter().find_map(|placement| match (placement.result_pointer, placement.result) {
            (Some(pointer), _) if function.compiler == Compiler::Gcc => {
                Some(pointer).filter(is_passed).map(|it| if_returned(it, self.bitness))
            }
            // LLVM keeps the pointer in first place, but need not return it.
            (Some(pointer), _) => (self.bitness == Bitness::Bits64 && is_passed(&pointer))
                .then_some(Storage::Memory(Expr::Input(Operand::AtEntry(pointer)))),
            (None, result) => result.filter(|result| {
                is_plain && !is_rewritten || Home::of(result).is_some() && Home::all(result).into_iter().all(is_there)
            }),
        })
    }
}

/// What the argument in `pointer` leads to, if the function returns that argument, as it does the address of its result.
fn if_returned(pointer: Register, bitness: Bitness) -> Storage<Operand> {
    let word = |operand| Expr::Input(operand).cast(Int::unsigned(bitness.word() as u64));
    let [given, returned] = [Operand::AtEntry(pointer), Operand::Register(Register::General(Iced::RAX))].map(word);
    Storage::Memory(given.binary(Binary::Equal, returned.clone()).choose(returned, Expr::unavailable()))
}

/// Where rustc puts a result of up to two words: one or two scalars in a register each, and anything else packed.
fn rust_result(layout: &Layout, bitness: Bitness) -> Option<Storage<Operand>> {
    let word = bitness.word() as u64;
    let scalars = layout.scalars.iter().filter(|scalar| !scalar.bytes.is_empty());
    let mut parts = Vec::from_iter(scalars.map(|scalar| (RegisterClass::of(&scalar.ty.shape), scalar.bytes.clone())));
    parts.sort_by_key(|(class, bytes)| (bytes.start, bytes.end, *class));
    parts.dedup();
    let are_apart = parts.windows(2).all(|pair| pair[0].1.end <= pair[1].1.start);
    let fit = parts.iter().all(|(_, bytes)| bytes.end - bytes.start <= word);
    let are_scalars = parts.len() <= 2 && are_apart && fit && !layout.has_array;
    let parts = if are_scalars { parts } else { words(layout.size, word) };
    let vectors = 0..if bitness == Bitness::Bits64 { 2 } else { 0 };
    let is_vector = matches!(layout.shape, Shape::Wide(Wide::Vector));
    FreeRegisters { general: &RESULTS, vectors }.take(&parts).filter(|_| !is_vector)
}
