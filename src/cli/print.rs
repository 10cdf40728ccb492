//! What several commands print.

use std::io::Write;
use std::os::fd::AsFd;

use crate::error::Result;
use crate::recording::Recording;
use crate::report::{self, Filter, info};

/// How many probes the summary of a run lists.
const SUMMARY_PROBES: usize = 30;

/// The columns of the terminal, else COLUMNS. Output that goes elsewhere is not cut to a width.
pub(crate) fn width() -> Option<usize> {
    width_of(std::io::stdout())
}

/// The same for standard error.
pub(crate) fn error_width() -> Option<usize> {
    width_of(std::io::stderr())
}

fn width_of(stream: impl AsFd) -> Option<usize> {
    let terminal = terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into());
    terminal.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).filter(|columns| *columns > 0)
}

/// How the guest ended, the notes, and each probe's account.
pub(crate) fn summary(recording: &Recording, out: &mut dyn Write) -> Result<()> {
    info::summary(recording, SUMMARY_PROBES, width(), out)
}

/// The state of a crashed guest and its last records. Nothing for a guest that did not crash.
pub(crate) fn crash_report(recording: &Recording, out: &mut dyn Write) -> Result<()> {
    report::crash::write(recording, width(), out)
}

/// The first `limit` matching records.
pub(crate) fn table(recording: &Recording, filter: &Filter, limit: usize, out: &mut dyn Write) -> Result<()> {
    report::table::write(recording.records(filter)?.take(limit), width(), out)
}
