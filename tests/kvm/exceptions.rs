//! Probes among the guest's own interrupts, faults and debugging.

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Trial, skip_unless, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        timer_interrupts_neither_add_nor_lose_hits[Ring0, Ring3],
        a_retried_page_fault_gives_two_befores_and_one_after[Ring0, Ring3],
        a_skipped_fault_gives_no_after[Ring0, Ring3],
        flags_and_system_calls_are_unchanged[Ring0, Ring3],
        a_return_from_a_system_call_lands_in_ring_3,
        interrupt_shadows_hold,
        own_breakpoints_pass_by_other_probes[Ring0, Ring3],
        own_breakpoints_can_be_probed[Ring0, Ring3],
        own_single_steps_stop_at_the_same_places[Ring0, Ring3],
    ]
}

fn timer_interrupts_neither_add_nor_lose_hits(ring: Ring) {
    const IN_HANDLER: u64 = 1 << 32;
    let run = Guest::kernel("timer_interrupts", ring).around(&["work", "work_swap"], &["rdi", "rax"]).passes();
    let in_main = 0..run.said("main_calls");
    let expected = Vec::from_iter(in_main.chain(IN_HANDLER..IN_HANDLER + run.said("handler_calls")));

    for (site, result) in [("work", u64::to_le as fn(u64) -> u64), ("work_swap", u64::swap_bytes)] {
        let mut arguments = Vec::new();
        for (before, after) in run.pairs(site) {
            assert_eq!(after.int("rax"), result(before.int("rdi") + 1), "{before:?} and {after:?} are no pair");
            arguments.push(before.int("rdi"));
        }
        arguments.sort();
        assert!(arguments == expected, "{site} has {} pairs for {} calls", arguments.len(), expected.len());
    }
}

fn a_retried_page_fault_gives_two_befores_and_one_after(ring: Ring) {
    let sites = ["load", "multiply", "store", "add_to_read_only"];
    let run = Guest::kernel("retries_page_faults", ring).around(&sites, &[]).passes_unchanged();
    for (index, site) in sites.into_iter().enumerate() {
        assert_eq!(run.said(&format!("rip.{index}")), symbol("retries_page_faults", site));
        assert_eq!(run.phases(site), ["before", "before", "after"], "at {site}");
        assert_eq!(run.of(site)[1].id, run.of(site)[2].id, "the `after` belongs to the retry");
    }
}

fn a_skipped_fault_gives_no_after(ring: Ring) {
    let sites = ["divide", "undefined", "load_noncanonical"];
    let run = Guest::kernel("skips_faults", ring).around(&sites, &[]).passes_unchanged();
    for (index, site) in sites.into_iter().enumerate() {
        assert_eq!(run.said(&format!("rip.{index}")), symbol("skips_faults", site));
        assert_eq!(run.phases(site), ["before"], "at {site}");
    }
}

fn flags_and_system_calls_are_unchanged(ring: Ring) {
    let sites = ["push_flags", "pop_flags", "return_to_self", "system_call"];
    let run = Guest::kernel("handles_flags", ring).around(&sites, &["rip", "rflags", "cs"]).passes_unchanged();
    let after = |site| run.pair(site).1;
    let at = |name| symbol("handles_flags", name);
    assert_eq!(after("push_flags").int("rflags") & 0x9c5, 0x45);
    assert_eq!(after("pop_flags").int("rflags") & 0x9c5, 0x8c0);
    assert_eq!(
        [after("return_to_self").int("rip"), after("return_to_self").int("rflags") & 0x9c5],
        [at("returned"), 0x81]
    );
    assert_eq!(after("system_call").int("rip"), at("system_call_entry"));
    assert_eq!(after("system_call").int("cs") & 3, run.said("handler_ring"));
}

fn a_return_from_a_system_call_lands_in_ring_3() {
    let run = Guest::kernel("handles_flags", Ring0).around(&["system_call_return"], &["rip", "cs"]).passes_unchanged();
    skip_unless(run.said("handler_ring") == 0, "on this KVM, `syscall` does not enter ring 0");
    let (_, after) = run.pair("system_call_return");
    assert_eq!([after.int("rip"), after.int("cs")], [symbol("handles_flags", "system_call_done"), 0x23]);
}

fn interrupt_shadows_hold() {
    let shadowing = [("sti_before_halt", 2), ("sti_before_cli", 1), ("mov_ss", 10)];
    let shadowed = [("halt", 2), ("after_sti", 1), ("after_mov_ss", 10)];
    for sites in [&shadowing[..], &shadowed, &[shadowing, shadowed].concat()] {
        let names = Vec::from_iter(sites.iter().map(|(site, _)| *site));
        let run = Guest::new("interrupt_shadows").around(&names, &[]).passes_unchanged();
        for (site, per_round) in sites {
            assert_eq!(run.pairs(site).len() as u64, per_round * run.said("rounds"), "at {site}");
        }
    }
}

fn own_breakpoints_pass_by_other_probes(ring: Ring) {
    let run = Guest::kernel("own_breakpoints", ring).around(&["between"], &[]).passes_unchanged();
    assert_eq!([run.said("breakpoints"), run.said("rip.0")], [6, symbol("own_breakpoints", "between")]);
    assert_eq!(run.pairs("between").len(), 3);
}

fn own_breakpoints_can_be_probed(ring: Ring) {
    let sites = ["first_int3", "between", "second_int3"];
    let guest = Guest::kernel("own_breakpoints", ring).probe(format!("at = {sites:?}"));
    let run = guest.passes_unchanged();
    assert_eq!(run.said("breakpoints"), 6);
    let addresses = sites.map(|site| symbol("own_breakpoints", site));
    assert_eq!(Vec::from_iter(run.records().iter().map(|record| record.addr)), addresses.repeat(3));
}

fn own_single_steps_stop_at_the_same_places(ring: Ring) {
    let run = Guest::kernel("steps_itself", ring).around(&["stepped+*"], &[]).passes_unchanged();
    let pairs = run.pairs("stepped+*");
    assert_eq!(pairs.len(), 8);
    for (step, (before, _)) in pairs.iter().enumerate() {
        assert_eq!(run.said(&format!("rip.{step}")), before.addr);
    }
}
