//! The chain of inlined functions at an address.

use std::sync::Mutex;

use addr2line::{LookupContinuation, LookupResult};

use super::{Dwarf, Reader};
use crate::symbols::demangle;
use crate::sync::lock;

/// A function, real or inlined, and a position in it.
pub(in crate::symbols) struct Frame {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Dwarf {
    /// The functions at `addr`, innermost first.
    pub fn frames(&self, addr: u64) -> Vec<Frame> {
        let context =
            self.inlining.get_or_init(|| addr2line::Context::from_arc_dwarf(self.main.clone()).ok().map(Mutex::new));
        let Some(context) = context.as_ref().filter(|_| addr != u64::MAX).map(lock) else { return Vec::new() };
        let mut lookup = context.find_frames(addr);
        let mut frames = loop {
            match lookup {
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(self.split.get(&load.dwo_id).cloned())
                }
                LookupResult::Output(Ok(frames)) => break frames,
                LookupResult::Output(Err(_)) => return Vec::new(),
            }
        };
        let convert = |frame: addr2line::Frame<Reader>| {
            let raw = frame.function.as_ref().and_then(|function| function.raw_name().ok()).unwrap_or("??".into());
            let (file, line) = frame.location.map(|location| (location.file, location.line)).unwrap_or_default();
            Frame {
                function: demangle::short(&raw).unwrap_or_else(|| raw.into_owned()),
                file: file.map(String::from),
                line,
            }
        };
        std::iter::from_fn(|| frames.next().ok()?).map(convert).collect()
    }
}
