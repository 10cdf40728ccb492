//! Runs the manual: each `console` block, and each probe file in a `toml` block.
//!
//! What a command prints must be what the page shows, if it shows anything, but for times, the places of code and `...`.
//! Without KVM, a page that boots a guest is skipped, unless GUESTFLOW_RIG names a rig for `guestflow run`.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use libtest_mimic::{Arguments, Completion, Trial};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const SEPARATOR: &str = "\n\x1e";

/// The manual's kernel.elf is the guest of the demo.
const KERNEL: &str = r#"cp "$DEMO_GUEST" kernel.elf"#;
const RELAY: &str = r#"cp "$ROOT"/images/relay/{Makefile,*.c} ."#;

/// The pages whose commands are run, the shell commands that prepare for them, and whether the guest's order is fixed.
const PAGES: &[(&str, &str, bool)] = &[
    ("README.md", KERNEL, false),
    ("docs/tasks.md", RELAY, true),
    ("docs/tutorial.md", RELAY, true),
    ("docs/watchpoints.md", KERNEL, false),
    ("docs/events.md", KERNEL, false),
    ("docs/live.md", RELAY, true),
    ("docs/debugging.md", KERNEL, false),
    ("docs/exports.md", "guestflow demo", true),
    ("docs/branch-traces.md", KERNEL, false),
    ("docs/reports.md", "guestflow demo && mv demo.gflow trace.gflow", true),
];
/// The pages whose probe files are for kernel.elf.
const PROBE_FILES: &[&str] = &[
    "README.md",
    "docs/probes.md",
    "docs/watchpoints.md",
    "docs/events.md",
    "docs/exports.md",
    "docs/branch-traces.md",
];

fn main() {
    let commands = PAGES.iter().map(|&(page, setup, is_fixed)| {
        Trial::ignorable_test(format!("commands::{page}"), move || {
            if !has_kvm() && std::env::var_os("GUESTFLOW_RIG").is_none() {
                return Ok(Completion::ignored_with("it boots a guest, and /dev/kvm is not usable"));
            }
            run_commands(page, setup, is_fixed);
            Ok(Completion::Completed)
        })
    });
    let probe_files = PROBE_FILES.iter().map(|page| {
        Trial::test(format!("probe_files::{page}"), move || {
            check_probe_files(page);
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), commands.chain(probe_files).collect()).exit();
}

fn guestflow() -> String {
    std::env::var("GUESTFLOW_BIN").unwrap_or_else(|_| env!("CARGO_BIN_EXE_guestflow").into())
}

fn has_kvm() -> bool {
    std::env::var_os("GUESTFLOW_NO_KVM").is_none_or(|set| set != "1")
        && Command::new(guestflow()).arg("doctor").output().unwrap().status.success()
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new(ROOT).join(page)).unwrap();
    let blocks =
        text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.map(Into::into).collect()
}

/// What `script` prints, on either stream.
fn shell(folder: &Path, script: &str) -> String {
    let prelude = r#"exec 2>&1
        guestflow() {
            case $1 in
            run | demo) ${GUESTFLOW_RIG:-} env NO_COLOR=1 "$GUESTFLOW" "$@" ;;
            *) "$GUESTFLOW" "$@" ;;
            esac
        }"#;
    let mut bash = Command::new("bash");
    bash.envs([("ROOT", ROOT), ("GUESTFLOW", &guestflow()), ("DEMO_GUEST", concat!(env!("OUT_DIR"), "/demo.elf"))]);
    // The manual shows a host that runs ring 0 itself.
    bash.env("GUESTFLOW_SLOW_JUMPS", "1");
    bash.current_dir(folder).env_remove("COLUMNS").stdin(Stdio::null()).arg("-c").arg(format!("{prelude}\n{script}"));
    String::from_utf8(bash.output().unwrap().stdout).unwrap()
}

fn check_probe_files(page: &str) {
    let (folder, files) = (tempfile::tempdir().unwrap(), blocks(page, "toml"));
    assert!(!files.is_empty());
    for file in files {
        fs::write(folder.path().join("probes.toml"), &file).unwrap();
        let listing = shell(folder.path(), &format!("{KERNEL} && guestflow check kernel.elf -c probes.toml"));
        assert!(listing.ends_with("no mistakes\n"), "{file}\n{listing}");
    }
}

fn run_commands(page: &str, setup: &str, is_fixed: bool) {
    let folder = tempfile::tempdir().unwrap();
    for file in blocks(page, "toml") {
        let name = file.lines().next().and_then(|line| line.strip_prefix("# ")).unwrap_or("probes.toml");
        fs::write(folder.path().join(name), &file).unwrap();
    }
    let session = "\n".to_owned() + &blocks(page, "console").concat();
    let steps = session.split("\n$ ").skip(1).map(|step| step.split_once('\n').unwrap_or((step, "")));
    let steps = Vec::from_iter([(setup, "")].into_iter().chain(steps));
    let script = steps.iter().map(|(command, _)| format!("{command}\nprintf '\\n%s{SEPARATOR}' $?\n"));
    let output = shell(folder.path(), &String::from_iter(script));
    let results = Vec::from_iter(output.split_terminator(SEPARATOR).map(|result| result.rsplit_once('\n').unwrap()));
    assert!(steps.len() > 1 && results.len() == steps.len(), "{output}");
    for ((command, shown), (printed, status)) in steps.into_iter().zip(results) {
        let is_compared = is_fixed && !shown.is_empty();
        let is_right =
            if is_compared { status != "125" && fits(&lines(shown), &lines(printed)) } else { status == "0" };
        assert!(is_right, "$ {command}\nexited with {status} and printed:\n{printed}\nbut {page} shows:\n{shown}");
    }
}

/// The words of each line, without those that differ between runs or compilers.
fn lines(text: &str) -> Vec<Vec<&str>> {
    let is_number = |word: &str| word.starts_with(|c: char| c.is_ascii_digit()) && word.parse::<f64>().is_ok();
    let is_time = |word: &str| is_number(word.trim_end_matches(['n', 'u', 'm', 's'])) && word.contains(['.', 's']);
    let words = |line| {
        let is_symbol = str::contains(line, "  function  ");
        let words = str::split_whitespace(line).skip(if is_symbol { 2 } else { 0 }).filter(|word| !is_time(word));
        words
            .map(|word| word.split_once("+0x").map_or(word, |(symbol, _)| symbol).rsplit('/').next().unwrap())
            .collect()
    };
    text.lines().map(words).collect()
}

fn fits(shown: &[Vec<&str>], printed: &[Vec<&str>]) -> bool {
    match shown.split_first() {
        None => printed.is_empty(),
        Some((line, rest)) if line == &["..."] => (0..=printed.len()).any(|skipped| fits(rest, &printed[skipped..])),
        Some((line, rest)) => printed.first() == Some(line) && fits(rest, &printed[1..]),
    }
}
