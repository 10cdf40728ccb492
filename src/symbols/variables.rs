//! What a name in an expression means at a site: a parameter, a local variable, or the right one of several symbols.

use std::sync::Arc;

use super::activation::{Activation, DwarfFunction};
use super::collect::only;
use super::dwarf::{Location, Offset, Point, Variable};
use super::signature::Parameter;
use super::sites::{Meaning, Scope, Site};
use super::{Operand, Program, Signature, Symbol};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::expr::Storage;
use crate::expr::types::{TypeId, Types};
use crate::text::printable;

/// A variable of the function that a site is in.
pub(crate) enum Local {
    Automatic { ty: TypeId, storage: Storage<Operand>, is_in_scope: bool },
    Static(VirtAddr, TypeId),
}

/// Each with whether it is in scope.
type Variables = Vec<(Variable, bool)>;

impl DwarfFunction<'_> {
    fn storage(&self, variable: &Variable, point: Point) -> Storage<Operand> {
        let (size, activation) = (self.program.describe(variable.ty).size, Activation::new(self, point));
        match self.dwarf.location(variable.die) {
            Location::Constant(storage) => storage,
            Location::Fixed(computation) => match computation.storage(&activation, size) {
                Storage::Memory(_) if (self.entry()..self.prologue_end()).contains(&self.shifted(point.addr)) => {
                    Storage::UNAVAILABLE
                }
                storage => storage,
            },
            list => list.listed_at(point).map_or(Storage::UNAVAILABLE, |found| found.storage(&activation, size)),
        }
    }
}

impl Program {
    /// The function that `site` is in, the instance that it is of, and the point whose locations hold there.
    fn scope_at(&self, site: &Site) -> Option<(DwarfFunction<'_>, Offset, Option<Point>)> {
        let function = self.described(site.addr)?;
        let addr = function.unshifted(site.addr);
        let (instance, view) = match site.meaning {
            Meaning::Copy(Some(scope)) | Meaning::Line(Some(scope)) => (scope.instance, scope.view),
            _ => (function.instances_at(site.addr).next()?.die, Some(u32::MAX)),
        };
        Some((function, instance, view.map(|view| Point { addr, view })))
    }

    /// The signature of the function, real or inlined, that is entered at `site`.
    pub fn signature_at(&self, site: &Site) -> Option<Signature> {
        let Meaning::Copy(Some(_)) = site.meaning else {
            // A line at a function's first instruction may be a later statement, or one of an inlined function.
            let is_later = matches!(site.meaning, Meaning::Line(Some(scope)) if self.is_past_entry(site, scope));
            let is_entry = !is_later && self.containing(site.addr).is_some_and(|symbol| symbol.addr == site.addr);
            return self.signature_as(Some(site.addr).filter(|_| is_entry)?, site.name.as_deref());
        };
        let (container, instance, point) = self.scope_at(site)?;
        let function = container.dwarf.function(instance)?;
        // An optimiser may move the store that fills a parameter's slot past the start of the copy.
        let is_optimised = container.is_optimised();
        let parameters = function.parameters.iter().map(|it| {
            let size = self.describe(it.ty).size;
            let is_filled =
                |storage: &Storage<Operand>| !is_optimised || !self.is_written_soon(storage, size, site.addr);
            let storage = point.map(|point| container.storage(it, point)).filter(is_filled);
            Parameter { name: it.name.clone(), ty: it.ty, storage: storage.unwrap_or(Storage::UNAVAILABLE) }
        });
        let result = function.result.map(|ty| (ty, Storage::UNAVAILABLE));
        Some(Signature { parameters: parameters.collect(), result, is_usual: false })
    }

    fn is_past_entry(&self, site: &Site, scope: Scope) -> bool {
        let Some(function) = self.described(site.addr) else { return false };
        let is_changed = |parameter: &Variable| {
            let location = function.dwarf.location(parameter.die);
            let [first, there] = [Some(0), scope.view]
                .map(|view| location.listed_at(Point { addr: function.unshifted(site.addr), view: view? }));
            first.map(std::ptr::from_ref) != there.map(std::ptr::from_ref)
        };
        scope.instance != function.die()
            || function.declaration().is_some_and(|it| it.parameters.iter().any(is_changed))
    }

    /// The variables of the function that `site` is in, the innermost first.
    fn variables(&self, site: &Site) -> Option<(DwarfFunction<'_>, Variables, Option<Point>)> {
        let (function, instance, point) = self.scope_at(site)?;
        let variables = function.dwarf.variables(instance, function.unshifted(site.addr));
        Some((function, variables, point))
    }

    pub fn local_names(&self, site: &Site) -> Vec<String> {
        let Some((_, variables, _)) = self.variables(site) else { return Vec::new() };
        variables.into_iter().map(|(variable, _)| variable.name).collect()
    }

    pub fn local(&self, site: &Site, name: &str) -> Option<Local> {
        self.local_at(site, name, None)
    }

    /// The variable that `name` means at `site`, where it is once execution has gone on to `next`, if that is given.
    pub fn local_at(&self, site: &Site, name: &str, next: Option<VirtAddr>) -> Option<Local> {
        let (function, instance, _) = self.scope_at(site)?;
        // Most names are of symbols, and a function may have a site at each instruction.
        let collect_names = || Arc::new(self.local_names(site).into_iter().collect());
        let names = self.cache.local_names.get((function.dwarf.file, instance), collect_names);
        let (function, variables, point) = names.contains(name).then(|| self.variables(site))??;
        let named = variables.into_iter().filter(|(variable, _)| variable.name == name);
        let (variable, is_in_scope) = named.min_by_key(|(_, is_in_scope)| !is_in_scope)?;
        if let Some(addr) = variable.fixed_address {
            return Some(Local::Static(function.shifted(addr), variable.ty));
        }
        // A statement may lie just outside the instructions of its block, and a list says where it holds.
        let is_listed = || matches!(function.dwarf.location(variable.die), Location::Listed(_));
        let point = next.map(|next| Point::instruction(function.unshifted(next))).or(point);
        let point = point.filter(|_| is_in_scope || is_listed());
        let storage = point.map_or(Storage::UNAVAILABLE, |point| function.storage(&variable, point));
        Some(Local::Automatic { ty: variable.ty, storage, is_in_scope })
    }

    /// The address of the symbol `name` as the code at `site` means it: its own file's static, or else the global.
    /// `file.c::name` is that file's. A kernel's module sees the kernel's symbols too.
    pub fn symbol_for(&self, site: &Site, name: &str) -> Result<Option<VirtAddr>> {
        let mut symbols = self.table.sources(name);
        symbols.dedup_by_key(|symbol| symbol.addr);
        if let [only] = symbols[..]
            && (only.name == name || only.raw_name() == name)
        {
            return Ok(Some(only.addr));
        } else if let Some(addr) = self.by_debug_info(site, name, &symbols) {
            return Ok(Some(addr));
        }
        // GCC's `count.0` is the static of some function, and LLVM's `count.1` that of another file.
        let is_numbered = |symbol: &Symbol| {
            symbol.name.strip_prefix(name).is_some_and(|rest| rest.trim_start_matches('.').parse::<u32>().is_ok())
        };
        symbols.retain(|symbol| !is_numbered(symbol) || self.unit_name(symbol).is_some());
        if let Some(symbol) = only(&symbols).copied().or_else(|| self.by_object_file(site, &symbols)) {
            return Ok(Some(symbol.addr));
        } else if let Some((file, name)) =
            name.split_once("::").filter(|(file, _)| symbols.is_empty() && file.contains('.'))
        {
            return Ok(self.static_of(file, name));
        } else if symbols.is_empty() {
            return if std::ptr::eq(self, self.kernel()) { Ok(None) } else { self.kernel().symbol_for(site, name) };
        }
        const MAX_LISTED: usize = 8;
        let describe = |symbol: &&Symbol| match self.file_of(symbol) {
            Some(file) => format!("`{}::{name}` at {}", printable(crate::text::file_name(&file)), symbol.addr),
            None => symbol.addr.to_string(),
        };
        let listed = Vec::from_iter(symbols.iter().take(MAX_LISTED).map(describe)).join(", ");
        bail!("`{name}` is ambiguous here; write one of these {} instead: {listed}", symbols.len())
    }

    fn by_debug_info(&self, site: &Site, name: &str, symbols: &[&Symbol]) -> Option<VirtAddr> {
        let (function, instance, _) = symbols.first().and_then(|_| self.scope_at(site))?;
        let (unit, statics) = (function.dwarf.unit_of(instance)?, function.dwarf.statics(name));
        let found = statics.iter().find(|it| it.unit == unit).or_else(|| statics.iter().find(|it| it.is_external))?;
        Some(function.shifted(found.addr)).filter(|addr| symbols.iter().any(|symbol| symbol.addr == *addr))
    }

    /// The symbol table keeps the local symbols of each object file together.
    fn by_object_file<'s>(&self, site: &Site, symbols: &[&'s Symbol]) -> Option<&'s Symbol> {
        let function = self.containing(site.addr);
        let own = function.filter(|it| it.file.is_some()).map(|it| it.object);
        let sole = |is_chosen: &dyn Fn(&Symbol) -> bool| only(symbols.iter().copied().filter(|it| is_chosen(it)));
        let is_mentioned = |symbol: &Symbol| {
            let mut code = function.and_then(|it| self.instructions(it.addr)).into_iter().flatten();
            code.any(|it| symbol.range().contains(&VirtAddr(it.memory_displacement64())))
        };
        match own {
            Some(own) => sole(&|it| it.file.is_some() && it.object == own).or_else(|| sole(&|it| it.is_global)),
            None => sole(&is_mentioned),
        }
    }

    /// The source file that DWARF says defines the variable `symbol`.
    fn unit_name(&self, symbol: &Symbol) -> Option<String> {
        self.files.iter().find_map(|file| {
            let dwarf = file.dwarf()?;
            let is_it = |addr| VirtAddr(addr) + file.elf.shift == symbol.addr;
            let found = dwarf.statics(symbol.source_name().rsplit("::").next()?).iter().find(|it| is_it(it.addr))?;
            dwarf.unit_name(found.unit)
        })
    }

    fn file_of(&self, symbol: &Symbol) -> Option<String> {
        self.unit_name(symbol).or_else(|| symbol.file.as_deref().map(String::from))
    }

    fn static_of(&self, file: &str, name: &str) -> Option<VirtAddr> {
        let is_of_file =
            |symbol: &&Symbol| self.file_of(symbol).is_some_and(|path| std::path::Path::new(&path).ends_with(file));
        only(self.table.sources(name).into_iter().filter(is_of_file)).map(|symbol| symbol.addr)
    }
}
