//! Where rows wait for the disk. Each vCPU has its own lane, so that a hit takes no lock that another vCPU wants.

use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::catalog::Totals;
use super::model::SiteId;
use super::row::{Detail, Entry, Row, Unrecorded};
use crate::sync::lock;

/// The bytes that may wait in all lanes together.
const CAPACITY: usize = 16 << 20;

pub(super) struct Lanes {
    lanes: Box<[Lane]>,
    /// The bytes that may wait in one lane.
    capacity: usize,
    pub start: OnceLock<Instant>,
}

/// Aligned to a pair of cache lines, which CPUs fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Lane {
    waiting: Mutex<Waiting>,
    drained: Condvar,
}

#[derive(Default)]
pub(super) struct Waiting {
    entries: Vec<Entry>,
    weight: usize,
    tallies: FxHashMap<SiteId, Totals>,
    closed: bool,
}

/// What the lanes held: entries in order of time, still without a seq, and hits without a row.
#[derive(Default)]
pub(super) struct Batch {
    pub entries: Vec<Entry>,
    pub tallies: Vec<(SiteId, Totals)>,
}

/// Every lane, locked.
pub(super) type Held<'a> = Vec<MutexGuard<'a, Waiting>>;

impl Lanes {
    pub fn new(cpus: u32) -> Self {
        let count = cpus.clamp(1, 256) as usize;
        Self {
            lanes: (0..count).map(|_| Lane::default()).collect(),
            capacity: CAPACITY / count,
            start: OnceLock::new(),
        }
    }

    pub fn now(&self) -> u64 {
        self.start.get().map_or(0, |start| start.elapsed().as_nanos() as u64)
    }

    fn lane(&self, vcpu: u32) -> &Lane {
        &self.lanes[vcpu as usize % self.lanes.len()]
    }

    /// Stamps `row` and returns the time. A lane that is filling up calls `wake`; a full one waits if `may_wait`.
    pub fn push(&self, mut row: Row, since: Option<u64>, wake: impl Fn(), may_wait: impl Fn() -> bool) -> u64 {
        let (lane, weight) = (self.lane(row.vcpu), row.weight());
        let mut waiting = lock(&lane.waiting);
        while waiting.weight >= self.capacity && may_wait() {
            wake();
            waiting = lane.drained.wait(waiting).unwrap_or_else(PoisonError::into_inner);
        }
        // Stamped under the lock, so that `drain` finds every row that is older than its watermark.
        let time_ns = self.now();
        if !waiting.closed {
            row.details.extend(since.map(|since| Detail::Duration(time_ns.saturating_sub(since))));
            waiting.entries.push(Entry { seq: 0, time_ns, row });
            let before = waiting.weight;
            waiting.weight += weight;
            if (before..waiting.weight).contains(&(self.capacity / 4)) {
                wake();
            }
        }
        time_ns
    }

    pub fn tally(&self, vcpu: u32, site: SiteId, why: Unrecorded) {
        let mut waiting = lock(&self.lane(vcpu).waiting);
        let totals = waiting.tallies.entry(site).or_default();
        *match why {
            Unrecorded::Filtered => &mut totals.filtered,
            Unrecorded::ConditionFaulted => &mut totals.condition_faults,
            Unrecorded::Counted => &mut totals.counted,
        } += 1;
    }

    /// Takes everything up to now, holding one lane at a time.
    pub fn drain(&self) -> Batch {
        let watermark = self.now();
        merge(self.lanes.iter().map(|lane| lane.take(&mut lock(&lane.waiting), watermark)))
    }

    /// Takes everything, and keeps new rows out until the guards are dropped.
    pub fn hold(&self) -> (Batch, Held<'_>) {
        let mut held: Held = self.lanes.iter().map(|lane| lock(&lane.waiting)).collect();
        (merge(self.lanes.iter().zip(&mut held).map(|(lane, waiting)| lane.take(waiting, u64::MAX))), held)
    }

    /// Takes everything, and discards whatever comes later.
    pub fn close(&self) -> Batch {
        let (batch, held) = self.hold();
        for mut waiting in held {
            waiting.closed = true;
        }
        batch
    }
}

impl Lane {
    fn take(&self, waiting: &mut Waiting, watermark: u64) -> Batch {
        let later = waiting.entries.split_off(waiting.entries.partition_point(|entry| entry.time_ns <= watermark));
        waiting.weight = later.iter().map(|entry| entry.row.weight()).sum();
        self.drained.notify_all();
        Batch { entries: mem::replace(&mut waiting.entries, later), tallies: waiting.tallies.drain().collect() }
    }
}

fn merge(batches: impl Iterator<Item = Batch>) -> Batch {
    let mut merged = Batch::default();
    // Collected first, so that no lane waits for another's rows to be copied.
    for batch in batches.collect::<Vec<_>>() {
        merged.entries.extend(batch.entries);
        merged.tallies.extend(batch.tallies);
    }
    merged.entries.sort_by_key(|entry| entry.time_ns);
    merged
}
