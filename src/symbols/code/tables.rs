//! Whether a program sets up the CPU's tables itself.

use iced_x86::{Instruction, Mnemonic, Register};

use crate::addr::VirtAddr;
use crate::symbols::{Program, SymbolKind};

/// What a program's code does to the CPU's tables.
#[derive(Debug, Clone, Default)]
pub(crate) struct TableUse {
    /// It has `lidt`, `sidt`, `lgdt`, `ltr`, or a write to cr0 or cr3.
    pub manages_tables: bool,
    /// It reads or writes cr3.
    pub touches_page_tables: bool,
    /// It writes dr7.
    pub sets_debug_registers: bool,
    /// The places that surely hold an `lidt`.
    pub lidt_sites: Vec<VirtAddr>,
}

/// The start of `lidt [disp16]`, which wider code reads as all of `lidt [rsi]`.
const LIDT_16_BIT: [u8; 3] = [0x0f, 0x01, 0x1e];

impl Program {
    /// Its `lidt` instructions.
    pub fn idt_loads(&self) -> &[VirtAddr] {
        self.cache.idt_loads.get_or_init(|| self.table_instructions().lidt_sites)
    }

    pub fn table_instructions(&self) -> TableUse {
        let mut found = TableUse::default();
        for text in &self.text {
            // Decoding only around the opcodes in question keeps this quick for a large kernel.
            let pairs = self.bytes_in(text).windows(2).enumerate();
            let opcodes = pairs.filter(|(_, pair)| matches!(pair, [0x0f, 0x00 | 0x01 | 0x20 | 0x22 | 0x23]));
            let mut swept = text.start;
            for addr in opcodes.map(|(offset, _)| text.start + offset as u64) {
                let Some(stretch) = self.stretch(addr).filter(|_| addr >= swept) else { continue };
                swept = stretch.end;
                self.listing(&stretch, self.bitness_of(&stretch)).for_each(|instruction| found.note(&instruction));
                for instruction in self.listing(&stretch, self.bitness) {
                    found.note(&instruction);
                    if instruction.mnemonic() == Mnemonic::Lidt && self.is_sure(&instruction) {
                        found.lidt_sites.push(VirtAddr(instruction.ip()));
                    }
                }
            }
        }
        found
    }

    /// Whether `lidt` is neither data nor part of a 16-bit instruction.
    fn is_sure(&self, lidt: &Instruction) -> bool {
        let addr = VirtAddr(lidt.ip());
        let is_data = self.containing(addr).is_some_and(|symbol| symbol.kind == SymbolKind::Data);
        !is_data && !self.bytes_in(&(addr..addr + lidt.len() as u64)).ends_with(&LIDT_16_BIT)
    }
}

impl TableUse {
    fn note(&mut self, instruction: &Instruction) {
        self.touches_page_tables |= [instruction.op0_register(), instruction.op1_register()].contains(&Register::CR3);
        match (instruction.mnemonic(), instruction.op0_register()) {
            (Mnemonic::Lidt | Mnemonic::Sidt | Mnemonic::Lgdt | Mnemonic::Ltr, _)
            | (Mnemonic::Mov, Register::CR0 | Register::CR3) => self.manages_tables = true,
            (Mnemonic::Mov, Register::DR7) => self.sets_debug_registers = true,
            _ => {}
        }
    }
}
