//! What ran where and when, beside the records.

use std::fmt;

use bincode::{Decode, Encode};

use super::model::ImageInfo;
use crate::addr::PhysAddr;

/// A thread of the guest's operating system.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct Task {
    /// The id of its process.
    pub pid: u32,
    /// Its own id.
    pub tid: u32,
    /// Its name.
    pub comm: String,
}

/// `comm pid`, with `/tid` for any thread but a process's first.
impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.comm, self.pid)?;
        if self.tid == self.pid { Ok(()) } else { write!(f, "/{}", self.tid) }
    }
}

/// One entry of a recording's [timeline](crate::Recording::timeline).
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct Transition {
    /// Nanoseconds since the guest started, on the clock of the records.
    pub time_ns: u64,
    /// The vCPU on which it was seen.
    pub vcpu: u32,
    /// What changed.
    pub change: Change,
}

/// What a [`Transition`] is about.
// The order of the variants is the file format: only append to it.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub enum Change {
    /// The vCPU runs something else from now on.
    #[non_exhaustive]
    Switch {
        /// The task, if guestflow knows the guest's operating system.
        task: Option<Task>,
        /// The root of the page tables.
        space: PhysAddr,
    },
    /// Code has come into memory.
    Load(ImageInfo),
    /// It has gone.
    Unload(ImageInfo),
}

impl Change {
    pub(crate) fn loaded(&self) -> Option<&ImageInfo> {
        if let Self::Load(image) = self { Some(image) } else { None }
    }
}
