//! The branch trace within a recording: facts among the catalog's items, and each stream's bytes in frames.

mod model;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

pub(crate) use self::model::{ChunkHead, Fact, Function, Line, Processor, Section, SidebandRecord, StreamInfo, Timing};
pub use self::model::{CodeId, SidebandEvent, Space};
use super::codec;
use super::frame::{self, Body, Frame};
use super::reader::Recording;
use super::writer::Writer;
use crate::error::Result;

/// The most bytes of a stream in one frame, and so the most that one damaged byte costs.
pub(crate) const MAX_CHUNK: usize = 256 << 10;

/// The facts so far.
#[derive(Default)]
pub(crate) struct Branches {
    pub streams: BTreeMap<u32, StreamInfo>,
    pub sections: BTreeMap<CodeId, Arc<Section>>,
    pub sideband: Vec<SidebandRecord>,
}

impl Branches {
    /// Takes `fact` in, unless it continues one that is missing.
    pub(super) fn apply(&mut self, fact: Fact) -> Option<()> {
        match fact {
            Fact::Stream(id, info) => _ = self.streams.insert(id, info),
            Fact::Section(id, offset, part) => {
                let whole = Arc::get_mut(self.sections.entry(id).or_default())?;
                (whole.bytes.len() as u64 == offset).then_some(())?;
                whole.name = part.name;
                whole.bytes.extend(part.bytes);
                whole.functions.extend(part.functions);
                whole.lines.extend(part.lines);
            }
            Fact::Sideband(record) => self.sideband.push(record),
        }
        Some(())
    }
}

impl Section {
    /// The section in parts that each fit an item.
    pub fn facts(&self, id: CodeId) -> impl Iterator<Item = Fact> {
        const BYTES: usize = 1 << 20;
        const NAMES: usize = 1024;
        fn part<T: Clone>(all: &[T], size: usize, index: usize) -> Vec<T> {
            all.chunks(size).nth(index).unwrap_or_default().to_vec()
        }
        let parts = self.bytes.len().div_ceil(BYTES).max(self.functions.len().max(self.lines.len()).div_ceil(NAMES));
        (0..parts.max(1)).map(move |index| {
            let section = Self {
                name: self.name.clone(),
                bytes: part(&self.bytes, BYTES, index),
                functions: part(&self.functions, NAMES, index),
                lines: part(&self.lines, NAMES, index),
            };
            Fact::Section(id, self.bytes.len().min(index * BYTES) as u64, section)
        })
    }
}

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

impl<W: Write> Writer<W> {
    pub fn chunk(&mut self, head: ChunkHead, bytes: &[u8]) -> io::Result<()> {
        self.frame(frame::BRANCHES, &codec::encode(&head), &Body::compress(bytes)?)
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

/// Cuts a stream into chunks as it arrives.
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
