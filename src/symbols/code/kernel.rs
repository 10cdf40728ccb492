//! What is special about the code of Linux and its modules: thunks, prologues, and the places that it patches.

use std::ops::Range;

use iced_x86::{Code, Instruction, Mnemonic};

use crate::addr::VirtAddr;
use crate::symbols::linux::{Btf, Layout, Table, Thunk, jump_target};
use crate::symbols::{Program, SymbolKind};
use crate::x86::Bitness;
use crate::x86::graph::{Departure, Flow};

impl Program {
    /// For a module, the kernel that it is linked to. Otherwise the program itself.
    pub fn kernel(&self) -> &Self {
        self.kernel.as_deref().unwrap_or(self)
    }

    /// The one to ask about the code at `addr`: a module leaves to its kernel what is not its own.
    pub(in crate::symbols) fn owner(&self, addr: VirtAddr) -> &Self {
        if self.is_text(addr) { self } else { self.kernel() }
    }

    /// What the recording should say of each table of this kernel or module whose layout is unknown.
    pub fn unused_tables(&self) -> impl Iterator<Item = String> {
        let unused = self.linux.iter().flat_map(|linux| &linux.unused);
        unused.map(|(section, loss)| format!("`{section}` has an unknown layout and is not used, so {loss}"))
    }

    /// Whether all the ways are known that a kernel's tables lead into its code.
    pub fn knows_all_edges(&self) -> bool {
        self.linux.as_ref().is_none_or(|linux| linux.layouts.unknown().next().is_none())
    }

    /// The data of Linux, and of this module, that is never freed while the code is there.
    pub fn lasting_data(&self) -> Vec<Range<VirtAddr>> {
        let bounds = [("__start_rodata", "__end_rodata"), ("_sdata", "_edata"), ("__bss_start", "__bss_stop")];
        let range = |(start, end)| Some(self.kernel().address(start)?..self.kernel().address(end)?);
        bounds.into_iter().filter_map(range).chain(self.linux.iter().flat_map(|linux| linux.data.clone())).collect()
    }

    /// Of `struct alt_instr` and its member `instrlen`, if this kernel's is a known one.
    pub fn alternative_layout(&self) -> Option<Layout> {
        self.linux.as_ref()?.layouts.of(Table::Alternatives)
    }

    pub(in crate::symbols) fn btf(&self) -> Option<&Btf> {
        self.linux.as_ref()?.btf.as_deref()
    }

    /// The instruction after `endbr64` and the call of `__fentry__`, as far as a function of Linux at `entry` has them.
    /// Those belong to the kernel: ftrace, kprobes and IBT rewrite them, and check what is there.
    pub fn past_prologue(&self, entry: VirtAddr) -> VirtAddr {
        if self.linux.is_none() {
            return entry;
        }
        let skip = |addr: VirtAddr, is_skipped: &dyn Fn(&Instruction) -> bool| {
            let instruction = self.decode(addr);
            if is_skipped(&instruction) { VirtAddr(instruction.next_ip()) } else { addr }
        };
        let is_fentry = |addr| self.kernel().table.at(VirtAddr(addr)).any(|symbol| symbol.name == "__fentry__");
        skip(skip(entry, &|first| first.code() == Code::Endbr64), &|next| {
            next.is_call_near() && is_fentry(next.near_branch_target())
                || next.code() == Code::Nop_rm32 && next.len() == 5
        })
    }

    /// Where to stop on the way to `addr`: past the prologue, if `addr` starts a function and no loop leads back there.
    pub fn stop_for(&self, addr: VirtAddr) -> VirtAddr {
        let (function, end) = (self.containing(addr), self.past_prologue(addr));
        if end == addr || !function.is_some_and(|symbol| symbol.addr == addr && end - addr < symbol.size) {
            return addr;
        }
        let heads_a_loop = self
            .graph(addr, &Default::default())
            .is_none_or(|graph| graph.blocks.values().any(|block| block.last().near_branch_target() == end.0));
        if heads_a_loop { addr } else { end }
    }

    /// The thunk of Linux's that starts at `addr`.
    pub fn thunk(&self, addr: VirtAddr) -> Option<Thunk> {
        self.linux.as_ref()?;
        let symbols = self.owner(addr).table.at(addr);
        symbols.filter(|symbol| symbol.kind != SymbolKind::Data).find_map(|symbol| Thunk::named(&symbol.name))
    }

    /// Corrects what `instruction` seems to do.
    pub(in crate::symbols) fn revise(&self, instruction: &Instruction, flow: &mut Flow) {
        let Some(linux) = &self.linux else { return };
        let (addr, next) = (VirtAddr(instruction.ip()), VirtAddr(instruction.next_ip()));
        flow.targets.retain(|target| linux.edges.replaced.get(&addr) != Some(target));
        let is_call = instruction.is_call_near() || instruction.is_call_near_indirect();
        if is_call && self.is_padding(next) {
            flow.targets.clear();
        }
        // In C, `iretq` only serialises the CPU, and leads to the next instruction.
        let is_in_c = || self.containing(addr).is_some_and(|symbol| symbol.kind == SymbolKind::Function);
        if instruction.mnemonic() == Mnemonic::Iretq && is_in_c() {
            *flow = Flow { targets: vec![next], departure: None };
        }
        flow.targets.extend(linux.edges.extra.get(&addr).into_iter().flatten());
        let is_trampoline = jump_target(instruction).is_some() && self.thunk(addr) == Some(Thunk::Static);
        flow.targets.retain(|target| {
            let departure = match (*target != next).then(|| self.thunk(*target)).flatten() {
                _ if is_trampoline => Departure::Unknown,
                Some(Thunk::Return) => Departure::Return,
                Some(_) => Departure::Unknown,
                None if self.owner(*target).is_text(*target) => return true,
                // It is in another module.
                None => Departure::Unknown,
            };
            flow.departure = Some(departure);
            false
        });
    }

    /// Whether nothing but padding lies between `addr` and the end of its function.
    fn is_padding(&self, addr: VirtAddr) -> bool {
        let is_filler = |found: Instruction| matches!(found.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        let end = self.sized_function(addr.back(1)).map(|function| function.range().end);
        end.is_some_and(|end| self.listing(&(addr..end), Bitness::Bits64).all(is_filler))
    }
}
