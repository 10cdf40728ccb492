//! Jump probes, against the guest's own counts and against traps.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Run, Trial, assert_contains, host, instructions, number, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        conditions_agree_with_the_guests_own_arithmetic[Ring0, Ring3],
        records_are_those_of_traps["before", "after", "both", "call", "blocks"],
        pointers_at_every_instruction_read_as_by_traps,
        plain_calls_are_those_of_traps["interpreter-O2", "zlib-short"],
        repeated_calls_are_those_of_traps,
        stacks_are_those_of_traps,
        a_pointer_is_followed_or_marked[Ring0, Ring3],
        auto_picks_the_quicker_mechanism[Ring0, Ring3],
        plain_integers_are_those_of_traps,
        tight_spots_are_left_intact[Ring0, Ring3],
        a_crash_in_a_moved_instruction_names_its_own_address,
        interrupts_and_nmis_hit_the_same_site,
        jumps_and_traps_of_two_vcpus_merge_in_order,
        a_trap_that_is_under_way_survives_becoming_a_jump,
        code_far_from_the_end_of_ram_gets_jumps,
        code_with_two_addresses_gets_traps,
        times_follow_a_tsc_that_is_not_the_hosts,
    ]
}

/// Asserts that each of `probes` stayed a jump, at all its sites.
#[track_caller]
fn assert_jumps(run: &Run, probes: &[&str]) {
    assert_eq!(run.info["notes"], serde_json::json!([]));
    probes.iter().for_each(|probe| assert_eq!(run.probe(probe)["mechanism"], "jump", "{probe}"));
}

fn conditions_agree_with_the_guests_own_arithmetic(ring: Ring) {
    let source = include_str!("../../guest-tests/plain/tests_conditions.c");
    let conditions =
        source.lines().filter(|line| line.starts_with("    X(")).map(|line| line.split('"').nth(1).unwrap());
    let conditions = Vec::from_iter(conditions.enumerate());
    let add = |guest: Guest, (index, text): &(usize, &str)| {
        guest.probe(format!("at = 'site_{index}', if = '{text}', mechanism = 'jump', count_only = {}", index % 2 == 1))
    };
    let run = conditions.iter().fold(Guest::plain("tests_conditions", ring), add).passes();
    assert!(conditions.len() > 10);
    for (index, text) in conditions {
        let (probe, holds) = (format!("site_{index}"), run.said(&format!("holds.{index}")));
        let [hits, recorded, counted] = run.account(&probe, ["hits", "recorded", "counted"]);
        assert_eq!([hits, recorded + counted], [run.said("visits"), holds], "{text}");
        assert!(0 < holds && holds < hits, "{text} shows nothing");
        assert_jumps(&run, &[&probe]);
    }
}

pub fn every_instruction(name: &str) -> String {
    Vec::from_iter(instructions(name).iter().map(|(address, _)| format!("{address:#x}"))).join(", ")
}

fn records_are_those_of_traps(when: &str) {
    let (name, every) = ("interpreter-O2", every_instruction("interpreter-O2"));
    let registers = "'rax', 'rbx', 'rcx', 'rdx', 'rsi', 'rdi', 'rsp', 'rbp', 'r8', 'r15', 'rip', 'carry=rflags & 1'";
    let probe = match when {
        "call" | "blocks" => format!("at = '*', capture_return = [{registers}]"),
        _ => format!("at = [{every}]"),
    };
    assert_as_by_traps(Guest::plain(name, Ring3), &format!("when = '{when}', capture = [{registers}], {probe}"));
}

/// Most of these registers are no pointers, most of the time.
fn pointers_at_every_instruction_read_as_by_traps() {
    let captures =
        "'u64[rsp]', 'u8[u64[rsp]]', 'i16[rdi + 4 * (rax & 3)]', 'str(rsi, 20)', 'str(rdx)', 'bytes(rbx, 12)'";
    let probe = format!("capture = [{captures}], at = [{}]", every_instruction("interpreter-O2"));
    assert_as_by_traps(Guest::plain("interpreter-O2", Ring3), &probe);
}

/// These are paired without the handler that traps use.
fn plain_calls_are_those_of_traps(name: &str) {
    let captures = "capture = ['rdi', 'i32(rsi)', 'u64[rsp]'], capture_return = ['rax', 'i8(rdx)']";
    assert_as_by_traps(Guest::plain(name, Ring3), &format!("at = '*', when = 'call', {captures}"));
}

/// A run of calls from one place has a loop of its own.
fn repeated_calls_are_those_of_traps() {
    let captures = "capture = ['rdi', 'rsi'], capture_return = ['rax']";
    let run =
        assert_as_by_traps(Guest::plain("shared_site", Ring3), &format!("at = 'bump', when = 'call', {captures}"));
    assert_eq!(run.stub_runs.map(|runs| runs > run.said("count.0")), Some(true));
}

fn stacks_are_those_of_traps() {
    let guest = Guest::plain("interpreter-O0", Ring3);
    let run = assert_as_by_traps(guest.clone(), "at = '*', when = 'call', stack = 32");
    assert!(run.json(&[]).iter().any(|record| record["stack"].as_array().is_some_and(|frames| frames.len() > 3)));
    assert!(run.stub_runs.unwrap() > run.account("all", ["hits"])[0] / 2);
    assert_as_by_traps(guest, &format!("stack = 3, at = [{}]", every_instruction("interpreter-O0")));

    let run = Guest::plain("interpreter-O2", Ring3).probe("at = 'report', stack = 4").passes();
    assert_eq!(run.probe("report")["mechanism"], "trap");
}

fn a_pointer_is_followed_or_marked(ring: Ring) {
    let guest = || Guest::plain("follows_pointers", ring);
    let captures = "'len=p->len', 'p->delta', 'name=str(p->name, 16)', 'path=str(p->path)', 'next=p->next->len', '*p'";
    let run = assert_as_by_traps(guest(), &format!("at = 'visit', capture = [{captures}]"));
    let values = Vec::from_iter(run.json(&[]).into_iter().map(|record| record["values"].clone()));
    let good = Vec::from_iter(values.chunks(10).flat_map(|round| &round[..4]));
    assert_eq!(good.iter().map(|it| number(&it["len"])).sum::<u64>(), run.said("sum"));
    assert_eq!(
        [&good[0]["path"], &good[1]["path"], &good[2]["name"]],
        ["/etc/motd", &"x".repeat(99), "sixteen letters!"]
    );
    assert_eq!(run.json(&["--where", "len >= 0"]).len(), good.len());
    // A long string and each bad pointer other than null take a trap.
    assert_eq!(run.stub_runs, Some(3 * 3));

    let run = assert_as_by_traps(guest(), "at = 'visit', if = 'p && p->len < 50', capture = ['p->len']");
    assert_eq!(run.account("all", ["hits", "recorded", "condition_faults"]), [30, 6, 15]);
}

fn auto_picks_the_quicker_mechanism(ring: Ring) {
    let guest = Guest::plain("follows_pointers", ring).probe("at = 'visit'");
    let (process, folder) = guest.start_with(|command| _ = command.env_remove("GUESTFLOW_SLOW_JUMPS"));
    let is_emulated = ring == Ring0 && host().emulates_ring0;
    assert_eq!(Run::finish(process, folder).probe("visit")["mechanism"], if is_emulated { "trap" } else { "jump" });
}

/// Runs `guest` with a probe of these `keys` by traps and by jumps, and returns the second run.
pub fn assert_as_by_traps(guest: Guest, keys: &str) -> Run {
    let guest = guest.probe(format!("name = 'all', {keys}"));
    let [trapped, jumped] = ["trap", "auto"].map(|mechanism| guest.clone().flag("--mechanism", mechanism).passes());
    let timeless = |run: &Run| {
        let mut records = run.json(&[]);
        let times = ["time_ns", "duration_ns", "overhead_ns"];
        records.iter_mut().for_each(|record| record.as_object_mut().unwrap().retain(|key, _| !times.contains(&&**key)));
        records
    };
    let (expected, found) = (timeless(&trapped), timeless(&jumped));
    assert!(!expected.is_empty() && jumped.account("all", ["hits"])[0] > 20);
    assert_eq!(expected.iter().zip(&found).find(|(expected, found)| expected != found), None);
    assert_eq!((found.len(), &jumped.stdout), (expected.len(), &trapped.stdout));
    assert_eq!(trapped.probe("all")["mechanism"], "trap");
    assert_contains(jumped.probe("all")["mechanism"].as_str().unwrap(), &["jump"]);
    jumped
}

fn plain_integers_are_those_of_traps() {
    let lists = ["'rsi', 'edi', 'i8(rcx)', 'i16(dx)'", "'i32[limit]', 'u8[limit + 3]', 'rsp'", "'dh', 'i64(esi)'", ""];
    let add = |guest: Guest, (index, list)| guest.probe(format!("at = 'site_{index}', capture = [{list}]"));
    let guest = lists.into_iter().enumerate().fold(Guest::plain("tests_conditions", Ring3), add);
    let [trapped, jumped] = ["trap", "jump"].map(|mechanism| guest.clone().flag("--mechanism", mechanism).passes());
    let values = |run: &Run| Vec::from_iter(run.records().iter().map(|record| (record.addr, record.values.clone())));
    assert_eq!(values(&jumped), values(&trapped));
    assert_eq!(jumped.records().len() as u64, 4 * jumped.said("visits"));
}

fn tight_spots_are_left_intact(ring: Ring) {
    let jumps = ["cramped", "no_stack", "still_none", "caller_of", "peek"];
    let guest = Guest::plain("tight_spots", ring).input("q").around(&jumps, &["rsp", "rflags"]);
    let traps = ["loops_at_once", "entered_midway", "entries+8"];
    let run = guest.around(&traps, &["rdi"]).around(&["rewriting"], &[]).passes();
    assert_jumps(&run, &jumps);
    for probe in jumps.iter().chain(&traps).chain(&["rewriting"]) {
        assert_eq!(run.pairs(probe).len(), 5, "{probe}");
    }
    let (overflow, downwards) = (1 << 11, 1 << 10);
    for (before, after) in run.pairs("still_none") {
        assert_eq!([before.int("rsp"), after.int("rsp")], [1, 2]);
        assert_eq!(after.int("rflags") & (overflow | downwards), overflow | downwards);
    }
    assert_eq!(traps.map(|probe| &run.probe(probe)["mechanism"]), ["trap"; 3]);
}

fn a_crash_in_a_moved_instruction_names_its_own_address() {
    let run = Guest::plain("tight_spots", Ring3).input("c").around(&["peek+1"], &["rdi"]).run();
    run.assert_end("crash", 134);
    assert_jumps(&run, &["peek+1"]);
    assert_eq!(number(&run.info["end"]["crash"]["addr"]), symbol("tight_spots", "peek") + 1);
    let last = run.records().last().unwrap();
    assert_eq!((last.phase.as_str(), last.int("rdi"), run.records().len()), ("before", 1 << 40, 11));
}

fn interrupts_and_nmis_hit_the_same_site() {
    let guest = Guest::plain("own_interrupts", Ring0).cpus(2).input("q").timeout("240s");
    let guest = guest.around(&["work_add"], &["rdi", "rax"]).probe("at = 'work_long', count_only = true");
    let guest = guest.probe("name = 'work', at = 'work_long+5', capture = ['back=u64[rsp]']");
    let run = guest.probe("at = 'in_shadow'").passes();
    assert_jumps(&run, &["work", "work_add", "work_long"]);
    assert_eq!(run.probe("in_shadow")["mechanism"], "trap");
    let mut calls = BTreeMap::<u64, u64>::new();
    for (before, after) in run.pairs("work_add") {
        let (argument, count) =
            (before.int("rdi"), calls.entry(3 * before.vcpu + (before.int("rdi") >> 32)).or_default());
        assert_eq!([argument & 0xffff_ffff, after.int("rax")], [*count, 2 * argument + 1]);
        *count += 1;
    }
    for index in 0..6 {
        assert_eq!(calls.get(&index).copied().unwrap_or(0), run.said(&format!("calls.{index}")), "calls.{index}");
    }
    assert_eq!(run.account("work_long", ["hits"]), [calls.values().sum::<u64>()]);
    let listing = instructions("own_interrupts");
    let returns = Vec::from_iter(listing.windows(2).filter(|pair| pair[0].1.starts_with("call")).map(|pair| pair[1].0));
    assert_eq!(
        run.of("work").iter().filter(|it| returns.contains(&it.int("back"))).count() as u64,
        calls.values().sum::<u64>()
    );
    assert!(calls.len() == 6 && calls[&1] >= 10 && calls[&4] >= 10, "{calls:?}");
}

fn jumps_and_traps_of_two_vcpus_merge_in_order() {
    let guest = Guest::plain("takes_turns", Ring3).cpus(2).timeout("240s");
    let guest = guest.probe("at = 'easy', capture = ['rdi'], mechanism = 'jump'");
    let run = guest.probe("at = 'hard', capture = ['rdi'], mechanism = 'trap'").passes();
    assert_jumps(&run, &["easy"]);
    assert_eq!([number(&run.info["records"]), run.account("hard", ["hits"])[0]], [run.said("numbers"), 20]);
    let strays: Vec<Value> = run.json(&["--where", "rdi + 1 != seq", "--limit", "4"]);
    assert_eq!(strays, [Value::Null; 0]);
}

/// One vCPU is often just past the `int3` of a span as the other gives that span its jump.
fn a_trap_that_is_under_way_survives_becoming_a_jump() {
    let guest = Guest::plain("climbs_together", Ring3).cpus(2).timeout("240s");
    let run = guest.probe("name = 'all', at = 'ladder+*', count_only = true").passes();
    assert_contains(run.probe("all")["mechanism"].as_str().unwrap(), &["jump"]);
    assert_eq!(run.account("all", ["hits"]), [run.said("instructions")]);
}

fn code_far_from_the_end_of_ram_gets_jumps() {
    let guest = Guest::plain("tight_spots", Ring0).input("q").flag("--memory", "3G");
    let run = guest.around(&["caller_of", "peek"], &[]).passes();
    assert_jumps(&run, &["caller_of", "peek"]);
    assert_eq!(run.records().len(), 20);
}

fn code_with_two_addresses_gets_traps() {
    let run = Guest::plain("tight_spots_high", Ring0).input("q").around(&["peek"], &[]).passes();
    assert_eq!((run.probe("peek")["mechanism"].as_str(), run.records().len()), (Some("trap"), 10));
}

/// KVM also moves the guest's TSC by itself, on a host whose own is unstable.
fn times_follow_a_tsc_that_is_not_the_hosts() {
    let run = Guest::plain("sets_its_clock", Ring0).probe("at = 'bump'").passes();
    assert_jumps(&run, &["bump"]);
    let times = Vec::from_iter(run.records().iter().map(|record| record.time_ns));
    assert!(times.len() == 20 && times.is_sorted_by(|earlier, later| earlier < later), "{times:?}");
}
