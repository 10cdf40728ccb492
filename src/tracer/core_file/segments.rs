//! Which virtual addresses a core has, and where in its copy of RAM each leads.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::addr::{PhysAddr, VirtAddr};
use crate::probe::debug::DebugMemory;
use crate::x86::{Cpu, cr0, paging};

/// ELF counts them in 16 bits.
const MAX_SEGMENTS: usize = 65_000;

pub(super) struct Segment {
    pub phys: PhysAddr,
    pub size: u64,
    /// Within the copy of RAM.
    pub offset: u64,
}

pub(super) struct Segments {
    /// Each stretch of RAM, with its offset in the copy.
    ram: Vec<(Range<PhysAddr>, u64)>,
    by_start: BTreeMap<VirtAddr, Segment>,
}

impl Segments {
    fn new(ram: Vec<Range<PhysAddr>>) -> Self {
        let place = |next: &mut u64, range: Range<PhysAddr>| {
            Some((range.clone(), std::mem::replace(next, *next + (range.end - range.start))))
        };
        Self { ram: ram.into_iter().scan(0, place).collect(), by_start: BTreeMap::new() }
    }

    /// What `cpus` map, and what is loaded but not mapped yet. Where they differ, the first counts.
    pub fn of<'a>(memory: &DebugMemory, cpus: impl Iterator<Item = &'a Cpu>) -> Self {
        let (mut segments, mut roots) = (Self::new(memory.layout.known_to_guest()), BTreeSet::new());
        let paged =
            cpus.filter(|cpu| cpu.cr0 & cr0::PG != 0).flat_map(|cpu| [Some(cpu.clone()), memory.in_kernel(cpu)]);
        for cpu in paged.flatten().filter(|cpu| roots.insert(cpu.page_table_root().page())) {
            paging::each_page(&cpu, &memory.physical(), &mut |start, phys, size| segments.add(start, phys, size));
        }
        for program in memory.programs() {
            program.image.segments.iter().for_each(|it| segments.add(it.virt, it.phys, it.size));
        }
        if roots.is_empty() {
            segments.add(VirtAddr(0), PhysAddr(0), 1 << 32);
        }
        segments
    }

    /// Maps those of the `size` bytes at `start` that lead to RAM, and that have no segment yet.
    fn add(&mut self, start: VirtAddr, phys: PhysAddr, size: u64) {
        let end = PhysAddr(phys.0.saturating_add(size.min(u64::MAX - start.0)));
        for index in 0..self.ram.len() {
            let (ram, offset) = self.ram[index].clone();
            let (mut next, end) = (phys.max(ram.start), end.min(ram.end));
            while next < end {
                let (addr, left) = (start + (next - phys), end - next);
                let around = self.by_start.range(..=addr).next_back().filter(|(start, it)| addr - **start < it.size);
                let taken = around.map(|(start, it)| it.size - (addr - *start));
                let free = self.by_start.range(addr..).next().map_or(left, |(later, _)| *later - addr);
                let size = taken.unwrap_or(free).min(left);
                if taken.is_none() {
                    self.insert(addr, Segment { phys: next, size, offset: offset + (next - ram.start) });
                }
                next = next + size;
            }
        }
    }

    fn insert(&mut self, addr: VirtAddr, new: Segment) {
        let has_room = self.by_start.len() < MAX_SEGMENTS;
        match self.by_start.range_mut(..addr).next_back() {
            Some((start, it))
                if (*start + it.size, it.phys + it.size, it.offset + it.size) == (addr, new.phys, new.offset) =>
            {
                it.size += new.size
            }
            _ if has_room => _ = self.by_start.insert(addr, new),
            _ => {}
        }
    }

    /// Drops what lies past `limit`, in memory or in the file.
    pub fn keep_within(&mut self, limit: u64) {
        const MAX_HEAD: u64 = 8 << 20;
        self.by_start.retain(|start, it| {
            it.size = it.size.min((limit + 1).saturating_sub(start.0.max(it.phys.0).max(it.offset + MAX_HEAD)));
            it.size > 0
        });
    }

    pub fn all(&self) -> impl Iterator<Item = (&VirtAddr, &Segment)> {
        self.by_start.iter()
    }

    pub fn ram(&self) -> &[(Range<PhysAddr>, u64)] {
        &self.ram
    }

    /// That of the copy of RAM.
    pub fn size(&self) -> u64 {
        self.ram.iter().map(|(range, _)| range.end - range.start).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_address_leads_where_the_first_mapping_of_it_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut segments = Segments::new(vec![PhysAddr(0)..PhysAddr(40), PhysAddr(60)..PhysAddr(90)]);
            let mut expected = BTreeMap::new();
            for _ in 0..10 {
                let [start, phys, size] = [100, 100, 50].map(|limit| random.u64(..limit));
                segments.add(VirtAddr(start), PhysAddr(phys), size);
                for (addr, phys) in (start..start + size).zip(phys..).filter(|(_, it)| matches!(it, 0..40 | 60..90)) {
                    expected.entry(addr).or_insert((phys, if phys < 40 { phys } else { phys - 20 }));
                }
            }
            let bytes = |(start, it): (&VirtAddr, &Segment)| {
                Vec::from_iter((0..it.size).map(|index| (start.0 + index, (it.phys.0 + index, it.offset + index))))
            };
            assert_eq!(Vec::from_iter(segments.all().flat_map(bytes)), Vec::from_iter(expected));
        }
    }
}
