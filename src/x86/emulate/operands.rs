//! Reading and writing an instruction's operands. `None` means that the CPU must do it.

use iced_x86::{Instruction, OpKind, Register};

use super::alu::Width;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::x86::{Bitness, Cpu, Memory, paging};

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

    pub fn address(&self, index: u32) -> Option<VirtAddr> {
        self.instruction.virtual_address(index, 0, |register, _, _| self.cpu.address_part(register)).map(VirtAddr)
    }

    pub fn read(&self, index: u32) -> Option<u64> {
        match self.instruction.op_kind(index) {
            OpKind::Register => Some(self.cpu.get(self.instruction.op_register(index))),
            OpKind::Memory => self.load(self.address(index)?, self.width(index)),
            OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64 => {
                Some(self.instruction.near_branch_target())
            }
            _ => self.instruction.try_immediate(index).ok(),
        }
    }

    pub fn write(&mut self, index: u32, value: u64) -> Option<()> {
        if self.instruction.op_kind(index) != OpKind::Register {
            return self.store(self.address(index)?, self.width(index), value);
        }
        self.cpu.set(self.instruction.op_register(index), value);
        Some(())
    }

    pub fn push(&mut self, value: u64) -> Option<()> {
        self.cpu.set(Register::RSP, self.cpu.get(Register::RSP).wrapping_sub(8));
        self.store(self.cpu.stack_top(), Width(8), value)
    }

    pub fn pop(&mut self) -> Option<u64> {
        let top = self.cpu.stack_top();
        self.cpu.set(Register::RSP, (top + 8).0);
        self.load(top, Width(8))
    }

    pub fn jump(&mut self, target: u64) -> Option<()> {
        self.cpu.rip = target;
        let is_valid = match self.cpu.bitness() {
            Bitness::Bits64 => paging::is_canonical(self.cpu, VirtAddr(target)),
            _ => target <= self.cpu.segment(Register::CS).limit.into(),
        };
        is_valid.then_some(())
    }

    fn locate(&self, addr: VirtAddr, width: Width, write: bool) -> Option<PhysAddr> {
        let mapping = paging::walk(self.cpu, self.memory, addr).ok()?;
        let fits_page = addr.page_offset() + width.0 as u64 <= PAGE_SIZE;
        (fits_page && mapping.allows_as_is(self.cpu, write)).then_some(mapping.phys)
    }

    fn load(&self, addr: VirtAddr, width: Width) -> Option<u64> {
        let mut bytes = [0; 8];
        self.memory.read(self.locate(addr, width, false)?, &mut bytes[..width.0]).then(|| u64::from_le_bytes(bytes))
    }

    fn store(&self, addr: VirtAddr, width: Width, value: u64) -> Option<()> {
        self.memory.write(self.locate(addr, width, true)?, &value.to_le_bytes()[..width.0]).then_some(())
    }
}
