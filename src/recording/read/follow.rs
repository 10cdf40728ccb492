//! Keeping up with a recording that is still being written.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::Recording;
use crate::error::{Result, bail};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A file that no run has open may still grow, as while it is copied from another machine.
const GRACE: Duration = Duration::from_secs(3);

/// Calls `take` with a recording of the records so far, and then of each further batch, for as long as it returns true.
///
/// It also says whether that is the last batch. Of a batch's accounts, only `recorded` means anything.
pub(crate) fn follow(path: &Path, mut take: impl FnMut(&Recording, bool) -> Result<bool>) -> Result<Recording> {
    let (mut recording, mut last_activity) = (Recording::open_as(path, true, &|_| true)?, Instant::now());
    let mut wants_more = take(&recording, recording.closed)?;
    let mut length = 0;
    while wants_more && !recording.closed {
        std::thread::sleep(POLL_INTERVAL);
        let file = recording.file.metadata()?;
        if has_writer(&recording.file) {
            last_activity = Instant::now();
        }
        if fs::metadata(path).is_ok_and(|named| named.ino() != file.ino()) {
            (recording, length) = (reopen(path, &recording)?, 0);
        } else if file.len() != length {
            length = file.len();
            catch_up(&mut recording, length)?;
        } else if last_activity.elapsed() > GRACE {
            catch_up(&mut recording, length)?;
            recording.warn_incomplete();
            take(&recording, true)?;
            break;
        } else {
            continue;
        }
        wants_more = take(&recording, recording.closed)?;
        last_activity = Instant::now();
    }
    Ok(recording)
}

/// A run keeps its recording locked.
fn has_writer(file: &File) -> bool {
    matches!(file.try_lock_shared().map(|()| file.unlock()), Err(TryLockError::WouldBlock))
}

/// Forgets the segments that have been read, and finds those after them.
fn catch_up(recording: &mut Recording, length: u64) -> Result<()> {
    recording.segments.clear();
    recording.scan(length, true, &|_| true, &[])?;
    recording.count_rows()
}

/// A run replaces its file to be rid of evicted records.
fn reopen(path: &Path, old: &Recording) -> Result<Recording> {
    let mut new = Recording::open_as(path, true, &|_| true)?;
    if new.run_id() != old.run_id() {
        bail!("another run has replaced {}; start again to follow that one", path.display());
    }
    // What has been seen is as good as evicted.
    for module in new.catalog.modules.keys() {
        let last = new.catalog.cleared.entry(*module).or_default();
        *last = old.last_seq.max(*last);
    }
    new.count_rows().map(|()| new)
}
