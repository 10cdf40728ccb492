//! What is known about the guest's code: symbols, lines, types, flow graphs and stacks.

mod activation;
mod builtin;
mod cache;
mod code;
mod code_ranges;
mod collect;
mod coverage;
mod debug_file;
pub(crate) mod demangle;
mod describe;
mod dwarf;
mod elf;
mod globals;
mod kernel_events;
mod kernel_module;
mod linux;
mod load;
mod memo;
pub(crate) mod module_files;
mod named_types;
mod nm;
mod outline;
mod program;
mod signature;
mod sites;
mod stack;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod types;
mod unwind;
mod variables;

pub(crate) use code::scan::switches_stack;
pub(crate) use code_ranges::CodeRange;
pub(crate) use coverage::LineInBlock;
pub(crate) use dwarf::Operand;
pub(crate) use kernel_events::Tracepoint;
pub(crate) use kernel_module::KernelModule;
pub(crate) use linux::Thunk;
pub(crate) use outline::{Outline, PlacedMember};
pub(crate) use program::Program;
pub(crate) use signature::{MICROSOFT_ARGUMENTS, SYSTEM_V_ARGUMENTS, Signature};
pub(crate) use sites::{Meaning, Resolved, Site, Want};
pub(crate) use stack::Stack;
pub(crate) use table::{Symbol, SymbolKind};
pub(crate) use variables::Local;
