//! A function's flow graph, with its code and how often each block ran.

mod dot;
mod fold;
mod layout;
mod rank;
mod svg;

use rustc_hash::FxHashMap;

use super::Filter;
use super::hits::Arrivals;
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
    /// `None` if no probe watched it.
    count: Option<u64>,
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
    /// It is a name, mangled or not, a C++ signature, an address, or a `file:line` within the function.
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
    match graphs.functions.values().filter(is_it).collect::<Vec<_>>()[..] {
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

    /// Each block's address, and how often it ran if a probe watched it.
    pub fn counts(&self) -> impl Iterator<Item = (VirtAddr, Option<u64>)> {
        self.blocks.iter().map(|block| (block.start, block.count))
    }

    /// From pale yellow to red by the logarithm of the count; white for a block that never ran.
    fn fill(&self, block: &Block) -> String {
        let Some(count @ 1..) = block.count else { return "#ffffff".into() };
        let heat = (count as f64).ln() / (self.hottest.max(2) as f64).ln();
        let mix = |cold: f64, hot: f64| (cold + (hot - cold) * heat) as u8;
        format!("#ff{:02x}{:02x}", mix(246.0, 150.0), mix(200.0, 115.0))
    }
}

impl Block {
    fn hits_label(&self) -> String {
        self.count.map(|count| text::count(count, "hit")).unwrap_or_default()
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
