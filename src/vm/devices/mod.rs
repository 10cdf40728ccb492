//! The devices, and where every machine has them. None of them needs KVM.

pub(super) mod cmos;
pub(super) mod debug_console;
pub(super) mod delay;
pub(super) mod display;
mod exit;
pub(super) mod fw_cfg;
pub(super) mod ide;
pub(super) mod keyboard;
mod keys;
pub(super) mod pci;
pub(super) mod power;
pub(super) mod reset;
pub(super) mod serial;
pub(super) mod storage;
pub(super) mod virtio;

use std::sync::Arc;

pub(crate) use self::keys::Key;
use super::bus::Bus;

/// A bus with the devices that all machines have.
pub(super) fn attach(serial: Arc<serial::Serial>) -> Bus {
    let mut bus = Bus::default();
    bus.add_ports(serial::PORTS, serial);
    bus.add_ports(delay::PORTS, Arc::new(delay::Delay));
    bus.add_ports(exit::PORTS, Arc::new(exit::Exit));
    bus.add_ports(power::PORTS, Arc::new(power::Power::new()));
    bus.add_ports(reset::CHIPSET_PORT..reset::CHIPSET_PORT + 1, Arc::new(reset::Chipset));
    bus.add_ports(reset::SYSTEM_CONTROL_PORTS, Arc::new(reset::SystemControl::default()));
    bus
}
