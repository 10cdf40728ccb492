//! The durations of many calls, in bounded memory.

use std::collections::BTreeMap;
use std::mem;

/// With more different durations than this, they are rounded.
const EXACT_VALUES: usize = 1000;
/// The leading bits that a rounded duration keeps, which leaves it within 0.4%.
const ROUNDED_BITS: u32 = 8;

/// The calls of one function, or of one caller to it. Durations cover those that returned.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallStats {
    /// How many calls there were.
    pub count: u64,
    /// How many of them returned.
    pub returned: u64,
    /// How many have no duration because only their entry can be seen, as in an inlined copy.
    pub entry_only: u64,
    /// How many were still running when their module stopped.
    pub tracing_stopped: u64,
    /// The sum of their durations. A recursive call counts again within its callers.
    pub total_ns: u64,
    /// The part of the total that was not spent in traced callees.
    pub self_ns: u64,
    /// The part of the total that guestflow itself took.
    pub overhead_ns: u64,
    /// The shortest duration.
    pub min_ns: u64,
    /// The longest duration.
    pub max_ns: u64,
    /// The median. Percentiles are by nearest rank: exact up to 1,000 different durations, then within 0.4%.
    pub p50_ns: u64,
    /// The 90th percentile.
    pub p90_ns: u64,
    /// The 99th percentile.
    pub p99_ns: u64,
}

#[derive(Default)]
pub(super) struct Durations {
    pub stats: CallStats,
    counts: BTreeMap<u64, u64>,
    is_rounded: bool,
}

/// The middle of the numbers that share their leading bits with `ns`.
fn round(ns: u64) -> u64 {
    let dropped = (u64::BITS - ns.leading_zeros()).saturating_sub(ROUNDED_BITS);
    ns >> dropped << dropped | 1 << dropped >> 1
}

impl Durations {
    pub fn add(&mut self, ns: u64, self_ns: u64, overhead_ns: u64) {
        let stats = &mut self.stats;
        stats.min_ns = if stats.returned == 0 { ns } else { stats.min_ns.min(ns) };
        stats.max_ns = stats.max_ns.max(ns);
        stats.returned += 1;
        stats.total_ns = stats.total_ns.saturating_add(ns);
        stats.self_ns = stats.self_ns.saturating_add(self_ns);
        stats.overhead_ns = stats.overhead_ns.saturating_add(overhead_ns.min(ns));
        *self.counts.entry(if self.is_rounded { round(ns) } else { ns }).or_default() += 1;
        if !self.is_rounded && self.counts.len() > EXACT_VALUES {
            self.is_rounded = true;
            for (ns, count) in mem::take(&mut self.counts) {
                *self.counts.entry(round(ns)).or_default() += count;
            }
        }
    }

    fn percentile(&self, percent: u64) -> u64 {
        let (rank, mut seen) = ((self.stats.returned * percent).div_ceil(100), 0);
        let reached = self.counts.iter().find(|(_, count)| {
            seen += **count;
            seen >= rank
        });
        reached.map_or(0, |(ns, _)| (*ns).clamp(self.stats.min_ns, self.stats.max_ns))
    }

    pub fn finish(self) -> CallStats {
        let [p50_ns, p90_ns, p99_ns] = [50, 90, 99].map(|percent| self.percentile(percent));
        CallStats { p50_ns, p90_ns, p99_ns, ..self.stats }
    }
}
