//! The recordings in tests/golden, which must never be rewritten: every later guestflow has to read them.

use std::collections::BTreeSet;

use crate::recording::format::catalog::Item;
use crate::recording::format::codec;
use crate::recording::read::scan;
use crate::recording::{Change, Recording, fixture};
use crate::report::{Filter, Format};

/// v1.gflow has every kind of record. v1-tasks.gflow has what a Linux or C++ guest adds, and v1-branches.gflow
/// a branch trace.
fn open(name: &str) -> Recording {
    Recording::open(format!("{}/tests/golden/{name}.gflow", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn they_hold_each_kind_of_item() {
    let mut kinds = BTreeSet::new();
    for recording in ["v1", "v1-tasks", "v1-branches"].map(open) {
        assert!(recording.is_complete());
        for frame in &recording.item_frames {
            kinds.extend(scan::items(&recording.body(frame).unwrap()).map(|item| codec::encode(&item.unwrap())[0]));
        }
    }
    assert_eq!(kinds, BTreeSet::from_iter(0..=19));
}

/// v2.gflow has the records of v1.gflow, in a block for each vCPU.
#[test]
fn version_2_reads_as_version_1_does() {
    assert_eq!(fixture::text(&open("v2"), Format::Jsonl), include_str!("../../../../tests/golden/v1.jsonl"));
    assert_eq!((open("v2").accounts(), open("v2").is_complete()), (open("v1").accounts(), true));
}

#[test]
fn tasks_the_timeline_and_mangled_names_read_as_they_were_written() {
    let recording = open("v1-tasks");
    let line = r#"{"seq":1,"time_ns":20,"vcpu":1,"pid":7,"tid":8,"comm":"worker","module":"trace","probe":"put","phase":"before","addr":"0x1000","symbol":"Box::put","values":{}}"#;
    assert_eq!(fixture::json_lines(&recording, &Filter::new().at("Box::put(int)")), [line]);
    let changes = recording.timeline().iter().map(|entry| match &entry.change {
        Change::Switch { task, space } => format!("{} {} in {space}", entry.time_ns, task.as_ref().unwrap()),
        Change::Load(image) => format!("{} load {}", entry.time_ns, image.name),
        Change::Unload(image) => format!("{} unload {}", entry.time_ns, image.name),
    });
    assert_eq!(Vec::from_iter(changes), ["5 load box", "10 worker 7/8 in 0x3000", "30 unload box"]);
}

#[test]
fn a_layout_reads_as_the_format_describes_it() {
    #[rustfmt::skip]
    let item = [
        23, 0, 9,
        1, 0,                               // 0: a byte
        1, 1, 1,                            // 1: a signed one
        4, 2,                               // 2: a float
        4, 3,                               // 3: a pointer
        1, 4, 0, 1, 2, 1, b'A',             // 4: an enum, with A = 1
        2, 5,                               // 5: text
        2, 6, 1,                            // 6: an array of 1
        2, 8, 1, 1, 0, 0, 1, 1, 7, 1, b'V', 1, 8, 0,    // 7: V(1) where the tag is 7
        17, 7, 8,
        1, b'a', 0, 0, 0, 1, b'b', 1, 12, 1, 4, 1, b'c', 2, 16, 0, 1, b'd', 3, 48, 0,
        1, b'e', 4, 80, 0, 1, b'f', 5, 88, 0, 1, b'g', 6, 104, 0, 1, b'h', 7, 120, 0,
    ];
    let Ok(Item::Layout(_, layout)) = codec::decode(&item) else { panic!() };
    let bytes = vec![0xab, 0xe0, 0, 0, 0, 0x3f, 0, 0x10, 0, 0, 1, b'x', 0, 1, 0xff, 7, 9];
    let shown = layout.decode(&bytes.into(), &|_| None).unwrap().to_string();
    assert_eq!(shown, r#"{a=ab, b=-2, c=0.5, d=0x1000, e=A, f="x", g=[1, -1], h={V=9}}"#);
}
