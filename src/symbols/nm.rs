//! The text of `nm`, `nm -S` and `System.map`.

use super::table::{Symbol, SymbolKind};
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::error::{Result, bail};
use crate::image::Segment;

struct Line<'t> {
    addr: u64,
    size: u64,
    letter: char,
    name: &'t str,
}

fn word(text: &str) -> Option<(&str, &str)> {
    text.trim_start().split_once([' ', '\t'])
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x").trim_start_matches("0X"), 16).ok()
}

impl<'t> Line<'t> {
    fn parse(line: &'t str) -> Option<Self> {
        let (addr, rest) = word(line)?;
        let (size, (letter, name)) = match word(rest)? {
            (size, rest) if size.len() > 1 => (hex(size)?, word(rest)?),
            unsized_symbol => (0, unsized_symbol),
        };
        // After a tab comes a module or a source line.
        let name = name.trim().split('\t').next()?;
        Some(Self { addr: hex(addr)?, size, letter: letter.parse().ok()?, name })
    }
}

pub(super) fn parse(bytes: &[u8], shift: u64, segments: &[Segment]) -> Result<Vec<Symbol>> {
    let text = String::from_utf8_lossy(bytes);
    let mut lines = Vec::new();
    for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1u64..) {
        let is_undefined = matches!(word(line), Some(("U" | "w" | "v", _)));
        match Line::parse(line) {
            Some(line) => lines.push(line),
            None if line.is_empty() || is_undefined || line.ends_with(':') || line.starts_with('#') => {}
            None => bail!("line {number} is not like `00401000 T main`; give an ELF file, or the output of nm"),
        }
    }
    if lines.is_empty() {
        bail!("it has no symbols; give an ELF file, or the output of nm");
    }
    // Where sizes are listed, functions have one.
    let lists_sizes = lines.iter().any(|line| line.size != 0);
    let symbol = |line: &Line| {
        let kind = match line.letter {
            'T' | 't' | 'W' | 'w' | 'i' if line.size != 0 || !lists_sizes => SymbolKind::Function,
            'T' | 't' | 'W' | 'w' => SymbolKind::Label,
            _ => SymbolKind::Data,
        };
        let is_absolute = matches!(line.letter, 'A' | 'a' | 'N');
        let addr = VirtAddr(line.addr) + if is_absolute { 0 } else { shift };
        let in_segment = segments.iter().find_map(|segment| Some(segment.size - segment.offset_of(addr)?));
        let is_end = segments.iter().any(|segment| segment.virt + segment.size == addr);
        let room = in_segment.unwrap_or(if is_end { 0 } else { 16 * PAGE_SIZE });
        let (size, room) = if is_absolute { (0, 0) } else { (line.size, room) };
        Symbol { is_global: line.letter.is_uppercase(), ..Symbol::new(line.name.as_bytes(), addr, size, room, kind) }
    };
    Ok(lines.iter().map(symbol).collect())
}
