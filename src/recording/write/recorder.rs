//! Recording a run: what the vCPU threads call.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::Instant;

use super::pending::{Batch, HOST, VcpuRows};
use super::writer_thread::{Subscriber, WriterThread};
use crate::addr::VirtAddr;
use crate::error::{Context, Result};
use crate::fields::TypeLayout;
use crate::recording::format::branches::{ChunkHead, Fact};
use crate::recording::format::catalog::{Field, Item, Module, Site};
use crate::recording::format::model::*;
use crate::recording::format::row::{Detail, Row, Unrecorded};
use crate::recording::format::timeline::{Change, Transition};
use crate::recording::read::Recording;
use crate::sync::lock;

const SYMBOLS_PER_ITEM: usize = 1024;

/// The entry that a return belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Since {
    pub time_ns: u64,
    /// How long the guest has run since then, and by how much that may be off. `None` if the entry was on another vCPU.
    pub net_ns: Option<(u64, u64)>,
}

pub(crate) struct Recorder {
    pub(super) shared: Arc<WriterThread>,
    thread: Thread,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Recorder {
    /// Records to `path`, or to a file without a name. `on_failure` is called once if a write fails.
    pub fn create(path: Option<&Path>, header: Header, on_failure: Box<dyn Fn() + Send + Sync>) -> Result<Self> {
        let shared = Arc::new(WriterThread::new(path, header, on_failure)?);
        let for_thread = Arc::clone(&shared);
        let handle = thread::Builder::new().name("recorder".into()).spawn(move || for_thread.write_until_stopped());
        let handle = handle.context("cannot start the recorder's thread")?;
        Ok(Self { shared, thread: handle.thread().clone(), handle: Some(handle).into() })
    }

    /// Writes out the probes, so that they are known however soon the run is killed, and makes now the time zero.
    pub fn start_clock(&self) {
        // `finish` reports a failure.
        let _ = self.shared.with_sink(|sink| self.shared.write(sink, self.shared.pending.drain(), true));
        self.shared.pending.start.get_or_init(Instant::now);
    }

    pub fn add_module(&self, name: &str, max_records: Option<u64>) -> ModuleId {
        lock(&self.shared.registry).module(Module { name: name.into(), max_records })
    }

    pub fn add_probe(&self, probe: ProbeInfo) -> ProbeId {
        lock(&self.shared.registry).probe(probe)
    }

    /// Replaces what was said of the probe.
    pub fn describe_probe(&self, id: ProbeId, probe: ProbeInfo) {
        self.add(Item::Probe(id, probe));
    }

    pub fn field(&self, name: &str, type_name: Option<&str>) -> FieldId {
        self.typed_field(name, type_name, None)
    }

    /// A field whose values readers decode by `layout`.
    pub fn typed_field(&self, name: &str, type_name: Option<&str>, layout: Option<Arc<TypeLayout>>) -> FieldId {
        lock(&self.shared.registry).field(Field { name: name.into(), type_name: type_name.map(Into::into) }, layout)
    }

    pub fn place(&self, place: Place) -> PlaceId {
        lock(&self.shared.registry).place(place)
    }

    pub fn add_site(&self, probe: ProbeId, addr: VirtAddr, place: Option<PlaceId>, phase: Phase) -> SiteId {
        lock(&self.shared.registry).site(Site { probe, addr, place, phase })
    }

    pub fn site_armed(&self, site: SiteId) {
        lock(&self.shared.registry).armed(site);
    }

    /// `None` once the recording holds too many different stacks.
    pub fn stack(&self, frames: &[(VirtAddr, Option<PlaceId>)]) -> Option<StackId> {
        lock(&self.shared.registry).stack(frames)
    }

    /// Takes names, addresses and sizes.
    pub fn add_symbols(&self, symbols: Vec<(String, VirtAddr, u64)>) {
        symbols.chunks(SYMBOLS_PER_ITEM).for_each(|chunk| self.add(Item::Symbols(chunk.into())));
    }

    pub fn add_mangled(&self, names: Vec<(String, VirtAddr)>) {
        names.chunks(SYMBOLS_PER_ITEM).for_each(|chunk| self.add(Item::Mangled(chunk.into())));
    }

    pub fn add_image(&self, image: ImageInfo) {
        self.add(Item::Image(image));
    }

    pub fn add_lines(&self, entry: VirtAddr, lines: Vec<FileLines>) {
        self.add(Item::Lines(entry, lines));
    }

    /// Replaces any earlier graph with the same entry.
    pub fn add_graph(&self, graph: FunctionGraph) {
        self.add(Item::Graph(graph));
    }

    pub fn never_returned(&self, id: u64) {
        self.add(Item::NeverReturned(id));
    }

    /// Marks an open call whose module has stopped.
    pub fn tracing_stopped(&self, module: ModuleId, id: u64) {
        self.add(Item::TracingStopped(module, id));
    }

    pub fn module_stopped(&self, module: ModuleId, cause: StopCause) {
        self.add(Item::Stopped(module, cause));
    }

    /// Adds to the timeline.
    pub fn transition(&self, vcpu: u32, change: Change) {
        // Stamped under the lock, so that the timeline is in order.
        let mut registry = lock(&self.shared.registry);
        registry.transition(Transition { time_ns: self.shared.pending.now(), vcpu, change });
    }

    pub fn add_guest_times(&self, vcpu: u32, times: Vec<(u64, u64)>) {
        if !times.is_empty() {
            self.add(Item::GuestTimes(vcpu, times));
        }
    }

    pub fn add_fact(&self, fact: Fact) {
        self.add(Item::Branches(fact));
    }

    /// Writes some of a stream of the branch trace, after the facts that it needs. Blocks while the disk is behind.
    pub fn add_chunk(&self, head: ChunkHead, bytes: &[u8]) {
        // `finish` reports a failure.
        let _ = self.shared.with_sink(|sink| {
            self.shared.write(sink, Batch::default(), true)?;
            sink.writer.chunk(head, bytes)
        });
    }

    fn add(&self, item: Item) {
        lock(&self.shared.registry).pending.push(item);
    }

    /// Keeps a warning for whoever reads the recording. Equal notes are kept once.
    pub fn note(&self, note: String) {
        lock(&self.shared.registry).note(note);
    }

    /// Nanoseconds since the guest started.
    pub fn now(&self) -> u64 {
        self.shared.pending.now()
    }

    /// Records `row` now, on its vCPU's thread, and returns that time. Like the next three, it blocks while the disk is behind.
    pub fn record(&self, mut row: Row) -> u64 {
        self.record_elsewhere(&mut row, None, None)
    }

    /// As [`Self::record`], on any thread.
    pub fn record_from_host(&self, mut row: Row) -> u64 {
        self.push(HOST, &mut row, false, None, None)
    }

    /// Records a row at its site's address, at `time_ns` or now, and returns that time. `since` gives it a duration.
    pub fn record_hit(&self, row: &mut Row, time_ns: Option<u64>, since: Option<Since>) -> u64 {
        self.push(row.vcpu, row, true, time_ns, since)
    }

    /// The same for a row at any address.
    pub fn record_elsewhere(&self, row: &mut Row, time_ns: Option<u64>, since: Option<Since>) -> u64 {
        self.push(row.vcpu, row, false, time_ns, since)
    }

    fn push(&self, vcpu: u32, row: &mut Row, is_at_site: bool, time_ns: Option<u64>, since: Option<Since>) -> u64 {
        row.limit_size();
        self.with_rows(vcpu, |rows| {
            // Stamped under the lock, so that no row comes before those that the writer has taken.
            let time_ns = time_ns.unwrap_or_else(|| self.now());
            if let Some(since) = since {
                // A wait for the lock is overhead too, so that is whatever the guest has not had.
                let duration_ns = time_ns.saturating_sub(since.time_ns);
                let costs = |(net_ns, margin_ns)| {
                    [Detail::Overhead(duration_ns.saturating_sub(net_ns)), Detail::Margin(margin_ns)]
                };
                row.details.extend(since.net_ns.into_iter().flat_map(costs).chain([Detail::Duration(duration_ns)]));
            }
            rows.push(time_ns, row, is_at_site);
            time_ns
        })
    }

    /// Lets `add` pack rows that are [expected](Self::expect_rows) of `vcpu`. The writer waits for it, so it must be short.
    #[inline]
    pub fn with_rows<T>(&self, vcpu: u32, add: impl FnOnce(&mut VcpuRows) -> T) -> T {
        self.shared.pending.change(vcpu, &self.thread, add)
    }

    /// Keeps all later rows from the file, since `vcpu` may come with rows from as far back as now. Returns that time.
    pub fn expect_rows(&self, vcpu: u32) -> u64 {
        self.shared.pending.set_horizon(vcpu)
    }

    /// Blocks while the disk is behind.
    pub fn expect_no_rows(&self, vcpu: u32) {
        self.with_rows(vcpu, |rows| rows.horizon = None);
    }

    /// Accounts for a hit that has no row.
    pub fn tally(&self, vcpu: u32, site: SiteId, why: Unrecorded) {
        self.tally_many(vcpu, site, why, 1);
    }

    pub fn tally_many(&self, vcpu: u32, site: SiteId, why: Unrecorded, hits: u64) {
        self.shared.pending.tally(vcpu, site, why, hits);
    }

    /// Evicts all of the module's records so far.
    pub fn clear(&self, module: ModuleId) {
        // `finish` reports a failure.
        let _ = self.shared.with_sink(|sink| {
            self.shared.write(sink, self.shared.pending.drain(), true)?;
            if self.shared.stopping.load(Ordering::Acquire) { Ok(()) } else { sink.clear(module) }
        });
    }

    /// Hands every record from now on to `subscriber`, on the recorder's thread.
    pub fn subscribe(&self, subscriber: Subscriber) {
        lock(&self.shared.subscribers).push(subscriber);
        self.shared.pending.expect_deliveries();
        lock(&self.shared.sink).outbox.get_or_insert_default();
    }

    /// Everything recorded so far.
    pub fn snapshot(&self) -> Result<Recording> {
        let (file, length, path) = self.shared.with_sink(|sink| {
            self.shared.write(sink, self.shared.pending.drain(), true)?;
            Ok((sink.writer.out.try_clone()?, sink.writer.length, sink.path.clone()))
        })?;
        // It has just been written, so each segment is checked only when it is read.
        Recording::read(file, length, path, true, &|_| false)
    }

    /// Completes the file. Later calls only read it again.
    pub fn finish(&self, end: End) -> Result<Recording> {
        if self.stop() {
            let closed = self.shared.with_sink(|sink| {
                self.shared.write(sink, self.shared.pending.close(), true)?;
                sink.close(end)
            });
            self.shared.deliver();
            closed?;
        }
        self.snapshot()
    }

    /// Ends the recorder's thread, and says whether it was running.
    fn stop(&self) -> bool {
        let Some(handle) = lock(&self.handle).take() else { return false };
        // Release and Acquire: the thread sees the flag once it wakes.
        self.shared.stopping.store(true, Ordering::Release);
        self.thread.unpark();
        if thread::current().id() != self.thread.id() {
            let _ = handle.join();
        }
        true
    }
}

/// Leaves an incomplete file with every row in it.
impl Drop for Recorder {
    fn drop(&mut self) {
        if self.stop() {
            let _ = self.shared.with_sink(|sink| self.shared.write(sink, self.shared.pending.close(), true));
        }
    }
}
