use std::path::Path;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::error::Result;

const FILE: &str = r#"[guest]
image = "kernel.elf"
cpus = 2
memory = "256M"
ring = 3
symbols_offset = -0
timeout = "1.5s"

[trace]
common = ["rsp"]
max_hits = 100_000
vcpus = [0, 1]

[module.heap]
enabled = false

[[probe]]
name = "größe"
at = ["heap_alloc", 0xffffffff81000000]
when = "both"
if = "rdi > 4096"
capture = ["rdi", "who=str(rdx)"]
stack = 16
mechanism = "trap"
module = "heap"
"#;

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, "folder/probes.toml")
}

#[test]
fn reads_a_file_however_it_was_typed_and_saved() {
    let sloppy =
        FILE.replace("\"both\"", "\" Both \"").replace("256M", " 256 mib").replace("\"heap_alloc", "\"  heap_alloc ");
    for text in [FILE.into(), format!("\u{feff}{FILE}"), FILE.replace('\n', "\r\n"), sloppy] {
        let Config { guest, modules, .. } = parse(&text).unwrap();
        assert_eq!((&*guest.image, guest.cpus, guest.memory), (Path::new("folder/kernel.elf"), 2, 256 << 20));
        assert_eq!((guest.ring, guest.timeout), (Ring::User, Some(Duration::from_millis(1500))));
        let [trace, heap] = &modules[..] else { panic!() };
        assert_eq!((trace.max_hits, trace.enabled, trace.probes.len(), heap.enabled), (Some(100_000), true, 0, false));
        let [probe] = &heap.probes[..] else { panic!() };
        assert_eq!(Vec::from_iter(probe.at.iter().map(|at| &*at.text)), ["heap_alloc", "0xffffffff81000000"]);
        assert_eq!((probe.when, probe.stack, probe.mechanism), (When::Both, 16, Mechanism::Trap));
    }
}

#[test]
fn a_mistake_gets_its_file_line_text_and_fix() {
    for (right, wrong, line, fix) in [
        ("[guest]", "[guests]", 1, "`guest`"),
        ("cpus = 2", "CPUS = 2", 3, "`cpus`"),
        ("cpus = 2", "cpus = 65", 3, "1 to 64"),
        ("cpus = 2", "cpus = 0X1F", 3, "write 0x1f"),
        ("cpus = 2", "cpus = 08", 3, "or 8"),
        ("cpus = 2", "cpus = true", 3, "takes a number"),
        ("\"256M\"", "\"lots\"", 4, "like 256M"),
        ("ring = 3", "machine = \"pcc\"", 5, "`pc`"),
        ("ring = 3", "disk_bus = \"sata\"", 5, "virtio"),
        ("ring = 3", "cdroms = \"os.iso\"", 5, "`cdrom`"),
        ("ring = 3", "screen = \"last.jpg\"", 5, ".txt or .png"),
        ("ring = 3", "until = \"\"", 5, "1 to 1024 bytes"),
        ("max_hits = 100_000", "max_hits = 0", 11, "leave it out"),
        ("[0, 1]", "[0, 0B1]", 12, "write 0x1"),
        ("\"both\"", "\"bith\"", 20, "`both`"),
        ("capture =", "captures =", 22, "`capture`"),
        ("= \"heap\"", "= \"haep\"", 25, "`heap`"),
    ] {
        for newline in ["\n", "\r\n"] {
            let text = format!("\u{feff}{}", FILE.replace(right, wrong).replace('\n', newline));
            let message = parse(&text).unwrap_err().to_string();
            assert!(message.starts_with(&format!("folder/probes.toml:{line}:")), "{message}");
            assert!(message.contains(wrong) && message.contains(fix) && !message.contains(['\r', '\\']), "{message}");
        }
    }
}

#[test]
fn a_later_complaint_still_points_into_the_file() {
    let condition = parse(FILE).unwrap().modules[1].probes[0].condition.clone().unwrap();
    let expected = "folder/probes.toml:21:13: too big\n  21 | if = \"rdi > 4096\"\n     |             ^^^^";
    assert_eq!(condition.error_at(6..10, "too big").to_string(), expected);
}

#[test]
fn refuses_files_that_are_not_text_or_too_large_or_too_deep() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let refusal = || Config::load(file.path()).unwrap_err().to_string();
    std::fs::write(file.path(), b"[guest]\n# caf\xe9\n").unwrap();
    assert!(refusal().contains(":2: this is not UTF-8"));
    file.as_file().set_len((16 << 20) + 1).unwrap();
    assert!(refusal().contains("limit of 16M"));
    for opening in ["[", "{a="] {
        assert!(parse(&format!("probe = {}", opening.repeat(100_000))).is_err());
    }
}

#[test]
fn mutated_files_are_read_or_refused_with_a_line() {
    const ROUNDS: u64 = 5000;
    let syntax = ["\"", "'''", "[", "]]", "{", "=", ".", ",", "\n", "\r"];
    let values = ["\0", "\\u001b", "é", "漢", "-", "0X", "1e999", "99999999999999999999"];
    let pieces = [&syntax[..], &values].concat();
    let mut accepted = 0;
    for seed in 0..ROUNDS {
        let (mut rng, mut chars) = (Rng::with_seed(seed), Vec::from_iter(FILE.chars()));
        for _ in 0..rng.u32(1..4) {
            let start = rng.usize(..chars.len());
            let piece = if rng.bool() { *rng.choice(&pieces).unwrap() } else { "" };
            chars.splice(start..chars.len().min(start + rng.usize(..6)), piece.chars());
        }
        match parse(&String::from_iter(chars)) {
            Ok(config) => {
                accepted += 1;
                for text in config.modules.iter().flat_map(|module| &module.probes).flat_map(|probe| &probe.capture) {
                    assert!(text.error("wrong").to_string().starts_with("folder/probes.toml:"), "seed {seed}");
                }
            }
            Err(error) => assert!(error.to_string().starts_with("folder/probes.toml:"), "seed {seed}: {error}"),
        }
    }
    assert!(0 < accepted && accepted < ROUNDS);
}

#[test]
fn the_schema_has_the_keys_and_choices_that_the_parser_has() {
    let schema: serde_json::Value = serde_json::from_str(SCHEMA).unwrap();
    let properties = |table: &str| schema["definitions"][table]["properties"].as_object().unwrap();
    for (table, header) in [("guest", "[guest]"), ("module", "[trace]"), ("probe", "[[probe]]"), ("flow", "[flow]")] {
        let error = |key: &str| parse(&format!("{header}\n{key} = {{}}")).unwrap_err().to_string();
        for key in properties(table).keys() {
            assert!(error(key).contains(&format!("`{key}` takes")), "{}", error(key));
            assert!(error(&format!("{key}x")).contains(&format!("did you mean `{key}`")), "{key}");
        }
    }
    fn names<T>(choices: &[(&str, T)]) -> serde_json::Value {
        choices.iter().map(|(name, _)| *name).collect()
    }
    assert_eq!(properties("probe")["when"]["enum"], names(When::NAMES));
    assert_eq!(properties("probe")["mechanism"]["enum"], names(Mechanism::NAMES));
    assert_eq!(properties("guest")["flat"]["enum"], names(CpuMode::NAMES));
    assert_eq!(properties("guest")["machine"]["enum"], names(Machine::NAMES));
    assert_eq!(properties("guest")["disk_bus"]["enum"], names(DiskBus::NAMES));
}
