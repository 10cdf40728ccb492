//! The entries of the calls that have yet to return, so that each return can be given its own.

use std::collections::BTreeMap;

use super::Recording;
use crate::recording::format::catalog::Site;
use crate::recording::format::model::{Phase, ProbeId};
use crate::recording::format::row::Entry;

const MAX_BYTES: usize = 256 << 20;

/// By id and probe, since each probe on a function records a call under the same id.
#[derive(Default)]
pub(crate) struct OpenEntries {
    entries: BTreeMap<(u64, ProbeId), Box<Entry>>,
    bytes: usize,
}

impl OpenEntries {
    /// Keeps an entry, or gives a return the one that it belongs to.
    pub(super) fn pair(&mut self, entry: &mut Entry, site: &Site, recording: &Recording) {
        entry.entered = None;
        let Some(key) = entry.row.id().map(|id| (id, site.probe)) else { return };
        if site.phase == Phase::Return {
            entry.entered = self.entries.remove(&key).inspect(|it| self.bytes -= it.row.memory_size());
        } else if site.phase == Phase::Enter && !recording.catalog.stays_open(&entry.row, site) {
            self.bytes += entry.row.memory_size();
            self.bytes -= self.entries.insert(key, entry.clone().into()).map_or(0, |it| it.row.memory_size());
            while self.bytes > MAX_BYTES
                && let Some((_, oldest)) = self.entries.pop_first()
            {
                self.bytes -= oldest.row.memory_size();
                recording.add_caveat("the entries of open calls took over 256 MiB, so some returns do not see theirs");
            }
        }
    }
}
