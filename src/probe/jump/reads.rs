//! Following a pointer in a stub, which must neither fault nor see a patch.
//!
//! On the VMM's page tables it reads the vCPUs' first stacks, and low RAM away from the probed pages. On a guest's own, it reads the
//! image's data and the page at the top of the stack. Any other pointer sends the hit to a trap, which reads it or marks the fault.

use iced_x86::Code;
use iced_x86::Register::{EAX, ECX, EDX, RAX, RBX, RCX, RDX, RSP};

use super::assembler::{Assembler, Label, at, emit};
use super::condition;
use super::frame::{Frame, load_integer};
use super::region::{CURSOR, Readable, SPILLED, StubRegion, VmmMemory};
use crate::addr::PAGE_SIZE;
use crate::probe::plan::{Needs, Read, ReadKind};

/// Points rcx at the open entry, less the log's limit.
pub(super) fn find_entry(code: &mut Assembler) {
    emit!(code, Mov_r64_rm64, RCX, at(RBX, CURSOR));
    emit!(code, Add_r64_rm64, RCX, RBX);
}

/// Logs the reads of `needs` in the open entry, whose words start at `first_word` from the cursor. Goes to `trap` if it cannot.
pub(super) fn log(needs: &Needs, first_word: u64, trap: Label, frame: Frame<'_>, code: &mut Assembler) -> Option<()> {
    for (word, read) in needs.placed_reads() {
        let (target, size, done) = (first_word + 8 * word as u64, 8 * read.words() as u64, code.label());
        condition::compile_address(&read.addr, needs, first_word, frame, code)?;
        find_entry(code);
        code.store(RCX, target - 8, RAX);
        // A null pointer is common, and its address alone tells the reader.
        if let Readable::Vmm(VmmMemory { low_ram, .. }) = &frame.0.readable {
            if size > 0 {
                // An address that is made from this value is then close to null too.
                emit!(code, Mov_rm64_imm32, at(RCX, target), 0);
            }
            emit!(code, Cmp_rm64_imm32, RAX, low_ram.start as i32);
            code.branch(Code::Jb_rel32_64, done);
        }
        require_readable(size, trap, frame, code)?;
        copy(read, target, code);
        if read.kind == (ReadKind::String { may_be_longer: true }) {
            (0..size).step_by(code.word() as usize).for_each(|offset| branch_if_nul(target + offset, done, code));
            code.branch(Code::Jmp_rel32_64, trap);
        }
        code.bind(done);
    }
    Some(())
}

/// Goes to `trap` unless `size` bytes at rax can be read. It changes rdx alone.
pub(super) fn require_readable(size: u64, trap: Label, frame: Frame<'_>, code: &mut Assembler) -> Option<()> {
    let is_safe = code.label();
    match &frame.0.readable {
        Readable::Vmm(memory) => {
            let is_low = code.label();
            emit!(code, Mov_r64_imm64, RDX, memory.low_ram.end.checked_sub(size)?);
            emit!(code, Cmp_r64_rm64, RAX, RDX);
            code.branch(Code::Jbe_rel32_64, is_low);
            let kept = [(RAX, SPILLED), (RCX, SPILLED + 8)];
            kept.into_iter().for_each(|(register, slot)| emit!(code, Mov_rm64_r64, at(RBX, slot), register));
            require_stack(size, memory, trap, code);
            kept.into_iter().for_each(|(register, slot)| emit!(code, Mov_r64_rm64, register, at(RBX, slot)));
            code.branch(Code::Jmp_rel32_64, is_safe);
            code.bind(is_low);
            require_unprobed(size, frame.0, is_safe, trap, code);
        }
        Readable::Image(segments) => {
            for data in segments.iter().filter(|data| data.end - data.start > size) {
                code.branch_if_within(RAX, data.start..data.end.back(size) + 1, is_safe);
            }
            require_top_page_of_stack(size, trap, frame, code);
        }
    }
    code.bind(is_safe);
    Some(())
}

/// Goes to `trap` unless `size` bytes at rax lie on the page that the guest's next push would go to.
fn require_top_page_of_stack(size: u64, trap: Label, frame: Frame<'_>, code: &mut Assembler) {
    emit!(code, Lea_r64_m, RDX, at(RSP, frame.size() - 1));
    emit!(code, Xor_r64_rm64, RDX, RAX);
    emit!(code, Cmp_rm64_imm32, RDX, PAGE_SIZE as i32);
    code.branch(Code::Jae_rel32_64, trap);
    emit!(code, Mov_r32_rm32, EDX, EAX);
    emit!(code, And_rm32_imm32, EDX, PAGE_SIZE as u32 - 1);
    emit!(code, Cmp_rm32_imm32, EDX, (PAGE_SIZE - size) as u32);
    code.branch(Code::Ja_rel32_64, trap);
}

/// Goes to `trap` unless `size` bytes at rax lie in a stack. It changes rax and rcx.
fn require_stack(size: u64, VmmMemory { stack, stride, stacks, .. }: &VmmMemory, trap: Label, code: &mut Assembler) {
    emit!(code, Mov_r64_imm64, RDX, stack.start);
    emit!(code, Sub_r64_rm64, RAX, RDX);
    emit!(code, Cmp_rm64_imm32, RAX, (stacks * stride) as i32);
    code.branch(Code::Jae_rel32_64, trap);
    emit!(code, Xor_r32_rm32, EDX, EDX);
    emit!(code, Mov_r32_imm32, ECX, *stride as u32);
    emit!(code, Div_rm32, ECX);
    emit!(code, Cmp_rm32_imm32, EDX, (stack.end - stack.start - size) as u32);
    code.branch(Code::Ja_rel32_64, trap);
}

/// Goes to `trap` if `size` bytes at rax may lie among the probed pages. Else it goes on, or to `is_safe`.
fn require_unprobed(size: u64, region: &StubRegion, is_safe: Label, trap: Label, code: &mut Assembler) {
    emit!(code, Mov_r64_imm64, RDX, region.code.start.0);
    emit!(code, Cmp_r64_rm64, RAX, at(RDX, 8));
    code.branch(Code::Jae_rel32_64, is_safe);
    emit!(code, Mov_r64_rm64, RDX, at(RDX, 0));
    emit!(code, Sub_rm64_imm32, RDX, size as i32);
    code.branch(Code::Jb_rel32_64, trap);
    emit!(code, Cmp_r64_rm64, RAX, RDX);
    code.branch(Code::Ja_rel32_64, trap);
}

/// From rax to `target` in the entry.
fn copy(read: &Read, target: u64, code: &mut Assembler) {
    if read.kind == ReadKind::Integer && load_integer(code, read.size).is_some() {
        return code.store(RCX, target, RAX);
    }
    for offset in (0..8 * read.words() as u64).step_by(code.word() as usize) {
        emit!(code, Mov_r64_rm64, RDX, at(RAX, offset));
        emit!(code, Mov_rm64_r64, at(RCX, target + offset), RDX);
    }
}

/// For the word at `offset` in the entry. Subtracting 1 from each byte first sets a top bit that was clear in a zero one.
fn branch_if_nul(offset: u64, to: Label, code: &mut Assembler) {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    emit!(code, Mov_r64_rm64, RDX, at(RCX, offset));
    emit!(code, Mov_r64_imm64, RAX, ONES.wrapping_neg());
    emit!(code, Add_r64_rm64, RAX, RDX);
    emit!(code, Not_rm64, RDX);
    emit!(code, And_r64_rm64, RAX, RDX);
    emit!(code, Mov_r64_imm64, RDX, ONES << 7);
    emit!(code, Test_rm64_r64, RAX, RDX);
    code.branch(Code::Jne_rel32_64, to);
}
