//! Block requests, as in section 5.2 of the virtio specification, served from a file.

use super::device::{Backend, Description};
use super::queue::Chain;
use crate::bytes::little_endian;
use crate::vm::bus::Dma;
use crate::vm::devices::storage::{SECTOR, Storage, Writes};
use crate::x86::Memory;

pub(super) const DEVICE_ID: u16 = 2;
const HEADER: usize = 16;
const MAX_SEGMENT: u32 = 64 << 10;
const MAX_SEGMENTS: u32 = 64;
/// OVMF heeds neither of those, and reads a whole file at once.
const MAX_REQUEST: usize = 256 << 20;

const FEATURE_LIMITS: u64 = 1 << 1 | 1 << 2;
const FEATURE_READ_ONLY: u64 = 1 << 5;
const FEATURE_FLUSH: u64 = 1 << 9;

const READ: u64 = 0;
const WRITE: u64 = 1;
const FLUSH: u64 = 4;

#[derive(Clone, Copy)]
enum Failure {
    Io = 1,
    Unsupported = 2,
}

pub(in crate::vm) struct Block(pub Storage);

fn require(holds: bool) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Io) }
}

impl Backend for Block {
    fn description(&self) -> Description {
        let limits = [MAX_SEGMENT, MAX_SEGMENTS].map(u32::to_le_bytes);
        let configuration = [&(self.0.size() / SECTOR).to_le_bytes(), limits.as_flattened()].concat();
        let features =
            FEATURE_LIMITS | if self.0.writes == Writes::Refused { FEATURE_READ_ONLY } else { FEATURE_FLUSH };
        Description { id: DEVICE_ID, features, queues: 1, configuration }
    }

    /// The last writable byte takes the status.
    fn answer(&self, chain: &Chain, dma: &Dma<'_>) -> u32 {
        let Some(room) = chain.writable.len().checked_sub(1) else { return 0 };
        let outcome = self.perform(chain, room, dma).and_then(|data| {
            require(chain.writable.write(0, &data, dma.store))?;
            Ok(data.len() as u32)
        });
        let status = outcome.map_or_else(|failure| failure as u8, |_| 0);
        outcome.unwrap_or(0) + u32::from(chain.writable.write(room, &[status], dma.store))
    }
}

impl Block {
    /// What was read, if anything.
    fn perform(&self, chain: &Chain, room: usize, memory: &impl Memory) -> Result<Vec<u8>, Failure> {
        let mut header = [0; HEADER];
        require(chain.readable.read(0, &mut header, memory))?;
        let start = little_endian(&header[8..]).saturating_mul(SECTOR);
        let buffer = |length: usize| {
            let is_within = start.saturating_add(length as u64) <= self.0.size();
            require(is_within && length <= MAX_REQUEST).map(|()| vec![0; length])
        };
        match little_endian(&header[..4]) {
            READ => {
                let mut data = buffer(room)?;
                require(self.0.read(start, &mut data).is_ok())?;
                return Ok(data);
            }
            WRITE => {
                let mut data = buffer(chain.readable.len() - HEADER)?;
                require(chain.readable.read(HEADER, &mut data, memory))?;
                require(self.0.write(start, &data).is_ok())?;
            }
            FLUSH => require(self.0.flush().is_ok())?,
            _ => return Err(Failure::Unsupported),
        }
        Ok(Vec::new())
    }
}
