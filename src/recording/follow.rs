//! Keeping up with a recording that is still being written.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::reader::Recording;
use crate::error::{Result, bail};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A file that no run has open may still grow, as while it is copied from another machine.
const GRACE: Duration = Duration::from_secs(3);

/// Calls `take` with a recording of the records so far, and then of each further batch, for as long as it returns true.
///
/// It also says whether that is the last batch. Each has its probes and places, but not their accounts.
pub(crate) fn follow(path: &Path, mut take: impl FnMut(&Recording, bool) -> Result<bool>) -> Result<Recording> {
    let (mut recording, mut last_sign_of_life) = (Recording::open_as(path, true)?, Instant::now());
    let mut length = 0;
    loop {
        let is_last = recording.closed || last_sign_of_life.elapsed() > GRACE;
        if is_last && !recording.closed {
            recording.warn_incomplete();
        }
        if !take(&recording, is_last)? || is_last {
            return Ok(recording);
        }
        std::thread::sleep(POLL_INTERVAL);
        let inode = recording.file.metadata()?.ino();
        if fs::metadata(path).is_ok_and(|file| file.ino() != inode) {
            recording = reopen(path, &recording)?;
        } else {
            catch_up(&mut recording)?;
        }
        let earlier = std::mem::replace(&mut length, recording.file.metadata()?.len());
        if earlier != length || has_writer(&recording.file) {
            last_sign_of_life = Instant::now();
        }
    }
}

/// A run keeps its recording locked.
fn has_writer(file: &File) -> bool {
    matches!(file.try_lock_shared().map(|()| file.unlock()), Err(TryLockError::WouldBlock))
}

/// Forgets the segments that have been read, and finds those after them.
fn catch_up(recording: &mut Recording) -> Result<()> {
    recording.segments.clear();
    recording.scan(recording.file.metadata()?.len(), true)?;
    recording.settle()
}

/// A run replaces its file to be rid of evicted records.
fn reopen(path: &Path, old: &Recording) -> Result<Recording> {
    let mut new = Recording::open_as(path, true)?;
    if new.run_id() != old.run_id() {
        bail!("another run has replaced {}; start again to follow that one", path.display());
    }
    // What has been seen is as good as evicted.
    for module in new.catalog.modules.keys() {
        let floor = new.floors.entry(*module).or_default();
        *floor = old.last_seq.max(*floor);
    }
    new.evicted_rows = new.evicted_rows.max(1);
    Ok(new)
}
