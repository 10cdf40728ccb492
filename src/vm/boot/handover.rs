//! What Multiboot and PVH hand to a kernel: its command line, its modules, the memory map and the screen.

use iced_x86::Register;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader};

use super::arena::{Arena, Module, is_free, memory_map};
use crate::addr::PAGE_SIZE;
use crate::bytes::pack;
use crate::config::{Guest, Machine};
use crate::error::Result;
use crate::image::{Image, VideoMode};
use crate::vm::Ram;
use crate::vm::devices::display;
use crate::vm::layout::{ACPI_TABLES, BOOT_INFO, CONVENTIONAL_END, EXTENDED_START, FRAME_BUFFER, Layout};
use crate::x86::{Cpu, Memory};

/// Enough for the longest command line, and the most modules with the longest paths.
const INFO_ROOM: usize = 0x4_4000;
const LOADER: &str = "guestflow";

/// Loads the modules above the image, and returns them with a place for the rest.
fn load_modules<'a>(guest: &Guest, image: &Image, layout: &Layout, ram: &'a Ram) -> Result<(Vec<Module>, Arena<'a>)> {
    let (mut above, low) = (Arena::above(image, layout, ram), Arena { ram, free: BOOT_INFO..CONVENTIONAL_END });
    Ok((above.put_modules(guest)?, if is_free(image, BOOT_INFO, INFO_ROOM) { low } else { above }))
}

/// The KiB of RAM below 1 MiB, and those from there on.
fn memory_sizes(layout: &Layout) -> [u64; 2] {
    [CONVENTIONAL_END.0 >> 10, (layout.area().start - EXTENDED_START) >> 10]
}

/// The frame buffer or the text screen, as both versions of Multiboot describe it. Only a PC has one.
fn screen(image: &Image, layout: &Layout) -> Option<Vec<u8>> {
    const RGB: u64 = 1;
    const TEXT: u64 = 2;
    let (start, [width, height, depth, kind]) = match image.video_mode {
        Some(VideoMode { width, height }) => (FRAME_BUFFER, [width.into(), height.into(), 32, RGB]),
        None => (display::TEXT, [80, 25, 16, TEXT]),
    };
    let fields = pack(&[(start.0, 8), (width * depth / 8, 4), (width, 4), (height, 4), (depth, 1), (kind, 3)]);
    let colours = if kind == RGB { vec![16, 8, 8, 8, 0, 8] } else { Vec::new() };
    (layout.machine == Machine::Pc).then(|| [fields, colours].concat())
}

pub(super) fn multiboot(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, cpu: &mut Cpu) -> Result<()> {
    const MAGIC: u64 = 0x2bad_b002;
    /// Memory sizes, command line, modules, memory map and the loader's name.
    const PRESENT: u64 = 1 | 1 << 2 | 1 << 3 | 1 << 6 | 1 << 9;
    const HAS_SCREEN: u64 = 1 << 12;
    let (modules, mut arena) = load_modules(guest, image, layout, ram)?;
    let (mut list, screen) = (Vec::new(), screen(image, layout));
    for it in &modules {
        let cmdline = arena.put_text(&(it.path.clone() + &it.arguments))?;
        list.extend(pack(&[(it.start, 4), (it.start + it.size, 4), (cmdline, 4), (0, 4)]));
    }
    let map = memory_map(layout).flat_map(|(start, length, kind)| pack(&[(20, 4), (start, 8), (length, 8), (kind, 4)]));
    let map = Vec::from_iter(map);
    let mut words = [0; 22];
    words[0] = PRESENT | if screen.is_some() { HAS_SCREEN } else { 0 };
    words[1..3].copy_from_slice(&memory_sizes(layout));
    // Kernels expect their own name first, as GRUB and QEMU pass it.
    words[4] = arena.put_text(format!("{} {}", image.path.display(), guest.cmdline).trim_end())?;
    (words[5], words[6]) = (modules.len() as u64, arena.put(&list, 8)?);
    (words[11], words[12]) = (map.len() as u64, arena.put(&map, 8)?);
    words[16] = arena.put_text(LOADER)?;
    let mut info = [pack(&words.map(|word| (word, 4))), screen.unwrap_or_default()].concat();
    info.resize(120, 0);
    cpu.set(Register::EBX, arena.put(&info, 8)?);
    cpu.set(Register::EAX, MAGIC);
    Ok(())
}

pub(super) fn multiboot_2(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, cpu: &mut Cpu) -> Result<()> {
    const MAGIC: u64 = 0x36d7_6289;
    let (mut arena, text) = (Arena::above(image, layout, ram), |text: &str| [text.as_bytes(), &[0]].concat());
    let mut tags = vec![(1, text(&guest.cmdline)), (2, text(LOADER))];
    let sections = section_headers::<FileHeader32<LE>>(&image.file, &mut arena).transpose();
    let sections = sections.or_else(|| section_headers::<FileHeader64<LE>>(&image.file, &mut arena).transpose());
    tags.extend(sections.transpose()?.map(|sections| (9, sections)));
    for it in arena.put_modules(guest)? {
        tags.push((3, [pack(&[(it.start, 4), (it.start + it.size, 4)]), text(it.arguments.trim_start())].concat()));
    }
    tags.push((4, pack(&memory_sizes(layout).map(|size| (size, 4)))));
    let map = memory_map(layout).flat_map(|(start, length, kind)| pack(&[(start, 8), (length, 8), (kind, 8)]));
    tags.push((6, pack(&[(24, 8)]).into_iter().chain(map).collect()));
    tags.extend(screen(image, layout).map(|screen| (8, screen)));
    let mut root_pointer = [0; 36];
    ram.read(ACPI_TABLES, &mut root_pointer);
    tags.extend([(14, root_pointer[..20].into()), (15, root_pointer.into())]);
    let lowest = image.segments.iter().map(|segment| segment.phys.0).min().unwrap_or(0);
    tags.extend([(21, pack(&[(lowest, 4)])), (0, Vec::new())]);

    let mut info = vec![0; 8];
    for (kind, body) in tags {
        info.extend([pack(&[(kind, 4), (8 + body.len() as u64, 4)]), body].concat());
        info.resize(info.len().next_multiple_of(8), 0);
    }
    let size = (info.len() as u32).to_le_bytes();
    info[..4].copy_from_slice(&size);
    cpu.set(Register::EBX, arena.put(&info, PAGE_SIZE)?);
    cpu.set(Register::EAX, MAGIC);
    Ok(())
}

/// The tag of a file of this class. Its tables of symbols and names are loaded, and their headers say where.
fn section_headers<H: FileHeader<Endian = LE>>(file: &[u8], arena: &mut Arena<'_>) -> Result<Option<Vec<u8>>> {
    let Ok(header) = H::parse(file) else { return Ok(None) };
    let sections = header.section_headers(LE, file).unwrap_or_default();
    let (word, size) = (size_of::<H::Word>(), size_of::<H::SectionHeader>());
    let mut tag = pack(&[(sections.len() as u64, 4), (size as u64, 4), (header.e_shstrndx(LE).into(), 4)]);
    for section in sections {
        tag.extend(object::pod::bytes_of(section));
        if matches!(section.sh_type(LE), elf::SHT_SYMTAB | elf::SHT_STRTAB) && section.sh_addr(LE).into() == 0 {
            let (addr, field) =
                (arena.put(section.data(LE, file).unwrap_or_default(), 8)?, tag.len() - size + 8 + word);
            tag[field..field + word].copy_from_slice(&pack(&[(addr, word)]));
        }
    }
    Ok(Some(tag))
}

pub(super) fn pvh(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram, cpu: &mut Cpu) -> Result<()> {
    const MAGIC: u64 = 0x336e_c578;
    const VERSION: u64 = 1;
    let ((modules, mut arena), mut list) = (load_modules(guest, image, layout, ram)?, Vec::new());
    for it in &modules {
        let cmdline = arena.put_text(&(it.path.clone() + &it.arguments))?;
        list.extend(pack(&[(it.start, 8), (it.size, 8), (cmdline, 8), (0, 8)]));
    }
    let map = memory_map(layout).flat_map(|(start, length, kind)| pack(&[(start, 8), (length, 8), (kind, 8)]));
    let start_info = pack(&[
        (MAGIC, 4),
        (VERSION, 4),
        (0, 4),
        (modules.len() as u64, 4),
        (arena.put(&list, 8)?, 8),
        (arena.put_text(&guest.cmdline)?, 8),
        (ACPI_TABLES.0, 8),
        (arena.put(&Vec::from_iter(map), 8)?, 8),
        (memory_map(layout).count() as u64, 8),
    ]);
    cpu.set(Register::EBX, arena.put(&start_info, 8)?);
    Ok(())
}
