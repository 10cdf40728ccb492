//! Showing untrusted text, so that it stays text in a terminal, in JSON and in markup.

pub(crate) mod columns;
pub(crate) mod json;
pub(super) mod markup;
pub(crate) mod table;
