//! Comparing runs and builds.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Guest, Process, Run, Trial, assert_contains, guestflow};
use crate::readers::output;

pub fn tests() -> Vec<Trial> {
    tests![it_names_the_first_wrong_call_of_a_planted_bug_and_nothing_else]
}

const SOURCE: &str = include_str!("../../images/relay/relay.c");
const PROBES: &str = "probe = [
  { at = ['session_*', 'packet_*', 'block_*', 'timer_*'], when = 'call', capture = ['args'], capture_return = ['retval'] },
  { at = 'session_reset', when = 'blocks', count_only = true },
]";

/// Builds the tutorial's guest from `source`, and runs it.
fn trace(source: &str) -> Run {
    let (folder, example) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("images/relay"));
    fs::write(folder.path().join("relay.c"), source).unwrap();
    output(Command::new("make").arg("-sC").arg(folder.path()).arg("-f").arg(example.join("Makefile")));
    Guest::image(folder.path().join("relay.elf")).config(PROBES).run()
}

fn it_names_the_first_wrong_call_of_a_planted_bug_and_nothing_else() {
    let sound = SOURCE.replace("session->packets = 0;", "timer_cancel(session);");
    // Every function and line moves.
    let moved = format!("\n\n\nint unused(int x) {{ return x * x + 1; }}\n{sound}");
    let [good, again, rebuilt, bad] = [&sound, &sound, &moved, SOURCE].map(trace);
    assert_eq!([good.code, bad.code], [0, 1]);
    let diff = |other: &Run, flags: &[&str]| {
        let files = [&good, other].map(|run| run.folder.path().join("trace.gflow"));
        Process::start(guestflow().arg("diff").args(files).args(flags)).finish()
    };
    for same in [&again, &rebuilt].map(|run| diff(run, &[])) {
        assert_eq!((same.code, same.stdout), (0, format!("No difference in {} records.\n", good.records().len())));
    }
    let (text, found) = (diff(&bad, &[]), diff(&bad, &["--json"]));
    assert_eq!([text.code, found.code], [1, 1]);
    assert_contains(&text.stdout, &["    session_reset(session=", "A enter timer_cancel", "B enter block_free"]);
    let found: Value = serde_json::from_str(&found.stdout).unwrap();
    let parting = &found["partings"][0];
    let names =
        [parting["calls"].as_array().unwrap().last().unwrap(), &parting["a"], &parting["b"]].map(|it| &it["symbol"]);
    assert_eq!(json!(names), json!(["session_reset", "timer_cancel", "block_free"]));
    assert!(found["counts"].as_array().unwrap().iter().any(|it| it["function"] == "timer_cancel"), "{found}");
}
