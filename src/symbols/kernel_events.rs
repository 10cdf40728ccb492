//! Linux's tracepoints and system calls, from its own tables.

use std::collections::BTreeSet;

use iced_x86::{FlowControl, Instruction};
use rustc_hash::FxHashMap;

use super::Program;
use super::linux::jump_target;
use crate::addr::VirtAddr;
use crate::x86::{self, Bitness};

const MAX_SYSTEM_CALLS: usize = 1024;

/// One place at which the kernel would report a tracepoint, were that switched on.
pub(crate) struct Tracepoint {
    pub name: String,
    /// The nop of its static branch, and where that would jump.
    pub site: VirtAddr,
    pub target: VirtAddr,
    /// The call beyond `target` that passes its arguments on. `None` if the branch only asks whether it is on.
    pub call: Option<VirtAddr>,
    /// A function that takes what that call passes.
    pub iterator: VirtAddr,
    /// The pointer to its list of callbacks, which is null while it is off.
    pub callbacks: Option<VirtAddr>,
}

impl Program {
    fn instruction_at(&self, addr: VirtAddr) -> Instruction {
        x86::decode(self.code(addr), addr.0, Bitness::Bits64)
    }

    /// Of the tracepoints that the kernel's own code has.
    pub fn tracepoint_names(&self) -> BTreeSet<&str> {
        self.tracepoint_branches().map(|(name, _)| name).collect()
    }

    /// Each with the name of its tracepoint, and then that one's address, the nop and its target.
    fn tracepoint_branches(&self) -> impl Iterator<Item = (&str, [VirtAddr; 3])> {
        self.linux.iter().flat_map(|linux| &linux.edges.static_branches).filter_map(|&[key, site, target]| {
            let symbol = self.table.preceding(key)?;
            let name = self.table.at(symbol.addr).find_map(|alias| alias.name.strip_prefix("__tracepoint_"))?;
            Some((name, [symbol.addr, site, target]))
        })
    }

    /// The places of the tracepoints whose names are `wanted`.
    pub fn tracepoints(&self, wanted: impl Fn(&str) -> bool) -> Vec<Tracepoint> {
        let branches = Vec::from_iter(self.tracepoint_branches().filter(|(name, _)| wanted(name)));
        let owners = FxHashMap::from_iter(branches.iter().map(|(name, [_, site, _])| (*site, *name)));
        let offset = self.member_offset("tracepoint", "funcs");
        let describe = |&(name, [start, site, target]): &(&str, [VirtAddr; 3])| {
            let iterator = self.address(&format!("__traceiter_{name}"))?;
            let callees = [Some(iterator), self.address(&format!("__SCT__tp_func_{name}"))];
            let call = self.call_after(target, &callees, |addr| owners.get(&addr) == Some(&name));
            Some(Tracepoint { name: name.into(), site, target, call, iterator, callbacks: offset.map(|it| start + it) })
        };
        branches.iter().filter_map(describe).collect()
    }

    /// The nearest call of one of `callees` from `start`, on a way that passes no `barrier`.
    fn call_after(
        &self,
        start: VirtAddr,
        callees: &[Option<VirtAddr>],
        barrier: impl Fn(VirtAddr) -> bool,
    ) -> Option<VirtAddr> {
        const MAX_INSTRUCTIONS: usize = 256;
        let (mut seen, mut next) = (vec![start], 0);
        while let Some(&addr) = seen.get(next).filter(|_| next < MAX_INSTRUCTIONS) {
            let instruction = self.instruction_at(addr);
            if callees.contains(&Some(VirtAddr(instruction.near_branch_target()))) {
                return Some(addr);
            }
            let goes_on =
                !x86::never_falls_through(&instruction) && instruction.flow_control() != FlowControl::Interrupt;
            let successors =
                goes_on.then(|| VirtAddr(instruction.next_ip())).into_iter().chain(jump_target(&instruction));
            let new = Vec::from_iter(successors.filter(|addr| !barrier(*addr) && !seen.contains(addr)));
            seen.extend(new);
            next += 1;
        }
        None
    }

    /// The names of the 64-bit system calls, by number.
    pub fn system_call_names(&self) -> Vec<Option<String>> {
        let table = self.address("sys_call_table").map(|table| self.code(table)).unwrap_or_default();
        let entries = table.as_chunks().0.iter().map(|entry| VirtAddr(u64::from_le_bytes(*entry)));
        let name = |addr| {
            let name = self.table.at(addr).find_map(|alias| alias.name.strip_prefix("__x64_sys_"));
            name.filter(|name| *name != "ni_syscall").map(String::from)
        };
        entries.take(MAX_SYSTEM_CALLS).take_while(|addr| self.is_text(*addr)).map(name).collect()
    }

    /// Where the kernel's entry code goes on after a 64-bit system call, with rsp at the saved registers.
    pub fn system_call_return(&self) -> Option<VirtAddr> {
        const ENTRY_LENGTH: u64 = 512;
        let (entry, handler) = (self.address("entry_SYSCALL_64")?, self.address("do_syscall_64")?);
        let mut code = self.listing(&(entry..entry + ENTRY_LENGTH), Bitness::Bits64);
        code.find(|it| it.is_call_near() && it.near_branch_target() == handler.0).map(|call| VirtAddr(call.next_ip()))
    }
}
