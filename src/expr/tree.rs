//! A checked expression, and its operators.

use std::slice;
use std::sync::Arc;

use crate::value::Value;

/// The most bytes that one capture may take.
pub(crate) const MAX_CAPTURE: usize = 65_536;
/// Where `str(addr)` stops if it has met no NUL.
pub(crate) const DEFAULT_STRING: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unary {
    Negate,
    Not,
    Complement,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Binary {
    Or,
    And,
    BitOr,
    BitXor,
    BitAnd,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        matches!(
            self,
            Self::Equal | Self::NotEqual | Self::Less | Self::LessOrEqual | Self::Greater | Self::GreaterOrEqual
        )
    }
}

/// Which kind of address a read takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Virtual,
    Physical,
}

/// The size in bits and the signedness of an integer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Int {
    pub bits: u32,
    pub signed: bool,
}

impl Int {
    /// Of `size` bytes, from 1 to 8.
    pub fn unsigned(size: u64) -> Self {
        Self { bits: size as u32 * 8, signed: false }
    }

    /// The low bits of `word`, extended to 64 again.
    #[inline]
    pub fn narrow(self, word: u64) -> u64 {
        let unused = 64 - self.bits;
        if self.signed { ((word << unused) as i64 >> unused) as u64 } else { word << unused >> unused }
    }
}

/// A checked expression. `I` is whatever its scope resolves a name to.
#[derive(Debug, Clone, PartialEq)]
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
    /// Bytes made of integers, each cut to its length.
    Join(Arc<[usize]>, Vec<Self>),
    /// Bytes, read as a 128-bit integer.
    Wide(Box<Self>),
    /// Bytes, read as text. A NUL does not end it.
    Text(Box<Self>),
    /// A variant of a Rust enum: its number, its name and its fields.
    Variant(i64, Arc<str>, Vec<Self>),
}

impl<I> Expr<I> {
    pub fn number(number: u64) -> Self {
        Self::Constant(Value::Unsigned(number))
    }

    pub fn binary(self, operator: Binary, right: Self) -> Self {
        Self::Binary(operator, Box::new([self, right]))
    }

    /// `then` if this holds, else `otherwise`.
    pub fn choose(self, then: Self, otherwise: Self) -> Self {
        Self::Choice(Box::new([self, then, otherwise]))
    }

    pub fn unavailable() -> Self {
        Self::Constant(Value::unavailable())
    }

    pub fn plus(self, offset: u64) -> Self {
        self.binary(Binary::Add, Self::number(offset))
    }

    /// The sum of two addresses or offsets, with their constants folded so that a hit need not add them.
    pub fn offset_by(self, offset: Self) -> Self {
        let known = if let Self::Constant(Value::Unsigned(offset)) = offset { Some(offset) } else { None };
        match (self, known) {
            (Self::Constant(Value::Unsigned(base)), Some(offset)) => Self::number(base.wrapping_add(offset)),
            (Self::Binary(Binary::Add, both), Some(offset)) if let Self::Constant(Value::Unsigned(first)) = both[1] => {
                let [base, _] = *both;
                base.plus(first.wrapping_add(offset))
            }
            (base @ (Self::Load(..) | Self::Cast(Int { signed: false, .. }, _)), Some(0)) => base,
            (base, _) => base.binary(Binary::Add, offset),
        }
    }

    pub fn cast(self, int: Int) -> Self {
        Self::Cast(int, self.into())
    }

    pub fn operands(&self) -> &[Self] {
        match self {
            Self::Constant(_) | Self::Input(_) => &[],
            Self::Unary(_, one) | Self::Cast(_, one) | Self::Float(_, one) | Self::Enum(_, one) => slice::from_ref(one),
            Self::Load(_, one) | Self::Wide(one) | Self::Text(one) => slice::from_ref(one),
            Self::Binary(_, two) | Self::Bytes(_, two) | Self::String(two) => &two[..],
            Self::Choice(three) => &three[..],
            Self::Join(_, many) | Self::Variant(_, _, many) => many,
        }
    }

    /// An address as a base and a constant offset.
    pub fn base_and_offset(&self) -> (&Self, i64) {
        match (self, self.operands()) {
            (Self::Cast(int, _), [inner]) if int.bits >= 32 => inner.base_and_offset(),
            (Self::Binary(Binary::Add, _), [inner, Self::Constant(offset)]) => {
                let (base, more) = inner.base_and_offset();
                (base, more.wrapping_add(offset.as_u64().unwrap_or(0) as i64))
            }
            _ => (self, 0),
        }
    }

    /// Each input, as often as it occurs.
    pub fn inputs(&self) -> Vec<&I> {
        if let Self::Input(input) = self {
            vec![input]
        } else {
            self.operands().iter().flat_map(Self::inputs).collect()
        }
    }

    /// How many nodes it has.
    pub fn size(&self) -> usize {
        1 + self.operands().iter().map(Self::size).sum::<usize>()
    }

    /// The same expression, with each input replaced.
    pub fn map<J>(self, input: &impl Fn(I) -> Expr<J>) -> Expr<J> {
        let map = |operand: Self| operand.map(input);
        match self {
            Self::Constant(value) => Expr::Constant(value),
            Self::Input(own) => input(own),
            Self::Unary(operator, one) => Expr::Unary(operator, map(*one).into()),
            Self::Binary(operator, two) => Expr::Binary(operator, two.map(map).into()),
            Self::Choice(three) => Expr::Choice(three.map(map).into()),
            Self::Cast(int, one) => Expr::Cast(int, map(*one).into()),
            Self::Float(bits, one) => Expr::Float(bits, map(*one).into()),
            Self::Enum(names, one) => Expr::Enum(names, map(*one).into()),
            Self::Load(size, one) => Expr::Load(size, map(*one).into()),
            Self::Bytes(space, two) => Expr::Bytes(space, two.map(map).into()),
            Self::String(two) => Expr::String(two.map(map).into()),
            Self::Join(lengths, many) => Expr::Join(lengths, many.into_iter().map(map).collect()),
            Self::Wide(one) => Expr::Wide(map(*one).into()),
            Self::Text(one) => Expr::Text(map(*one).into()),
            Self::Variant(number, name, many) => Expr::Variant(number, name, many.into_iter().map(map).collect()),
        }
    }
}
