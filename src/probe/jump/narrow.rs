//! Stubs are written once, in 64-bit instructions. For a 32-bit kernel each becomes the one that does the same to the low halves.

use iced_x86::{Code, Instruction, OpKind, Register};

/// One that has no such twin stays as it is, and then fails to encode.
pub(super) fn narrow(mut instruction: Instruction) -> Instruction {
    let low_half = |register: Register| if register.is_gpr64() { register.full_register32() } else { register };
    instruction.set_code(twin(instruction.code()));
    for index in 0..instruction.op_count() {
        match instruction.op_kind(index) {
            OpKind::Register => instruction.set_op_register(index, low_half(instruction.op_register(index))),
            OpKind::Immediate64 | OpKind::Immediate32to64 => {
                let bits = instruction.immediate(index) as u32;
                instruction.set_op_kind(index, OpKind::Immediate32);
                instruction.set_immediate32(bits);
            }
            OpKind::NearBranch64 => instruction.set_op_kind(index, OpKind::NearBranch32),
            OpKind::Memory => {
                instruction.set_memory_base(low_half(instruction.memory_base()));
                instruction.set_memory_displacement32(instruction.memory_displacement32());
                // In an interrupt's handler, ds may still be that of the interrupted program.
                instruction.set_segment_prefix(Register::SS);
            }
            _ => {}
        }
    }
    instruction
}

fn twin(code: Code) -> Code {
    use Code::*;
    match code {
        Mov_r64_rm64 => Mov_r32_rm32,
        Mov_rm64_r64 => Mov_rm32_r32,
        Mov_r64_imm64 => Mov_r32_imm32,
        Mov_rm64_imm32 => Mov_rm32_imm32,
        Mov_r64_cr => Mov_r32_cr,
        Lea_r64_m => Lea_r32_m,
        Add_r64_rm64 => Add_r32_rm32,
        Add_rm64_imm32 => Add_rm32_imm32,
        Sub_r64_rm64 => Sub_r32_rm32,
        Imul_r64_rm64 => Imul_r32_rm32,
        And_r64_rm64 => And_r32_rm32,
        Or_r64_rm64 => Or_r32_rm32,
        Xor_r64_rm64 => Xor_r32_rm32,
        Not_rm64 => Not_rm32,
        Inc_rm64 => Inc_rm32,
        Shl_rm64_imm8 => Shl_rm32_imm8,
        Shr_rm64_imm8 => Shr_rm32_imm8,
        Sar_rm64_imm8 => Sar_rm32_imm8,
        Cmp_r64_rm64 => Cmp_r32_rm32,
        Cmp_rm64_imm32 => Cmp_rm32_imm32,
        Test_rm64_r64 => Test_rm32_r32,
        Push_r64 => Push_r32,
        Pop_r64 => Pop_r32,
        Pushq_imm32 => Pushd_imm32,
        Pushfq => Pushfd,
        Popfq => Popfd,
        Rdpid_r64 => Rdpid_r32,
        Jmp_rel32_64 => Jmp_rel32_32,
        Je_rel32_64 => Je_rel32_32,
        Jne_rel32_64 => Jne_rel32_32,
        Jb_rel32_64 => Jb_rel32_32,
        Jbe_rel32_64 => Jbe_rel32_32,
        Ja_rel32_64 => Ja_rel32_32,
        Jae_rel32_64 => Jae_rel32_32,
        other => other,
    }
}
