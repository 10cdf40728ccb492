//! Where a function's arguments are when it is entered, and its result when it has returned.

mod abi;

use iced_x86::{Mnemonic, Register as Iced};

use self::abi::{FLOAT_ARGUMENTS, INTEGER_ARGUMENTS};
use super::dwarf::{Declared, Function, Place};
use super::{Program, SymbolKind};
use crate::addr::VirtAddr;
use crate::expr::types::{Shape, Type, TypeId, Types};
use crate::x86::{self, Bitness, Register};

#[derive(Debug, Clone)]
pub(crate) struct Signature {
    pub parameters: Vec<Parameter>,
    /// `None` for void.
    pub result: Option<(TypeId, Home)>,
}

#[derive(Debug, Clone)]
pub(crate) struct Parameter {
    pub name: String,
    pub ty: TypeId,
    pub home: Home,
}

/// Where a value is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Home {
    /// The low bits of a 64-bit general register or of an XMM register.
    Register(Register),
    /// This far above the stack pointer at entry.
    Stack(u64),
    /// The register points at it.
    Indirect(Register),
    Constant(u64),
    Unavailable,
}

/// What compilers add to the name of a copy that takes other arguments than its source says.
const CLONE_MARKS: [&str; 6] = [".isra", ".constprop", ".part", ".argprom", ".argelim", ".specialized"];

impl Program {
    /// The signature of the function that starts at `entry`, if DWARF or BTF has it.
    pub fn signature(&self, entry: VirtAddr) -> Option<Signature> {
        let described = self.files.iter().enumerate().find_map(|(index, file)| {
            let addr = file.unshifted(entry)?;
            file.dwarf()?.function(addr, index)
        });
        let function = described.or_else(|| self.function_by_name(entry))?;
        let is_clone =
            self.table.at(entry).any(|symbol| CLONE_MARKS.iter().any(|mark| symbol.raw_name().contains(mark)));
        let is_conventional = function.is_conventional && !is_clone;
        let (expected, result) = self.conventional_homes(&function, self.bitness);
        // Unoptimised code moves its arguments to the places that DWARF names only after it is entered.
        let is_settled = is_clone || !self.saves_frame_pointer(entry);
        let stated: Vec<_> =
            function.parameters.iter().map(|declared| self.stated_home(declared, is_settled)).collect();
        let mut evidence = function.parameters.iter().zip(&stated).zip(&expected);
        let is_contradicted =
            evidence.any(|((declared, stated), expected)| self.contradicts(declared, *stated, *expected));
        let is_trusted = is_conventional && !is_contradicted && !self.may_be_rearranged(&function, entry);
        let is_widened = |ty: Type| function.is_old_style && matches!(ty.shape, Shape::Float) && ty.size == 4;
        let parameters = function.parameters.iter().zip(stated).zip(expected).map(|((declared, stated), expected)| {
            let home = stated.or(is_trusted.then_some(expected)).filter(|_| !is_widened(self.describe(declared.ty)));
            Parameter { name: declared.name.clone(), ty: declared.ty, home: home.unwrap_or(Home::Unavailable) }
        });
        // Every convention returns a scalar in the same place.
        let is_scalar = |ty| !matches!(self.describe(ty).shape, Shape::Record(_));
        let is_sure = |ty| is_conventional && (!is_contradicted || is_scalar(ty));
        let result = function.result.map(|ty| (ty, if is_sure(ty) { result } else { Home::Unavailable }));
        Some(Signature { parameters: parameters.collect(), result })
    }

    /// BTF knows functions by name alone, so it has nothing for a clone, and cannot tell namesakes apart.
    fn function_by_name(&self, entry: VirtAddr) -> Option<Function> {
        let btf = self.btf()?;
        let is_alone =
            |name| self.named(name).iter().all(|other| other.addr == entry || other.kind == SymbolKind::Data);
        let names =
            self.table.at(entry).filter(|symbol| symbol.kind == SymbolKind::Function).map(|symbol| symbol.raw_name());
        names.filter(|name| !name.contains('.') && is_alone(name)).find_map(|name| btf.function(name))
    }

    fn saves_frame_pointer(&self, entry: VirtAddr) -> bool {
        let mut start = x86::sweep(self.code(entry), entry, self.bitness).take(2);
        start.any(|found| found.mnemonic() == Mnemonic::Push && found.op0_register().full_register() == Iced::RBP)
    }

    /// Optimisers give a function that only they can call a convention of their own, and may not say so.
    fn may_be_rearranged(&self, function: &Function, entry: VirtAddr) -> bool {
        let is_unoptimised = function.parameters.iter().all(|declared| {
            matches!(declared.place, Place::Call(_) | Place::Frame) && !declared.is_exact
                || self.describe(declared.ty).size == 0
        });
        let is_local = !self.table.at(entry).any(|symbol| symbol.is_global);
        !is_unoptimised && (function.is_rust || self.bitness == Bitness::Bits32 && is_local)
    }

    /// The home that DWARF gives, where that holds at the first instruction.
    fn stated_home(&self, declared: &Declared, is_settled: bool) -> Option<Home> {
        let size = self.describe(declared.ty).size;
        match declared.place {
            Place::Constant(value) if size <= 8 => Some(Home::Constant(value)),
            Place::Call(offset @ 0..) if self.bitness == Bitness::Bits32 => Some(Home::Stack(offset as u64 + 4)),
            _ if !declared.is_exact && !is_settled => None,
            Place::Register(number) if size <= self.bitness.word() as u64 => {
                self.argument_register(number).map(Home::Register)
            }
            Place::Behind(number) => self.argument_register(number).map(Home::Indirect),
            _ => None,
        }
    }

    /// The register that DWARF calls `number`, if an argument can arrive in it.
    fn argument_register(&self, number: u16) -> Option<Register> {
        const XMM0: usize = 17;
        let number = usize::from(number);
        let general = match self.bitness {
            Bitness::Bits64 if (XMM0..XMM0 + FLOAT_ARGUMENTS).contains(&number) => {
                return Some(Register::Xmm(number - XMM0));
            }
            Bitness::Bits64 => {
                [5, 4, 1, 2, 8, 9].iter().position(|found| *found == number).map(|index| INTEGER_ARGUMENTS[index])
            }
            _ => [Iced::RAX, Iced::RCX, Iced::RDX].get(number).copied(),
        };
        general.map(Register::General)
    }

    /// Whether DWARF shows that the function has another convention, as with `ms_abi` or `regparm`.
    fn contradicts(&self, declared: &Declared, stated: Option<Home>, expected: Home) -> bool {
        match (stated, declared.place, expected) {
            (Some(Home::Constant(_)), ..) | (.., Home::Unavailable) => false,
            (Some(stated), ..) => stated != expected,
            (None, Place::Call(offset @ 0..), _) => expected != Home::Stack(offset as u64 + self.bitness.word() as u64),
            // Only narrower and wider arguments are copied out of the caller's frame.
            (None, Place::Call(_), Home::Stack(_)) => {
                self.bitness == Bitness::Bits32 && self.describe(declared.ty).size == 4
            }
            _ => false,
        }
    }
}
