//! Reading the files of perf and LLDB.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use guestflow::pt::Import;
use guestflow::{Filter, Format, VirtAddr};
use serde_json::{Value, json};

use crate::decoding::CODE;
use crate::exchange::assemble;
use crate::machine::BASE;
use crate::readers::{assert_same, hex, output};
use crate::support::{Raw, guestflow, items, json_lines, lines, refusal};

/// Names a folder of files called `perf.data*` that real hardware made.
pub const SAMPLES: &str = "GUESTFLOW_PERF_SAMPLES";

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u64, misc: u64, body: &[u8]) -> Vec<u8> {
    [&words(&[kind | misc << 32 | (body.len() as u64 + 8) << 48]), body].concat()
}

/// The records of a piped perf.data file, from a machine with the clocks that libipt.c assumes.
pub struct PerfData(Vec<u8>);

impl PerfData {
    pub fn new() -> Self {
        // Records end with their thread, time and CPU.
        let mut attr = words(&[8 | 112 << 32, 0xc602, 1, 0x87, 0, 1 << 18]);
        attr.resize(112, 0);
        let info = words(&[1, 8, 0, 1, 0, 1, 0x400, 0x800, 3, 0, 1, 0x200, 0x3c000, 100, 2, 2, 12, 0]);
        Self([&b"PERFILE2"[..], &words(&[16]), &record(64, 0, &attr), &record(70, 0, &info)].concat())
    }

    fn event(&mut self, (kind, misc): (u64, u64), fields: &[u64], text: &str, (pid, time, cpu): (u64, u64, u64)) {
        let mut body = [words(fields), text.into()].concat();
        body.resize((body.len() + usize::from(!text.is_empty())).next_multiple_of(8), 0);
        self.0.extend(record(kind, misc, &[body, words(&[pid << 32 | pid, time, cpu])].concat()));
    }

    /// A buffer of the ring of CPU `index`, or else of a thread.
    pub fn trace(&mut self, index: u64, tid: Option<u64>, offset: u64, bytes: &[u8]) {
        let (size, any) = (bytes.len().next_multiple_of(8), u32::MAX.into());
        let fields = [size as u64, offset, 0, index | tid.unwrap_or(any) << 32, tid.map_or(index, |_| any)];
        self.0.extend([record(71, 0, &words(&fields)), bytes.into(), vec![0; size - bytes.len()]].concat());
    }

    pub fn write(&self, raw: &Raw) -> PathBuf {
        fs::write(raw.path("perf.data"), &self.0).unwrap();
        raw.path("perf.data")
    }
}

const MMAP: (u64, u64) = (1, 2);
const LOST: (u64, u64) = (2, 0);
const EXEC: (u64, u64) = (3, 1 << 13);
const FORK: (u64, u64) = (7, 0);
const AUX: (u64, u64) = (11, 0);
const SWITCH_IN: (u64, u64) = (15, 0);

/// Three programs that tell themselves apart by where their second instruction starts.
fn programs() -> Raw {
    let raw = Raw::new("", &[]);
    for (name, first) in [("one", "nop"), ("two", "xor eax, eax"), ("three", "add ecx, 1")] {
        assemble(&raw, name, &format!("function {name}; {first}; jmp rax; .size {name}, . - {name}"));
    }
    raw
}

fn visits(raw: &Raw, name: &str, addr: u64, times: &[u64]) -> Vec<u8> {
    let visits = String::from_iter(times.iter().map(|time| format!("; tsc {time:x}; pge {addr:x} 6; pgd")));
    raw.encode(&format!("psb; mode 40; psbend{visits}"), name)
}

fn brief(recording: &guestflow::Recording, vcpu: u32) -> String {
    lines(recording, vcpu).replace("enabled, ", "").replace(", disabled", "")
}

fn two_processes(raw: &Raw) -> PerfData {
    let mut data = PerfData::new();
    let map = |data: &mut PerfData, name, stamp: (u64, u64, u64)| {
        data.event(MMAP, &[stamp.0 << 32 | stamp.0, 0x7000, 0x1000, 0x1000], name, stamp)
    };
    map(&mut data, "/one", (5, 10, 0));
    data.event(SWITCH_IN, &[0], "", (5, 10, 0));
    data.event(FORK, &[6 | 5 << 32, 6 | 5 << 32, 30], "", (5, 30, 0));
    // The parent's new mapping is not the child's, and CPU 1 makes it for CPU 0 to see.
    map(&mut data, "/two", (5, 35, 1));
    data.event(SWITCH_IN, &[0], "", (6, 36, 1));
    data.event(EXEC, &[6 << 32 | 6], "three", (6, 50, 1));
    map(&mut data, "/three", (6, 70, 1));
    data.event(LOST, &[0, 1], "", (6, 90, 1));
    map(&mut data, "/../three", (6, 95, 1));
    data.trace(0, None, 0, &visits(raw, "0.pt", 0x7000, &[20, 40]));
    data.trace(1, None, 0, &visits(raw, "1.pt", 0x7000, &[40, 60, 80, 100]));
    data
}

pub fn perf_sideband_follows_forks_execs_and_switches() {
    let raw = programs();
    let file = File::open(two_processes(&raw).write(&raw)).unwrap();
    output(raw.guestflow(&["import", "-", "--sysroot", ".", "-o", "trace.gflow"]).stdin(file));
    let recording = guestflow::Recording::open(raw.path("trace.gflow")).unwrap();
    assert_eq!(brief(&recording, 0), "switch to 5/5, 0x7000, 0x7001, 0x7000, 0x7002");
    assert_eq!(
        brief(&recording, 1),
        "switch to 6/6, 0x7000, 0x7001, missing code, 0x7000, 0x7003, lost sideband, missing code"
    );
    assert!(recording.notes()[0].contains("1 mapped file"), "{:?}", recording.notes());

    let rows = json_lines(&mut raw.guestflow(&["flow", "trace.gflow", "--vcpu", "0", "--format", "jsonl"]));
    assert_eq!(
        Vec::from_iter(rows.iter().filter_map(|row| row["symbol"].as_str())),
        ["one", "one+0x1", "two", "two+0x2"]
    );
    let sideband = json_lines(&mut raw.guestflow(&["flow", "trace.gflow", "--sideband", "--format", "jsonl"]));
    let events = Vec::from_iter(sideband.iter().map(|row| row["event"].as_str().unwrap()));
    assert_eq!(events, ["map", "switch", "fork", "map", "switch", "exec", "map", "lost", "map"]);
}

pub fn tasks_are_shown_chosen_and_exported() {
    let raw = programs();
    Import::new(two_processes(&raw).write(&raw)).sysroot(raw.path("")).write(raw.path("trace.gflow")).unwrap();
    let symbols = |filter: [&str; 2]| {
        let rows = json_lines(raw.guestflow(&["flow", "trace.gflow", "--format", "jsonl"]).args(filter));
        Vec::from_iter(rows.iter().filter_map(|row| Some(format!("{} {}", row["pid"], row["symbol"].as_str()?))))
    };
    assert_eq!(symbols(["--task", "5"]), ["5 one", "5 one+0x1", "5 two", "5 two+0x2"]);
    assert_eq!(symbols(["--where", "pid == 6"]), ["6 one", "6 one+0x1", "6 three", "6 three+0x3"]);
    assert!(symbols(["--task", "thre?"]).ends_with(&["6 three".into(), "6 three+0x3".into()]));
    assert!(output(&mut raw.guestflow(&["flow", "trace.gflow"])).contains("; task three 6"));
    output(&mut raw.guestflow(&["export", "trace.gflow", "--task", "6", "-o", "perf.data"]));
    let script = ["script", "--itrace=i1i", "-F", "comm,pid,tid,ip", "-i"];
    let seen = output(Command::new("perf").args(script).arg(raw.path("perf.data")));
    assert_eq!(Vec::from_iter(seen.lines().last().unwrap().split_whitespace()), ["three", "6/6", "7003"]);
}

pub fn a_full_ring_is_a_gap_and_padding_is_not() {
    let raw = Raw::new("psb; mode 40; fup 1000 3; psbend; fup 1001 3; pgd", CODE);
    let (bytes, mut data) = (fs::read(raw.path("trace.pt")).unwrap(), PerfData::new());
    let size = bytes.len() as u64;
    // The first buffer ends within a packet, and the ring was full at the end of the second.
    data.trace(0, Some(9), 0, &bytes[..29]);
    data.trace(0, Some(9), 29, &[&bytes[29..], &bytes].concat());
    data.event(AUX, &[0, size, 1], "", (9, 1, 3));
    data.trace(0, Some(9), 4096, &bytes);
    let import = Import::new(data.write(&raw)).image(raw.path("code.bin")).load_address(VirtAddr(BASE));
    assert_eq!(lines(&import.read().unwrap(), 0), ["0x1000, suspended"; 3].join(", lost trace, "));
}

fn per_cpu_bundle(raw: &Raw) -> Value {
    visits(raw, "0.pt", 0x8000, &[10, 20]);
    let switch = |pid: u64, time| record(15, 0, &words(&[0, pid << 32 | pid, time]));
    fs::write(raw.path("0.switches"), [switch(5, 1015), switch(6, 1035)].concat()).unwrap();
    let module = |file| json!({"systemPath": "/gone", "file": file, "loadAddress": "0x7000"});
    let process = |pid, file| json!({"pid": pid, "threads": [{"tid": pid}], "modules": [module(file)]});
    json!({
        "type": "intel-pt",
        "cpuInfo": {"vendor": "GenuineIntel", "family": 6, "model": "85", "stepping": 4},
        "processes": [process(5, "one"), process(6, "two")],
        "cpus": [{"id": 3, "iptTrace": "0.pt", "contextSwitchTrace": "0.switches"}],
        "tscPerfZeroConversion": {"timeMult": 4, "timeShift": 1, "timeZero": "1000"},
    })
}

fn import_bundle(raw: &Raw, bundle: &Value) -> guestflow::Result<guestflow::Recording> {
    fs::write(raw.path("trace.json"), format!("\u{feff}{bundle:#}").replace('\n', "\r\n")).unwrap();
    Import::new(raw.0.path()).read()
}

pub fn bundles_per_cpu_and_of_a_kernel() {
    let raw = programs();
    let mut bundle = per_cpu_bundle(&raw);
    let recording = import_bundle(&raw, &bundle).unwrap();
    assert_eq!(brief(&recording, 3), "switch to 5/5, 0x8000, 0x8001, switch to 6/6, 0x8000, 0x8002");
    assert_eq!(items(&recording, 3).last().unwrap().time_ns, 1040);

    visits(&raw, "0.pt", 0xffff_ffff_8100_1000, &[1]);
    (bundle["processes"], bundle["kernel"]) = (json!([]), json!({"file": "three"}));
    assert_eq!(brief(&import_bundle(&raw, &bundle).unwrap(), 3), "0xffffffff81001000, 0xffffffff81001003");
}

pub fn a_malformed_bundle_names_its_field() {
    let raw = programs();
    for (pointer, value, expected) in [
        ("/type", json!("arm"), "type: it must be \"intel-pt\""),
        ("/cpuInfo/model", json!(300), "cpuInfo.model: it must be a whole number of 8 bits"),
        ("/processes/1/modules/0/loadAddress", json!("soon"), "processes[1].modules[0].loadAddress: it must be"),
        ("/processes/0/modules/0/file", json!("0.pt"), "processes[0].modules[0].file: "),
        ("/processes/0/threads", json!(null), "processes[0].threads: it is missing"),
        ("/processes/0/threads/0", json!({"tid": 5, "iptTrace": "0.pt"}), "processes[0].threads[0].iptTrace: "),
        ("/cpus/0/iptTrace", json!("lost.pt"), "cpus[0].iptTrace: there is no file"),
        ("/cpus/0/contextSwitchTrace", json!("0.pt"), "cpus[0].contextSwitchTrace: "),
        ("/tscPerfZeroConversion", json!(null), "tscPerfZeroConversion: it is missing"),
    ] {
        let mut bundle = per_cpu_bundle(&raw);
        *bundle.pointer_mut(pointer).unwrap() = value;
        let message = import_bundle(&raw, &bundle).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

pub fn bad_input_is_refused_and_left_alone() {
    let raw = Raw::new("psb; mode 40; fup 1000 3; psbend; fup 1001 3; pgd", CODE);
    raw.import(0);
    PerfData::new().write(&raw);
    let golden = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/v1.gflow");
    for (args, expected) in [
        ("import trace.pt -o new.gflow", "--image"),
        ("import trace.pt --image code.bin -o new.gflow", "--load-address"),
        ("import perf.data --sysroot code.bin -o new.gflow", "not a folder"),
        ("import /dev/zero -o new.gflow", "device"),
        ("import code.bin -o new.gflow", "no PSB"),
        ("import perf.data -o new.gflow", "no Intel PT data"),
        ("import trace.pt --image code.bin --load-address 0x1000 -o code.bin", "overwrite"),
        ("import trace.pt --image code.bin --load-address 0x1000 -o trace.pt", "overwrite"),
        ("export trace.gflow --format perf -o -", "several files"),
        ("export trace.gflow --format perf -o trace.gflow", "overwrite"),
        ("export trace.gflow --format lcov -o trace.gflow", "overwrite"),
        ("export trace.gflow --format perf --compact -o new.data", "--compact"),
        ("export trace.gflow --format lldb --vcpu 1 -o new", "no instructions"),
        ("flow trace.gflow --around 1", "no record 1"),
        ("flow GOLDEN", "--flow"),
    ] {
        let args = Vec::from_iter(args.split(' ').map(|arg| if arg == "GOLDEN" { golden } else { arg }));
        let message = refusal(&mut raw.guestflow(&args));
        assert!(message.contains(expected), "{args:?}: {message}");
    }
    assert!(!raw.path("new.gflow").exists() && !raw.path("new").exists());
    assert_eq!(fs::read(raw.path("code.bin")).unwrap(), CODE);
}

pub fn damaged_perf_files_do_not_panic() {
    let (raw, mut random) = (programs(), Rng::with_seed(2));
    let piped = two_processes(&raw);
    let read = |path| Import::new(path).sysroot(raw.0.path()).read();
    read(piped.write(&raw)).unwrap().export(&Filter::new(), Format::Perf, raw.path("file.data")).unwrap();
    let (whole, mut opened) = ([piped.0, fs::read(raw.path("file.data")).unwrap()], 0);
    for round in 0..400 {
        let mut bytes = whole[round % 2].clone();
        let at = random.usize(8..bytes.len() - 8);
        match round % 3 {
            0 => bytes.truncate(at),
            1 => bytes[at] = random.u8(..),
            _ => bytes[at & !7..][..8].fill(0xff),
        }
        if let Ok(recording) = read(PerfData(bytes).write(&raw)) {
            recording.branch_trace().unwrap().to_records().unwrap();
            opened += 1;
        }
    }
    assert!((100..400).contains(&opened), "{opened} opened");
}

/// The name and first number of each packet but PAD, which perf folds into the packet before, on each CPU.
pub fn assert_packets_match_perf(file: &Path) {
    let folder = tempfile::tempdir().unwrap();
    output(guestflow(&folder, &["import", "--sysroot", ".", "-o", "trace.gflow"]).arg(file));
    let rows = json_lines(&mut guestflow(&folder, &["flow", "trace.gflow", "--packets", "--format", "jsonl"]));
    let ours = rows.iter().filter(|row| row["packet"] != "PAD").map(|row| {
        let first = row.as_object().unwrap().values().nth(3).and_then(|value| hex(value.as_str()?));
        (
            row["vcpu"].as_u64().unwrap(),
            row["offset"].as_u64().unwrap(),
            row["packet"].as_str().unwrap().to_owned(),
            first,
        )
    });

    let (mut theirs, mut cpu, mut base, mut is_trace) = (Vec::new(), 0, 0, false);
    for line in perf_dump(file).lines() {
        let words = Vec::from_iter(line.split_whitespace());
        if line.contains("PERF_RECORD_") {
            is_trace = line.contains("PERF_RECORD_AUXTRACE ");
        }
        let after = |key| words.iter().position(|word| *word == key).map(|index| words[index + 1]);
        if let Some((number, offset)) = after("cpu:").zip(after("offset:")) {
            (cpu, base) = (number.parse().unwrap(), hex(offset).unwrap());
        }
        let is_trace = is_trace && line.starts_with(".  ");
        let (Some(offset), Some(text), true) = (line.get(3..11).and_then(hex), line.get(62..), is_trace) else {
            continue;
        };
        let words = Vec::from_iter(text.split_whitespace());
        let first = match words[..] {
            ["PAD"] => continue,
            ["TNT", bits, _] => Some(bits.chars().fold(0, |all, bit| all << 1 | u64::from(bit == 'T'))),
            // perf shows the field as it is sent.
            ["PIP", cr3, ..] => hex(cr3).map(|cr3| cr3 << 5),
            ["MODE.Exec", .., bits] => bits.parse().ok(),
            ["MODE.TSX" | "BEP", .., flag] => hex(&flag[flag.len() - 1..]),
            ["BBP", .., kind] | ["BIP", .., kind] | ["EVD", .., kind] | ["CFE", _, "Type", kind, ..] => hex(kind),
            _ => words.iter().find(|word| word.starts_with("0x") || **word == "0").and_then(|word| hex(word)),
        };
        theirs.push((cpu, base + offset, words[0].to_owned(), first));
    }
    theirs.sort_by_key(|packet| packet.0);
    assert!(theirs.len() > 10);
    assert_same(&Vec::from_iter(ours), &theirs, "a packet");
}

/// What perf wrote to a pipe goes back to it through one.
fn perf_dump(file: &Path) -> String {
    let is_piped = fs::read(file).unwrap()[8] == 16;
    let script = if is_piped { "cat \"$0\" | perf report -D -i -" } else { "perf report -D -i \"$0\"" };
    output(Command::new("sh").args(["-c", script]).arg(file))
}

pub fn real_perf_files_have_the_packets_that_perf_shows() {
    let files = fs::read_dir(std::env::var_os(SAMPLES).unwrap()).unwrap().map(|entry| entry.unwrap());
    let files = Vec::from_iter(files.filter(|file| file.file_name().to_string_lossy().starts_with("perf.data")));
    assert!(!files.is_empty());
    files.iter().for_each(|file| assert_packets_match_perf(&file.path()));
}
