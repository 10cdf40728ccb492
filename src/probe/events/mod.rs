//! Records that come from the machine's events: those of event probes, markers and samples.

mod accesses;
mod backlog;
mod crossings;
mod gates;
mod kind;
pub(super) mod markers;
mod probes;
mod samples;
mod system_calls;

use std::sync::Arc;

pub(crate) use self::kind::{EventKind, PseudoProbes};
pub(crate) use self::probes::{EventProbes, SharedEvents};
use super::jump::Stubs;
use super::notify::Images;

/// Every kind.
pub(crate) fn kinds(images: Images, stubs: Arc<Stubs>, sample_every: Option<u32>) -> Vec<Box<dyn EventKind>> {
    vec![Box::new(markers::Markers { images }), Box::new(samples::Samples { stubs, every: sample_every })]
}
