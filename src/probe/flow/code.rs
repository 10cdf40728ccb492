//! The traced code, as the guest has it now. The recording gets each version of it.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::probe::notify::Warnings;
use crate::probe::patch::{Patches, View};
use crate::probe::plan::JumpAnalysis;
use crate::pt::sideband::describe;
use crate::recording::Recorder;
use crate::recording::branches::{CodeId, Fact, SidebandEvent, SidebandRecord, Space};
use crate::symbols::{CodeRange, Program};
use crate::sync::lock;
use crate::vm::Pause;
use crate::x86::{Cpu, Memory, paging};

/// Ranges this near each other have only padding between them, and share a section.
const MAX_PADDING: u64 = 15;
/// A guest can rewrite its code without end, and a reader keeps every version in memory.
const MAX_VERSIONS: u32 = 100_000;
const MAX_REWRITTEN_BYTES: u64 = 64 << 20;

/// What a branch trace reads, patches and writes to.
pub(crate) struct Target {
    pub program: Arc<Program>,
    pub analysis: Arc<JumpAnalysis>,
    pub patches: Arc<Patches>,
    pub pause: Arc<Pause>,
    pub recorder: Arc<Recorder>,
    pub warnings: Arc<Warnings>,
}

pub(crate) struct Code {
    pub(super) target: Target,
    /// In order and disjoint.
    pub(super) regions: Vec<Region>,
    /// Only a source of ids: nothing else is ordered by it.
    sections: AtomicU32,
    /// The size of all versions but the first.
    rewritten_bytes: AtomicU64,
}

pub(super) struct Region {
    pub range: CodeRange,
    pub phys: PhysAddr,
    /// What the recording last heard of it.
    bytes: Mutex<Arc<[u8]>>,
}

impl Code {
    /// Takes the code from the guest's image, and puts it in the recording.
    pub(super) fn new(target: Target, ranges: Vec<CodeRange>) -> Self {
        let program = &target.program.clone();
        let bytes = |addrs: Range<VirtAddr>| program.code(addrs.start).iter().take((addrs.end - addrs.start) as usize);
        let region = |range: CodeRange| Region {
            phys: program.physical(range.addrs.start).unwrap_or(PhysAddr(range.addrs.start.0)),
            bytes: Mutex::new(bytes(range.addrs.clone()).copied().collect()),
            range,
        };
        let regions = ranges.into_iter().map(region).collect();
        let code = Self { target, regions, sections: 0.into(), rewritten_bytes: 0.into() };
        let share_a_section = |before: &Region, after: &Region| {
            let (end, start) = (before.range.addrs.end, after.range.addrs.start);
            let starts_function = |addr| program.containing(VirtAddr(addr)).is_some_and(|symbol| symbol.addr.0 == addr);
            let is_same_segment =
                program.code(before.range.addrs.start).len() as u64 > start - before.range.addrs.start;
            start - end <= MAX_PADDING && is_same_segment && !(end.0..start.0).any(starts_function)
        };
        for group in code.regions.chunk_by(share_a_section) {
            let addrs = group[0].range.addrs.start..group[group.len() - 1].range.addrs.end;
            code.publish(addrs.start, bytes(addrs).copied().collect(), 0);
        }
        code
    }

    fn last_section(&self) -> u32 {
        self.regions.len() as u32 + MAX_VERSIONS
    }

    fn publish(&self, start: VirtAddr, bytes: Vec<u8>, time_ns: u64) {
        let (code, size) = (CodeId(self.sections.fetch_add(1, Relaxed)), bytes.len() as u64);
        let limit = self.last_section();
        let Target { program, recorder, warnings, .. } = &self.target;
        if code.0 < limit {
            describe(program, start, bytes).facts(code).for_each(|fact| recorder.add_fact(fact));
        } else if code.0 > limit {
            return self.sections.store(limit + 1, Relaxed);
        } else {
            warnings.once("the guest rewrote traced code too often, so the rest of its flow has no code", start);
        }
        // The last record maps no code at all, since what the recording has may be wrong from then on.
        let (start, size) = if code.0 == limit { (VirtAddr(0), u64::MAX) } else { (start, size) };
        let event = SidebandEvent::Map { space: Space::Shared, start, size, code, offset: 0 };
        recorder.add_fact(Fact::Sideband(SidebandRecord { time_ns, event }));
    }

    /// The index of the region in which `cpu` stands. Other code at the same address is in none.
    pub(super) fn locate(&self, cpu: &Cpu) -> Option<usize> {
        let index = self.region_at(cpu.pc())?;
        let phys = paging::translate(cpu, &View(&self.target.patches), cpu.pc())?;
        (phys == self.regions[index].physical(cpu.pc())).then_some(index)
    }

    pub(super) fn region_at(&self, addr: VirtAddr) -> Option<usize> {
        let index = self.regions.partition_point(|region| region.range.addrs.end <= addr);
        self.regions.get(index)?.range.addrs.contains(&addr).then_some(index)
    }

    /// Whether all of it is as the image has it, and cannot change without an exit.
    pub(super) fn is_as_in_image(&self) -> bool {
        let Target { program, patches, .. } = &self.target;
        let is_same = |it: &Region| it.read(patches, it.range.addrs.clone()) == program.bytes_in(&it.range.addrs);
        patches.unprotected_pages().is_empty() && self.regions.iter().all(is_same)
    }

    /// Tells the recording that `region` has been as it is now since `time_ns`.
    pub(super) fn update(&self, region: &Region, time_ns: u64) {
        let bytes = region.read(&self.target.patches, region.range.addrs.clone());
        *lock(&region.bytes) = bytes.as_slice().into();
        if self.rewritten_bytes.fetch_add(bytes.len() as u64, Relaxed) > MAX_REWRITTEN_BYTES {
            self.sections.fetch_max(self.last_section(), Relaxed);
        }
        self.publish(region.range.addrs.start, bytes, time_ns);
    }
}

impl Region {
    pub fn physical(&self, addr: VirtAddr) -> PhysAddr {
        self.phys + (addr - self.range.addrs.start)
    }

    pub fn bytes(&self) -> Arc<[u8]> {
        lock(&self.bytes).clone()
    }

    /// Whether the guest has rewritten any of `addrs`, as far as that lies in the region.
    pub fn has_changed(&self, patches: &Patches, addrs: Range<VirtAddr>) -> bool {
        let (known, addrs) = (self.bytes(), addrs.start..addrs.end.min(self.range.addrs.end));
        let offset = (addrs.start - self.range.addrs.start) as usize;
        !patches.is_freed(self.phys) && !known[offset.min(known.len())..].starts_with(&self.read(patches, addrs))
    }

    fn read(&self, patches: &Patches, addrs: Range<VirtAddr>) -> Vec<u8> {
        let (mut bytes, mut addr) = (vec![0; (addrs.end - addrs.start) as usize], self.physical(addrs.start));
        let mut rest = &mut bytes[..];
        while !rest.is_empty() {
            let length = rest.len().min((PAGE_SIZE - addr.page_offset()) as usize);
            let (part, later) = rest.split_at_mut(length);
            View(patches).read(addr, part);
            (addr, rest) = (addr + length as u64, later);
        }
        bytes
    }
}
