//! The instructions that one jump displaces.
//!
//! A function is cut into spans by its code alone, whatever the probes. So two jumps never overlap, and old generated
//! code that is still running cannot come back into the middle of a newer jump.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::{CpuidFeature, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};

use rustc_hash::FxHashSet;

use super::{Ground, Obstacle, Terrain};
use crate::addr::VirtAddr;
use crate::symbols::{Symbol, SymbolKind, switches_stack};
use crate::sync::lock;
use crate::x86::{self, Bitness};

/// Of `jmp rel32`.
pub(crate) const JUMP_LENGTH: u64 = 5;
/// How far from rsp an operand is taken to be on the stack.
const MAX_FRAME: u64 = 4096;

/// Instructions on one page that are entered at the first alone.
#[derive(Debug)]
pub(crate) struct Span {
    pub instructions: Vec<Instruction>,
    /// Their bytes, with any padding after them that the jump needs.
    pub bytes: Vec<u8>,
    /// Their function never points rsp at anything but its own stack.
    pub has_steady_stack: bool,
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

/// Whether whatever follows `instruction` is reached by a branch, a return included.
fn ends_run(instruction: &Instruction) -> bool {
    !matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
}

fn length(instructions: &[Instruction]) -> u64 {
    instructions.iter().map(|instruction| instruction.len() as u64).sum()
}

impl Terrain {
    /// The span with the instruction at `addr`.
    pub(super) fn span(&self, addr: VirtAddr) -> Result<Arc<Span>, Obstacle> {
        let program = &self.program;
        let function = program.sized_function(addr).filter(|symbol| symbol.kind == SymbolKind::Function);
        let function = function.filter(|_| program.is_in_image(addr)).ok_or("it is in no function of the image")?;
        let mut known = lock(&self.spans);
        let spans = known.entry(function.addr).or_insert_with(|| self.cut(function)).as_ref().map_err(|why| *why)?;
        let span = spans.get(spans.partition_point(|span| span.range().end <= addr));
        span.filter(|span| span.addrs().any(|own| own == addr)).cloned().ok_or_else(|| {
            let instruction = x86::decode(program.code(addr), addr.0, Bitness::Bits64);
            self.obstacle(&instruction).unwrap_or("no five bytes around it can be moved")
        })
    }

    fn cut(&self, function: &Symbol) -> Result<Vec<Arc<Span>>, Obstacle> {
        let (program, ground) = (&self.program, self.ground?);
        let graph = program.graph(function.addr, &Default::default()).ok_or("its code is unknown")?;
        let listing = Vec::from_iter(program.listing(&function.range(), Bitness::Bits64));
        let is_listed = |addr: &VirtAddr| listing.binary_search_by_key(&addr.0, Instruction::ip).is_ok();
        let has_steady_stack = !listing.iter().any(switches_stack);
        let first = program.past_prologue(function.addr);
        if listing.iter().any(Instruction::is_invalid)
            || !graph.blocks.range(function.range()).all(|it| is_listed(it.0))
        {
            return Err("its function has data among its instructions");
        } else if ground != Ground::Quiet && !has_steady_stack {
            return Err("its function switches stacks");
        } else if matches!(ground, Ground::Linux { .. }) && first - function.addr < JUMP_LENGTH {
            // The others may run before gs, the stack or the page tables are the kernel's.
            return Err("its function is not one that ftrace can trace");
        }
        let is_landing = program.landings(&graph);
        let reached = graph.blocks.values().flat_map(|block| &block.instructions).map(Instruction::ip);
        let mut candidates = FxHashSet::from_iter(reached.filter(|addr| *addr >= first.0));
        // An interrupt that is held back for one instruction would come right after the jump.
        for shadowing in listing.iter().filter(|it| it.mnemonic() == Mnemonic::Sti || x86::step::casts_shadow(it)) {
            candidates.remove(&shadowing.next_ip());
        }
        let is_movable = |it: &Instruction| candidates.contains(&it.ip()) && self.obstacle(it).is_none();
        // Linux rewrites a branch to a thunk as it boots.
        let stands_alone =
            |instruction: &Instruction| program.thunk(VirtAddr(instruction.near_branch_target())).is_some();
        let stay_together = |one: &Instruction, next: &Instruction| {
            let addr = VirtAddr(next.ip());
            !ends_run(one)
                && addr.page_offset() != 0
                // An address within an instruction is where the guest means to rewrite it.
                && !(0..next.len() as u64).any(|offset| is_landing(addr + offset))
                && [one, next].into_iter().all(|instruction| is_movable(instruction) && !stands_alone(instruction))
        };
        let mut spans = Vec::new();
        for mut run in listing.chunk_by(stay_together).filter(|run| is_movable(&run[0])) {
            while !run.is_empty() {
                let enough = (1..run.len()).find(|count| length(&run[..*count]) >= JUMP_LENGTH);
                // A rest that is too short by itself stays with the instructions before it.
                let is_long =
                    |rest: &[Instruction]| rest.len() as u64 >= JUMP_LENGTH || self.bytes(rest, &is_landing).is_some();
                let (taken, rest) = run.split_at(enough.filter(|count| is_long(&run[*count..])).unwrap_or(run.len()));
                let bytes = self.bytes(taken, &is_landing);
                spans.extend(bytes.map(|bytes| Arc::new(Span { instructions: taken.into(), bytes, has_steady_stack })));
                run = rest;
            }
        }
        // A path that seems to lead into padding must not give it a second jump.
        spans.dedup_by(|next, kept| next.range().start < kept.range().end);
        Ok(spans)
    }

    /// The bytes of `instructions`, if they are enough for a jump or are followed by padding that never runs.
    fn bytes(&self, instructions: &[Instruction], is_landing: impl Fn(VirtAddr) -> bool) -> Option<Vec<u8>> {
        let (start, last) = (VirtAddr(instructions.first()?.ip()), instructions.last()?);
        let (code, own) = (self.program.code(start), length(instructions));
        let is_padding = |found: Instruction| {
            let addr = VirtAddr(found.ip());
            matches!(found.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
                && !is_landing(addr)
                && addr.page() == start.page()
                && self.program.is_text(addr)
        };
        let after = x86::sweep(code.get(own as usize..)?, start + own, Bitness::Bits64);
        let mut needed = after.take_while(|found| found.ip() - start.0 < JUMP_LENGTH);
        let fits = (own >= JUMP_LENGTH || ends_run(last) && !last.is_call_near() && needed.all(is_padding))
            && (start + (JUMP_LENGTH - 1)).page() == start.page();
        code.get(..own.max(JUMP_LENGTH) as usize).filter(|_| fits).map(Vec::from)
    }

    /// Why `instruction` has to run where it is.
    fn obstacle(&self, instruction: &Instruction) -> Option<Obstacle> {
        let start = VirtAddr(instruction.ip());
        if start.page() != (start + (instruction.len().max(1) as u64 - 1)).page() {
            return Some("the instruction crosses a page");
        } else if instruction.flow_control() != FlowControl::Next {
            let is_direct = !instruction.is_jmp_near_indirect() && !instruction.is_call_near_indirect();
            let is_plain = is_direct && x86::is_emulated(instruction, Bitness::Bits64);
            return (!is_plain).then_some("the instruction is an indirect or special branch");
        } else if x86::step::is_tied_to_its_address(instruction) {
            return Some("the instruction changes or depends on the state of the machine");
        }
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        let mut is_harmless = is_plain_arithmetic(instruction);
        for operand in info.used_memory() {
            let (addr, size) = (VirtAddr(operand.displacement()), operand.memory_size().size());
            let is_read = matches!(operand.access(), OpAccess::Read | OpAccess::CondRead);
            is_harmless &= match (operand.segment(), operand.base(), operand.index()) {
                (Register::GS, Register::None, Register::None) => matches!(self.ground, Ok(Ground::Linux { .. })),
                (Register::FS | Register::GS, ..) => false,
                (_, Register::None, Register::None) if !is_read && self.program.is_text(addr) => {
                    return Some("the instruction writes to code");
                }
                (_, Register::None, Register::None) => self.is_data(addr, size),
                (_, Register::RSP, Register::None) => (addr.0 as i64).unsigned_abs() < MAX_FRAME,
                _ => false,
            };
        }
        // A handler of the guest's would see the address of the copy, and find no fix-up for it.
        (!is_harmless && self.ground != Ok(Ground::Quiet)).then_some("the instruction may fault")
    }
}

/// Whether `instruction` can fault by nothing but its memory operand.
fn is_plain_arithmetic(instruction: &Instruction) -> bool {
    use CpuidFeature::*;
    let is_basic = |feature: &CpuidFeature| {
        matches!(feature, INTEL8086 | INTEL186 | INTEL386 | INTEL486 | X64 | CMOV | MULTIBYTENOP | CET_IBT | PAUSE)
    };
    let has_plain_registers = (0..instruction.op_count())
        .map(|index| instruction.op_register(index))
        .all(|register| register == Register::None || register.is_gpr());
    instruction.cpuid_features().iter().all(is_basic)
        && has_plain_registers
        && !matches!(
            instruction.mnemonic(),
            Mnemonic::Div | Mnemonic::Idiv | Mnemonic::Wait | Mnemonic::Pushfq | Mnemonic::Pushf
        )
}
