//! Putting an image in memory, and the registers with which each protocol enters it.

mod arena;
mod handover;
mod limine;
mod linux;
mod page_tables;
mod start;

use self::arena::is_free;
use super::Ram;
use super::devices::{display, serial};
use super::layout::{self, Layout};
use super::platform::{acpi, mp_table};
use crate::addr::PhysAddr;
use crate::config::{CpuMode, Guest, Machine, Ring};
use crate::error::{Result, bail};
use crate::image::{Image, Protocol, Target, VideoMode};
use crate::units;
use crate::x86::Cpu;

/// What the loaded guest needs of the machine.
pub(crate) struct Start {
    /// The registers of the vCPUs that start at once. The rest start as after a reset.
    pub cpus: Vec<Cpu>,
    pub video_mode: Option<VideoMode>,
}

pub(crate) fn load(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, has_xsave: bool) -> Result<Start> {
    check_settings(guest, image)?;
    for segment in &image.segments {
        let (start, end) = (segment.phys, segment.phys + segment.size);
        if !layout.guest_ram().iter().chain(&layout.rom).any(|ram| ram.start <= start && end <= ram.end) {
            let (name, memory) = (image.path.display(), units::size(guest.memory));
            bail!(
                "{name} loads at physical {start}..{end}, outside the guest's {memory} of RAM; raise --memory, or link it at a lower physical address"
            );
        }
        ram.load(start, &segment.bytes)?;
    }
    let put =
        |addr: PhysAddr, bytes: &[u8]| if is_free(image, addr, bytes.len()) { ram.load(addr, bytes) } else { Ok(()) };
    if image.protocol != Protocol::Firmware {
        stand_in_for_firmware(guest, image, layout, put)?;
    }
    let protected = |hand_over: fn(&Guest, &Image, &Layout, &Ram, &mut Cpu) -> Result<()>| {
        let mut cpu = start::protected_mode(image.entry, layout, ram)?;
        hand_over(guest, image, layout, ram, &mut cpu).map(|()| vec![cpu])
    };
    let cpus = match image.protocol {
        Protocol::Firmware => Vec::new(),
        Protocol::Elf64 | Protocol::Flat(CpuMode::Long) => start::long_mode(guest, image, layout, ram, has_xsave)?,
        Protocol::Flat(CpuMode::Protected) => protected(|_, _, _, _, _| Ok(()))?,
        Protocol::Flat(CpuMode::Real) => vec![start::real_mode(image.entry, put)?],
        Protocol::Limine => {
            return limine::load(guest, image, layout, ram).map(|(cpus, video_mode)| Start { cpus, video_mode });
        }
        Protocol::Linux | Protocol::LinuxFormat => vec![linux::load(guest, image, layout, ram)?],
        Protocol::Multiboot => protected(handover::multiboot)?,
        Protocol::Multiboot2 => protected(handover::multiboot_2)?,
        Protocol::Pvh => protected(handover::pvh)?,
    };
    Ok(Start { cpus, video_mode: image.video_mode })
}

fn starts_as_function(image: &Image) -> bool {
    matches!(image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long))
}

fn check_settings(guest: &Guest, image: &Image) -> Result<()> {
    let (name, has_arguments) = (image.path.display(), !guest.initrd.is_empty() || !guest.cmdline.is_empty());
    let is_from_drive = |target: &Target| !matches!(target, Target::Application(_) | Target::Setup(_));
    if guest.ring == Ring::User && !starts_as_function(image) {
        bail!(
            "{name} starts in ring 0, as its boot protocol says; only plain ELF64 and flat long-mode images can start in ring 3"
        );
    } else if has_arguments && matches!(image.protocol, Protocol::Elf64 | Protocol::Flat(_)) {
        bail!("{name} has no Multiboot header or PVH note, so it cannot be given a command line or an initrd");
    } else if has_arguments && image.startup.as_ref().is_some_and(|startup| is_from_drive(&startup.target)) {
        bail!(
            "{name} brings its own boot loader, so it cannot be given a command line or an initrd; put them in that loader's configuration"
        );
    }
    Ok(())
}

/// Leaves in memory what a BIOS would.
fn stand_in_for_firmware(
    guest: &Guest,
    image: &Image,
    layout: &Layout,
    put: impl Fn(PhysAddr, &[u8]) -> Result<()>,
) -> Result<()> {
    put(layout::ACPI_TABLES, &acpi::tables(guest, layout, layout::ACPI_TABLES))?;
    // The BIOS data area: the serial port, the segment of the extended area, and the KiB below that.
    let conventional = layout::CONVENTIONAL_END.0;
    let mut words =
        vec![(0x400, serial::PORTS.start), (0x40e, (conventional >> 4) as u16), (0x413, (conventional >> 10) as u16)];
    if layout.machine == Machine::Pc {
        put(layout::MP_TABLE, &mp_table::table(layout::MP_TABLE, guest.cpus))?;
        put(display::TEXT, &[b' ', 7].repeat(80 * 25))?;
        // A colour screen, its mode, its columns, its port and its last row.
        words.extend([(0x410, 0x20), (0x449, 3), (0x44a, 80), (0x463, 0x3d4), (0x484, 24)]);
    } else if starts_as_function(image) {
        return Ok(());
    }
    words.into_iter().try_for_each(|(addr, word)| put(PhysAddr(addr), &word.to_le_bytes()))
}
