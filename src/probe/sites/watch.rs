//! The watch on the pages that hold sites.
//!
//! A probed page starts *hidden*: unpatched, and closed to the guest, so that every access exits. Code can thus be copied,
//! unpacked or checksummed there without meeting a patch. The first fetch makes the page *live*: patched, and closed to
//! writes alone. A write that changes the first byte of a site hides the page again.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use super::{Location, Page, Sites, Table};
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::error::Result;
use crate::sync::lock;
use crate::vm::{Access, Hold, Ram};
use crate::x86::Memory;

/// After this many exits, a hidden page whose code has not changed is taken to hold busy data too, and goes live.
const MAX_HIDDEN_EXITS: u32 = 20_000;

impl Sites {
    pub(super) fn settle_page(&self, table: &mut Table, ram: &Ram, page: PhysAddr) -> Result<()> {
        for addr in Vec::from_iter(table.sites(page..page + PAGE_SIZE)) {
            self.settle(table, ram, addr);
        }
        let state = &table.pages[&page];
        ram.protect(
            page,
            if state.opened.is_some() || state.is_unguarded || state.is_live && table.cover.opens(page) {
                Access::All
            } else if state.is_live {
                Access::Read
            } else {
                Access::None
            },
        )
    }

    pub fn is_hidden(&self, pages: &[PhysAddr]) -> bool {
        let table = lock(&self.table);
        pages.iter().any(|page| table.pages.get(page).is_some_and(|page| !page.is_live) && !table.cover.pins(*page))
    }

    /// Counts an exit for data on `pages`, and says whether one of them should now go live.
    pub fn has_worn_out(&self, pages: &[PhysAddr]) -> bool {
        let mut table = lock(&self.table);
        pages.iter().any(|page| {
            !table.cover.pins(*page)
                && table.pages.get_mut(page).filter(|page| !page.is_live && !page.is_foreign).is_some_and(|page| {
                    page.hidden_exits += 1;
                    page.hidden_exits >= MAX_HIDDEN_EXITS
                })
        })
    }

    /// Makes the `code` pages live, and those of `data` that have worn out.
    pub fn reveal(&self, hold: &Hold<'_>, ram: &Ram, code: &[PhysAddr], data: &[PhysAddr]) -> Result<()> {
        self.change(hold, |table| {
            for &page in code.iter().chain(data) {
                let is_due = |state: &&mut Page| {
                    !table.cover.pins(page)
                        && !state.is_live
                        && (code.contains(&page) || state.hidden_exits >= MAX_HIDDEN_EXITS)
                };
                let Some(state) = table.pages.get_mut(&page).filter(is_due) else { continue };
                (state.is_live, state.hidden_exits) = (true, 0);
                self.settle_page(table, ram, page)?;
                for addr in table.sites(page..page + PAGE_SIZE) {
                    table.tenants[&Location::Memory(addr)]
                        .iter()
                        .filter_map(|tenant| tenant.clone().into_hook())
                        .for_each(|hook| hook.mark_armed());
                }
            }
            Ok(())
        })
    }

    pub fn is_guarded(&self, page: PhysAddr) -> bool {
        self.is_watched(page) && lock(&self.table).pages.get(&page).is_some_and(|page| !page.is_unguarded)
    }

    /// Gives up the watch on `page`, but not its patches.
    pub fn unguard(&self, hold: &Hold<'_>, ram: &Ram, page: PhysAddr) -> Result<()> {
        self.reveal(hold, ram, &[page], &[])?;
        let table = &mut *lock(&self.table);
        let Some(state) = table.pages.get_mut(&page) else { return Ok(()) };
        state.is_unguarded = true;
        self.settle_page(table, ram, page)
    }

    /// Makes a write of the guest's that overlaps probed code.
    pub fn write_code(&self, hold: &Hold<'_>, ram: &Ram, addr: PhysAddr, bytes: &[u8]) -> Result<()> {
        let within_step = !lock(&self.table).step.traps.is_empty();
        self.open(hold, ram, Some(&[addr.page()]))?;
        let mut table = lock(&self.table);
        for (addr, byte) in (0..).map(|offset| addr + offset).zip(bytes) {
            match table.originals.get_mut(&addr) {
                Some((original, _)) => *original = *byte,
                None => _ = ram.write(addr, &[*byte]),
            }
        }
        drop(table);
        if within_step { Ok(()) } else { self.end_step(hold, ram) }
    }

    /// Until [`Self::end_step`], leaves the bytes `bare` unpatched and patches `traps`.
    pub fn begin_step(&self, _: &Hold<'_>, ram: &Ram, bare: Vec<PhysAddr>, traps: BTreeSet<PhysAddr>) {
        let table = &mut *lock(&self.table);
        let touched = Vec::from_iter(bare.iter().chain(&traps).copied());
        (table.step.bare, table.step.traps) = (bare, traps);
        touched.into_iter().for_each(|addr| self.settle(table, ram, addr));
    }

    /// Until [`Self::end_step`], unpatches these pages, or all, and lets the guest write them. False if none was closed.
    pub fn open(&self, _: &Hold<'_>, ram: &Ram, pages: Option<&[PhysAddr]>) -> Result<bool> {
        let table = &mut *lock(&self.table);
        let already = table.step.opened.len();
        for page in pages.map_or_else(|| table.pages.keys().copied().collect(), <[_]>::to_vec) {
            if table.pages.get(&page).is_some_and(|state| state.opened.is_none()) {
                table.pages.entry(page).or_default().opened = Some(table.first_bytes(ram, page));
                table.step.opened.push(page);
                self.settle_page(table, ram, page)?;
            }
        }
        Ok(table.step.opened.len() > already)
    }

    pub fn end_step(&self, _: &Hold<'_>, ram: &Ram) -> Result<()> {
        let table = &mut *lock(&self.table);
        let step = std::mem::take(&mut table.step);
        step.traps.iter().chain(&step.bare).for_each(|addr| self.settle(table, ram, *addr));
        for page in step.opened {
            self.generation.fetch_add(1, Relaxed);
            let first_bytes = table.first_bytes(ram, page);
            let state = table.pages.entry(page).or_default();
            if state.opened.take() != Some(first_bytes) && !state.is_unguarded {
                (state.is_live, state.is_foreign) = (false, true);
            }
            self.settle_page(table, ram, page)?;
        }
        Ok(())
    }
}
