//! Standard error. Once a run handles SIGINT, a write that blocks on a full pipe would make Ctrl-C useless.

use std::io::{self, Write};

#[cfg(feature = "kvm")]
use crate::tracer::Relay;

#[cfg(feature = "kvm")]
static RELAY: std::sync::OnceLock<Relay> = std::sync::OnceLock::new();

/// Sends all later messages through `relay`.
#[cfg(feature = "kvm")]
pub(super) fn divert(relay: Relay) {
    let _ = RELAY.set(relay);
}

pub(super) fn open() -> Box<dyn Write> {
    #[cfg(feature = "kvm")]
    if let Some(relay) = RELAY.get() {
        return Box::new(relay.clone());
    }
    Box::new(io::stderr())
}

/// Waits for the messages that are on their way.
pub(super) fn finish() {
    #[cfg(feature = "kvm")]
    RELAY.get().map(Relay::finish);
}
