//! Branch traces to and from the files of perf and LLDB.

pub(crate) mod export;
mod import;
mod perf_format;
mod scratch;

pub use self::import::Import;
