//! A file's debug information, and the separate file that has a stripped program's.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::Symbol;
use super::dwarf::{CallFrames, Dwarf, FrameRules};
use super::elf::ElfFile;
use crate::text;
use crate::x86::Bitness;

/// Where distributions install such files.
const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// An ELF file whose debug information is parsed when it is first asked for.
pub(super) struct DebugFile {
    pub elf: ElfFile,
    /// Among the program's files.
    number: usize,
    dwarf: OnceLock<Option<Dwarf>>,
    frames: OnceLock<CallFrames>,
}

impl DebugFile {
    pub fn new(elf: ElfFile, number: usize) -> Self {
        Self { elf, number, dwarf: OnceLock::new(), frames: OnceLock::new() }
    }

    pub fn dwarf(&self) -> Option<&Dwarf> {
        self.dwarf.get_or_init(|| Dwarf::parse(&self.elf, self.number)).as_ref()
    }

    /// The call frame information for `addr`, which is in the file's own terms.
    pub fn frame_rules(&self, addr: u64, bitness: Bitness) -> Option<FrameRules> {
        self.frames.get_or_init(|| CallFrames::parse(&self.elf, bitness)).rules(addr)
    }
}

impl ElfFile {
    /// The file in `bytes`, then the one that its `.gnu_debuglink` or its build id names, and the symbols of both.
    pub fn with_debug_file(path: &Path, bytes: Vec<u8>, shift: u64) -> Option<(Vec<Self>, Vec<Symbol>)> {
        let (file, mut symbols) = Self::parse(path, bytes, shift)?;
        let (debug_file, more) = file.debug_file().unzip();
        symbols.extend(more.into_iter().flatten());
        Some(([file].into_iter().chain(debug_file).collect(), symbols))
    }

    fn debug_file(&self) -> Option<(Self, Vec<Symbol>)> {
        let link = self.debug_link();
        let open = |path: PathBuf| {
            let bytes = Self::read(&path)?;
            let has_checksum = link.is_some_and(|(_, crc)| crc32fast::hash(&bytes) == crc);
            Self::parse(&path, bytes, self.shift).filter(|(other, _)| {
                other.has_debug_info()
                    && (has_checksum || self.build_id().is_some() && self.build_id() == other.build_id())
            })
        };
        self.debug_paths().into_iter().filter(|_| !self.has_debug_info()).find_map(open)
    }

    /// Where GDB would look.
    fn debug_paths(&self) -> Vec<PathBuf> {
        let (system, path) = (Path::new(SYSTEM_FOLDER), self.path.canonicalize().unwrap_or_else(|_| self.path.clone()));
        let folder = path.with_file_name("");
        let folders = [folder.clone(), folder.join(".debug"), system.join(folder.strip_prefix("/").unwrap_or(&folder))];
        let by_name =
            self.debug_link().into_iter().flat_map(|(name, _)| folders.iter().map(move |folder| folder.join(name)));
        let id = self.build_id().and_then(<[u8]>::split_first);
        let by_id = id.map(|(first, rest)| system.join(format!(".build-id/{first:02x}/{}.debug", text::hex(rest))));
        by_name.chain(by_id).collect()
    }
}
