//! Positions in code that stay the same from one build to the next.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::addr::VirtAddr;
use crate::recording::{Catalog, Phase, Place, PlaceId};
use crate::report::names::in_source;
use crate::text;

/// The name under which lines can be ignored.
pub(super) const LINE: &str = "line";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Position<'a> {
    pub function: &'a str,
    within: Within<'a>,
    pub phase: Phase,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Within<'a> {
    /// Its entry, or all of it.
    Function,
    /// A line, counted from the function's origin where it has one, and which of the line's sites it is.
    Line(i64, usize),
    /// `f+0x12`, for want of a line.
    Symbol(&'a str),
    Address(VirtAddr),
}

/// Of one recording.
pub(super) struct Positions<'a> {
    catalog: &'a Catalog,
    /// The line of each function's first place that both recordings have. An edit above a function then changes nothing in it.
    origins: FxHashMap<&'a str, u32>,
    /// The addresses of the sites on each function's line, in order.
    sites: FxHashMap<(&'a str, u32), Vec<VirtAddr>>,
    ignores_lines: bool,
}

fn is_entry(place: &Place) -> bool {
    place.symbol == place.function
}

impl<'a> Positions<'a> {
    pub fn of_both(catalogs: [&'a Catalog; 2], ignores_lines: bool) -> [Self; 2] {
        let lines = catalogs.map(|catalog| {
            let places = catalog.places.values().filter(|place| !place.function.contains(".cold"));
            // By length first, so that the entry leads and offsets are in order.
            let key = |place: &'a Place| (in_source(&place.function), place.symbol.len(), place.symbol.as_str());
            let mut lines = Vec::from_iter(places.filter_map(|place| Some((key(place), place.line?))));
            // Of static functions that share a name, both recordings take the same.
            lines.sort_unstable();
            BTreeMap::from_iter(lines)
        });
        [0, 1].map(|own| {
            let (catalog, mut sites) = (catalogs[own], FxHashMap::<_, Vec<_>>::default());
            for place in catalog
                .sites
                .values()
                .filter(|site| site.phase != Phase::Return)
                .filter_map(|site| catalog.place(site.place))
            {
                place
                    .line
                    .inspect(|line| sites.entry((in_source(&place.function), *line)).or_default().push(place.addr));
            }
            for addrs in sites.values_mut() {
                addrs.sort_unstable();
                addrs.dedup();
            }
            let shared = lines[own].iter().rev().filter(|(place, _)| lines[1 - own].contains_key(place));
            let origins = shared.map(|((function, ..), line)| (*function, *line)).collect();
            Self { catalog, origins, sites, ignores_lines }
        })
    }

    pub fn at(&self, addr: VirtAddr, place: Option<PlaceId>, phase: Phase) -> Position<'a> {
        let Some(place) = self.catalog.place(place) else {
            return Position { function: "", within: Within::Address(addr), phase };
        };
        let function = in_source(&place.function);
        let within = match place.line {
            _ if self.ignores_lines || is_entry(place) || matches!(phase, Phase::Enter | Phase::Return) => {
                Within::Function
            }
            Some(line) => {
                let index = self.sites.get(&(function, line)).and_then(|addrs| addrs.binary_search(&place.addr).ok());
                let first = self.origins.get(function).copied().unwrap_or(0);
                let is_site = matches!(phase, Phase::Before | Phase::After | Phase::Block);
                Within::Line(i64::from(line) - i64::from(first), index.filter(|_| is_site).unwrap_or(0))
            }
            None => Within::Symbol(&place.symbol),
        };
        Position { function, within, phase }
    }

    /// The same for people, as this recording has it.
    pub fn label(&self, addr: VirtAddr, place: Option<PlaceId>, phase: Phase) -> String {
        let position = self.at(addr, place, phase);
        match (position.within, self.catalog.place(place)) {
            (Within::Line(..), Some(place)) => {
                let file = text::file_name(place.file.as_deref().unwrap_or_default());
                format!("{} ({file}:{})", place.symbol, place.line.unwrap_or(0))
            }
            (Within::Symbol(symbol), _) => symbol.into(),
            (Within::Address(addr), _) => addr.to_string(),
            _ => position.function.into(),
        }
    }
}
