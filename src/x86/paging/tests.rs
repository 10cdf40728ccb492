//! Tables laid out by hand from the Intel SDM, volume 3, chapter 4.

use std::cell::RefCell;

use super::entry::*;
use super::*;
use crate::x86::Segment;

/// RAM that starts at `base`.
pub(crate) struct Ram {
    pub base: u64,
    pub bytes: RefCell<Vec<u8>>,
}

impl Ram {
    /// 64 KiB at address 0, with `words` of `size` bytes at their addresses and zeros elsewhere.
    pub fn with(size: usize, words: &[(u64, u64)]) -> Self {
        let ram = Self { base: 0, bytes: vec![0; 0x10000].into() };
        for (addr, bits) in words {
            assert!(ram.write(PhysAddr(*addr), &bits.to_le_bytes()[..size]));
        }
        ram
    }

    fn access(&self, addr: PhysAddr, length: usize, access: impl FnOnce(&mut [u8])) -> bool {
        let mut bytes = self.bytes.borrow_mut();
        let rest = bytes.get_mut(addr.0.wrapping_sub(self.base) as usize..);
        rest.and_then(|rest| rest.get_mut(..length)).map(access).is_some()
    }
}

impl Memory for Ram {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        self.access(addr, bytes.len(), |found| bytes.copy_from_slice(found))
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        self.access(addr, bytes.len(), |found| found.copy_from_slice(bytes))
    }
}

/// In 64-bit mode with paging off, so that addresses are physical.
pub(crate) fn long_mode(ring: u16) -> Cpu {
    let segments = [Segment { selector: 8, attributes: 0xa09b | ring << 5, ..Segment::default() }; 6];
    Cpu { cr0: cr0::PE, efer: efer::LMA, rflags: flags::FIXED, segments, ..Cpu::default() }
}

const OPEN: u64 = PRESENT | WRITABLE | USER | ACCESSED;

/// Tables whose `entries` of `size` bytes all allow every access.
fn tables(size: usize, entries: &[(u64, u64)]) -> Ram {
    Ram::with(size, &Vec::from_iter(entries.iter().map(|(addr, bits)| (*addr, bits | OPEN))))
}

fn cpu(cr4: u64, efer: u64) -> Cpu {
    Cpu { cr0: cr0::PE | cr0::PG | cr0::WP, cr3: 0x1000, cr4, efer, ..Cpu::default() }
}

fn phys(cpu: &Cpu, ram: &Ram, addr: u64) -> Result<u64, FaultKind> {
    walk(cpu, ram, VirtAddr(addr)).map(|mapping| mapping.phys.0).map_err(|fault| fault.kind)
}

#[test]
fn four_levels_with_every_page_size() {
    let upper = [(0x1000, 0x2000), (0x1ff8, 0x2000), (0x2000, 0x3000), (0x2008, 0x1_8000_1000 | LARGE)];
    let lower = [(0x3000, 0x4000), (0x3008, 0x60_0000 | LARGE), (0x4028, 0x9000)];
    let ram = tables(8, &[&upper[..], &lower].concat());
    let cpu = cpu(cr4::PAE, efer::LMA);
    assert_eq!(phys(&cpu, &ram, 0x5123), Ok(0x9123));
    assert_eq!(phys(&cpu, &ram, 0x3f_f123), Ok(0x7f_f123));
    assert_eq!(phys(&cpu, &ram, 0x7654_2210), Ok(0x1_b654_2210));
    assert_eq!(phys(&cpu, &ram, 0xffff_ff80_0000_5000), Ok(0x9000));
    assert_eq!(phys(&cpu, &ram, 0x6000), Err(FaultKind::NotMapped));
    assert_eq!(phys(&cpu, &ram, 1 << 47), Err(FaultKind::NonCanonical));
}

#[test]
fn five_levels() {
    let ram = tables(8, &[(0x1018, 0x2000), (0x2800, 0x3000), (0x3000, 0x4000), (0x4000, 0x5000), (0x5008, 0x9000)]);
    let cpu = cpu(cr4::PAE | cr4::LA57, efer::LMA);
    assert_eq!(phys(&cpu, &ram, 0x0003_8000_0000_1234), Ok(0x9234));
    assert_eq!(phys(&cpu, &ram, 1 << 56), Err(FaultKind::NonCanonical));
}

#[test]
fn pae() {
    let ram = tables(8, &[(0x2000, 0x3000), (0x2008, 0x2_0020_0000 | LARGE), (0x3010, 0x9000)]);
    ram.write(PhysAddr(0x1038), &(0x2000 | PRESENT).to_le_bytes());
    let cpu = Cpu { cr3: 0x1020, ..cpu(cr4::PAE, 0) };
    assert_eq!(phys(&cpu, &ram, 0xc000_2abc), Ok(0x9abc));
    assert_eq!(phys(&cpu, &ram, 0xc021_2345), Ok(0x2_0021_2345));
    assert_eq!(phys(&cpu, &ram, 0x1_c000_2abc), Err(FaultKind::NotMapped));
}

#[test]
fn two_levels_with_and_without_large_pages() {
    let ram = tables(4, &[(0x1c00, 0x2000), (0x2ffc, 0x9000), (0x1004, 0x80_2000 | LARGE)]);
    assert_eq!(phys(&cpu(0, 0), &ram, 0xc03f_f004), Ok(0x9004));
    assert_eq!(phys(&cpu(cr4::PSE, 0), &ram, 0x7f_fffe), Ok(0x1_00bf_fffe));
    assert_eq!(phys(&cpu(0, 0), &ram, 0x7f_fffe), Err(FaultKind::NotMapped));
}

#[test]
fn a_read_follows_each_page_and_names_the_first_bad_address() {
    let ram = tables(4, &[(0x1000, 0x2000), (0x2000, 0x9000), (0x2004, 0x7000)]);
    ram.write(PhysAddr(0x9ffc), &[0x11, 0x22, 0x33, 0x44]);
    ram.write(PhysAddr(0x7000), &[0x55, 0x66, 0x77, 0x88]);
    assert_eq!(read_int(&cpu(0, 0), &ram, VirtAddr(0xffe), 4), Some(0x6655_4433));
    assert_eq!(read(&cpu(0, 0), &ram, VirtAddr(0x1ffe), &mut [0; 4]), Err(FaultKind::NotMapped.at(0x2000)));
}

#[test]
fn an_access_that_would_fault_or_mark_an_entry_is_not_allowed_as_is() {
    let allows = |leaf: u64, cr4: u64, ring: u16, write: bool| {
        let ram = Ram::with(4, &[(0x1000, 0x2000 | OPEN), (0x2000, 0x9000 | PRESENT | leaf)]);
        let mut cpu = cpu(cr4, 0);
        cpu.segments[2].attributes = ring << 5;
        walk(&cpu, &ram, VirtAddr(0)).unwrap().allows_as_is(&cpu, write)
    };
    assert!(allows(OPEN | DIRTY, 0, 3, true));
    assert!(!allows(OPEN, 0, 3, true), "clean");
    assert!(!allows(USER, 0, 3, false), "not accessed");
    assert!(!allows(ACCESSED | DIRTY, 0, 0, true), "read-only");
    assert!(!allows(ACCESSED, 0, 3, false), "supervisor");
    assert!(!allows(OPEN, cr4::SMAP, 0, false), "SMAP");
}

#[test]
fn each_page_is_listed_once_and_tables_that_lead_to_themselves_come_to_an_end() {
    let listed = |cpu: &Cpu, ram: &Ram| {
        let mut pages = Vec::new();
        each_page(cpu, ram, &mut |addr, phys, size| pages.push((addr.0, phys.0, size)));
        pages
    };
    let upper = [(0x1ff8, 0x2000), (0x2ff0, 0x4000_0000 | LARGE), (0x2ff8, 0x3000), (0x3000, 0x4000), (0x4008, 0x9000)];
    let expected = [(0xffff_ffff_8000_0000, 0x4000_0000, 1 << 30), (0xffff_ffff_c000_1000, 0x9000, 4096)];
    assert_eq!(listed(&cpu(cr4::PAE, efer::LMA), &tables(8, &upper)), expected);
    let legacy = tables(4, &[(0x1000, 0x2000), (0x2004, 0x7000), (0x1c00, 0x40_0000 | LARGE)]);
    assert_eq!(listed(&cpu(cr4::PSE, 0), &legacy), [(0x1000, 0x7000, 4096), (0xc000_0000, 0x40_0000, 4 << 20)]);
    let wide = tables(8, &[(0x1018, 0x2000), (0x2008, 0x60_0000 | LARGE)]);
    assert_eq!(listed(&cpu(cr4::PAE, 0), &wide), [(0xc020_0000, 0x60_0000, 2 << 20)]);

    let circular = Vec::from_iter((0..512).map(|index| (0x1000 + 8 * index, 0x1000)));
    assert!((512..10_000).contains(&listed(&cpu(cr4::PAE, efer::LMA), &tables(8, &circular)).len()));
}
