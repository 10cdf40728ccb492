//! Cutting a stream of the branch trace into chunks as it arrives.

use crate::error::Result;
use crate::recording::format::branches::{ChunkHead, MAX_CHUNK};

type Output<'a> = Box<dyn FnMut(ChunkHead, &[u8]) -> Result<()> + 'a>;

pub(crate) struct Chunker<'a> {
    stream: u32,
    offset: u64,
    output: Output<'a>,
}

impl<'a> Chunker<'a> {
    pub fn new(stream: u32, output: impl FnMut(ChunkHead, &[u8]) -> Result<()> + 'a) -> Self {
        Self { stream, offset: 0, output: Box::new(output) }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        bytes.chunks(MAX_CHUNK).try_for_each(|part| self.chunk(part, false))
    }

    /// Packets have been lost here.
    pub fn gap(&mut self) -> Result<()> {
        self.chunk(&[], true)
    }

    fn chunk(&mut self, bytes: &[u8], follows_gap: bool) -> Result<()> {
        let head = ChunkHead { stream: self.stream, offset: self.offset, follows_gap };
        self.offset += bytes.len() as u64;
        (self.output)(head, bytes)
    }
}
