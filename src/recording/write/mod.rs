//! Making a recording: the [`recorder`] for a running guest, and the [`composer`] for records from elsewhere.

pub(super) mod chunker;
pub(super) mod composer;
#[cfg(test)]
pub(crate) mod fixture;
mod queue;
pub(super) mod recorder;
mod registry;
mod sink;
#[cfg(test)]
mod tests;
mod vcpu_queues;
mod writer_thread;
