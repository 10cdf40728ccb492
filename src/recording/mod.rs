//! The recording: its file format, the recorder that writes it, and the reader. docs/recording-format.md has the bytes.
//!
//! A file is a run of [`frame`]s. Some hold [`catalog`] items, which describe the run; the others hold a [`segment`] of
//! rows, which refer to those items by id.

mod account;
pub(crate) mod branches;
mod cargo;
mod catalog;
mod codec;
mod composer;
mod copy;
mod cursor;
mod eviction;
#[cfg(test)]
pub(crate) mod fixture;
mod follow;
mod frame;
mod lanes;
mod model;
mod reader;
mod record;
mod recorder;
mod registry;
mod row;
mod segment;
mod sink;
#[cfg(test)]
mod tests;
mod timeline;
mod writer;

pub use account::{Account, SiteHits};
pub(crate) use cargo::Slim;
pub(crate) use catalog::{Catalog, Site};
pub(crate) use composer::Composer;
pub(crate) use cursor::{Cursor, Selection};
pub(crate) use follow::follow;
pub use model::{Crash, End, EndReason, ImageInfo, Phase};
pub(crate) use model::{
    FieldId, FunctionGraph, GraphBlock, GraphInstruction, Header, Inlined, ModuleId, Place, PlaceId, ProbeId,
    ProbeInfo, SiteId,
};
pub use reader::Recording;
pub use record::{Argument, Record, StackFrame};
pub(crate) use recorder::Recorder;
pub(crate) use row::{Detail, Entry, Row, Unrecorded};
pub(crate) use segment::Summary;
pub use timeline::{Change, Task, Transition};
