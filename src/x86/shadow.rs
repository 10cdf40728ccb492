//! Running code on a copy of the registers, with its stores kept apart from the guest's memory.

use std::cell::RefCell;
use std::collections::BTreeMap;

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::{Cpu, Memory, access, emulate, flags, paging};
use crate::addr::PhysAddr;

/// Memory with stores that nobody else sees.
pub(crate) struct Shadow<'a, M> {
    memory: &'a M,
    stored: RefCell<BTreeMap<PhysAddr, u8>>,
}

impl<M: Memory> Memory for Shadow<'_, M> {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        let is_ram = self.memory.read(addr, bytes);
        for (at, byte) in self.stored.borrow().range(addr..addr + bytes.len() as u64) {
            bytes[(*at - addr) as usize] = *byte;
        }
        is_ram
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        self.stored.borrow_mut().extend((0..).map(|offset| addr + offset).zip(bytes.iter().copied()));
        true
    }
}

impl<'a, M: Memory> Shadow<'a, M> {
    pub fn new(memory: &'a M) -> Self {
        Self { memory, stored: RefCell::default() }
    }

    /// Runs `instruction`, unless it is beyond the emulator.
    pub fn run(&self, mut instruction: Instruction, cpu: &mut Cpu) -> Option<()> {
        // No other CPU takes part.
        instruction.set_has_lock_prefix(false);
        match instruction.mnemonic() {
            Mnemonic::Bt => self.test_bit(&instruction, cpu),
            _ => emulate(&instruction, cpu, self).map(drop),
        }
    }

    /// The emulator leaves `bt` to the CPU, since vendors differ in the other flags.
    fn test_bit(&self, instruction: &Instruction, cpu: &mut Cpu) -> Option<()> {
        let (word, size) = match instruction.op0_kind() {
            OpKind::Register => (cpu.get(instruction.op0_register()), instruction.op0_register().size()),
            _ => {
                let operand = *access::made(instruction, cpu, None).first()?;
                (paging::read_int(cpu, self, operand.start, operand.size as usize)?, operand.size as usize)
            }
        };
        let number = instruction.try_immediate(1).unwrap_or_else(|_| cpu.get(instruction.op1_register()));
        cpu.rflags = cpu.rflags & !flags::CF | word >> (number % (8 * size as u64)) & flags::CF;
        cpu.rip = instruction.next_ip();
        Some(())
    }
}
