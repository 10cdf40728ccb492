//! Where samples found the guest: in which functions, under which callers, on which lines.

use std::cmp::Reverse;
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::recording::{Catalog, Place, PlaceId, Row, StackId};
use crate::report::names::Overloads;

const NO_SYMBOL: &str = "(no symbol)";

/// How many samples found one line of source running.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct LineSamples {
    /// The file.
    pub file: String,
    /// The line in it.
    pub line: u32,
    /// The function that the line is in, which may have been inlined.
    pub function: String,
    /// The samples.
    pub count: u64,
}

/// How many samples have each place and stack.
#[derive(Default)]
pub(super) struct Samples(FxHashMap<(Option<PlaceId>, Option<StackId>), u64>);

/// Each list has its largest entry first.
pub(super) struct Summed {
    pub own: Vec<(String, u64)>,
    pub inclusive: Vec<(String, u64)>,
    pub callers: Vec<(String, String, u64)>,
    pub lines: Vec<LineSamples>,
}

fn largest_first<K: Ord + Hash>(counts: FxHashMap<K, u64>) -> impl Iterator<Item = (K, u64)> {
    let mut counts = Vec::from_iter(counts);
    counts.sort_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
    counts.into_iter()
}

impl Samples {
    pub fn add(&mut self, row: &Row) {
        *self.0.entry((row.place, row.stack())).or_default() += 1;
    }

    pub fn sum<'a>(self, catalog: &'a Catalog, overloads: &'a Overloads) -> Summed {
        let name = |place: Option<&'a Place>| place.map_or(NO_SYMBOL, |place| overloads.around(place));
        let (mut own, mut inclusive) = (FxHashMap::default(), FxHashMap::default());
        let (mut callers, mut lines) = (FxHashMap::default(), FxHashMap::default());
        for ((place, stack), count) in self.0 {
            let place = catalog.place(place).map(|place| &**place);
            let outer = stack.and_then(|id| catalog.stacks.get(&id)).into_iter().flat_map(|stack| stack.iter().skip(1));
            let path = Vec::from_iter([place].into_iter().chain(outer.map(|(_, place)| place.as_deref())).map(name));
            *own.entry(path[0]).or_default() += count;
            // A recursive function counts once in a sample.
            FxHashSet::from_iter(&path).into_iter().for_each(|name| *inclusive.entry(*name).or_default() += count);
            let edges = FxHashSet::from_iter(path.windows(2).map(|pair| (pair[1], pair[0])));
            edges.into_iter().for_each(|edge| *callers.entry(edge).or_default() += count);
            if let Some((place, (Some(file), Some(line)))) = place.map(|place| (place, place.position())) {
                let function = place.inlined.first().map_or(path[0], |inner| &inner.function);
                *lines.entry((file, line, function)).or_default() += count;
            }
        }
        let line = |((file, line, function), count): ((&str, u32, &str), u64)| LineSamples {
            file: file.into(),
            line,
            function: function.into(),
            count,
        };
        Summed {
            own: largest_first(own).map(|(name, count)| (name.into(), count)).collect(),
            inclusive: largest_first(inclusive).map(|(name, count)| (name.into(), count)).collect(),
            callers: largest_first(callers).map(|((from, to), count)| (from.into(), to.into(), count)).collect(),
            lines: largest_first(lines).map(line).collect(),
        }
    }
}
