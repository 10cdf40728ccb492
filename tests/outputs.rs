//! Commands that write files leave no part of one behind, and say where and why they fail.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};
use std::time::Duration;

const RECORDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/v1.gflow");
const BRANCHES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/v1-branches.gflow");

/// Runs guestflow in `folder`, after the shell has run `setup`.
fn guestflow(folder: &Path, setup: &str, arguments: &[&str]) -> Output {
    let script = format!("{setup}; exec \"$0\" \"$@\"");
    let mut shell = Command::new("bash");
    shell.current_dir(folder).args(["-c", &script, env!("CARGO_BIN_EXE_guestflow")]).args(arguments).output().unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// A limit on the size of files kills the process in the midst of a write, with no more warning than `kill -9` gives.
#[test]
fn an_export_that_is_killed_leaves_nothing_new() {
    let files = ["gflow", "jsonl", "parquet", "html"].map(|format| (RECORDS, format));
    for (recording, format) in files.into_iter().chain([(BRANCHES, "lldb"), (BRANCHES, "perf")]) {
        let folder = tempfile::tempdir().unwrap();
        let kept = if format == "lldb" { "other" } else { "out" };
        fs::write(folder.path().join(kept), "precious").unwrap();
        // The branch trace's scratch file fits in a KiB, and its code does not.
        let limit = format!("ulimit -c 0 -f {}", u8::from(recording == BRANCHES));
        let output = guestflow(folder.path(), &limit, &["export", recording, "--format", format, "-o", "out"]);
        assert_eq!(output.status.signal(), Some(libc::SIGXFSZ), "{format}: {output:?}");
        // A folder goes a moment after the process.
        for _ in (0..3000).take_while(|_| names(folder.path()).len() > 1) {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(names(folder.path()), [kept], "{format}");
        assert_eq!(fs::read_to_string(folder.path().join(kept)).unwrap(), "precious");
    }
}

#[test]
fn a_failure_names_its_file_and_its_cause() {
    let (missing, full, large) = ("No such file or directory", "No space left on device", "File too large");
    let no_room = "trap '' XFSZ; ulimit -f 0";
    let cases: [(&str, &[&str], [&str; 2]); 10] = [
        (":", &["export", RECORDS, "-o", "nowhere/out.csv"], ["nowhere/out.csv", missing]),
        (":", &["export", RECORDS, "-o", "/dev/full", "--format", "csv"], ["/dev/full", full]),
        (no_room, &["export", RECORDS, "-o", "out.parquet"], ["out.parquet", large]),
        ("ulimit -n 4", &["export", RECORDS, "-o", "out.csv"], ["out.csv", "Too many open files"]),
        ("export TMPDIR=/nowhere", &["export", BRANCHES, "-o", "out.data"], ["/nowhere (TMPDIR", missing]),
        ("export TMPDIR=/nowhere", &["calls", BRANCHES], ["/nowhere (TMPDIR", missing]),
        (no_room, &["export", BRANCHES, "-o", "out.data"], ["TMPDIR", large]),
        ("exec >/dev/full", &["report", RECORDS], ["standard output", full]),
        ("exec >/dev/full", &["export", RECORDS, "-o", "-", "--format", "jsonl"], ["standard output", full]),
        ("exec >/dev/full", &["--help"], ["standard output", full]),
    ];
    for (setup, arguments, parts) in cases {
        let folder = tempfile::tempdir().unwrap();
        let output = guestflow(folder.path(), setup, arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(125), "{setup} {arguments:?}: {message}");
        assert!(parts.iter().all(|part| message.contains(part)), "{setup} {arguments:?}: {message}");
        assert_eq!(names(folder.path()), [""; 0]);
    }
}
