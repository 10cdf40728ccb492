//! The disk on PCI, by both interfaces of section 4.1 of the virtio specification.

use super::*;
use crate::bytes::pack;
use crate::config::DiskBus;

/// The legacy layout of a queue of 128, which serves the modern interface too.
const DESCRIPTORS: u64 = 0x8000;
const AVAILABLE: u64 = 0x8800;
const USED: u64 = 0x9000;
const HEADER: u64 = 0xa000;
const STATUS: u64 = 0xa010;
const BUFFER: u64 = 0xb000;

pub(super) struct Driver {
    notify: Address,
    interrupts: Address,
    capacity: Address,
}

impl Driver {
    pub fn legacy(pc: &Pc, slot: u64) -> Self {
        let ports = pc.bar((slot, 0), 0) as u16 & !63;
        pc.put(AVAILABLE, &[0; 4]);
        for (offset, size, value) in [(0x12, 1, 0), (0x12, 1, 3), (0xe, 2, 0), (8, 4, DESCRIPTORS >> 12), (0x12, 1, 7)]
        {
            pc.output(ports + offset, size, value);
        }
        let [notify, interrupts, capacity] = [0x10, 0x13, 0x14].map(|offset| Address::Port(ports + offset));
        Self { notify, interrupts, capacity }
    }

    fn modern(pc: &Pc, slot: u64) -> Self {
        let config = |register, size| pc.config((slot, 0), register, size);
        let chain = std::iter::successors(Some(config(0x34, 1)), |at| Some(config(at + 1, 1)).filter(|it| *it != 0));
        let capabilities = Vec::from_iter(chain.filter(|at| config(6, 1) & 0x10 != 0 && config(*at, 1) == 9));
        let structure = |kind: u64, offset: u64| {
            let at = capabilities.iter().find(|at| config(*at + 3, 1) == kind).unwrap();
            Address::Memory(PhysAddr(pc.bar((slot, 0), config(at + 4, 1)) + config(at + 8, 4) + offset))
        };
        pc.write(structure(1, 0), 4, 1);
        assert_eq!([(4, 4), (0x12, 2), (0x1e, 2)].map(|(at, size)| pc.read(structure(1, at), size)), [1, 1, 0]);
        let queue = [(0x18, 2, 4), (0x20, 8, DESCRIPTORS), (0x28, 4, AVAILABLE), (0x30, 4, USED), (0x1c, 2, 1)];
        for (offset, size, value) in [&[(0x14, 1, 11)], &queue[..], &[(0x14, 1, 15)]].concat() {
            pc.write(structure(1, offset), size, value);
        }
        Self { notify: structure(2, 0), interrupts: structure(3, 0), capacity: structure(4, 0) }
    }

    /// Gives the status.
    pub fn request(&self, pc: &Pc, kind: u64, sector: u64, length: u64) -> u8 {
        let parts = [(HEADER, 16, 1), (BUFFER, length, if kind == 0 { 3 } else { 1 }), (STATUS, 1, 2)];
        for ((addr, length, flags), index) in parts.into_iter().zip(0..) {
            pc.put(DESCRIPTORS + 16 * index, &pack(&[(addr, 8), (length, 4), (flags, 2), (index + 1, 2)]));
        }
        pc.put(HEADER, &pack(&[(kind, 8), (sector, 8), (0xff, 1)]));
        pc.put(AVAILABLE + 2, &pack(&[(little_endian(&pc.get(AVAILABLE + 2, 2)) + 1, 2)]));
        pc.write(self.notify, 2, 0);
        pc.get(STATUS, 1)[0]
    }
}

fn machine(shop: &Workshop, disk_writable: bool) -> Pc {
    let (disk, more_disks) = (Some(medium(shop, 1, 8192)), vec![medium(shop, 2, 1000)]);
    Pc::new(&Guest { disk, more_disks, disk_writable, disk_bus: Some(DiskBus::Virtio), ..guest() })
}

#[test]
fn writes_are_read_back_and_reach_the_file_only_if_it_is_writable() {
    for (start, is_writable) in [(Driver::legacy as fn(&Pc, u64) -> Driver, false), (Driver::modern, true)] {
        let (shop, old) = (Workshop::new(), noise(1, 8192));
        let pc = machine(&shop, is_writable);
        assert_eq!([pc.config((3, 0), 0, 4), pc.config((3, 0), 0x2e, 2)], [0x1001_1af4, 2]);
        let (driver, changed) = (start(&pc, 3), [&old[..3584], &[7; 1024], &old[4608..]].concat());
        pc.put(BUFFER, &[7; 1024]);
        assert_eq!([driver.request(&pc, 1, 7, 1024), driver.request(&pc, 0, 0, 8192)], [0, 0]);
        assert_eq!((pc.read(driver.capacity, 4), pc.get(USED + 2, 2)), (16, vec![2, 0]));
        assert!(pc.get(BUFFER, 8192) == changed && shop.read("1") == if is_writable { changed } else { old });
    }
}

#[test]
fn a_last_sector_that_is_cut_short_is_filled_with_zeros() {
    for is_writable in [false, true] {
        let pc = machine(&Workshop::new(), is_writable);
        let driver = Driver::legacy(&pc, 4);
        assert_eq!([driver.request(&pc, 0, 2, 512), driver.request(&pc, 0, 0, 1024)], [1, 0]);
        assert_eq!(pc.get(BUFFER, 1024), [noise(2, 1000), vec![0; 24]].concat());
        pc.put(BUFFER, &[7; 512]);
        assert_eq!([driver.request(&pc, 1, 1, 512), driver.request(&pc, 0, 0, 1024)], [0, 0]);
        assert_eq!(pc.get(BUFFER + 512, 512), [7; 512]);
    }
}

#[test]
fn a_shared_line_stays_high_until_each_disk_is_acknowledged() {
    let pc = machine(&Workshop::new(), false);
    let lines = [3, 4].map(|slot| pc.config((slot, 0), 0x3c, 1));
    assert_eq!(lines, [11, 11], "as SeaBIOS routes these slots");
    let drivers = [3, 4].map(|slot| Some(Driver::legacy(&pc, slot)).filter(|it| it.request(&pc, 0, 0, 512) == 0));
    for driver in drivers.map(Option::unwrap) {
        assert_eq!(lock(&pc.wires).levels, 1 << 11);
        assert_eq!([pc.read(driver.interrupts, 1), pc.read(driver.interrupts, 1)], [1, 0]);
    }
    assert_eq!(lock(&pc.wires).levels, 0);
}
