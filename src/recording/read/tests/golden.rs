//! The recordings in tests/golden, which must never be rewritten: every later guestflow has to read them.

use std::collections::BTreeSet;

use crate::recording::format::codec;
use crate::recording::read::scan;
use crate::recording::{Change, Recording, fixture};
use crate::report::Filter;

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
