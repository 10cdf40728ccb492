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
use crate::x86::Memory;

/// The page with the device's registers.
pub(in crate::vm) const REGISTERS: PhysAddr = PhysAddr(0xfe00_0000);
pub(in crate::vm) const IRQ: u32 = 5;

pub(super) struct Disk {
    block: Block,
    transport: Mutex<Transport>,
}

impl Disk {
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        let block = Block::open(path, is_writable)?;
        Ok(Self { transport: Transport::new(block.description()).into(), block })
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) {
        lock(&self.transport).read(offset, bytes);
    }

    /// Returns whether the guest has asked for its requests to be served.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> bool {
        bytes.try_into().is_ok_and(|word| lock(&self.transport).write(offset, u32::from_le_bytes(word)))
    }

    /// Serves the waiting requests, and returns whether an interrupt is due. Their results go through `store`, which
    /// is called with no lock held, so it may wait for the other vCPUs.
    pub fn serve(&self, memory: &impl Memory, store: impl Fn(PhysAddr, &[u8]) -> bool) -> bool {
        // Whoever adds more meanwhile will ask again.
        for _ in 0..queue::MAX_SIZE {
            let Some(chain) = lock(&self.transport).take(memory) else { break };
            let written = self.block.answer(&chain, memory, &store);
            lock(&self.transport).give_back(&chain, written, memory);
        }
        lock(&self.transport).has_news()
    }
}
