//! Comparing two recordings.

use super::parting::{self, Parting};
use super::positions::{self, Positions};
use super::side::{Options, Side, on_both};
use super::tally::{self, CountDifference, Tally, ValueDifference};
use crate::error::{Context, Result, bail};
use crate::recording::{End, EndReason, Recording};
use crate::report::info::summary;
use crate::text;

/// Each pair is of the first recording and the second.
pub(crate) struct Diff<'a> {
    pub(super) recordings: [&'a Recording; 2],
    /// How many records were compared.
    pub records: [u64; 2],
    /// How the runs ended, if that differs.
    pub(super) endings: Option<[String; 2]>,
    /// The earliest first, and how many more there are.
    pub(super) partings: Vec<Parting>,
    pub(super) more_partings: usize,
    pub(super) counts: Vec<CountDifference>,
    pub(super) values: Vec<ValueDifference>,
}

impl<'a> Diff<'a> {
    pub fn new(recordings: [&'a Recording; 2], options: &Options) -> Result<Self> {
        let names = recordings.iter().flat_map(|it| it.catalog.fields.values()).map(|field| field.name.as_str());
        let names = Vec::from_iter(names.chain([positions::LINE]));
        if let Some(unknown) = options.ignored.iter().find(|ignored| !names.contains(&ignored.as_str())) {
            bail!("neither recording has a value `{unknown}` to ignore{}", text::suggestion(unknown, names));
        }
        let [first, second] = Positions::of_both(
            recordings.map(|it| &it.catalog),
            options.ignored.iter().any(|it| it == positions::LINE),
        );
        let side =
            |index: usize, positions| Side::new(recordings[index], positions, options).context(&recordings[index].name);
        let sides = [side(0, first)?, side(1, second)?];
        let tallies = on_both(&sides, Tally::of)?;
        let tracks = tallies.each_ref().map(|tally| &tally.tracks);
        let (partings, more_partings) = parting::find(&sides, tracks)?;
        let ends = recordings.map(|it| it.end().map(comparable));
        Ok(Self {
            recordings,
            records: tracks.map(|tracks| tracks.values().map(|track| track.records).sum()),
            endings: (ends[0] != ends[1]).then(|| recordings.map(summary::ending)),
            partings,
            more_partings,
            counts: tally::counts(&tallies),
            values: tally::values(&tallies),
        })
    }

    /// Whether there is a difference that cannot come from a recording's being cut short.
    pub fn is_certain(&self) -> bool {
        let are_whole = self.recordings.map(Recording::is_complete);
        let is_cut = |parting: &Parting| (0..2).any(|side| !are_whole[side] && parting.sides[side].record.is_none());
        !self.is_empty() && are_whole == [true; 2] || !self.partings.iter().all(is_cut)
    }

    pub fn is_empty(&self) -> bool {
        self.endings.is_none() && self.partings.is_empty() && self.counts.is_empty() && self.values.is_empty()
    }
}

/// How a run ended and in which function it crashed, which is all of that to carry over between builds.
fn comparable(end: &End) -> (EndReason, u8, Option<&str>) {
    let symbol = end.crash.as_ref().and_then(|crash| crash.symbol.as_deref());
    (end.reason, end.code, symbol.and_then(|symbol| symbol.split("+0x").next()))
}
