//! Where the bytes of a value are. An optimiser may spread one over registers, memory and constants, or drop parts.

use std::ops::Range;

use super::{Binary, Expr, Int, Space};

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Storage<I> {
    /// The low bits of this integer or vector.
    Bits(Expr<I>),
    /// At this address.
    Memory(Expr<I>),
    /// In order and disjoint. A byte that is in none of them is unavailable.
    Pieces(Vec<Piece<I>>),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Piece<I> {
    /// Which bytes of the whole it holds.
    pub bytes: Range<u64>,
    pub storage: Storage<I>,
}

impl<I: Clone> Storage<I> {
    pub const UNAVAILABLE: Self = Self::Pieces(Vec::new());

    /// A constant of any length.
    pub fn constant(bytes: &[u8]) -> Self {
        let piece = |(word, start): (&[u8], u64)| Piece {
            bytes: start..start + word.len() as u64,
            storage: Self::Bits(Expr::number(crate::bytes::little_endian(word))),
        };
        Self::Pieces(bytes.chunks(8).zip((0..).step_by(8)).map(piece).collect())
    }

    /// The storage of what starts `offset` bytes in.
    pub fn at(&self, offset: u64) -> Self {
        match self {
            _ if offset == 0 => self.clone(),
            Self::Bits(bits) => {
                Self::Bits(bits.clone().binary(Binary::ShiftRight, Expr::number(offset.saturating_mul(8))))
            }
            Self::Memory(addr) => Self::Memory(addr.clone().offset_by(Expr::number(offset))),
            Self::Pieces(pieces) => {
                let rest = |Piece { bytes, storage }: &Piece<I>| Piece {
                    bytes: bytes.start.saturating_sub(offset)..bytes.end - offset,
                    storage: storage.at(offset.saturating_sub(bytes.start)),
                };
                Self::Pieces(pieces.iter().filter(|piece| piece.bytes.end > offset).map(rest).collect())
            }
        }
    }

    /// How many nodes its expressions have.
    pub fn size(&self) -> usize {
        match self {
            Self::Bits(expr) | Self::Memory(expr) => expr.size(),
            Self::Pieces(pieces) => pieces.iter().map(|piece| piece.storage.size()).sum(),
        }
    }

    /// Whether the byte at `offset` is available.
    pub fn has(&self, offset: u64) -> bool {
        let Self::Pieces(pieces) = self else { return true };
        pieces.iter().any(|piece| piece.bytes.contains(&offset) && piece.storage.has(offset - piece.bytes.start))
    }

    /// An integer whose low bits are the first `size` bytes, eight at most.
    pub fn integer(&self, size: u64) -> Expr<I> {
        match self {
            Self::Bits(bits) => bits.clone(),
            Self::Memory(addr) => Expr::Load(size as usize, addr.clone().into()),
            Self::Pieces(_) if !(0..size).all(|offset| self.has(offset)) => Expr::unavailable(),
            Self::Pieces(pieces) if size > 0 && pieces[0].bytes.end >= size => pieces[0].storage.integer(size),
            Self::Pieces(pieces) => {
                let placed = |Piece { bytes, storage }: &Piece<I>| {
                    let length = bytes.end.min(size) - bytes.start;
                    let bits = storage.integer(length).cast(Int::unsigned(length));
                    bits.binary(Binary::ShiftLeft, Expr::number(8 * bytes.start))
                };
                let needed = pieces.iter().filter(|piece| piece.bytes.start < size && !piece.bytes.is_empty());
                needed.map(placed).fold(Expr::number(0), |all, more| all.binary(Binary::BitOr, more))
            }
        }
    }

    /// The first `size` bytes. Padding that is stored nowhere shows as zero.
    pub fn bytes(&self, size: u64, is_padding: impl Fn(u64) -> bool) -> Expr<I> {
        if let Self::Memory(addr) = self {
            return Expr::Bytes(Space::Virtual, Box::new([addr.clone(), Expr::number(size)]));
        }
        let (mut lengths, mut words, mut start) = (Vec::new(), Vec::new(), 0);
        while start < size {
            let is_stored = |offset| self.has(offset) && !(matches!(self, Self::Bits(_)) && is_padding(offset));
            let run = (start..size.min(start + 8)).take_while(|offset| is_stored(*offset) == is_stored(start));
            let length = run.count() as u64;
            words.push(match is_stored(start) {
                true => self.at(start).integer(length),
                false if (start..start + length).all(&is_padding) => Expr::number(0),
                false => return Expr::unavailable(),
            });
            lengths.push(length as usize);
            start += length;
        }
        Expr::Join(lengths.into(), words)
    }

    /// The same storage, with each of its expressions passed through `change`.
    pub fn wrap<J>(self, change: &impl Fn(Expr<I>) -> Expr<J>) -> Storage<J> {
        match self {
            Self::Bits(bits) => Storage::Bits(change(bits)),
            Self::Memory(addr) => Storage::Memory(change(addr)),
            Self::Pieces(pieces) => {
                let wrap = |Piece { bytes, storage }: Piece<I>| Piece { bytes, storage: storage.wrap(change) };
                Storage::Pieces(pieces.into_iter().map(wrap).collect())
            }
        }
    }
}
