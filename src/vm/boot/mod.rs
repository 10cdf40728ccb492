//! Putting an image in memory, and the registers with which each protocol enters it.

mod acpi;
mod handover;
mod linux;
mod page_tables;
mod start;

use self::handover::is_free;
use super::Ram;
use super::devices::serial;
use super::layout::{self, Layout};
use crate::addr::PhysAddr;
use crate::config::{CpuMode, Guest, Ring};
use crate::error::{Result, bail};
use crate::image::{Image, Protocol};
use crate::units;
use crate::x86::Cpu;

/// Loads everything, and returns the registers of the vCPUs that start at once; the rest wait for INIT and SIPI.
pub(crate) fn load(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, has_xsave: bool) -> Result<Vec<Cpu>> {
    let name = image.path.display();
    let is_long_mode = matches!(image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long));
    let takes_handover = matches!(image.protocol, Protocol::Multiboot | Protocol::Pvh | Protocol::Linux);
    if guest.ring == Ring::User && !is_long_mode {
        bail!(
            "{name} starts in ring 0, as its boot protocol says; only plain ELF64 and flat long-mode images can start in ring 3"
        );
    } else if !(takes_handover || guest.initrd.is_empty() && guest.cmdline.is_empty()) {
        bail!("{name} has no Multiboot header or PVH note, so it cannot be given a command line or an initrd");
    }
    for segment in &image.segments {
        let (start, end) = (segment.phys, segment.phys + segment.size);
        if !layout.guest_ram().iter().any(|ram| ram.start <= start && end <= ram.end) {
            let memory = units::size(guest.memory);
            bail!(
                "{name} loads at physical {start}..{end}, outside the guest's {memory} of RAM; raise --memory, or link it at a lower physical address"
            );
        }
        ram.load(start, &segment.bytes)?;
    }
    let firmware =
        |addr: PhysAddr, bytes: &[u8]| if is_free(image, addr, bytes.len()) { ram.load(addr, bytes) } else { Ok(()) };
    firmware(layout::ACPI_TABLES, &acpi::tables(guest))?;
    if is_long_mode {
        return start::long_mode(guest, image, layout, ram, has_xsave);
    }
    // The BIOS data area: the serial port, the segment of the extended area, and the KiB below that.
    let conventional = layout::CONVENTIONAL_END.0;
    let words =
        [(0x400, serial::PORTS.start), (0x40e, (conventional >> 4) as u16), (0x413, (conventional >> 10) as u16)];
    for (addr, word) in words {
        firmware(PhysAddr(addr), &word.to_le_bytes())?;
    }
    let mut cpu = match image.protocol {
        Protocol::Linux => linux::load(guest, image, layout, ram)?,
        Protocol::Flat(CpuMode::Real) => start::real_mode(image.entry, firmware)?,
        _ => start::protected_mode(image.entry, layout, ram)?,
    };
    match image.protocol {
        Protocol::Multiboot => handover::multiboot(guest, image, layout, ram, &mut cpu)?,
        Protocol::Pvh => handover::pvh(guest, image, layout, ram, &mut cpu)?,
        _ => {}
    }
    Ok(vec![cpu])
}
