//! The types of global variables, and the places of those that have no one address.

use super::collect::only;
use super::dwarf::{Dwarf, Location, Machine, Offset};
use super::sites::Site;
use super::{Operand, Program};
use crate::addr::VirtAddr;
use crate::expr::types::{TypeId, Types};
use crate::expr::{Expr, Storage};

/// What the location of a global can refer to: addresses in its file, and nothing else.
struct Linked<'a>(&'a Program, &'a Dwarf);

impl Machine for Linked<'_> {
    fn register(&self, _: u16) -> Option<Expr<Operand>> {
        None
    }

    fn cfa(&self) -> Option<Expr<Operand>> {
        None
    }

    fn address(&self, linked: u64) -> Option<Expr<Operand>> {
        // A linker leaves 0 for what it has dropped.
        (linked != 0).then(|| self.0.running_address(VirtAddr(linked) + self.0.files[self.1.file].elf.shift))
    }
}

impl Program {
    /// The type of the variable at `addr`, for which `name` is a symbol.
    pub fn global_type(&self, name: &str, addr: VirtAddr) -> Option<TypeId> {
        let last_part = name.rsplit("::").next()?;
        let in_dwarf = self.files.iter().find_map(|file| {
            let there = file.dwarf()?.variables_at(addr.0.wrapping_sub(file.elf.shift));
            // A label of the linker's has no size, and an alias has that of the variable.
            let size = self.named(name).into_iter().find(|it| it.addr == addr && it.is_sized).map(|it| it.size);
            let alias = || there.iter().find(|it| Some(self.describe(it.ty).size) == size);
            there.iter().find(|it| it.name == last_part).or_else(alias).map(|variable| variable.ty)
        });
        // BTF has no addresses by which to tell two variables of one name apart.
        let owner = if self.named(name).is_empty() { self.kernel() } else { self };
        in_dwarf.or_else(|| only(owner.named(name)).and(only(owner.btf()?.variables(name))))
    }

    /// In bytes, if the symbol table states it.
    pub fn global_size(&self, addr: VirtAddr) -> Option<u64> {
        let sized = |program: &Self| program.table.at(addr).find(|symbol| symbol.is_sized).map(|symbol| symbol.size);
        sized(self).or_else(|| sized(self.kernel()))
    }

    /// Whether the symbol `name` at `addr` is one of Linux's per-CPU variables. That is not known of a module's own.
    pub fn is_per_cpu(&self, name: &str, addr: VirtAddr) -> Option<bool> {
        let kernel = self.kernel();
        if !kernel.is_linux() {
            return Some(false);
        } else if self.kernel.is_some() && !self.named(name).is_empty() {
            return None;
        }
        Some((kernel.address("__per_cpu_start")?..kernel.address("__per_cpu_end")?).contains(&addr))
    }

    /// Of a Linux kernel: the per-CPU variable that points to the running task.
    pub fn current_task_pointer(&self) -> Option<VirtAddr> {
        // Where there is a `pcpu_hot`, the pointer is its first member.
        self.address("current_task").or_else(|| self.address("pcpu_hot"))
    }

    /// A global that an optimiser has split up, narrowed or made a constant: that of `site`'s own file or, if
    /// `any_file`, the only one of its name.
    pub fn scattered_global(&self, site: &Site, name: &str, any_file: bool) -> Option<(TypeId, Storage<Operand>)> {
        let (file, name) = name
            .split_once("::")
            .filter(|(file, _)| file.contains('.'))
            .map_or((None, name), |(file, name)| (Some(file), name));
        let own = self.unit_at(site.addr);
        self.dwarfs().find_map(|dwarf| {
            let is_wanted = |die: &&Offset| match (file, dwarf.unit_of(**die)) {
                (Some(file), unit) => unit
                    .and_then(|it| dwarf.unit_name(it))
                    .is_some_and(|path| std::path::Path::new(&path).ends_with(file)),
                (None, unit) => own.is_some() && unit.map(|unit| (dwarf.file, unit)) == own,
            };
            let all = dwarf.scattered(name);
            let die =
                *only(all.iter().filter(is_wanted)).or_else(|| only(all).filter(|_| any_file && file.is_none()))?;
            let ty = dwarf.variable(die)?.ty;
            let storage = match dwarf.location(Some(die)) {
                Location::Constant(storage) => storage,
                Location::Fixed(computation) => computation.storage(&Linked(self, dwarf), self.describe(ty).size),
                _ => Storage::UNAVAILABLE,
            };
            Some((ty, storage))
        })
    }
}
