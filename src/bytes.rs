//! Numbers in raw memory.

/// The little-endian number in the first eight of `bytes`, or in as many as there are.
#[inline]
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
