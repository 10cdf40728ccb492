//! Where the guest's serial port and debug console write.

use std::io::{self, LineWriter, Write};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// It leaves flushing a part of a line to the ticks, and hides a closed pipe from the guest.
#[derive(Clone)]
pub(crate) struct Console {
    output: Arc<Mutex<LineWriter<Box<dyn Write + Send>>>>,
    was_written: bool,
}

impl Console {
    pub fn new(output: impl Write + Send + 'static) -> Self {
        Self { output: Arc::new(Mutex::new(LineWriter::new(Box::new(output)))), was_written: false }
    }

    /// Whether this copy has been written to as a [`Write`] since the last call.
    pub(super) fn take_written(&mut self) -> bool {
        std::mem::take(&mut self.was_written)
    }

    pub fn put(&self, bytes: &[u8]) {
        let _ = lock(&self.output).write_all(bytes);
    }

    pub fn flush_line(&self) {
        // Whoever has the lock is writing, and perhaps waiting for a slow reader.
        if let Ok(mut output) = self.output.try_lock() {
            let _ = output.flush();
        }
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        self.was_written = true;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
