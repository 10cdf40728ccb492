//! A part of a recording's code, in any spelling that a probe's `at` takes.

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;
use wildmatch::WildMatch;

use super::names::{self, SourceLine, in_source, is_named};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::recording::{Bounds, Catalog, Place, PlaceId, Recording};
use crate::symbols::demangle;
use crate::{text, units};

type Addresses = RangeInclusive<u64>;

#[derive(Default)]
pub(super) struct Location {
    /// In order, and apart.
    ranges: Vec<Addresses>,
    /// Those that the ranges do not cover, as in an inlined copy or a user program.
    places: FxHashSet<PlaceId>,
}

/// What is asked for.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    /// The code that is named, with that of an inlined function.
    Code,
    /// Whole functions. An address or a line stands for the function around it.
    Functions,
}

impl Location {
    pub fn of_addresses(range: Addresses) -> Self {
        Self::new(vec![range], [])
    }

    /// The code that `text` names: a site, or a range `A..B` of two.
    pub fn of_code(recording: &Recording, text: &str) -> Result<Self> {
        let (catalog, blocks) = (&recording.catalog, blocks_around(recording, text)?);
        let whole = Self::resolve(catalog, text.trim(), Scope::Code);
        if !blocks.is_empty() {
            let Self { ranges, places } = whole.unwrap_or_default();
            return Ok(Self { places, ..Self::new([ranges, blocks].concat(), []) });
        }
        let Some((first, last)) = split_range(text).filter(|_| whole.is_err()) else { return whole };
        let (first, last) = (*hull(catalog, first.trim())?.start(), *hull(catalog, last.trim())?.end());
        if first > last {
            bail!("the range `{text}` is empty, since {first:#x} is above {last:#x}; put the lower end first");
        }
        Ok(Self::of_addresses(first..=last))
    }

    /// The functions that `text` names or lies in.
    pub fn of_functions(catalog: &Catalog, text: &str) -> Result<Self> {
        Self::resolve(catalog, text.trim(), Scope::Functions)
    }

    fn new<'a>(mut ranges: Vec<Addresses>, places: impl IntoIterator<Item = (PlaceId, &'a Place)>) -> Self {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            *kept = *kept.start()..=if overlaps { *kept.end().max(next.end()) } else { *kept.end() };
            overlaps
        });
        let covered = Self { ranges, ..Self::default() };
        let places = places.into_iter().filter(|(_, place)| !covered.contains(place.addr, None));
        Self { places: places.map(|(id, _)| id).collect(), ..covered }
    }

    fn resolve(catalog: &Catalog, text: &str, scope: Scope) -> Result<Self> {
        let found = Self::plain(catalog, text, scope);
        let in_object = text.split_once(':').filter(|(_, site)| !site.starts_with(':') && found.is_err());
        // Only the program knew an ifunc's choices, or the next line with code. A probe is named by its `at`.
        let probed = catalog.sites.values().filter(|site| catalog.probe_of(site).name == text && site.addr.0 != 0);
        let probed = Vec::from_iter(probed.map(|site| site.addr).filter(|_| found.is_err()));
        match in_object.filter(|(_, site)| site.trim().parse::<u32>().is_err()) {
            _ if !probed.is_empty() => {
                let is_line = SourceLine::parse(text).is_some() || text.contains('+');
                let scope = if is_line { scope } else { Scope::Functions };
                Ok(Self::new(widened(catalog, probed.into_iter().map(only).collect(), scope), []))
            }
            Some((object, site)) => Self::plain(catalog, site.trim(), scope)?.within(catalog, object.trim()),
            None => found,
        }
    }

    /// For `text` that names no kernel module or program.
    fn plain(catalog: &Catalog, text: &str, scope: Scope) -> Result<Self> {
        if let Some(line) = SourceLine::parse(text).filter(|_| split_range(text).is_none()) {
            let (places, mut ranges) = (line.places(catalog)?, line.traced(catalog));
            ranges.extend(places.iter().filter(|_| scope == Scope::Functions).map(|(_, place)| only(place.addr)));
            return Ok(Self::new(widened(catalog, ranges, scope), places));
        } else if let Some(addresses) = addresses(catalog, text)? {
            return Ok(Self::new(widened(catalog, addresses, scope), []));
        }
        let name = text.rsplit_once('+').filter(|(_, tail)| tail.trim() == "*").map_or(text, |(name, _)| name.trim());
        let (spelled, glob) = (names::spelled(catalog, name), WildMatch::new(name));
        let is_it = |symbol: &str| is_named(symbol, name) || demangle::answers_to(in_source(symbol), name);
        let fits = |symbol: &str| glob.matches(symbol) || glob.matches(&demangle::bare(symbol));
        for matches in [&is_it as &dyn Fn(&str) -> bool, &fits] {
            let symbols = catalog.symbols.iter().filter(|(symbol, addr, _)| spelled.contains(addr) || matches(symbol));
            let places = catalog.places.iter().map(|(id, place)| (*id, &**place)).filter(|(_, place)| {
                matches(&place.function) || scope == Scope::Code && place.inlined.iter().any(|it| matches(&it.function))
            });
            let found = Self::new(symbols.map(|(_, addr, size)| extent(*addr, *size)).collect(), places);
            if !found.ranges.is_empty() || !found.places.is_empty() {
                return Ok(found);
            }
        }
        unknown(catalog, name)
    }

    /// The part that lies in the kernel module or program `object`.
    fn within(self, catalog: &Catalog, object: &str) -> Result<Self> {
        let loaded = catalog.timeline.iter().filter_map(|it| it.change.loaded()).chain(&catalog.images);
        let same = |name: &str| text::file_name(name).replace('-', "_") == object.replace('-', "_");
        let images = loaded.clone().filter(|image| same(&image.name)).map(|image| extent(image.base, image.size));
        let images = Self::new(images.collect(), []);
        if images.ranges.is_empty() {
            let nearest = text::suggestion(object, loaded.map(|image| text::file_name(&image.name)));
            bail!("the recording has no kernel module or program `{object}`{nearest}");
        }
        let ranges = self.ranges.into_iter().filter(|range| images.contains(VirtAddr(*range.start()), None));
        let places = self.places.into_iter().filter(|id| images.contains(catalog.places[id].addr, None));
        Ok(Self { ranges: ranges.collect(), places: places.collect() })
    }

    pub fn contains(&self, addr: VirtAddr, place: Option<PlaceId>) -> bool {
        self.first_from(addr.0).is_some_and(|range| range.contains(&addr.0))
            || !self.places.is_empty() && place.is_some_and(|place| self.places.contains(&place))
    }

    /// The first range that does not end below `addr`.
    fn first_from(&self, addr: u64) -> Option<&Addresses> {
        self.ranges.get(self.ranges.partition_point(|range| *range.end() < addr))
    }

    /// Whether it holds all or none of the addresses within `bounds`. `None` if it may hold some.
    pub fn covers(&self, bounds: Bounds) -> Option<bool> {
        let covers = self.first_from(bounds.least).map_or(Some(false), |range| bounds.lie_in(range));
        covers.filter(|covers| *covers || self.places.is_empty())
    }

    /// False only if nothing lies in both.
    pub fn may_meet(&self, other: &Self) -> bool {
        let meets = |it: &Addresses| other.covers(Bounds { least: *it.start(), greatest: *it.end() }) != Some(false);
        !self.places.is_empty() || self.ranges.iter().any(meets)
    }
}

fn only(addr: VirtAddr) -> Addresses {
    addr.0..=addr.0
}

fn extent(start: VirtAddr, size: u64) -> Addresses {
    start.0..=start.0.saturating_add(size.saturating_sub(1))
}

/// If `text` is a line that has no site, the starts of the probed blocks that it lies within.
fn blocks_around(recording: &Recording, text: &str) -> Result<Vec<Addresses>> {
    let catalog = &recording.catalog;
    let mut places = catalog.sites.values().filter_map(|site| catalog.place(site.place));
    let Some(line) = SourceLine::parse(text).filter(|line| !places.any(|place| line.has(place))) else {
        return Ok(Vec::new());
    };
    let blocks = recording.graphs()?.functions.into_values().flat_map(|graph| graph.blocks);
    let around = blocks.filter(|block| block.instructions.iter().any(|it| line.is_at(it.file.as_deref(), it.line)));
    Ok(around.map(|block| only(block.start)).collect())
}

/// For whole functions, `ranges` with the symbols that they reach into.
fn widened(catalog: &Catalog, ranges: Vec<Addresses>, scope: Scope) -> Vec<Addresses> {
    let own = Location::new(ranges, []);
    let symbols = catalog.symbols.iter().filter(|_| scope == Scope::Functions).map(|(_, at, size)| extent(*at, *size));
    let around = symbols.filter(|it| own.first_from(*it.start()).is_some_and(|range| range.start() <= it.end()));
    around.chain(own.ranges.iter().cloned()).collect()
}

fn unknown<T>(catalog: &Catalog, name: &str) -> Result<T> {
    let symbols = catalog.symbols.iter().map(|(name, ..)| name).chain(catalog.places.values().map(|it| &it.function));
    bail!("`{name}` is neither an address nor a symbol{}", text::suggestion(name, symbols))
}

/// The ends of `A..B`. In a path such as `../heap.c:42`, the dots are no range.
fn split_range(text: &str) -> Option<(&str, &str)> {
    let mut splits = text.match_indices("..").map(|(position, _)| (&text[..position], &text[position + 2..]));
    splits.find(|(_, last)| !last.starts_with('/'))
}

/// The extents of the symbols that have just this name.
fn symbols_named(catalog: &Catalog, name: &str) -> Vec<Addresses> {
    let spelled = names::spelled(catalog, name);
    let named = catalog.symbols.iter().filter(|(symbol, addr, _)| is_named(symbol, name) || spelled.contains(addr));
    named.map(|(_, addr, size)| extent(*addr, *size)).collect()
}

/// Those of a number, or of an offset from a number or from functions. `None` for any other `text`.
fn addresses(catalog: &Catalog, text: &str) -> Result<Option<Vec<Addresses>>> {
    let with_offset =
        text.rsplit_once('+').and_then(|(base, offset)| Some((base.trim(), units::parse_number(offset)?)));
    let Some((base, offset)) = with_offset.or_else(|| units::parse_number(text).map(|_| (text, 0))) else {
        return Ok(None);
    };
    let mut starts = units::parse_number(base).map_or_else(|| symbols_named(catalog, base), |addr| vec![addr..=addr]);
    if starts.is_empty() && !base.contains('+') {
        starts = Location::plain(catalog, base, Scope::Code)?.ranges;
    }
    // The symbols of a user program are known only from its places.
    let label = text::label(base, offset);
    let places = catalog.places.values().filter(|place| starts.is_empty() && place.symbol == label);
    let found = starts.iter().map(|range| VirtAddr(*range.start()) + offset).chain(places.map(|place| place.addr));
    let found = Vec::from_iter(found.map(only));
    if found.is_empty() { unknown(catalog, text) } else { Ok(Some(found)) }
}

/// From the lowest to the highest address of one end of a range. A function's clones and copies may lie anywhere.
fn hull(catalog: &Catalog, text: &str) -> Result<Addresses> {
    let mut ranges = if text.is_empty() { vec![0..=u64::MAX] } else { symbols_named(catalog, text) };
    if ranges.is_empty() {
        let found = Location::resolve(catalog, text, Scope::Code)?;
        ranges.extend(found.ranges.into_iter().chain(found.places.iter().map(|id| only(catalog.places[id].addr))));
    }
    let first = ranges.iter().map(|range| *range.start()).min().unwrap_or(0);
    Ok(first..=ranges.iter().map(|range| *range.end()).max().unwrap_or(u64::MAX))
}
