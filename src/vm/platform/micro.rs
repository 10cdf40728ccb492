//! The machine `micro`, which has no firmware and next to no devices.

use std::sync::Arc;

use super::{Devices, Wiring};
use crate::addr::PAGE_SIZE;
use crate::config::Guest;
use crate::error::{Result, bail};
use crate::vm::devices::fw_cfg::FwCfg;
use crate::vm::devices::storage::{SECTOR, Storage, Writes};
use crate::vm::devices::{reset, virtio};

pub(super) fn build(guest: &Guest, wiring: &Wiring) -> Result<Devices> {
    let (mut devices, fw_cfg) = (Devices::common(wiring), FwCfg::new(guest));
    devices.bus.add_ports(fw_cfg.ports(), Arc::new(fw_cfg));
    devices.bus.add_ports(reset::KEYBOARD_PORTS, Arc::new(reset::KeyboardController));
    if let Some(path) = guest.disks().next() {
        let writes = if guest.disk_writable { Writes::Kept } else { Writes::Refused };
        let storage = Storage::open(path, writes, devices.drives.clone())?;
        if storage.file_size != storage.size() {
            let name = path.display();
            bail!("cannot use {name} as a disk: it ends within a sector; pad it with `truncate -s %{SECTOR}`");
        }
        let disk = virtio::Mmio::new(virtio::Block(storage), wiring.irq(virtio::IRQ));
        devices.bus.add_memory(virtio::REGISTERS..virtio::REGISTERS + PAGE_SIZE, Arc::new(disk));
    }
    Ok(devices)
}
