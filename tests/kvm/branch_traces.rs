//! Branch traces of real guests, against probes on every instruction and against other people's decoders.

use std::fs::File;
use std::path::Path;

use guestflow::pt::{Event, Item, Kind};
use guestflow::{Config, Filter, Flow, Module, Phase, Probe, Recording, Tracer};
use serde_json::Value;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Run, Trial, assert_contains, built, guestflow, skip_unless, symbol};
use crate::readers::{self, assert_same};

pub fn tests() -> Vec<Trial> {
    tests![
        the_flow_is_what_probes_on_every_instruction_see["zlib-short", "busy_kernel"],
        other_decoders_find_the_same_flow["libipt", "perf", "lldb-22"],
        interrupts_that_are_not_traced_leave_the_flow_whole[Ring0, Ring3],
        modes_and_rewritten_code_are_followed,
        jumps_give_the_path_of_traps["interpreter-O0", "reroutes_itself"],
        probes_start_and_stop_the_trace_and_stand_in_it,
        a_program_switches_one_vcpu_and_keeps_the_newest,
        a_crash_shows_the_last_branches,
        each_vcpu_has_its_own_stream,
        the_hardware_agrees_with_the_software,
    ]
}

const SOFTWARE: &str = "[flow]\nsource = 'software'\n";

fn is_in_rig() -> bool {
    std::env::var("GUESTFLOW_PLACE").is_ok_and(|place| place != "host")
}

/// For a test that shows the same on any KVM, and would take long on emulated VT-x.
fn skip_in_intel_rig() {
    skip_unless(std::env::var("GUESTFLOW_PLACE").as_deref() != Ok("intel"), "it runs on the other KVMs alone");
}

fn open(run: &Run) -> Recording {
    Recording::open(run.folder.path().join("trace.gflow")).unwrap()
}

/// The items of `vcpu`, among which there must be no error.
fn items(recording: &Recording, vcpu: u32) -> Vec<Item> {
    let items = Vec::from_iter(recording.branch_trace().unwrap().stream(vcpu).unwrap().cursor());
    assert_eq!(items.iter().find(|item| matches!(item.kind, Kind::Error(_))), None);
    items
}

fn path(recording: &Recording, vcpu: u32) -> Vec<u64> {
    items(recording, vcpu)
        .iter()
        .filter(|item| matches!(item.kind, Kind::Instruction(_)))
        .map(|item| item.addr.0)
        .collect()
}

fn probed_path(recording: &Recording) -> Vec<u64> {
    recording.records(&Filter::new().phase(Phase::After)).unwrap().map(|record| record.unwrap().addr().0).collect()
}

/// Hosts differ on whether the `out` that ends the run has completed by then.
#[track_caller]
fn assert_same_path(found: &[u64], expected: &[u64]) {
    let shared = found.len().max(expected.len()) - 1;
    assert_same(&found[..shared.min(found.len())], &expected[..shared.min(expected.len())], "the path");
}

fn whole(name: &str) -> Guest {
    let guest = if name == "zlib-short" { Guest::plain(name, Ring3) } else { Guest::new(name) };
    guest.timeout("600s")
}

const EVERY_INSTRUCTION: &str = "at = '*+*', when = 'after'";

fn the_flow_is_what_probes_on_every_instruction_see(name: &str) {
    skip_unless(name != "zlib-short" || !is_in_rig(), "its many exits take too long in a rig");
    // Interrupts come at other times in each run, so one run has both. zlib's trace gets no help from probes.
    let traced = whole(name).flag("--flow", "*").config(SOFTWARE);
    let (traced, probed) = match name {
        "zlib-short" => (traced.passes(), Some(whole(name).probe(EVERY_INSTRUCTION).passes())),
        _ => (traced.probe(EVERY_INSTRUCTION).passes(), None),
    };
    let (recording, probed) = (open(&traced), open(probed.as_ref().unwrap_or(&traced)));
    assert!(path(&recording, 0).len() > 1000);
    if name == "zlib-short" {
        let trapped = whole(name).flag("--flow", "*").config(SOFTWARE).config("jumps = false").passes();
        assert_eq!([traced.stub_runs.unwrap() > 1000, trapped.stub_runs == Some(0)], [true; 2]);
        assert_same(&path(&open(&trapped), 0), &path(&recording, 0), "the path by traps");
    }
    assert_same_path(&path(&recording, 0), &probed_path(&probed));
    let interrupts =
        items(&recording, 0).iter().filter(|item| matches!(item.kind, Kind::Event(Event::Interrupt(_)))).count();
    assert!(name == "zlib-short" || interrupts as u64 > traced.said("faults"), "{interrupts} interrupts");
}

fn other_decoders_find_the_same_flow(reader: &str) {
    skip_unless(!is_in_rig(), "other decoders run only outside the rigs");
    let is_installed = if reader == "libipt" { readers::LIBIPT.is_some() } else { readers::is_installed(reader) };
    skip_unless(is_installed, &format!("{reader} is not installed"));
    for name in ["zlib-short", "busy_kernel"] {
        let run = whole(name).flag("--flow", "*").config(SOFTWARE).passes();
        let (recording, output) = (open(&run), run.folder.path().join("output"));
        let export = |format| {
            run.ask(&["export", "trace.gflow", "--format", format, "-o", "output"]);
            &output
        };
        let found = match reader {
            "libipt" => libipt_path(&recording, &output, name),
            "perf" => readers::perf_script(export("perf")).concat(),
            _ => readers::lldb(export("lldb"), 1),
        };
        assert_same(&found, &path(&recording, 0), name);
    }
}

/// From the packets as they are stored, and the guest's own image.
fn libipt_path(recording: &Recording, scratch: &Path, guest: &str) -> Vec<u64> {
    let trace = recording.branch_trace().unwrap();
    trace.stream(0).unwrap().write_packets(&mut File::create(scratch).unwrap()).unwrap();
    let lines = readers::libipt_with_elf(scratch, &built(guest));
    assert!(!lines.contains("error"), "{lines}");
    lines.lines().filter(|line| line.starts_with("0x")).filter_map(readers::hex).collect()
}

fn interrupts_that_are_not_traced_leave_the_flow_whole(ring: Ring) {
    // The handler is outside the range and calls into it, also when it has interrupted `work` itself.
    let run = Guest::kernel("timer_interrupts", ring).flag("--flow", "work").config(SOFTWARE).passes();
    let (recording, work) = (open(&run), symbol("timer_interrupts", "work"));
    let calls = run.said("main_calls") + run.said("handler_calls");
    let path = path(&recording, 0);
    assert_eq!([0, 4, 7].map(|offset| path.iter().filter(|addr| **addr == work + offset).count() as u64), [calls; 3]);
    assert_eq!(path.len() as u64, 3 * calls);
    let stats = recording.branch_trace().unwrap().to_records().unwrap().stats(&Filter::new()).unwrap();
    assert_eq!((stats.functions[0].0.as_str(), stats.functions[0].1.count), ("work", calls));
}

fn modes_and_rewritten_code_are_followed() {
    skip_in_intel_rig();
    let guest = Guest::new("switches_modes.bin").flag("--flat", "real").flag("--symbols", built("switches_modes"));
    let run = guest.flag("--flow", "*").probe(EVERY_INSTRUCTION).config(SOFTWARE).run();
    run.assert_end("exit", 3);
    let recording = open(&run);
    assert_same_path(&path(&recording, 0), &probed_path(&recording));
    let mode = |item: &Item| if let Kind::Event(Event::Mode(bits)) = item.kind { Some(bits) } else { None };
    assert_eq!(Vec::from_iter(items(&recording, 0).iter().filter_map(mode)), [32, 64]);

    let run = Guest::plain("overwrites_itself", Ring3).flag("--flow", "*").config(SOFTWARE).passes();
    let site = symbol("overwrites_itself", "target");
    let text =
        |item: &Item| if let Kind::Instruction(instruction) = item.kind { Some(instruction.to_string()) } else { None };
    let mut versions = Vec::from_iter(items(&open(&run), 0).iter().filter(|item| item.addr.0 == site).filter_map(text));
    versions.dedup();
    assert_eq!(versions, ["mov eax, 1", "mov eax, 2", "add eax, 2", "dec eax", "imul eax, 3"]);
}

fn jumps_give_the_path_of_traps(name: &str) {
    skip_unless(!is_in_rig(), "its many exits take too long in a rig");
    let guest = Guest::plain(name, Ring3).flag("--flow", "*").config(SOFTWARE);
    let (jumped, trapped) = (guest.passes(), guest.config("jumps = false").passes());
    assert!(jumped.stub_runs.unwrap() > 0);
    assert_eq!(jumped.info["notes"], trapped.info["notes"]);
    assert_same(&path(&open(&jumped), 0), &path(&open(&trapped), 0), name);
}

fn probes_start_and_stop_the_trace_and_stand_in_it() {
    skip_in_intel_rig();
    let guest = Guest::new("ends").input("x\0").flag("--flow", "*").config(SOFTWARE).config("enabled = false");
    let guest = guest.probe("name = 'on', at = 'bump', if = 'rsi == 2', flow = 'start', capture = ['rsi']");
    let run = guest
        .probe("name = 'off', at = 'print', flow = 'stop'")
        .probe("name = 'each', at = 'bump+*', when = 'both'")
        .passes();
    let bump = symbol("ends", "bump");
    let path = path(&open(&run), 0);
    assert_eq!((path[0], path.iter().filter(|addr| **addr == bump).count()), (bump, 2));
    assert!(!path.contains(&symbol("ends", "print")));

    let rows = |flags: &[&str]| -> Vec<Value> {
        let lines = run.ask(&[&["flow", "trace.gflow", "--format", "jsonl"], flags].concat());
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let all = rows(&[]);
    assert_eq!(all.iter().filter(|row| row["event"] == "record").count(), run.records().len());
    assert_eq!(Vec::from_iter(rows(&["--backwards"]).into_iter().rev()), all);
    let in_bump = |row: &&[Value]| {
        row[1]["kind"] == "instruction" && row[1]["symbol"].as_str().is_some_and(|it| it.starts_with("bump+"))
    };
    let triples = Vec::from_iter(all.windows(3).filter(in_bump));
    assert!(triples.len() >= 2);
    for triple in triples {
        assert_eq!([&triple[0]["record"]["phase"], &triple[2]["record"]["phase"]], ["before", "after"]);
        assert!(triple.iter().all(|row| row["addr"] == triple[1]["addr"]), "{triple:?}");
    }
    let seq = run.of("each").last().unwrap().seq;
    let at = all.iter().position(|row| row["record"]["seq"] == seq).unwrap();
    assert_eq!(rows(&["--around", &seq.to_string(), "--limit", "6"]), all[at - 6..all.len().min(at + 5)]);
}

fn a_program_switches_one_vcpu_and_keeps_the_newest() {
    skip_in_intel_rig();
    let mut config = Config::new(guestflow::Guest::new(built("spin")));
    config.guest.cpus = 2;
    config.flow = Some(Flow::ranges(["bump"]).source("software").keep(8 << 10).disabled());
    let tracer = Tracer::builder(&config).serial(std::io::sink()).build().unwrap();
    assert!(tracer.switch_flow(Some(2), true).is_err());
    tracer.add_module(&Module::new("first").probe(Probe::at("bump").once())).unwrap();
    let recording = std::thread::scope(|scope| {
        scope.spawn(|| {
            crate::harness::wait_until("the guest runs", || tracer.snapshot().unwrap().record_count() > 0);
            for is_on in [true, false].repeat(crate::harness::scaled(200) as usize).into_iter().chain([true]) {
                tracer.switch_flow(Some(1), is_on).unwrap();
            }
            let has_evicted =
                |recording: Recording| recording.branch_trace().is_ok_and(|it| it.streams().any(|it| it.evicted() > 0));
            crate::harness::wait_until("the stream is full", || has_evicted(tracer.snapshot().unwrap()));
            tracer.stop();
        });
        tracer.run().unwrap()
    });
    let trace = recording.branch_trace().unwrap();
    assert_eq!(Vec::from_iter(trace.streams().map(|stream| stream.size())), [0, 8 << 10]);
    assert!(path(&recording, 1).len() > 500);
}

fn each_vcpu_has_its_own_stream() {
    skip_unless(!is_in_rig(), "in a rig, its vCPUs only take turns");
    let run = Guest::plain("shared_site", Ring3).cpus(4).flag("--flow", "bump").config(SOFTWARE).passes();
    let (recording, bump) = (open(&run), symbol("shared_site", "bump"));
    for vcpu in 0..4 {
        let calls = run.said(&format!("count.{vcpu}")) as usize;
        assert_same(&path(&recording, vcpu), &[bump, bump + 4].repeat(calls), "the path");
    }
}

fn a_crash_shows_the_last_branches() {
    skip_in_intel_rig();
    let run = Guest::new("ends").input("u").flag("--flow", "*").config(SOFTWARE).run();
    run.assert_end("crash", 134);
    let branches = run.stderr.split("Last branches:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    assert_contains(branches.lines().last().unwrap(), &["entry+", "-> invalid_opcode ", "call"]);
    assert_eq!(path(&open(&run), 0).last(), Some(&symbol("ends", "invalid_opcode")));
}

fn the_hardware_agrees_with_the_software() {
    let doctor: Value = serde_json::from_str(&readers::output(guestflow().args(["doctor", "--json"]))).unwrap();
    let hardware = &doctor["flow_sources"][0];
    assert_eq!(hardware["name"], "hardware");
    skip_unless(hardware["works"] == true, hardware["problem"].as_str().unwrap_or_default());
    let [hardware, software] = ["hardware", "software"].map(|source| {
        let guest = whole("zlib-short").flag("--flow", "*").probe("at = 'deflate', when = 'call'");
        let run = guest.config(&format!("[flow]\nsource = '{source}'")).passes();
        assert_eq!(run.info["streams"][0]["source"], source);
        path(&open(&run), 0)
    });
    assert_same_path(&hardware, &software);
}
