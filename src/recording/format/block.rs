//! Reading a block's tables by their columns, without making rows of them.

use super::codec::{take_number, take_sized};
use super::column::{self, Numbers, Packed};
use super::model::{FieldId, SiteId};
use super::parts::Key;

/// How many numbers a segment may unpack to. Each block and table counts as [`TABLE_CELLS`] more.
pub(super) const MAX_CELLS: usize = 1 << 23;
/// About what a table takes in memory beside its numbers.
pub(super) const TABLE_CELLS: usize = 16;
/// How many bytes its strings may unpack to.
pub(super) const MAX_STRING_BYTES: usize = 64 << 20;
const MAX_COLUMNS: usize = 1 << 16;

/// The next slice of a segment: blocks whose rows are to be merged by time. `None` if it is malformed or has no `room`.
pub(super) fn take_slice<'a>(input: &mut &'a [u8], room: &mut usize) -> Option<Vec<BlockView<'a>>> {
    (0..take_number(input)?).map(|_| BlockView::parse(take_sized(input)?, room)).collect()
}

/// Gives each table of a segment to `visit`, and stops at the first `None`. That also stands for a malformed segment.
pub(crate) fn for_each_table(mut body: &[u8], mut visit: impl FnMut(&Table<'_>) -> Option<()>) -> Option<()> {
    let mut room = MAX_CELLS;
    while !body.is_empty() {
        take_slice(&mut body, &mut room)?.iter().flat_map(|block| &block.tables).try_for_each(&mut visit)?;
    }
    Some(())
}

pub(super) struct BlockView<'a> {
    pub rows: usize,
    /// A row's table, its time, and perhaps its seq.
    pub order_columns: usize,
    pub order: &'a [u8],
    pub strings: &'a [u8],
    pub tables: Vec<Table<'a>>,
}

/// The rows of one block that have the same vCPU, site and kinds of parts.
pub(crate) struct Table<'a> {
    pub vcpu: u32,
    pub site: SiteId,
    pub rows: usize,
    pub(super) keys: Vec<Key>,
    pub(super) groups: &'a [u8],
}

/// What a table has of a value.
pub(crate) enum Column {
    Missing,
    Integer { index: usize, is_signed: bool },
    Other,
}

/// Some rows of a table.
pub(crate) struct Group<'a> {
    pub rows: usize,
    columns: Vec<Packed<'a>>,
}

impl<'a> BlockView<'a> {
    /// Takes its cells from those that there is `room` for.
    pub fn parse(mut bytes: &'a [u8], room: &mut usize) -> Option<Self> {
        let input = &mut bytes;
        let count = |input: &mut &[u8]| usize::try_from(take_number(input)?).ok();
        let mut claim = |rows: usize, columns: usize| {
            (rows > 0 && columns <= MAX_COLUMNS).then_some(())?;
            *room = room.checked_sub(rows.checked_mul(columns)?.checked_add(TABLE_CELLS)?)?;
            Some(())
        };
        let (rows, order_columns, table_count) = (count(input)?, count(input).filter(|it| *it >= 2)?, count(input)?);
        claim(rows, order_columns)?;
        let (order, strings, mut unclaimed) = (take_sized(input)?, take_sized(input)?, rows);
        let table = |_| {
            let (vcpu, site) = (take_number(input)?.try_into().ok()?, SiteId(take_number(input)?.try_into().ok()?));
            let (rows, columns) = (count(input)?, count(input)?);
            claim(rows, columns)?;
            unclaimed = unclaimed.checked_sub(rows)?;
            let keys = (0..columns).map(|_| take_number(input).map(Key)).collect::<Option<_>>()?;
            Some(Table { vcpu, site, rows, keys, groups: take_sized(input)? })
        };
        let tables = (0..table_count).map(table).collect::<Option<_>>()?;
        (unclaimed == 0).then_some(Self { rows, order_columns, order, strings, tables })
    }
}

impl Table<'_> {
    /// Whether its rows have the address and place of their site.
    pub fn is_at_site(&self) -> bool {
        !self.keys.contains(&Key::ADDR)
    }

    /// The first of its values whose field `is_wanted`.
    pub fn column(&self, is_wanted: impl Fn(FieldId) -> bool) -> Column {
        let Some(index) = self.keys.iter().position(|key| key.field().is_some_and(&is_wanted)) else {
            return Column::Missing;
        };
        self.keys[index].sign().map_or(Column::Other, |is_signed| Column::Integer { index, is_signed })
    }

    /// As [`for_each_table`], for this one's groups.
    pub fn for_each_group(&self, mut visit: impl FnMut(&Group<'_>) -> Option<()>) -> Option<()> {
        let (mut input, mut group) = (self.groups, Group { rows: 0, columns: Vec::new() });
        for rows in column::group_sizes(self.rows) {
            group.rows = rows;
            group.columns.clear();
            for _ in &self.keys {
                group.columns.push(Packed::take(&mut input, rows)?);
            }
            visit(&group)?;
        }
        Some(())
    }
}

impl Group<'_> {
    /// Writes the column with this index to the start of `out`.
    pub fn unpack(&self, index: usize, out: &mut Numbers) {
        self.columns[index].unpack(out);
    }
}
