//! Which row each block goes in.
//!
//! A block lies below its predecessors, except in loops and among the cases of a jump table. Cases stay side by side
//! under their table even where one falls into the next, or a state machine would be one very tall column.

use std::mem;

use rustc_hash::FxHashSet;

/// A block with more successors than this ends in a jump table.
const BRANCH_WAYS: usize = 4;

pub(super) struct Ranking {
    /// The blocks, each after those that it lies below.
    pub order: Vec<usize>,
    /// No edge joins two blocks of one row.
    pub rows: Vec<usize>,
}

pub(super) fn rank(successors: &[&[usize]]) -> Ranking {
    let (order, tables) = walk(successors);
    let (mut rows, mut placed) = (vec![0; order.len()], vec![false; order.len()]);
    let mut taken = vec![FxHashSet::default(); order.len()];
    for &node in &order {
        taken[node].extend(successors[node].iter().filter(|next| placed[**next]).map(|next| rows[*next]));
        while taken[node].contains(&rows[node]) {
            rows[node] += 1;
        }
        placed[node] = true;
        for &next in successors[node].iter().filter(|next| !placed[**next]) {
            if tables[next].is_none_or(|table| table == node) {
                rows[next] = rows[next].max(rows[node] + 1);
            } else {
                taken[next].insert(rows[node]);
            }
        }
    }
    Ranking { order, rows }
}

/// The reverse postorder of a walk that enters a case only from its table, and the table of each case.
fn walk(successors: &[&[usize]]) -> (Vec<usize>, Vec<Option<usize>>) {
    let (mut seen, mut tables, mut order) = (vec![false; successors.len()], vec![None; successors.len()], Vec::new());
    for root in 0..successors.len() {
        let (mut path, mut next) = (Vec::new(), Some(root));
        loop {
            if let Some(node) = next.filter(|node| !mem::replace(&mut seen[*node], true)) {
                let is_table = successors[node].len() > BRANCH_WAYS;
                for &case in successors[node].iter().filter(|case| is_table && !seen[**case]) {
                    tables[case].get_or_insert(node);
                }
                path.push((node, successors[node].iter().copied()));
            }
            let Some((node, rest)) = path.last_mut() else { break };
            next = rest.find(|next| tables[*next].is_none_or(|table| table == *node));
            if next.is_none() {
                order.push(*node);
                path.pop();
            }
        }
    }
    order.reverse();
    (order, tables)
}
