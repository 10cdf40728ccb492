//! Between addresses and lines of source code.

use super::Program;
use super::dwarf::Frame;
use crate::addr::VirtAddr;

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

impl Program {
    pub fn locate(&self, addr: VirtAddr) -> Position {
        let mut answers = self.dwarfs_at(addr).map(|(addr, dwarf)| dwarf.frames(addr));
        let mut frames = answers.find(|frames| !frames.is_empty()).unwrap_or_default();
        let Some(Frame { file, line, .. }) = frames.pop() else { return Position::default() };
        Position {
            file,
            line,
            inlined: frames.into_iter().map(|frame| (frame.function, frame.file, frame.line)).collect(),
        }
    }

    /// The text of a line, if the host has the file.
    pub fn source_line(&self, file: &str, line: u32) -> Option<String> {
        self.cache.sources.lines(file).get(line.checked_sub(1)? as usize).cloned()
    }
}
