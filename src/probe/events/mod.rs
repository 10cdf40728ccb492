//! Records that come from the machine's events and from no probe.

mod kind;
pub(super) mod markers;
mod samples;

use std::sync::Arc;

pub(crate) use self::kind::{EventKind, PseudoProbes};
use super::jump::Stubs;
use super::notify::Images;

/// Every kind.
pub(crate) fn kinds(images: Images, stubs: Arc<Stubs>, sample_every: Option<u32>) -> Vec<Box<dyn EventKind>> {
    vec![Box::new(markers::Markers { images }), Box::new(samples::Samples { stubs, every: sample_every })]
}
