//! A virtio block device, on the memory-mapped transport.

mod block;
mod queue;
#[cfg(test)]
mod tests;
mod transport;

use std::path::Path;
use std::sync::Mutex;

use self::block::Block;
use self::transport::Transport;
use crate::addr::PhysAddr;
use crate::error::Result;
use crate::sync::lock;
use crate::vm::bus::{Device, Dma, Irq, Response};

/// The page with the device's registers.
pub(in crate::vm) const REGISTERS: PhysAddr = PhysAddr(0xfe00_0000);
pub(in crate::vm) const IRQ: u32 = 5;

pub(super) struct Disk {
    block: Block,
    transport: Mutex<Transport>,
    irq: Irq,
}

impl Disk {
    pub fn open(path: &Path, is_writable: bool, irq: Irq) -> Result<Self> {
        let block = Block::open(path, is_writable)?;
        Ok(Self { transport: Transport::new(block.description()).into(), block, irq })
    }
}

impl Device for Disk {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> bool {
        lock(&self.transport).read(offset, bytes);
        true
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        let notifies = |word| lock(&self.transport).write(offset, u32::from_le_bytes(word));
        if bytes.try_into().is_ok_and(notifies) { Response::StartDma } else { Response::Done }
    }

    /// Serves the waiting requests.
    fn transfer(&self, dma: &Dma<'_>) -> Result<()> {
        // Whoever adds more meanwhile will notify again.
        for _ in 0..queue::MAX_SIZE {
            let Some(chain) = lock(&self.transport).take(dma) else { break };
            let written = self.block.answer(&chain, dma, dma.store);
            lock(&self.transport).give_back(&chain, written, dma);
        }
        if lock(&self.transport).has_pending_interrupt() { self.irq.pulse() } else { Ok(()) }
    }
}
