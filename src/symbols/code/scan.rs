//! What must be known of a whole program before any of its instructions is moved.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashSet;

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::cache::Scan;
use crate::x86::graph::{Departure, Graph};
use crate::x86::{flags, last_immediate};

const LOAD_FLAGS: [Mnemonic; 5] = [Mnemonic::Popf, Mnemonic::Popfd, Mnemonic::Popfq, Mnemonic::Iretd, Mnemonic::Iretq];

/// Whether `instruction` may put rsp on another stack, or on none.
pub(crate) fn switches_stack(instruction: &Instruction) -> bool {
    let is_stack = |register: Register| register.full_register() == Register::RSP;
    let is_frame = |register: Register| matches!(register.full_register(), Register::RSP | Register::RBP);
    match instruction.mnemonic() {
        Mnemonic::Xchg => is_stack(instruction.op0_register()) || is_stack(instruction.op1_register()),
        _ if !is_stack(instruction.op0_register()) => false,
        Mnemonic::Add | Mnemonic::Sub | Mnemonic::And | Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push => false,
        Mnemonic::Lea => !is_frame(instruction.memory_base()),
        Mnemonic::Mov => !is_frame(instruction.op1_register()),
        _ => true,
    }
}

/// Whether `instruction` puts in place a bit that, in the flags, would be the trap flag.
fn sets_bit_8(instruction: &Instruction) -> bool {
    let Some(bits) = last_immediate(instruction) else { return false };
    let is_high_byte = (Register::AH..=Register::BH).contains(&instruction.op0_register());
    match instruction.mnemonic() {
        Mnemonic::Bts | Mnemonic::Btc => bits == 8,
        Mnemonic::Or | Mnemonic::Xor if is_high_byte || instruction.memory_size().size() == 1 => bits & 1 != 0,
        Mnemonic::Or | Mnemonic::Xor | Mnemonic::Push => bits & flags::TF != 0,
        _ => false,
    }
}

/// The numbers in the operands of `instruction` that may be addresses.
pub(in crate::symbols) fn mentions(instruction: Instruction) -> impl Iterator<Item = VirtAddr> {
    let operand = move |index| match instruction.op_kind(index) {
        OpKind::Memory => Some(instruction.memory_displacement64()),
        OpKind::NearBranch32 | OpKind::NearBranch64 => Some(instruction.near_branch_target()),
        _ => instruction.try_immediate(index).ok(),
    };
    (0..instruction.op_count()).filter_map(operand).map(VirtAddr)
}

impl Program {
    fn scan(&self) -> &Scan {
        self.cache.scan.get_or_init(|| {
            let mut scan = Scan::default();
            let mut mention = |addr| scan.mentioned.extend(self.is_text(addr).then_some(addr));
            for stretch in self.stretches() {
                let (mut loads_flags, mut has_trap_flag) = (false, false);
                for instruction in self.listing(&stretch, self.bitness) {
                    mentions(instruction).for_each(&mut mention);
                    scan.switches_stacks |= switches_stack(&instruction);
                    loads_flags |= LOAD_FLAGS.contains(&instruction.mnemonic());
                    has_trap_flag |= sets_bit_8(&instruction) && !mentions(instruction).any(|addr| self.is_text(addr));
                }
                scan.steps_itself |= loads_flags && has_trap_flag;
            }
            for segment in &self.image.segments {
                let size = self.bitness.word();
                let aligned = segment.bytes.get(segment.virt.0.wrapping_neg() as usize % size..).unwrap_or_default();
                let number = |word: &[u8]| word.iter().rev().fold(0, |high, byte| high << 8 | u64::from(*byte));
                aligned.chunks_exact(size).for_each(|word| mention(VirtAddr(number(word))));
            }
            scan
        })
    }

    /// Whether a call may end on another vCPU than it began on, with no switch of tasks to show it.
    pub fn switches_stacks(&self) -> bool {
        self.linux.is_none() && self.scan().switches_stacks
    }

    /// Whether its debug information says that a compiler made the code at `addr`.
    pub fn is_compiled(&self, addr: VirtAddr) -> bool {
        self.dwarfs_at(addr).any(|(addr, dwarf)| dwarf.functions_around(addr).any(|it| dwarf.compiler(it).is_some()))
    }

    /// Whether some function looks as if it turns single-stepping on.
    pub fn steps_itself(&self) -> bool {
        self.scan().steps_itself
    }

    /// A test for the addresses in and just after the function of `graph` that something may branch to.
    pub fn branch_targets(&self, graph: &Graph) -> impl Fn(VirtAddr) -> bool + use<'_> {
        let is_cold = self.containing(graph.extent.entry).is_some_and(|symbol| symbol.cold_part_of().is_some());
        let (mut targets, mut may_be_anywhere) = (FxHashSet::default(), is_cold);
        for block in graph.blocks.values() {
            let last = block.last();
            let runs_on = |target: &&VirtAddr| target.0 == last.next_ip() && !last.is_jmp_near_indirect();
            targets.extend(block.successors.iter().filter(|target| !runs_on(target)));
            targets.insert(VirtAddr(last.near_branch_target()));
            may_be_anywhere |= last.is_jmp_near_indirect() && block.departure == Some(Departure::Unknown);
        }
        let extent = graph.extent.clone();
        move |addr| {
            may_be_anywhere && extent.contains(addr)
                || targets.contains(&addr)
                || self.table.at(addr).next().is_some()
                // Linux's build checks that the functions' own branches and its tables are all the ways in.
                || self.linux.is_none() && self.scan().mentioned.contains(&addr)
        }
    }
}
