//! The devices as a guest sees them, at their ports and with no KVM. The numbers are those of the specifications.

mod chipset;
mod display;
mod ide;
mod keyboard;
mod random;
mod tables;
mod virtio;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::{Devices, Wiring};
use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::config::{Guest, Machine};
use crate::error::Result;
use crate::image::{Image, Protocol, Startup, Target};
use crate::symbols::tests::{Workshop, assert_refused};
use crate::sync::lock;
use crate::vm::bus::{Address, Dma, Response};
use crate::vm::{Console, Ending, GuestTraits, Layout};
use crate::x86::Memory;
use crate::x86::paging::tests::Ram;

const RAM: usize = 1 << 20;
/// What the video memory starts with whenever it is placed.
const PICTURE: [u8; 8] = [0x00, 0xf8, 0xe0, 0x07, 0x01, 0x02, 0x03, 0x04];

/// What has left the devices.
#[derive(Default)]
struct Wires {
    /// The lines that have risen, and a bit for each that is high.
    risen: Vec<u32>,
    levels: u32,
    video: Option<PhysAddr>,
    console: Vec<u8>,
}

struct Output(Arc<Mutex<Wires>>);

impl std::io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        lock(&self.0).console.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct Pc {
    devices: Devices,
    ram: Ram,
    wires: Arc<Mutex<Wires>>,
}

/// A guest of the machine `pc`.
fn guest() -> Guest {
    Guest { machine: Some(Machine::Pc), ..Guest::default() }
}

fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A file with `noise(seed, size)` in it.
fn medium(shop: &Workshop, seed: u64, size: usize) -> PathBuf {
    shop.write(&seed.to_string(), noise(seed, size));
    shop.path(&seed.to_string())
}

impl Pc {
    /// With firmware if that has a `target`.
    fn build(guest: &Guest, target: Option<Target>) -> Result<Self> {
        let startup = target.map(|target| Startup { target, vga_bios: None, is_stock: true });
        let image = Image { startup, ..Image::new(Protocol::Multiboot, 0, Vec::new()) };
        let wires = Arc::new(Mutex::new(Wires::default()));
        let (for_irqs, for_video) = (wires.clone(), wires.clone());
        let wiring = Wiring {
            console: Console::new(Output(wires.clone())),
            set_irq: Arc::new(move |line, is_raised| {
                let wires = &mut *lock(&for_irqs);
                wires.risen.extend((is_raised && wires.levels >> line & 1 == 0).then_some(line));
                wires.levels = wires.levels & !(1 << line) | u32::from(is_raised) << line;
            }),
            place_video: Box::new(move |memory, start| {
                memory.write(0, &PICTURE);
                lock(&for_video).video = start;
            }),
        };
        let devices = super::build(guest, &image, &Layout::new(guest, &image, GuestTraits::default())?, wiring)?;
        Ok(Self { devices, ram: Ram { base: 0, bytes: vec![0; RAM].into() }, wires })
    }

    fn new(guest: &Guest) -> Self {
        Self::build(guest, None).unwrap()
    }

    fn read(&self, address: Address, size: usize) -> u64 {
        let mut bytes = vec![0; size];
        self.devices.bus.read(address, &mut bytes, size);
        little_endian(&bytes)
    }

    /// Carries out any transfer that the write starts.
    fn write(&self, address: Address, size: usize, value: u64) -> Response {
        let response = self.devices.bus.write(address, &value.to_le_bytes()[..size]);
        if matches!(response, Response::StartDma) {
            let store = &|addr, bytes: &[u8]| self.ram.write(addr, bytes);
            self.devices.bus.transfer(address, &Dma { memory: &self.ram, store }).unwrap();
        }
        response
    }

    fn input(&self, port: u16, size: usize) -> u64 {
        self.read(Address::Port(port), size)
    }

    fn output(&self, port: u16, size: usize, value: u64) {
        self.write(Address::Port(port), size, value);
    }

    fn inb(&self, port: u16) -> u8 {
        self.input(port, 1) as u8
    }

    /// Writes each byte to the same port.
    fn outb(&self, port: u16, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.output(port, 1, (*byte).into()));
    }

    /// As `rep ins` does.
    fn ins(&self, port: u16, size: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.devices.bus.read(Address::Port(port), &mut bytes, size);
        bytes
    }

    fn outsw(&self, port: u16, bytes: &[u8]) {
        bytes.chunks(2).for_each(|word| self.output(port, 2, little_endian(word)));
    }

    fn resets(&self, port: u16, value: u8) -> bool {
        matches!(self.write(Address::Port(port), 1, value.into()), Response::End(Ending::Reset))
    }

    fn select_register(&self, (slot, function): (u64, u64), register: u64) -> u16 {
        self.output(0xcf8, 4, 1 << 31 | slot << 11 | function << 8 | register & !3);
        0xcfc + register as u16 % 4
    }

    fn config(&self, function: (u64, u64), register: u64, size: usize) -> u64 {
        self.input(self.select_register(function, register), size)
    }

    fn configure(&self, function: (u64, u64), register: u64, size: usize, value: u64) {
        self.output(self.select_register(function, register), size, value);
    }

    fn bar(&self, function: (u64, u64), index: u64) -> u64 {
        self.config(function, 0x10 + 4 * index, 4) & !15
    }

    /// The interrupts since the last call.
    fn interrupts(&self) -> Vec<u32> {
        std::mem::take(&mut lock(&self.wires).risen)
    }

    fn put(&self, addr: u64, bytes: &[u8]) {
        assert!(self.ram.write(PhysAddr(addr), bytes));
    }

    fn get(&self, addr: u64, length: usize) -> Vec<u8> {
        self.ram.bytes.borrow()[addr as usize..][..length].into()
    }
}

#[test]
fn what_cannot_be_a_disk_is_refused() {
    let shop = Workshop::new();
    let with = |machine, path| Pc::build(&Guest { machine: Some(machine), disk: Some(path), ..guest() }, None);
    for machine in [Machine::Micro, Machine::Pc] {
        assert_refused(with(machine, shop.path("missing")), &["missing", "No such file"]);
        assert_refused(with(machine, shop.path("")), &["raw disk image"]);
    }
    assert_refused(with(Machine::Micro, medium(&shop, 1, 513)), &["truncate -s %512"]);
}
