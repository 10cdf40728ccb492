use super::{tree_lines, written};
use crate::recording::fixture::{self, Fixture};
use crate::recording::{Detail, Header, Phase, Recording, Row};
use crate::report::{CallTree, Filter};

/// Name, vCPU, the number of the parent, and the times of enter and return. Calls are numbered from 1.
type Call = (&'static str, u32, Option<u64>, u64, Option<u64>);

/// Each call captures its number as `n` and returns ten times that. A tenth of each duration is the tracer's.
fn recording(calls: &[Call]) -> Recording {
    let mut fixture = Fixture::new(Header::default());
    let (probe, n, retval, mut rows) = (fixture.probe("*"), fixture.field("n"), fixture.field("retval"), Vec::new());
    for (id, &(name, vcpu, parent, start, end)) in (1..).zip(calls) {
        let mut details: Vec<_> = [Detail::Id(id)].into_iter().chain(parent.map(Detail::Parent)).collect();
        let enter = fixture.site(probe, id << 4, name, Phase::Enter);
        rows.push((start, Row { vcpu, values: vec![(n, id.into())], details: details.clone(), ..enter }));
        let Some(end) = end else {
            fixture.never_returned(id);
            continue;
        };
        details.extend([Detail::Duration(end - start), Detail::Overhead((end - start) / 10)]);
        let leave = fixture.site(probe, id << 4, name, Phase::Return);
        rows.push((end, Row { vcpu, values: vec![(retval, (id as i64 * 10).into())], details, ..leave }));
    }
    rows.sort_by_key(|(time, _)| *time);
    rows.into_iter().for_each(|(time, row)| fixture.row(time, row));
    fixture.finish()
}

const PROGRAM: &[Call] = &[
    ("main", 0, None, 0, Some(900)),
    ("parse", 0, Some(1), 100, Some(400)),
    ("read", 0, Some(2), 200, Some(250)),
    ("throw", 0, Some(1), 500, None),
    ("read", 0, Some(4), 600, Some(670)),
    ("read", 1, None, 210, Some(220)),
];

#[test]
fn the_tree_shows_arguments_results_and_durations() {
    let recording = recording(PROGRAM);
    let lines = |tree| tree_lines(&recording, tree);
    let whole = [
        "vCPU 0",
        "           main(n=0x1) {",
        "             parse(n=0x2) {",
        "     50ns      read(n=0x3) = 30",
        "    300ns    } parse = 20",
        "             throw(n=0x4)  (never returned)",
        "     70ns      read(n=0x5) = 50",
        "    900ns  } main = 10",
        "vCPU 1",
        "     10ns  read(n=0x6) = 60",
    ];
    assert_eq!(lines(CallTree::default()), whole);
    assert_eq!(lines(CallTree::default().depth(1)), ["vCPU 0", "    900ns  main(n=0x1) = 10", whole[8], whole[9]]);
    assert_eq!(
        lines(CallTree::default().function("pa*")),
        ["vCPU 0", "           parse(n=0x2) {", "     50ns    read(n=0x3) = 30", "    300ns  } parse = 20"]
    );
    let passing = |condition| lines(CallTree::new(Filter::new().condition(condition)));
    assert_eq!(passing("n == 5"), ["vCPU 0", "     70ns  read(n=0x5) = 50"]);
    assert_eq!(passing("retval == 20"), ["vCPU 0", "    300ns  parse(n=0x2) = 20"]);
}

#[test]
fn self_time_leaves_out_callees_even_if_they_are_filtered_or_never_return() {
    let recording = recording(PROGRAM);
    let stats = recording.stats(&Filter::new()).unwrap();
    let functions = stats.functions.iter().map(|(name, it)| {
        let numbers = [it.count, it.returned, it.total_ns, it.self_ns, it.overhead_ns, it.min_ns, it.p50_ns, it.max_ns];
        (name.as_str(), numbers)
    });
    let expected = [
        ("main", [1, 1, 900, 530, 90, 900, 900, 900]),
        ("parse", [1, 1, 300, 250, 30, 300, 300, 300]),
        ("read", [3, 3, 130, 130, 13, 10, 50, 70]),
        ("throw", [1, 0, 0, 0, 0, 0, 0, 0]),
    ];
    assert_eq!(functions.collect::<Vec<_>>(), expected);
    let edges: Vec<_> = stats.edges.iter().map(|(from, to, it)| (from.as_str(), to.as_str(), it.total_ns)).collect();
    assert_eq!(edges, [("main", "parse", 300), ("throw", "read", 70), ("parse", "read", 50), ("main", "throw", 0)]);
    assert_eq!(recording.stats(&Filter::new().at("main")).unwrap().functions, stats.functions[..1]);
}

#[test]
fn a_call_whose_enter_is_gone_has_the_same_self_time() {
    let later = fixture::copy(&recording(PROGRAM), &Filter::new().seq(2..));
    let stats = later.stats(&Filter::new().at("main")).unwrap();
    assert_eq!([stats.functions[0].1.count, stats.functions[0].1.self_ns], [1, 900 - 300 - 70]);
}

#[test]
fn percentiles_are_those_of_the_sorted_durations() {
    let mut random = fastrand::Rng::with_seed(3);
    for (count, tolerance) in [(1000, 0.0), (5000, 0.004)] {
        let mut durations: Vec<_> = (0..count).map(|_| random.u64(1..1_000_000)).collect();
        let calls: Vec<_> = durations.iter().map(|ns| ("f", 0, None, 0, Some(*ns))).collect();
        let stats = recording(&calls).stats(&Filter::new()).unwrap().functions[0].1;
        durations.sort_unstable();
        for (percent, found) in [(50, stats.p50_ns), (90, stats.p90_ns), (99, stats.p99_ns)] {
            let exact = durations[count * percent / 100 - 1];
            assert!(found.abs_diff(exact) as f64 <= exact as f64 * tolerance, "p{percent}: {found} for {exact}");
        }
    }
}

#[test]
fn a_histogram_counts_values_and_falls_back_to_ranges() {
    let recording = recording(PROGRAM);
    let histogram = recording.histogram(&Filter::new(), "n / 2").unwrap();
    assert_eq!(histogram.counts, [(1u64, 2), (2, 2), (0, 1), (3, 1)].map(|(value, count)| (value.into(), count)));
    let table = written(|out| histogram.write_table("n / 2", 3, None, out));
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|line| line.split_whitespace().take(2).collect()).collect();
    assert_eq!(rows, [["0", "1"], ["1", "2"], ["2..3", "3"]]);
}
