//! All of the capture but its system calls, against a kernel and a sysfs that are played here.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::pmu::filter_text;
use super::ring::*;
use super::{Pmu, cover};
use crate::addr::VirtAddr;
use crate::pt::branch::{Branch, Exit};
use crate::pt::encoder::{Encoder, Position};
use crate::pt::{Kind, Problem, SidebandEvent, SidebandLog, Space};
use crate::recording::branches::{Fact, Processor, StreamInfo};
use crate::recording::{Chunker, Composer, Header};
use crate::x86::Bitness;

struct Kernel {
    control: Vec<AtomicU64>,
    records: Vec<AtomicU64>,
    packets: Vec<AtomicU8>,
    written: u64,
}

impl Kernel {
    fn new(ring: usize) -> Self {
        fn zeros<T: Default>(count: usize) -> Vec<T> {
            (0..count).map(|_| T::default()).collect()
        }
        // Not a multiple of a record's four words, so that records wrap too.
        Self { control: zeros(512), records: zeros(22), packets: zeros(ring), written: 0 }
    }

    fn record(&self, kind: u64, body: &[u64]) {
        for word in [kind | (8 + 8 * body.len() as u64) << 48].iter().chain(body) {
            self.records[self.control[DATA_HEAD].fetch_add(8, Relaxed) as usize / 8 % self.records.len()]
                .store(*word, Relaxed);
        }
    }

    /// Takes as much of `bytes` as there is room for, and says if that was not all.
    fn trace(&mut self, bytes: &[u8], flags: u64) {
        let (size, start) = (self.packets.len() as u64, self.written);
        for byte in bytes.iter().take((self.control[AUX_TAIL].load(Relaxed) + size - start) as usize) {
            self.packets[(self.written % size) as usize].store(*byte, Relaxed);
            self.written += 1;
        }
        let is_cut = self.written - start < bytes.len() as u64;
        self.record(RECORD_AUX, &[start, self.written - start, flags | if is_cut { TRUNCATED } else { 0 }]);
    }

    /// What came before, between and after the gaps.
    fn drain(&self) -> (Vec<Vec<u8>>, Drained) {
        let mut parts = vec![Vec::new()];
        let drained = Rings { control: &self.control, records: &self.records, packets: &self.packets }.drain(|piece| {
            match piece {
                Piece::Packets(bytes) => parts.last_mut().unwrap().extend(bytes),
                Piece::Gap => parts.push(Vec::new()),
            }
            Ok(())
        });
        (parts, drained.unwrap())
    }
}

#[test]
fn both_rings_wrap_without_loss() {
    let (mut kernel, mut random) = (Kernel::new(256), fastrand::Rng::with_seed(1));
    for _ in 0..200 {
        let bytes = Vec::from_iter((0..random.usize(1..=256)).map(|_| random.u8(..)));
        let (first, second) = bytes.split_at(random.usize(..bytes.len()));
        kernel.trace(first, 0);
        kernel.record(12, &[7]);
        kernel.trace(second, 0);
        assert_eq!(kernel.drain(), (vec![bytes], Drained::default()));
    }
}

#[test]
fn losses_are_gaps_and_a_full_ring_asks_for_a_restart() {
    let mut kernel = Kernel::new(16);
    kernel.trace(&[1; 20], 0);
    assert_eq!(kernel.drain(), (vec![vec![1; 16], vec![]], Drained { needs_restart: true, was_partial: false }));
    kernel.trace(&[2; 3], 0);
    kernel.trace(&[3; 3], PARTIAL);
    let parts = vec![vec![2; 3], vec![3; 3], vec![]];
    assert_eq!(kernel.drain(), (parts, Drained { needs_restart: false, was_partial: true }));
    kernel.record(RECORD_LOST, &[0, 1]);
    assert_eq!(kernel.drain(), (vec![vec![], vec![]], Drained { needs_restart: true, was_partial: false }));
}

/// The items of `parts`, which have gaps between them, with `code` at 0x1000.
fn decode(parts: &[Vec<u8>], code: &[u8], info: StreamInfo) -> Vec<Kind> {
    let (mut composer, mut log) = (Composer::new(Header::default()).unwrap(), SidebandLog::default());
    let (size, code) = (code.len() as u64, log.add_code("code", code.into()));
    log.push(0, SidebandEvent::Map { space: Space::Shared, start: VirtAddr(0x1000), size, code, offset: 0 });
    log.facts().chain([Fact::Stream(0, info)]).for_each(|fact| composer.fact(fact).unwrap());
    let mut chunker = Chunker::new(0, |head, bytes| composer.chunk(head, bytes));
    for (index, part) in parts.iter().enumerate() {
        if index > 0 {
            chunker.gap().unwrap();
        }
        chunker.write(part).unwrap();
    }
    drop(chunker);
    let recording = composer.finish(None).unwrap();
    recording.branch_trace().unwrap().stream(0).unwrap().cursor().map(|item| item.kind).collect()
}

const START: Position = Position { ip: 0x1000, bitness: Bitness::Bits64, cr3: 0 };

#[test]
fn after_a_gap_decoding_waits_for_a_psb() {
    let (mut kernel, mut encoder) = (Kernel::new(64), Encoder::new(u64::MAX / 2));
    let mut spin = |turns, syncs| {
        if encoder.position().is_none() {
            encoder.enable(START);
        } else if syncs {
            encoder.sync();
        }
        (0..turns)
            .for_each(|_| encoder.branch(&Branch { exit: Exit::Conditional, end: 0x1002, target: 0x1000 }, START));
        std::mem::take(&mut encoder.bytes)
    };
    let (header, mut parts) = (spin(0, false), Vec::new());
    for bytes in
        [[header.clone(), spin(100, false)].concat(), spin(100, false), [spin(5, false), spin(7, true)].concat()]
    {
        kernel.trace(&bytes, 0);
        parts.push(kernel.drain().0.concat());
    }
    let items = decode(&parts, b"\x74\xfe", StreamInfo::default());
    let stretches = items.split(|kind| *kind == Kind::Error(Problem::LostTrace));
    let turns = stretches.map(|items| items.iter().filter(|kind| matches!(kind, Kind::Instruction(_))).count());
    assert_eq!(Vec::from_iter(turns), [64 - header.len(), 0, 7]);
}

#[test]
fn a_jump_out_of_the_filters_may_lack_its_target() {
    let mut encoder = Encoder::new(4096);
    encoder.enable(START);
    // jmp 0x1002; jmp 0x1044, and the TIP.PGD of erratum SKL014
    let (parts, code) = ([[encoder.bytes, vec![0x01]].concat()], b"\xeb\x00\xeb\x40");
    let has_error = |model| {
        let processor = Processor { family: 6, model, stepping: 0 };
        let items =
            decode(&parts, code, StreamInfo { processor, filters: vec![(0x1000, 0x1003)], ..StreamInfo::default() });
        items.iter().any(|kind| matches!(kind, Kind::Error(_)))
    };
    assert_eq!([0x4e, 0x8f].map(has_error), [false, true]);
}

#[test]
fn the_configuration_follows_sysfs() {
    let sysfs = tempfile::tempdir().unwrap();
    let put = |path: &str, text: &str| {
        let path = sysfs.path().join(path.replace("PT", "bus/event_source/devices/intel_pt"));
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, format!("{text}\n"))).unwrap();
    };
    let refusal = || Pmu::find(sysfs.path()).unwrap_err().to_string();
    assert!(refusal().contains("no Intel PT"));
    put("PT/type", "11");
    assert!(refusal().contains("no address filters"));
    put("PT/caps/num_address_ranges", "2");
    put("module/kvm_intel/parameters/pt_mode", "1");
    assert!(refusal().contains("pt_mode=0"));
    put("module/kvm_intel/parameters/pt_mode", "0");
    for (name, bits) in [("cyc", "1"), ("tsc", "10"), ("noretcomp", "11"), ("psb_period", "24-27")] {
        put(&format!("PT/format/{name}"), &format!("config:{bits}"));
    }
    let pmu = Pmu::find(sysfs.path()).unwrap();
    assert_eq!((pmu.kind, pmu.filters, pmu.config(16 << 10, true).unwrap()), (11, 2, 0xc00));
    put("PT/caps/psb_cyc", "1");
    put("PT/caps/psb_periods", "3f");
    assert_eq!(
        [(16 << 10, true), (64 << 20, false)].map(|(sync, cycles)| pmu.config(sync, cycles).unwrap()),
        [0x300_0c02, 0x500_0c00]
    );
}

#[test]
fn filters_leave_out_the_widest_gaps() {
    let ranges =
        [0x10..0x20, 0x20..0x30, 0x100..0x110, 0x120..0x130].map(|range| VirtAddr(range.start)..VirtAddr(range.end));
    assert_eq!(filter_text(&cover(&ranges, 1)), "filter 0x10/0x120");
    assert_eq!(filter_text(&cover(&ranges, 2)), "filter 0x10/0x20,filter 0x100/0x30");
    assert_eq!(cover(&ranges, 4).len(), 3);
}

#[test]
fn the_control_page_is_as_the_kernel_declares_it() {
    use perf_event_open_sys::bindings::{self, perf_event_mmap_page as Page};
    use std::mem::offset_of;
    let offsets = [offset_of!(Page, data_head), offset_of!(Page, data_tail), offset_of!(Page, aux_tail)];
    assert_eq!([DATA_HEAD, DATA_TAIL, AUX_TAIL].map(|word| word * 8), offsets);
    assert_eq!([AUX_OFFSET, AUX_SIZE].map(|word| word * 8), [offset_of!(Page, aux_offset), offset_of!(Page, aux_size)]);
    assert_eq!([TIME_SCALE * 8 + 2, TIME_SCALE * 8 + 4], [offset_of!(Page, time_shift), offset_of!(Page, time_mult)]);
    let numbers = [
        bindings::PERF_RECORD_LOST,
        bindings::PERF_RECORD_AUX,
        bindings::PERF_AUX_FLAG_TRUNCATED,
        bindings::PERF_AUX_FLAG_PARTIAL,
    ];
    assert_eq!([RECORD_LOST, RECORD_AUX, TRUNCATED, PARTIAL], numbers.map(u64::from));
}
