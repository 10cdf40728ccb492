//! The few keys of QEMU's firmware configuration device that bare-metal test suites read.

use std::collections::VecDeque;

use crate::config::Guest;

pub(super) const SELECT_PORT: u16 = 0x510;
pub(super) const DATA_PORT: u16 = 0x511;

const SIGNATURE: u16 = 0;
const INTERFACES: u16 = 1;
const RAM_SIZE: u16 = 3;
const CPU_COUNT: u16 = 5;
const MAX_CPUS: u16 = 0xf;

pub(super) struct FwCfg {
    cpus: u16,
    memory: u64,
    unread: VecDeque<u8>,
}

impl FwCfg {
    pub fn new(guest: &Guest) -> Self {
        Self { cpus: guest.cpus as u16, memory: guest.memory, unread: VecDeque::new() }
    }

    pub fn select(&mut self, key: u16) {
        self.unread = match key {
            SIGNATURE => (*b"QEMU").into(),
            INTERFACES => [1].into(), // ports, but no DMA
            RAM_SIZE => self.memory.to_le_bytes().into(),
            CPU_COUNT | MAX_CPUS => self.cpus.to_le_bytes().into(),
            _ => VecDeque::new(),
        };
    }

    /// Past the end of an item, and for unknown keys, there are zeros.
    pub fn read(&mut self, bytes: &mut [u8]) {
        bytes.fill_with(|| self.unread.pop_front().unwrap_or(0));
    }
}
