use std::fs;
use std::io::Write;

use crate::recording::fixture::{self, EXIT, Fixture};
use crate::recording::{Header, Phase, follow};
use crate::report::{Filter, Format};

/// The file just after its first record, and whole. Every record has a new probe.
fn growing(started_unix_ns: u64) -> (Vec<u8>, Vec<u8>) {
    let (mut fixture, mut start) = (Fixture::new(Header { started_unix_ns, ..Header::default() }), None);
    for number in 0..6 {
        let probe = fixture.probe(&format!("p{number}"));
        let row = fixture.site(probe, 16, "f", Phase::Before);
        fixture.row(number, row);
        start.get_or_insert(fixture.bytes());
    }
    (start.unwrap(), fixture.close(EXIT))
}

#[test]
fn a_follower_sees_each_record_once_however_the_bytes_arrive() {
    let ((start, whole), mut file) = (growing(1), tempfile::NamedTempFile::new().unwrap());
    file.write_all(&start).unwrap();
    let path = file.path().to_owned();
    let (mut rest, mut seen) = (whole[start.len()..].chunks(97), Vec::new());
    let last = follow(&path, |batch, _| {
        seen.extend(batch.records(&Filter::new())?.map(|record| record.unwrap().probe().to_owned()));
        file.write_all(rest.next().unwrap_or_default())?;
        Ok(true)
    });
    assert_eq!(seen, ["p0", "p1", "p2", "p3", "p4", "p5"]);
    assert!(last.unwrap().is_complete());
}

#[test]
fn a_follower_goes_on_in_a_rewritten_file_but_not_in_another_run() {
    let folder = tempfile::tempdir().unwrap();
    let [path, draft] = ["trace", "draft"].map(|name| folder.path().join(name));
    for (run, expected) in [(1, Some(vec![1, 3, 4, 5, 6])), (2, None)] {
        fs::write(&path, growing(1).0).unwrap();
        let whole = fixture::open(&growing(run).1).unwrap();
        let compacted = fixture::export(&whole, &Filter::new().seq(2..=2).invert(), Format::Gflow);
        let mut seen = Vec::new();
        let outcome = follow(&path, |batch, _| {
            assert_eq!(batch.record_count(), fixture::seqs(batch, &Filter::new()).len() as u64);
            seen.extend(fixture::seqs(batch, &Filter::new()));
            fs::write(&draft, &compacted).and_then(|()| fs::rename(&draft, &path))?;
            Ok(true)
        });
        assert_eq!(outcome.ok().map(|_| seen), expected);
    }
}
