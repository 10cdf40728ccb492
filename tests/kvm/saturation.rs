//! A probe before and after every instruction of a guest.

use std::collections::{BTreeMap, BTreeSet};

use crate::harness::Ring::Ring3;
use crate::harness::{Guest, Run, Trial, instructions, number, scaled, symbol};

pub fn tests() -> Vec<Trial> {
    tests![zlib_computes_the_same, a_busy_kernel_computes_the_same]
}

/// The hits before and after each site.
pub fn site_hits(run: &Run) -> BTreeMap<u64, [u64; 2]> {
    let mut sites = BTreeMap::<u64, [u64; 2]>::new();
    for site in run.probe("all")["site_hits"].as_array().unwrap() {
        sites.entry(number(&site["addr"])).or_default()[usize::from(site["phase"] == "after")] += number(&site["hits"]);
    }
    sites
}

/// Probes each instruction that objdump lists, so that guestflow's own idea of them is not relied on.
pub fn saturate(name: &str, guest: Guest) -> Run {
    let addresses = BTreeSet::from_iter(instructions(name).into_iter().map(|(address, _)| address));
    let sites = Vec::from_iter(addresses.iter().map(|address| format!("{address:#x}"))).join(", ");
    let guest = guest.timeout("360s").config("[trace]\nmax_records = 2000");
    let run = guest.probe(format!("name = 'all', when = 'both', capture = ['rip'], at = [{sites}]")).passes_unchanged();
    assert_eq!(run.account("all", ["sites", "armed", "dropped"]), [addresses.len() as u64, addresses.len() as u64, 0]);
    run
}

/// The sites whose instruction began more often than it finished, and by how much.
pub fn unfinished(run: &Run) -> BTreeMap<u64, u64> {
    let difference = |(address, [before, after]): (u64, [u64; 2])| {
        assert!(before >= after, "{address:#x} finished more often than it began");
        (before > after).then_some((address, before - after))
    };
    site_hits(run).into_iter().filter_map(difference).collect()
}

fn zlib_computes_the_same() {
    let cpus = scaled(2);
    let run = saturate("zlib-short", Guest::plain("zlib-short", Ring3).cpus(cpus)).by_its_mechanism();
    for function in ["compress2", "uncompress", "deflateEnd", "inflateEnd"] {
        assert_eq!(site_hits(&run)[&symbol("zlib-short", function)], [cpus; 2], "at {function}");
    }
    assert!(unfinished(&run).values().sum::<u64>() <= cpus, "only a vCPU's last instruction may be cut short");

    // With no gaps, each instruction starts where the one before it said that execution goes on.
    let last = run.records().last().unwrap().vcpu;
    let records = Vec::from_iter(run.records().iter().filter(|record| record.vcpu == last));
    assert!(records.len() > 100);
    for step in records.windows(2).filter(|step| step[0].phase == "after") {
        assert_eq!((step[1].phase.as_str(), step[1].addr), ("before", step[0].int("rip")), "{step:?}");
    }
}

fn a_busy_kernel_computes_the_same() {
    let run = saturate("busy_kernel", Guest::new("busy_kernel"));
    let (sites, faults, calls) = (site_hits(&run), run.said("faults"), run.said("system_calls"));
    let hits = |name| sites[&symbol("busy_kernel", name)];
    assert_eq!(
        [hits("map_on_demand"), hits("system_call_entry"), hits("serve")],
        [[faults; 2], [calls; 2], [calls; 2]]
    );
    assert_eq!(hits("bump"), [2 * faults + 2 * calls; 2]);
    assert_eq!(hits("interrupt_return"), [faults + hits("handle_tick")[0]; 2]);

    let mut unfinished = unfinished(&run);
    assert_eq!(unfinished.remove(&symbol("busy_kernel", "ring3_end")), Some(1));
    let is_exit =
        |address: &u64| instructions("busy_kernel").iter().any(|(at, text)| at == address && text.starts_with("out"));
    unfinished.retain(|address, _| !is_exit(address));
    assert_eq!(unfinished.values().sum::<u64>(), faults, "only the page faults are left: {unfinished:x?}");
}
