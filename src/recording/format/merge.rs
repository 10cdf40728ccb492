//! Making rows of blocks again, in order of time, and numbering them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::block::{self, BlockView};
use super::catalog::{Catalog, Site};
use super::codec::{Undecodable, take_sized};
use super::column::unpack_rows;
use super::model::SiteId;
use super::packer::Block;
use super::parts::{self, Key, MAX_ROW_SIZE};
use super::row::Entry;

/// The rows of some slices.
pub(crate) struct Merge<'a> {
    catalog: &'a Catalog,
    /// The slices that are still to come start at `position`.
    body: Vec<u8>,
    position: usize,
    blocks: Vec<Unpacked<'a>>,
    /// The time of each block's next row. Of equal ones, that of the earlier block comes first.
    due: BinaryHeap<Reverse<(u64, usize)>>,
    next_seq: u64,
    /// How many more numbers and bytes of strings may be unpacked.
    cells_left: usize,
    string_bytes_left: usize,
}

struct Unpacked<'a> {
    order: Rows,
    strings: Vec<u8>,
    tables: Vec<UnpackedTable<'a>>,
}

struct UnpackedTable<'a> {
    vcpu: u32,
    id: SiteId,
    site: Option<&'a Site>,
    keys: Vec<Key>,
    rows: Rows,
}

struct Rows {
    numbers: Vec<u64>,
    columns: usize,
    /// Where the next row starts.
    position: usize,
}

impl Rows {
    fn unpack(groups: &[u8], rows: usize, columns: usize) -> Option<Self> {
        Some(Self { numbers: unpack_rows(groups, rows, columns)?, columns, position: 0 })
    }

    fn next(&mut self) -> Option<&[u64]> {
        self.position += self.columns;
        self.numbers.get(self.position - self.columns..self.position)
    }
}

impl<'a> Unpacked<'a> {
    fn new(block: BlockView<'_>, catalog: &'a Catalog) -> Option<Self> {
        let tables = block.tables.into_iter().map(|table| {
            let (site, rows) =
                (catalog.sites.get(&table.site), Rows::unpack(table.groups, table.rows, table.keys.len())?);
            Some(UnpackedTable { vcpu: table.vcpu, id: table.site, site, keys: table.keys, rows })
        });
        let order = Rows::unpack(block.order, block.rows, block.order_columns)?;
        Some(Self { order, strings: block.strings.into(), tables: tables.collect::<Option<_>>()? })
    }

    fn next_time(&self) -> Option<u64> {
        self.order.numbers.get(self.order.position + 1).copied()
    }

    /// `None` if the row is malformed, and `Some(None)` if its site is unknown.
    fn next(&mut self, next_seq: u64, string_bytes_left: &mut usize, entry: &mut Entry) -> Option<Option<&'a Site>> {
        let &[table, time_ns, ref later @ ..] = self.order.next()? else { return None };
        (entry.seq, entry.time_ns) = (later.first().copied().unwrap_or(next_seq), time_ns);
        let (table, mut room) = (self.tables.get_mut(usize::try_from(table).ok()?)?, MAX_ROW_SIZE);
        entry.row.reset(table.vcpu, table.id, table.site.map_or_else(Default::default, |site| (site.addr, site.place)));
        for (key, number) in table.keys.iter().zip(table.rows.next()?) {
            let string = || take_sized(&mut self.strings.get(usize::try_from(*number).ok()?..)?);
            let bytes = if key.has_bytes() { string()? } else { &[] };
            (room, *string_bytes_left) =
                room.checked_sub(bytes.len()).zip(string_bytes_left.checked_sub(bytes.len()))?;
            parts::add(&mut entry.row, *key, *number, bytes)?;
        }
        Some(table.site)
    }
}

impl<'a> Merge<'a> {
    /// Of a segment, whose first row has `first_seq`.
    pub fn new(body: Vec<u8>, first_seq: u64, catalog: &'a Catalog) -> Self {
        let (position, blocks, due) = Default::default();
        let (cells_left, string_bytes_left) = (block::MAX_CELLS, block::MAX_STRING_BYTES);
        Self { catalog, body, position, blocks, due, next_seq: first_seq, cells_left, string_bytes_left }
    }

    /// Of one slice that has just been packed, and may be of any size.
    pub fn of_blocks(blocks: &[Block], first_seq: u64, catalog: &'a Catalog) -> Result<Self, Undecodable> {
        let views = blocks.iter().map(|block| BlockView::parse(&block.bytes, &mut { usize::MAX }));
        let mut merge = Self { string_bytes_left: usize::MAX, ..Self::new(Vec::new(), first_seq, catalog) };
        views.collect::<Option<_>>().and_then(|views| merge.open(views)).map(|()| merge).ok_or(Undecodable::Malformed)
    }

    fn open(&mut self, slice: Vec<BlockView<'_>>) -> Option<()> {
        self.blocks.clear();
        for (index, view) in slice.into_iter().enumerate() {
            let block = Unpacked::new(view, self.catalog)?;
            self.due.extend(block.next_time().map(|time_ns| Reverse((time_ns, index))));
            self.blocks.push(block);
        }
        Some(())
    }

    fn open_next_slice(&mut self) -> Option<()> {
        let body = std::mem::take(&mut self.body);
        let mut rest = &body[self.position..];
        let slice = block::take_slice(&mut rest, &mut self.cells_left)?;
        self.open(slice)?;
        (self.position, self.body) = (body.len() - rest.len(), body);
        Some(())
    }

    /// Puts the next row of a known site into `entry`, and returns that site.
    pub fn next(&mut self, entry: &mut Entry) -> Result<Option<&'a Site>, Undecodable> {
        loop {
            while let Some(mut due) = self.due.peek_mut() {
                let block = &mut self.blocks[due.0.1];
                let site =
                    block.next(self.next_seq, &mut self.string_bytes_left, entry).ok_or(Undecodable::Malformed)?;
                self.next_seq = entry.seq.wrapping_add(1);
                match block.next_time() {
                    Some(time_ns) => due.0.0 = time_ns,
                    None => _ = PeekMut::pop(due),
                }
                if site.is_some() {
                    return Ok(site);
                }
            }
            if self.position >= self.body.len() {
                return Ok(None);
            }
            self.open_next_slice().ok_or(Undecodable::Malformed)?;
        }
    }
}
