use std::fmt::Write;

use fastrand::Rng;

use super::types::{Member, Shape, Type, TypeId, Types};
use super::*;
use crate::symbols::tests::Workshop;
use crate::value::{Fault, FaultKind, Value};

/// Where the one page of memory is.
const PAGE: u64 = 0x1000;
const UNSIGNED: [&str; 2] = ["a", "b"];
const SIGNED: [&str; 2] = ["s", "t"];

/// `a` and `b` are unsigned, `s` and `t` signed, `node` points at a struct at [`PAGE`], and `pair` is one in a register.
struct Machine {
    operands: [u64; 4],
    page: Vec<u8>,
}

const SHORT: TypeId = TypeId(0);
const CHAR: TypeId = TypeId(1);
const STRING: TypeId = TypeId(2);
const NODE: TypeId = TypeId(3);
const POINTER: TypeId = TypeId(4);
const PAIR: TypeId = TypeId(5);
const ARRAY: TypeId = TypeId(6);
const STATE: TypeId = TypeId(7);
const ENDLESS: TypeId = TypeId(8);

impl Machine {
    fn new(operands: [u64; 4]) -> Self {
        let mut page = vec![0; 4096];
        #[rustfmt::skip]
        page[..32].copy_from_slice(&[
            0, 0x10, 0, 0, 0, 0, 0, 0,      // next: itself
            0xfd, 0x1f, 0, 0, 0, 0, 0, 0,   // name
            0xfe, 0xff, 0b0111_0100, 0,     // an anonymous pair: low = -2, and in bits 2 to 6, bits = -3
            1, 0, 2, 0, 3, 0,               // array
            1, 0, 0, 0, 0, 0,               // state
        ]);
        page[4093..].copy_from_slice(b"hi\0");
        Self { operands, page }
    }

    fn evaluate(&self, text: &str) -> Result<Value, Fault> {
        compile(text, self).unwrap_or_else(|mistake| panic!("{text}: {mistake:?}")).expr.evaluate(self)
    }
}

impl Types for Machine {
    fn describe(&self, id: TypeId) -> Type {
        let member = |name: &str, ty, byte: u64| Member { name: name.into(), ty, bit_offset: byte * 8, bits: None };
        let (size, shape) = match id {
            SHORT => (2, Shape::Int(Int { bits: 16, signed: true })),
            CHAR => (1, Shape::Char),
            STRING => (8, Shape::Pointer(Some(CHAR))),
            POINTER => (8, Shape::Pointer(Some(NODE))),
            PAIR => {
                let bits = Member { bit_offset: 18, bits: Some(5), ..member("bits", SHORT, 0) };
                (4, Shape::Record(vec![member("low", SHORT, 0), bits]))
            }
            ARRAY => (6, Shape::Array(SHORT)),
            STATE => (2, Shape::Enum(Int { bits: 16, signed: false }, [(1, "BUSY".into())].into())),
            ENDLESS => (0, Shape::Record(vec![member("", ENDLESS, 0)])),
            _ => {
                let members = [
                    ("next", POINTER, 0),
                    ("name", STRING, 8),
                    ("", PAIR, 16),
                    ("array", ARRAY, 20),
                    ("state", STATE, 26),
                    ("endless", ENDLESS, 28),
                ];
                (32, Shape::Record(members.map(|(name, ty, byte)| member(name, ty, byte)).into()))
            }
        };
        Type { size, shape }
    }

    fn name(&self, id: TypeId) -> String {
        format!("type{}", id.0)
    }
}

impl Scope for Machine {
    type Input = usize;
    const HAS_MEMORY: bool = true;

    fn resolve(&self, text: &str) -> Option<Binding<usize>> {
        let typed = |bits, ty| Some(Binding { ty: Some(ty), ..Expr::number(bits).into() });
        match text {
            "node" => typed(PAGE, POINTER),
            "pair" => typed(0x0074_fffe, PAIR),
            _ => UNSIGNED.iter().chain(&SIGNED).position(|name| *name == text).map(|index| Expr::Input(index).into()),
        }
    }

    fn unknown(&self, name: &str) -> String {
        format!("unknown name `{name}`")
    }

    fn types(&self) -> Option<&dyn Types> {
        Some(self)
    }
}

impl Env<usize> for Machine {
    const LENIENT: bool = false;

    fn input(&self, index: &usize) -> Result<Value, Fault> {
        let bits = self.operands[*index];
        Ok(if *index < UNSIGNED.len() { Value::Unsigned(bits) } else { Value::Signed(bits as i64) })
    }

    fn read(&self, _: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let found = self.page.get(addr.wrapping_sub(PAGE) as usize..).and_then(|rest| rest.get(..bytes.len()));
        found.map(|found| bytes.copy_from_slice(found)).ok_or(FaultKind::NotMapped.at(addr))
    }
}

/// Text that is both C and ours. It leaves precedence to the parser, and avoids what C leaves undefined.
fn random_expression(rng: &mut Rng, depth: u32) -> String {
    const OPERATORS: [&str; 14] = ["||", "&&", "|", "^", "&", "==", "!=", "<", "<=", ">", ">=", "+", "-", "*"];
    const LEAVES: [&str; 8] = ["a", "b", "s", "t", "s", "4294967296", "0x7fffffffffffffff", "0x8000000000000001"];
    let kind = if depth == 0 { 0 } else { rng.u32(1..12) };
    let operator = *rng
        .choice(match kind {
            0 => &LEAVES[..],
            1 => &["-", "~", "!"],
            2 => &["u64", "i64", "i8", "i32"],
            3 => &["/", "%"],
            4 => &["<<", ">>"],
            _ => &OPERATORS,
        })
        .unwrap();
    let mut part = || {
        let depth = rng.u32(..depth);
        random_expression(rng, depth)
    };
    // In C a truth value has 32 bits, so adding a 64-bit zero widens what is about to be shifted.
    match kind {
        0 => operator.into(),
        1 => format!("{operator} {}", part()),
        2 => format!("{operator}({})", part()),
        3 => format!("{} {operator} (({}) & ~2 | 1)", part(), part()),
        4 => format!("(({}) + (s - s) {operator} (({}) & 63))", part(), part()),
        5 => format!("({} ? i64({}) : i64({}))", part(), part(), part()),
        6 => format!("({})", part()),
        _ => format!("{} {operator} {}", part(), part()),
    }
}

#[test]
fn integer_expressions_agree_with_gcc() {
    let mut rng = Rng::with_seed(1);
    let mut source = String::from("#include <stdint.h>\n#include <stdio.h>\n#define u64(x) ((uint64_t)(x))\n");
    for bits in [8, 32, 64] {
        writeln!(source, "#define i{bits}(x) ((int64_t)(int{bits}_t)(x))").unwrap();
    }
    source += "#define SHOW(x) printf(\"%lu %d\\n\", u64(x), (__typeof__(x))-1 < 0)\nuint64_t a, b; int64_t s, t; int main() {\n";
    let cases = Vec::from_iter((0..1500).map(|_| {
        let operands = [(); 4].map(|()| {
            let edges = [0, 1, u64::MAX, 1 << 63, u64::MAX >> 1, rng.u64(..100), rng.u64(..)];
            rng.choice(edges).unwrap()
        });
        (operands, random_expression(&mut rng, 5))
    }));
    for ([a, b, s, t], text) in &cases {
        writeln!(source, "a = {a}u, b = {b}u, s = {s}u, t = {t}u; SHOW({text});").unwrap();
    }
    let shop = Workshop::new();
    shop.write("reference.c", source + "}");
    let output = shop.run("gcc -w -fwrapv reference.c && ./a.out");
    assert_eq!(output.lines().count(), cases.len());
    for ((operands, text), expected) in cases.iter().zip(output.lines()) {
        let value = Machine::new(*operands).evaluate(text).unwrap();
        let found = format!("{} {}", value.as_u64().unwrap(), u8::from(matches!(value, Value::Signed(_))));
        assert_eq!(found, expected, "{text} with {operands:x?}");
    }
}

#[test]
fn what_c_leaves_undefined_is_defined() {
    let machine = Machine::new([1, 0, 1 << 63, u64::MAX]);
    let results = ["s / t", "s % t", "s >> 64", "t << t"].map(|text| machine.evaluate(text).unwrap());
    assert_eq!(results, [i64::MIN, 0, -1, 0].map(Value::Signed));
}

#[test]
fn loads_and_typed_members() {
    let machine = Machine::new([PAGE, 0, 0, 0]);
    for (text, expected) in [
        ("u16[a + 4*4]", Value::Unsigned(0xfffe)),
        ("I16[$a + 0X10]", Value::Signed(-2)),
        ("bytes(a + 20, 3)", Value::Bytes(vec![1, 0, 2])),
        ("str(0x1ffd, 1)", Value::Text("h".into())),
        ("node->next->next->name", Value::Text("hi".into())),
        ("node->name == \"hi\" && node->name == 0x1ffd", Value::Signed(1)),
        ("(*node).low + pair.low", Value::Signed(-4)),
        ("node->bits * pair.bits", Value::Signed(9)),
        ("node->array[2]", Value::Signed(3)),
        ("&node[1].array", Value::Unsigned(PAGE + 32 + 20)),
        ("node->state", Value::Enum(1, "BUSY".into())),
        ("node->state == 'BUSY'", Value::Signed(1)),
    ] {
        assert_eq!(machine.evaluate(text), Ok(expected), "{text}");
    }
}

#[test]
fn a_fault_is_the_value_unless_it_is_never_reached() {
    let machine = Machine::new([65_537, 0, 0, 0]);
    for (text, expected) in [
        ("u8[b + 8] + 1", Err(FaultKind::NotMapped.at(8))),
        ("str(b) == 'x'", Err(FaultKind::NotMapped.at(0))),
        ("a % b", Err(FaultKind::DivisionByZero.into())),
        ("bytes(0x1000, a)", Err(FaultKind::TooLong.into())),
        ("b && u8[b]", Ok(Value::Signed(0))),
        ("a || u8[b]", Ok(Value::Signed(1))),
        ("b ? a / b : 7", Ok(Value::Signed(7))),
    ] {
        assert_eq!(machine.evaluate(text), expected, "{text}");
    }
}

#[test]
fn mistakes_mark_their_place_and_name_the_fix() {
    for (text, marked, fix) in [
        ("a + rxa", "rxa", "unknown name"),
        ("1 + u31[a]", "u31", "`u32`"),
        ("byte(a, 1)", "byte(a, 1)", "`bytes`"),
        ("node->nxet", "node->nxet", "`next`"),
        ("node->endless.x", "node->endless.x", "no member"),
        ("*a", "a", "u64[a]"),
        ("a = 1", "", "`==`"),
        ("a == 'x'", "'x'", "str(addr)"),
        ("a + 010", "010", "0o"),
        ("18446744073709551616", "18446744073709551616", "64-bit"),
        ("bytes(a, 65537)", "65537", "65536"),
    ] {
        let Mistake { message, span } = compile(text, &Machine::new([0; 4])).err().unwrap();
        assert!(&text[span] == marked && message.contains(fix), "{text}: {message}");
    }
}

#[test]
fn depth_and_length_are_limited() {
    let machine = Machine::new([0; 4]);
    let refusal = |text: String| compile(&text, &machine).err().map(|mistake| mistake.message);
    for (before, after) in [("(", ")"), ("-", ""), ("", "+1"), ("u8[", "]"), ("a?a:", ""), ("", "[0]")] {
        assert!(refusal(format!("{}a{}", before.repeat(1000), after.repeat(1000))).unwrap().contains("128 deep"));
    }
    assert_eq!(machine.evaluate(&format!("{}a{}", "1+(".repeat(120), ")".repeat(120))), Ok(Value::Unsigned(120)));
    assert_eq!(refusal(format!("{:4096}", "bytes(a, 65536)")), None);
    assert!(refusal(format!("{:4097}", "a")).unwrap().contains("4096 bytes"));
}

#[test]
fn mutated_text_never_panics() {
    const ROUNDS: u64 = 20_000;
    let pieces = Vec::from_iter(
        "( ) [ ] , . -> * & ? : :: ' \" ` \\ $ % é 漢 \0 \u{a0} == << 0x 1.5 1e9 9ms 99999999999s f32 u8 str bytes node pair name array endless sizeof( offsetof( container_of( var( per_cpu( struct const (int) (a*)".split(' '),
    );
    let typed =
        ["node->next[s].array[t] + f64[a]", "str(node->name, b) == 'hi'", "phys(a, b) ? pair.bits : 1.5 / s", ""];
    let mut accepted = 0;
    for seed in 0..ROUNDS {
        let mut rng = Rng::with_seed(seed);
        let start = if rng.bool() { random_expression(&mut rng, 3) } else { rng.choice(typed).unwrap().into() };
        let mut chars = Vec::from_iter(start.chars());
        for _ in 0..rng.u32(1..4) {
            let at = rng.usize(..=chars.len());
            chars.splice(at..chars.len().min(at + rng.usize(..3)), rng.choice(&pieces).unwrap().chars());
        }
        let (text, machine) =
            (String::from_iter(chars), Machine::new([PAGE, rng.u64(..) >> rng.u32(..64), 1 << 63, u64::MAX]));
        match compile(&text, &machine) {
            Ok(compiled) => accepted += u64::from(compiled.expr.evaluate(&machine).is_ok()),
            Err(mistake) => assert!(text.get(mistake.span).is_some(), "{text}"),
        }
    }
    assert!(0 < accepted && accepted < ROUNDS);
}
