//! The bytes of a recording, as docs/recording-format.md describes them.
//!
//! A file is a run of [`frame`]s. Some hold [`catalog`] items, which describe the run; the others hold a [`segment`] of
//! rows, which refer to those items by id, or a chunk of the branch trace.

pub(crate) mod branches;
pub(super) mod catalog;
pub(super) mod codec;
pub(super) mod frame;
pub(super) mod labels;
pub(super) mod model;
pub(super) mod row;
pub(super) mod segment;
pub(super) mod slim;
pub(super) mod timeline;
pub(super) mod writer;
