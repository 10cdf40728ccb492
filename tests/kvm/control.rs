//! Watching and steering a guest while it runs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::Ring::Ring3;
use crate::harness::{
    Guest, Output, Process, Run, Trial, assert_contains, guestflow, number, scaled, skip_unless, wait_until,
};

pub fn tests() -> Vec<Trial> {
    tests![
        steering_loses_no_hit_and_bad_requests_change_nothing,
        a_module_is_added_by_flags_replaced_and_removed,
        the_branch_trace_starts_and_stops,
        a_stalled_reader_cannot_hold_up["timeout", "stop", "SIGINT"],
        nor_can_it_hold_up_the_demo_or_its_messages,
    ]
}

const PIPE_CAPACITY: usize = 64 << 10;

fn ctl(folder: &Path, arguments: &[&str]) -> Output {
    Process::start(guestflow().current_dir(folder).args(["ctl", "s"]).args(arguments)).finish()
}

/// A request without `guestflow ctl`, since a process is slow to start in a rig.
fn ask(folder: &Path, request: Value) -> Value {
    let (mut stream, mut reply) = (UnixStream::connect(folder.join("s")).unwrap(), String::new());
    writeln!(stream, "{request}").unwrap();
    BufReader::new(stream).read_line(&mut reply).unwrap();
    serde_json::from_str(&reply).unwrap()
}

fn wait_for_socket(process: &mut Process, folder: &Path) {
    wait_until("it listens", || {
        UnixStream::connect(folder.join("s")).is_ok() || process.child.try_wait().unwrap().is_some()
    });
}

fn steering_loses_no_hit_and_bad_requests_change_nothing() {
    let (mut process, folder) =
        Guest::plain("spin", Ring3).cpus(2).flag("--control", "s").timeout("300s").start_with(|command| {
            command.args(["--paused", "--live"]);
        });
    let here = folder.path();
    let done = |request: Value| assert!(ask(here, request.clone())["done"].is_string(), "{request}");
    let status = || ask(here, json!({"do": "status"}))["status"].take();
    let hits = || number(&status()["modules"][1]["probes"][0]["hits"]);
    wait_for_socket(&mut process, here);
    let _silent = UnixStream::connect(here.join("s")).unwrap();
    fs::write(here.join("sums.toml"), "\u{feff}[[probe]]\r\nat = 'bump'\r\ncapture = ['rsi']\r\n").unwrap();
    assert_eq!(ctl(here, &["add", "sums.toml"]).code, 0);
    let follow = ["report", "trace.gflow", "--follow", "--format", "jsonl", "--phase", "marker"];
    let follower = Process::start(guestflow().current_dir(here).args(follow));
    assert_eq!(hits(), 0);
    done(json!({"do": "resume"}));
    wait_until("the probe fires", || hits() > 10);

    done(json!({"do": "pause"}));
    let (paused, cleared) = (status(), hits());
    let add = |text: &str| json!({"do": "add", "path": "/more.toml", "module": "more", "text": text});
    let hardware =
        "{ at = ['entry', 'bump', 'print', 'report_nth', 'has_input'], mechanism = 'hardware', module = 'b' }";
    for (request, reason) in [
        (add("probe = [{ at = 'print' }, { at = 'bmup', module = 'b' }]"), "did you mean `bump`"),
        (add("probe = [{ at = 'print' }, { at = 'bump', module = 'sums' }]"), "already"),
        (add(&format!("probe = [{{ at = 'print' }}, {hardware}]")), "hardware"),
        (json!({"do": "disable", "module": "sum"}), "did you mean `sums`"),
        (json!({"do": "snapshot", "path": here.join("trace.gflow")}), "overwrite"),
        (json!({"do": "snapshot", "path": here.join("probes.toml")}), "overwrite"),
        (json!({"do": "flow", "on": true}), "no branch trace"),
        (add("probe = [{ at = 'print', flow = 'start' }]"), "flow"),
        (json!("stop, please"), "not one of guestflow's"),
    ] {
        assert_contains(ask(here, request)["refused"].as_str().unwrap(), &[reason]);
    }
    assert_eq!(serde_json::from_str::<Value>(&ctl(here, &["status", "--json"]).stdout).unwrap(), paused);
    done(json!({"do": "snapshot", "path": here.join("so-far.jsonl")}));
    assert_eq!(fs::read_to_string(here.join("so-far.jsonl")).unwrap().lines().count() as u64, cleared);
    done(json!({"do": "disable", "module": "sums"}));
    assert_eq!(status()["modules"][1]["enabled"], false);
    ["clear", "enable"].iter().for_each(|action| done(json!({"do": action, "module": "sums"})));
    done(json!({"do": "marker", "text": "halfway"}));
    done(json!({"do": "resume"}));
    wait_until("the probe fires again", || hits() > cleared);
    process.send(b".");

    let run = Run::finish(process, folder);
    run.assert_end("exit", 0);
    let calls = run.said("count.0") + run.said("count.1");
    assert_eq!(run.account("bump", ["hits", "evicted"]), [calls, cleared]);
    assert_eq!(run.stderr.matches("rsi=").count() as u64, calls, "--live shows every record");
    let followed = follower.finish();
    assert_eq!((followed.code, followed.stdout.matches("halfway").count(), &*followed.stderr), (0, 1, ""));
    assert!(!run.folder.path().join("s").exists());
}

fn a_module_is_added_by_flags_replaced_and_removed() {
    let (mut process, folder) =
        Guest::plain("spin", Ring3).flag("--control", "s").timeout("300s").start_with(|command| {
            command.arg("--paused");
        });
    let here = folder.path();
    let modules = || ask(here, json!({"do": "status"}))["status"]["modules"].take();
    let wait_for_hits = || wait_until("the probe fires", || number(&modules()[1]["probes"][0]["hits"]) > 10);
    wait_for_socket(&mut process, here);
    assert_eq!(ctl(here, &["add", "-p", "bump", "--capture", "first=rsi"]).code, 0);
    assert_contains(&ctl(here, &["add", "-p", "bump"]).stderr, &["already"]);
    assert_contains(&ctl(here, &["replace", "--module", "bump", "-p", "bmup"]).stderr, &["did you mean `bump`"]);
    ask(here, json!({"do": "resume"}));
    wait_for_hits();
    assert_eq!(ctl(here, &["replace", "-p", "bump", "--capture", "second=rsi"]).code, 0);
    wait_for_hits();
    assert_eq!((ctl(here, &["remove", "bump"]).code, modules().as_array().unwrap().len()), (0, 1));
    assert_contains(&ctl(here, &["enable", "bump"]).stderr, &["unknown module"]);
    process.send(b".");

    // The guest numbers its calls, so none was lost or doubled in the exchange.
    let run = Run::finish(process, folder);
    let firsts = run.records().iter().take_while(|record| record.values["first"].is_string()).count();
    let numbers =
        run.records().iter().enumerate().map(|(index, it)| it.int(if index < firsts { "first" } else { "second" }));
    assert!(numbers.eq(1..=run.records().len() as u64) && (11..run.records().len() - 10).contains(&firsts));
}

fn the_branch_trace_starts_and_stops() {
    let guest = Guest::plain("echoes_input", Ring3).flag("--control", "s").timeout("300s");
    let (mut process, folder) = guest.config("[flow]\nranges = ['entry']\nenabled = false").start();
    wait_for_socket(&mut process, folder.path());
    let mut echo = |typed: &str| {
        process.send(typed.as_bytes());
        process.wait_for(&typed.to_uppercase());
    };
    echo("before");
    assert_eq!(ctl(folder.path(), &["flow", "start"]).code, 0);
    echo("xyz");
    assert!(ask(folder.path(), json!({"do": "flow", "on": false, "vcpu": 0}))["done"].is_string());
    echo("after");
    process.send(b".");
    let run = Run::finish(process, folder);
    run.assert_end("exit", 0);
    let line = include_str!("../../guest-tests/runtime/guest.h").lines().position(|line| line.contains("void out8("));
    let instructions = run.ask(&["flow", "trace.gflow", "--addr", &format!("guest.h:{}", line.unwrap() + 1)]);
    let shown = Vec::from_iter(instructions.lines().filter(|line| line.contains(" entry")));
    assert_eq!(shown.iter().filter(|line| line.ends_with("out dx, al")).count(), "xyz".len(), "{instructions}");
    assert!(shown.iter().all(|line| !line.contains("call")), "{instructions}");
}

fn a_stalled_reader_cannot_hold_up(ending: &str) {
    skip_unless(ending != "stop" || scaled(100) == 100, "a rig is slow, and the other endings take the same path");
    let (_reader, mut full) = std::io::pipe().unwrap();
    full.write_all(&[b'.'; PIPE_CAPACITY]).unwrap();
    let guest = Guest::plain("counts_up", Ring3).probe("at = 'read_byte'").flag("--control", "s");
    let (mut process, folder) = guest.timeout(if ending == "timeout" { "2s" } else { "3000s" }).start_with(|command| {
        command.stdout(full.try_clone().unwrap()).stderr(full);
    });
    if ending != "timeout" {
        wait_for_socket(&mut process, folder.path());
        wait_until("the guest has printed", || ask(folder.path(), json!({"do": "status"}))["status"]["records"] == 1);
    }
    let (reason, code) = match ending {
        "timeout" => ("timeout", 124),
        "stop" => {
            assert_eq!(ctl(folder.path(), &["stop"]).code, 0);
            ("stopped", 0)
        }
        _ => {
            process.signal(libc::SIGINT);
            ("interrupted", 130)
        }
    };
    Run::finish(process, folder).assert_end(reason, code);
}

fn nor_can_it_hold_up_the_demo_or_its_messages() {
    let ((_reader, mut full), folder) = (std::io::pipe().unwrap(), tempfile::tempdir().unwrap());
    full.write_all(&[b'.'; PIPE_CAPACITY]).unwrap();
    let demo = Process::start_with(guestflow().current_dir(&folder).arg("demo"), |command| {
        command.stdout(full.try_clone().unwrap());
    });
    let is_complete = || guestflow::Recording::open(folder.path().join("demo.gflow")).is_ok_and(|it| it.is_complete());
    wait_until("the demo's guest has ended", is_complete);
    demo.signal(libc::SIGINT);
    assert_contains(&demo.finish().stderr, &["heap_alloc"]);

    // The guest touches an address without a device, which its vCPU's thread logs.
    let (_reader, mut full) = std::io::pipe().unwrap();
    full.write_all(&[b'.'; PIPE_CAPACITY]).unwrap();
    let (process, folder) = Guest::new("leaves_the_guest").timeout("3s").start_with(|command| {
        command.env("RUST_LOG", "guestflow::vm::devices=info").stderr(full);
    });
    Run::finish(process, folder).assert_end("exit", 0);
}
