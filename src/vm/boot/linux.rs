//! Linux's boot protocol. The unpacked kernel is entered where it was linked, in 64-bit mode, so it has no slide. Any
//! other program in its format is entered in 32-bit mode.

use iced_x86::Register;

use super::arena::memory_map;
use super::start;
use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::bytes::pack;
use crate::config::{Guest, Machine};
use crate::error::{Result, bail};
use crate::files;
use crate::image::{Image, Protocol, SETUP_HEADER};
use crate::vm::Ram;
use crate::vm::layout::{ACPI_TABLES, BOOT_INFO, Layout};
use crate::x86::Cpu;

/// What comes before the user's command line. A panic restarts the machine at once, which ends the run.
const DEFAULTS: &str = "console=ttyS0 panic=-1";
/// The kernel's limit, with the final zero.
const MAX_CMDLINE: usize = 2048;
/// Room above the image for the kernel's first allocations.
const HEADROOM: u64 = 16 << 20;

// Offsets in the zero page.
const SCREEN_INFO: u64 = 6;
const ACPI_RSDP_ADDR: u64 = 0x70;
const E820_ENTRIES: u64 = 0x1e8;
const BOOT_FLAG: u64 = 0x1fe;
const HEADER: u64 = 0x202;
const VERSION: u64 = 0x206;
const TYPE_OF_LOADER: u64 = 0x210;
const RAMDISK_IMAGE: u64 = 0x218;
const RAMDISK_SIZE: u64 = 0x21c;
const CMD_LINE_PTR: u64 = 0x228;
const E820_TABLE: u64 = 0x2d0;

/// The registers of the first vCPU.
pub(super) fn load(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram) -> Result<Cpu> {
    let (zero_page, cmdline_at) = (BOOT_INFO, BOOT_INFO + PAGE_SIZE);
    let is_linux = image.protocol == Protocol::Linux;
    let cmdline = if is_linux { format!("{DEFAULTS} {}", guest.cmdline) } else { guest.cmdline.clone() };
    if cmdline.len() >= MAX_CMDLINE {
        bail!("Linux takes a command line of at most {} bytes; shorten it", MAX_CMDLINE - DEFAULTS.len() - 2);
    }
    ram.load(cmdline_at, cmdline.trim_end().as_bytes())?;
    let (initrd_at, initrd_size) = load_initrd(guest, image, layout, ram)?;
    let map = memory_map(layout).flat_map(|(start, length, kind)| pack(&[(start, 8), (length, 8), (kind, 4)]));

    // A vmlinux has no setup header, so its few required fields come first.
    let set = |offset: u64, value: u64, size: usize| ram.load(zero_page + offset, &pack(&[(value, size)]));
    set(BOOT_FLAG, 0xaa55, 2)?;
    ram.load(zero_page + HEADER, b"HdrS")?;
    set(VERSION, 0x20c, 2)?;
    ram.load(zero_page + SETUP_HEADER as u64, &image.setup_header)?;
    set(TYPE_OF_LOADER, 0xff, 1)?;
    set(RAMDISK_IMAGE, initrd_at.0, 4)?;
    set(RAMDISK_SIZE, initrd_size, 4)?;
    set(CMD_LINE_PTR, cmdline_at.0, 4)?;
    set(ACPI_RSDP_ADDR, ACPI_TABLES.0, 8)?;
    set(E820_ENTRIES, memory_map(layout).count() as u64, 1)?;
    ram.load(zero_page + E820_TABLE, &Vec::from_iter(map))?;

    if layout.machine == Machine::Pc {
        // The text mode and its columns; its rows, that it is a VGA's, and the height of a character.
        ram.load(zero_page + SCREEN_INFO, &[3, 80, 0, 0, 3, 0, 0, 0, 25, 1, 16])?;
    }

    // The protocol asks for an identity mapping alone.
    let unmapped = Image { path: image.path.clone(), ..Image::new(image.protocol, image.entry, Vec::new()) };
    let mut cpu = match is_linux {
        true => start::long_mode(guest, &unmapped, layout, ram, false)?.swap_remove(0),
        false => start::protected_mode_for_linux(image.entry, layout, ram)?,
    };
    cpu.set(Register::RSI, zero_page.0);
    Ok(cpu)
}

/// Puts the archives one after another at the top of low RAM, and returns their start and size.
fn load_initrd(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram) -> Result<(PhysAddr, u64)> {
    let kernel_end = image.segments.iter().map(|segment| segment.phys.0 + segment.size).max().unwrap_or(0);
    let mut initrd = Vec::new();
    for path in &guest.initrd {
        initrd.resize(initrd.len().next_multiple_of(4), 0);
        initrd.extend(files::read(path, guest.memory)?);
        if kernel_end + HEADROOM + initrd.len() as u64 > layout.area().start.0 {
            bail!("the kernel and {} do not fit in the guest's RAM; raise --memory", path.display());
        }
    }
    let start = PhysAddr(layout.area().start.0 - initrd.len() as u64).page();
    ram.load(start, &initrd).map(|()| (start, initrd.len() as u64))
}
