//! Structures and numbers as bytes. No other module calls bincode.

use bincode::config::{self, Config};
use bincode::error::DecodeError;
use bincode::{Decode, Encode};

/// The most memory that one decoded structure may claim.
const DECODE_LIMIT: usize = 64 << 20;

fn settings() -> impl Config {
    config::standard().with_limit::<DECODE_LIMIT>()
}

pub(crate) fn encode(value: &impl Encode) -> Vec<u8> {
    // Only a failing writer or a type that we never store can make encoding fail.
    bincode::encode_to_vec(value, settings()).unwrap_or_default()
}

/// Why bytes did not decode.
pub(crate) enum Undecodable {
    /// A variant of this enum that a later version added.
    UnknownVariant(&'static str),
    Malformed,
}

/// Ignores bytes after the structure, where a later version may put more fields.
pub(crate) fn decode<T: Decode<()>>(bytes: &[u8]) -> Result<T, Undecodable> {
    match bincode::decode_from_slice(bytes, settings()) {
        Ok((value, _)) => Ok(value),
        Err(DecodeError::UnexpectedVariant { type_name, .. }) => Err(Undecodable::UnknownVariant(type_name)),
        Err(_) => Err(Undecodable::Malformed),
    }
}

/// Appends unsigned LEB128.
#[inline]
pub(crate) fn put_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

pub(crate) fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

#[inline]
pub(crate) fn take_number(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

#[inline]
pub(crate) fn take_sized<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = take_number(input)?.try_into().ok()?;
    input.split_off(..size)
}

/// Makes a small number of one that is small as a signed one.
#[inline]
pub(crate) fn zigzag(bits: u64) -> u64 {
    bits << 1 ^ (bits >> 63).wrapping_neg()
}

/// The inverse of [`zigzag`].
#[inline]
pub(crate) fn unzigzag(number: u64) -> u64 {
    number >> 1 ^ (number & 1).wrapping_neg()
}
