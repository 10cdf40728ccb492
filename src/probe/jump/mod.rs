//! Jump probes: a site leads to generated code that logs the hit and goes back, with no exit.
//!
//! Every site starts as a trap, with further traps on the rest of its span. The first of them to fire builds a *stub*
//! from the bytes that are there by then, and puts a jump to it in place. The stub logs the registers and memory that
//! the probes need. At its next exit the vCPU's own thread reads the log and makes the records that a trap
//! would have. Whatever a stub cannot do, such as log to a full log, it hands to a trap.

mod assembler;
mod catalog;
mod condition;
mod entries;
mod frame;
mod intact;
mod narrow;
mod promote;
mod reader;
mod reads;
mod region;
mod stack;
mod stub;
mod stubs;

pub(crate) use self::entries::Passage;
pub(crate) use self::promote::Promoter;
pub(crate) use self::reader::LogReader;
pub(crate) use self::stubs::Stubs;
