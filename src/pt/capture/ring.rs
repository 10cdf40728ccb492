//! The two rings that the kernel fills: packets in one, and in the other the records that say how far they are good.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::error::Result;

// Words of `struct perf_event_mmap_page`.
/// It holds `pmc_width`, `time_shift` and `time_mult`.
pub(super) const TIME_SCALE: usize = 6;
pub(super) const DATA_HEAD: usize = 128;
pub(super) const DATA_TAIL: usize = 129;
pub(super) const AUX_TAIL: usize = 133;
pub(super) const AUX_OFFSET: usize = 134;
pub(super) const AUX_SIZE: usize = 135;

pub(super) const RECORD_LOST: u64 = 2;
pub(super) const RECORD_AUX: u64 = 11;
pub(super) const TRUNCATED: u64 = 1;
pub(super) const PARTIAL: u64 = 4;

/// Memory that is shared with the kernel. Positions in a ring only ever rise.
pub(super) struct Rings<'a> {
    pub control: &'a [AtomicU64],
    pub records: &'a [AtomicU64],
    pub packets: &'a [AtomicU8],
}

pub(crate) enum Piece<'a> {
    Packets(&'a [u8]),
    /// Packets have been lost.
    Gap,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Drained {
    /// The kernel may have disabled the event, since its ring was full.
    pub needs_restart: bool,
    /// The CPU could not trace for some of the time, as when it cannot while KVM is in use.
    pub was_partial: bool,
}

impl Rings<'_> {
    /// Hands all that is new to `take`, and gives its room back to the kernel.
    pub fn drain(&self, mut take: impl FnMut(Piece<'_>) -> Result<()>) -> Result<Drained> {
        // These pair with the kernel's barriers: what lies before a head is written, and before a tail read.
        let (head, mut tail) = (self.control[DATA_HEAD].load(Acquire), self.control[DATA_TAIL].load(Relaxed));
        let mut drained = Drained::default();
        while tail < head {
            let word =
                |index: u64| self.records[((tail / 8 + index) % self.records.len() as u64) as usize].load(Relaxed);
            match word(0) & 0xffff_ffff {
                RECORD_AUX => {
                    let (end, flags) = (word(1).saturating_add(word(2)), word(3));
                    if flags & PARTIAL != 0 {
                        // Nothing says where its holes are, so a decoder must take what it can from each PSB on.
                        drained.was_partial = true;
                        take(Piece::Gap)?;
                    }
                    self.copy_packets(end, &mut take)?;
                    if flags & (TRUNCATED | PARTIAL) != 0 {
                        drained.needs_restart |= flags & TRUNCATED != 0;
                        take(Piece::Gap)?;
                    }
                }
                // One of the lost records may have told of a full ring.
                RECORD_LOST => {
                    drained.needs_restart = true;
                    take(Piece::Gap)?;
                }
                _ => {}
            }
            tail += (word(0) >> 48).max(8);
            self.control[DATA_TAIL].store(tail, Release);
        }
        Ok(drained)
    }

    fn copy_packets(&self, end: u64, take: &mut impl FnMut(Piece<'_>) -> Result<()>) -> Result<()> {
        const MOST_AT_ONCE: usize = 256 << 10;
        let (size, mut tail) = (self.packets.len() as u64, self.control[AUX_TAIL].load(Relaxed));
        if end.saturating_sub(tail) > size {
            tail = end - size;
            take(Piece::Gap)?;
        }
        while tail < end {
            let unread = self.packets[(tail % size) as usize..].iter().take(MOST_AT_ONCE.min((end - tail) as usize));
            let bytes = Vec::from_iter(unread.map(|byte| byte.load(Relaxed)));
            tail += bytes.len() as u64;
            self.control[AUX_TAIL].store(tail, Release);
            take(Piece::Packets(&bytes))?;
        }
        Ok(())
    }
}
