//! Packing rows into a block: a table of columns for each shape of row, and the order in which the tables take turns.

use std::hash::BuildHasher;
use std::mem;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::block::TABLE_CELLS;
use super::codec::{put_number, put_sized, take_sized};
use super::column::ColumnWriter;
use super::model::SiteId;
use super::parts::{self, Key, Part};
use super::row::{Detail, Row};
use super::summary::Bounds;

/// What the rows of one table share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Shape {
    vcpu: u32,
    site: SiteId,
    keys: Vec<Key>,
}

/// One of the tables of the block that is being packed.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct TableIndex(usize);

/// Some rows in order of time, packed.
pub(crate) struct Block {
    pub bytes: Vec<u8>,
    pub time_ns: Bounds,
    /// The addresses of the rows that have their own.
    pub addr: Bounds,
    pub tables: Vec<TableSummary>,
    /// How many numbers it unpacks to, as a reader counts them.
    pub cells: usize,
    /// How many bytes its strings unpack to.
    pub string_bytes: usize,
}

pub(crate) struct TableSummary {
    pub vcpu: u32,
    pub site: SiteId,
    pub is_at_site: bool,
    pub rows: usize,
}

impl Block {
    pub fn rows(&self) -> usize {
        self.tables.iter().map(|table| table.rows).sum()
    }
}

/// A block's texts and blocks of memory, each after its size. A cell holds the offset of one.
#[derive(Default)]
struct Strings {
    bytes: Vec<u8>,
    /// By hash, the offset of a string that may come again. It may be one in an earlier block.
    recent: Vec<u32>,
    /// The bytes of all that were asked for, also those that came again.
    unpacked: usize,
}

impl Strings {
    fn offset(&mut self, string: &[u8]) -> u64 {
        const RECENT: usize = 2048;
        self.recent.resize(RECENT, 0);
        self.unpacked += string.len();
        let offset = &mut self.recent[FxBuildHasher.hash_one(string) as usize % RECENT];
        if self.bytes.get(*offset as usize..).and_then(|mut rest| take_sized(&mut rest)) != Some(string) {
            *offset = self.bytes.len() as u32;
            put_sized(&mut self.bytes, string);
        }
        (*offset).into()
    }
}

/// Takes a row's values and then its details, which must be those of its table.
pub(crate) struct Cells<'a> {
    numbers: &'a mut Vec<u64>,
    strings: &'a mut Strings,
}

impl Cells<'_> {
    /// Integers, or numbers that are to be [replaced](Self::replace).
    #[inline(always)]
    pub fn numbers(&mut self, numbers: impl Iterator<Item = u64>) {
        self.numbers.extend(numbers);
    }

    /// Puts raw memory, or text in UTF-8, in the cell that is so far from the end. 1 is the last.
    #[inline]
    pub fn replace(&mut self, from_end: usize, bytes: &[u8]) {
        let index = self.numbers.len() - from_end;
        self.numbers[index] = self.strings.offset(bytes);
    }

    #[inline(always)]
    pub fn detail(&mut self, detail: &Detail) {
        parts::split_detail(detail, |_, part| self.part(part));
    }

    #[inline(always)]
    fn part(&mut self, part: Part<'_>) {
        self.numbers.push(match part {
            Part::Number(number) => number,
            Part::Bytes(bytes) => self.strings.offset(bytes),
        });
    }
}

#[derive(Default)]
pub(crate) struct Packer {
    /// Each row's table, its time, and its seq if it has been given one.
    order: ColumnWriter,
    has_seq: bool,
    tables: Vec<ColumnWriter>,
    by_shape: FxHashMap<Shape, TableIndex>,
    strings: Strings,
    time_ns: Bounds,
    addr: Bounds,
    /// The bytes of the rows that were pushed whole, before packing.
    size: usize,
    /// These are kept for their memory.
    spare_columns: Vec<ColumnWriter>,
    spare_row: (Shape, Vec<u64>),
}

impl Packer {
    pub fn is_empty(&self) -> bool {
        self.order.rows == 0
    }

    /// About how many bytes it has taken in by [`Self::push`].
    pub fn size(&self) -> usize {
        self.size + self.strings.unpacked
    }

    /// Either all rows have a `seq`, or none. One that `is_at_site` has its site's address and place.
    pub fn push(&mut self, time_ns: u64, seq: Option<u64>, row: &Row, is_at_site: bool) {
        let (mut shape, mut numbers) = mem::take(&mut self.spare_row);
        (shape.vcpu, shape.site) = (row.vcpu, row.site);
        shape.keys.clear();
        let mut cells = Cells { numbers: &mut numbers, strings: &mut self.strings };
        parts::split(row, is_at_site, |key, part| {
            shape.keys.push(key);
            cells.part(part);
        });
        if !is_at_site {
            self.addr.include(row.addr.0);
        }
        self.size += size_of_val(&numbers[..]) + size_of_val(&time_ns);
        let table = self.table(&shape);
        self.push_cells(time_ns, seq, table, |cells| cells.numbers.append(&mut numbers));
        self.spare_row = (shape, numbers);
    }

    /// The table for the rows at their site's address that have the same kinds of values and details as `sample`.
    pub fn table_for(&mut self, sample: &Row) -> TableIndex {
        let mut keys = Vec::new();
        parts::split(sample, true, |key, _| keys.push(key));
        self.table(&Shape { vcpu: sample.vcpu, site: sample.site, keys })
    }

    fn table(&mut self, shape: &Shape) -> TableIndex {
        self.by_shape.get(shape).copied().unwrap_or_else(|| {
            self.tables.push(self.spare_columns.pop().unwrap_or_default());
            *self.by_shape.entry(shape.clone()).or_insert(TableIndex(self.tables.len() - 1))
        })
    }

    /// Adds a row to `table`, with the cells that `fill` gives.
    #[inline(always)]
    pub fn push_cells(&mut self, time_ns: u64, seq: Option<u64>, table: TableIndex, fill: impl FnOnce(&mut Cells<'_>)) {
        let columns = &mut self.tables[table.0];
        fill(&mut Cells { numbers: &mut columns.numbers, strings: &mut self.strings });
        columns.end_row();
        self.order.numbers.extend([table.0 as u64, time_ns]);
        if let Some(seq) = seq {
            self.order.numbers.push(seq);
            self.has_seq = true;
        }
        self.order.end_row();
        self.time_ns.include(time_ns);
    }

    /// As [`Self::push_cells`] for many rows without a seq, each with its time. Returns the last time.
    #[inline(always)]
    pub fn push_run<R>(
        &mut self,
        table: TableIndex,
        rows: impl Iterator<Item = (u64, R)>,
        fill: impl Fn(R, &mut Cells<'_>),
    ) -> u64 {
        let (columns, order, mut last_ns) = (&mut self.tables[table.0], &mut self.order, self.time_ns.greatest);
        for (time_ns, row) in rows {
            fill(row, &mut Cells { numbers: &mut columns.numbers, strings: &mut self.strings });
            columns.end_row();
            last_ns = last_ns.max(time_ns);
            order.numbers.extend([table.0 as u64, last_ns]);
            order.end_row();
        }
        self.time_ns.include(last_ns);
        last_ns
    }

    /// The block of the rows so far, if there are any. The packer starts again.
    pub fn finish(&mut self) -> Option<Block> {
        const MAX_SPARES: usize = 256;
        if self.is_empty() {
            return None;
        }
        let table_bytes = self.tables.iter().map(ColumnWriter::size).sum::<usize>();
        let mut bytes = Vec::with_capacity(self.order.size() + self.strings.bytes.len() + table_bytes + 64);
        let (order_columns, mut tables) = (2 + usize::from(mem::take(&mut self.has_seq)), Vec::new());
        let mut cells = self.order.rows * order_columns + TABLE_CELLS;
        [self.order.rows, order_columns, self.tables.len()].iter().for_each(|it| put_number(&mut bytes, *it as u64));
        self.order.finish(&mut bytes);
        put_sized(&mut bytes, &self.strings.bytes);
        let mut shapes = Vec::from_iter(self.by_shape.drain());
        shapes.sort_unstable_by_key(|(_, table)| table.0);
        for ((Shape { vcpu, site, keys }, _), mut columns) in shapes.into_iter().zip(self.tables.drain(..)) {
            let head = [vcpu.into(), site.0.into(), columns.rows as u64, keys.len() as u64];
            head.into_iter().chain(keys.iter().map(|key| key.0)).for_each(|number| put_number(&mut bytes, number));
            tables.push(TableSummary { vcpu, site, is_at_site: keys.first() != Some(&Key::ADDR), rows: columns.rows });
            cells += columns.rows * keys.len() + TABLE_CELLS;
            columns.finish(&mut bytes);
            self.spare_columns.extend((self.spare_columns.len() < MAX_SPARES).then_some(columns));
        }
        self.strings.bytes.clear();
        self.size = 0;
        let (time_ns, addr) = (mem::take(&mut self.time_ns), mem::take(&mut self.addr));
        Some(Block { bytes, time_ns, addr, tables, cells, string_bytes: mem::take(&mut self.strings.unpacked) })
    }
}
