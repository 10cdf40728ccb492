//! Cutting a stream of the branch trace into chunks as it arrives.

use crate::error::Result;
use crate::recording::format::branches::{ChunkHead, MAX_CHUNK};

pub(crate) struct Chunker(ChunkHead);

impl Chunker {
    pub fn new(stream: u32) -> Self {
        Self(ChunkHead { stream, offset: 0, follows_gap: false })
    }

    /// Some packets are lost before whatever comes next.
    pub fn gap(&mut self) {
        self.0.follows_gap = true;
    }

    /// Hands `bytes` to `write`, a chunk at a time. With no bytes, it only writes a gap that is due.
    pub fn cut(&mut self, bytes: &[u8], mut write: impl FnMut(ChunkHead, &[u8]) -> Result<()>) -> Result<()> {
        let gap_alone = (bytes.is_empty() && self.0.follows_gap).then_some(bytes);
        for part in bytes.chunks(MAX_CHUNK).chain(gap_alone) {
            write(self.0, part)?;
            self.0 = ChunkHead { offset: self.0.offset + part.len() as u64, follows_gap: false, ..self.0 };
        }
        Ok(())
    }
}
