//! The branch trace within a recording: facts among the catalog's items, and each stream's bytes in frames.

mod model;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use self::model::{ChunkHead, Fact, Function, Line, Processor, Section, SidebandRecord, StreamInfo, Timing};
pub use self::model::{CodeId, SidebandEvent, Space};

/// The most bytes of a stream in one frame, and so the most that one damaged byte costs.
pub(crate) const MAX_CHUNK: usize = 256 << 10;

/// The facts so far.
#[derive(Default)]
pub(crate) struct Branches {
    pub streams: BTreeMap<u32, StreamInfo>,
    pub sections: BTreeMap<CodeId, Arc<Section>>,
    pub sideband: Vec<SidebandRecord>,
}

impl Branches {
    /// Takes `fact` in, unless it continues one that is missing.
    pub(in crate::recording) fn apply(&mut self, fact: Fact) -> Option<()> {
        match fact {
            Fact::Stream(id, info) => _ = self.streams.insert(id, info),
            Fact::Section(id, offset, part) => {
                let whole = Arc::get_mut(self.sections.entry(id).or_default())?;
                (whole.bytes.len() as u64 == offset).then_some(())?;
                whole.name = part.name;
                whole.bytes.extend(part.bytes);
                whole.functions.extend(part.functions);
                whole.lines.extend(part.lines);
            }
            Fact::Sideband(record) => self.sideband.push(record),
        }
        Some(())
    }
}

impl Section {
    /// The section in parts that each fit an item.
    pub fn facts(&self, id: CodeId) -> impl Iterator<Item = Fact> {
        const BYTES: usize = 1 << 20;
        const NAMES: usize = 1024;
        fn part<T: Clone>(all: &[T], size: usize, index: usize) -> Vec<T> {
            all.chunks(size).nth(index).unwrap_or_default().to_vec()
        }
        let parts = self.bytes.len().div_ceil(BYTES).max(self.functions.len().max(self.lines.len()).div_ceil(NAMES));
        (0..parts.max(1)).map(move |index| {
            let section = Self {
                name: self.name.clone(),
                bytes: part(&self.bytes, BYTES, index),
                functions: part(&self.functions, NAMES, index),
                lines: part(&self.lines, NAMES, index),
            };
            Fact::Section(id, self.bytes.len().min(index * BYTES) as u64, section)
        })
    }
}
