//! One of the two recordings, as sequences of hashes: one for each vCPU or task.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::{panic, thread};

use rustc_hash::FxHashMap;

use super::positions::Positions;
use super::values::Spelling;
use crate::error::Result;
use crate::recording::{Cursor, Entry, Phase, Recording, Site};
use crate::report::Filter;
use crate::report::filter::Matcher;
use crate::report::owner::Owner;

/// Later tasks count as their vCPUs.
const MAX_TASKS: usize = 1 << 16;

/// What to compare.
pub(crate) struct Options {
    pub filter: Filter,
    pub ignores_addresses: bool,
    /// The names of values.
    pub ignored: Vec<String>,
}

/// Records that are in the same order in each run of a deterministic guest.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Track {
    Vcpu(u32),
    /// The name of a task at its first record, and how many before it had that. Its ids may differ between runs.
    Task(String, u32),
}

pub(super) struct Side<'a> {
    pub recording: &'a Recording,
    pub matcher: Matcher<'a>,
    pub positions: Positions<'a>,
    options: &'a Options,
}

/// A record on a walk.
pub(super) struct Step<'a> {
    pub entry: &'a Entry,
    pub site: &'a Site,
    pub track: &'a Track,
    /// How many compared records come before it on its track. `None` if it fails the filter.
    pub index: Option<u64>,
}

pub(super) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Adds to the hash of a sequence.
pub(super) fn chain(so_far: u64, next: u64) -> u64 {
    (so_far.rotate_left(23) ^ next).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Does `work` on both at once.
pub(super) fn on_both<'s, 'a, T: Send>(
    sides: &'s [Side<'a>; 2],
    work: impl Fn(&'s Side<'a>) -> Result<T> + Sync,
) -> Result<[T; 2]> {
    thread::scope(|scope| {
        let second = thread::Builder::new().spawn_scoped(scope, || work(&sides[1]))?;
        Ok([work(&sides[0])?, second.join().unwrap_or_else(|it| panic::resume_unwind(it))?])
    })
}

impl<'a> Side<'a> {
    pub fn new(recording: &'a Recording, positions: Positions<'a>, options: &'a Options) -> Result<Self> {
        Ok(Self { recording, matcher: Matcher::new(recording, &options.filter)?, positions, options })
    }

    /// Visits each record but the samples, which fall anywhere, for as long as `visit` returns true.
    pub fn walk(&self, mut visit: impl FnMut(Step<'_>) -> bool) -> Result<()> {
        let mut cursor = Cursor::pairing(self.recording, self.matcher.sees_entries());
        let (mut tracks, mut namesakes) =
            (FxHashMap::<Owner, (Track, u64)>::default(), FxHashMap::<String, u32>::default());
        while let Some((entry, site)) = cursor.next(&())? {
            if site.phase == Phase::Sample {
                continue;
            }
            let (row, mut owner) = (&entry.row, Owner::new(entry.row.vcpu, entry.row.task()));
            if tracks.len() >= MAX_TASKS && !tracks.contains_key(&owner) {
                self.recording.add_caveat("there are more than 65,536 tasks, so later ones are compared by vCPU");
                owner = Owner::Vcpu(row.vcpu);
            }
            let (track, compared) = tracks.entry(owner).or_insert_with(|| match (owner, row.task()) {
                (Owner::Task { .. }, Some(task)) => {
                    let earlier = namesakes.entry(task.comm.clone()).or_default();
                    (Track::Task(task.comm.clone(), std::mem::replace(earlier, *earlier + 1)), 0)
                }
                _ => (Track::Vcpu(row.vcpu), 0),
            });
            let index = self.matcher.includes_in_call(entry, site).then(|| std::mem::replace(compared, *compared + 1));
            if !visit(Step { entry, site, track, index }) {
                break;
            }
        }
        Ok(())
    }

    /// The hash of what is compared of a record. `each` is given the name, the text and the hash of every value.
    pub fn fingerprint(&self, entry: &Entry, site: &Site, mut each: impl FnMut(&'a str, &str, u64)) -> u64 {
        let (catalog, row) = (&self.recording.catalog, &entry.row);
        let spelling = Spelling { catalog, ignores_addresses: self.options.ignores_addresses, time_ns: entry.time_ns };
        let (mut whole, mut text) = (hash(self.positions.at(row.addr, row.place, site.phase)), String::new());
        for (id, value) in &row.values {
            let Some(field) = catalog.fields.get(id).filter(|it| !self.options.ignored.contains(&it.name)) else {
                continue;
            };
            text.clear();
            spelling.write(*id, value, &mut text);
            let own = hash((&field.name, &text));
            each(&field.name, &text, own);
            whole = chain(whole, own);
        }
        whole
    }
}
