//! The recording. `write` builds on `read`, and both on `format`.

mod format;
mod read;
mod write;

pub(crate) use format::block::{Column, Group, Table};
pub(crate) use format::branches;
pub(crate) use format::catalog::{Catalog, Site};
pub(crate) use format::codec::{put_number, put_sized};
pub(crate) use format::column::{GROUP, Numbers};
pub(crate) use format::model::{
    BlockLine, FieldId, FileLines, FunctionGraph, GraphBlock, GraphInstruction, Header, Inlined, ModuleId, Place,
    PlaceId, ProbeId, ProbeInfo, SiteId, StackId, StopCause,
};
pub use format::model::{Crash, End, EndReason, ImageInfo, Phase};
pub(crate) use format::packer::{Cells, TableIndex};
pub(crate) use format::row::{Detail, Entry, Row, Unrecorded};
pub(crate) use format::summary::{Bounds, Summary};
pub use format::timeline::{Change, Task, Transition};
pub use read::Recording;
pub use read::account::{Account, SiteHits};
pub(crate) use read::chunks::Chunk;
pub(crate) use read::count::Counted;
pub(crate) use read::cursor::{Cursor, Selection};
pub(crate) use read::follow::follow;
pub(crate) use read::graphs::Graphs;
pub(crate) use read::open_entries::OpenEntries;
pub use read::record::{Argument, Record, StackFrame};
pub(crate) use write::chunker::Chunker;
pub(crate) use write::composer::Composer;
#[cfg(test)]
pub(crate) use write::fixture;
pub(crate) use write::pending::VcpuRows;
pub(crate) use write::recorder::{Recorder, Since};
