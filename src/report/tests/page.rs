//! The HTML page in a real browser, which tests/readers/drive_page.py works as a user would.

use std::fs;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use serde_json::{Value, json};

use super::generated::{self, MARKUP};
use super::readers::output;
use super::{block, language, written};
use crate::addr::VirtAddr;
use crate::recording::fixture::{self, Fixture};
use crate::recording::{FunctionGraph, GraphBlock, Header, Phase, Place, Recording, Row};
use crate::report::{Filter, Format, Weight};

/// What the driver saw in its `scenario`, to which it gives `input`.
fn browse(scenario: &str, recording: &Recording, filter: &Filter, input: Value) -> Value {
    let (folder, driver) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/readers/drive_page.py"));
    recording.export(filter, Format::Html, folder.path().join("page.html")).unwrap();
    fs::write(folder.path().join("input.json"), input.to_string()).unwrap();
    serde_json::from_str(&output(Command::new("python3").args([driver, scenario]).arg(folder.path()))).unwrap()
}

#[track_caller]
fn assert_has(seen: &Value, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(seen.as_str().unwrap().contains(part), "no `{part}` in {seen}"));
}

#[test]
fn the_page_is_one_file_whose_data_cannot_end_its_script() {
    let page = written(|out| generated::recording(1, 300, true).0.export_to(&Filter::new(), Format::Html, out));
    assert_eq!(page.matches("</script").count(), 1 + 2 * page.matches("<script>receive(").count());
    assert!(["<img", "<!--", "<link", " src=\""].iter().all(|markup| !page.contains(markup)));
}

#[test]
#[ignore = "needs a browser; scripts/readers runs it"]
fn the_filter_box_has_the_matches_and_the_errors_of_where() {
    let (recording, random) = (language::recording(), &mut Rng::with_seed(2));
    let typed = [
        "size == 1 || retval == 2",
        "size >=1024",
        "size == 1_024",
        "owner == 'disk'",
        "duration_ns>100us",
        "sise > 1",
    ];
    let mut filters = Vec::from_iter(typed.map(String::from).into_iter().chain([
        "(".repeat(200),
        "1+".repeat(200) + "1",
        " ".repeat(4096) + "1",
    ]));
    filters.extend((0..6000).map(|number| {
        if number % 4 == 0 { language::mistyped(random) } else { language::expression(random, 1 + number % 3) }
    }));
    let (seen, mut outcomes) = (browse("language", &recording, &Filter::new(), json!(filters)), [0; 3]);
    assert_eq!(seen.as_array().unwrap().len(), filters.len());
    for (text, on_page) in filters.iter().zip(seen.as_array().unwrap()) {
        let found = recording
            .records(&Filter::new().condition(text))
            .map(|all| Vec::from_iter(all.map(|it| it.unwrap().seq())));
        outcomes[found.as_ref().map_or(0, |seqs| 1 + usize::from(!seqs.is_empty()))] += 1;
        assert_eq!(*on_page, found.map_or_else(|error| json!(error.to_string()), |seqs| json!(seqs)), "{text}");
    }
    assert!(outcomes.iter().all(|count| *count > 1000), "errors, empty, matching: {outcomes:?}");
}

#[test]
#[ignore = "needs a browser; scripts/readers runs it"]
fn a_user_filters_chooses_sorts_copies_and_goes_back() {
    let (recording, expected) = generated::recording(5, 600, true);
    let seen = browse("table", &recording, &Filter::new(), json!(null));
    let small = Filter::new().condition("size < 0x100");
    let (seqs, count) =
        (fixture::seqs(&recording, &small), expected.calls.iter().filter(|call| call.size < 0x100).count());
    let view = |name: &str, filter: &str, count: String, seq: u64| json!({"view": name, "filter": filter, "count": count, "row": seq, "detail": seq});
    let (all, some) = (format!("{} records", expected.records), format!("{count} of {} records", expected.records));
    assert_eq!(seen["filtered"], view("Records", "size < 0x100", some.clone(), seqs[0]));
    for step in ["chosen", "back_from_calls", "reloaded", "forward_again"] {
        assert_eq!(seen[step], view("Records", "size < 0x100", some.clone(), seqs[2]), "{step}");
    }
    assert_eq!(seen["stepped"], view("Records", "size < 0x100", some, seqs[3]));
    assert_eq!(seen["back_to_start"], view("Records", "", all, 1));
    assert_eq!(seen["linked"], json!(["Call tree", "size < 0x100", seqs[2]]));
    assert_eq!(seen["mistake"], recording.count(&Filter::new().condition("sise < 1")).unwrap_err().to_string());
    assert_eq!(seen["found"], format!("{} of {} records", expected.hits, expected.records));
    let longest = recording.records(&Filter::new()).unwrap().map(Result::unwrap).max_by_key(|it| it.net_ns()).unwrap();
    assert_eq!(seen["sorted"], json!([longest.seq(), expected.records]));
    let copied = Vec::from_iter(seen["copied"].as_str().unwrap().lines().map(|line| Vec::from_iter(line.split('\t'))));
    assert_eq!(
        (copied.len(), copied[0].len(), copied[0][0], copied[0][4], copied[1][0]),
        (2, 8, "1", "enter", "2"),
        "{copied:?}"
    );
}

#[test]
#[ignore = "needs a browser; scripts/readers runs it"]
fn each_view_follows_the_filter_and_shows_markup_as_text() {
    let (recording, expected) = generated::recording(5, 600, true);
    let filter = "size < 1000 && retval < 0";
    let seen = browse("views", &recording, &Filter::new(), json!(filter));
    assert_has(&seen["detail"], &[MARKUP, "0000  00 ff 41", "..A", "<not mapped: 0x8>", "STACK"]);
    ["calls", "flames", "summary"].iter().for_each(|view| assert_has(&seen[view], &[MARKUP]));
    assert_has(&seen["graphs"], &[&MARKUP[..50]]);
    assert_has(&seen["calls"], &[&format!("(size={:#x})", expected.calls[0].size)]);
    assert_eq!(seen["call_lines"], expected.calls.len() as u64 + expected.ranges + 2);
    assert_eq!(json!([seen["tracks"], seen["notices"], seen["cut"]]), json!([["vCPU 0", "worker 7/8"], "", null]));
    assert_eq!(json!([seen["zoomed_in"], seen["chosen_in_timeline"], seen["foreign"]]), json!([true, true, 0]));
    let total = |filter: &Filter, weight| recording.profile(filter, Some(weight)).unwrap().frames[0].total;
    let totals = [total(&Filter::new(), Weight::Net), total(&Filter::new().condition(filter), Weight::Net)];
    assert_eq!(seen["flame_totals"], json!(totals));

    let none = browse("notices", &recording, &Filter::new().seq(0..0), json!(null));
    assert_eq!(none, format!("The export's filters kept 0 of {} records.", expected.records));
}

#[test]
#[ignore = "needs a browser; scripts/readers runs it"]
fn the_page_shows_source_fields_watched_values_and_the_hottest_block() {
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&source, "\n\tused  +=  size;\n").unwrap();
    let started_unix_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
    let mut fixture = Fixture::new(Header { started_unix_ns, ..Header::default() });
    let (watch, blocks) = (fixture.probe("used"), fixture.blocks_probe("f"));
    let (new, text, queue) =
        (fixture.field("new"), fixture.field("text"), fixture.typed_field("*q", language::layout()));
    let place = fixture.place(Place {
        file: source.path().to_str().map(Into::into),
        line: Some(2),
        ..fixture::place(0x100, "f")
    });
    let write = Row { place, ..fixture.site(watch, 0, "", Phase::Write) };
    for (time_ns, value) in [(1000, 16u64), (2000, 4096), (3000, 64)] {
        let values = vec![(text, "two  spaces".into()), (queue, vec![7; 24].into()), (new, value.into())];
        fixture.row(time_ns, Row { values, ..write.clone() });
    }
    // Every other block has run, and number 150 most.
    let graph = (0..200).map(|index| {
        let site = fixture.site(blocks, 0x1000 + index, "f", Phase::Block).site;
        fixture.counted(site, if index == 150 { 9000 } else { (index + 1) % 2 * (index + 1) });
        let successors = vec![VirtAddr(0x1001 + index), VirtAddr(0x1002 + index)];
        GraphBlock { successors, ..block(VirtAddr(0x1000 + index), "nop", None, &[None]) }
    });
    let graph = FunctionGraph { name: "f".into(), entry: VirtAddr(0x1000), blocks: graph.collect() };
    fixture.graph(graph);
    let seen = browse("details", &fixture::open(&fixture.bytes()).unwrap(), &Filter::new(), json!(null));
    assert_has(&seen["row"], &["two  spaces", "used  +=  size;"]);
    assert_has(&seen["detail"], &["two  spaces", "used  +=  size;", "pid 117901063", "[1] 0x707"]);
    assert_has(&seen["row"], &["times=[0x707, 0x707]"]);
    assert_eq!(seen["chart"], json!(["used: new", "From 0x10 to 0x1000", 2]));
    assert_eq!(seen["graph"], json!({"drawn": 100, "hottest": "9,000 0x1096", "in_sight": [true, false, true]}));
    assert_has(&seen["cut"], &["the recording is cut"]);
}

#[test]
#[ignore = "needs a browser; scripts/readers runs it"]
fn a_million_records_show_their_first_rows_early_and_stay_usable() {
    let mut fixture = Fixture::new(Header::default());
    let (probe, field) = (fixture.probe("f"), fixture.field("n"));
    let row = fixture.site(probe, 16, "f", Phase::Before);
    (1..=1_000_100u64)
        .for_each(|seq| fixture.row(seq, Row { values: vec![(field, (seq % 1000).into())], ..row.clone() }));
    let seen = browse("million", &fixture.finish(), &Filter::new(), json!(null));
    assert_has(&seen["notices"], &["first 1,000,000 records and leaves out 100; export with --seq 1000001.."]);
    assert_has(&seen["cut"], &["the page is cut"]);
    assert_eq!(
        json!([seen["last_seq"], seen["count"], seen["greatest"]]),
        json!([1_000_000, "1,000 of 1,000,000 records", 999])
    );
    // The rows were on the screen before most records had been read, and only a screen's worth of them exists.
    assert!(
        seen["read_at_first_paint"].as_u64().unwrap() < 500_000 && seen["nodes"].as_u64().unwrap() < 2000,
        "{seen}"
    );
}
