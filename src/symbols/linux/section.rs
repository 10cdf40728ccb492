//! Reading the kernel's binary tables.

use crate::addr::VirtAddr;
use crate::bytes::little_endian;

/// An address, and the bytes from there on.
pub(super) type Section<'s> = (VirtAddr, &'s [u8]);

pub(super) fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// The little-endian number in `N` bytes.
pub(super) fn int<const N: usize>(bytes: &[u8], at: usize) -> Option<u64> {
    array::<N>(bytes, at).map(|bytes| little_endian(&bytes))
}

/// The address that the 32 bits at `at` give, as a distance from themselves.
pub(super) fn relative((start, bytes): Section, at: usize) -> Option<VirtAddr> {
    Some(start + at as u64 + i32::from_le_bytes(array(bytes, at)?) as u64)
}
