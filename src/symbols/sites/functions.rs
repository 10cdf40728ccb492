//! All the code that a function's name stands for: its symbols, its clones, its inlined copies, an ifunc's choices.

use std::collections::BTreeMap;

use iced_x86::{FlowControl, Instruction, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};
use wildmatch::WildMatch;

use super::{Meaning, OPTIMISED, Resolved, Site, Want};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::symbols::code::scan::mentions;
use crate::symbols::dwarf::{Dwarf, Inlined};
use crate::symbols::{Program, Symbol, SymbolKind, demangle};
use crate::text::{self, printable};

impl Program {
    /// The sites of the function `name`, or else of those that match it as a glob. `inlined` says whether copies
    /// count, as by default they do for a name and not for a glob.
    pub(super) fn function_sites(&self, name: &str, want: Want, inlined: Option<bool>) -> Result<Resolved> {
        let mut symbols = code_first(self.table.sources(name));
        let is_alone = symbols.iter().any(|symbol| symbol.kind == SymbolKind::Data) || symbols.is_empty();
        let asks_dwarf = inlined != Some(false) || is_alone;
        let mut copied =
            if asks_dwarf { self.inlined(|dwarf| dwarf.inlined_named(name).collect()) } else { Vec::new() };
        symbols.retain(|symbol| symbol.kind != SymbolKind::Data || copied.is_empty());
        let is_glob = symbols.is_empty() && copied.is_empty();
        if is_glob && inlined == Some(true) {
            let glob = WildMatch::new(name);
            copied = self.inlined(|dwarf| dwarf.inlined_functions().filter(|it| matches(&glob, &it.name)).collect());
        } else if symbols.is_empty() && !is_glob && inlined == Some(false) {
            bail!(
                "`{name}` has no code of its own, since every call of it is inlined; a probe reaches those unless it has `inlined = false`"
            );
        }
        if is_glob {
            symbols = self
                .matching(name, want)
                .or_else(|error| if copied.is_empty() { Err(error) } else { Ok(Vec::new()) })?;
        }
        let covers_source = |symbol: &Symbol| {
            if is_glob { inlined == Some(true) } else { symbol.name != name && symbol.raw_name() != name }
        };
        let (parts, whole): (Vec<&Symbol>, Vec<&Symbol>) =
            symbols.iter().partition(|symbol| symbol.is_split_part() && covers_source(symbol));
        let mut resolved = Resolved::default();
        for symbol in &whole {
            if !symbol.is_ifunc {
                resolved.sites.push(Site::of(symbol, covers_source(symbol)));
            } else if !is_glob || whole.iter().all(|other| other.addr != symbol.addr || other.is_ifunc) {
                self.add_ifunc(symbol, &mut resolved)?;
            }
        }
        self.note_aliases(&whole, &mut resolved);
        self.add_copies(name, &copied, want, &mut resolved);
        parts.into_iter().for_each(|part| self.add_part(part, !copied.is_empty(), &mut resolved));
        if resolved.sites.is_empty() {
            bail!("`{name}` is inlined, and the compiler has left none of its code; probe a line that calls it");
        }
        Ok(resolved)
    }

    /// The inlined functions that `ask` finds in each file, with that file's number.
    fn inlined<'p>(&'p self, ask: impl Fn(&'p Dwarf) -> Vec<&'p Inlined>) -> Vec<(usize, &'p Inlined)> {
        let mut found = self.dwarfs().map(|dwarf| Vec::from_iter(ask(dwarf).into_iter().map(|it| (dwarf.file, it))));
        // A symbol file and the image may both describe the same code.
        found.find(|functions| !functions.is_empty()).unwrap_or_default()
    }

    /// The symbols of this name, else those that match it as a glob.
    pub(super) fn matching(&self, name: &str, want: Want) -> Result<Vec<&Symbol>> {
        let mut found = code_first(self.named(name));
        if found.is_empty() {
            found = code_first(self.table.sources(name).into_iter().filter(|symbol| !symbol.is_clone()).collect());
        }
        if !found.is_empty() {
            return Ok(found);
        } else if self.symbols().is_empty() {
            let missing = self.missing_debug_info().unwrap_or("give them with --symbols, or write an address".into());
            bail!("unknown symbol `{name}`: the image has no symbols; {missing}");
        }
        let code = self.symbols().iter().filter(|symbol| symbol.kind != SymbolKind::Data);
        let hint = |wrong| text::suggestion(wrong, code.clone().map(|symbol| printable(symbol.source_name())));
        if self.dwarfs().any(|dwarf| dwarf.codeless_function(name).is_some()) {
            bail!("`{name}` has no code: the compiler has removed it, or folded it into another function");
        } else if !name.contains(['*', '?']) {
            bail!("unknown symbol `{name}`{}", hint(name));
        }
        let glob = WildMatch::new(name);
        let is_wanted = |it: &&Symbol| self.is_text(it.addr) && !(want.functions && it.cold_part_of().is_some());
        let matched = code.clone().filter(|symbol| matches(&glob, &symbol.name)).filter(is_wanted);
        let has_functions = code.clone().any(|symbol| symbol.kind == SymbolKind::Function);
        let is_function = |symbol: &&Symbol| {
            symbol.kind == SymbolKind::Function || !has_functions && symbol.is_global || self.starts_routine(symbol)
        };
        found.extend(matched.clone().filter(is_function));
        if found.is_empty() && !want.functions && self.linux.is_none() {
            found.extend(matched.filter(|label| !self.decode(label.addr).is_invalid()));
        }
        if found.is_empty() {
            bail!("no function matches `{name}`{}", hint(name.trim_matches('*')));
        }
        Ok(found)
    }

    /// Whether a label starts a function in assembly. A probe on one that marks data would change the guest.
    fn starts_routine(&self, label: &Symbol) -> bool {
        let ends_properly = || {
            let blocks = self.blocks(label.addr);
            let leaves = |last: &Instruction| {
                matches!(last.flow_control(), FlowControl::Return | FlowControl::UnconditionalBranch)
            };
            // Two zeros, the commonest data, read as `add [rax], al`.
            let is_data =
                |found: &Instruction| found.is_invalid() || self.code(VirtAddr(found.ip())).starts_with(&[0, 0]);
            blocks.iter().any(|block| leaves(block.last()))
                && !blocks.iter().flat_map(|block| &block.instructions).any(is_data)
        };
        let is_called =
            || self.callers(label.addr).any(|branch| branch.is_call_near() && branch.next_ip() != label.addr.0);
        self.linux.is_none()
            && self.sized_function(label.addr).is_none()
            && (label.addr == self.entry() || is_called() || label.is_global && ends_properly())
    }

    /// Says which of `asked` share their code with functions that were not asked for.
    fn note_aliases(&self, asked: &[&Symbol], resolved: &mut Resolved) {
        const MAX_NOTES: usize = 4;
        let names = FxHashSet::from_iter(asked.iter().map(|symbol| symbol.source_name()));
        let note = |symbol: &&Symbol| {
            let others = self.table.at(symbol.addr).filter(|other| {
                other.kind == SymbolKind::Function && !other.is_ifunc && !names.contains(other.source_name())
            });
            let others = super::listed(Vec::from_iter(others.map(|other| other.source_name().into())))?;
            let name = printable(symbol.source_name());
            Some(format!("`{name}` shares its code with {others}, so calls by either name are counted"))
        };
        let functions = asked.iter().filter(|symbol| symbol.kind == SymbolKind::Function && !symbol.is_ifunc);
        resolved.notes.extend(functions.filter_map(note).take(MAX_NOTES));
    }

    fn add_copies(&self, name: &str, copied: &[(usize, &Inlined)], want: Want, resolved: &mut Resolved) {
        let mut containers = BTreeMap::<_, FxHashMap<_, _>>::new();
        for (file, function) in copied {
            for container in &function.containers {
                containers.entry((*file, *container)).or_default().insert(function.original, function.name.as_str());
            }
        }
        let (known, mut doubts, mut seen) = (resolved.sites.len(), Vec::new(), FxHashSet::default());
        for ((file, container), wanted) in containers {
            // The linker may have folded several such functions into one.
            if let Some(container) = self.describe_function(file, container).filter(|it| seen.insert(it.entry())) {
                let (sites, is_in_doubt) = container.copies(&wanted);
                resolved.sites.extend(sites);
                doubts.extend(is_in_doubt.then(|| container.entry()));
            }
        }
        let (name, places) = (printable(name), text::count((resolved.sites.len() - known) as u64, "place"));
        if resolved.sites.len() > known && want.functions {
            resolved
                .notes
                .push(format!("`{name}` is inlined at {places}, where a call has an `enter` but no `return`"));
        }
        resolved.notes.extend((!copied.is_empty()).then(|| OPTIMISED.into()));
        resolved.notes.extend(self.listed(&doubts).map(|containers| {
            format!("in {containers}, the compiler has unrolled a loop or moved inlined code, so the count of `{name}` may not be the source's")
        }));
    }

    /// GCC splits a function into a head, which it inlines, and a `part` that the head calls. A call of the part is a call
    /// in the source only where no head has counted it.
    fn add_part(&self, part: &Symbol, counts_copies: bool, resolved: &mut Resolved) {
        let name = part.source_name();
        let is_from_head = |addr: VirtAddr| {
            let Some(caller) = self.described(addr) else {
                let is_head = |caller: &Symbol| !caller.is_split_part() && caller.name.split('.').next() == Some(name);
                return self.containing(addr).is_some_and(is_head);
            };
            let Some(instance) = caller.instances_at(addr).next() else { return false };
            let is_counted = match instance.parent {
                Some(_) => counts_copies && !caller.body.is_split_part(instance),
                None => !self.table.at(caller.entry()).any(Symbol::is_split_part),
            };
            is_counted && caller.dwarf.function_name(instance.die).is_some_and(|(own, _)| own == name)
        };
        let (counted, uncounted): (Vec<_>, Vec<_>) =
            self.callers(part.addr).map(|call| VirtAddr(call.ip())).partition(|addr| is_from_head(*addr));
        if self.described(part.addr).is_none() {
            resolved.notes.push(format!(
                "the compiler has split `{}` and may have inlined its start; without DWARF, a call that ends there is not counted",
                printable(name)
            ));
        }
        let entry = Site::of(part, true);
        if counted.is_empty() {
            return resolved.sites.push(entry);
        }
        resolved.sites.push(Site { meaning: Meaning::Part, ..entry.clone() });
        let from = |call| Site { via: Some(call), meaning: Meaning::Copy(None), ..entry.clone() };
        resolved.sites.extend(uncounted.into_iter().map(from));
    }

    /// An ifunc's symbol is that of its resolver, which returns the address of one of the functions that it mentions.
    fn add_ifunc(&self, ifunc: &Symbol, resolved: &mut Resolved) -> Result<()> {
        let function_at = |addr: u64| {
            self.table.at(VirtAddr(addr)).find(|symbol| symbol.kind == SymbolKind::Function && !symbol.is_ifunc)
        };
        let in_table = |addr: u64| {
            let table =
                self.containing(VirtAddr(addr)).filter(|symbol| symbol.kind == SymbolKind::Data && symbol.is_sized);
            let words =
                table.into_iter().flat_map(|table| self.bytes_in(&table.range()).chunks_exact(self.bitness.word()));
            words.map(crate::bytes::little_endian)
        };
        let instructions = self.instructions(ifunc.addr).into_iter().flatten();
        let constants = instructions.filter(|it| it.op0_kind() != OpKind::NearBranch64);
        let mentioned = constants.flat_map(mentions).map(|addr| addr.0);
        let choices = mentioned.flat_map(|addr| std::iter::once(addr).chain(in_table(addr))).filter_map(function_at);
        let choices = BTreeMap::from_iter(choices.map(|choice| (choice.addr, choice.name.clone())));
        let shown = printable(ifunc.source_name());
        let Some(listed) = super::listed(choices.values().cloned().collect()) else {
            bail!(
                "`{shown}` is an ifunc, and what its resolver at {} chooses from cannot be seen; name an implementation",
                ifunc.addr
            );
        };
        let chosen_in =
            self.files.iter().find_map(|file| file.elf.ifunc_slot(ifunc.addr)).filter(|_| choices.len() > 1);
        let entry = Site { chosen_in, meaning: Meaning::Function, ..Site::of(ifunc, true) };
        resolved.sites.extend(choices.keys().map(|&addr| Site { addr, ..entry.clone() }));
        resolved.notes.push(format!(
            "`{shown}` is an ifunc, which chooses from {listed}; direct calls of the chosen one are counted too"
        ));
        Ok(())
    }
}

/// A static variable may share a function's name.
fn code_first(mut symbols: Vec<&Symbol>) -> Vec<&Symbol> {
    if symbols.iter().any(|symbol| symbol.kind != SymbolKind::Data) {
        symbols.retain(|symbol| symbol.kind != SymbolKind::Data);
    }
    symbols
}

fn matches(glob: &WildMatch, name: &str) -> bool {
    glob.matches(name) || name.contains('<') && glob.matches(&demangle::bare(name))
}
