//! Which bytes an instruction reads and writes, and which instruction has just run.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::{Cpu, MAX_INSTRUCTION, decode, flags, may_write};
use crate::addr::VirtAddr;

/// One operand in memory. If it is both read and written, it counts as written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Access {
    pub start: VirtAddr,
    pub size: u64,
    pub is_write: bool,
}

pub(crate) fn repeats(instruction: &Instruction) -> bool {
    instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

/// The counter, the source and the destination of a string instruction.
fn string_registers(instruction: &Instruction) -> [Register; 3] {
    use Register::*;
    let has = |kinds: [OpKind; 2]| instruction.op_kinds().any(|kind| kinds.contains(&kind));
    match () {
        () if has([OpKind::MemorySegSI, OpKind::MemoryESDI]) => [CX, SI, DI],
        () if has([OpKind::MemorySegESI, OpKind::MemoryESEDI]) => [ECX, ESI, EDI],
        () => [RCX, RSI, RDI],
    }
}

/// Whether it may leave out some bytes of its operand, or only names a place in the cache.
fn is_inexact(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_masked = matches!(
        instruction.mnemonic(),
        Maskmovq | Maskmovdqu | Vmaskmovdqu | Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq
    );
    is_masked || instruction.has_op_mask() || matches!(instruction.mnemonic(), Clflush | Clflushopt | Clwb)
}

/// How far from its operand a bit test goes, whose bit number may lie beyond that.
fn bit_displacement(instruction: &Instruction, cpu: &Cpu) -> u64 {
    let (number, size) = (instruction.op1_register(), instruction.memory_size().size() as i64);
    let is_bit_test = matches!(instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc);
    if !is_bit_test || !number.is_gpr() {
        return 0;
    }
    let unused = 64 - 8 * size;
    (((cpu.get(number) as i64) << unused >> unused).div_euclid(8 * size) * size) as u64
}

/// What `instruction` accesses from the registers `before`: for a `rep`, as far as it has got `after`, or else one item.
///
/// Operands whose bytes the registers here do not tell are left out: masked and scattered ones, and XSAVE areas.
pub(crate) fn made(instruction: &Instruction, before: &Cpu, after: Option<&Cpu>) -> Vec<Access> {
    let counter = string_registers(instruction)[0];
    let done = |after: &Cpu| before.get(counter).saturating_sub(after.get(counter));
    let count = after.filter(|_| repeats(instruction)).map_or(1, done);
    let mut factory = InstructionInfoFactory::new();
    let operands = factory.info(instruction).used_memory().iter();
    let operands = operands.filter(|it| it.access() != OpAccess::NoMemAccess && !is_inexact(instruction));
    let accesses = operands.filter_map(|operand| {
        let sized = if repeats(instruction) { instruction.memory_size() } else { operand.memory_size() };
        let (item, first) = (sized.size() as u64, operand.virtual_address(0, |it, _, _| before.address_part(it))?);
        let size = item.checked_mul(count).filter(|size| *size > 0)?;
        let below = if before.flag(flags::DF) { size - item } else { 0 };
        let start = before.wrap(first.wrapping_add(bit_displacement(instruction, before)).wrapping_sub(below));
        Some(Access { start, size, is_write: may_write(operand.access()) })
    });
    accesses.collect()
}

/// The registers before `instruction`, or before the last item of a `rep`, as far as addresses depend on them.
pub(crate) fn undo(instruction: &Instruction, after: &Cpu) -> Cpu {
    let mut before = Cpu { rip: instruction.ip(), ..after.clone() };
    let mut take_back = |register, step: i64| before.set(register, after.get(register).wrapping_sub(step as u64));
    if instruction.is_stack_instruction() {
        take_back(after.stack_pointer(), instruction.stack_pointer_increment().into());
    } else if instruction.is_string_instruction() {
        let ([counter, source, destination], size) = (string_registers(instruction), instruction.memory_size().size());
        let step = if after.flag(flags::DF) { -(size as i64) } else { size as i64 };
        for kind in instruction.op_kinds() {
            match kind {
                OpKind::MemorySegSI | OpKind::MemorySegESI | OpKind::MemorySegRSI => take_back(source, step),
                OpKind::MemoryESDI | OpKind::MemoryESEDI | OpKind::MemoryESRDI => take_back(destination, step),
                _ => {}
            }
        }
        if repeats(instruction) {
            take_back(counter, -1);
        }
    }
    before
}

/// Each way to read the end of `bytes`, which lie just before `ip`, as one instruction that goes on there or is a call.
pub(crate) fn ending_at(bytes: &[u8], ip: u64, cpu: &Cpu) -> impl Iterator<Item = Instruction> {
    (1..=bytes.len().min(MAX_INSTRUCTION)).filter_map(move |length| {
        let found = decode(&bytes[bytes.len() - length..], ip.wrapping_sub(length as u64), cpu.bitness());
        let is_whole = found.len() == length && !found.is_invalid();
        let goes_on = matches!(found.flow_control(), FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall);
        (is_whole && goes_on).then_some(found)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86::{Bitness, Segment, efer};

    fn cpu(registers: &[(Register, u64)]) -> Cpu {
        let mut cpu = Cpu { efer: efer::LMA, ..Cpu::default() };
        cpu.set_segment(Register::CS, Segment { attributes: 0x209b, ..Segment::default() });
        registers.iter().for_each(|(register, value)| cpu.set(*register, *value));
        cpu
    }

    #[test]
    fn operands_are_where_the_manual_puts_them() {
        use Register::*;
        let before = cpu(&[(RDI, 0x1000), (RSI, 0x2000), (RSP, 0x3000), (RCX, 5), (RAX, -65i64 as u64)]);
        let after = cpu(&[(RCX, 2)]);
        type Row<'a> = (&'a [u8], bool, &'a [(u64, u64, bool)]);
        let table: [Row<'_>; _] = [
            (&[0x48, 0x01, 0x47, 0x01], false, &[(0x1001, 8, true)]), // add [rdi+1], rax
            (&[0xff, 0x36], false, &[(0x2000, 8, false), (0x2ff8, 8, true)]), // push [rsi]
            (&[0xf3, 0xa5], false, &[(0x1000, 12, true), (0x2000, 12, false)]), // rep movsd
            (&[0xf3, 0xab], true, &[(0xff8, 12, true)]),              // std; rep stosd
            (&[0x48, 0x0f, 0xab, 0x07], false, &[(0xff0, 8, true)]),  // bts [rdi], rax
            (&[0x0f, 0x11, 0x07], false, &[(0x1000, 16, true)]),      // movups [rdi], xmm0
            (&[0x48, 0x8d, 0x07], false, &[]),                        // lea rax, [rdi]
            (&[0x66, 0x0f, 0xf7, 0xc1], false, &[]),                  // maskmovdqu xmm0, xmm1
        ];
        for (bytes, is_backwards, expected) in table {
            let before = Cpu { rflags: if is_backwards { flags::DF } else { 0 }, ..before.clone() };
            let found = made(&decode(bytes, 0, Bitness::Bits64), &before, Some(&after));
            assert_eq!(Vec::from_iter(found.iter().map(|it| (it.start.0, it.size, it.is_write))), expected);
        }
    }
}
