//! Where each calling convention puts a function's arguments and its result.

use iced_x86::Register as Iced;

use super::home::{behind, general, on_stack, register};
use crate::expr::types::{self, Scalar, Shape, TypeId, Types, Wide};
use crate::expr::{Expr, Piece, Storage};
use crate::symbols::dwarf::{Compiler, Convention, Function, Passing};
use crate::symbols::{Operand, Program};
use crate::x86::{Bitness, Register};

pub(crate) const SYSTEM_V_ARGUMENTS: [Iced; 6] = [Iced::RDI, Iced::RSI, Iced::RDX, Iced::RCX, Iced::R8, Iced::R9];
pub(crate) const MICROSOFT_ARGUMENTS: [Iced; 4] = [Iced::RCX, Iced::RDX, Iced::R8, Iced::R9];
const REGPARM_ARGUMENTS: [Iced; 3] = [Iced::RAX, Iced::RDX, Iced::RCX];
const FASTCALL_ARGUMENTS: [Iced; 2] = [Iced::RCX, Iced::RDX];
pub(super) const RESULTS: [Iced; 2] = [Iced::RAX, Iced::RDX];
pub(super) const FLOAT_ARGUMENTS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Abi {
    SystemV,
    Microsoft,
    /// cdecl and stdcall, with so many registers as `regparm` gives them.
    Regparm(usize),
    /// fastcall with two registers, and thiscall with one.
    Fastcall(usize),
    /// cdecl under `-freg-struct-return`.
    StructsInRegisters,
}

/// A convention's answer for one function. `None` stands for what is in doubt.
#[derive(Default)]
pub(super) struct Placement {
    /// As far as they are known, since each depends on those before it.
    pub parameters: Vec<Storage<Operand>>,
    pub result: Option<Storage<Operand>>,
    /// Where the caller passes the address for the result.
    pub result_pointer: Option<Register>,
}

/// What a convention wants to know of a type.
pub(super) struct Layout {
    pub size: u64,
    pub shape: Shape,
    /// Of an array, only those near the start.
    pub scalars: Vec<Scalar>,
    pub has_array: bool,
    alignment: u64,
    is_packed: bool,
    passing: Passing,
}

/// Which kind of register eight bytes of a value need. Where both meet, the greater wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RegisterClass {
    Vector,
    General,
}

/// Some bytes of a value that travel in one register.
type Part = (RegisterClass, std::ops::Range<u64>);

/// The registers that are still free.
pub(super) struct FreeRegisters {
    pub general: &'static [Iced],
    pub vectors: std::ops::Range<usize>,
}

impl FreeRegisters {
    /// A register for each of `parts`, if there are enough for all.
    pub fn take(&mut self, parts: &[Part]) -> Option<Storage<Operand>> {
        let (mut general, mut vectors) = (self.general.iter(), self.vectors.clone());
        let mut next = |class| match class {
            RegisterClass::General => general.next().copied().map(Register::General),
            RegisterClass::Vector => vectors.next().map(Register::Xmm),
        };
        let pieces =
            parts.iter().map(|(class, bytes)| Some(Piece { bytes: bytes.clone(), storage: register(next(*class)?) }));
        let mut pieces = pieces.collect::<Option<Vec<_>>>()?;
        (self.general, self.vectors) = (general.as_slice(), vectors);
        let is_whole = matches!(&pieces[..], [only] if only.bytes.start == 0);
        Some(if is_whole { pieces.remove(0).storage } else { Storage::Pieces(pieces) })
    }
}

/// `size` bytes in general registers of `word` bytes each.
pub(super) fn words(size: u64, word: u64) -> Vec<Part> {
    (0..size).step_by(word as usize).map(|start| (RegisterClass::General, start..size.min(start + word))).collect()
}

impl Abi {
    /// Those that a function may follow, the usual one first.
    pub fn candidates(stated: Convention, bitness: Bitness, is_microsoft_usual: bool) -> &'static [Self] {
        use Abi::*;
        match (bitness, stated) {
            (Bitness::Bits16, _) => &[],
            (Bitness::Bits32, _) => {
                &[Regparm(0), Regparm(1), Regparm(2), Regparm(3), Fastcall(1), Fastcall(2), StructsInRegisters]
            }
            (_, Convention::Native) if is_microsoft_usual => &[Microsoft],
            (_, Convention::Unstated) if is_microsoft_usual => &[Microsoft, SystemV],
            (_, Convention::SystemV | Convention::Native | Convention::Other) => &[SystemV],
            (_, Convention::Microsoft) => &[Microsoft],
            (_, Convention::Unstated) => &[SystemV, Microsoft],
        }
    }

    /// The general registers that it passes arguments in.
    pub fn registers(self) -> &'static [Iced] {
        match self {
            Self::SystemV => &SYSTEM_V_ARGUMENTS,
            Self::Microsoft => &MICROSOFT_ARGUMENTS,
            Self::Regparm(count) => &REGPARM_ARGUMENTS[..count],
            Self::Fastcall(count) => &FASTCALL_ARGUMENTS[..count],
            Self::StructsInRegisters => &[],
        }
    }

    pub fn place(self, program: &Program, function: &Function) -> Placement {
        let layout = |ty| {
            let layout = program.layout(ty).filter(|layout| layout.passing != Passing::Unknown)?;
            (!layout.has(|shape| matches!(shape, Shape::Opaque))).then_some(layout)
        };
        let widened = |layout: Layout| match layout.shape {
            Shape::Float if function.is_old_style => Layout { size: 8, ..layout },
            _ => layout,
        };
        let parameters = function.parameters.iter().map_while(|parameter| layout(parameter.ty).map(widened));
        let Some(result) = function.result.map_or(Some(None), |ty| layout(ty).map(Some)) else {
            return Placement::default();
        };
        let placement = match self {
            Self::SystemV => system_v(parameters, result, function.compiler),
            Self::Microsoft => microsoft(parameters, result, function.compiler),
            _ => self.i386(parameters, result),
        };
        placement.unwrap_or_default()
    }

    fn i386(self, parameters: impl Iterator<Item = Layout>, result: Option<Layout>) -> Option<Placement> {
        let mut free = FreeRegisters { general: self.registers(), vectors: 0..0 };
        let (mut stack, mut placement) = (4u64, Placement::default());
        let mut place = |size: u64, is_float: bool, is_scalar: bool| {
            let fits = !is_float && size <= 12 && (matches!(self, Self::Regparm(_)) || is_scalar && size <= 4);
            fits.then(|| free.take(&words(size, 4))).flatten().or_else(|| {
                // What does not fit still uses the registers up.
                free.general =
                    free.general.get(if is_float { 0 } else { size.div_ceil(4) as usize }..).unwrap_or_default();
                let start = stack;
                stack = stack.checked_add(size.checked_next_multiple_of(4)?)?;
                Some(on_stack(start))
            })
        };
        match result {
            Some(Layout { shape: Shape::Wide(Wide::Vector | Wide::Complex), .. }) => return None,
            Some(it) if it.is_record() && !(self == Self::StructsInRegisters && matches!(it.size, 1 | 2 | 4 | 8)) => {
                if let Storage::Bits(Expr::Input(Operand::Register(pointer))) = place(4, false, true)? {
                    placement.result_pointer = Some(pointer);
                }
                placement.result = Some(behind(general(Iced::RAX), 4));
            }
            Some(Layout { shape: Shape::Float, size, .. }) => placement.result = Some(register(Register::X87(size))),
            Some(it) if it.is_float() => placement.result = Some(Storage::UNAVAILABLE),
            Some(it) => {
                placement.result = FreeRegisters { general: &RESULTS, vectors: 0..0 }.take(&words(it.size.min(16), 4))
            }
            None => {}
        }
        let homes = parameters.map_while(|it| match it.passing {
            Passing::ByReference => Some(behind(place(4, false, true)?, 4)),
            _ if it.scalars.is_empty() || it.has(|shape| matches!(shape, Shape::Wide(Wide::Vector))) => None,
            _ => place(it.size, it.is_float(), !it.is_record()),
        });
        Some(Placement { parameters: homes.collect(), ..placement })
    }
}

fn system_v(parameters: impl Iterator<Item = Layout>, result: Option<Layout>, compiler: Compiler) -> Option<Placement> {
    let (mut free, mut stack) = (FreeRegisters { general: &SYSTEM_V_ARGUMENTS, vectors: 0..FLOAT_ARGUMENTS }, 0u64);
    let mut placement = Placement::default();
    match result.map(|result| result.class()) {
        None => {}
        Some(Class::Unknown) => return None,
        Some(Class::X87) => placement.result = Some(Storage::UNAVAILABLE),
        Some(Class::Registers(parts)) => {
            placement.result = FreeRegisters { general: &RESULTS, vectors: 0..2 }.take(&parts)
        }
        Some(Class::Memory | Class::Reference) => {
            free.general = &free.general[1..];
            placement.result_pointer = Some(Register::General(Iced::RDI));
            placement.result = Some(behind(general(Iced::RAX), 8));
        }
    }
    let homes = parameters.map_while(|it| {
        let mut push = |size: u64, alignment: u64| {
            let start = stack.checked_next_multiple_of(alignment.max(8))?;
            stack = start.checked_add(size)?;
            Some(on_stack(start.checked_add(8)?))
        };
        match it.class() {
            Class::Unknown => None,
            Class::Reference => Some(behind(free.take(&words(8, 8)).or_else(|| push(8, 8))?, 8)),
            // Before version 18, LLVM splits and aligns these in a way of its own.
            Class::Registers(parts) if compiler != Compiler::Gcc && matches!(it.shape, Shape::Wide(Wide::Int)) => {
                free.take(&parts)
            }
            Class::Registers(parts) => free.take(&parts).or_else(|| push(it.size, it.alignment)),
            Class::Memory | Class::X87 => push(it.size, it.alignment),
        }
    });
    Some(Placement { parameters: homes.collect(), ..placement })
}

fn microsoft(
    parameters: impl Iterator<Item = Layout>,
    result: Option<Layout>,
    compiler: Compiler,
) -> Option<Placement> {
    // Compilers differ on the rest.
    let is_settled = |it: &Layout| it.passing == Passing::Copied && !it.scalars.is_empty();
    let is_small = |it: &Layout| matches!(it.size, 1 | 2 | 4 | 8);
    let (mut placement, rax) = (Placement::default(), general(Iced::RAX));
    placement.result = match result {
        None => None,
        Some(it) if !is_settled(&it) => return None,
        Some(Layout { shape: Shape::Wide(Wide::X87), .. }) if compiler != Compiler::Gcc => return None,
        Some(
            Layout { shape: Shape::Float, .. } | Layout { shape: Shape::Wide(Wide::Int | Wide::Vector), size: 16, .. },
        ) => Some(register(Register::Xmm(0))),
        Some(it) if is_small(&it) => Some(rax),
        Some(_) => {
            placement.result_pointer = Some(Register::General(Iced::RCX));
            Some(behind(rax, 8))
        }
    };
    let slots = usize::from(placement.result_pointer.is_some())..;
    let homes = parameters.take_while(is_settled).zip(slots).map(|(it, slot)| {
        let home = match MICROSOFT_ARGUMENTS.get(slot) {
            Some(_) if matches!(it.shape, Shape::Float) => register(Register::Xmm(slot)),
            Some(name) => general(*name),
            None => on_stack(8 + 8 * slot as u64),
        };
        if is_small(&it) { home } else { behind(home, 8) }
    });
    Some(Placement { parameters: homes.collect(), ..placement })
}

/// How System V passes a type.
enum Class {
    /// A register for each part, if so many are free.
    Registers(Vec<Part>),
    Memory,
    /// In memory as an argument, and on the x87 stack as a result.
    X87,
    /// The caller passes the address of a copy.
    Reference,
    Unknown,
}

impl Layout {
    fn has(&self, is_wanted: impl Fn(&Shape) -> bool) -> bool {
        self.scalars.iter().any(|scalar| is_wanted(&scalar.ty.shape))
    }

    fn is_record(&self) -> bool {
        matches!(self.shape, Shape::Record(_))
    }

    /// A float, or a struct of nothing else.
    fn is_float(&self) -> bool {
        matches!(&self.scalars[..], [only] if matches!(only.ty.shape, Shape::Float | Shape::Wide(Wide::X87 | Wide::Complex)))
    }

    fn class(&self) -> Class {
        let only = if let [only] = &self.scalars[..] { Some(&only.ty) } else { None };
        match only.map(|ty| (&ty.shape, ty.size)) {
            _ if self.passing == Passing::ByReference => return Class::Reference,
            Some((Shape::Wide(Wide::Vector), 16)) if self.size == 16 => {
                return Class::Registers(vec![(RegisterClass::Vector, 0..16)]);
            }
            // Whether it fills a ymm or zmm register depends on the compiler's options.
            Some((Shape::Wide(Wide::Vector), ..8 | 17..)) => return Class::Unknown,
            Some((Shape::Wide(Wide::X87), _)) if self.size == 16 => return Class::X87,
            Some((Shape::Wide(Wide::Complex), 32)) if !self.is_record() => return Class::X87,
            _ if self.size > 16 || self.is_packed || self.has(|shape| matches!(shape, Shape::Wide(Wide::X87))) => {
                return Class::Memory;
            }
            _ if self.scalars.iter().any(|it| matches!(it.ty.shape, Shape::Wide(Wide::Vector)) && it.ty.size != 8) => {
                return Class::Unknown;
            }
            _ => {}
        }
        let classify = |(_, bytes): Part| {
            let within =
                self.scalars.iter().filter(|scalar| scalar.bytes.start < bytes.end && bytes.start < scalar.bytes.end);
            Some((within.map(|scalar| RegisterClass::of(&scalar.ty.shape)).max()?, bytes))
        };
        Class::Registers(words(self.size, 8).into_iter().filter_map(classify).collect())
    }
}

impl RegisterClass {
    pub fn of(scalar: &Shape) -> Self {
        match scalar {
            Shape::Float | Shape::Wide(Wide::Vector | Wide::Complex) => Self::Vector,
            _ => Self::General,
        }
    }
}

impl Program {
    /// `None` for a type with too many parts.
    pub(super) fn layout(&self, id: TypeId) -> Option<Layout> {
        /// No convention passes more in registers.
        const LOOKED_AT: u64 = 64;
        let (mut passing, mut stated_alignment, mut has_array) = (Passing::Copied, 1, false);
        let scalars = types::scalars(self, id, LOOKED_AT, |id, ty| {
            let stated = self.dwarf_of(id).and_then(|dwarf| dwarf.stated_alignment(id));
            stated_alignment = stated.unwrap_or(1).max(stated_alignment);
            has_array |= matches!(ty.shape, Shape::Array(_));
            if matches!(ty.shape, Shape::Record(_)) {
                passing = passing.max(self.passing(id));
            }
        })?;
        let natural = |scalar: &Scalar| {
            (scalar.ty.size >> u8::from(matches!(scalar.ty.shape, Shape::Wide(Wide::Complex)))).max(1)
        };
        let is_packed =
            scalars.iter().any(|scalar| !scalar.is_bit_field && !scalar.bytes.start.is_multiple_of(natural(scalar)));
        let alignment = scalars.iter().filter(|_| !is_packed).map(natural).fold(stated_alignment, u64::max);
        let types::Type { size, shape } = self.describe(id);
        Some(Layout { size, shape, scalars, has_array, alignment, is_packed, passing })
    }
}
