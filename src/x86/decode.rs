//! Decoding and printing instructions.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Formatter, Instruction, IntelFormatter, OpAccess};

use super::{Bitness, Cpu, Memory, paging};
use crate::addr::VirtAddr;

/// The longest instruction, in bytes.
pub(crate) const MAX_INSTRUCTION: usize = 15;

/// The instruction that `bytes` start with; `is_invalid` if they hold none.
pub(crate) fn decode(bytes: &[u8], ip: u64, bitness: Bitness) -> Instruction {
    Decoder::with_ip(bitness as u32, bytes, ip, DecoderOptions::NONE).decode()
}

/// Every instruction in `bytes`, one after the other.
pub(crate) fn sweep(bytes: &[u8], start: VirtAddr, bitness: Bitness) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(bitness as u32, bytes, start.0, DecoderOptions::NONE).into_iter()
}

/// The instruction that `cpu` runs next, and its bytes.
pub(crate) fn fetch(cpu: &Cpu, memory: &impl Memory) -> (Instruction, [u8; MAX_INSTRUCTION]) {
    let mut bytes = [0; MAX_INSTRUCTION];
    let readable = paging::read_some(cpu, memory, cpu.pc(), &mut bytes);
    (decode(&bytes[..readable], cpu.rip, cpu.bitness()), bytes)
}

/// Whether execution cannot go on with the instruction after this one.
pub(crate) fn never_falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
}

/// The constant that is the last operand of `instruction`, if it is one.
pub(crate) fn last_immediate(instruction: &Instruction) -> Option<u64> {
    instruction.try_immediate(instruction.op_count().checked_sub(1)?).ok()
}

/// Whether an operand may be changed by this `access`.
pub(crate) fn may_write(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// Intel syntax, in lower case.
pub(crate) fn disassemble(instruction: &Instruction) -> String {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    let mut text = String::new();
    formatter.format(instruction, &mut text);
    text
}
