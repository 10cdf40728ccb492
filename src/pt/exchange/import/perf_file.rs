//! Reading `perf.data`, as a file or as perf writes it to a pipe. Either is read once, from start to end.

use std::collections::BTreeMap;
use std::io::{self, Read, Take};
use std::ops::Range;
use std::path::Path;

use rustc_hash::FxHashMap;

use super::findings::{Findings, FoundStream};
use super::perf_records::{Events, Fields, Record, SampleId};
use super::perf_sideband::PerfSideband;
use crate::error::{Result, bail};
use crate::pt::exchange::perf_format::{ANY, FILE_HEADER_SIZE, PIPE_HEADER_SIZE, info, record};
use crate::recording::branches::{Processor, StreamInfo, Timing};
use crate::text;

/// The limit for what comes before a file's records, and for what comes after them.
const MAX_METADATA: u64 = 256 << 20;
const FEATURE_BUILD_ID: u64 = 2;
const FEATURE_CPUID: u64 = 9;
const AUX_TRUNCATED: u64 = 1;

#[derive(Default)]
struct PerfFile {
    events: Events,
    info: Option<Fields>,
    processor: Processor,
    build_ids: FxHashMap<String, String>,
    sideband: Vec<(SampleId, Record)>,
    /// By the index of their ring.
    queues: BTreeMap<u32, Queue>,
    /// The offsets at which a ring was full.
    truncations: FxHashMap<Ring, Vec<u64>>,
    pids: FxHashMap<u32, u32>,
}

/// The owner of an AUX ring buffer.
#[derive(PartialEq, Eq, Hash)]
enum Ring {
    Cpu(u32),
    Thread(u32),
}

/// What perf copied out of one AUX ring buffer.
struct Queue {
    cpu: u32,
    tid: u32,
    /// The TSC when perf first read it.
    reference: u64,
    /// The offset in the ring's history of each buffer, and its place in the scratch file.
    buffers: Vec<(u64, Range<u64>)>,
}

pub(super) fn read(mut input: impl Read, sysroot: &Path, found: &mut Findings) -> Result<()> {
    let (mut file, mut head) = (PerfFile::default(), Fields::read(&mut input, PIPE_HEADER_SIZE)?);
    if head.u64(8) == PIPE_HEADER_SIZE {
        file.read_records(&mut input.take(u64::MAX), found)?;
    } else {
        head.0.extend(Fields::read(&mut input, FILE_HEADER_SIZE - PIPE_HEADER_SIZE)?.0);
        let (data_offset, data_size) = (head.u64(40), head.u64(48));
        if !(FILE_HEADER_SIZE..MAX_METADATA).contains(&data_offset) {
            bail!("its header is damaged or cut off");
        }
        head.0.extend(Fields::read(&mut input, data_offset - FILE_HEADER_SIZE)?.0);
        file.read_attrs(&head)?;
        // perf fills in the size only when it ends in good order.
        file.read_records(&mut input.by_ref().take(if data_size == 0 { u64::MAX } else { data_size }), found)?;
        file.read_features(head.u64(72), data_offset.wrapping_add(data_size), &Fields::read(&mut input, MAX_METADATA)?);
    }
    file.finish(sysroot, found)
}

/// The part of `bytes` that the offset and size at `entry` name, if `bytes` start at `base` in the file.
fn section(bytes: &Fields, entry: usize, base: u64) -> Option<&[u8]> {
    bytes.from(bytes.u64(entry).checked_sub(base)? as usize).get(..bytes.u64(entry + 8) as usize)
}

impl PerfFile {
    fn read_attrs(&mut self, head: &Fields) -> Result<()> {
        const MIN_ENTRY: usize = 80;
        let (entry_size, mut unclaimed) = (head.u64(16) as usize, head.0.len());
        let Some(entries) = section(head, 24, 0).filter(|_| entry_size >= MIN_ENTRY) else {
            bail!("its list of events is damaged or cut off");
        };
        for (index, entry) in entries.chunks_exact(entry_size).enumerate() {
            let ids_entry = head.u64(24) as usize + (index + 1) * entry_size - 16;
            let ids = section(head, ids_entry, 0).filter(|ids| ids.len() <= unclaimed);
            unclaimed -= ids.map_or(0, <[u8]>::len);
            self.events.add(&Fields(entry.into()), ids.unwrap_or_default());
        }
        Ok(())
    }

    fn read_features(&mut self, present: u64, base: u64, tail: &Fields) {
        for (index, feature) in (0..64).filter(|feature| present >> feature & 1 == 1).enumerate() {
            self.read_feature(feature, section(tail, index * 16, base).unwrap_or_default());
        }
    }

    fn read_feature(&mut self, feature: u64, mut bytes: &[u8]) {
        if feature == FEATURE_CPUID {
            let text = Fields(bytes.into()).text(4);
            let version = text.strip_prefix("GenuineIntel").unwrap_or_default();
            let numbers = version.split(',').filter_map(|it| it.parse().ok());
            if let [family, model, stepping] = Vec::<u16>::from_iter(numbers)[..] {
                self.processor = Processor { family, model: model as u8, stepping: stepping as u8 };
            }
        }
        while feature == FEATURE_BUILD_ID
            && let Ok(Some(record)) = Record::read(&mut bytes)
        {
            self.add_build_id(&record.body);
        }
    }

    fn add_build_id(&mut self, body: &Fields) {
        self.build_ids.extend(body.from(4).get(..20).map(|id| (body.text(28), text::hex(id))));
    }

    fn read_records(&mut self, input: &mut Take<impl Read>, found: &mut Findings) -> Result<()> {
        loop {
            let record = match Record::read(input) {
                Ok(Some(record)) => record,
                Ok(None) if input.limit() == 0 || input.limit() > u64::MAX / 2 => return Ok(()),
                _ => {
                    found.notes.push("the file is damaged or cut off, and was read up to there".into());
                    return Ok(());
                }
            };
            let (body, sample_id) = (&record.body, self.events.sample_id(&record));
            match record.kind {
                record::HEADER_ATTR => self.events.add(body, body.from(body.u32(4) as usize)),
                record::FEATURE => self.read_feature(body.u64(0), body.from(8)),
                record::BUILD_ID => self.add_build_id(body),
                record::TRACING_DATA => _ = io::copy(&mut input.take(body.u32(0).into()), &mut io::sink())?,
                record::COMPRESSED | record::COMPRESSED2 => bail!("its records are compressed; record it without -z"),
                record::AUXTRACE_INFO if u64::from(body.u32(0)) == info::INTEL_PT => self.info = Some(record.body),
                record::AUXTRACE => {
                    let (reference, tid, cpu) = (body.u64(16), body.u32(28), body.u32(32));
                    let empty = Queue { cpu, tid, reference, buffers: Vec::new() };
                    let queue = self.queues.entry(body.u32(24)).or_insert(empty);
                    queue.buffers.push((body.u64(8), found.scratch.add(input.take(body.u64(0)))?));
                }
                record::AUX if body.u64(16) & AUX_TRUNCATED != 0 => {
                    for ring in sample_id.cpu.map(Ring::Cpu).into_iter().chain([Ring::Thread(sample_id.tid)]) {
                        self.truncations.entry(ring).or_default().push(body.u64(0).saturating_add(body.u64(8)));
                    }
                }
                record::COMM | record::ITRACE_START => {
                    self.pids.insert(body.u32(4), body.u32(0));
                    self.sideband.push((sample_id, record));
                }
                record::MMAP | record::MMAP2 | record::FORK | record::LOST => self.sideband.push((sample_id, record)),
                record::SWITCH | record::SWITCH_CPU_WIDE => self.sideband.push((sample_id, record)),
                _ => {}
            }
        }
    }

    fn finish(mut self, sysroot: &Path, found: &mut Findings) -> Result<()> {
        let Some(words) = self.info.take().filter(|_| !self.queues.is_empty()) else {
            bail!("it holds no Intel PT data; record some with `perf record -e intel_pt//`");
        };
        let word = |index: usize| words.u64(8 + 8 * index);
        let attr = self.events.attrs.iter().find(|attr| u64::from(attr.kind) == word(info::PMU_TYPE));
        let mtc_bits = word(info::MTC_FREQ_BITS);
        let mtc_shift = attr.and_then(|attr| (attr.config & mtc_bits).checked_shr(mtc_bits.trailing_zeros()));
        let mut timing = Timing {
            crystal_ratio: (word(info::CRYSTAL_NUMERATOR) as u32, word(info::CRYSTAL_DENOMINATOR) as u32),
            mtc_shift: mtc_shift.unwrap_or(0) as u8,
            nominal_ratio: word(info::NOMINAL_RATIO) as u8,
            ..Timing::TICKS
        };
        if word(info::HAS_TIME_ZERO) == 0 {
            self.sideband.iter_mut().for_each(|(sample_id, _)| sample_id.time_ns = 0);
        } else {
            timing.mult = word(info::TIME_MULT) as u32;
            timing.shift = word(info::TIME_SHIFT) as u16;
            timing.zero = word(info::TIME_ZERO);
        }
        for (index, queue) in self.queues {
            let pid = self.pids.get(&queue.tid).copied().unwrap_or(queue.tid);
            let thread = (queue.cpu == ANY).then_some((pid, queue.tid));
            let info = StreamInfo {
                vcpu: if thread.is_some() { index } else { queue.cpu },
                source: "perf".into(),
                thread,
                processor: self.processor,
                timing: Timing { reference: queue.reference, ..timing },
                ..StreamInfo::default()
            };
            let ring = if thread.is_some() { Ring::Thread(queue.tid) } else { Ring::Cpu(queue.cpu) };
            let pieces = join(&queue.buffers, self.truncations.remove(&ring).unwrap_or_default());
            found.streams.push(FoundStream { info, pieces });
        }
        PerfSideband { sysroot, build_ids: self.build_ids, found }.add(self.sideband);
        Ok(())
    }
}

/// One ring's buffers as a stream, with `None` for each gap. Where padding or snapshots overlap, the later buffer wins.
fn join(buffers: &[(u64, Range<u64>)], mut truncations: Vec<u64>) -> Vec<Option<Range<u64>>> {
    truncations.sort_unstable();
    let (mut pieces, mut truncations) = (Vec::new(), truncations.into_iter().peekable());
    for (index, (offset, place)) in buffers.iter().enumerate() {
        let until_next =
            buffers.get(index + 1).map(|(next, _)| next.checked_sub(*offset).filter(|distance| *distance > 0));
        let size = until_next.flatten().unwrap_or(u64::MAX).min(place.end - place.start);
        let mut taken = 0;
        while let Some(cut) = truncations.next_if(|cut| cut.saturating_sub(*offset) <= size) {
            let cut = cut.saturating_sub(*offset);
            pieces.extend([Some(place.start + taken..place.start + cut), None]);
            taken = cut;
        }
        pieces.push(Some(place.start + taken..place.start + size));
        if until_next.is_some_and(|distance| distance != Some(size)) {
            pieces.push(None);
        }
    }
    pieces
}
