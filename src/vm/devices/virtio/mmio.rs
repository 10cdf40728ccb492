//! The memory-mapped transport, as in section 4.2.2 of the virtio specification.

use super::device::{Backend, Register, Virtio};
use crate::addr::PhysAddr;
use crate::error::Result;
use crate::vm::bus::{Device, Dma, Irq, Response};

/// The page with the device's registers.
pub(in crate::vm) const REGISTERS: PhysAddr = PhysAddr(0xfe00_0000);
pub(in crate::vm) const IRQ: u32 = 5;

pub(in crate::vm) struct Mmio(Virtio);

impl Mmio {
    pub fn new(backend: impl Backend + 'static, irq: Irq) -> Self {
        Self(Virtio::new(Box::new(backend), irq, false))
    }

    fn register(&self, offset: u64) -> Register {
        match offset {
            0x00 => Register::Constant(u32::from_le_bytes(*b"virt")),
            0x04 => Register::Constant(2),
            0x08 => Register::Constant(self.0.id().into()),
            0x10 => Register::Features,
            0x14 => Register::FeaturesSelect,
            0x30 => Register::QueueSelect,
            0x34 => Register::QueueMaxSize,
            0x38 => Register::QueueSize,
            0x44 => Register::QueueReady,
            0x50 => Register::Notify,
            0x60 => Register::Interrupts,
            0x64 => Register::Acknowledge,
            0x70 => Register::Status,
            0x80 | 0x84 | 0x90 | 0x94 | 0xa0 | 0xa4 => Register::QueuePart((offset - 0x80) / 8 + offset % 8 / 4),
            0x100.. => Register::Configuration(offset - 0x100),
            _ => Register::Constant(0),
        }
    }
}

impl Device for Mmio {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        self.0.read(self.register(offset), bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        bytes.try_into().map_or(Response::Done, |word| self.0.write(self.register(offset), u32::from_le_bytes(word)))
    }

    fn transfer(&self, dma: &Dma<'_>) -> Result<()> {
        self.0.serve(dma);
        Ok(())
    }
}
