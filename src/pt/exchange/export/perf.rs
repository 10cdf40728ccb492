//! A `perf.data` file with a trace per thread, and beside it a folder with the code that it names.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::elf::ElfFile;
use super::memory::Memory;
use super::{Export, Thread};
use crate::addr::VirtAddr;
use crate::error::{Context, Result};
use crate::pt::encoder::Encoder;
use crate::pt::exchange::perf_format::{ANY, FILE_HEADER_SIZE, MAGIC, SAMPLE_ID_ALL, info, misc, record, sample};

const PMU_TYPE: u64 = 8;
const EVENT_ID: u64 = 1;
/// Of a task, as in Linux.
const MAX_NAME: usize = 15;
const ATTR_SIZE: u64 = 112;
// Bits of the event's `config`, as the kernel has them.
const CYC: u64 = 1 << 1;
const MTC: u64 = 1 << 9;
const TSC: u64 = 1 << 10;
const NORETCOMP: u64 = 1 << 11;
const MTC_FREQ: u64 = 0xf << 14;
/// perf takes the top byte of the TSC from this, and with 0 keeps no time at all.
const REFERENCE_TSC: u64 = 1;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn record(kind: u32, misc: u16, body: &[u8]) -> Vec<u8> {
    [&words(&[(body.len() as u64 + 8) << 48 | pair(kind, misc.into())]), body].concat()
}

/// One of the kernel's records, which end with their thread, the time 0 and their event.
fn kernel_record(kind: u32, misc: u16, fields: &[u64], text: Option<&[u8]>, thread: u64) -> Vec<u8> {
    let mut body = words(fields);
    if let Some(text) = text {
        body.extend(text);
        body.resize((body.len() + 1).next_multiple_of(8), 0);
    }
    record(kind, misc, &[body, words(&[thread, 0, EVENT_ID])].concat())
}

impl Export<'_> {
    /// Those of each process and thread. They are the guest's, unless it has none or the process was split, as by an exec.
    fn ids(&self) -> (Vec<u32>, Vec<u32>) {
        let owners = self.threads.iter().filter_map(|thread| thread.owner);
        let taken = FxHashSet::from_iter(owners.flat_map(<[u32; 2]>::from));
        let unused = |first: u32| (first..).filter(|id| !taken.contains(id));
        let (mut real, mut keepers) = (vec![None; self.processes.len()], FxHashMap::default());
        for thread in &self.threads {
            // The idle tasks have the id 0, and the last part of a process keeps its ids.
            if let Some((pid, _)) = thread.owner.filter(|(pid, _)| ![0, ANY].contains(pid)) {
                real[thread.process] = Some(pid);
                keepers
                    .entry(pid)
                    .and_modify(|last: &mut usize| *last = thread.process.max(*last))
                    .or_insert(thread.process);
            }
        }
        let kept = |process: usize| real[process].filter(|pid| keepers[pid] == process);
        let pids = (0..real.len()).zip(unused(Self::pid(0))).map(|(process, spare)| kept(process).unwrap_or(spare));
        let tids = self.threads.iter().zip(unused(Self::tid(0)));
        let tids = tids.map(|(thread, spare)| kept(thread.process).and(thread.owner).map_or(spare, |(_, tid)| tid));
        (pids.collect(), tids.collect())
    }

    /// Writes `path`, and the code into the folder `path.code`, which the file names by its absolute path.
    pub fn write_perf(&self, path: &Path) -> Result<()> {
        let folder = std::path::absolute(path)?.with_added_extension("code");
        fs::create_dir_all(&folder).context(format_args!("cannot make the folder {}", folder.display()))?;
        let (mut records, (pids, tids)) = (trace_info(), self.ids());
        for (thread, tid) in self.threads.iter().zip(&tids) {
            let (id, name) =
                (pair(pids[thread.process], *tid), self.task(thread).map_or_else(|| thread.label(), |it| it.comm));
            let name = &name.as_bytes()[..name.floor_char_boundary(MAX_NAME)];
            records.extend(kernel_record(record::COMM, 0, &[id], Some(name), id));
        }
        let mut map = |mode, owner, file: &Path, (addr, size, offset): (VirtAddr, u64, u64)| {
            let name = Some(file.as_os_str().as_bytes());
            records.extend(kernel_record(record::MMAP, mode, &[owner, addr.0, size, offset], name, owner));
        };
        // To perf the upper half of memory is the kernel's, which all processes share and which maps files whole.
        let (spaces, mut kernel) = (&self.trace.spaces, Memory::default());
        for (index, process) in self.processes.iter().enumerate().rev() {
            let (pid, mut own) = (pids[index], process.memory.clone());
            own.move_upper_half(&mut kernel, spaces);
            let (file, elf) = (folder.join(format!("{pid}.elf")), ElfFile::new(&own.completed(spaces), spaces)?);
            if !elf.segments.is_empty() {
                self.write_file(&file, |out| Ok(out.write_all(&elf.bytes)?))?;
            }
            elf.segments.into_iter().for_each(|segment| map(misc::USER, pair(pid, pid), &file, segment));
        }
        for (addr, bytes) in kernel.completed(spaces).segments() {
            let file = folder.join(format!("kernel-{addr}.bin"));
            self.write_file(&file, |out| Ok(out.write_all(&bytes)?))?;
            map(misc::KERNEL, pair(ANY, 0), &file, (addr, bytes.len() as u64, 0));
        }

        let size = |thread: &Thread| thread.pieces.iter().map(|place| place.end - place.start).sum::<u64>();
        let auxtrace = |index: usize, size: u64| {
            let owner = pair(index as u32, tids.get(index).copied().unwrap_or(0));
            record(record::AUXTRACE, 0, &words(&[size.next_multiple_of(8), 0, REFERENCE_TSC, owner, ANY.into()]))
        };
        let traces = self.threads.iter().map(|thread| auxtrace(0, 0).len() as u64 + size(thread).next_multiple_of(8));
        let data_size = records.len() as u64 + traces.sum::<u64>();
        self.write_file(path, |out| {
            out.write_all(&[head(data_size), records].concat())?;
            for (index, thread) in self.threads.iter().enumerate() {
                out.write_all(&auxtrace(index, size(thread)))?;
                self.write_packets(thread, out)?;
                out.write_all(&[0; 8][..(size(thread).next_multiple_of(8) - size(thread)) as usize])?;
            }
            Ok(())
        })
    }
}

/// The header, the id of the one event, and that event.
fn head(data_size: u64) -> Vec<u8> {
    let (ids_at, attr_at, entry_size) = (FILE_HEADER_SIZE, FILE_HEADER_SIZE + 8, ATTR_SIZE + 16);
    let (magic, data_at) = (u64::from_le_bytes(*MAGIC), attr_at + entry_size);
    let mut header = words(&[magic, FILE_HEADER_SIZE, entry_size, attr_at, entry_size, data_at, data_size]);
    header.resize(FILE_HEADER_SIZE as usize, 0);
    let sample_type = sample::IP | sample::TID | sample::TIME | sample::IDENTIFIER;
    let mut attr = words(&[ATTR_SIZE << 32 | PMU_TYPE, TSC | CYC, 1, sample_type, 0, SAMPLE_ID_ALL]);
    attr.resize(ATTR_SIZE as usize, 0);
    [header, words(&[EVENT_ID]), attr, words(&[ids_at, 8])].concat()
}

fn trace_info() -> Vec<u8> {
    let mut values = [0; info::WORDS];
    values[info::PMU_TYPE] = PMU_TYPE;
    values[info::TIME_MULT] = 1;
    values[info::HAS_TIME_ZERO] = 1;
    values[info::TSC_BIT] = TSC;
    values[info::NORETCOMP_BIT] = NORETCOMP;
    values[info::MTC_BIT] = MTC;
    values[info::MTC_FREQ_BITS] = MTC_FREQ;
    values[info::CYC_BIT] = CYC;
    values[info::NOMINAL_RATIO] = Encoder::TIMING.nominal_ratio.into();
    record(record::AUXTRACE_INFO, 0, &[words(&[info::INTEL_PT]), words(&values)].concat())
}
