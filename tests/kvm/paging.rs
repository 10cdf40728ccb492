//! Captures through each kind of page table.

use serde_json::json;

use crate::harness::{Guest, Trial, hex, host, skip_unless};

pub fn tests() -> Vec<Trial> {
    tests![
        four_levels["4k", "2m", "1g", "across_pages"],
        five_levels,
        two_levels["4k", "4m"],
        pae["4k", "2m"],
        a_capture_stops_at_the_edge_of_a_mapping,
    ]
}

/// The guest passes `show` a pointer to "abcdefg" in `register`.
#[track_caller]
fn assert_shows_the_text(guest: Guest, register: &str) {
    let captures = format!("['text=str({register})', 'block=bytes({register}, 8)', 'word=u64[{register}]']");
    let run = guest.probe(format!("at = 'show', capture = {captures}")).passes();
    assert_eq!(
        run.only("show").values,
        json!({"text": "abcdefg", "block": hex(b"abcdefg\0"), "word": "0x67666564636261"})
    );
}

fn four_levels(pages: &str) {
    let choice = if pages == "across_pages" { "x" } else { &pages[1..] };
    assert_shows_the_text(Guest::new("page_sizes").input(choice), "rdi");
}

fn five_levels() {
    assert_shows_the_text(Guest::new("five_levels"), "rdi");
}

fn legacy_paging(choice: &str) {
    skip_unless(!host().emulates_ring0, "this KVM has paging in long mode alone");
    assert_shows_the_text(Guest::new("legacy_paging").input(choice), "eax");
}

fn two_levels(pages: &str) {
    legacy_paging(if pages == "4k" { "t" } else { "T" });
}

fn pae(pages: &str) {
    legacy_paging(if pages == "4k" { "p" } else { "P" });
}

fn a_capture_stops_at_the_edge_of_a_mapping() {
    let probe = "at = 'show', capture = ['text=str(rdi)', 'word=u64[rdi]']";
    let run = Guest::new("page_sizes").input("e").probe(probe).passes();
    let unmapped = |addr| json!({"fault": "not mapped", "addr": addr});
    let expected = [
        json!({"text": "ab", "word": unmapped("0x8000001000")}),
        json!({"text": unmapped("0x0"), "word": unmapped("0x0")}),
    ];
    assert_eq!(Vec::from_iter(run.records().iter().map(|record| record.values.clone())), expected);
}
