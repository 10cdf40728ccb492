//! What a Linux kernel and its modules say about themselves, with no debug information.

mod btf;
mod edges;
mod kallsyms;
mod layouts;
mod module;
mod names;
mod orc;
mod prologue;
#[cfg(test)]
mod tests;
mod types;

use std::sync::Arc;

pub(super) use btf::Btf;
pub(crate) use edges::Thunk;
use layouts::{Layout, Layouts, Table};
pub(crate) use module::KernelModule;

use super::elf::ElfFile;
use super::{Program, Symbol};
use crate::addr::VirtAddr;
use crate::bytes::little_endian;
use crate::image::{self, Image};

/// An address, and the bytes from there on.
type Section<'s> = (VirtAddr, &'s [u8]);

const NO_TYPES: (&str, &str) = (".BTF", "its types are missing");
const NO_ORC: (&str, &str) = (".orc_unwind", "stacks may end early");
const NO_EDGES: &str = "returns and blocks may be missed, and probes may disturb its patching of itself";

/// The tables of a kernel or of a module.
pub(super) struct Linux {
    btf: Option<Arc<Btf>>,
    orc: orc::Orc,
    layouts: Layouts,
    edges: edges::Edges,
    /// The sections that are left unused for want of a known layout, each with what is lost by that.
    unused: Vec<(&'static str, &'static str)>,
    /// Set for a module.
    kernel: Option<Arc<Program>>,
}

impl Linux {
    /// Reads the kernel in `file`, and adds to `symbols` its own table unless they come from a better one.
    pub fn of_kernel(image: &Image, file: &ElfFile, symbols: &mut Vec<Symbol>) -> Self {
        if !symbols.iter().any(|symbol| symbol.is_sized) {
            symbols.extend(names::recover(file));
        }
        let plain = |name: &str| file.plain_section(name);
        let orc = orc::Orc::parse(orc::Format::recognise(plain), plain);
        symbols.iter_mut().for_each(|symbol| names::refine(symbol, &orc));
        let bytes = |addr| image::bytes_at(&image.segments, addr).unwrap_or_default();
        // The linker script merges some tables into other sections, and marks their ends.
        let marked = |name: &str| {
            let mark = |mark: String| symbols.iter().find(|symbol| symbol.name == mark).map(|symbol| symbol.addr);
            let (start, stop) = mark(format!("__start_{name}")).zip(mark(format!("__stop_{name}")))?;
            Some((start, bytes(start).get(..(stop - start) as usize)?))
        };
        let section = |name: &str| match file.plain_section(name) {
            (_, []) => marked(name).unwrap_or_default(),
            found => found,
        };
        let code = |addr| if file.unshifted(addr).is_some() { bytes(addr) } else { &[] };
        let btf = Btf::parse(section(".BTF").1).map(Arc::new);
        // kexec keeps code among the data, to copy it from there, and that has alternatives too.
        let (data, variables) = plain(".data");
        let is_code = |addr: VirtAddr| !code(addr).is_empty() || addr - data < variables.len() as u64;
        let layouts = Layouts::recognise(section, is_code, btf.as_deref());
        let unread = [btf.is_none().then_some(NO_TYPES), orc.format.is_none().then_some(NO_ORC)].into_iter().flatten();
        let unread = unread.filter(|(name, _)| !section(name).1.is_empty());
        let unused = unread.chain(layouts.unknown().map(|name| (name, NO_EDGES))).collect();
        Self { btf, orc, edges: edges::Edges::parse(&layouts, section, code), layouts, unused, kernel: None }
    }
}

impl Program {
    /// For a module, the kernel that it is linked to. Otherwise the program itself.
    pub fn kernel(&self) -> &Self {
        self.linux.as_ref().and_then(|linux| linux.kernel.as_deref()).unwrap_or(self)
    }

    /// The one to ask about the code at `addr`: a module leaves to its kernel what is not its own.
    pub(super) fn owner(&self, addr: VirtAddr) -> &Self {
        if self.is_text(addr) { self } else { self.kernel() }
    }

    /// What the recording should say of each table of this kernel or module whose layout is unknown.
    pub fn unused_tables(&self) -> impl Iterator<Item = String> {
        let unused = self.linux.iter().flat_map(|linux| &linux.unused);
        unused.map(|(section, loss)| format!("`{section}` has an unknown layout and is not used, so {loss}"))
    }

    /// Whether all the ways are known that a kernel's tables lead into its code.
    pub fn knows_all_edges(&self) -> bool {
        self.linux.as_ref().is_none_or(|linux| linux.layouts.unknown().next().is_none())
    }

    /// Of `struct alt_instr` and its member `instrlen`, if this kernel's is a known one.
    pub fn alternative_layout(&self) -> Option<Layout> {
        self.linux.as_ref()?.layouts.of(Table::Alternatives)
    }

    pub(super) fn btf(&self) -> Option<&Btf> {
        self.linux.as_ref()?.btf.as_deref()
    }
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// The little-endian number in `N` bytes.
fn int<const N: usize>(bytes: &[u8], at: usize) -> Option<u64> {
    array::<N>(bytes, at).map(|bytes| little_endian(&bytes))
}

/// The address that the 32 bits at `at` give, as a distance from themselves.
fn relative((start, bytes): Section, at: usize) -> Option<VirtAddr> {
    Some(start + at as u64 + i32::from_le_bytes(array(bytes, at)?) as u64)
}
