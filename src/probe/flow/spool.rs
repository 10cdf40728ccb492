//! One stream on its way to the recording.

use crate::error::Result;
use crate::recording::{Chunker, Recorder};

pub(crate) struct Spool<'e> {
    recorder: &'e Recorder,
    chunker: Chunker,
}

impl<'e> Spool<'e> {
    pub(super) fn new(recorder: &'e Recorder, stream: u32) -> Self {
        Self { recorder, chunker: Chunker::new(stream) }
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.chunker.cut(bytes, |head, bytes| {
            self.recorder.add_chunk(head, bytes);
            Ok(())
        })
    }

    /// Packets have been lost here.
    pub(super) fn gap(&mut self) -> Result<()> {
        self.chunker.gap();
        self.write(&[])
    }
}
