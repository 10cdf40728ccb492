//! Symbols, code and source lines as a person who is choosing sites wants to see them.

use iced_x86::Instruction;

use super::dwarf::Position;
use super::{Program, Symbol, SymbolKind, demangle};
use crate::addr::VirtAddr;
use crate::expr::types::{Types, declarator};
use crate::text;

impl Program {
    /// `f(int size, char *name) -> void *` as far as the types are known, else the name.
    pub fn declaration(&self, symbol: &Symbol) -> String {
        let declared =
            (symbol.kind == SymbolKind::Function).then(|| self.declared(symbol.addr, Some(symbol.source_name())));
        let Some((signature, _)) = declared.flatten() else {
            return demangle::signature(symbol.raw_name()).unwrap_or_else(|| symbol.name.clone());
        };
        let parameters = signature.parameters.iter().map(|it| declarator(&self.name(it.ty), &it.name));
        let result = signature.result.map(|ty| format!(" -> {}", self.name(ty))).unwrap_or_default();
        format!("{}({}){result}", symbol.name, Vec::from_iter(parameters).join(", "))
    }

    /// What to tell a user if the program refers to debug information that was not found.
    pub fn missing_debug_info(&self) -> Option<String> {
        let missing = if self.dwarfs().next().is_some() {
            Vec::from_iter(self.dwarfs().flat_map(|dwarf| dwarf.missing.clone()))
        } else {
            Vec::from_iter(self.files.iter().filter_map(|file| Some(file.elf.debug_link()?.0.display().to_string())))
        };
        let (first, others) = missing.split_first()?;
        let more = match others.len() {
            0 => String::new(),
            count => format!(" and {}", text::count(count as u64, "more file")),
        };
        Some(format!(
            "the debug information of {} is in {}{more}, which is missing or from another build; put it beside the program",
            self.image.path.display(),
            text::printable(first)
        ))
    }

    /// Whether a symbol file describes code that the image does not hold, as when the guest unpacks it.
    pub fn has_code_outside_image(&self) -> bool {
        self.text.iter().any(|text| !self.is_in_image(text.start) || !self.is_in_image(text.end.back(1)))
    }

    pub fn locate(&self, addr: VirtAddr) -> Position {
        self.dwarfs_at(addr).find_map(|(addr, dwarf)| dwarf.position(addr)).unwrap_or_default()
    }

    /// The text of a line, if the host has the file.
    pub fn source_line(&self, file: &str, line: u32) -> Option<String> {
        self.cache.sources.lines(file).get(line.checked_sub(1)? as usize).cloned()
    }

    /// `heap.c:42`, as a site would be written.
    pub fn short_source(&self, addr: VirtAddr) -> Option<String> {
        self.locate(addr).innermost().map(|(file, line)| format!("{}:{line}", text::file_name(&file)))
    }

    /// The text of the line that `addr` is from.
    pub fn source_at(&self, addr: VirtAddr) -> Option<String> {
        self.locate(addr).innermost().and_then(|(file, line)| self.source_line(&file, line))
    }

    /// Where the instruction at `addr` ends.
    pub fn next_instruction(&self, addr: VirtAddr) -> Option<VirtAddr> {
        let bitness = self.extent(self.containing(addr)?.addr)?.bitness;
        Some(VirtAddr(self.listing(&(addr..addr + 15), bitness).next()?.next_ip()))
    }

    /// Every instruction of the function at `entry`, with its `.cold` part.
    pub fn instructions(&self, entry: VirtAddr) -> Option<impl Iterator<Item = Instruction>> {
        let extent = self.extent(entry)?;
        Some(extent.ranges.into_iter().flat_map(move |range| self.listing(&range, extent.bitness)))
    }
}
