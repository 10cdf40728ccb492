//! Standard error. Once a run handles SIGINT, a write that blocks on a full pipe would make Ctrl-C useless.

use std::io::{self, Write};

#[cfg(feature = "kvm")]
use crate::tracer::BackgroundWriter;

#[cfg(feature = "kvm")]
static RELAY: std::sync::OnceLock<BackgroundWriter> = std::sync::OnceLock::new();

/// Sends all later messages through `background_writer`.
#[cfg(feature = "kvm")]
pub(super) fn divert(background_writer: BackgroundWriter) {
    let _ = RELAY.set(background_writer);
}

pub(super) fn open() -> Box<dyn Write> {
    #[cfg(feature = "kvm")]
    if let Some(background_writer) = RELAY.get() {
        return Box::new(background_writer.clone());
    }
    Box::new(io::stderr())
}

/// Waits for the messages that are on their way.
pub(super) fn finish() {
    #[cfg(feature = "kvm")]
    RELAY.get().map(BackgroundWriter::finish);
}
