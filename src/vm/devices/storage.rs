//! The file behind a disk or a CD.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashSet;

use crate::error::{Context, Result, bail};
use crate::files;
use crate::sync::lock;

pub(in crate::vm) const SECTOR: u64 = 512;
/// The overlay takes over so many bytes at a time.
const BLOCK: u64 = 4096;

/// What becomes of the guest's writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::vm) enum Writes {
    Refused,
    /// The guest reads them back, but the file stays as it is.
    ThrownAway,
    Kept,
}

/// Counts the guest's requests to all its drives and shared folders. Nothing is ordered by it.
#[derive(Clone, Default)]
pub(crate) struct Activity(Arc<AtomicU64>);

impl Activity {
    pub(super) fn note(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn requests(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(in crate::vm) struct Storage {
    file: File,
    /// Past this, the last sector reads as zeros.
    pub file_size: u64,
    pub writes: Writes,
    /// A sparse file, and the numbers of the blocks that it has.
    overlay: Option<(File, Mutex<FxHashSet<u64>>)>,
    activity: Activity,
}

impl Storage {
    pub fn open(path: &Path, writes: Writes, activity: Activity) -> Result<Self> {
        let attempt = format!("cannot use {} as a disk", path.display());
        let kind = fs::metadata(path).context(&attempt)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            bail!("{attempt}: it is neither a file nor a block device; give a raw disk image");
        }
        let mut file = File::options().read(true).write(writes == Writes::Kept).open(path).context(&attempt)?;
        let file_size = file.seek(SeekFrom::End(0)).context(&attempt)?;
        let overlay = (writes == Writes::ThrownAway).then(files::temporary).transpose()?;
        Ok(Self { file, file_size, writes, overlay: overlay.map(|file| (file, Mutex::default())), activity })
    }

    pub fn size(&self) -> u64 {
        self.file_size.next_multiple_of(SECTOR)
    }

    fn read_file(&self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (present, missing) =
            bytes.split_at_mut(self.file_size.saturating_sub(start).min(bytes.len() as u64) as usize);
        missing.fill(0);
        // A kept write may have completed the last sector.
        let _ = self.file.read_at(missing, self.file_size.max(start));
        self.file.read_exact_at(present, start)
    }

    /// The caller keeps within the size.
    pub fn read(&self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.activity.note();
        self.read_file(start, bytes)?;
        let Some((overlay, blocks)) = &self.overlay else { return Ok(()) };
        let (end, blocks) = (start + bytes.len() as u64, lock(blocks));
        (start / BLOCK..end.div_ceil(BLOCK)).filter(|block| blocks.contains(block)).try_for_each(|block| {
            let (from, to) = (start.max(block * BLOCK), end.min((block + 1) * BLOCK));
            overlay.read_exact_at(&mut bytes[(from - start) as usize..(to - start) as usize], from)
        })
    }

    pub fn write(&self, start: u64, bytes: &[u8]) -> io::Result<()> {
        self.activity.note();
        let Some((overlay, blocks)) = &self.overlay else { return self.file.write_all_at(bytes, start) };
        let (mut blocks, mut old) = (lock(blocks), [0; BLOCK as usize]);
        for block in start / BLOCK..(start + bytes.len() as u64).div_ceil(BLOCK) {
            if !blocks.contains(&block) {
                self.read_file(block * BLOCK, &mut old).and_then(|()| overlay.write_all_at(&old, block * BLOCK))?;
                blocks.insert(block);
            }
        }
        overlay.write_all_at(bytes, start)
    }

    pub fn flush(&self) -> io::Result<()> {
        if self.writes == Writes::Kept { self.file.sync_data() } else { Ok(()) }
    }
}
