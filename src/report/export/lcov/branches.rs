//! How often each way out of a block was taken, as far as the counts of the blocks tell.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::recording::FunctionGraph;
use crate::report::hits::Arrivals;

/// For each block of `graph`, the count of the edge to each of its successors, where that is certain.
pub(super) fn edge_counts(graph: &FunctionGraph, arrivals: &Arrivals) -> Vec<Vec<Option<u64>>> {
    let blocks = &graph.blocks;
    let index = FxHashMap::from_iter(blocks.iter().enumerate().map(|(index, block)| (block.start, index)));
    let mut edges = Vec::from_iter(blocks.iter().map(|block| vec![None; block.successors.len()]));
    // Each equation says that some edges add up to a count: first those into each block, and then those out of each.
    let mut sums = vec![(None, Vec::new()); 2 * blocks.len()];
    for (from, block) in blocks.iter().enumerate() {
        let count = arrivals.of_block(block);
        let calls = if block.start == graph.entry { arrivals.entered.get(&block.start).copied() } else { Some(0) };
        sums[from].0 = count.zip(calls).map(|(count, calls)| count.saturating_sub(calls));
        sums[from].0 = sums[from].0.filter(|_| arrivals.are_whole || block.start != graph.entry);
        sums[blocks.len() + from].0 = count.filter(|count| *count == 0 || arrivals.are_whole && !block.exits);
        for (way, to) in block.successors.iter().enumerate() {
            sums[blocks.len() + from].1.push((from, way));
            index.get(to).into_iter().for_each(|to| sums[*to].1.push((from, way)));
        }
    }
    // The ways in come first. The ways out fall short of a block's count if a call in it has not returned.
    let mut pending = BTreeSet::from_iter(0..sums.len());
    while let Some(equation) = pending.pop_first() {
        let (Some(total), terms) = &sums[equation] else { continue };
        let known = terms.iter().filter_map(|(from, way)| edges[*from][*way]).fold(0, u64::saturating_add);
        let unknown = Vec::from_iter(terms.iter().copied().filter(|(from, way)| edges[*from][*way].is_none()));
        // With `once`, a count of 1 stands for any number.
        let Some(rest) = total.checked_sub(known).filter(|_| arrivals.are_whole || known == 0) else { continue };
        for &(from, way) in unknown.iter().filter(|_| rest == 0 || unknown.len() == 1) {
            edges[from][way] = Some(rest);
            pending.extend(index.get(&blocks[from].successors[way]).copied().into_iter().chain([blocks.len() + from]));
        }
    }
    edges
}
