//! The opcodes are those of the appendix "The GDB Agent Expression Mechanism". tests/kvm/debugger.rs has GDB's own bytecode.

use super::*;
use crate::expr::{Env, Space};
use crate::value::{Fault, Value};

/// Its registers, and memory in which each byte is its address.
struct Machine([u64; 2]);

impl Env<usize> for Machine {
    const LENIENT: bool = false;

    fn input(&self, number: &usize) -> Result<Value, Fault> {
        Ok(Value::Unsigned(self.0[*number]))
    }

    fn read(&self, _: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        bytes.iter_mut().zip(0..).for_each(|(byte, offset)| *byte = (addr as u8).wrapping_add(offset));
        Ok(())
    }
}

fn translate(code: &[u8]) -> Option<Expr<usize>> {
    any_of(&[code.into()], &|number| (number < 2).then_some(Expr::Input(number)))
}

/// Runs `code` with the two registers on the stack.
fn run(code: &[u8], registers: [i64; 2]) -> i64 {
    let expr = translate(&[&[0x26, 0, 0, 0x26, 0, 1], code, &[0x27]].concat()).unwrap();
    expr.evaluate(&Machine(registers.map(|it| it as u64))).unwrap().as_u64().unwrap() as i64
}

#[test]
fn each_operation_computes_what_rust_does() {
    type Operation = fn(i64, i64) -> i64;
    let table: [(&[u8], Operation); 20] = [
        (&[0x02], i64::wrapping_add),
        (&[0x03], i64::wrapping_sub),
        (&[0x04], i64::wrapping_mul),
        (&[0x05], |a, b| a / b),
        (&[0x06], |a, b| (a as u64 / b as u64) as i64),
        (&[0x07], |a, b| a % b),
        (&[0x08], |a, b| (a as u64 % b as u64) as i64),
        (&[0x22, 3, 0x09], |_, b| b << 3),
        (&[0x22, 3, 0x0a], |_, b| b >> 3),
        (&[0x22, 3, 0x0b], |_, b| (b as u64 >> 3) as i64),
        (&[0x0f, 0x0e], |a, b| (a & b == 0).into()),
        (&[0x10, 0x12], |a, b| !(a | b)),
        (&[0x14], |a, b| (a < b).into()),
        (&[0x15], |a, b| ((a as u64) < b as u64).into()),
        (&[0x16, 8, 0x2b, 0x2a, 16, 0x11], |a, b| b as i8 as i64 ^ a as u16 as i64),
        (&[0x29, 0x18], |a, _| u16::from_le_bytes([a as u8, (a as u8).wrapping_add(1)]).into()),
        (&[0x28, 0x02, 0x32, 1, 0x13], |a, b| (b.wrapping_mul(2) == a).into()),
        (&[0x23, 1, 0, 0x33, 0x03, 0x03], |a, b| 256_i64.wrapping_sub(a.wrapping_sub(b))),
        // A negative result of one operation is unsigned to the next, unless that says otherwise.
        (&[0x16, 8, 0x2b, 0x16, 8, 0x15], |a, b| ((b as i8 as u64) < a as i8 as u64).into()),
        (&[0x14, 0x20, 0, 15, 0x22, 7, 0x21, 0, 17, 0x22, 9], |a, b| if a < b { 9 } else { 7 }),
    ];
    let numbers = [-300, -2, -1, 1, 2, 4, 200, 0x1234_5678_9abc, i64::MAX];
    for (code, expected) in table {
        for (a, b) in numbers.into_iter().flat_map(|a| numbers.map(|b| (a, b))) {
            assert_eq!(run(code, [a, b]), expected(a, b), "{code:x?} of {a} and {b}");
        }
    }
}

#[test]
fn any_bytes_give_a_small_expression_or_none() {
    let doubling = [&[0x26, 0, 0][..], &[0x28, 0x02].repeat(60), &[0x27]].concat();
    let endless = [0x21, 0, 0];
    assert!(translate(&doubling).is_none() && translate(&endless).is_none());
    let (mut random, mut translated) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let noise = Vec::from_iter((0..random.usize(..8)).map(|_| random.u8(..0x35)));
        if let Some(expr) = translate(&[&[0x26, 0, 0, 0x26, 0, 1, 0x28], &noise[..], &[0x27]].concat()) {
            assert!(expr.size() <= MAX_SIZE);
            translated += u32::from(expr.evaluate(&Machine([random.u64(..), 0])).is_ok());
        }
    }
    assert!(translated > 1000, "{translated}");
}
