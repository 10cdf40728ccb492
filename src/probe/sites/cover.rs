//! Keeping patches out of the way of an operating system that reads, rewrites and frees its code.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Location, Sites, Table, Tenant};
use crate::addr::PhysAddr;
use crate::error::Result;
use crate::sync::lock;
use crate::vm::{Access, Hold, Ram};

#[derive(Default)]
pub(super) struct Cover {
    /// Pages that stay hidden even when they run, each with a count of the reasons.
    pinned: FxHashMap<PhysAddr, usize>,
    /// While it is set, these sites are bare, and the guest may write to any page that is not pinned.
    lifted: Option<BTreeSet<PhysAddr>>,
    /// Sites that are no longer the start of an instruction.
    displaced: BTreeSet<PhysAddr>,
}

impl Cover {
    pub fn pins(&self, page: PhysAddr) -> bool {
        self.pinned.contains_key(&page)
    }

    pub fn bares(&self, site: PhysAddr) -> bool {
        self.displaced.contains(&site) || self.lifted.as_ref().is_some_and(|bare| bare.contains(&site))
    }

    pub fn is_lifted(&self) -> bool {
        self.lifted.is_some()
    }

    pub fn opens(&self, page: PhysAddr) -> bool {
        self.lifted.is_some() && !self.pins(page)
    }
}

impl Sites {
    pub fn within(&self, range: Range<PhysAddr>) -> Vec<PhysAddr> {
        lock(&self.table).sites(range).collect()
    }

    pub fn has_hooks(&self, site: PhysAddr) -> bool {
        let table = lock(&self.table);
        table.tenants.get(&Location::Memory(site)).into_iter().flatten().any(|tenant| matches!(tenant, Tenant::Hook(_)))
    }

    /// Adds or takes away one reason to keep each of `pages` hidden. Code on such a page runs an instruction per exit.
    pub fn pin(&self, hold: &Hold<'_>, ram: &Ram, pages: &[PhysAddr], pinned: bool) -> Result<()> {
        self.change(hold, |table| {
            for &page in pages {
                let reasons = table.cover.pinned.remove(&page).unwrap_or(0);
                let reasons = if pinned { reasons + 1 } else { reasons.saturating_sub(1) };
                table.cover.pinned.extend((reasons > 0).then_some((page, reasons)));
                if let Some(state) = table.pages.get_mut(&page).filter(|state| state.is_live) {
                    state.is_live = false;
                    self.settle_page(table, ram, page)?;
                }
            }
            Ok(())
        })
    }

    /// Opens the pages to writes, which must spare all sites but the `bare` ones; or with `None`, closes them again.
    pub fn lift(&self, hold: &Hold<'_>, ram: &Ram, bare: Option<BTreeSet<PhysAddr>>) -> Result<()> {
        self.change(hold, |table| {
            table.cover.lifted = bare;
            Vec::from_iter(table.pages.keys().copied()).into_iter().try_for_each(|page| {
                table.pages.entry(page).or_default().is_live |= table.cover.opens(page);
                self.settle_page(table, ram, page)
            })
        })
    }

    pub fn displace(&self, hold: &Hold<'_>, ram: &Ram, site: PhysAddr, is_displaced: bool) {
        self.change(hold, |table| {
            let displaced = &mut table.cover.displaced;
            if if is_displaced { displaced.insert(site) } else { displaced.remove(&site) } {
                self.undo_detour(table, ram, site);
                self.settle(table, ram, site);
            }
        });
    }

    /// Forgets the sites in `range`, whoever has them.
    pub fn vacate(&self, hold: &Hold<'_>, ram: &Ram, range: Range<PhysAddr>) -> Result<()> {
        self.change(hold, |table: &mut Table| {
            for site in Vec::from_iter(table.sites(range)) {
                table.tenants.remove(&Location::Memory(site));
                table.cover.displaced.remove(&site);
                self.undo_detour(table, ram, site);
                self.settle(table, ram, site);
                if table.sites(site.page()..site.page() + crate::addr::PAGE_SIZE).next().is_none() {
                    table.pages.remove(&site.page());
                    ram.protect(site, Access::All)?;
                }
            }
            Ok(())
        })
    }
}
