//! Lines of source from this machine's files.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use crate::recording::Header;
use crate::symbols::Sources;

/// A recording can name any file, and the page may be passed on.
const EXTENSIONS: &[&str] =
    &["c", "h", "cc", "cpp", "cxx", "hh", "hpp", "rs", "s", "asm", "nasm", "inc", "zig", "go", "d", "adb"];

pub(super) struct SourceFiles {
    sources: Sources,
    started: Duration,
}

impl SourceFiles {
    pub fn new(header: &Header) -> Self {
        Self { sources: Sources::default(), started: Duration::from_nanos(header.started_unix_ns) }
    }

    /// `None` unless the file is source code that has not changed since the run.
    pub fn line(&self, file: &str, line: u32) -> Option<String> {
        let path = Path::new(file).canonicalize().ok()?;
        let is_source =
            EXTENSIONS.iter().any(|known| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(known)));
        let changed = path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        let lines = (is_source && changed <= self.started).then(|| self.sources.lines(file))?;
        Some(lines.get(line.checked_sub(1)? as usize)?.replace('\t', " ").trim().into())
    }
}
