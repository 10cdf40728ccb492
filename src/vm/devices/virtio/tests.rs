//! A driver written from the virtio specification, with no KVM.

use std::cell::RefCell;
use std::sync::mpsc::{Receiver, channel};

use fastrand::Rng;
use tempfile::NamedTempFile;

use super::{Block, Mmio};
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::vm::bus::{Device, Dma, Irq, Response};
use crate::vm::devices::storage::{Activity, Storage, Writes};
use crate::x86::Memory;

const SIZE: u64 = 8;
const DESCRIPTORS: u64 = 0x100;
const AVAILABLE: u64 = 0x200;
const USED: u64 = 0x300;
const HEADER: u64 = 0x400;
const STATUS: u64 = 0x500;
const RAM: usize = 0x4000;
const DISK: usize = 0x2000;

struct Ram(RefCell<Vec<u8>>);

impl Ram {
    fn with<T>(&self, addr: PhysAddr, length: usize, action: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        assert!(addr.page_offset() + length as u64 <= PAGE_SIZE, "an access leaves its page");
        Some(action(self.0.borrow_mut().get_mut(addr.0 as usize..)?.get_mut(..length)?))
    }
}

impl Memory for Ram {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        self.with(addr, bytes.len(), |found| bytes.copy_from_slice(found)).is_some()
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        self.with(addr, bytes.len(), |found| found.copy_from_slice(bytes)).is_some()
    }
}

struct Driver {
    disk: Mmio,
    file: NamedTempFile,
    ram: Ram,
    sent: u16,
    interrupts: Receiver<()>,
}

fn contents() -> Vec<u8> {
    let mut rng = Rng::with_seed(1);
    (0..DISK).map(|_| rng.u8(..)).collect()
}

impl Driver {
    fn new(is_writable: bool) -> Self {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, contents()).unwrap();
        let (line, interrupts) = channel();
        let irq = Irq(Box::new(move |is_raised| _ = is_raised.then(|| line.send(()))));
        let writes = if is_writable { Writes::Kept } else { Writes::Refused };
        let disk = Mmio::new(Block(Storage::open(file.path(), writes, Activity::default()).unwrap()), irq);
        let mut driver = Self { disk, file, ram: Ram(RefCell::new(vec![0; RAM])), sent: 0, interrupts };
        driver.start();
        driver
    }

    fn start(&mut self) {
        let setup =
            [(0x70, 0), (0x38, SIZE), (0x80, DESCRIPTORS), (0x90, AVAILABLE), (0xa0, USED), (0x44, 1), (0x70, 15)];
        for (register, value) in setup {
            assert!(matches!(self.disk.write(register, &(value as u32).to_le_bytes()), Response::Done));
        }
        self.sent = 0;
    }

    fn register(&self, offset: u64) -> u32 {
        let mut word = [0; 4];
        self.disk.read(offset, &mut word);
        u32::from_le_bytes(word)
    }

    fn put(&self, addr: u64, bytes: &[u8]) {
        self.ram.0.borrow_mut()[addr as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn get(&self, addr: u64, length: usize) -> Vec<u8> {
        self.ram.0.borrow()[addr as usize..][..length].into()
    }

    fn describe(&self, index: u64, (addr, length, flags): (u64, u32, u16), next: u16) {
        let fields = [&addr.to_le_bytes()[..], &length.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()];
        self.put(DESCRIPTORS + 16 * index, &fields.concat());
    }

    /// Lays out a request from descriptor 1 on.
    fn prepare(&mut self, kind: u64, sector: u64, data: &[(u64, u32)]) {
        self.put(HEADER, [kind, sector].map(u64::to_le_bytes).as_flattened());
        self.put(STATUS, &[0xff]);
        let data = data.iter().map(|(addr, length)| (*addr, *length, if kind == 1 { 1 } else { 3 }));
        for (index, descriptor) in (1..).zip([(HEADER, 16, 1)].into_iter().chain(data).chain([(STATUS, 1, 2)])) {
            self.describe(index, descriptor, index as u16 + 1);
        }
        self.put(AVAILABLE + 4 + 2 * (u64::from(self.sent) % SIZE), &[1, 0]);
        self.sent = self.sent.wrapping_add(1);
        self.put(AVAILABLE + 2, &self.sent.to_le_bytes());
    }

    fn notify(&self) -> bool {
        assert!(matches!(self.disk.write(0x50, &[0; 4]), Response::StartDma));
        self.disk.transfer(&Dma { memory: &self.ram, store: &|addr, bytes| self.ram.write(addr, bytes) }).unwrap();
        self.interrupts.try_recv().is_ok()
    }

    /// The status, and how many bytes the device says that it wrote.
    fn request(&mut self, kind: u64, sector: u64, data: &[(u64, u32)]) -> (u8, u32) {
        let slot = USED + 4 + 8 * (u64::from(self.sent) % SIZE);
        self.prepare(kind, sector, data);
        assert!(self.notify() && self.register(0x60) == 1);
        self.disk.write(0x64, &1u32.to_le_bytes());
        assert_eq!((self.get(USED + 2, 2), self.get(slot, 4)), (self.sent.to_le_bytes().into(), vec![1, 0, 0, 0]));
        (self.get(STATUS, 1)[0], u32::from_le_bytes(self.get(slot + 4, 4).try_into().unwrap()))
    }

    fn file(&self) -> Vec<u8> {
        std::fs::read(&self.file).unwrap()
    }
}

#[test]
fn reads_and_writes_are_scattered_across_pages() {
    let mut driver = Driver::new(true);
    assert_eq!([0, 4, 8, 0x100, 0x104].map(|offset| driver.register(offset)), [0x7472_6976, 2, 2, 16, 0]);
    assert_eq!(driver.request(0, 3, &[(0x2f00, 0x300), (0x1000, 0x100)]), (0, 0x401));
    assert_eq!([driver.get(0x2f00, 0x300), driver.get(0x1000, 0x100)].concat(), contents()[0x600..0xa00]);
    assert_eq!(driver.request(1, 15, &[(0x1000, 0x100), (0x2f80, 0x100)]), (0, 1));
    assert_eq!(driver.request(4, 0, &[]), (0, 1));
    let old = contents();
    assert_eq!(driver.file(), [&old[..0x1e00], &old[0x900..0xa00], &old[0x680..0x780]].concat());
    assert!(!driver.notify());
}

#[test]
fn a_disk_is_read_only_unless_asked_otherwise() {
    let mut driver = Driver::new(false);
    assert_eq!([&driver, &Driver::new(true)].map(|driver| driver.register(0x10) >> 5 & 1), [1, 0]);
    assert_eq!(driver.request(1, 0, &[(0x1000, 512)]), (1, 1));
    assert_eq!(driver.file(), contents());
}

#[test]
fn bad_requests_fail_alone() {
    let mut driver = Driver::new(true);
    for kind in [0, 1] {
        for (sector, data) in
            [(15, (0x1000, 1024)), (1 << 55, (0x1000, 512)), (0, (0, u32::MAX)), (0, (!0, 512)), (0, (0x3f00, 512))]
        {
            assert_eq!(driver.request(kind, sector, &[data]), (1, 1), "{kind} {sector} {data:x?}");
        }
    }
    assert_eq!(driver.request(99, 0, &[]), (2, 1));
    assert_eq!((driver.request(0, 15, &[(0x1000, 512)]), driver.file()), ((0, 513), contents()));
}

#[test]
fn the_indices_wrap_around() {
    let mut driver = Driver::new(false);
    (0..0x1_0010).for_each(|_| assert_eq!(driver.request(4, 0, &[]), (0, 1)));
}

#[test]
fn a_broken_queue_waits_for_a_reset() {
    let breakages: [fn(&Driver); 5] = [
        |driver| driver.describe(2, (STATUS, 1, 3), 1),
        |driver| driver.describe(1, (HEADER, 16, 1), SIZE as u16),
        |driver| driver.put(AVAILABLE + 2, &[SIZE as u8 + 1, 0]),
        |driver| _ = driver.disk.write(0x38, &[0; 4]),
        |driver| _ = driver.disk.write(0x84, &[0xff; 4]),
    ];
    for breakage in breakages {
        let mut driver = Driver::new(false);
        driver.prepare(4, 0, &[]);
        breakage(&driver);
        assert!(driver.notify());
        assert_eq!((driver.register(0x70), driver.register(0x60), driver.get(STATUS, 1)[0]), (15 | 64, 2, 0xff));
        driver.start();
        assert_eq!(driver.request(4, 0, &[]), (0, 1));
    }
}

#[test]
fn no_driver_makes_it_panic_or_the_file_grow() {
    let mut driver = Driver::new(true);
    for seed in 0..5000 {
        let mut rng = Rng::with_seed(seed);
        driver.start();
        driver.prepare(rng.u64(..2), rng.u64(..17), &[(0x1000, 512), (0x1f00, 512)]);
        for _ in 0..rng.u8(1..4) {
            let part = rng.choice([DESCRIPTORS + 16..DESCRIPTORS + 80, AVAILABLE..AVAILABLE + 6, HEADER..HEADER + 16]);
            let any = rng.u8(..);
            let bytes = vec![rng.choice([0, 0xff, any]).unwrap(); rng.usize(1..9)];
            match rng.u8(..4) {
                0 => _ = driver.disk.write(rng.u64(..0x44) * 4, &bytes),
                _ => driver.put(rng.u64(part.unwrap()), &bytes),
            }
            driver.disk.read(rng.u64(..0x200), &mut bytes.clone());
        }
        driver.notify();
    }
    assert!(driver.file().len() == DISK && driver.file() != contents());
}
