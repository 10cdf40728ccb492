//! The units of all files that describe a program.

use std::sync::{Arc, Mutex, OnceLock};

use gimli::{DebugTypeSignature, DwoId};
use rustc_hash::FxHashMap;

use super::model::{Body, Index, LineTable, Offset};
use crate::symbols::elf::Reader;
use crate::symbols::memo::Memo;

pub(super) type Sections = gimli::Dwarf<Reader>;

/// The debug information of one program.
pub(in crate::symbols) struct Dwarf {
    /// Which of the program's files it is from. This goes into its types' ids.
    pub file: usize,
    pub(super) main: Arc<Sections>,
    /// In the order of their offsets.
    pub(super) units: Vec<Unit>,
    /// The offset at which the next section starts.
    pub(super) end: usize,
    /// Where the entries of the supplementary file start, as `dwz` makes one.
    pub(super) supplement: Option<usize>,
    /// The sections of each split unit, from that unit on.
    pub(super) split: FxHashMap<DwoId, Arc<Sections>>,
    pub(super) type_units: FxHashMap<DebugTypeSignature, Offset>,
    /// The files that it refers to, and that were not found.
    pub missing: Vec<String>,
    pub(super) inlining: OnceLock<Option<Mutex<addr2line::Context<Reader>>>>,
    pub(super) index: OnceLock<Index>,
    pub(super) bodies: Memo<Offset, Arc<Body>>,
}

pub(super) struct Unit {
    pub sections: Arc<Sections>,
    pub parsed: gimli::Unit<Reader>,
    /// The offset at which its section starts.
    pub base: usize,
    /// For a split unit, the one that stands for it in the main file and has its line table.
    pub skeleton: Option<usize>,
    pub lines: OnceLock<LineTable>,
}

impl Unit {
    pub fn start(&self) -> usize {
        self.base + self.parsed.header.offset().0
    }

    pub fn reader(&self) -> gimli::UnitRef<'_, Reader> {
        self.parsed.unit_ref(&self.sections)
    }
}
