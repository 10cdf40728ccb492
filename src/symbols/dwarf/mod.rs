//! Reading DWARF. Addresses here are those in the file, before any shift.
//!
//! The units may come from several files. Their sections are numbered as if they stood in a row, so one offset names an
//! entry in any of them.

mod body;
mod computation;
mod die;
mod frames;
mod functions;
mod index;
mod inlining;
mod lines;
mod load;
mod location;
mod model;
mod names;
mod types;
mod units;

pub(crate) use computation::Operand;
pub(super) use computation::{Computation, Machine};
use die::{Die, MAX_CHAIN};
pub(super) use frames::{CallFrames, Cfa, FrameRules, Saved};
pub(super) use functions::{Compiler, Convention, Function, Variable};
pub(super) use inlining::Position;
pub(super) use lines::normalise;
pub(super) use location::Location;
pub(super) use model::{Body, Coordinates, Inlined, Instance, Offset, Passed, Point, Row};
pub(super) use types::{Passing, file_of};
pub(super) use units::Dwarf;
use units::Unit;

use super::elf::Reader;
