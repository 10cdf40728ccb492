//! Carries out common instructions without the CPU, in 32-bit and 64-bit code. In 16-bit code it knows little but jumps.
//!
//! The emulator either gives the CPU's exact result or declines, having changed nothing. It declines whatever would fault,
//! mark a page-table entry, reach a device or need a bus lock; the CPU then runs the instruction and does those itself.

mod alu;
mod operands;
#[cfg(all(test, target_arch = "x86_64", target_os = "linux"))]
mod tests;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};

pub(crate) use self::alu::holds;
use self::alu::{Binary, Width};
use self::operands::Operands;
use super::{Bitness, Cpu, Memory, cr4, flags, paging};

/// How an emulated instruction ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Emulated {
    Completed,
    /// It was `hlt`: the vCPU now waits for an interrupt.
    Halted,
}

/// What an instruction does, for the forms that the emulator knows.
#[derive(Clone, Copy)]
enum Operation {
    Nothing,
    Move,
    MoveSigned,
    /// One `movs`, as in the copy loop of a boot loader that was built for size.
    MoveString,
    LoadAddress,
    Exchange,
    SwapBytes,
    /// Sign-extends the first register into the second, or fills the second with its sign.
    Widen(Register, Register),
    Compute(Binary),
    Compare(Binary),
    Step(Binary),
    Negate,
    Not,
    MoveIf,
    SetIf,
    Push,
    Pop,
    Leave,
    Jump,
    Call,
    Return,
    Halt,
    DisableInterrupts,
    EnableInterrupts,
}

fn classify(instruction: &Instruction, bitness: Bitness) -> Option<Operation> {
    use Mnemonic as M;
    let has_plain_operands = (0..instruction.op_count()).all(|index| match instruction.op_kind(index) {
        OpKind::Register => instruction.op_register(index).is_gpr(),
        _ => true,
    });
    let is_relative_jump = instruction.is_jmp_short_or_near() || instruction.is_jcc_short_or_near();
    let has_condition = instruction.condition_code() != iced_x86::ConditionCode::None;
    let is_straight = instruction.flow_control() == FlowControl::Next;
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    let moves_a_word = instruction.stack_pointer_increment().unsigned_abs() as usize == bitness.word();
    if instruction.has_lock_prefix() || !has_plain_operands || may_be_narrow_branch(instruction, bitness) {
        return None;
    }
    Some(match instruction.mnemonic() {
        // With a REX prefix, some CPUs take it for `xchg r8, rax`.
        M::Pause if instruction.len() > 2 => return None,
        M::Nop | M::Pause | M::Endbr64 | M::Endbr32 => Operation::Nothing,
        M::Hlt => Operation::Halt,
        M::Cli => Operation::DisableInterrupts,
        M::Sti => Operation::EnableInterrupts,
        _ if is_relative_jump => Operation::Jump,
        _ if bitness == Bitness::Bits16 => return None,
        M::Mov | M::Movzx => Operation::Move,
        M::Movsx => Operation::MoveSigned,
        M::Movsxd if instruction.op0_register().is_gpr64() => Operation::MoveSigned,
        M::Lea => Operation::LoadAddress,
        M::Xchg if instruction.op0_kind() == OpKind::Register => Operation::Exchange,
        M::Bswap if !instruction.op0_register().is_gpr16() => Operation::SwapBytes,
        M::Cwde => Operation::Widen(Register::AX, Register::EAX),
        M::Cdqe => Operation::Widen(Register::EAX, Register::RAX),
        M::Cdq => Operation::Widen(Register::EAX, Register::EDX),
        M::Cqo => Operation::Widen(Register::RAX, Register::RDX),
        M::Add => Operation::Compute(Binary::Add),
        M::Adc => Operation::Compute(Binary::AddWithCarry),
        M::Sub => Operation::Compute(Binary::Subtract),
        M::Sbb => Operation::Compute(Binary::SubtractWithBorrow),
        M::And => Operation::Compute(Binary::And),
        M::Or => Operation::Compute(Binary::Or),
        M::Xor => Operation::Compute(Binary::Xor),
        M::Shl => Operation::Compute(Binary::ShiftLeft),
        M::Shr => Operation::Compute(Binary::ShiftRight),
        M::Sar => Operation::Compute(Binary::ShiftRightSigned),
        M::Imul if instruction.op_count() > 1 => Operation::Compute(Binary::Multiply),
        M::Cmp => Operation::Compare(Binary::Subtract),
        M::Test => Operation::Compare(Binary::And),
        M::Inc => Operation::Step(Binary::Add),
        M::Dec => Operation::Step(Binary::Subtract),
        M::Neg => Operation::Negate,
        M::Not => Operation::Not,
        M::Push if moves_a_word => Operation::Push,
        M::Pop if moves_a_word && instruction.op0_kind() == OpKind::Register => Operation::Pop,
        _ if has_condition && is_straight && instruction.op_count() == 2 => Operation::MoveIf,
        _ if has_condition && is_straight && instruction.op_count() == 1 => Operation::SetIf,
        _ => match instruction.code() {
            Code::Movsb_m8_m8 | Code::Movsw_m16_m16 | Code::Movsd_m32_m32 | Code::Movsq_m64_m64 if !repeats => {
                Operation::MoveString
            }
            Code::Leaved | Code::Leaveq => Operation::Leave,
            Code::Jmp_rm32 | Code::Jmp_rm64 => Operation::Jump,
            Code::Call_rel32_32 | Code::Call_rm32 | Code::Call_rel32_64 | Code::Call_rm64 => Operation::Call,
            Code::Retnd | Code::Retnd_imm16 | Code::Retnq | Code::Retnq_imm16 => Operation::Return,
            _ => return None,
        },
    })
}

/// Vendors disagree on what an operand-size prefix does to a 64-bit branch. iced-x86 drops it, but the length shows it.
fn may_be_narrow_branch(instruction: &Instruction, bitness: Bitness) -> bool {
    let plain = match instruction.code() {
        _ if bitness == Bitness::Bits16 => return false,
        _ if bitness == Bitness::Bits32 => return instruction.op0_kind() == OpKind::NearBranch16,
        _ if instruction.is_jcc_short() || instruction.is_jmp_short() => 2,
        _ if instruction.is_jcc_near() => 6,
        Code::Jmp_rel32_64 | Code::Call_rel32_64 => 5,
        Code::Retnq => 1,
        Code::Retnq_imm16 => 3,
        Code::Jmp_rm64 | Code::Call_rm64 => {
            let (base, index) = (instruction.memory_base(), instruction.memory_index());
            let has_rex = [instruction.op0_register(), base, index].iter().any(|register| register.number() >= 8);
            let has_sib = instruction.op0_kind() == OpKind::Memory
                && (index != Register::None || matches!(base, Register::None | Register::RSP | Register::R12));
            2 + usize::from(has_rex) + usize::from(has_sib) + instruction.memory_displ_size().min(4) as usize
        }
        _ => return false,
    };
    let harmless = [instruction.has_segment_prefix(), instruction.has_rep_prefix(), instruction.has_repne_prefix()];
    instruction.len() > plain + harmless.into_iter().filter(|is_there| *is_there).count()
}

/// Whether [`emulate`] knows this form of instruction.
pub(crate) fn is_emulated(instruction: &Instruction, bitness: Bitness) -> bool {
    classify(instruction, bitness).is_some()
}

/// Runs `instruction` on `cpu`, or returns `None` with `cpu` and memory untouched.
pub(crate) fn emulate(instruction: &Instruction, cpu: &mut Cpu, memory: &impl Memory) -> Option<Emulated> {
    let checks_alignment = cpu.flag(flags::AC) && cpu.ring() == 3;
    if cpu.flag(flags::TF | flags::VM) || checks_alignment || cpu.cr4 & cr4::CET != 0 {
        return None;
    }
    let operation = classify(instruction, cpu.bitness())?;
    if cpu.bitness() != Bitness::Bits64 && !cpu.segment(Register::CS).contains(cpu.rip, instruction.len()) {
        return None;
    }
    let (first, last) = (cpu.pc(), cpu.pc() + (instruction.len() as u64 - 1));
    if first.page() != last.page() {
        let (first, last) = (paging::walk(cpu, memory, first).ok()?, paging::walk(cpu, memory, last).ok()?);
        last.fetches_like(&first).then_some(())?;
    }
    let mut after = cpu.clone();
    after.rip = instruction.next_ip() & cpu.bitness().mask();
    after.rflags &= !flags::RF;
    after.interrupt_shadow = false;
    execute(operation, &mut Operands { instruction, cpu: &mut after, memory })?;
    *cpu = after;
    Some(if matches!(operation, Operation::Halt) { Emulated::Halted } else { Emulated::Completed })
}

/// A store is always the last thing that can fail, so that declining leaves memory as it was.
fn execute<M: Memory>(operation: Operation, on: &mut Operands<'_, M>) -> Option<()> {
    let instruction = on.instruction;
    let holds = alu::holds(instruction.condition_code(), on.cpu.rflags);
    match operation {
        Operation::Nothing => {}
        Operation::Move => on.write(0, on.read(1)?)?,
        Operation::MoveSigned => on.write(0, on.width(1).sign_extend(on.read(1)?) as u64)?,
        Operation::MoveString => on.move_string()?,
        Operation::LoadAddress => on.write(0, on.offset(1)?)?,
        Operation::Exchange => {
            let (first, second) = (on.read(0)?, on.read(1)?);
            on.write(0, second)?;
            on.write(1, first)?;
        }
        Operation::SwapBytes => on.write(0, on.read(0)?.swap_bytes() >> (64 - on.width(0).bits()))?,
        Operation::Widen(from, to) => {
            let value = Width(from.size()).sign_extend(on.cpu.get(from));
            on.cpu.set(to, if from.size() == to.size() { value >> 63 } else { value } as u64);
        }
        Operation::Compute(binary) | Operation::Compare(binary) => {
            let last = instruction.op_count() - 1;
            let result = binary.apply(on.width(0), on.read(last - 1)?, on.read(last)?, &mut on.cpu.rflags)?;
            if matches!(operation, Operation::Compute(_)) {
                on.write(0, result)?;
            }
        }
        Operation::Step(binary) => {
            let carry = on.cpu.rflags & flags::CF;
            let result = binary.apply(on.width(0), on.read(0)?, 1, &mut on.cpu.rflags)?;
            on.cpu.rflags = on.cpu.rflags & !flags::CF | carry;
            on.write(0, result)?;
        }
        Operation::Negate => {
            let result = Binary::Subtract.apply(on.width(0), 0, on.read(0)?, &mut on.cpu.rflags)?;
            on.write(0, result)?;
        }
        Operation::Not => on.write(0, !on.read(0)?)?,
        Operation::MoveIf => {
            // The source is read and the destination written whether or not the condition holds.
            let (old, new) = (on.read(0)?, on.read(1)?);
            on.write(0, if holds { new } else { old })?;
        }
        Operation::SetIf => on.write(0, holds.into())?,
        Operation::Push => on.push(on.read(0)?)?,
        Operation::Pop => {
            let value = on.pop()?;
            on.write(0, value)?;
        }
        Operation::Leave => {
            on.cpu.set(on.cpu.stack_pointer(), on.cpu.get(Register::RBP));
            let frame = on.pop()?;
            on.cpu.set(Register::RBP, frame);
        }
        Operation::Jump if holds => on.jump(on.read(0)?)?,
        Operation::Jump => {}
        Operation::Call => {
            on.jump(on.read(0)?)?;
            on.push(instruction.next_ip())?;
        }
        Operation::Return => {
            let target = on.pop()?;
            on.release(instruction.stack_pointer_increment() as u64 - on.cpu.bitness().word() as u64);
            on.jump(target)?;
        }
        Operation::Halt | Operation::DisableInterrupts | Operation::EnableInterrupts if on.cpu.ring() != 0 => {
            return None;
        }
        Operation::Halt => {}
        Operation::DisableInterrupts => on.cpu.rflags &= !flags::IF,
        Operation::EnableInterrupts => {
            on.cpu.interrupt_shadow = !on.cpu.flag(flags::IF);
            on.cpu.rflags |= flags::IF;
        }
    }
    Some(())
}
