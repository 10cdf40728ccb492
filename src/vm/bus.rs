//! How the guest reaches a device, and how a device reaches the guest.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::Ending;
use crate::addr::PhysAddr;
use crate::error::Result;
use crate::sync::lock;
use crate::x86::Memory;

const MAX_UNANSWERED: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Address {
    Port(u16),
    Memory(PhysAddr),
}

/// An access has at least one byte, and its offset counts from the start of the device's range.
pub(super) trait Device: Send + Sync {
    /// False if there is no register to read there. `bytes` start out as all ones.
    fn read(&self, _offset: u64, _bytes: &mut [u8]) -> bool {
        false
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response;

    /// Follows a write that was answered with [`Response::StartDma`].
    fn transfer(&self, _: &Dma<'_>) -> Result<()> {
        Ok(())
    }
}

/// What a device makes of a write.
pub(super) enum Response {
    Done,
    Unanswered,
    StartDma,
    End(Ending),
}

/// An edge-triggered interrupt line.
pub(super) struct Irq(pub Box<dyn Fn() -> Result<()> + Send + Sync>);

impl Irq {
    pub fn pulse(&self) -> Result<()> {
        self.0()
    }
}

/// Guest memory for a device. As [`Memory`] it never waits, and declines a write over probed code.
pub(super) struct Dma<'a> {
    pub memory: &'a dyn Memory,
    /// Writes within one page, whatever that holds. It may wait for the other vCPUs, so no lock may be held.
    pub store: &'a dyn Fn(PhysAddr, &[u8]) -> bool,
}

impl Memory for Dma<'_> {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        self.memory.read(addr, bytes)
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        self.memory.write(addr, bytes)
    }
}

#[derive(Default)]
pub(crate) struct Bus {
    devices: Vec<(Range<Address>, Arc<dyn Device>)>,
    /// The ports and pages at which no device answered, and their descriptions in order of time.
    unanswered: Mutex<(BTreeSet<Address>, Vec<String>)>,
}

impl Bus {
    pub(super) fn add_ports(&mut self, ports: Range<u16>, device: Arc<dyn Device>) {
        self.devices.push((Address::Port(ports.start)..Address::Port(ports.end), device));
    }

    pub(super) fn add_memory(&mut self, range: Range<PhysAddr>, device: Arc<dyn Device>) {
        self.devices.push((Address::Memory(range.start)..Address::Memory(range.end), device));
    }

    fn find(&self, address: Address) -> Option<(&dyn Device, u64)> {
        let number = |address| match address {
            Address::Port(port) => port.into(),
            Address::Memory(addr) => addr.0,
        };
        let (range, device) = self.devices.iter().find(|(range, _)| range.contains(&address))?;
        Some((&**device, number(address) - number(range.start)))
    }

    pub(super) fn read(&self, address: Address, bytes: &mut [u8]) {
        bytes.fill(0xff);
        if !self.find(address).is_some_and(|(device, offset)| device.read(offset, bytes)) {
            self.note_unanswered(address);
        }
    }

    pub(super) fn write(&self, address: Address, bytes: &[u8]) -> Response {
        let response = self.find(address).map_or(Response::Unanswered, |(device, offset)| device.write(offset, bytes));
        if matches!(response, Response::Unanswered) {
            self.note_unanswered(address);
        }
        response
    }

    pub(super) fn transfer(&self, address: Address, dma: &Dma<'_>) -> Result<()> {
        self.find(address).map_or(Ok(()), |(device, _)| device.transfer(dma))
    }

    fn note_unanswered(&self, address: Address) {
        let (seen, descriptions) = &mut *lock(&self.unanswered);
        let place = if let Address::Memory(addr) = address { Address::Memory(addr.page()) } else { address };
        if seen.len() <= MAX_UNANSWERED && seen.insert(place) {
            let description = match address {
                _ if seen.len() > MAX_UNANSWERED => "more".into(),
                Address::Port(port) => format!("port {port:#x}{}", usual_device(port)),
                Address::Memory(addr) => format!("address {addr}"),
            };
            tracing::info!(target: "guestflow::vm::devices", "no device answers at {description}");
            descriptions.push(description);
        }
    }

    /// The first ports and addresses that the guest touched where there is no device.
    pub fn unanswered(&self) -> Vec<String> {
        lock(&self.unanswered).1.clone()
    }
}

/// What a PC has at `port`.
fn usual_device(port: u16) -> &'static str {
    match port {
        0x60 | 0x64 => " (PS/2)",
        0x70 | 0x71 => " (CMOS clock)",
        0xe9 => " (debug console)",
        0x170..=0x177 | 0x1f0..=0x1f7 => " (IDE)",
        0x2f8..=0x2ff => " (second serial port)",
        0x3b0..=0x3df => " (VGA)",
        0xcf8..=0xcff => " (PCI)",
        _ => "",
    }
}
