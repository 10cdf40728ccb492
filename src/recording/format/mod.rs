//! The bytes of a recording, as docs/recording-format.md describes them.
//!
//! A file is a run of [`frame`]s. Some hold [`catalog`] items, which describe the run; the others hold a [`segment`] of
//! rows, which refer to those items by id, or a chunk of the branch trace. The [`packer`] makes blocks of rows, in
//! [`column`]s. A reader takes a [`block`] by its columns, or has [`merge`] make rows of it again.

pub(super) mod block;
pub(crate) mod branches;
pub(super) mod catalog;
pub(super) mod codec;
pub(super) mod column;
pub(super) mod frame;
pub(super) mod index;
pub(super) mod labels;
pub(super) mod merge;
pub(super) mod model;
pub(super) mod packer;
mod parts;
pub(super) mod row;
pub(super) mod segment;
pub(super) mod summary;
pub(super) mod timeline;
mod version1;
pub(super) mod writer;
