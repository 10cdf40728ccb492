//! A segment: all the rows of a range of seq, in slices of blocks. Each decodes by itself.

use std::collections::BTreeMap;

use super::block::{MAX_CELLS, MAX_STRING_BYTES};
use super::catalog::{Catalog, Site};
use super::codec::{Undecodable, put_number, put_sized};
use super::frame;
use super::merge::Merge;
use super::model::ProbeId;
use super::packer::{Block, Packer};
use super::row::Entry;
use super::summary::{Bounds, Summary};
use super::version1::RowDecoder;

/// The size before compression at which a frame is written. One damaged byte costs about this much.
pub(in crate::recording) const FRAME_TARGET: usize = 512 << 10;
/// The most that a slice may add to a frame.
const MAX_SLICE_BYTES: usize = 32 << 20;

/// Whether `blocks` take at most half of what a reader allows a segment. One that is not full has taken under a quarter.
pub(super) fn fits(blocks: &[Block]) -> bool {
    let sum = |of: fn(&Block) -> usize| blocks.iter().map(of).sum::<usize>();
    sum(|block| block.cells) <= MAX_CELLS / 2
        && sum(|block| block.string_bytes) <= MAX_STRING_BYTES / 2
        && sum(|block| block.bytes.len()) <= MAX_SLICE_BYTES
}

#[derive(Default)]
pub(super) struct Encoder {
    body: Vec<u8>,
    /// What that unpacks to.
    cells: usize,
    string_bytes: usize,
    summary: Summary,
    probes: BTreeMap<ProbeId, u32>,
    /// Rows that came one by one, after the slices in `body`.
    rows: Packer,
}

impl Encoder {
    pub fn is_empty(&self) -> bool {
        self.body.is_empty() && self.rows.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.body.len() + self.rows.size() >= FRAME_TARGET
            || self.cells >= MAX_CELLS / 4
            || self.string_bytes >= MAX_STRING_BYTES / 4
    }

    /// Adds a row that has its seq.
    pub fn push(&mut self, Entry { seq, time_ns, row, .. }: &Entry, site: &Site) {
        self.rows.push(*time_ns, Some(*seq), row, (row.addr, row.place) == (site.addr, site.place));
        self.summary.seq.include(*seq);
        self.summary.addr.include(row.addr.0);
        self.count(row.vcpu, site, 1);
    }

    /// Adds a slice that [`fits`], whose rows have the range `seq`. That must follow on from the last row's.
    pub fn push_slice(&mut self, blocks: &[Block], seq: Bounds, catalog: &Catalog) {
        self.close_rows();
        self.summary.seq.merge(seq);
        for table in blocks.iter().flat_map(|block| &block.tables) {
            let Some(site) = catalog.sites.get(&table.site) else { continue };
            self.count(table.vcpu, site, table.rows as u32);
            if table.is_at_site {
                self.summary.addr.include(site.addr.0);
            }
        }
        self.append(blocks);
    }

    fn count(&mut self, vcpu: u32, site: &Site, rows: u32) {
        self.summary.vcpus |= 1 << vcpu.min(63);
        self.summary.phases |= 1 << site.phase as u32;
        *self.probes.entry(site.probe).or_default() += rows;
    }

    fn append(&mut self, blocks: &[Block]) {
        put_number(&mut self.body, blocks.len() as u64);
        for block in blocks {
            self.summary.time_ns.merge(block.time_ns);
            self.summary.addr.merge(block.addr);
            (self.cells, self.string_bytes) = (self.cells + block.cells, self.string_bytes + block.string_bytes);
            put_sized(&mut self.body, &block.bytes);
        }
    }

    fn close_rows(&mut self) {
        if let Some(block) = self.rows.finish() {
            self.append(&[block]);
        }
    }

    /// The segment so far. The encoder starts again.
    pub fn finish(&mut self) -> (Summary, Vec<u8>) {
        self.close_rows();
        (self.cells, self.string_bytes) = (0, 0);
        self.summary.probes.extend(std::mem::take(&mut self.probes));
        (std::mem::take(&mut self.summary), std::mem::take(&mut self.body))
    }
}

/// The rows of a segment of any version.
pub(crate) enum Decoder<'a> {
    Rows(RowDecoder, &'a Catalog),
    Columns(Merge<'a>),
}

impl<'a> Decoder<'a> {
    /// For the `body` of a frame of this `kind`.
    pub fn new(kind: u32, summary: &Summary, body: Vec<u8>, catalog: &'a Catalog) -> Self {
        match kind {
            frame::ROWS => Self::Rows(RowDecoder::new(body), catalog),
            _ => Self::Columns(Merge::new(body, summary.seq.least, catalog)),
        }
    }

    /// Puts the next row of a known site into `entry`, and returns that site.
    pub fn next(&mut self, entry: &mut Entry) -> Result<Option<&'a Site>, Undecodable> {
        match self {
            Self::Rows(rows, catalog) => rows.next(catalog, entry),
            Self::Columns(merge) => merge.next(entry),
        }
    }
}
