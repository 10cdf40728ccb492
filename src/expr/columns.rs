//! Evaluating an expression of integers for many rows at once. Each row gets what `eval.rs` gives it in a lenient `Env`.

use super::{Binary, Expr, Unary};
use crate::value::Value;

/// What all the rows have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ColumnKind {
    Unsigned,
    Signed,
    Missing,
}

impl ColumnKind {
    pub fn of_integer(is_signed: bool) -> Self {
        if is_signed { Self::Signed } else { Self::Unsigned }
    }
}

/// Writes an input's numbers. `None` if they are not integers.
type Inputs<'a, I, const N: usize> = &'a dyn Fn(&I, &mut [u64; N]) -> Option<ColumnKind>;

fn apply<const N: usize>(out: &mut [u64; N], change: impl Fn(u64) -> u64) {
    out.iter_mut().for_each(|number| *number = change(*number));
}

fn combine<const N: usize>(left: &mut [u64; N], right: &[u64; N], operation: impl Fn(u64, u64) -> u64) {
    left.iter_mut().zip(right).for_each(|(left, right)| *left = operation(*left, *right));
}

impl<I> Expr<I> {
    /// Writes 1 for each row for which it holds, else 0. `None` if the rows have to be evaluated one by one.
    pub fn holds_for_columns<const N: usize>(&self, inputs: Inputs<'_, I, N>, out: &mut [u64; N]) -> Option<()> {
        match self.columns(inputs, out)? {
            ColumnKind::Missing => out.fill(0),
            _ => apply(out, |number| (number != 0).into()),
        }
        Some(())
    }

    fn columns<const N: usize>(&self, inputs: Inputs<'_, I, N>, out: &mut [u64; N]) -> Option<ColumnKind> {
        Some(match self {
            Self::Constant(value @ (Value::Unsigned(_) | Value::Signed(_))) => {
                out.fill(value.as_u64()?);
                ColumnKind::of_integer(matches!(value, Value::Signed(_)))
            }
            Self::Input(input) => inputs(input, out)?,
            Self::Unary(Unary::Not, operand) => {
                operand.holds_for_columns(inputs, out)?;
                apply(out, |holds| holds ^ 1);
                ColumnKind::Signed
            }
            Self::Unary(operator, operand) => {
                let kind = operand.columns(inputs, out)?;
                apply(out, |number| (!number).wrapping_add((*operator == Unary::Negate).into()));
                kind
            }
            Self::Cast(int, operand) => {
                let kind = operand.columns(inputs, out)?;
                apply(out, |number| int.narrow(number));
                if kind == ColumnKind::Missing { kind } else { ColumnKind::of_integer(int.signed) }
            }
            Self::Binary(operator @ (Binary::And | Binary::Or), both) => {
                let right = &mut [0; N];
                both[0].holds_for_columns(inputs, out).and(both[1].holds_for_columns(inputs, right))?;
                if *operator == Binary::And {
                    combine(out, right, |a, b| a & b)
                } else {
                    combine(out, right, |a, b| a | b)
                }
                ColumnKind::Signed
            }
            Self::Binary(operator, both) => {
                let right = &mut [0; N];
                let kinds = [both[0].columns(inputs, out)?, both[1].columns(inputs, right)?];
                compare(*operator, kinds, out, right).or_else(|| arithmetic(*operator, kinds, out, right))?
            }
            _ => return None,
        })
    }
}

/// `None` if `operator` is no comparison.
fn compare<const N: usize>(
    operator: Binary,
    kinds: [ColumnKind; 2],
    left: &mut [u64; N],
    right: &[u64; N],
) -> Option<ColumnKind> {
    // Signed numbers are in the order of unsigned ones once their sign bits are flipped.
    let flip = u64::from(kinds == [ColumnKind::Signed; 2]) << 63;
    match operator {
        Binary::Equal => combine(left, right, |a, b| (a == b).into()),
        Binary::NotEqual => combine(left, right, |a, b| (a != b).into()),
        Binary::Less => combine(left, right, |a, b| (a ^ flip < b ^ flip).into()),
        Binary::LessOrEqual => combine(left, right, |a, b| (a ^ flip <= b ^ flip).into()),
        Binary::Greater => combine(left, right, |a, b| (a ^ flip > b ^ flip).into()),
        Binary::GreaterOrEqual => combine(left, right, |a, b| (a ^ flip >= b ^ flip).into()),
        _ => return None,
    }
    if kinds.contains(&ColumnKind::Missing) {
        left.fill(0);
    }
    Some(ColumnKind::Signed)
}

fn arithmetic<const N: usize>(
    operator: Binary,
    kinds: [ColumnKind; 2],
    left: &mut [u64; N],
    right: &[u64; N],
) -> Option<ColumnKind> {
    let is_shift = matches!(operator, Binary::ShiftLeft | Binary::ShiftRight);
    let is_signed = kinds[0] == ColumnKind::Signed && (kinds[1] == ColumnKind::Signed || is_shift);
    let count = |b: u64| b.min(64) as u32;
    match operator {
        _ if kinds.contains(&ColumnKind::Missing) => return Some(ColumnKind::Missing),
        Binary::Add => combine(left, right, u64::wrapping_add),
        Binary::Subtract => combine(left, right, u64::wrapping_sub),
        Binary::Multiply => combine(left, right, u64::wrapping_mul),
        Binary::BitAnd => combine(left, right, |a, b| a & b),
        Binary::BitOr => combine(left, right, |a, b| a | b),
        Binary::BitXor => combine(left, right, |a, b| a ^ b),
        Binary::ShiftLeft => combine(left, right, |a, b| a.unbounded_shl(count(b))),
        Binary::ShiftRight if is_signed => combine(left, right, |a, b| (a as i64).unbounded_shr(count(b)) as u64),
        Binary::ShiftRight => combine(left, right, |a, b| a.unbounded_shr(count(b))),
        _ if right.contains(&0) => return None,
        Binary::Divide if is_signed => combine(left, right, |a, b| (a as i64).wrapping_div(b as i64) as u64),
        Binary::Remainder if is_signed => combine(left, right, |a, b| (a as i64).wrapping_rem(b as i64) as u64),
        Binary::Divide => combine(left, right, |a, b| a / b),
        Binary::Remainder => combine(left, right, |a, b| a % b),
        _ => return None,
    }
    Some(ColumnKind::of_integer(is_signed))
}
