//! Branch traces: every instruction that ran in the chosen code, stored as Intel Processor Trace packets.
//!
//! ```no_run
//! use guestflow::Recording;
//! use guestflow::pt::{Kind, Seek};
//!
//! let recording = Recording::open("trace.gflow")?;
//! let trace = recording.branch_trace()?;
//! for stream in trace.streams() {
//!     let mut cursor = stream.cursor();
//!     cursor.seek(Seek::End(0));
//!     for item in std::iter::from_fn(|| cursor.previous()).take(20) {
//!         if let Kind::Instruction(instruction) = item.kind {
//!             println!("vCPU {}: {} {instruction}", item.vcpu, item.addr);
//!         }
//!     }
//! }
//! # Ok::<(), guestflow::Error>(())
//! ```

pub(crate) mod branch;
#[cfg(feature = "kvm")]
pub(crate) mod capture;
mod cursor;
mod decoder;
pub(crate) mod encoder;
pub(crate) mod exchange;
pub(crate) mod input;
mod item;
mod packet;
mod replay;
pub(crate) mod sideband;
pub(crate) mod tasks;
mod trace;

pub use self::cursor::{Cursor, Seek};
pub use self::exchange::Import;
pub use self::item::{Block, Event, Instruction, Item, Kind, Problem};
pub use self::sideband::{Sideband, SidebandLog};
pub use self::trace::{BranchTrace, Counts, Stream};
pub use crate::recording::branches::{CodeId, SidebandEvent, Space};
