//! The 16550 serial port.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use vm_superio::Trigger;
use vm_superio::serial::NoEvents;

use crate::sync::lock;
use crate::vm::bus::{Device, Irq, Response};
use crate::vm::console::Console;

pub(in crate::vm) const PORTS: Range<u16> = 0x3f8..0x400;
pub(in crate::vm) const IRQ: u32 = 4;

const DATA: u8 = 0;
const INTERRUPT_CAUSE: u64 = 2;
const LINE_STATUS: u64 = 5;
const INTERRUPT_ON_INPUT: u8 = 1;
const HAS_INPUT: u8 = 1;
const CAUSE_IS_NONE: u8 = 0xc1;
const CAUSE_IS_INPUT: u8 = 0xc4;

pub(crate) struct Serial {
    port: Mutex<vm_superio::Serial<Irq, NoEvents, Console>>,
    /// How often the guest has read the line status since it last wrote. Nothing is ordered by it.
    polls: AtomicU32,
}

impl Trigger for Irq {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}

impl Device for Serial {
    fn name(&self) -> &'static str {
        "serial"
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        self.polls.fetch_add((offset == LINE_STATUS).into(), Relaxed);
        let mut port = lock(&self.port);
        bytes[0] = port.read(offset as u8);
        // vm-superio forgets the cause at the first byte that is read, but Linux pauses after 256 and asks again.
        if (offset, bytes[0]) == (INTERRUPT_CAUSE, CAUSE_IS_NONE)
            && port.read(LINE_STATUS as u8) & HAS_INPUT != 0
            && port.state().interrupt_enable & INTERRUPT_ON_INPUT != 0
        {
            bytes[0] = CAUSE_IS_INPUT;
        }
        Response::Done
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        self.polls.store(0, Relaxed);
        // It fails only for a full FIFO in loopback mode, where a real port drops the byte too.
        let mut port = lock(&self.port);
        let _ = port.write(offset as u8, bytes[0]);
        if port.writer_mut().take_written() { Response::Printed } else { Response::Done }
    }
}

impl Serial {
    pub(in crate::vm) fn new(irq: Irq, console: Console) -> Self {
        Self { port: vm_superio::Serial::new(irq, console).into(), polls: 0.into() }
    }

    /// Gives the guest as much of `input` as the FIFO has room for, and returns how much that was.
    pub fn receive(&self, input: &[u8]) -> usize {
        lock(&self.port).enqueue_raw_bytes(input).unwrap_or(0)
    }

    /// How many bytes the guest has yet to read.
    pub fn unread(&self) -> usize {
        lock(&self.port).state().in_buffer.len()
    }

    /// Takes back the input, if it is still exactly `length` bytes.
    pub fn withdraw(&self, length: usize) -> bool {
        const DIVISOR_IS_SELECTED: u8 = 0x80;
        let mut port = lock(&self.port);
        let state = port.state();
        let is_untouched = state.in_buffer.len() == length && state.line_control & DIVISOR_IS_SELECTED == 0;
        (0..length).filter(|_| is_untouched).for_each(|_| _ = port.read(DATA));
        is_untouched
    }

    /// Whether a driver has opened the port. Until then, one that starts up would throw input away.
    pub fn is_open(&self) -> bool {
        const READY_FOR_INPUT: u8 = 2;
        let state = lock(&self.port).state();
        state.interrupt_enable & INTERRUPT_ON_INPUT != 0 && state.modem_control & READY_FOR_INPUT != 0
    }

    /// Whether the guest has raised OUT1, a line that no driver uses by itself.
    pub fn has_raised_out1(&self) -> bool {
        const OUT1: u8 = 4;
        lock(&self.port).state().modem_control & OUT1 != 0
    }

    /// Whether the guest seems to wait for input. To send, it never has to look at the status more than twice.
    pub fn is_listening(&self) -> bool {
        self.polls.load(Relaxed) > 4 || lock(&self.port).state().interrupt_enable & INTERRUPT_ON_INPUT != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_is_a_cause_of_interrupts_until_all_of_it_is_read() {
        let serial = Serial::new(Irq(Box::new(drop)), Console::new(std::io::sink()));
        let read = |offset| {
            let mut byte = [0];
            serial.read(offset, &mut byte);
            byte[0]
        };
        serial.receive(b"ab");
        assert_eq!(read(2), 0xc1);
        serial.write(1, &[1]);
        assert_eq!([2, 0, 2, 0, 2].map(read), [0xc4, b'a', 0xc4, b'b', 0xc1]);
    }
}
