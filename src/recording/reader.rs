//! Opening a recording, whole or damaged.

use std::fmt;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::account::{self, Account};
use super::branches::Chunks;
use super::catalog::{Catalog, Item};
use super::codec::{self, Undecodable};
use super::eviction;
use super::frame::{self, Body, Frame};
use super::model::{End, Header, ImageInfo, ModuleId};
use super::segment::Summary;
use crate::error::{Context, Error, Result, bail};

const MAX_DAMAGE_WARNINGS: usize = 20;

/// A recording, open for reading. Records stay in the file until they are asked for.
pub struct Recording {
    pub(super) file: File,
    /// The end of the last intact frame, and the number of the next frame of items.
    scanned: (u64, u64),
    /// `None` for a file without a name.
    pub(crate) path: Option<PathBuf>,
    pub(crate) name: String,
    pub(crate) header: Header,
    pub(crate) catalog: Catalog,
    /// The intact frames of each kind.
    pub(super) item_frames: Vec<Frame>,
    pub(super) segments: Vec<Frame>,
    pub(super) chunks: Chunks,
    /// Some items are lost, so rows may refer to what is not there.
    pub(super) has_holes: bool,
    /// Each module's rows up to this seq are evicted.
    pub(super) floors: FxHashMap<ModuleId, u64>,
    /// How many evicted rows are still in the file.
    pub(super) evicted_rows: u64,
    pub(crate) last_seq: u64,
    /// Bit `min(vcpu, 63)` for each vCPU that has a row.
    pub(crate) vcpus: u64,
    accounts: Vec<Account>,
    pub(super) closed: bool,
    warnings: Vec<String>,
    /// Is told, as a cursor moves on, how many segments lie behind it and how many there are.
    pub(crate) progress: fn(u64, u64),
}

type Wanted<'a> = &'a dyn Fn(&Summary) -> bool;

/// Unreadable bytes, and the last seq before them.
struct Damage {
    bytes: Range<u64>,
    after_seq: u64,
}

impl Recording {
    /// Opens and checks the file. A damaged or unfinished one opens with [`warnings`](Self::warnings).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_as(path.as_ref(), false, &|_| true)
    }

    /// Checks only the segments that are `wanted`, and takes the others to be intact.
    pub(crate) fn open_as(path: &Path, is_live: bool, wanted: Wanted<'_>) -> Result<Self> {
        let attempt = format!("cannot read {}", path.display());
        if !fs::metadata(path).context(&attempt)?.is_file() {
            bail!("{attempt}: it is not a regular file");
        }
        let file = File::open(path).context(&attempt)?;
        let length = file.metadata().context(&attempt)?.len();
        Self::read_some(file, length, Some(path.into()), is_live, wanted)
    }

    /// Reads the first `length` bytes. A recording that `is_live` is expected to lack its end.
    pub(super) fn read(file: File, length: u64, path: Option<PathBuf>, is_live: bool) -> Result<Self> {
        Self::read_some(file, length, path, is_live, &|_| true)
    }

    fn read_some(file: File, length: u64, path: Option<PathBuf>, is_live: bool, wanted: Wanted<'_>) -> Result<Self> {
        let mut recording = Self {
            file,
            scanned: (frame::PREAMBLE_SIZE, 0),
            name: name(path.as_deref()),
            path,
            header: Header::default(),
            catalog: Catalog::default(),
            item_frames: Vec::new(),
            segments: Vec::new(),
            chunks: Chunks::default(),
            has_holes: false,
            floors: FxHashMap::default(),
            evicted_rows: 0,
            last_seq: 0,
            vcpus: 0,
            accounts: Vec::new(),
            closed: false,
            warnings: Vec::new(),
            progress: |_, _| {},
        };
        recording.scan(length, is_live, wanted).context(format_args!("cannot read {}", recording.name))?;
        if recording.has_holes {
            recording
                .warnings
                .push("some descriptions of probes and places are lost, with the records that need them".into());
        }
        if !recording.closed && !is_live {
            recording.warn_incomplete();
        }
        recording.settle()?;
        Ok(recording)
    }

    pub(super) fn warn_incomplete(&mut self) {
        let last = self.last_seq;
        self.warnings.push(format!(
            "the recording is incomplete: it is cut off or still being written, and any records after seq {last} are lost"
        ));
    }

    /// Works out which rows are evicted, and the accounts.
    pub(super) fn settle(&mut self) -> Result<()> {
        let census = eviction::census(self)?;
        self.accounts = account::settle(&self.catalog, &census.probes);
        self.evicted_rows = census.probes.values().map(|rows| rows.evicted).sum();
        self.floors = census.floors;
        Ok(())
    }

    /// Takes in the frames that it has not seen yet. The last one of a file that `is_live` may be half written.
    pub(super) fn scan(&mut self, length: u64, is_live: bool, wanted: Wanted<'_>) -> Result<()> {
        frame::check_preamble(&self.file, length)?;
        // Real catalogs compress far less than this; one that is built to fill memory compresses more.
        let mut budget = (32 << 20) + length.saturating_mul(64);
        let (mut intact, mut next_items) = self.scanned;
        let (mut searched, is_first_scan) = (intact, intact == frame::PREAMBLE_SIZE);
        let mut damage = Vec::new();
        while let Some(frame) = Frame::find(&self.file, searched, length)?.filter(|frame| frame.end() <= length) {
            searched = frame.end();
            let Some(summary) = frame.summary(&self.file)? else { continue };
            let is_unwanted =
                frame.kind == frame::ROWS && codec::decode(&summary).is_ok_and(|summary| !wanted(&summary));
            let Some(body) = (if is_unwanted { Some(Body::default()) } else { frame.body(&self.file)? }) else {
                continue;
            };
            if frame.offset > intact {
                damage.push(Damage { bytes: intact..frame.offset, after_seq: self.last_seq });
            }
            intact = frame.end();
            let malformed = |_| Error::new(format!("the frame at byte {} is malformed", frame.offset));
            match frame.kind {
                frame::ITEMS => {
                    let number: u64 = codec::decode(&summary).map_err(malformed)?;
                    if number >= next_items {
                        let remaining = budget.checked_sub(frame.raw_size.into());
                        budget =
                            remaining.ok_or_else(|| Error::new("its catalog is out of all proportion to its size"))?;
                        self.has_holes |= number > next_items;
                        next_items = number.saturating_add(1);
                        self.take_items(frame, &body).map_err(malformed)?;
                    }
                }
                frame::ROWS => {
                    let summary: Summary = codec::decode(&summary).map_err(malformed)?;
                    if summary.seq.0 <= self.last_seq || summary.seq.0 > summary.seq.1 {
                        return Err(malformed(Undecodable::Malformed));
                    }
                    self.report(&mut damage, Some(summary.seq.0 - 1));
                    self.last_seq = summary.seq.1;
                    self.vcpus |= summary.vcpus;
                    self.segments.push(frame);
                }
                frame::BRANCHES => self.chunks.add(frame, &summary).ok_or(Undecodable::Malformed).map_err(malformed)?,
                frame::CLOSE => {
                    let last_seq = codec::decode(&summary).map_err(malformed)?;
                    self.report(&mut damage, Some(last_seq));
                    self.last_seq = self.last_seq.max(last_seq);
                    self.closed = true;
                }
                _ => {}
            }
        }
        self.scanned = (intact, next_items);
        if intact < length && (self.closed || !is_live) {
            damage.push(Damage { bytes: intact..length, after_seq: self.last_seq });
        }
        self.report(&mut damage, self.closed.then_some(self.last_seq));
        // A last frame of items may be lost without a later one to show the gap.
        self.has_holes |= self.closed && self.catalog.end.is_none();
        if is_first_scan {
            self.header = self.catalog.header.take().ok_or_else(|| Error::new("its header is damaged or cut off"))?;
        }
        Ok(())
    }

    fn take_items(&mut self, frame: Frame, body: &Body) -> Result<(), Undecodable> {
        for item in items(&body.expand().ok_or(Undecodable::Malformed)?) {
            self.has_holes |= item.and_then(|item| self.catalog.apply(item)).is_none();
        }
        self.item_frames.push(frame);
        Ok(())
    }

    /// Warns of `damage`, now that the last seq that it could have held is known, or never will be.
    fn report(&mut self, damage: &mut Vec<Damage>, through_seq: Option<u64>) {
        for Damage { bytes, after_seq } in damage.drain(..) {
            let loss = match through_seq {
                Some(last) if last > after_seq => format!("any records with seq {}..{last} are lost", after_seq + 1),
                Some(_) => "they held no records".into(),
                None => format!("any records after seq {after_seq} are lost"),
            };
            if self.warnings.len() < MAX_DAMAGE_WARNINGS {
                self.warnings.push(format!("bytes {}..{} are damaged or cut off; {loss}", bytes.start, bytes.end - 1));
            } else if self.warnings.len() == MAX_DAMAGE_WARNINGS {
                self.warnings.push("there is more damage; each probe's account shows what it lost".into());
            }
        }
    }

    /// The error for a frame that was intact when the file was opened.
    pub(super) fn unreadable(&self, frame: &Frame) -> Error {
        Error::new(format!("cannot read {}: the frame at byte {} is malformed or has changed", self.name, frame.offset))
    }

    pub(super) fn summary(&self, frame: &Frame) -> Result<Summary> {
        let bytes = frame.summary(&self.file).context(format_args!("cannot read {}", self.name))?;
        bytes.and_then(|bytes| codec::decode(&bytes).ok()).ok_or_else(|| self.unreadable(frame))
    }

    /// The seq of the first and last row of each segment.
    pub(crate) fn seq_ranges(&self) -> impl DoubleEndedIterator<Item = Result<std::ops::RangeInclusive<u64>>> {
        self.segments.iter().map(|frame| self.summary(frame).map(|summary| summary.seq.0..=summary.seq.1))
    }

    pub(super) fn body(&self, frame: &Frame) -> Result<Vec<u8>> {
        let body = frame.body(&self.file).context(format_args!("cannot read {}", self.name))?;
        body.and_then(|body| body.expand()).ok_or_else(|| self.unreadable(frame))
    }

    /// Whether the file is finished and undamaged.
    pub fn is_complete(&self) -> bool {
        self.closed && self.warnings.is_empty()
    }

    /// What is wrong with the file, and what is lost by it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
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

    /// How many records there are.
    pub fn record_count(&self) -> u64 {
        self.accounts.iter().map(|account| account.recorded).sum()
    }

    /// The guest's images, with the generated code that it named.
    pub fn images(&self) -> &[ImageInfo] {
        &self.catalog.images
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

/// What messages call the recording at `path`.
pub(super) fn name(path: Option<&Path>) -> String {
    path.map_or_else(|| "the temporary recording".into(), |path| path.display().to_string())
}

/// The items in a frame's body, stepping over unknown kinds. `None` stands for one that cannot be read.
pub(super) fn items(mut body: &[u8]) -> impl Iterator<Item = Option<Item>> {
    let sized = std::iter::from_fn(move || {
        (!body.is_empty()).then(|| codec::take_sized(&mut body).unwrap_or_else(|| &std::mem::take(&mut body)[..0]))
    });
    sized.filter_map(|bytes| match codec::decode(bytes) {
        Err(Undecodable::UnknownVariant("Item")) => None,
        decoded => Some(decoded.ok()),
    })
}
