//! What the reader of each input format collects, before it becomes a recording.

use std::io::Read;
use std::ops::Range;

use super::binary::Binaries;
use crate::error::Result;
use crate::pt::exchange::scratch::Scratch;
use crate::recording::branches::StreamInfo;

pub(super) struct Findings {
    pub streams: Vec<FoundStream>,
    pub scratch: Scratch,
    pub binaries: Binaries,
    pub notes: Vec<String>,
}

pub(super) struct FoundStream {
    pub info: StreamInfo,
    /// Where the scratch file has its bytes. `None` is a gap.
    pub pieces: Vec<Option<Range<u64>>>,
}

impl Findings {
    /// Adds a stream with no gaps.
    pub fn add_stream(&mut self, info: StreamInfo, bytes: impl Read) -> Result<()> {
        let pieces = vec![Some(self.scratch.add(bytes)?)];
        self.streams.push(FoundStream { info, pieces });
        Ok(())
    }
}
