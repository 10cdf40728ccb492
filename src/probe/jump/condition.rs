//! A condition as machine code, so that a hit that fails it is never logged; and likewise an address to read from.
//!
//! Only integer arithmetic that cannot fail is compiled. Any other condition is evaluated from the log.

use iced_x86::Register::{self as Iced, AL, CL, EAX, EDX, RAX, RBX, RCX, RDX};
use iced_x86::{Code, Instruction};

use super::assembler::{Assembler, at, emit};
use super::frame::{Frame, fetch_variable};
use super::region::{COUNTERS, CURSOR, SPILLED, StubRegion};
use crate::addr::VirtAddr;
use crate::expr::{Binary, Expr, Int, Unary};
use crate::probe::plan::{Input, Load, Needs};
use crate::value::Value;
use crate::x86::Register;

/// Keeps the code and the time to generate it small.
const MAX_OPERATIONS: u32 = 256;

/// Leaves in rax a number that is zero just if `condition` is false. `None` if it cannot be compiled.
pub(super) fn compile(condition: &Expr<Input>, frame: Frame<'_>, code: &mut Assembler) -> Option<()> {
    // Its arithmetic has 64 bits.
    (code.word() == 8).then_some(())?;
    Compiler { frame, code, spill: SPILLED, budget: MAX_OPERATIONS, entry: None }.value(condition).map(drop)
}

/// Leaves `addr` in rax. Memory comes from the open entry, so that the reader works out the same address.
pub(super) fn compile_address(
    addr: &Expr<Input>,
    needs: &Needs,
    first_word: u64,
    frame: Frame<'_>,
    code: &mut Assembler,
) -> Option<()> {
    Compiler { frame, code, spill: SPILLED, budget: MAX_OPERATIONS, entry: Some((needs, first_word)) }
        .value(addr)
        .map(drop)
}

pub(super) fn compiles(condition: &Expr<Input>, region: &StubRegion) -> bool {
    compile(condition, Frame(region), &mut Assembler::new(region.bitness, region.code.start)).is_some()
}

struct Compiler<'a> {
    frame: Frame<'a>,
    code: &'a mut Assembler,
    /// Where in the log's head the next operand can wait.
    spill: u64,
    budget: u32,
    /// What the open entry has, and how far its words lie from the cursor.
    entry: Option<(&'a Needs, u64)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Sign {
    Signed,
    Unsigned,
}

fn integer(expr: &Expr<Input>) -> Option<(u64, Sign)> {
    match expr.constant()? {
        Value::Unsigned(bits) => Some((bits, Sign::Unsigned)),
        Value::Signed(number) | Value::Enum(number, _) => Some((number as u64, Sign::Signed)),
        _ => None,
    }
}

impl Compiler<'_> {
    /// Puts the value of `expr` in rax.
    fn value(&mut self, expr: &Expr<Input>) -> Option<Sign> {
        self.budget = self.budget.checked_sub(1)?;
        if let Some((bits, sign)) = integer(expr) {
            emit!(self.code, Mov_r64_imm64, RAX, bits);
            return Some(sign);
        }
        Some(match expr {
            Expr::Input(Input::Register(Register::General(register)) | Input::AtEntry(Register::General(register))) => {
                let holder = self.frame.fetch(self.code, register.full_register());
                if holder != RAX {
                    emit!(self.code, Mov_r64_rm64, RAX, holder);
                }
                if (Iced::AH..=Iced::BH).contains(register) {
                    emit!(self.code, Shr_rm64_imm8, RAX, 8);
                }
                self.cast(Int { bits: 8 * register.size() as u32, signed: false })
            }
            Expr::Load(size, _) if let Some((needs, first_word)) = self.entry => {
                emit!(self.code, Mov_r64_rm64, RAX, at(RBX, CURSOR));
                emit!(self.code, Add_r64_rm64, RAX, RBX);
                emit!(self.code, Mov_r64_rm64, RAX, at(RAX, first_word + 8 * needs.word_of(expr)?.0 as u64));
                self.cast(Int::unsigned(*size as u64))
            }
            Expr::Load(size, addr) => {
                fetch_variable(self.code, Load { addr: VirtAddr(integer(addr)?.0), size: *size })?;
                Sign::Unsigned
            }
            Expr::Cast(int, operand) => self.value(operand).map(|_| self.cast(*int))?,
            Expr::Enum(_, operand) => self.value(operand).map(|_| Sign::Signed)?,
            Expr::Unary(operator, operand) => {
                let sign = self.value(operand)?;
                match operator {
                    Unary::Negate => emit!(self.code, Neg_rm64, RAX),
                    Unary::Complement => emit!(self.code, Not_rm64, RAX),
                    Unary::Not => {
                        emit!(self.code, Test_rm64_r64, RAX, RAX);
                        return Some(self.truth(Code::Sete_rm8));
                    }
                }
                sign
            }
            Expr::Binary(operator, operands) => self.binary(*operator, operands)?,
            Expr::Choice(parts) => self.choice(parts)?,
            _ => return None,
        })
    }

    /// Its sign must not depend on the way that it takes.
    fn choice(&mut self, [test, then, otherwise]: &[Expr<Input>; 3]) -> Option<Sign> {
        let (skipped, done) = (self.code.label(), self.code.label());
        self.value(test)?;
        emit!(self.code, Test_rm64_r64, RAX, RAX);
        self.code.branch(Code::Je_rel32_64, skipped);
        let sign = self.value(then)?;
        self.code.branch(Code::Jmp_rel32_64, done);
        self.code.bind(skipped);
        let other_sign = self.value(otherwise)?;
        self.code.bind(done);
        (sign == other_sign).then_some(sign)
    }

    fn cast(&mut self, int: Int) -> Sign {
        if int.bits < 64 {
            emit!(self.code, Shl_rm64_imm8, RAX, 64 - int.bits);
            let shift = if int.signed { Code::Sar_rm64_imm8 } else { Code::Shr_rm64_imm8 };
            self.code.add(Instruction::with2(shift, RAX, 64 - int.bits));
        }
        if int.signed { Sign::Signed } else { Sign::Unsigned }
    }

    /// Makes rax 1 or 0, by the flags.
    fn truth(&mut self, set: Code) -> Sign {
        self.code.add(Instruction::with1(set, AL));
        emit!(self.code, Movzx_r32_rm8, EAX, AL);
        Sign::Signed
    }

    /// Puts `left` in rax and `right` in rcx.
    fn operands(&mut self, [left, right]: &[Expr<Input>; 2]) -> Option<[Sign; 2]> {
        if let Some((bits, sign)) = integer(right) {
            let signs = [self.value(left)?, sign];
            emit!(self.code, Mov_r64_imm64, RCX, bits);
            return Some(signs);
        }
        let (second, slot) = (self.value(right)?, Some(self.spill).filter(|slot| *slot < COUNTERS)?);
        emit!(self.code, Mov_rm64_r64, at(RBX, slot), RAX);
        self.spill += 8;
        let first = self.value(left)?;
        self.spill = slot;
        emit!(self.code, Mov_r64_rm64, RCX, at(RBX, slot));
        Some([first, second])
    }

    fn binary(&mut self, operator: Binary, operands: &[Expr<Input>; 2]) -> Option<Sign> {
        let (signs, known) = (self.operands(operands)?, integer(&operands[1]).map(|(bits, _)| bits));
        let is_signed = signs == [Sign::Signed; 2];
        let by_sign = |signed, unsigned| if is_signed { signed } else { unsigned };
        let comparison = match operator {
            Binary::Equal => Code::Sete_rm8,
            Binary::NotEqual => Code::Setne_rm8,
            Binary::Less => by_sign(Code::Setl_rm8, Code::Setb_rm8),
            Binary::LessOrEqual => by_sign(Code::Setle_rm8, Code::Setbe_rm8),
            Binary::Greater => by_sign(Code::Setg_rm8, Code::Seta_rm8),
            Binary::GreaterOrEqual => by_sign(Code::Setge_rm8, Code::Setae_rm8),
            _ => return self.arithmetic(operator, signs, known),
        };
        emit!(self.code, Cmp_r64_rm64, RAX, RCX);
        Some(self.truth(comparison))
    }

    /// `known` is the right operand, if it is a constant.
    fn arithmetic(&mut self, operator: Binary, signs: [Sign; 2], known: Option<u64>) -> Option<Sign> {
        let sign = if signs == [Sign::Signed; 2] { Sign::Signed } else { Sign::Unsigned };
        let code = &mut *self.code;
        match operator {
            Binary::Add => emit!(code, Add_r64_rm64, RAX, RCX),
            Binary::Subtract => emit!(code, Sub_r64_rm64, RAX, RCX),
            Binary::Multiply => emit!(code, Imul_r64_rm64, RAX, RCX),
            Binary::BitAnd => emit!(code, And_r64_rm64, RAX, RCX),
            Binary::BitOr => emit!(code, Or_r64_rm64, RAX, RCX),
            Binary::BitXor => emit!(code, Xor_r64_rm64, RAX, RCX),
            // Nothing here can fail, so both sides may always be evaluated.
            Binary::Or => {
                emit!(code, Or_r64_rm64, RAX, RCX);
                return Some(self.truth(Code::Setne_rm8));
            }
            Binary::And => {
                emit!(code, Test_rm64_r64, RCX, RCX);
                emit!(code, Cmove_r64_rm64, RAX, RCX);
                emit!(code, Test_rm64_r64, RAX, RAX);
                return Some(self.truth(Code::Setne_rm8));
            }
            Binary::ShiftLeft | Binary::ShiftRight if known? < 64 => {
                match (operator, signs[0]) {
                    (Binary::ShiftLeft, _) => emit!(code, Shl_rm64_CL, RAX, CL),
                    (_, Sign::Signed) => emit!(code, Sar_rm64_CL, RAX, CL),
                    (_, Sign::Unsigned) => emit!(code, Shr_rm64_CL, RAX, CL),
                }
                return Some(signs[0]);
            }
            Binary::Divide | Binary::Remainder if known? as i64 > 0 => {
                if sign == Sign::Signed {
                    emit!(code, Cqo);
                    emit!(code, Idiv_rm64, RCX);
                } else {
                    emit!(code, Xor_r32_rm32, EDX, EDX);
                    emit!(code, Div_rm64, RCX);
                }
                if operator == Binary::Remainder {
                    emit!(code, Mov_r64_rm64, RAX, RDX);
                }
            }
            _ => return None,
        }
        Some(sign)
    }
}
