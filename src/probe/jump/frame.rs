//! How a stub borrows rax, rcx, rdx, rbx and the flags, and finds its vCPU's log. While a frame is open, rbx points there.
//!
//! Nothing interrupts a guest on the VMM's IDT, so its registers go to the log's own head, which each vCPU sees at the same
//! address, and its stack is left alone. Any other guest may be interrupted before the first of them is saved, so they go on
//! its stack, below the red zone, and interrupts wait. That leaves NMIs, which find the log marked busy and take a trap.

use iced_x86::Register::{self, AL, EAX, EBX, RAX, RBX, RCX, RDX, RSP};
use iced_x86::{Code, MemoryOperand};

use super::assembler::{Assembler, Label, at, emit};
use super::region::{BUSY, INTERRUPT_FLAG, SAVED, StubRegion};
use crate::probe::plan::{Environment, Load};
use crate::x86::flags;

const BORROWED: [Register; 4] = [RAX, RCX, RDX, RBX];
// In the log, three more words follow them.
const ARITHMETIC_FLAGS: u64 = SAVED + 32;
const ALL_FLAGS: u64 = SAVED + 40;
const STACK_POINTER: u64 = SAVED + 48;
/// On the stack, the flags lie above them.
const PUSHED_FLAGS: u64 = 32;
const RED_ZONE: u64 = 128;

#[derive(Clone, Copy)]
pub(super) struct Frame<'a>(pub &'a StubRegion);

impl Frame<'_> {
    fn saves_to_log(self) -> bool {
        self.0.environment == Environment::VmmTables
    }

    fn red_zone(self) -> u64 {
        if self.0.environment == Environment::OwnIdt { RED_ZONE } else { 0 }
    }

    /// Opens a frame and claims the log, or goes to `unusable` with the frame open.
    pub fn open(self, code: &mut Assembler, needs_flags: bool, unusable: Label) {
        self.save(code, needs_flags);
        if self.saves_to_log() {
            return;
        } else if self.0.environment == Environment::OwnIdt {
            // The VMM's pages are open to ring 3 too, where `cli` would fault.
            emit!(code, Mov_r32m16_Sreg, EAX, Register::CS);
            emit!(code, Test_AL_imm8, AL, 3);
            code.branch(Code::Jne_rel32_64, unusable);
        }
        emit!(code, Cli);
        self.find_log(code);
        emit!(code, Cmp_rm8_imm8, at(RBX, BUSY), 0);
        code.branch(Code::Jne_rel32_64, unusable);
        emit!(code, Mov_rm8_imm8, at(RBX, BUSY), 1);
    }

    /// Closes the frame for one instruction, but keeps the log, and keeps interrupts waiting.
    pub fn suspend(self, code: &mut Assembler) {
        if !self.saves_to_log() {
            emit!(code, Mov_r32_rm32, EAX, at(RSP, PUSHED_FLAGS));
            emit!(code, And_EAX_imm32, EAX, flags::IF as u32);
            emit!(code, Mov_rm32_r32, at(RBX, INTERRUPT_FLAG), EAX);
            emit!(code, Xor_rm32_r32, at(RSP, PUSHED_FLAGS), EAX);
        }
        self.restore(code);
    }

    /// Opens the frame again after that instruction.
    pub fn resume(self, code: &mut Assembler, needs_flags: bool) {
        self.save(code, needs_flags);
        if !self.saves_to_log() {
            self.find_log(code);
            emit!(code, Mov_r32_rm32, EAX, at(RBX, INTERRUPT_FLAG));
            emit!(code, Or_rm32_r32, at(RSP, PUSHED_FLAGS), EAX);
        }
    }

    /// Gives up the claim on the log.
    pub fn release(self, code: &mut Assembler) {
        if !self.saves_to_log() {
            emit!(code, Mov_rm8_imm8, at(RBX, BUSY), 0);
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
            // This overflows just if al is 1.
            emit!(code, Add_AL_imm8, AL, 0x7f);
            emit!(code, Sahf);
            return BORROWED.into_iter().for_each(|register| emit!(code, Mov_r64_rm64, register, self.saved(register)));
        }
        BORROWED.into_iter().for_each(|register| emit!(code, Pop_r64, register));
        emit!(code, Popfq);
        if self.red_zone() > 0 {
            emit!(code, Lea_r64_m, RSP, at(RSP, self.red_zone()));
        }
    }

    fn find_log(self, code: &mut Assembler) {
        let Environment::Linux { cpu_number, .. } = self.0.environment else {
            return emit!(code, Mov_r64_imm64, RBX, self.0.log.0);
        };
        let number = MemoryOperand { segment_prefix: Register::GS, ..MemoryOperand::with_displ(cpu_number, 8) };
        emit!(code, Mov_r32_rm32, EBX, number);
        emit!(code, Shl_rm32_imm8, EBX, self.0.log_size.ilog2());
        emit!(code, Add_rm64_imm32, RBX, self.0.log.0 as i32);
    }

    fn saved(self, register: Register) -> MemoryOperand {
        let offset = 8 * register.number() as u64;
        if self.saves_to_log() { at(RBX, SAVED + offset) } else { at(RSP, offset) }
    }

    /// The register that has the guest's value of the 64-bit `register`: itself, or rax once that is fetched.
    pub fn fetch(self, code: &mut Assembler, register: Register) -> Register {
        if BORROWED.contains(&register) {
            emit!(code, Mov_r64_rm64, RAX, self.saved(register));
        } else if register == RSP && !self.saves_to_log() {
            emit!(code, Lea_r64_m, RAX, at(RSP, PUSHED_FLAGS + 8 + self.red_zone()));
        } else {
            return register;
        }
        RAX
    }

    /// Puts the guest's flags in rax, if the frame was opened for that.
    pub fn fetch_flags(self, code: &mut Assembler) {
        emit!(code, Mov_r64_rm64, RAX, if self.saves_to_log() { at(RBX, ALL_FLAGS) } else { at(RSP, PUSHED_FLAGS) });
    }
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
        8 => emit!(code, Mov_r64_rm64, RAX, at(RAX, 0)),
        _ => return None,
    }
    Some(())
}
