//! The 16550 serial port.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;
use vm_superio::Trigger;
use vm_superio::serial::NoEvents;

use crate::sync::lock;

pub(in crate::vm) const PORTS: Range<u16> = 0x3f8..0x400;
const IRQ: u32 = 4;

pub(crate) struct Serial(Mutex<vm_superio::Serial<Line, NoEvents, Output>>);

struct Line(Arc<VmFd>);

impl Trigger for Line {
    type E = kvm_ioctls::Error;

    fn trigger(&self) -> Result<(), Self::E> {
        super::interrupts::pulse(&self.0, IRQ)
    }
}

/// The device flushes after every byte; this leaves flushing to the ticks, and hides a closed pipe from the guest.
struct Output(io::LineWriter<Box<dyn Write + Send>>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.0.write_all(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Serial {
    pub(super) fn new(vm: Arc<VmFd>, output: Box<dyn Write + Send>) -> Self {
        Self(vm_superio::Serial::new(Line(vm), Output(io::LineWriter::new(output))).into())
    }

    pub(super) fn read(&self, port: u16) -> u8 {
        lock(&self.0).read((port - PORTS.start) as u8)
    }

    pub(super) fn write(&self, port: u16, byte: u8) {
        // It fails only for a full FIFO in loopback mode, where a real port drops the byte too.
        let _ = lock(&self.0).write((port - PORTS.start) as u8, byte);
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
