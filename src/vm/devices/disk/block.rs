//! Block requests, as in section 5.2 of the virtio specification, served from a file.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use super::queue::Chain;
use super::transport::Description;
use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::error::{Context, Result, bail};
use crate::x86::Memory;

const DEVICE_ID: u32 = 2;
const SECTOR: u64 = 512;
const HEADER: usize = 16;
const MAX_SEGMENT: u32 = 64 << 10;
const MAX_SEGMENTS: u32 = 64;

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

pub(super) struct Block {
    file: File,
    size: u64,
    is_writable: bool,
}

fn require(holds: bool) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Io) }
}

impl Block {
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        let attempt = format!("cannot use {} as a disk", path.display());
        let kind = fs::metadata(path).context(&attempt)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            bail!("{attempt}: it is neither a file nor a block device; give a raw disk image");
        }
        let mut file = File::options().read(true).write(is_writable).open(path).context(&attempt)?;
        let size = file.seek(SeekFrom::End(0)).context(&attempt)?;
        if !size.is_multiple_of(SECTOR) {
            bail!("{attempt}: it ends within a sector; pad it with `truncate -s %{SECTOR}`");
        }
        Ok(Self { file, size, is_writable })
    }

    pub fn description(&self) -> Description {
        let limits = [MAX_SEGMENT, MAX_SEGMENTS].map(u32::to_le_bytes);
        let configuration = [&(self.size / SECTOR).to_le_bytes(), limits.as_flattened()].concat();
        let features = FEATURE_LIMITS | if self.is_writable { FEATURE_FLUSH } else { FEATURE_READ_ONLY };
        Description { id: DEVICE_ID, features, configuration }
    }

    /// Carries out a request, and returns how many bytes it stored. The last writable byte takes the status.
    pub fn answer(&self, chain: &Chain, memory: &impl Memory, store: impl Fn(PhysAddr, &[u8]) -> bool) -> u32 {
        let Some(room) = chain.writable.len().checked_sub(1) else { return 0 };
        let outcome = self.perform(chain, room, memory).and_then(|data| {
            require(chain.writable.write(0, &data, &store))?;
            Ok(data.len() as u32)
        });
        let status = outcome.map_or_else(|failure| failure as u8, |_| 0);
        outcome.unwrap_or(0) + u32::from(chain.writable.write(room, &[status], &store))
    }

    /// What was read, if anything.
    fn perform(&self, chain: &Chain, room: usize, memory: &impl Memory) -> Result<Vec<u8>, Failure> {
        let mut header = [0; HEADER];
        require(chain.readable.read(0, &mut header, memory))?;
        let start = little_endian(&header[8..]).saturating_mul(SECTOR);
        let buffer = |length: usize| {
            let is_within = start.saturating_add(length as u64) <= self.size;
            require(is_within && length <= (MAX_SEGMENT * MAX_SEGMENTS) as usize).map(|()| vec![0; length])
        };
        match little_endian(&header[..4]) {
            READ => {
                let mut data = buffer(room)?;
                require(self.file.read_exact_at(&mut data, start).is_ok())?;
                return Ok(data);
            }
            WRITE => {
                let mut data = buffer(chain.readable.len() - HEADER)?;
                require(self.is_writable && chain.readable.read(HEADER, &mut data, memory))?;
                require(self.file.write_all_at(&data, start).is_ok())?;
            }
            FLUSH => require(!self.is_writable || self.file.sync_data().is_ok())?,
            _ => return Err(Failure::Unsupported),
        }
        Ok(Vec::new())
    }
}
