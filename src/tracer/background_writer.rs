//! Output that a reader who has stopped reading cannot turn into a hang.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Context, Error, Result};
use crate::files;
use crate::sync::lock;

/// With this much waiting, a writer waits too.
const CAPACITY: usize = 64 << 10;
/// The reader is seen to make progress each time it has taken this much.
const STEP: usize = 4096;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a reader has to take what is left, once the run is to end at once.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Whether the user has asked for the run to end, so that no reader of its output is worth waiting for.
#[derive(Default)]
pub(crate) struct Shutdown {
    deadline: Mutex<Option<Instant>>,
    /// A flag alone: nothing else is ordered by it.
    is_asked: AtomicBool,
}

impl Shutdown {
    pub(super) fn start(&self) {
        self.is_asked.store(true, Relaxed);
    }

    pub(super) fn start_after(&self, timeout: Duration) {
        *lock(&self.deadline) = Instant::now().checked_add(timeout);
    }

    fn is_on(&self) -> bool {
        self.is_asked.load(Relaxed) || lock(&self.deadline).is_some_and(|deadline| Instant::now() > deadline)
    }
}

/// Hands bytes to a thread that writes them. Nothing is lost, unless [`finish`](Self::finish) says so.
#[derive(Clone)]
pub(crate) struct BackgroundWriter(Arc<Sender>);

/// The thread ends once this has gone.
struct Sender(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    shutdown: Arc<Shutdown>,
}

#[derive(Default)]
struct State {
    waiting: Vec<u8>,
    /// Those bytes, and the ones that the thread has taken and not yet written.
    unwritten: usize,
    failure: Option<Error>,
    is_grace_over: bool,
    is_closed: bool,
}

impl BackgroundWriter {
    /// Writers stop waiting for the reader of `sink`, which messages call `name`, once `shutdown` is on.
    pub fn new(sink: impl Write + Send + 'static, name: &'static str, shutdown: Arc<Shutdown>) -> Result<Self> {
        let shared = Arc::new(Shared { state: Mutex::default(), changed: Condvar::new(), shutdown });
        let for_thread = shared.clone();
        let thread = std::thread::Builder::new().name("output".into()).spawn(move || for_thread.write_out(sink, name));
        thread.context(format_args!("cannot start a thread for {name}"))?;
        Ok(Self(Sender(shared).into()))
    }

    /// Waits for the reader to take everything, and returns how many bytes it gave up on, or the first failure to write.
    pub fn finish(&self) -> Result<usize> {
        let shared = &self.0.0;
        let mut state = shared.wait_for_room(0);
        let start = Instant::now();
        while state.unwritten > 0 && !state.is_grace_over {
            state = shared.wait_briefly(state);
            state.is_grace_over = start.elapsed() > GRACE_PERIOD;
        }
        state.failure.clone().map_or(Ok(state.unwritten), Err)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        lock(&self.0.state).is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn wait_briefly<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner).0
    }

    fn wait_for_room(&self, most: usize) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        while state.unwritten > most && !self.shutdown.is_on() {
            state = self.wait_briefly(state);
        }
        state
    }

    fn write_out(&self, mut sink: impl Write, name: &str) {
        loop {
            let is_idle = |state: &mut State| state.waiting.is_empty() && !state.is_closed;
            let ready = self.changed.wait_while(lock(&self.state), is_idle);
            let bytes = std::mem::take(&mut ready.unwrap_or_else(PoisonError::into_inner).waiting);
            if bytes.is_empty() {
                return;
            }
            for step in bytes.chunks(STEP) {
                let written = sink.write_all(step).and_then(|()| sink.flush());
                let mut state = lock(&self.state);
                state.unwritten -= step.len();
                // A reader that has gone away, as `head` does, has had all that it wanted.
                if let Some(cause) = written.err().filter(|cause| cause.kind() != ErrorKind::BrokenPipe) {
                    state.failure.get_or_insert_with(|| files::failed_write(name, &cause).into());
                }
                self.changed.notify_all();
            }
        }
    }
}

impl Write for BackgroundWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let shared = &self.0.0;
        let mut state = shared.wait_for_room(CAPACITY);
        state.waiting.extend(bytes);
        state.unwritten += bytes.len();
        shared.changed.notify_all();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;

    use super::*;

    #[test]
    fn a_reader_gets_every_byte_and_a_stalled_one_is_left_behind() {
        let bytes = Vec::from_iter((0..1_000_000u32).map(|number| (number % 251) as u8));
        let (mut reader, writer) = io::pipe().unwrap();
        let mut patient = BackgroundWriter::new(writer, "a pipe", Arc::default()).unwrap();
        let mut read = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| reader.read_to_end(&mut read).unwrap());
            bytes.chunks(999).for_each(|chunk| patient.write_all(chunk).unwrap());
            assert_eq!(patient.finish().unwrap(), 0);
            drop(patient);
        });
        assert!(read == bytes);

        let ((_stalled, writer), shutdown) = (io::pipe().unwrap(), Arc::new(Shutdown::default()));
        let mut impatient = BackgroundWriter::new(writer, "a pipe", shutdown.clone()).unwrap();
        shutdown.start_after(Duration::from_millis(50));
        bytes.chunks(999).for_each(|chunk| impatient.write_all(chunk).unwrap());
        assert!(impatient.finish().unwrap() > 0);
    }

    #[test]
    fn a_full_disk_is_a_failure_and_a_closed_pipe_is_none() {
        let finish = |sink: File| {
            let mut background_writer = BackgroundWriter::new(sink, "it", Arc::default()).unwrap();
            background_writer.write_all(b"text").unwrap();
            background_writer.finish().map_err(|error| error.to_string())
        };
        assert!(finish(File::create("/dev/full").unwrap()).unwrap_err().starts_with("cannot write it: No space"));
        let closed = std::os::fd::OwnedFd::from(io::pipe().unwrap().1);
        assert_eq!(finish(closed.into()), Ok(0));
    }
}
