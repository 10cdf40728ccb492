//! A filter as its user states it, before its names are resolved.

use std::ops::{Bound, RangeBounds, RangeInclusive};

use crate::recording::{Bounds, Phase, Summary};

/// Which records are wanted: those that pass every test, or all of them if there is none.
///
/// ```
/// use guestflow::{Filter, Phase};
///
/// let filter = Filter::new().probe("heap_*").phase(Phase::Before).vcpu(0..=1).condition("rdi > 4096");
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Filter {
    pub(super) tests: Vec<Criterion>,
    pub(super) any: bool,
    pub(super) invert: bool,
}

#[derive(Debug, Clone)]
pub(super) enum Criterion {
    Seq(RangeInclusive<u64>),
    Time(RangeInclusive<u64>),
    Addr(RangeInclusive<u64>),
    Vcpu(RangeInclusive<u64>),
    At(String),
    Probe(String),
    Phase(Phase),
    Condition(String),
}

fn inclusive<T: Copy + Into<u64>>(range: impl RangeBounds<T>) -> RangeInclusive<u64> {
    let bound = |bound: Bound<&T>, open, inward: fn(u64) -> Option<u64>| match bound {
        Bound::Included(number) => Some((*number).into()),
        Bound::Excluded(number) => inward((*number).into()),
        Bound::Unbounded => Some(open),
    };
    let first = bound(range.start_bound(), 0, |number| number.checked_add(1));
    let last = bound(range.end_bound(), u64::MAX, |number| number.checked_sub(1));
    let (first, last) = first.zip(last).unwrap_or((1, 0));
    first..=last
}

/// Whether `range` holds all or none of the numbers from `least` to `greatest`. `None` if it holds some.
pub(in crate::report) fn covers(range: &RangeInclusive<u64>, Bounds { least, greatest }: Bounds) -> Option<bool> {
    if greatest < *range.start() || least > *range.end() {
        return Some(false);
    }
    (range.contains(&least) && range.contains(&greatest)).then_some(true)
}

impl Filter {
    /// False only if a segment lies outside the filter's ranges of seq and time.
    pub(crate) fn may_reach(&self, summary: &Summary) -> bool {
        let may_pass = |test: &Criterion| match test {
            Criterion::Seq(range) => covers(range, summary.seq) != Some(false),
            Criterion::Time(range) => covers(range, summary.time_ns) != Some(false),
            _ => true,
        };
        self.any || self.invert || self.tests.iter().all(may_pass)
    }

    /// The filter that every record passes.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, test: Criterion) -> Self {
        self.tests.push(test);
        self
    }

    /// Tests the record's number.
    pub fn seq(self, range: impl RangeBounds<u64>) -> Self {
        self.with(Criterion::Seq(inclusive(range)))
    }

    /// Tests the nanoseconds since the guest started.
    pub fn time_ns(self, range: impl RangeBounds<u64>) -> Self {
        self.with(Criterion::Time(inclusive(range)))
    }

    /// Tests the address.
    pub fn addr(self, range: impl RangeBounds<u64>) -> Self {
        self.with(Criterion::Addr(inclusive(range)))
    }

    /// Tests the address against `0x1000`, `f`, `f+0x12`, `heap.c:42`, or a range `A..B` of those.
    ///
    /// A symbol covers its whole size, and may be mangled or a C++ signature.
    pub fn at(self, place: impl Into<String>) -> Self {
        self.with(Criterion::At(place.into()))
    }

    /// Tests the vCPU.
    pub fn vcpu(self, range: impl RangeBounds<u32>) -> Self {
        self.with(Criterion::Vcpu(inclusive(range)))
    }

    /// Tests the probe's name against a pattern with `*` and `?`.
    pub fn probe(self, glob: impl Into<String>) -> Self {
        self.with(Criterion::Probe(glob.into()))
    }

    /// Tests the phase.
    pub fn phase(self, phase: Phase) -> Self {
        self.with(Criterion::Phase(phase))
    }

    /// Tests an expression over the record's fields and values. Comparing a value that it lacks gives false.
    pub fn condition(self, expression: impl Into<String>) -> Self {
        self.with(Criterion::Condition(expression.into()))
    }

    /// Makes one passed test enough.
    pub fn any(self) -> Self {
        Self { any: true, ..self }
    }

    /// Negates the combined result.
    pub fn invert(self) -> Self {
        Self { invert: !self.invert, ..self }
    }
}
