//! The chain of inlined functions at an address.

use std::sync::Mutex;

use addr2line::{LookupContinuation, LookupResult};

use super::{Dwarf, Reader};
use crate::symbols::demangle;
use crate::sync::lock;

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

impl Dwarf {
    pub fn position(&self, addr: u64) -> Option<Position> {
        let context =
            self.inlining.get_or_init(|| addr2line::Context::from_arc_dwarf(self.main.clone()).ok().map(Mutex::new));
        let context = lock(context.as_ref().filter(|_| addr != u64::MAX)?);
        let mut lookup = context.find_frames(addr);
        let mut frames = loop {
            match lookup {
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(self.split.get(&load.dwo_id).cloned())
                }
                LookupResult::Output(frames) => break frames.ok()?,
            }
        };
        let convert = |frame: addr2line::Frame<Reader>| {
            let raw = frame.function.as_ref().and_then(|function| function.raw_name().ok()).unwrap_or("??".into());
            let (file, line) = frame.location.map(|location| (location.file, location.line)).unwrap_or_default();
            (demangle::short(&raw).unwrap_or_else(|| raw.into_owned()), file.map(String::from), line)
        };
        let mut inlined = Vec::from_iter(std::iter::from_fn(|| frames.next().ok()?).map(convert));
        let (_, file, line) = inlined.pop()?;
        Some(Position { file, line, inlined })
    }
}
