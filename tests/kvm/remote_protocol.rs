//! The debugger's stub by its packets, for what needs thousands of them or ones that no debugger would send.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::Value;

use crate::debugger::{GUEST, assert_exact, probed};
use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Debuggee, Guest, Remote, Trial, assert_contains, hex, instructions, scaled, symbol};

const RSI: usize = 4;
const RDI: usize = 5;

pub fn tests() -> Vec<Trial> {
    tests![
        a_stop_within_a_stub_shows_the_guests_own_state[Ring0, Ring3],
        a_step_never_lands_in_the_timers_handler[Ring0, Ring3],
        interruptions_of_a_kernel_with_a_timer_change_nothing[Ring0, Ring3],
        a_halted_vcpu_steps_once_it_has_had_its_interrupt,
        every_instruction_can_have_a_breakpoint,
        a_breakpoint_survives_the_copying_of_its_code,
        no_watchpoint_of_any_vcpu_is_missed,
        a_probe_stops_at_each_record[Ring0, Ring3],
        each_crash_stops_at_its_instruction,
        malformed_packets_and_a_lost_debugger_do_no_harm,
        the_time_out_does_not_run_while_the_guest_is_stopped,
        lldbs_trace_packets_follow_its_protocol,
    ]
}

fn addresses(guest: &str) -> BTreeSet<u64> {
    instructions(guest).into_iter().map(|(addr, _)| addr).collect()
}

/// Runs the guest for a moment.
fn interrupt(remote: &mut Remote, round: u64) -> String {
    remote.send("vCont;c");
    std::thread::sleep(Duration::from_micros(round % 7 * 300));
    remote.send_raw(b"\x03");
    remote.receive()
}

fn run_to(remote: &mut Remote, addr: u64) {
    remote.tell(format!("Z0,{addr:x},1"));
    assert_contains(&remote.ask("c"), &["swbreak"]);
    remote.tell(format!("z0,{addr:x},1"));
    assert_eq!(remote.pc(), addr);
}

fn a_stop_within_a_stub_shows_the_guests_own_state(ring: Ring) {
    let guest =
        Guest::plain(GUEST, ring).cpus(2).probe("name = 'all', at = ['square+*', 'add_square+*'], count_only = true");
    let debuggee = Debuggee::start(guest.probe("at = 'bump', if = 'rsi == 9'"));
    let (mut remote, code, [rounds, square]) =
        (debuggee.remote(), addresses(GUEST), ["rounds", "square"].map(|it| symbol(GUEST, it)));
    let text = remote.read(square, 64);
    remote.set_word(rounds, u64::MAX);
    for round in 0..20 + scaled(200) {
        assert!(interrupt(&mut remote, round).starts_with("T02"));
        for thread in [1, 2] {
            remote.tell(format!("Hg{thread}"));
            let pc = remote.pc();
            assert!(code.contains(&pc), "{pc:#x}");
        }
        if round % 3 == 0 {
            assert!(remote.ask("vCont;s:1;c").starts_with("T05"));
            assert!(code.contains(&remote.pc()));
        }
    }
    assert_eq!(remote.read(square, 64), text);
    remote.set_word(rounds, 3);
    assert_eq!(remote.ask("c"), "W00");

    let run = debuggee.finish();
    let calls = [0, 1].map(|cpu| run.said(&format!("calls.{cpu}")));
    let sums = calls.map(|calls| (1..=calls).fold(0_u64, |sum, side| sum.wrapping_add(side * side)));
    assert_eq!([run.said("sum.0"), run.said("sum.1")], sums);
    let [sites, hits] = run.account("all", ["sites", "hits"]);
    assert_eq!(hits, sites * (calls[0] + calls[1]));
    assert_eq!(run.account("bump", ["hits", "recorded"]), [calls[0] + calls[1], 2]);
    assert_contains(run.probe("all")["mechanism"].as_str().unwrap(), &["jump"]);
}

fn a_step_never_lands_in_the_timers_handler(ring: Ring) {
    const KERNEL: &str = "timer_interrupts";
    let debuggee = Debuggee::start(Guest::kernel(KERNEL, ring).around(&["work", "work_swap"], &[]));
    let (mut remote, ticks) = (debuggee.remote(), symbol(KERNEL, "ticks"));
    run_to(&mut remote, symbol(KERNEL, "keep_timer_running"));
    let before = remote.word(ticks);
    for _ in 0..100 + scaled(1000) {
        assert!(remote.ask("s").starts_with("T05"));
    }
    assert_eq!(remote.word(ticks), before);
    assert_eq!(remote.ask("c"), "W00");
    let run = debuggee.finish();
    let calls = (run.said("main_calls") + run.said("handler_calls")) as usize;
    assert_eq!([run.pairs("work").len(), run.pairs("work_swap").len()], [calls; 2]);
}

fn interruptions_of_a_kernel_with_a_timer_change_nothing(ring: Ring) {
    const KERNEL: &str = "timer_interrupts";
    let debuggee = Debuggee::start(Guest::kernel(KERNEL, ring).around(&["work", "work_swap"], &[]));
    let (mut remote, code, mut stops) = (debuggee.remote(), addresses(KERNEL), 0);
    run_to(&mut remote, symbol(KERNEL, "keep_timer_running"));
    while stops < 2000 && interrupt(&mut remote, stops % 2).starts_with('T') {
        let pc = remote.pc();
        assert!(code.contains(&pc), "{pc:#x}");
        stops += 1;
        if remote.ask("s").starts_with('W') {
            break;
        }
    }
    drop(remote);
    let run = debuggee.finish();
    run.assert_end("exit", 0);
    let calls = (run.said("main_calls") + run.said("handler_calls")) as usize;
    assert_eq!([run.pairs("work").len(), run.pairs("work_swap").len()], [calls; 2]);
    assert!(stops > 0);
}

fn a_halted_vcpu_steps_once_it_has_had_its_interrupt() {
    const KERNEL: &str = "sleeps";
    let debuggee = Debuggee::start(Guest::new(KERNEL));
    let (mut remote, halt, ticks) = (debuggee.remote(), symbol(KERNEL, "halt"), symbol(KERNEL, "ticks"));
    // The `sti` is stepped too: the AMD rig loses its shadow at an exit, and the one interrupt could come before `hlt`.
    run_to(&mut remote, halt - 1);
    let step = |remote: &mut Remote| (remote.ask("s").starts_with("T05"), remote.pc() - halt, remote.word(ticks));
    assert_eq!(step(&mut remote), (true, 0, 0));
    assert_eq!([step(&mut remote), step(&mut remote)], [(true, 1, 0), (true, 2, 1)]);
    assert_eq!(remote.ask("c"), "W00");
}

fn every_instruction_can_have_a_breakpoint() {
    // The same run twice: by steps, and from each breakpoint to the next.
    let [stepped, stopped] = [false, true].map(|has_breakpoints| {
        let debuggee = Debuggee::start(probed(Ring3));
        let (mut remote, mut path) = (debuggee.remote(), Vec::new());
        remote.set_word(symbol(GUEST, "rounds"), 2);
        addresses(GUEST).iter().filter(|_| has_breakpoints).for_each(|addr| remote.tell(format!("Z1,{addr:x},1")));
        while remote.ask("s").starts_with('T') {
            let pc = remote.pc();
            assert!(!has_breakpoints || remote.ask("c").contains("swbreak"));
            assert_eq!(remote.pc(), pc);
            path.push(pc);
        }
        assert_exact(&debuggee.finish(), 1, 0);
        path
    });
    assert!(stepped.len() > 100 && stepped == stopped);
}

fn a_breakpoint_survives_the_copying_of_its_code() {
    const OUTSIDE_THE_IMAGE: u64 = 0x80_0000;
    for (input, place) in [("i", symbol("unpacks_code", "unpacked")), ("o", OUTSIDE_THE_IMAGE)] {
        let debuggee = Debuggee::start(Guest::plain("unpacks_code", Ring0).input(input));
        let (mut remote, mut arguments) = (debuggee.remote(), Vec::new());
        remote.tell(format!("Z0,{place:x},1"));
        while remote.ask("c").contains("swbreak") {
            arguments.push(remote.register(RDI));
            remote.ask("s");
        }
        assert_eq!(arguments, [1, 2, 3]);
        debuggee.finish().assert_end("exit", 0);
    }
}

fn no_watchpoint_of_any_vcpu_is_missed() {
    const CPUS: u64 = 4;
    let debuggee = Debuggee::start(probed(Ring3).cpus(CPUS));
    let (mut remote, rounds) = (debuggee.remote(), 3 + scaled(30));
    remote.set_word(symbol(GUEST, "rounds"), rounds);
    let watched = (0..CPUS).flat_map(|cpu| ["sums", "calls"].map(|name| symbol(GUEST, name) + 8 * cpu));
    watched.for_each(|addr| remote.tell(format!("Z2,{addr:x},8")));
    remote.tell(format!("Z3,{:x},8", symbol(GUEST, "bonus")));
    assert_ne!(remote.ask("Z2,7654321000,8"), "OK");
    let stops = Vec::from_iter(std::iter::repeat_with(|| remote.ask("c")).take_while(|stop| stop.starts_with('T')));
    let count = |text: String| stops.iter().filter(|stop| stop.contains(&text)).count() as u64;
    for (cpu, name) in (0..CPUS).flat_map(|cpu| [(cpu, "sums"), (cpu, "calls")]) {
        assert_eq!(count(format!("thread:{:02x};watch:{:x};", cpu + 1, symbol(GUEST, name) + 8 * cpu)), rounds);
    }
    assert_eq!([count("rwatch:".into()), stops.len() as u64], [CPUS, CPUS + 2 * CPUS * rounds]);
    assert_exact(&debuggee.finish(), CPUS, 0);
}

fn a_probe_stops_at_each_record(ring: Ring) {
    let guest = probed(ring).probe("name = 'third', at = 'add_square', if = 'side % 3 == 0', stop = true");
    let debuggee =
        Debuggee::start(guest.probe("name = 'after', at = 'bump', when = 'after', if = 'rsi == 49', stop = true"));
    let mut remote = debuggee.remote();
    remote.set_word(symbol(GUEST, "rounds"), 12);
    for side in [3, 6] {
        assert!(remote.ask("c").starts_with("T05"));
        assert_eq!([remote.pc(), remote.register(RSI)], [symbol(GUEST, "add_square"), side]);
    }
    // The first instruction of `bump` has left its sum in rax.
    assert!(remote.ask("c").starts_with("T05"));
    assert_eq!(remote.register(0), (1..=7).map(|side| side * side).sum::<u64>());
    assert_contains(&remote.console, &["`third`", "`after`"]);
    assert!(remote.ask("c").starts_with("T05") && remote.ask("s").starts_with("T05"));
    assert_eq!(remote.pc(), *addresses(GUEST).range(symbol(GUEST, "add_square") + 1..).next().unwrap());
    remote.tell("D");
    let run = debuggee.finish();
    assert_exact(&run, 1, 0);
    assert_eq!(
        [run.account("third", ["hits", "recorded"]), run.account("after", ["hits", "recorded"])],
        [[12, 4], [12, 1]]
    );
    assert_eq!(run.probe("third")["mechanism"], "jump");
}

fn each_crash_stops_at_its_instruction() {
    for (input, signal, function, offset) in [("u", "04", "invalid_opcode", 5), ("d", "08", "divide_by_zero", 2)] {
        let debuggee = Debuggee::start(Guest::plain("ends", Ring3).input(input).probe(format!("at = '{function}'")));
        let mut remote = debuggee.remote();
        assert!(remote.ask("c").starts_with(&format!("T{signal}")));
        assert_eq!(remote.pc(), symbol("ends", function) + offset);
        assert_eq!(remote.ask("c"), format!("X{signal}"));
        debuggee.finish().assert_end("crash", 134);
    }
}

fn malformed_packets_and_a_lost_debugger_do_no_harm() {
    let debuggee = Debuggee::start(probed(Ring3).cpus(2));
    assert_eq!(debuggee.socket().metadata().unwrap().mode() & 0o777, 0o600);
    // None of these is a debugger, so the guest goes on waiting for one.
    let _silent = UnixStream::connect(debuggee.socket()).unwrap();
    let mut browser = UnixStream::connect(debuggee.socket()).unwrap();
    browser.write_all(b"POST / HTTP/1.1\r\n\r\n$k#6b").unwrap();
    assert_eq!(browser.read(&mut [0]).unwrap_or(0), 0);
    UnixStream::connect(debuggee.socket()).unwrap().write_all(b"$g#00$qC#b4$m1").unwrap();

    let (mut remote, mut random) = (debuggee.remote(), fastrand::Rng::with_seed(1));
    assert_eq!(remote.pc(), symbol(GUEST, "entry"));
    let starts = "m p P G H Hg Hc T z0, z2, Z9, Z0,7654321000,1;X q qXfer:features:read: qXfer:btrace:read:all: qRcmd, \
        qThreadExtraInfo, Qbtrace-conf:pt:size= jLLDBTraceStart: jLLDBTraceGetBinaryData: vCont;x vCont;s:f M7654321000, X7654321000,";
    let (starts, parts) =
        (Vec::from_iter(starts.split(' ')), ["ffffffffffffffff", "0", "-1", "7f", ",", ":", ";", "=", "{", "\u{e9}"]);
    for _ in 0..100 + scaled(5000) {
        let rest = String::from_iter((0..random.usize(..6)).map(|_| random.choice(parts).unwrap()));
        remote.ask(format!("{}{rest}", random.choice(&starts).unwrap()));
    }
    remote.send_raw(b"$g#00");
    assert!(remote.receive().starts_with('E') && remote.ask("0".repeat(1 << 20)).starts_with('E'));

    remote.tell(format!("Z2,{:x},8", symbol(GUEST, "sums")));
    remote.tell(format!("Z0,{:x},1", symbol(GUEST, "square")));
    assert_contains(&remote.ask("c"), &["swbreak"]);
    remote.send_raw(b"$m10");
    drop(remote);
    let run = debuggee.finish();
    assert_exact(&run, 2, 0);
    assert_eq!([run.said("sum.0"), run.said("sum.1")], [55; 2]);
}

fn the_time_out_does_not_run_while_the_guest_is_stopped() {
    let debuggee = Debuggee::start(Guest::plain("ends", Ring0).input("j").timeout("1s"));
    let past_the_time_out = || std::thread::sleep(Duration::from_millis(1100));
    past_the_time_out();
    let mut remote = debuggee.remote();
    assert!(remote.ask("s").starts_with("T05"));
    past_the_time_out();
    assert!(remote.ask("s").starts_with("T05"));
    assert_eq!(remote.ask("c"), "W7c");
    debuggee.finish().assert_end("timeout", 124);
}

/// The packets are those of LLDB's "GDB Remote Protocol Extensions".
fn lldbs_trace_packets_follow_its_protocol() {
    let debuggee = Debuggee::start(Guest::plain(GUEST, Ring3).cpus(2));
    let mut remote = debuggee.remote();
    let ask = |remote: &mut Remote, name: &str, fields: &str| {
        remote.send(format!(r#"jLLDBTrace{name}:{{"type":"intel-pt"{fields}}}]"#));
        remote.receive_bytes()
    };
    let json = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).unwrap();
    assert_eq!(json(remote.ask("jLLDBTraceSupported").into())["name"], "intel-pt");
    assert_eq!(ask(&mut remote, "Start", r#","tids":[2],"iptTraceSize":4096,"enableTsc":false"#), b"OK");
    for refused in [r#","tids":[2]"#, r#","tids":[3]"#, r#","perCpuTracing":true"#] {
        assert!(ask(&mut remote, "Start", refused).starts_with(b"E01;"));
    }
    remote.ask("vCont;s:2");
    let state = json(ask(&mut remote, "GetState", ""));
    let packets = ask(&mut remote, "GetBinaryData", r#","kind":"iptTrace","tid":2"#);
    assert_eq!(
        state["tracedThreads"],
        serde_json::json!([{"tid": 2, "binaryData": [{"kind": "iptTrace", "size": packets.len()}]}])
    );
    assert!(hex(&packets).starts_with(&"0282".repeat(8)), "a trace starts with a PSB");
    let cpu_info = ask(&mut remote, "GetBinaryData", r#","kind":"procfsCpuInfo""#);
    assert_eq!(state["processBinaryData"][0]["size"], cpu_info.len());
    assert_eq!(ask(&mut remote, "Stop", ""), b"OK");
    assert_eq!(json(ask(&mut remote, "GetState", ""))["tracedThreads"], serde_json::json!([]));
    drop(remote);
    assert_eq!(crate::debugger::flow(&debuggee.finish()), [symbol(GUEST, "entry")]);
}
