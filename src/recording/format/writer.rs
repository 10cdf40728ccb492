//! Packing items and rows into frames.

use std::io::{self, Write};
use std::time::Instant;

use super::branches::ChunkHead;
use super::catalog::{Catalog, Item, Site};
use super::codec;
use super::frame::{self, Body};
use super::index::Index;
use super::merge::Merge;
use super::packer::Block;
use super::row::Entry;
use super::segment::{self, Encoder, FRAME_TARGET};
use super::summary::Bounds;

/// An item past this size could exceed the reader's limits.
const MAX_ITEM: usize = 24 << 20;
const MAX_ITEM_RATIO: u64 = 64;
/// While a guest runs, compressing its rows may take one part in this many of the time.
const COMPRESSION_SHARE: u32 = 16;

/// How many bytes of items a file of this length may hold. One that is built to fill a reader's memory holds more.
pub(in crate::recording) fn item_budget(length: u64) -> u64 {
    length.saturating_mul(MAX_ITEM_RATIO).saturating_add(32 << 20)
}

pub(crate) struct Writer<W> {
    pub out: W,
    /// How many bytes have been written.
    pub length: u64,
    item_frames: u64,
    items: Vec<u8>,
    /// The size of all items so far, expanded.
    item_bytes: u64,
    rows: Encoder,
    index: Index,
    /// Set while rows come from a running guest: until then, segments are written as they are.
    compresses_from: Option<Instant>,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&frame::preamble(frame::VERSION))?;
        let (item_frames, items, item_bytes, rows, index, compresses_from) = Default::default();
        Ok(Self { out, length: frame::PREAMBLE_SIZE, item_frames, items, item_bytes, rows, index, compresses_from })
    }

    pub fn item(&mut self, item: &Item) -> io::Result<()> {
        let bytes = codec::encode(item);
        if bytes.len() > MAX_ITEM {
            return self.item(&Item::Note(format!("a description of {} bytes was too large to store", bytes.len())));
        }
        codec::put_sized(&mut self.items, &bytes);
        if self.items.len() >= FRAME_TARGET { self.flush_items() } else { Ok(()) }
    }

    pub fn row(&mut self, entry: &Entry, site: &Site) -> io::Result<()> {
        self.rows.push(entry, site);
        if self.rows.is_full() { self.flush() } else { Ok(()) }
    }

    /// Writes the `blocks` of one slice, whose rows have the range `seq`, as they are.
    pub fn slice(&mut self, blocks: &[Block], seq: Bounds, catalog: &Catalog) -> io::Result<()> {
        self.compresses_from.get_or_insert_with(Instant::now);
        if !segment::fits(blocks) {
            return for_each_row(blocks, seq.least, catalog, |entry, site| self.row(entry, site));
        }
        self.rows.push_slice(blocks, seq, catalog);
        if self.rows.is_full() { self.flush() } else { Ok(()) }
    }

    pub fn chunk(&mut self, head: ChunkHead, bytes: &[u8]) -> io::Result<()> {
        self.frame(frame::BRANCHES, &codec::encode(&head), &Body::compress(bytes)?)
    }

    /// Writes the items before the rows that may refer to them.
    pub fn flush(&mut self) -> io::Result<()> {
        self.flush_items()?;
        if !self.rows.is_empty() {
            let ((summary, raw), start) = (self.rows.finish(), Instant::now());
            let body = if self.compresses_from.is_some_and(|from| start < from) {
                Body::plain(raw)
            } else {
                let body = Body::smaller(raw)?;
                self.compresses_from = self.compresses_from.map(|_| start + start.elapsed() * COMPRESSION_SHARE);
                body
            };
            let offset = self.length;
            self.frame(frame::COLUMNS, &codec::encode(&summary), &body)?;
            self.index.add(offset..self.length, summary);
        }
        Ok(())
    }

    /// Marks the recording as finished.
    pub fn close(&mut self, last_seq: u64) -> io::Result<()> {
        self.flush()?;
        let mut summary = codec::encode(&last_seq);
        if let Some(index) = std::mem::take(&mut self.index).finish() {
            summary.extend(codec::encode(&self.length));
            self.frame(frame::INDEX, &[], &Body::compress(&index)?)?;
        }
        self.frame(frame::CLOSE, &summary, &Body::compress(&[])?)
    }

    /// Writes the frame twice, since every later row may depend on it.
    fn flush_items(&mut self) -> io::Result<()> {
        if !self.items.is_empty() {
            let (mut number, body) = (codec::encode(&self.item_frames), Body::compress(&self.items)?);
            // A guest can repeat itself until its items compress better than a reader allows, so the file is padded.
            self.item_bytes += self.items.len() as u64;
            let missing = self.item_bytes.saturating_sub(item_budget(self.length)).div_ceil(MAX_ITEM_RATIO);
            number.resize(number.len() + missing as usize, 0);
            self.frame(frame::ITEMS, &number, &body)?;
            self.frame(frame::ITEMS, &number, &body)?;
            self.item_frames += 1;
            self.items.clear();
        }
        Ok(())
    }

    pub fn frame(&mut self, kind: u32, summary: &[u8], body: &Body) -> io::Result<()> {
        let bytes = frame::assemble(self.length, kind, summary, body);
        self.out.write_all(&bytes)?;
        self.length += bytes.len() as u64;
        Ok(())
    }
}

/// Gives the rows of a slice that has just been packed to `visit`, numbered from `first_seq`.
pub(in crate::recording) fn for_each_row(
    blocks: &[Block],
    first_seq: u64,
    catalog: &Catalog,
    mut visit: impl FnMut(&Entry, &Site) -> io::Result<()>,
) -> io::Result<()> {
    let malformed = |_| io::Error::other("a block of rows is malformed");
    let (mut merge, mut entry) = (Merge::of_blocks(blocks, first_seq, catalog).map_err(malformed)?, Entry::default());
    while let Some(site) = merge.next(&mut entry).map_err(malformed)? {
        visit(&entry, site)?;
    }
    Ok(())
}
