//! From the registers and memory at a hit, of a stopped vCPU or from a log, to a row of the recording.

mod admission;
mod calls;
mod chain;
mod context;
mod direct;
mod handler;
mod logged;
mod occurrences;
mod open_calls;
mod overhead;
mod preceding;
mod rows;
mod shortcut;
mod stamp;
#[cfg(test)]
mod tests;
mod tracepoint;

pub(crate) use self::admission::{Admission, FollowUp, HitCounts};
pub(crate) use self::calls::CallTracker;
pub(crate) use self::context::{FloatRegisters, GuestAccess, HitContext, Occurrence};
pub(crate) use self::handler::{HitHandler, Unfinished};
pub(crate) use self::logged::{Logged, Word};
pub(crate) use self::occurrences::Begun;
pub(crate) use self::open_calls::OpenCalls;
pub(crate) use self::overhead::Overhead;
pub(crate) use self::preceding::Preceding;
pub(crate) use self::rows::{Origin, RowBuilder};
pub(crate) use self::shortcut::Shortcuts;
pub(crate) use self::stamp::{Running, Tasks};
