//! perf's mmap, fork, exec and switch records as sideband.

use std::path::{Component, Path};

use rustc_hash::FxHashMap;

use super::binary::Binary;
use super::findings::Findings;
use super::perf_records::{Record, SampleId};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::pt::exchange::perf_format::{misc, record};
use crate::pt::{SidebandEvent, Space};
use crate::text;

const KERNEL_NAME: &str = "[kernel.kallsyms]";

pub(super) struct PerfSideband<'a> {
    pub sysroot: &'a Path,
    /// In hex, by the file's name.
    pub build_ids: FxHashMap<String, String>,
    pub found: &'a mut Findings,
}

impl PerfSideband<'_> {
    pub fn add(&mut self, records: Vec<(SampleId, Record)>) {
        let mut missing = Vec::new();
        for (sample_id, record) in records {
            let (body, is_variant) = (&record.body, record.misc & misc::VARIANT != 0);
            let (pid, second) = (body.u32(0), body.u32(4));
            let switch = |pid, tid| sample_id.cpu.map(|vcpu| SidebandEvent::Switch { vcpu, pid, tid });
            let event = match record.kind {
                record::MMAP | record::MMAP2 if !is_variant => {
                    missing.extend(self.map(sample_id, &record).err().map(|error| error.to_string()));
                    None
                }
                record::FORK if pid != second => Some(SidebandEvent::Fork { pid, parent: second }),
                record::COMM if is_variant => Some(SidebandEvent::Exec { pid, name: body.text(8) }),
                record::SWITCH | record::SWITCH_CPU_WIDE if !is_variant => switch(sample_id.pid, sample_id.tid),
                record::SWITCH_CPU_WIDE | record::ITRACE_START => switch(pid, second),
                record::LOST => Some(SidebandEvent::Lost),
                _ => None,
            };
            event.into_iter().for_each(|event| self.found.binaries.log.push(sample_id.time_ns, event));
        }
        missing.sort();
        missing.dedup();
        if let Some(first) = missing.first() {
            let files = text::count(missing.len() as u64, "mapped file");
            self.found.notes.push(format!("there is no code for {files} ({first}); --sysroot says where to look"));
        }
    }

    fn map(&mut self, sample_id: SampleId, record: &Record) -> Result<()> {
        let body = &record.body;
        let (start, size, file_offset) = (VirtAddr(body.u64(8)), body.u64(16), body.u64(24));
        let name = body.text(if record.kind == record::MMAP { 32 } else { 64 });
        let space = match record.misc & misc::MODE_MASK {
            misc::KERNEL => Space::Shared,
            misc::USER => Space::Process(body.u32(0)),
            _ => return Ok(()),
        };
        if let Some(symbol) = name.strip_prefix(KERNEL_NAME) {
            self.found.binaries.kernel = Some((symbol.into(), VirtAddr(file_offset)));
            return Ok(());
        }
        let has_own_id = record.kind == record::MMAP2 && record.misc & misc::HAS_BUILD_ID != 0;
        let own_id = body.from(36).get(..(body.u32(32) & 0xff) as usize).filter(|_| has_own_id).map(text::hex);
        let binary = self.open(&name, own_id);
        let segments = binary.iter().flat_map(|binary| &binary.segments).filter_map(|segment| {
            let first = segment.file_offset.max(file_offset);
            let end = (segment.file_offset + segment.size).min(file_offset.saturating_add(size));
            (first < end)
                .then(|| (start + (first - file_offset), end - first, segment.code, first - segment.file_offset))
        });
        let segments = Vec::from_iter(segments);
        let log = &mut self.found.binaries.log;
        // A mapping whose code is unknown must still replace the code that was mapped there before.
        let blank = segments.is_empty().then(|| (start, size, log.add_code(name, Vec::new()), 0));
        for (start, size, code, offset) in segments.into_iter().chain(blank) {
            log.push(sample_id.time_ns, SidebandEvent::Map { space, start, size, code, offset });
        }
        binary.map(drop)
    }

    fn open(&mut self, name: &str, own_id: Option<String>) -> Result<Binary> {
        let within = name.strip_prefix('/').map(Path::new);
        let Some(within) = within.filter(|path| path.components().all(|part| matches!(part, Component::Normal(_))))
        else {
            bail!("{name} is no file");
        };
        let path = self.sysroot.join(within);
        let binary = self.found.binaries.elf(&path)?;
        match (own_id.as_ref().or(self.build_ids.get(name)), &binary.build_id) {
            // perf may pad an id with zeros, or cut it to 20 bytes.
            (Some(traced), Some(found)) if !traced.starts_with(found) && !found.starts_with(traced) => {
                bail!("{} is another build than the one that ran", path.display())
            }
            _ => Ok(binary),
        }
    }
}
