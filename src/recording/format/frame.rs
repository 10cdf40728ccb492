//! The outermost layer of the file: a preamble, then checksummed frames that can be found again after damage.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zstd::zstd_safe::CParameter;

use crate::error::{Result, bail};

const MAGIC: &[u8; 8] = b"\x89GFLOW\r\n";
pub(crate) const VERSION: u32 = 2;
pub(crate) const PREAMBLE_SIZE: u64 = 16;

const SYNC: [u8; 4] = *b"\xf7GFr";
const HEAD_SIZE: usize = 32;
/// The limit for a summary, and for a body both before and after compression.
const MAX_PART: u32 = 64 << 20;

/// Rows repeat at short range, so zstd does as well with a table that fits the first cache, and is quicker.
const HASH_LOG: CParameter = CParameter::HashLog(10);

/// Catalog items. The summary is the frame's number among its kind.
pub(crate) const ITEMS: u32 = 1;
/// A segment of format version 1.
pub(crate) const ROWS: u32 = 2;
/// The last frame of a finished recording. The summary is the last seq, and then the offset of the index if there is one.
pub(crate) const CLOSE: u32 = 3;
/// Some of one stream of the branch trace. The summary says which.
pub(crate) const BRANCHES: u32 = 4;
/// A segment. Its body is compressed only if its two sizes differ.
pub(crate) const COLUMNS: u32 = 5;
/// Runs of segments, each with one summary.
pub(crate) const INDEX: u32 = 6;

pub(crate) fn preamble(version: u32) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &version.to_le_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Refuses a file that does not start as a recording of this version or an earlier one.
pub(crate) fn check_preamble(file: &File, length: u64) -> Result<()> {
    let start = &mut [0; PREAMBLE_SIZE as usize][..length.min(PREAMBLE_SIZE) as usize];
    file.read_exact_at(start, 0)?;
    if start.is_empty() {
        bail!("the file is empty");
    } else if start.iter().zip(MAGIC).any(|(found, expected)| found != expected) {
        bail!("it is not a guestflow recording; `guestflow run` makes one");
    } else if length < PREAMBLE_SIZE {
        bail!("it is cut off after {length} bytes");
    }
    match u32::from_le_bytes([start[8], start[9], start[10], start[11]]) {
        version @ 1..=VERSION if *start == preamble(version) => Ok(()),
        version if version > VERSION && *start == preamble(version) => {
            bail!(
                "its format version {version} is newer than version {VERSION}, which this guestflow reads; upgrade guestflow"
            )
        }
        version => bail!("its first bytes are damaged, or its format version {version} is newer than this guestflow"),
    }
}

/// The offset goes into the sum, so that a copy of a frame among captured bytes is not a frame.
fn head_checksum(offset: u64, head: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_le_bytes());
    hasher.update(head);
    hasher.finalize()
}

/// A frame's body, as it is stored.
#[derive(Default)]
pub(crate) struct Body {
    stored: Vec<u8>,
    raw_size: usize,
    is_compressed: bool,
}

impl Body {
    pub fn compress(raw: &[u8]) -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(1)?;
        compressor.set_parameter(HASH_LOG)?;
        Ok(Self { stored: compressor.compress(raw)?, raw_size: raw.len(), is_compressed: true })
    }

    /// For [`COLUMNS`].
    pub fn plain(raw: Vec<u8>) -> Self {
        Self { raw_size: raw.len(), stored: raw, is_compressed: false }
    }

    /// For [`COLUMNS`]: compressed if that saves enough to be worth each reader's time.
    pub fn smaller(raw: Vec<u8>) -> io::Result<Self> {
        let compressed = Self::compress(&raw)?;
        Ok(if compressed.stored.len() < raw.len() / 4 * 3 { compressed } else { Self::plain(raw) })
    }

    pub fn expand(self) -> Option<Vec<u8>> {
        if !self.is_compressed {
            return Some(self.stored);
        }
        zstd::bulk::decompress(&self.stored, self.raw_size).ok().filter(|raw| raw.len() == self.raw_size)
    }
}

/// The bytes of a frame that will start at `offset`.
pub(crate) fn assemble(offset: u64, kind: u32, summary: &[u8], body: &Body) -> Vec<u8> {
    let sizes = [summary.len(), body.stored.len(), body.raw_size].map(|size| size as u32);
    let sums = [summary, &body.stored].map(crc32fast::hash);
    let mut bytes = SYNC.to_vec();
    bytes.extend([kind].iter().chain(&sizes).chain(&sums).flat_map(|word| word.to_le_bytes()));
    bytes.extend(head_checksum(offset, &bytes).to_le_bytes());
    bytes.extend(summary);
    bytes.extend(&body.stored);
    bytes
}

/// Where a frame's parts lie, and what they must sum to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Frame {
    pub offset: u64,
    pub kind: u32,
    summary_size: u32,
    stored_size: u32,
    pub raw_size: u32,
    summary_sum: u32,
    body_sum: u32,
}

impl Frame {
    fn parse(offset: u64, head: &[u8]) -> Option<Self> {
        if !head.starts_with(&SYNC) {
            return None;
        }
        let [_, kind, summary_size, stored_size, raw_size, summary_sum, body_sum, sum] =
            <[[u8; 4]; 8]>::try_from(head.as_chunks().0).ok()?.map(u32::from_le_bytes);
        let fits = summary_size.max(stored_size).max(raw_size) <= MAX_PART;
        let frame = Self { offset, kind, summary_size, stored_size, raw_size, summary_sum, body_sum };
        (fits && sum == head_checksum(offset, &head[..HEAD_SIZE - 4])).then_some(frame)
    }

    /// The first frame at or after `offset` whose head is intact and lies within `length`.
    pub fn find(file: &File, mut offset: u64, length: u64) -> io::Result<Option<Self>> {
        let mut window = HEAD_SIZE as u64;
        while length.saturating_sub(offset) >= HEAD_SIZE as u64 {
            let mut bytes = vec![0; window.min(length - offset) as usize];
            file.read_exact_at(&mut bytes, offset)?;
            for head in bytes.windows(HEAD_SIZE) {
                if let Some(frame) = Self::parse(offset, head) {
                    return Ok(Some(frame));
                }
                offset += 1;
            }
            window = (window * 4).min(1 << 20);
        }
        Ok(None)
    }

    fn body_offset(&self) -> u64 {
        self.offset + HEAD_SIZE as u64 + u64::from(self.summary_size)
    }

    pub fn end(&self) -> u64 {
        self.body_offset() + u64::from(self.stored_size)
    }

    /// `None` if it is damaged.
    pub fn summary(&self, file: &File) -> io::Result<Option<Vec<u8>>> {
        read_checked(file, self.offset + HEAD_SIZE as u64, self.summary_size, self.summary_sum)
    }

    /// `None` if it is damaged.
    pub fn body(&self, file: &File) -> io::Result<Option<Body>> {
        let stored = read_checked(file, self.body_offset(), self.stored_size, self.body_sum)?;
        let is_compressed = self.kind != COLUMNS || self.stored_size != self.raw_size;
        Ok(stored.map(|stored| Body { stored, raw_size: self.raw_size as usize, is_compressed }))
    }

    pub fn is_segment(&self) -> bool {
        matches!(self.kind, ROWS | COLUMNS)
    }
}

fn read_checked(file: &File, offset: u64, size: u32, sum: u32) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok((crc32fast::hash(&bytes) == sum).then_some(bytes))
}
