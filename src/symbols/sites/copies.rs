//! Where the inlined copies of a function start.

use rustc_hash::{FxHashMap, FxHashSet};

use super::finder::SiteFinder;
use super::paths::{Index, Passed};
use super::{Meaning, Scope, Site};
use crate::symbols::activation::DwarfFunction;
use crate::symbols::collect::grouped;
use crate::symbols::dwarf::{Coordinates, Instance, Offset, Row};

/// The row by which GCC marks the start of a copy. It is of the function's name, and is duplicated with the code.
struct Marker<'p> {
    index: Index,
    row: &'p Row,
    /// The statements before and after it.
    previous: Option<&'p Coordinates>,
    next: Option<&'p Coordinates>,
}

impl DwarfFunction<'_> {
    /// The sites of this function's copies of those in `wanted`, and whether their hits may differ from the calls.
    pub(super) fn copies(&self, wanted: &FxHashMap<Offset, &str>) -> (Vec<Site>, bool) {
        let Some(mut finder) = SiteFinder::new(self.program, self.entry(), self.rows(), self.elf().shift) else {
            return (Vec::new(), true);
        };
        let is_marked = self.marks_statements();
        let markers = if is_marked { self.markers(&finder) } else { FxHashMap::default() };
        for (number, copy) in self.body.instances.iter().enumerate().skip(1) {
            let Some(name) = wanted.get(&copy.original).filter(|_| !self.body.is_split_part(copy)) else { continue };
            let (known, region) = (finder.sites.len(), self.region(&finder, copy));
            let stated = copy.entry.and_then(|entry| Some((finder.paths.index(self.shifted(entry.addr))?, entry.view)));
            let found = markers.get(&number).into_iter().flatten().map(|marker| (marker.index, marker.row.point.view));
            let mut starts = Vec::from_iter(found);
            starts.extend(stated.filter(|_| starts.is_empty()));
            if !starts.is_empty() {
                add_marked(&mut finder, copy.die, &region, &starts);
            } else if is_marked {
                // With no statement of its own, it is a stray instruction from a copy that starts elsewhere.
                let is_own = |row: &Row| self.written_in(&row.at) == copy.declared_at.as_ref();
                let first = region.iter().copied().find(|index| finder.statements_at(*index).any(is_own));
                let rest = Vec::from_iter(region.iter().copied().filter(|index| first.is_some_and(|it| *index >= it)));
                finder.add_region(&rest, Some(copy.die), Meaning::Copy, true);
            } else {
                finder.add_region(&region, Some(copy.die), Meaning::Copy, self.is_optimised());
            }
            finder.sites[known..].iter_mut().for_each(|site| site.name = Some((*name).into()));
        }
        (finder.sites, finder.is_in_doubt)
    }

    pub(super) fn region(&self, finder: &SiteFinder, instance: &Instance) -> Vec<Index> {
        let ranges = instance.ranges.iter().map(|range| self.shifted(range.start)..self.shifted(range.end));
        ranges.flat_map(|range| finder.paths.within(range)).collect()
    }

    /// The markers of each copy, by its number. DWARF names one; the others are found by their likeness to it.
    fn markers<'p>(&self, finder: &SiteFinder<'p>) -> FxHashMap<usize, Vec<Marker<'p>>> {
        let (statements, instances) = (Vec::from_iter(finder.statements()), &self.body.instances);
        let copies = instances.iter().enumerate().skip(1);
        let declared = copies.filter_map(|(number, copy)| Some((copy.declared_at.as_ref()?, number)));
        let namesakes = grouped(declared.filter(|(at, _)| at.column != 0));
        let unclaimed = grouped(statements.iter().enumerate().filter_map(|(place, &(index, row))| {
            let [previous, next] =
                [place.wrapping_sub(1), place + 1].map(|place| statements.get(place).map(|(_, row)| &row.at));
            // The function's own first row is no marker.
            let is_marker = namesakes.contains_key(&row.at) && (place > 0 || index != finder.paths.entry);
            is_marker.then_some((&row.at, Marker { index, row, previous, next }))
        }));
        let mut claimed = FxHashMap::<usize, Vec<Marker>>::default();
        for (at, mut markers) in unclaimed {
            for &number in &namesakes[at] {
                let Some(entry) = instances[number].entry else { continue };
                let here = markers.iter().enumerate().filter(|(_, marker)| marker.row.point.addr == entry.addr);
                let nearest =
                    here.min_by_key(|(_, marker)| marker.row.point.view.abs_diff(entry.view)).map(|(place, _)| place);
                claimed.extend(nearest.map(|place| (number, vec![markers.swap_remove(place)])));
            }
            for marker in markers {
                let likeness = |number: &usize| {
                    let first = claimed.get(number).map(|markers| &markers[0]);
                    let is_like = |same: &dyn Fn(&Marker) -> bool| first.is_some_and(same);
                    let has_same_call = is_like(&|first| first.previous == marker.previous);
                    // All statements of a function that a macro defines are where its name is.
                    let is_of_macro = marker.previous == Some(at) || is_like(&|first| first.next == Some(at));
                    let is_within = instances[*number].contains(marker.row.point.addr);
                    let has_same_body = is_like(&|first| first.next == marker.next);
                    (has_same_call || !is_of_macro).then_some([has_same_body, has_same_call, is_within])
                };
                let likeliest = namesakes[at].iter().filter_map(|number| Some((likeness(number)?, *number))).max();
                if let Some((_, number)) = likeliest {
                    claimed.entry(number).or_default().push(marker);
                }
            }
        }
        claimed
    }
}

/// Adds a site at each of a copy's `markers`, which are an instruction and a view. A marker may stand just before a
/// label, and is then not on every way to its instruction.
fn add_marked(finder: &mut SiteFinder, instance: Offset, region: &[Index], markers: &[(Index, u32)]) {
    let inside = FxHashSet::from_iter(region.iter().copied());
    let passed = finder.paths.passed(&markers.iter().map(|(index, _)| *index).collect());
    for &(index, view) in markers {
        let has_fresh_way = finder.paths.before(index, &passed) != Passed::Always;
        let is_new = |finder: &SiteFinder, from: Index| match finder.paths.closes_loop(from, index) {
            true => !finder.is_inner_loop(index, from, &inside),
            false => !(has_fresh_way && passed(from) == Passed::Always),
        };
        finder.add(index, is_new, Meaning::Copy(Some(Scope { instance, view: Some(view) })));
    }
}
