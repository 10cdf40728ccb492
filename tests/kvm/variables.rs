//! Variables by name, and structs by their fields in each kind of output.

use parquet::file::reader::SerializedFileReader;
use parquet::record::RowAccessor;
use serde_json::json;

use crate::harness::Ring::Ring3;
use crate::harness::{Guest, Trial, assert_contains, built, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        members_of_globals_need_no_trap,
        a_local_is_known_on_both_sides_of_an_instruction,
        a_struct_is_shown_by_its_fields
    ]
}

const GUEST: &str = "variables";

fn members_of_globals_need_no_trap() {
    let probe = "at = 'wake', if = 'ptable.count == 2', capture = ['*ticks', 'ticks', 'ptable.proc[0].state']";
    let run = Guest::plain(GUEST, Ring3).probe(probe).passes().by_its_mechanism();
    let address = format!("{:#x}", symbol(GUEST, "ticks"));
    let expected = [("0x0", "UNUSED"), ("0x1", "RUNNING")]
        .map(|(ticks, state)| json!({"*ticks": ticks, "ticks": address, "ptable.proc[0].state": state}));
    assert_eq!(Vec::from_iter(run.records().iter().map(|record| record.values.clone())), expected);
}

fn a_local_is_known_on_both_sides_of_an_instruction() {
    let run = Guest::plain(GUEST, Ring3).around(&["adds"], &["position"]).passes();
    let (before, after) = run.pair("adds");
    assert_eq!([&before.values["position"], &after.values["position"]], ["42", "4138"]);
}

fn a_struct_is_shown_by_its_fields() {
    let run = Guest::plain(GUEST, Ring3).probe("at = 'wake', capture = ['*q', 'q']").passes();
    let [second, wake, table] = [run.said("second"), symbol(GUEST, "wake"), symbol(GUEST, "ptable")];
    let (next, label) = (format!("{second:#x}"), format!("ptable+{:#x}", second - table));
    let first = &run.whole_records()[0];
    assert!(first["values"]["*q"].as_str().unwrap().starts_with("01000000696e6974"), "{first}");
    let fields = json!({"*q": {
        "pid": "1", "name": "init", "state": "UNUSED", "next": next, "wake": format!("{wake:#x}"), "times": ["-1", "2"],
    }});
    assert_eq!(first["fields"], fields);
    assert_eq!(first["points_to"], json!({"*q.next": label, "*q.wake": "wake", "q": "ptable+0x8"}));

    let shown = format!("next={next} <{label}>, wake={wake:#x} <wake>, times=[-1, 2]}}");
    let listing = run.ask(&["report", "trace.gflow"]);
    assert_contains(&listing, &[r#"*q={pid=1, name="init", state=UNUSED, "#, &shown]);
    assert!(!listing.contains('\x1b'), "{listing:?}");
    for condition in ["q->pid == 2", "(*q).times[1] > 2", "q->name != 'init' && q->state == 'UNUSED'"] {
        assert_eq!(Vec::from_iter(run.report(&["--where", condition]).iter().map(|it| it.int("q"))), [second]);
    }

    run.ask(&["export", "trace.gflow", "-o", "copy.gflow"]);
    let csv = run.ask(&["report", "copy.gflow", "--format", "csv"]);
    let row = csv::Reader::from_reader(csv.as_bytes()).records().next().unwrap().unwrap();
    assert_eq!(serde_json::from_str::<serde_json::Value>(&row[row.len() - 1]).unwrap(), fields);
    run.ask(&["export", "trace.gflow", "-o", "trace.parquet"]);
    let columns = SerializedFileReader::try_from(run.folder.path().join("trace.parquet").as_path()).unwrap();
    let columns = columns.into_iter().next().unwrap().unwrap();
    assert_eq!(columns.get_string(columns.len() - 1).unwrap(), &row[row.len() - 1]);
    for (file, text) in [("page.html", r#"["times",[[0,"-1"],[1,"2"]]]"#), ("trace.pftrace", "*q.times[1]")] {
        run.ask(&["export", "trace.gflow", "-o", file]);
        assert_contains(&String::from_utf8_lossy(&std::fs::read(run.folder.path().join(file)).unwrap()), &[text]);
    }

    let outline = run.ask(&["symbols", built(GUEST).to_str().unwrap(), "--type", "struct proc"]);
    let words = Vec::from_iter(outline.split_whitespace()).join(" ");
    assert_contains(&words, &["struct proc: 40 bytes", " 4 8 name char[8] 12 4 state enum state 16 8 next "]);
}
