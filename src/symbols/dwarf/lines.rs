//! Line tables and inlined functions.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use gimli::constants as dw;

use super::{Die, Dwarf, Reader, Unit, string};
use crate::symbols::demangle;
use crate::sync::lock;

/// A function, real or inlined, and a position in it.
pub(in crate::symbols) struct Frame {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Tells this copy of the function from others.
    pub instance: Option<(usize, usize)>,
}

impl Dwarf {
    /// The functions at `addr`, innermost first.
    pub fn frames(&self, addr: u64) -> Vec<Frame> {
        let lines =
            self.lines.get_or_init(|| addr2line::Context::from_arc_dwarf(self.sections.clone()).ok().map(Mutex::new));
        let Some(lines) = lines.as_ref().filter(|_| addr != u64::MAX).map(lock) else { return Vec::new() };
        let unit = lines.find_dwarf_and_unit(addr).skip_all_loads().map(|unit| unit.header.offset().0);
        let Ok(mut frames) = lines.find_frames(addr).skip_all_loads() else { return Vec::new() };
        let convert = |frame: addr2line::Frame<Reader>| {
            let raw = frame.function.as_ref().and_then(|function| function.raw_name().ok()).unwrap_or("??".into());
            let (file, line) = frame.location.map(|location| (location.file, location.line)).unwrap_or_default();
            Frame {
                function: demangle::short(&raw).unwrap_or_else(|| raw.into_owned()),
                file: file.map(String::from),
                line,
                instance: unit.zip(frame.dw_die_offset.map(|offset| offset.0)),
            }
        };
        std::iter::from_fn(|| frames.next().ok()?).map(convert).collect()
    }

    /// Every source file.
    pub fn paths(&self) -> BTreeSet<String> {
        self.units().flat_map(files).map(|(_, path)| path.to_string_lossy().into_owned()).collect()
    }

    /// The line and address of each statement in the files whose path ends with `suffix`.
    ///
    /// The rows of a function that the linker dropped remain, starting at an address that `is_kept` denies.
    pub fn statements(&self, suffix: &str, is_kept: impl Fn(u64) -> bool) -> Vec<(u64, u64)> {
        let suffix = tidy(Path::new(suffix));
        let mut found = Vec::new();
        for unit in self.units() {
            let wanted: BTreeSet<u64> =
                files(unit).filter(|(_, path)| path.ends_with(&suffix)).map(|(index, _)| index).collect();
            let Some(program) = unit.line_program.as_ref().filter(|_| !wanted.is_empty()) else { continue };
            let first_of_unit = found.len();
            let mut rows = program.clone().rows();
            let (mut start, mut sequence) = (None, Vec::new());
            while let Ok(Some((_, row))) = rows.next_row() {
                let first = *start.get_or_insert(row.address());
                if row.end_sequence() {
                    found.extend(sequence.drain(..).filter(|(_, addr)| *addr < row.address() && is_kept(first)));
                    start = None;
                } else if row.is_stmt() && wanted.contains(&row.file_index()) {
                    sequence.extend(row.line().map(|line| (line.get(), row.address())));
                }
            }
            // A line that only calls an inlined function may have no row of its own.
            let listed: BTreeSet<u64> = found[first_of_unit..].iter().map(|(line, _)| *line).collect();
            found.extend(
                self.inlined_calls(unit, &wanted)
                    .into_iter()
                    .filter(|(line, addr)| !listed.contains(line) && is_kept(*addr)),
            );
        }
        found
    }

    /// The line and address of each inlined call that is written in one of `files`.
    fn inlined_calls(&self, unit: Unit<'_>, files: &BTreeSet<u64>) -> Vec<(u64, u64)> {
        let (mut entries, mut calls) = (unit.entries(), Vec::new());
        while let Ok(Some(entry)) = entries.next_dfs() {
            if entry.tag() == dw::DW_TAG_inlined_subroutine {
                let call = Die { dwarf: self, unit, entry: entry.clone() };
                let is_wanted = call.number(dw::DW_AT_call_file).is_some_and(|file| files.contains(&file));
                calls.extend(call.number(dw::DW_AT_call_line).zip(call.entry_address()).filter(|_| is_wanted));
            }
        }
        calls
    }
}

/// A unit's source files, by index.
fn files(unit: Unit<'_>) -> impl Iterator<Item = (u64, PathBuf)> {
    unit.unit.line_program.iter().map(|program| program.header()).flat_map(move |header| {
        (0..=header.file_names().len() as u64).filter_map(move |index| {
            let file = header.file(index)?;
            let parts = [
                header.directory(0),
                file.directory(header).filter(|_| file.directory_index() != 0),
                Some(file.path_name()),
            ];
            let path: PathBuf = parts.into_iter().filter_map(|part| string(unit, part?)).collect();
            Some((index, tidy(&path)))
        })
    })
}

/// `path` without `.` and `..`.
fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = tidy.pop(),
            name => tidy.push(name),
        }
    }
    tidy
}
