//! The paths through one function, instruction by instruction, to tell a new arrival at some code from a return to it.

use iced_x86::{FlowControl, Instruction, Mnemonic};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::x86;

/// Names an instruction by its place in the order of addresses.
pub(super) type Index = usize;

pub(super) struct Paths {
    pub instructions: Vec<Instruction>,
    pub entry: Index,
    predecessors: Vec<Vec<Index>>,
    /// Reverse postorder: an instruction comes after all that lead to it, but for the branches that close loops.
    order: Vec<Index>,
    rank: Vec<usize>,
}

/// Whether the paths to an instruction have passed some others, with loops left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Passed {
    Never,
    Sometimes,
    Always,
}

impl Paths {
    pub fn new(program: &Program, entry: VirtAddr) -> Option<Self> {
        let graph = program.graph(entry, &Default::default())?;
        let mut successors = FxHashMap::default();
        for block in graph.blocks.values() {
            successors.extend(block.instructions.iter().map(|it| (it.ip(), (*it, vec![VirtAddr(it.next_ip())]))));
            successors.insert(block.last().ip(), (*block.last(), block.successors.clone()));
        }
        // Landing pads and the targets of a computed `goto` are on no known path.
        let mut is_led_to = false;
        for found in program.instructions(entry)?.take_while(|found| !found.is_invalid()) {
            let runs_on = !x86::never_falls_through(&found);
            let is_new = !successors.contains_key(&found.ip())
                && (is_led_to || !matches!(found.mnemonic(), Mnemonic::Nop | Mnemonic::Int3));
            if is_new && program.sized_function(entry).is_some() {
                let branch = (!found.is_call_near()).then(|| found.near_branch_target());
                let targets = runs_on.then(|| found.next_ip()).into_iter().chain(branch);
                successors.insert(found.ip(), (found, targets.map(VirtAddr).collect()));
            }
            is_led_to = is_new && runs_on;
        }
        let mut all = Vec::from_iter(successors.into_values());
        all.sort_by_key(|(instruction, _)| instruction.ip());
        let index = |addr: &VirtAddr| all.binary_search_by_key(&addr.0, |(instruction, _)| instruction.ip()).ok();
        let successors =
            Vec::from_iter(all.iter().map(|(_, targets)| Vec::from_iter(targets.iter().filter_map(index))));
        let mut predecessors = vec![Vec::new(); all.len()];
        for (from, targets) in successors.iter().enumerate() {
            targets.iter().for_each(|to| predecessors[*to].push(from));
        }
        let entry = index(&entry)?;
        let order = reverse_postorder(&successors, entry);
        let mut rank = vec![0; all.len()];
        order.iter().enumerate().for_each(|(place, index)| rank[*index] = place);
        let instructions = all.into_iter().map(|(instruction, _)| instruction).collect();
        Some(Self { instructions, entry, predecessors, order, rank })
    }

    pub fn addr(&self, index: Index) -> VirtAddr {
        VirtAddr(self.instructions[index].ip())
    }

    pub fn index(&self, addr: VirtAddr) -> Option<Index> {
        self.instructions.binary_search_by_key(&addr.0, Instruction::ip).ok()
    }

    /// The instructions that start in `range`.
    pub fn within(&self, range: std::ops::Range<VirtAddr>) -> std::ops::Range<Index> {
        let [start, end] =
            [range.start, range.end].map(|addr| self.instructions.partition_point(|it| it.ip() < addr.0));
        start..end
    }

    pub fn predecessors(&self, index: Index) -> &[Index] {
        &self.predecessors[index]
    }

    pub fn closes_loop(&self, from: Index, to: Index) -> bool {
        self.rank[from] >= self.rank[to]
    }

    /// The instructions of the loop that `latch` closes by going back to `head`.
    pub fn loop_body(&self, head: Index, latch: Index) -> FxHashSet<Index> {
        let (mut body, mut pending) = (FxHashSet::from_iter([head]), vec![latch]);
        while let Some(index) = pending.pop() {
            if self.rank[index] > self.rank[head] && body.insert(index) {
                pending.extend(&self.predecessors[index]);
            }
        }
        body
    }

    /// The head, the latch and the body of each loop that has one of `instructions`, as far as a hostile function allows.
    pub fn loops_with(&self, instructions: &[Index]) -> Vec<(Index, Index, FxHashSet<Index>)> {
        const MAX_LOOPS: usize = 256;
        let ranks = Vec::from_iter(instructions.iter().map(|index| self.rank[*index]));
        let edges =
            self.predecessors.iter().enumerate().flat_map(|(head, from)| from.iter().map(move |latch| (head, *latch)));
        let spanning = edges.filter(|(head, latch)| {
            self.closes_loop(*latch, *head)
                && ranks.iter().any(|rank| (self.rank[*head]..=self.rank[*latch]).contains(rank))
        });
        let loops = spanning.take(MAX_LOOPS).map(|(head, latch)| (head, latch, self.loop_body(head, latch)));
        loops.filter(|(.., body)| instructions.iter().any(|index| body.contains(index))).collect()
    }

    /// For each instruction, whether one of `marks` has run by the time that it has.
    pub fn passed(&self, marks: &FxHashSet<Index>) -> impl Fn(Index) -> Passed + use<> {
        let ranks = || marks.iter().map(|mark| self.rank[*mark]);
        let mut passed = FxHashMap::default();
        for &index in ranks().min().zip(ranks().max()).map_or(&[][..], |(first, last)| &self.order[first..=last]) {
            let after = if marks.contains(&index) {
                Passed::Always
            } else {
                self.before(index, |from| passed.get(&from).copied().unwrap_or(Passed::Never))
            };
            passed.insert(index, after);
        }
        move |index| passed.get(&index).copied().unwrap_or(Passed::Never)
    }

    /// What `passed` comes to just before an instruction.
    pub fn before(&self, index: Index, passed: impl Fn(Index) -> Passed) -> Passed {
        let earlier = self.predecessors[index].iter().filter(|from| !self.closes_loop(**from, index));
        let merge = |a, b| if a == b { a } else { Passed::Sometimes };
        earlier.map(|from| passed(*from)).reduce(merge).unwrap_or(Passed::Never)
    }

    /// The first instruction of the straight run that leads to `index`, with no branch or call in it.
    pub fn start_of_run(&self, mut index: Index) -> Index {
        while let [only] = self.predecessors[index][..]
            && index != self.entry
            && only < index
            && self.instructions[only].flow_control() == FlowControl::Next
        {
            index = only;
        }
        index
    }

    /// Whether a probe can tell that `to` was reached by one of `from`. The function's own caller, and the end
    /// of a function that it calls, are elsewhere.
    pub fn can_tell_arrival(&self, from: &[Index], to: Index) -> bool {
        use FlowControl::{Call, IndirectCall, Interrupt};
        let calls = |at: &Index| matches!(self.instructions[*at].flow_control(), Call | IndirectCall | Interrupt);
        to != self.entry && !from.iter().any(calls)
    }
}

/// Of what `entry` leads to, and before that of the rest.
fn reverse_postorder(successors: &[Vec<Index>], entry: Index) -> Vec<Index> {
    let (mut order, mut is_seen) = (Vec::new(), vec![false; successors.len()]);
    for root in std::iter::once(entry).chain(0..successors.len()) {
        let mut path =
            Vec::from_iter((!std::mem::replace(&mut is_seen[root], true)).then(|| (root, successors[root].iter())));
        while let Some((index, rest)) = path.last_mut() {
            match rest.next_back() {
                Some(&next) if !std::mem::replace(&mut is_seen[next], true) => {
                    path.push((next, successors[next].iter()))
                }
                Some(_) => {}
                None => {
                    order.push(*index);
                    path.pop();
                }
            }
        }
    }
    order.reverse();
    order
}
