//! Where packed rows wait for the disk. Each vCPU packs its own, so that a hit takes no lock that another vCPU wants.
//!
//! All vCPUs end their blocks at the same times, without agreeing on it: at the end of each *slice*, of about a
//! millisecond. So the blocks of one slice hold all the rows of a range of seq, and the writer never opens one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::recording::format::catalog::Totals;
use crate::recording::format::model::SiteId;
use crate::recording::format::packer::{Block, Cells, Packer, TableIndex};
use crate::recording::format::row::{Row, Unrecorded};
use crate::recording::format::segment::FRAME_TARGET;
use crate::sync::lock;

pub(super) const SLICE_NS: u64 = 1 << 20;
/// The bytes that may wait, of all vCPUs together.
const CAPACITY: usize = 16 << 20;
/// What a row and each of its numbers count as, once subscribers will get a record of it.
const DELIVERED_ROW: usize = 64;
const DELIVERED_CELL: usize = 24;
/// Stands for the threads that run no vCPU.
pub(super) const HOST: u32 = u32::MAX;

pub(super) struct Pending {
    /// One for each vCPU, and a last one for [`HOST`].
    vcpus: Box<[Aligned]>,
    /// What the finished blocks count as, and whether subscribers will get their rows. Nothing else is ordered by these.
    weight: AtomicUsize,
    is_delivered: AtomicBool,
    taken: (Mutex<()>, Condvar),
    /// When the guest started, from which all times count.
    pub start: OnceLock<Instant>,
}

/// To a pair of cache lines, which CPUs fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Aligned(Mutex<VcpuRows>);

/// The rows of one vCPU that are not in the file yet.
#[derive(Default)]
pub(crate) struct VcpuRows {
    packer: Packer,
    blocks_ended: u64,
    /// The time of the last row, and the end of its slice.
    last_ns: u64,
    slice_end_ns: u64,
    blocks: Vec<Block>,
    /// How many of those [`Pending::weight`] includes, and with what each.
    weights: Vec<usize>,
    /// It may yet come with rows from as far back as this or its last row, so later ones cannot be numbered.
    pub(super) horizon: Option<u64>,
    tallies: FxHashMap<SiteId, Totals>,
    is_closed: bool,
}

impl VcpuRows {
    /// Makes `time_ns` the time of the next row, unless the last had a later one.
    #[inline(always)]
    pub fn advance(&mut self, time_ns: u64) {
        if time_ns >= self.slice_end_ns {
            self.end_block();
            self.slice_end_ns = (time_ns - time_ns % SLICE_NS).saturating_add(SLICE_NS);
        }
        self.last_ns = self.last_ns.max(time_ns);
    }

    #[inline(always)]
    pub fn time_ns(&self) -> u64 {
        self.last_ns
    }

    /// When this rises, tables have to be found again.
    #[inline(always)]
    pub fn blocks_ended(&self) -> u64 {
        self.blocks_ended
    }

    /// The table for a row like `sample`, which must be pushed next.
    pub fn table_for(&mut self, sample: &Row) -> TableIndex {
        self.packer.table_for(sample)
    }

    /// Adds a row to `table`, with the cells that `fill` gives.
    #[inline(always)]
    pub fn push_cells(&mut self, table: TableIndex, fill: impl FnOnce(&mut Cells<'_>)) {
        self.packer.push_cells(self.last_ns, None, table, fill);
    }

    /// Adds `rows` to the `table` that the last one went to, while their times lie in its slice. Returns how many.
    #[inline(always)]
    pub fn push_run<R>(
        &mut self,
        table: TableIndex,
        rows: impl Iterator<Item = (u64, R)>,
        fill: impl Fn(R, &mut Cells<'_>),
    ) -> usize {
        let (end_ns, mut count) = (self.slice_end_ns, 0);
        let rows = rows.take_while(|(time_ns, _)| *time_ns < end_ns).inspect(|_| count += 1);
        self.last_ns = self.packer.push_run(table, rows, fill);
        count
    }

    pub(super) fn push(&mut self, time_ns: u64, row: &Row, is_at_site: bool) {
        self.advance(time_ns);
        self.packer.push(self.last_ns, None, row, is_at_site);
        if self.packer.size() >= FRAME_TARGET {
            self.end_block();
        }
    }

    #[inline(never)]
    fn end_block(&mut self) {
        self.blocks.extend(self.packer.finish().filter(|_| !self.is_closed));
        self.blocks_ended += 1;
    }

    /// Moves its tallies to `batch`, and the blocks of the slices before `end`. Returns their weight.
    fn take(&mut self, end: u64, batch: &mut Batch) -> usize {
        if self.last_ns / SLICE_NS < end {
            self.end_block();
        }
        let due = self.blocks.partition_point(|block| slice_of(block) < end);
        batch.blocks.extend(self.blocks.drain(..due));
        batch.tallies.extend(self.tallies.drain());
        self.weights.drain(..due.min(self.weights.len())).sum()
    }
}

fn slice_of(block: &Block) -> u64 {
    block.time_ns.least / SLICE_NS
}

/// Rows that no later one can come before, and hits without a row.
#[derive(Default)]
pub(super) struct Batch {
    blocks: Vec<Block>,
    pub tallies: Vec<(SiteId, Totals)>,
}

impl Batch {
    /// The blocks of each slice, in order of time.
    pub fn slices(&self) -> impl Iterator<Item = &[Block]> {
        self.blocks.chunk_by(|one, next| slice_of(one) == slice_of(next))
    }
}

impl Pending {
    pub fn new(cpus: u32) -> Self {
        let vcpus = (0..=cpus.clamp(1, 256)).map(|_| Aligned::default()).collect();
        let (weight, is_delivered, taken, start) = Default::default();
        Self { vcpus, weight, is_delivered, taken, start }
    }

    pub fn now(&self) -> u64 {
        self.start.get().map_or(0, |start| start.elapsed().as_nanos() as u64)
    }

    /// From now on rows are unpacked for subscribers, so fewer may wait.
    pub fn expect_deliveries(&self) {
        self.is_delivered.store(true, Relaxed);
    }

    fn rows(&self, vcpu: u32) -> MutexGuard<'_, VcpuRows> {
        lock(&self.vcpus[(vcpu as usize).min(self.vcpus.len() - 1)].0)
    }

    /// Runs `change`, and wakes the `writer` as blocks gather. Then it waits while that is behind.
    #[inline]
    pub fn change<T>(&self, vcpu: u32, writer: &Thread, change: impl FnOnce(&mut VcpuRows) -> T) -> T {
        let mut rows = self.rows(vcpu);
        let result = change(&mut rows);
        if rows.blocks.len() > rows.weights.len() {
            self.weigh(&mut rows, writer);
        }
        // The writer may be waiting for this vCPU's horizon.
        let may_wait = rows.horizon.is_none();
        drop(rows);
        if may_wait && self.weight.load(Relaxed) >= CAPACITY {
            self.wait_for_room(writer);
        }
        result
    }

    fn weigh(&self, VcpuRows { blocks, weights, .. }: &mut VcpuRows, writer: &Thread) {
        for block in &blocks[weights.len()..] {
            let unpacked = block.rows() * DELIVERED_ROW + block.cells * DELIVERED_CELL + block.string_bytes;
            let size = if self.is_delivered.load(Relaxed) { unpacked } else { block.bytes.len() };
            let weight = size + size_of_val(&block.tables[..]);
            let before = self.weight.fetch_add(weight, Relaxed);
            weights.push(weight);
            if before / FRAME_TARGET != (before + weight) / FRAME_TARGET {
                writer.unpark();
            }
        }
    }

    fn wait_for_room(&self, writer: &Thread) {
        const RETRY: Duration = Duration::from_millis(2);
        // A subscriber that leaves a marker must not wait for its own thread.
        while self.weight.load(Relaxed) >= CAPACITY && thread::current().id() != writer.id() {
            writer.unpark();
            // The blocks may be waiting for another vCPU's horizon, which wakes nobody as it moves.
            drop(self.taken.1.wait_timeout(lock(&self.taken.0), RETRY).unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Puts the vCPU's horizon at now, and returns that.
    pub fn set_horizon(&self, vcpu: u32) -> u64 {
        let mut rows = self.rows(vcpu);
        *rows.horizon.insert(self.now())
    }

    pub fn tally(&self, vcpu: u32, site: SiteId, why: Unrecorded, hits: u64) {
        let mut rows = self.rows(vcpu);
        let totals = rows.tallies.entry(site).or_default();
        let total = match why {
            Unrecorded::Filtered => &mut totals.filtered,
            Unrecorded::ConditionFaulted => &mut totals.condition_faults,
            Unrecorded::Counted => &mut totals.counted,
        };
        *total = total.saturating_add(hits);
    }

    pub fn drain(&self) -> Batch {
        self.hold().0
    }

    /// As [`Self::drain`], and keeps new rows out until the guards are dropped.
    pub fn hold(&self) -> (Batch, Vec<MutexGuard<'_, VcpuRows>>) {
        let mut held = Vec::from_iter(self.vcpus.iter().map(|rows| lock(&rows.0)));
        let horizon = held.iter().filter_map(|rows| Some(rows.horizon?.max(rows.last_ns))).min();
        let horizon = horizon.filter(|horizon| held.iter().any(|rows| rows.last_ns > *horizon));
        (self.take(&mut held, horizon.map_or(u64::MAX, |horizon| horizon / SLICE_NS)), held)
    }

    /// Takes everything, and discards whatever comes later.
    pub fn close(&self) -> Batch {
        let mut held = Vec::from_iter(self.vcpus.iter().map(|rows| lock(&rows.0)));
        let batch = self.take(&mut held, u64::MAX);
        held.iter_mut().for_each(|rows| rows.is_closed = true);
        batch
    }

    fn take(&self, held: &mut [MutexGuard<'_, VcpuRows>], end: u64) -> Batch {
        let mut batch = Batch::default();
        self.weight.fetch_sub(held.iter_mut().map(|rows| rows.take(end, &mut batch)).sum(), Relaxed);
        self.taken.1.notify_all();
        batch.blocks.sort_by_key(slice_of);
        batch
    }
}
