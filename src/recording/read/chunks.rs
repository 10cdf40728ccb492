//! The bytes of the branch trace's streams, a frame at a time.

use std::collections::BTreeMap;

use crate::recording::format::branches::{ChunkHead, MAX_CHUNK};
use crate::recording::format::catalog::Catalog;
use crate::recording::format::codec;
use crate::recording::format::frame::Frame;

/// Some of a stream, still in the file.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Chunk {
    pub head: ChunkHead,
    pub(super) frame: Frame,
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

    /// The offset at which what is kept of `stream` starts, and the chunks that hold it.
    pub fn kept(&self, catalog: &Catalog, stream: u32) -> (u64, &[Chunk]) {
        let chunks = self.0.get(&stream).map_or(&[][..], Vec::as_slice);
        let keep = catalog.branches.streams.get(&stream).and_then(|info| info.keep).unwrap_or(u64::MAX);
        let start = chunks.last().map_or(0, Chunk::end).saturating_sub(keep);
        (start, &chunks[chunks.partition_point(|chunk| chunk.end() < start)..])
    }

    /// The chunks that are kept, of all streams.
    pub fn all_kept(&self, catalog: &Catalog) -> impl Iterator<Item = &Chunk> {
        self.0.keys().flat_map(|stream| self.kept(catalog, *stream).1)
    }

    /// Whether `keep` has evicted more than a tenth as many chunks as it keeps.
    pub fn are_stale(&self, catalog: &Catalog) -> bool {
        let kept = self.all_kept(catalog).count();
        self.0.values().map(Vec::len).sum::<usize>() - kept > kept / 10
    }
}
