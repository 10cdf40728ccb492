//! Numbers in raw memory.

/// The little-endian number in the first eight of `bytes`, or in as many as there are.
#[inline]
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Little-endian fields, each with its size in bytes.
pub(crate) fn pack(fields: &[(u64, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|(value, size)| value.to_le_bytes().into_iter().take(*size)).collect()
}

/// The byte that makes the sum of `bytes` zero, as firmware's tables have it.
pub(crate) fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte))
}
