//! Jump probes in guests with page tables of their own, against traps and against the guests' own counts.

use crate::harness::Ring::{Ring0, Ring3};
use crate::harness::{
    Guest, Process, Run, Trial, assert_contains, built, guestflow, host, number, skip_unless, symbol,
};
use crate::jumps::{assert_as_by_traps, every_instruction};
use crate::saturation::{saturate, site_hits};

pub fn tests() -> Vec<Trial> {
    tests![
        records_in_the_higher_half_are_those_of_traps["before", "both", "call", "blocks"],
        records_in_32_bits_are_those_of_traps["unpaged", "pae"],
        a_pointer_is_followed_or_marked,
        a_call_in_another_address_space_is_no_parent,
        a_saturated_kernel_computes_the_same["busy_kernel", "small_kernel"],
        interrupts_and_nmis_on_two_vcpus_hit_the_same_sites,
        check_says_what_would_allow_a_jump,
    ]
}

/// Stubs have logged at least one in so many of the hits.
#[track_caller]
fn assert_jumped(run: &Run, share: u64) {
    let (runs, [hits]) = (run.stub_runs.unwrap(), run.account("all", ["hits"]));
    assert!(runs * share >= hits, "{runs} of {hits}");
}

fn records_in_the_higher_half_are_those_of_traps(when: &str) {
    const GUEST: &str = "interpreter_spaced";
    let registers = "'rax', 'rbx', 'rcx', 'rdx', 'rsi', 'rdi', 'rsp', 'rbp', 'r8', 'rip', 'carry=rflags & 1'";
    let probe = match when {
        "call" => format!("at = '*', stack = 8, capture_return = [{registers}]"),
        "blocks" => "at = '*'".into(),
        _ => format!("at = [{}]", every_instruction(GUEST)),
    };
    let keys = format!("when = '{when}', capture = [{registers}], {probe}");
    assert_jumped(&assert_as_by_traps(Guest::plain(GUEST, Ring3), &keys), 5);
}

fn small_kernel(paging: &str) -> Guest {
    skip_unless(paging == "unpaged" || !host().emulates_ring0, "this KVM has paging in long mode alone");
    Guest::new("small_kernel_spaced").input(if paging == "unpaged" { "n" } else { &paging[..1] })
}

fn records_in_32_bits_are_those_of_traps(paging: &str) {
    let functions = "at = ['fibonacci', 'deposit', 'difference', 'serve', 'map_on_demand', 'report']";
    let keys = format!("{functions}, when = 'call', capture = ['args'], capture_return = ['retval'], stack = 6");
    let run = assert_as_by_traps(small_kernel(paging), &keys);
    assert_jumped(&run, 2);
    let entries = run.json(&["--addr", "fibonacci", "--phase", "enter"]);
    assert_eq!((entries.len() as u64, number(&entries[0]["values"]["n"])), (run.said("fibonacci_calls"), 7));

    let captures = "'eax', 'ebx', 'ecx', 'edx', 'esp', 'u32[fibonacci_calls]', 'carry=eflags & 1'";
    let keys = format!("at = ['fibonacci+*', 'deposit+*'], when = 'both', if = 'eax != 1', capture = [{captures}]");
    assert_jumped(&assert_as_by_traps(small_kernel(paging), &keys), 4);
}

fn a_pointer_is_followed_or_marked() {
    let captures = "'len=p->len', 'name=str(p->name, 16)', 'path=str(p->path)', 'next=p->next->len', '*p'";
    let guest = Guest::plain("follows_pointers_spaced", Ring0);
    let run = assert_as_by_traps(guest, &format!("at = 'visit', capture = [{captures}]"));
    let good = run.json(&["--where", "len >= 0"]);
    assert_eq!(good.iter().map(|it| number(&it["values"]["len"])).sum::<u64>(), run.said("sum"));
    assert_jumped(&run, 10);
}

fn a_call_in_another_address_space_is_no_parent() {
    let run =
        assert_as_by_traps(Guest::new("switches_processes_spaced"), "at = ['wait', 'outer', 'inner'], when = 'call'");
    assert_jumped(&run, 2);
    let depths = run.json(&["--addr", "outer", "--phase", "enter"]).into_iter().map(|it| number(&it["depth"]));
    assert_eq!(Vec::from_iter(depths), [1, 0, 0, 0, 0, 0].repeat(3));
}

fn a_saturated_kernel_computes_the_same(kernel: &str) {
    let name = format!("{kernel}_spaced");
    let (guest, function, count) = match kernel {
        "busy_kernel" => (Guest::new(&name), "map_on_demand", "faults"),
        _ => {
            (small_kernel(if host().emulates_ring0 { "unpaged" } else { "two_levels" }), "fibonacci", "fibonacci_calls")
        }
    };
    let run = saturate(&name, guest);
    assert_eq!(site_hits(&run)[&symbol(&name, function)], [run.said(count); 2]);
    assert_jumped(&run, 20);
}

fn interrupts_and_nmis_on_two_vcpus_hit_the_same_sites() {
    let guest = Guest::plain("own_interrupts_spaced", Ring0).cpus(2).input("q").timeout("240s");
    let run = guest.probe("name = 'all', at = 'call_work', capture = ['from'], stack = 3, mechanism = 'jump'").passes();
    skip_unless(!run.info["notes"].to_string().contains("rdtscp"), "this KVM offers neither rdpid nor rdtscp");
    assert_eq!(run.info["notes"], serde_json::json!([]));
    for (vcpu, from) in [0, 1].into_iter().flat_map(|vcpu| [0, 1, 2].map(|from| (vcpu, from))) {
        let calls = run.json(&["--vcpu", &vcpu.to_string(), "--where", &format!("from == {from}")]);
        assert_eq!(calls.len() as u64, run.said(&format!("calls.{}", 3 * vcpu + from)));
        let caller = ["entry", "on_tick", "on_nmi"][from];
        calls.iter().for_each(|call| assert_contains(&call["stack"].to_string(), &[caller]));
    }
    assert_jumped(&run, 10);
}

fn check_says_what_would_allow_a_jump() {
    let check =
        |guest, site| Process::start(guestflow().arg("check").arg(built(guest)).args(["-p", site])).finish().stdout;
    assert_contains(&check("small_kernel", "fibonacci"), &["no GUESTFLOW_JUMP_SPACE"]);
    assert_contains(&check("small_kernel_spaced", "page_fault_entry"), &["assembly, or was compiled without -g"]);
    assert!(!check("small_kernel_spaced", "fibonacci").contains("because"));
}
