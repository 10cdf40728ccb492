//! The functions with which the kernel reads and rewrites its own code, and which code each is about to touch.

use std::ops::Range;

use super::guard::Cover;
use super::{Linux, Stop, Stopped};
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::vm::Vcpu;

/// The length of a near call or jump, which is what most patchers replace.
pub(super) const BRANCH: u64 = 5;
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
fn table(at: Stopped<'_>, table: Range<VirtAddr>, entries: Entries) -> Option<Vec<Range<VirtAddr>>> {
    let (stride, length_at) = match entries {
        Entries::Offsets => (4, 0),
        Entries::Addresses => (8, 0),
        Entries::Alternatives => at.engine.program.alternative_layout().map(|it| (it.size as u64, it.member as u64))?,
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

impl Linux {
    /// Keeps the patches out of the way of `patcher`, which is being entered.
    pub(super) fn guard_patcher(&self, patcher: Patcher, at: Stopped<'_>, vcpu: &mut Vcpu<'_>) -> Result<()> {
        let kernel = &at.engine.program;
        let code = match patcher {
            Patcher::Table(first, entries) => table(at, at.argument(first)..at.argument(first + 1), entries),
            // An entry is two offsets. The second leads to data, where there is no site.
            Patcher::StaticCalls => kernel
                .address("__start_static_call_sites")
                .zip(kernel.address("__stop_static_call_sites"))
                .and_then(|(start, end)| table(at, start..end, Entries::Offsets)),
            Patcher::Branch => Some(vec![span(at.argument(0), BRANCH)]),
            Patcher::Branches => Some(vec![span(at.argument(0), BRANCH), span(at.argument(1), BRANCH)]),
            Patcher::JumpLabel => at.relative(at.argument(0)).map(|code| vec![span(code, 1)]),
            Patcher::Poke => Some(vec![span(at.argument(1), at.argument(3).0)]),
            Patcher::Kprobe(index) => kernel
                .member_offset("kprobe", "addr")
                .and_then(|offset| at.pointer(at.argument(index) + offset))
                .and_then(|addr| Some(vec![at.engine.extent_of(addr)?])),
        };
        let mut code = code.unwrap_or_default();
        if matches!(patcher, Patcher::Table(..) | Patcher::StaticCalls) && self.is_booting() {
            code.retain(|code| !at.sites(code.clone()).is_empty());
            return self.lift(code, at, vcpu);
        }
        let is_writer = matches!(patcher, Patcher::Poke);
        let reach =
            |code: &Range<VirtAddr>| span(code.start, (code.end - code.start).max(if is_writer { BRANCH } else { 0 }));
        let pages = Vec::from_iter(code.iter().flat_map(|code| at.sites(reach(code))).map(|(_, site)| site.page()));
        if pages.is_empty() {
            return Ok(());
        }
        code.retain(|_| is_writer);
        self.guards.raise(Cover { hidden: pages, rewritten: code, ..Cover::default() }, at, vcpu)
    }

    /// Until its first task switch, the kernel runs on one vCPU and nothing sleeps.
    fn is_booting(&self) -> bool {
        !self.has_switched.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// A table names many thousand places, too many for an exit each. So the sites in `code` go bare for the while.
    fn lift(&self, code: Vec<Range<VirtAddr>>, at: Stopped<'_>, vcpu: &mut Vcpu<'_>) -> Result<()> {
        let (kernel, sites) = (&at.engine.program, &at.engine.sites);
        let touched = Vec::from_iter(code.iter().flat_map(|code| at.sites(code.clone())));
        let entries = touched
            .iter()
            .filter(|(_, site)| sites.has_hooks(*site))
            .filter_map(|(addr, _)| kernel.physical(kernel.past_prologue(kernel.containing(*addr)?.addr)));
        let inner_patchers = self.stops.iter().filter(|(_, stop)| matches!(stop, Stop::Patch(_)));
        let needless =
            inner_patchers.filter_map(|(addr, _)| kernel.physical(*addr)).filter(|site| !sites.has_hooks(*site));
        let bare = touched.iter().map(|(_, site)| *site).chain(needless).collect();
        self.guards.raise(
            Cover { hidden: Vec::new(), bare: Some(bare), alarms: entries.collect(), maps: None, rewritten: code },
            at,
            vcpu,
        )
    }
}
