//! What the kernel's symbols stand for.

use super::edges::Thunk;
use super::kallsyms;
use super::orc::Orc;
use crate::image::KERNEL_MAP;
use crate::symbols::elf::ElfFile;
use crate::symbols::{Symbol, SymbolKind};

/// The symbols of the kernel's own table. It has no sizes, so each reaches to the next.
pub(super) fn recover(file: &ElfFile) -> Vec<Symbol> {
    let entries = kallsyms::recover(file.plain_section(".rodata")).unwrap_or_default();
    let mut symbols = Vec::with_capacity(entries.len());
    let mut places = entries.chunk_by(|a, b| a.addr == b.addr).peekable();
    while let Some(aliases) = places.next() {
        let addr = aliases[0].addr;
        let gap = places.peek().map(|next| next[0].addr - addr);
        let text = file.text.iter().find(|text| text.contains(&addr));
        for entry in aliases {
            let symbol = match text.filter(|_| b"TtWw".contains(&entry.letter)) {
                Some(text) => {
                    let size = gap.unwrap_or(u64::MAX).min(text.end - addr);
                    Symbol::new(&entry.name, addr, size, 0, SymbolKind::Function)
                }
                None => Symbol::new(&entry.name, addr, 0, gap.unwrap_or(1), SymbolKind::Data),
            };
            symbols.push(Symbol { is_global: entry.letter.is_ascii_uppercase(), ..symbol });
        }
    }
    symbols
}

/// Makes a per-CPU symbol a plain number, and keeps globs away from what only looks like a function.
pub(super) fn refine(symbol: &mut Symbol, orc: &Orc) {
    if symbol.addr < KERNEL_MAP {
        (symbol.size, symbol.is_sized) = (0, false);
    } else if symbol.kind == SymbolKind::Function && is_marker(&symbol.name) {
        (symbol.kind, symbol.is_sized) = (SymbolKind::Label, false);
    } else if symbol.kind == SymbolKind::Function && symbol.cold_part_of().is_none() {
        // `srso_safe_ret` is the end of a return thunk, and lies within an instruction of the function before it.
        let is_thunk = Thunk::named(&symbol.name).is_some() || symbol.name.ends_with("_safe_ret");
        let is_never_called = is_thunk || orc.rules_out_a_call(symbol.addr);
        symbol.kind = if is_never_called { SymbolKind::Label } else { SymbolKind::Function };
    }
}

/// Whether `name` marks the padding before a function, or an end of a stretch of code.
fn is_marker(name: &str) -> bool {
    const STRETCHES: [&str; 6] =
        ["_text", "_stext", "_etext", "_sinittext", "_einittext", "__x86_indirect_thunk_array"];
    let is_bound = || name.ends_with("_text_start") || name.ends_with("_text_end");
    name.starts_with("__pfx_")
        || name.starts_with("__cfi_")
        || name.starts_with("__") && is_bound()
        || STRETCHES.contains(&name)
}
