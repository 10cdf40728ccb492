//! Intel PT from the CPU, through Linux's `perf_event_open`.
//!
//! `pmu` works out what to ask for and `ring` reads the answer. Both are tested anywhere; only `event`, which makes the
//! system calls, needs the hardware.

mod event;
mod pmu;
mod ring;
#[cfg(test)]
mod tests;

pub(crate) use self::event::PerfEvent;
pub(crate) use self::pmu::{Pmu, cover};
pub(crate) use self::ring::{Drained, Piece};
