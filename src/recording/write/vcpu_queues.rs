//! Where rows wait for the disk. Each vCPU has its own queue, so that a hit takes no lock that another vCPU wants.

use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::queue::{Parts, Queue, QueuedRow};
use crate::recording::format::catalog::Totals;
use crate::recording::format::model::SiteId;
use crate::recording::format::row::Unrecorded;
use crate::sync::lock;

/// The bytes that may wait in all queues together.
const CAPACITY: usize = 16 << 20;
/// The queue for threads that run no vCPU.
pub(super) const HOST: u32 = u32::MAX;

/// A queue for each vCPU, and a last one for [`HOST`].
pub(super) struct VcpuQueues {
    queues: Box<[VcpuQueue]>,
    /// The bytes that may wait in one queue.
    capacity: usize,
    /// Emptied queues. Fresh memory would cost a page fault for every few rows.
    spares: Mutex<Vec<Queue>>,
    /// When the guest started, from which all times count.
    pub start: OnceLock<Instant>,
}

/// Aligned to a pair of cache lines, which CPUs fetch together.
#[derive(Default)]
#[repr(align(128))]
struct VcpuQueue {
    waiting: Mutex<Waiting>,
    drained: Condvar,
}

/// What a queue's lock protects.
#[derive(Default)]
pub(super) struct Waiting {
    queue: Queue,
    /// The size of `queue`.
    bytes: usize,
    /// Jump probes may have logged hits since this time that are not queued yet, so all later rows must wait.
    horizon: Option<u64>,
    tallies: FxHashMap<SiteId, Totals>,
    closed: bool,
}

impl Waiting {
    /// `push` adds rows, and returns their bytes.
    #[inline]
    pub fn add(&mut self, push: impl FnOnce(&mut Queue) -> usize) {
        if !self.closed {
            self.bytes += push(&mut self.queue);
            self.horizon = self.horizon.and(self.queue.rows.last().map(|(time_ns, _)| *time_ns));
        }
    }
}

/// What the queues held: each one's rows in order of time, and hits without a row.
#[derive(Default)]
pub(super) struct Batch {
    pub queues: Vec<Queue>,
    pub tallies: Vec<(SiteId, Totals)>,
}

impl VcpuQueues {
    pub fn new(cpus: u32) -> Self {
        let count = cpus.clamp(1, 256) as usize;
        Self {
            queues: (0..=count).map(|_| VcpuQueue::default()).collect(),
            capacity: CAPACITY / count,
            spares: Mutex::default(),
            start: OnceLock::new(),
        }
    }

    pub fn now(&self) -> u64 {
        self.start.get().map_or(0, |start| start.elapsed().as_nanos() as u64)
    }

    fn queue(&self, vcpu: u32) -> &VcpuQueue {
        &self.queues[(vcpu as usize).min(self.queues.len() - 1)]
    }

    /// Lets `add` put rows in a queue once that has room, and wakes the `consumer` as it fills up.
    #[inline]
    pub fn fill<T>(&self, vcpu: u32, consumer: &Thread, add: impl FnOnce(&mut Waiting) -> T) -> T {
        const RETRY: Duration = Duration::from_millis(2);
        let queue = self.queue(vcpu);
        let mut waiting = lock(&queue.waiting);
        // A subscriber that leaves a marker must not wait for its own thread.
        while waiting.bytes >= self.capacity && thread::current().id() != consumer.id() {
            consumer.unpark();
            // The rows may be waiting for another queue's horizon, which wakes nobody as it moves.
            waiting = queue.drained.wait_timeout(waiting, RETRY).unwrap_or_else(PoisonError::into_inner).0;
        }
        let (before, result) = (waiting.bytes, add(&mut waiting));
        if (before..waiting.bytes).contains(&(self.capacity / 8)) {
            consumer.unpark();
        }
        result
    }

    /// Puts the queue's horizon at now, or takes it away. Returns the horizon.
    pub fn set_horizon(&self, vcpu: u32, has_one: bool) -> u64 {
        let mut waiting = lock(&self.queue(vcpu).waiting);
        waiting.horizon = has_one.then(|| self.now());
        waiting.horizon.unwrap_or(u64::MAX)
    }

    pub fn tally(&self, vcpu: u32, site: SiteId, why: Unrecorded, hits: u64) {
        let mut waiting = lock(&self.queue(vcpu).waiting);
        let totals = waiting.tallies.entry(site).or_default();
        let total = match why {
            Unrecorded::Filtered => &mut totals.filtered,
            Unrecorded::ConditionFaulted => &mut totals.condition_faults,
            Unrecorded::Counted => &mut totals.counted,
        };
        *total = total.saturating_add(hits);
    }

    /// Takes every row that no later one can come before, holding one queue at a time.
    pub fn drain(&self) -> Batch {
        let now = self.now();
        let watermark = self.queues.iter().filter_map(|queue| lock(&queue.waiting).horizon).fold(now, u64::min);
        let mut batch = Batch::default();
        self.queues.iter().for_each(|queue| self.take(queue, &mut lock(&queue.waiting), watermark, &mut batch));
        batch
    }

    /// As [`Self::drain`], and keeps new rows out until the guards are dropped.
    pub fn hold(&self) -> (Batch, Vec<MutexGuard<'_, Waiting>>) {
        let mut held = Vec::from_iter(self.queues.iter().map(|queue| lock(&queue.waiting)));
        let mut batch = Batch::default();
        let watermark = held.iter().filter_map(|waiting| waiting.horizon).fold(u64::MAX, u64::min);
        self.queues.iter().zip(&mut held).for_each(|(queue, waiting)| self.take(queue, waiting, watermark, &mut batch));
        (batch, held)
    }

    /// Takes everything, and discards whatever comes later.
    pub fn close(&self) -> Batch {
        let mut batch = Batch::default();
        for queue in &self.queues {
            let waiting = &mut *lock(&queue.waiting);
            waiting.closed = true;
            self.take(queue, waiting, u64::MAX, &mut batch);
        }
        batch
    }

    fn take(&self, queue: &VcpuQueue, waiting: &mut Waiting, watermark: u64, batch: &mut Batch) {
        batch.tallies.extend(waiting.tallies.drain());
        let due = waiting.queue.rows.partition_point(|(time_ns, _)| *time_ns <= watermark);
        if due > 0 {
            let mut later = lock(&self.spares).pop().unwrap_or_default();
            waiting.bytes = waiting.queue.move_tail(due, &mut later);
            batch.queues.push(mem::replace(&mut waiting.queue, later));
            queue.drained.notify_all();
        }
    }

    pub fn recycle(&self, mut batch: Batch) {
        batch.queues.iter_mut().for_each(Queue::clear);
        lock(&self.spares).append(&mut batch.queues);
    }
}

impl Batch {
    /// Visits the rows of all queues in order of time.
    pub fn try_for_each<E>(
        &mut self,
        mut visit: impl FnMut(u64, &QueuedRow, &mut Parts) -> Result<(), E>,
    ) -> Result<(), E> {
        let queues = self.queues.iter_mut().map(|queue| (queue.rows.as_slice(), &mut queue.parts));
        let mut queues = Vec::from_iter(queues.filter(|(rows, _)| !rows.is_empty()));
        while !queues.is_empty() {
            queues.sort_by_key(|(rows, _)| rows[0].0);
            let limit = queues.get(1).map_or(u64::MAX, |(rows, _)| rows[0].0);
            let (rows, parts) = &mut queues[0];
            while rows.first().is_some_and(|(time_ns, _)| *time_ns <= limit) {
                rows.split_off_first().map_or(Ok(()), |(time_ns, queued)| visit(*time_ns, queued, parts))?;
            }
            queues.retain(|(rows, _)| !rows.is_empty());
        }
        Ok(())
    }
}
