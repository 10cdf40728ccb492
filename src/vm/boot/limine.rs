//! The Limine boot protocol: page tables and stacks in the guest's own RAM, and a response to each request.

use std::ops::Range;
use std::time::SystemTime;

use iced_x86::Register;

use super::arena::{Arena, Module};
use super::page_tables::Tables;
use super::start::flat_segments;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::bytes::{little_endian, pack};
use crate::config::{Guest, Machine};
use crate::error::{Result, bail};
use crate::image::limine::{BASE_REVISION, REQUEST, tags};
use crate::image::{Image, VideoMode};
use crate::vm::layout::{ACPI_TABLES, CONVENTIONAL_END, EXTENDED_START, FRAME_BUFFER, HIGH_RAM, Layout};
use crate::vm::{Ram, video_memory};
use crate::x86::paging::entry::{ACCESSED, NO_EXECUTE, PRESENT, WRITABLE};
use crate::x86::{Cpu, Memory, Table, cr0, cr4, efer, flags};

const NEWEST_REVISION: u64 = 6;
/// Where all physical memory is mapped.
const DIRECT_MAP: u64 = 0xffff_8000_0000_0000;
const MIN_STACK: u64 = 64 << 10;
const MAX_REQUESTS: usize = 128;
/// Segments of 16, 32 and 64 bits, for code and for data.
const GDT: [u64; 7] = [
    0,
    0x0000_9b00_0000_ffff,
    0x0000_9300_0000_ffff,
    0x00cf_9b00_0000_ffff,
    0x00cf_9300_0000_ffff,
    0x0020_9b00_0000_0000,
    0x0000_9300_0000_0000,
];
/// Where the other CPUs wait: `1: pause; mov rax, [rdi+16]; test rax, rax; jz 1b; jmp rax`.
const PARKING: [u8; 13] = [0xf3, 0x90, 0x48, 0x8b, 0x47, 0x10, 0x48, 0x85, 0xc0, 0x74, 0xf5, 0xff, 0xe0];

/// Each request by its third word.
const BOOTLOADER_INFO: u64 = 0xf550_38d8_e2a1_202f;
const FIRMWARE_TYPE: u64 = 0x8c2f_75d9_0bef_28a8;
const STACK_SIZE: u64 = 0x224e_f046_0a8e_8926;
const HHDM: u64 = 0x48dc_f1cb_8ad2_b852;
const FRAMEBUFFER: u64 = 0x9d58_27dc_d881_dd75;
const PAGING_MODE: u64 = 0x95c1_a0ed_ab09_44cb;
const MP: u64 = 0x95a6_7b81_9a1b_857e;
const MEMORY_MAP: u64 = 0x67cf_3d9d_378a_806f;
const ENTRY_POINT: u64 = 0x13d8_6c03_5a1c_d3e1;
const EXECUTABLE_FILE: u64 = 0xad97_e90e_83f1_ed67;
const MODULES: u64 = 0x3e7e_2797_02be_32af;
const RSDP: u64 = 0xc5e7_7b6b_397e_7b43;
const DATE_AT_BOOT: u64 = 0x5027_46e1_84c0_88aa;
const EXECUTABLE_ADDRESS: u64 = 0x71ba_7686_3cc5_5f63;
const CMDLINE: u64 = 0x4b16_1536_e598_651e;
/// Offsets in a request.
const KIND: u64 = 16;
const RESPONSE: u64 = 40;
const ARGUMENT: u64 = 48;

/// The kinds of range in the memory map.
const USABLE: u64 = 0;
const RESERVED: u64 = 1;
const ACPI_NVS: u64 = 3;
const RECLAIMABLE: u64 = 5;
const KERNEL_AND_MODULES: u64 = 6;
const VIDEO: u64 = 7;

struct Loader<'a> {
    guest: &'a Guest,
    image: &'a Image,
    layout: &'a Layout,
    /// It goes on from the files into the memory that the kernel may reclaim.
    arena: Arena<'a>,
    requests: Vec<PhysAddr>,
    revision: u64,
    /// Where the kernel starts.
    base: (PhysAddr, VirtAddr),
}

/// The registers of the vCPUs that start at once, and the mode that the display must be in.
pub(super) fn load(guest: &Guest, image: &Image, layout: &Layout, ram: &Ram) -> Result<(Vec<Cpu>, Option<VideoMode>)> {
    let mut requests = tags(&image.segments, REQUEST);
    requests.truncate(MAX_REQUESTS);
    let base = image.segments.iter().map(|it| (it.phys.page(), it.virt.page())).min().unwrap_or_default();
    let arena = Arena::above(image, layout, ram);
    let mut loader = Loader { guest, image, layout, arena, requests, revision: 0, base };
    loader.agree_on_revision()?;
    let modules = loader.arena.put_modules(guest)?;
    let own_file = loader.request(EXECUTABLE_FILE).map(|_| loader.arena.put(&image.file, PAGE_SIZE)).transpose()?;
    let files_end = PhysAddr(loader.arena.reserve(0, PAGE_SIZE)?);
    let video_mode = loader.request(FRAMEBUFFER).filter(|_| layout.machine == Machine::Pc).map(|_| VideoMode::DEFAULT);
    loader.describe_machine(video_mode)?;
    loader.describe_files(own_file, &modules)?;
    let cpus = loader.start_cpus()?;
    loader.describe_memory(files_end, video_mode).map(|()| (cpus, video_mode))
}

impl Loader<'_> {
    fn word(&self, addr: PhysAddr) -> u64 {
        let mut bytes = [0; 8];
        self.arena.ram.read(addr, &mut bytes);
        little_endian(&bytes)
    }

    fn request(&self, kind: u64) -> Option<PhysAddr> {
        self.requests.iter().copied().find(|request| self.word(*request + KIND) == kind)
    }

    fn argument(&self, kind: u64) -> Option<u64> {
        self.request(kind).map(|request| self.word(request + ARGUMENT))
    }

    /// Gives the address at which the kernel finds `words`.
    fn put(&mut self, words: &[u64]) -> Result<u64> {
        Ok(DIRECT_MAP + self.arena.put(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())), 16)?)
    }

    fn put_text(&mut self, text: &str) -> Result<u64> {
        Ok(DIRECT_MAP + self.arena.put_text(text)?)
    }

    /// `fields` follow the response's revision, which is 0.
    fn respond(&mut self, kind: u64, fields: &[u64]) -> Result<()> {
        let Some(request) = self.request(kind) else { return Ok(()) };
        let response = self.put(&[&[0], fields].concat())?;
        self.arena.ram.load(request + RESPONSE, &response.to_le_bytes())
    }

    fn respond_with_list(&mut self, kind: u64, head: &[u64], items: &[u64]) -> Result<()> {
        let list = self.put(items)?;
        self.respond(kind, &[head, &[items.len() as u64, list]].concat())
    }

    fn agree_on_revision(&mut self) -> Result<()> {
        let Some(&tag) = tags(&self.image.segments, BASE_REVISION).first() else { return Ok(()) };
        self.revision = self.word(tag + 16);
        if self.revision > NEWEST_REVISION {
            let (name, asked) = (self.image.path.display(), self.revision);
            bail!(
                "{name} asks for Limine's base revision {asked}, and {NEWEST_REVISION} is the newest that guestflow knows; boot it from an ISO with Limine on it"
            );
        }
        self.arena.ram.load(tag + 8, &pack(&[(self.revision, 8), (0, 8)]))
    }

    fn describe_machine(&mut self, video_mode: Option<VideoMode>) -> Result<()> {
        const BIOS: u64 = 0;
        const FOUR_LEVELS: u64 = 0;
        let loader = [self.put_text("guestflow")?, self.put_text(env!("CARGO_PKG_VERSION"))?];
        let (guest, (physical, linked)) = (self.guest, self.base);
        let responses: [(u64, &[u64]); _] = [
            (BOOTLOADER_INFO, &loader),
            (FIRMWARE_TYPE, &[BIOS]),
            (STACK_SIZE, &[]),
            (ENTRY_POINT, &[]),
            (HHDM, &[DIRECT_MAP]),
            (PAGING_MODE, &[FOUR_LEVELS]),
            (RSDP, &[ACPI_TABLES.0 + if self.revision == 3 { 0 } else { DIRECT_MAP }]),
            (DATE_AT_BOOT, &[SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()]),
            (EXECUTABLE_ADDRESS, &[physical.0, linked.0]),
            (CMDLINE, &[self.put_text(&guest.cmdline)?]),
        ];
        responses.into_iter().try_for_each(|(kind, fields)| self.respond(kind, fields))?;
        let Some(VideoMode { width, height }) = video_mode else { return Ok(()) };
        // 32 bits a pixel of the model RGB, then each colour's size and shift.
        let format = [little_endian(&[32, 0, 1, 8, 16, 8, 8, 8]), 0];
        let size = [DIRECT_MAP + FRAME_BUFFER.0, width.into(), height.into(), 4 * u64::from(width)];
        let frame_buffer = self.put(&[&size[..], &format, &[0; 4]].concat())?;
        self.respond_with_list(FRAMEBUFFER, &[], &[frame_buffer])
    }

    fn put_file(&mut self, Module { start, size, path, arguments }: &Module) -> Result<u64> {
        let path = format!("/{}", path.trim_start_matches("./").trim_start_matches('/'));
        let fields = [0, DIRECT_MAP + start, *size, self.put_text(&path)?, self.put_text(arguments.trim_start())?];
        self.put(&[&fields[..], &[0; 9]].concat())
    }

    fn describe_files(&mut self, own_file: Option<u64>, modules: &[Module]) -> Result<()> {
        if let Some(start) = own_file {
            let (path, size) = (self.image.path.display().to_string(), self.image.file.len() as u64);
            let file = self.put_file(&Module { start, size, path, arguments: self.guest.cmdline.clone() })?;
            self.respond(EXECUTABLE_FILE, &[file])?;
        }
        let files = modules.iter().map(|module| self.put_file(module)).collect::<Result<Vec<_>>>()?;
        if files.is_empty() { Ok(()) } else { self.respond_with_list(MODULES, &[], &files) }
    }

    fn start_cpus(&mut self) -> Result<Vec<Cpu>> {
        let stack_size = self.argument(STACK_SIZE).unwrap_or(0).clamp(MIN_STACK, 1 << 40).next_multiple_of(16);
        let (parking, mut cpus, mut list) = (DIRECT_MAP + self.arena.put(&PARKING, 16)?, Vec::new(), Vec::new());
        let common = Cpu {
            rip: self.argument(ENTRY_POINT).unwrap_or(self.image.entry),
            rflags: flags::FIXED,
            segments: flat_segments(&GDT, 0x28, 0x30),
            cr0: cr0::PE | cr0::ET | cr0::WP | cr0::PG,
            cr3: self.build_page_tables()?,
            cr4: cr4::PAE,
            efer: efer::LME | efer::LMA | efer::NXE,
            gdt: Table { base: VirtAddr(self.put(&GDT)?), limit: size_of_val(&GDT) as u32 - 1 },
            ..Cpu::default()
        };
        for index in 0..if self.request(MP).is_some() { self.guest.cpus.into() } else { 1 } {
            let (mut cpu, info) = (common.clone(), self.put(&[index << 32 | index, 0, 0, 0])?);
            // The stack holds a return address of 0.
            cpu.set(Register::RSP, DIRECT_MAP + self.arena.reserve(stack_size + 16, 16)? + stack_size + 8);
            if index > 0 {
                cpu.rip = parking;
                cpu.set(Register::RDI, info);
            }
            cpus.push(cpu);
            list.push(info);
        }
        self.respond_with_list(MP, &[0], &list).map(|()| cpus)
    }

    fn build_page_tables(&mut self) -> Result<u64> {
        const KERNEL: u64 = PRESENT | WRITABLE | ACCESSED;
        let root = self.arena.reserve(0, PAGE_SIZE)?;
        let mut tables = Tables::new(PhysAddr(root));
        let mut mapped = self.layout.guest_ram();
        // From revision 3 on, kernels map devices themselves, and expect those addresses to be free.
        mapped.push(if self.revision < 3 {
            PhysAddr(0)..HIGH_RAM
        } else {
            FRAME_BUFFER..FRAME_BUFFER + video_memory::SIZE
        });
        for Range { start, end } in mapped.into_iter().rev() {
            tables.map(VirtAddr(DIRECT_MAP + start.0), start, end - start, KERNEL);
            let start = start.max(PhysAddr(PAGE_SIZE));
            tables.map(VirtAddr(start.0), start, if self.revision == 0 { end - start } else { 0 }, KERNEL);
        }
        // Segments that share a page share their rights. Kernels expect small pages.
        let (segments, (physical, linked)) = (&self.image.segments, self.base);
        let size = segments.iter().map(|it| it.phys + it.size - physical).max().unwrap_or(0);
        for offset in (0..size).step_by(PAGE_SIZE as usize) {
            let page = physical + offset;
            let here = || segments.iter().filter(|it| it.phys.page() <= page && page < it.phys + it.size);
            let denied = if here().any(|it| it.writable) { 0 } else { WRITABLE };
            let rights = KERNEL & !denied | if here().any(|it| it.executable) { 0 } else { NO_EXECUTE };
            if here().next().is_some() {
                tables.map(linked + offset, page, PAGE_SIZE, rights);
            }
        }
        self.arena.put(&tables.bytes(), PAGE_SIZE)
    }

    /// It comes last, and itself takes one more page.
    fn describe_memory(&mut self, files_end: PhysAddr, video_mode: Option<VideoMode>) -> Result<()> {
        let own_end = PhysAddr(self.arena.reserve(0, PAGE_SIZE)?) + PAGE_SIZE;
        let (area, frame_size) = (self.layout.area(), |it: VideoMode| 4 * u64::from(it.width) * u64::from(it.height));
        let mut ranges = vec![
            (PhysAddr(PAGE_SIZE)..CONVENTIONAL_END.page(), USABLE),
            (CONVENTIONAL_END.page()..ACPI_TABLES, RESERVED),
            (ACPI_TABLES..EXTENDED_START, ACPI_NVS),
            (EXTENDED_START..self.base.0, USABLE),
            (self.base.0..files_end, KERNEL_AND_MODULES),
            (files_end..own_end, RECLAIMABLE),
            (own_end..area.start, USABLE),
            (area, RESERVED),
        ];
        ranges.extend(video_mode.map(|mode| (FRAME_BUFFER..FRAME_BUFFER + frame_size(mode), VIDEO)));
        ranges.extend(self.layout.guest_ram().into_iter().skip(1).map(|high| (high, USABLE)));
        let entry = |(range, kind): (Range<PhysAddr>, u64)| self.put(&[range.start.0, range.end - range.start, kind]);
        let entries =
            ranges.into_iter().filter(|(range, _)| !range.is_empty()).map(entry).collect::<Result<Vec<_>>>()?;
        self.respond_with_list(MEMORY_MAP, &[], &entries)
    }
}
