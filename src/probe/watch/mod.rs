//! Watched memory: which physical bytes each watchpoint has, and what an instruction or a device did to them.
//!
//! Their pages are protected, so that every access is made by the VMM or in a step, whichever mapping it comes through.

mod host_needs;
mod observer;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::host_needs::HostNeeds;
pub(crate) use self::observer::{Accessor, Observer};
pub(crate) use self::table::{Owner, Watched, Watches};
