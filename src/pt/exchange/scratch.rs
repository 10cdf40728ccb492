//! Room on the disk for the bytes of many streams, so that memory need not hold them.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::error::Result;
use crate::files::{self, Named};
use crate::recording::branches::MAX_CHUNK;

pub(super) struct Scratch(File);

impl Scratch {
    pub fn new() -> Result<Self> {
        files::temporary().map(Self)
    }

    /// Stores all of `bytes`, and says where.
    pub fn add(&mut self, mut bytes: impl Read) -> Result<Range<u64>> {
        let start = self.0.stream_position()?;
        Ok(start..start + io::copy(&mut bytes, &mut Named::new(&self.0, files::temporary_name()))?)
    }

    /// Hands what is stored at `place` to `take`, a part at a time.
    pub fn read(&self, place: Range<u64>, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        for start in place.clone().step_by(MAX_CHUNK) {
            let mut bytes = vec![0; MAX_CHUNK.min((place.end - start) as usize)];
            self.0.read_exact_at(&mut bytes, start)?;
            take(&bytes)?;
        }
        Ok(())
    }
}
