//! The exception that the instruction at rip raises, where the registers and the tables show one.

use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register, UsedMemory,
};

use super::checks::{self, Access, Check, Exception, Source, require};
use crate::x86::tables::{BREAKPOINT, DIVIDE_ERROR, GENERAL_PROTECTION, INVALID_OPCODE, STACK_FAULT};
use crate::x86::{self, Bitness, Cpu, MAX_INSTRUCTION, Memory, cr0, cr4, efer, paging};

/// `None` does not mean that it raises nothing.
pub(super) fn raised(cpu: &Cpu, memory: &impl Memory) -> Option<Exception> {
    run(cpu, memory).err()
}

/// Whether it is of a kind that raises nothing but what [`raised`] finds.
pub(super) fn is_harmless(cpu: &Cpu, memory: &impl Memory) -> bool {
    let (instruction, _) = x86::fetch(cpu, memory);
    let is_indirect = instruction.is_jmp_near_indirect() || instruction.is_call_near_indirect();
    x86::is_emulated(&instruction, cpu.bitness()) && !is_indirect && instruction.mnemonic() != Mnemonic::Ret
}

/// Whether the first byte at rip can be fetched.
pub(crate) fn can_fetch(cpu: &Cpu, memory: &impl Memory) -> bool {
    paging::walk(cpu, memory, cpu.pc()).is_ok_and(|mapping| mapping.allows_fetch(cpu, cpu.ring()))
}

/// The registers after the instruction at rip, if that changes the paging so that the next one cannot be fetched.
pub(crate) fn stranded(cpu: &Cpu, memory: &impl Memory) -> Option<Cpu> {
    let (instruction, _) = x86::fetch(cpu, memory);
    if !matches!(instruction.code(), Code::Mov_cr_r32 | Code::Mov_cr_r64) || raised(cpu, memory).is_some() {
        return None;
    }
    let (mut after, value) = (Cpu { rip: instruction.next_ip(), ..cpu.clone() }, cpu.get(instruction.op1_register()));
    match instruction.op0_register() {
        Register::CR0 => after.cr0 = value,
        Register::CR3 => after.cr3 = value,
        Register::CR4 => after.cr4 = value,
        _ => return None,
    }
    if after.cr0 & cr0::PG != 0 && after.efer & efer::LME != 0 {
        after.efer |= efer::LMA;
    }
    // Without these the instruction itself faults.
    let is_valid = after.is_protected() && (!after.is_long_mode() || after.cr4 & cr4::PAE != 0);
    (is_valid && !can_fetch(&after, memory)).then_some(after)
}

/// Makes the checks in the CPU's order.
fn run(cpu: &Cpu, memory: &impl Memory) -> Check {
    use Mnemonic as M;
    let Some(instruction) = &fetch(cpu, memory)? else { return Ok(()) };
    let (mnemonic, text) = (instruction.mnemonic(), x86::disassemble(instruction));
    require(!instruction.is_invalid(), INVALID_OPCODE, "the bytes there are no instruction")?;
    require(!matches!(mnemonic, M::Ud0 | M::Ud1 | M::Ud2), INVALID_OPCODE, format!("the instruction is `{text}`"))?;
    let is_sse = instruction.encoding() == EncodingKind::Legacy
        && (0..instruction.op_count()).any(|index| instruction.op_register(index).is_xmm());
    let has_sse = cpu.cr4 & cr4::OSFXSR != 0;
    require(!is_sse || has_sse, INVALID_OPCODE, format!("`{text}` needs SSE, and CR4.OSFXSR is clear"))?;
    let depends_on_iopl = instruction.is_string_instruction() || matches!(mnemonic, M::In | M::Out | M::Cli | M::Sti);
    let is_allowed = cpu.ring() == 0 || !instruction.is_privileged() || depends_on_iopl;
    require(is_allowed, GENERAL_PROTECTION, format!("`{text}` is not allowed in ring {}", cpu.ring()))?;
    if matches!(mnemonic, M::Int | M::Int3) {
        let vector = if mnemonic == M::Int { instruction.immediate8() } else { BREAKPOINT };
        return Err(Exception { vector, source: Source::Software, why: format!("the instruction is `{text}`") });
    }
    let mut factory = InstructionInfoFactory::new();
    factory.info(instruction).used_memory().iter().try_for_each(|used| access(cpu, memory, instruction, used))?;
    let divides_by_zero = matches!(mnemonic, M::Div | M::Idiv) && operand(cpu, memory, instruction, 0) == Some(0);
    require(!divides_by_zero, DIVIDE_ERROR, format!("`{text}` divides by zero"))?;
    if cpu.is_protected() { load_segment(cpu, memory, instruction) } else { Ok(()) }
}

/// `None` if it lies outside RAM.
fn fetch(cpu: &Cpu, memory: &impl Memory) -> Check<Option<Instruction>> {
    let mut bytes = [0; MAX_INSTRUCTION];
    let readable = paging::read_some(cpu, memory, cpu.pc(), &mut bytes);
    let mut decoder = Decoder::with_ip(cpu.bitness() as u32, &bytes[..readable], cpu.rip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    let is_cut = decoder.last_error() == DecoderError::NoMoreBytes;
    let length = if is_cut { readable + 1 } else { instruction.len() };
    let is_within = cpu.bitness() == Bitness::Bits64 || cpu.segment(Register::CS).contains(cpu.rip, length);
    require(is_within, GENERAL_PROTECTION, "the instruction lies past the limit of cs")?;
    checks::pages(cpu, memory, "executing", (cpu.pc(), length), Access::Fetch, cpu.ring())?;
    Ok((!is_cut).then_some(instruction))
}

fn access(cpu: &Cpu, memory: &impl Memory, instruction: &Instruction, used: &UsedMemory) -> Check {
    let repeats = instruction.is_string_instruction() && cpu.get(Register::RCX) & cpu.bitness().mask() != 0;
    let (what, access) = match (used.access(), repeats) {
        (OpAccess::Read, _) | (OpAccess::CondRead, true) => ("reading", Access::Read),
        (OpAccess::Write | OpAccess::ReadWrite, _) | (OpAccess::CondWrite, true) => ("writing", Access::Write),
        _ => return Ok(()),
    };
    let Some(offset) = used.virtual_address(0, |register, _, _| cpu.offset_part(register)) else { return Ok(()) };
    let size = if repeats { instruction.memory_size() } else { used.memory_size() }.size();
    let (register, is_stack) = (used.segment(), used.segment() == Register::SS);
    if cpu.bitness() != Bitness::Bits64 {
        let segment = cpu.segment(register);
        let is_allowed = match cpu.is_protected() {
            true => segment.allows(offset, size, access == Access::Write),
            false => segment.contains(offset, size),
        };
        let why = format!("{what} offset {offset:#x}, which the segment of selector {:#x} forbids", segment.selector);
        require(is_allowed, if is_stack { STACK_FAULT } else { GENERAL_PROTECTION }, why)?;
    }
    let checked = checks::pages(cpu, memory, what, (cpu.linear(register, offset), size), access, cpu.ring());
    checked.map_err(|exception| if is_stack { checks::on_stack(exception) } else { exception })
}

/// The value of a register or of memory.
fn operand(cpu: &Cpu, memory: &impl Memory, instruction: &Instruction, index: u32) -> Option<u64> {
    if instruction.op_kind(index) == OpKind::Register {
        return Some(cpu.get(instruction.op_register(index)));
    }
    let addr = instruction.virtual_address(index, 0, |register, _, _| cpu.address_part(register))?;
    paging::read_int(cpu, memory, cpu.wrap(addr), instruction.memory_size().size())
}

/// The checks on the selector of a `mov`, or of a far jump or return.
fn load_segment(cpu: &Cpu, memory: &impl Memory, instruction: &Instruction) -> Check {
    let popped = |word: u64| paging::read_int(cpu, memory, cpu.stack_top() + word, 2);
    let (register, selector) = match instruction.code() {
        Code::Jmp_ptr1616 | Code::Jmp_ptr1632 => (Register::CS, Some(instruction.far_branch_selector().into())),
        Code::Retfd | Code::Iretd => (Register::CS, popped(4)),
        Code::Retfq | Code::Iretq => (Register::CS, popped(8)),
        Code::Mov_Sreg_rm16 | Code::Mov_Sreg_r32m16 | Code::Mov_Sreg_r64m16 => {
            (instruction.op0_register(), operand(cpu, memory, instruction, 1))
        }
        _ => return Ok(()),
    };
    let may_be_null = register != Register::CS && (register != Register::SS || cpu.bitness() == Bitness::Bits64);
    let Some(selector) = selector.map(|it| it as u16).filter(|it| *it > 3 || !may_be_null) else { return Ok(()) };
    let segment = checks::descriptor(cpu, memory, selector, GENERAL_PROTECTION)?;
    let leads_through_gate = instruction.is_jmp_far() && matches!(segment.attributes & 0x1f, 1 | 4 | 5 | 9 | 12);
    let (kind, is_fit) = match register {
        Register::CS => ("code", segment.is_code() || leads_through_gate),
        Register::SS => ("stack", segment.is_writable() && segment.ring() == cpu.ring()),
        _ => ("readable", segment.is_readable()),
    };
    checks::usable(segment, kind, is_fit, GENERAL_PROTECTION).map(drop)
}
