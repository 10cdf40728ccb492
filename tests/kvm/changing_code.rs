//! Guests that write, move or read their own code, or keep data beside it.

use std::fs;

use tempfile::NamedTempFile;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Trial, host, skip_unless, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        code_unpacked_over_a_probed_site_is_intact[Ring0, Ring3],
        unpacked_code_arms_at_a_given_place[Ring0, Ring3],
        unpacked_code_with_symbols_arms_by_itself[Ring0, Ring3],
        arm_at_passes_over_earlier_hits,
        an_overwritten_instruction_runs_and_still_fires[Ring0, Ring3],
        a_probe_follows_the_page_and_not_the_address[Ring0, Ring3],
        a_guest_that_reads_its_code_sees_a_trap,
        a_hardware_probe_leaves_the_code_alone[Ring0, Ring3],
        stores_beside_a_probe_work[Ring0, Ring3],
        vector_stores_beside_a_probe_work[Ring0, Ring3],
        locked_updates_beside_a_probe_stay_atomic[Ring0, Ring3],
        a_stack_beside_a_probe_takes_interrupts,
    ]
}

/// Where `unpacks_code` puts its function, outside its image.
const OUTSIDE: u64 = 0x80_0000;

#[track_caller]
fn assert_unpacked_code_fires(guest: Guest, site: &str) {
    let run = guest.probe(format!("name = 'new', {site}, when = 'after', capture = ['rax']")).passes();
    assert_eq!(run.ints("new", "rax"), [8, 9, 10]);
}

fn code_unpacked_over_a_probed_site_is_intact(ring: Ring) {
    assert_unpacked_code_fires(Guest::plain("unpacks_code", ring).input("i"), "at = 'unpacked'");
}

fn unpacked_code_arms_at_a_given_place(ring: Ring) {
    let guest = Guest::plain("unpacks_code", ring);
    assert_unpacked_code_fires(guest.clone().input("i"), "at = 'unpacked', arm_at = 'code_is_ready'");
    assert_unpacked_code_fires(guest.input("o"), &format!("at = {OUTSIDE:#x}, arm_at = 'code_is_ready'"));
}

fn unpacked_code_with_symbols_arms_by_itself(ring: Ring) {
    let symbols = NamedTempFile::new().unwrap();
    fs::write(&symbols, format!("{OUTSIDE:016x} T payload\n")).unwrap();
    let guest = Guest::plain("unpacks_code", ring).input("o").flag("--symbols", symbols.path());
    assert_unpacked_code_fires(guest, "at = 'payload'");
}

fn arm_at_passes_over_earlier_hits() {
    let guest = Guest::plain("known_values", Ring3);
    let run = guest.probe("name = 'late', at = ['visit_row', 'bump'], arm_at = 'visit_pointer'").passes();
    assert_eq!(run.only("late").addr, symbol("known_values", "bump"));
    assert_eq!(run.account("late", ["armed", "hits"]), [2, 1]);
}

fn an_overwritten_instruction_runs_and_still_fires(ring: Ring) {
    let run = Guest::plain("overwrites_itself", ring)
        .around(&["target"], &["rax", "length=rip - target"])
        .passes()
        .by_its_mechanism();
    let results = Vec::from_iter(run.pairs("target").iter().map(|(_, after)| (after.int("rax"), after.int("length"))));
    assert_eq!(results, [(1, 5), (2, 5), (102, 5), (99, 2), (300, 6)]);
}

fn a_probe_follows_the_page_and_not_the_address(ring: Ring) {
    let run = Guest::kernel("address_spaces", ring).around(&["original", "original+7"], &["rdi"]).passes();
    for (site, offset) in [("original", 0), ("original+7", 7)] {
        let address = symbol("address_spaces", "original") + offset;
        let seen = Vec::from_iter(run.pairs(site).iter().map(|(before, _)| (before.addr, before.int("rdi"))));
        assert_eq!(seen, [(address, 1), (address, 3), (address, 4)], "2 went to other code, 3 through the alias");
    }
}

fn a_guest_that_reads_its_code_sees_a_trap() {
    let guest = Guest::plain("checksums_itself", Ring3).probe("at = 'bump', mechanism = 'trap'");
    let changed_bits = guest.passes().said("code") ^ guest.unprobed().passes().said("code");
    assert!((1..=0xff).contains(&changed_bits), "the first byte alone differs, not {changed_bits:#x}");
}

fn a_hardware_probe_leaves_the_code_alone(ring: Ring) {
    let fire = if ring == Ring0 { host().hardware_breakpoints } else { host().hardware_breakpoints_ring3 };
    skip_unless(fire, "this KVM has no working hardware breakpoints in this ring");
    let probe = "at = 'bump', when = 'both', mechanism = 'hardware', capture = ['rax']";
    let run = Guest::plain("checksums_itself", ring).probe(probe).passes_unchanged();
    assert_eq!(Vec::from_iter(run.pairs("bump").iter().map(|(_, after)| after.int("rax"))), [11, 12, 13]);
    assert_eq!(run.probe("bump")["mechanism"], "hardware");
}

#[track_caller]
fn assert_neighbour_is_counted(guest: Guest) {
    let run = guest.probe("at = 'neighbour', capture = ['rdi']").passes();
    assert_eq!(run.ints("neighbour", "rdi"), Vec::from_iter(0..run.said("calls")));
}

fn stores_beside_a_probe_work(ring: Ring) {
    assert_neighbour_is_counted(Guest::plain("data_beside_code", ring).input("p"));
}

fn vector_stores_beside_a_probe_work(ring: Ring) {
    skip_unless(ring == Ring3 || !host().emulates_ring0, "this KVM emulates ring 0, without these instructions");
    skip_unless(is_x86_feature_detected!("avx"), "the CPU has no AVX");
    assert_neighbour_is_counted(Guest::plain("data_beside_code", ring).input("v"));
}

fn locked_updates_beside_a_probe_stay_atomic(ring: Ring) {
    let run = Guest::plain("locked_updates", ring).cpus(4).input("n").around(&["locked_add"], &[]).passes();
    assert_eq!(run.pairs("locked_add").len() as u64, run.said("updates"));
}

fn a_stack_beside_a_probe_takes_interrupts() {
    assert_neighbour_is_counted(Guest::new("stack_beside_code"));
}
