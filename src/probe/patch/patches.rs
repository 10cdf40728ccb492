//! What the vCPUs and the other parts may ask of the table, and do to it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::copies::{self, CopiedTrap};
use super::page::{MAX_DATA_EXITS, Page, PageSet, PageState};
use super::table::{Table, addrs};
use super::{Fallback, JumpPatch, Location, SpanEntry, StopReason};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::hook::Hook;
use crate::probe::plan::Span;
use crate::sync::lock;
use crate::vm::{Access, Hold, Layout, Ram, TrapInstruction};
use crate::x86::{MAX_INSTRUCTION, Memory};

pub(crate) struct Patches {
    pub trap: TrapInstruction,
    /// Guest memory with the patches in it.
    pub ram: Arc<Ram>,
    layout: Arc<Layout>,
    table: Mutex<Table>,
    /// The guest's `lidt` instructions, which become sites along with the first other one.
    idt_loads: Mutex<Vec<PhysAddr>>,
    /// The part of the image that the guest has given to other uses.
    freed: OnceLock<Range<PhysAddr>>,
    // The rest is written under a hold, whose lock orders it before any vCPU's next read.
    touched: Arc<PageSet>,
    generation: AtomicU64,
    changes_anywhere: AtomicU64,
    openings: AtomicU64,
    opens_for_all_writes: AtomicBool,
    ever_had_traps: AtomicBool,
    ever_had_breakpoints: AtomicBool,
}

/// Sites.
impl Patches {
    pub fn new(ram: Arc<Ram>, layout: Arc<Layout>, trap: TrapInstruction, idt_loads: Vec<PhysAddr>) -> Self {
        let touched = Arc::new(PageSet::below(ram.end()));
        let table = Table::new(ram.clone(), trap, touched.clone()).into();
        let (freed, generation, changes_anywhere, openings, opens_for_all_writes, ever_had_traps, ever_had_breakpoints) =
            Default::default();
        let idt_loads = idt_loads.into();
        Self {
            trap,
            ram,
            layout,
            table,
            idt_loads,
            freed,
            touched,
            generation,
            changes_anywhere,
            openings,
            opens_for_all_writes,
            ever_had_traps,
            ever_had_breakpoints,
        }
    }

    fn change(&self, _: &Hold<'_>) -> MutexGuard<'_, Table> {
        self.generation.fetch_add(1, Relaxed);
        lock(&self.table)
    }

    /// Makes each vCPU look at the sites again before it runs on.
    pub fn touch(&self, hold: &Hold<'_>) {
        drop(self.change(hold));
    }

    /// A number that grows with each change to the table that outlasts its hold.
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// A number that grows with each change to [`Self::hooks_anywhere`], and is 0 until there are some.
    pub fn changes_anywhere(&self) -> u64 {
        self.changes_anywhere.load(Relaxed)
    }

    /// How often a page with sites has been made writable, and so may have been rewritten.
    pub fn openings(&self) -> u64 {
        self.openings.load(Relaxed)
    }

    /// Says whether a write counts among those even if it is far from any site.
    pub fn open_for_all_writes(&self, _: &Hold<'_>, is_wanted: bool) {
        self.opens_for_all_writes.store(is_wanted, Relaxed);
    }

    /// Those of the watchpoints and events that are armed, each once.
    pub fn hooks_anywhere(&self) -> Vec<Arc<Hook>> {
        let (table, mut seen) = (lock(&self.table), BTreeSet::new());
        let hooks = table.reasons.get(&Location::Anywhere).into_iter().flatten().filter_map(StopReason::hook);
        hooks.filter(|hook| seen.insert(hook.before)).cloned().collect()
    }

    pub fn ever_had_traps(&self) -> bool {
        self.ever_had_traps.load(Relaxed)
    }

    pub fn is_guest_ram(&self, addr: PhysAddr) -> bool {
        self.layout.is_guest_ram(addr)
    }

    /// Whether `addr` is memory that may hold the guest's code.
    pub fn can_patch(&self, addr: PhysAddr) -> bool {
        self.is_guest_ram(addr) && !self.is_freed(addr)
    }

    pub fn is_freed(&self, addr: PhysAddr) -> bool {
        self.freed.get().is_some_and(|freed| freed.contains(&addr))
    }

    pub fn mark_freed(&self, memory: Range<PhysAddr>) {
        self.freed.get_or_init(|| memory);
    }

    /// False if the page of `addr` has never had a site. It takes no lock.
    pub fn may_have_sites(&self, addr: PhysAddr) -> bool {
        self.touched.contains(addr)
    }

    /// From the lowest page that ever had a site to the highest.
    pub fn extent(&self) -> Range<PhysAddr> {
        self.touched.extent()
    }

    pub fn is_patched(&self, addr: PhysAddr) -> bool {
        let table = lock(&self.table);
        table.originals.contains_key(&addr) || table.fallbacks.contains_key(&addr)
    }

    /// The reasons to stop at the instruction at `phys`, which runs at `virt`.
    pub fn reasons(&self, phys: PhysAddr, virt: VirtAddr) -> Vec<StopReason> {
        let (table, locations) = (lock(&self.table), [Location::Memory(phys), Location::DebugRegister(virt)]);
        locations.iter().filter_map(|location| table.reasons.get(location)).flatten().cloned().collect()
    }

    pub fn has_hooks(&self, site: PhysAddr) -> bool {
        lock(&self.table).reasons.get(&Location::Memory(site)).into_iter().flatten().any(|it| it.hook().is_some())
    }

    pub fn sites(&self, range: Range<PhysAddr>) -> Vec<PhysAddr> {
        lock(&self.table).sites(range).collect()
    }

    pub fn breakpoints(&self) -> Vec<VirtAddr> {
        if !self.ever_had_breakpoints.load(Relaxed) {
            return Vec::new();
        }
        let (table, first) = (lock(&self.table), Location::DebugRegister(VirtAddr(0)));
        table.reasons.range(first..).filter_map(|(location, _)| location.in_debug_register()).collect()
    }

    pub fn add(&self, hold: &Hold<'_>, stops: impl IntoIterator<Item = (Location, StopReason)>) -> Result<()> {
        let mut table = self.change(hold);
        for (location, reason) in stops {
            match location {
                Location::Memory(_) => self.ever_had_traps.store(true, Relaxed),
                Location::DebugRegister(_) => self.ever_had_breakpoints.store(true, Relaxed),
                Location::Anywhere => _ = self.changes_anywhere.fetch_add(1, Relaxed),
            }
            table.add(location, reason)?;
        }
        let idt_loads = if self.ever_had_traps() { std::mem::take(&mut *lock(&self.idt_loads)) } else { Vec::new() };
        idt_loads.into_iter().try_for_each(|addr| table.add(Location::Memory(addr), StopReason::IdtLoad))
    }

    pub fn remove(&self, hold: &Hold<'_>, stops: impl IntoIterator<Item = (Location, StopReason)>) -> Result<()> {
        let mut table = self.change(hold);
        stops.into_iter().try_for_each(|(location, reason)| {
            let may_be_anywhere =
                location == Location::Anywhere && reason.hook().is_some_and(|it| !it.point.role.has_site());
            self.changes_anywhere.fetch_add(may_be_anywhere.into(), Relaxed);
            table.remove(location, |other| *other == reason)
        })
    }

    /// Removes the sites in `memory`, whatever their reasons.
    pub fn remove_within(&self, hold: &Hold<'_>, memory: Range<PhysAddr>) -> Result<()> {
        let mut table = self.change(hold);
        table.displaced.retain(|site| !memory.contains(site));
        let sites = Vec::from_iter(table.sites(memory));
        sites.into_iter().try_for_each(|site| table.remove(Location::Memory(site), |_| true))
    }

    /// From now on, remembers enough of each trap for [`Self::copied_trap`].
    pub fn expect_copies(&self) {
        lock(&self.table).history.get_or_insert_default();
    }

    /// The best explanations for a trap instruction at `addr` that is no patch. None if it is the guest's own.
    pub(super) fn copied_trap(&self, addr: PhysAddr) -> Vec<CopiedTrap> {
        let (table, trap) = (lock(&self.table), self.trap.opcode());
        let history = table
            .history
            .as_ref()
            .filter(|_| table.raw(addr) == Some(trap) && !table.reasons.contains_key(&Location::Memory(addr)));
        history.map_or(Vec::new(), |it| it.explain(addr, &copies::surroundings(addr, |addr| table.raw(addr)), trap))
    }

    /// Puts the guest's own bytes in place of the patches in `bytes`, which were read from `addr`.
    pub(super) fn unpatch(&self, addr: PhysAddr, bytes: &mut [u8]) {
        for (patched, (original, _)) in lock(&self.table).originals.range(addr..addr + bytes.len() as u64) {
            bytes[(*patched - addr) as usize] = *original;
        }
    }

    /// Whether a write to `range` may change a probed instruction, and must go through [`Self::write_code`].
    pub(super) fn overlaps_code(&self, range: Range<PhysAddr>) -> bool {
        let (table, page) = (lock(&self.table), range.start.page());
        let reach = PhysAddr(range.start.0.saturating_sub(MAX_INSTRUCTION as u64 - 1)).max(page)..range.end;
        let is_open = table.pages.get(&page).is_some_and(|page| page.opened.is_some());
        let is_near_site = || self.opens_for_all_writes.load(Relaxed) || table.sites(reach.clone()).next().is_some();
        table.originals.range(reach.clone()).next().is_some() || !is_open && is_near_site()
    }
}

/// Pages.
impl Patches {
    /// Of the pages that an instruction was blocked at, those that should get their patches now.
    pub fn pages_due(&self, code: &[PhysAddr], data: &[PhysAddr]) -> Vec<PhysAddr> {
        let table = &mut *lock(&self.table);
        let is_due = |addr: &PhysAddr| match table.pages.get_mut(addr) {
            _ if table.kept_unpatched.contains_key(addr) => false,
            Some(page) if code.contains(addr) => page.is_unpatched(),
            Some(Page { state: PageState::Unpatched { data_exits }, is_rewritten: false, .. }) => {
                *data_exits += 1;
                *data_exits >= MAX_DATA_EXITS
            }
            _ => false,
        };
        code.iter().chain(data).copied().filter(is_due).collect()
    }

    /// Gives `pages` their patches, and returns the hooks that this has armed.
    pub fn patch_pages(&self, hold: &Hold<'_>, pages: &[PhysAddr]) -> Result<Vec<Arc<Hook>>> {
        let (mut table, mut armed) = (self.change(hold), Vec::new());
        for &page in pages {
            if table.pages.get(&page).is_some_and(Page::is_unpatched) && !table.kept_unpatched.contains_key(&page) {
                table.update_page(page, |page| page.state = PageState::Patched)?;
                let reasons = table.sites_on(page).flat_map(|site| &table.reasons[&Location::Memory(site)]);
                armed.extend(reasons.filter_map(StopReason::hook).cloned());
            }
        }
        Ok(armed)
    }

    pub fn is_protected(&self, page: PhysAddr) -> bool {
        self.may_have_sites(page) && lock(&self.table).sees_writes(page)
    }

    /// As [`Self::patch_pages`], and leaves `page` writable from now on.
    pub fn unprotect(&self, hold: &Hold<'_>, page: PhysAddr) -> Result<Vec<Arc<Hook>>> {
        let armed = self.patch_pages(hold, &[page])?;
        self.openings.fetch_add(1, Relaxed);
        self.change(hold).update_page(page, |page| page.state = PageState::Unprotected).map(|()| armed)
    }

    pub fn unprotected_pages(&self) -> Vec<PhysAddr> {
        let table = lock(&self.table);
        table.pages.keys().copied().filter(|page| !table.sees_writes(*page)).collect()
    }

    /// Patches the code that the unprotected `page` holds by now.
    pub fn patch_again(&self, hold: &Hold<'_>, page: PhysAddr) -> Result<()> {
        let mut states = [PageState::UNPATCHED, PageState::Unprotected].into_iter();
        states.try_for_each(|state| self.change(hold).update_page(page, |page| page.state = state))
    }

    /// Makes or withdraws one request that each of `pages` stay unpatched. Code there runs an instruction per exit.
    pub fn keep_unpatched(&self, hold: &Hold<'_>, pages: &[PhysAddr], keep: bool) -> Result<()> {
        let mut table = self.change(hold);
        for &page in pages {
            let requests =
                table.kept_unpatched.remove(&page).unwrap_or(0).saturating_add_signed(if keep { 1 } else { -1 });
            table.kept_unpatched.extend((requests > 0).then_some((page, requests)));
            if table.pages.get(&page).is_some_and(|page| page.state == PageState::Patched) {
                table.update_page(page, |page| page.state = PageState::UNPATCHED)?;
            }
        }
        Ok(())
    }

    /// Begins a time in which the guest's kernel rewrites many places, or with `None` ends it.
    ///
    /// Meanwhile `sites` have no traps, and all pages but those that are kept unpatched are writable. The guest must not
    /// write over any other site.
    pub fn set_bulk_rewrite(&self, hold: &Hold<'_>, sites: Option<BTreeSet<PhysAddr>>) -> Result<()> {
        let mut table = self.change(hold);
        table.bulk_rewrite = sites;
        Vec::from_iter(table.pages.keys().copied()).into_iter().try_for_each(|page| {
            let becomes_writable = table.bulk_rewrite.is_some() && !table.kept_unpatched.contains_key(&page);
            table.update_page(page, |page| {
                if becomes_writable && page.is_unpatched() {
                    page.state = PageState::Patched;
                }
            })
        })
    }

    /// Says whether `site` now lies inside an instruction, where it must have no trap.
    pub fn set_displaced(&self, hold: &Hold<'_>, site: PhysAddr, is_displaced: bool) {
        let mut table = self.change(hold);
        let has_changed = if is_displaced { table.displaced.insert(site) } else { table.displaced.remove(&site) };
        if has_changed {
            table.remove_jump(site);
            table.sync(site);
        }
    }
}

/// Running one instruction in place.
impl Patches {
    /// Until [`Self::end_step`], leaves the instruction's `bytes` unpatched and puts traps at `targets`.
    pub fn begin_step(&self, _: &Hold<'_>, bytes: Vec<PhysAddr>, targets: BTreeSet<PhysAddr>) {
        let mut table = lock(&self.table);
        let changed = Vec::from_iter(bytes.iter().chain(&targets).copied());
        (table.step.bytes, table.step.targets) = (bytes, targets);
        changed.into_iter().for_each(|addr| table.sync(addr));
    }

    /// Until [`Self::end_step`], unpatches these pages, or all, and lets the guest write them. False if none was closed.
    pub fn open(&self, _: &Hold<'_>, pages: Option<&[PhysAddr]>) -> Result<bool> {
        let mut table = lock(&self.table);
        let already = (table.step.opened.len(), table.step.lifted.len());
        let all = |table: &Table| table.pages.keys().copied().chain(self.ram.restricted_pages()).collect();
        for page in pages.map_or_else(|| all(&table), <[_]>::to_vec) {
            if table.pages.get(&page).is_some_and(|page| page.opened.is_none()) {
                let first_bytes = table.first_bytes(page);
                table.step.opened.push(page);
                table.update_page(page, |page| page.opened = Some(first_bytes))?;
            }
            if self.ram.allowed(page) != Access::All {
                table.step.lifted.push(page);
                self.ram.lift(page, true)?;
            }
        }
        Ok((table.step.opened.len(), table.step.lifted.len()) != already)
    }

    /// An opened page on which the first byte of a site has changed stays unpatched until it runs again.
    pub fn end_step(&self, _: &Hold<'_>) -> Result<()> {
        let mut table = lock(&self.table);
        let step = std::mem::take(&mut table.step);
        step.targets.iter().chain(&step.bytes).for_each(|addr| table.sync(*addr));
        for page in step.opened {
            self.generation.fetch_add(1, Relaxed);
            self.openings.fetch_add(1, Relaxed);
            let first_bytes = table.first_bytes(page);
            table.update_page(page, |page| {
                if page.opened.take() != Some(first_bytes) && page.state != PageState::Unprotected {
                    page.is_rewritten = true;
                    page.state = PageState::UNPATCHED;
                }
            })?;
        }
        step.lifted.into_iter().try_for_each(|page| self.ram.lift(page, false))
    }

    /// Makes a write of the guest's that overlaps probed code.
    pub fn write_code(&self, hold: &Hold<'_>, addr: PhysAddr, bytes: &[u8]) -> Result<()> {
        self.open(hold, Some(&[addr.page()]))?;
        let mut table = lock(&self.table);
        for (addr, byte) in (0..).map(|offset| addr + offset).zip(bytes) {
            match table.originals.get_mut(&addr) {
                Some((original, _)) => *original = *byte,
                None => _ = self.ram.write(addr, &[*byte]),
            }
        }
        let is_within_step = !table.step.targets.is_empty();
        drop(table);
        if is_within_step { Ok(()) } else { self.end_step(hold) }
    }
}

/// Jumps.
impl Patches {
    pub fn has_jump(&self, start: PhysAddr) -> bool {
        lock(&self.table).jumps.contains_key(&start)
    }

    /// Whether the table has nothing against a jump over `span`, whose first byte is at `start`.
    pub fn allows_jump(&self, start: PhysAddr, span: &Span) -> bool {
        let has_breakpoint = self.breakpoints().iter().any(|addr| span.range().contains(addr));
        let (table, range) = (lock(&self.table), start..start + span.bytes.len() as u64);
        let has_other_sites = table.sites(range.clone()).count() != span.instructions.len();
        let is_suspended = addrs(&range).any(|addr| table.is_suspended(addr));
        table.sees_writes(start) && !has_breakpoint && !has_other_sites && !is_suspended
    }

    /// For the instruction at `phys`, which runs at `virt`.
    pub fn span_entry(&self, phys: PhysAddr, virt: VirtAddr) -> SpanEntry {
        let table = lock(&self.table);
        match table.jump_at(phys).map(|(_, jump)| jump.entries.iter().find(|(original, _)| *original == virt)) {
            // The guest's writes go unseen meanwhile, so a stub may be out of date.
            _ if table.bulk_rewrite.is_some() => SpanEntry::Trap,
            Some(Some((_, entry))) => SpanEntry::Stub(*entry),
            Some(None) => SpanEntry::Trap,
            None => SpanEntry::NoStubYet,
        }
    }

    pub(super) fn fallback(&self, addr: PhysAddr) -> Option<Fallback> {
        lock(&self.table).fallbacks.get(&addr).copied()
    }

    pub fn add_jump(&self, hold: &Hold<'_>, start: PhysAddr, jump: JumpPatch) {
        let mut table = self.change(hold);
        table.fallbacks.extend(jump.fallbacks.iter().copied());
        table.jumps.insert(start, jump);
        table.sync(start);
    }

    /// Makes traps of all jumps, each until it next fires.
    pub fn remove_jumps(&self, hold: &Hold<'_>) {
        self.change(hold).remove_jumps();
    }
}
