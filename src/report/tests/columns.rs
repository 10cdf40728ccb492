//! Counting by whole columns, against the test's own arithmetic.

use fastrand::Rng;

use crate::recording::fixture::Fixture;
use crate::recording::{Header, Phase, Row};
use crate::report::Filter;
use crate::value::Value;

/// An unsigned `u` and a signed `s`, which the rows of the second probe lack.
type Plain = (u64, Option<i64>);

#[test]
fn conditions_on_integers_count_what_rust_counts() {
    let (mut random, mut fixture) = (Rng::with_seed(1), Fixture::new(Header::default()));
    let rows = ["both", "one"].map(|name| {
        let probe = fixture.probe(name);
        fixture.site(probe, 0x1000, name, Phase::Before)
    });
    let [u, s] = ["u", "s"].map(|name| fixture.field(name));
    let plain = Vec::from_iter((0..3000).map(|time_ns| {
        let it: Plain = (random.i64(-9..40) as u64, (random.u8(..4) > 0).then(|| random.i64(-20..20)));
        let values = [(u, Value::Unsigned(it.0))].into_iter().chain(it.1.map(|it| (s, Value::Signed(it)))).collect();
        fixture.row(time_ns, Row { values, ..rows[usize::from(it.1.is_none())].clone() });
        if time_ns % 700 == 0 {
            fixture.end_segment();
        }
        it
    }));
    let recording = fixture.finish();
    type Holds = fn(Plain) -> bool;
    let cases: [(&str, Holds); 12] = [
        ("u", |(u, _)| u != 0),
        ("u > 30", |(u, _)| u > 30),
        ("s < -3", |(_, s)| s.is_some_and(|s| s < -3)),
        ("s != 2", |(_, s)| s.is_some_and(|s| s != 2)),
        ("!(s >= 2)", |(_, s)| s.is_none_or(|s| s < 2)),
        ("s <= u", |(u, s)| s.is_some_and(|s| s as u64 <= u)),
        ("-s == 4 || ~u == 1", |(u, s)| s == Some(-4) || !u == 1),
        ("s >> 2 == -2 && u >> 60 == 0", |(u, s)| s.is_some_and(|s| s >> 2 == -2) && u >> 60 == 0),
        ("(s * 3 + 1 ^ 5) % 4 == -1", |(_, s)| s.is_some_and(|s| ((s * 3 + 1) ^ 5) % 4 == -1)),
        ("((u << 1 | 1) & 12) - u / 3 == 4", |(u, _)| ((u << 1 | 1) & 12).wrapping_sub(u / 3) == 4),
        ("i8(u * 9) < 0", |(u, _)| (u.wrapping_mul(9) as i8) < 0),
        ("40 / s == -5", |(_, s)| s.and_then(|s| 40_i64.checked_div(s)) == Some(-5)),
    ];
    for ((text, holds), (other_text, other)) in cases.into_iter().zip(cases.into_iter().cycle().skip(5)) {
        let count = |filter: Filter, passes: &dyn Fn(Plain) -> bool| {
            let expected = plain.iter().filter(|it| passes(**it)).count() as u64;
            assert_eq!(recording.count(&filter).unwrap(), expected, "{filter:?}");
            assert_eq!(recording.stats(&filter).unwrap().sites.iter().map(|(_, it)| it.hits).sum::<u64>(), expected);
            expected
        };
        let filter = || Filter::new().condition(text);
        assert!((1..3000).contains(&count(filter(), &holds)), "{text} shows nothing");
        count(filter().condition(other_text), &|it| holds(it) && other(it));
        count(filter().condition(other_text).any().invert(), &|it| !holds(it) && !other(it));
        count(filter().probe("one").any(), &|it| holds(it) || it.1.is_none());
    }
}
