//! Where rows wait for the disk. Each vCPU has its own lane, so that a hit takes no lock that another vCPU wants.

use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::queue::{Cargo, Parts, Queue};
use crate::recording::format::catalog::Totals;
use crate::recording::format::model::SiteId;
use crate::recording::format::row::Unrecorded;
use crate::sync::lock;

/// The bytes that may wait in all lanes together.
const CAPACITY: usize = 16 << 20;
/// The lane for threads that run no vCPU.
pub(super) const HOST: u32 = u32::MAX;

pub(super) struct Lanes {
    lanes: Box<[Lane]>,
    /// The bytes that may wait in one lane.
    capacity: usize,
    /// Emptied queues. Fresh memory would cost a page fault for every few rows.
    spares: Mutex<Vec<Queue>>,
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
    queue: Queue,
    weight: usize,
    /// Rows may yet come from as far back as this, which jump probes have logged.
    horizon: Option<u64>,
    tallies: FxHashMap<SiteId, Totals>,
    closed: bool,
}

impl Waiting {
    /// `push` adds rows, and returns their bytes.
    #[inline]
    pub fn add(&mut self, push: impl FnOnce(&mut Queue) -> usize) {
        if !self.closed {
            self.weight += push(&mut self.queue);
            self.horizon = self.horizon.and(self.queue.rows.last().map(|(time_ns, _)| *time_ns));
        }
    }
}

/// What the lanes held: each one's rows in order of time, and hits without a row.
#[derive(Default)]
pub(super) struct Batch {
    pub lanes: Vec<Queue>,
    pub tallies: Vec<(SiteId, Totals)>,
}

/// Every lane, locked.
pub(super) type Held<'a> = Vec<MutexGuard<'a, Waiting>>;

impl Lanes {
    pub fn new(cpus: u32) -> Self {
        let count = cpus.clamp(1, 256) as usize;
        Self {
            lanes: (0..=count).map(|_| Lane::default()).collect(),
            capacity: CAPACITY / count,
            spares: Mutex::default(),
            start: OnceLock::new(),
        }
    }

    pub fn now(&self) -> u64 {
        self.start.get().map_or(0, |start| start.elapsed().as_nanos() as u64)
    }

    fn lane(&self, vcpu: u32) -> &Lane {
        &self.lanes[(vcpu as usize).min(self.lanes.len() - 1)]
    }

    /// Lets `add` put rows in a lane once that has room, and wakes the `drainer` as it fills up.
    #[inline]
    pub fn fill<T>(&self, vcpu: u32, drainer: &Thread, add: impl FnOnce(&mut Waiting) -> T) -> T {
        const RETRY: Duration = Duration::from_millis(2);
        let lane = self.lane(vcpu);
        let mut waiting = lock(&lane.waiting);
        // A subscriber that leaves a marker must not wait for its own thread.
        while waiting.weight >= self.capacity && thread::current().id() != drainer.id() {
            drainer.unpark();
            // The rows may be waiting for another lane's horizon, which wakes nobody as it moves.
            waiting = lane.drained.wait_timeout(waiting, RETRY).unwrap_or_else(PoisonError::into_inner).0;
        }
        let (before, result) = (waiting.weight, add(&mut waiting));
        if (before..waiting.weight).contains(&(self.capacity / 8)) {
            drainer.unpark();
        }
        result
    }

    /// Puts the lane's horizon at now, or takes it away. Returns the horizon.
    pub fn set_horizon(&self, vcpu: u32, has_one: bool) -> u64 {
        let mut waiting = lock(&self.lane(vcpu).waiting);
        waiting.horizon = has_one.then(|| self.now());
        waiting.horizon.unwrap_or(u64::MAX)
    }

    pub fn tally(&self, vcpu: u32, site: SiteId, why: Unrecorded, hits: u64) {
        let mut waiting = lock(&self.lane(vcpu).waiting);
        let totals = waiting.tallies.entry(site).or_default();
        let total = match why {
            Unrecorded::Filtered => &mut totals.filtered,
            Unrecorded::ConditionFaulted => &mut totals.condition_faults,
            Unrecorded::Counted => &mut totals.counted,
        };
        *total = total.saturating_add(hits);
    }

    /// Takes every row that no later one can come before, holding one lane at a time.
    pub fn drain(&self) -> Batch {
        let now = self.now();
        let watermark = self.lanes.iter().filter_map(|lane| lock(&lane.waiting).horizon).fold(now, u64::min);
        let mut batch = Batch::default();
        self.lanes.iter().for_each(|lane| self.take(lane, &mut lock(&lane.waiting), watermark, &mut batch));
        batch
    }

    /// As [`Self::drain`], and keeps new rows out until the guards are dropped.
    pub fn hold(&self) -> (Batch, Held<'_>) {
        let (mut batch, mut held) =
            (Batch::default(), Held::from_iter(self.lanes.iter().map(|lane| lock(&lane.waiting))));
        let watermark = held.iter().filter_map(|waiting| waiting.horizon).fold(u64::MAX, u64::min);
        self.lanes.iter().zip(&mut held).for_each(|(lane, waiting)| self.take(lane, waiting, watermark, &mut batch));
        (batch, held)
    }

    /// Takes everything, and discards whatever comes later.
    pub fn close(&self) -> Batch {
        let mut batch = Batch::default();
        for lane in &self.lanes {
            let waiting = &mut *lock(&lane.waiting);
            waiting.closed = true;
            self.take(lane, waiting, u64::MAX, &mut batch);
        }
        batch
    }

    fn take(&self, lane: &Lane, waiting: &mut Waiting, watermark: u64, batch: &mut Batch) {
        batch.tallies.extend(waiting.tallies.drain());
        let due = waiting.queue.rows.partition_point(|(time_ns, _)| *time_ns <= watermark);
        if due > 0 {
            let mut later = lock(&self.spares).pop().unwrap_or_default();
            waiting.weight = waiting.queue.move_tail(due, &mut later);
            batch.lanes.push(mem::replace(&mut waiting.queue, later));
            lane.drained.notify_all();
        }
    }

    pub fn recycle(&self, mut batch: Batch) {
        batch.lanes.iter_mut().for_each(Queue::clear);
        lock(&self.spares).append(&mut batch.lanes);
    }
}

impl Batch {
    /// Visits the rows of all lanes in order of time.
    pub fn try_for_each<E>(
        &mut self,
        mut visit: impl FnMut(u64, &Cargo, &mut Parts) -> Result<(), E>,
    ) -> Result<(), E> {
        let lanes = self.lanes.iter_mut().map(|queue| (queue.rows.as_slice(), &mut queue.parts));
        let mut lanes = Vec::from_iter(lanes.filter(|(rows, _)| !rows.is_empty()));
        while !lanes.is_empty() {
            lanes.sort_by_key(|(rows, _)| rows[0].0);
            let limit = lanes.get(1).map_or(u64::MAX, |(rows, _)| rows[0].0);
            let (rows, parts) = &mut lanes[0];
            while rows.first().is_some_and(|(time_ns, _)| *time_ns <= limit) {
                rows.split_off_first().map_or(Ok(()), |(time_ns, cargo)| visit(*time_ns, cargo, parts))?;
            }
            lanes.retain(|(rows, _)| !rows.is_empty());
        }
        Ok(())
    }
}
