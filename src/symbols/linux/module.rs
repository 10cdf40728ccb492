//! Kernel modules: object files that the kernel links as it loads them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object::{Object, ObjectKind, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionIndex, elf};

use super::btf::Btf;
use super::edges::Edges;
use super::orc::Orc;
use super::{Linux, names};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Context, Error, Result, bail};
use crate::image::{self, Elf, Image, Protocol, Segment};
use crate::symbols::elf::{has_flag, symbols};
use crate::symbols::{Program, Symbol};
use crate::{files, text};

/// The largest module, unpacked, and the most memory that its sections may take.
const MAX_MODULE: u64 = 1 << 30;
/// Where a module is imagined until the kernel has placed it.
const IMAGINED: VirtAddr = VirtAddr(0xffff_ffff_a000_0000);
/// Stands for any symbol whose address is not known. No code is there, and 32 bits reach it.
const NOWHERE: VirtAddr = VirtAddr(0xffff_ffff_ffff_0000);
/// The end of the room for sections whose address is not known.
const SPARE_END: VirtAddr = VirtAddr(0xffff_ffff_ff00_0000);
const SECTION_ALIGNMENT: u64 = 64;

/// A `.ko` file.
pub(crate) struct KernelModule {
    /// As the kernel knows it.
    pub name: String,
    path: PathBuf,
    /// Of the kernel that it was built for.
    release: String,
    bytes: Vec<u8>,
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
    fn release(&self) -> Option<&[u8]> {
        let banner = self.code(self.named("linux_banner").first()?.addr);
        banner.strip_prefix(b"Linux version ")?.split(|byte| *byte == b' ').next()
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
        Ok(Self { name, path: path.into(), release, bytes })
    }

    /// The module at made-up addresses, to check probes against before it is loaded.
    pub fn imagine(&self, kernel: &Arc<Program>) -> Result<Program> {
        self.link(kernel, |_, offset| Some(IMAGINED + offset)).context(self.path.display())
    }

    /// The module with each section at its `address`. One that has none is left out, with its symbols.
    pub fn place(&self, kernel: &Arc<Program>, address: impl Fn(&str) -> Option<VirtAddr>) -> Result<Program> {
        self.link(kernel, |name, _| address(name)).context(self.path.display())
    }

    /// `address` is also told where the section would be if all stood in a row.
    fn link(&self, kernel: &Arc<Program>, address: impl Fn(&str, u64) -> Option<VirtAddr>) -> Result<Program> {
        if let Some(release) = kernel.release().filter(|release| *release != self.release.as_bytes()) {
            let release = String::from_utf8_lossy(release);
            let [ours, theirs] = [&*self.release, &*release].map(text::printable);
            bail!("it was built for Linux {ours}, but the guest is {theirs}; give the module of that kernel");
        }
        let file = object::File::parse(&*self.bytes).map_err(damaged)?;
        let mut sections = lay_out(&file, address)?;
        relocate(&file, &mut sections, kernel);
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
        let unloaded = |name| file.section_by_name(name).and_then(|section| section.data().ok());
        // A module from outside the kernel's tree brings an outline of the types that it builds on.
        let outline = unloaded(".BTF.base").and_then(|bytes| Btf::parse(bytes, None)).map(Arc::new);
        let base = outline.or_else(|| kernel.linux.as_ref()?.btf.clone());
        let btf = base.and_then(|base| Btf::parse(unloaded(".BTF")?, Some(base))).map(Arc::new);
        let linux =
            Linux { btf, orc: Orc::parse(section), edges: Edges::parse(section, code), kernel: Some(kernel.clone()) };
        symbols.iter_mut().for_each(|symbol| names::refine(symbol, &linux.orc));
        let mut segments: Vec<_> =
            sections.into_values().filter(|loaded| loaded.is_placed).map(|loaded| loaded.segment).collect();
        segments.sort_by_key(|segment| segment.virt);
        let image = Image { path: self.path.clone(), ..Image::new(Protocol::Linux, 0, segments) };
        Ok(Program::assemble(image, symbols, Vec::new(), Vec::new(), Some(linux)))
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
            file_offset: 0,
        };
        sections.insert(section.index(), Loaded { name, segment: segment.checked()?, is_placed: stated.is_some() });
    }
    Ok(sections)
}

fn relocate(file: &object::File, sections: &mut HashMap<SectionIndex, Loaded>, kernel: &Program) {
    let address = |symbol: &object::Symbol| match symbol.section_index() {
        Some(index) => Some(sections.get(&index)?.segment.virt + symbol.address()),
        None => kernel.named(symbol.name().ok()?).iter().find(|found| found.is_global).map(|found| found.addr),
    };
    let addresses: HashMap<_, _> =
        file.symbols().filter_map(|symbol| Some((symbol.index(), address(&symbol)?))).collect();
    for section in file.sections() {
        let Some(Loaded { segment, .. }) = sections.get_mut(&section.index()) else { continue };
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
            let target = addresses.get(&symbol).copied().unwrap_or(NOWHERE) + relocation.addend() as u64;
            let value = match relocation.kind() {
                RelocationKind::Absolute => target.0,
                RelocationKind::Relative | RelocationKind::PltRelative => target - (segment.virt + offset),
                _ => continue,
            };
            let field = segment.bytes.iter_mut().skip(offset as usize).take(usize::from(relocation.size() / 8));
            field.zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
        }
    }
}
