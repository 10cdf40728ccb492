//! Modules: common captures, vCPU sets and limits.

use serde_json::json;

use crate::harness::Ring::Ring3;
use crate::harness::{Guest, Run, Trial};

pub fn tests() -> Vec<Trial> {
    tests![
        common_captures_belong_to_their_module,
        a_vcpu_set_filters_the_others,
        max_hits_is_exact_across_vcpus_and_spares_other_modules,
        max_records_keeps_the_newest,
        max_records_accounts_for_every_vcpu,
        a_disabled_module_stays_silent,
    ]
}

/// One probe on `bump` in the module `limited`, which has `settings`, and another in the default module.
fn two_modules(cpus: u64, settings: &str) -> Run {
    Guest::plain("shared_site", Ring3)
        .cpus(cpus)
        .probe("name = 'limited', at = 'bump', module = 'limited', capture = ['rsi']")
        .probe("name = 'free', at = 'bump'")
        .config(&format!("[module.limited]\n{settings}\n"))
        .passes()
}

fn calls(run: &Run, vcpus: impl IntoIterator<Item = u64>) -> u64 {
    vcpus.into_iter().map(|vcpu| run.said(&format!("count.{vcpu}"))).sum()
}

fn common_captures_belong_to_their_module() {
    let run = two_modules(1, "common = ['sum=rdi']\n[trace]\ncommon = ['twice=2 * rsi']");
    let (limited, free) = (run.of("limited")[2], run.of("free")[2]);
    assert_eq!((limited.module.as_str(), &limited.values), ("limited", &json!({"sum": "0x3", "rsi": "0x3"})));
    assert_eq!((free.module.as_str(), &free.values), ("trace", &json!({"twice": "0x6"})));
}

fn a_vcpu_set_filters_the_others() {
    let run = two_modules(4, "vcpus = [1, 3]").by_its_mechanism();
    assert!(run.of("limited").iter().all(|record| record.vcpu % 2 == 1));
    assert_eq!(run.account("limited", ["recorded", "filtered"]), [calls(&run, [1, 3]), calls(&run, [0, 2])]);
    assert_eq!(run.account("free", ["recorded"]), [calls(&run, 0..4)]);
}

fn max_hits_is_exact_across_vcpus_and_spares_other_modules() {
    let run = two_modules(4, "max_hits = 37");
    assert_eq!(run.of("limited").len(), 37);
    assert!(run.account("limited", ["hits"])[0] < 37 + 4, "at most one more hit on each other vCPU was under way");
    assert_eq!(run.account("free", ["recorded"]), [calls(&run, 0..4)]);
}

fn max_records_keeps_the_newest() {
    let run = two_modules(1, "max_records = 10");
    let calls = calls(&run, [0]);
    assert_eq!(run.ints("limited", "rsi"), Vec::from_iter(calls - 9..=calls));
    assert_eq!(run.account("limited", ["hits", "evicted"]), [calls, calls - 10]);
    assert_eq!(run.of("free").len() as u64, calls);
}

fn max_records_accounts_for_every_vcpu() {
    let run = two_modules(4, "max_records = 25");
    assert_eq!(run.of("limited").len(), 25);
    assert_eq!(run.account("limited", ["hits", "dropped"]), [calls(&run, 0..4), 0]);
}

fn a_disabled_module_stays_silent() {
    let run = two_modules(1, "enabled = false");
    assert_eq!(run.account("limited", ["armed", "hits"]), [0, 0]);
    assert_eq!(run.of("free").len() as u64, calls(&run, [0]));
}
