//! What a Linux kernel and its modules say about themselves, with no debug information.

mod btf;
mod edges;
mod kallsyms;
mod layouts;
mod names;
mod orc;
mod section;
#[cfg(test)]
mod tests;
mod types;

use std::ops::Range;
use std::sync::Arc;

pub(super) use btf::Btf;
pub(crate) use edges::Thunk;
pub(super) use edges::jump_target;
use layouts::Layouts;
pub(super) use layouts::{Layout, Table};
pub(super) use orc::Orc;
use section::{Section, array, int, relative};

use super::Symbol;
use super::elf::ElfFile;
use crate::addr::VirtAddr;
use crate::image::{self, Image};

const NO_TYPES: (&str, &str) = (".BTF", "its types are missing");
const NO_ORC: (&str, &str) = (".orc_unwind", "stacks may end early");
const NO_EDGES: &str = "returns and blocks may be missed, and probes may disturb its patching of itself";

/// The tables of a kernel or of a module.
pub(super) struct Linux {
    pub btf: Option<Arc<Btf>>,
    pub orc: Orc,
    pub layouts: Layouts,
    pub edges: edges::Edges,
    /// A module's data that lasts as long as it does.
    pub data: Vec<Range<VirtAddr>>,
    /// The sections that are left unused for want of a known layout, each with what is lost by that.
    pub unused: Vec<(&'static str, &'static str)>,
}

impl Linux {
    /// Reads the kernel in `file`, and adds to `symbols` its own table unless they come from a better one.
    pub fn of_kernel(image: &Image, file: &ElfFile, symbols: &mut Vec<Symbol>) -> Self {
        if !symbols.iter().any(|symbol| symbol.is_sized) {
            symbols.extend(names::recover(file));
        }
        let plain = |name: &str| file.plain_section(name);
        let orc = Orc::parse(orc::Format::recognise(plain), plain);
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
        Self { btf, orc, edges: edges::Edges::parse(&layouts, section, code), data: Vec::new(), layouts, unused }
    }

    /// Reads a module's tables in the layouts of its `kernel`'s. `unloaded` gives the sections that stay in the file.
    pub fn of_module<'s>(
        kernel: Option<&Self>,
        section: impl Fn(&str) -> Section<'s>,
        code: impl Fn(VirtAddr) -> &'s [u8],
        unloaded: impl Fn(&str) -> Option<&'s [u8]>,
        symbols: &mut [Symbol],
    ) -> Self {
        let (types, kernel_types) = (unloaded(".BTF"), kernel.and_then(|linux| linux.btf.clone()));
        let btf = types.and_then(|types| Btf::of_module(types, unloaded(".BTF.base"), kernel_types)).map(Arc::new);
        let unused = Vec::from_iter((types.is_some() && btf.is_none()).then_some(NO_TYPES));
        let layouts = kernel.map(|linux| linux.layouts.clone()).unwrap_or_default();
        let orc = Orc::parse(kernel.and_then(|linux| linux.orc.format), &section);
        symbols.iter_mut().for_each(|symbol| names::refine(symbol, &orc));
        Self { btf, orc, edges: edges::Edges::parse(&layouts, section, code), data: Vec::new(), layouts, unused }
    }
}
