//! A function's flow graph, with its code and how often each block ran.

mod dot;
mod fold;
mod layout;
mod rank;
mod svg;

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Filter;
use super::hits::Arrivals;
use super::location::Location;
use super::names::{self, Overloads, SourceLine, is_named};
use super::render::columns;
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::recording::{Catalog, FunctionGraph, GraphBlock, Graphs, Recording};
use crate::{text, units};

/// A longer line of code or source is cut.
const MAX_COLUMNS: usize = 60;

/// A function's blocks, ready to be drawn.
#[derive(Debug, Clone)]
pub struct FlowGraph {
    name: String,
    /// The entry is first.
    blocks: Vec<Block>,
    hottest: u64,
    /// How many blocks that never ran are left out.
    folded: usize,
}

#[derive(Debug, Clone, Default)]
struct Block {
    start: VirtAddr,
    title: String,
    /// `None` if no probe watched it, or if it is uncounted.
    count: Option<u64>,
    /// It ran, but its hits are filtered out.
    is_uncounted: bool,
    lines: Vec<Line>,
    /// Indices of blocks.
    successors: Vec<usize>,
    /// The successor that is reached without a jump, where the block ends in a condition.
    falls_to: Option<usize>,
    exits: bool,
}

#[derive(Debug, Clone)]
struct Line {
    text: String,
    kind: LineKind,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum LineKind {
    Code,
    Source,
    Remark,
}

impl Recording {
    /// The graph of `function`, with the counts of the hits that pass `filter`.
    ///
    /// It is anything that a probe can be at, and an address or a `file:line` may lie within the function.
    pub fn flow_graph(&self, function: &str, filter: &Filter) -> Result<FlowGraph> {
        Ok(FlowGraph::new(find(&self.catalog, &self.graphs()?, function)?, &Arrivals::count(self, filter)?))
    }
}

fn find<'a>(catalog: &Catalog, graphs: &'a Graphs, function: &str) -> Result<&'a FunctionGraph> {
    let (spelled, line) = (names::spelled(catalog, function), SourceLine::parse(function));
    let is_it = |graph: &&FunctionGraph| {
        let mut code = graph.blocks.iter().flat_map(|block| &block.instructions);
        is_named(&graph.name, function)
            || spelled.contains(&graph.entry)
            || units::parse_number(function) == Some(graph.entry.0)
            || line.as_ref().is_some_and(|line| code.any(|it| line.is_at(it.file.as_deref(), it.line)))
    };
    let mut found = Vec::from_iter(graphs.functions.values().filter(is_it));
    if let (true, Ok(location)) = (found.is_empty(), Location::of_functions(catalog, function)) {
        let entries = catalog.sites.values().filter(|site| location.contains(site.addr, site.place));
        let entries = FxHashSet::from_iter(entries.map(|site| site.addr));
        let is_there = |it: &&FunctionGraph| location.contains(it.entry, None) || entries.contains(&it.entry);
        found.extend(graphs.functions.values().filter(is_there));
    }
    match found[..] {
        [graph] => Ok(graph),
        [] => bail!(
            "the recording has no flow graph of `{function}` (a probe with `when = \"blocks\"` stores one){}",
            text::suggestion(function, graphs.functions.values().map(|graph| &graph.name))
        ),
        [first, second, ..] => {
            let overloads = Overloads::new(catalog);
            let describe = |it: &FunctionGraph| format!("{} for `{}`", it.entry, overloads.at(it.entry, &it.name));
            let examples = [first, second].map(describe).join(" or ");
            bail!("several functions are named `{function}`; give a signature or an address, such as {examples}")
        }
    }
}

fn label(text: &str) -> String {
    let text = text.replace('\t', " ").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    columns::shorten(&text::printable(&text), MAX_COLUMNS)
}

impl FlowGraph {
    pub(super) fn new(graph: &FunctionGraph, arrivals: &Arrivals) -> Self {
        let name = label(&graph.name);
        let mut sorted: Vec<_> = graph.blocks.iter().collect();
        sorted.sort_by_key(|block| block.start - graph.entry);
        let index: FxHashMap<_, _> = sorted.iter().enumerate().map(|(index, block)| (block.start, index)).collect();
        let blocks = sorted.iter().enumerate().map(|(own, block)| {
            let mut successors: Vec<_> = block.successors.iter().filter_map(|addr| index.get(addr).copied()).collect();
            successors.sort_unstable();
            successors.dedup();
            Block {
                start: block.start,
                title: if block.start == graph.entry {
                    format!("{name} {}", block.start)
                } else {
                    block.start.to_string()
                },
                count: arrivals.of_block(block),
                is_uncounted: arrivals.uncounted.contains(&block.start),
                lines: lines(block),
                falls_to: Some(own + 1).filter(|next| successors.len() == 2 && successors.contains(next)),
                successors,
                exits: block.exits,
            }
        });
        let blocks: Vec<_> = blocks.collect();
        let hottest = blocks.iter().filter_map(|block| block.count).max().unwrap_or(0);
        Self { name, blocks, hottest, folded: 0 }
    }

    /// Each block's address, and how often it ran if a probe watched it and the filter has not hidden that.
    pub fn counts(&self) -> impl Iterator<Item = (VirtAddr, Option<u64>)> {
        self.blocks.iter().map(|block| (block.start, block.count))
    }

    /// How many blocks are known to have run.
    pub(super) fn blocks_run(&self) -> usize {
        self.blocks.iter().filter(|block| block.is_uncounted || block.count > Some(0)).count()
    }

    /// The blocks that ran most often: the index of each, its count, and its first line of source or else its address.
    pub(super) fn hottest_blocks(&self, most: usize) -> Vec<(usize, u64, String)> {
        let counts = self
            .blocks
            .iter()
            .enumerate()
            .filter_map(|(index, it)| Some((index, it.count.filter(|count| *count > 0)?)));
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(_, count)| Reverse(*count));
        let describe = |block: &Block| {
            let source = block.lines.iter().find(|line| line.kind == LineKind::Source);
            source.map_or_else(|| block.start.to_string(), |line| line.text.clone())
        };
        counts.into_iter().take(most).map(|(index, count)| (index, count, describe(&self.blocks[index]))).collect()
    }

    /// From pale yellow to red by the logarithm of the count; white for a block that never ran.
    fn fill(&self, block: &Block) -> String {
        let Some(count @ 1..) = block.count else {
            return if block.is_uncounted { "#dfe5ee" } else { "#ffffff" }.into();
        };
        let heat = (count as f64).ln() / (self.hottest.max(2) as f64).ln();
        let mix = |cold: f64, hot: f64| (cold + (hot - cold) * heat) as u8;
        format!("#ff{:02x}{:02x}", mix(246.0, 150.0), mix(200.0, 115.0))
    }
}

impl Block {
    fn hits_label(&self) -> String {
        let unknown = if self.is_uncounted { "ran; filtered out" } else { "" };
        self.count.map_or(unknown.into(), |count| text::count(count, "hit"))
    }
}

/// The instructions, with each source line above the first of those that it gave rise to.
fn lines(block: &GraphBlock) -> Vec<Line> {
    let (mut lines, mut previous) = (Vec::new(), None);
    for instruction in &block.instructions {
        let position = instruction.file.as_deref().zip(instruction.line);
        if let Some((file, line)) = position.filter(|_| position != previous) {
            let (file, source) = (text::file_name(file), instruction.source.as_deref().unwrap_or(""));
            let text = label(format!("{file}:{line} {}", source.trim()).trim_end());
            lines.push(Line { text, kind: LineKind::Source });
            previous = position;
        }
        lines.push(Line { text: label(&instruction.text), kind: LineKind::Code });
    }
    lines
}
