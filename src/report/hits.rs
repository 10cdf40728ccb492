//! Counting hits by site, with those of `count_only` probes, which have no records.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Filter;
use super::filter::Matcher;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::{Catalog, Cursor, GraphBlock, Phase, ProbeId, Recording, SiteId};

/// The counted hits at the sites that pass. A test of time, vCPU or values cannot pass a hit without a record.
pub(super) fn counted(catalog: &Catalog, matcher: &Matcher) -> FxHashMap<SiteId, u64> {
    let passes = |id| catalog.sites.get(id).is_some_and(|site| matcher.includes_site(site) == Some(true));
    let totals = catalog.totals.iter().filter(|(id, totals)| totals.counted > 0 && passes(*id));
    // Leaves room to add the records, whatever the file claims.
    totals.map(|(id, totals)| (*id, totals.counted.min(u64::MAX / 2))).collect()
}

impl Recording {
    /// Whether any hit of a `count_only` probe passes `filter`.
    pub(crate) fn has_counted_hits(&self, filter: &Filter) -> Result<bool> {
        Ok(!counted(&self.catalog, &Matcher::new(self, filter)?).is_empty())
    }
}

/// How often execution reached each watched address, by the probe that saw the most.
#[derive(Default)]
pub(super) struct Arrivals {
    pub reached: FxHashMap<VirtAddr, u64>,
    /// Of those, how often by a call.
    pub entered: FxHashMap<VirtAddr, u64>,
    /// The addresses that ran, but whose hits the filter cannot count or the recording has left out. They are not `reached`.
    pub uncounted: FxHashSet<VirtAddr>,
    /// Whether the counts are of every arrival, so that those of a block's ways in add up to its own.
    pub are_whole: bool,
    /// How many records were counted.
    pub records: u64,
}

impl Arrivals {
    pub fn count(recording: &Recording, filter: &Filter) -> Result<Self> {
        let (catalog, matcher) = (&recording.catalog, Matcher::new(recording, filter)?);
        let arrives = |phase| matches!(phase, Phase::Before | Phase::Enter | Phase::Block);
        // A loop back to a function's entry is a `block` at the address of its `enter`.
        let mut seen = FxHashMap::<(ProbeId, VirtAddr), [u64; 2]>::default();
        let mut add = |probe, addr, phase, hits: u64| {
            let [reached, entered] = seen.entry((probe, addr)).or_default();
            *reached = reached.saturating_add(hits);
            *entered = entered.saturating_add(if phase == Phase::Block { 0 } else { hits });
        };
        let (counted, mut cursor, mut arrivals) = (counted(catalog, &matcher), Cursor::new(recording), Self::default());
        for (id, site) in catalog.sites.iter().filter(|(_, site)| arrives(site.phase)) {
            add(site.probe, site.addr, site.phase, counted.get(id).copied().unwrap_or(0));
        }
        while let Some((entry, site)) = cursor.next(&matcher)? {
            // A return that has borrowed its entry's values stands for that.
            if arrives(site.phase) || entry.has_borrowed {
                add(site.probe, entry.row.addr, site.phase, 1);
                arrivals.records += 1;
            }
        }
        for ((_, addr), counts) in seen {
            for (table, count) in [&mut arrivals.reached, &mut arrivals.entered].into_iter().zip(counts) {
                table.entry(addr).and_modify(|most| *most = count.max(*most)).or_insert(count);
            }
        }
        arrivals.are_whole = recording.is_complete();
        let mut repeats = FxHashMap::<ProbeId, bool>::default();
        for (id, site) in catalog.sites.iter().filter(|(_, site)| arrives(site.phase)) {
            let Some(totals) = catalog.totals.get(id).filter(|it| it.rows > 0 || it.unrecorded() > 0) else { continue };
            let (passes, has_lost_rows) = (matcher.includes_site(site), recording.lacks_rows_of(site.probe));
            let is_hidden =
                passes == Some(false) || passes.is_none() && totals.counted > 0 || has_lost_rows || totals.filtered > 0;
            if is_hidden && arrivals.reached.get(&site.addr) == Some(&0) {
                arrivals.reached.remove(&site.addr);
                arrivals.uncounted.insert(site.addr);
            }
            if catalog.probe_of(site).when == "blocks" {
                arrivals.are_whole &= !is_hidden && passes.is_some();
                *repeats.entry(site.probe).or_default() |= totals.rows > 1 || totals.counted > 0;
            }
        }
        // A probe that has no second hit anywhere may have had `once`.
        arrivals.are_whole &= repeats.into_values().all(|has_repeat| has_repeat);
        Ok(arrivals)
    }

    /// `None` if no probe watched the block.
    pub fn of_block(&self, block: &GraphBlock) -> Option<u64> {
        let mut addresses = [block.start].into_iter().chain(block.instructions.iter().map(|it| it.addr));
        addresses.find_map(|addr| self.reached.get(&addr)).copied()
    }
}
