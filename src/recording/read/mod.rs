//! Opening a recording, whole or damaged.

pub(super) mod account;
pub(super) mod chunks;
mod copy;
pub(super) mod count;
pub(super) mod cursor;
mod eviction;
pub(super) mod follow;
pub(super) mod graphs;
pub(super) mod open_entries;
pub(super) mod record;
mod scan;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use self::account::Account;
use self::chunks::{Chunk, Chunks};
use self::eviction::RowCounts;
use super::format::branches::{SidebandEvent, SidebandRecord};
use super::format::catalog::Catalog;
use super::format::codec;
use super::format::frame::{self, Body, Frame};
use super::format::index::{self, Run};
use super::format::model::{End, Header, ImageInfo, ModuleId, ProbeId};
use super::format::row::Entry;
use super::format::segment::Decoder;
use super::format::summary::Summary;
use super::format::timeline::{Change, Transition};
use crate::error::{Context, Error, Result, bail};
use crate::sync::lock;

/// A recording, open for reading. Records stay in the file until they are asked for.
pub struct Recording {
    file: File,
    /// The end of the last intact frame, and the number of the next frame of items.
    scanned: (u64, u64),
    /// `None` for a file without a name.
    pub(crate) path: Option<PathBuf>,
    pub(crate) name: String,
    pub(crate) header: Header,
    pub(crate) catalog: Catalog,
    /// The intact frames of each kind.
    item_frames: Vec<Frame>,
    segments: Vec<Frame>,
    /// The runs of segments that are not among those, because they are not wanted.
    skipped: Vec<Summary>,
    chunks: Chunks,
    /// Some items are lost, so rows may refer to what is not there.
    has_holes: bool,
    /// The seq of each module's last evicted row.
    last_evicted: FxHashMap<ModuleId, u64>,
    /// How many evicted rows are still in the file.
    evicted_rows: u64,
    pub(crate) last_seq: u64,
    /// Bit `min(vcpu, 63)` for each vCPU that has a row.
    pub(crate) vcpus: u64,
    accounts: Vec<Account>,
    closed: bool,
    warnings: Vec<String>,
    /// Is told, as a cursor moves on, how many segments lie behind it and how many there are.
    pub(crate) progress: fn(u64, u64),
    caveats: Mutex<BTreeSet<String>>,
    /// Is told of each new caveat.
    pub(crate) on_caveat: fn(&str),
}

type Wanted<'a> = &'a dyn Fn(&Summary) -> bool;

impl Recording {
    /// Opens and checks the file. A damaged or unfinished one opens with [`warnings`](Self::warnings).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_as(path.as_ref(), false, &|_| true)
    }

    /// Checks only the segments that are `wanted`, and takes the others to be intact. Their rows may then be out of reach.
    pub(crate) fn open_as(path: &Path, is_live: bool, wanted: Wanted<'_>) -> Result<Self> {
        let attempt = format!("cannot read {}", path.display());
        if !fs::metadata(path).context(&attempt)?.is_file() {
            bail!("{attempt}: it is not a regular file");
        }
        let file = File::open(path).context(&attempt)?;
        let length = file.metadata().context(&attempt)?.len();
        Self::read(file, length, Some(path.into()), is_live, wanted)
    }

    /// Reads the first `length` bytes. A recording that `is_live` is expected to lack its end.
    pub(super) fn read(file: File, length: u64, path: Option<PathBuf>, is_live: bool, wanted: Wanted) -> Result<Self> {
        // Whatever keeps the index from being read shows again in the scan.
        let mut unwanted = if is_live { Vec::new() } else { index::read(&file, length).unwrap_or_default() };
        unwanted.retain(|run| !wanted(&run.summary));
        let mut recording = Self::scanned(file, length, path, is_live, wanted, &unwanted)?;
        let Catalog { modules, cleared, .. } = &recording.catalog;
        let evicts = !cleared.is_empty() || modules.values().any(|module| module.max_records.is_some());
        // Which rows count then depends on each segment.
        if !recording.skipped.is_empty() && (evicts || recording.has_holes) {
            recording = Self::scanned(recording.file, length, recording.path, is_live, wanted, &[])?;
        }
        recording.count_rows().map(|()| recording)
    }

    fn scanned(
        file: File,
        length: u64,
        path: Option<PathBuf>,
        is_live: bool,
        wanted: Wanted,
        unwanted: &[Run],
    ) -> Result<Self> {
        let mut recording = Self {
            file,
            scanned: (frame::PREAMBLE_SIZE, 0),
            name: path.as_ref().map_or_else(|| "the temporary recording".into(), |path| path.display().to_string()),
            path,
            header: Header::default(),
            catalog: Catalog::default(),
            item_frames: Vec::new(),
            segments: Vec::new(),
            skipped: Vec::new(),
            chunks: Chunks::default(),
            has_holes: false,
            last_evicted: FxHashMap::default(),
            evicted_rows: 0,
            last_seq: 0,
            vcpus: 0,
            accounts: Vec::new(),
            closed: false,
            warnings: Vec::new(),
            progress: |_, _| {},
            caveats: Mutex::default(),
            on_caveat: |_| {},
        };
        recording.scan(length, is_live, wanted, unwanted).context(format_args!("cannot read {}", recording.name))?;
        if recording.has_holes {
            let warning = "some descriptions of probes and places are lost, with the records that need them";
            recording.warnings.push(warning.into());
        }
        if !recording.closed && !is_live {
            recording.warn_incomplete();
        }
        Ok(recording)
    }

    fn warn_incomplete(&mut self) {
        let last = self.last_seq;
        self.warnings.push(format!(
            "the recording is incomplete: it is cut off or still being written, and any records after seq {last} are lost"
        ));
    }

    /// Works out which rows are evicted, and the accounts. It decodes only the segments that are partly evicted.
    fn count_rows(&mut self) -> Result<()> {
        let mut counts = RowCounts::new(&self.catalog);
        for summary in &self.skipped {
            summary.probes.iter().for_each(|&(probe, rows)| counts.count(probe, rows.into(), summary.seq.greatest));
        }
        for frame in self.segments.iter().rev() {
            let summary = self.summary(frame)?;
            if self.has_holes || counts.splits(&summary) {
                self.readable_rows(frame, &summary)?
                    .into_iter()
                    .rev()
                    .for_each(|(seq, probe)| counts.count(probe, 1, seq));
            } else {
                summary.probes.iter().for_each(|&(probe, rows)| counts.count(probe, rows.into(), summary.seq.greatest));
            }
        }
        self.accounts = account::all(&self.catalog, &counts.probes);
        self.evicted_rows = counts.probes.values().map(|rows| rows.evicted).sum();
        self.last_evicted = counts.last_evicted;
        Ok(())
    }

    fn is_evicted(&self, probe: ProbeId, seq: u64) -> bool {
        let last = self.catalog.probes.get(&probe).and_then(|probe| self.last_evicted.get(&probe.module_id));
        last.is_some_and(|last| seq <= *last)
    }

    fn readable_rows(&self, frame: &Frame, summary: &Summary) -> Result<Vec<(u64, ProbeId)>> {
        let (mut decoder, mut entry, mut rows) = (self.decoder(frame, summary)?, Entry::default(), Vec::new());
        while let Some(site) = decoder.next(&mut entry).map_err(|_| self.unreadable(frame))? {
            if self.catalog.explains(&entry.row) {
                rows.push((entry.seq, site.probe));
            }
        }
        Ok(rows)
    }

    fn decoder(&self, frame: &Frame, summary: &Summary) -> Result<Decoder<'_>> {
        Ok(Decoder::new(frame.kind, summary, self.body(frame)?, &self.catalog))
    }

    /// The error for a frame that was intact when the file was opened.
    fn unreadable(&self, frame: &Frame) -> Error {
        Error::new(format!("cannot read {}: the frame at byte {} is malformed or has changed", self.name, frame.offset))
    }

    fn summary(&self, frame: &Frame) -> Result<Summary> {
        let bytes = frame.summary(&self.file).context(format_args!("cannot read {}", self.name))?;
        bytes.and_then(|bytes| codec::decode(&bytes).ok()).ok_or_else(|| self.unreadable(frame))
    }

    /// The seq of the first and last row of each segment.
    pub(crate) fn seq_ranges(&self) -> impl DoubleEndedIterator<Item = Result<std::ops::RangeInclusive<u64>>> {
        self.segments.iter().map(|frame| self.summary(frame).map(|summary| summary.seq.least..=summary.seq.greatest))
    }

    fn body(&self, frame: &Frame) -> Result<Vec<u8>> {
        let body = frame.body(&self.file).context(format_args!("cannot read {}", self.name))?;
        body.and_then(Body::expand).ok_or_else(|| self.unreadable(frame))
    }

    /// The offset at which what is kept of `stream` starts, and the chunks that hold it.
    pub(crate) fn chunks(&self, stream: u32) -> (u64, &[Chunk]) {
        self.chunks.kept(&self.catalog, stream)
    }

    pub(crate) fn read_chunk(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        self.body(&chunk.frame)
    }

    /// Whether evicted rows, or evicted chunks, are more than a tenth of those that are kept.
    pub(super) fn is_worth_compacting(&self) -> bool {
        self.evicted_rows > self.record_count() / 10 || self.chunks.are_stale(&self.catalog)
    }

    /// Whether the file is finished and undamaged.
    pub fn is_complete(&self) -> bool {
        self.closed && self.warnings.is_empty()
    }

    /// Whether it has its last frame, whatever lies before that.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    /// What is wrong with the file, and what is lost by it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What the reports and exports made from it so far had to leave out, as at one of their limits.
    pub fn caveats(&self) -> Vec<String> {
        lock(&self.caveats).iter().cloned().collect()
    }

    pub(crate) fn add_caveat(&self, caveat: &str) {
        let is_known = lock(&self.caveats).contains(caveat);
        if !is_known && lock(&self.caveats).insert(caveat.into()) {
            (self.on_caveat)(caveat);
        }
    }

    /// What guestflow had to say while it recorded.
    pub fn notes(&self) -> &[String] {
        &self.catalog.notes
    }

    /// How the guest ended, if the recording gets that far.
    pub fn end(&self) -> Option<&End> {
        self.catalog.end.as_ref()
    }

    /// What became of each probe's hits, in the order in which the probes were added.
    pub fn accounts(&self) -> &[Account] {
        &self.accounts
    }

    /// The account of the first probe with this name.
    pub fn account(&self, probe: &str) -> Option<&Account> {
        self.accounts.iter().find(|account| account.name == probe)
    }

    /// Whether some records that the probe made are not in the file.
    pub(crate) fn lacks_rows_of(&self, probe: ProbeId) -> bool {
        let account = self.accounts.binary_search_by_key(&probe, |account| account.probe).map(|at| &self.accounts[at]);
        account.is_ok_and(|it| it.evicted > 0 || it.dropped > 0) || self.catalog.absent.contains_key(&probe)
    }

    /// How many records there are.
    pub fn record_count(&self) -> u64 {
        self.accounts.iter().map(|account| account.recorded).sum()
    }

    /// The guest's images, with the generated code that it named.
    pub fn images(&self) -> &[ImageInfo] {
        &self.catalog.images
    }

    /// Which task and address space ran on each vCPU, and which images came and went, in order of time.
    ///
    /// It has every switch of a Linux guest's tasks. Other changes show at the next hit, or within 50 ms.
    pub fn timeline(&self) -> &[Transition] {
        &self.catalog.timeline
    }

    /// Whether records may have a [`Task`]. Those made from a branch trace have its switches instead of a timeline.
    pub(crate) fn has_tasks(&self) -> bool {
        let is_switch = |record: &SidebandRecord| matches!(record.event, SidebandEvent::Switch { .. });
        self.timeline_has_tasks() || self.catalog.branches.sideband.iter().any(is_switch)
    }

    pub(crate) fn timeline_has_tasks(&self) -> bool {
        self.timeline().iter().any(|entry| matches!(entry.change, Change::Switch { task: Some(_), .. }))
    }

    /// Sixteen hex digits that tell this run from others, and that its snapshots and filtered copies share.
    pub fn run_id(&self) -> String {
        let Header { started_unix_ns, command_line, properties, exit_cost_ns, .. } = &self.header;
        let sum = crc32fast::hash(&codec::encode(&(started_unix_ns, command_line, properties, exit_cost_ns)));
        format!("{:016x}", u64::from(sum) << 32 ^ started_unix_ns)
    }

    /// The command that made the recording.
    pub fn command_line(&self) -> &[String] {
        &self.header.command_line
    }

    /// Facts about the host, as keys and values.
    pub fn properties(&self) -> &[(String, String)] {
        &self.header.properties
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").field("name", &self.name).field("end", &self.end()).finish_non_exhaustive()
    }
}
