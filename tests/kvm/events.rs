//! Event probes, on a guest that causes each event at a named instruction.

use serde_json::{Value, json};

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Run, Trial, assert_contains, host, instructions, skip_unless, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        each_has_its_instruction_and_its_values["alone", "probed"],
        every_byte_sent_is_among_the_other_records[Ring0, Ring3],
        interrupts_are_as_many_as_the_guest_counts[Ring0, Ring3],
        an_exception_without_a_handler_is_recorded[Ring0, Ring3],
        vectors_that_share_a_handler_are_told_apart,
    ]
}

const GUEST: &str = "raises_events";

/// Asserts that `probe` has exactly these records, each at a label.
#[track_caller]
fn assert_records(run: &Run, probe: &str, expected: &[(&str, Value)]) {
    let found = Vec::from_iter(run.of(probe).iter().map(|record| (record.addr, record.values.clone())));
    assert_eq!(found, Vec::from_iter(expected.iter().map(|(at, values)| (symbol(GUEST, at), values.clone()))));
}

/// Under a probe, an instruction makes its accesses within a step.
fn each_has_its_instruction_and_its_values(how: &str) {
    let sites =
        ["first_out", "reads_port", "sends", "writes_mmio", "writes_base", "reads_pat", "reads_nothing", "touches"];
    let run = Guest::new(GUEST)
        .probe("event = 'io', if = 'port == 0x3ff'")
        .probe("event = 'mmio'")
        .probe("event = 'msr', if = '(msr >> 4) != 0xc000008'")
        .probe("event = 'exception', if = '(cs & 3) == 0'")
        .probe("event = 'syscall', capture = ['arg0']")
        .probe("name = 'pairs', event = 'syscall', when = 'call'")
        .probe("event = 'console', stack = 4")
        .around(if how == "probed" { &sites } else { &[] }, &[])
        .passes_unchanged();
    let port = |value: &str, write: &str| json!({"port": "0x3ff", "size": "1", "value": value, "write": write, "device": "serial"});
    let (written, read, sent) =
        (port("0x5a", "1"), port("0x5a", "0"), ["0x61", "0x62", "0x63"].map(|it| ("sends", port(it, "1"))));
    assert_records(
        &run,
        "io",
        &[&[("first_out", written.clone()), ("second_out", written), ("reads_port", read)][..], &sent].concat(),
    );
    assert_records(
        &run,
        "mmio",
        &[
            ("writes_mmio", json!({"address": "0xe0000000", "size": "4", "value": "0xfeedf00d", "write": "1"})),
            ("reads_mmio", json!({"address": "0xe0000004", "size": "4", "value": "0xffffffff", "write": "0"})),
        ],
    );
    assert_records(
        &run,
        "msr",
        &[
            ("writes_base", json!({"msr": "0xc0000101", "name": "GS_BASE", "value": "0x500001234", "write": "1"})),
            (
                "reads_pat",
                json!({"msr": "0x277", "name": "PAT", "value": format!("{:#x}", run.said("pat")), "write": "0"}),
            ),
            ("reads_nothing", json!({"msr": "0x12345678", "value": {"fault": "unavailable"}, "write": "0"})),
        ],
    );
    let undefined = ("undefined", json!({"vector": "6", "name": "invalid opcode (#UD)"}));
    assert_records(
        &run,
        "exception",
        &[
            ("reads_nothing", json!({"vector": "13", "name": "general protection fault (#GP)", "error_code": "0x0"})),
            undefined.clone(),
            (
                "touches",
                json!({"vector": "14", "name": "page fault (#PF)", "error_code": "0x0", "cr2": "0x8000000008"}),
            ),
            undefined,
        ],
    );
    assert_records(&run, "syscall", &[(); 2].map(|()| ("calls", json!({"number": "39", "arg0": "0x64"}))));
    // There, `syscall` stays in ring 3, and the guest returns by a jump.
    if !host().emulates_ring0 {
        let results =
            Vec::from_iter(run.report(&["--phase", "return"]).into_iter().map(|it| it.values["retval"].clone()));
        assert_eq!(results, [run.said("results") >> 16, run.said("results") & 0xffff].map(|it| it.to_string()));
    }

    let lines = Vec::from_iter(run.of("console").iter().map(|record| record.values["line"].as_str().unwrap()));
    assert_eq!(lines, Vec::from_iter(run.stdout.lines()));
    let [pat, line] = [run.of("msr")[1].seq, run.of("console")[0].seq];
    assert!(pat < line && line < run.of("msr")[2].seq);
    assert_contains(&run.json(&["--probe", "console"])[0]["stack"].to_string(), &["print"]);
    assert!(!run.ask(&["report", "trace.gflow"]).contains('\x1b'));
    for file in ["page.html", "trace.pftrace"] {
        run.ask(&["export", "trace.gflow", "-o", file]);
        assert_contains(&String::from_utf8_lossy(&std::fs::read(run.folder.path().join(file)).unwrap()), &[lines[0]]);
    }
}

fn every_byte_sent_is_among_the_other_records(ring: Ring) {
    let run = Guest::plain("writes_at_random", ring)
        .cpus(2)
        .probe("event = 'io', if = 'port == 0x3f8 && write'")
        .probe("at = 'print', mechanism = 'trap', capture = ['text']")
        .passes();
    assert_eq!(run.ints("io", "value"), Vec::from_iter(run.stdout.bytes().map(u64::from)));
    let code = instructions("writes_at_random");
    assert!(run.of("io").iter().all(|it| code.iter().any(|(addr, text)| *addr == it.addr && text.starts_with("out"))));
    for pair in run.records().windows(2).filter(|pair| pair[0].probe == "print") {
        assert_eq!(pair[0].values["text"], char::from(pair[1].int("value") as u8).to_string());
    }
}

fn interrupts_are_as_many_as_the_guest_counts(ring: Ring) {
    let run = Guest::kernel("timer_interrupts", ring).probe("event = 'interrupt', capture = ['cs']").passes();
    assert_eq!(run.records().len() as u64, run.said("handler_calls"));
    assert!(run.records().iter().all(|record| record.values["vector"] == "32" && record.symbol.is_some()));
    assert!(run.ints("interrupt", "cs").iter().any(|cs| cs & 3 == ring as u64));
}

fn an_exception_without_a_handler_is_recorded(ring: Ring) {
    let run = Guest::plain("ends", ring).input("u").flag("--event", "exception").run();
    run.assert_end("crash", 134);
    let record = run.only("exception");
    assert_eq!(
        (json!(format!("{:#x}", record.addr)), &record.values["vector"]),
        (run.info["end"]["crash"]["addr"].clone(), &json!("6"))
    );
}

fn vectors_that_share_a_handler_are_told_apart() {
    const GUEST: &str = "shares_a_handler";
    skip_unless(!host().emulates_ring0, "this KVM cannot deliver `int n` in ring 0");
    let run = Guest::new(GUEST).probe("event = 'exception'").probe("event = 'interrupt'").passes();
    let found = Vec::from_iter(run.records().iter().map(|it| (it.probe.as_str(), it.addr)));
    let [calls, breaks, loads, undefined, wakes] =
        ["calls", "breaks", "loads", "undefined", "wakes"].map(|label| symbol(GUEST, label));
    let exceptions = [breaks, loads, undefined].map(|addr| ("exception", addr));
    assert_eq!(found, [&[("interrupt", calls)][..], &exceptions, &[("interrupt", wakes)]].concat());
    assert_eq!(found.len() as u64, run.said("deliveries"));
    // Nothing in a fault's frame names its vector.
    let unknown = json!({"fault": "unavailable"});
    let vectors = Value::from_iter(run.records().iter().map(|it| it.values["vector"].clone()));
    assert_eq!(vectors, json!(["128", "3", unknown, unknown, "32"]));
    assert_eq!(run.of("exception")[1].int("error_code"), 0x40);
}
