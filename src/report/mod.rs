//! Answering questions about a recording.

mod columns;
pub(crate) mod crash;
mod filter;
pub(crate) mod info;
mod json;
mod matcher;
mod query;
pub(crate) mod table;

pub use filter::{Filter, Records};
