//! The exports, as perf and LLDB read them, and the reports that a branch trace gives by itself.

use std::fs;
use std::process::Command;

use guestflow::pt::{Event, Import, Kind, Sideband, SidebandEvent, SidebandLog};
use guestflow::{Filter, Format, Recording, VirtAddr};
use serde_json::Value;

use crate::decoding::seeded;
use crate::readers::{assert_same, libipt_with_elf, lldb, output, perf_script};
use crate::support::{Raw, addresses, items, line};

/// Links `source` at 0x401000, and gives the file's name.
pub fn assemble(raw: &Raw, name: &'static str, source: &str) -> &'static str {
    let macros = ".intel_syntax noprefix\n.macro function name\n.type \\name, @function\n\\name:\n.endm\n";
    fs::write(raw.path("source.s"), format!("{macros}{source}\n")).unwrap();
    let flags = ["-g", "-nostdlib", "-static", "-Wl,-e,0x401000,-Ttext=0x401000,--build-id", "source.s", "-o", name];
    output(Command::new("gcc").current_dir(&raw.0).args(flags));
    name
}

pub fn perf_finds_the_same_instructions() {
    for bits in [32, 64] {
        let (raw, ran) = seeded(bits, &[bits], 20_000);
        raw.import(0).export(&Filter::new(), Format::Perf, raw.path("perf.data")).unwrap();
        assert_same(&perf_script(&raw.path("perf.data")).concat(), &ran, "perf");
    }
    // Code in the upper half is a kernel's to perf.
    const HIGH: u64 = 0xffff_ffff_8100_0000;
    let raw = Raw::new(&format!("psb; mode 40; psbend; pge {HIGH:x} 6; tnt8 1 2; fup 9 1; pgd"), crate::decoding::CODE);
    let import = Import::new(raw.path("trace.pt")).image(raw.path("code.bin")).load_address(VirtAddr(HIGH));
    import.read().unwrap().export(&Filter::new(), Format::Perf, raw.path("perf.data")).unwrap();
    assert_eq!(perf_script(&raw.path("perf.data")), [[0, 1, 3, 4, 0xc, 0xd].map(|offset| HIGH + offset)]);
}

pub fn lldb_finds_the_same_instructions() {
    let (raw, ran) = seeded(11, &[64], 20_000);
    for format in [Format::Lldb, Format::CompactLldb] {
        raw.import(0).export(&Filter::new(), format, raw.path("bundle")).unwrap();
        assert_same(&lldb(&raw.path("bundle"), 1), &ran, "LLDB");
    }
}

pub fn exports_import_again() {
    let (raw, ran) = seeded(12, &[64], 20_000);
    raw.import(0);
    for (format, name) in [("perf", "perf.data"), ("lldb", "bundle")] {
        output(&mut raw.guestflow(&["export", "trace.gflow", "--format", format, "-o", name]));
        assert_same(&addresses(&items(&Import::new(raw.path(name)).read().unwrap(), 0)), &ran, format);
    }
    let lines = libipt_with_elf(&raw.path("bundle/vcpu0-10000.intelpt_trace"), &raw.path("bundle/code-1000.elf"));
    assert_same(&Vec::from_iter(lines.lines().filter_map(crate::readers::hex)), &ran, "libipt");

    // Each mode is another process, and no instruction is lost by it.
    let (raw, mut ran) = seeded(13, &[16, 32, 64], 3000);
    raw.import(0).export(&Filter::new(), Format::Lldb, raw.path("bundle")).unwrap();
    let recording = Import::new(raw.path("bundle")).read().unwrap();
    let streams = recording.branch_trace().unwrap().streams().count() as u32;
    let mut found = Vec::from_iter((0..streams).flat_map(|stream| addresses(&items(&recording, stream))));
    found.sort_unstable();
    ran.sort_unstable();
    assert_same(&found, &ran, "mixed modes");
}

const CALLS: &str = "
    function main; mov ecx, 3; 1: call outer; dec ecx; jnz 1b; ret; .size main, . - main
    function outer; call leaf; jmp leaf; .size outer, . - outer
    function leaf; test ecx, 1; jz 1f; nop; 1: ret; .size leaf, . - leaf
    function idle; mov eax, 0x11223344; ret; .size idle, . - idle";

/// Three rounds of `main`, in which `leaf` takes its branch only in the second.
fn three_rounds() -> Raw {
    let round = |is_taken: u8, goes_on: u8| {
        format!("tnt8 {is_taken} 1; tnt8 1 1; tnt8 {is_taken} 1; tnt8 1 1; tnt8 {goes_on} 1")
    };
    let raw = Raw::new(
        &format!("psb; mode 40; psbend; pge 401000 3; {}; {}; {}; pgd", round(0, 1), round(1, 1), round(0, 0)),
        &[],
    );
    output(&mut raw.guestflow(&["import", "trace.pt", "--image", assemble(&raw, "calls", CALLS), "-o", "trace.gflow"]));
    raw
}

/// Each record's function, phase, depth and time, from the calls in the trace.
fn outline(recording: &Recording) -> Vec<String> {
    let records = recording.branch_trace().unwrap().to_records().unwrap();
    let calls = records.records(&Filter::new()).unwrap().map(Result::unwrap).filter(|record| record.id().is_some());
    calls
        .map(|it| format!("{} {} {} {}", it.phase(), it.function().unwrap(), it.depth().unwrap(), it.time_ns()))
        .collect()
}

pub fn calls_and_times_survive_an_export() {
    // `outer` alone is traced: it calls `leaf`, and leaves by a jump to it.
    let round = |start: u64| {
        let [call, back, jump] = [1, 2, 3].map(|step| start + step * 0x10);
        format!(
            "tsc {start:x}; pge 40100f 3; tsc {call:x}; pgd 401016 3; tsc {back:x}; pge 401014 3; tsc {jump:x}; pgd 401016 3"
        )
    };
    let raw = Raw::new(&format!("psb; tsc 10; mode 40; psbend; {}; {}", round(0x100), round(0x200)), &[]);
    let recording = Import::new(raw.path("trace.pt")).image(raw.path(assemble(&raw, "calls", CALLS))).read().unwrap();
    let expected = ["enter outer 0 256", "return outer 0 304", "enter outer 0 512", "return outer 0 560"];
    assert_eq!(outline(&recording), expected);
    let flow = |it: &Recording| {
        let items = items(it, 0).into_iter().filter(|item| !matches!(item.kind, Kind::Event(Event::Status(..))));
        Vec::from_iter(items.map(|item| (line(&item), item.time_ns)))
    };
    for (format, name) in [(Format::Perf, "perf.data"), (Format::Lldb, "bundle")] {
        recording.export(&Filter::new(), format, raw.path(name)).unwrap();
        let again = Import::new(raw.path(name)).read().unwrap();
        assert_eq!(outline(&again), expected, "{name}");
        assert_eq!(flow(&again), flow(&recording), "{name}");
    }
}

pub fn calls_keep_their_threads() {
    struct Scheduler;
    impl Sideband for Scheduler {
        fn read(&mut self, log: &mut SidebandLog) -> guestflow::Result<()> {
            log.push(0, SidebandEvent::Exec { pid: 7, name: "first".into() });
            for (time_ns, pid) in [(0x80, 7), (0x180, 9), (0x280, 7), (0x380, 9)] {
                log.push(time_ns, SidebandEvent::Switch { vcpu: 0, pid, tid: pid });
            }
            Ok(())
        }
    }
    // Each process enters `outer` before the other has left it.
    let (enter, leave) = ("pge 40100f 3; pgd 401016 3", "pge 401014 3; pgd 401016 3");
    let script =
        format!("psb; tsc 100; mode 40; psbend; {enter}; tsc 200; {enter}; tsc 300; {leave}; tsc 440; {leave}");
    let raw = Raw::new(&script, &[]);
    let recording = Import::new(raw.path("trace.pt")).image(raw.path(assemble(&raw, "calls", CALLS))).read().unwrap();
    let mut trace = recording.branch_trace().unwrap();
    trace.add_sideband(&mut Scheduler).unwrap();
    trace.to_records().unwrap().export(&Filter::new(), Format::Gflow, raw.path("calls.gflow")).unwrap();
    let tree = output(&mut raw.guestflow(&["calls", "calls.gflow"]));
    assert_eq!(tree, "first 7\n    512ns  outer()\nthread 9\n    576ns  outer()\n");
    assert!(output(&mut raw.guestflow(&["report", "calls.gflow", "--format", "csv"])).contains(",7,7,first"));
}

pub fn a_return_past_many_open_calls_finds_its_own() {
    let source = "function main; call down; ret; .size main, . - main
        function down; jz 1f; call down; 1: jmp rax; .size down, . - down";
    // The 300th `down` jumps back into `main`, as `longjmp` would.
    let script = format!("psb; mode 40; psbend; pge 401000 3{}; tnt8 1 1; tip 401005 3; pgd", "; tnt8 0 1".repeat(299));
    let raw = Raw::new(&script, &[]);
    let recording = Import::new(raw.path("trace.pt")).image(raw.path(assemble(&raw, "calls", source))).read().unwrap();
    let calls = outline(&recording);
    assert_eq!(calls[300..], ["enter down 300 0", "return main 0 0"]);
}

pub fn a_compact_bundle_has_only_the_code_that_ran() {
    let raw = three_rounds();
    let listing = |flags: &[&str]| {
        output(raw.guestflow(&["export", "trace.gflow", "--format", "lldb", "-o", "bundle"]).args(flags));
        output(Command::new("objdump").arg("-d").arg(raw.path("bundle/code-1000.elf")))
    };
    let (whole, compact) = (listing(&[]), listing(&["--compact"]));
    assert!(whole.contains("<idle>:") && whole.contains("0x11223344") && compact.contains("<leaf>:"));
    assert!(!compact.contains("<idle>:") && !compact.contains("0x11223344"));
}

pub fn calls_stats_and_graph_work_from_the_trace_alone() {
    let raw = three_rounds();
    let ask = |args: &[&str]| output(&mut raw.guestflow(args));
    let calls = Vec::from_iter(ask(&["calls", "trace.gflow"]).lines().skip(1).map(|line| line[11..].to_owned()));
    let round = ["  outer() {", "    leaf()", "    leaf()", "  } outer"];
    assert_eq!(calls, [&["main() {"][..], &round, &round, &round, &["} main"]].concat());

    let stats: Value = serde_json::from_str(&ask(&["stats", "trace.gflow", "--json"])).unwrap();
    let leaf = stats["functions"].as_array().unwrap().iter().find(|row| row["name"] == "leaf");
    assert_eq!(leaf.unwrap()["count"], 6, "{stats}");

    ask(&["flow", "trace.gflow", "--records", "calls.gflow"]);
    let records = guestflow::Recording::open(raw.path("calls.gflow")).unwrap();
    let counts = |function| {
        Vec::from_iter(records.flow_graph(function, &Filter::new()).unwrap().counts().map(|(_, count)| count.unwrap()))
    };
    assert_eq!([counts("main"), counts("leaf"), counts("idle")], [&[1, 3, 1][..], &[6, 4, 6], &[0]]);
    assert!(ask(&["graph", "trace.gflow", "--function", "leaf"]).contains("4 hits"));

    // Each function is one line, which ran as often as its busiest block.
    let coverage = ask(&["export", "trace.gflow", "--format", "lcov", "-o", "-"]);
    assert!(["FNDA:6,leaf", "FNDA:0,idle", "LF:4\nLH:3"].iter().all(|part| coverage.contains(part)), "{coverage}");

    let table = ask(&["flow", "trace.gflow", "--limit", "4"]);
    for part in ["[enabled]", "; source.s:", "function main; mov ecx, 3", "main+0x5", "call 0x40100f"] {
        assert!(table.contains(part), "`{part}` is missing from:\n{table}");
    }
    let info: Value = serde_json::from_str(&ask(&["info", "trace.gflow", "--json"])).unwrap();
    // Two in `main` and 3 * 3 in its loop, 3 * 2 in `outer`, and 6 * 3 + 4 in `leaf`.
    assert_eq!(["instructions", "events", "errors"].map(|key| &info["streams"][0][key]), [39, 2, 0]);
    assert_eq!(info["streams"][0]["size"], fs::metadata(raw.path("trace.pt")).unwrap().len());
}
