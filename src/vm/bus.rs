//! How the guest reaches a device, and how a device reaches the guest.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::Ending;
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::error::Result;
use crate::sync::lock;
use crate::text;
use crate::x86::Memory;

const MAX_UNANSWERED: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Address {
    Port(u16),
    Memory(PhysAddr),
}

/// An access has 1 to 8 bytes, and its offset counts from the start of the device's range.
pub(super) trait Device: Send + Sync {
    /// What records call it.
    fn name(&self) -> &'static str;

    /// `bytes` start out as all ones.
    fn read(&self, _offset: u64, _bytes: &mut [u8]) -> Response {
        Response::Unanswered
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response;

    /// Follows a write that was answered with [`Response::StartDma`].
    fn transfer(&self, _: &Dma<'_>) -> Result<()> {
        Ok(())
    }
}

/// What a device makes of an access.
pub(super) enum Response {
    Done,
    /// There is no register there.
    Unanswered,
    /// The guest has read the last bytes that it asked a drive for.
    Delivered,
    /// The first byte has gone to the console.
    Printed,
    StartDma,
    End(Ending),
}

impl Response {
    /// Answers a read with the low bytes of `value`.
    pub fn with(bytes: &mut [u8], value: impl Into<u64>) -> Self {
        bytes.copy_from_slice(&value.into().to_le_bytes()[..bytes.len()]);
        Self::Done
    }
}

/// A further range of a device, whose offsets start at this number.
pub(super) struct Shifted(pub u64, pub Arc<dyn Device>);

impl Device for Shifted {
    fn name(&self) -> &'static str {
        self.1.name()
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        self.1.read(self.0 + offset, bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        self.1.write(self.0 + offset, bytes)
    }

    fn transfer(&self, dma: &Dma<'_>) -> Result<()> {
        self.1.transfer(dma)
    }
}

/// An interrupt line, as the function that sets its level.
pub(super) struct Irq(pub Box<dyn Fn(bool) + Send + Sync>);

impl Irq {
    pub fn set(&self, is_raised: bool) {
        self.0(is_raised);
    }

    pub fn pulse(&self) {
        self.set(true);
        self.set(false);
    }
}

/// Guest memory for a device. As [`Memory`] it never waits, and declines a write over probed code.
pub(super) struct Dma<'a> {
    pub memory: &'a dyn Memory,
    /// Writes within one page, whatever that holds. It may wait for the other vCPUs, so no lock may be held.
    pub store: &'a dyn Fn(PhysAddr, &[u8]) -> bool,
}

/// Cuts the `length` bytes from `start` where pages end.
fn pieces(start: PhysAddr, length: usize) -> impl Iterator<Item = (PhysAddr, Range<usize>)> {
    let piece = move |done: usize| {
        let addr = start + done as u64;
        (done < length).then(|| (addr, done..length.min(done + (PAGE_SIZE - addr.page_offset()) as usize)))
    };
    std::iter::successors(piece(0), move |(_, last)| piece(last.end))
}

impl Dma<'_> {
    /// Reads any number of bytes.
    pub fn fetch(&self, start: PhysAddr, bytes: &mut [u8]) -> bool {
        pieces(start, bytes.len()).all(|(addr, piece)| self.memory.read(addr, &mut bytes[piece]))
    }

    /// Stores any number of bytes.
    pub fn deliver(&self, start: PhysAddr, bytes: &[u8]) -> bool {
        pieces(start, bytes.len()).all(|(addr, piece)| (self.store)(addr, &bytes[piece]))
    }
}

impl Memory for Dma<'_> {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        self.memory.read(addr, bytes)
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        self.memory.write(addr, bytes)
    }
}

/// The start of a range that the guest can move or switch off.
#[derive(Clone, Default)]
pub(super) struct Window(Arc<Mutex<Option<Address>>>);

impl Window {
    pub fn place(&self, start: Option<Address>) {
        *lock(&self.0) = start;
    }
}

#[derive(Default)]
pub(crate) struct Bus {
    /// Each with its start and its size. Where ranges overlap, the first counts.
    fixed: Vec<(Address, u64, Arc<dyn Device>)>,
    movable: Vec<(Window, u64, Arc<dyn Device>)>,
    /// The first ports and pages at which no device answered, each with its count, and the count of all others.
    unanswered: Mutex<(Vec<(Address, u64)>, u64)>,
}

impl Bus {
    pub(super) fn add_ports(&mut self, ports: Range<u16>, device: Arc<dyn Device>) {
        self.fixed.push((Address::Port(ports.start), ports.len() as u64, device));
    }

    pub(super) fn add_memory(&mut self, range: Range<PhysAddr>, device: Arc<dyn Device>) {
        self.fixed.push((Address::Memory(range.start), range.end - range.start, device));
    }

    /// The range is switched off until it is placed.
    pub(super) fn add_window(&mut self, size: u64, device: Arc<dyn Device>) -> Window {
        let window = Window::default();
        self.movable.push((window.clone(), size, device));
        window
    }

    fn find(&self, address: Address) -> Option<(&dyn Device, u64)> {
        let offset = |start: Address, size: u64| match (start, address) {
            (Address::Port(start), Address::Port(port)) => {
                port.checked_sub(start).map(u64::from).filter(|it| *it < size)
            }
            (Address::Memory(start), Address::Memory(addr)) => Some(addr - start).filter(|it| *it < size),
            _ => None,
        };
        let fixed = self.fixed.iter().find_map(|(start, size, device)| Some((&**device, offset(*start, *size)?)));
        let mut movable = self.movable.iter();
        fixed
            .or_else(|| movable.find_map(|(start, size, device)| Some((&**device, offset((*lock(&start.0))?, *size)?))))
    }

    /// The name of the device at `address`.
    pub fn name(&self, address: Address) -> Option<&'static str> {
        self.find(address).map(|(device, _)| device.name())
    }

    /// Reads `bytes` in items of `size`, as a string instruction does. True if a drive has delivered its last bytes.
    pub(super) fn read(&self, address: Address, bytes: &mut [u8], size: usize) -> bool {
        let (found, mut has_delivered) = (self.find(address), false);
        bytes.fill(0xff);
        for item in bytes.chunks_mut(size) {
            match found.map_or(Response::Unanswered, |(device, offset)| device.read(offset, item)) {
                Response::Unanswered => self.note_unanswered(address),
                Response::Delivered => has_delivered = true,
                _ => {}
            }
        }
        has_delivered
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
        let (places, elsewhere) = &mut *lock(&self.unanswered);
        let place = |it: Address| if let Address::Memory(addr) = it { Address::Memory(addr.page()) } else { it };
        if let Some((_, count)) = places.iter_mut().find(|(first, _)| place(*first) == place(address)) {
            *count += 1;
        } else if places.len() < MAX_UNANSWERED {
            tracing::info!(target: "guestflow::vm::devices", "no device answers at {}", describe(address));
            places.push((address, 1));
        } else {
            *elsewhere += 1;
        }
    }

    /// The first ports and addresses that the guest touched where there is no device, and how often if more than once.
    pub fn unanswered(&self) -> Vec<String> {
        let (places, elsewhere) = &*lock(&self.unanswered);
        let times = |count: u64| if count > 1 { format!(" {}", text::count(count, "time")) } else { String::new() };
        let named = places.iter().map(|(address, count)| describe(*address) + &times(*count));
        named.chain((*elsewhere > 0).then(|| format!("more{}", times(*elsewhere)))).collect()
    }
}

/// With the name of what a PC has there.
fn describe(address: Address) -> String {
    let port = match address {
        Address::Port(port) => port,
        Address::Memory(addr) => return format!("address {addr}"),
    };
    let usual_device = match port {
        0x60 | 0x64 => " (PS/2)",
        0x70 | 0x71 => " (CMOS clock)",
        0xe9 => " (debug console)",
        0x170..=0x177 | 0x1f0..=0x1f7 => " (IDE)",
        0x2f8..=0x2ff => " (second serial port)",
        0x378..=0x37a => " (parallel port)",
        0x3b0..=0x3df => " (VGA)",
        0x3f0..=0x3f7 => " (floppy)",
        0xcf8..=0xcff => " (PCI)",
        _ => "",
    };
    format!("port {port:#x}{usual_device}")
}
