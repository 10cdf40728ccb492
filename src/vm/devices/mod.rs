//! The machine's devices, and the ports that lead to them.

pub(super) mod disk;
mod fw_cfg;
mod interrupts;
pub(super) mod power;
mod serial;

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;

use self::disk::Disk;
use self::fw_cfg::FwCfg;
pub(crate) use self::interrupts::is_kernel_port;
pub(super) use self::interrupts::{TIMER_PIN, create_interrupt_controllers, inhibit_apic_virtualization};
use self::power::Power;
pub(super) use self::serial::PORTS as SERIAL_PORTS;
use self::serial::Serial;
use super::{Ending, Exit};
use crate::addr::PhysAddr;
use crate::config::Guest;
use crate::error::{Context, Result};
use crate::sync::lock;
use crate::x86::Memory;

const EXIT_PORT: u16 = 0xf4;
/// Guests write here only to wait a moment.
const DELAY_PORT: u16 = 0x80;
/// A 32-bit `out` here is a marker.
pub(crate) const MARKER_PORT: u16 = 0x6766;
const MAX_UNCLAIMED: usize = 16;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Unclaimed {
    Port(u16),
    Page(PhysAddr),
}

pub(crate) struct Devices {
    pub serial: Serial,
    fw_cfg: Mutex<FwCfg>,
    power: Power,
    disk: Option<Disk>,
    vm: Arc<VmFd>,
    unclaimed: Mutex<(BTreeSet<Unclaimed>, Vec<String>)>,
}

impl Devices {
    pub(super) fn new(vm: Arc<VmFd>, guest: &Guest, serial: Box<dyn Write + Send>) -> Result<Self> {
        Ok(Self {
            serial: Serial::new(vm.clone(), serial),
            disk: guest.disk.as_ref().map(|path| Disk::open(path, guest.disk_writable)).transpose()?,
            vm,
            fw_cfg: FwCfg::new(guest).into(),
            power: Power::new(),
            unclaimed: Mutex::default(),
        })
    }

    pub(super) fn read_port(&self, port: u16, bytes: &mut [u8]) {
        bytes.fill(0xff);
        match port {
            _ if SERIAL_PORTS.contains(&port) => bytes[0] = self.serial.read(port),
            _ if power::PORTS.contains(&port) => self.power.read(port, bytes),
            fw_cfg::DATA_PORT => lock(&self.fw_cfg).read(bytes),
            DELAY_PORT => {}
            _ => self.access_port(port),
        }
    }

    pub(super) fn write_port(&self, port: u16, bytes: &[u8]) -> Option<Ending> {
        match (port, bytes) {
            (EXIT_PORT, [code, ..]) => return Some(Ending::Exit(*code)),
            _ if power::is_reset(port, bytes) => return Some(Ending::Reset),
            _ if power::PORTS.contains(&port) => return self.power.write(port, bytes),
            (_, [byte, ..]) if SERIAL_PORTS.contains(&port) => self.serial.write(port, *byte),
            (fw_cfg::SELECT_PORT, [low, high]) => lock(&self.fw_cfg).select(u16::from_le_bytes([*low, *high])),
            (DELAY_PORT, _) => {}
            _ => self.access_port(port),
        }
        None
    }

    fn access_port(&self, port: u16) {
        let device = match port {
            0x60 | 0x64 => " (PS/2)",
            0x70 | 0x71 => " (CMOS clock)",
            0xe9 => " (debug console)",
            0x170..=0x177 | 0x1f0..=0x1f7 => " (IDE)",
            0x2f8..=0x2ff => " (second serial port)",
            0x3b0..=0x3df => " (VGA)",
            0xcf8..=0xcff => " (PCI)",
            _ => "",
        };
        self.remember(Unclaimed::Port(port), || format!("port {port:#x}{device}"));
    }

    fn disk_at(&self, addr: PhysAddr) -> Option<&Disk> {
        self.disk.as_ref().filter(|_| addr.page() == disk::REGISTERS)
    }

    pub(super) fn read_mmio(&self, addr: PhysAddr, bytes: &mut [u8]) {
        bytes.fill(0xff);
        match self.disk_at(addr) {
            Some(disk) => disk.read(addr.page_offset(), bytes),
            None => self.access_mmio(addr),
        }
    }

    pub(super) fn write_mmio(&self, addr: PhysAddr, bytes: &[u8]) -> Option<Exit> {
        let Some(disk) = self.disk_at(addr) else {
            self.access_mmio(addr);
            return None;
        };
        disk.write(addr.page_offset(), bytes).then_some(Exit::DiskRequests)
    }

    /// Answers an [`Exit::DiskRequests`]. What the disk has read goes through `store`, one page at most at a time.
    pub fn serve_disk(&self, memory: &impl Memory, store: impl Fn(PhysAddr, &[u8]) -> bool) -> Result<()> {
        if self.disk.as_ref().is_some_and(|disk| disk.serve(memory, store)) {
            interrupts::pulse(&self.vm, disk::IRQ).context("KVM_IRQ_LINE failed")?;
        }
        Ok(())
    }

    fn access_mmio(&self, addr: PhysAddr) {
        self.remember(Unclaimed::Page(addr.page()), || format!("address {addr}"));
    }

    fn remember(&self, place: Unclaimed, describe: impl FnOnce() -> String) {
        let (seen, descriptions) = &mut *lock(&self.unclaimed);
        if seen.len() <= MAX_UNCLAIMED && seen.insert(place) {
            let description = if seen.len() > MAX_UNCLAIMED { "more".into() } else { describe() };
            tracing::info!("no device answers at {description}");
            descriptions.push(description);
        }
    }

    /// The first ports and addresses that the guest touched where there is no device.
    pub fn unclaimed(&self) -> Vec<String> {
        lock(&self.unclaimed).1.clone()
    }
}
