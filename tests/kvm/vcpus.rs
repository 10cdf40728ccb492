//! Many vCPUs at one site.

use std::collections::HashSet;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Trial, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        one_vcpu_matches_its_own_count[Ring0, Ring3],
        four_vcpus_match_their_own_counts[Ring0, Ring3],
        sixty_four_vcpus_each_enter_once[Ring0, Ring3],
    ]
}

fn one_vcpu_matches_its_own_count(ring: Ring) {
    share_a_site(ring, 1);
}

fn four_vcpus_match_their_own_counts(ring: Ring) {
    share_a_site(ring, 4);
}

fn share_a_site(ring: Ring, cpus: u64) {
    let run = Guest::plain("shared_site", ring)
        .cpus(cpus)
        .around(&["bump"], &["rdi", "rsi", "rax", "rip"])
        .passes()
        .by_its_mechanism();
    let (pairs, bump) = (run.pairs("bump"), symbol("shared_site", "bump"));
    assert_eq!(run.records()[0].seq, 1);
    for vcpu in 0..cpus {
        let (mut calls, mut sum) = (0, 0);
        for (before, after) in pairs.iter().filter(|(before, _)| before.vcpu == vcpu) {
            calls += 1;
            assert_eq!(
                [before.addr, before.int("rip"), before.int("rdi"), before.int("rsi")],
                [bump, bump, sum, calls]
            );
            sum += calls;
            assert_eq!([after.int("rax"), after.int("rip")], [sum, bump + 4]);
        }
        assert_eq!(calls, run.said(&format!("count.{vcpu}")), "on vCPU {vcpu}");
    }
}

fn sixty_four_vcpus_each_enter_once(ring: Ring) {
    let run =
        Guest::plain("every_vcpu", ring).cpus(64).probe("at = 'bump', capture = ['arg0', 'arg1', 'rsp', 'cs']").run();
    run.assert_end("halted", 0);
    assert_eq!(run.said("cpus"), 64);
    let mut seen = Vec::from_iter(run.records().iter().map(|hit| [hit.vcpu, hit.int("arg0"), hit.int("arg1")]));
    seen.sort();
    assert_eq!(seen, Vec::from_iter((0..64).map(|vcpu| [vcpu, vcpu, 64])));
    assert_eq!(HashSet::<u64>::from_iter(run.ints("bump", "rsp")).len(), 64);
    assert!(run.ints("bump", "cs").iter().all(|selector| selector & 3 == ring as u64));
}
