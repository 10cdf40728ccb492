//! The expression language of `capture`, `if` and `--where`.
//!
//! Text is parsed into a [`syntax::Node`], checked against a [`Scope`] into an [`Expr`], and evaluated in an [`Env`]. The
//! scope and the environment decide what names mean and where registers and memory come from.

mod binding;
mod check;
mod eval;
mod syntax;
#[cfg(test)]
mod tests;
pub(crate) mod types;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use binding::{Binding, Compiled, finish};
pub(crate) use check::{Scope, compile};
pub(crate) use eval::{Env, Space, read_string};
pub(crate) use syntax::{Binary, Unary};

use crate::value::Value;

/// The most bytes that one capture may take.
pub(crate) const MAX_CAPTURE: usize = 65_536;
/// Where `str(addr)` stops if it has met no NUL.
pub(crate) const DEFAULT_STRING: usize = 4096;

/// What is wrong with an expression, and where in its text.
#[derive(Debug)]
pub(crate) struct Mistake {
    pub message: String,
    pub span: Range<usize>,
}

/// The size in bits and the signedness of an integer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Int {
    pub bits: u32,
    pub signed: bool,
}

impl Int {
    /// The low bits of `word`, extended to 64 again.
    #[inline]
    pub fn narrow(self, word: u64) -> u64 {
        let unused = 64 - self.bits;
        if self.signed { ((word << unused) as i64 >> unused) as u64 } else { word << unused >> unused }
    }
}

/// A checked expression. `I` is whatever its scope resolves a name to.
#[derive(Debug, Clone)]
pub(crate) enum Expr<I> {
    Constant(Value),
    Input(I),
    Unary(Unary, Box<Self>),
    Binary(Binary, Box<[Self; 2]>),
    Choice(Box<[Self; 3]>),
    /// The low bits of an integer or vector.
    Cast(Int, Box<Self>),
    /// The low 32 or 64 bits, read as a floating-point number.
    Float(u32, Box<Self>),
    Enum(Arc<[(i64, String)]>, Box<Self>),
    /// An unsigned integer of this many bytes, at an address.
    Load(usize, Box<Self>),
    /// Address and length.
    Bytes(Space, Box<[Self; 2]>),
    /// Address and greatest length.
    String(Box<[Self; 2]>),
}

impl<I> Expr<I> {
    pub fn number(number: u64) -> Self {
        Self::Constant(Value::Unsigned(number))
    }

    pub fn binary(self, operator: Binary, right: Self) -> Self {
        Self::Binary(operator, Box::new([self, right]))
    }

    pub fn plus(self, offset: u64) -> Self {
        self.binary(Binary::Add, Self::number(offset))
    }
}
