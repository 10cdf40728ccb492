//! Following the saved frame pointers in a stub.

use iced_x86::Code;
use iced_x86::Register::{RAX, RBX, RCX, RDX};

use super::assembler::{Assembler, Label, at, emit};
use super::frame::Frame;
use super::region::SPILLED;
use super::{condition, reads};
use crate::probe::plan::{Needs, StackWalk};

/// Logs the stack of `needs` in the open entry, whose words start at `first_word` from the cursor.
///
/// It goes to `trap` if the unwinder would have to read anything else.
pub(super) fn log(needs: &Needs, first_word: u64, trap: Label, frame: Frame<'_>, code: &mut Assembler) -> Option<()> {
    let Some(StackWalk { caller, frame_pointer, records, ends }) = needs.stack.as_deref() else { return Some(()) };
    let first = first_word + 8 * needs.first_stack_word() as u64;
    let (count, pairs, word, [next, done]) = (first + 8, first + 16, code.word(), [(); 2].map(|()| code.label()));
    let check_return_address_in_rax = |code: &mut Assembler| {
        ends.outermost.iter().for_each(|function| code.branch_if_within(RAX, function.clone(), done));
        ends.frameless.iter().for_each(|function| code.branch_if_within(RAX, function.clone(), trap));
    };
    reads::find_entry(code);
    code.store_number(RCX, count, 0);
    if *records == 0 {
        return Some(());
    } else if let Some(caller) = caller {
        condition::compile_address(caller, needs, first_word, frame, code)?;
        check_return_address_in_rax(code);
    }
    condition::compile_address(frame_pointer, needs, first_word, frame, code)?;
    reads::find_entry(code);
    code.store(RCX, first, RAX);

    code.bind(next);
    emit!(code, Test_rm64_r64, RAX, RAX);
    code.branch(Code::Je_rel32_64, done);
    reads::require_readable(2 * word, trap, frame, code)?;
    emit!(code, Mov_r64_rm64, RDX, at(RCX, count));
    emit!(code, Shl_rm64_imm8, RDX, 4);
    emit!(code, Add_r64_rm64, RCX, RDX);
    emit!(code, Mov_r64_rm64, RDX, at(RAX, 0));
    emit!(code, Mov_rm64_r64, at(RBX, SPILLED), RDX);
    emit!(code, Mov_r64_rm64, RAX, at(RAX, word));
    code.store(RCX, pairs, RDX);
    code.store(RCX, pairs + 8, RAX);
    reads::find_entry(code);
    emit!(code, Inc_rm64, at(RCX, count));
    emit!(code, Cmp_rm64_imm32, at(RCX, count), *records as i32);
    code.branch(Code::Jae_rel32_64, done);
    check_return_address_in_rax(code);
    emit!(code, Mov_r64_rm64, RAX, at(RBX, SPILLED));
    code.branch(Code::Jmp_rel32_64, next);
    code.bind(done);
    Some(())
}
