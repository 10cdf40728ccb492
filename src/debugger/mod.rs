//! A stub for GDB and LLDB, in which each vCPU is a thread.
//!
//! The `gdbstub` crate answers the usual packets. It has no way to add others, so `connection` looks at each packet first,
//! and keeps those for conditions and branch traces.

mod bytecode;
mod connection;
mod framing;
mod gdb_traces;
mod history;
mod listener;
mod lldb_traces;
mod points;
mod registers;
mod server;
mod target;

pub use self::server::GdbServer;
