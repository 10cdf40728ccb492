//! GDB's agent expressions as guestflow's own, so that a condition is evaluated like a probe's: at a trap, or in a stub.
//!
//! The bytecode is run once, with expressions on its stack in place of numbers, along each way that its jumps can take.

use crate::expr::{Binary, Expr, Int, Unary};

/// Bounds the work, and the size and depth of the result.
const BUDGET: usize = 2000;
const MAX_SIZE: usize = 400;
const SIGNED: Int = Int { bits: 64, signed: true };
const UNSIGNED: Int = Int { bits: 64, signed: false };

/// Gives the register with this number, if a condition can read it.
type ReadRegister<'a, I> = &'a dyn Fn(usize) -> Option<Expr<I>>;

/// Holds if one of `conditions` does. `None` if there are none, or if one is too large or needs more than integers.
pub(super) fn any_of<I: Clone>(conditions: &[Vec<u8>], register: ReadRegister<'_, I>) -> Option<Expr<I>> {
    let mut translator = Translator { register, budget: BUDGET };
    let all = conditions.iter().map(|code| translator.run(code, 0, Vec::new())).collect::<Option<Vec<_>>>()?;
    let size = all.iter().map(|condition| condition.size() + 1).sum::<usize>();
    all.into_iter().filter(|_| size <= MAX_SIZE).reduce(|one, next| one.binary(Binary::Or, next))
}

struct Translator<'a, I> {
    register: ReadRegister<'a, I>,
    budget: usize,
}

/// Everything on the stack is unsigned, as the operations that care say which sign they mean.
fn unsigned<I>(expr: Expr<I>) -> Expr<I> {
    expr.constant().and_then(|value| value.as_u64()).map_or_else(|| expr.cast(UNSIGNED), Expr::number)
}

impl<I: Clone> Translator<'_, I> {
    /// The result of `code` from the offset `next` on.
    fn run(&mut self, code: &[u8], mut next: usize, mut stack: Vec<Expr<I>>) -> Option<Expr<I>> {
        loop {
            self.budget = self.budget.checked_sub(1)?;
            let (opcode, here) = (*code.get(next)?, next);
            next += 1;
            let mut operand = |size: usize| {
                next += size;
                Some(code.get(next - size..next)?.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
            };
            let result = match opcode {
                0x0e => unsigned(Expr::Unary(Unary::Not, stack.pop()?.into())),
                0x12 => Expr::Unary(Unary::Complement, stack.pop()?.into()),
                0x16 | 0x2a => {
                    let (bits, signed) = (operand(1).filter(|bits| *bits > 0)?.min(64) as u32, opcode == 0x16);
                    let narrowed = stack.pop()?.cast(Int { bits, signed });
                    if signed { unsigned(narrowed) } else { narrowed }
                }
                0x17..=0x1a => Expr::Load(1 << (opcode - 0x17), stack.pop()?.into()),
                0x20 | 0x21 => {
                    let target = operand(2).map(|target| target as usize).filter(|target| *target > here)?;
                    let test = if opcode == 0x20 { stack.pop()? } else { Expr::number(1) };
                    match test.constant().and_then(|value| value.as_u64()) {
                        Some(0) => {}
                        Some(_) => next = target,
                        None => return self.choose(test, code, [target, next], stack),
                    }
                    continue;
                }
                0x22..=0x25 => Expr::number(operand(1 << (opcode - 0x22))?),
                0x26 => (self.register)(operand(2)? as usize)?,
                0x27 => return stack.pop(),
                0x28 => stack.last()?.clone(),
                0x29 => {
                    stack.pop()?;
                    continue;
                }
                0x2b => stack.remove(stack.len().checked_sub(2)?),
                0x32 => stack.iter().nth_back(operand(1)? as usize)?.clone(),
                0x33 => {
                    let third = stack.len().checked_sub(3)?;
                    stack[third..].rotate_right(1);
                    continue;
                }
                _ => {
                    let (right, left) = (stack.pop()?, stack.pop()?);
                    binary(opcode, left, right)?
                }
            };
            stack.push(Some(result).filter(|result| result.size() <= MAX_SIZE && stack.len() < 64)?);
        }
    }

    /// Follows both ways of a jump that is taken if `test` holds.
    fn choose(
        &mut self,
        test: Expr<I>,
        code: &[u8],
        [taken, skipped]: [usize; 2],
        stack: Vec<Expr<I>>,
    ) -> Option<Expr<I>> {
        // This keeps the recursion shallow.
        self.budget = self.budget.checked_sub(20)?;
        let then = self.run(code, taken, stack.clone())?;
        Some(test.choose(then, self.run(code, skipped, stack)?))
    }
}

fn binary<I>(opcode: u8, left: Expr<I>, right: Expr<I>) -> Option<Expr<I>> {
    let operator = match opcode {
        0x02 => Binary::Add,
        0x03 => Binary::Subtract,
        0x04 => Binary::Multiply,
        0x05 | 0x06 => Binary::Divide,
        0x07 | 0x08 => Binary::Remainder,
        0x09 => Binary::ShiftLeft,
        0x0a | 0x0b => Binary::ShiftRight,
        0x0f => Binary::BitAnd,
        0x10 => Binary::BitOr,
        0x11 => Binary::BitXor,
        0x13 => Binary::Equal,
        0x14 | 0x15 => Binary::Less,
        _ => return None,
    };
    Some(match opcode {
        0x05 | 0x07 | 0x0a | 0x14 => unsigned(left.cast(SIGNED).binary(operator, right.cast(SIGNED))),
        0x13 | 0x15 => unsigned(left.binary(operator, right)),
        _ => left.binary(operator, right),
    })
}

#[cfg(test)]
mod tests;
