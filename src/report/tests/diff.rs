use fastrand::Rng;
use serde_json::{Value, json};

use super::written;
use crate::recording::fixture::{self, Fixture};
use crate::recording::{Detail, Header, Phase, Place, Recording, Row, Task};
use crate::report::Filter;
use crate::report::diff::{Diff, Options};

fn compare(a: &Recording, b: &Recording, ignores_addresses: bool) -> Value {
    let options = Options { filter: Filter::new(), ignores_addresses, ignored: Vec::new() };
    serde_json::from_str(&written(|out| Diff::new([a, b], &options)?.write_json(usize::MAX, out))).unwrap()
}

/// Each of `tracks` is a task's values. The seed decides the interleaving, the times, the ids and where the code lies.
fn run(seed: u64, tracks: &[Vec<u64>]) -> Recording {
    let (mut fixture, mut random, mut time_ns) = (Fixture::new(Header::default()), Rng::with_seed(seed), 0);
    let (probe, field) = (fixture.probe("f"), fixture.field("n"));
    let row = fixture.site(probe, 0x1000 + 16 * seed, "f", Phase::Before);
    let mut turns =
        Vec::from_iter(tracks.iter().enumerate().flat_map(|(index, values)| values.iter().map(move |_| index)));
    let mut rest = Vec::from_iter(tracks.iter().map(|values| values.iter()));
    random.shuffle(&mut turns);
    for index in turns {
        let id = 10 * seed as u32 + index as u32 + 1;
        let (details, value) =
            (vec![Detail::Task(Task { pid: id, tid: id, comm: format!("task{index}") })], *rest[index].next().unwrap());
        time_ns += random.u64(..100);
        fixture
            .row(time_ns, Row { vcpu: random.u32(..2), values: vec![(field, value.into())], details, ..row.clone() });
    }
    fixture.finish()
}

#[test]
fn each_task_parts_where_its_sequence_does_however_they_interleave() {
    for seed in 0..24 {
        let random = &mut Rng::with_seed(seed);
        // The longest takes two passes to narrow down.
        let first = [0, 1, 50, 9000].map(|length| Vec::from_iter((0..length).map(|_| random.u64(..3))));
        let second = first.clone().map(|mut values| {
            let at = random.usize(..=values.len());
            match random.u8(..4) {
                0 => values.insert(at, random.u64(..4)),
                1 => values.truncate(at),
                2 => values[at..].reverse(),
                _ => {}
            }
            values
        });
        let differing = first.iter().zip(&second).enumerate().filter(|(_, (a, b))| a != b);
        let expected = differing.map(|(index, (a, b))| {
            let equal = a.iter().zip(b).take_while(|(a, b)| a == b).count();
            let [a, b] = [a, b].map(|values| values.get(equal).map(|value| format!("{value:#x}")));
            json!([format!("task{index}"), equal, a, b])
        });
        let diff = compare(&run(seed, &first), &run(seed + 1, &second), false);
        let found = diff["partings"].as_array().unwrap().iter();
        let mut found = Vec::from_iter(found.map(|it| {
            json!([
                it["track"].as_str().unwrap()[..5],
                it["equal_records"],
                it["a"]["values"]["n"],
                it["b"]["values"]["n"]
            ])
        }));
        found.sort_by_key(Value::to_string);
        assert_eq!((found, &diff["differ"]), (Vec::from_iter(expected), &json!(first != second)), "seed {seed}");
    }
}

#[test]
fn counts_and_values_are_compared_and_addresses_only_if_wanted() {
    let [a, b] = [vec![0, 7, 0x20_0000], vec![0, 7, 0x30_0000]].map(|values| run(1, &[values]));
    let diff = compare(&a, &b, false);
    assert_eq!(
        json!([diff["counts"], diff["values"][0]["a"], diff["values"][0]["b"]]),
        json!([[], ["0x200000"], ["0x300000"]])
    );
    assert_eq!(compare(&a, &b, true)["differ"], false);
    let diff = compare(&a, &run(1, &[vec![0, 7, 0, 0]]), true);
    assert_eq!(
        json!([diff["partings"][0]["values"], diff["counts"][0]["a"], diff["counts"][0]["b"]]),
        json!([["n"], 3, 4])
    );
}

/// Writes in `f`, whose entry has no probe, each at an offset and on a line.
fn writes(places: &[(u64, u32)]) -> Fixture {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("watch");
    let row = fixture.site(probe, 0, "", Phase::Write);
    for (time_ns, &(offset, line)) in (1..).zip(places) {
        let (symbol, line) = (format!("f+{offset:#x}"), Some(line));
        let place = fixture.place(Place { symbol, line, ..fixture::place(0x100 + offset, "f") });
        fixture.row(time_ns, Row { place, ..row.clone() });
    }
    fixture
}

#[test]
fn lines_may_move_in_a_function_whose_entry_is_unknown() {
    let differ =
        |places| compare(&writes(&[(4, 10), (20, 12)]).finish(), &writes(places).finish(), false)["differ"] == true;
    assert_eq!([differ(&[(4, 15), (20, 17)]), differ(&[(4, 15), (24, 18)])], [false, true]);
}

#[test]
fn a_recording_that_is_only_cut_short_is_not_known_to_differ() {
    let (whole, options) = (
        writes(&[(4, 1), (8, 2)]).finish(),
        Options { filter: Filter::new(), ignores_addresses: false, ignored: vec![] },
    );
    let is_certain = |other: Recording| Diff::new([&whole, &other], &options).unwrap().is_certain();
    let cut = |places| fixture::open(&writes(places).bytes()).unwrap();
    assert_eq!(
        [cut(&[(4, 1)]), cut(&[(4, 1), (9, 3)]), writes(&[(4, 1)]).finish()].map(is_certain),
        [false, true, true]
    );
}
