use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::fixture::{EXIT, account, place, probe_info, seqs};
use super::pending::SLICE_NS;
use crate::addr::VirtAddr;
use crate::recording::{Detail, Header, Phase, Recorder, Recording, Row, Unrecorded};
use crate::report::Filter;
use crate::sync::lock;
use crate::value::Value;

fn create(path: Option<&Path>) -> Recorder {
    let recorder = Recorder::create(path, Header { cpus: 4, ..Header::default() }, Box::new(|| ())).unwrap();
    recorder.start_clock();
    recorder
}

/// Makes the rows of a new probe `p`, from a vCPU and a value `v`.
fn rows(recorder: &Recorder, max_records: Option<u64>) -> impl Fn(u32, Value) -> Row + Copy + use<> {
    let probe = recorder.add_probe(probe_info(recorder.add_module("m", max_records), "p"));
    let (site, field) = (recorder.add_site(probe, VirtAddr(0x1000), None, Phase::Before), recorder.field("v", None));
    move |vcpu, value| Row { values: vec![(field, value)], ..Row::new(vcpu, site, VirtAddr(0x1000), None) }
}

fn noise(size: usize, seed: u64) -> Value {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    Value::Bytes(bytes)
}

#[test]
fn four_vcpus_lose_nothing_and_seq_follows_time() {
    const EACH: u64 = 40_000;
    let (recorder, (sender, delivered)) = (&create(None), mpsc::channel());
    let row = rows(recorder, None);
    recorder.subscribe(Box::new(move |batch| batch.iter().for_each(|record| sender.send(record.seq()).unwrap())));
    thread::scope(|scope| {
        for vcpu in 0..4 {
            scope.spawn(move || {
                for number in 0..EACH {
                    let row = row(vcpu, number.into());
                    recorder.tally(vcpu, row.site, Unrecorded::Filtered);
                    recorder.record(row);
                }
            });
        }
        let snapshot = recorder.snapshot().unwrap();
        assert!(seqs(&snapshot, &Filter::new()).into_iter().eq(1..=snapshot.record_count()));
    });
    let recording = recorder.finish(EXIT).unwrap();
    let (mut next, mut time_ns) = ([0; 4], 0);
    for (seq, record) in (1..).zip(recording.records(&Filter::new()).unwrap().map(Result::unwrap)) {
        let next = &mut next[record.vcpu() as usize];
        assert_eq!((record.seq(), record.value("v")), (seq, Some(&Value::Unsigned(*next))));
        assert!(record.time_ns() >= time_ns);
        (*next, time_ns) = (*next + 1, record.time_ns());
    }
    assert_eq!(next, [EACH; 4]);
    assert_eq!(account(&recording, "p"), [8 * EACH, 4 * EACH, 4 * EACH, 0, 0]);
    assert!(delivered.try_iter().eq(1..=4 * EACH));
}

#[test]
fn rows_that_are_held_back_keep_their_own_values_and_details() {
    let recorder = create(None);
    let row = rows(&recorder, None);
    let value = |number: u64| (!number.is_multiple_of(3)).then_some(Value::Unsigned(number));
    let id = |number: u64| (number % 5 < 2).then_some(number);
    for number in 0..30 {
        if number == 13 {
            // A horizon holds back the whole of its slice.
            thread::sleep(Duration::from_nanos(SLICE_NS));
            recorder.expect_rows(1);
        }
        let mut row = Row { details: Vec::from_iter(id(number).map(Detail::Id)), ..row(0, number.into()) };
        row.values.retain(|_| value(number).is_some());
        recorder.record_hit(&mut row, None, None);
    }
    assert_eq!(recorder.snapshot().unwrap().record_count(), 13);
    let recording = recorder.finish(EXIT).unwrap();
    let records = recording.records(&Filter::new()).unwrap().map(Result::unwrap);
    let read = Vec::from_iter(records.map(|record| (record.value("v").cloned(), record.id())));
    assert_eq!(read, Vec::from_iter((0..30).map(|number| (value(number), id(number)))));
}

/// Each vCPU comes with its rows late and all at once, as from a log, so nothing but their times can order them.
#[test]
fn rows_of_every_kind_from_logs_are_merged_by_time() {
    let (recorder, mut random) = (create(None), fastrand::Rng::with_seed(1));
    let row = rows(&recorder, None);
    let mut time_ns = (0..4).map(|vcpu| recorder.expect_rows(vcpu)).max().unwrap();
    let expected = Vec::from_iter((0..5000).map(|_| {
        time_ns += random.u64(1..SLICE_NS / 200);
        let value = match random.u8(..7) {
            0 => Value::Signed(random.i64(..)),
            1 => Value::Float(random.f64()),
            2 => Value::Text("ab".repeat(random.usize(..3))),
            3 => noise(random.usize(..9), random.u64(..300)),
            4 => Value::Vector(random.u128(..)),
            _ => Value::Unsigned(random.u64(..500) * 8),
        };
        (time_ns, random.u32(..4), value)
    }));
    for vcpu in 0..4 {
        for (time_ns, _, value) in expected.iter().filter(|it| it.1 == vcpu) {
            recorder.record_hit(&mut row(vcpu, value.clone()), Some(*time_ns), None);
        }
        recorder.snapshot().unwrap();
    }
    let recording = recorder.finish(EXIT).unwrap();
    let records = recording.records(&Filter::new()).unwrap().map(Result::unwrap);
    assert!(records.map(|it| (it.time_ns(), it.vcpu(), it.value("v").unwrap().clone())).eq(expected));
    assert!(seqs(&recording, &Filter::new()).into_iter().eq(1..=5000));
}

#[test]
fn a_vcpu_packs_a_million_rows_while_another_stays_in_the_guest() {
    let recorder = create(None);
    let sample = rows(&recorder, None)(0, 0u64.into());
    recorder.expect_rows(1);
    for batch in 0..1000 {
        let start = recorder.expect_rows(0);
        recorder.with_rows(0, |rows| {
            rows.advance(start);
            let table = rows.table_for(&sample);
            (0..1000)
                .for_each(|number| rows.push_cells(table, |cells| cells.numbers([1000 * batch + number].into_iter())));
        });
        recorder.expect_no_rows(0);
    }
    assert_eq!(recorder.finish(EXIT).unwrap().count(&Filter::new().condition("v + 1 == seq")).unwrap(), 1_000_000);
}

#[test]
fn a_slice_that_no_reader_would_take_is_written_in_parts() {
    let recorder = create(None);
    let row = rows(&recorder, None);
    let (start, _) = (recorder.expect_rows(0), recorder.expect_rows(1));
    let large = |number: u64| Value::Bytes(vec![number as u8; 1 << 20]);
    (0..70).for_each(|number| _ = recorder.record_hit(&mut row(0, large(number)), Some(start + SLICE_NS), None));
    let recording = recorder.finish(EXIT).unwrap();
    let records = recording.records(&Filter::new()).unwrap().map(Result::unwrap);
    assert_eq!(records.filter(|record| record.value("v") == Some(&large(record.seq() - 1))).count(), 70);
}

#[test]
fn a_row_reaches_the_file_by_itself() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.gflow");
    let (recorder, (sender, delivered)) = (create(Some(&path)), mpsc::channel());
    recorder.subscribe(Box::new(move |_| sender.send(()).unwrap()));
    let row = rows(&recorder, None);
    let first = recorder.record_hit(&mut row(0, 1u64.into()), None, None);
    delivered.recv().unwrap();
    let unfinished = Recording::open(&path).unwrap();
    assert_eq!((unfinished.record_count(), unfinished.is_complete()), (1, false));
    let second = recorder.record_hit(
        &mut row(0, 2u64.into()),
        None,
        Some(crate::recording::Since { time_ns: first, net_ns: None }),
    );
    let last = recorder.finish(EXIT).unwrap().records(&Filter::new()).unwrap().last().unwrap().unwrap();
    assert_eq!((last.time_ns(), last.duration_ns()), (second, Some(second - first)));
}

#[test]
fn max_records_bounds_the_file_while_the_guest_runs() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.gflow");
    let recorder = create(Some(&path));
    let row = rows(&recorder, Some(3));
    for seed in 0..100 {
        recorder.record(row(0, noise(1 << 20, seed)));
        assert!(fs::metadata(&path).unwrap().len() < 64 << 20);
    }
    let recording = recorder.finish(EXIT).unwrap();
    assert_eq!(account(&recording, "p"), [100, 3, 0, 97, 0]);
    for (seed, record) in (97..).zip(Recording::open(&path).unwrap().records(&Filter::new()).unwrap()) {
        assert!(record.unwrap().value("v") == Some(&noise(1 << 20, seed)));
    }
    assert!(fs::metadata(&path).unwrap().len() < 4 << 20);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_full_disk_is_reported_once_and_leaves_a_readable_file() {
    let (folder, failures) = (tempfile::tempdir().unwrap(), Arc::new(AtomicU32::new(0)));
    let (path, counter) = (folder.path().join("out.gflow"), Arc::clone(&failures));
    let on_failure = Box::new(move || _ = counter.fetch_add(1, Relaxed));
    let recorder = Recorder::create(Some(&path), Header::default(), on_failure).unwrap();
    let row = rows(&recorder, None);
    recorder.record(row(0, 1u64.into()));
    recorder.snapshot().unwrap();
    lock(&recorder.shared.sink).writer.out = File::options().write(true).open("/dev/full").unwrap();
    for _ in 0..100 {
        recorder.record(row(0, Value::Bytes(vec![0; 1 << 20])));
    }
    let error = recorder.finish(EXIT).unwrap_err().to_string();
    assert!(error.contains("out.gflow") && error.contains("No space left"), "{error}");
    assert_eq!(failures.load(Relaxed), 1);
    let recording = Recording::open(&path).unwrap();
    assert_eq!((seqs(&recording, &Filter::new()), recording.is_complete()), (vec![1], false));
}

#[test]
fn only_a_regular_file_can_hold_a_recording() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = Recorder::create(Some(folder.path()), Header::default(), Box::new(|| ())).err().unwrap();
    assert!(refusal.to_string().contains("not a regular file"));
}

#[test]
fn clearing_evicts_the_rows_that_still_wait() {
    let recorder = create(None);
    let module = recorder.add_module("m", None);
    let site = recorder.add_site(recorder.add_probe(probe_info(module, "p")), VirtAddr(1), None, Phase::Before);
    recorder.record(Row::new(1, site, VirtAddr(1), None));
    recorder.clear(module);
    recorder.record(Row::new(0, site, VirtAddr(1), None));
    for recording in [recorder.snapshot().unwrap(), recorder.finish(EXIT).unwrap()] {
        assert_eq!((seqs(&recording, &Filter::new()), account(&recording, "p")), (vec![2], [2, 1, 0, 1, 0]));
    }
}

#[test]
fn sites_count_addresses_and_leave_returns_out() {
    let recorder = create(None);
    let probe = recorder.add_probe(probe_info(recorder.add_module("m", None), "p"));
    let sites = [(1, Phase::Before), (1, Phase::After), (2, Phase::Before), (3, Phase::Return)];
    let sites = sites.map(|(addr, phase)| recorder.add_site(probe, VirtAddr(addr), None, phase));
    [0, 1, 3].into_iter().for_each(|index| recorder.site_armed(sites[index]));
    recorder.tally(0, sites[0], Unrecorded::Counted);
    (0..2).for_each(|vcpu| recorder.tally(vcpu, sites[0], Unrecorded::ConditionFaulted));
    let account = recorder.finish(EXIT).unwrap().accounts()[0].clone();
    assert_eq!([account.sites, account.armed], [2, 1]);
    assert_eq!([account.filtered, account.counted, account.condition_faults], [3, 1, 2]);
}

#[test]
fn a_guest_that_repeats_a_long_name_leaves_a_readable_recording() {
    let recorder = create(None);
    (0..20_000).for_each(|_| recorder.add_symbols(vec![("n".repeat(4000), VirtAddr(0), u64::MAX)]));
    assert_eq!(recorder.finish(EXIT).unwrap().catalog.symbols.len(), 20_000);
}

#[test]
fn places_past_the_limit_have_no_name() {
    let recorder = create(None);
    let known = recorder.place(place(1, "known"));
    lock(&recorder.shared.registry).place_bytes = 512 << 20;
    let [again, late, later] =
        [(1, "known"), (2, "late"), (3, "later")].map(|(addr, name)| recorder.place(place(addr, name)));
    let recording = recorder.finish(EXIT).unwrap();
    assert_eq!((again, late, &*recording.catalog.places[&late].symbol), (known, later, "(unnamed)"));
    assert!(recording.notes()[0].contains("512 MiB"));
}
