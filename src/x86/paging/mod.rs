//! Page walks in every paging mode. A walk never changes the guest's tables.

use std::collections::BTreeMap;

use super::{Cpu, cr0, cr4, efer, flags};
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::value::{Fault, FaultKind};

/// Bits of a page-table entry.
pub(crate) mod entry {
    pub const PRESENT: u64 = 1;
    pub const WRITABLE: u64 = 1 << 1;
    pub const USER: u64 = 1 << 2;
    pub const ACCESSED: u64 = 1 << 5;
    pub const DIRTY: u64 = 1 << 6;
    pub const LARGE: u64 = 1 << 7;
    pub const NO_EXECUTE: u64 = 1 << 63;
    pub const FRAME: u64 = 0x000f_ffff_ffff_f000;
}

/// Guest RAM. An access stays within one page, and is atomic if it is naturally aligned.
pub(crate) trait Memory {
    /// False if `addr` is not RAM.
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool;
    /// False if nothing was written.
    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool;
}

/// Where a virtual address leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub phys: PhysAddr,
    /// The [`entry`] bits that every level has, and the last level's dirty bit.
    rights: u64,
    executable: bool,
    has_reserved_bits: bool,
}

impl Mapping {
    fn has(&self, bits: u64) -> bool {
        self.rights & bits == bits
    }

    /// Whether the tables allow this data access from `ring`, whatever the protection keys say.
    pub fn allows(&self, cpu: &Cpu, ring: u8, write: bool) -> bool {
        let in_user_mode = ring == 3;
        let reachable = match self.has(entry::USER) {
            true => in_user_mode || cpu.cr4 & cr4::SMAP == 0 || cpu.flag(flags::AC),
            false => !in_user_mode,
        };
        let writable = self.has(entry::WRITABLE) || !in_user_mode && cpu.cr0 & cr0::WP == 0;
        cpu.cr0 & cr0::PG == 0 || reachable && (!write || writable) && !self.has_reserved_bits
    }

    /// Whether they allow code to be fetched from `ring`.
    pub fn allows_fetch(&self, cpu: &Cpu, ring: u8) -> bool {
        let reachable = if self.has(entry::USER) { ring == 3 || cpu.cr4 & cr4::SMEP == 0 } else { ring != 3 };
        cpu.cr0 & cr0::PG == 0 || reachable && self.executable && !self.has_reserved_bits
    }

    /// Whether the CPU would make this data access without a fault and without marking a table entry.
    pub fn allows_as_is(&self, cpu: &Cpu, write: bool) -> bool {
        // Protection keys live in registers that an exit does not bring along.
        let has_key = cpu.cr4 & if self.has(entry::USER) { cr4::PKE } else { cr4::PKS } != 0;
        let marked = self.has(entry::ACCESSED) && (!write || self.has(entry::DIRTY));
        cpu.cr0 & cr0::PG == 0 || self.allows(cpu, cpu.ring(), write) && marked && !has_key
    }

    /// Whether the CPU would fetch code here with no more faults or marks than from `like`.
    pub fn fetches_like(&self, like: &Self) -> bool {
        let same_side = self.has(entry::USER) == like.has(entry::USER);
        self.executable && same_side && self.has(entry::ACCESSED) && !self.has_reserved_bits
    }
}

pub(crate) fn is_canonical(cpu: &Cpu, addr: VirtAddr) -> bool {
    let unused = if cpu.cr4 & cr4::LA57 != 0 { 7 } else { 16 };
    ((addr.0 << unused) as i64 >> unused) as u64 == addr.0
}

/// Translates `addr` through the tables that `cpu` uses.
pub(crate) fn walk(cpu: &Cpu, memory: &impl Memory, addr: VirtAddr) -> Result<Mapping, Fault> {
    let not_mapped = FaultKind::NotMapped.at(addr.0);
    let mut mapping = Mapping { phys: PhysAddr(addr.0), rights: !0, executable: true, has_reserved_bits: false };
    if cpu.is_long_mode() && !is_canonical(cpu, addr) {
        return Err(FaultKind::NonCanonical.at(addr.0));
    } else if cpu.cr0 & cr0::PG == 0 {
        return Ok(mapping);
    } else if !cpu.is_long_mode() && addr.0 >> 32 != 0 {
        return Err(not_mapped);
    }
    let is_wide = cpu.cr4 & cr4::PAE != 0;
    let (mut table, levels, _) = shape(cpu);
    let (entry_size, index_bits) = if is_wide { (8, 9) } else { (4, 10) };
    for level in (0..levels).rev() {
        let shift = 12 + level * index_bits;
        let index = addr.0 >> shift & ((1 << index_bits) - 1);
        let mut bytes = [0; 8];
        let is_ram = memory.read(table + index * entry_size, &mut bytes[..entry_size as usize]);
        let bits = u64::from_le_bytes(bytes);
        if !is_ram || bits & entry::PRESENT == 0 {
            return Err(not_mapped);
        }
        table = PhysAddr(bits & entry::FRAME);
        // The top entries of PAE paging carry no rights.
        if levels == 3 && level == 2 {
            continue;
        }
        mapping.rights &= bits | entry::DIRTY;
        // Long mode leaves these bits to the guest.
        mapping.has_reserved_bits |= levels == 3 && bits >> 52 & 0x7ff != 0;
        if bits & entry::NO_EXECUTE != 0 {
            mapping.executable = false;
            mapping.has_reserved_bits |= cpu.efer & efer::NXE == 0;
        }
        let is_large = level > 0 && bits & entry::LARGE != 0 && (is_wide || cpu.cr4 & cr4::PSE != 0);
        if is_large && level > 2 {
            return Err(not_mapped);
        } else if is_large || level == 0 {
            let offset_mask = (1 << shift) - 1;
            // In a large page's entry, bit 12 selects the memory type; 32-bit paging keeps high address bits above it.
            let spare = (table.0 & offset_mask) >> 13;
            let high_bits = if is_wide { 0 } else { (spare & 0xff) << 32 };
            mapping.has_reserved_bits |= if is_wide { spare != 0 } else { spare > 0xff };
            mapping.rights &= bits | !entry::DIRTY;
            mapping.phys = PhysAddr(table.0 & !offset_mask | high_bits | addr.0 & offset_mask);
            break;
        }
    }
    Ok(mapping)
}

/// The physical address behind `addr`.
pub(crate) fn translate(cpu: &Cpu, memory: &impl Memory, addr: VirtAddr) -> Option<PhysAddr> {
    walk(cpu, memory, addr).ok().map(|mapping| mapping.phys)
}

/// The physical pages behind those of `addrs` that are mapped.
pub(crate) fn pages(cpu: &Cpu, memory: &impl Memory, addrs: impl IntoIterator<Item = VirtAddr>) -> Vec<PhysAddr> {
    let mut pages = Vec::from_iter(addrs.into_iter().filter_map(|addr| Some(translate(cpu, memory, addr)?.page())));
    pages.dedup();
    pages
}

/// The pages that hold the tables of `cpu`, or the first few thousand.
pub(crate) fn tables(cpu: &Cpu, memory: &impl Memory) -> Vec<PhysAddr> {
    const MAX_TABLES: usize = 4096;
    if cpu.cr0 & cr0::PG == 0 {
        return Vec::new();
    }
    let (root, levels, entry_size) = shape(cpu);
    let (mut all, mut done) = (vec![root], 0);
    for level in (1..levels).rev() {
        let size = if (levels, level) == (3, 2) { 32 } else { PAGE_SIZE as usize };
        for index in std::mem::replace(&mut done, all.len())..done {
            let mut bytes = [0; PAGE_SIZE as usize];
            memory.read(all[index], &mut bytes[..size]);
            let entries = bytes.chunks(entry_size).map(crate::bytes::little_endian);
            let below = entries.filter(|bits| bits & (entry::PRESENT | entry::LARGE) == entry::PRESENT);
            all.extend(below.map(|bits| PhysAddr(bits & entry::FRAME)).take(MAX_TABLES - all.len()));
        }
    }
    all.into_iter().map(PhysAddr::page).collect()
}

/// Calls `visit` with each page that the tables of `cpu` map, small or large, and its size. They come in order.
///
/// Tables may lead to each other, so each is followed only a few times, and only so many in all.
pub(crate) fn each_page(cpu: &Cpu, memory: &impl Memory, visit: &mut impl FnMut(VirtAddr, PhysAddr, u64)) {
    const MAX_VISITS: u32 = 8;
    const MAX_TABLES: usize = 1 << 14;
    let (root, levels, entry_size) = shape(cpu);
    let (index_bits, mut visits) = (if entry_size == 8 { 9 } else { 10 }, BTreeMap::<_, u32>::new());
    let (mut due, mut tables) = (vec![(0_u64, levels, 0, true)], 0);
    while let Some((start, level, bits, is_table)) = due.pop() {
        let unused = if cpu.is_long_mode() { 52 - 9 * levels } else { 0 };
        let addr = VirtAddr(((start << unused) as i64 >> unused) as u64);
        if !is_table {
            translate(cpu, memory, addr)
                .into_iter()
                .for_each(|phys| visit(addr, phys, PAGE_SIZE << (level * index_bits)));
            continue;
        }
        let table = if level == levels { root } else { PhysAddr(bits & entry::FRAME) };
        let (count, mut bytes) = (visits.entry(table).or_default(), [0; PAGE_SIZE as usize]);
        let bytes = &mut bytes[..if (levels, level) == (3, 3) { 32 } else { PAGE_SIZE as usize }];
        if *count < MAX_VISITS && tables < MAX_TABLES && memory.read(table, bytes) {
            (*count, tables) = (*count + 1, tables + 1);
            let entries = bytes.chunks(entry_size).map(crate::bytes::little_endian).enumerate().rev();
            due.extend(entries.filter(|(_, bits)| bits & entry::PRESENT != 0).map(|(index, bits)| {
                let is_large = bits & entry::LARGE != 0 && (entry_size == 8 || cpu.cr4 & cr4::PSE != 0);
                (start | (index as u64) << (12 + (level - 1) * index_bits), level - 1, bits, level > 1 && !is_large)
            }));
        }
    }
}

/// The top table of `cpu`, how many levels there are, and the size of their entries.
fn shape(cpu: &Cpu) -> (PhysAddr, u64, usize) {
    let root = cpu.page_table_root();
    match (cpu.is_long_mode(), cpu.cr4 & cr4::PAE != 0) {
        (true, _) => (root.page(), if cpu.cr4 & cr4::LA57 != 0 { 5 } else { 4 }, 8),
        (false, true) => (PhysAddr(root.0 & !31), 3, 8),
        (false, false) => (root.page(), 2, 4),
    }
}

/// The `size` bytes from `start`, cut where pages end: each piece's address and size.
pub(crate) fn pieces(start: VirtAddr, size: u64) -> impl Iterator<Item = (VirtAddr, u64)> {
    let piece = move |addr: VirtAddr| {
        let left = size - (addr - start);
        (left > 0).then(|| (addr, left.min(PAGE_SIZE - addr.page_offset())))
    };
    std::iter::successors(piece(start), move |(addr, size)| piece(*addr + *size))
}

/// Fills `bytes` a page at a time, from wherever `locate` says each address is.
fn read_pages(
    memory: &impl Memory,
    start: u64,
    bytes: &mut [u8],
    locate: impl Fn(u64) -> Result<PhysAddr, Fault>,
) -> Result<(), Fault> {
    let (mut addr, mut rest) = (start, bytes);
    while !rest.is_empty() {
        let (piece, after) = rest.split_at_mut(rest.len().min((PAGE_SIZE - addr % PAGE_SIZE) as usize));
        if !memory.read(locate(addr)?, piece) {
            return Err(FaultKind::NotRam.at(addr));
        }
        (addr, rest) = (addr.wrapping_add(piece.len() as u64), after);
    }
    Ok(())
}

/// Reads virtual memory whatever its permissions, as a debugger does.
pub(crate) fn read(cpu: &Cpu, memory: &impl Memory, addr: VirtAddr, bytes: &mut [u8]) -> Result<(), Fault> {
    read_pages(memory, addr.0, bytes, |addr| Ok(walk(cpu, memory, VirtAddr(addr))?.phys))
}

pub(crate) fn read_physical(memory: &impl Memory, addr: PhysAddr, bytes: &mut [u8]) -> Result<(), Fault> {
    read_pages(memory, addr.0, bytes, |addr| Ok(PhysAddr(addr)))
}

/// Reads up to the first fault, and returns how many bytes that was.
pub(crate) fn read_some(cpu: &Cpu, memory: &impl Memory, addr: VirtAddr, bytes: &mut [u8]) -> usize {
    match read(cpu, memory, addr, bytes) {
        Ok(()) => bytes.len(),
        Err(fault) => fault.addr.map_or(0, |end| (VirtAddr(end) - addr) as usize),
    }
}

/// An unsigned integer of `size` bytes, at most 8.
pub(crate) fn read_int(cpu: &Cpu, memory: &impl Memory, addr: VirtAddr, size: usize) -> Option<u64> {
    let mut bytes = [0; 8];
    read(cpu, memory, addr, bytes.get_mut(..size)?).ok()?;
    Some(u64::from_le_bytes(bytes))
}

#[cfg(test)]
pub(crate) mod tests;
