//! A captured value.

use std::fmt::{self, Display};

use bincode::{Decode, Encode};

use crate::text;

/// What an expression gave.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
#[non_exhaustive]
pub enum Value {
    /// A register, pointer or unsigned integer.
    Unsigned(u64),
    /// A signed integer.
    Signed(i64),
    /// An XMM register, or the bits of a 128-bit integer.
    Vector(u128),
    /// A `float` or `double`.
    Float(f64),
    /// Raw memory.
    Bytes(Vec<u8>),
    /// A string. A byte that is not UTF-8 stands as `\xNN`, and a backslash that would read as such as `\x5c`.
    Text(String),
    /// An enumerator's number and name; or the place of a Rust variant among its enum's, and its text, as `Some(4)`.
    Enum(i64, String),
    /// The value could not be had.
    Fault(Fault),
}

/// Why a value could not be had.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct Fault {
    /// What went wrong.
    pub kind: FaultKind,
    /// The first address that could not be read: physical for `phys(..)`, else virtual.
    pub addr: Option<u64>,
}

/// The kinds of [`Fault`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub enum FaultKind {
    /// The guest's page tables do not map the address.
    NotMapped,
    /// The address is not canonical.
    NonCanonical,
    /// The address leads to a device or to nothing, and reading a device could change the guest.
    NotRam,
    /// An integer was divided by zero.
    DivisionByZero,
    /// A length was past the limit for one capture.
    TooLong,
    /// The value is not there: optimised out, or not in this record.
    Unavailable,
}

impl FaultKind {
    pub(crate) fn at(self, addr: u64) -> Fault {
        Fault { kind: self, addr: Some(addr) }
    }
}

impl From<FaultKind> for Fault {
    fn from(kind: FaultKind) -> Self {
        Self { kind, addr: None }
    }
}

impl Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotMapped => "not mapped",
            Self::NonCanonical => "not canonical",
            Self::NotRam => "not RAM",
            Self::DivisionByZero => "division by zero",
            Self::TooLong => "too long",
            Self::Unavailable => "unavailable",
        })
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.addr {
            Some(addr) => write!(f, "{}: {addr:#x}", self.kind),
            None => self.kind.fmt(f),
        }
    }
}

impl std::error::Error for Fault {}

impl Value {
    pub(crate) fn unavailable() -> Self {
        Self::Fault(FaultKind::Unavailable.into())
    }

    /// The bits of an integer or enumerator.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::Unsigned(number) => Some(number),
            Self::Signed(number) | Self::Enum(number, _) => Some(number as u64),
            _ => None,
        }
    }

    /// The value as bytes: numbers little-endian at full width, and nothing for a fault.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Unsigned(number) => number.to_le_bytes().into(),
            Self::Signed(number) | Self::Enum(number, _) => number.to_le_bytes().into(),
            Self::Vector(bits) => bits.to_le_bytes().into(),
            Self::Float(number) => number.to_le_bytes().into(),
            Self::Bytes(bytes) => bytes.clone(),
            Self::Text(text) => text.clone().into(),
            Self::Fault(_) => Vec::new(),
        }
    }

    /// Going through text keeps 0.1f at 0.1, where widening would show 0.10000000149.
    pub(crate) fn of_f32(number: f32) -> Self {
        Self::Float(number.to_string().parse().unwrap_or(f64::NAN))
    }

    /// How many bytes of text or memory it holds.
    pub(crate) fn payload_size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Text(text) | Self::Enum(_, text) => text.len(),
            _ => 0,
        }
    }

    /// The type to report where debug information names none.
    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Unsigned(_) => "u64",
            Self::Signed(_) | Self::Enum(..) => "i64",
            Self::Vector(_) => "u128",
            Self::Float(_) => "f64",
            Self::Bytes(_) => "bytes",
            Self::Text(_) => "str",
            Self::Fault(_) => "fault",
        }
    }

    /// The value for a terminal, with strings in quotes.
    pub(crate) fn quoted(&self) -> String {
        match self {
            Self::Text(text) => format!("{text:?}"),
            other => text::printable(&other.to_string()).into(),
        }
    }
}

/// The text that JSON and CSV exports hold. It is not escaped for a terminal.
impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsigned(number) => write!(f, "{number:#x}"),
            Self::Signed(number) => write!(f, "{number}"),
            Self::Vector(bits) => write!(f, "{bits:#x}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Bytes(bytes) => f.write_str(&text::hex(bytes)),
            Self::Text(text) | Self::Enum(_, text) => f.write_str(text),
            Self::Fault(fault) => write!(f, "<{fault}>"),
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
value_from!(u64 => Unsigned, i64 => Signed, f64 => Float, Vec<u8> => Bytes, String => Text, &str => Text, Fault => Fault);
