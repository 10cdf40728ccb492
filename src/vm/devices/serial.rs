//! The 16550 serial port.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Mutex;

use vm_superio::Trigger;
use vm_superio::serial::NoEvents;

use crate::error::{Error, Result};
use crate::sync::lock;
use crate::vm::bus::{Device, Irq, Response};

pub(in crate::vm) const PORTS: Range<u16> = 0x3f8..0x400;
pub(in crate::vm) const IRQ: u32 = 4;

/// Where the guest's output goes.
pub(crate) type Console = Box<dyn Write + Send>;

pub(crate) struct Serial(Mutex<vm_superio::Serial<Irq, NoEvents, Output>>);

impl Trigger for Irq {
    type E = Error;

    fn trigger(&self) -> Result<()> {
        self.pulse()
    }
}

/// The device flushes after every byte; this leaves flushing to the ticks, and hides a closed pipe from the guest.
struct Output(io::LineWriter<Console>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.0.write_all(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Device for Serial {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> bool {
        bytes[0] = lock(&self.0).read(offset as u8);
        true
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        // It fails only for a full FIFO in loopback mode, where a real port drops the byte too.
        let _ = lock(&self.0).write(offset as u8, bytes[0]);
        Response::Done
    }
}

impl Serial {
    pub(in crate::vm) fn new(irq: Irq, output: Console) -> Self {
        Self(vm_superio::Serial::new(irq, Output(io::LineWriter::new(output))).into())
    }

    /// Gives the guest as much of `input` as the FIFO has room for, and returns how much that was.
    pub fn receive(&self, input: &[u8]) -> usize {
        lock(&self.0).enqueue_raw_bytes(input).unwrap_or(0)
    }

    /// Whether a driver has opened the port. Until then, one that starts up would throw input away.
    pub fn is_open(&self) -> bool {
        const INTERRUPT_ON_INPUT: u8 = 1;
        const READY_FOR_INPUT: u8 = 2;
        let state = lock(&self.0).state();
        state.interrupt_enable & INTERRUPT_ON_INPUT != 0 && state.modem_control & READY_FOR_INPUT != 0
    }

    pub fn flush(&self) {
        // Whoever has the lock is writing, and perhaps waiting for a slow reader.
        if let Ok(mut serial) = self.0.try_lock() {
            let _ = serial.writer_mut().0.flush();
        }
    }
}
