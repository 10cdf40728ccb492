//! The durations of many calls, in bounded memory.

use std::collections::BTreeMap;
use std::mem;

use crate::recording::Bounds;
use crate::report::times::Times;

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
    /// The total without the overhead.
    pub net_total_ns: u64,
    /// The self time without the overhead.
    pub net_self_ns: u64,
    /// By how much the net total may be off, since some of the overhead is an estimate.
    pub margin_ns: u64,
    /// The same for the net self time.
    pub self_margin_ns: u64,
    /// The shortest duration without its overhead.
    pub net_min_ns: u64,
    /// The longest such.
    pub net_max_ns: u64,
    /// Their median.
    pub net_p50_ns: u64,
    /// Their 90th percentile.
    pub net_p90_ns: u64,
    /// Their 99th percentile.
    pub net_p99_ns: u64,
}

#[derive(Default)]
pub(super) struct Durations {
    pub stats: CallStats,
    total: Times,
    own: Times,
    gross: Distribution,
    net: Distribution,
}

#[derive(Default)]
struct Distribution {
    bounds: Bounds,
    counts: BTreeMap<u64, u64>,
    is_rounded: bool,
}

/// The middle of the numbers that share their leading bits with `ns`.
fn round(ns: u64) -> u64 {
    let dropped = (u64::BITS - ns.leading_zeros()).saturating_sub(ROUNDED_BITS);
    ns >> dropped << dropped | 1 << dropped >> 1
}

impl Distribution {
    fn add(&mut self, ns: u64) {
        self.bounds.include(ns);
        *self.counts.entry(if self.is_rounded { round(ns) } else { ns }).or_default() += 1;
        if !self.is_rounded && self.counts.len() > EXACT_VALUES {
            self.is_rounded = true;
            for (ns, count) in mem::take(&mut self.counts) {
                *self.counts.entry(round(ns)).or_default() += count;
            }
        }
    }

    /// The least, the 50th, 90th and 99th percentiles, and the greatest.
    fn summary(&self) -> [u64; 5] {
        let (all, Bounds { least, greatest }) = (self.counts.values().sum::<u64>(), self.bounds);
        let percentile = |percent: u64| {
            let (rank, mut seen) = ((all * percent).div_ceil(100), 0);
            let reached = self.counts.iter().find(|(_, count)| {
                seen += **count;
                seen >= rank
            });
            reached.map_or(0, |(ns, _)| (*ns).clamp(least, greatest))
        };
        [least.min(greatest), percentile(50), percentile(90), percentile(99), greatest]
    }
}

impl Durations {
    pub fn add(&mut self, whole: Times, own: Times) {
        self.stats.returned += 1;
        self.total.add(whole);
        self.own.add(own);
        self.gross.add(whole.gross_ns());
        self.net.add(whole.net_ns());
    }

    pub fn finish(self) -> CallStats {
        let Self { mut stats, total, own, gross, net } = self;
        [stats.min_ns, stats.p50_ns, stats.p90_ns, stats.p99_ns, stats.max_ns] = gross.summary();
        [stats.net_min_ns, stats.net_p50_ns, stats.net_p90_ns, stats.net_p99_ns, stats.net_max_ns] = net.summary();
        (stats.total_ns, stats.net_total_ns, stats.margin_ns) = (total.gross_ns(), total.net_ns(), total.margin_ns());
        (stats.self_ns, stats.net_self_ns, stats.self_margin_ns) = (own.gross_ns(), own.net_ns(), own.margin_ns());
        CallStats { overhead_ns: stats.total_ns - stats.net_total_ns, ..stats }
    }
}
