//! Reading and writing an instruction's operands. `None` means that the CPU must do it.

use iced_x86::{Instruction, OpKind, Register};

use super::alu::Width;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::x86::{Bitness, Cpu, Memory, flags, paging};

pub(super) struct Operands<'a, M> {
    pub instruction: &'a Instruction,
    pub cpu: &'a mut Cpu,
    pub memory: &'a M,
}

impl<M: Memory> Operands<'_, M> {
    pub fn width(&self, index: u32) -> Width {
        Width(match self.instruction.op_kind(index) {
            OpKind::Register => self.instruction.op_register(index).size(),
            _ => self.instruction.memory_size().size(),
        })
    }

    /// Where a memory operand lies within its segment.
    pub fn offset(&self, index: u32) -> Option<u64> {
        self.instruction.virtual_address(index, 0, |register, _, _| self.cpu.offset_part(register))
    }

    pub fn read(&self, index: u32) -> Option<u64> {
        match self.instruction.op_kind(index) {
            OpKind::Register => Some(self.cpu.get(self.instruction.op_register(index))),
            OpKind::Memory => self.load(self.instruction.memory_segment(), self.offset(index)?, self.width(index)),
            OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64 => {
                Some(self.instruction.near_branch_target())
            }
            _ => self.instruction.try_immediate(index).ok(),
        }
    }

    pub fn write(&mut self, index: u32, value: u64) -> Option<()> {
        if self.instruction.op_kind(index) != OpKind::Register {
            return self.store(self.instruction.memory_segment(), self.offset(index)?, self.width(index), value);
        }
        self.cpu.set(self.instruction.op_register(index), value);
        Some(())
    }

    pub fn move_string(&mut self) -> Option<()> {
        let (width, to, from) = (self.width(0), self.offset(0)?, self.offset(1)?);
        let value = self.load(self.instruction.memory_segment(), from, width)?;
        let [target, source] = match self.instruction.op0_kind() {
            OpKind::MemoryESDI => [Register::DI, Register::SI],
            OpKind::MemoryESEDI => [Register::EDI, Register::ESI],
            _ => [Register::RDI, Register::RSI],
        };
        let step = if self.cpu.flag(flags::DF) { -(width.0 as i64) } else { width.0 as i64 };
        self.cpu.set(target, to.wrapping_add_signed(step));
        self.cpu.set(source, from.wrapping_add_signed(step));
        self.store(Register::ES, to, width, value)
    }

    pub fn push(&mut self, value: u64) -> Option<()> {
        let word = self.cpu.bitness().word();
        self.release((word as u64).wrapping_neg());
        self.store(Register::SS, self.cpu.get(self.cpu.stack_pointer()), Width(word), value)
    }

    pub fn pop(&mut self) -> Option<u64> {
        let (top, word) = (self.cpu.get(self.cpu.stack_pointer()), self.cpu.bitness().word());
        self.release(word as u64);
        self.load(Register::SS, top, Width(word))
    }

    /// Takes `bytes` off the stack.
    pub fn release(&mut self, bytes: u64) {
        let pointer = self.cpu.stack_pointer();
        self.cpu.set(pointer, self.cpu.get(pointer).wrapping_add(bytes));
    }

    pub fn jump(&mut self, target: u64) -> Option<()> {
        self.cpu.rip = target;
        let is_valid = match self.cpu.bitness() {
            Bitness::Bits64 => paging::is_canonical(self.cpu, VirtAddr(target)),
            _ => target <= self.cpu.segment(Register::CS).limit.into(),
        };
        is_valid.then_some(())
    }

    fn locate(&self, segment: Register, offset: u64, width: Width, write: bool) -> Option<PhysAddr> {
        if self.cpu.bitness() != Bitness::Bits64 {
            // What stays in the cache behind a null selector differs from one CPU to the next.
            let segment = self.cpu.segment(segment);
            (self.cpu.is_protected() && segment.selector > 3 && segment.allows(offset, width.0, write)).then_some(())?;
        }
        let addr = self.cpu.linear(segment, offset);
        let mapping = paging::walk(self.cpu, self.memory, addr).ok()?;
        let fits_page = addr.page_offset() + width.0 as u64 <= PAGE_SIZE;
        (fits_page && mapping.allows_as_is(self.cpu, write)).then_some(mapping.phys)
    }

    fn load(&self, segment: Register, offset: u64, width: Width) -> Option<u64> {
        let (addr, mut bytes) = (self.locate(segment, offset, width, false)?, [0; 8]);
        self.memory.read(addr, &mut bytes[..width.0]).then(|| u64::from_le_bytes(bytes))
    }

    fn store(&self, segment: Register, offset: u64, width: Width, value: u64) -> Option<()> {
        self.memory.write(self.locate(segment, offset, width, true)?, &value.to_le_bytes()[..width.0]).then_some(())
    }
}
