//! Symbols and code as a person who is choosing sites wants to see them.

use iced_x86::Instruction;

use super::{Program, Symbol, SymbolKind, demangle};
use crate::addr::VirtAddr;
use crate::expr::types::Types;
use crate::text;

impl Program {
    /// `f(int size, char *name) -> void *` as far as the types are known, else the name.
    pub fn declaration(&self, symbol: &Symbol) -> String {
        let declared =
            (symbol.kind == SymbolKind::Function).then(|| self.declared(symbol.addr, Some(symbol.source_name())));
        let Some((signature, _)) = declared.flatten() else {
            return demangle::signature(symbol.raw_name()).unwrap_or_else(|| symbol.name.clone());
        };
        let parameters = signature.parameters.iter().map(|parameter| {
            let ty = self.name(parameter.ty);
            format!("{ty}{}{}", if ty.ends_with('*') { "" } else { " " }, parameter.name)
        });
        let result = signature.result.map(|ty| format!(" -> {}", self.name(ty))).unwrap_or_default();
        format!("{}({}){result}", symbol.name, Vec::from_iter(parameters).join(", "))
    }

    /// `heap.c:42`, as a site would be written.
    pub fn short_source(&self, addr: VirtAddr) -> Option<String> {
        self.locate(addr).innermost().map(|(file, line)| format!("{}:{line}", text::file_name(&file)))
    }

    /// The text of that line.
    pub fn source_at(&self, addr: VirtAddr) -> Option<String> {
        self.locate(addr).innermost().and_then(|(file, line)| self.source_line(&file, line))
    }

    /// Every instruction of the function at `entry`, with its `.cold` part.
    pub fn instructions(&self, entry: VirtAddr) -> Option<impl Iterator<Item = Instruction>> {
        let extent = self.extent(entry)?;
        Some(extent.ranges.into_iter().flat_map(move |range| self.listing(&range, extent.bitness)))
    }
}
