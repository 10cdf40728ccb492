//! Blocks, counts, coverage, markers and samples.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::Ring::{Ring0, Ring3};
use crate::harness::{Guest, Ring, Run, Trial, assert_contains, instructions, number, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        blocks_count_as_every_instruction_does["zlib-short", "interpreter-O0", "interpreter-O2", "interpreter-Os", "interpreter-rust"],
        a_function_of_one_block_gets_entry_and_exit[Ring0, Ring3],
        a_target_seen_only_at_run_time_becomes_a_block[Ring0, Ring3],
        a_loop_to_the_entry_is_a_block,
        a_tail_call_has_no_result_yet,
        once_covers_each_block_with_one_hit,
        markers_stamp_records_and_name_code[Ring0, Ring3],
        a_rust_guest_leaves_markers,
        samples_find_the_hot_function[Ring0, Ring3],
    ]
}

/// A probe's hits by address, leaving out exits and sites that were never hit.
fn hits(run: &Run, probe: &str) -> BTreeMap<u64, u64> {
    let mut hits = BTreeMap::new();
    for site in run.probe(probe)["site_hits"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|site| site["phase"] != "return" && site["hits"] != 0)
    {
        *hits.entry(number(&site["addr"])).or_default() += number(&site["hits"]);
    }
    hits
}

fn blocks_count_as_every_instruction_does(guest: &str) {
    let function = if guest.starts_with("zlib") { "inflate" } else { "interpret" };
    // In separate runs, so that neither probe can lean on the other's patches.
    let blocks =
        Guest::plain(guest, Ring3).probe(format!("name = 'b', at = '{function}', when = 'blocks'")).passes_unchanged();
    let each =
        Guest::plain(guest, Ring3).probe(format!("name = 'i', at = '{function}*+*', count_only = true")).passes();
    assert!(each.of("i").is_empty());
    let (by_block, mut by_instruction) = (hits(&blocks, "b"), hits(&each, "i"));
    let sites = each.probe("i")["site_hits"].as_array().unwrap();
    let owner = |site: &Value| site["symbol"].as_str().unwrap().split(['+', '.']).next() == Some(function);
    sites.iter().filter(|site| !owner(site)).for_each(|site| _ = by_instruction.remove(&number(&site["addr"])));
    assert!(by_block.len() > 8 && by_block.keys().all(|start| by_instruction.contains_key(start)));
    // Every instruction that ran, ran as often as the block that it lies in.
    for (addr, count) in by_instruction {
        assert_eq!(by_block.range(..=addr).next_back().map(|(_, count)| *count), Some(count), "at {addr:#x}");
    }
    assert!(instructions(guest).iter().any(|(_, text)| text.contains("jmp") && text.contains('*')));
    assert_contains(&blocks.ask(&["graph", "trace.gflow", "--function", function]), &["digraph", "->"]);
}

fn a_function_of_one_block_gets_entry_and_exit(ring: Ring) {
    let probe = "at = 'bump', when = 'blocks', capture_entry = ['rsi'], capture = ['rdx'], capture_return = ['rax']";
    let run = Guest::plain("leaves_markers", ring).probe(probe).passes().by_its_mechanism();
    let records = run.of("bump");
    assert_eq!(run.phases("bump"), ["enter", "return"].repeat(5));
    assert_eq!([&records[2].values, &records[3].values], [&json!({"rsi": "0x2"}), &json!({"rax": "0x2"})]);
    assert!(records[2].id.is_some() && records[2].id == records[3].id);
}

fn a_target_seen_only_at_run_time_becomes_a_block(ring: Ring) {
    let guest =
        Guest::plain("awkward_calls", ring).input("c").probe("name = 'blocks', at = 'computed_jump', when = 'blocks'");
    let run = guest.probe("name = 'call', at = 'computed_jump', when = 'call', capture_return = ['rax']").passes();
    assert_eq!(run.phases("blocks"), ["enter", "block", "return"].repeat(3));
    assert_eq!(hits(&run, "blocks")[&symbol("awkward_calls", "second_case")], 2);
    let returns = run.report(&["--probe", "call", "--phase", "return"]);
    assert_eq!(Vec::from_iter(returns.iter().map(|record| record.int("rax"))), [10, 20, 20]);
}

fn a_loop_to_the_entry_is_a_block() {
    let run = Guest::plain("awkward_calls", Ring3)
        .input("t")
        .probe("at = 'count_down', when = 'blocks', capture = ['rdi']")
        .passes();
    assert_eq!(run.phases("count_down"), ["enter", "block", "block", "block", "block", "block", "return"]);
}

fn a_tail_call_has_no_result_yet() {
    let probe = "at = ['first_link', 'unprobed_link'], name = 'p', when = 'blocks', capture_return = ['retval']";
    let returns = Guest::plain("awkward_calls", Ring3).input("t").probe(probe).passes().report(&["--phase", "return"]);
    assert_eq!([&returns[0].values["retval"]["fault"], &returns[1].values["retval"]], ["unavailable", "0x4"]);
}

fn once_covers_each_block_with_one_hit() {
    let guest = |keys| Guest::plain("interpreter-O2", Ring3).probe(format!("at = '*', when = 'blocks', {keys}"));
    let (counted, covered) = (hits(&guest("count_only = true").passes(), "*"), guest("once = true").passes_unchanged());
    assert!(counted.values().any(|count| *count > 1));
    assert_eq!(hits(&covered, "*"), counted.keys().map(|addr| (*addr, 1)).collect());
    assert_eq!(covered.records().len(), counted.len());
}

fn markers_stamp_records_and_name_code(ring: Ring) {
    let run = Guest::plain("leaves_markers", ring).probe("at = 'bump', when = 'call'").passes();
    let entries = run.json(&["--phase", "enter"]);
    let stamps = Vec::from_iter(entries.iter().map(|record| json!([record["range"], record["correlation"]])));
    assert_eq!(
        json!(stamps),
        json!([["outer", null], ["inner", "0x77"], ["outer", "0x77"], [null, null], [null, null]])
    );
    assert_eq!(entries[3]["caller"]["symbol"], "generated+0x2");
    assert_ne!(entries[4]["caller"]["symbol"], "generated+0x2");
    let operations = Vec::from_iter(run.of("marker").iter().map(|record| record.values["op"].clone()));
    assert_eq!(operations, ["text", "push", "push", "correlate", "pop", "uncorrelate", "pop", "pop", "code", "forget"]);
    assert_eq!(run.of("marker")[0].values["text"], "hello");
}

fn a_rust_guest_leaves_markers() {
    let run = Guest::plain("interpreter-rust", Ring3).probe("at = 'interpret'").passes();
    let stamps = Vec::from_iter(
        run.json(&["--phase", "before"]).iter().map(|record| json!([record["range"], record["correlation"]])),
    );
    assert_eq!(stamps, [1, 1, 2, 2, 3, 3].map(|id| json!(["seed", format!("{id:#x}")])));
    assert_eq!(run.of("marker").last().unwrap().values["text"], "done");
}

fn samples_find_the_hot_function(ring: Ring) {
    let run = Guest::plain("hot_function", ring).flag("--sample", "1000").timeout("1s").run();
    run.assert_end("timeout", 124);
    let stats: Value = serde_json::from_str(&run.ask(&["stats", "trace.gflow", "--json"])).unwrap();
    assert_eq!(stats["samples"][0]["function"], "hot");
    let sample = &run.json(&["--addr", "hot", "--limit", "1"])[0];
    assert!(sample["stack"][1]["symbol"].as_str().unwrap().starts_with("entry+"), "{sample}");
}
