//! The recorder's thread, which takes packed rows to the file and to subscribers.

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::pending::{Batch, Pending};
use super::registry::Registry;
use super::sink::Sink;
use crate::error::{Error, Result};
use crate::recording::format::model::*;
use crate::recording::read::record::Record;
use crate::sync::lock;

/// How long a row may wait before it is in the file.
const FLUSH_INTERVAL: Duration = Duration::from_millis(200);

pub(super) type Subscriber = Box<dyn FnMut(&[Record]) + Send>;

/// What the thread shares with the [`Recorder`](super::recorder::Recorder).
///
/// Locks are taken in the order sink, pending rows, registry.
pub(super) struct WriterThread {
    pub sink: Mutex<Sink>,
    pub pending: Pending,
    pub registry: Mutex<Registry>,
    pub subscribers: Mutex<Vec<Subscriber>>,
    failure: OnceLock<Error>,
    on_failure: Box<dyn Fn() + Send + Sync>,
    pub stopping: AtomicBool,
}

impl WriterThread {
    pub fn new(path: Option<&Path>, header: Header, on_failure: Box<dyn Fn() + Send + Sync>) -> Result<Self> {
        Ok(Self {
            pending: Pending::new(header.cpus),
            sink: Sink::create(path, header)?.into(),
            registry: Mutex::default(),
            subscribers: Mutex::default(),
            failure: OnceLock::new(),
            on_failure,
            stopping: false.into(),
        })
    }

    pub fn write_until_stopped(&self) {
        let mut due = Instant::now() + FLUSH_INTERVAL;
        while !self.stopping.load(Ordering::Acquire) {
            thread::park_timeout(due.saturating_duration_since(Instant::now()));
            let is_due = Instant::now() >= due;
            if is_due {
                due = Instant::now() + FLUSH_INTERVAL;
            }
            let written = self.with_sink(|sink| {
                if sink.writer.length < sink.compact_at || !sink.evicts {
                    return self.write(sink, self.pending.drain(), is_due);
                }
                // With new rows kept out, no row grows old in memory while the copy is made.
                let (batch, _held) = self.pending.hold();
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
    pub fn write(&self, sink: &mut Sink, batch: Batch, flush: bool) -> io::Result<()> {
        let items = mem::take(&mut lock(&self.registry).pending);
        sink.write(items, &batch, flush)
    }

    /// Runs `work` unless a write has failed before. The first failure ends the recording.
    pub fn with_sink<T>(&self, work: impl FnOnce(&mut Sink) -> io::Result<T>) -> Result<T> {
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
            self.pending.close();
            drop(sink);
            (self.on_failure)();
            failure
        })
    }

    /// Calls the subscribers with no lock held, so that they may use the recorder.
    pub fn deliver(&self) {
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
