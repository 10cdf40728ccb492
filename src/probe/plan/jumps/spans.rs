//! The instructions that one jump displaces.
//!
//! A function is cut into spans by its code alone, whatever the probes. So two jumps never overlap, and old generated
//! code that is still running cannot come back into the middle of a newer jump.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::{FlowControl, Instruction, Mnemonic};
use rustc_hash::FxHashSet;

use super::guest::{Environment, GuestCode};
use super::movable;
use super::obstacle::{Obstacle, first_obstacle};
use crate::addr::VirtAddr;
use crate::symbols::{Symbol, switches_stack};
use crate::x86;

/// Of `jmp rel32`.
pub(crate) const JUMP_LENGTH: u64 = 5;

/// Instructions on one page that are entered at the first alone. It equals only itself.
pub(crate) struct Span {
    /// The program that they belong to.
    pub guest: Arc<GuestCode>,
    pub instructions: Vec<Instruction>,
    /// Their bytes, with any padding after them that the jump needs.
    pub bytes: Vec<u8>,
    /// Their function points rsp at something other than its own stack.
    pub switches_stacks: bool,
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Span {
    pub fn range(&self) -> Range<VirtAddr> {
        let start = VirtAddr(self.instructions[0].ip());
        start..start + self.bytes.len() as u64
    }

    pub fn addrs(&self) -> impl Iterator<Item = VirtAddr> {
        self.instructions.iter().map(|instruction| VirtAddr(instruction.ip()))
    }
}

/// The spans of `function`, in order.
pub(super) fn cut(guest: &Arc<GuestCode>, function: &Symbol) -> Result<Vec<Arc<Span>>, Obstacle> {
    let (program, environment) = (&guest.program, guest.environment?);
    let graph = program.graph(function.addr, &Default::default()).ok_or("its code is unknown")?;
    let listing = Vec::from_iter(program.listing(&function.range(), program.bitness()));
    let body = program.past_prologue(function.addr);

    let is_listed = |addr: &VirtAddr| listing.binary_search_by_key(&addr.0, Instruction::ip).is_ok();
    let is_all_code = !listing.iter().any(Instruction::is_invalid)
        && graph.blocks.range(function.range()).all(|(start, _)| is_listed(start));
    let switches_stacks = listing.iter().any(switches_stack);
    let stubs_use_the_stack = environment != Environment::VmmTables;
    // A function of Linux's without ftrace's call may run before gs, the stack or the page tables are the kernel's.
    let may_run_early = matches!(environment, Environment::Linux { .. }) && body - function.addr < JUMP_LENGTH;
    // A kernel's assembly may run in another mode, at another address, or between two sets of page tables.
    let may_run_elsewhere = guest.has_own_tables() && !program.is_compiled(function.addr);
    first_obstacle([
        (may_run_elsewhere, "its function is assembly, or was compiled without -g"),
        (!is_all_code, "its function has data among its instructions"),
        (switches_stacks && stubs_use_the_stack, "its function switches stacks"),
        (may_run_early, "its function is not one that ftrace can trace"),
    ])?;

    let reached = graph.blocks.values().flat_map(|block| &block.instructions).map(Instruction::ip);
    let delays_interrupts = |it: &&Instruction| it.mnemonic() == Mnemonic::Sti || x86::step::casts_shadow(it);
    let shadowed = listing.iter().filter(delays_interrupts).map(Instruction::next_ip).collect();
    let is_branch_target = &program.branch_targets(&graph);
    let rules = Rules { guest, body, reached: reached.collect(), shadowed, is_branch_target };
    let runs = listing.chunk_by(|one, next| rules.may_share_span(one, next)).filter(|run| rules.may_move(&run[0]));
    let span = |instructions: &[Instruction]| {
        let bytes = rules.room_for_jump(instructions)?;
        Some(Arc::new(Span { guest: guest.clone(), instructions: instructions.into(), bytes, switches_stacks }))
    };
    let mut spans = Vec::from_iter(runs.flat_map(|run| rules.divide(run)).filter_map(span));
    // A path that seems to lead into padding must not give it a second jump.
    spans.dedup_by(|next, kept| next.range().start < kept.range().end);
    Ok(spans)
}

/// The conditions under which a jump over some of one function's instructions is safe.
struct Rules<'a> {
    guest: &'a GuestCode,
    /// Where the function goes on after the prologue that Linux rewrites.
    body: VirtAddr,
    /// The instructions in its flow graph, and those that run in an interrupt shadow.
    reached: FxHashSet<u64>,
    shadowed: FxHashSet<u64>,
    /// Whether any code or table refers to an address.
    is_branch_target: &'a dyn Fn(VirtAddr) -> bool,
}

impl Rules<'_> {
    fn may_move(&self, instruction: &Instruction) -> bool {
        let is_known_code = self.reached.contains(&instruction.ip());
        let is_past_prologue = instruction.ip() >= self.body.0;
        // The jump would use up the shadow, and the interrupt would come before the instruction.
        let is_in_interrupt_shadow = self.shadowed.contains(&instruction.ip());
        let runs_anywhere = || movable::obstacle(self.guest, instruction).is_none();
        is_known_code && is_past_prologue && !is_in_interrupt_shadow && runs_anywhere()
    }

    fn may_share_span(&self, one: &Instruction, next: &Instruction) -> bool {
        let addr = VirtAddr(next.ip());
        let starts_page = addr.page_offset() == 0;
        // An address within an instruction is where the guest means to rewrite it.
        let is_referred_to = (0..next.len() as u64).any(|offset| (self.is_branch_target)(addr + offset));
        let is_rewritten_at_boot =
            |it| self.guest.program.thunk(VirtAddr(Instruction::near_branch_target(it))).is_some();
        let may_move = |instruction| self.may_move(instruction) && !is_rewritten_at_boot(instruction);
        falls_through(one) && !starts_page && !is_referred_to && may_move(one) && may_move(next)
    }

    /// The bytes of `instructions`, if they are enough for a jump or are followed by padding that never runs.
    fn room_for_jump(&self, instructions: &[Instruction]) -> Option<Vec<u8>> {
        let (start, last) = (VirtAddr(instructions.first()?.ip()), instructions.last()?);
        let (code, own) = (self.guest.program.code(start), length(instructions));
        let is_padding = |found: Instruction| {
            let addr = VirtAddr(found.ip());
            matches!(found.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
                && !(self.is_branch_target)(addr)
                && self.guest.program.is_text(addr)
        };
        let following = x86::sweep(code.get(own as usize..)?, start + own, self.guest.program.bitness());
        let is_rest_padding = following.take_while(|found| found.ip() - start.0 < JUMP_LENGTH).all(is_padding);
        let is_rest_unreached = !falls_through(last) && !last.is_call_near();
        let is_on_one_page = (start + (JUMP_LENGTH - 1)).page() == start.page();
        let fits = is_on_one_page && (own >= JUMP_LENGTH || is_rest_unreached && is_rest_padding);
        code.get(..own.max(JUMP_LENGTH) as usize).filter(|_| fits).map(Vec::from)
    }

    /// Divides `run` into the shortest pieces that are long enough. A rest that is too short stays with the last.
    fn divide<'r>(&self, mut run: &'r [Instruction]) -> impl Iterator<Item = &'r [Instruction]> {
        std::iter::from_fn(move || {
            let enough = (1..run.len()).find(|count| length(&run[..*count]) >= JUMP_LENGTH);
            let is_long = |rest: &[Instruction]| rest.len() as u64 >= JUMP_LENGTH || self.room_for_jump(rest).is_some();
            let count = enough.filter(|count| is_long(&run[*count..])).unwrap_or(run.len());
            run.split_off(..count).filter(|piece| !piece.is_empty())
        })
    }
}

/// Whether the next instruction can follow without a branch. One after a call is reached by a return.
fn falls_through(instruction: &Instruction) -> bool {
    matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
}

fn length(instructions: &[Instruction]) -> u64 {
    instructions.iter().map(|instruction| instruction.len() as u64).sum()
}
