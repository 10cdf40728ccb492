//! A vCPU's way to the devices, which keeps the accesses that its caller has asked to hear of.

use crate::bytes::little_endian;
use crate::vm::bus::{Address, Response};
use crate::vm::{Event, Vm};

/// One `rep` may make any number of accesses before they are taken.
const MAX_ENTRIES: usize = 1 << 20;

/// Which accesses are kept, beside those to MSRs that exit.
#[derive(Clone, Copy, Default)]
pub(crate) struct Logged {
    pub ports: bool,
    pub memory: bool,
    pub console: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Bus(Address),
    Msr(u32),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct DeviceAccess {
    pub target: Target,
    pub size: u8,
    /// `None` for a read that faulted.
    pub value: Option<u64>,
    pub is_write: bool,
    /// The value's low byte went to the console.
    pub is_printed: bool,
}

#[derive(Default)]
pub(crate) struct AccessLog {
    pub logged: Logged,
    pub entries: Vec<DeviceAccess>,
    pub has_overflowed: bool,
    has_news: bool,
}

impl AccessLog {
    pub(super) fn add(&mut self, access: DeviceAccess) {
        self.has_overflowed |= self.entries.len() == MAX_ENTRIES;
        self.entries.extend((self.entries.len() < MAX_ENTRIES).then_some(access));
        self.has_news = true;
    }

    /// `event`, or else the one that announces new entries.
    pub(super) fn or_accessed(&mut self, event: Option<Event>) -> Option<Event> {
        event.or(std::mem::take(&mut self.has_news).then_some(Event::Accessed))
    }

    fn note(&mut self, address: Address, bytes: &[u8], is_write: bool, is_printed: bool) {
        let Logged { ports, memory, console } = self.logged;
        if is_printed && console || if matches!(address, Address::Port(_)) { ports } else { memory } {
            let (size, value) = (bytes.len() as u8, Some(little_endian(bytes)));
            self.add(DeviceAccess { target: Target::Bus(address), size, value, is_write, is_printed });
        }
    }

    /// Reads `bytes` in items of `size`. True if a drive has delivered its last bytes.
    pub(super) fn read(&mut self, vm: &Vm, address: Address, bytes: &mut [u8], size: usize) -> bool {
        let has_delivered = vm.devices.bus.read(address, bytes, size);
        bytes.chunks(size).for_each(|item| self.note(address, item, false, false));
        has_delivered
    }

    /// Gives the event that the write leads to, if any.
    pub(super) fn write(&mut self, vm: &Vm, address: Address, bytes: &[u8]) -> Option<Event> {
        let response = vm.devices.bus.write(address, bytes);
        self.note(address, bytes, true, matches!(response, Response::Printed));
        match response {
            Response::StartDma => return Some(Event::Dma(address)),
            Response::End(ending) => vm.control.end(ending),
            Response::Done | Response::Printed | Response::Delivered | Response::Unanswered => {}
        }
        None
    }
}
