//! What a segment holds, so that a filter can pass it by.

use std::ops::RangeInclusive;

use bincode::{Decode, Encode};

use super::model::{Phase, ProbeId};

/// The least and the greatest of some numbers.
#[derive(Debug, Clone, Copy, Encode, Decode)]
pub(crate) struct Bounds {
    pub least: u64,
    pub greatest: u64,
}

/// Of no numbers.
impl Default for Bounds {
    fn default() -> Self {
        Self { least: u64::MAX, greatest: 0 }
    }
}

impl Bounds {
    /// Whether all or none of the numbers between them lie in `range`. `None` if some do.
    pub fn lie_in(self, range: &RangeInclusive<u64>) -> Option<bool> {
        if self.greatest < *range.start() || self.least > *range.end() {
            return Some(false);
        }
        (range.contains(&self.least) && range.contains(&self.greatest)).then_some(true)
    }

    #[inline]
    pub fn include(&mut self, number: u64) {
        self.merge(Self { least: number, greatest: number });
    }

    #[inline]
    pub fn merge(&mut self, other: Self) {
        *self = Self { least: self.least.min(other.least), greatest: self.greatest.max(other.greatest) };
    }
}

#[derive(Debug, Clone, Default, Encode, Decode)]
pub(crate) struct Summary {
    pub seq: Bounds,
    pub time_ns: Bounds,
    pub addr: Bounds,
    /// Bit `min(vcpu, 63)`.
    pub vcpus: u64,
    /// Bit `phase as u32`.
    pub phases: u64,
    /// How many rows each probe has.
    pub probes: Vec<(ProbeId, u32)>,
}

impl Summary {
    pub fn has_calls(&self) -> bool {
        self.phases & (1 << Phase::Enter as u32 | 1 << Phase::Return as u32) != 0
    }

    /// Makes it that of the rows of `other` too.
    pub(super) fn merge(&mut self, other: Self) {
        self.seq.merge(other.seq);
        self.time_ns.merge(other.time_ns);
        self.addr.merge(other.addr);
        (self.vcpus, self.phases) = (self.vcpus | other.vcpus, self.phases | other.phases);
        self.probes.extend(other.probes);
        self.probes.sort_unstable();
        self.probes.dedup_by(|next, kept| {
            kept.1 += if next.0 == kept.0 { next.1 } else { 0 };
            next.0 == kept.0
        });
    }
}
