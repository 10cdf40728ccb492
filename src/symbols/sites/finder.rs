//! Finding where a piece of the source starts within a function, each time that it runs, and only then.

use std::collections::BTreeMap;

use iced_x86::{FlowControl, Mnemonic, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::paths::{Index, Passed, Paths};
use super::{Meaning, Scope, Site};
use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::dwarf::{Coordinates, Offset, Row};

/// Searches one function's code for sites.
pub(super) struct SiteFinder<'p> {
    pub paths: Paths,
    /// The rows of the line table, by the instruction that they precede.
    rows: BTreeMap<Index, Vec<&'p Row>>,
    /// What was found so far.
    pub sites: Vec<Site>,
    /// Whether the hits at those sites may be more or fewer than the source has.
    pub is_in_doubt: bool,
}

impl<'p> SiteFinder<'p> {
    /// `rows` lie `shift` bytes below the code.
    pub fn new(program: &Program, entry: VirtAddr, rows: impl Iterator<Item = &'p Row>, shift: u64) -> Option<Self> {
        let mut finder =
            Self { paths: Paths::new(program, entry)?, rows: BTreeMap::new(), sites: Vec::new(), is_in_doubt: false };
        for row in rows {
            if let Some(index) = finder.paths.index(VirtAddr(row.point.addr) + shift) {
                finder.rows.entry(index).or_default().push(row);
            }
        }
        Some(finder)
    }

    pub fn statements(&self) -> impl Iterator<Item = (Index, &'p Row)> {
        self.rows.iter().flat_map(|(index, rows)| rows.iter().filter(|row| row.is_statement).map(|row| (*index, *row)))
    }

    pub fn statements_at(&self, index: Index) -> impl DoubleEndedIterator<Item = &'p Row> {
        self.rows.get(&index).into_iter().flatten().copied().filter(|row| row.is_statement)
    }

    /// Where an instruction is from, unless that is nowhere.
    pub fn source(&self, index: Index) -> Option<&'p Coordinates> {
        Some(&self.rows.range(..=index).next_back()?.1.last()?.at).filter(|at| at.line != 0)
    }

    /// The last of the statements that `count`, on each path that ends with the instruction `from`.
    pub fn last_statements(&self, from: Index, count: impl Fn(&Row) -> bool) -> Vec<Option<&'p Row>> {
        const MAX_INSTRUCTIONS: usize = 4096;
        let (mut found, mut pending, mut seen) = (Vec::new(), vec![from], FxHashSet::default());
        while let Some(index) = pending.pop().filter(|_| seen.len() < MAX_INSTRUCTIONS) {
            match self.statements_at(index).rfind(|row| count(row)) {
                _ if !seen.insert(index) => {}
                None if !self.paths.predecessors(index).is_empty() => pending.extend(self.paths.predecessors(index)),
                last => found.push(last),
            }
        }
        found
    }

    /// Adds sites for the ways to `to` from the instructions that are `wanted`.
    pub fn add(&mut self, to: Index, wanted: impl Fn(&Self, Index) -> bool, meaning: Meaning) {
        let site = Site { meaning, ..Site::new(self.paths.addr(to)) };
        let (chosen, others): (Vec<Index>, Vec<Index>) =
            self.paths.predecessors(to).iter().partition(|from| wanted(self, **from));
        if !others.is_empty() && self.paths.can_tell_arrival(&chosen, to) {
            self.sites.extend(chosen.iter().map(|from| Site { via: Some(self.paths.addr(*from)), ..site.clone() }));
        } else {
            self.is_in_doubt |= !others.is_empty();
            self.sites.push(site);
        }
    }

    /// Whether `latch` goes back to `head` in a loop that belongs to the code that is `inside`, and not around it.
    pub fn is_inner_loop(&self, head: Index, latch: Index, inside: &FxHashSet<Index>) -> bool {
        let is_foreign =
            |index: &Index| !inside.contains(index) && self.source(*index).is_some() && !self.is_filler(*index);
        self.paths.closes_loop(latch, head)
            && inside.contains(&latch)
            && !self.paths.loop_body(head, latch).iter().any(is_foreign)
    }

    /// Whether an instruction is one that the compiler adds anywhere, and gives the line of whatever is near.
    fn is_filler(&self, index: Index) -> bool {
        let instruction = &self.paths.instructions[index];
        let moves_registers = instruction.mnemonic() == Mnemonic::Mov
            && [instruction.op0_kind(), instruction.op1_kind()] == [OpKind::Register; 2];
        moves_registers || instruction.mnemonic() == Mnemonic::Nop
    }

    /// Adds sites for the code that is known only by its instructions, `region`: the first of them on each path.
    ///
    /// Where `is_optimised`, the same instruction twice shows a loop that was unrolled or rotated.
    pub fn add_region(
        &mut self,
        region: &[Index],
        instance: Option<Offset>,
        meaning: fn(Option<Scope>) -> Meaning,
        is_optimised: bool,
    ) {
        let marks = FxHashSet::from_iter(region.iter().copied().filter(|index| {
            self.source(*index).is_some() && self.paths.instructions[*index].mnemonic() != Mnemonic::Nop
        }));
        let (passed, inside) = (self.paths.passed(&marks), FxHashSet::from_iter(region.iter().copied()));
        let is_first = |index: &Index| marks.contains(index) && self.paths.before(*index, &passed) != Passed::Always;
        let firsts = Vec::from_iter(region.iter().copied().filter(is_first));
        for &first in &firsts {
            let start = self.paths.start_of_run(first);
            let is_new = |finder: &Self, from: Index| match finder.paths.closes_loop(from, start) {
                true => !finder.is_inner_loop(start, from, &inside),
                false => passed(from) == Passed::Never,
            };
            let ways = self.paths.predecessors(start);
            self.is_in_doubt |=
                ways.iter().any(|from| passed(*from) == Passed::Sometimes && !self.paths.closes_loop(*from, start));
            // Before its first instruction, its variables may not be in place.
            let scope = |is_there: bool| {
                meaning(instance.map(|instance| Scope { instance, view: is_there.then_some(u32::MAX) }))
            };
            match self.paths.predecessors(start).iter().all(|from| is_new(self, *from)) {
                true => self.add(first, |_, _| true, scope(true)),
                false => self.add(start, is_new, scope(start == first)),
            }
        }
        self.is_in_doubt |= is_optimised && (self.repeats(&marks) || self.straddles_loops(&firsts, &marks, &inside));
    }

    /// Whether the same store, call or branch of the source stands twice among `marks`, one after the other.
    fn repeats(&self, marks: &FxHashSet<Index>) -> bool {
        let mut alike = FxHashMap::<_, FxHashSet<Index>>::default();
        for (index, instruction) in marks.iter().map(|index| (*index, &self.paths.instructions[*index])) {
            if instruction.op0_kind() == OpKind::Memory
                || instruction.flow_control() != FlowControl::Next && !instruction.is_jmp_short_or_near()
            {
                let kind = if instruction.is_jcc_short_or_near() { Mnemonic::Jmp } else { instruction.mnemonic() };
                alike.entry((self.source(index), kind)).or_default().insert(index);
            }
        }
        alike.values().filter(|twins| twins.len() > 1).any(|twins| {
            let passed = self.paths.passed(twins);
            twins.iter().any(|twin| self.paths.before(*twin, &passed) != Passed::Never)
        })
    }

    /// Whether the code has been partly moved into or out of a loop around it.
    fn straddles_loops(&self, firsts: &[Index], marks: &FxHashSet<Index>, inside: &FxHashSet<Index>) -> bool {
        self.paths.loops_with(&Vec::from_iter(marks.iter().copied())).into_iter().any(|(head, latch, body)| {
            let has_first = firsts.iter().any(|first| body.contains(first));
            match self.is_inner_loop(head, latch, inside) {
                true => has_first && !firsts.iter().any(|first| self.paths.start_of_run(*first) == head),
                false => has_first == inside.contains(&latch) || !has_first,
            }
        })
    }
}
