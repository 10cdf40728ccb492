//! Copying a recording with some of its rows: for an export, and to be rid of evicted ones.

use std::collections::BTreeMap;
use std::io::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cursor::{Cursor, Selection};
use super::{Recording, scan};
use crate::error::Result;
use crate::files::{self, Named};
use crate::recording::format::catalog::{Absent, Item};
use crate::recording::format::model::ProbeId;
use crate::recording::format::writer::Writer;
use crate::recording::{Entry, Site};

/// The rows of some probes.
impl Selection for FxHashSet<ProbeId> {
    fn includes(&self, _: &Entry, site: &Site) -> bool {
        self.contains(&site.probe)
    }
}

impl Recording {
    /// A temporary copy with the records of `module` alone.
    pub(crate) fn of_module(&self, module: &str) -> Result<Self> {
        let accounts = self.accounts().iter().filter(|account| account.module == module);
        let (file, probes) = (files::temporary()?, FxHashSet::from_iter(accounts.map(|account| account.probe)));
        self.copy(&mut Named::new(&file, files::temporary_name()), &probes)?;
        let length = file.metadata()?.len();
        Self::read(file, length, None, true, &|_| true)
    }

    /// Writes a recording of the selected rows, and returns how many they are. The others count as filtered.
    pub(crate) fn copy(&self, out: &mut dyn Write, selection: &impl Selection) -> Result<u64> {
        let (mut writer, rows) = self.copy_unclosed(out, selection)?;
        for warning in self.warnings() {
            writer.item(&Item::Note(format!("in the original, {warning}")))?;
        }
        if let Some(end) = self.end() {
            writer.item(&Item::End(end.clone().into()))?;
        }
        // A copy must not pass for more complete than its original.
        if self.is_complete() {
            writer.close(self.last_seq)?
        } else {
            writer.flush()?
        }
        Ok(rows)
    }

    pub(in crate::recording) fn copy_unclosed<W: Write>(
        &self,
        out: W,
        selection: &impl Selection,
    ) -> Result<(Writer<W>, u64)> {
        let mut writer = Writer::new(out)?;
        for frame in &self.item_frames {
            for item in scan::items(&self.body(frame)?).flatten() {
                if !matches!(item, Item::Totals(..) | Item::Absent(..) | Item::NeverReturned(_) | Item::End(_)) {
                    writer.item(&item)?;
                }
            }
        }
        for (site, totals) in self.catalog.totals.iter().collect::<BTreeMap<_, _>>() {
            writer.item(&Item::Totals(*site, *totals))?;
        }

        for chunk in self.chunks.all_kept(&self.catalog) {
            writer.chunk(chunk.head, &self.read_chunk(chunk)?)?;
        }

        let (mut cursor, mut copied) = (Cursor::new(self), FxHashMap::<ProbeId, u64>::default());
        while let Some((entry, site)) = cursor.next(selection)? {
            if let Some(id) = entry.row.id().filter(|_| self.catalog.never_returned(&entry.row, site)) {
                writer.item(&Item::NeverReturned(id))?;
            }
            writer.row(entry, site)?;
            *copied.entry(site.probe).or_default() += 1;
        }

        for account in self.accounts() {
            let earlier = self.catalog.absent.get(&account.probe).map_or(0, |absent| absent.filtered);
            let left_out = account.recorded.saturating_sub(copied.get(&account.probe).copied().unwrap_or(0));
            let absent = Absent { evicted: account.evicted, filtered: earlier.saturating_add(left_out) };
            if absent.evicted > 0 || absent.filtered > 0 {
                writer.item(&Item::Absent(account.probe, absent))?;
            }
        }
        writer.flush()?;
        Ok((writer, copied.values().sum()))
    }
}
