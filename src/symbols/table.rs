//! Symbols, by address and by name.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::collect::grouped;
use super::demangle;
use crate::addr::VirtAddr;

const CLONE_MARKS: [&str; 7] = ["isra", "constprop", "part", "clone", "argprom", "argelim", "specialized"];
const RENAMING_MARKS: [&str; 4] = ["lto_priv", "llvm", "__uniq", "localalias"];

/// A symbol's name without what a compiler adds to that of a clone or of a static that it has renamed.
pub(crate) fn source_name(symbol: &str) -> &str {
    let is_added =
        |part: &str| CLONE_MARKS.contains(&part) || RENAMING_MARKS.contains(&part) || part.parse::<u128>().is_ok();
    let mut name = symbol;
    while let Some((rest, _)) = name.rsplit_once('.').filter(|(rest, part)| !rest.is_empty() && is_added(part)) {
        name = rest;
    }
    // The number of a `.cold.1` is its own.
    if name.ends_with(".cold") { symbol } else { name }
}

/// What a symbol stands for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SymbolKind {
    Function,
    /// An untyped place in code.
    Label,
    #[default]
    Data,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Symbol {
    /// Demangled: C++ without parameters, Rust without the hash.
    pub name: String,
    pub addr: VirtAddr,
    /// As stated, else up to the next symbol or the end of the section.
    pub size: u64,
    pub kind: SymbolKind,
    /// As the linker knows it, if that differs from `name`.
    pub mangled: Option<String>,
    /// Whether `size` was stated.
    pub(super) is_sized: bool,
    pub(super) is_global: bool,
    pub(super) is_from_symbol_file: bool,
    /// Tells the local symbols of one object file from those of another.
    pub(super) object: u32,
    /// The source file of a local symbol.
    pub(super) file: Option<Arc<str>>,
    /// It is a resolver, which returns the address of the function to call.
    pub(super) is_ifunc: bool,
}

impl Symbol {
    /// A local symbol of `size` bytes, or where that is 0, of at most `room`. With neither it is just a number.
    pub(super) fn new(raw: &[u8], addr: VirtAddr, size: u64, room: u64, kind: SymbolKind) -> Self {
        let raw = String::from_utf8_lossy(raw).into_owned();
        let (name, mangled) = match demangle::short(&raw) {
            Some(name) => (name, Some(raw)),
            None => (raw, None),
        };
        let (is_sized, size) = (size != 0, if size == 0 { room } else { size }.min(u64::MAX - addr.0));
        Self { name, addr, size, kind, mangled, is_sized, ..Self::default() }
    }

    pub fn range(&self) -> Range<VirtAddr> {
        self.addr..self.addr + self.size
    }

    pub(super) fn raw_name(&self) -> &str {
        self.mangled.as_ref().unwrap_or(&self.name)
    }

    pub fn source_name(&self) -> &str {
        source_name(&self.name)
    }

    /// Of several symbols at one address, the one with the lowest rank names it.
    fn rank(&self) -> impl Ord + use<> {
        let underscores = self.name.bytes().take_while(|byte| *byte == b'_').count();
        (!self.is_sized, self.kind, self.is_ifunc, !self.is_global, underscores)
    }

    fn marks(&self) -> impl Iterator<Item = &str> {
        self.name[self.source_name().len()..].split('.')
    }

    /// Whether it is a copy of a function that may take other arguments than its source says.
    pub fn is_clone(&self) -> bool {
        self.marks().any(|mark| CLONE_MARKS.contains(&mark))
    }

    /// Whether it is a function without its first statements, which GCC inlines.
    pub(super) fn is_split_part(&self) -> bool {
        self.marks().any(|mark| mark == "part")
    }

    /// The raw name of the function that this is the rarely run part of.
    pub(super) fn cold_part_of(&self) -> Option<&str> {
        let (function, number) = self.raw_name().rsplit_once(".cold")?;
        number.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit()).then_some(function)
    }
}

pub(super) struct Table {
    /// Those with a place, by address and the best name first; then the plain numbers.
    symbols: Vec<Symbol>,
    placed: usize,
    /// The symbols that addresses are named after, in order.
    owners: Vec<usize>,
    by_name: OnceLock<FxHashMap<String, Vec<usize>>>,
    /// Those that the source calls otherwise, by that name without generic arguments.
    by_source_name: OnceLock<FxHashMap<String, Vec<usize>>>,
    /// By the raw name of their function.
    cold: FxHashMap<String, Vec<usize>>,
}

impl Table {
    pub fn new(mut symbols: Vec<Symbol>) -> Self {
        // The image and the symbol file may both have a symbol.
        symbols.sort_by(|a, b| (a.addr, a.raw_name(), !a.is_sized).cmp(&(b.addr, b.raw_name(), !b.is_sized)));
        symbols.dedup_by(|a, b| (a.addr, a.raw_name()) == (b.addr, b.raw_name()));
        symbols.sort_by_key(|symbol| (symbol.size == 0, symbol.addr, symbol.rank()));
        let placed = symbols.partition_point(|symbol| symbol.size != 0);
        for index in 0..placed {
            let addr = symbols[index].addr;
            let next = symbols[..placed].partition_point(|symbol| symbol.addr <= addr);
            if !symbols[index].is_sized && next < placed {
                symbols[index].size = symbols[index].size.min(symbols[next].addr - addr);
            }
        }
        let mut owners = Vec::<usize>::new();
        for (index, symbol) in symbols[..placed].iter().enumerate() {
            let is_covered = owners.last().map(|last| &symbols[*last]).is_some_and(|last| {
                last.range().contains(&symbol.addr)
                    && (last.addr == symbol.addr || !symbol.is_sized || symbol.range().end <= last.range().end)
            });
            if !is_covered {
                owners.push(index);
            }
        }
        let numbered = symbols[..placed].iter().enumerate();
        let cold = grouped(numbered.filter_map(|(index, symbol)| Some((symbol.cold_part_of()?.into(), index))));
        Self { symbols, placed, owners, by_name: OnceLock::new(), by_source_name: OnceLock::new(), cold }
    }

    pub fn placed(&self) -> &[Symbol] {
        &self.symbols[..self.placed]
    }

    /// The symbols from the first one at or after `addr`.
    pub fn from(&self, addr: VirtAddr) -> &[Symbol] {
        &self.placed()[self.placed().partition_point(|symbol| symbol.addr < addr)..]
    }

    /// The symbols that start at `addr`.
    pub fn at(&self, addr: VirtAddr) -> impl Iterator<Item = &Symbol> {
        self.from(addr).iter().take_while(move |symbol| symbol.addr == addr)
    }

    /// The nearest symbol at or before `addr`, even if it ends before it.
    pub fn preceding(&self, addr: VirtAddr) -> Option<&Symbol> {
        let after = self.owners.partition_point(|index| self.symbols[*index].addr <= addr);
        Some(&self.symbols[self.owners[after.checked_sub(1)?]])
    }

    pub fn containing(&self, addr: VirtAddr) -> Option<&Symbol> {
        self.preceding(addr).filter(|symbol| symbol.range().contains(&addr))
    }

    pub fn named(&self, name: &str) -> Vec<&Symbol> {
        let by_name = self.by_name.get_or_init(|| {
            grouped(self.symbols.iter().enumerate().flat_map(|(index, symbol)| {
                std::iter::once(&symbol.name).chain(&symbol.mangled).map(move |name| (name.clone(), index))
            }))
        });
        match by_name.get(name) {
            Some(indices) => indices.iter().map(|index| &self.symbols[*index]).collect(),
            None if name.contains('(') => {
                let candidates = self.symbols.iter().filter(|symbol| name.contains(&symbol.name));
                candidates.filter(|symbol| demangle::has_signature(symbol.raw_name(), name)).collect()
            }
            None => Vec::new(),
        }
    }

    /// The same, and those that were made from what the source calls `name`: clones, and instances of a generic.
    pub fn sources(&self, name: &str) -> Vec<&Symbol> {
        let by_source_name = self.by_source_name.get_or_init(|| {
            grouped(self.placed().iter().enumerate().filter_map(|(index, symbol)| {
                let bare = demangle::bare(symbol.source_name());
                (bare != symbol.name).then(|| (bare.into_owned(), index))
            }))
        });
        let bare = demangle::bare(name);
        let made = by_source_name.get(&*bare).into_iter().flatten().map(|index| &self.symbols[*index]);
        let others = made
            .chain(self.named(&bare))
            .filter(|symbol| symbol.name != name && demangle::answers_to(symbol.source_name(), name));
        let mut found = Vec::from_iter(self.named(name).into_iter().chain(others));
        found.sort_by_key(|symbol| (symbol.addr, symbol.raw_name()));
        found.dedup_by(|a, b| std::ptr::eq(*a, *b));
        found
    }

    /// The `.cold` parts that by their name belong to `function`.
    pub fn cold_parts(&self, function: &Symbol) -> impl Iterator<Item = &Symbol> {
        self.cold.get(function.raw_name()).into_iter().flatten().map(|index| &self.symbols[*index])
    }
}
