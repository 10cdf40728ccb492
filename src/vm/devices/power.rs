//! ACPI's fixed registers, at the ports where QEMU has them.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Instant;

use crate::vm::Ending;
use crate::vm::bus::{Device, Response};

pub(in crate::vm) const EVENT_PORT: u16 = 0x600;
const ENABLE_PORT: u16 = 0x602;
pub(in crate::vm) const CONTROL_PORT: u16 = 0x604;
pub(in crate::vm) const TIMER_PORT: u16 = 0x608;
pub(super) const PORTS: Range<u16> = EVENT_PORT..TIMER_PORT + 4;

const TIMER_HZ: u128 = 3_579_545;

pub(in crate::vm) struct Power {
    created: Instant,
    /// Guests read it back, but no event is ever raised, so nothing is ordered by it.
    enabled_events: AtomicU16,
}

impl Power {
    pub fn new() -> Self {
        Self { created: Instant::now(), enabled_events: AtomicU16::new(0) }
    }
}

impl Device for Power {
    fn name(&self) -> &'static str {
        "acpi"
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        const IN_ACPI_MODE: u32 = 1;
        let value = match PORTS.start + offset as u16 {
            ENABLE_PORT => self.enabled_events.load(Relaxed).into(),
            CONTROL_PORT => IN_ACPI_MODE,
            TIMER_PORT => (self.created.elapsed().as_nanos() * TIMER_HZ / 1_000_000_000) as u32 & 0xff_ffff,
            _ => 0,
        };
        Response::with(bytes, value)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        const SLEEP: u16 = 1 << 13;
        match (PORTS.start + offset as u16, bytes.first_chunk().copied().map(u16::from_le_bytes)) {
            (CONTROL_PORT, Some(value)) if value & SLEEP != 0 => return Response::End(Ending::PowerOff),
            (ENABLE_PORT, Some(value)) => self.enabled_events.store(value, Relaxed),
            _ => {}
        }
        Response::Done
    }
}
