//! A filter as its user states it, before its names are resolved.

use std::fmt::{self, Display};
use std::ops::{Bound, RangeBounds, RangeInclusive};

use crate::recording::{Phase, Summary};
use crate::units;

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
    Task(String),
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

/// As the command line has it.
impl Display for Criterion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spelt = |range: &RangeInclusive<u64>, show: fn(u64) -> String| match (*range.start(), *range.end()) {
            (first, last) if first == last => show(first),
            (0, last) => format!("..{}", show(last)),
            (first, u64::MAX | 0xffff_ffff) => format!("{}..", show(first)),
            (first, last) => format!("{}..{}", show(first), show(last)),
        };
        match self {
            Self::Seq(range) => write!(f, "--seq {}", spelt(range, |seq| seq.to_string())),
            Self::Time(range) => write!(f, "--time {}", spelt(range, units::duration)),
            Self::Addr(range) => write!(f, "--addr {}", spelt(range, |addr| format!("{addr:#x}"))),
            Self::Vcpu(range) => write!(f, "--vcpu {}", spelt(range, |vcpu| vcpu.to_string())),
            Self::At(place) => write!(f, "--addr {place}"),
            Self::Probe(glob) => write!(f, "--probe {glob}"),
            Self::Phase(phase) => write!(f, "--phase {phase}"),
            Self::Task(task) => write!(f, "--task {task}"),
            Self::Condition(text) => f.write_str(text),
        }
    }
}

impl Filter {
    /// False only if a segment lies outside the filter's ranges of seq and time, and has no entry that a return may need.
    pub(crate) fn may_reach(&self, summary: &Summary) -> bool {
        let may_pass = |test: &Criterion| match test {
            Criterion::Seq(range) => summary.seq.lie_in(range) != Some(false),
            Criterion::Time(range) => summary.time_ns.lie_in(range) != Some(false),
            _ => true,
        };
        let may_pair = summary.has_calls() && self.tests.iter().any(|test| matches!(test, Criterion::Condition(_)));
        self.any || self.invert || may_pair || self.tests.iter().all(may_pass)
    }

    /// Whether it has no test, and so every record passes.
    pub(crate) fn is_empty(&self) -> bool {
        self.tests.is_empty() && !self.invert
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

    /// Tests the address against anything that a probe can be at, such as `f`, `f+0x12` or `heap.c:42`, or a range `A..B`.
    ///
    /// A function covers its whole size, with its clones and its inlined copies.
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

    /// Tests the task: a number against its pid and its tid, and any other text, with `*` and `?`, against its name.
    pub fn task(self, task: impl Into<String>) -> Self {
        self.with(Criterion::Task(task.into()))
    }

    /// Tests an expression over the record's fields and values. Comparing a value that it lacks gives false.
    ///
    /// A return also sees the values of its entry, but they do not make it pass where the entry itself does.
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
