//! What a debugger or a core file needs of a running guest: stopped vCPUs, the guest's own memory, and breakpoints.

mod breakpoints;
mod memory;
mod stops;

pub(crate) use self::breakpoints::Breakpoints;
pub(crate) use self::memory::DebugMemory;
pub(crate) use self::stops::{Action, Cause, Inspection, Order, Stops};
