//! From the text of `at` to addresses.

mod copies;
mod finder;
mod functions;
mod lines;
mod paths;

use std::sync::Arc;

use super::dwarf::Offset;
use super::{Program, Symbol, SymbolKind};
use crate::addr::VirtAddr;
use crate::config::Text;
use crate::error::{Result, bail};
use crate::image::Protocol;
use crate::{text, units};

/// A place at which something that a probe names starts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Site {
    pub addr: VirtAddr,
    /// Only an arrival from this instruction counts.
    pub via: Option<VirtAddr>,
    pub meaning: Meaning,
    /// The function that was asked for, as the source calls it.
    pub name: Option<Arc<str>>,
    /// For one of an ifunc's choices, the word that holds the address of the chosen one.
    pub chosen_in: Option<VirtAddr>,
}

/// What starts at a site.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Meaning {
    /// A call of a function.
    Function,
    /// A call of a clone, reached by the name of its original, whose arguments may be anywhere.
    Clone,
    /// An instruction.
    Address,
    /// A call that cannot be followed to its return: of an inlined copy or, with no scope, of a split function.
    Copy(Option<Scope>),
    Line(Option<Scope>),
    /// No call, but more code of a function that has been entered elsewhere.
    Part,
}

/// Whose variables a site sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Scope {
    /// A function, or an inlined copy of one.
    pub(super) instance: Offset,
    /// Which of the statements at the address it is. `None` if the variables' places are not known there.
    pub(super) view: Option<u32>,
}

impl Site {
    pub fn new(addr: VirtAddr) -> Self {
        Self { addr, via: None, meaning: Meaning::Address, name: None, chosen_in: None }
    }

    /// `by_source_name` says that the symbol stands for the function that it was made from.
    fn of(symbol: &Symbol, by_source_name: bool) -> Self {
        let name = if by_source_name { symbol.source_name() } else { &symbol.name };
        let meaning = if by_source_name && symbol.is_clone() { Meaning::Clone } else { Meaning::Function };
        Self { name: Some(name.into()), meaning, ..Self::new(symbol.addr) }
    }
}

/// The sites of one `at`, and what a user must know to read their hits.
#[derive(Default)]
pub(crate) struct Resolved {
    pub sites: Vec<Site>,
    pub notes: Vec<String>,
}

impl FromIterator<VirtAddr> for Resolved {
    fn from_iter<T: IntoIterator<Item = VirtAddr>>(addrs: T) -> Self {
        Self { sites: addrs.into_iter().map(Site::new).collect(), notes: Vec::new() }
    }
}

/// "`a`, `b` and 3 more", unless there are none.
fn listed(mut names: Vec<String>) -> Option<String> {
    const MAX_LISTED: usize = 3;
    names.dedup();
    let shown =
        Vec::from_iter(names.iter().take(MAX_LISTED).map(|name| format!("`{}`", text::printable(name)))).join(", ");
    match names.len() {
        0 => None,
        1..=MAX_LISTED => Some(shown),
        all => Some(format!("{shown} and {} more", all - MAX_LISTED)),
    }
}

/// What a probe needs of its sites.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Want {
    /// Each must be the entry of a function.
    pub functions: bool,
    /// They may lie in data or outside the image, since code arrives there later.
    pub anywhere: bool,
}

const OPTIMISED: &str = "in optimised code, a line or an inlined call is counted where the debug information puts it, \
    and so not on a path from which the compiler has removed it";
const LATER: &str = "if code arrives there later, set arm_at to a place that runs after it has";

impl Program {
    /// The addresses that `at` names, in order, with no inlined copy of a function.
    pub fn sites(&self, at: &Text, want: Want) -> Result<Vec<VirtAddr>> {
        let mut addrs = Vec::from_iter(self.resolve(at, want, Some(false))?.sites.into_iter().map(|site| site.addr));
        addrs.sort();
        addrs.dedup();
        Ok(addrs)
    }

    /// The sites that `at` names. `inlined` says whether a function's inlined copies count, as by default they do for
    /// a name and not for a glob.
    pub fn resolve(&self, at: &Text, want: Want, inlined: Option<bool>) -> Result<Resolved> {
        self.resolve_text(at.text.trim(), want, inlined).map_err(|error| at.error(error))
    }

    fn resolve_text(&self, at: &str, want: Want, inlined: Option<bool>) -> Result<Resolved> {
        let is_name = || !self.named(at).is_empty();
        let suffix = |mark| at.rsplit_once(mark).map(|(head, tail)| (head.trim(), tail.trim())).filter(|_| !is_name());
        let resolved = if at.is_empty() {
            bail!("the site is empty; write a symbol, symbol+offset, an address, file:line or a glob");
        } else if let Some(addr) = units::parse_number(at) {
            Resolved::from_iter([VirtAddr(addr)])
        } else if let Some((name, "*")) = suffix('+') {
            if want.functions {
                bail!("this probe needs whole functions, but `+*` names each instruction; leave it out");
            }
            return self.every_instruction(name, want).map(Resolved::from_iter);
        } else if let Some((name, offset)) =
            suffix('+').and_then(|(name, tail)| Some((name, units::parse_number(tail)?)))
        {
            match units::parse_number(name) {
                Some(base) => Resolved::from_iter([VirtAddr(base) + offset]),
                None => self.matching(name, want)?.iter().map(|symbol| symbol.addr + offset).collect(),
            }
        } else if let Some((file, line)) = suffix(':').and_then(|(file, tail)| Some((file, tail.parse().ok()?))) {
            self.line_sites(file, line)?
        } else {
            self.function_sites(at, want, inlined)?
        };
        for site in &resolved.sites {
            let is_copy = matches!(site.meaning, Meaning::Copy(_));
            self.check_site(site.addr, Want { functions: want.functions && !is_copy, ..want })?;
        }
        Ok(resolved)
    }

    /// The functions at `entries`, for a note.
    fn listed(&self, entries: &[VirtAddr]) -> Option<String> {
        listed(entries.iter().map(|entry| self.label(*entry).unwrap_or_else(|| entry.to_string())).collect())
    }

    fn every_instruction(&self, name: &str, want: Want) -> Result<Vec<VirtAddr>> {
        let mut functions = self.matching(name, want)?;
        functions.dedup_by_key(|function| function.addr);
        let mut sites = Vec::new();
        for function in functions {
            self.check_site(function.addr, want)?;
            let Some(extent) = self.extent(function.addr) else {
                let name = text::printable(&function.name);
                bail!("the code of `{name}` is not known; give its ELF file with --symbols");
            };
            if function.is_sized {
                for range in &extent.ranges {
                    let valid = self.listing(range, extent.bitness).take_while(|found| !found.is_invalid());
                    sites.extend(valid.map(|found| VirtAddr(found.ip())));
                }
            } else {
                // Nothing says where it ends, and a probe on data would change the guest.
                let reached = self.blocks(function.addr).into_iter().flat_map(|block| block.instructions);
                sites.extend(reached.map(|found| VirtAddr(found.ip())));
            }
        }
        Ok(sites)
    }

    /// Refuses an address at which a probe would harm the guest, or never fire.
    fn check_site(&self, site: VirtAddr, want: Want) -> Result<()> {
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
                // Firmware may load code anywhere.
                None if self.image.protocol == Protocol::Firmware => Ok(()),
                Some(_) => bail!("{} is in data, not in code; {LATER}", self.describe_site(site)),
                None => bail!("{} is outside the image; {LATER}", self.describe_site(site)),
            };
        } else if self.table.at(addr).any(|symbol| symbol.kind != SymbolKind::Data && symbol.cold_part_of().is_none()) {
            return Ok(());
        }
        if let Some(boundaries) = self.boundaries(addr).filter(|boundaries| !boundaries.contains(addr)) {
            let [below, above] = boundaries.around(addr).map(|boundary| self.describe_site(site + (boundary - addr)));
            bail!("{} is inside an instruction; use {below} or {above}", self.describe_site(site));
        } else if let Some(function) = self.sized_function(addr).filter(|_| want.functions) {
            let name = text::printable(function.name.split(".cold").next().unwrap_or_default());
            bail!("{} is not the entry of a function, which this probe needs; use `{name}`", self.describe_site(site));
        }
        Ok(())
    }

    fn describe_site(&self, addr: VirtAddr) -> String {
        self.label(addr).map_or_else(|| addr.to_string(), |label| format!("{} ({addr})", text::printable(&label)))
    }
}
