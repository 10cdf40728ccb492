//! The x86 architecture as pure functions: no KVM and no files.

pub(crate) mod access;
mod cpu;
mod decode;
mod emulate;
pub(crate) mod graph;
pub(crate) mod msr;
pub(crate) mod paging;
mod register;
pub(crate) mod shadow;
pub(crate) mod step;
pub(crate) mod string_out;
pub(crate) mod tables;
pub(crate) mod triple_fault;
pub(crate) mod x87;

pub(crate) use cpu::{Bitness, Cpu, Segment, Table, cr0, cr4, efer, flags};
pub(crate) use decode::{
    MAX_INSTRUCTION, decode, disassemble, fetch, last_immediate, may_write, never_falls_through, sweep,
};
pub(crate) use emulate::{Emulated, emulate, holds, is_emulated};
pub(crate) use paging::Memory;
pub(crate) use register::Register;
