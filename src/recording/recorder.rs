//! Recording a run: what the vCPU threads call, and the thread that takes their rows to the disk.

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{io, mem};

use super::branches::{ChunkHead, Fact};
use super::cargo::{Cargo, Slim};
use super::catalog::{Field, Item, Module, Site};
use super::lanes::{Batch, HOST, Lanes};
use super::model::*;
use super::reader::Recording;
use super::record::Record;
use super::registry::Registry;
use super::row::{Row, Unrecorded};
use super::sink::Sink;
use super::timeline::{Change, Transition};
use crate::addr::VirtAddr;
use crate::error::{Context, Error, Result};
use crate::sync::lock;

/// How long a row may wait before it is in the file.
const FLUSH_INTERVAL: Duration = Duration::from_millis(200);
const SYMBOLS_PER_ITEM: usize = 1024;

type Subscriber = Box<dyn FnMut(&[Record]) + Send>;

pub(crate) struct Recorder {
    pub(super) shared: Arc<Shared>,
    thread: Thread,
    handle: Mutex<Option<JoinHandle<()>>>,
}

/// Locks are taken in the order sink, lanes, registry.
pub(super) struct Shared {
    pub sink: Mutex<Sink>,
    lanes: Lanes,
    registry: Mutex<Registry>,
    subscribers: Mutex<Vec<Subscriber>>,
    failure: OnceLock<Error>,
    on_failure: Box<dyn Fn() + Send + Sync>,
    stopping: AtomicBool,
}

impl Recorder {
    /// Records to `path`, or to a file without a name. `on_failure` is called once if a write fails.
    pub fn create(path: Option<&Path>, header: Header, on_failure: Box<dyn Fn() + Send + Sync>) -> Result<Self> {
        let shared = Arc::new(Shared {
            lanes: Lanes::new(header.cpus),
            sink: Sink::create(path, header)?.into(),
            registry: Mutex::default(),
            subscribers: Mutex::default(),
            failure: OnceLock::new(),
            on_failure,
            stopping: false.into(),
        });
        let for_thread = Arc::clone(&shared);
        let handle = thread::Builder::new().name("recorder".into()).spawn(move || for_thread.write_until_stopped());
        let handle = handle.context("cannot start the recorder's thread")?;
        Ok(Self { shared, thread: handle.thread().clone(), handle: Some(handle).into() })
    }

    /// Writes out the probes, so that they are known however soon the run is killed, and makes now the time zero.
    pub fn start_clock(&self) {
        // `finish` reports a failure.
        let _ = self.shared.with_sink(|sink| self.shared.write(sink, self.shared.lanes.drain(), true));
        self.shared.lanes.start.get_or_init(Instant::now);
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
        lock(&self.shared.registry).field(Field { name: name.into(), type_name: type_name.map(Into::into) })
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

    /// Replaces any earlier graph with the same entry.
    pub fn add_graph(&self, graph: FunctionGraph) {
        self.add(Item::Graph(graph));
    }

    pub fn never_returned(&self, id: u64) {
        self.add(Item::NeverReturned(id));
    }

    /// Adds to the timeline.
    pub fn transition(&self, vcpu: u32, change: Change) {
        // Stamped under the lock, so that the timeline is in order.
        let mut registry = lock(&self.shared.registry);
        registry.transition(Transition { time_ns: self.shared.lanes.now(), vcpu, change });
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
        self.shared.lanes.now()
    }

    /// Stamps `row`, on its vCPU's thread. Like the next three, it blocks while the disk is behind.
    pub fn record(&self, mut row: Row) {
        self.push(row.vcpu, Cargo::whole(&mut row), None, None);
    }

    /// Stamps `row`, on any thread.
    pub fn record_from_host(&self, mut row: Row) {
        self.push(HOST, Cargo::whole(&mut row), None, None);
    }

    /// Records a row at its site's address, at `time_ns` or now, and returns that time. `since` gives it a duration.
    pub fn record_hit(&self, row: &mut Row, time_ns: Option<u64>, since: Option<u64>) -> u64 {
        let vcpu = row.vcpu;
        let slim = Slim::of(row).filter(|_| since.is_none());
        self.push(vcpu, slim.map_or_else(|| Cargo::whole(row), |slim| Cargo::Slim(vcpu as u8, slim)), time_ns, since)
    }

    /// Records some rows, each with its time.
    #[inline]
    pub fn record_slim(&self, vcpu: u32, rows: impl Iterator<Item = (u64, Slim)>) {
        let rows = rows.map(|(time_ns, slim)| (time_ns, Cargo::Slim(vcpu as u8, slim)));
        self.shared.lanes.fill(vcpu, &self.thread, |lane| lane.extend(rows));
    }

    fn push(&self, lane: u32, mut cargo: Cargo, time_ns: Option<u64>, since: Option<u64>) -> u64 {
        self.shared.lanes.fill(lane, &self.thread, |lane| {
            // Stamped under the lane's lock, so that a drain finds every row that is older than its watermark.
            let time_ns = time_ns.unwrap_or_else(|| self.now());
            since.into_iter().for_each(|since| cargo.add_duration(time_ns.saturating_sub(since)));
            lane.extend([(time_ns, cargo)].into_iter());
            time_ns
        })
    }

    /// Holds back all later rows, since `vcpu` may come with rows from as far back as now. Returns that time.
    pub fn expect_rows(&self, vcpu: u32) -> u64 {
        self.shared.lanes.set_horizon(vcpu, true)
    }

    pub fn expect_no_rows(&self, vcpu: u32) {
        self.shared.lanes.set_horizon(vcpu, false);
    }

    /// Accounts for a hit that has no row.
    pub fn tally(&self, vcpu: u32, site: SiteId, why: Unrecorded) {
        self.tally_many(vcpu, site, why, 1);
    }

    pub fn tally_many(&self, vcpu: u32, site: SiteId, why: Unrecorded, hits: u64) {
        self.shared.lanes.tally(vcpu, site, why, hits);
    }

    /// Evicts all of the module's records so far.
    pub fn clear(&self, module: ModuleId) {
        // `finish` reports a failure.
        let _ = self.shared.with_sink(|sink| {
            self.shared.write(sink, self.shared.lanes.drain(), true)?;
            if self.shared.stopping.load(Ordering::Acquire) { Ok(()) } else { sink.clear(module) }
        });
    }

    /// Hands every record from now on to `subscriber`, on the recorder's thread.
    pub fn subscribe(&self, subscriber: Subscriber) {
        lock(&self.shared.subscribers).push(subscriber);
        lock(&self.shared.sink).outbox.get_or_insert_default();
    }

    /// Everything recorded so far.
    pub fn snapshot(&self) -> Result<Recording> {
        let (file, length, path) = self.shared.with_sink(|sink| {
            self.shared.write(sink, self.shared.lanes.drain(), true)?;
            Ok((sink.writer.out.try_clone()?, sink.writer.length, sink.path.clone()))
        })?;
        Recording::read(file, length, path, true)
    }

    /// Completes the file. Later calls only read it again.
    pub fn finish(&self, end: End) -> Result<Recording> {
        if self.stop() {
            let closed = self.shared.with_sink(|sink| {
                self.shared.write(sink, self.shared.lanes.close(), true)?;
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
            let _ = self.shared.with_sink(|sink| self.shared.write(sink, self.shared.lanes.close(), true));
        }
    }
}

impl Shared {
    fn write_until_stopped(&self) {
        let mut due = Instant::now() + FLUSH_INTERVAL;
        while !self.stopping.load(Ordering::Acquire) {
            thread::park_timeout(due.saturating_duration_since(Instant::now()));
            let is_due = Instant::now() >= due;
            if is_due {
                due = Instant::now() + FLUSH_INTERVAL;
            }
            let written = self.with_sink(|sink| {
                if sink.writer.length < sink.compact_at || !sink.evicts() {
                    return self.write(sink, self.lanes.drain(), is_due);
                }
                // With the lanes held, no row grows old in memory while the copy is made.
                let (batch, _held) = self.lanes.hold();
                self.write(sink, batch, true)?;
                sink.compact();
                Ok(())
            });
            if written.is_err() {
                lock(&self.registry).pending.clear();
            }
            self.deliver();
        }
    }

    /// The items are taken after the rows were, so they include all that the rows refer to.
    fn write(&self, sink: &mut Sink, mut batch: Batch, flush: bool) -> io::Result<()> {
        let items = mem::take(&mut lock(&self.registry).pending);
        sink.write(items, &mut batch, flush)?;
        self.lanes.recycle(batch);
        Ok(())
    }

    /// Runs `work` unless a write has failed before. The first failure ends the recording.
    fn with_sink<T>(&self, work: impl FnOnce(&mut Sink) -> io::Result<T>) -> Result<T> {
        let mut sink = lock(&self.sink);
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        work(&mut sink).map_err(|cause| {
            let failure = Error::new(format!(
                "cannot write {}: {cause}; the records so far are readable; make room, or limit the recording with `max_records`",
                sink.name()
            ));
            self.failure.get_or_init(|| failure.clone());
            self.lanes.close();
            drop(sink);
            (self.on_failure)();
            failure
        })
    }

    /// Calls the subscribers with no lock held, so that they may use the recorder.
    fn deliver(&self) {
        let records = lock(&self.sink).outbox.as_mut().map(mem::take).unwrap_or_default();
        if records.is_empty() {
            return;
        }
        let mut subscribers = mem::take(&mut *lock(&self.subscribers));
        subscribers.retain_mut(|subscriber| {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| subscriber(&records)));
            outcome.inspect_err(|_| lock(&self.registry).note("a subscriber panicked and was removed".into())).is_ok()
        });
        lock(&self.subscribers).splice(..0, subscribers);
    }
}
