//! The HTML page in a browser, driven by tests/readers/drive-page.js.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};

use super::generated::{self, MARKUP};
use super::readers::output;
use super::written;
use crate::recording::{Recording, fixture};
use crate::report::{Filter, Format};

const DRIVER: &str = include_str!("../../../tests/readers/drive-page.js");

/// What the driver saw.
fn browse(recording: &Recording, filter: &Filter) -> Value {
    let (folder, page) = (tempfile::tempdir().unwrap(), fixture::export(recording, filter, Format::Html));
    let path = folder.path().join("page.html");
    fs::write(&path, [page, format!("<script>{DRIVER}</script>").into()].concat()).unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--disable-gpu", "--no-first-run", "--window-size=1400,900"]);
    chromium.args([
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    chromium.arg("--virtual-time-budget=60000");
    // Chromium does not start as root with its sandbox.
    chromium.args((fs::metadata(&path).unwrap().uid() == 0).then_some("--no-sandbox"));
    let dom = output(chromium.arg(format!("--user-data-dir={}", folder.path().display())).arg("--dump-dom").arg(&path));
    let seen = dom.split_once("<output>").and_then(|(_, rest)| rest.split_once("</output>"));
    let seen: Value = serde_json::from_str(seen.expect("the driver did not finish").0).unwrap();
    assert_eq!(json!([seen["errors"], seen["foreign"]]), json!([[], 0]), "{seen}");
    seen
}

#[test]
fn the_page_is_one_file_whose_data_cannot_end_its_script() {
    let page = written(|out| generated::recording(1, 300, true).0.export_to(&Filter::new(), Format::Html, out));
    assert_eq!(page.matches("</script").count(), 2);
    assert!(["<img", "<!--", "<link", " src=\""].iter().all(|markup| !page.contains(markup)));
}

#[test]
#[ignore = "needs Chromium, which is too large for every test run; `scripts/readers chromium` runs it"]
fn chromium_shows_every_view_with_markup_as_text() {
    let (recording, expected) = generated::recording(5, 600, true);
    let seen = browse(&recording, &Filter::new());
    let has =
        |view: &str, text: &str| assert!(seen[view].as_str().unwrap().contains(text), "no `{text}` in {}", seen[view]);
    let small = expected.calls.iter().filter(|call| call.size < 0x100).count();
    let counts = [small as u64, expected.hits].map(|count| format!("{count} of {} records", expected.records));
    assert_eq!(seen["counts"], json!(counts));
    [MARKUP, "0000  00 ff 41", "..A", "<not mapped: 0x8>", "Stack"].iter().for_each(|text| has("detail", text));
    ["calls", "flames", "summary"].iter().for_each(|view| has(view, MARKUP));
    has("graphs", &MARKUP[..50]);
    has("calls", &format!("(size={:#x})", expected.calls[0].size));
    assert_eq!(seen["call_lines"], expected.calls.len() as u64 + expected.ranges + 2);
    assert_eq!(seen["tracks"], json!(["vCPU 0", "worker 7/8"]));
    assert_eq!(json!([seen["notices"], seen["zoomed_in"], seen["chosen_in_timeline"]]), json!(["", true, true]));

    let none = browse(&recording, &Filter::new().seq(0..0));
    assert_eq!(none["notices"], format!("The export's filters kept 0 of {} records.", expected.records));
}

#[test]
#[ignore = "needs Chromium, which is too large for every test run; `scripts/readers chromium` runs it"]
fn chromium_draws_only_what_is_in_sight_and_is_told_what_is_left_out() {
    let (recording, expected) = generated::recording(6, 200_100, false);
    let seen = browse(&recording, &Filter::new());
    let notice =
        format!("first 200,000 records and leaves out {}; export with --seq 200001..", expected.records - 200_000);
    assert!(seen["notices"].as_str().unwrap().contains(&notice), "{}", seen["notices"]);
    assert_eq!(seen["last_seq"], "200000");
    // At most a rectangle for each pixel of the 16 rows, and the nodes of one screen.
    assert!(seen["rectangles"].as_u64().unwrap() < 1400 * 16 && seen["nodes"].as_u64().unwrap() < 2000, "{seen}");
}
