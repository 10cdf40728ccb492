//! Answering questions about a recording.

mod calls;
mod columns;
pub(crate) mod crash;
mod export;
mod filter;
mod graph;
mod hits;
pub(crate) mod info;
mod json;
mod matcher;
mod query;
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
pub use stats::{CallStats, Histogram, Stats};
