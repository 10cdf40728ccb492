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

/// The same at `at`, in a buffer with room for it. Returns where it ends.
#[inline(always)]
pub(crate) fn put_number_at(out: &mut [u8], mut at: usize, mut number: u64) -> usize {
    while number >= 0x80 {
        out[at] = number as u8 | 0x80;
        (at, number) = (at + 1, number >> 7);
    }
    out[at] = number as u8;
    at + 1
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

/// The step from `previous` to `next` in zigzag encoding, so that a small one in either direction is a small number.
#[inline]
pub(crate) fn encode_step(previous: &mut u64, next: u64) -> u64 {
    let difference = next.wrapping_sub(std::mem::replace(previous, next)) as i64;
    (difference << 1 ^ difference >> 63) as u64
}

/// The inverse of [`encode_step`].
#[inline]
pub(crate) fn decode_step(previous: &mut u64, step: u64) -> u64 {
    *previous = previous.wrapping_add(step >> 1 ^ (step & 1).wrapping_neg());
    *previous
}
