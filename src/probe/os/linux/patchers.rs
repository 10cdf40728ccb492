//! The functions with which the kernel reads and rewrites its own code, and which code each is about to touch.

use std::ops::Range;

use super::guards::{BRANCH, Guard};
use super::stopped::Stopped;
use crate::addr::VirtAddr;
use crate::probe::places::Places;
use crate::symbols::Program;

const MAX_TABLE_ENTRIES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Patcher {
    /// Works through a table, whose start and end are this argument and the next.
    Table(usize, Entries),
    /// Works through the table between two symbols.
    StaticCalls,
    /// Its first argument is the address of a branch or a nop.
    Branch,
    /// Its first two arguments are, or are null.
    Branches,
    JumpLabel,
    /// Writes as many bytes as its fourth argument says to its second.
    Poke,
    /// Decodes the function around the kprobe that this argument points to.
    Kprobe(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Entries {
    /// Offsets of 32 bits, each leading to one instruction.
    Offsets,
    Addresses,
    Alternatives,
    Paravirt,
}

pub(super) const ALL: &[(&str, Patcher)] = &[
    ("ftrace_process_locs", Patcher::Table(1, Entries::Addresses)),
    ("apply_alternatives", Patcher::Table(0, Entries::Alternatives)),
    ("apply_paravirt", Patcher::Table(0, Entries::Paravirt)),
    ("apply_retpolines", Patcher::Table(0, Entries::Offsets)),
    ("apply_returns", Patcher::Table(0, Entries::Offsets)),
    ("apply_ibt_endbr", Patcher::Table(0, Entries::Offsets)),
    ("apply_seal_endbr", Patcher::Table(0, Entries::Offsets)),
    ("alternatives_smp_module_add", Patcher::Table(2, Entries::Offsets)),
    ("static_call_init", Patcher::StaticCalls),
    ("arch_static_call_transform", Patcher::Branches),
    ("ftrace_verify_code", Patcher::Branch),
    ("__jump_label_patch", Patcher::JumpLabel),
    ("__jump_label_set_jump_code", Patcher::JumpLabel),
    ("arch_jump_entry_size", Patcher::JumpLabel),
    ("arch_jump_label_transform_queue", Patcher::JumpLabel),
    ("__text_poke", Patcher::Poke),
    ("arch_prepare_kprobe", Patcher::Kprobe(0)),
    ("arch_prepare_optimized_kprobe", Patcher::Kprobe(1)),
];

/// A kernel that lacks one of these patches itself in some unknown way.
pub(super) const ESSENTIAL: [&str; 2] = ["apply_alternatives", "__text_poke"];

fn span(start: VirtAddr, length: u64) -> Range<VirtAddr> {
    start..start + length
}

/// The code that each entry of `table` names. An entry for one instruction stands for its first byte.
fn table(at: Stopped<'_>, kernel: &Program, table: Range<VirtAddr>, entries: Entries) -> Option<Vec<Range<VirtAddr>>> {
    let (stride, length_at) = match entries {
        Entries::Offsets => (4, 0),
        Entries::Addresses => (8, 0),
        Entries::Alternatives => kernel.alternative_layout().map(|it| (it.size as u64, it.member as u64))?,
        Entries::Paravirt => (16, 9),
    };
    let code = |entry: VirtAddr| match entries {
        Entries::Offsets => Some(span(at.relative(entry)?, 1)),
        Entries::Addresses => Some(span(at.pointer(entry)?, 1)),
        Entries::Alternatives => Some(span(at.relative(entry)?, at.number(entry + length_at, 1)?)),
        Entries::Paravirt => Some(span(at.pointer(entry)?, at.number(entry + length_at, 1)?)),
    };
    let count = ((table.end - table.start) / stride).min(MAX_TABLE_ENTRIES);
    (0..count).map(|index| code(table.start + index * stride)).collect()
}

impl Patcher {
    /// What keeps the patches out of the way of this function, which is being entered, if any are in its way.
    ///
    /// While the kernel `is_booting`, it runs on one vCPU and nothing sleeps.
    pub fn guard(self, at: Stopped<'_>, kernel: &Program, places: &Places, is_booting: bool) -> Option<Guard> {
        let mut code = self.code(at, kernel, places).unwrap_or_default();
        if matches!(self, Self::Table(..) | Self::StaticCalls) && is_booting {
            code.retain(|code| !at.sites(code.clone()).is_empty());
            return Some(bulk_rewrite(code, at, kernel));
        }
        let is_writer = matches!(self, Self::Poke);
        let reach =
            |code: &Range<VirtAddr>| span(code.start, (code.end - code.start).max(if is_writer { BRANCH } else { 0 }));
        let pages = Vec::from_iter(code.iter().flat_map(|code| at.sites(reach(code))).map(|(_, site)| site.page()));
        code.retain(|_| is_writer);
        (!pages.is_empty()).then(|| Guard { unpatched: pages, rewritten: code, ..Guard::default() })
    }

    /// The code that it is about to touch.
    fn code(self, at: Stopped<'_>, kernel: &Program, places: &Places) -> Option<Vec<Range<VirtAddr>>> {
        match self {
            Patcher::Table(first, entries) => table(at, kernel, at.argument(first)..at.argument(first + 1), entries),
            // An entry is two offsets. The second leads to data, where there is no site.
            Patcher::StaticCalls => {
                let sites = kernel.address("__start_static_call_sites")?..kernel.address("__stop_static_call_sites")?;
                table(at, kernel, sites, Entries::Offsets)
            }
            Patcher::Branch => Some(vec![span(at.argument(0), BRANCH)]),
            Patcher::Branches => Some(vec![span(at.argument(0), BRANCH), span(at.argument(1), BRANCH)]),
            Patcher::JumpLabel => at.relative(at.argument(0)).map(|code| vec![span(code, 1)]),
            Patcher::Poke => Some(vec![span(at.argument(1), at.argument(3).0)]),
            Patcher::Kprobe(index) => {
                let addr = at.pointer(at.argument(index) + kernel.member_offset("kprobe", "addr")?)?;
                Some(vec![places.extent_of(addr)?])
            }
        }
    }
}

/// A table names many thousand places, too many for an exit each. So the sites in `code` are suspended for the while.
fn bulk_rewrite(code: Vec<Range<VirtAddr>>, at: Stopped<'_>, kernel: &Program) -> Guard {
    let (touched, patches) = (Vec::from_iter(code.iter().flat_map(|code| at.sites(code.clone()))), at.memory.0);
    let entry = |(addr, _): &(VirtAddr, _)| kernel.physical(kernel.past_prologue(kernel.containing(*addr)?.addr));
    let suspended_functions = touched.iter().filter(|(_, site)| patches.has_hooks(*site)).filter_map(entry).collect();
    // The patchers that this one calls need no guards of their own.
    let inner = ALL.iter().filter_map(|(name, _)| kernel.physical(kernel.stop_for(kernel.address(name)?)));
    let suspended = touched.iter().map(|(_, site)| *site).chain(inner.filter(|site| !patches.has_hooks(*site)));
    Guard { suspended: Some(suspended.collect()), suspended_functions, rewritten: code, ..Guard::default() }
}
