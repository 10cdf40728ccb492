//! Answering questions about a recording.

mod calls;
pub(crate) mod columns;
pub(crate) mod crash;
mod export;
mod filter;
pub(crate) mod flow;
mod graph;
mod hits;
pub(crate) mod info;
pub(crate) mod json;
mod markup;
mod matcher;
mod names;
mod owner;
mod profile;
mod query;
mod spans;
mod stats;
pub(crate) mod table;
#[cfg(test)]
mod tests;
pub(crate) mod timeline;

pub use calls::CallTree;
pub use export::Format;
pub(crate) use export::{csv, jsonl};
pub use filter::{Filter, Records};
pub use graph::FlowGraph;
pub use profile::{Profile, Weight};
pub use stats::{CallStats, Histogram, Stats};
