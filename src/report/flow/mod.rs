//! The branch trace for people and scripts to read, with the records in their places.

mod dump;
mod interleave;
mod lines;

use std::collections::VecDeque;
use std::io::Write;
use std::ops::RangeInclusive;

use self::interleave::{Interleaved, Records, Row};
use self::lines::Printer;
pub(crate) use self::lines::Style;
use super::Filter;
use super::filter::Matcher;
use crate::error::{Error, Result};
use crate::pt::tasks::Names;
use crate::pt::{BranchTrace, Seek};
use crate::recording::{Cursor, Entry, Record, Recording, Selection, Site, Summary};

/// How many rows follow the record that a path leads to.
const ROWS_AFTER: usize = 4;

/// Which rows to show, and how.
pub(crate) struct Listing<'a> {
    pub recording: &'a Recording,
    pub filter: Filter,
    pub is_backwards: bool,
    pub style: Style,
}

impl Listing<'_> {
    /// The first `limit` rows of all streams, merged by time. Returns how many there were.
    pub fn write(&self, limit: usize, out: &mut dyn Write) -> Result<usize> {
        let (trace, matcher) = (self.recording.branch_trace()?, Matcher::new(self.recording, &self.filter)?);
        let (names, mut streams) = (Names::new(&trace), Vec::new());
        for stream in trace.streams().filter(|stream| matcher.may_include_vcpu(stream.vcpu())) {
            let own = VcpuRecords { matcher: &matcher, vcpu: stream.vcpu(), seq: 0..=u64::MAX, always: 0 };
            let mut cursor = stream.cursor();
            cursor.seek(if self.is_backwards { Seek::End(0) } else { Seek::Start(0) });
            let records =
                if self.is_backwards { own.newest_first(self.recording) } else { own.oldest_first(self.recording) };
            streams.push(passing(Interleaved::new(cursor, records, self.is_backwards), &matcher, &names).peekable());
        }
        let mut printer = Printer::new(&trace, &names, self.style, out)?;
        for count in 0..limit {
            let order = |row: &Result<Row>| {
                row.as_ref().ok().map(|row| if self.is_backwards { !row.time_ns() } else { row.time_ns() })
            };
            let due =
                streams.iter_mut().enumerate().filter_map(|(index, rows)| Some((order(rows.peek()?), index))).min();
            let Some(row) = due.and_then(|(_, index)| streams[index].next()) else { return Ok(count) };
            printer.print(&row?)?;
        }
        Ok(limit)
    }

    /// The `count` items that led to the record `seq` on its vCPU, that record, and a few rows more.
    pub fn write_around(&self, seq: u64, count: usize, out: &mut dyn Write) -> Result<()> {
        let (trace, matcher) = (self.recording.branch_trace()?, Matcher::new(self.recording, &self.filter)?);
        let record = self.recording.records(&Filter::new().seq(seq..=seq))?.next();
        let record =
            record.ok_or_else(|| Error::new(format!("there is no record {seq}; `guestflow report` lists them")))??;
        let names = Names::new(&trace);
        let mut rows = passing(self.rows_before(&trace, &matcher, &record, count)?, &matcher, &names);
        let mut shown = VecDeque::new();
        for row in rows.by_ref() {
            let row = row?;
            let has_arrived = matches!(&row, Row::Record(found) if found.seq() >= seq);
            shown.push_back(row);
            if shown.len() > count.saturating_add(1) {
                shown.pop_front();
            }
            if has_arrived {
                break;
            }
        }
        shown.extend(rows.take(ROWS_AFTER).collect::<Result<Vec<_>>>()?);
        let mut printer = Printer::new(&trace, &names, self.style, out)?;
        std::iter::from_fn(|| if self.is_backwards { shown.pop_back() } else { shown.pop_front() })
            .try_for_each(|row| printer.print(&row))
    }

    /// The rows from at least `count` items before `record`.
    fn rows_before<'t>(
        &'t self,
        trace: &'t BranchTrace<'_>,
        matcher: &'t Matcher<'_>,
        record: &Record,
        count: usize,
    ) -> Result<Interleaved<'t>> {
        let vcpu = record.vcpu();
        let stream = trace
            .stream(vcpu)
            .ok_or_else(|| Error::new(format!("that record is of vCPU {vcpu}, which has no branch trace")))?;
        let mut cursor = stream.cursor();
        let near = cursor.seek(Seek::Time(record.time_ns()));
        let first = cursor.seek(Seek::Start(near.saturating_sub(count as u64)));
        // Items of one time go together, and the records among them lie after the time before.
        let start = cursor.next().map_or(first, |item| cursor.seek(Seek::Time(item.time_ns)));
        let earliest = cursor.previous().map_or(0, |item| item.time_ns.saturating_add(1)).min(record.time_ns());
        cursor.seek(Seek::Start(start));
        let first = self.recording.records(&Filter::new().time_ns(earliest..))?.next().transpose()?;
        let own =
            VcpuRecords { matcher, vcpu, seq: first.map_or(0, |first| first.seq())..=u64::MAX, always: record.seq() };
        Ok(Interleaved::new(cursor, own.oldest_first(self.recording), false))
    }
}

fn passing(rows: Interleaved<'_>, matcher: &Matcher<'_>, names: &Names<'_>) -> impl Iterator<Item = Result<Row>> {
    rows.filter(|row| !matches!(row, Ok(Row::Item(item)) if !matcher.includes_item(item.vcpu, item.time_ns, item.addr, &|| names.task_of(item))))
}

/// The records of one vCPU that pass the filter, or that have the seq `always`.
#[derive(Clone)]
struct VcpuRecords<'a> {
    matcher: &'a Matcher<'a>,
    vcpu: u32,
    seq: RangeInclusive<u64>,
    always: u64,
}

impl Selection for VcpuRecords<'_> {
    fn may_be_in(&self, summary: &Summary) -> bool {
        summary.vcpus >> self.vcpu.min(63) & 1 == 1 && summary.seq.lie_in(&self.seq) != Some(false)
    }

    fn includes(&self, entry: &Entry, site: &Site) -> bool {
        let passes = entry.seq == self.always || self.matcher.includes(entry, site);
        entry.row.vcpu == self.vcpu && self.seq.contains(&entry.seq) && passes
    }

    fn pairs_calls(&self) -> bool {
        self.matcher.pairs_calls()
    }

    fn borrows(&self, entry: &Entry) -> bool {
        self.matcher.borrows(entry)
    }
}

impl<'a> VcpuRecords<'a> {
    fn oldest_first(self, recording: &'a Recording) -> Records<'a> {
        let mut cursor = Cursor::new(recording);
        Box::new(std::iter::from_fn(move || cursor.next_record(&self).transpose()))
    }

    /// Only one segment's records are in memory at once, unless returns need their entries.
    fn newest_first(self, recording: &'a Recording) -> Records<'a> {
        let pages = if self.pairs_calls() { vec![Ok(self.seq.clone())] } else { recording.seq_ranges().collect() };
        Box::new(pages.into_iter().rev().flat_map(move |seq| {
            let page =
                seq.and_then(|seq| Self { seq, ..self.clone() }.oldest_first(recording).collect::<Result<Vec<_>>>());
            page.map_or_else(|error| vec![Err(error)], |page| page.into_iter().rev().map(Ok).collect())
        }))
    }
}
