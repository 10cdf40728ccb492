//! A program and its symbols. The files that use this one each add the methods of their own topic.

use std::ops::Range;
use std::sync::Arc;

use super::cache::Cache;
use super::debug_file::DebugFile;
use super::dwarf::Dwarf;
use super::linux::Linux;
use super::table::{Symbol, Table};
use crate::addr::{PhysAddr, VirtAddr};
use crate::image::{self, Image, Protocol, Segment};
use crate::text;
use crate::x86::Bitness;

/// A guest's image, with all that its own symbols and a symbol file say about it.
pub(crate) struct Program {
    pub image: Image,
    /// It runs in a Linux guest's user space, perhaps away from the addresses that it was linked for.
    pub is_user: bool,
    /// The programs that the guest brings into memory by itself, each where it was linked.
    pub guest_loaded: Vec<Arc<Program>>,
    /// The segments of the symbol file, if it is ELF.
    pub(super) described: Vec<Segment>,
    /// Where there are instructions, sorted and disjoint.
    pub(super) text: Vec<Range<VirtAddr>>,
    pub(super) bitness: Bitness,
    pub(super) table: Table,
    /// The symbol file first, then the image, as far as they are ELF. Each is followed by its separate debug file.
    pub(super) files: Vec<DebugFile>,
    pub(super) linux: Option<Linux>,
    /// For a kernel module, the kernel that it is linked to.
    pub(super) kernel: Option<Arc<Program>>,
    pub(super) cache: Cache,
}

impl Program {
    /// Of the code that the symbols describe.
    pub fn bitness(&self) -> Bitness {
        self.bitness
    }

    pub fn is_linux(&self) -> bool {
        self.image.protocol == Protocol::Linux
    }

    pub fn is_kernel_module(&self) -> bool {
        self.kernel.is_some()
    }

    /// Whether its functions follow Microsoft's calling convention unless they say otherwise.
    pub fn uses_microsoft_abi(&self) -> bool {
        self.files.first().is_some_and(|file| file.elf.uses_microsoft_abi)
    }

    /// The name of its file.
    pub fn file_name(&self) -> String {
        self.image.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// The Linux kernel that the guest runs, whether directly or through a boot loader.
    pub fn linux_kernel(self: &Arc<Self>) -> Option<&Arc<Self>> {
        [self].into_iter().chain(&self.guest_loaded).find(|program| program.is_linux())
    }

    /// The program that a user most likely means: the image, unless only one that the guest loads has symbols.
    pub fn principal(self: &Arc<Self>) -> &Arc<Self> {
        self.guest_loaded.first().filter(|_| self.symbols().is_empty()).unwrap_or(self)
    }

    /// Where there are instructions, in order.
    pub fn text(&self) -> &[Range<VirtAddr>] {
        &self.text
    }

    /// Where the image's segments put `addr`. An address that is only in a physical range maps to itself.
    pub fn physical(&self, addr: VirtAddr) -> Option<PhysAddr> {
        let addr = self.linked(addr);
        self.image.segments.iter().find_map(|segment| Some(segment.phys + segment.offset_of(addr)?))
    }

    /// The address that `addr` was linked for, since code may run at its physical address until paging is on.
    pub(super) fn linked(&self, addr: VirtAddr) -> VirtAddr {
        if self.image.segments.iter().any(|segment| segment.offset_of(addr).is_some()) || self.is_text(addr) {
            return addr;
        }
        self.image.linked_at(PhysAddr(addr.0)).unwrap_or(addr)
    }

    /// The bytes from `addr` to the end of their segment; empty if they are unknown.
    pub fn code(&self, addr: VirtAddr) -> &[u8] {
        let addr = self.linked(addr);
        image::bytes_at(&self.image.segments, addr)
            .or_else(|| image::bytes_at(&self.described, addr))
            .unwrap_or_default()
    }

    /// Where in its ELF file the byte at `addr` is.
    pub fn file_offset(&self, addr: VirtAddr) -> Option<u64> {
        self.image.segments.iter().find_map(|segment| {
            Some(segment.file_offset + segment.offset_of(addr).filter(|offset| *offset < segment.bytes.len() as u64)?)
        })
    }

    /// Whether the image file itself holds the byte at `addr`.
    pub fn is_in_image(&self, addr: VirtAddr) -> bool {
        image::bytes_at(&self.image.segments, self.linked(addr)).is_some()
    }

    /// The DWARF of each file that has some.
    pub(super) fn dwarfs(&self) -> impl Iterator<Item = &Dwarf> {
        self.files.iter().filter_map(DebugFile::dwarf)
    }

    /// The same for the files that have code at `addr`, each with that address in its own terms.
    pub(super) fn dwarfs_at(&self, addr: VirtAddr) -> impl Iterator<Item = (u64, &Dwarf)> {
        self.files.iter().filter_map(move |file| Some((file.elf.unshifted(addr)?, file.dwarf()?)))
    }

    /// Every symbol that stands for code or data, by address.
    pub fn symbols(&self) -> &[Symbol] {
        self.table.placed()
    }

    /// The symbols called `name`, plainly, mangled or by C++ signature; absolute ones too.
    pub fn named(&self, name: &str) -> Vec<&Symbol> {
        self.table.named(name)
    }

    pub fn address(&self, name: &str) -> Option<VirtAddr> {
        self.named(name).first().map(|symbol| symbol.addr)
    }

    pub fn containing(&self, addr: VirtAddr) -> Option<&Symbol> {
        self.table.containing(addr)
    }

    /// `f` or `f+0x12`.
    pub fn label(&self, addr: VirtAddr) -> Option<String> {
        self.label_as(addr, None)
    }

    /// The same by the name `function`, if that is one of several for the code.
    pub fn label_as(&self, addr: VirtAddr, function: Option<&str>) -> Option<String> {
        let symbol = self.containing(addr)?;
        let alias = self.table.at(symbol.addr).find(|alias| Some(alias.source_name()) == function);
        Some(text::label(&alias.unwrap_or(symbol).name, addr - symbol.addr))
    }
}
