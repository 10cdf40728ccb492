//! The machine's devices, and where they are. None of them needs KVM.

mod delay;
pub(super) mod disk;
mod exit;
mod fw_cfg;
pub(super) mod power;
pub(super) mod reset;
pub(super) mod serial;

use std::sync::Arc;

use super::bus::{Bus, Irq};
use crate::addr::PAGE_SIZE;
use crate::config::Guest;
use crate::error::Result;

/// A bus with every device. `irq` gives the interrupt line of a number.
pub(super) fn attach(guest: &Guest, console: Arc<serial::Serial>, irq: impl Fn(u32) -> Irq) -> Result<Bus> {
    let mut bus = Bus::default();
    bus.add_ports(serial::PORTS, console);
    bus.add_ports(delay::PORTS, Arc::new(delay::Delay));
    bus.add_ports(exit::PORTS, Arc::new(exit::Exit));
    bus.add_ports(fw_cfg::PORTS, Arc::new(fw_cfg::FwCfg::new(guest)));
    bus.add_ports(power::PORTS, Arc::new(power::Power::new()));
    bus.add_ports(reset::CHIPSET_PORT..reset::CHIPSET_PORT + 1, Arc::new(reset::Chipset));
    bus.add_ports(reset::KEYBOARD_PORTS, Arc::new(reset::KeyboardController));
    if let Some(path) = &guest.disk {
        let disk = disk::Disk::open(path, guest.disk_writable, irq(disk::IRQ))?;
        bus.add_memory(disk::REGISTERS..disk::REGISTERS + PAGE_SIZE, Arc::new(disk));
    }
    Ok(bus)
}
