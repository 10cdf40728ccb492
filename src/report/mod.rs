//! Answering questions about a recording.

mod calls;
pub(crate) mod diff;
mod export;
mod filter;
pub(crate) mod flow;
mod graph;
mod hits;
pub(crate) mod info;
mod location;
mod names;
mod nesting;
mod open_calls;
mod owner;
mod profile;
pub(crate) mod render;
mod spans;
mod stats;
#[cfg(test)]
mod tests;
mod times;

pub use calls::CallTree;
pub use export::Format;
pub(crate) use export::{csv, jsonl};
pub(crate) use filter::NoMatch;
pub use filter::{Filter, Records};
pub use graph::FlowGraph;
pub use profile::{Profile, Weight};
pub use stats::{CallStats, Histogram, LineSamples, Stats};
