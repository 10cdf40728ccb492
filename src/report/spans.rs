//! Records as a timeline shows them: calls and ranges as spans, and every other record as an instant.
//!
//! The spans of one lane nest. One that would not, as after a switch of stacks, goes to a spare lane of its owner.
//! A span is handed on when it ends, so only the open ones are in memory.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::Filter;
use super::filter::Matcher;
use super::open_calls::MAX_OPEN;
use super::owner::Owner;
use super::render::table;
use crate::error::Result;
use crate::recording::{Cursor, Phase, Record, Recording, Selection};
use crate::value::Value;

/// The bytes that the records of open spans may take. Past that, the oldest becomes an instant.
const MAX_OPEN_BYTES: usize = 512 << 20;

/// A span or an instant. Records that share a time are spread a nanosecond apart, so that their order shows.
pub(super) struct Piece<'a> {
    /// The record that starts it, or a return whose enter is not in the recording.
    pub first: &'a Record,
    /// The record that ends it, if another does.
    pub last: Option<&'a Record>,
    pub start_ns: u64,
    /// `None` for an instant.
    pub end_ns: Option<u64>,
    /// 0, or the number of a spare lane.
    pub lane: u32,
}

impl Piece<'_> {
    /// Whether it is a span whose end is only a guess.
    pub fn is_unfinished(&self) -> bool {
        self.end_ns.is_some() && self.last.is_none() && self.first.phase() != Phase::Return
    }

    /// Why it is a call or a range without a duration.
    pub fn remark(&self) -> Option<&'static str> {
        let is_whole_call = self.is_unfinished() || self.first.id().is_none();
        self.first.why_no_return().filter(|_| is_whole_call).or(self.is_unfinished().then_some("never ended"))
    }

    /// What to call its lane.
    pub fn track_name(&self) -> String {
        Owner::name(self.first) + if self.lane > 0 { ", overlapping" } else { "" }
    }

    /// A marker's text, a console's line, a call's function, or else the probe.
    pub fn name(&self) -> String {
        let record = self.first;
        match record.phase() {
            Phase::Marker => record.value("text").or(record.value("op")).map_or("marker".into(), Value::to_string),
            Phase::Enter | Phase::Return => table::function(record),
            Phase::Event if let Some(Value::Text(line)) = record.value("line") => line.clone(),
            _ => record.probe().into(),
        }
    }
}

/// Hands each piece with a record that passes `filter` to `emit`, and returns how many records pass.
pub(super) fn walk(recording: &Recording, filter: &Filter, emit: impl FnMut(Piece<'_>) -> Result<()>) -> Result<u64> {
    let matcher = Matcher::new(recording, filter)?;
    let mut cursor = Cursor::pairing(recording, matcher.pairs_calls());
    let (open, calls, returned, ranges, tracks) = Default::default();
    let (mut walk, mut count) =
        (Walk { recording, emit, now: 0, open, open_bytes: 0, calls, returned, ranges, tracks }, 0);
    while let Some((entry, site)) = cursor.next(&())? {
        walk.now = entry.time_ns.max(walk.now.saturating_add(1));
        let passes = matcher.includes_in_call(entry, site);
        count += u64::from(if entry.entered.is_some() { matcher.includes(entry, site) } else { passes });
        if passes || matches!(site.phase, Phase::Enter | Phase::Return | Phase::Marker) {
            let record = Record::new(entry, site, &recording.catalog);
            walk.take(TimedRecord { record, passes, time_ns: walk.now, bytes: entry.row.memory_size() })?;
        }
    }
    while let Some(seq) = walk.open.keys().next_back().copied() {
        walk.close(seq, None)?;
    }
    Ok(count)
}

struct TimedRecord {
    record: Record,
    passes: bool,
    time_ns: u64,
    bytes: usize,
}

#[derive(Default)]
struct Track {
    /// The open spans. The last is the innermost.
    open: BTreeSet<u64>,
    /// The end of the last span of each spare lane, and the lane.
    spare: BTreeSet<(u64, u32)>,
}

impl Track {
    fn spare_lane(&mut self, start_ns: u64, end_ns: u64) -> u32 {
        let free = self.spare.range(..(start_ns, 0)).next_back().copied();
        let lane = free.and_then(|free| self.spare.take(&free)).map_or(self.spare.len() as u32 + 1, |(_, lane)| lane);
        self.spare.insert((end_ns, lane));
        lane
    }
}

/// An open span goes by the seq of its first record.
struct Walk<'a, F> {
    recording: &'a Recording,
    emit: F,
    now: u64,
    open: BTreeMap<u64, TimedRecord>,
    open_bytes: usize,
    /// The open span of each call's id.
    calls: FxHashMap<u64, u64>,
    /// The call that last returned on each vCPU.
    returned: FxHashMap<u32, u64>,
    /// The open ranges, as vCPU and span.
    ranges: BTreeSet<(u32, u64)>,
    tracks: FxHashMap<Owner, Track>,
}

impl<F: FnMut(Piece<'_>) -> Result<()>> Walk<'_, F> {
    fn take(&mut self, timed: TimedRecord) -> Result<()> {
        let record = &timed.record;
        let is = |operation: &str| matches!(record.value("op"), Some(Value::Text(text)) if text == operation);
        // Several probes may record one call. The first makes the span, unless only a later one sees the return.
        let call = record.id().and_then(|id| self.calls.get(&id)).and_then(|seq| self.open.get(seq));
        match (record.phase(), record.id(), call) {
            (Phase::Enter, Some(id), None) => {
                self.end_abandoned(Owner::of(record), record.parent())?;
                self.calls.insert(id, record.seq());
                self.begin(timed)
            }
            (Phase::Enter, Some(id), Some(first)) if first.record.tracing_stopped() && !record.tracing_stopped() => {
                self.remove(first.record.seq()).map_or(Ok(()), |first| self.instant(&first))?;
                self.calls.insert(id, record.seq());
                self.begin(timed)
            }
            (Phase::Return, _, Some(TimedRecord { record: enter, .. })) => {
                let (seq, owner) = (enter.seq(), Owner::of(enter));
                self.returned.extend(record.id().map(|id| (record.vcpu(), id)));
                self.end_abandoned(owner, record.id())?;
                self.close(seq, Some(&timed))
            }
            (Phase::Return, Some(id), None) if timed.passes && self.returned.get(&record.vcpu()) != Some(&id) => {
                self.lone_return(record)
            }
            (Phase::Marker, ..) if is("push") => {
                self.ranges.insert((record.vcpu(), record.seq()));
                self.begin(timed)
            }
            (Phase::Marker, ..) if is("pop") => {
                match self.ranges.range((record.vcpu(), 0)..=(record.vcpu(), u64::MAX)).next_back() {
                    Some(&(_, seq)) => self.close(seq, Some(&timed)),
                    None => self.instant(&timed),
                }
            }
            _ => self.instant(&timed),
        }
    }

    fn begin(&mut self, timed: TimedRecord) -> Result<()> {
        self.tracks.entry(Owner::of(&timed.record)).or_default().open.insert(timed.record.seq());
        self.open_bytes += timed.bytes;
        self.open.insert(timed.record.seq(), timed);
        while self.open.len() > MAX_OPEN || self.open_bytes > MAX_OPEN_BYTES {
            let Some(oldest) = self.open.keys().next().copied().and_then(|seq| self.remove(seq)) else { break };
            self.recording.add_caveat(
                "more than 1,048,576 calls and ranges, or 512 MiB of them, were open at once, so the timeline has the oldest as instants",
            );
            self.instant(&oldest)?;
        }
        Ok(())
    }

    fn remove(&mut self, seq: u64) -> Option<TimedRecord> {
        let timed = self.open.remove(&seq)?;
        self.open_bytes -= timed.bytes;
        self.ranges.remove(&(timed.record.vcpu(), seq));
        timed.record.id().and_then(|id| self.calls.remove(&id));
        self.tracks.get_mut(&Owner::of(&timed.record))?.open.remove(&seq);
        Some(timed)
    }

    /// Ends the calls that have no return, now that execution is back in the call `within`, or outside all.
    fn end_abandoned(&mut self, owner: Owner, within: Option<u64>) -> Result<()> {
        while let Some(&seq) = self.tracks.get(&owner).and_then(|track| track.open.last())
            && let Some(TimedRecord { record, .. }) = self.open.get(&seq)
            && record.why_no_return().is_some()
            && record.id() != within
        {
            self.close(seq, None)?;
        }
        Ok(())
    }

    fn close(&mut self, seq: u64, last: Option<&TimedRecord>) -> Result<()> {
        let Some(first) = self.remove(seq).filter(|first| first.passes || last.is_some_and(|last| last.passes)) else {
            return Ok(());
        };
        let (track, start_ns) = (self.tracks.entry(Owner::of(&first.record)).or_default(), first.time_ns);
        let is_innermost = track.open.last().is_none_or(|other| *other < seq);
        let lane = if is_innermost { 0 } else { track.spare_lane(start_ns, self.now) };
        let last = last.map(|last| &last.record);
        (self.emit)(Piece { first: &first.record, last, start_ns, end_ns: Some(self.now), lane })
    }

    /// What ran since the call's enter is unknown, so it takes a spare lane.
    fn lone_return(&mut self, record: &Record) -> Result<()> {
        let start_ns = self.now.saturating_sub(record.duration_ns().unwrap_or(0));
        let lane = self.tracks.entry(Owner::of(record)).or_default().spare_lane(start_ns, self.now);
        (self.emit)(Piece { first: record, last: None, start_ns, end_ns: Some(self.now), lane })
    }

    fn instant(&mut self, timed: &TimedRecord) -> Result<()> {
        if !timed.passes {
            return Ok(());
        }
        (self.emit)(Piece { first: &timed.record, last: None, start_ns: timed.time_ns, end_ns: None, lane: 0 })
    }
}
