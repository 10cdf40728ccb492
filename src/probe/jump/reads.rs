//! Following a pointer in a stub, which must neither fault nor see a patch.
//!
//! The log's head lists windows of memory that are safe to read. A pointer to anywhere else sends the hit to a trap, which
//! reads it or marks the fault. A null pointer is common, and needs none: its address alone tells the reader.

use iced_x86::Code;
use iced_x86::Register::{RAX, RBX, RCX, RDX};

use super::assembler::{Assembler, Label, at, emit};
use super::condition;
use super::frame::{Frame, load_integer};
use super::region::{CURSOR, WINDOW_COUNT, WINDOWS};
use crate::addr::PAGE_SIZE;
use crate::probe::plan::{Needs, Read, ReadKind};

/// Logs the reads of `needs` in the open entry, whose words start at `first_word` from the cursor. Goes to `trap` if it cannot.
pub(super) fn log(needs: &Needs, first_word: u64, trap: Label, frame: Frame<'_>, code: &mut Assembler) -> Option<()> {
    for (word, read) in needs.placed_reads() {
        let (target, [is_safe, done]) = (first_word + 8 * word as u64, [code.label(), code.label()]);
        condition::compile_address(&read.addr, needs, first_word, frame, code)?;
        emit!(code, Mov_r64_rm64, RCX, at(RBX, CURSOR));
        emit!(code, Add_r64_rm64, RCX, RBX);
        emit!(code, Mov_rm64_r64, at(RCX, target - 8), RAX);
        branch_if_in_window(8 * read.words() as i32, is_safe, code);
        if frame.0.has_null_page {
            // An address that is made from this value is then close to null too.
            (0..read.words().min(1)).for_each(|_| emit!(code, Mov_rm64_imm32, at(RCX, target), 0));
            emit!(code, Cmp_rm64_imm32, RAX, PAGE_SIZE as i32);
            code.branch(Code::Jb_rel32_64, done);
        }
        code.branch(Code::Jmp_rel32_64, trap);
        code.bind(is_safe);
        copy(read, target, code);
        if read.kind == (ReadKind::String { may_be_longer: true }) {
            (0..read.words() as u64).for_each(|word| branch_if_nul(target + 8 * word, done, code));
            code.branch(Code::Jmp_rel32_64, trap);
        }
        code.bind(done);
    }
    Some(())
}

/// For `size` bytes at rax.
fn branch_if_in_window(size: i32, to: Label, code: &mut Assembler) {
    for window in (0..WINDOW_COUNT as u64).map(|index| WINDOWS + 16 * index) {
        let next = code.label();
        emit!(code, Cmp_r64_rm64, RAX, at(RBX, window));
        code.branch(Code::Jb_rel32_64, next);
        emit!(code, Mov_r64_rm64, RDX, at(RBX, window + 8));
        emit!(code, Sub_rm64_imm32, RDX, size);
        emit!(code, Cmp_r64_rm64, RAX, RDX);
        code.branch(Code::Jbe_rel32_64, to);
        code.bind(next);
    }
}

/// From rax to `target` in the entry.
fn copy(read: &Read, target: u64, code: &mut Assembler) {
    if read.kind == ReadKind::Integer && load_integer(code, read.size).is_some() {
        return emit!(code, Mov_rm64_r64, at(RCX, target), RAX);
    }
    for offset in (0..8 * read.words() as u64).step_by(8) {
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
