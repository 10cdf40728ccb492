//! Kernel modules: object files that the kernel links as it loads them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memchr::memmem;
use object::{
    Object, ObjectKind, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionIndex, SymbolIndex, elf,
};
use rustc_hash::FxHashMap;

use super::elf::{ElfFile, has_flag, symbols, unpacked};
use super::linux::Linux;
use super::load::Contents;
use super::{Program, Symbol, SymbolKind};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Context, Error, Result, bail};
use crate::image::{self, Elf, Image, KERNEL_MAP, Protocol, Segment};
use crate::{files, text};

/// The largest module, unpacked, and the most memory that its sections may take.
const MAX_MODULE: u64 = 1 << 30;
/// Where a module is taken to be until the kernel has placed it.
const PLACEHOLDER_BASE: VirtAddr = VirtAddr(0xffff_ffff_a000_0000);
/// Stands for any symbol whose address is not known. No code is there, and 32 bits reach it.
const UNRESOLVED: VirtAddr = VirtAddr(0xffff_ffff_ffff_0000);
/// The end of the room for sections whose address is not known.
const SPARE_END: VirtAddr = VirtAddr(0xffff_ffff_ff00_0000);
const SECTION_ALIGNMENT: u64 = 64;
const LASTING_DATA: [&str; 5] = [".data", ".bss", ".rodata", ".data..read_mostly", ".data..ro_after_init"];

/// A `.ko` file.
pub(crate) struct KernelModule {
    /// As the kernel knows it.
    pub name: String,
    path: PathBuf,
    /// Of the kernel that it was built for.
    pub release: String,
    /// The names of the modules that must be loaded first.
    pub dependencies: Vec<String>,
    /// Unpacked.
    pub bytes: Vec<u8>,
}

/// A section that the kernel loads.
struct Loaded<'f> {
    name: &'f str,
    segment: Segment,
    /// Otherwise its address is made up, for the sake of the tables in it.
    is_placed: bool,
}

fn damaged<E>(_: E) -> Error {
    Error::new("the module is truncated or damaged; copy or build it again")
}

impl Program {
    /// Reads a kernel module, which may be compressed.
    pub fn load_module(path: &Path) -> Result<KernelModule> {
        KernelModule::parse(path, files::read(path, MAX_MODULE)?).context(path.display())
    }

    /// As `uname -r` gives it.
    pub fn release(&self) -> Option<String> {
        const START: &[u8] = b"Linux version ";
        // Without CONFIG_KALLSYMS_ALL, the banner has no symbol.
        let search = |bytes| memmem::find_iter(bytes, START).map(move |at| &bytes[at..]);
        let unnamed = self.image.segments.iter().flat_map(|segment| search(&segment.bytes[..]));
        let banners = self.address("linux_banner").map(|addr| self.code(addr)).into_iter().chain(unnamed);
        let mut releases = banners.filter_map(|banner| banner.strip_prefix(START)?.split(|byte| *byte == b' ').next());
        releases.find(|it| it.first().is_some_and(u8::is_ascii_digit)).map(|it| String::from_utf8_lossy(it).into())
    }
}

impl KernelModule {
    fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let bytes = if Elf::is_elf(&bytes) { bytes } else { image::unpack(&bytes, MAX_MODULE)? };
        let file = object::File::parse(&*bytes).map_err(damaged)?;
        let info = file.section_by_name(".modinfo").and_then(|section| section.data().ok()).unwrap_or_default();
        let value = |key: &[u8]| {
            let value = info.split(|byte| *byte == 0).find_map(|pair| pair.strip_prefix(key))?;
            Some(String::from_utf8_lossy(value.split(|byte| *byte == b' ').next()?).into_owned())
        };
        let is_object = file.kind() == ObjectKind::Relocatable && file.architecture() == object::Architecture::X86_64;
        let Some((name, release)) = value(b"name=").zip(value(b"vermagic=")).filter(|_| is_object) else {
            bail!("this is not a Linux module for x86-64; give a .ko file");
        };
        let dependencies = value(b"depends=").unwrap_or_default().split_terminator(',').map(String::from).collect();
        Ok(Self { name, path: path.into(), release, dependencies, bytes })
    }

    /// The module at made-up addresses, to check probes against before it is loaded.
    pub fn place_anywhere(&self, kernel: &Arc<Program>) -> Result<Program> {
        self.link(kernel, |_, offset| Some(PLACEHOLDER_BASE + offset)).context(self.path.display())
    }

    /// The same without its kernel: what it imports gets made-up addresses too.
    pub fn imagine_alone(&self) -> Result<Program> {
        const ROOM: u64 = 16;
        /// Many may share one long name, but the kernel knows none that is longer than this.
        const MAX_NAME: usize = 512;
        let file = object::File::parse(&*self.bytes).map_err(damaged)?;
        let imports = file.symbols().filter(ObjectSymbol::is_undefined).filter_map(|symbol| symbol.name_bytes().ok());
        let symbols = imports.filter(|name| (1..=MAX_NAME).contains(&name.len())).zip(0..).map(|(name, index)| {
            Symbol { is_global: true, ..Symbol::new(name, KERNEL_MAP + index * ROOM, 0, ROOM, SymbolKind::Label) }
        });
        let image = Image::new(Protocol::Linux, 0, Vec::new());
        self.place_anywhere(
            &Program::assemble(image, Contents { symbols: symbols.collect(), ..Contents::default() }).into(),
        )
    }

    /// The module with each section at its `address`. One that has none is left out, with its symbols.
    pub fn place(&self, kernel: &Arc<Program>, address: impl Fn(&str) -> Option<VirtAddr>) -> Result<Program> {
        self.link(kernel, |name, _| address(name)).context(self.path.display())
    }

    /// `address` is also told where the section would be if all stood in a row.
    fn link(&self, kernel: &Arc<Program>, address: impl Fn(&str, u64) -> Option<VirtAddr>) -> Result<Program> {
        if let Some(release) = kernel.release().filter(|release| *release != self.release) {
            let [ours, theirs] = [&*self.release, &*release].map(text::printable);
            bail!("it was built for Linux {ours}, but the guest is {theirs}; give the module of that kernel");
        }
        let file = object::File::parse(&*self.bytes).map_err(damaged)?;
        let mut sections = lay_out(&file, address)?;
        let addresses = addresses(&file, &sections, kernel);
        for section in file.sections() {
            let Some(Loaded { segment, .. }) = sections.get_mut(&section.index()) else { continue };
            relocate(&section, segment.virt, &mut segment.bytes, &addresses);
        }
        let placed = |index| sections.get(&index).filter(|loaded| loaded.is_placed).map(|loaded| loaded.segment.virt.0);
        let mut symbols: Vec<Symbol> = symbols(&file, placed, self.bytes.len());
        let section = |name: &str| {
            let found = sections.values().find(|loaded| loaded.name == name);
            found.map(|loaded| (loaded.segment.virt, &loaded.segment.bytes[..])).unwrap_or_default()
        };
        let code = |addr: VirtAddr| {
            let mut segments = sections.values().map(|loaded| &loaded.segment).filter(|segment| segment.executable);
            segments.find_map(|segment| image::bytes_at(std::slice::from_ref(segment), addr)).unwrap_or_default()
        };
        let unloaded = |name: &str| file.section_by_name(name).and_then(|section| section.data().ok());
        let mut linux = Linux::of_module(kernel.linux.as_ref(), section, code, unloaded, &mut symbols);
        let lasting = sections.values().filter(|it| it.is_placed && LASTING_DATA.contains(&it.name));
        linux.data.extend(lasting.map(|Loaded { segment, .. }| segment.virt..segment.virt + segment.size));
        let mut segments: Vec<_> =
            sections.into_values().filter(|loaded| loaded.is_placed).map(|loaded| loaded.segment).collect();
        segments.sort_by_key(|segment| segment.virt);
        let image = Image { path: self.path.clone(), ..Image::new(Protocol::Linux, 0, segments) };
        let files = vec![ElfFile::relocated(image.executable_ranges().collect(), debug_sections(&file, &addresses)?)];
        let module = Program::assemble(image, Contents { symbols, described: Vec::new(), files, linux: Some(linux) });
        Ok(Program { kernel: Some(kernel.clone()), ..module })
    }
}

fn lay_out<'f>(
    file: &object::File<'f>,
    address: impl Fn(&str, u64) -> Option<VirtAddr>,
) -> Result<HashMap<SectionIndex, Loaded<'f>>> {
    const MAX_SECTIONS: usize = 1 << 14;
    let (mut sections, mut offset) = (HashMap::new(), 0);
    for section in file.sections().filter(|section| has_flag(section, elf::SHF_ALLOC) && section.size() != 0) {
        let (name, size) = (section.name().map_err(damaged)?, section.size());
        if size > MAX_MODULE - offset || sections.len() == MAX_SECTIONS {
            return Err(damaged(()));
        }
        let stated = address(name, offset);
        offset = (offset + size).next_multiple_of(SECTION_ALIGNMENT);
        let virt = stated.unwrap_or(VirtAddr(SPARE_END.0 - offset));
        let segment = Segment {
            virt,
            phys: PhysAddr(virt.0),
            bytes: section.data().map_err(damaged)?.into(),
            size,
            executable: has_flag(&section, elf::SHF_EXECINSTR),
            writable: true,
            file_offset: 0,
        };
        sections.insert(section.index(), Loaded { name, segment: segment.checked()?, is_placed: stated.is_some() });
    }
    Ok(sections)
}

type Addresses = HashMap<SymbolIndex, VirtAddr>;

/// Where each symbol is, if that is known. A section that is not loaded starts at 0, as it does for a linker.
fn addresses(file: &object::File, sections: &HashMap<SectionIndex, Loaded>, kernel: &Program) -> Addresses {
    let address = |symbol: &object::Symbol| match symbol.section_index() {
        Some(index) if !has_flag(&file.section_by_index(index).ok()?, elf::SHF_ALLOC) => {
            Some(VirtAddr(symbol.address()))
        }
        Some(index) => Some(sections.get(&index)?.segment.virt + symbol.address()),
        None => kernel.named(symbol.name().ok()?).iter().find(|found| found.is_global).map(|found| found.addr),
    };
    file.symbols().filter_map(|symbol| Some((symbol.index(), address(&symbol)?))).collect()
}

/// Applies the relocations of `section` to its `bytes`, which lie at `start`.
fn relocate(section: &object::Section, start: VirtAddr, bytes: &mut [u8], addresses: &Addresses) {
    for (offset, relocation) in section.relocations() {
        let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
        let target = addresses.get(&symbol).copied().unwrap_or(UNRESOLVED) + relocation.addend() as u64;
        let value = match relocation.kind() {
            RelocationKind::Absolute => target.0,
            RelocationKind::Relative | RelocationKind::PltRelative => target - (start + offset),
            _ => continue,
        };
        let field = bytes.iter_mut().skip(offset as usize).take(usize::from(relocation.size() / 8));
        field.zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
    }
}

/// The sections of DWARF, unpacked and relocated.
fn debug_sections(file: &object::File, addresses: &Addresses) -> Result<FxHashMap<String, Arc<[u8]>>> {
    let (mut sections, mut room) = (FxHashMap::default(), MAX_MODULE);
    for section in file.sections() {
        let Some(name) = section.name().ok().filter(|name| name.starts_with(".debug_")) else { continue };
        let mut bytes = unpacked(&section).ok_or(()).map_err(damaged)?.into_owned();
        room = room.checked_sub((name.len() + bytes.len()) as u64).ok_or(()).map_err(damaged)?;
        relocate(&section, VirtAddr(0), &mut bytes, addresses);
        sections.insert(name.into(), bytes.into());
    }
    Ok(sections)
}
