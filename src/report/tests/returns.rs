//! A return sees the values of its own entry.

use super::{tree_lines, written};
use crate::addr::VirtAddr;
use crate::recording::fixture::{self, Fixture, seqs};
use crate::recording::{Detail, Header, Phase, Recording, Row};
use crate::report::diff::{Diff, Options};
use crate::report::hits::Arrivals;
use crate::report::{CallTree, Filter, Format, Weight};
use crate::value::Value;

const FAILED: &str = r#"path == "/nope" && retval < 0"#;

/// open("/nope") = -2 runs around open("/etc") = -13 and open("/nope") = 3, and each record has a segment of its own.
pub fn recording() -> Recording {
    let mut fixture = Fixture::new(Header { cpus: 2, ..Header::default() });
    let (probe, other, [path, retval, block]) =
        (fixture.probe("open"), fixture.probe("free"), ["path", "retval", "block"].map(|it| fixture.field(it)));
    let [enter, leave] = [Phase::Enter, Phase::Return].map(|phase| fixture.site(probe, 0x100, "open", phase));
    let steps: [(u64, Value); 6] = [
        (1, "/nope".into()),
        (2, "/etc".into()),
        (2, (-13i64).into()),
        (3, "/nope".into()),
        (3, 3i64.into()),
        (1, (-2i64).into()),
    ];
    for (time_ns, (id, value)) in (1..).zip(steps) {
        let mut details = Vec::from_iter([Detail::Id(id)].into_iter().chain((id > 1).then_some(Detail::Parent(1))));
        let (field, row) = if matches!(value, Value::Text(_)) { (path, &enter) } else { (retval, &leave) };
        details.extend((field == retval).then_some(Detail::Duration(if id == 1 { 5 } else { 1 })));
        fixture.row(time_ns, Row { values: vec![(field, value)], details, ..row.clone() });
        fixture.end_segment();
    }
    let freed = fixture.site(other, 0x200, "free", Phase::Before);
    fixture.row(9, Row { values: vec![(block, 64u64.into())], ..freed });
    fixture.finish()
}

#[test]
fn a_filter_joins_the_arguments_of_a_call_with_its_result() {
    let (recording, new) = (recording(), Filter::new);
    for (filter, expected) in [
        (new().condition(FAILED), &[6][..]),
        (new().condition(FAILED).seq(6..), &[6]),
        (new().condition(r#"path == "/nope""#).condition("retval > 0"), &[5]),
        (new().condition(r#"retval < 0 && !(path == "/nope")"#), &[3]),
        (new().condition(r#"path == "/etc""#).phase(Phase::Return), &[3]),
        // The entry stands for its call.
        (new().condition(r#"path == "/etc""#), &[2]),
        (new().condition(r#"path == "/etc" || retval == 3"#), &[2, 5]),
        (new().condition(FAILED).invert(), &[1, 2, 3, 4, 5, 7]),
    ] {
        assert_eq!(seqs(&recording, &filter), expected, "{filter:?}");
        assert_eq!(recording.count(&filter).unwrap(), expected.len() as u64, "{filter:?}");
    }
}

#[test]
fn so_does_every_command_and_export() {
    let (recording, filter) = (recording(), Filter::new().condition(FAILED));
    assert_eq!(
        tree_lines(&recording, CallTree::new(filter.clone())),
        ["vCPU 0", r#"      5ns  open(path="/nope") = -2"#]
    );
    let others = CallTree::new(Filter::new().condition(r#"path == "/nope""#).invert());
    assert_eq!(tree_lines(&recording, others), ["vCPU 0", r#"      1ns  open(path="/etc") = -13"#]);
    assert_eq!(recording.stats(&filter).unwrap().functions[0].1.total_ns, 5);
    let counts = |filter: &Filter| recording.histogram(filter, "path").unwrap().counts;
    assert_eq!(counts(&Filter::new().condition("retval < 0")), [("/etc".into(), 1), ("/nope".into(), 1)]);
    assert_eq!(counts(&Filter::new()), [("/nope".into(), 2), ("/etc".into(), 1)]);
    let of_path = |by| recording.histogram(&Filter::new().condition(r#"path == "/etc""#), by).unwrap().counts;
    assert_eq!([of_path("retval"), of_path("probe")], [[((-13i64).into(), 1)], [("open".into(), 1)]]);
    let options =
        Options { filter: Filter::new().condition(r#"path == "/etc""#), ignores_addresses: false, ignored: vec![] };
    assert_eq!(Diff::new([&recording; 2], &options).unwrap().records, [2; 2]);
    assert_eq!(Arrivals::count(&recording, &filter).unwrap().entered[&VirtAddr(0x100)], 1);
    for (weight, folded) in [(Weight::Calls, "open 3\n"), (Weight::Hits, "open 1\n")] {
        assert_eq!(written(|out| recording.profile(&filter, Some(weight))?.write_folded(out)), folded);
    }
    for format in [Format::Jsonl, Format::Csv, Format::Perfetto, Format::Html] {
        let text = String::from_utf8_lossy(&fixture::export(&recording, &filter, format)).into_owned();
        assert!(text.contains("/nope") && !text.contains("/etc"), "{format:?}");
    }
    assert_eq!(seqs(&fixture::copy(&recording, &filter), &filter), [6]);
}
