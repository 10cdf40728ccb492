//! Counts and durations.

mod durations;
mod histogram;
mod output;
mod samples;

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

pub use self::durations::CallStats;
use self::durations::Durations;
pub use self::histogram::Histogram;
pub use self::samples::LineSamples;
use self::samples::Samples;
use super::filter::Matcher;
use super::names::Overloads;
use super::nesting::{Nesting, Progress};
use super::{Filter, hits};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::{
    Catalog, Counted, Cursor, Entry, Phase, PlaceId, Recording, Row, Selection, Site, SiteHits, SiteId, Summary, Table,
};

/// Where the calls, hits and samples of a recording went. Each list has its largest entry first.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Each function's calls, by total time.
    pub functions: Vec<(String, CallStats)>,
    /// The calls of each caller and callee, by total time.
    pub edges: Vec<(String, String, CallStats)>,
    /// The probe and hits of each site, other than calls and samples.
    pub sites: Vec<(String, SiteHits)>,
    /// How many samples found each function running.
    pub samples: Vec<(String, u64)>,
    /// How many found it anywhere on the stack.
    pub inclusive_samples: Vec<(String, u64)>,
    /// How many found each caller and callee on the stack.
    pub sampled_callers: Vec<(String, String, u64)>,
    /// How many found each line of source running.
    pub sampled_lines: Vec<LineSamples>,
}

/// A function, by its name or else its address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Function<'a> {
    Named(&'a str),
    At(VirtAddr),
}

impl Function<'_> {
    fn name(self) -> String {
        match self {
            Self::Named(name) => name.into(),
            Self::At(addr) => addr.to_string(),
        }
    }
}

#[derive(Clone, Copy)]
struct Call<'a> {
    function: Function<'a>,
    caller: Option<Function<'a>>,
    returns_to: Option<VirtAddr>,
}

/// Markers share a site, and each has an address of its own.
type Sites = FxHashMap<(SiteId, VirtAddr), (Option<PlaceId>, u64)>;

fn add_hits(sites: &mut Sites, Counted { site, addr, place, rows }: Counted) {
    sites.entry((site, addr)).or_insert((place, 0)).1 += rows;
}

/// The segments with calls or samples, whose rows are taken in order.
struct InOrder;

impl Selection for InOrder {
    fn may_be_in(&self, summary: &Summary) -> bool {
        [Phase::Enter, Phase::Return, Phase::Sample].iter().any(|phase| summary.phases >> *phase as u32 & 1 == 1)
    }

    fn includes(&self, _: &Entry, _: &Site) -> bool {
        true
    }
}

/// What passes in the other segments, and only has to be counted.
struct OnlyCounted<'a>(&'a Matcher<'a>);

impl Selection for OnlyCounted<'_> {
    fn may_be_in(&self, summary: &Summary) -> bool {
        !InOrder.may_be_in(summary) && self.0.may_be_in(summary)
    }

    fn includes(&self, entry: &Entry, site: &Site) -> bool {
        self.0.includes(entry, site)
    }

    fn count_in(&self, table: &Table<'_>, site: &Site, summary: &Summary) -> Option<u64> {
        self.0.count_in(table, site, summary)
    }
}

struct Tally<'a> {
    catalog: &'a Catalog,
    overloads: &'a Overloads,
    functions: FxHashMap<Function<'a>, Durations>,
    edges: FxHashMap<(Function<'a>, Function<'a>), Durations>,
    sites: Sites,
    samples: Samples,
}

impl Recording {
    /// The statistics of what passes `filter`. A call counts, whole, if its enter or its return passes.
    pub fn stats(&self, filter: &Filter) -> Result<Stats> {
        let (catalog, matcher) = (&self.catalog, Matcher::new(self, filter)?);
        let (functions, edges, samples) = Default::default();
        let counted = hits::counted(catalog, &matcher).into_iter();
        let sites =
            counted.map(|(id, hits)| ((id, catalog.sites[&id].addr), (catalog.sites[&id].place, hits))).collect();
        let mut tally = Tally { catalog, overloads: &Overloads::new(catalog), functions, edges, samples, sites };
        for ((site, addr), (place, rows)) in
            self.count_selected(&OnlyCounted(&matcher), add_hits)?.into_iter().flatten()
        {
            add_hits(&mut tally.sites, Counted { site, addr, place, rows });
        }
        let (mut cursor, mut nesting) = (Cursor::pairing(self, matcher.pairs_calls()), Nesting::new(self));
        while let Some((entry, site)) = cursor.next(&InOrder)? {
            let (row, passes) = (&entry.row, matcher.includes_in_call(entry, site));
            match (site.phase, nesting.take(entry, site, passes, |parent| tally.describe(row, parent))) {
                (_, Some(progress)) => tally.add_call(progress, row),
                _ if !passes => {}
                _ if catalog.is_unpaired_call(row, site) => tally.update(&tally.describe(row, None), |it| {
                    it.stats.count += 1;
                    it.stats.entry_only += 1;
                }),
                (Phase::Sample, _) => tally.samples.add(row),
                _ => add_hits(&mut tally.sites, Counted { site: row.site, addr: row.addr, place: row.place, rows: 1 }),
            }
        }
        Ok(tally.finish())
    }
}

impl<'a> Tally<'a> {
    fn named(&self, place: Option<PlaceId>) -> Option<&'a str> {
        Some(self.overloads.around(self.catalog.place(place)?))
    }

    fn describe(&self, row: &Row, parent: Option<Call<'a>>) -> Call<'a> {
        let (returns_to, caller_place) = row.caller().unzip();
        // A tail call inherits its return address, which lies in the caller's caller.
        let tail_caller = parent.filter(|parent| parent.returns_to == returns_to);
        let caller = self.named(caller_place.flatten()).map(Function::Named);
        Call {
            function: self.named(row.place).map_or(Function::At(row.addr), Function::Named),
            caller: tail_caller.map(|call| call.function).or(caller).or(parent.map(|call| call.function)),
            returns_to,
        }
    }

    fn update(&mut self, call: &Call<'a>, change: impl Fn(&mut Durations)) {
        change(self.functions.entry(call.function).or_default());
        if let Some(caller) = call.caller {
            change(self.edges.entry((caller, call.function)).or_default());
        }
    }

    fn add_call(&mut self, Progress { label: call, is_first_to_pass, times, .. }: Progress<Call<'a>>, row: &Row) {
        let stopped = u64::from(row.id().is_some_and(|id| self.catalog.tracing_stopped.contains_key(&id)));
        if is_first_to_pass {
            self.update(&call, |it| {
                it.stats.count += 1;
                it.stats.tracing_stopped += stopped;
            });
        }
        if let Some((whole, own)) = times {
            self.update(&call, |it| {
                // Another module has seen it return.
                it.stats.tracing_stopped = it.stats.tracing_stopped.saturating_sub(stopped);
                it.add(whole, own);
            });
        }
    }

    fn finish(self) -> Stats {
        let (catalog, samples) = (self.catalog, self.samples.sum(self.catalog, self.overloads));
        let sites = self.sites.into_iter().map(|((id, addr), (place, hits))| {
            let site = &catalog.sites[&id];
            let symbol = catalog.place(place).map(|place| place.symbol.clone());
            (catalog.probe_of(site).name.clone(), SiteHits { addr, symbol, phase: site.phase, hits, armed: true })
        });
        let mut stats = Stats {
            functions: self.functions.into_iter().map(|(function, it)| (function.name(), it.finish())).collect(),
            edges: self.edges.into_iter().map(|((from, to), it)| (from.name(), to.name(), it.finish())).collect(),
            sites: sites.collect(),
            samples: samples.own,
            inclusive_samples: samples.inclusive,
            sampled_callers: samples.callers,
            sampled_lines: samples.lines,
        };
        stats.functions.sort_by_cached_key(|(name, calls)| (Reverse(calls.total_ns), name.clone()));
        stats.edges.sort_by_cached_key(|(from, to, calls)| (Reverse(calls.total_ns), from.clone(), to.clone()));
        stats.sites.sort_by_cached_key(|(probe, site)| (Reverse(site.hits), site.addr, site.phase, probe.clone()));
        stats
    }
}
