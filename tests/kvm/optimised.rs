//! Counts, values and coverage of optimised code.

use std::collections::BTreeMap;

use serde_json::json;

use crate::harness::Ring::Ring3;
use crate::harness::{Guest, Trial};

const SOURCE: &str = include_str!("../../guest-tests/compiled/optimised.c");

pub fn tests() -> Vec<Trial> {
    tests![
        a_name_and_a_line_count_every_inlined_call["optimised-O0", "optimised-O2"],
        a_line_without_code_where_two_ways_meet_gets_a_note,
        a_return_shows_the_arguments_of_its_call["optimised-O0", "optimised-O2"],
        coverage_tells_the_lines_that_ran["optimised-O0", "optimised-O2"],
    ]
}

fn lines_with(text: &str) -> Vec<u64> {
    SOURCE.lines().zip(1..).filter(|(line, _)| line.contains(text)).map(|(_, number)| number).collect()
}

fn a_name_and_a_line_count_every_inlined_call(guest: &str) {
    let line = format!("name = 'line', at = 'optimised.c:{}'", lines_with("total += step")[0]);
    let run = Guest::plain(guest, Ring3)
        .probe("at = 'tally', when = 'call', capture = ['step']")
        .probe(line)
        .passes()
        .by_its_mechanism();
    let entries = run.report(&["--phase", "enter"]);
    assert_eq!([entries.len() as u64, run.of("line").len() as u64], [run.said("calls"); 2]);
    assert_eq!(entries.iter().map(|record| record.int("step")).sum::<u64>(), run.said("total"));
    assert_eq!(run.ask(&["calls", "trace.gflow", "--function", "tally"]).matches("tally(").count(), entries.len());
    assert!(run.json(&["--phase", "enter"]).iter().all(|record| record["never_returned"] != true));
}

/// The line table does not say which of the ways the line is on.
fn a_line_without_code_where_two_ways_meet_gets_a_note() {
    let notes = |text: &str| {
        let line = format!("optimised.c:{}", lines_with(text)[0]);
        let run = Guest::plain("optimised-O2", Ring3).probe(format!("at = '{line}'")).passes();
        (run.records().len(), run.info["notes"].to_string().contains(&format!("the count of `{line}` may not be")))
    };
    assert!(notes("sum = same(sum)").1);
    assert_eq!(notes("sink = sum"), (10, false));
}

fn a_return_shows_the_arguments_of_its_call(guest: &str) {
    let probe = "at = 'spoils', when = 'call', capture_return = ['f', 'seventh', 'factor', 'retval']";
    let run = Guest::plain(guest, Ring3).probe(probe).passes();
    assert_eq!(run.of("spoils")[1].values, json!({"f": "6", "seventh": "70", "factor": "0.5", "retval": "45.5"}));
}

fn coverage_tells_the_lines_that_ran(guest: &str) {
    let run = Guest::plain(guest, Ring3).probe("at = 'guarded', when = 'blocks', count_only = true").passes();
    let lcov = run.ask(&["export", "trace.gflow", "--format", "lcov", "-o", "-"]);
    let count = |line: &str| {
        let (number, count) = line.strip_prefix("DA:")?.split_once(',')?;
        Some((number.parse::<u64>().ok()?, count.parse::<u64>().ok()?))
    };
    let counts = BTreeMap::from_iter(lcov.lines().filter_map(count));
    assert!(lines_with("/* runs").iter().all(|line| counts[line] > 0), "{lcov}");
    assert!(lines_with("/* never runs").iter().all(|line| counts.get(line).is_none_or(|count| *count == 0)), "{lcov}");
    assert_eq!(counts[&lines_with("sink = 1;")[0]], 0);
}
