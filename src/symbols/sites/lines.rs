//! Where a line of source starts, in each copy that the compiler has made of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::finder::SiteFinder;
use super::paths::Index;
use super::{Meaning, OPTIMISED, Resolved, Scope, Site};
use crate::addr::VirtAddr;
use crate::error::{Error, Result, bail};
use crate::symbols::Program;
use crate::symbols::activation::DwarfFunction;
use crate::symbols::dwarf::{Coordinates, Instance, Row, normalise};
use crate::text;

/// A line, in any file whose path ends so.
struct Line<'a> {
    file: &'a Path,
    number: u64,
}

impl Line<'_> {
    fn has(&self, at: &Coordinates) -> bool {
        u64::from(at.line) == self.number && at.file.ends_with(self.file)
    }
}

impl Program {
    pub(super) fn line_sites(&self, path: &str, number: u64) -> Result<Resolved> {
        let line = Line { file: &normalise(Path::new(path)), number };
        let mut containers = BTreeMap::new();
        self.for_each_statement(line.file, |at, addr, rows, shift| {
            if line.has(at) {
                let entry = self.described(addr).map(|it| it.entry()).or(self.containing(addr).map(|it| it.addr));
                containers.insert(entry.unwrap_or(addr), (rows, shift));
            }
        });
        if containers.is_empty() {
            return Err(self.explain_absence(path, &line));
        }
        let (mut resolved, mut doubts, mut is_optimised) = (Resolved::default(), Vec::new(), false);
        for (entry, (rows, shift)) in containers {
            let described = self.described(entry);
            let finder = match &described {
                Some(function) => SiteFinder::new(self, entry, function.rows(), shift),
                None => SiteFinder::new(self, entry, rows.iter(), shift),
            };
            let Some(mut finder) = finder else {
                // Its code is not known.
                let first = rows.iter().find(|row| line.has(&row.at));
                resolved.sites.extend(first.map(|row| Site::new(VirtAddr(row.point.addr) + shift)));
                continue;
            };
            match &described {
                Some(function) => function.add_line(&mut finder, &line),
                None => finder.add_region(&instructions_of(&finder, &line), None, Meaning::Line, false),
            }
            is_optimised |= described.is_some_and(|function| function.is_optimised());
            doubts.extend(finder.is_in_doubt.then_some(entry));
            resolved.sites.extend(finder.sites);
        }
        if resolved.sites.is_empty() {
            bail!("the code of line {number} of {path} can never run; choose another line");
        }
        resolved.notes.extend(is_optimised.then(|| OPTIMISED.into()));
        resolved.notes.extend(self.listed(&doubts).map(|containers| {
            format!("in {containers}, the compiler has unrolled a loop or moved code, so the count of `{path}:{number}` may not be the source's")
        }));
        Ok(resolved)
    }

    /// Visits the statements and inlined calls of the units that have code from `file`, each with its address, the rows
    /// around it, and how far those lie below the code.
    fn for_each_statement<'p>(&'p self, file: &Path, mut visit: impl FnMut(&Coordinates, VirtAddr, &'p [Row], u64)) {
        for (elf, dwarf) in self.files.iter().filter_map(|file| Some((&file.elf, file.dwarf()?))) {
            let shifted = |addr| VirtAddr(addr) + elf.shift;
            // The rows of a function that the linker dropped remain.
            for rows in dwarf.sequences_from(file).filter(|rows| elf.unshifted(shifted(rows[0].point.addr)).is_some()) {
                rows.iter()
                    .filter(|row| row.is_statement)
                    .for_each(|row| visit(&row.at, shifted(row.point.addr), rows, elf.shift));
                // A line that only calls an inlined function may have no row of its own.
                for body in
                    dwarf.functions_from(rows[0].point.addr..=rows[rows.len() - 1].point.addr).map(|it| dwarf.body(it))
                {
                    let calls =
                        body.instances.iter().filter_map(|copy| copy.called_at.as_ref().zip(copy.ranges.first()));
                    calls.for_each(|(at, code)| visit(at, shifted(code.start), rows, elf.shift));
                }
            }
        }
    }

    fn explain_absence(&self, path: &str, line: &Line) -> Error {
        let mut with_code = BTreeSet::new();
        self.for_each_statement(line.file, |at, _, _, _| {
            with_code.extend((at.line != 0 && at.file.ends_with(line.file)).then_some(u64::from(at.line)))
        });
        let number = line.number;
        if let Some(nearest) = with_code.iter().min_by_key(|found| (found.abs_diff(number), **found < number)) {
            return Error::new(format!(
                "line {number} of {path} has no code; the nearest that has some is `{path}:{nearest}`"
            ));
        }
        let paths = Vec::from_iter(self.dwarfs().flat_map(|dwarf| dwarf.paths()));
        let names =
            paths.iter().filter_map(|path| Some(text::printable(&path.file_name()?.to_string_lossy()).into_owned()));
        Error::new(match self.missing_debug_info() {
            Some(missing) => format!("no code is known to come from a file `{path}`; {missing}"),
            None if paths.is_empty() => "the image has no line numbers; build it with -g, or write a symbol".into(),
            None => format!("no code comes from a file `{path}`{}", text::suggestion(path, names)),
        })
    }
}

fn instructions_of(finder: &SiteFinder, line: &Line) -> Vec<Index> {
    (0..finder.paths.instructions.len()).filter(|index| finder.source(*index).is_some_and(|at| line.has(at))).collect()
}

impl DwarfFunction<'_> {
    fn add_line(&self, finder: &mut SiteFinder, line: &Line) {
        if self.marks_statements() && finder.statements().any(|(_, row)| line.has(&row.at)) {
            return self.add_statements(finder, line);
        }
        let (instances, is_optimised) = (&self.body.instances, self.is_optimised());
        let mut regions = BTreeMap::<usize, Vec<Index>>::new();
        for index in instructions_of(finder, line) {
            let instance = self.body.innermost(self.unshifted(finder.paths.addr(index)));
            regions.entry(instance.unwrap_or(0)).or_default().push(index);
        }
        for copy in instances.iter().filter(|copy| copy.called_at.as_ref().is_some_and(|at| line.has(at))) {
            regions.entry(copy.parent.unwrap_or(0)).or_default().extend(self.region(finder, copy));
        }
        for (instance, mut region) in regions {
            region.sort_unstable();
            region.dedup();
            finder.add_region(&region, Some(instances[instance].die), Meaning::Line, is_optimised);
        }
    }

    /// Of this function and those inlined into it, where the one is declared whose source has `at`.
    pub(super) fn written_in(&self, at: &Coordinates) -> Option<&Coordinates> {
        let declared = self.body.instances.iter().filter_map(|instance| instance.declared_at.as_ref());
        declared.filter(|name| name.line <= at.line && name.file == at.file).max_by_key(|name| name.line)
    }

    /// Adds a site wherever the line's first statement is reached from another.
    fn add_statements(&self, finder: &mut SiteFinder, line: &Line) {
        let statements = finder.statements().map(|(_, row)| &row.at);
        let Some(first) = statements.filter(|at| line.has(at)).min_by_key(|at| at.column) else { return };
        let function = self.written_in(first);
        let calls_inlined = self.body.instances.iter().any(|copy| {
            copy.called_at.as_ref().is_some_and(|at| line.has(at)) && !self.region(finder, copy).is_empty()
        });
        let has_code = calls_inlined || !instructions_of(finder, line).is_empty();
        let is_own = |row: &Row| row.at.file == first.file && self.written_in(&row.at) == function;
        let copies =
            Vec::from_iter(self.body.instances.iter().filter(|instance| instance.declared_at.as_ref() == function));
        for (index, row) in Vec::from_iter(finder.statements().filter(|(_, row)| row.at == *first)) {
            let holds = |copy: &&&Instance| copy.contains(row.point.addr);
            let copy = copies.iter().rfind(holds).or(copies.first().filter(|_| copies.len() == 1));
            let scope = Scope {
                instance: copy.or(copies.first()).map_or(self.die(), |copy| copy.die),
                view: copy.map(|_| row.point.view),
            };
            // The statements of a macro are all where it is used.
            let previous = finder.statements_at(index).rfind(|other| other.point < row.point && is_own(other));
            let is_new = |finder: &SiteFinder, from| {
                previous.is_some()
                    || finder.last_statements(from, is_own).iter().any(|last| last.is_none_or(|last| last.at != *first))
            };
            if previous.is_none_or(|previous| previous.at != *first) {
                // Where ways meet, a statement with no code may just as well be the last of the way from above.
                finder.is_in_doubt |= !has_code && finder.paths.predecessors(index).len() > 1;
                finder.add(index, is_new, Meaning::Line(Some(scope)));
            }
        }
    }
}
