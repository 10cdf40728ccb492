//! Making a large graph small enough to read.

use rustc_hash::FxHashSet;

use super::{Block, FlowGraph, Line, LineKind};
use crate::text;

/// A graph of more blocks than this is hard to take in whole.
const MANY_BLOCKS: usize = 40;
/// The lines that a long box keeps at either end.
const KEPT_LINES: usize = 2;

impl FlowGraph {
    /// A graph of over 40 blocks, cut down to the shape of what ran; a smaller one as it is.
    ///
    /// Blocks that never ran are left out, blocks that always ran in a row become one, and long ones lose their middle.
    #[must_use]
    pub fn folded(mut self) -> Self {
        if self.blocks.len() <= MANY_BLOCKS {
            return self;
        }
        let mut stays = Vec::from_iter(self.blocks.iter().map(|block| block.count != Some(0)));
        stays[0] = true;
        self.folded += stays.iter().filter(|stays| !**stays).count();
        let mut predecessors = vec![0; stays.len()];
        for (index, block) in self.blocks.iter_mut().enumerate() {
            block.successors.retain(|next| stays[index] && stays[*next]);
            block.successors.iter().for_each(|next| predecessors[*next] += 1);
        }
        let merged_successor = |(index, block): (usize, &Block)| match block.successors[..] {
            [next @ (1..)] if next != index && !block.exits && predecessors[next] == 1 => {
                Some(next).filter(|next| self.blocks[*next].count == block.count)
            }
            _ => None,
        };
        let merges = Vec::from_iter(self.blocks.iter().enumerate().map(merged_successor));
        let is_merged = FxHashSet::from_iter(merges.iter().flatten());
        for index in (0..stays.len()).filter(|index| !is_merged.contains(index)) {
            for next in std::iter::successors(merges[index], |next| merges[*next]) {
                let Block { lines, successors, falls_to, exits, .. } = std::mem::take(&mut self.blocks[next]);
                let block = &mut self.blocks[index];
                block.lines.extend(lines);
                (block.successors, block.falls_to, block.exits, stays[next]) = (successors, falls_to, exits, false);
            }
        }
        self.keep(&stays);
        self
    }

    fn keep(&mut self, stays: &[bool]) {
        let mut numbers = 0..;
        let moved = Vec::from_iter(stays.iter().map(|stays| stays.then(|| numbers.next()).flatten()));
        let mut stays = stays.iter();
        self.blocks.retain(|_| stays.next() == Some(&true));
        for block in &mut self.blocks {
            block.successors = block.successors.iter().filter_map(|next| moved[*next]).collect();
            block.falls_to = block.falls_to.and_then(|next| moved[next]);
            let middle = KEPT_LINES..block.lines.len().saturating_sub(KEPT_LINES);
            if middle.len() > 1 {
                let text = format!("… {}", text::count(middle.len() as u64, "more line"));
                block.lines.splice(middle, [Line { text, kind: LineKind::Remark }]);
            }
        }
    }
}
