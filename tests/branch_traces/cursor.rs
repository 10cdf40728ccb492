//! Moving through a stream, and what it decodes against.

use std::fs;

use fastrand::Rng;
use guestflow::pt::{Kind, Problem, Seek, Sideband, SidebandEvent, SidebandLog, Space};
use guestflow::{PhysAddr, Recording, VirtAddr};

use crate::decoding::{CODE, seeded};
use crate::readers::assert_same;
use crate::support::{Raw, addresses, items, json_lines, line};

pub fn backwards_and_seeks_agree_with_forwards() {
    let (raw, ran) = seeded(3, &[32, 64], 50_000);
    let recording = raw.import(0);
    let (trace, all) = (recording.branch_trace().unwrap(), items(&recording, 0));
    let (stream, length) = (trace.stream(0).unwrap(), all.len() as u64);
    assert_eq!(stream.blocks().map(|block| block.instructions as usize).sum::<usize>(), ran.len());
    assert!(all.iter().zip(0..).all(|(item, id)| item.id == id) && all.is_sorted_by_key(|item| item.time_ns));

    let mut cursor = stream.cursor();
    assert_eq!((cursor.previous(), cursor.seek(Seek::End(0)), cursor.next()), (None, length, None));
    assert_same(
        &Vec::from_iter(std::iter::from_fn(|| cursor.previous())),
        &Vec::from_iter(all.iter().rev().copied()),
        "backwards",
    );
    assert_eq!(
        [Seek::Start(u64::MAX), Seek::End(u64::MAX), Seek::Time(u64::MAX)].map(|to| cursor.seek(to)),
        [length, 0, length]
    );

    let (mut cursor, mut random) = (stream.cursor(), Rng::with_seed(3));
    for round in 0..18 {
        let id = random.usize(1..all.len());
        let first_of_its_time = all.partition_point(|item| item.time_ns < all[id].time_ns);
        let (to, id) = [
            (Seek::Start(id as u64), id),
            (Seek::End(length - id as u64), id),
            (Seek::Time(all[id].time_ns), first_of_its_time),
        ][round % 3];
        assert_eq!(
            (cursor.seek(to), cursor.next(), cursor.previous()),
            (id as u64, Some(all[id]), Some(all[id])),
            "{to:?}"
        );
        assert_eq!(cursor.previous(), id.checked_sub(1).map(|before| all[before]));
    }

    let rows =
        json_lines(&mut raw.guestflow(&["flow", "trace.gflow", "--backwards", "--limit", "50", "--format", "jsonl"]));
    let expected = all.iter().rev().take(50).map(|item| (item.id.into(), item.addr.to_string().into()));
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| (row["id"].clone(), row["addr"].clone()))),
        Vec::from_iter(expected)
    );
}

pub fn a_damaged_chunk_is_a_gap() {
    // Maintenance packets with random payloads make three chunks that do not compress, and packets straddle their ends.
    let mut random = Rng::with_seed(1);
    let mut part = || String::from_iter((0..1000).map(|_| format!("; mnt {:x}", random.u64(..))));
    let script =
        String::from_iter((0..60).map(|_| format!("psb; mode 40; fup 1000 3{}; psbend; fup 1001 1; pgd;", part())));
    let raw = Raw::new(&script, CODE);
    assert_eq!(addresses(&items(&raw.import(0), 0)), [0x1000; 60]);

    let mut bytes = fs::read(raw.path("trace.gflow")).unwrap();
    let middle = bytes.len() * 3 / 5;
    bytes[middle] ^= 1;
    fs::write(raw.path("trace.gflow"), bytes).unwrap();
    let recording = Recording::open(raw.path("trace.gflow")).unwrap();
    let all = items(&recording, 0);
    let gap = all.iter().position(|item| item.kind == Kind::Error(Problem::LostTrace)).unwrap();
    // A round has 11,032 bytes. The chunk from 256 KiB to 512 KiB holds some of rounds 23 to 47.
    assert_eq!([&all[..gap], &all[gap..]].map(|part| addresses(part).len()), [23, 12]);
    assert!(!recording.is_complete());
}

pub fn a_program_adds_its_own_sideband() {
    struct Loader;
    impl Sideband for Loader {
        fn read(&mut self, log: &mut SidebandLog) -> guestflow::Result<()> {
            let mut map = |time_ns, space, bytes: &[u8]| {
                let code = log.add_code("generated", bytes.into());
                log.push(time_ns, SidebandEvent::Map { space, start: VirtAddr(0x8000), size: 4, code, offset: 0 });
            };
            map(0x300, Space::Shared, b"\xff\xe0");
            map(0x100, Space::Shared, b"\x90\xff\xe0");
            map(0, Space::Paging(PhysAddr(0x7000)), b"\x31\xc0\xff\xe0");
            log.push(0x300, SidebandEvent::Lost);
            Ok(())
        }
    }
    let visit = "pge 8000 3; pgd";
    let raw = Raw::new(
        &format!("psb; tsc 1; pip 6000; psbend; {visit}; tsc 200; {visit}; tsc 300; {visit}; pip 7000; {visit}"),
        CODE,
    );
    let recording = raw.import(0);
    let mut trace = recording.branch_trace().unwrap();
    trace.add_sideband(&mut Loader).unwrap();
    let lines = trace.stream(0).unwrap().cursor().map(|item| line(&item)).filter(|line| !line.ends_with("abled"));
    assert_eq!(
        Vec::from_iter(lines).join(", "),
        "missing code, 0x8000, 0x8001, lost sideband, 0x8000, cr3 0x7000, 0x8000, 0x8002"
    );
}
