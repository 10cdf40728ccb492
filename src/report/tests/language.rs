//! A recording with every kind of value, and random filters for it. Some have mistakes.

use fastrand::Rng;

use crate::fields::{Kind, Part, Slot, TypeLayout};
use crate::recording::fixture::{self, Fixture};
use crate::recording::{Detail, Header, Phase, Place, Recording, Row, Task};
use crate::value::{FaultKind, Value};

const TEXTS: [&str; 7] = ["disk", "Disk", "", "a  b", "READ", "é\u{1f600}", "\u{ff5e}"];
const NAMES: &str = "size|size|retval|retval|owner|kind|ratio|head|xmm0|XMM0|u64[rdi + 8]|u64[RDI+8]|`u64[rdi + 8]`|$xmm0|q->pid|q->name|q->times[1]|\
    (*q).times|*q|q->next|values.id|id|seq|time_ns|vcpu|module|probe|phase|addr|symbol|function|file|line|parent|depth|caller|duration_ns|\
    overhead_ns|net_ns|never_returned|tracing_stopped|stack_cut|pid|tid|comm|range|correlation|error|alloc|Heap::free";
const LITERALS: &str = r#"0|1|2|3|64|-1|1_024|0X40|0b11|0o7|0xffffffffffffffff|9223372036854775807|0.5|1.e1|100us|1.5ms|3ns|"disk"|'Disk'|""|"a  b"|"READ"|"00FF"|"alloc"|"return"|"é😀"|"a\"\q""#;
const OPERATORS: [&str; 26] = [
    "==", "==", "==", "!=", "<", "<=", ">", ">=", "&&", "&&", "&&", "||", "||", "+", "-", "*", "/", "%", "&", "|", "^",
    "<<", ">>", " ==", ">= ", " < ",
];
const MISTAKES: &str = r#"=|(|)|"|`|[|]|.|->|,|?|:|sise|Onwer|007|1x|1.2.3|99999999999999999999|q->nmae|q->times[2]|str(size)|(int)size|(a *)|sizeof(struct a)|offsetof(a, b)|container_of(a, b, c)|u8(1, 2)|&|é|a::fre|%|  "#;

fn pick<'a>(random: &mut Rng, list: &'a str) -> &'a str {
    random.choice(Vec::from_iter(list.split('|'))).unwrap()
}

pub fn expression(random: &mut Rng, depth: u32) -> String {
    let inner = |random: &mut Rng| expression(random, depth - 1);
    match random.u8(..if depth == 0 { 3 } else { 24 }) {
        0 | 1 => pick(random, NAMES).into(),
        2 => pick(random, LITERALS).into(),
        3 => format!("{}{}", pick(random, "!|-|~"), inner(random)),
        4 | 5 => format!("({})", inner(random)),
        6 | 7 => format!("{}({})", pick(random, "u8|i8|I16|u32|i64|f32|f64"), inner(random)),
        8 => format!("{} ? {} : {}", inner(random), inner(random), inner(random)),
        9..=13 => format!("{} {} {}", pick(random, NAMES), OPERATORS[random.usize(..8)], pick(random, LITERALS)),
        _ => format!("{}{}{}", inner(random), random.choice(OPERATORS).unwrap(), inner(random)),
    }
}

/// With a stray token somewhere.
pub fn mistyped(random: &mut Rng) -> String {
    let mut text = expression(random, 2);
    text.insert_str(text.floor_char_boundary(random.usize(..=text.len())), pick(random, MISTAKES));
    text
}

/// `struct { int pid; char name[4]; short times[2]; void *next; }`.
pub fn layout() -> TypeLayout {
    let member = |name: &str, part, offset: u64| (name.to_owned(), Slot { part, bit_offset: 8 * offset, bits: None });
    let whole =
        Kind::Struct(vec![member("pid", 0, 0), member("name", 1, 4), member("times", 3, 8), member("next", 4, 16)]);
    let (int, short) = (Kind::Integer { signed: true }, Kind::Integer { signed: false });
    let parts = [(4, int), (4, Kind::Text), (2, short), (4, Kind::Array(2)), (8, Kind::Pointer), (24, whole)];
    TypeLayout { parts: parts.map(|(size, kind)| Part { size, kind }).into() }
}

pub fn recording() -> Recording {
    let (mut fixture, random) = (Fixture::new(Header { cpus: 2, ..Header::default() }), &mut Rng::with_seed(1));
    let [calls, hits] = ["alloc", "store"].map(|name| fixture.probe(name));
    let [enter, leave] = [Phase::Enter, Phase::Return].map(|phase| fixture.site(calls, 0x1000, "alloc", phase));
    let hit = fixture.site(hits, 0xffff_ffff_8000_0000, "Heap::free(void*)", Phase::Before);
    let caller = fixture.place(Place { file: Some("disk".into()), line: Some(3), ..fixture::place(0x2000, "READ") });
    let marker = fixture.site(hits, 0, "", Phase::Marker);
    let names = ["size", "retval", "owner", "kind", "ratio", "head", "xmm0", "u64[rdi + 8]", "id"];
    let ([size, retval, owner, kind, ratio, head, xmm, load, id_field], queue) =
        (names.map(|it| fixture.field(it)), fixture.typed_field("*q", layout()));
    for id in 1..=40 {
        let number =
            |random: &mut Rng| random.choice([0, 1, 2, 3, 64, 1024, 100_000, 1 << 53 | 1, 1 << 63, u64::MAX]).unwrap();
        let text = |random: &mut Rng| random.choice(TEXTS).unwrap();
        let or_fault = |random: &mut Rng, value: Value| {
            if random.u8(..8) == 0 { FaultKind::NotMapped.at(8).into() } else { value }
        };
        let (vcpu, time_ns) = (random.u32(..2), id << 20);
        let mut details =
            vec![Detail::Id(id), Detail::Depth(random.u32(..3)), Detail::Caller(crate::addr::VirtAddr(0x2000), caller)];
        details.extend(random.bool().then(|| Detail::Task(Task { pid: 1, tid: 2, comm: text(random).into() })));
        details.extend(random.bool().then_some(Detail::Parent(id - 1)));
        let values = [
            (size, number(random).into()),
            (owner, text(random).into()),
            (kind, Value::Enum(random.i64(-1..3), text(random).into())),
        ];
        let values = values.map(|(field, value)| (field, or_fault(random, value))).into();
        fixture.row(time_ns, Row { vcpu, values, details: details.clone(), ..enter.clone() });

        let bytes = [
            &[random.u8(..3), 0, 0, 0][..],
            random.choice([b"disk", b"a\xff\0b"]).unwrap(),
            &[1, 0, random.u8(..4), 0, 0, 0, 0, 0],
            &0x1004u64.to_le_bytes(),
        ];
        let values = [
            (ratio, Value::Float(random.choice([0.0, 0.1, 0.5, -3.0, 1e30, f64::NAN, f64::NEG_INFINITY]).unwrap())),
            (head, [0, 0xff, 1][..random.usize(..4)].to_vec().into()),
            (xmm, Value::Vector(u128::from(number(random)) << (64 * random.u8(..2)))),
            (load, number(random).into()),
            (id_field, number(random).into()),
            (queue, bytes.concat().into()),
        ];
        fixture.row(
            time_ns + 1,
            Row { vcpu, values: values.map(|(field, value)| (field, or_fault(random, value))).into(), ..hit.clone() },
        );
        let stamps = vec![
            Detail::Range(text(random).into()),
            Detail::Correlation(number(random)),
            Detail::Error(text(random).into()),
        ];
        fixture
            .row(time_ns + 2, Row { vcpu, details: stamps, place: caller.filter(|_| random.bool()), ..marker.clone() });
        if id % 7 == 0 {
            fixture.never_returned(id);
            continue;
        }
        details.extend(
            [Detail::Duration(random.u64(..200_000))]
                .into_iter()
                .chain(random.bool().then_some(Detail::Overhead(1024))),
        );
        fixture.row(
            time_ns + 3,
            Row { vcpu, values: vec![(retval, Value::Signed(number(random) as i64))], details, ..leave.clone() },
        );
    }
    fixture.finish()
}
