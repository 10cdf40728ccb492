use std::collections::BTreeSet;

use crate::recording::fixture::{EXIT, Fixture, account, copy, export, json_lines, open};
use crate::recording::format::codec;
use crate::recording::format::frame::{self, Body, Frame};
use crate::recording::format::writer::Writer;
use crate::recording::{Header, Phase, Recording, Row};
use crate::report::{CallTree, Filter, Format};
use crate::value::Value;

/// The same records in each version of the format.
const GOLDENS: [&[u8]; 2] =
    [include_bytes!("../../../../tests/golden/v1.gflow"), include_bytes!("../../../../tests/golden/v2.gflow")];

/// Every frame, with its summary and its expanded body.
fn frames(bytes: &[u8]) -> Vec<(Frame, Vec<u8>, Vec<u8>)> {
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    let find = |offset| Frame::find(&file, offset, bytes.len() as u64).unwrap();
    let parts = |frame: Frame| {
        (frame, frame.summary(&file).unwrap().unwrap(), frame.body(&file).unwrap().unwrap().expand().unwrap())
    };
    std::iter::successors(find(0), |frame| find(frame.end())).map(parts).collect()
}

/// A golden file with each frame changed by `edit`, and checksums that hold.
fn rewritten(golden: &[u8], mut edit: impl FnMut(u32, &mut Vec<u8>, &mut Vec<u8>)) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    for (frame, mut summary, mut body) in frames(golden) {
        edit(frame.kind, &mut summary, &mut body);
        let body = if frame.kind == frame::COLUMNS { Body::plain(body) } else { Body::compress(&body).unwrap() };
        writer.frame(frame.kind, &summary, &body).unwrap();
    }
    writer.out
}

fn all(recording: &Recording) -> Vec<String> {
    json_lines(recording, &Filter::new())
}

/// A golden file's seqs are 1, 2, 3 and so on, so a line's index gives its seq.
fn assert_losses_are_named(recording: &Recording, original: &[String]) {
    let (lines, warnings) = (all(recording), recording.warnings().join("\n"));
    assert!(!recording.is_complete() && !warnings.is_empty());
    assert_eq!(recording.record_count(), lines.len() as u64);
    assert!(lines.iter().all(|line| original.contains(line)), "a wrong record among {lines:#?}");
    let lost: Vec<_> = (1..).zip(original).filter(|(_, line)| !lines.contains(line)).map(|(seq, _)| seq).collect();
    if let (Some(first), Some(last)) = (lost.first(), lost.last()) {
        let names = [format!("seq {first}..{last} are lost"), format!("after seq {} are lost", first - 1)];
        assert!(names.iter().any(|name| warnings.contains(name)), "{lost:?}: {warnings}");
    }
}

#[test]
fn a_cut_at_any_byte_leaves_the_whole_segments_before_it() {
    for golden in GOLDENS {
        let (original, frames) = (all(&open(golden).unwrap()), frames(golden));
        for length in 0..golden.len() {
            let Ok(recording) = open(&golden[..length]) else {
                assert!((length as u64) < frames[0].0.end(), "refused at {length}");
                continue;
            };
            assert_losses_are_named(&recording, &original);
            let whole = frames.iter().filter(|(frame, ..)| frame.is_segment() && frame.end() <= length as u64);
            assert_eq!(recording.segments.len(), whole.count());
        }
    }
}

#[test]
fn a_flipped_byte_costs_at_most_its_own_segment() {
    for golden in GOLDENS {
        let (whole, frames) = (open(golden).unwrap(), frames(golden));
        let (original, mut random) = (all(&whole), fastrand::Rng::with_seed(1));
        for position in 0..golden.len() {
            let mut bytes = golden.to_vec();
            bytes[position] ^= random.u8(1..);
            let Ok(recording) = open(&bytes) else {
                assert!((position as u64) < frame::PREAMBLE_SIZE, "refused at {position}");
                continue;
            };
            assert_losses_are_named(&recording, &original);
            let hit =
                frames.iter().find(|(frame, ..)| (frame.offset..frame.end()).contains(&(position as u64))).unwrap();
            assert_eq!(recording.segments.len() + usize::from(hit.0.is_segment()), whole.segments.len());
            for (now, before) in recording.accounts().iter().zip(whole.accounts()) {
                assert_eq!((now.hits, now.recorded + now.dropped), (before.hits, before.recorded));
            }
        }
    }
}

#[test]
fn losing_both_copies_of_a_description_drops_only_the_rows_that_need_it() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("p");
    let row = fixture.site(probe, 0x1000, "f", Phase::Before);
    let start = fixture.bytes().len();
    let field = fixture.field("late");
    let end = fixture.bytes().len();
    fixture.row(1, Row { values: vec![(field, Value::Unsigned(1))], ..row.clone() });
    fixture.row(2, row);
    let mut bytes = fixture.close(EXIT);
    bytes[start..end].fill(0);
    let recording = open(&bytes).unwrap();
    assert_eq!(account(&recording, "p"), [2, 1, 0, 0, 1]);
    assert!(matches!(&all(&recording)[..], [line] if line.starts_with(r#"{"seq":2,"#)));
    assert!(recording.warnings().iter().any(|warning| warning.contains("descriptions")));
}

#[test]
fn a_frame_at_another_offset_is_not_a_frame() {
    for golden in GOLDENS {
        let (frame, ..) = frames(golden).into_iter().find(|(frame, ..)| frame.is_segment()).unwrap();
        let start = frame.offset as usize;
        let recording = open(&[&golden[..start], &[0], &golden[start..frame.end() as usize]].concat()).unwrap();
        assert_eq!(recording.record_count(), 0);
    }
}

#[test]
fn other_files_are_refused_by_name() {
    for golden in GOLDENS {
        let newer = [&frame::preamble(3), &golden[16..]].concat();
        assert!(open(&newer).unwrap_err().to_string().contains("format version 3 is newer than version 2"));
        assert!(open(b"\x7fELF and so on, for a while").unwrap_err().to_string().contains("not a guestflow recording"));
    }
}

#[test]
fn unknown_kinds_are_stepped_over() {
    for golden in GOLDENS {
        let mut bytes = rewritten(golden, |kind, summary, body| {
            summary.extend([1, 2, 3]);
            match kind {
                // Item 200, of two more bytes.
                frame::ITEMS => drop(body.splice(..0, [3, 200, 7, 7])),
                // Row kind 9, with no step in seq or time, and two bytes.
                frame::ROWS => drop(body.splice(..0, [9, 0, 0, 2, 7, 7])),
                // A slice of one block, with one row of an unknown site, and two bytes after its table.
                frame::COLUMNS => body.extend([1, 15, 1, 2, 1, 2, 0, 0, 0, 0, 127, 1, 0, 0, 7, 7, 7]),
                _ => {}
            }
        });
        bytes.extend(frame::assemble(bytes.len() as u64, 77, b"new", &Body::compress(b"kind").unwrap()));
        let recording = open(&bytes).unwrap();
        assert!(recording.is_complete(), "{:?}", recording.warnings());
        assert_eq!(all(&recording), all(&open(golden).unwrap()));
    }
}

#[test]
fn nonsense_under_valid_checksums_is_an_error_and_never_a_panic() {
    for golden in GOLDENS {
        let (mut random, mut outcomes) = (fastrand::Rng::with_seed(2), BTreeSet::new());
        for _ in 0..1000 {
            let bytes = rewritten(golden, |_, summary, body| {
                for part in [summary, body].into_iter().filter(|part| !part.is_empty()) {
                    let position = random.usize(..part.len());
                    match random.u8(..30) {
                        0 | 1 => part[position] = random.u8(..),
                        2 => drop(part.splice(position..=position, codec::encode(&(u64::MAX >> random.u32(..40))))),
                        _ => {}
                    }
                }
            });
            let read = open(&bytes).and_then(|recording| {
                let (filter, out) = (Filter::new(), &mut Vec::new());
                crate::report::info::write_facts(&recording, out)?;
                crate::report::info::summary::write(&recording, 2, Some(80), out)?;
                crate::report::info::crash::write(&recording, Some(80), out)?;
                recording.count(&Filter::new().condition("size > 9"))?;
                recording.export_to(&filter, Format::Csv, out)?;
                recording.stats(&filter)?.write_tables(9, Some(80), false, out)?;
                CallTree::new(filter.clone()).write(&recording, out)?;
                recording.flow_graph("alloc", &filter)?.write_svg(out)?;
                open(&export(&recording, &filter, Format::Gflow))
            });
            outcomes.insert(read.is_ok());
        }
        assert_eq!(outcomes.len(), 2);
    }
}

#[test]
fn a_copy_of_a_damaged_recording_is_still_incomplete() {
    for golden in GOLDENS {
        let cut = open(&golden[..golden.len() - 1]).unwrap();
        let copy = copy(&cut, &Filter::new());
        assert!(!copy.is_complete() && copy.notes().iter().any(|note| note.contains("cut off")));
        assert_eq!(all(&copy), all(&cut));
    }
}

#[test]
fn a_block_that_would_fill_memory_or_take_hours_is_refused() {
    let number = |number: u64| {
        let mut bytes = Vec::new();
        codec::put_number(&mut bytes, number);
        bytes
    };
    let sized = |bytes: &[u8]| [&number(bytes.len() as u64), bytes].concat();
    // Each of its rows has the same text of a mebibyte, as the range.
    let repeats = |rows: u64| {
        let (zeros, strings) = (vec![0; 3 * rows as usize / 128], sized(&vec![b'x'; 1 << 20]));
        let table = [&[0, 0][..], &number(rows), &[1, 11 << 3 | 3], &sized(&zeros)].concat();
        [number(rows), vec![2, 1], sized(&zeros.repeat(2)), sized(&strings), table].concat()
    };
    let count = |block: Vec<u8>| {
        let bytes = rewritten(GOLDENS[1], |kind, _, body| {
            if kind == frame::COLUMNS {
                *body = [vec![1], sized(&block)].concat();
            }
        });
        let recording = open(&bytes).unwrap();
        let records = recording.records(&Filter::new()).unwrap();
        let (good, bad): (Vec<_>, Vec<_>) = records.map(|record| record.map(drop)).partition(Result::is_ok);
        assert!(bad[0].as_ref().unwrap_err().to_string().contains("malformed"));
        good.len()
    };
    assert_eq!(count(repeats(1 << 20)), 64);
    assert_eq!(count([number(1 << 35), vec![2, 1, 0, 0, 0, 0], number(1 << 35), vec![0, 0]].concat()), 0);
    assert_eq!(count([vec![0], number(1 << 60), vec![0, 0, 0]].concat()), 0);
}
