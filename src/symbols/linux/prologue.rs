//! The start of a kernel function belongs to the kernel: ftrace, kprobes and IBT rewrite it, and check what is there.

use iced_x86::{Code, Instruction};

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::x86;

impl Program {
    /// The instruction after `endbr64` and the call of `__fentry__`, as far as a function of Linux at `entry` has them.
    pub fn past_prologue(&self, entry: VirtAddr) -> VirtAddr {
        if self.linux.is_none() {
            return entry;
        }
        let skip = |addr: VirtAddr, is_skipped: &dyn Fn(&Instruction) -> bool| {
            let instruction = x86::decode(self.code(addr), addr.0, self.bitness);
            if is_skipped(&instruction) { VirtAddr(instruction.next_ip()) } else { addr }
        };
        let is_fentry = |addr| self.kernel().table.at(VirtAddr(addr)).any(|symbol| symbol.name == "__fentry__");
        skip(skip(entry, &|first| first.code() == Code::Endbr64), &|next| {
            next.is_call_near() && is_fentry(next.near_branch_target())
                || next.code() == Code::Nop_rm32 && next.len() == 5
        })
    }

    /// Where to stop on the way to `addr`: past the prologue, if `addr` starts a function and only its entry leads there.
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
}
