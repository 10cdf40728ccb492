//! Where DWARF and a function's own code show its arguments to be at its entry.

use std::cell::OnceCell;

use iced_x86::{Mnemonic, Register as Iced};

use super::home::{Home, STACK};
use super::origin::carries_arguments;
use super::prologue::{MAX_COPY, State};
use crate::addr::VirtAddr;
use crate::expr::types::{self, Types};
use crate::expr::{Expr, Storage};
use crate::symbols::Operand;
use crate::symbols::activation::{Activation, DwarfFunction, numbered};
use crate::symbols::code::callers::Use;
use crate::symbols::dwarf::{Compiler, Computation, Function, Location, Machine, Point, Variable};
use crate::x86::{Bitness, Register};

/// What is known of one parameter without any calling convention.
pub(super) struct Evidence {
    pub storage: Storage<Operand>,
    /// It was found by following the code, and not stated for the entry itself.
    is_traced: bool,
    /// DWARF gives it a place somewhere, so the function uses it or keeps it.
    pub is_located: bool,
    /// That is one place in memory, as in unoptimised code.
    pub is_spilled: bool,
}

impl Evidence {
    pub const NONE: Self =
        Self { storage: Storage::UNAVAILABLE, is_traced: false, is_located: false, is_spilled: false };
}

struct Analysis<'a> {
    function: &'a DwarfFunction<'a>,
    compiler: Compiler,
    /// As far as the first instructions can be followed.
    end: OnceCell<State>,
}

/// The evidence for each parameter of `declared`.
pub(super) fn gather(function: &DwarfFunction<'_>, declared: &Function) -> Vec<Evidence> {
    let analysis = Analysis { function, compiler: declared.compiler, end: OnceCell::new() };
    let mut all = Vec::from_iter(declared.parameters.iter().map(|parameter| analysis.examine(parameter)));
    // Two arguments never share a register or a slot. One of them has been assigned from the other.
    let carriers = Vec::from_iter(all.iter().map(|it| Vec::from_iter(Home::carriers(&it.storage))));
    for (index, evidence) in all.iter_mut().enumerate().filter(|(_, evidence)| evidence.is_traced) {
        let mut others =
            carriers.iter().enumerate().filter(|(other, _)| *other != index).flat_map(|(_, theirs)| theirs);
        if others.any(|theirs| carriers[index].contains(theirs)) {
            evidence.storage = Storage::UNAVAILABLE;
        }
    }
    all
}

impl Analysis<'_> {
    fn end(&self) -> &State {
        self.end.get_or_init(|| State::run(self.function.program, self.function.entry(), None))
    }

    fn examine(&self, parameter: &Variable) -> Evidence {
        let (function, program) = (self.function, self.function.program);
        let (size, entry) =
            (program.describe(parameter.ty).size, Point { addr: function.unshifted(function.entry()), view: 0 });
        let stated = |storage| Evidence { storage, is_located: true, ..Evidence::NONE };
        let location = function.dwarf.location(parameter.die);
        let (computation, from) = match &location {
            Location::Nowhere => return Evidence::NONE,
            Location::Constant(storage) => return stated(storage.clone()),
            Location::Fixed(computation) => (computation, None),
            Location::Listed(_) if let Some(computation) = location.listed_at(entry) => (computation, Some(entry.addr)),
            Location::Listed(list) => {
                let later = list.iter().filter(|(range, _)| !range.is_empty() && range.start > entry);
                let Some((range, first)) = later.min_by_key(|(range, _)| range.start) else { return Evidence::NONE };
                (first, Some(range.start.addr))
            }
        };
        let at_entry = computation.storage(&Activation::new(function, entry), size);
        let in_frame = is_in_frame(&computation.storage(&Symbolic(function, entry), size));
        if !in_frame && from.map_or_else(|| self.holds_from_the_start(&at_entry), |from| from == entry.addr) {
            return stated(at_entry);
        }
        let from = from.map(|from| function.shifted(from));
        let storage = self.trace(parameter, computation, from, in_frame).unwrap_or(Storage::UNAVAILABLE);
        Evidence { storage, is_traced: true, is_located: true, is_spilled: in_frame && from.is_none() }
    }

    /// Whether a place that is given for the whole function is one in which the argument can have arrived.
    fn holds_from_the_start(&self, storage: &Storage<Operand>) -> bool {
        let (program, entry) = (self.function.program, self.function.entry());
        Home::carriers(storage).all(|carrier| match carrier {
            Home::Register(Register::General(general)) if !carries_arguments(general, program.bitness.word()) => false,
            Home::Register(register) => program.use_of(register, entry) != Use::Overwritten,
            Home::Memory(..) => true,
        })
    }

    /// Leads back to the entry from a place that holds `from` an address on, or else for the whole function.
    fn trace(
        &self,
        parameter: &Variable,
        computation: &Computation,
        from: Option<VirtAddr>,
        in_frame: bool,
    ) -> Option<Storage<Operand>> {
        let (function, program, entry) = (self.function, self.function.program, self.function.entry());
        let size = Some(program.describe(parameter.ty).size).filter(|_| program.bitness != Bitness::Bits16)?;
        let is_exact = self.compiler == Compiler::Gcc && from.is_some() || !in_frame;
        let ready = || match self.compiler {
            Compiler::Gcc => self.end().frame_ready_at.unwrap_or(self.end().addr),
            _ => function.prologue_end(),
        };
        let addr =
            if is_exact { from.unwrap_or(entry) } else { from.filter(|from| *from != entry).unwrap_or_else(ready) };
        let state = Some(State::run(program, entry, Some(addr))).filter(|state| state.addr == addr)?;
        let storage = computation.storage(&Symbolic(function, Point::instruction(function.unshifted(addr))), size);
        if !is_exact && !state.has_moved_stack() && self.compiler != Compiler::Gcc && self.has_frame() {
            // The frame is set up on some paths only, and LLVM counts as if it were there.
            return None;
        } else if size <= MAX_COPY {
            return Some(state.origin(&storage, &types::used_bytes(program, parameter.ty), self.end(), from.is_none()));
        }
        // So large a value is passed in memory, and in one piece.
        Some(state.origin(&storage, &[true], self.end(), false))
            .filter(|first| matches!(Home::of(first), Some(Home::Memory(STACK, _))))
    }

    fn has_frame(&self) -> bool {
        let mut instructions = self.function.program.instructions(self.function.entry()).into_iter().flatten();
        instructions.any(|it| it.mnemonic() == Mnemonic::Push || it.op0_register().full_register() == Iced::RSP)
    }
}

/// Whether a place counts from the stack or frame pointer, and so may be filled only by the prologue.
fn is_in_frame(storage: &Storage<Operand>) -> bool {
    match storage {
        Storage::Bits(Expr::Input(_)) => false,
        Storage::Bits(expr) | Storage::Memory(expr) => mentions_frame(expr),
        Storage::Pieces(pieces) => pieces.iter().any(|piece| is_in_frame(&piece.storage)),
    }
}

fn mentions_frame(expr: &Expr<Operand>) -> bool {
    match expr {
        Expr::Input(Operand::Register(Register::General(Iced::RSP | Iced::RBP))) => true,
        Expr::Input(Operand::AtEntry(Register::General(Iced::RSP))) => true,
        _ => expr.operands().iter().any(mentions_frame),
    }
}

/// Leaves each register as it is named, for a [`State`] to fill in.
struct Symbolic<'a>(&'a DwarfFunction<'a>, Point);

impl Machine for Symbolic<'_> {
    fn register(&self, number: u16) -> Option<Expr<Operand>> {
        Some(Expr::Input(Operand::Register(numbered(number, self.0.program.bitness)?)))
    }

    fn frame_base(&self) -> Option<Expr<Operand>> {
        self.0.frame_base(self.1, self)
    }

    fn cfa(&self) -> Option<Expr<Operand>> {
        Some(Expr::Input(Operand::AtEntry(Register::General(Iced::RSP))).plus(self.0.program.bitness.word() as u64))
    }
}
