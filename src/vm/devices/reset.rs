//! The PC's ways to reset.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::vm::Ending;
use crate::vm::bus::{Device, Response};

pub(in crate::vm) const CHIPSET_PORT: u16 = 0xcf9;
pub(in crate::vm) const RESET_BIT: u8 = 4;
pub(in crate::vm) const KEYBOARD_PORTS: Range<u16> = 0x64..0x65;
pub(super) const SYSTEM_CONTROL_PORTS: Range<u16> = 0x92..0x93;

pub(super) struct Chipset;

impl Device for Chipset {
    fn name(&self) -> &'static str {
        "reset"
    }

    fn write(&self, _: u64, bytes: &[u8]) -> Response {
        // The other bits choose the kind of reset, and are often written first.
        if matches!(bytes, [value] if value & RESET_BIT != 0) { Response::End(Ending::Reset) } else { Response::Done }
    }
}

/// It knows only the command that pulses the reset line.
pub(in crate::vm) struct KeyboardController;

impl Device for KeyboardController {
    fn name(&self) -> &'static str {
        "keyboard"
    }

    fn write(&self, _: u64, bytes: &[u8]) -> Response {
        if bytes == [0xfe] { Response::End(Ending::Reset) } else { Response::Unanswered }
    }
}

/// Its first bit resets. The second is the A20 gate, which reads back as written, though KVM keeps the gate open.
pub(super) struct SystemControl(AtomicU8);

impl Default for SystemControl {
    fn default() -> Self {
        Self(AtomicU8::new(2))
    }
}

impl Device for SystemControl {
    fn name(&self) -> &'static str {
        "system-control"
    }

    fn read(&self, _: u64, bytes: &mut [u8]) -> Response {
        Response::with(bytes, self.0.load(Relaxed))
    }

    fn write(&self, _: u64, bytes: &[u8]) -> Response {
        self.0.store(bytes[0], Relaxed);
        if bytes[0] & 1 == 1 { Response::End(Ending::Reset) } else { Response::Done }
    }
}
