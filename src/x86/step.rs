//! What it takes to let the CPU run exactly one instruction: where it can lead, what it touches, and a copy that runs elsewhere.

use iced_x86::{
    Code, CpuidFeature, Encoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::msr::{CSTAR, LSTAR, STAR, SYSENTER_EIP};
use super::{Bitness, Cpu, Memory, may_write, paging, tables};
use crate::addr::VirtAddr;

/// Every address at which execution may go on once `instruction` completes.
pub(crate) fn successors(
    instruction: &Instruction,
    cpu: &Cpu,
    memory: &impl Memory,
    read_msr: impl Fn(u32) -> Option<u64>,
) -> Vec<VirtAddr> {
    let falls_through = match instruction.flow_control() {
        FlowControl::Next | FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend => !instruction.is_invalid(),
        _ => matches!(instruction.mnemonic(), Mnemonic::Into | Mnemonic::Vmcall | Mnemonic::Vmmcall),
    };
    let next = falls_through.then(|| cpu.code_address(instruction.next_ip() & cpu.bitness().mask()));
    next.into_iter().chain(target(instruction, cpu, memory, read_msr)).collect()
}

fn target(
    instruction: &Instruction,
    cpu: &Cpu,
    memory: &impl Memory,
    read_msr: impl Fn(u32) -> Option<u64>,
) -> Option<VirtAddr> {
    let near = |addr, size| Some(cpu.code_address(paging::read_int(cpu, memory, addr, size)?));
    let far = |addr: VirtAddr, size: usize| {
        let selector = paging::read_int(cpu, memory, addr + size as u64, 2)? as u16;
        tables::far_address(cpu, memory, selector, paging::read_int(cpu, memory, addr, size)?)
    };
    let operand = || Some(cpu.wrap(instruction.virtual_address(0, 0, |register, _, _| cpu.address_part(register))?));
    let direct_far = |ip: u32| tables::far_address(cpu, memory, instruction.far_branch_selector(), ip.into());
    let operand_size = instruction.memory_size().size();
    let popped = || {
        let arguments = if instruction.op_count() == 1 { instruction.immediate16().into() } else { 0 };
        instruction.stack_pointer_increment() as usize - arguments
    };
    let is_branch = instruction.flow_control() != FlowControl::Next;
    match instruction.mnemonic() {
        Mnemonic::Ret => near(cpu.stack_top(), popped()),
        Mnemonic::Retf => far(cpu.stack_top(), popped() / 2),
        Mnemonic::Iret => far(cpu.stack_top(), 2),
        Mnemonic::Iretd => far(cpu.stack_top(), 4),
        Mnemonic::Iretq => far(cpu.stack_top(), 8),
        Mnemonic::Int => tables::handler(cpu, memory, instruction.immediate8()),
        Mnemonic::Int1 => tables::handler(cpu, memory, tables::DEBUG),
        Mnemonic::Int3 => tables::handler(cpu, memory, tables::BREAKPOINT),
        Mnemonic::Into => tables::handler(cpu, memory, tables::OVERFLOW),
        Mnemonic::Syscall if cpu.bitness() == Bitness::Bits64 => read_msr(LSTAR).map(VirtAddr),
        Mnemonic::Syscall if cpu.is_long_mode() => read_msr(CSTAR).map(VirtAddr),
        Mnemonic::Syscall => read_msr(STAR).map(|star| VirtAddr(star & 0xffff_ffff)),
        Mnemonic::Sysenter => read_msr(SYSENTER_EIP).map(VirtAddr),
        Mnemonic::Sysret => Some(VirtAddr(cpu.get(Register::ECX))),
        Mnemonic::Sysretq => Some(VirtAddr(cpu.get(Register::RCX))),
        Mnemonic::Sysexit => Some(VirtAddr(cpu.get(Register::EDX))),
        Mnemonic::Sysexitq => Some(VirtAddr(cpu.get(Register::RDX))),
        _ if !is_branch || instruction.op_count() == 0 => None,
        _ if instruction.is_jmp_far_indirect() || instruction.is_call_far_indirect() => {
            far(operand()?, operand_size - 2)
        }
        _ => match instruction.op0_kind() {
            OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64 => {
                Some(cpu.code_address(instruction.near_branch_target()))
            }
            OpKind::FarBranch16 => direct_far(instruction.far_branch16().into()),
            OpKind::FarBranch32 => direct_far(instruction.far_branch32()),
            _ if !instruction.is_jmp_near_indirect() && !instruction.is_call_near_indirect() => None,
            OpKind::Register => Some(cpu.code_address(cpu.get(instruction.op0_register()))),
            _ => near(operand()?, operand_size),
        },
    }
}

/// The first and last byte of each piece of memory that `instruction` accesses next.
pub(crate) fn accessed(instruction: &Instruction, cpu: &Cpu) -> Vec<VirtAddr> {
    operand_ends(instruction, cpu, |_| true)
}

/// The same for those that it may write.
pub(crate) fn written(instruction: &Instruction, cpu: &Cpu) -> Vec<VirtAddr> {
    operand_ends(instruction, cpu, may_write)
}

fn operand_ends(instruction: &Instruction, cpu: &Cpu, is_wanted: impl Fn(OpAccess) -> bool) -> Vec<VirtAddr> {
    let mut factory = InstructionInfoFactory::new();
    let operands = factory.info(instruction).used_memory().iter().filter(|operand| is_wanted(operand.access()));
    let ends = operands.filter_map(|operand| {
        let first = cpu.wrap(operand.virtual_address(0, |register, _, _| cpu.address_part(register))?);
        let size = operand.memory_size().size().max(instruction.memory_size().size());
        Some([first, first + size.saturating_sub(1) as u64])
    });
    ends.flatten().collect()
}

/// Whether `instruction` starts an interrupt shadow: interrupts wait for one more instruction.
pub(crate) fn casts_shadow(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Pop) && instruction.op0_register() == Register::SS
}

/// Whether `instruction` may load a descriptor, and so mark that as accessed or busy.
pub(crate) fn loads_descriptor(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_far = instruction.is_jmp_far()
        || instruction.is_call_far()
        || instruction.is_jmp_far_indirect()
        || instruction.is_call_far_indirect();
    match instruction.mnemonic() {
        Mov | Pop => instruction.op0_register().is_segment_register(),
        Retf | Iret | Iretd | Iretq | Ltr | Lds | Les | Lfs | Lgs | Lss => true,
        _ => is_far,
    }
}

/// Whether an instruction that is no branch could behave differently, or be seen to, if it ran at another address.
pub(crate) fn is_tied_to_its_address(instruction: &Instruction) -> bool {
    // The x87 unit remembers the address of its last instruction.
    let is_x87 = instruction
        .cpuid_features()
        .iter()
        .any(|feature| matches!(feature, CpuidFeature::FPU | CpuidFeature::FPU287 | CpuidFeature::FPU387));
    let changes_the_machine = instruction.is_privileged() || matches!(instruction.code(), Code::Popfq | Code::Popfw);
    is_x87 || changes_the_machine || casts_shadow(instruction)
}

/// A copy of the 64-bit `instruction` that does the same at any address, if there is one.
pub(crate) fn movable_copy(instruction: &Instruction, bytes: &[u8]) -> Option<Vec<u8>> {
    if instruction.flow_control() != FlowControl::Next || is_tied_to_its_address(instruction) {
        return None;
    } else if !instruction.is_ip_rel_memory_operand() {
        return Some(bytes[..instruction.len()].to_vec());
    }
    let mut absolute = *instruction;
    i32::try_from(instruction.ip_rel_memory_address() as i64).ok()?;
    absolute.set_memory_base(Register::None);
    absolute.set_memory_displ_size(8);
    let mut encoder = Encoder::new(64);
    encoder.encode(&absolute, 0).ok()?;
    Some(encoder.take_buffer())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86::decode;

    #[test]
    fn a_copy_addresses_rip_relative_memory_absolutely() {
        // lock inc dword [rip+0x100], and as gas assembles lock inc dword [0x401107]
        let relative = [0xf0, 0xff, 0x05, 0x00, 0x01, 0x00, 0x00];
        let absolute = [0xf0, 0xff, 0x04, 0x25, 0x07, 0x11, 0x40, 0x00];
        assert_eq!(movable_copy(&decode(&relative, 0x40_1000, Bitness::Bits64), &relative).unwrap(), absolute);
        assert_eq!(movable_copy(&decode(&relative, 0x1_0000_0000, Bitness::Bits64), &relative), None);
    }
}
