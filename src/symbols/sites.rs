//! From the text of `at` to addresses.

use wildmatch::WildMatch;

use super::{Program, Symbol, SymbolKind};
use crate::addr::VirtAddr;
use crate::config::Text;
use crate::error::{Result, bail};
use crate::{text, units};

/// What a probe needs of its sites.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Want {
    /// Each must be the entry of a function.
    pub functions: bool,
    /// They may lie in data or outside the image, since code arrives there later.
    pub anywhere: bool,
}

const LATER: &str = "if code arrives there later, set arm_at to a place that runs after it has";

impl Program {
    /// The addresses that `at` names, in order.
    pub fn sites(&self, at: &Text, want: Want) -> Result<Vec<VirtAddr>> {
        let mut sites = self.resolve(at.text.trim(), want).map_err(|error| at.error(error))?;
        sites.sort();
        sites.dedup();
        Ok(sites)
    }

    fn resolve(&self, at: &str, want: Want) -> Result<Vec<VirtAddr>> {
        let is_name = || !self.named(at).is_empty();
        let suffix = |mark| at.rsplit_once(mark).map(|(head, tail)| (head.trim(), tail.trim())).filter(|_| !is_name());
        let sites = if at.is_empty() {
            bail!("the site is empty; write a symbol, symbol+offset, an address, file:line or a glob");
        } else if let Some(addr) = units::parse_number(at) {
            vec![VirtAddr(addr)]
        } else if let Some((name, "*")) = suffix('+') {
            if want.functions {
                bail!("this probe needs whole functions, but `+*` names each instruction; leave it out");
            }
            return self.every_instruction(name, want);
        } else if let Some((name, offset)) =
            suffix('+').and_then(|(name, tail)| Some((name, units::parse_number(tail)?)))
        {
            match units::parse_number(name) {
                Some(base) => vec![VirtAddr(base) + offset],
                None => self.matching(name, want)?.iter().map(|symbol| symbol.addr + offset).collect(),
            }
        } else if let Some((file, line)) = suffix(':').and_then(|(file, tail)| Some((file, tail.parse().ok()?))) {
            self.line_sites(file, line)?
        } else {
            self.matching(at, want)?.iter().map(|symbol| symbol.addr).collect()
        };
        sites.iter().try_for_each(|site| self.admit(*site, want))?;
        Ok(sites)
    }

    /// The symbols of this name, else the functions that match it as a glob.
    fn matching(&self, name: &str, want: Want) -> Result<Vec<&Symbol>> {
        let mut found = self.named(name);
        // A static variable may share a function's name.
        if found.iter().any(|symbol| symbol.kind != SymbolKind::Data) {
            found.retain(|symbol| symbol.kind != SymbolKind::Data);
        }
        if !found.is_empty() {
            return Ok(found);
        } else if self.symbols().is_empty() {
            bail!("unknown symbol `{name}`: the image has no symbols; give them with --symbols, or write an address");
        }
        let code = self.symbols().iter().filter(|symbol| symbol.kind != SymbolKind::Data);
        let hint = |wrong| text::suggestion(wrong, code.clone().map(|symbol| text::printable(&symbol.name)));
        if !name.contains(['*', '?']) {
            bail!("unknown symbol `{name}`{}", hint(name));
        }
        let has_functions = code.clone().any(|symbol| symbol.kind == SymbolKind::Function);
        let is_function =
            |symbol: &&Symbol| if has_functions { symbol.kind == SymbolKind::Function } else { symbol.is_global };
        let glob = WildMatch::new(name);
        found.extend(code.clone().filter(is_function).filter(|symbol| {
            glob.matches(&symbol.name)
                && self.is_text(symbol.addr)
                && !(want.functions && symbol.cold_part_of().is_some())
        }));
        if found.is_empty() {
            bail!("no function matches `{name}`{}", hint(name.trim_matches('*')));
        }
        Ok(found)
    }

    fn every_instruction(&self, name: &str, want: Want) -> Result<Vec<VirtAddr>> {
        let mut functions = self.matching(name, want)?;
        functions.dedup_by_key(|function| function.addr);
        let mut sites = Vec::new();
        for function in functions {
            self.admit(function.addr, want)?;
            let Some(extent) = self.extent(function.addr) else {
                bail!(
                    "the code of `{}` is not known; give its ELF file with --symbols",
                    text::printable(&function.name)
                );
            };
            if function.is_sized {
                for range in &extent.ranges {
                    let valid = self.listing(range, extent.bitness).take_while(|found| !found.is_invalid());
                    sites.extend(valid.map(|found| VirtAddr(found.ip())));
                }
            } else {
                // Nothing says where it ends, and a probe on data would change the guest.
                let blocks = self.graph(function.addr, &Default::default()).into_iter().flat_map(|graph| graph.blocks);
                sites.extend(blocks.flat_map(|(_, block)| block.instructions).map(|found| VirtAddr(found.ip())));
            }
        }
        Ok(sites)
    }

    /// Refuses an address at which a probe would harm the guest, or never fire.
    fn admit(&self, site: VirtAddr, want: Want) -> Result<()> {
        let addr = self.linked(site);
        let symbol = self.containing(addr);
        let is_code = match symbol {
            Some(symbol) if symbol.kind == SymbolKind::Data => {
                self.is_text(addr) && !symbol.is_sized && addr == self.entry()
            }
            Some(symbol) if symbol.is_from_symbol_file && symbol.addr == addr => true,
            _ => self.is_text(addr),
        };
        if !is_code {
            return match self.physical(addr) {
                _ if want.anywhere => Ok(()),
                Some(_) => bail!("{} is in data, not in code; {LATER}", self.describe(site)),
                None => bail!("{} is outside the image; {LATER}", self.describe(site)),
            };
        } else if self.table.at(addr).any(|symbol| symbol.kind != SymbolKind::Data && symbol.cold_part_of().is_none()) {
            return Ok(());
        }
        if let Some(boundaries) = self.boundaries(addr).filter(|boundaries| !boundaries.contains(addr)) {
            let [below, above] = boundaries.around(addr).map(|boundary| self.describe(site + (boundary - addr)));
            bail!("{} is inside an instruction; use {below} or {above}", self.describe(site));
        } else if let Some(function) = self.sized_function(addr).filter(|_| want.functions) {
            let name = text::printable(function.name.split(".cold").next().unwrap_or_default());
            bail!("{} is not the entry of a function, which this probe needs; use `{name}`", self.describe(site));
        }
        Ok(())
    }

    fn describe(&self, addr: VirtAddr) -> String {
        self.label(addr).map_or_else(|| addr.to_string(), |label| format!("{} ({addr})", text::printable(&label)))
    }
}
