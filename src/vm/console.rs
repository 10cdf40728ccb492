//! Where the guest's serial port and debug console write.

use std::io::{self, LineWriter, Write};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// It leaves flushing a part of a line to the ticks, and hides a closed pipe from the guest.
#[derive(Clone)]
pub(crate) struct Console(Arc<Mutex<LineWriter<Box<dyn Write + Send>>>>);

impl Console {
    pub fn new(output: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(LineWriter::new(Box::new(output)))))
    }

    pub fn put(&self, bytes: &[u8]) {
        let _ = lock(&self.0).write_all(bytes);
    }

    pub fn flush_line(&self) {
        // Whoever has the lock is writing, and perhaps waiting for a slow reader.
        if let Ok(mut output) = self.0.try_lock() {
            let _ = output.flush();
        }
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
