//! How a stub borrows rax, rcx, rdx, rbx and the flags, and finds its vCPU's log. While a frame is open, rbx points there.
//!
//! Nothing interrupts a guest on the VMM's IDT, so its registers go to the log's own head, which each vCPU sees at the same
//! address, and its stack is left alone. Any other guest may be interrupted before the first of them is saved, so they go on
//! its stack, below the red zone, and interrupts wait. That leaves NMIs, which find the log marked busy and take a trap. In
//! ring 3 interrupts cannot be made to wait, and all do that.

use iced_x86::Register::{self, AL, AX, EAX, EBX, ECX, RAX, RBX, RCX, RDX, RSP};
use iced_x86::{Code, MemoryOperand};

use super::assembler::{Assembler, Label, at, emit};
use super::region::{BUSY, INTERRUPT_FLAG, SAVED, StubRegion};
use crate::probe::plan::{Environment, Load};
use crate::vm::FIRST_VCPU_ID;
use crate::x86::{Bitness, flags};

const BORROWED: [Register; 4] = [RAX, RCX, RDX, RBX];
// In the log, three more words follow them.
const ARITHMETIC_FLAGS: u64 = SAVED + 32;
const ALL_FLAGS: u64 = SAVED + 40;
const STACK_POINTER: u64 = SAVED + 48;
const RED_ZONE: u64 = 128;

#[derive(Clone, Copy)]
pub(super) struct Frame<'a>(pub &'a StubRegion);

impl Frame<'_> {
    fn saves_to_log(self) -> bool {
        self.0.environment == Environment::VmmTables
    }

    fn red_zone(self) -> u64 {
        let is_linux = matches!(self.0.environment, Environment::Linux { .. });
        if is_linux || self.0.bitness != Bitness::Bits64 { 0 } else { RED_ZONE }
    }

    /// The word with this index on the stack: the borrowed registers, and then the flags.
    fn pushed(self, index: usize) -> MemoryOperand {
        at(RSP, (index * self.0.bitness.word()) as u64)
    }

    fn pushed_flags(self) -> MemoryOperand {
        self.pushed(BORROWED.len())
    }

    /// How far the guest's rsp lies above that of a frame on the stack.
    pub fn size(self) -> u64 {
        ((BORROWED.len() + 1) * self.0.bitness.word()) as u64 + self.red_zone()
    }

    /// Opens a frame and claims the log, or goes to `unusable` with the frame open.
    pub fn open(self, code: &mut Assembler, needs_flags: bool, unusable: Label) {
        self.save(code, needs_flags);
        let is_in_ring3 = self.0.template.ring() == 3;
        match self.0.environment {
            Environment::VmmTables => return,
            Environment::Linux { .. } => {}
            // These guests may run the same code in both rings, and the stubs are made for one.
            Environment::OwnIdt | Environment::OwnTables(_) => {
                emit!(code, Mov_r32m16_Sreg, EAX, Register::CS);
                emit!(code, Test_AL_imm8, AL, 3);
                code.branch(if is_in_ring3 { Code::Je_rel32_64 } else { Code::Jne_rel32_64 }, unusable);
            }
        }
        if !is_in_ring3 {
            emit!(code, Cli);
        }
        self.find_log(code, Some(unusable));
        if is_in_ring3 {
            // An interrupt could come between a test and a store.
            emit!(code, Bts_rm32_imm8, at(RBX, BUSY), 0);
            code.branch(Code::Jb_rel32_64, unusable);
        } else {
            emit!(code, Cmp_rm8_imm8, at(RBX, BUSY), 0);
            code.branch(Code::Jne_rel32_64, unusable);
            emit!(code, Mov_rm32_imm32, at(RBX, BUSY), 1);
        }
    }

    /// Closes the frame for one instruction, but keeps the log, and keeps interrupts waiting.
    pub fn suspend(self, code: &mut Assembler) {
        if !self.saves_to_log() {
            emit!(code, Mov_r32_rm32, EAX, self.pushed_flags());
            emit!(code, And_EAX_imm32, EAX, flags::IF as u32);
            emit!(code, Mov_rm32_r32, at(RBX, INTERRUPT_FLAG), EAX);
            emit!(code, Xor_rm32_r32, self.pushed_flags(), EAX);
        }
        self.restore(code);
    }

    /// Opens the frame again after that instruction.
    pub fn resume(self, code: &mut Assembler, needs_flags: bool) {
        self.save(code, needs_flags);
        if !self.saves_to_log() {
            self.find_log(code, None);
            emit!(code, Mov_r32_rm32, EAX, at(RBX, INTERRUPT_FLAG));
            emit!(code, Or_rm32_r32, self.pushed_flags(), EAX);
        }
    }

    /// Gives up the claim on the log.
    pub fn release(self, code: &mut Assembler) {
        if !self.saves_to_log() {
            emit!(code, Mov_rm32_imm32, at(RBX, BUSY), 0);
        }
    }

    fn save(self, code: &mut Assembler, needs_flags: bool) {
        if !self.saves_to_log() {
            if self.red_zone() > 0 {
                emit!(code, Lea_r64_m, RSP, at(RSP, self.red_zone().wrapping_neg()));
            }
            emit!(code, Pushfq);
            return BORROWED.into_iter().rev().for_each(|register| emit!(code, Push_r64, register));
        }
        // Only rax can be stored to a far address with no other register's help.
        emit!(code, Mov_moffs64_RAX, MemoryOperand::with_displ(self.0.log.0 + SAVED, 8), RAX);
        emit!(code, Mov_r64_imm64, RAX, self.0.log.0);
        for register in [RCX, RDX, RBX] {
            emit!(code, Mov_rm64_r64, at(RAX, SAVED + 8 * register.number() as u64), register);
        }
        emit!(code, Mov_r64_rm64, RBX, RAX);
        // These two are many times quicker to undo than `pushf`.
        emit!(code, Lahf);
        emit!(code, Seto_rm8, AL);
        emit!(code, Mov_rm32_r32, at(RBX, ARITHMETIC_FLAGS), EAX);
        if needs_flags {
            emit!(code, Mov_rm64_r64, at(RBX, STACK_POINTER), RSP);
            emit!(code, Lea_r64_m, RSP, at(RBX, ALL_FLAGS + 8));
            emit!(code, Pushfq);
            emit!(code, Mov_r64_rm64, RSP, at(RBX, STACK_POINTER));
        }
    }

    /// Closes the frame.
    pub fn restore(self, code: &mut Assembler) {
        if self.saves_to_log() {
            emit!(code, Mov_r32_rm32, EAX, at(RBX, ARITHMETIC_FLAGS));
            set_arithmetic_flags(code);
            return BORROWED.into_iter().for_each(|register| emit!(code, Mov_r64_rm64, register, self.saved(register)));
        }
        // All this is quicker than `popf`.
        emit!(code, Movzx_r32_rm16, EAX, self.pushed_flags());
        if self.0.template.ring() == 0 {
            let stays_off = code.label();
            emit!(code, Test_EAX_imm32, EAX, flags::IF as u32);
            code.branch(Code::Je_rel32_64, stays_off);
            emit!(code, Sti);
            code.bind(stays_off);
        }
        emit!(code, Rol_rm16_imm8, AX, 8);
        emit!(code, And_AL_imm8, AL, (flags::OF >> 8) as u32);
        set_arithmetic_flags(code);
        BORROWED.into_iter().for_each(|register| emit!(code, Pop_r64, register));
        let rest = code.word() + self.red_zone();
        emit!(code, Lea_r64_m, RSP, at(RSP, rest));
    }

    /// Closes a frame that may be in any ring.
    pub fn abandon(self, code: &mut Assembler) {
        if self.saves_to_log() {
            return self.restore(code);
        }
        BORROWED.into_iter().for_each(|register| emit!(code, Pop_r64, register));
        emit!(code, Popfq);
        emit!(code, Lea_r64_m, RSP, at(RSP, self.red_zone()));
    }

    /// Goes to `unknown`, if that is given, once the guest has put a number of its own in TSC_AUX.
    fn find_log(self, code: &mut Assembler, unknown: Option<Label>) {
        match (self.0.environment, self.0.reads_vcpu_id) {
            (Environment::Linux { cpu_number, .. }, _) => {
                let number = MemoryOperand { segment_prefix: Register::GS, ..MemoryOperand::with_displ(cpu_number, 8) };
                emit!(code, Mov_r32_rm32, EBX, number);
            }
            (Environment::OwnTables(space), Some(reader)) => {
                if reader == Code::Rdtscp {
                    emit!(code, Rdtscp);
                } else {
                    emit!(code, Rdpid_r64, RCX);
                }
                emit!(code, Mov_r32_rm32, EBX, ECX);
                emit!(code, Sub_rm32_imm32, EBX, FIRST_VCPU_ID);
                if let Some(unknown) = unknown {
                    emit!(code, Cmp_rm32_imm32, EBX, space.vcpus);
                    code.branch(Code::Jae_rel32_64, unknown);
                }
            }
            _ => return emit!(code, Mov_r64_imm64, RBX, self.0.log.0),
        }
        emit!(code, Shl_rm32_imm8, EBX, self.0.log_size.ilog2());
        emit!(code, Mov_r64_imm64, RAX, self.0.log.0);
        emit!(code, Add_r64_rm64, RBX, RAX);
    }

    fn saved(self, register: Register) -> MemoryOperand {
        if self.saves_to_log() { at(RBX, SAVED + 8 * register.number() as u64) } else { self.pushed(register.number()) }
    }

    /// The register that has the guest's value of the 64-bit `register`: itself, or rax once that is fetched.
    pub fn fetch(self, code: &mut Assembler, register: Register) -> Register {
        if BORROWED.contains(&register) {
            emit!(code, Mov_r64_rm64, RAX, self.saved(register));
        } else if register == RSP && !self.saves_to_log() {
            emit!(code, Lea_r64_m, RAX, at(RSP, self.size()));
        } else {
            return register;
        }
        RAX
    }

    /// Puts the guest's flags in rax, if the frame was opened for that.
    pub fn fetch_flags(self, code: &mut Assembler) {
        emit!(code, Mov_r64_rm64, RAX, if self.saves_to_log() { at(RBX, ALL_FLAGS) } else { self.pushed_flags() });
    }
}

/// From ah, and the overflow flag from al, which is 0 or a small number.
fn set_arithmetic_flags(code: &mut Assembler) {
    emit!(code, Add_AL_imm8, AL, 0x7f);
    emit!(code, Sahf);
}

/// Puts a variable in rax.
pub(super) fn fetch_variable(code: &mut Assembler, Load { addr, size }: Load) -> Option<()> {
    emit!(code, Mov_r64_imm64, RAX, addr.0);
    load_integer(code, size)
}

/// Puts in rax the integer that it points to, if one instruction can.
pub(super) fn load_integer(code: &mut Assembler, size: usize) -> Option<()> {
    match size {
        1 => emit!(code, Movzx_r32_rm8, EAX, at(RAX, 0)),
        2 => emit!(code, Movzx_r32_rm16, EAX, at(RAX, 0)),
        4 => emit!(code, Mov_r32_rm32, EAX, at(RAX, 0)),
        8 if code.word() == 8 => emit!(code, Mov_r64_rm64, RAX, at(RAX, 0)),
        _ => return None,
    }
    Some(())
}
