//! The example in images/zlib, against what the host computes from the same text.

use std::collections::HashMap;
use std::fs;

use serde_json::{Value, json};

use crate::harness::{Guest, Run, Trial, built, hex, number};

pub fn tests() -> Vec<Trial> {
    tests![captures_match_the_host["O0", "O2", "Os"], a_filtered_csv_matches_the_json, a_filtered_export_is_a_recording]
}

fn trace(optimisation: &str) -> Run {
    Guest::new(&format!("zlib-{optimisation}"))
        .config(&fs::read_to_string(built("zlib.toml")).unwrap())
        .passes()
        .by_its_mechanism()
}

fn adler32(bytes: &[u8]) -> u32 {
    let (low, high) = bytes.iter().fold((1, 0), |(low, high), &byte| {
        let low = (low + u32::from(byte)) % 65521;
        (low, (high + low) % 65521)
    });
    high << 16 | low
}

fn captures_match_the_host(optimisation: &str) {
    let run = trace(optimisation);
    let text = fs::read(built("text.txt")).unwrap();
    let (adler, crc) = (adler32(&text), crc32fast::hash(&text));
    assert_eq!(run.stdout.lines().count(), 2);

    for ((vcpu, level), line) in [(0, 1), (1, 9)].into_iter().zip(run.stdout.lines()) {
        let packed = fs::read(built(&format!("text-{level}.z"))).unwrap();
        assert_eq!(line, format!("{} bytes packed into {} and restored, CRC-32 {crc}", text.len(), packed.len()));

        let records = |probe| run.of(probe).into_iter().filter(move |record| record.vcpu == vcpu);
        let values = |probe| Value::from_iter(records(probe).map(|record| record.values.clone()));
        let [long, short, sum] = [text.len(), packed.len(), adler as usize].map(|number| format!("{number:#x}"));
        let title = str::from_utf8(&text[..46]).unwrap();
        assert_eq!(values("compress"), json!([{"length": long, "level": level.to_string(), "title": title}]));
        assert_eq!(
            values("restore"),
            json!([{"length": short, "head": hex(&packed[..16]), "trailer": hex(&adler.to_be_bytes())}])
        );
        assert_eq!(
            values("totals"),
            json!([{"total_in": long, "total_out": short, "adler": sum}, {"total_in": short, "total_out": long, "adler": sum}])
        );
        // Adler-32 on the way in and on the way out, then CRC-32.
        assert_eq!(values("checksum"), json!(vec![json!({"length": long, "head": hex(&text[..32])}); 3]));
        assert_eq!(records("block").map(|record| record.int("length")).sum::<u64>(), text.len() as u64);
    }
}

const FILTERS: [&str; 4] = ["--vcpu", "1", "--where", "length > 20000"];

fn a_filtered_csv_matches_the_json() {
    let run = trace("O2");
    let is_long = |values: &Value| values.get("length").is_some_and(|length| number(length) > 20000);
    let expected = Vec::from_iter(run.records().iter().filter(|record| record.vcpu == 1 && is_long(&record.values)));
    assert!((4..run.records().len() / 2).contains(&expected.len()), "the filter keeps some and drops some");
    assert_eq!(Vec::from_iter(&run.report(&FILTERS)), expected);

    run.ask(&[&["export", "trace.gflow", "-o", "long.csv"][..], &FILTERS].concat());
    let mut csv = csv::Reader::from_path(run.folder.path().join("long.csv")).unwrap();
    let rows: Vec<HashMap<String, String>> = csv.deserialize().map(Result::unwrap).collect();
    assert_eq!(rows.len(), expected.len());
    for (row, record) in rows.iter().zip(expected) {
        let numbers = [record.seq, record.time_ns, record.vcpu].map(|number| number.to_string());
        assert_eq!(["seq", "time_ns", "vcpu"].map(|column| row[column].clone()), numbers);
        assert_eq!(
            ["module", "probe", "phase"].map(|column| &row[column]),
            [&record.module, &record.probe, &record.phase]
        );
        assert_eq!((&row["addr"], Some(&row["symbol"])), (&format!("{:#x}", record.addr), record.symbol.as_ref()));
        for (name, value) in record.values.as_object().unwrap() {
            assert_eq!(value, &row[name], "{name} in {row:?}");
        }
    }
}

fn a_filtered_export_is_a_recording() {
    let run = trace("O2");
    run.ask(&[&["export", "trace.gflow", "-o", "long.gflow"][..], &FILTERS].concat());
    let filtered = run.ask(&[&["report", "trace.gflow", "--format", "jsonl"][..], &FILTERS].concat());
    assert!(!filtered.is_empty());
    assert_eq!(run.ask(&["report", "long.gflow", "--format", "jsonl"]), filtered);
}
