//! Functions as people name them: plainly, mangled, by C++ signature or by a line of source.

use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::recording::branches::SidebandEvent;
use crate::recording::{Catalog, Place, PlaceId};
use crate::symbols::{demangle, source_name};
use crate::text;

/// Whether `name` names the symbol, which may have C++ parameters after it.
pub(super) fn is_named(symbol: &str, name: &str) -> bool {
    symbol.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
}

/// What the source calls the function that `symbol` is a clone or a part of.
pub(super) fn in_source(symbol: &str) -> &str {
    source_name(symbol.split(".cold").next().unwrap_or(symbol))
}

/// The addresses of the symbols whose mangled name or C++ signature is `name`.
pub(super) fn spelled(catalog: &Catalog, name: &str) -> FxHashSet<VirtAddr> {
    let is_it = |mangled: &str| mangled == name || name.contains('(') && demangle::has_signature(mangled, name);
    catalog.mangled.iter().filter(|(mangled, _)| is_it(mangled)).map(|(_, addr)| *addr).collect()
}

/// A line of source, as in `heap.c:42`.
pub(super) struct SourceLine<'a> {
    path: &'a str,
    line: u32,
}

impl<'a> SourceLine<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (path, line) = text.rsplit_once(':')?;
        Some(Self { path: path.trim().trim_start_matches("./"), line: line.trim().parse().ok()? })
    }

    fn is_in(&self, file: Option<&str>) -> bool {
        file.and_then(|file| file.strip_suffix(self.path)).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
    }

    pub fn is_at(&self, file: Option<&str>, line: Option<u32>) -> bool {
        line == Some(self.line) && self.is_in(file)
    }

    /// Whether `place` is on this line, or in a function that was inlined there.
    pub fn has(&self, place: &Place) -> bool {
        positions(place).any(|(file, line)| self.is_at(file, line))
    }

    /// The addresses at which the branch trace has code from this line.
    pub fn traced(&self, catalog: &Catalog) -> Vec<RangeInclusive<u64>> {
        let offsets = FxHashMap::from_iter(catalog.branches.sections.iter().map(|(id, section)| {
            let ends = section.lines.iter().skip(1).map(|next| next.offset).chain([section.bytes.len() as u64]);
            let own = section.lines.iter().zip(ends).filter(|(line, _)| {
                line.position.as_ref().is_some_and(|(file, number)| self.is_at(Some(file), Some(*number)))
            });
            (id, Vec::from_iter(own.map(|(line, end)| (line.offset, end))))
        }));
        let mut spans = FxHashSet::default();
        for record in &catalog.branches.sideband {
            let SidebandEvent::Map { start, size, code, offset, .. } = record.event else { continue };
            let mapped = |at: u64| at.saturating_sub(offset).min(size);
            let parts = offsets.get(&code).into_iter().flatten().map(|(from, to)| (mapped(*from), mapped(*to)));
            spans
                .extend(parts.filter(|(from, to)| from < to).map(|(from, to)| (start + from).0..=(start + (to - 1)).0));
        }
        spans.into_iter().collect()
    }

    /// The places that it has.
    pub fn places<'c>(&self, catalog: &'c Catalog) -> Result<Vec<(PlaceId, &'c Place)>> {
        let places = catalog.places.iter().map(|(id, place)| (*id, &**place));
        let found = Vec::from_iter(places.clone().filter(|(_, place)| self.has(place)));
        if !found.is_empty() || !self.traced(catalog).is_empty() {
            return Ok(found);
        }
        let (Self { path, line }, known) = (self, places.flat_map(|(_, place)| positions(place)));
        let lines = known.clone().filter(|(file, _)| self.is_in(*file)).filter_map(|(_, line)| line);
        let hint = match lines.min_by_key(|known| (known.abs_diff(*line), *known)) {
            Some(nearest) => format!("; the nearest is `{path}:{nearest}`"),
            None => text::suggestion(path, known.filter_map(|(file, _)| file.map(text::file_name))),
        };
        bail!("the recording has no site or record at `{path}:{line}`{hint}")
    }
}

fn positions(place: &Place) -> impl Iterator<Item = (Option<&str>, Option<u32>)> + Clone {
    let inlined = place.inlined.iter().map(|inner| (inner.file.as_deref(), inner.line));
    inlined.chain([(place.file.as_deref(), place.line)])
}

/// The signatures of the C++ functions that share their name with another, by address.
pub(super) struct Overloads(FxHashMap<VirtAddr, String>);

impl Overloads {
    pub fn new(catalog: &Catalog) -> Self {
        let mangled = FxHashMap::from_iter(catalog.mangled.iter().map(|(name, addr)| (*addr, name.as_str())));
        let mut namesakes = FxHashMap::<&str, Vec<_>>::default();
        for (name, addr, _) in &catalog.symbols {
            if let Some(mangled) = mangled.get(addr) {
                namesakes.entry(name).or_default().push((*addr, *mangled));
            }
        }
        let overloaded = namesakes.into_values().filter(|group| group.iter().any(|(addr, _)| *addr != group[0].0));
        Self(overloaded.flatten().filter_map(|(addr, mangled)| Some((addr, demangle::signature(mangled)?))).collect())
    }

    /// The name of the function `plain` that starts at `entry`, with its parameters if they tell it apart.
    pub fn at<'a>(&'a self, entry: VirtAddr, plain: &'a str) -> &'a str {
        self.0.get(&entry).map_or(plain, String::as_str)
    }

    /// The same for the function around `place`.
    pub fn around<'a>(&'a self, place: &'a Place) -> &'a str {
        // The symbol of an inlined copy is that of the function around it.
        let offset = place.symbol.strip_prefix(&place.function).and_then(|rest| match rest {
            "" => Some(0),
            _ => u64::from_str_radix(rest.strip_prefix("+0x")?, 16).ok(),
        });
        offset.map_or(&place.function, |offset| self.at(place.addr.back(offset), &place.function))
    }
}
