//! Sugiyama layout: boxes go into rows so that edges point down, and each row is ordered and spaced to keep them short.
//!
//! An edge that crosses rows has a dummy node in each. Edges to one target share those, which keeps the many jumps to a
//! loop's head or a function's exit to one line.

use rustc_hash::FxHashMap;

use super::rank::{Ranking, rank};

/// Boxes and dummy nodes together.
const MAX_NODES: usize = 100_000;
const ORDERING_SWEEPS: usize = 24;
const SPACING_SWEEPS: usize = 60;
const BOX_MARGIN: f64 = 14.0;
const LINE_MARGIN: f64 = 6.0;

#[derive(Default)]
pub(super) struct Node {
    pub row: usize,
    /// Where its centre is.
    pub x: f64,
    /// Zero for a dummy node.
    pub width: f64,
    above: Vec<usize>,
    below: Vec<usize>,
}

/// An edge, or the part of one, between neighbouring rows.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub from: usize,
    pub to: usize,
    /// The same two nodes, the upper one first.
    pub ends: [usize; 2],
    /// The edge that it belongs to, as source and target. It is the first, if several share the link.
    pub edge: (usize, usize),
}

pub(super) struct Layout {
    /// The boxes under their given indices, then the dummy nodes.
    pub nodes: Vec<Node>,
    pub links: Vec<Link>,
    pub rows: Vec<Vec<usize>>,
}

/// `None` if the graph is too large. Edges from a box to itself are left out.
pub(super) fn arrange(widths: &[f64], successors: &[&[usize]]) -> Option<Layout> {
    let Ranking { order, rows } = rank(successors);
    let nodes = widths.iter().zip(&rows).map(|(&width, &row)| Node { row, width, ..Node::default() }).collect();
    let row_count = rows.iter().max().map_or(0, |last| last + 1);
    let mut layout = Layout { nodes, links: Vec::new(), rows: vec![Vec::new(); row_count] };
    let mut dummies = FxHashMap::default();
    for &source in &order {
        layout.rows[rows[source]].push(source);
        for &target in successors[source].iter().filter(|target| **target != source) {
            layout.route((source, target), &mut dummies);
            if layout.nodes.len().max(layout.links.len() / 2) > MAX_NODES {
                return None;
            }
        }
    }
    layout.order_rows();
    layout.space_rows();
    Some(layout)
}

impl Layout {
    /// Links the source to the target, or to the first dummy node that already leads there.
    fn route(&mut self, edge @ (mut from, target): (usize, usize), dummies: &mut FxHashMap<(usize, usize), usize>) {
        let (goal, downward) = (self.nodes[target].row, self.nodes[from].row < self.nodes[target].row);
        loop {
            let row = if downward { self.nodes[from].row + 1 } else { self.nodes[from].row - 1 };
            let known = if row == goal { Some(target) } else { dummies.get(&(target, row)).copied() };
            let to = known.unwrap_or(self.nodes.len());
            if known.is_none() {
                self.nodes.push(Node { row, ..Node::default() });
                self.rows[row].push(to);
                dummies.insert((target, row), to);
            }
            let (upper, lower) = if downward { (from, to) } else { (to, from) };
            self.nodes[upper].below.push(lower);
            self.nodes[lower].above.push(upper);
            self.links.push(Link { from, to, ends: [upper, lower], edge });
            if known.is_some() {
                return;
            }
            from = to;
        }
    }

    /// Sorts each row by where its neighbours are, down and up in turn, and keeps the order with the fewest crossings.
    fn order_rows(&mut self) {
        let mut place = vec![0; self.nodes.len()];
        let number =
            |row: &[usize], place: &mut [usize]| row.iter().enumerate().for_each(|(index, node)| place[*node] = index);
        self.rows.iter().for_each(|row| number(row, &mut place));
        let mut best = (usize::MAX, Vec::new());
        for sweep in 0..ORDERING_SWEEPS {
            let (downward, count) = (sweep % 2 == 0, self.rows.len());
            for index in 0..count {
                let row = &mut self.rows[if downward { index } else { count - 1 - index }];
                // A node without neighbours on that side stays beside the one before it.
                let mut key = 0;
                let mut keyed = Vec::from_iter(row.iter().map(|&node| {
                    let neighbours = if downward { &self.nodes[node].above } else { &self.nodes[node].below };
                    let sum: usize = neighbours.iter().map(|other| place[*other] << 10).sum();
                    key = sum.checked_div(neighbours.len()).unwrap_or(key);
                    (key, node)
                }));
                keyed.sort_by_key(|(key, _)| *key);
                *row = keyed.into_iter().map(|(_, node)| node).collect();
                number(row, &mut place);
            }
            let crossings = self.rows.iter().map(|row| self.crossings_below(row, &place)).sum();
            if crossings < best.0 {
                best = (crossings, self.rows.clone());
            }
        }
        self.rows = best.1;
    }

    fn crossings_below(&self, row: &[usize], place: &[usize]) -> usize {
        let (mut earlier, mut crossings) = (Vec::new(), 0);
        for node in row {
            let ends = self.nodes[*node].below.iter().map(|other| place[*other]);
            let crossed = |end| earlier.len() - earlier.partition_point(|other| *other <= end);
            crossings += ends.clone().map(crossed).sum::<usize>();
            ends.for_each(|end| earlier.insert(earlier.partition_point(|other| *other <= end), end));
        }
        crossings
    }

    fn space_rows(&mut self) {
        for sweep in 0..SPACING_SWEEPS {
            // At first every link pulls like a spring. Later the nearly straight ones pull hardest, and so become straight.
            let slack = 2000.0 * 0.88f64.powi(sweep as i32);
            for index in 0..self.rows.len() {
                self.space_row(if sweep % 2 == 0 { index } else { self.rows.len() - 1 - index }, slack);
            }
        }
        let left = self.nodes.iter().map(|node| node.x - node.width / 2.0).fold(f64::INFINITY, f64::min);
        self.nodes.iter_mut().for_each(|node| node.x -= left);
    }

    /// Moves each node as near to its neighbours as the row's order allows: nodes that would overlap move as one.
    fn space_row(&mut self, row: usize, slack: f64) {
        struct Group {
            members: usize,
            weight: f64,
            /// The weighted sum of the shifts that its members want.
            pull: f64,
        }
        let (mut groups, mut edge) = (Vec::<Group>::new(), 0.0);
        for &index in &self.rows[row] {
            let node = &self.nodes[index];
            let half = node.width / 2.0 + if node.width > 0.0 { BOX_MARGIN } else { LINE_MARGIN };
            let packed = edge + half;
            let mut group = Group { members: 1, weight: 1e-9, pull: 1e-9 * (node.x - packed) };
            for other in node.above.iter().chain(&node.below).map(|other| &self.nodes[*other]) {
                let stiffness = if node.width + other.width == 0.0 { 3.0 } else { 1.0 };
                let weight = stiffness / (slack + (other.x - node.x).abs());
                group.weight += weight;
                group.pull += weight * (other.x - packed);
            }
            while let Some(left) = groups.pop_if(|left| left.pull / left.weight > group.pull / group.weight) {
                group.members += left.members;
                group.weight += left.weight;
                group.pull += left.pull;
            }
            groups.push(group);
            (self.nodes[index].x, edge) = (packed, packed + half);
        }
        let shifts = groups.iter().flat_map(|group| std::iter::repeat_n(group.pull / group.weight, group.members));
        for (index, shift) in self.rows[row].iter().zip(shifts) {
            self.nodes[*index].x += shift;
        }
    }
}
