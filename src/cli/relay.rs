//! Output that a reader who has stopped reading cannot turn into a hang.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// With this much waiting, a writer waits too.
const CAPACITY: usize = 64 << 10;
/// The reader is seen to make progress each time it has taken this much.
const STEP: usize = 4096;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a reader has to take what is left, once the run is to end at once.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// Hands bytes to a thread that writes them. Nothing is lost, unless [`finish`](Self::finish) says so.
#[derive(Clone)]
pub(super) struct Relay(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    must_end: Box<dyn Fn() -> bool + Send + Sync>,
}

#[derive(Default)]
struct State {
    waiting: Vec<u8>,
    /// Those bytes, and the ones that the thread has taken and not yet written.
    unwritten: usize,
}

impl Relay {
    /// Writers stop waiting for the reader of `sink` once `must_end` holds.
    pub fn new(
        sink: impl Write + Send + 'static,
        must_end: impl Fn() -> bool + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let shared =
            Arc::new(Shared { state: Mutex::default(), changed: Condvar::new(), must_end: Box::new(must_end) });
        let for_thread = shared.clone();
        std::thread::Builder::new().name("output".into()).spawn(move || for_thread.pass_on(sink))?;
        Ok(Self(shared))
    }

    /// Waits for the reader to take everything, and returns how many bytes it gave up on.
    pub fn finish(&self) -> usize {
        let mut state = self.0.wait_for_room(0);
        let start = Instant::now();
        while state.unwritten > 0 && start.elapsed() < LAST_CHANCE {
            state = self.0.wait_briefly(state);
        }
        state.unwritten
    }
}

impl Shared {
    fn wait_briefly<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner).0
    }

    fn wait_for_room(&self, most: usize) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        while state.unwritten > most && !(self.must_end)() {
            state = self.wait_briefly(state);
        }
        state
    }

    fn pass_on(&self, mut sink: impl Write) {
        loop {
            let ready = self.changed.wait_while(lock(&self.state), |state| state.waiting.is_empty());
            let bytes = std::mem::take(&mut ready.unwrap_or_else(PoisonError::into_inner).waiting);
            for step in bytes.chunks(STEP) {
                // A reader that has gone away is no reason to end the run.
                let _ = sink.write_all(step).and_then(|()| sink.flush());
                lock(&self.state).unwritten -= step.len();
                self.changed.notify_all();
            }
        }
    }
}

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.0.wait_for_room(CAPACITY);
        state.waiting.extend(bytes);
        state.unwritten += bytes.len();
        self.0.changed.notify_all();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_reader_gets_every_byte_and_a_stalled_one_is_left_behind() {
        let bytes = Vec::from_iter((0..1_000_000u32).map(|number| (number % 251) as u8));
        let (mut reader, writer) = io::pipe().unwrap();
        let mut patient = Relay::new(writer, || false).unwrap();
        let mut read = vec![0; bytes.len()];
        std::thread::scope(|scope| {
            scope.spawn(|| reader.read_exact(&mut read).unwrap());
            bytes.chunks(999).for_each(|chunk| patient.write_all(chunk).unwrap());
            assert_eq!(patient.finish(), 0);
        });
        assert!(read == bytes);

        let (_stalled, writer) = io::pipe().unwrap();
        let mut impatient = Relay::new(writer, || true).unwrap();
        bytes.chunks(999).for_each(|chunk| impatient.write_all(chunk).unwrap());
        assert!(impatient.finish() > 0);
    }
}
