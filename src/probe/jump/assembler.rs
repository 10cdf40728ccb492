//! Collecting instructions and labels for iced-x86's block encoder.

use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, IcedError, Instruction, InstructionBlock, MemoryOperand, Register,
};

use crate::addr::VirtAddr;

/// Labels stand in as addresses that no instruction can have.
const FIRST_LABEL: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub(super) struct Label(u64);

#[derive(Default)]
pub(super) struct Assembler {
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
    pub fn add(&mut self, instruction: Result<Instruction, IcedError>) {
        self.has_failed |= instruction.is_err();
        // Without an address of its own, a copy is never the target of a branch to the original.
        self.instructions.extend(instruction.map(|mut instruction| {
            instruction.set_ip(0);
            instruction
        }));
    }

    pub fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels - 1)
    }

    pub fn bind(&mut self, label: Label) {
        let mut mark = Instruction::with(Code::Zero_bytes);
        mark.set_ip(FIRST_LABEL + label.0);
        self.instructions.push(mark);
    }

    /// A new label, bound to the next instruction.
    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    pub fn branch(&mut self, code: Code, to: Label) {
        self.add(Instruction::with_branch(code, FIRST_LABEL + to.0));
    }

    pub fn jump(&mut self, to: VirtAddr) {
        self.add(Instruction::with_branch(Code::Jmp_rel32_64, to.0));
    }

    /// `None` if the code cannot lie at `start`, as when an operand is out of its reach.
    pub fn finish(self, start: VirtAddr) -> Option<Assembled> {
        let block = InstructionBlock::new(&self.instructions, start.0);
        let encoded = BlockEncoder::encode(64, block, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS).ok()?;
        let mut addresses = vec![start; self.labels as usize];
        for (instruction, offset) in self.instructions.iter().zip(encoded.new_instruction_offsets) {
            if let Some(label) = instruction.ip().checked_sub(FIRST_LABEL) {
                addresses[label as usize] = start + offset.into();
            }
        }
        (!self.has_failed).then_some(Assembled { code: encoded.code_buffer, addresses })
    }
}
