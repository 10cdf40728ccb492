//! An exception's way through the IDT, the GDT and the TSS to its handler's stack.

use iced_x86::Register;

use super::checks::{self, Access, Check, Exception, Source, require};
use crate::addr::VirtAddr;
use crate::x86::tables::{self, GENERAL_PROTECTION, INVALID_TSS, NOT_PRESENT, STACK_FAULT};
use crate::x86::{Cpu, Memory, Segment};

const TASK_GATE: u8 = 5;

/// Fails with what the delivery of `exception` raises.
pub(super) fn deliver(cpu: &Cpu, memory: &impl Memory, exception: &Exception) -> Check {
    let gate = gate(cpu, memory, exception)?;
    if !cpu.is_protected() {
        return push(cpu, memory, cpu.segment(Register::SS), cpu.get(Register::RSP), 2, 3);
    }
    let (kind, selector) = ((gate >> 40) as u8 & 0x1f, (gate >> 16) as u16);
    let target =
        checks::descriptor(cpu, memory, selector, GENERAL_PROTECTION).map_err(|it| within("in its gate", it))?;
    if kind == TASK_GATE {
        let is_available = matches!(target.attributes & 0x1f, 1 | 9);
        return checks::usable(target, "available task-state", is_available, GENERAL_PROTECTION).map(drop);
    }
    let is_fit = target.is_code() && target.ring() <= cpu.ring() && (!cpu.is_long_mode() || target.is_long());
    let wanted = if cpu.is_long_mode() { "64-bit code" } else { "code" };
    checks::usable(target, wanted, is_fit, GENERAL_PROTECTION).map_err(|it| within("in its gate", it))?;

    let is_conforming = target.attributes & 4 != 0;
    let ring = if is_conforming { cpu.ring() } else { target.ring() };
    let error_code = u64::from(exception.source == Source::Processor && tables::pushes_error_code(exception.vector));
    if cpu.is_long_mode() {
        let top = match (gate >> 32) as u32 & 7 {
            0 if ring == cpu.ring() => cpu.get(Register::RSP),
            0 => task_field(cpu, memory, 4 + 8 * u32::from(ring))?,
            ist => task_field(cpu, memory, 28 + 8 * ist)?,
        };
        return (1..=5 + error_code)
            .try_for_each(|slot| write(cpu, memory, VirtAddr(top & !15).back(8 * slot), 8, ring));
    }
    let word = if kind & 8 == 0 { 2 } else { 4 };
    if ring == cpu.ring() {
        return push(cpu, memory, cpu.segment(Register::SS), cpu.get(Register::RSP), word, 3 + error_code);
    }
    let field = task_field(cpu, memory, 4 + 8 * u32::from(ring))?;
    let stack = checks::descriptor(cpu, memory, (field >> 32) as u16, INVALID_TSS)
        .and_then(|stack| checks::usable(stack, "stack", stack.is_writable() && stack.ring() == ring, INVALID_TSS));
    push(cpu, memory, stack.map_err(|it| within("for the stack in the TSS", it))?, field, word, 5 + error_code)
}

fn within(place: &str, exception: Exception) -> Exception {
    Exception { why: format!("{place}, {}", exception.why), ..exception }
}

/// The entry for `exception` in the IDT, if it can be used.
fn gate(cpu: &Cpu, memory: &impl Memory, exception: &Exception) -> Check<u128> {
    let (size, limit) = (tables::gate_size(cpu), cpu.idt.limit);
    let start = u32::from(exception.vector) * size;
    require(limit >= size - 1, GENERAL_PROTECTION, format!("there is no IDT (its limit is {limit})"))?;
    require(
        start + size - 1 <= limit,
        GENERAL_PROTECTION,
        format!("its gate lies past the IDT's limit of {limit:#x}"),
    )?;
    let addr = cpu.idt.base + start.into();
    let gate = checks::table_entry(cpu, memory, "its gate", addr, size as usize)?;
    if cpu.is_protected() {
        let access = (gate >> 40) as u8;
        let is_gate = matches!((access & 0x1f, cpu.is_long_mode()), (14 | 15, _) | (TASK_GATE | 6 | 7, false));
        let is_open = exception.source != Source::Software || access >> 5 & 3 >= cpu.ring();
        let why = |problem: &str| format!("its gate at {addr} {problem}");
        require(gate != 0, GENERAL_PROTECTION, why("is empty"))?;
        require(is_gate, GENERAL_PROTECTION, why(&format!("has the invalid type {:#x}", access & 0x1f)))?;
        require(is_open, GENERAL_PROTECTION, why(&format!("is closed to ring {}", cpu.ring())))?;
        require(access & 0x80 != 0, NOT_PRESENT, why("is not present"))?;
    }
    Ok(gate)
}

/// The 8 bytes at `offset` in the TSS.
fn task_field(cpu: &Cpu, memory: &impl Memory, offset: u32) -> Check<u64> {
    let is_within = offset + 7 <= cpu.task.limit;
    require(is_within, INVALID_TSS, format!("its stack pointer lies past the TSS's limit of {:#x}", cpu.task.limit))?;
    let addr = cpu.task.base + offset.into();
    checks::table_entry(cpu, memory, "its stack pointer in the TSS", addr, 8).map(|bits| bits as u64)
}

/// Outside long mode, pushes `count` words below `top`.
fn push(cpu: &Cpu, memory: &impl Memory, stack: Segment, top: u64, word: usize, count: u64) -> Check {
    (1..=count).try_for_each(|slot| {
        let offset = top.wrapping_sub(slot * word as u64) & stack.legacy_bitness().mask();
        let why = format!("its frame goes to offset {offset:#x}, which is outside the stack segment");
        require(stack.contains(offset, word), STACK_FAULT, why)?;
        write(cpu, memory, cpu.wrap(stack.base.wrapping_add(offset)), word, stack.ring())
    })
}

fn write(cpu: &Cpu, memory: &impl Memory, addr: VirtAddr, size: usize, ring: u8) -> Check {
    checks::pages(cpu, memory, "its frame goes to the stack at", (addr, size), Access::Write, ring)
        .map_err(checks::on_stack)
}
