//! What a Linux kernel and its modules say about themselves, with no debug information.

mod btf;
mod edges;
mod kallsyms;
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
pub(crate) use module::KernelModule;

use super::elf::ElfFile;
use super::{Program, Symbol};
use crate::addr::VirtAddr;
use crate::bytes::little_endian;
use crate::image::{self, Image};

/// An address, and the bytes from there on.
type Section<'s> = (VirtAddr, &'s [u8]);

/// The tables of a kernel or of a module.
pub(super) struct Linux {
    btf: Option<Arc<Btf>>,
    orc: orc::Orc,
    edges: edges::Edges,
    /// Set for a module.
    kernel: Option<Arc<Program>>,
}

impl Linux {
    /// Reads the kernel in `file`, and adds to `symbols` its own table unless they come from a better one.
    pub fn of_kernel(image: &Image, file: &ElfFile, symbols: &mut Vec<Symbol>) -> Self {
        if !symbols.iter().any(|symbol| symbol.is_sized) {
            symbols.extend(names::recover(file));
        }
        let orc = orc::Orc::parse(|name| file.plain_section(name));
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
        let btf = Btf::parse(section(".BTF").1, None).map(Arc::new);
        Self { btf, orc, edges: edges::Edges::parse(section, code), kernel: None }
    }
}

impl Program {
    /// For a module, the kernel that it is linked to. Otherwise the program itself.
    pub(super) fn kernel(&self) -> &Self {
        self.linux.as_ref().and_then(|linux| linux.kernel.as_deref()).unwrap_or(self)
    }

    /// The one to ask about the code at `addr`: a module leaves to its kernel what is not its own.
    pub(super) fn owner(&self, addr: VirtAddr) -> &Self {
        if self.is_text(addr) { self } else { self.kernel() }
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
