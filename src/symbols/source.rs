//! Between addresses and lines of source code.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::dwarf::Frame;
use super::{Memo, Program};
use crate::addr::VirtAddr;
use crate::files;

const MAX_SOURCE: u64 = 16 << 20;
const MAX_ALL_SOURCES: u64 = 64 << 20;
const MAX_LINE: usize = 1024;

/// A position in the source code.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// In the outermost, real function.
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The functions inlined there, innermost first, each with its own file and line.
    pub inlined: Vec<(String, Option<String>, Option<u32>)>,
}

impl Position {
    /// The file and line of the instruction itself: those of the innermost function.
    pub fn innermost(self) -> Option<(String, u32)> {
        self.inlined.into_iter().next().map_or(self.file.zip(self.line), |(_, file, line)| file.zip(line))
    }
}

/// The source files read so far.
#[derive(Default)]
pub(super) struct Sources {
    lines: Memo<String, Arc<[String]>>,
    bytes: AtomicU64,
}

impl Sources {
    fn read(&self, path: &Path) -> Option<Arc<[String]>> {
        // Devices and pipes could block, and the kernel's own files claim to be empty.
        let size = path.metadata().ok().filter(|file| file.is_file())?.len();
        // Only a tally: nothing else is ordered by it.
        let fits = (1..=MAX_SOURCE).contains(&size) && self.bytes.fetch_add(size, Ordering::Relaxed) < MAX_ALL_SOURCES;
        let bytes = fits.then(|| files::read(path, MAX_SOURCE).ok())??;
        let text = String::from_utf8_lossy(&bytes);
        Some(text.trim_start_matches('\u{feff}').lines().map(|line| line.chars().take(MAX_LINE).collect()).collect())
    }
}

impl Program {
    /// The functions at `addr`, innermost first.
    fn frames(&self, addr: VirtAddr) -> Vec<Frame> {
        let mut answers = self.files.iter().filter_map(|file| Some((file.unshifted(addr)?, file.dwarf()?)));
        answers
            .find_map(|(addr, dwarf)| Some(dwarf.frames(addr)).filter(|frames| !frames.is_empty()))
            .unwrap_or_default()
    }

    pub fn locate(&self, addr: VirtAddr) -> Position {
        let mut frames = self.frames(addr);
        let Some(Frame { file, line, .. }) = frames.pop() else { return Position::default() };
        Position {
            file,
            line,
            inlined: frames.into_iter().map(|frame| (frame.function, frame.file, frame.line)).collect(),
        }
    }

    /// The text of a line, if the host has the file.
    pub fn source_line(&self, file: &str, line: u32) -> Option<String> {
        let lines = self.sources.lines.get(file.into(), || self.sources.read(Path::new(file)).unwrap_or_default());
        lines.get(line.checked_sub(1)? as usize).cloned()
    }
}
