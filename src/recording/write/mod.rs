//! Making a recording: the [`recorder`] for a running guest, and the [`composer`] for records from elsewhere.

pub(super) mod chunker;
pub(super) mod composer;
#[cfg(test)]
pub(crate) mod fixture;
pub(super) mod pending;
pub(super) mod recorder;
mod registry;
mod sink;
#[cfg(test)]
mod tests;
mod writer_thread;
