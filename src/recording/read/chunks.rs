//! The bytes of the branch trace's streams, a frame at a time.

use std::collections::BTreeMap;
use std::io::Write;

use super::Recording;
use crate::error::Result;
use crate::recording::format::branches::{ChunkHead, MAX_CHUNK};
use crate::recording::format::codec;
use crate::recording::format::frame::Frame;
use crate::recording::format::writer::Writer;

/// Some of a stream, still in the file.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Chunk {
    pub head: ChunkHead,
    frame: Frame,
}

impl Chunk {
    pub fn end(&self) -> u64 {
        self.head.offset + u64::from(self.frame.raw_size)
    }
}

/// Each stream's chunks, in order and without overlap.
#[derive(Default)]
pub(super) struct Chunks(BTreeMap<u32, Vec<Chunk>>);

impl Chunks {
    /// `None` if the frame is malformed.
    pub fn add(&mut self, frame: Frame, summary: &[u8]) -> Option<()> {
        let head: ChunkHead = codec::decode(summary).ok()?;
        let chunks = self.0.entry(head.stream).or_default();
        let is_in_order = (chunks.last().map_or(0, Chunk::end)..1 << 62).contains(&head.offset);
        (is_in_order && frame.raw_size as usize <= MAX_CHUNK).then(|| chunks.push(Chunk { head, frame }))
    }
}

impl Recording {
    /// The offset at which what is kept of `stream` starts, and the chunks that hold it.
    pub(crate) fn chunks(&self, stream: u32) -> (u64, &[Chunk]) {
        let chunks = self.chunks.0.get(&stream).map_or(&[][..], Vec::as_slice);
        let keep = self.catalog.branches.streams.get(&stream).and_then(|info| info.keep).unwrap_or(u64::MAX);
        let start = chunks.last().map_or(0, Chunk::end).saturating_sub(keep);
        (start, &chunks[chunks.partition_point(|chunk| chunk.end() < start)..])
    }

    pub(crate) fn read_chunk(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        self.body(&chunk.frame)
    }

    /// Whether `keep` has evicted more than a tenth as many chunks as it keeps.
    pub(super) fn has_stale_chunks(&self) -> bool {
        let kept: usize = self.chunks.0.keys().map(|stream| self.chunks(*stream).1.len()).sum();
        self.chunks.0.values().map(Vec::len).sum::<usize>() - kept > kept / 10
    }

    pub(super) fn copy_chunks<W: Write>(&self, writer: &mut Writer<W>) -> Result<()> {
        let mut kept = self.chunks.0.keys().flat_map(|stream| self.chunks(*stream).1);
        kept.try_for_each(|chunk| Ok(writer.chunk(chunk.head, &self.read_chunk(chunk)?)?))
    }
}
