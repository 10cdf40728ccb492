//! What became of every hit.

use rustc_hash::FxHashMap;

use super::eviction::Present;
use crate::addr::VirtAddr;
use crate::recording::format::catalog::{Catalog, Site, Totals};
use crate::recording::format::model::{Phase, ProbeId, SiteId, StopCause};

/// One probe's hits. Always `hits == recorded + filtered + evicted + dropped`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Account {
    /// The probe's name.
    pub name: String,
    /// Its module's name.
    pub module: String,
    /// When it fires, as in the probe file.
    pub when: String,
    /// How it catches the guest.
    pub mechanism: String,
    /// How many addresses it names.
    pub sites: u64,
    /// How many of those were ever armed.
    pub armed: u64,
    /// How often it fired.
    pub hits: u64,
    /// Hits whose records are in the recording.
    pub recorded: u64,
    /// Hits that a condition, `count_only` or the filter of an export kept out.
    pub filtered: u64,
    /// Records that `max_records` or clearing the module removed.
    pub evicted: u64,
    /// Records that were lost to damage.
    pub dropped: u64,
    /// Among `filtered`, the hits whose condition could not be evaluated.
    pub condition_faults: u64,
    /// Among `filtered`, the hits that were only to be counted.
    pub counted: u64,
    /// Whether `max_hits` ever disabled its module. Hits are not counted while that lasts.
    pub reached_max_hits: bool,
    /// Whether a request ever did.
    pub was_disabled: bool,
    /// The hits by address and phase.
    pub site_hits: Vec<SiteHits>,
    pub(crate) probe: ProbeId,
}

/// The hits of one probe at one address, in one phase.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SiteHits {
    /// Where.
    pub addr: VirtAddr,
    /// The address as symbol and offset.
    pub symbol: Option<String>,
    /// When.
    pub phase: Phase,
    /// How often the probe fired there, with or without a record.
    pub hits: u64,
    /// Whether the site was ever armed.
    pub armed: bool,
}

/// Each probe's account, in the order of their ids.
pub(super) fn all(catalog: &Catalog, present: &FxHashMap<ProbeId, Present>) -> Vec<Account> {
    let mut sites = FxHashMap::<ProbeId, Vec<_>>::default();
    for (id, site) in &catalog.sites {
        sites.entry(site.probe).or_default().push((*id, site));
    }
    let mut probes: Vec<_> = catalog.probes.keys().copied().collect();
    probes.sort_unstable();
    let account =
        |id| account(catalog, id, sites.remove(&id).unwrap_or_default(), present.get(&id).copied().unwrap_or_default());
    probes.into_iter().map(account).collect()
}

fn account(catalog: &Catalog, id: ProbeId, mut sites: Vec<(SiteId, &Site)>, present: Present) -> Account {
    sites.sort_unstable_by_key(|(id, site)| (site.addr, site.phase, *id));
    let mut totals = Totals::default();
    let site_hits = sites.into_iter().map(|(id, site)| {
        let own = catalog.totals.get(&id).copied().unwrap_or_default();
        totals.add(own);
        let hits = own.rows.saturating_add(own.unrecorded());
        let symbol = catalog.place(site.place).map(|place| place.symbol.clone());
        SiteHits { addr: site.addr, symbol, phase: site.phase, hits, armed: hits > 0 || catalog.armed.contains(&id) }
    });
    let site_hits: Vec<_> = site_hits.collect();
    let addresses = |counts: fn(&SiteHits) -> bool| {
        let chunks = site_hits.chunk_by(|a, b| a.addr == b.addr);
        chunks.filter(|sites| sites.iter().any(|site| site.phase != Phase::Return && counts(site))).count() as u64
    };

    let (probe, absent) = (&catalog.probes[&id], catalog.absent.get(&id).copied().unwrap_or_default());
    let evicted = present.evicted.saturating_add(absent.evicted);
    let filtered = totals.unrecorded().saturating_add(absent.filtered);
    // The totals of an unfinished file may lag behind its rows.
    let dropped = [present.kept, evicted, absent.filtered].into_iter().fold(totals.rows, u64::saturating_sub);
    Account {
        name: probe.name.clone(),
        module: probe.module.clone(),
        when: probe.when.clone(),
        mechanism: probe.mechanism.clone(),
        sites: addresses(|_| true),
        armed: addresses(|site| site.armed),
        hits: [filtered, evicted, dropped].into_iter().fold(present.kept, u64::saturating_add),
        recorded: present.kept,
        filtered,
        evicted,
        dropped,
        condition_faults: totals.condition_faults,
        counted: totals.counted,
        reached_max_hits: catalog.stops.contains(&(probe.module_id, StopCause::MaxHits)),
        was_disabled: catalog.stops.contains(&(probe.module_id, StopCause::Disabled)),
        site_hits,
        probe: id,
    }
}
