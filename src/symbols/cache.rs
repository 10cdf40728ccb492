//! What is costly to work out about a program, and is kept once it has been asked for.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};

use super::dwarf::Offset;
use super::memo::Memo;
use super::stack::{Rule, StackFrame};
use crate::addr::VirtAddr;
use crate::expr::types::TypeId;
use crate::fields::TypeLayout;
use crate::files;
use crate::x86::Bitness;

const MAX_SOURCE: u64 = 16 << 20;
const MAX_ALL_SOURCES: u64 = 64 << 20;
const MAX_LINE: usize = 1024;

#[derive(Default)]
pub(super) struct Cache {
    /// By the start of their stretch of code.
    pub boundaries: Memo<VirtAddr, Arc<Boundaries>>,
    /// Whether the function at an address may return.
    pub returns: Memo<VirtAddr, bool>,
    /// The direct calls and jumps from one symbol to another, by their targets.
    pub callers: OnceLock<FxHashMap<VirtAddr, Vec<VirtAddr>>>,
    /// By the file and the entry of a function or an inlined copy.
    pub local_names: Memo<(usize, Offset), Arc<FxHashSet<String>>>,
    /// By their name.
    pub types: Memo<String, Meanings>,
    pub layouts: Memo<TypeId, Arc<TypeLayout>>,
    pub tail_recursion: Memo<VirtAddr, bool>,
    pub rules: Memo<(StackFrame, Bitness), Rule>,
    pub sources: Sources,
    pub idt_loads: OnceLock<Vec<VirtAddr>>,
    pub scan: OnceLock<Scan>,
}

/// A compilation unit, with the number of its file.
pub(super) type Unit = (usize, Offset);
/// The different types of one name, each with the units that define it.
pub(super) type Meanings = Arc<[(TypeId, Vec<Unit>)]>;

/// Which bytes of a stretch of code start an instruction.
pub(super) struct Boundaries {
    pub start: VirtAddr,
    pub is_start: Vec<bool>,
}

impl Boundaries {
    pub fn contains(&self, addr: VirtAddr) -> bool {
        self.is_start.get((addr - self.start) as usize) == Some(&true)
    }

    /// The nearest boundaries below and above `addr`.
    pub fn around(&self, addr: VirtAddr) -> [VirtAddr; 2] {
        let (below, above) = self.is_start.split_at(self.is_start.len().min((addr - self.start) as usize));
        let next = above.iter().position(|is_start| *is_start).unwrap_or(above.len());
        [below.iter().rposition(|is_start| *is_start).unwrap_or(0), below.len() + next].map(|at| self.start + at as u64)
    }
}

/// What one pass over the whole program finds.
#[derive(Default)]
pub(super) struct Scan {
    /// Every address in code that an instruction or an aligned word of data mentions.
    pub mentioned: FxHashSet<VirtAddr>,
    pub switches_stacks: bool,
    pub steps_itself: bool,
}

/// The source files read so far.
#[derive(Default)]
pub(crate) struct Sources {
    lines: Memo<String, Arc<[String]>>,
    bytes: AtomicU64,
}

impl Sources {
    /// The lines of a file; none if it cannot be read.
    pub fn lines(&self, file: &str) -> Arc<[String]> {
        self.lines.get(file.into(), || self.read(Path::new(file)).unwrap_or_default())
    }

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
