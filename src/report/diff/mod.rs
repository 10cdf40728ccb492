//! What differs between two recordings, which may be of two builds.
//!
//! No record is kept for comparing. Each recording is read a few times instead, and boiled down to hashes.

mod comparison;
mod output;
mod parting;
mod positions;
mod side;
mod tally;
mod values;

pub(crate) use self::comparison::Diff;
pub(crate) use self::side::Options;
