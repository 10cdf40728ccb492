//! Collecting instructions and labels for iced-x86's block encoder.

use std::ops::Range;

use iced_x86::Register::RDX;
use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, IcedError, Instruction, InstructionBlock, MemoryOperand, Register,
};

use super::narrow::narrow;
use crate::addr::VirtAddr;
use crate::x86::Bitness;

#[derive(Clone, Copy)]
pub(super) struct Label(u64);

pub(super) struct Assembler {
    bitness: Bitness,
    /// Labels stand in as the addresses from here on, to which no instruction of the guest's leads.
    first_label: u64,
    instructions: Vec<Instruction>,
    labels: u64,
    has_failed: bool,
}

pub(super) struct Assembled {
    pub code: Vec<u8>,
    /// By the number of the label.
    addresses: Vec<VirtAddr>,
}

impl Assembled {
    pub fn address(&self, label: Label) -> VirtAddr {
        self.addresses[label.0 as usize]
    }
}

/// `[base + offset]`.
pub(super) fn at(base: Register, offset: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(base, offset as i64)
}

/// Adds an instruction, given as its `Code` and its operands.
macro_rules! emit {
    ($to:expr, $code:ident) => {
        $to.add(Ok(iced_x86::Instruction::with(iced_x86::Code::$code)))
    };
    ($to:expr, $code:ident, $only:expr) => {
        $to.add(iced_x86::Instruction::with1(iced_x86::Code::$code, $only))
    };
    ($to:expr, $code:ident, $first:expr, $second:expr) => {
        $to.add(iced_x86::Instruction::with2(iced_x86::Code::$code, $first, $second))
    };
}
pub(super) use emit;

impl Assembler {
    /// `region` is the start of the memory for generated code.
    pub fn new(bitness: Bitness, region: VirtAddr) -> Self {
        Self { bitness, first_label: region.0 + 1, instructions: Vec::new(), labels: 0, has_failed: false }
    }

    /// The size of a register in bytes.
    pub fn word(&self) -> u64 {
        self.bitness.word() as u64
    }

    /// Adds a 64-bit instruction, or its twin in a 32-bit kernel.
    pub fn add(&mut self, instruction: Result<Instruction, IcedError>) {
        self.has_failed |= instruction.is_err();
        let is_wide = self.bitness == Bitness::Bits64;
        self.instructions.extend(instruction.map(|it| if is_wide { it } else { narrow(it) }));
    }

    /// Adds one of the guest's instructions.
    pub fn copy(&mut self, mut instruction: Instruction) {
        // Without an address of its own, a copy is never the target of a branch to the original.
        instruction.set_ip(0);
        self.instructions.push(instruction);
    }

    /// Makes `register` the 64-bit word at `offset` from `base`.
    pub fn store(&mut self, base: Register, offset: u64, register: Register) {
        emit!(self, Mov_rm64_r64, at(base, offset), register);
        self.clear_high_half(base, offset);
    }

    /// The same for a positive number.
    pub fn store_number(&mut self, base: Register, offset: u64, number: i32) {
        emit!(self, Mov_rm64_imm32, at(base, offset), number);
        self.clear_high_half(base, offset);
    }

    fn clear_high_half(&mut self, base: Register, offset: u64) {
        if self.bitness != Bitness::Bits64 {
            emit!(self, Mov_rm32_imm32, at(base, offset + 4), 0);
        }
    }

    /// Goes to `to` if `register` holds one of `addrs`, of which only the first 2 GiB count. It changes rdx.
    pub fn branch_if_within(&mut self, register: Register, addrs: Range<VirtAddr>, to: Label) {
        emit!(self, Mov_r64_imm64, RDX, addrs.start.0.wrapping_neg());
        emit!(self, Add_r64_rm64, RDX, register);
        emit!(self, Cmp_rm64_imm32, RDX, i32::try_from(addrs.end - addrs.start).unwrap_or(i32::MAX));
        self.branch(Code::Jb_rel32_64, to);
    }

    pub fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels - 1)
    }

    pub fn bind(&mut self, label: Label) {
        let mut mark = Instruction::with(Code::Zero_bytes);
        mark.set_ip(self.first_label + label.0);
        self.instructions.push(mark);
    }

    /// A new label, bound to the next instruction.
    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    pub fn branch(&mut self, code: Code, to: Label) {
        self.add(Instruction::with_branch(code, self.first_label + to.0));
    }

    pub fn jump(&mut self, to: VirtAddr) {
        self.add(Instruction::with_branch(Code::Jmp_rel32_64, to.0));
    }

    /// `None` if the code cannot lie at `start`, as when an operand is out of its reach.
    pub fn finish(self, start: VirtAddr) -> Option<Assembled> {
        let block = InstructionBlock::new(&self.instructions, start.0);
        let encoded =
            BlockEncoder::encode(8 * self.word() as u32, block, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)
                .ok()?;
        let mut addresses = vec![start; self.labels as usize];
        for (instruction, offset) in self.instructions.iter().zip(encoded.new_instruction_offsets) {
            if let Some(label) = instruction.ip().checked_sub(self.first_label) {
                addresses[label as usize] = start + offset.into();
            }
        }
        (!self.has_failed).then_some(Assembled { code: encoded.code_buffer, addresses })
    }
}
