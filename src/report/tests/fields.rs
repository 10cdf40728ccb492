//! Layouts come from a file, and so may be damaged or built to do harm.

use fastrand::Rng;

use crate::fields::{Kind, Part, Slot, TypeLayout};
use crate::value::Value;

fn slot(part: u32) -> Slot {
    Slot { part, bit_offset: 0, bits: None }
}

#[test]
fn a_layout_that_multiplies_or_holds_itself_gives_no_fields() {
    let union = |part| Part { size: 8, kind: Kind::Struct(vec![("a".into(), slot(part)); 16]) };
    let nested = Vec::from_iter([Part { size: 8, kind: Kind::Pointer }].into_iter().chain((0..16).map(union)));
    let decode = |parts: &[Part]| TypeLayout { parts: parts.into() }.decode(&vec![0; 8].into(), &|_| None);
    assert!(decode(&nested[..3]).is_some());
    assert_eq!([decode(&nested), decode(&[union(0)]), decode(&[union(9)]), decode(&[])], [const { None }; 4]);
}

#[test]
fn what_lies_past_the_capture_is_marked() {
    let parts =
        vec![Part { size: 2, kind: Kind::Integer { signed: true } }, Part { size: 1 << 40, kind: Kind::Array(0) }];
    let decoded = TypeLayout { parts }.decode(&vec![1, 0, 0xfe, 0xff].into(), &|_| None);
    assert_eq!(decoded.unwrap().to_string(), "[1, -2, <too long>]");
}

#[test]
fn random_layouts_never_panic() {
    const ROUNDS: u64 = 20_000;
    let mut decoded = 0;
    for seed in 0..ROUNDS {
        let rng = &mut Rng::with_seed(seed);
        let number = |rng: &mut Rng| [0, 1, 4, 8, 16, rng.u64(..130), 1 << 61, u64::MAX][rng.usize(..8)];
        let slot = |rng: &mut Rng| Slot {
            part: rng.u32(..5),
            bit_offset: number(rng),
            bits: rng.bool().then(|| number(rng) as u32),
        };
        let part = |_| {
            let kind = match rng.u8(..9) {
                0 => Kind::Bytes,
                1 => Kind::Integer { signed: rng.bool() },
                2 => Kind::Float,
                3 => Kind::Pointer,
                4 => Kind::Enum { signed: rng.bool(), names: vec![(0, "A".into())] },
                5 => Kind::Text,
                6 => Kind::Array(rng.u32(..5)),
                7 => Kind::Struct(vec![("a".into(), slot(rng)), ("b".into(), slot(rng))]),
                _ => {
                    Kind::Variants { tag: Some(slot(rng)), all: vec![(rng.bool().then_some(0), "V".into(), slot(rng))] }
                }
            };
            Part { size: number(rng), kind }
        };
        let (layout, value) =
            (TypeLayout { parts: (0..4).map(part).collect() }, Value::Bytes(vec![0; rng.usize(..40)]));
        decoded += u64::from(layout.decode(&value, &|_| None).is_some());
        for path in [".a", "[1].b", ".a[18446744073709551615]", "é", ".b.a"] {
            layout.select(&value, layout.slot(path));
        }
    }
    assert!(0 < decoded && decoded < ROUNDS);
}
