//! What several commands print.

use std::io::{self, Write};
use std::os::fd::AsFd;

use super::{progress, stderr};
use crate::error::Result;
use crate::files::{self, Named};
use crate::recording::Recording;
use crate::report::NoMatch;
use crate::text;

/// The exit status when guestflow itself fails.
pub(super) const FAILURE: u8 = 125;

/// Writes guestflow's own words to standard error, which may be closed.
pub(super) fn say(message: &str) {
    let _ = progress::suspend(|| writeln!(stderr::open(), "guestflow: {}", text::printable_lines(message)));
}

/// Runs `write` on buffered standard output, and gives the exit status of success.
pub(super) fn to_stdout<T>(write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<u8> {
    files::write_buffered(Named::new(progress::Stdout(io::stdout().lock()), files::STDOUT), write).map(|_| 0)
}

/// The width of standard output.
pub(super) fn width() -> Option<usize> {
    width_of(io::stdout())
}

/// The columns of the terminal, else COLUMNS. Output that goes elsewhere is not cut to a width.
pub(super) fn width_of(stream: impl AsFd) -> Option<usize> {
    let terminal = terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into());
    terminal.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).filter(|columns| *columns > 0)
}

/// Says what is wrong with the file.
pub(super) fn warnings(recording: &Recording) {
    for warning in recording.warnings() {
        say(&format!("warning: {}: {warning}", recording.name));
    }
}

/// Says why a filter has matched nothing.
pub(super) fn no_match(NoMatch { is_impossible, why, .. }: &NoMatch) {
    why.lines().for_each(|line| say(&format!("{}{line}", if *is_impossible { "warning: " } else { "" })));
}
