//! The table of sites, and bringing guest memory and its protection in line with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::copies::{self, TrapHistory};
use super::page::{Page, PageSet, PageState};
use super::site::SiteState;
use super::{Fallback, JumpPatch, Location, StopReason};
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::error::Result;
use crate::vm::{Access, Ram, Reason, TrapInstruction};
use crate::x86::Memory;

pub(super) struct Table {
    ram: Arc<Ram>,
    trap: TrapInstruction,
    /// Every page that has had a site or a lasting patch.
    touched: Arc<PageSet>,
    pub reasons: BTreeMap<Location, Vec<StopReason>>,
    pub pages: FxHashMap<PhysAddr, Page>,
    /// The guest's own byte under each patched one.
    pub originals: BTreeMap<PhysAddr, (u8, Patch)>,
    /// By the start of their span.
    pub jumps: BTreeMap<PhysAddr, JumpPatch>,
    pub fallbacks: FxHashMap<PhysAddr, Fallback>,
    pub step: Step,
    /// Pages that stay unpatched even when they run, each with a count of the requests for that.
    pub kept_unpatched: FxHashMap<PhysAddr, usize>,
    /// While the guest's kernel rewrites many places at once: the sites among them.
    pub bulk_rewrite: Option<BTreeSet<PhysAddr>>,
    /// Sites that are no longer the start of an instruction.
    pub displaced: BTreeSet<PhysAddr>,
    /// Only for a guest that loads programs, and is not Linux.
    pub history: Option<TrapHistory>,
}

/// A byte that guestflow has written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patch {
    Trap,
    Jump(u8),
}

/// What is different while one instruction runs in place.
#[derive(Default)]
pub(super) struct Step {
    /// The instruction's bytes, and where it can lead.
    pub bytes: Vec<PhysAddr>,
    pub targets: BTreeSet<PhysAddr>,
    pub opened: Vec<PhysAddr>,
    /// Pages that are protected for another reason than their sites.
    pub lifted: Vec<PhysAddr>,
}

pub(super) fn addrs(range: &Range<PhysAddr>) -> impl Iterator<Item = PhysAddr> + use<> {
    (range.start.0..range.end.0).map(PhysAddr)
}

impl Table {
    pub fn new(ram: Arc<Ram>, trap: TrapInstruction, touched: Arc<PageSet>) -> Self {
        let (reasons, pages, originals, jumps, fallbacks, step, kept_unpatched, bulk_rewrite, displaced) =
            Default::default();
        Self {
            ram,
            trap,
            touched,
            reasons,
            pages,
            originals,
            jumps,
            fallbacks,
            step,
            kept_unpatched,
            bulk_rewrite,
            displaced,
            history: None,
        }
    }

    pub fn sites(&self, range: Range<PhysAddr>) -> impl Iterator<Item = PhysAddr> {
        let sites = self.reasons.range(Location::Memory(range.start)..Location::Memory(range.end));
        sites.filter_map(|(location, _)| location.in_memory())
    }

    pub fn sites_on(&self, page: PhysAddr) -> impl Iterator<Item = PhysAddr> {
        self.sites(page..page + PAGE_SIZE)
    }

    pub fn first_bytes(&self, page: PhysAddr) -> Vec<u8> {
        self.sites_on(page).filter_map(|addr| self.original(addr)).collect()
    }

    pub fn jump_at(&self, addr: PhysAddr) -> Option<(Range<PhysAddr>, &JumpPatch)> {
        let (start, jump) = self.jumps.range(..=addr).next_back()?;
        Some((*start..*start + jump.original.len() as u64, jump)).filter(|(range, _)| range.contains(&addr))
    }

    pub fn is_suspended(&self, site: PhysAddr) -> bool {
        self.displaced.contains(&site) || self.bulk_rewrite.as_ref().is_some_and(|sites| sites.contains(&site))
    }

    /// Whether the guest can change the code at `addr` only by an exit.
    pub fn sees_writes(&self, addr: PhysAddr) -> bool {
        self.pages.get(&addr.page()).is_some_and(|page| page.state != PageState::Unprotected)
    }

    pub fn add(&mut self, location: Location, reason: StopReason) -> Result<()> {
        let awaits_its_code = reason.awaits_its_code();
        // A hardware breakpoint would miss its instruction's copy in a stub, and a watchpoint would name that.
        if location.in_debug_register().is_some() || reason.hook().is_some_and(|hook| hook.watch().is_some()) {
            self.remove_jumps();
        }
        // Most sites have one or two.
        self.reasons.entry(location).or_insert_with(|| Vec::with_capacity(1)).push(reason);
        let Location::Memory(addr) = location else {
            return Ok(());
        };
        self.remove_jump(addr);
        let is_new = !self.pages.contains_key(&addr.page());
        self.pages.entry(addr.page()).or_insert(Page::NEW).is_rewritten |= awaits_its_code;
        if is_new {
            self.touched.insert(addr);
            self.sync_protection(addr.page())?;
        }
        self.sync(addr);
        Ok(())
    }

    /// Takes the `chosen` reasons away from `location`.
    pub fn remove(&mut self, location: Location, chosen: impl Fn(&StopReason) -> bool) -> Result<()> {
        let Some(reasons) = self.reasons.get_mut(&location) else { return Ok(()) };
        reasons.retain(|reason| !chosen(reason));
        if reasons.is_empty() {
            self.reasons.remove(&location);
        }
        let Location::Memory(addr) = location else { return Ok(()) };
        self.remove_jump(addr);
        self.sync(addr);
        if self.sites_on(addr.page()).next().is_some() {
            return Ok(());
        }
        self.pages.remove(&addr.page());
        self.sync_protection(addr.page())
    }

    /// Makes traps again of the jump that covers `addr`, if any.
    pub fn remove_jump(&mut self, addr: PhysAddr) {
        if let Some((span, _)) = self.jump_at(addr) {
            self.jumps.remove(&span.start);
            self.write_span(span, None);
        }
    }

    pub fn remove_jumps(&mut self) {
        Vec::from_iter(self.jumps.keys().copied()).into_iter().for_each(|start| self.remove_jump(start));
    }

    /// Applies `change` to `page`, if it has sites, and then brings its bytes and its protection in line.
    pub fn update_page(&mut self, page: PhysAddr, change: impl FnOnce(&mut Page)) -> Result<()> {
        let Some(state) = self.pages.get_mut(&page) else { return Ok(()) };
        change(state);
        Vec::from_iter(self.sites_on(page)).into_iter().for_each(|addr| self.sync(addr));
        self.sync_protection(page)
    }

    fn sync_protection(&self, page: PhysAddr) -> Result<()> {
        let is_in_bulk_rewrite = self.bulk_rewrite.is_some() && !self.kept_unpatched.contains_key(&page);
        let access = self.pages.get(&page).map_or(Access::All, |page| page.access(is_in_bulk_rewrite));
        self.ram.restrict(page, Reason::ProbedCode, access)
    }

    /// Brings the byte at `addr` in line with the table, and the rest of its span if that has a stub.
    pub fn sync(&mut self, addr: PhysAddr) {
        let Some((span, patch)) = self.jump_at(addr) else { return self.sync_trap(addr) };
        let is_current = addrs(&span).map(|addr| self.original(addr)).eq(patch.original.iter().copied().map(Some));
        if !is_current || !self.sees_writes(addr) {
            return self.remove_jump(addr);
        }
        let is_in_step = |addr| self.step.targets.contains(&addr) || self.step.bytes.contains(&addr);
        let can_jump = self.page_has_patches(addr) && self.bulk_rewrite.is_none() && !addrs(&span).any(is_in_step);
        self.write_span(span, can_jump.then_some(patch.jump));
    }

    /// Puts `jump` at the start of `span`, or else the traps that the table has there.
    fn write_span(&mut self, span: Range<PhysAddr>, jump: Option<[u8; 5]>) {
        for (offset, addr) in addrs(&span).enumerate() {
            self.write(addr, jump.and_then(|jump| jump.get(offset).copied()).map(Patch::Jump));
        }
        addrs(&span).filter(|_| jump.is_none()).for_each(|addr| self.sync_trap(addr));
        if self.jump_at(span.end).is_none() {
            self.sync_trap(span.end);
        }
    }

    /// Also brings in line the bytes after `addr`, as long as each is one that must not follow a trap.
    fn sync_trap(&mut self, mut addr: PhysAddr) {
        while !matches!(self.patch(addr), Some(Patch::Jump(_))) {
            let state = self.site_state(addr);
            if state == SiteState::Armed && self.patch(addr).is_none() {
                self.remember_trap(addr);
            }
            self.write(addr, state.has_trap().then_some(Patch::Trap));
            if state == SiteState::PortOperand {
                self.touched.insert(addr);
            }
            addr = addr + 1;
            if !self.swallows_trap(addr) {
                break;
            }
        }
    }

    fn remember_trap(&mut self, addr: PhysAddr) {
        let Some(mut history) = self.history.take() else { return };
        for hook in self.reasons[&Location::Memory(addr)].iter().filter_map(StopReason::hook) {
            history.remember(hook, addr, || copies::surroundings(addr, |addr| self.original(addr)));
        }
        self.history = Some(history);
    }

    fn site_state(&self, addr: PhysAddr) -> SiteState {
        if self.step.bytes.contains(&addr) {
            SiteState::BeingStepped
        } else if self.step.targets.contains(&addr) {
            SiteState::StepTarget
        } else if self.swallows_trap(addr) && self.patch(addr.back(1)) == Some(Patch::Trap) {
            SiteState::PortOperand
        } else if !self.reasons.contains_key(&Location::Memory(addr)) {
            SiteState::NoSite
        } else if self.is_suspended(addr) {
            SiteState::Suspended
        } else if !self.page_has_patches(addr) {
            SiteState::PageUnpatched
        } else {
            SiteState::Armed
        }
    }

    /// Whether a trap just before `addr` would cause no exit.
    fn swallows_trap(&self, addr: PhysAddr) -> bool {
        self.original(addr).is_some_and(|byte| self.trap.is_swallowed_before(addr, byte))
    }

    fn page_has_patches(&self, addr: PhysAddr) -> bool {
        self.pages.get(&addr.page()).is_some_and(Page::has_patches)
    }

    fn patch(&self, addr: PhysAddr) -> Option<Patch> {
        self.originals.get(&addr).map(|(_, patch)| *patch)
    }

    fn original(&self, addr: PhysAddr) -> Option<u8> {
        self.originals.get(&addr).map(|(original, _)| *original).or_else(|| self.raw(addr))
    }

    pub fn raw(&self, addr: PhysAddr) -> Option<u8> {
        let mut byte = [0];
        self.ram.read(addr, &mut byte).then_some(byte[0])
    }

    /// Writes a patch at `addr`, or the guest's own byte.
    fn write(&mut self, addr: PhysAddr, wanted: Option<Patch>) {
        let (Some(original), present) = (self.original(addr), self.patch(addr)) else { return };
        let trap = self.trap.opcode();
        let byte = |patch| if let Patch::Jump(byte) = patch { byte } else { trap };
        match wanted {
            _ if wanted == present => {}
            Some(patch) => {
                self.originals.insert(addr, (original, patch));
                self.ram.write(addr, &[byte(patch)]);
            }
            None => {
                self.originals.remove(&addr);
                // If the patch is gone, a stepped instruction has written over it, and its byte stays.
                if self.raw(addr) == present.map(byte) {
                    self.ram.write(addr, &[original]);
                }
            }
        }
    }
}
