//! The file of a running recording.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use rustix::fs::Advice;

use super::pending::Batch;
use crate::draft::Draft;
use crate::error::{Context, Result, bail};
use crate::files;
use crate::recording::format::branches::Fact;
use crate::recording::format::catalog::{Catalog, Item, Totals};
use crate::recording::format::model::{End, Header, ModuleId, SiteId};
use crate::recording::format::row::{Entry, Row};
use crate::recording::format::summary::Bounds;
use crate::recording::format::writer::{self, Writer};
use crate::recording::read::Recording;
use crate::recording::read::record::Record;

/// A smaller file is not worth compacting while the guest runs.
const MIN_COMPACTED_LENGTH: u64 = 32 << 20;
/// How many bytes gather before the kernel is asked to write them to the disk.
const WRITE_BACK: u64 = 4 << 20;

pub(super) struct Sink {
    /// `None` for a file without a name.
    pub path: Option<PathBuf>,
    pub writer: Writer<File>,
    catalog: Catalog,
    /// Hits that the file's totals do not show yet.
    unreported: FxHashMap<SiteId, Totals>,
    pub last_seq: u64,
    /// Some module has a limit or was cleared, or some stream of the branch trace keeps only its newest bytes.
    pub evicts: bool,
    /// The length at which to look for evicted rows again.
    pub compact_at: u64,
    /// Up to where the kernel has been asked to write the file out.
    written_back: u64,
    /// Records on their way to subscribers, if there are any.
    pub outbox: Option<Vec<Record>>,
}

impl Sink {
    pub fn create(path: Option<&Path>, header: Header) -> Result<Self> {
        if let Some(path) = path.filter(|path| *path == "-" || fs::metadata(path).is_ok_and(|file| !file.is_file())) {
            bail!("cannot record to {}: it is not a regular file; name one with -o", path.display());
        }
        let resolved = path.map(|path| fs::canonicalize(path).or_else(|_| std::path::absolute(path))).transpose();
        let path = resolved.context(format_args!("cannot write {}", output_name(path)))?;
        let writer = replace(path.as_deref(), None, |file| {
            let mut writer = Writer::new(file)?;
            writer.item(&Item::Header(header.into()))?;
            writer.flush()?;
            Ok(writer)
        })?;
        let (catalog, unreported, compact_at) = (Catalog::default(), FxHashMap::default(), MIN_COMPACTED_LENGTH);
        Ok(Self {
            path,
            writer,
            catalog,
            unreported,
            last_seq: 0,
            evicts: false,
            compact_at,
            written_back: 0,
            outbox: None,
        })
    }

    pub fn name(&self) -> String {
        output_name(self.path.as_deref())
    }

    /// Writes `items`, then the rows of `batch`. Totals and a part-filled segment wait for a `flush`.
    pub fn write(&mut self, items: Vec<Item>, batch: &Batch, flush: bool) -> io::Result<()> {
        for item in items {
            self.item(item)?;
        }
        for (site, totals) in &batch.tallies {
            self.unreported.entry(*site).or_default().add(*totals);
        }
        for table in batch.slices().flatten().flat_map(|block| &block.tables) {
            self.unreported.entry(table.site).or_default().rows += table.rows as u64;
        }
        if flush {
            self.write_totals()?;
        }
        for blocks in batch.slices() {
            let first_seq = self.last_seq + 1;
            self.last_seq += blocks.iter().map(|block| block.rows() as u64).sum::<u64>();
            self.writer.slice(blocks, Bounds { least: first_seq, greatest: self.last_seq }, &self.catalog)?;
            if let Some(outbox) = &mut self.outbox {
                writer::for_each_row(blocks, first_seq, &self.catalog, |entry, site| {
                    outbox.push(Record::new(entry, site, &self.catalog));
                    Ok(())
                })?;
            }
        }
        self.start_write_back();
        if flush { self.writer.flush() } else { Ok(()) }
    }

    /// Writes one row, which is not older than the last.
    pub fn row(&mut self, time_ns: u64, row: Row) -> io::Result<()> {
        let Some(site) = self.catalog.sites.get(&row.site) else { return Ok(()) };
        self.unreported.entry(row.site).or_default().rows += 1;
        self.last_seq += 1;
        self.writer.row(&Entry { seq: self.last_seq, time_ns, row, ..Entry::default() }, site)
    }

    /// Otherwise the end of the run would wait for the whole file to reach the disk.
    fn start_write_back(&mut self) {
        let (start, end) = (self.written_back.min(self.writer.length), self.writer.length);
        if self.path.is_some() && end - start >= WRITE_BACK {
            // This starts writing the pages, and drops only those that are clean already.
            let _ = rustix::fs::fadvise(&self.writer.out, start, (end - start).try_into().ok(), Advice::DontNeed);
            self.written_back = end;
        }
    }

    pub fn item(&mut self, item: Item) -> io::Result<()> {
        self.writer.item(&item)?;
        self.evicts |= match &item {
            Item::Module(_, module) => module.max_records.is_some(),
            Item::Branches(Fact::Stream(_, info)) => info.keep.is_some(),
            Item::Cleared(..) => true,
            _ => false,
        };
        // Only what rows refer to has to stay in memory.
        if let Item::Module(..)
        | Item::Probe(..)
        | Item::Field(..)
        | Item::Place(..)
        | Item::Site(..)
        | Item::Stack(..) = item
        {
            self.catalog.apply(item);
        }
        Ok(())
    }

    fn write_totals(&mut self) -> io::Result<()> {
        let mut changed: Vec<_> = self.unreported.drain().collect();
        changed.sort_unstable_by_key(|(site, _)| *site);
        for (site, more) in changed {
            let totals = self.catalog.totals.entry(site).or_default();
            totals.add(more);
            self.writer.item(&Item::Totals(site, *totals))?;
        }
        Ok(())
    }

    /// What has been written so far.
    pub fn read(&self) -> Result<Recording> {
        let file = self.writer.out.try_clone().context(format_args!("cannot read {}", self.name()))?;
        Recording::read(file, self.writer.length, self.path.clone(), true, &|_| true)
    }

    /// Replaces the file by a copy without the evicted rows, if they are a tenth of all or more.
    ///
    /// A failure leaves the old file, which says the same in more bytes.
    pub fn compact(&mut self) {
        let attempt = self.read().and_then(|recording| {
            if recording.is_worth_compacting() {
                let copy = |file| Ok(recording.copy_unclosed(file, &())?.0);
                self.writer = replace(self.path.as_deref(), Some(&self.writer.out), copy)?;
                self.written_back = 0;
            }
            Ok(())
        });
        if let Err(error) = attempt {
            tracing::warn!("evicted records stay in the file: {error}");
        }
        self.compact_at = MIN_COMPACTED_LENGTH.max(self.writer.length * 2);
    }

    pub fn clear(&mut self, module: ModuleId) -> io::Result<()> {
        self.item(Item::Cleared(module, self.last_seq))?;
        self.writer.flush()
    }

    pub fn close(&mut self, end: End) -> io::Result<()> {
        if self.evicts {
            self.compact();
        }
        self.writer.item(&Item::End(end.into()))?;
        self.writer.close(self.last_seq)?;
        // Some file systems report a full disk only now.
        let synced = if self.path.is_some() { self.writer.out.sync_data() } else { Ok(()) };
        self.unlock();
        synced
    }

    /// Closing the file would not do, since the lock is shared with each `Recording` that was read from it.
    fn unlock(&self) {
        let _ = self.writer.out.unlock();
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.unlock();
    }
}

fn output_name(path: Option<&Path>) -> String {
    path.map_or_else(files::temporary_name, |path| path.display().to_string())
}

/// Starts a new file with `begin`, and only then gives it the name `path`, which no file but `old` may hold locked.
fn replace(
    path: Option<&Path>,
    old: Option<&File>,
    begin: impl FnOnce(File) -> Result<Writer<File>>,
) -> Result<Writer<File>> {
    let attempt = format!("cannot write {}", output_name(path));
    let Some(path) = path else { return begin(files::temporary()?).context(&attempt) };
    let draft = Draft::new(path)?;
    let writer = begin(draft.file.try_clone().context(&attempt)?).context(&attempt)?;
    // It tells a reader that more is to come, and keeps other writers away. Not every file system has locks.
    let _ = writer.out.try_lock();
    draft.publish(old).map(|()| writer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::write::fixture::EXIT;

    #[test]
    fn an_output_is_one_runs_until_its_end() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.gflow");
        let create = || Sink::create(Some(&path), Header::default());
        let assert_taken = || {
            for refusal in [create().map(drop), files::write_whole(&path, |_| Ok(()))] {
                assert!(refusal.unwrap_err().to_string().contains("trace.gflow: another run"));
            }
        };
        let mut first = create().unwrap();
        assert_taken();
        first.writer = replace(Some(&path), Some(&first.writer.out), |file| Ok(Writer::new(file)?)).unwrap();
        assert_taken();
        first.close(EXIT).unwrap();
        let _still_open = first.writer.out.try_clone().unwrap();
        create().unwrap();
    }
}
