//! Watchpoints, against what the guests say that they wrote.

use std::fs;
use std::sync::{Arc, Mutex};

use guestflow::{Config, Kind, Module, On, Probe, Subscription, Tracer};
use serde_json::{Value, json};

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Process, Run, Trial, assert_contains, built, guestflow, hex, host, symbol, wait_until};

pub fn tests() -> Vec<Trial> {
    tests![
        records_equal_the_guests_own_log[Ring0, Ring3],
        values_have_their_types[Ring0, Ring3],
        reads_are_seen_on_request[Ring0, Ring3],
        a_device_is_named_as_the_writer_of_probed_code,
        a_handlers_writes_are_seen_beside_the_idt[Ring0, Ring3],
        a_descriptor_can_be_marked_on_a_watched_page,
        a_stack_is_watched_or_refused,
        a_page_table_is_watched_or_refused,
        ctl_adds_one_beside_a_jump,
        a_subscriber_hears_of_each_access,
    ]
}

fn bytes(digits: &str) -> Vec<u8> {
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn notes(run: &Run) -> String {
    run.info["notes"].to_string()
}

fn records_equal_the_guests_own_log(ring: Ring) {
    const GUEST: &str = "writes_at_random_high";
    let run = Guest::plain(GUEST, ring).cpus(4).flag("--watch", "arena.target").passes();
    let (target, lines) = (symbol(GUEST, "arena") + 4096 - 24, Vec::from_iter(run.stdout.lines()));
    let mut logs =
        Vec::from_iter(lines[..4].iter().map(|line| {
            line.split_whitespace().map(bytes).filter(|entry| entry[8] < 32 + 48 && entry[8] + entry[9] > 32)
        }));
    let mut memory = vec![0; 48];
    for record in run.records() {
        let entry = logs[record.vcpu as usize].next().unwrap_or_else(|| panic!("{record:?} is in no log"));
        let (site, offset, size) =
            (u64::from_le_bytes(entry[..8].try_into().unwrap()), entry[8] as usize, entry[9] as usize);
        let (start, end, old) = (offset.max(32) - 32, (offset + size).min(32 + 48) - 32, hex(&memory));
        if entry[10] == 1 {
            assert_eq!(entry[11..15], memory[start..end], "{record:?} is out of order");
        }
        memory[start..end].copy_from_slice(&entry[15 + start + 32 - offset..][..end - start]);
        let (address, size) = (format!("{:#x}", target + start as u64), (end - start).to_string());
        let expected = json!({"address": address, "size": size, "old": old, "new": hex(&memory)});
        assert_eq!((record.addr, &*record.phase, &record.values), (site, "write", &expected));
    }
    assert!(logs.iter_mut().all(|log| log.next().is_none()), "writes are missing");
    assert_eq!(hex(&memory), lines[4]);
}

const ACCOUNTS: &str = "keeps_accounts";

fn values(run: &Run, probe: &str, name: &str) -> Vec<Value> {
    run.of(probe).iter().map(|record| record.values[name].clone()).collect()
}

fn values_have_their_types(ring: Ring) {
    let at = |name| symbol(ACCOUNTS, name);
    let run = Guest::plain(ACCOUNTS, ring)
        .input("q")
        .probe("name = 'write', watch = 'accounts[1].balance', stack = 2")
        .probe("name = 'change', watch = 'accounts[1].balance', on = 'change'")
        .probe("name = 'whole', watch = 'accounts[1]', if = 'new.state != old.state'")
        .probe("name = 'armed', watch = 'account->balance', arm_at = 'deposit', once = true")
        .probe(format!("name = 'physical', watch = 'phys({:#x}, 2)'", at("accounts") + 16 + 3))
        .probe("watch = 'history'")
        .probe("watch = 'last_owner'")
        .probe("name = 'null', watch = '*last_owner', arm_at = 'entry'")
        .probe("name = 'nowhere', watch = 'bytes(0x7000000000, 1)'")
        .probe("at = 'adds', when = 'both'")
        .passes_unchanged();
    assert_eq!(values(&run, "write", "old"), ["0", "-5", "-5"]);
    assert_eq!(values(&run, "write", "new"), ["-5", "-5", "-10"]);
    assert_eq!(
        (values(&run, "change", "new"), run.account("change", ["hits", "filtered"])),
        (vec![json!("-5"), json!("-10")], [3, 1])
    );
    assert_eq!(
        [&run.only("armed").values["new"], &run.only("armed").values["address"]],
        [&json!("-5"), &run.of("write")[0].values["address"]]
    );
    assert_eq!(values(&run, "physical", "new"), ["0001", "ff01", "ff01", "ff01"]);
    let (first, whole) = (&run.json(&["--probe", "write"])[0], &run.json(&["--probe", "whole"])[0]);
    assert_eq!((run.of("write")[0].addr, &first["points_to"]["address"]), (at("adds"), &json!("accounts+0x10")));
    assert_contains(&first["stack"].to_string(), &["deposit", "entry+"]);
    assert_eq!([&whole["fields"]["old"]["state"], &whole["fields"]["new"]["state"]], ["CLOSED", "OPEN"]);
    let order = run.records().iter().filter(|it| ["adds", "write"].contains(&&*it.probe)).map(|it| &*it.phase);
    assert_eq!(Vec::from_iter(order.take(3)), ["before", "write", "after"]);

    let history = run.of("history");
    assert_eq!(Vec::from_iter(history.iter().map(|it| it.int("address") - at("history"))), [6000, 0]);
    assert_eq!([&history[0].values["new"], &history[1].values["size"]], ["07000000", "8192"]);
    assert_eq!((history[1].addr, history[1].values["old"].as_str().unwrap().find('7')), (at("clears"), Some(12_001)));
    assert_eq!(run.only("last_owner").int("old"), 0);
    assert_eq!(run.account("nowhere", ["armed", "hits"]), [0, 0]);
    assert_contains(&notes(&run), &["`nowhere` was not armed: 0x7000000000 led to no RAM"]);
    assert_eq!(run.report(&["--phase", "write", "--where", "new == -10"]).len(), 2);
}

fn reads_are_seen_on_request(ring: Ring) {
    let guest = Guest::plain(ACCOUNTS, ring).input("q").flag("--watch", "accounts[1].balance").flag("--on", "access");
    let run = guest.passes();
    let seen = Vec::from_iter(run.records().iter().map(|it| (it.addr, &*it.phase, it.values["new"].as_str().unwrap())));
    let [adds, reads] = ["adds", "reads"].map(|name| symbol(ACCOUNTS, name));
    assert_eq!(seen, [(adds, "write", "-5"), (adds, "write", "-5"), (adds, "write", "-10"), (reads, "read", "-10")]);
    assert_eq!(run.said("balance"), 10);
}

fn a_device_is_named_as_the_writer_of_probed_code() {
    let (disk, new_code) =
        (tempfile::NamedTempFile::new().unwrap(), [&[0x05, 2, 0, 0, 0, 0xc3][..], &[0; 506]].concat());
    fs::write(&disk, [vec![0; 512], new_code].concat()).unwrap();
    let run = Guest::plain("uses_the_disk", Ring0)
        .flag("--disk", disk.path())
        .probe("at = 'target', when = 'after', capture = ['rax']")
        .probe("name = 'code', watch = 'bytes(target, 6)'")
        .probe("watch = 'used.index'")
        .passes();
    let written = run.only("code");
    assert_eq!([&written.values["old"], &written.values["new"]], ["b801000000c3", "0502000000c3"]);
    assert_eq!((written.symbol.as_deref(), &written.values["device"]), (Some("virtio-blk"), &json!("virtio-blk")));
    assert_eq!((run.ints("used.index", "new"), run.ints("target", "rax")), (vec![1, 2], vec![1, 102]));
}

fn a_handlers_writes_are_seen_beside_the_idt(ring: Ring) {
    let run = Guest::kernel("timer_interrupts", ring).probe("watch = 'handler_calls'").passes();
    assert_eq!(run.ints("handler_calls", "new"), Vec::from_iter(1..=run.said("handler_calls")));
}

fn a_descriptor_can_be_marked_on_a_watched_page() {
    let run = Guest::new("marks_descriptors")
        .probe("watch = 'tables.counter'")
        .probe("watch = 'tables.gdt[7]'")
        .passes_unchanged();
    assert_eq!(run.ints("tables.counter", "new"), [1]);
    assert_eq!(run.ints("tables.gdt[7]", "new").last(), Some(&run.said("descriptor")));
}

fn a_stack_is_watched_or_refused() {
    // Where an interrupt from ring 3 leaves its address.
    let guest = Guest::kernel("skips_faults", Ring3).probe("name = 'slot', watch = 'u64[interrupt_stack_top - 40]'");
    let run = guest.passes_unchanged();
    if host().emulates_ring0 {
        return assert_contains(&notes(&run), &["`slot` was removed", "has a stack"]);
    }
    let written = run.ints("slot", "new");
    assert!((0..3).all(|index| written.contains(&run.said(&format!("rip.{index}")))), "{written:x?}");
}

fn a_page_table_is_watched_or_refused() {
    let run = Guest::kernel("retries_page_faults", Ring0).probe("name = 'entry', watch = 'root_table[1]'").passes();
    if host().emulates_ring0 {
        return assert_contains(&notes(&run), &["`entry` was removed", "is a page table"]);
    }
    let written = run.of("entry");
    assert_eq!((written[0].int("old"), written[0].int("new") & 0xfff), (0, 7));
    assert_eq!(written.last().unwrap().int("new") & 0xfff, 0x27, "the CPU marks the entry as accessed");
}

fn ctl_adds_one_beside_a_jump() {
    let (mut process, folder) = Guest::plain(ACCOUNTS, Ring0).probe("at = 'deposit'").flag("--control", "s").start();
    let ctl = |arguments: &[&str]| {
        Process::start(guestflow().current_dir(&folder).args(["ctl", "s"]).args(arguments)).finish()
    };
    let wait_for = |hits: &str| {
        wait_until("it has got there", || ctl(&["status", "--json"]).stdout.contains(&format!("\"hits\":{hits},")))
    };
    fs::write(folder.path().join("late.toml"), "[[probe]]\nname = 'late'\nwatch = 'accounts[2].balance'\n").unwrap();
    process.send(b"..");
    wait_for("8");
    // By then the eighth call has made its write too.
    wait_until("the guest is idle", || ctl(&["add", "late.toml"]).code == 0);
    process.send(b"...");
    wait_for("3");
    assert_eq!(ctl(&["disable", "late"]).code, 0);
    process.send(b".q");
    let run = Run::finish(process, folder);
    assert_eq!(
        (values(&run, "late", "new"), run.account("deposit", ["hits"])),
        (vec![json!("3"), json!("4"), json!("5")], [12])
    );
    assert!(run.of("late").iter().all(|record| record.addr == symbol(ACCOUNTS, "adds")));
}

fn a_subscriber_hears_of_each_access() {
    let mut config = Config::new(guestflow::Guest::new(built(ACCOUNTS)));
    let watch = Module::new("watch").probe(Probe::watch("accounts[1].balance").on(On::Access)).max_hits(4);
    config.modules = vec![watch, Module::new("lines").probe(Probe::event("console"))];
    config.guest.until = Some("waiting".into());
    let (mut tracer, heard) =
        (Tracer::builder(&config).serial(std::io::sink()).build().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let list = heard.clone();
    tracer.subscribe(Subscription::to(&[Kind::Watch, Kind::Event]), move |event, (): &mut ()| {
        let last = event.arguments.last().unwrap();
        list.lock().unwrap().push(format!("{} {}={}", event.operation, last.name, last.value));
    });
    assert_eq!(tracer.operations(Kind::Watch), ["read", "write"]);
    tracer.run().unwrap();
    let expected = ["write new=-5", "write new=-5", "write new=-10", "read new=-10", "console line=balance=0xa"];
    assert_eq!(heard.lock().unwrap()[..5], expected);
}
