//! Line tables.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use gimli::{DwAt, constants as dw};

use super::die::string;
use super::model::LineTable;
use super::{Coordinates, Die, Dwarf, Offset, Point, Row, Unit};

impl LineTable {
    fn parse(unit: &Unit) -> Self {
        let mut table = Self { files: files(unit), sequences: Vec::new() };
        let Some(mut rows) = unit.parsed.line_program.clone().map(|program| program.rows()) else { return table };
        let mut sequence = Vec::<Row>::new();
        while let Ok(Some((_, row))) = rows.next_row() {
            let addr = row.address();
            if row.end_sequence() {
                sequence.retain(|earlier| earlier.point.addr < addr);
                table.sequences.extend(Some(std::mem::take(&mut sequence)).filter(|rows| !rows.is_empty()));
            } else if let Some(file) = table.file(row.file_index()) {
                let view = sequence.last().filter(|last| last.point.addr == addr).map_or(0, |last| last.point.view + 1);
                let column = if let gimli::ColumnType::Column(column) = row.column() { column.get() as u32 } else { 0 };
                let at = Coordinates { file, line: row.line().map_or(0, |line| line.get() as u32), column };
                let point = Point { addr, view };
                sequence.push(Row { point, at, is_statement: row.is_stmt(), ends_prologue: row.prologue_end() });
            }
        }
        table.sequences.sort_by_key(|rows| rows[0].point.addr);
        table
    }

    fn file(&self, number: u64) -> Option<Arc<Path>> {
        self.files.get(usize::try_from(number).ok()?)?.clone()
    }
}

impl Dwarf {
    fn line_table<'d>(&'d self, unit: &'d Unit) -> &'d LineTable {
        let unit = unit.skeleton.map_or(unit, |skeleton| &self.units[skeleton]);
        unit.lines.get_or_init(|| LineTable::parse(unit))
    }

    fn main_units(&self) -> impl Iterator<Item = &Unit> {
        self.units.iter().take_while(|unit| Arc::ptr_eq(&unit.sections, &self.main))
    }

    /// Every source file.
    pub fn paths(&self) -> BTreeSet<Arc<Path>> {
        self.main_units().flat_map(files).flatten().collect()
    }

    /// The sequences of rows in the units that have code from a file whose path ends with `suffix`.
    pub fn sequences_from(&self, suffix: &Path) -> impl Iterator<Item = &[Row]> {
        let units =
            self.main_units().filter(move |unit| files(unit).iter().flatten().any(|path| path.ends_with(suffix)));
        units.flat_map(|unit| &self.line_table(unit).sequences).map(|rows| &rows[..])
    }

    /// The rows for `range`, in the line table of the unit that has `entry`.
    pub fn rows(&self, entry: Offset, range: &Range<u64>) -> &[Row] {
        let Some(die) = self.die(entry) else { return &[] };
        let sequences = &self.line_table(die.unit).sequences;
        // A function may start before the first row that is of it.
        let begun = sequences.partition_point(|rows| rows[0].point.addr < range.end);
        let rows = sequences[..begun].last().map_or(&[][..], |rows| rows);
        let [start, end] = [range.start, range.end].map(|addr| rows.partition_point(|row| row.point.addr < addr));
        rows.get(start..end).unwrap_or_default()
    }
}

impl Die<'_> {
    /// Where this is declared. A definition leaves out what it shares with its declaration.
    pub(super) fn declared_at(&self) -> Option<Coordinates> {
        let number = |name: DwAt| self.origins().find_map(|origin| origin.number(name)).unwrap_or(0) as u32;
        let file = self.origins().find_map(|origin| origin.file(dw::DW_AT_decl_file))?;
        Some(Coordinates { file, line: number(dw::DW_AT_decl_line), column: number(dw::DW_AT_decl_column) })
    }

    /// Where the call is written that this inlined copy stands for.
    pub(super) fn called_at(&self) -> Option<Coordinates> {
        let number = |name| self.number(name).unwrap_or(0) as u32;
        let file = self.file(dw::DW_AT_call_file)?;
        Some(Coordinates { file, line: number(dw::DW_AT_call_line), column: number(dw::DW_AT_call_column) })
    }

    fn file(&self, name: DwAt) -> Option<Arc<Path>> {
        let number = self.number(name)?;
        self.dwarf.line_table(self.unit).file(number)
    }
}

fn files(unit: &Unit) -> Vec<Option<Arc<Path>>> {
    let Some(header) = unit.parsed.line_program.as_ref().map(|program| program.header()) else { return Vec::new() };
    let path = |number| {
        let file = header.file(number)?;
        let folder = file.directory(header).filter(|_| file.directory_index() != 0);
        let parts = [header.directory(0), folder, Some(file.path_name())];
        Some(normalise(&PathBuf::from_iter(parts.into_iter().filter_map(|part| string(unit, part?)))).into())
    };
    (0..=header.file_names().len() as u64).map(path).collect()
}

/// `path` without `.` and `..`.
pub(in crate::symbols) fn normalise(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = normal.pop(),
            name => normal.push(name),
        }
    }
    normal
}
