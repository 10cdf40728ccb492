//! Walking through a recording's rows, with one segment in memory at a time.

use super::Recording;
use super::open_entries::OpenEntries;
use super::record::Record;
use crate::error::Result;
use crate::recording::format::block::Table;
use crate::recording::format::catalog::Site;
use crate::recording::format::frame::Frame;
use crate::recording::format::row::Entry;
use crate::recording::format::segment::Decoder;
use crate::recording::format::summary::Summary;

/// Which rows are wanted.
pub(crate) trait Selection {
    /// False only if the segment surely holds none of them.
    fn may_be_in(&self, _summary: &Summary) -> bool {
        true
    }

    fn includes(&self, entry: &Entry, site: &Site) -> bool;

    /// Whether it has to see each return with its [entry](Entry::entered).
    fn pairs_calls(&self) -> bool {
        false
    }

    /// Whether a return that it includes is to be shown with the values of its entry.
    fn borrows(&self, _return: &Entry) -> bool {
        false
    }

    /// How many of them a table has, in the segment with `summary`. `None` if that takes a look at each row.
    fn count_in(&self, _table: &Table<'_>, _site: &Site, _summary: &Summary) -> Option<u64> {
        None
    }
}

/// All of them.
impl Selection for () {
    fn includes(&self, _: &Entry, _: &Site) -> bool {
        true
    }
}

pub(crate) struct Cursor<'a> {
    recording: &'a Recording,
    remaining: &'a [Frame],
    current: Option<(&'a Frame, Decoder<'a>)>,
    entry: Entry,
    progress: fn(u64, u64),
    /// Whatever the selection says.
    pairs_calls: bool,
    pub open_entries: OpenEntries,
}

impl<'a> Cursor<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        Self {
            recording,
            remaining: &recording.segments,
            current: None,
            entry: Entry::default(),
            progress: recording.progress,
            pairs_calls: false,
            open_entries: OpenEntries::default(),
        }
    }

    /// With `pairs_calls`, it gives each return its entry.
    pub fn pairing(recording: &'a Recording, pairs_calls: bool) -> Self {
        Self { pairs_calls, ..Self::new(recording) }
    }

    pub(super) fn within(recording: &'a Recording, segment: &'a Frame) -> Self {
        Self { remaining: std::slice::from_ref(segment), progress: |_, _| {}, ..Self::new(recording) }
    }

    /// The next selected row that is neither evicted nor unreadable, with its site.
    pub fn next(&mut self, selection: &impl Selection) -> Result<Option<(&Entry, &'a Site)>> {
        let (recording, catalog) = (self.recording, &self.recording.catalog);
        let pairs_calls = self.pairs_calls || selection.pairs_calls();
        loop {
            if let Some((frame, decoder)) = &mut self.current {
                while let Some(site) = decoder.next(&mut self.entry).map_err(|_| recording.unreadable(frame))? {
                    let is_evicted = recording.evicted_rows > 0 && recording.is_evicted(site.probe, self.entry.seq);
                    let is_readable = !recording.has_holes || catalog.explains(&self.entry.row);
                    if is_evicted || !is_readable {
                        continue;
                    } else if pairs_calls {
                        self.open_entries.pair(&mut self.entry, site, recording);
                    }
                    if selection.includes(&self.entry, site) {
                        self.entry.has_borrowed = self.entry.entered.is_some() && selection.borrows(&self.entry);
                        if self.entry.has_borrowed {
                            self.entry.borrow_from_entry(|id| Some(&catalog.fields.get(id)?.name));
                        }
                        return Ok(Some((&self.entry, site)));
                    }
                }
                self.current = None;
            }
            let Some(frame) = self.remaining.split_off_first() else { return Ok(None) };
            let total = recording.segments.len() as u64;
            (self.progress)(total - self.remaining.len() as u64, total);
            let summary = recording.summary(frame)?;
            let is_all_evicted =
                || summary.probes.iter().all(|(probe, _)| recording.is_evicted(*probe, summary.seq.greatest));
            if (pairs_calls && summary.has_calls() || selection.may_be_in(&summary)) && !is_all_evicted() {
                self.current = Some((frame, recording.decoder(frame, &summary)?));
            }
        }
    }

    /// As [`next`](Self::next), with names in place of ids.
    pub fn next_record(&mut self, selection: &impl Selection) -> Result<Option<Record>> {
        let catalog = &self.recording.catalog;
        Ok(self.next(selection)?.map(|(entry, site)| Record::new(entry, site, catalog)))
    }
}
