//! What one pass over a recording adds up, whatever the order: hits and values by position.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::positions::Position;
use super::side::{Side, Track, chain};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::{Phase, PlaceId};
use crate::report::hits;
use crate::report::render::columns;

/// Of one capture's values, those with the least hashes are kept. That is the same choice in both recordings.
const MAX_KEPT: usize = 32;
const MAX_TEXT: usize = 80;

#[derive(Default)]
pub(super) struct Tally<'a> {
    pub tracks: FxHashMap<Track, Sequence>,
    positions: FxHashMap<Position<'a>, Hits<'a>>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sequence {
    pub records: u64,
    pub hash: u64,
    pub first_seq: u64,
}

struct Hits<'a> {
    label: String,
    count: u64,
    values: Vec<(&'a str, Values)>,
}

#[derive(Default)]
struct Values {
    /// Of their hashes.
    sum: u64,
    /// By hash: the text, and how often it came.
    kept: BTreeMap<u64, (String, u64)>,
    has_more: bool,
}

pub(super) struct CountDifference {
    pub function: String,
    pub label: String,
    pub phase: Phase,
    pub counts: [u64; 2],
}

pub(super) struct ValueDifference {
    pub function: String,
    pub label: String,
    pub phase: Phase,
    pub name: String,
    /// For each recording, some values that it has more often than the other.
    pub examples: [Vec<String>; 2],
}

impl Values {
    fn add(&mut self, text: &str, hash: u64) {
        self.sum = self.sum.wrapping_add(hash);
        if hash <= self.horizon() {
            self.kept.entry(hash).or_insert_with(|| (columns::shorten(text, MAX_TEXT), 0)).1 += 1;
            self.has_more |= self.kept.len() > MAX_KEPT && self.kept.pop_last().is_some();
        }
    }

    /// Every value with a hash up to this is kept.
    fn horizon(&self) -> u64 {
        self.kept.last_key_value().filter(|_| self.has_more).map_or(u64::MAX, |(hash, _)| *hash)
    }

    /// The values that `other` is known to lack or, if that counts, to have less often.
    fn beyond(&self, other: &Self, counts_matter: bool) -> Vec<String> {
        let is_beyond = |(hash, (_, count)): &(&u64, &(String, u64))| {
            other.kept.get(hash).is_none_or(|it| counts_matter && it.1 < *count)
        };
        let mut found =
            Vec::from_iter(self.kept.range(..=other.horizon()).filter(is_beyond).map(|(_, (text, _))| text.clone()));
        found.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        found
    }
}

impl<'a> Tally<'a> {
    pub fn of(side: &Side<'a>) -> Result<Self> {
        let (catalog, mut tally) = (&side.recording.catalog, Self::default());
        for (id, count) in hits::counted(catalog, &side.matcher) {
            let site = &catalog.sites[&id];
            let hits = tally.hits(side, site.addr, site.place, site.phase);
            hits.count = hits.count.saturating_add(count);
        }
        side.walk(|step| {
            let (row, Some(_)) = (&step.entry.row, step.index) else { return true };
            let hits = tally.hits(side, row.addr, row.place, step.site.phase);
            hits.count = hits.count.saturating_add(1);
            let hash = side.fingerprint(step.entry, step.site, |name, text, hash| {
                let index = hits.values.iter().position(|(known, _)| *known == name).unwrap_or(hits.values.len());
                hits.values.resize_with(hits.values.len().max(index + 1), || (name, Values::default()));
                hits.values[index].1.add(text, hash);
            });
            match tally.tracks.get_mut(step.track) {
                Some(it) => (it.records, it.hash) = (it.records + 1, chain(it.hash, hash)),
                None => {
                    _ = tally
                        .tracks
                        .insert(step.track.clone(), Sequence { records: 1, hash, first_seq: step.entry.seq })
                }
            }
            true
        })?;
        Ok(tally)
    }

    fn hits(&mut self, side: &Side<'a>, addr: VirtAddr, place: Option<PlaceId>, phase: Phase) -> &mut Hits<'a> {
        let new = || Hits { label: side.positions.label(addr, place, phase), count: 0, values: Vec::new() };
        self.positions.entry(side.positions.at(addr, place, phase)).or_insert_with(new)
    }
}

/// Those that only one recording has come first, and then the largest differences.
pub(super) fn counts(tallies: &[Tally<'_>; 2]) -> Vec<CountDifference> {
    let count =
        |position: &Position<'_>| tallies.each_ref().map(|it| it.positions.get(position).map_or(0, |hits| hits.count));
    let differences =
        BTreeSet::from_iter(tallies.iter().flat_map(|it| it.positions.keys())).into_iter().filter_map(|position| {
            let counts = Some(count(position)).filter(|[a, b]| a != b)?;
            // Returns add nothing where they follow their entries.
            let mut entry = position.clone();
            entry.phase = Phase::Enter;
            (position.phase != Phase::Return || count(&entry) != counts).then_some(())?;
            let label = tallies.iter().rev().find_map(|it| it.positions.get(position))?.label.clone();
            Some(CountDifference { function: position.function.into(), label, phase: position.phase, counts })
        });
    let mut differences = Vec::from_iter(differences);
    differences.sort_by_key(|it| (!it.counts.contains(&0), Reverse(it.counts[0].abs_diff(it.counts[1]))));
    differences
}

/// Where the hits differ in number, only a value that one recording lacks is news.
pub(super) fn values([first, second]: &[Tally<'_>; 2]) -> Vec<ValueDifference> {
    let mut differences = Vec::new();
    for (position, own) in BTreeMap::from_iter(&first.positions) {
        let (Some(other), none) = (second.positions.get(position), Values::default()) else { continue };
        for name in BTreeSet::from_iter(own.values.iter().chain(&other.values).map(|(name, _)| *name)) {
            let [a, b] = [own, other].map(|hits| hits.values.iter().find(|it| it.0 == name).map_or(&none, |it| &it.1));
            let are_as_many = own.count == other.count;
            let examples = [a.beyond(b, are_as_many), b.beyond(a, are_as_many)];
            if a.sum != b.sum && (are_as_many || examples.iter().any(|it| !it.is_empty())) {
                let (function, label) = (position.function.into(), other.label.clone());
                differences.push(ValueDifference {
                    function,
                    label,
                    phase: position.phase,
                    name: name.into(),
                    examples,
                });
            }
        }
    }
    differences
}
