//! The ways to name a site, and to choose among its hits.

use crate::harness::Ring::Ring3;
use crate::harness::{Guest, Trial, assert_contains, instructions, number, scaled, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        a_probe_from_flags_takes_a_condition,
        each_kind_of_site_finds_its_address,
        a_source_line_is_a_site,
        flags_alone_make_a_probe,
        before_and_after_see_their_own_moment,
        conditions_choose_hits,
        a_pair_shares_one_verdict,
        unreached_differs_from_never_armed,
        a_hundred_thousand_sites_arm,
    ]
}

const GUEST: &str = "known_values";

fn guest() -> Guest {
    Guest::plain(GUEST, Ring3)
}

fn each_kind_of_site_finds_its_address() {
    let at = |name| symbol(GUEST, name);
    let (bump, method, function) = (at("bump"), at("_ZN4shop4Cart3addEi"), at("_ZN4shop8checkout17h0123456789abcdefE"));
    let cases = [
        ("'bump'".into(), vec![bump]),
        ("'bump+0x4'".into(), vec![bump + 4]),
        ("'bump+*'".into(), vec![bump, bump + 4]),
        (format!("{bump:#x}"), vec![bump]),
        ("'shop::Cart::add'".into(), vec![method]),
        ("'shop::checkout'".into(), vec![function]),
        ("'_ZN4shop4Cart3addEi'".into(), vec![method]),
        ("'visit_*'".into(), [vec![at("visit_row"); 4], vec![at("visit_pointer"); 5]].concat()),
        ("['bump', 'set_registers']".into(), vec![at("set_registers"), bump]),
    ];
    let add = |guest: Guest, (site, _): &(String, _)| guest.probe(format!("name = \"{site}\", at = {site}"));
    let run = cases.iter().fold(guest(), add).passes_unchanged();
    for (site, addresses) in cases {
        assert_eq!(Vec::from_iter(run.of(&site).iter().map(|record| record.addr)), addresses, "at = {site}");
    }
    assert_eq!(run.only("'bump+0x4'").symbol.as_deref(), Some("bump+0x4"));
    assert_eq!(run.only("'shop::checkout'").symbol.as_deref(), Some("shop::checkout"));
    assert_eq!(run.account("'visit_*'", ["sites", "armed"]), [2, 2]);
}

fn a_source_line_is_a_site() {
    let site = format!("known_values.c:{}", guest().passes().said("line"));
    let run = guest().probe(format!("at = '{site}'")).probe("at = ['shop::checkout', 'bump']").passes();
    let is_the_line = Vec::from_iter(run.records().iter().map(|record| record.probe == site));
    assert_eq!(is_the_line, [false, true, false], "the line comes between the two calls");
}

fn flags_alone_make_a_probe() {
    let run = guest().flag("-p", "visit_row").flag("-p", "bump").passes();
    assert_eq!([run.phases("visit_row"), run.phases("bump")], [vec!["before"; 4], vec!["before"]]);
}

fn before_and_after_see_their_own_moment() {
    let probe = |when| {
        format!("name = '{when}', at = 'bump+4', when = '{when}', capture = ['rip', 'rsp', 'u64[rsp]', 'retval']")
    };
    let run = guest().probe(probe("before")).probe(probe("after")).passes();
    let (before, after, ret) = (run.only("before"), run.only("after"), symbol(GUEST, "bump") + 4);
    assert_eq!([before.phase.as_str(), after.phase.as_str()], ["before", "after"]);
    assert_eq!([before.addr, after.addr, before.int("rip")], [ret; 3]);
    assert_eq!(after.int("rip"), before.int("u64[rsp]"));
    assert_eq!(after.int("rsp"), before.int("rsp") + 8);
    assert_eq!(after.int("retval"), 104);
}

fn conditions_choose_hits() {
    let cases: [(&str, &[u64]); 6] = [
        ("rsi > 1", &[2, 3]),
        ("arg1 % 2 == 1 && arg1 != 3 || !arg1", &[0, 1]),
        ("i64[rdi + rsi*8] < 0", &[1]),
        ("str(rdx) == \"even\"", &[0, 2]),
        ("u64[visits] == 2 + vcpu", &[2]),
        ("rsi > 100", &[]),
    ];
    let add = |guest: Guest, (test, _): &(&str, _)| {
        guest.probe(format!("name = '{test}', at = 'visit_row', if = '{test}', capture = ['rsi']"))
    };
    let run = cases.iter().fold(guest(), add).passes();
    for (test, rows) in cases {
        assert_eq!(run.ints(test, "rsi"), rows, "if = {test}");
        assert_eq!(run.account(test, ["hits", "filtered"]), [4, 4 - rows.len() as u64]);
    }
}

fn a_pair_shares_one_verdict() {
    // Were the condition asked again afterwards, rip would have moved on.
    let probe = "at = 'bump', when = 'both', if = 'rsi == 4 && rip == bump', capture = ['rax']";
    let run = Guest::plain("shared_site", Ring3).probe(probe).passes();
    assert_eq!(run.pair("bump").1.int("rax"), 10);
    assert_eq!(run.account("bump", ["hits"]), [2 * run.said("count.0")]);
}

fn unreached_differs_from_never_armed() {
    let run = guest()
        .probe("at = 'never_called'")
        .probe("name = 'unmapped', at = 0x7654321000, arm_at = 'bump'")
        .probe("name = 'waiting', at = 'bump', arm_at = 'never_called'")
        .passes();
    assert_eq!(run.account("never_called", ["sites", "armed", "hits"]), [1, 1, 0]);
    assert_eq!(run.account("unmapped", ["sites", "armed", "hits"]), [1, 0, 0]);
    assert_eq!(run.account("waiting", ["sites", "armed", "hits"]), [1, 0, 0]);
    let summary = |probe| run.stderr.lines().rfind(|line| line.contains(probe)).unwrap();
    assert_contains(summary("unmapped"), &["never armed"]);
    assert!(!summary("never_called").contains("never armed"), "{}", run.stderr);
}

fn a_hundred_thousand_sites_arm() {
    let run = Guest::plain("many_sites", Ring3).probe("name = 'all', at = 'field*+*'").passes();
    assert_eq!(run.account("all", ["sites", "armed", "hits"]), [scaled(100_000), scaled(100_000), 100]);

    let tail = symbol("many_sites", "field_tail");
    let listed = instructions("many_sites").into_iter().map(|(address, _)| address);
    let expected = Vec::from_iter(listed.skip_while(|address| *address != tail).take(100));
    assert_eq!(Vec::from_iter(run.records().iter().map(|record| record.addr)), expected);

    let sites = run.probe("all")["site_hits"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(sites.iter().filter(|site| site["hits"] == 1).map(|site| number(&site["addr"]))),
        expected
    );
}

fn a_probe_from_flags_takes_a_condition() {
    let guest = Guest::plain("shared_site", Ring3).flag("-p", "bump").flag("--if", "rsi <= 2").flag("--capture", "rsi");
    let run = guest.passes();
    assert_eq!((run.ints("bump", "rsi"), run.account("bump", ["hits"])), (vec![1, 2], [run.said("count.0")]));
}
