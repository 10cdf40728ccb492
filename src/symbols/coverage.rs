//! Which lines of source have run if a block has.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Program;
use super::dwarf::Row;
use crate::addr::VirtAddr;
use crate::x86::graph::{Block, Graph};

/// A line, and the blocks whose counts bound its own.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LineInBlock {
    pub file: Arc<Path>,
    pub line: u32,
    /// If this block has not run, neither has this copy of the line.
    pub block: VirtAddr,
    /// If this one has run too, so has the line. `None` for an instruction that may have been moved ahead of its line.
    pub witness: Option<VirtAddr>,
}

impl Program {
    /// The lines in the blocks of `graph`, if DWARF describes its function.
    pub fn lines_in(&self, graph: &Graph) -> Option<BTreeSet<LineInBlock>> {
        let function = self.described(graph.extent.entry)?;
        let mut rows = Vec::from_iter(function.rows());
        rows.sort_by_key(|row| row.point);
        let is_marked = function.marks_statements();
        let with_statements =
            FxHashSet::from_iter(rows.iter().filter(|row| row.is_statement).map(|row| (&row.at.file, row.at.line)));
        let targets = FxHashSet::from_iter(
            graph.blocks.values().flat_map(|block| block.successors.iter().filter(|to| to.0 != block.last().next_ip())),
        );
        let falls_into = |(start, block): (&VirtAddr, &Block)| {
            Some((*block.successors.iter().find(|to| to.0 == block.last().next_ip())?, *start))
        };
        let above = FxHashMap::from_iter(graph.blocks.iter().filter_map(falls_into));
        let mut lines = BTreeSet::new();
        for (&start, block) in &graph.blocks {
            let addrs = || block.instructions.iter().map(|it| function.unshifted(VirtAddr(it.ip())));
            let through = |addr| &rows[..rows.partition_point(|row| row.point.addr <= addr)];
            let sources = FxHashSet::from_iter(
                addrs().filter_map(|addr| through(addr).last()).map(|row| (&row.at.file, row.at.line)),
            );
            let mut add = |(file, line): (&Arc<Path>, u32), witness| {
                lines.extend((line != 0).then(|| LineInBlock { file: file.clone(), line, block: start, witness }))
            };
            if !is_marked {
                let copies = block.instructions.iter().flat_map(|it| function.instances_at(VirtAddr(it.ip())));
                let calls = copies.filter_map(|copy| copy.called_at.as_ref()).map(|at| (&at.file, at.line));
                sources.iter().copied().chain(calls).for_each(|line| add(line, Some(start)));
                continue;
            }
            sources.iter().filter(|line| with_statements.contains(line)).for_each(|line| add(*line, None));
            let at = |addr| through(addr).iter().rev().take_while(move |row: &&&Row| row.point.addr == addr);
            for row in addrs().flat_map(at).filter(|row| row.is_statement) {
                // A statement with no code, at a label, may be the last of the block above.
                let is_at_label = function.shifted(row.point.addr) == start && targets.contains(&start);
                let line = (&row.at.file, row.at.line);
                let block_above = above.get(&start).filter(|_| is_at_label && !sources.contains(&line));
                add(line, Some(*block_above.unwrap_or(&start)));
            }
        }
        Some(lines)
    }
}
