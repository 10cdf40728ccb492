//! The few keys of QEMU's firmware configuration device that bare-metal test suites read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use crate::config::Guest;
use crate::sync::lock;
use crate::vm::bus::{Device, Response};

pub(super) const PORTS: Range<u16> = 0x510..0x512;
const SELECT: u64 = 0;
const DATA: u64 = 1;

const SIGNATURE: u16 = 0;
const INTERFACES: u16 = 1;
const RAM_SIZE: u16 = 3;
const CPU_COUNT: u16 = 5;
const MAX_CPUS: u16 = 0xf;

pub(super) struct FwCfg {
    cpus: u16,
    memory: u64,
    unread: Mutex<VecDeque<u8>>,
}

impl FwCfg {
    pub fn new(guest: &Guest) -> Self {
        Self { cpus: guest.cpus as u16, memory: guest.memory, unread: Mutex::default() }
    }
}

impl Device for FwCfg {
    /// Past the end of an item, and for unknown keys, there are zeros.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> bool {
        if offset == DATA {
            bytes.fill_with(|| lock(&self.unread).pop_front().unwrap_or(0));
        }
        offset == DATA
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        let (SELECT, Ok(key)) = (offset, bytes.try_into()) else { return Response::Unanswered };
        *lock(&self.unread) = match u16::from_le_bytes(key) {
            SIGNATURE => (*b"QEMU").into(),
            INTERFACES => [1].into(), // ports, but no DMA
            RAM_SIZE => self.memory.to_le_bytes().into(),
            CPU_COUNT | MAX_CPUS => self.cpus.to_le_bytes().into(),
            _ => VecDeque::new(),
        };
        Response::Done
    }
}
