//! Opening the recording that a command is given.

use std::path::Path;

use super::{print, progress};
use crate::error::Result;
use crate::recording::{Phase, Recording};
use crate::report::Filter;

/// Opens a recording and passes its warnings on.
pub(super) fn whole(path: &Path) -> Result<Recording> {
    for_filter(path, &Filter::new())
}

/// As [`whole`], but quick for a narrow range, since damage outside the range goes unnoticed.
pub(super) fn for_filter(path: &Path, filter: &Filter) -> Result<Recording> {
    let mut recording = Recording::open_as(path, false, &|summary| filter.may_reach(summary))?;
    print::warnings(&recording);
    recording.progress = progress::show;
    recording.on_caveat = |caveat| print::say(&format!("warning: {caveat}"));
    Ok(recording)
}

/// For a command that sums up records. In a run without probes, they are made from the branch trace.
pub(super) fn for_records(path: &Path) -> Result<Recording> {
    let recording = whole(path)?;
    if recording.has_branch_trace() && recording.accounts().is_empty() { replayed(recording) } else { Ok(recording) }
}

/// For a command about calls or blocks. Where no probe records any, they are made from the branch trace.
pub(super) fn for_calls(path: &Path) -> Result<Recording> {
    let recording = whole(path)?;
    if !recording.has_branch_trace() || recording.catalog.sites.values().any(|site| site.phase == Phase::Enter) {
        return Ok(recording);
    } else if !recording.accounts().is_empty() {
        print::say("no probe records calls or blocks, so these come from the branch trace");
    }
    replayed(recording)
}

fn replayed(recording: Recording) -> Result<Recording> {
    let mut records = recording.branch_trace()?.to_records()?;
    (records.name, records.progress, records.on_caveat) = (recording.name, recording.progress, recording.on_caveat);
    records.notes().iter().for_each(|note| records.add_caveat(note));
    Ok(records)
}
