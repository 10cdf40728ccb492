//! What Multiboot 1 and PVH hand to a kernel: its command line, its modules and the memory map.

use std::ops::Range;
use std::path::Path;

use iced_x86::Register;

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::config::Guest;
use crate::error::{Result, bail};
use crate::files;
use crate::image::Image;
use crate::vm::Ram;
use crate::vm::layout::{ACPI_TABLES, BOOT_INFO, CONVENTIONAL_END, EXTENDED_START, Layout};
use crate::x86::Cpu;

/// Enough for the longest command line, and the most modules with the longest paths.
const INFO_ROOM: usize = 0x4_4000;

/// Little-endian fields, each with its size in bytes.
pub(super) fn pack(fields: &[(u64, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|(value, size)| value.to_le_bytes().into_iter().take(*size)).collect()
}

/// Start, length and E820 type of each range.
pub(super) fn memory_map(layout: &Layout) -> impl Iterator<Item = (u64, u64, u64)> {
    const USABLE: u64 = 1;
    const RESERVED: u64 = 2;
    let mut ranges = vec![(PhysAddr(0)..CONVENTIONAL_END, USABLE), (CONVENTIONAL_END..EXTENDED_START, RESERVED)];
    ranges.extend(layout.guest_ram().into_iter().map(|ram| (ram.start.max(EXTENDED_START)..ram.end, USABLE)));
    ranges.insert(3, (layout.area(), RESERVED));
    ranges.into_iter().map(|(range, kind)| (range.start.0, range.end - range.start, kind))
}

/// Hands out memory upwards.
struct Arena<'a> {
    ram: &'a Ram,
    free: Range<PhysAddr>,
}

impl Arena<'_> {
    fn put(&mut self, bytes: &[u8], alignment: u64) -> Result<u64> {
        let start = PhysAddr(self.free.start.0.next_multiple_of(alignment));
        self.free.start = start + bytes.len() as u64;
        if self.free.start > self.free.end {
            bail!("the guest's modules and boot information do not fit in its RAM; raise --memory");
        }
        self.ram.load(start, bytes).map(|()| start.0)
    }

    fn put_text(&mut self, text: &str) -> Result<u64> {
        self.put(&[text.as_bytes(), &[0]].concat(), 1)
    }
}

struct Module {
    start: u64,
    size: u64,
    cmdline: u64,
}

/// Loads the modules above the image, and returns them with a place for the rest.
fn load_modules<'a>(guest: &Guest, image: &Image, layout: &Layout, ram: &'a Ram) -> Result<(Vec<Module>, Arena<'a>)> {
    let image_end =
        image.segments.iter().map(|segment| segment.phys + segment.size).fold(EXTENDED_START, PhysAddr::max);
    let mut above = Arena { ram, free: image_end..layout.area().start };
    let mut loaded = Vec::new();
    for module in &guest.initrd {
        // The path is the longest part before a space that names a file, since a folder's name may hold spaces too.
        let text = module.to_string_lossy();
        let shorter = text.rmatch_indices(' ').map(|(space, _)| Path::new(&text[..space]));
        let path = std::iter::once(module.as_path()).chain(shorter).find(|path| path.is_file()).unwrap_or(module);
        let bytes = files::read(path, guest.memory)?;
        loaded.push((above.put(&bytes, PAGE_SIZE)?, bytes.len() as u64, text));
    }
    let low = Arena { ram, free: BOOT_INFO..CONVENTIONAL_END };
    let mut info = if is_free(image, BOOT_INFO, INFO_ROOM) { low } else { above };
    let modules =
        loaded.into_iter().map(|(start, size, text)| Ok(Module { start, size, cmdline: info.put_text(&text)? }));
    Ok((modules.collect::<Result<_>>()?, info))
}

pub(super) fn multiboot(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, cpu: &mut Cpu) -> Result<()> {
    const MAGIC: u64 = 0x2bad_b002;
    /// Memory sizes, command line, modules, memory map and the loader's name.
    const PRESENT: u64 = 1 | 1 << 2 | 1 << 3 | 1 << 6 | 1 << 9;
    let (modules, mut arena) = load_modules(guest, image, layout, ram)?;
    let entry = |it: &Module| pack(&[(it.start, 4), (it.start + it.size, 4), (it.cmdline, 4), (0, 4)]);
    let list = modules.iter().flat_map(entry);
    let map = memory_map(layout).flat_map(|(start, length, kind)| pack(&[(20, 4), (start, 8), (length, 8), (kind, 4)]));
    let map = Vec::from_iter(map);
    let mut words = [0; 29];
    words[..3].copy_from_slice(&[PRESENT, CONVENTIONAL_END.0 >> 10, (layout.area().start - EXTENDED_START) >> 10]);
    // Kernels expect their own name first, as GRUB and QEMU pass it.
    words[4] = arena.put_text(format!("{} {}", image.path.display(), guest.cmdline).trim_end())?;
    (words[5], words[6]) = (modules.len() as u64, arena.put(&Vec::from_iter(list), 8)?);
    (words[11], words[12]) = (map.len() as u64, arena.put(&map, 8)?);
    words[16] = arena.put_text("guestflow")?;
    cpu.set(Register::EBX, arena.put(&pack(&words.map(|word| (word, 4))), 8)?);
    cpu.set(Register::EAX, MAGIC);
    Ok(())
}

pub(super) fn pvh(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, cpu: &mut Cpu) -> Result<()> {
    const MAGIC: u64 = 0x336e_c578;
    const VERSION: u64 = 1;
    let (modules, mut arena) = load_modules(guest, image, layout, ram)?;
    let list =
        modules.iter().flat_map(|module| pack(&[(module.start, 8), (module.size, 8), (module.cmdline, 8), (0, 8)]));
    let map = memory_map(layout).flat_map(|(start, length, kind)| pack(&[(start, 8), (length, 8), (kind, 8)]));
    let start_info = pack(&[
        (MAGIC, 4),
        (VERSION, 4),
        (0, 4),
        (modules.len() as u64, 4),
        (arena.put(&Vec::from_iter(list), 8)?, 8),
        (arena.put_text(&guest.cmdline)?, 8),
        (ACPI_TABLES.0, 8),
        (arena.put(&Vec::from_iter(map), 8)?, 8),
        (memory_map(layout).count() as u64, 8),
    ]);
    cpu.set(Register::EBX, arena.put(&start_info, 8)?);
    Ok(())
}

/// Whether the image leaves these bytes alone.
pub(super) fn is_free(image: &Image, addr: PhysAddr, length: usize) -> bool {
    image.segments.iter().all(|segment| segment.phys + segment.size <= addr || addr + length as u64 <= segment.phys)
}
