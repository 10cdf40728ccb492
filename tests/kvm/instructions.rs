//! Probes on instructions that are hard to carry out on the guest's behalf.

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Trial, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        awkward_places_and_operands_give_the_same_results[Ring0, Ring3],
        a_repeated_instruction_is_one_hit[Ring0, Ring3],
        a_jump_to_itself_keeps_firing_until_the_time_out[Ring0, Ring3],
        segment_bases_apply[Ring0, Ring3],
        locked_updates_stay_atomic[Ring0, Ring3],
        instructions_that_leave_the_guest_show_their_finished_values,
    ]
}

fn awkward_places_and_operands_give_the_same_results(ring: Ring) {
    let sites = ["one_byte_run+*", "across_pages", "second_crossing", "rip_relative+*", "branches+*"];
    let run = Guest::plain("awkward_instructions", ring).around(&sites, &["rip"]).passes_unchanged().by_its_mechanism();
    // Each function runs three times. `branches` has 11 instructions outside its loop, and 2 inside for 1 + 2 + 3 turns.
    assert_eq!(sites.map(|site| run.pairs(site).len()), [3 * 13, 3, 3, 3 * 11, 3 * 11 + 2 * 6]);
    for step in run.pairs("branches+*").windows(2).filter(|step| step[1].0.symbol.as_deref() != Some("branches")) {
        assert_eq!(step[0].1.int("rip"), step[1].0.addr, "`rip` after a branch is where execution goes on");
    }
}

fn a_repeated_instruction_is_one_hit(ring: Ring) {
    let run = Guest::plain("awkward_instructions", ring).around(&["repeated"], &["rcx", "rdi"]).passes();
    let (before, after) = run.pair("repeated");
    assert_eq!([before.int("rcx"), after.int("rcx"), after.int("rdi") - before.int("rdi")], [3000, 0, 3000]);
}

fn a_jump_to_itself_keeps_firing_until_the_time_out(ring: Ring) {
    let guest = Guest::plain("ends", ring).input("j").timeout("2s").config("[trace]\nmax_records = 20");
    let run = guest.around(&["jump_to_self"], &["rip"]).run();
    run.assert_end("timeout", 124);
    assert_eq!(run.ints("jump_to_self", "rip"), [symbol("ends", "jump_to_self"); 20]);
}

fn segment_bases_apply(ring: Ring) {
    let run = Guest::kernel("segment_bases", ring).around(&["use_segments+*"], &["rax", "fs_base", "gs_base"]).passes();
    let pairs = run.pairs("use_segments+*");
    assert_eq!(Vec::from_iter(pairs.iter().map(|(_, after)| after.int("rax"))), [11, 33, 33, 33, 33, 33, 33]);
    assert_eq!(
        ["fs_base", "gs_base"].map(|base| pairs[0].0.int(base)),
        ["fs_area", "gs_area"].map(|area| symbol("segment_bases", area))
    );
}

fn locked_updates_stay_atomic(ring: Ring) {
    let guest = Guest::plain("locked_updates", ring).cpus(4).input("f");
    let run = guest.around(&["locked_increment", "locked_add", "locked_exchange"], &["rax", "rflags"]).passes();
    let updates = run.said("updates");
    assert_eq!(run.pairs("locked_increment").len() as u64, updates);

    let mut tickets = Vec::from_iter(run.pairs("locked_add").iter().map(|(_, after)| after.int("rax")));
    tickets.sort();
    assert!(tickets.into_iter().eq(0..updates), "each xadd gets its own number");

    let succeeded = run.pairs("locked_exchange").iter().filter(|(_, after)| after.int("rflags") & 0x40 != 0).count();
    assert_eq!(succeeded as u64, updates);
}

fn instructions_that_leave_the_guest_show_their_finished_values() {
    let unprobed = Guest::new("leaves_the_guest").passes();
    let expected = [
        ("identify", "rbx", unprobed.said("vendor")),
        ("port_out", "al", 0x5a),
        ("port_in", "al", 0x5a),
        ("string_out", "rcx", 0),
        ("write_cr3", "cr3", unprobed.said("cr3")),
        ("read_cr3", "rax", unprobed.said("cr3")),
        ("msr_write", "fs_base", 0x1234_5000),
        ("msr_read", "rax", 0x1234_5000),
        ("mmio_write", "rip", symbol("leaves_the_guest", "mmio_read")),
        ("mmio_read", "rax", 0xffff_ffff),
        ("apic_read", "rax", unprobed.said("apic_version")),
    ];
    let add = |guest: Guest, (site, register, _): &(&str, &str, u64)| {
        guest.probe(format!("at = '{site}', when = 'after', capture = ['{register}']"))
    };
    let run = expected.iter().fold(Guest::new("leaves_the_guest"), add).passes();
    assert_eq!(run.stdout, unprobed.stdout);
    for (site, register, value) in expected {
        assert_eq!(run.only(site).int(register), value, "after {site}");
    }
}
