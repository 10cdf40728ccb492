//! The sections and the symbol table of an ELF file, or of a PE file.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object::{
    Architecture, BinaryFormat, Object, ObjectSection, ObjectSymbol, SectionFlags, SectionIndex, SymbolFlags,
    SymbolSection, elf,
};
use rustc_hash::FxHashMap;

use super::table::{Symbol, SymbolKind};
use crate::addr::VirtAddr;
use crate::files;
use crate::image::{MAX_FILE, unpack_section};
use crate::x86::Bitness;

/// How many times its size a section may grow when unpacked, or a file when its names are copied out.
const MAX_GROWTH: u64 = 256;

pub(super) type Reader = gimli::EndianArcSlice<gimli::LittleEndian>;

/// A whole ELF file, in memory.
pub(super) struct ElfFile {
    /// Where it was read from, and so where to look for the files that it refers to.
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    /// Turns the file's addresses into the guest's.
    pub shift: u64,
    pub bitness: Bitness,
    /// It was linked as a PE file, and not converted from ELF.
    pub uses_microsoft_abi: bool,
    /// The sections with code.
    pub text: Vec<Range<VirtAddr>>,
    /// Sections that stand in for those in `bytes`, by name.
    relocated: FxHashMap<String, Arc<[u8]>>,
}

impl ElfFile {
    pub fn parse(path: &Path, bytes: Vec<u8>, shift: u64) -> Option<(Self, Vec<Symbol>)> {
        let file = object::File::parse(&*bytes).ok()?;
        let text = file.sections().filter(|section| is_code(&file, section)).map(|section| {
            let start = VirtAddr(section.address()) + shift;
            start..start + section.size()
        });
        let text = text.collect();
        let bitness = if file.architecture() == Architecture::I386 { Bitness::Bits32 } else { Bitness::Bits64 };
        // The addresses of Linux's per-CPU variables may be offsets, which stay as they are.
        let offsets = file.section_by_name(".data..percpu").filter(|it| it.address() == 0).map(|it| it.index());
        let symbols = symbols(&file, |section| Some(if Some(section) == offsets { 0 } else { shift }), bytes.len());
        let uses_microsoft_abi = file.format() == BinaryFormat::Pe && file.section_by_name(".dynamic").is_none();
        let (path, relocated) = (path.into(), FxHashMap::default());
        Some((Self { path, bytes, shift, bitness, uses_microsoft_abi, text, relocated }, symbols))
    }

    /// A 64-bit object file whose code lies at `text`, given by its debug sections with their relocations applied.
    pub fn relocated(text: Vec<Range<VirtAddr>>, relocated: FxHashMap<String, Arc<[u8]>>) -> Self {
        let (path, bytes, shift, uses_microsoft_abi) = Default::default();
        Self { path, bytes, shift, bitness: Bitness::Bits64, uses_microsoft_abi, text, relocated }
    }

    /// A file that an image refers to. A device or a pipe, which could block, is none.
    pub fn read(path: &Path) -> Option<Vec<u8>> {
        path.is_file().then(|| files::read(path, MAX_FILE).ok())?
    }

    /// The same, for its sections alone.
    pub fn open(path: &Path) -> Option<Self> {
        Some(Self { path: path.into(), bytes: Self::read(path)?, ..Self::relocated(Vec::new(), FxHashMap::default()) })
    }

    fn object(&self) -> Option<object::File<'_>> {
        object::File::parse(&*self.bytes).ok()
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.object()?.build_id().ok()?
    }

    /// The name and the CRC-32 of the file that has this one's debug information.
    pub fn debug_link(&self) -> Option<(&Path, u32)> {
        let (name, crc) = self.object()?.gnu_debuglink().ok()??;
        Some((Path::new(OsStr::from_bytes(name)), crc))
    }

    pub fn has_debug_info(&self) -> bool {
        self.object().is_some_and(|file| find_section(&file, ".debug_info").is_some())
    }

    /// The word in which the guest keeps what the ifunc resolver at `resolver` has chosen.
    pub fn ifunc_slot(&self, resolver: VirtAddr) -> Option<VirtAddr> {
        let relocations = [".rela.iplt", ".rela.plt", ".rela.dyn"].map(|name| self.plain_section(name).1);
        let mut entries = relocations.into_iter().flat_map(|table| table.as_chunks::<8>().0.as_chunks::<3>().0);
        let wanted = [elf::R_X86_64_IRELATIVE.into(), resolver.0.wrapping_sub(self.shift)].map(u64::to_le_bytes);
        entries.find(|entry| entry[1..] == wanted).map(|entry| VirtAddr(u64::from_le_bytes(entry[0])) + self.shift)
    }

    /// The address in the file's own terms, if the file has code there.
    pub fn unshifted(&self, addr: VirtAddr) -> Option<u64> {
        self.text.iter().any(|range| range.contains(&addr)).then(|| addr.0.wrapping_sub(self.shift))
    }

    /// The address and contents of a section; empty if it is missing or damaged.
    pub fn section(&self, name: &str) -> (u64, Reader) {
        let read = || {
            let file = self.object()?;
            let first = find_section(&file, name)?;
            let mut bytes = unpacked(&first)?;
            // In a `.dwo`, each type unit has a section of its own.
            let is_namesake = |other: &object::Section| other.name() == Ok(name) && other.index() != first.index();
            for more in file.sections().filter(|section| name.ends_with(".dwo") && is_namesake(section)) {
                let more = unpacked(&more)
                    .filter(|more| ((bytes.len() + more.len()) as u64) < self.bytes.len() as u64 * MAX_GROWTH)?;
                bytes.to_mut().extend_from_slice(&more);
            }
            Some((first.address(), Arc::from(bytes)))
        };
        let (addr, bytes) = self.relocated.get(name).map(|bytes| (0, bytes.clone())).or_else(read).unwrap_or_default();
        (addr, Reader::new(bytes, gimli::LittleEndian))
    }

    /// The same for a section that is never compressed, without a copy.
    pub fn plain_section(&self, name: &str) -> (VirtAddr, &[u8]) {
        let read = || {
            let file = self.object()?;
            let section = file.section_by_name(name)?;
            Some((VirtAddr(section.address()) + self.shift, section.data().ok()?))
        };
        read().unwrap_or_default()
    }
}

/// The section called `name`. GNU's older form of compression renames `.debug_x` to `.zdebug_x`.
fn find_section<'d, 'f>(file: &'f object::File<'d>, name: &str) -> Option<object::Section<'d, 'f>> {
    file.section_by_name(name).or_else(|| file.section_by_name(&format!(".zdebug_{}", name.strip_prefix(".debug_")?)))
}

/// The contents of a section that may be compressed.
pub(super) fn unpacked<'f>(section: &object::Section<'f, '_>) -> Option<Cow<'f, [u8]>> {
    let packed = section.compressed_data().ok()?;
    let is_plausible = packed.uncompressed_size <= MAX_FILE.min(packed.data.len() as u64 * MAX_GROWTH);
    is_plausible.then(|| unpack_section(packed))?
}

pub(super) fn has_flag(section: &object::Section, flag: u32) -> bool {
    matches!(section.flags(), SectionFlags::Elf { sh_flags } if sh_flags & u64::from(flag) != 0)
}

/// Boot code in assembly often has a section of its own that nobody marked as executable.
fn is_code(file: &object::File, section: &object::Section) -> bool {
    let holds_entry = file.entry().wrapping_sub(section.address()) < section.size();
    section.kind() == object::SectionKind::Text
        || has_flag(section, elf::SHF_EXECINSTR)
        || holds_entry && has_flag(section, elf::SHF_ALLOC)
}

/// The symbols of the sections that have a `shift`.
pub(super) fn symbols(
    file: &object::File,
    shift: impl Fn(SectionIndex) -> Option<u64>,
    file_size: usize,
) -> Vec<Symbol> {
    // Many may share one long name.
    let mut budget = file_size as u64 * MAX_GROWTH / 64;
    let (mut symbols, mut object) = (Vec::new(), (0, None));
    for symbol in if file.symbol_table().is_some() { file.symbols() } else { file.dynamic_symbols() } {
        let name = symbol.name_bytes().unwrap_or_default();
        let Some(rest) = budget.checked_sub(name.len() as u64) else { break };
        budget = rest;
        if symbol.kind() == object::SymbolKind::File {
            object = (object.0 + 1, (!name.is_empty()).then(|| Arc::from(String::from_utf8_lossy(name))));
        }
        if name.is_empty()
            || matches!(symbol.kind(), object::SymbolKind::File | object::SymbolKind::Section | object::SymbolKind::Tls)
        {
            continue;
        }
        let found = match symbol.section() {
            SymbolSection::Absolute => Symbol::new(name, VirtAddr(symbol.address()), 0, 0, SymbolKind::Data),
            SymbolSection::Section(index) => {
                let (Ok(section), Some(shift)) = (file.section_by_index(index), shift(index)) else { continue };
                let room = section.size().saturating_sub(symbol.address().wrapping_sub(section.address()));
                let kind = match symbol.kind() {
                    object::SymbolKind::Text => SymbolKind::Function,
                    // COFF has one type for functions, and none for all else.
                    object::SymbolKind::Data if file.format() == BinaryFormat::Pe && is_code(file, &section) => {
                        SymbolKind::Label
                    }
                    object::SymbolKind::Data => SymbolKind::Data,
                    _ if room != 0 && is_code(file, &section) => SymbolKind::Label,
                    _ => SymbolKind::Data,
                };
                Symbol::new(name, VirtAddr(symbol.address()) + shift, symbol.size(), room, kind)
            }
            _ => continue,
        };
        let is_ifunc =
            matches!(symbol.flags(), SymbolFlags::Elf { st_info, .. } if st_info & 0xf == elf::STT_GNU_IFUNC);
        let (object, file) = (object.0, object.1.clone().filter(|_| !symbol.is_global()));
        symbols.push(Symbol { is_global: symbol.is_global(), is_ifunc, object, file, ..found });
    }
    symbols
}
