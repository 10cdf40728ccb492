use crate::recording::fixture::{EXIT, Fixture};
use crate::recording::{Header, Phase, Recording, Row};
use crate::report::Filter;
use crate::value::Value;

/// Three runs of several segments, each with 30 rows.
fn recording(max_records: Option<u64>) -> Vec<u8> {
    let (mut fixture, mut random) = (Fixture::new(Header::default()), fastrand::Rng::with_seed(1));
    fixture.module("limited", max_records);
    let (probe, field) = (fixture.probe("p"), fixture.field("bytes"));
    let site = fixture.site(probe, 0x1000, "f", Phase::Before);
    for time_ns in 1..=90 {
        let bytes = Value::Bytes(std::iter::repeat_with(|| random.u8(..)).take(60_000).collect());
        fixture.row(time_ns, Row { values: vec![(field, bytes)], ..site.clone() });
        if time_ns % 30 == 0 {
            fixture.end_segment();
        }
    }
    fixture.close(EXIT)
}

fn open_for(bytes: &[u8], filter: &Filter) -> Recording {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Recording::open_as(file.path(), false, &|summary| filter.may_reach(summary)).unwrap()
}

fn seqs(recording: &Recording, filter: &Filter) -> Vec<u64> {
    recording.records(filter).unwrap().map(|record| record.unwrap().seq()).collect()
}

#[test]
fn a_narrow_range_steps_over_runs_and_loses_nothing() {
    let bytes = recording(None);
    for range in [1..=1, 25..=35, 45..=45, 90..=90] {
        let filter = Filter::new().seq(range.clone());
        let recording = open_for(&bytes, &filter);
        assert!(!recording.skipped.is_empty() && recording.is_complete());
        assert_eq!((seqs(&recording, &filter), recording.record_count()), (Vec::from_iter(range), 90));
    }
    assert!(open_for(&bytes, &Filter::new()).skipped.is_empty());
}

#[test]
fn evicted_rows_stay_evicted_in_a_narrow_range() {
    let filter = Filter::new().seq(1..=8);
    assert_eq!(seqs(&open_for(&recording(Some(85)), &filter), &filter), [6, 7, 8]);
}

#[test]
fn damage_to_the_index_costs_no_record() {
    let (bytes, filter) = (recording(None), Filter::new().seq(44..=46));
    for from_end in (1..300).step_by(23) {
        let mut damaged = bytes.clone();
        damaged[bytes.len() - from_end] ^= 0x55;
        assert_eq!(seqs(&open_for(&damaged, &filter), &filter), [44, 45, 46]);
    }
}
