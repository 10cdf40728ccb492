//! Descriptor tables: where a vector leads, and what its delivery left on the stack.

use iced_x86::Register;

use super::{Bitness, Cpu, Memory, Segment, flags, paging};
use crate::addr::VirtAddr;
use crate::bytes::little_endian;

pub(crate) const DIVIDE_ERROR: u8 = 0;
pub(crate) const DEBUG: u8 = 1;
pub(crate) const NMI: u8 = 2;
pub(crate) const BREAKPOINT: u8 = 3;
pub(crate) const OVERFLOW: u8 = 4;
pub(crate) const INVALID_OPCODE: u8 = 6;
pub(crate) const DOUBLE_FAULT: u8 = 8;
pub(crate) const INVALID_TSS: u8 = 10;
pub(crate) const NOT_PRESENT: u8 = 11;
pub(crate) const STACK_FAULT: u8 = 12;
pub(crate) const GENERAL_PROTECTION: u8 = 13;
pub(crate) const PAGE_FAULT: u8 = 14;

/// The exceptions that an instruction can raise.
pub(crate) const EXCEPTIONS: [(u8, &str); 16] = [
    (DIVIDE_ERROR, "divide error (#DE)"),
    (DEBUG, "debug exception (#DB)"),
    (BREAKPOINT, "breakpoint (#BP)"),
    (5, "bound range exceeded (#BR)"),
    (INVALID_OPCODE, "invalid opcode (#UD)"),
    (7, "device not available (#NM)"),
    (DOUBLE_FAULT, "double fault (#DF)"),
    (INVALID_TSS, "invalid TSS (#TS)"),
    (NOT_PRESENT, "segment not present (#NP)"),
    (STACK_FAULT, "stack fault (#SS)"),
    (GENERAL_PROTECTION, "general protection fault (#GP)"),
    (PAGE_FAULT, "page fault (#PF)"),
    (16, "x87 error (#MF)"),
    (17, "alignment check (#AC)"),
    (19, "SIMD error (#XM)"),
    (21, "control protection (#CP)"),
];

/// What loading `selector` into a segment register would give.
pub(crate) fn segment(cpu: &Cpu, memory: &impl Memory, selector: u16) -> Option<Segment> {
    if !cpu.is_protected() {
        return Some(Segment { selector, base: u64::from(selector) << 4, ..cpu.segment(Register::CS) });
    } else if selector < 4 {
        return Some(Segment { selector, ..Segment::default() });
    }
    let table = if selector & 4 == 0 { cpu.gdt } else { cpu.ldt };
    const ACCESSED: u64 = 1 << 40;
    let descriptor = paging::read_int(cpu, memory, table.base + u64::from(selector & !7), 8)?;
    Some(Segment::from_descriptor(selector, descriptor | ACCESSED))
}

/// The linear address of `selector:offset`.
pub(crate) fn far_address(cpu: &Cpu, memory: &impl Memory, selector: u16, offset: u64) -> Option<VirtAddr> {
    let mut there = cpu.clone();
    there.set_segment(Register::CS, segment(cpu, memory, selector)?);
    Some(there.code_address(offset))
}

/// The size of an entry of the IDT.
pub(crate) fn gate_size(cpu: &Cpu) -> u32 {
    match (cpu.is_long_mode(), cpu.is_protected()) {
        (true, _) => 16,
        (false, true) => 8,
        (false, false) => 4,
    }
}

/// The others are interrupts.
pub(crate) fn is_exception(vector: u8) -> bool {
    vector < 32 && vector != NMI
}

/// Whether the exception `vector` has an error code outside real mode.
pub(crate) fn pushes_error_code(vector: u8) -> bool {
    matches!(vector, 8 | 10..=14 | 17 | 21)
}

/// The first instruction of the handler for `vector`, if it has one.
pub(crate) fn handler(cpu: &Cpu, memory: &impl Memory, vector: u8) -> Option<VirtAddr> {
    let size = gate_size(cpu);
    let start = u32::from(vector) * size;
    let mut bytes = [0; 16];
    paging::read(cpu, memory, cpu.idt.base + start.into(), &mut bytes[..size as usize]).ok()?;
    let gate = u128::from_le_bytes(bytes);
    // A present interrupt or trap gate, of any width.
    let is_usable = if cpu.is_protected() { gate >> 40 & 0x96 == 0x86 } else { gate != 0 };
    if !is_usable || start + size - 1 > cpu.idt.limit {
        return None;
    }
    let offset = (gate & 0xffff | gate >> 32 & 0xffff_ffff_ffff_0000) as u64;
    far_address(cpu, memory, (gate >> 16) as u16, offset)
}

/// Whether the frame of `vector` has an error code, given the registers at the first instruction of its handler.
pub(crate) fn has_error_code(cpu: &Cpu, vector: u8) -> bool {
    // A long-mode frame starts from an aligned stack, which tells an exception from an interrupt of the same number.
    if cpu.is_long_mode() {
        cpu.stack_top().0.is_multiple_of(16)
    } else {
        cpu.is_protected() && pushes_error_code(vector)
    }
}

/// The registers that were interrupted, given those at the first instruction of a handler.
pub(crate) fn interrupted(cpu: &Cpu, memory: &impl Memory, has_error_code: bool) -> Option<Cpu> {
    let width = if cpu.is_protected() { cpu.bitness() } else { Bitness::Bits16 };
    let (first, mut frame) = (usize::from(has_error_code), [0; 5 * 8]);
    let start = cpu.stack_top() + (first * width.word()) as u64;
    let readable = paging::read_some(cpu, memory, start, &mut frame[..5 * width.word()]);
    let slot = |index: usize| frame[..readable].chunks_exact(width.word()).nth(index).map(little_endian);
    let mut before = cpu.clone();
    let code = segment(cpu, memory, slot(1)? as u16)?;
    before.rip = slot(0)?;
    before.rflags = slot(2)? & !flags::RF;
    before.set_segment(Register::CS, code);
    if cpu.is_long_mode() || cpu.is_protected() && code.selector & 3 > cpu.ring().into() {
        before.set(Register::RSP, slot(3)?);
        before.set_segment(Register::SS, segment(cpu, memory, slot(4)? as u16)?);
    } else {
        before.set(Register::RSP, cpu.get(Register::RSP).wrapping_add(((first + 3) * width.word()) as u64));
    }
    Some(before)
}
