//! Where the calling conventions put arguments and results: System V for 64-bit code, cdecl for 32-bit code.

use iced_x86::Register as Iced;

use crate::expr::types::{Shape, TypeId, Types};
use crate::symbols::dwarf::{Function, Passing};
use crate::symbols::{Home, Program};
use crate::x86::{Bitness, Register};

pub(super) const INTEGER_ARGUMENTS: [Iced; 6] = [Iced::RDI, Iced::RSI, Iced::RDX, Iced::RCX, Iced::R8, Iced::R9];
pub(super) const FLOAT_ARGUMENTS: usize = 8;
/// How many members, however nested, one type is followed through.
const MAX_PARTS: usize = 1024;

/// Which kind of register eight bytes of a value need. Where both meet, the greater wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Bank {
    Float,
    Integer,
}

enum Class {
    /// One register for each entry, if so many are free.
    Registers(Vec<Bank>),
    Memory,
    /// The caller passes the address of a copy.
    Reference,
    Unknown,
}

fn general(register: Iced) -> Home {
    Home::Register(Register::General(register))
}

impl Program {
    /// The homes of the parameters, and of the result, if `function` follows the convention.
    pub(super) fn conventional_homes(&self, function: &Function, bitness: Bitness) -> (Vec<Home>, Home) {
        let (mut homes, result) = match bitness {
            Bitness::Bits64 => self.system_v(function),
            Bitness::Bits32 => self.cdecl(function),
            Bitness::Bits16 => (Vec::new(), Home::Unavailable),
        };
        homes.resize(function.parameters.len(), Home::Unavailable);
        (homes, result)
    }

    /// Stops at the first parameter that is in doubt, since the places of the rest depend on it.
    fn system_v(&self, function: &Function) -> (Vec<Home>, Home) {
        let (mut integers, mut floats, mut stack) = (0, 0, Some(8u64));
        let result = match function.result.map(|ty| (self.class(ty, function.is_rust), self.describe(ty))) {
            None => Home::Unavailable,
            Some((Class::Registers(banks), _)) => match banks[..] {
                [Bank::Integer] => general(Iced::RAX),
                [Bank::Float] => Home::Register(Register::Xmm(0)),
                _ => Home::Unavailable,
            },
            Some((Class::Memory | Class::Reference, _)) => {
                integers = 1;
                Home::Indirect(Register::General(Iced::RAX))
            }
            Some((Class::Unknown, ty)) if function.is_rust && ty.size > 32 => {
                integers = 1;
                Home::Unavailable
            }
            Some((Class::Unknown, ty)) if function.is_rust && ty.size <= 8 => Home::Unavailable,
            Some((Class::Unknown, ty)) if matches!(ty.shape, Shape::Opaque) && (1..=16).contains(&ty.size) => {
                Home::Unavailable
            }
            Some((Class::Unknown, _)) => return (Vec::new(), Home::Unavailable),
        };
        let homes = function.parameters.iter().map_while(|parameter| {
            let (class, ty) = (self.class(parameter.ty, function.is_rust), self.describe(parameter.ty));
            let is_reference = matches!(class, Class::Reference);
            let banks = match class {
                Class::Registers(banks) => Some(banks),
                Class::Reference => Some(vec![Bank::Integer]),
                Class::Memory => None,
                Class::Unknown => return None,
            };
            let needs = |bank| banks.iter().flatten().filter(|needed| **needed == bank).count();
            let after = (integers + needs(Bank::Integer), floats + needs(Bank::Float));
            let home =
                match banks.as_deref().filter(|_| after.0 <= INTEGER_ARGUMENTS.len() && after.1 <= FLOAT_ARGUMENTS) {
                    Some(banks) => {
                        let (integer, float) = (integers, floats);
                        (integers, floats) = after;
                        match banks {
                            [Bank::Integer] if is_reference => {
                                Home::Indirect(Register::General(INTEGER_ARGUMENTS[integer]))
                            }
                            [Bank::Integer] if ty.size <= 8 => general(INTEGER_ARGUMENTS[integer]),
                            [Bank::Float] if ty.size <= 8 => Home::Register(Register::Xmm(float)),
                            _ => Home::Unavailable,
                        }
                    }
                    // Rust may split a pair between the last register and the stack.
                    None if function.is_rust && ty.size > 8 => return None,
                    None => {
                        let size = if is_reference { 8 } else { ty.size };
                        let start = stack.filter(|_| {
                            is_reference || self.parts(parameter.ty).is_some_and(|parts| !parts.may_be_overaligned)
                        });
                        stack = start.and_then(|start| start.checked_add(size.checked_next_multiple_of(8)?));
                        start.filter(|_| !is_reference).map_or(Home::Unavailable, Home::Stack)
                    }
                };
            Some(home)
        });
        (homes.collect(), result)
    }

    fn cdecl(&self, function: &Function) -> (Vec<Home>, Home) {
        let mut stack = 4u64;
        let result = match function.result.map(|ty| self.describe(ty)).map(|ty| (ty.shape, ty.size)) {
            Some((Shape::Record(_), _)) if !function.is_rust => {
                stack += 4;
                Home::Indirect(Register::General(Iced::RAX))
            }
            Some((Shape::Record(_) | Shape::Array(_) | Shape::Opaque, _)) => return (Vec::new(), Home::Unavailable),
            // Floats come back on the x87 stack, and wide integers in two registers.
            None | Some((Shape::Float, _) | (_, 5..)) => Home::Unavailable,
            Some(_) => general(Iced::RAX),
        };
        let homes = function.parameters.iter().map_while(|parameter| {
            let (ty, start) = (self.describe(parameter.ty), stack);
            let is_plain = match ty.shape {
                Shape::Record(ref members) if function.is_rust || members.is_empty() => false,
                Shape::Float => !function.is_old_style,
                _ => self
                    .parts(parameter.ty)
                    .is_some_and(|parts| parts.passing == Passing::Copied && !parts.may_be_overaligned),
            };
            stack = start.checked_add(ty.size.checked_next_multiple_of(4)?)?;
            is_plain.then_some(Home::Stack(start))
        });
        (homes.collect(), result)
    }

    fn class(&self, id: TypeId, is_rust: bool) -> Class {
        let ty = self.describe(id);
        if is_rust && matches!(ty.shape, Shape::Record(_) | Shape::Array(_) | Shape::Opaque) {
            // Rust makes no promise about the rest.
            return match ty.size {
                0 => Class::Registers(Vec::new()),
                16 if self.name(id).starts_with(['&', '*']) => Class::Registers(vec![Bank::Integer; 2]),
                _ => Class::Unknown,
            };
        }
        let Some(parts) = self.parts(id) else { return Class::Unknown };
        match parts.passing {
            Passing::ByReference => Class::Reference,
            Passing::Unknown => Class::Unknown,
            // A lone vector may fill a ymm or zmm register.
            Passing::Copied if parts.has_opaque && ty.size <= 64 && (ty.size <= 16 || ty.size.is_power_of_two()) => {
                Class::Unknown
            }
            Passing::Copied if ty.size > 16 || parts.is_packed => Class::Memory,
            Passing::Copied => Class::Registers(parts.banks.into_iter().flatten().collect()),
        }
    }

    /// Takes a type apart down to its scalars, unless it has too many.
    fn parts(&self, id: TypeId) -> Option<Parts> {
        let mut parts = Parts {
            banks: [None; 2],
            passing: Passing::Copied,
            is_packed: false,
            has_opaque: false,
            may_be_overaligned: false,
        };
        let mut pending = vec![(id, 0u64, None)];
        for _ in 0..MAX_PARTS {
            let Some((id, bit, bits)) = pending.pop() else { return Some(parts) };
            let ty = self.describe(id);
            parts.may_be_overaligned |= self.is_overaligned(id);
            match ty.shape {
                Shape::Record(members) => {
                    parts.passing = parts.passing.max(self.passing(id));
                    pending.extend(
                        members.iter().map(|member| (member.ty, bit.wrapping_add(member.bit_offset), member.bits)),
                    );
                }
                Shape::Array(element) => {
                    let stride = self.describe(element).size.max(1);
                    let offsets = (0..ty.size.min(16)).step_by(stride as usize);
                    pending.extend(offsets.map(|offset| (element, bit.wrapping_add(offset * 8), None)));
                }
                Shape::Opaque if ty.size == 0 => parts.passing = parts.passing.max(Passing::Unknown),
                Shape::Opaque => (parts.has_opaque, parts.may_be_overaligned) = (true, true),
                scalar => {
                    let bank = if matches!(scalar, Shape::Float) { Bank::Float } else { Bank::Integer };
                    parts.is_packed |= bits.is_none() && !(bit / 8).is_multiple_of(ty.size);
                    if let Some(slot) = parts.banks.get_mut((bit / 64) as usize) {
                        *slot = (*slot).max(Some(bank));
                    }
                }
            }
        }
        None
    }
}

/// What a type is made of.
struct Parts {
    /// For its first 16 bytes.
    banks: [Option<Bank>; 2],
    passing: Passing,
    is_packed: bool,
    /// It holds a vector, a `long double` or the like.
    has_opaque: bool,
    may_be_overaligned: bool,
}
