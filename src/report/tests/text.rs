use unicode_width::UnicodeWidthStr;

use super::{records_table, written};
use crate::recording::fixture::{Fixture, text};
use crate::recording::{Detail, Header, Phase, Recording, Row};
use crate::report::{CallTree, Filter, Format, info};
use crate::value::Value;

/// One call of `name`, by a probe of that name, with each of `values` captured.
fn recording(name: &str, values: &[(&str, Value)]) -> Recording {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe(name);
    let row = fixture.site(probe, 0x1000, name, Phase::Enter);
    let values = values.iter().map(|(name, value)| (fixture.field(name), value.clone())).collect();
    fixture.row(1, Row { values, details: vec![Detail::Id(1), Detail::Error(name.into())], ..row });
    fixture.finish()
}

#[test]
fn no_output_carries_a_control_character() {
    let hostile = "a\x1b[2J\x7f\u{9b}\r\u{202e}\0z";
    let (recording, all) = (recording(hostile, &[(hostile, hostile.into())]), Filter::new());
    let json = text(&recording, Format::Jsonl);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["values"][hostile], hostile);
    for output in [
        json,
        records_table(&recording, Some(200)),
        text(&recording, Format::Csv),
        written(|out| info::summary::write(&recording, 9, None, out)),
        written(|out| info::json::write(&recording, out)),
        written(|out| CallTree::default().write(&recording, out)),
        written(|out| recording.stats(&all)?.write_tables(9, None, false, out)),
        written(|out| recording.histogram(&all, "probe")?.write_table("probe", 9, None, out)),
    ] {
        assert!(output.contains("[2J") && output.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{output:?}");
    }
}

#[test]
fn csv_keeps_formulas_as_text_and_numbers_as_numbers() {
    let values = [("a", "=1+1".into()), ("b", " @x".into()), ("-c", Value::Signed(-5)), ("seq", "x,\"y\"\nz".into())];
    let csv = written(|out| recording("+p", &values).export_to(&Filter::new(), Format::Csv, out));
    let mut reader = csv::Reader::from_reader(csv.as_bytes());
    let row: std::collections::HashMap<String, String> = reader.deserialize().next().unwrap().unwrap();
    let cells = ["seq", "probe", "a", "b", "'-c", "values.seq"].map(|column| row[column].as_str());
    assert_eq!(cells, ["1", "'+p", "'=1+1", "' @x", "-5", "x,\"y\"\nz"]);
}

#[test]
fn the_table_fits_its_width_and_cuts_no_value() {
    let values = [("rdi", u64::MAX.into()), ("buffer", vec![0xab; 150].into()), ("wide", "語".repeat(60).into())];
    let recording = recording(&"long_name::".repeat(20), &values);
    for width in [80, 200] {
        let table = records_table(&recording, Some(width));
        assert!(table.lines().all(|line| line.width() <= width), "{table}");
        let joined: String = table.split_whitespace().collect();
        let expected = format!("rdi=0xffffffffffffffffbuffer={}wide=\"{}\"", "ab".repeat(150), "語".repeat(60));
        assert!(joined.contains(&expected), "{table}");
    }
}

#[test]
fn the_summary_lists_the_busiest_of_many_probes() {
    let mut fixture = Fixture::new(Header::default());
    for number in 0..5000 {
        let probe = fixture.probe(&format!("p{number}"));
        if number >= 1000 {
            let site = fixture.site(probe, number, "f", Phase::Before).site;
            fixture.counted(site, number.saturating_sub(4995));
        }
    }
    let summary = written(|out| info::summary::write(&fixture.finish(), 2, Some(80), out));
    let lines: Vec<_> = summary.lines().collect();
    assert!(lines.len() == 5 && lines[2].starts_with("p4999 ") && lines[3].starts_with("p4998 "), "{summary}");
    let rest = "and 4998 more probes with 3 hits (3996 armed, 0 hits; 1000 never armed)";
    assert!(lines[4].starts_with(rest), "{summary}");
}
