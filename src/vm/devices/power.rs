//! ACPI's fixed registers, at the ports where QEMU has them, and the PC's two ways to reset.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Instant;

use crate::vm::Ending;

pub(in crate::vm) const EVENT_PORT: u16 = 0x600;
const ENABLE_PORT: u16 = 0x602;
pub(in crate::vm) const CONTROL_PORT: u16 = 0x604;
pub(in crate::vm) const TIMER_PORT: u16 = 0x608;
pub(super) const PORTS: Range<u16> = EVENT_PORT..TIMER_PORT + 4;
pub(in crate::vm) const RESET_PORT: u16 = 0xcf9;
pub(in crate::vm) const RESET_BIT: u8 = 4;

const TIMER_HZ: u128 = 3_579_545;

pub(super) struct Power {
    created: Instant,
    /// Guests read it back, but no event is ever raised, so nothing is ordered by it.
    enabled_events: AtomicU16,
}

impl Power {
    pub fn new() -> Self {
        Self { created: Instant::now(), enabled_events: AtomicU16::new(0) }
    }

    pub fn read(&self, port: u16, bytes: &mut [u8]) {
        const IN_ACPI_MODE: u32 = 1;
        let value = match port {
            ENABLE_PORT => self.enabled_events.load(Relaxed).into(),
            CONTROL_PORT => IN_ACPI_MODE,
            TIMER_PORT => (self.created.elapsed().as_nanos() * TIMER_HZ / 1_000_000_000) as u32 & 0xff_ffff,
            _ => 0,
        };
        bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
    }

    pub fn write(&self, port: u16, bytes: &[u8]) -> Option<Ending> {
        const SLEEP: u16 = 1 << 13;
        let value = u16::from_le_bytes(*bytes.first_chunk()?);
        if port == ENABLE_PORT {
            self.enabled_events.store(value, Relaxed);
        }
        (port == CONTROL_PORT && value & SLEEP != 0).then_some(Ending::PowerOff)
    }
}

/// Whether this write resets a PC, through the chipset or the keyboard controller.
pub(super) fn is_reset(port: u16, bytes: &[u8]) -> bool {
    matches!((port, bytes), (RESET_PORT, [value]) if value & RESET_BIT != 0) || (port, bytes) == (0x64, &[0xfe])
}
