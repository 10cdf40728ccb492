//! What a probe can capture, and what it makes of bad pointers.

use serde_json::json;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Trial, assert_contains, hex, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        general_registers_in_every_width[Ring0, Ring3],
        system_and_vector_registers[Ring0, Ring3],
        memory_at_constant_addresses,
        memory_at_computed_addresses[Ring0, Ring3],
        a_bad_pointer_marks_its_value_alone[Ring0, Ring3],
        captured_code_never_shows_a_patch,
        captured_escapes_and_formulas_stay_text,
    ]
}

const GUEST: &str = "known_values";

fn general_registers_in_every_width(ring: Ring) {
    let mut widths = Vec::new();
    for (number, name) in (0..).zip(["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"]).filter(|(_, name)| *name != "sp")
    {
        let low = format!("{}l", name.trim_end_matches('x'));
        widths.push((number, [format!("r{name}"), format!("e{name}"), name.into(), low]));
    }
    widths.extend((8..16).map(|number| (number, ["", "d", "w", "b"].map(|suffix| format!("r{number}{suffix}")))));
    let names = Vec::from_iter(widths.iter().flat_map(|(_, names)| names).map(String::as_str).chain(["ah", "bh"]));

    let run = Guest::plain(GUEST, ring)
        .probe(format!("at = 'registers_set', capture = {names:?}"))
        .passes()
        .by_its_mechanism();
    let record = run.only("registers_set");
    for (number, names) in widths {
        let value: u64 = 0x8877_6655_4433_2200 + number;
        assert_eq!(names.map(|name| record.int(&name)), [value, value & 0xffff_ffff, value & 0xffff, value & 0xff]);
    }
    assert_eq!([record.int("ah"), record.int("bh")], [0x22, 0x22]);
}

fn system_and_vector_registers(ring: Ring) {
    let names = ["rip", "rsp", "rflags", "cs", "ss", "cr0", "cr3", "cr4", "efer", "xmm0", "xmm15", "vcpu"];
    let run = Guest::plain(GUEST, ring).probe(format!("at = 'registers_set', capture = {names:?}")).passes();
    let record = run.only("registers_set");
    assert_eq!(record.int("rip"), symbol(GUEST, "registers_set"));
    assert_eq!(record.int("rsp") % 16, 8, "a C function's stack, less six pushes");
    assert_eq!(record.int("rflags") & 0xbd5, 0x45, "carry, parity and zero; no trap or interrupt flag");
    assert_eq!([record.int("cs"), record.int("ss")], if ring == Ring0 { [0x08, 0x10] } else { [0x23, 0x1b] });
    assert_eq!(record.int("cr0") & 0x8000_0001, 0x8000_0001, "paging and protection");
    assert_eq!(record.int("cr4") & 0x220, 0x220, "PAE and SSE");
    assert_eq!(record.int("efer") & 0x500, 0x500, "long mode");
    assert!(record.int("cr3") >= 256 << 20, "the page tables lie past the guest's RAM");
    assert_eq!(record.values["xmm0"], "0xfffffffffffffffe1122334455667788");
    assert_eq!(record.values["xmm15"], "0x28000000000000001e");
    assert_eq!(record.int("vcpu"), 0);
}

fn memory_at_constant_addresses() {
    let table = symbol(GUEST, "table");
    let expected = json!({
        "u8[table]": "0x88", "u16[table]": "0x7788", "u32[table]": "0x55667788", "u64[table]": "0x1122334455667788",
        "i8[table]": "-120", "i16[table + 8]": "-2", "i32[table + 8]": "-2", "i64[table + 16]": "30",
        "table": format!("{table:#x}"),
        format!("u8[{table:#x}]"): "0x88",
        format!("phys({table:#x}, 3)"): "887766",
        "bytes(greeting, 5)": hex(b"hello"),
        "str(greeting)": "hello, guest",
        "i32(u64[table + 8])": "-2",
    });
    let captures = Vec::from_iter(expected.as_object().unwrap().keys());
    let run = Guest::plain(GUEST, Ring3).probe(format!("at = 'bump', capture = {captures:?}")).passes();
    assert_eq!(run.only("bump").values, expected);
}

fn memory_at_computed_addresses(ring: Ring) {
    let captures =
        ["row=i64[rdi + rsi*8]", "high=u32[arg0 + arg1*8 + 4]", "name=str(arg2)", "part=bytes(rdx, rsi + 1)"];
    let run = Guest::plain(GUEST, ring).probe(format!("at = 'visit_row', capture = {captures:?}")).passes();
    let expected = [
        json!({"row": 0x1122_3344_5566_7788_u64.to_string(), "high": "0x11223344", "name": "even", "part": hex(b"e")}),
        json!({"row": "-2", "high": "0xffffffff", "name": "odd", "part": hex(b"od")}),
        json!({"row": "30", "high": "0x0", "name": "even", "part": hex(b"eve")}),
        json!({"row": "40", "high": "0x0", "name": "odd", "part": hex(b"odd\0")}),
    ];
    assert_eq!(Vec::from_iter(run.records().iter().map(|record| record.values.clone())), expected);
}

fn a_bad_pointer_marks_its_value_alone(ring: Ring) {
    let captures = ["word=u32[rdi]", "block=bytes(rdi, 4)", "text=str(rdi)", "rdi", "good=str(greeting)"];
    let run = Guest::plain(GUEST, ring).probe(format!("at = 'visit_pointer', capture = {captures:?}")).passes();
    let records = run.records();
    assert_eq!(records.len(), 5);
    assert_eq!(records[0].values["word"], "0x55667788");
    for (record, fault) in records[1..].iter().zip(["not mapped", "not canonical", "not RAM", "not RAM"]) {
        for name in ["word", "block", "text"] {
            assert_eq!(record.values[name], json!({"fault": fault, "addr": record.values["rdi"]}));
        }
        assert_eq!(record.values["good"], "hello, guest");
    }
}

fn captured_code_never_shows_a_patch() {
    let run = Guest::plain(GUEST, Ring3).around(&["bump+*"], &["near=bytes(bump, 5)", "far=phys(bump, 5)"]).passes();
    let code = "488d0437c3"; // lea (%rdi,%rsi), %rax; ret
    assert_eq!(run.records().len(), 4);
    for record in run.records() {
        assert_eq!(record.values, json!({"near": code, "far": code}));
    }
}

fn captured_escapes_and_formulas_stay_text() {
    let guest = Guest::plain("known_values", Ring3);
    let run = guest.probe("at = 'bump', capture = ['evil=str(escapes)', 'sum=str(formula)']").passes();
    assert_eq!(run.only("bump").values["evil"], "\x1b]0;title\x07\x1b[2J\r\n\u{9b}\\xff");

    for format in ["table", "jsonl"] {
        let shown = run.ask(&["report", "trace.gflow", "--format", format]);
        assert_contains(&shown, &["title"]);
        assert!(!shown.contains(|char: char| char.is_control() && char != '\n'), "{shown:?}");
    }

    let csv = run.ask(&["report", "trace.gflow", "--format", "csv"]);
    assert!(!csv.contains(['\x1b', '\x07', '\u{9b}']), "{csv:?}");
    let row = csv::Reader::from_reader(csv.as_bytes()).records().next().unwrap().unwrap();
    let cell = row.iter().find(|cell| cell.contains("=1+2,\"x\"")).expect("the formula's cell");
    assert!(!cell.starts_with('='), "a spreadsheet would evaluate {cell}");
}
