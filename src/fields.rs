//! A captured struct, array or pointer, taken apart. The bytes are recorded as they are, and decoded when they are read.

use std::fmt::{self, Display};

use bincode::{Decode, Encode};

use crate::bytes::little_endian;
use crate::text;
use crate::value::{FaultKind, Value};

/// How deep the parts of a layout nest at most.
pub(crate) const MAX_DEPTH: usize = 24;

/// A captured value as its type in the guest's source describes it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Decoded {
    /// A number, an enumerator, the text in a `char` array, or bytes that have no parts.
    Value(Value),
    /// An address, and the function or global variable that it lies in, as `name` or `name+0x12`.
    Pointer(u64, Option<String>),
    /// Members by name, in the order of their offsets. A Rust enum has one: the variant that holds.
    Struct(Vec<(String, Decoded)>),
    /// Elements.
    Array(Vec<Decoded>),
}

impl Decoded {
    /// Visits each part that has no parts itself, with its path from `path`, as in `path.times[2]`.
    pub(crate) fn leaves(&self, path: &str, visit: &mut impl FnMut(&str, Value, Option<&str>)) {
        match self {
            Self::Value(value) => visit(path, value.clone(), None),
            Self::Pointer(addr, symbol) => visit(path, Value::Unsigned(*addr), symbol.as_deref()),
            Self::Struct(members) => members.iter().for_each(|(name, it)| it.leaves(&format!("{path}.{name}"), visit)),
            Self::Array(all) => (0..).zip(all).for_each(|(index, it)| it.leaves(&format!("{path}[{index}]"), visit)),
        }
    }

    pub(crate) fn has_parts(&self) -> bool {
        matches!(self, Self::Struct(_) | Self::Array(_))
    }
}

/// As tables show it, and safe for a terminal: `{pid=1, name="init", next=0x403058 <tasks+0x18>}`.
impl Display for Decoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |index| if index == 0 { "" } else { ", " };
        match self {
            Self::Value(value) => f.write_str(&value.quoted()),
            Self::Pointer(addr, None) => write!(f, "{addr:#x}"),
            Self::Pointer(addr, Some(symbol)) => write!(f, "{addr:#x} <{}>", text::printable(symbol)),
            Self::Struct(members) => {
                f.write_str("{")?;
                for (index, (name, member)) in members.iter().enumerate() {
                    write!(f, "{}{}={member}", comma(index), text::printable(name))?;
                }
                f.write_str("}")
            }
            Self::Array(elements) => {
                f.write_str("[")?;
                elements.iter().enumerate().try_for_each(|(index, it)| write!(f, "{}{it}", comma(index)))?;
                f.write_str("]")
            }
        }
    }
}

/// Where the parts of a type lie. This and the types within it are the file format: only append to them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct TypeLayout {
    /// The last is the whole.
    pub parts: Vec<Part>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct Part {
    /// In bytes. A whole that is an array of size 0 is as long as its value.
    pub size: u64,
    pub kind: Kind,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) enum Kind {
    Bytes,
    Integer {
        signed: bool,
    },
    Float,
    Pointer,
    Enum {
        signed: bool,
        names: Vec<(i64, String)>,
    },
    /// Up to a NUL.
    Text,
    /// Of the part with this index.
    Array(u32),
    Struct(Vec<(String, Slot)>),
    /// A Rust enum. The variant without a number holds when no other does.
    Variants {
        tag: Option<Slot>,
        all: Vec<(Option<u64>, String, Slot)>,
    },
}

/// A part in its place within another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct Slot {
    pub part: u32,
    pub bit_offset: u64,
    /// Set for a bit field.
    pub bits: Option<u32>,
}

impl Slot {
    fn within(self, outer: Self) -> Self {
        Self { bit_offset: outer.bit_offset.saturating_add(self.bit_offset), ..self }
    }

    fn element(part: u32, stride: u64, index: u64) -> Self {
        Self { part, bit_offset: index.saturating_mul(stride).saturating_mul(8), bits: None }
    }
}

impl TypeLayout {
    fn whole(&self) -> Slot {
        Slot::element((self.parts.len() as u32).wrapping_sub(1), 0, 0)
    }

    fn part(&self, index: u32) -> Option<&Part> {
        self.parts.get(index as usize)
    }

    /// Whether it is of a struct or an array.
    pub fn has_parts(&self) -> bool {
        self.parts.last().is_some_and(|whole| matches!(whole.kind, Kind::Struct(_) | Kind::Array(_)))
    }

    /// `None` for a fault, and for a layout that is damaged or out of all proportion to the value.
    pub fn decode(&self, value: &Value, symbol: &dyn Fn(u64) -> Option<String>) -> Option<Decoded> {
        let bytes = bytes_of(value)?;
        // The members of unions can multiply without end.
        let budget = 4096 + 32 * bytes.len();
        Decoder { layout: self, bytes: &bytes, symbol, budget }.decode(self.whole(), MAX_DEPTH)
    }

    /// Where the part lies that `path` leads to, such as `.times[2].low`.
    pub fn slot(&self, mut path: &str) -> Option<Slot> {
        let mut slot = self.whole();
        while !path.is_empty() {
            let end = path.get(1..)?.find(['.', '[']).map_or(path.len(), |end| end + 1);
            let (step, rest) = path.split_at(end);
            let Part { size, kind } = self.part(slot.part)?;
            let inner = match kind {
                Kind::Struct(members) => members.iter().find(|(name, _)| step.strip_prefix('.') == Some(name))?.1,
                Kind::Array(element) => {
                    let index = step.strip_prefix('[')?.strip_suffix(']')?.parse().ok()?;
                    let inner = Slot::element(*element, self.part(*element)?.size, index);
                    (*size == 0 || inner.bit_offset / 8 < *size).then_some(inner)?
                }
                _ => return None,
            };
            (slot, path) = (inner.within(slot), rest);
        }
        Some(slot)
    }

    /// The part of `value` at `slot`, or else the whole. A struct or an array stays bytes.
    pub fn select(&self, value: &Value, slot: Option<Slot>) -> Option<Value> {
        let decoder = Decoder { layout: self, bytes: &bytes_of(value)?, symbol: &|_| None, budget: 0 };
        decoder.value(slot.unwrap_or(self.whole()))
    }
}

/// A pointer is captured as a number, and so is a small struct in a register.
fn bytes_of(value: &Value) -> Option<Vec<u8>> {
    matches!(value, Value::Bytes(_) | Value::Unsigned(_)).then(|| value.to_bytes())
}

struct Decoder<'a> {
    layout: &'a TypeLayout,
    bytes: &'a [u8],
    symbol: &'a dyn Fn(u64) -> Option<String>,
    budget: usize,
}

impl<'a> Decoder<'a> {
    fn bytes(&self, slot: Slot, size: u64) -> Option<&'a [u8]> {
        self.bytes.get(usize::try_from(slot.bit_offset / 8).ok()?..)?.get(..usize::try_from(size).ok()?)
    }

    fn integer(&self, slot: Slot, signed: bool) -> Option<u64> {
        let size = self.layout.part(slot.part)?.size;
        let width = slot.bits.map_or(size.saturating_mul(8), u64::from);
        let (below, unused) = (slot.bit_offset % 8, 64u64.checked_sub(width).filter(|_| width > 0)?);
        let bytes = self.bytes(slot, (below + width).div_ceil(8))?;
        let bits = (bytes.iter().rev().fold(0u128, |bits, byte| bits << 8 | u128::from(*byte)) >> below) as u64;
        Some(if signed { ((bits << unused) as i64 >> unused) as u64 } else { bits << unused >> unused })
    }

    /// The index, the name and the data of the variant that holds.
    fn variant(&self, slot: Slot) -> Option<(usize, &'a str, Slot)> {
        let Kind::Variants { tag, all } = &self.layout.part(slot.part)?.kind else { return None };
        let stored = match tag {
            Some(tag) => Some((self.integer(tag.within(slot), false)?, self.layout.part(tag.part)?.size.min(8))),
            None => None,
        };
        let is_stored = |number: u64| {
            stored.is_some_and(|(bits, size)| little_endian(&number.to_le_bytes()[..size as usize]) == bits)
        };
        let index = all.iter().position(|(number, ..)| number.is_some_and(is_stored));
        let index = index.or_else(|| all.iter().position(|(number, ..)| number.is_none()))?;
        Some((index, &all[index].1, all[index].2.within(slot)))
    }

    fn value(&self, slot: Slot) -> Option<Value> {
        let Part { size, kind } = self.layout.part(slot.part)?;
        let bytes = || self.bytes(slot, *size);
        Some(match kind {
            Kind::Integer { .. } if *size == 16 && slot.bits.is_none() => {
                Value::Vector(u128::from_le_bytes(bytes()?.try_into().ok()?))
            }
            Kind::Integer { signed: true } => Value::Signed(self.integer(slot, true)? as i64),
            Kind::Integer { signed: false } | Kind::Pointer => Value::Unsigned(self.integer(slot, false)?),
            Kind::Float if *size == 4 => Value::of_f32(f32::from_bits(self.integer(slot, false)? as u32)),
            Kind::Float => Value::Float(f64::from_bits(self.integer(slot, false)?)),
            Kind::Enum { signed, names } => {
                let number = self.integer(slot, *signed)? as i64;
                let name = names.iter().find(|(known, _)| *known == number);
                name.map_or(Value::Signed(number), |(_, name)| Value::Enum(number, name.clone()))
            }
            // The text of a flexible array lies past its struct, and has not been captured.
            Kind::Text if *size > 0 => Value::Text(text::reversible(bytes()?.split(|byte| *byte == 0).next()?)),
            Kind::Variants { .. } => {
                self.variant(slot).map(|(index, name, _)| Value::Enum(index as i64, name.into()))?
            }
            Kind::Text => return None,
            _ => Value::Bytes(bytes()?.into()),
        })
    }

    /// Pays for a part that has so many `bytes` of text.
    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.budget.checked_sub(1 + bytes / 16).map(|left| self.budget = left)
    }

    fn member(&mut self, name: &str, slot: Slot, depth: usize) -> Option<(String, Decoded)> {
        self.spend(name.len())?;
        Some((name.into(), self.decode(slot, depth)?))
    }

    fn decode(&mut self, slot: Slot, depth: usize) -> Option<Decoded> {
        let (layout, is_whole, depth) = (self.layout, depth == MAX_DEPTH, depth.checked_sub(1)?);
        let Part { size, kind } = layout.part(slot.part)?;
        let (start, length) = (slot.bit_offset / 8, self.bytes.len() as u64);
        self.spend(0)?;
        Some(match kind {
            // One capture has only so many bytes.
            _ if *size > 0 && start >= length => Decoded::Value(Value::Fault(FaultKind::TooLong.into())),
            Kind::Struct(members) => {
                let members = members.iter().map(|(name, inner)| self.member(name, inner.within(slot), depth));
                Decoded::Struct(members.collect::<Option<_>>()?)
            }
            Kind::Array(element) => {
                let (stride, size) = (layout.part(*element)?.size, if is_whole && *size == 0 { length } else { *size });
                let count = size.min(length.saturating_sub(start).saturating_add(stride)).checked_div(stride);
                let slots = (0..count.unwrap_or(0)).map(|index| Slot::element(*element, stride, index).within(slot));
                Decoded::Array(slots.map(|slot| self.decode(slot, depth)).collect::<Option<_>>()?)
            }
            Kind::Variants { .. }
                if let Some((_, name, data)) = self.variant(slot)
                    && !matches!(&layout.part(data.part)?.kind, Kind::Struct(members) if members.is_empty()) =>
            {
                Decoded::Struct(vec![self.member(name, data, depth)?])
            }
            Kind::Pointer if let Some(addr) = self.integer(slot, false) => {
                let symbol = (self.symbol)(addr);
                self.spend(symbol.as_ref().map_or(0, String::len))?;
                Decoded::Pointer(addr, symbol)
            }
            _ => {
                let value = self.value(slot).unwrap_or(Value::unavailable());
                self.spend(value.payload_size())?;
                Decoded::Value(value)
            }
        })
    }
}
