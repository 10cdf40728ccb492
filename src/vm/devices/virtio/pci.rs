//! The PCI transport, as in section 4.1 of the virtio specification. A disk has the legacy interface too.

use std::sync::Arc;

use super::block;
use super::device::{Backend, Register, Virtio};
use crate::bytes::little_endian;
use crate::error::Result;
use crate::vm::bus::{Bus, Device, Dma, Irq, Response};
use crate::vm::devices::pci::{Function, Space};

const VENDOR: u16 = 0x1af4;
const MEMORY_BAR: u8 = 1;
/// Each structure has so many bytes of that range: the common one, notifications, interrupts, and the device's own.
const STRUCTURE: u64 = 0x100;
const NO_VECTOR: u32 = 0xffff;

/// One of the two ranges, with the register at each offset.
struct Interface(Arc<Virtio>, fn(u64) -> Register);

fn modern(offset: u64) -> Register {
    match offset {
        0x00 => Register::FeaturesSelect,
        0x04 => Register::Features,
        0x10 | 0x1a => Register::Constant(NO_VECTOR),
        0x12 => Register::QueueCount,
        0x14 => Register::Status,
        0x16 => Register::QueueSelect,
        0x18 => Register::QueueSize,
        0x1c => Register::QueueReady,
        0x20..0x38 if offset.is_multiple_of(4) => Register::QueuePart((offset - 0x20) / 4),
        0x100 => Register::Notify,
        0x200 => Register::TakeInterrupts,
        0x300.. => Register::Configuration(offset - 0x300),
        _ => Register::Constant(0),
    }
}

fn legacy(offset: u64) -> Register {
    match offset {
        0x00 => Register::Features,
        0x08 => Register::QueuePage,
        0x0c => Register::QueueMaxSize,
        0x0e => Register::QueueSelect,
        0x10 => Register::Notify,
        0x12 => Register::Status,
        0x13 => Register::TakeInterrupts,
        0x14.. => Register::Configuration(offset - 0x14),
        _ => Register::Constant(0),
    }
}

impl Device for Interface {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        self.0.read(self.1(offset), bytes)
    }

    /// Some drivers write both halves of an address at once.
    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        let write = |(word, index): (&[u8], u64)| self.0.write(self.1(offset + 4 * index), little_endian(word) as u32);
        bytes.chunks(4).zip(0..).map(write).fold(Response::Done, |_, last| last)
    }

    fn transfer(&self, dma: &Dma<'_>) -> Result<()> {
        self.0.serve(dma);
        Ok(())
    }
}

/// Adds the device's ranges to `bus`, and gives the function that places them.
pub(in crate::vm) fn attach(backend: Box<dyn Backend>, irq: Irq, bus: &mut Bus) -> Function {
    const VENDOR_SPECIFIC: u8 = 9;
    let virtio = Arc::new(Virtio::new(backend, irq, true));
    let mut window = |size, registers| bus.add_window(size, Arc::new(Interface(virtio.clone(), registers)));
    let function = match virtio.id() {
        block::DEVICE_ID => Function::new(VENDOR, 0x1001, 0x0100_0000)
            .with(0x2e, &block::DEVICE_ID.to_le_bytes())
            .with_window(0, Space::Ports, 64, window(64, legacy)),
        id => Function::new(VENDOR, 0x1040 + id, 0x0180_0001),
    };
    // Each ends in a word that only notifications need: the distance between two queues' addresses, which is none.
    let capability = |kind: u8| {
        let (start, size) = ((u64::from(kind - 1) * STRUCTURE) as u32, STRUCTURE as u32);
        [&[20, kind, MEMORY_BAR, 0, 0, 0], [start, size, 0].map(u32::to_le_bytes).as_flattened()].concat()
    };
    let function = function.with_capabilities(VENDOR_SPECIFIC, &[1, 2, 3, 4].map(capability));
    function.with_window(MEMORY_BAR.into(), Space::Memory, 4096, window(4096, modern))
}
