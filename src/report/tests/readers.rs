//! Each export in a program that is not ours. scripts/readers installs those programs and runs these tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::tempdir;

use super::block;
use super::generated::{self, FUNCTIONS, MARKUP};
use crate::addr::VirtAddr;
use crate::recording::fixture::Fixture;
use crate::recording::{FunctionGraph, GraphBlock, Header, Phase, Recording, Row};
use crate::report::{Filter, Format};

pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The rows that `reader` gives for each of `queries` on `path`.
fn ask<const N: usize>(reader: &str, path: &Path, queries: [&str; N]) -> [Value; N] {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/readers/ask.py");
    let answers = output(Command::new("python3").args([script, reader]).arg(path).args(queries));
    serde_json::from_str::<Vec<Value>>(&answers).unwrap().try_into().unwrap()
}

#[test]
#[ignore = "needs DuckDB; scripts/readers runs it"]
fn duckdb_reads_a_folder_of_runs_as_one_typed_table() {
    let (first, expected) = generated::recording(1, 2000, true);
    let (second, other) = generated::recording(2, 500, false);
    let folder = tempdir().unwrap();
    let export = |recording: &Recording, filter, name| {
        recording.export(&filter, Format::Parquet, folder.path().join(name)).unwrap()
    };
    assert_eq!(export(&first, Filter::new(), "first.parquet"), expected.records);
    export(&second, Filter::new().condition("size < 100"), "second.parquet");
    export(&second, Filter::new().seq(0..0), "empty.parquet");
    let [runs, types, sums, hit, deepest] = ask("duckdb", folder.path(), [
        "select count(*) from read_parquet('*.parquet', union_by_name = true) group by run_id order by 1",
        "select column_name, column_type from (describe 'first.parquet')",
        "select sum(size), sum(duration_ns), min(retval)::text, max(retval)::text, count(size) filter (comm = 'worker'),
                epoch(min(run_started))::bigint from 'first.parquet'",
        "select who, hex(head), \"values.ADDR\", faults, addr::text, count(*) from 'first.parquet' where phase = 'before' group by all",
        "select max(len(stack)) from 'first.parquet' where phase = 'sample'",
    ]);
    assert_eq!(runs, json!([[other.calls.iter().filter(|call| call.size < 100).count()], [expected.records]]));
    for column in
        [["size", "UBIGINT"], ["retval", "DECIMAL(20,0)"], ["head", "BLOB"], ["who", "VARCHAR"], ["seq", "BIGINT"]]
    {
        assert!(types.as_array().unwrap().contains(&json!(column)), "{column:?} in {types}");
    }
    let sum = |part: fn(&generated::Call) -> u64| expected.calls.iter().map(part).sum::<u64>();
    let [sizes, durations, in_task] = [sum(|it| it.size), sum(|it| it.duration), sum(|it| it.vcpu.into())];
    assert_eq!(sums, json!([[sizes, durations, "-1", u64::MAX.to_string(), in_task, 1_709_210_096]]));
    let addr = 0xffff_ffff_8100_0000u64.to_string();
    assert_eq!(hit, json!([[MARKUP, "00FF41", 0.5, ["slot: not mapped: 0x8"], addr, expected.hits]]));
    assert_eq!(deepest, json!([[expected.samples.keys().map(Vec::len).max()]]));
}

#[test]
#[ignore = "needs DuckDB; scripts/readers runs it"]
fn duckdb_reads_a_file_of_several_row_groups() {
    let mut fixture = Fixture::new(Header::default());
    let (probe, page) = (fixture.probe("f"), fixture.field("page"));
    let row = fixture.site(probe, 16, "f", Phase::Before);
    for number in 0..1000u64 {
        fixture.row(number, Row { values: vec![(page, vec![number as u8; 60_000].into())], ..row.clone() });
    }
    let folder = tempdir().unwrap();
    fixture.finish().export(&Filter::new(), Format::Parquet, folder.path().join("f.parquet")).unwrap();
    let queries = [
        "select max(row_group_id) > 0 from parquet_metadata('f.parquet')",
        "select count(*), sum(seq), sum(octet_length(page)) from 'f.parquet'",
    ];
    assert_eq!(ask("duckdb", folder.path(), queries), [json!([[true]]), json!([[1000, 500_500, 60_000_000]])]);
}

#[test]
#[ignore = "needs DuckDB; scripts/readers runs it"]
fn duckdb_answers_the_query_in_the_manual() {
    let query =
        include_str!("../../../docs/exports.md").split("```").find_map(|block| block.strip_prefix("sql")).unwrap();
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("runs")).unwrap();
    let rows = [3u64, 2].map(|calls| {
        let mut fixture = Fixture::new(Header { started_unix_ns: calls, ..Header::default() });
        let (probe, owner, size) = (fixture.probe("alloc"), fixture.field("owner"), fixture.field("size"));
        let values = vec![(owner, "net".into()), (size, 64u64.into())];
        let row = Row { values, ..fixture.site(probe, 16, "f", Phase::Enter) };
        (0..calls).for_each(|time| fixture.row(time, row.clone()));
        let recording = fixture.finish();
        recording.export(&Filter::new(), Format::Parquet, folder.path().join(format!("runs/{calls}.parquet"))).unwrap();
        json!([recording.run_id(), "net", calls, 64 * calls])
    });
    assert_eq!(ask("duckdb", folder.path(), [query]), [json!(rows)]);
}

#[test]
#[ignore = "needs Perfetto's trace processor; scripts/readers runs it"]
fn perfetto_shows_each_call_on_its_track_with_its_arguments() {
    const CALLS: &str =
        "select ts, dur, s.name, extract_arg(arg_set_id, 'debug.size'), coalesce(thread.name, track.name), depth
        from slice s join track on track.id = track_id left join thread_track on thread_track.id = track_id
        left join thread using (utid) where category = 'call' order by ts";
    let (folder, (recording, expected)) = (tempdir().unwrap(), generated::recording(3, 2000, true));
    let path = folder.path().join("trace");
    let row = |call: &generated::Call| {
        let (track, depth) = (if call.vcpu == 0 { "vCPU 0" } else { "worker" }, call.path.len() - 1);
        json!([call.start, call.duration, call.path.last(), call.size, track, depth])
    };
    assert_eq!(recording.export(&Filter::new(), Format::Perfetto, &path).unwrap(), expected.records);
    let queries = [
        CALLS,
        "select category, count(*), max(dur) > 0 from slice where category != 'call' group by 1 order by 1",
        "select distinct extract_arg(arg_set_id, 'debug.return.retval') from slice where name = 'parse'",
        "select distinct name, extract_arg(arg_set_id, 'debug.who') from slice where category = 'before'",
        "select sum(extract_arg(arg_set_id, 'debug.record.net_ns')) = sum(dur) from slice where category = 'call'",
        "select name from stats where value > 0 and severity != 'info'",
    ];
    let [calls, others, results, hits, net, errors] = ask("perfetto", &path, queries);
    assert_eq!(net, json!([[1]]));
    assert_eq!(calls, Value::from_iter(expected.calls.iter().map(row)));
    let samples = expected.samples.values().sum::<u64>();
    assert_eq!(others, json!([["before", expected.hits, 0], ["range", expected.ranges, 1], ["sample", samples, 0]]));
    assert_eq!([results, hits, errors], [json!([[-1]]), json!([[MARKUP, MARKUP]]), json!([])]);

    // Only the returns pass. The calls around a long one are long too, so the depths stay.
    recording.export(&Filter::new().condition("duration_ns > 9000"), Format::Perfetto, &path).unwrap();
    let long = expected.calls.iter().filter(|call| call.duration > 9000).map(row);
    assert_eq!(ask("perfetto", &path, [CALLS]), [Value::from_iter(long)]);
}

#[test]
#[ignore = "needs Python; scripts/readers runs it"]
fn an_xml_parser_finds_each_frame_of_a_flame_graph_as_wide_as_its_samples() {
    let (folder, (recording, expected)) = (tempdir().unwrap(), generated::recording(4, 2000, false));
    let path = folder.path().join("flames.svg");
    recording.export(&Filter::new(), Format::Flamegraph, &path).unwrap();
    let [frames] = ask("svg", &path, ["g"]);
    let (frames, all) = (frames.as_array().unwrap(), expected.samples.values().sum::<u64>());
    for function in FUNCTIONS {
        let samples =
            expected.samples.iter().filter(|(path, _)| path[0] == function).map(|(_, count)| count).sum::<u64>();
        let title = format!("{function} ({samples} samples, ");
        let frame = frames.iter().find(|frame| frame[0].as_str().unwrap().starts_with(&title)).expect(&title);
        let share = frame[1].as_f64().unwrap() / frames[0][1].as_f64().unwrap();
        assert!((share - samples as f64 / all as f64).abs() < 1e-4);
    }
}

#[test]
#[ignore = "needs genhtml; scripts/readers runs it"]
fn genhtml_accepts_block_counts() {
    let (folder, mut fixture) = (tempdir().unwrap(), Fixture::new(Header::default()));
    let [source, tracefile, report] = ["lib.c", "lib.info", "report"].map(|name| folder.path().join(name));
    fs::write(&source, "line\n".repeat(9)).unwrap();
    let probe = fixture.probe("*");
    // Each block's phase, hits and lines. Line 2 has two blocks, and the first loops back to the entry once more.
    let used = [(Phase::Enter, 3, &[1, 2][..]), (Phase::Block, 40, &[2, 3]), (Phase::Block, 0, &[4])];
    for (entry, name, blocks) in [(0x100, FUNCTIONS[2], &used[..]), (0x200, "unused", &[(Phase::Enter, 0, &[7, 8])])] {
        let blocks = (entry..).zip(blocks).map(|(addr, (phase, hits, lines))| {
            let row = fixture.site(probe, addr, name, *phase);
            (0..*hits).for_each(|_| fixture.row(0, row.clone()));
            let lines = Vec::from_iter(lines.iter().copied().map(Some));
            let successors = if addr == 0x100 { vec![VirtAddr(0x101), VirtAddr(0x102)] } else { Vec::new() };
            GraphBlock { successors, ..block(VirtAddr(addr), "nop", source.to_str(), &lines) }
        });
        let graph = FunctionGraph { name: name.into(), entry: VirtAddr(entry), blocks: blocks.collect() };
        fixture.graph(graph);
    }
    let again = fixture.site(probe, 0x100, FUNCTIONS[2], Phase::Block).site;
    fixture.counted(again, 1);
    let recording = fixture.finish();
    for (filter, counts, lines) in [
        (Filter::new(), ["DA:1,4", "DA:2,40", "DA:4,0", "FNDA:3,Map<K; V>::get"], "(3 of 6 lines)"),
        (Filter::new().seq(..=2), ["DA:1,2", "DA:2,2", "DA:3,0", "FNDA:0,unused"], "(2 of 6 lines)"),
    ] {
        recording.export(&filter, Format::Lcov, &tracefile).unwrap();
        let text = fs::read_to_string(&tracefile).unwrap();
        assert!(counts.iter().all(|count| text.lines().any(|line| line == *count)), "{text}");
        let said = output(Command::new("genhtml").arg("--branch-coverage").arg(&tracefile).arg("-o").arg(&report));
        assert!(
            said.contains(lines) && said.contains("(1 of 2 functions)") && said.contains(" of 2 branches)"),
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs a JSON Schema validator; scripts/readers runs it"]
fn the_schema_passes_the_example_probe_files_and_finds_mistakes() {
    let schema = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/probes.schema.json"));
    let files = [
        include_str!("../../../images/demo/probes.toml"),
        include_str!("../../../images/zlib/probes.toml"),
        include_str!("../../../images/linux/open.toml"),
        "[[probe]]\nat = 'f'\ncaptures = ['rdi']",
        "[[probe]]\nat = 'f'\nwhen = 'later'",
        "[guest]\ncpus = 65",
    ];
    assert_eq!(ask("schema", schema, files).map(|mistakes| mistakes.as_array().unwrap().len()), [0, 0, 0, 1, 1, 1]);
}
