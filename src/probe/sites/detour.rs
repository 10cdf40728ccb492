//! Jumps in guest memory.
//!
//! A span with a detour has its jump whenever it could have traps. At other times, as while its page is hidden, the vCPU
//! is sent to the stub by hand, so that it never gets into the midst of bytes that may be a jump again later.

use std::ops::Range;

use super::{Location, Patched, Sites, Table};
use crate::addr::{PhysAddr, VirtAddr};
use crate::probe::plan::Span;
use crate::sync::lock;
use crate::vm::{Hold, Ram};

pub(crate) struct Detour {
    /// The bytes that the stub was built from.
    pub own: Vec<u8>,
    pub jump: [u8; 5],
    /// Each instruction, and where the stub takes it up.
    pub entries: Vec<(VirtAddr, VirtAddr)>,
    pub fallbacks: Vec<(PhysAddr, Fallback)>,
}

/// A trap within a stub, which stands in for one at a site.
#[derive(Clone, Copy)]
pub(crate) struct Fallback {
    pub site: VirtAddr,
    /// The span's next instruction, and where the stub takes it up.
    pub next: Option<(VirtAddr, VirtAddr)>,
}

/// What a vCPU does at an instruction of a span.
#[derive(Clone, Copy)]
pub(crate) enum Way {
    /// It has no stub yet.
    Promote,
    Stub(VirtAddr),
    Trap,
}

fn addrs(range: &Range<PhysAddr>) -> impl Iterator<Item = PhysAddr> + use<> {
    (range.start.0..range.end.0).map(PhysAddr)
}

impl Table {
    fn detour_at(&self, addr: PhysAddr) -> Option<(Range<PhysAddr>, &Detour)> {
        let (start, detour) = self.detours.range(..=addr).next_back()?;
        Some((*start..*start + detour.own.len() as u64, detour)).filter(|(range, _)| range.contains(&addr))
    }
}

impl Sites {
    pub fn has_detour(&self, start: PhysAddr) -> bool {
        lock(&self.table).detours.contains_key(&start)
    }

    /// Whether the table has nothing against a jump over `span`.
    pub fn has_room(&self, start: PhysAddr, span: &Span) -> bool {
        let (table, range) = (lock(&self.table), start..start + span.bytes.len() as u64);
        table.sites(range.clone()).count() == span.instructions.len()
            && table.pages.get(&start.page()).is_some_and(|page| !page.is_unguarded)
            && !addrs(&range).any(|addr| table.cover.bares(addr))
            && table
                .tenants
                .range(Location::DebugRegister(span.range().start)..)
                .next()
                .is_none_or(|(location, _)| *location >= Location::DebugRegister(span.range().end))
    }

    /// For the instruction at `phys`, which runs at `virt`.
    pub fn way(&self, phys: PhysAddr, virt: VirtAddr) -> Way {
        let table = lock(&self.table);
        match table.detour_at(phys) {
            // The guest's writes go unseen meanwhile, so a stub may be out of date.
            _ if table.cover.is_lifted() => Way::Trap,
            Some((_, detour)) => detour.entries.iter().find(|it| it.0 == virt).map_or(Way::Trap, |it| Way::Stub(it.1)),
            None => Way::Promote,
        }
    }

    pub fn fallback(&self, addr: PhysAddr) -> Option<Fallback> {
        lock(&self.table).fallbacks.get(&addr).copied()
    }

    pub fn add_detour(&self, hold: &Hold<'_>, ram: &Ram, start: PhysAddr, detour: Detour) {
        self.change(hold, |table| {
            table.fallbacks.extend(detour.fallbacks.iter().copied());
            table.detours.insert(start, detour);
            self.settle(table, ram, start);
        });
    }

    /// Makes traps of all jumps, each until it next fires.
    pub fn remove_detours(&self, hold: &Hold<'_>, ram: &Ram) {
        self.change(hold, |table| self.undo_detours(table, ram));
    }

    pub(super) fn undo_detours(&self, table: &mut Table, ram: &Ram) {
        Vec::from_iter(table.detours.keys().copied()).into_iter().for_each(|start| self.undo_detour(table, ram, start));
    }

    /// Drops the detour that covers `addr`, if any.
    pub(super) fn undo_detour(&self, table: &mut Table, ram: &Ram, addr: PhysAddr) {
        if let Some((range, _)) = table.detour_at(addr) {
            table.detours.remove(&range.start);
            self.lay(table, ram, range, None);
        }
    }

    /// Brings the byte at `addr` in line with the table, and the rest of its span if that has a detour.
    pub(super) fn settle(&self, table: &mut Table, ram: &Ram, addr: PhysAddr) {
        let Some((range, detour)) = table.detour_at(addr) else { return self.settle_trap(table, ram, addr) };
        let is_current = addrs(&range).map(|addr| table.own_byte(ram, addr)).eq(detour.own.iter().copied().map(Some));
        if !is_current || table.pages.get(&addr.page()).is_none_or(|page| page.is_unguarded) {
            return self.undo_detour(table, ram, addr);
        }
        let is_in_step = |addr| table.step.traps.contains(&addr) || table.step.bare.contains(&addr);
        let can_jump = table.is_patchable(addr) && !table.cover.is_lifted() && !addrs(&range).any(is_in_step);
        let jump = can_jump.then_some(detour.jump);
        self.lay(table, ram, range, jump);
    }

    /// Puts `jump` at the start of `range`, or else the traps that the table has there.
    fn lay(&self, table: &mut Table, ram: &Ram, range: Range<PhysAddr>, jump: Option<[u8; 5]>) {
        for (offset, addr) in addrs(&range).enumerate() {
            table.put(ram, addr, jump.and_then(|jump| jump.get(offset).copied()).map(Patched::Jump));
        }
        addrs(&range).filter(|_| jump.is_none()).for_each(|addr| self.settle_trap(table, ram, addr));
        if table.detour_at(range.end).is_none() {
            self.settle_trap(table, ram, range.end);
        }
    }
}
