//! A 32-bit kernel with its own tables, without paging and with each kind.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{Guest, Process, Run, Trial, assert_contains, built, guestflow, host, instructions, number};
use crate::harness::{skip_unless, symbol};
use crate::saturation::{saturate, site_hits, unfinished};

const KERNEL: &str = "small_kernel";

pub fn tests() -> Vec<Trial> {
    tests![
        calls_have_their_arguments_results_and_stacks["unpaged", "two_levels", "pae"],
        it_computes_the_same_with_every_instruction_probed["unpaged", "two_levels", "pae"],
        hits_are_emulated["unpaged", "two_levels", "pae"],
        check_says_that_hits_are_emulated,
    ]
}

fn kernel(paging: &str) -> Guest {
    skip_unless(paging == "unpaged" || !host().emulates_ring0, "this KVM has paging in long mode alone");
    Guest::new(KERNEL).input(if paging == "unpaged" { "n" } else { &paging[..1] })
}

fn calls_have_their_arguments_results_and_stacks(paging: &str) {
    let probe = "at = '*', when = 'call', capture = ['args'], capture_return = ['retval'], stack = 16";
    let run = kernel(paging).probe(probe).passes_unchanged();
    let of = |function: &str, phase: &str| {
        Vec::from_iter(run.whole_records().iter().filter(|it| it["symbol"] == function && it["phase"] == phase))
    };
    for (function, count) in [("fibonacci", "fibonacci_calls"), ("map_on_demand", "faults"), ("serve", "system_calls")]
    {
        assert_eq!(
            ["enter", "return"].map(|phase| of(function, phase).len() as u64),
            [run.said(count); 2],
            "{function}"
        );
    }
    assert_eq!(number(&of("fibonacci", "return").last().unwrap()["values"]["retval"]), run.said("fibonacci"));

    let signed = |value: &Value| value.as_str().unwrap().parse::<i64>().unwrap();
    for round in 0..4 {
        let values = |function, phase| &of(function, phase)[round as usize]["values"];
        let deposit = values("deposit", "enter");
        assert_eq!([signed(&deposit["amount"]), signed(&deposit["scale"])], [-50 * round, 0x1_0000_0001]);
        assert_eq!((&deposit["note"], number(&deposit["fee"])), (&json!("rent"), 200));
        assert_eq!(["from", "to"].map(|name| signed(&values("difference", "enter")[name])), [round, 10 * round]);
        for function in ["deposit", "difference"] {
            assert_eq!(signed(&values(function, "return")["retval"]), run.said(&format!("{function}.{round}")) as i64);
        }
    }

    let callers = |record: &Value| {
        let frames = record["stack"].as_array().unwrap().iter().filter(|frame| frame["inlined"] != true);
        Vec::from_iter(frames.filter_map(|frame| frame["symbol"].as_str()?.split('+').next())).join("<")
    };
    // The first calls go straight down from fibonacci(7).
    for (depth, call) in of("fibonacci", "enter")[..7].iter().enumerate() {
        assert_eq!(number(&call["values"]["n"]), 7 - depth as u64);
        let expected = "fibonacci<".repeat(depth + 1) + "work<call_on_stack";
        // With paging, the caller's stack lies lower than this one, and no walk goes down.
        let (rest, is_cut) = if paging == "unpaged" { ("<boot_main<entry", false) } else { ("", true) };
        assert_eq!((callers(call), call["stack_cut"] == true), (expected + rest, is_cut));
    }
    for call in of("serve", "enter") {
        assert!(callers(call).starts_with("serve<system_call_entry<work<"), "{call}");
    }
}

fn it_computes_the_same_with_every_instruction_probed(paging: &str) {
    let run = saturate(KERNEL, kernel(paging));
    let hits = |name| site_hits(&run)[&symbol(KERNEL, name)];
    assert_eq!(
        ["fibonacci", "page_fault_entry", "system_call_entry"].map(hits),
        ["fibonacci_calls", "faults", "system_calls"].map(|count| [run.said(count); 2])
    );
    let mut unfinished = unfinished(&run);
    unfinished.retain(|addr, _| !instruction_at(*addr).starts_with("out"));
    assert_eq!(unfinished.values().sum::<u64>(), run.said("faults"), "only the page faults are left: {unfinished:x?}");
}

fn instruction_at(addr: u64) -> String {
    BTreeMap::from_iter(instructions(KERNEL)).remove(&addr).unwrap_or_default()
}

fn hits_are_emulated(paging: &str) {
    let probe = "at = ['fibonacci+*', 'deposit+*', 'difference+*', 'count_per_cpu+*'], name = 'all'";
    let log = "warn,guestflow::hits=debug,guestflow::steps=debug";
    let (process, folder) = kernel(paging).probe(probe).start_with(|command| _ = command.env("RUST_LOG", log));
    let run = Run::finish(process, folder);
    run.assert_end("exit", 0);
    assert!(run.account("all", ["hits"])[0] > 5 * run.said("fibonacci_calls"));

    let steps = run.stderr.lines().filter_map(|line| Some(number(&line.split_once("stepping in place at ")?.1.into())));
    let sites = site_hits(&run);
    let stepped = Vec::from_iter(steps.filter(|addr| sites.contains_key(addr)).map(instruction_at));
    // The emulator lacks the widening multiplication in each of the 4 deposits.
    let (multiplications, others): (Vec<_>, Vec<_>) = stepped.iter().partition(|text| text.contains("mul"));
    assert!(multiplications.len() >= 4, "{stepped:?}");
    // Only the CPU marks a page as accessed or dirty, and these functions touch two.
    assert!(others.len() <= if paging == "unpaged" { 0 } else { 4 }, "{others:?}");
}

fn check_says_that_hits_are_emulated() {
    let check =
        Process::start(guestflow().arg("check").arg(built(KERNEL)).args(["-p", "difference", "--when", "call"]));
    let listing = check.finish().stdout;
    assert_contains(&listing, &["ret 8"]);
    assert_eq!(listing.matches("emulated, 1 exit").count(), 2, "{listing}");
}
