//! The reading commands, on a recording of format version 1 that holds every kind of record.
//!
//! The files in tests/golden must never be rewritten: every later guestflow has to read them.

use std::fs;
use std::process::{Command, Output};

use guestflow::pt::{Item, Kind};
use guestflow::{Filter, Phase, Recording, Value};
use serde_json::json;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/v1.gflow");
const RECORDS: &str = include_str!("golden/v1.jsonl");

fn command(name: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_guestflow"));
    command.args([name, GOLDEN]).args(arguments).env_remove("COLUMNS");
    command
}

fn stdout(name: &str, arguments: &[&str]) -> String {
    let Output { status, stdout, stderr } = command(name, arguments).output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(125) && message.starts_with("guestflow: "), "{message}");
    message
}

#[test]
fn version_1_opens_whole() {
    let recording = Recording::open(GOLDEN).unwrap();
    assert!(recording.is_complete());
    assert_eq!(stdout("report", &["--format", "jsonl"]), RECORDS);
    for phase in Phase::ALL.iter().take_while(|phase| **phase != Phase::Write) {
        assert!(recording.count(&Filter::new().phase(*phase)).unwrap() > 0, "{phase}");
    }
    let enter = recording.records(&Filter::new().phase(Phase::Enter)).unwrap().next().unwrap().unwrap();
    let size = enter.arguments().next().unwrap();
    assert_eq!((size.name, size.type_name, size.value), ("size", "size_t", &Value::Unsigned(64)));
    assert_eq!((size.text(), size.bytes()), ("0x40".into(), vec![64, 0, 0, 0, 0, 0, 0, 0]));
}

/// The guest was `mov byte [0x8000], 7; mov al, [0x8000]; out 0xf4, al`.
#[test]
fn watchpoints_and_events_of_version_1_open_whole() {
    let recording = Recording::open(GOLDEN.replace("v1.gflow", "v1-data.gflow")).unwrap();
    let records = recording.records(&Filter::new()).unwrap().map(Result::unwrap).map(|record| {
        let values = Vec::from_iter(record.arguments().map(|it| format!("{}={}", it.name, it.value)));
        format!("{} at {}: {}", record.phase(), record.addr(), values.join(" "))
    });
    let expected = [
        "write at 0x100000: address=0x8000 size=1 old=0x0 new=0x7",
        "read at 0x100008: address=0x8000 size=1 old=0x7 new=0x7",
        "event at 0x10000f: port=0xf4 size=1 value=0x7 write=1 device=exit",
    ];
    assert_eq!((Vec::from_iter(records), recording.is_complete()), (expected.map(String::from).into(), true));
}

/// The guest was `mov ecx, 2; again: call step; dec ecx; jnz again; xor eax, eax; out 0xf4, al; step: ret`.
#[test]
fn a_branch_trace_of_version_1_opens_whole() {
    let recording = Recording::open(GOLDEN.replace("v1.gflow", "v1-branches.gflow")).unwrap();
    assert_eq!((recording.is_complete(), recording.record_count()), (true, 2));
    let trace = recording.branch_trace().unwrap();
    let symbol = |item: Item| if let Kind::Instruction(it) = item.kind { trace.symbol(&it) } else { None };
    let path = Vec::from_iter(trace.stream(0).unwrap().cursor().filter_map(symbol));
    let turn = ["entry+0x5", "step", "entry+0xa", "entry+0xc"];
    assert_eq!(path, [&["entry"][..], &turn, &turn, &["entry+0xe"]].concat());
}

#[test]
fn info_gives_the_header_the_end_and_the_accounts() {
    let info: serde_json::Value = serde_json::from_str(&stdout("info", &["--json"])).unwrap();
    assert_eq!(
        json!([info["complete"], info["records"], info["end"]["reason"], info["end"]["code"]]),
        json!([true, 10, "crash", 134])
    );
    let keys = ["name", "sites", "armed", "hits", "recorded", "filtered", "evicted", "dropped"];
    let accounts: Vec<_> = info["probes"].as_array().unwrap().iter().map(|probe| keys.map(|key| &probe[key])).collect();
    let expected = json!([
        ["store", 1, 1, 5, 2, 3, 0, 0],
        ["alloc", 4, 4, 108, 4, 104, 0, 0],
        ["marker", 1, 1, 1, 1, 0, 0, 0],
        ["sample", 1, 1, 3, 3, 0, 0, 0],
        ["idle", 1, 1, 0, 0, 0, 0, 0],
        ["unmapped", 1, 0, 0, 0, 0, 0, 0],
        ["ring", 1, 1, 2, 0, 0, 2, 0],
    ]);
    assert_eq!(json!(accounts), expected);
    let text = stdout("info", &[]);
    let line = |start: &str| text.lines().find(|line| line.starts_with(start)).unwrap_or_default();
    assert!(line("idle").ends_with("armed, 0 hits") && line("unmapped").ends_with("never armed"), "{text}");
    // As `date -u -d @1709210096` prints it.
    assert!(line("started").ends_with("2024-02-29 12:34:56 UTC") && line("The guest crashed").ends_with("page fault"));
    assert!(text.contains("build id 0a1b") && text.contains("Last records"), "{text}");
}

#[test]
fn filters_take_ranges_units_and_symbols() {
    for (arguments, count) in [
        (&["--seq", "2..4"][..], 3),
        (&["--seq", "..2", "--invert"], 8),
        (&["--time", "2us..0.004ms"], 3),
        (&["--addr", "alloc"], 6),
        (&["--addr", "alloc+0x10"], 1),
        (&["--vcpu", "1", "--phase", "marker", "--any"], 4),
        (&["--probe", "s*", "--limit", "4"], 4),
        (&["--where", "who == \"net\" && signed < 0"], 1),
        (&["--where", "values.id == 7 && id == 7"], 1),
        (&["--where", "never_returned"], 1),
    ] {
        assert_eq!(stdout("report", &[arguments, &["--count"]].concat()), format!("{count}\n"), "{arguments:?}");
    }
    assert!(refusal(&mut command("report", &["--seq", "9..2"])).contains("lower end first"));
    assert!(refusal(&mut command("report", &["--phase", "retrun"])).contains("`return`"));
    assert!(!refusal(&mut command("report", &["--probe", "\x1b[2J"])).contains('\x1b'));
}

#[test]
fn stats_and_graph_count_samples_and_blocks() {
    let stats: serde_json::Value = serde_json::from_str(&stdout("stats", &["--json", "--by", "size"])).unwrap();
    assert_eq!(stats["samples"], json!([{"function": "alloc", "count": 2}, {"function": "(no symbol)", "count": 1}]));
    assert_eq!(stats["histogram"], json!([{"value": "0x40", "count": 2}]));
    assert_eq!(json!([stats["edges"][0]["caller"], stats["sites"][0]["count"]]), json!(["main", 101]));
    assert!(stdout("graph", &["--function", "alloc"]).contains("0x2010  101 hits"));
    assert!(stdout("calls", &[]).contains("2.00us  alloc(size=0x40) = 0x9000"));
}

#[test]
fn an_export_is_whole_or_absent_and_spares_its_input() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    stdout("export", &["-o", &path("all.jsonl")]);
    refusal(&mut command("export", &["-o", &path("all.jsonl"), "--where", "nonsense"]));
    assert_eq!(fs::read_to_string(path("all.jsonl")).unwrap(), RECORDS);
    assert!(refusal(&mut command("export", &["-o", &path("all.xyz")])).contains("does not export `xyz`"));

    stdout("export", &["-o", &path("some.gflow"), "--vcpu", "1"]);
    std::os::unix::fs::symlink(path("some.gflow"), path("link.gflow")).unwrap();
    let mut onto_itself = Command::new(env!("CARGO_BIN_EXE_guestflow"));
    assert!(
        refusal(onto_itself.args(["export", &path("some.gflow"), "-o", &path("link.gflow")])).contains("overwrite")
    );
    assert_eq!(Recording::open(path("some.gflow")).unwrap().record_count(), 3);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    for format in ["table", "jsonl", "csv"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command("report", &["--format", format]).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn a_report_can_be_an_assertion_whoever_reads_it() {
    for (arguments, status) in [
        (&["--fail-if-any", "--where", "never_returned"][..], 1),
        (&["--fail-if-any", "--limit", "0"], 1),
        (&["--fail-if-any", "--probe", "idle", "--follow"], 0),
        (&["--fail-if-none", "--probe", "idle", "--count"], 1),
        (&["--fail-if-none", "--format", "jsonl"], 0),
        (&["--fail-if-none", "--where", "nonsense"], 125),
        (&["--fail-if-any", "--where", "size == 64 && retval == 0x9000"], 1),
        (&["--fail-if-any", "--where", "size == 64 && retval == 0x9000", "--follow", "--count"], 1),
        (&["--fail-if-any", "--probe", "store", "--probe", "alloc"], 125),
        (&["--probe", "store", "--probe", "alloc"], 0),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let statuses = [command("report", arguments).output(), command("report", arguments).stdout(writer).output()];
        assert_eq!(statuses.map(|output| output.unwrap().status.code()), [Some(status); 2], "{arguments:?}");
    }
    let (cut, bytes) = (tempfile::NamedTempFile::new().unwrap(), fs::read(GOLDEN).unwrap());
    fs::write(&cut, &bytes[..bytes.len() - 1]).unwrap();
    let mut unproven = Command::new(env!("CARGO_BIN_EXE_guestflow"));
    assert!(
        refusal(unproven.arg("report").arg(cut.path()).args(["--probe", "idle", "--fail-if-any"]))
            .contains("cannot pass")
    );
}

#[test]
fn every_export_follows_the_filters() {
    for format in ["parquet", "perfetto", "folded", "flamegraph", "lcov", "html"] {
        let export = |filters: &[&str]| {
            let output = command("export", &[&["-o", "-", "--format", format], filters].concat()).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            output.stdout
        };
        let some = export(&["--vcpu", "0", "--phase", "enter"]);
        assert!(some != export(&[]) && some == export(&["--seq", "3", "--time", "6us", "--any"]), "{format}");
        assert!(export(&["--probe", "store"]) != export(&["--probe", "store", "--invert"]), "{format}");
    }
}
