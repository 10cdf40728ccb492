//! The first record at which two tracks differ, and what led there.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::side::{Side, Step, Track, chain, on_both};
use super::tally::Sequence;
use crate::error::Result;
use crate::recording::{Entry, Phase, Record, Site};

/// Those of the tracks that begin first.
const MAX_PARTINGS: usize = 256;
/// Each pass over the recordings narrows a track's search to one of this many parts.
const PARTS: u64 = 4096;
const MAX_CALLS: usize = 64;
const RECORDS_BEFORE: usize = 3;

pub(super) struct Parting {
    pub track: Track,
    /// How many of its records are the same in both.
    pub equal: u64,
    pub sides: [Scene; 2],
}

/// One recording's side of a parting.
#[derive(Default)]
pub(super) struct Scene {
    /// `None` if the track has ended.
    pub record: Option<Record>,
    /// The record's values by name, as they were compared.
    pub values: Vec<(String, u64)>,
    /// The entries of the calls around it, outermost first. For a return, the last is its own.
    pub calls: Vec<Record>,
    /// The last records that are the same in both.
    pub before: Vec<Record>,
}

impl Parting {
    /// The names of the values that differ, if the records are otherwise alike.
    pub fn values(&self) -> Vec<&str> {
        let [a, b] = &self.sides;
        let are_alike = a
            .record
            .as_ref()
            .zip(b.record.as_ref())
            .is_some_and(|(a, b)| (a.function(), a.phase()) == (b.function(), b.phase()));
        a.values.iter().filter(|value| are_alike && !b.values.contains(value)).map(|(name, _)| name.as_str()).collect()
    }
}

/// The first difference lies among so many records from `start`.
#[derive(Clone, Copy)]
struct Window {
    start: u64,
    length: u64,
}

/// The partings, earliest first, and how many more there are.
pub(super) fn find(sides: &[Side<'_>; 2], tracks: [&FxHashMap<Track, Sequence>; 2]) -> Result<(Vec<Parting>, usize)> {
    let all = BTreeSet::from_iter(tracks.iter().flat_map(|tracks| tracks.keys()));
    let all = all.into_iter().map(|track| (track, tracks.map(|tracks| tracks.get(track).copied().unwrap_or_default())));
    let mut differing = Vec::from_iter(all.filter(|(_, [a, b])| (a.records, a.hash) != (b.records, b.hash)));
    differing.sort_by_key(|(_, [a, b])| a.first_seq.max(b.first_seq));
    let more = differing.len().saturating_sub(MAX_PARTINGS);
    let whole = |(track, [a, b]): (&Track, [Sequence; 2])| {
        (track.clone(), Window { start: 0, length: a.records.min(b.records) + 1 })
    };
    let mut windows = FxHashMap::from_iter(differing.into_iter().take(MAX_PARTINGS).map(whole));
    while windows.values().any(|window| window.length > 1) {
        let [first, second] = on_both(sides, |side| hash_parts(side, &windows))?;
        for (track, window) in &mut windows {
            let (part, length) = (
                first[track].iter().zip(&second[track]).take_while(|(a, b)| a == b).count(),
                window.length.div_ceil(PARTS),
            );
            *window = Window { start: window.start + part as u64 * length, length };
        }
    }
    if windows.is_empty() {
        return Ok((Vec::new(), 0));
    }
    let mut scenes = on_both(sides, |side| scenes(side, &windows))?;
    let mut partings = Vec::from_iter(windows.into_iter().map(|(track, window)| {
        let sides = scenes.each_mut().map(|scenes| scenes.remove(&track).unwrap_or_default());
        Parting { track, equal: window.start, sides }
    }));
    partings.sort_by_key(|it| {
        (it.sides.iter().filter_map(|side| Some(side.record.as_ref()?.seq())).min(), it.track.clone())
    });
    Ok((partings, more))
}

/// The hash of each part of each window.
fn hash_parts(side: &Side<'_>, windows: &FxHashMap<Track, Window>) -> Result<FxHashMap<Track, Vec<u64>>> {
    let mut parts = FxHashMap::from_iter(windows.keys().map(|track| (track.clone(), vec![0; PARTS as usize])));
    let mut left: u64 = windows.values().map(|window| window.length).sum();
    side.walk(|step| {
        if let (Some(window), Some(hashes)) = (windows.get(step.track), parts.get_mut(step.track))
            && let Some(offset) =
                step.index.and_then(|index| index.checked_sub(window.start)).filter(|it| *it < window.length)
        {
            let part = &mut hashes[(offset / window.length.div_ceil(PARTS)) as usize];
            (*part, left) = (chain(*part, side.fingerprint(step.entry, step.site, |_, _, _| {})), left - 1);
        }
        left > 0
    })?;
    Ok(parts)
}

/// A track on the way to its parting.
#[derive(Default)]
struct Approach {
    calls: VecDeque<(Entry, Site)>,
    before: VecDeque<(Entry, Site)>,
}

impl Approach {
    /// Leaves the calls that `step` shows to be over.
    fn unwind(&mut self, step: &Step<'_>) {
        let row = &step.entry.row;
        if row.id().is_some() && matches!(step.site.phase, Phase::Enter | Phase::Return) {
            let innermost = if step.site.phase == Phase::Enter { row.parent() } else { row.id() };
            let index =
                self.calls.iter().rposition(|(call, _)| call.row.id() == innermost || call.row.id() == row.parent());
            self.calls.truncate(index.map_or(0, |index| index + 1));
        }
    }

    fn pass(&mut self, Step { entry, site, index, .. }: &Step<'_>, is_near: bool) {
        let keep = |list: &mut VecDeque<_>, most| {
            list.push_back(((*entry).clone(), **site));
            list.drain(..list.len().saturating_sub(most));
        };
        match (site.phase, entry.row.id()) {
            (Phase::Enter, Some(_)) => keep(&mut self.calls, MAX_CALLS),
            (Phase::Return, Some(id)) => _ = self.calls.pop_back_if(|(call, _)| call.row.id() == Some(id)),
            _ => {}
        }
        if is_near && index.is_some() {
            keep(&mut self.before, RECORDS_BEFORE);
        }
    }
}

/// What stands at the start of each window.
fn scenes(side: &Side<'_>, windows: &FxHashMap<Track, Window>) -> Result<FxHashMap<Track, Scene>> {
    let record = |(entry, site): &(Entry, Site)| Record::new(entry, site, &side.recording.catalog);
    let scene = |it: Approach| Scene {
        calls: it.calls.iter().map(record).collect(),
        before: it.before.iter().map(record).collect(),
        ..Scene::default()
    };
    let mut approaches = FxHashMap::from_iter(
        windows.iter().map(|(track, window)| (track.clone(), (window.start, Approach::default()))),
    );
    let mut scenes = FxHashMap::default();
    side.walk(|step| {
        let Some((goal, approach)) = approaches.get_mut(step.track) else { return true };
        approach.unwind(&step);
        if step.index != Some(*goal) {
            approach.pass(&step, step.index >= Some(goal.saturating_sub(RECORDS_BEFORE as u64)));
            return true;
        }
        let mut arrived =
            Scene { record: Some(record(&(step.entry.clone(), *step.site))), ..scene(std::mem::take(approach)) };
        side.fingerprint(step.entry, step.site, |name, _, hash| arrived.values.push((name.into(), hash)));
        scenes.insert(step.track.clone(), arrived);
        approaches.remove(step.track);
        !approaches.is_empty()
    })?;
    scenes.extend(approaches.into_iter().map(|(track, (_, approach))| (track, scene(approach))));
    Ok(scenes)
}
