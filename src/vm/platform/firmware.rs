//! What firmware learns about the machine from fw_cfg and CMOS, under the names and at the places that QEMU has it.

use std::collections::BTreeMap;

use super::{acpi, setup_rom};
use crate::bytes::pack;
use crate::config::Guest;
use crate::error::Result;
use crate::files;
use crate::image::{Startup, Target};
use crate::vm::bus::Irq;
use crate::vm::devices::cmos::Cmos;
use crate::vm::devices::fw_cfg::{self, FwCfg};
use crate::vm::layout::{KVM_PAGES, Layout};

/// Says that the timer's interrupt arrives at pin 2 of the I/O APIC.
const IRQ0_OVERRIDE: u16 = 0x8002;

pub(super) fn configuration(
    guest: &Guest,
    layout: &Layout,
    startup: Option<&Startup>,
    mut boot_order: Vec<String>,
) -> Result<FwCfg> {
    let (mut device, mut files) = (FwCfg::new(guest), BTreeMap::new());
    let Some(startup) = startup else { return Ok(device.with_files(files)) };
    let ranges = layout.guest_ram().into_iter().map(|ram| (ram, 1)).chain([(KVM_PAGES, 2)]);
    let e820 = ranges.flat_map(|(range, kind)| pack(&[(range.start.0, 8), (range.end - range.start, 8), (kind, 4)]));
    files.insert("etc/e820", e820.collect());
    files.extend(acpi::for_firmware(guest, layout));
    files.extend(startup.vga_bios.clone().map(|rom| ("pci1234,1111.rom", rom)));
    device.add_item(IRQ0_OVERRIDE, vec![1]);
    let initrd = || guest.initrd.iter().map(|path| files::read(path, guest.memory)).collect::<Result<Vec<_>>>();
    let cmdline = [guest.cmdline.as_bytes(), &[0]].concat();
    match &startup.target {
        Target::Application(file) => {
            device.add_blob(fw_cfg::KERNEL, file.clone());
            device.add_blob(fw_cfg::INITRD, initrd()?.concat());
            device.add_blob(fw_cfg::CMDLINE, if guest.cmdline.is_empty() { Vec::new() } else { cmdline });
        }
        Target::Setup(file) => {
            files.insert(setup_rom::NAME, setup_rom::build(file, cmdline, initrd()?.concat(), layout, &mut device)?);
            boot_order.insert(0, format!("/rom@{}", setup_rom::NAME));
        }
        _ => {}
    }
    files.extend((!boot_order.is_empty()).then(|| ("bootorder", (boot_order.join("\n") + "\0").into())));
    Ok(device.with_files(files))
}

pub(super) fn cmos(layout: &Layout, irq: Irq) -> Cmos {
    const COPROCESSOR_AND_MOUSE: u8 = 6;
    let sizes = Vec::from_iter(layout.guest_ram().iter().map(|ram| ram.end - ram.start));
    let above = |start: u64, unit: u64| pack(&[((sizes[0].saturating_sub(start) / unit).min(0xffff), 2)]);
    let settings: [(usize, &[u8]); _] = [
        (0x14, &[COPROCESSOR_AND_MOUSE]),
        (0x15, &640u16.to_le_bytes()),
        (0x17, &above(1 << 20, 1 << 10)),
        (0x30, &above(1 << 20, 1 << 10)),
        (0x34, &above(16 << 20, 64 << 10)),
        (0x5b, &pack(&[(sizes.get(1).map_or(0, |high| high >> 16), 3)])),
        (0x5f, &[layout.vcpus as u8 - 1]),
    ];
    Cmos::new(&settings, irq)
}
