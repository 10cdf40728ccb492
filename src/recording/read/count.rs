//! Counting rows on several cores, and by whole columns where the selection can.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{panic, thread};

use super::Recording;
use super::cursor::{Cursor, Selection};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::recording::format::block;
use crate::recording::format::frame::{self, Frame};
use crate::recording::format::model::{PlaceId, SiteId};

/// Each has a segment in memory.
const MAX_THREADS: usize = 8;

/// Some selected rows of one site and address.
pub(crate) struct Counted {
    pub site: SiteId,
    pub addr: VirtAddr,
    pub place: Option<PlaceId>,
    pub rows: u64,
}

impl Recording {
    /// Lets `add` put the selected rows, in any order, into one sum for each thread.
    pub(crate) fn count_selected<T: Default + Send>(
        &self,
        selection: &(impl Selection + Sync),
        add: impl Fn(&mut T, Counted) + Sync,
    ) -> Result<Vec<T>> {
        let (next, total) = (AtomicUsize::new(0), self.segments.len());
        let work = |shows_progress: bool| {
            let mut sum = T::default();
            for index in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|index| *index < total) {
                if shows_progress {
                    (self.progress)(index as u64, total as u64);
                }
                let counted = self.count_segment(&self.segments[index], selection, |counted| add(&mut sum, counted));
                counted.inspect_err(|_| next.store(total, Relaxed))?;
            }
            Ok(sum)
        };
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(total);
        let sums = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, || work(false)).ok();
            let others = Vec::from_iter((1..threads).filter_map(spawn));
            let others = others.into_iter().map(|other| other.join().unwrap_or_else(|it| panic::resume_unwind(it)));
            [work(true)].into_iter().chain(others).collect()
        });
        (self.progress)(total as u64, total as u64);
        sums
    }

    fn count_segment(&self, frame: &Frame, selection: &impl Selection, mut add: impl FnMut(Counted)) -> Result<()> {
        let summary = self.summary(frame)?;
        if !selection.may_be_in(&summary) {
            return Ok(());
        }
        let has_evicted = summary.probes.iter().any(|(probe, _)| self.is_evicted(*probe, summary.seq.least));
        if frame.kind == frame::COLUMNS && !self.has_holes && !has_evicted {
            let mut counts = Vec::new();
            let is_counted = block::for_each_table(&self.body(frame)?, |table| {
                let site = self.catalog.sites.get(&table.site).filter(|_| table.is_at_site())?;
                let rows = selection.count_in(table, site, &summary)?;
                counts.extend((rows > 0).then_some(Counted {
                    site: table.site,
                    addr: site.addr,
                    place: site.place,
                    rows,
                }));
                Some(())
            });
            if is_counted.is_some() {
                counts.into_iter().for_each(add);
                return Ok(());
            }
        }
        let mut cursor = Cursor::within(self, frame);
        while let Some((entry, _)) = cursor.next(selection)? {
            add(Counted { site: entry.row.site, addr: entry.row.addr, place: entry.row.place, rows: 1 });
        }
        Ok(())
    }
}
