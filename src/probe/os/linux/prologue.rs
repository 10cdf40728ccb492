//! The start of a kernel function belongs to the kernel: ftrace, kprobes and IBT rewrite it, and check what is there.

use iced_x86::{Code, Instruction};

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::x86;

/// The instruction after `endbr64` and the call of `fentry`, as far as the function at `entry` has them.
pub(super) fn end(program: &Program, entry: VirtAddr, fentry: Option<VirtAddr>) -> VirtAddr {
    let skip = |addr: VirtAddr, is_skipped: &dyn Fn(&Instruction) -> bool| {
        let instruction = x86::decode(program.code(addr), addr.0, program.bitness());
        if is_skipped(&instruction) { VirtAddr(instruction.next_ip()) } else { addr }
    };
    let after_endbr = skip(entry, &|first| first.code() == Code::Endbr64);
    skip(after_endbr, &|next| {
        next.is_call_near() && Some(VirtAddr(next.near_branch_target())) == fentry
            || next.code() == Code::Nop_rm32 && next.len() == 5
    })
}

/// [`end`], if `addr` starts a function and only its entry leads there; else `addr`.
pub(super) fn stop(program: &Program, addr: VirtAddr, fentry: Option<VirtAddr>) -> VirtAddr {
    let (function, end) = (program.containing(addr), end(program, addr, fentry));
    let is_kernel = addr.0 >> 63 == 1;
    if !is_kernel || end == addr || !function.is_some_and(|symbol| symbol.addr == addr && end - addr < symbol.size) {
        return addr;
    }
    let heads_a_loop = program
        .graph(addr, &Default::default())
        .is_none_or(|graph| graph.blocks.values().any(|block| block.last().near_branch_target() == end.0));
    if heads_a_loop { addr } else { end }
}
