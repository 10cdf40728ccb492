//! A guest that dies is reported with the chain of exceptions, and one that resets ends the run.

use serde_json::Value;

use crate::harness::{Guest, Run, Trial, assert_contains, host, number, skip_unless, symbol};

const UNMAPPED: u64 = 0x5000_0000;

pub fn tests() -> Vec<Trial> {
    tests![
        without_an_idt[32, 64],
        with_gates_that_are_not_present[32, 64],
        on_an_unmapped_stack[32, 64],
        after_a_wild_jump[32, 64],
        after_losing_its_mappings[32, 64],
        at_an_interrupt[32, 64],
        for_an_unknown_reason[32, 64],
        a_reset_ends_the_run["micro", "pc"],
    ]
}

fn name(bits: u64) -> &'static str {
    if bits == 32 { "dies" } else { "dies_64" }
}

fn needs_paging(bits: u64) {
    skip_unless(bits == 64 || !host().emulates_ring0, "this KVM has paging in long mode alone");
}

/// The crash, after following the report's own advice if the host hides the cause.
fn crash(bits: u64, choice: &str) -> Run {
    let guest = Guest::new(name(bits)).input(choice);
    let mut run = guest.run();
    run.assert_end("crash", 134);
    if run.stderr.contains("this host hides") {
        assert_contains(&run.stderr, &["triple fault", "on vCPU 0\n", "run again with -p '*+*' --mechanism trap"]);
        assert_eq!(run.info["end"]["crash"]["addr"], Value::Null);
        run = guest.flag("-p", "*+*").flag("--mechanism", "trap").run();
        run.assert_end("crash", 134);
    }
    run
}

/// Asserts where it began, as a function and an offset, and that the report has `parts` in this order.
#[track_caller]
fn assert_chain(run: &Run, bits: u64, place: Option<(&str, u64)>, parts: &[&str]) {
    if let Some((function, offset)) = place {
        assert_eq!(number(&run.info["end"]["crash"]["addr"]), symbol(name(bits), function) + offset, "{}", run.stderr);
        assert_contains(&run.stderr, &[&format!(" in {function}+{offset:#x}")]);
    }
    parts.iter().fold(run.stderr.as_str(), |rest, part| {
        rest.split_once(part).unwrap_or_else(|| panic!("`{part}` is missing or out of order:\n{}", run.stderr)).1
    });
}

fn without_an_idt(bits: u64) {
    let parts = ["began with invalid opcode", "#UD raised #GP: there is no IDT", "#GP raised #GP", "#DF raised #GP"];
    assert_chain(&crash(bits, "n"), bits, Some(("invalid_opcode", 1)), &parts);
}

fn with_gates_that_are_not_present(bits: u64) {
    let gate = |vector: u64| format!("its gate at {:#x} is not present", symbol(name(bits), "idt") + vector * bits / 4);
    let parts = ["#UD raised #NP", &gate(6), "#NP raised #NP", &gate(11), "#DF raised #NP", &gate(8)];
    assert_chain(&crash(bits, "g"), bits, Some(("invalid_opcode", 1)), &parts);
}

fn on_an_unmapped_stack(bits: u64) {
    needs_paging(bits);
    let slot = format!("{:#x}, which is not mapped", UNMAPPED - bits / 8);
    let parts =
        ["began with page fault (#PF): writing", &slot, "#PF raised #PF", "stack", &slot, "#DF raised #PF", &slot];
    assert_chain(&crash(bits, "u"), bits, Some(("overflow_stack", 5)), &parts);
}

fn after_a_wild_jump(bits: u64) {
    needs_paging(bits);
    let parts = ["(#PF): executing 0x50000000, which is not mapped", "at 0x50000000", "#PF raised #GP", "no IDT"];
    assert_chain(&crash(bits, "w"), bits, None, &parts);
}

fn after_losing_its_mappings(bits: u64) {
    needs_paging(bits);
    let gate = format!("its gate is at {:#x}, which is not mapped", symbol(name(bits), "idt") + 14 * bits / 4);
    let parts = ["began with page fault (#PF): executing", "#PF raised #PF", &gate];
    assert_chain(&crash(bits, "l"), bits, Some(("lose_mappings", 8)), &parts);
}

fn at_an_interrupt(bits: u64) {
    let parts = ["began with interrupt 0x20", " in wait_for_timer+", "interrupt 0x20 raised #GP: there is no IDT"];
    assert_chain(&crash(bits, "t"), bits, None, &parts);
}

fn for_an_unknown_reason(bits: u64) {
    let parts = ["first exception is unknown", "#DF raised #GP", "there is no IDT", "rdmsr"];
    assert_chain(&crash(bits, "m"), bits, Some(("read_missing_msr", 5)), &parts);
}

fn a_reset_ends_the_run(machine: &str) {
    for choice in ["c", "k", "p"] {
        let run = Guest::new("dies").flag("--machine", machine).input(choice).run();
        run.assert_end("reset", 0);
        assert!(!run.stderr.contains("no device"), "{}", run.stderr);
    }
}
