//! A filter with its names resolved against one recording.

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;
use wildmatch::WildMatch;

use super::Query;
use super::criteria::{Criterion, Filter, covers};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::recording::{Catalog, Entry, GROUP, Phase, PlaceId, ProbeId, Recording, Selection, Site, Summary, Table};
use crate::report::names::{self, SourceLine, is_named};
use crate::{text, units};

pub(in crate::report) struct Matcher<'a> {
    tests: Vec<Test<'a>>,
    any: bool,
    invert: bool,
}

type Bounds = RangeInclusive<u64>;

enum Test<'a> {
    Seq(Bounds),
    Time(Bounds),
    /// Several, since static functions may share a name.
    Addr(Vec<Bounds>),
    /// The places on a line of source, and its addresses in the branch trace.
    Line(FxHashSet<PlaceId>, Vec<Bounds>),
    Vcpu(Bounds),
    Probe(FxHashSet<ProbeId>),
    Phase(Phase),
    Condition(Query<'a>),
}

impl<'a> Matcher<'a> {
    pub fn new(recording: &'a Recording, filter: &Filter) -> Result<Self> {
        let catalog = &recording.catalog;
        let tests = filter.tests.iter().cloned().map(|test| {
            Ok(match test {
                Criterion::Seq(range) => Test::Seq(range),
                Criterion::Time(range) => Test::Time(range),
                Criterion::Addr(range) => Test::Addr(vec![range]),
                Criterion::Vcpu(range) => Test::Vcpu(range),
                Criterion::At(place) => match SourceLine::parse(&place).filter(|_| split_range(&place).is_none()) {
                    Some(line) => {
                        Test::Line(line.places(catalog)?.into_iter().map(|(id, _)| id).collect(), line.traced(catalog))
                    }
                    None => Test::Addr(addresses(catalog, &place)?),
                },
                Criterion::Probe(glob) => Test::Probe(probes(recording, &glob)?),
                Criterion::Phase(phase) => Test::Phase(phase),
                Criterion::Condition(text) => Test::Condition(Query::new(catalog, &text)?),
            })
        });
        let any = filter.any && !filter.tests.is_empty();
        Ok(Self { tests: tests.collect::<Result<_>>()?, any, invert: filter.invert })
    }

    /// Combines what is known of each test; `None` is "it depends".
    fn decide(&self, outcome: impl Fn(&Test) -> Option<bool>) -> Option<bool> {
        let mut combined = Some(!self.any);
        for test in &self.tests {
            match outcome(test) {
                Some(passed) if passed == self.any => return Some(passed != self.invert),
                Some(_) => {}
                None => combined = None,
            }
        }
        combined.map(|passed| passed != self.invert)
    }

    /// Whether an item of the branch trace passes. The tests that are about records leave it in.
    pub fn includes_item(&self, vcpu: u32, time_ns: u64, addr: VirtAddr) -> bool {
        let verdict = self.decide(|test| match test {
            Test::Time(range) => Some(range.contains(&time_ns)),
            Test::Addr(ranges) | Test::Line(_, ranges) => Some(ranges.iter().any(|range| range.contains(&addr.0))),
            Test::Vcpu(range) => Some(range.contains(&vcpu.into())),
            _ => None,
        });
        verdict != Some(false)
    }

    pub fn may_include_vcpu(&self, vcpu: u32) -> bool {
        self.decide(|test| if let Test::Vcpu(range) = test { Some(range.contains(&vcpu.into())) } else { None })
            != Some(false)
    }

    /// Whether hits that have no record pass. `None` if that depends on more than their site.
    pub fn includes_site(&self, site: &Site) -> Option<bool> {
        self.decide(|test| test.of_site(site))
    }
}

impl Test<'_> {
    /// The outcome for all that lies at the address of `site`.
    fn of_site(&self, site: &Site) -> Option<bool> {
        match self {
            Test::Addr(ranges) => Some(ranges.iter().any(|range| range.contains(&site.addr.0))),
            Test::Line(places, _) => Some(site.place.is_some_and(|place| places.contains(&place))),
            Test::Probe(probes) => Some(probes.contains(&site.probe)),
            Test::Phase(phase) => Some(*phase == site.phase),
            _ => None,
        }
    }
}

/// The outcome that all of `outcomes` share, if they do.
fn unanimous(mut outcomes: impl Iterator<Item = bool>) -> Option<bool> {
    let first = outcomes.next()?;
    outcomes.all(|outcome| outcome == first).then_some(first)
}

impl Selection for Matcher<'_> {
    fn may_be_in(&self, summary: &Summary) -> bool {
        let bits = |mask: u64| (0..64u64).filter(move |bit| mask >> bit & 1 == 1);
        let verdict = self.decide(|test| match test {
            Test::Seq(range) => covers(range, summary.seq),
            Test::Time(range) => covers(range, summary.time_ns),
            Test::Addr(ranges) => {
                let mut outcomes = ranges.iter().map(|range| covers(range, summary.addr));
                outcomes.find(|outcome| *outcome != Some(false)).unwrap_or(Some(false))
            }
            Test::Vcpu(_) if summary.vcpus >> 63 == 1 => None,
            Test::Vcpu(range) => unanimous(bits(summary.vcpus).map(|vcpu| range.contains(&vcpu))),
            Test::Probe(probes) => unanimous(summary.probes.iter().map(|(probe, _)| probes.contains(probe))),
            Test::Phase(phase) => unanimous(bits(summary.phases).map(|bit| bit == *phase as u64)),
            Test::Line(..) | Test::Condition(_) => None,
        });
        verdict != Some(false)
    }

    fn includes(&self, entry: &Entry, site: &Site) -> bool {
        let verdict = self.decide(|test| {
            Some(match test {
                Test::Seq(range) => range.contains(&entry.seq),
                Test::Time(range) => range.contains(&entry.time_ns),
                Test::Addr(ranges) => ranges.iter().any(|range| range.contains(&entry.row.addr.0)),
                Test::Line(places, _) => entry.row.place.is_some_and(|place| places.contains(&place)),
                Test::Vcpu(range) => range.contains(&entry.row.vcpu.into()),
                Test::Probe(probes) => probes.contains(&site.probe),
                Test::Phase(phase) => *phase == site.phase,
                Test::Condition(query) => query.holds(entry, site),
            })
        });
        verdict == Some(true)
    }

    fn count_in(&self, table: &Table<'_>, site: &Site, summary: &Summary) -> Option<u64> {
        let of_table = |test: &Test| match test {
            Test::Seq(range) => covers(range, summary.seq),
            Test::Time(range) => covers(range, summary.time_ns),
            Test::Vcpu(range) => Some(range.contains(&table.vcpu.into())),
            _ => test.of_site(site),
        };
        if let Some(passes) = self.decide(of_table) {
            return Some(if passes { table.rows as u64 } else { 0 });
        }
        // The other tests have not decided it, and so make no difference.
        let open = self.tests.iter().filter(|test| of_table(test).is_none());
        let queries = open.map(|test| if let Test::Condition(query) = test { Some(query) } else { None });
        let (queries, mut passing) = (queries.collect::<Option<Vec<_>>>()?, 0);
        let (first, others) = queries.split_first()?;
        let [mut passes, mut holds] = [[0; GROUP]; 2];
        table.for_each_group(|group| {
            first.holds_for_group(table, group, &mut passes)?;
            for query in others {
                query.holds_for_group(table, group, &mut holds)?;
                passes
                    .iter_mut()
                    .zip(holds)
                    .for_each(|(all, one)| *all = if self.any { *all | one } else { *all & one });
            }
            passing += passes[..group.rows].iter().sum::<u64>();
            Some(())
        })?;
        Some(if self.invert { table.rows as u64 - passing } else { passing })
    }
}

fn probes(recording: &Recording, glob: &str) -> Result<FxHashSet<ProbeId>> {
    let (accounts, pattern) = (recording.accounts(), WildMatch::new(glob));
    let matching = accounts.iter().filter(|account| pattern.matches(&account.name));
    let probes: FxHashSet<_> = matching.map(|account| account.probe).collect();
    if probes.is_empty() {
        bail!("no probe matches `{glob}`{}", text::suggestion(glob, accounts.iter().map(|account| &account.name)));
    }
    Ok(probes)
}

/// The ends of `A..B`. In a path such as `../heap.c:42`, the dots are no range.
fn split_range(text: &str) -> Option<(&str, &str)> {
    let mut splits = text.match_indices("..").map(|(position, _)| (&text[..position], &text[position + 2..]));
    splits.find(|(_, last)| !last.starts_with('/'))
}

fn addresses(catalog: &Catalog, text: &str) -> Result<Vec<Bounds>> {
    let whole = extents(catalog, text);
    let Some((first, last)) = split_range(text).filter(|_| whole.is_err()) else { return whole };
    let end = |text: &str| if text.trim().is_empty() { Ok(vec![0..=u64::MAX]) } else { extents(catalog, text) };
    let first = end(first)?.iter().map(|range| *range.start()).min().unwrap_or(0);
    let last = end(last)?.iter().map(|range| *range.end()).max().unwrap_or(u64::MAX);
    if first > last {
        bail!("the range `{text}` is empty, since {first:#x} is above {last:#x}; put the lower end first");
    }
    Ok(vec![first..=last])
}

/// The addresses of a number, a line of source, a symbol, or a symbol with an offset.
fn extents(catalog: &Catalog, text: &str) -> Result<Vec<Bounds>> {
    if let Some(addr) = units::parse_number(text) {
        return Ok(vec![addr..=addr]);
    } else if let Some(line) = SourceLine::parse(text).filter(|_| split_range(text).is_none()) {
        let places = line.places(catalog)?.into_iter().map(|(_, place)| place.addr.0..=place.addr.0);
        return Ok(places.chain(line.traced(catalog)).collect());
    }
    let with_offset = text.rsplit_once('+').and_then(|(name, offset)| Some((name, Some(units::parse_number(offset)?))));
    let (name, offset) = with_offset.unwrap_or((text, None));
    let (name, symbols) = (name.trim(), catalog.symbols.iter());
    let spelled = names::spelled(catalog, name);
    let named = symbols.clone().filter(|(symbol, addr, _)| is_named(symbol, name) || spelled.contains(addr));
    let ranges = named.map(|(_, addr, size)| match offset {
        Some(offset) => (*addr + offset).0..=(*addr + offset).0,
        None => addr.0..=addr.0.saturating_add(size.saturating_sub(1)),
    });
    let ranges: Vec<_> = ranges.collect();
    if ranges.is_empty() {
        bail!("`{name}` is neither an address nor a symbol{}", text::suggestion(name, symbols.map(|(name, ..)| name)));
    }
    Ok(ranges)
}
