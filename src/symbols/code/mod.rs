//! Where code is, and where its instructions start.

pub(super) mod callers;
mod graphs;
mod kernel;
mod overlaps;
pub(super) mod scan;
mod tables;

use std::ops::Range;
use std::sync::Arc;

use iced_x86::Instruction;

use super::cache::Boundaries;
use super::{Program, Symbol, SymbolKind};
use crate::addr::{PhysAddr, VirtAddr};
use crate::x86::{self, Bitness};

/// Extends `kept` over `next`, which starts no lower, if the two overlap.
pub(super) fn merge_if_overlapping(kept: &mut Range<VirtAddr>, next: &Range<VirtAddr>) -> bool {
    let overlaps = next.start < kept.end;
    if overlaps {
        kept.end = kept.end.max(next.end);
    }
    overlaps
}

impl Program {
    pub(super) fn text_around(&self, addr: VirtAddr) -> Option<&Range<VirtAddr>> {
        self.text.get(self.text.partition_point(|range| range.end <= addr)).filter(|range| range.contains(&addr))
    }

    pub fn is_text(&self, addr: VirtAddr) -> bool {
        self.text_around(addr).is_some()
    }

    /// As many bytes of `range` as are known.
    pub fn bytes_in(&self, range: &Range<VirtAddr>) -> &[u8] {
        let bytes = self.code(range.start);
        &bytes[..bytes.len().min((range.end - range.start) as usize)]
    }

    pub fn listing(&self, range: &Range<VirtAddr>, bitness: Bitness) -> impl Iterator<Item = Instruction> + use<'_> {
        x86::sweep(self.bytes_in(range), range.start, bitness)
    }

    /// The entry point, as it was linked.
    pub fn entry(&self) -> VirtAddr {
        let linked = self.image.linked_at(PhysAddr(self.image.entry));
        linked.filter(|_| !self.image.protocol.has_virtual_entry()).unwrap_or(VirtAddr(self.image.entry))
    }

    /// The bitnesses that code in this guest may have, the likeliest first.
    fn bitnesses(&self) -> Vec<Bitness> {
        let is_legacy = self.image.protocol.bitness() != Bitness::Bits64;
        let others = [Bitness::Bits32, Bitness::Bits64, Bitness::Bits16].into_iter();
        std::iter::once(self.bitness).chain(others.filter(|other| is_legacy && *other != self.bitness)).collect()
    }

    /// The bitness of the code in `range`: the first under which it is nothing but whole, valid instructions.
    pub(super) fn bitness_of(&self, range: &Range<VirtAddr>) -> Bitness {
        let candidates = self.bitnesses();
        if candidates.len() == 1 {
            return self.bitness;
        } else if range.start == self.entry() {
            return self.image.protocol.bitness();
        }
        let decodes = |bitness: &Bitness| self.listing(range, *bitness).all(|found| !found.is_invalid());
        candidates.into_iter().find(decodes).unwrap_or(self.bitness)
    }

    pub fn sized_function(&self, addr: VirtAddr) -> Option<&Symbol> {
        self.containing(addr).filter(|symbol| symbol.is_sized && symbol.kind != SymbolKind::Data)
    }

    /// The stretch around `addr` between the nearest places that are known to start an instruction.
    pub(super) fn stretch(&self, addr: VirtAddr) -> Option<Range<VirtAddr>> {
        if let Some(function) = self.sized_function(addr) {
            return Some(function.range());
        }
        let Range { mut start, mut end } = self.text_around(addr)?.clone();
        let edges = self.table.preceding(addr).into_iter().flat_map(|symbol| [symbol.addr, symbol.range().end]);
        for edge in edges.chain(self.table.from(addr + 1).first().map(|next| next.addr)).chain([self.entry()]) {
            if edge <= addr { start = start.max(edge) } else { end = end.min(edge) }
        }
        Some(start..end)
    }

    /// Whether an instruction is known to start at `addr`.
    pub fn starts_instruction(&self, addr: VirtAddr) -> bool {
        let addr = self.linked(addr);
        self.boundaries(addr).is_some_and(|it| it.is_start.get((addr - it.start) as usize) == Some(&true))
    }

    /// Its instructions that are `wanted`, but for those in stretches that may be data.
    pub fn find_instructions(&self, wanted: impl Fn(&Instruction) -> bool) -> Vec<VirtAddr> {
        let is_data =
            |range: &Range<VirtAddr>| self.containing(range.start).is_some_and(|it| it.kind == SymbolKind::Data);
        let listings = self
            .stretches()
            .filter(|it| !is_data(it))
            .map(|it| Vec::from_iter(self.listing(&it, self.bitness_of(&it))));
        // Padding may end within an instruction.
        let code = listings.filter(|listing| !listing.iter().rev().skip(1).any(Instruction::is_invalid));
        code.flatten().filter(wanted).map(|it| VirtAddr(it.ip())).collect()
    }

    /// The instruction boundaries around `addr`, if its code is known.
    pub(super) fn boundaries(&self, addr: VirtAddr) -> Option<Arc<Boundaries>> {
        let range = self.stretch(addr).filter(|range| (addr - range.start) < self.bytes_in(range).len() as u64)?;
        Some(self.cache.boundaries.get(range.start, || {
            let mut is_start = vec![false; self.bytes_in(&range).len()];
            let is_sized = self.sized_function(addr).is_some();
            for bitness in if is_sized { vec![self.bitness_of(&range)] } else { self.bitnesses() } {
                self.mark(&range, bitness, &mut is_start);
            }
            Arc::new(Boundaries { start: range.start, is_start })
        }))
    }

    /// Decodes `range` from its start, and from each branch target, since data may lie between instructions.
    fn mark(&self, range: &Range<VirtAddr>, bitness: Bitness, is_start: &mut [bool]) {
        let mut is_seen = vec![false; is_start.len()];
        let mut pending = vec![range.start];
        while let Some(start) = pending.pop() {
            let mut offset = (start - range.start) as usize;
            for instruction in self.listing(&(start..range.end), bitness) {
                if is_seen.get(offset) != Some(&false) {
                    break;
                }
                (is_seen[offset], is_start[offset]) = (true, true);
                offset += instruction.len();
                let target = VirtAddr(instruction.near_branch_target());
                pending.extend(range.contains(&target).then_some(target).filter(|target| target.0 != 0));
            }
        }
    }
}
