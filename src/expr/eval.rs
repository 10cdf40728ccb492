//! Evaluation. Integers have 64 bits and wrap; as in C, an operation is signed only if both operands are.

use std::cmp::Ordering;

use super::{Binary, Expr, Int, MAX_CAPTURE, Space, Unary};
use crate::bytes::little_endian;
use crate::text;
use crate::value::{Fault, FaultKind, Value};

/// Where values come from.
pub(crate) trait Env<I> {
    /// Whether a missing value makes the comparison around it false, instead of failing the whole expression.
    const LENIENT: bool;

    fn input(&self, input: &I) -> Result<Value, Fault>;
    fn read(&self, space: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault>;
}

const UNAVAILABLE: Fault = Fault { kind: FaultKind::Unavailable, addr: None };

/// Has no registers and no memory.
struct Nowhere;

impl<I> Env<I> for Nowhere {
    const LENIENT: bool = false;

    fn input(&self, _: &I) -> Result<Value, Fault> {
        Err(UNAVAILABLE)
    }

    fn read(&self, _: Space, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Err(UNAVAILABLE)
    }
}

impl<I> Expr<I> {
    /// Its value, if that is the same at every hit.
    pub fn constant(&self) -> Option<Value> {
        self.evaluate(&Nowhere).ok()
    }

    /// The same for an integer.
    pub(super) fn folded(&self) -> Option<u64> {
        self.constant()?.as_u64()
    }

    pub fn evaluate<E: Env<I>>(&self, env: &E) -> Result<Value, Fault> {
        Ok(match self {
            Self::Constant(Value::Fault(fault)) => return Err(*fault),
            Self::Constant(value) => value.clone(),
            Self::Input(input) => env.input(input)?,
            Self::Unary(Unary::Not, operand) => boolean(!operand.holds(env)?),
            Self::Unary(Unary::Negate, operand) => match operand.evaluate(env)? {
                Value::Float(number) => Value::Float(-number),
                other => arithmetic(Binary::Subtract, &Value::Signed(0), &other)?,
            },
            Self::Unary(Unary::Complement, operand) => {
                arithmetic(Binary::BitXor, &Value::Signed(-1), &operand.evaluate(env)?)?
            }
            Self::Binary(operator, operands) => binary(*operator, operands, env)?,
            Self::Choice(parts) => parts[if parts[0].holds(env)? { 1 } else { 2 }].evaluate(env)?,
            Self::Cast(int, operand) => match operand.evaluate(env)? {
                Value::Float(number) => cast(*int, number as i64 as u64),
                other => cast(*int, low_bits(&other)?),
            },
            Self::Float(bits, operand) => match operand.evaluate(env)? {
                Value::Float(number) if *bits == 32 => Value::of_f32(number as f32),
                float @ Value::Float(_) => float,
                other if *bits == 32 => Value::of_f32(f32::from_bits(low_bits(&other)? as u32)),
                other => Value::Float(f64::from_bits(low_bits(&other)?)),
            },
            Self::Enum(names, operand) => {
                let number = operand.integer(env)? as i64;
                let name = names.iter().find(|(known, _)| *known == number);
                name.map_or(Value::Signed(number), |(_, name)| Value::Enum(number, name.clone()))
            }
            Self::Load(size, addr) => {
                let mut bytes = [0; 8];
                env.read(Space::Virtual, addr.integer(env)?, &mut bytes[..*size])?;
                Value::Unsigned(u64::from_le_bytes(bytes))
            }
            Self::Bytes(space, range) => {
                let mut bytes = vec![0; range[1].length(env)?];
                env.read(*space, range[0].integer(env)?, &mut bytes)?;
                Value::Bytes(bytes)
            }
            Self::String(range) => {
                let read = |addr, bytes: &mut [u8]| env.read(Space::Virtual, addr, bytes);
                Value::Text(read_string(read, range[0].integer(env)?, range[1].length(env)?)?)
            }
            Self::Join(lengths, words) => {
                let mut bytes = Vec::new();
                for (length, word) in lengths.iter().zip(words) {
                    bytes.extend(&low_bits(&word.evaluate(env)?)?.to_le_bytes()[..*length]);
                }
                Value::Bytes(bytes)
            }
            Self::Wide(bytes) => {
                Value::Vector(u128::from_le_bytes(bytes.evaluate(env)?.to_bytes().try_into().map_err(|_| UNAVAILABLE)?))
            }
            Self::Text(bytes) => Value::Text(text::reversible(&bytes.evaluate(env)?.to_bytes())),
            Self::Variant(number, name, fields) if fields.is_empty() => Value::Enum(*number, name.to_string()),
            Self::Variant(number, name, fields) => {
                let fields = fields.iter().map(|field| field.evaluate(env).unwrap_or_else(Value::Fault).quoted());
                Value::Enum(*number, format!("{name}({})", Vec::from_iter(fields).join(", ")))
            }
        })
    }

    /// Whether the value is other than zero or empty.
    pub fn holds<E: Env<I>>(&self, env: &E) -> Result<bool, Fault> {
        match self.evaluate(env) {
            Ok(Value::Text(text)) => Ok(!text.is_empty()),
            Ok(Value::Bytes(bytes)) => Ok(!bytes.is_empty()),
            Ok(value) => Ok(compare(&value, &Value::Signed(0)) != Some(Ordering::Equal)),
            Err(_) if E::LENIENT => Ok(false),
            Err(fault) => Err(fault),
        }
    }

    fn integer<E: Env<I>>(&self, env: &E) -> Result<u64, Fault> {
        self.evaluate(env)?.as_u64().ok_or(UNAVAILABLE)
    }

    fn length<E: Env<I>>(&self, env: &E) -> Result<usize, Fault> {
        let length = self.integer(env)?;
        if length > MAX_CAPTURE as u64 { Err(FaultKind::TooLong.into()) } else { Ok(length as usize) }
    }
}

/// The text at `start`, up to a NUL or `limit` bytes.
pub(crate) fn read_string(
    read: impl Fn(u64, &mut [u8]) -> Result<(), Fault>,
    start: u64,
    limit: usize,
) -> Result<String, Fault> {
    // Aligned pieces never cross into a page that the string does not reach.
    const PIECE: usize = 64;
    let mut bytes = Vec::new();
    while bytes.len() < limit {
        let addr = start.wrapping_add(bytes.len() as u64);
        let piece = &mut [0; PIECE][..(PIECE - addr as usize % PIECE).min(limit - bytes.len())];
        read(addr, piece)?;
        bytes.extend(piece.iter().take_while(|byte| **byte != 0));
        if piece.contains(&0) {
            break;
        }
    }
    Ok(text::reversible(&bytes))
}

fn boolean(holds: bool) -> Value {
    Value::Signed(holds.into())
}

fn low_bits(value: &Value) -> Result<u64, Fault> {
    match value {
        Value::Vector(bits) => Ok(*bits as u64),
        Value::Bytes(bytes) => Ok(little_endian(bytes)),
        other => other.as_u64().ok_or(UNAVAILABLE),
    }
}

fn cast(int: Int, bits: u64) -> Value {
    if int.signed { Value::Signed(int.narrow(bits) as i64) } else { Value::Unsigned(int.narrow(bits)) }
}

fn is_signed(value: &Value) -> bool {
    matches!(value, Value::Signed(_) | Value::Enum(..))
}

fn as_float(value: &Value) -> Option<f64> {
    match value {
        Value::Float(number) => Some(*number),
        _ if is_signed(value) => Some(value.as_u64()? as i64 as f64),
        _ => Some(value.as_u64()? as f64),
    }
}

fn binary<I, E: Env<I>>(operator: Binary, [left, right]: &[Expr<I>; 2], env: &E) -> Result<Value, Fault> {
    let accepts: fn(Option<Ordering>) -> bool = match operator {
        Binary::Or => return Ok(boolean(left.holds(env)? || right.holds(env)?)),
        Binary::And => return Ok(boolean(left.holds(env)? && right.holds(env)?)),
        Binary::Equal => |order| order.is_some_and(Ordering::is_eq),
        Binary::NotEqual => |order| order.is_none_or(Ordering::is_ne),
        Binary::Less => |order| order.is_some_and(Ordering::is_lt),
        Binary::LessOrEqual => |order| order.is_some_and(Ordering::is_le),
        Binary::Greater => |order| order.is_some_and(Ordering::is_gt),
        Binary::GreaterOrEqual => |order| order.is_some_and(Ordering::is_ge),
        _ => return arithmetic(operator, &left.evaluate(env)?, &right.evaluate(env)?),
    };
    match (left.evaluate(env), right.evaluate(env)) {
        (Ok(left), Ok(right)) => Ok(boolean(accepts(compare(&left, &right)))),
        _ if E::LENIENT => Ok(boolean(false)),
        (Err(fault), _) | (_, Err(fault)) => Err(fault),
    }
}

/// `None` for values of kinds that have no order between them.
fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    let wide =
        |value: &Value| if let Value::Vector(bits) = value { Some(*bits) } else { value.as_u64().map(u128::from) };
    match (left, right) {
        (Value::Text(left) | Value::Enum(_, left), Value::Text(right)) => Some(left.cmp(right)),
        (Value::Bytes(left), Value::Bytes(right)) => Some(left.cmp(right)),
        (Value::Bytes(left), Value::Text(right)) => Some(text::hex(left).cmp(&right.to_ascii_lowercase())),
        (Value::Text(_), Value::Bytes(_) | Value::Enum(..)) => compare(right, left).map(Ordering::reverse),
        (Value::Float(_), _) | (_, Value::Float(_)) => as_float(left)?.partial_cmp(&as_float(right)?),
        _ if is_signed(left) && is_signed(right) => Some((left.as_u64()? as i64).cmp(&(right.as_u64()? as i64))),
        _ => Some(wide(left)?.cmp(&wide(right)?)),
    }
}

fn arithmetic(operator: Binary, left: &Value, right: &Value) -> Result<Value, Fault> {
    if let (Value::Vector(bits), Binary::ShiftRight, Some(count)) = (left, operator, right.as_u64()) {
        return Ok(Value::Vector(bits.unbounded_shr(count.min(128) as u32)));
    } else if matches!(left, Value::Float(_)) || matches!(right, Value::Float(_)) {
        let (a, b) = as_float(left).zip(as_float(right)).ok_or(UNAVAILABLE)?;
        return match operator {
            Binary::Add => Ok(Value::Float(a + b)),
            Binary::Subtract => Ok(Value::Float(a - b)),
            Binary::Multiply => Ok(Value::Float(a * b)),
            Binary::Divide => Ok(Value::Float(a / b)),
            _ => Err(UNAVAILABLE),
        };
    }
    let (a, b) = (low_bits(left)?, low_bits(right)?);
    let signed = is_signed(left) && (is_signed(right) || matches!(operator, Binary::ShiftLeft | Binary::ShiftRight));
    let count = b.min(64) as u32;
    let bits = match operator {
        Binary::Divide | Binary::Remainder if b == 0 => return Err(FaultKind::DivisionByZero.into()),
        Binary::Divide if signed => (a as i64).wrapping_div(b as i64) as u64,
        Binary::Remainder if signed => (a as i64).wrapping_rem(b as i64) as u64,
        Binary::ShiftRight if signed => (a as i64).unbounded_shr(count) as u64,
        Binary::Divide => a / b,
        Binary::Remainder => a % b,
        Binary::ShiftRight => a.unbounded_shr(count),
        Binary::ShiftLeft => a.unbounded_shl(count),
        Binary::Add => a.wrapping_add(b),
        Binary::Subtract => a.wrapping_sub(b),
        Binary::Multiply => a.wrapping_mul(b),
        Binary::BitAnd => a & b,
        Binary::BitOr => a | b,
        _ => a ^ b,
    };
    Ok(cast(Int { bits: 64, signed }, bits))
}
