//! Standard error. Once a run handles SIGINT, a write that blocks on a full pipe would make Ctrl-C useless.

use std::io::{self, Write};

#[cfg(feature = "kvm")]
use crate::tracer::BackgroundWriter;

#[cfg(feature = "kvm")]
static WRITER: std::sync::OnceLock<BackgroundWriter> = std::sync::OnceLock::new();

/// Sends all later messages through `writer`.
#[cfg(feature = "kvm")]
pub(super) fn divert(writer: BackgroundWriter) {
    let _ = WRITER.set(writer);
}

pub(super) fn open() -> Box<dyn Write> {
    #[cfg(feature = "kvm")]
    if let Some(writer) = WRITER.get() {
        return Box::new(writer.clone());
    }
    Box::new(io::stderr())
}

/// Waits for the messages that are on their way.
pub(super) fn finish() {
    #[cfg(feature = "kvm")]
    WRITER.get().map(BackgroundWriter::finish);
}
