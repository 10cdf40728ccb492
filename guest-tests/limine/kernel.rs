//! Checks what a loader of the Limine protocol gives it, paints a pixel, and counts on each of its CPUs.
//!
//! It formats nothing, since the host's `core` would use vector instructions, which the loader leaves switched off.

#![no_std]
#![no_main]

use core::arch::asm;
use core::ffi::CStr;
use core::hint::black_box;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use limine::BaseRevision;
use limine::memory_map::{Entry, EntryType};
use limine::mp::Cpu;
use limine::request::*;

#[path = "../../images/markers/guestflow.rs"]
mod guestflow;

guestflow_jump_space!(32, 128);

macro_rules! in_section {
    ($section:literal: $($name:ident: $kind:ty = $value:expr;)+) => {
        $(#[used] #[unsafe(link_section = $section)] static $name: $kind = $value;)+
    };
}

in_section! { ".decoy": OUTSIDE_THE_MARKERS: HhdmRequest = HhdmRequest::new(); }
in_section! { ".first": FIRST: RequestsStartMarker = RequestsStartMarker::new(); }
in_section! { ".last": LAST: RequestsEndMarker = RequestsEndMarker::new(); }
in_section! { ".requests":
    REVISION: BaseRevision = BaseRevision::new();
    STACK: StackSizeRequest = StackSizeRequest::new().with_size(STACK_SIZE);
    HHDM: HhdmRequest = HhdmRequest::new();
    MEMORY_MAP: MemoryMapRequest = MemoryMapRequest::new();
    ADDRESS: ExecutableAddressRequest = ExecutableAddressRequest::new();
    OWN_FILE: ExecutableFileRequest = ExecutableFileRequest::new();
    CMDLINE: ExecutableCmdlineRequest = ExecutableCmdlineRequest::new();
    MODULES: ModuleRequest = ModuleRequest::new();
    FRAME_BUFFER: FramebufferRequest = FramebufferRequest::new();
    RSDP: RsdpRequest = RsdpRequest::new();
    MP: MpRequest = MpRequest::new();
}

const STACK_SIZE: u64 = 256 << 10;
const STEPS: u64 = 20;

static TOTAL: AtomicU64 = AtomicU64::new(0);
static FINISHED: AtomicU64 = AtomicU64::new(0);
/// A position-independent kernel finds it only once it has been relocated.
static COUNT: extern "C" fn(u64, u64) -> u64 = count;

fn out(port: u16, byte: u8) {
    unsafe { asm!("out dx, al", in("dx") port, in("al") byte) }
}

fn print(bytes: &[u8]) {
    bytes.iter().for_each(|byte| out(0x3f8, *byte));
}

fn print_line(text: &CStr) {
    print(text.to_bytes());
    print(b"\n");
}

fn report(name: &str, value: u64) {
    print(name.as_bytes());
    print(b"=0x");
    (0..16).rev().for_each(|digit| out(0x3f8, b"0123456789abcdef"[(value >> (4 * digit) & 15) as usize]));
    print(b"\n");
}

fn exit(code: u8) -> ! {
    loop {
        out(0xf4, code);
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    report("failed_at_line", info.location().map_or(0, |at| at.line().into()));
    exit(1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn strlen(text: *const u8) -> usize {
    (0..).find(|index| unsafe { text.add(*index).read_volatile() } == 0).unwrap()
}

fn direct(physical: u64) -> *mut u64 {
    (HHDM.get_response().unwrap().offset() + physical) as *mut u64
}

fn regions() -> &'static [&'static Entry] {
    MEMORY_MAP.get_response().unwrap().entries()
}

/// Whether the byte at `addr` in the direct map is in a region of this `kind`.
fn lies_in(kind: EntryType, addr: u64) -> bool {
    let physical = addr - direct(0) as u64;
    regions().iter().any(|it| it.entry_type == kind && it.base <= physical && physical < it.base + it.length)
}

/// The entry of the last page table that maps `addr`.
fn page_entry(addr: u64) -> u64 {
    let mut entry: u64;
    unsafe { asm!("mov {}, cr3", out(reg) entry) };
    for shift in [39, 30, 21, 12] {
        let table = direct(entry & 0xf_ffff_ffff_f000);
        assert!(lies_in(EntryType::BOOTLOADER_RECLAIMABLE, table as u64));
        entry = unsafe { *table.add((addr >> shift & 511) as usize) };
    }
    entry
}

fn check_memory() {
    let (mut end, mut ram) = (0, 0);
    for region in regions() {
        assert!(region.base >= end);
        end = region.base + region.length;
        let kind = region.entry_type;
        if kind == EntryType::USABLE {
            assert!((region.base | region.length) % 4096 == 0);
            for word in [direct(region.base), direct(end - 8)] {
                unsafe { word.write_volatile(end) };
                assert!(unsafe { word.read_volatile() } == end);
            }
        }
        let is_loaded = kind == EntryType::BOOTLOADER_RECLAIMABLE || kind == EntryType::EXECUTABLE_AND_MODULES;
        ram += if is_loaded || kind == EntryType::USABLE { region.length } else { 0 };
    }
    report("ram", ram);
    report("top", end);

    let (address, code) = (ADDRESS.get_response().unwrap(), *black_box(&COUNT) as usize as u64);
    let alias = direct(code - address.virtual_base() + address.physical_base());
    assert!(lies_in(EntryType::EXECUTABLE_AND_MODULES, alias as u64));
    assert!(unsafe { alias.read_unaligned() == (code as *const u64).read_unaligned() });
    report("base", address.virtual_base());
    // Whether it can be written, and whether it cannot be run.
    let rights = |addr: u64| page_entry(addr) & (1 << 63 | 2);
    assert!(rights(code) == 0 && rights(b"constant".as_ptr() as u64) == 1 << 63);
    assert!(rights(&raw const TOTAL as u64) == 1 << 63 | 2);
}

fn show_files() {
    print(b"cmdline: ");
    print_line(CMDLINE.get_response().unwrap().cmdline());
    for module in MODULES.get_response().unwrap().modules() {
        assert!(lies_in(EntryType::EXECUTABLE_AND_MODULES, module.addr() as u64) && module.addr() as u64 % 4096 == 0);
        print_line(module.path());
        print_line(module.string());
        print(unsafe { core::slice::from_raw_parts(module.addr(), module.size() as usize) });
    }
    let own = OWN_FILE.get_response().unwrap().file();
    assert!(unsafe { *own.addr().cast::<u32>() } == u32::from_le_bytes(*b"\x7fELF"));
    report("file_size", own.size());
}

fn paint() {
    let screen = FRAME_BUFFER.get_response().unwrap().framebuffers().next().unwrap();
    assert!(screen.bpp() == 32 && lies_in(EntryType::FRAMEBUFFER, screen.addr() as u64));
    let orange = 0xff << screen.red_mask_shift() | 0x80 << screen.green_mask_shift();
    unsafe { screen.addr().add(screen.pitch() as usize).cast::<u32>().add(2).write_volatile(orange) };
    report("width", screen.width());
    report("height", screen.height());
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count(cpu: u64, step: u64) -> u64 {
    TOTAL.fetch_add(black_box(cpu) * 1000 + step, SeqCst)
}

unsafe extern "C" fn work(cpu: &Cpu) -> ! {
    let local = 0u8;
    let top = black_box(&raw const local) as u64;
    assert!(lies_in(EntryType::BOOTLOADER_RECLAIMABLE, top));
    assert!(lies_in(EntryType::BOOTLOADER_RECLAIMABLE, top - STACK_SIZE + 4096));
    assert!(core::arch::x86_64::__cpuid(1).ebx >> 24 == cpu.lapic_id);
    assert!(spurious_vector_register() == 0x1ff);
    (0..STEPS).for_each(|step| _ = black_box(&COUNT)(cpu.lapic_id.into(), step));
    let cpus = MP.get_response().unwrap().cpus().len() as u64;
    if FINISHED.fetch_add(1, SeqCst) + 1 == cpus {
        report("cpus", cpus);
        report("steps", STEPS);
        report("total", TOTAL.load(SeqCst));
        exit(0);
    }
    loop {
        unsafe { asm!("hlt") };
    }
}

/// Switches the local APIC to the mode that needs no mapping.
fn spurious_vector_register() -> u32 {
    let value;
    unsafe {
        asm!("rdmsr", "or eax, 0x400", "wrmsr", in("ecx") 0x1b, out("eax") _, out("edx") _);
        asm!("rdmsr", in("ecx") 0x80f, out("eax") value, out("edx") _);
    }
    value
}

#[unsafe(no_mangle)]
extern "C" fn entry() -> ! {
    assert!(REVISION.is_supported() && OUTSIDE_THE_MARKERS.get_response().is_none() && STACK.get_response().is_some());
    check_memory();
    show_files();
    paint();
    report("rsdp", RSDP.get_response().unwrap().address() as u64);
    let mp = MP.get_response().unwrap();
    let is_first = |cpu: &&&Cpu| cpu.lapic_id == mp.bsp_lapic_id();
    mp.cpus().iter().filter(|cpu| !is_first(cpu)).for_each(|cpu| cpu.goto_address.write(work));
    unsafe { work(mp.cpus().iter().find(is_first).unwrap()) }
}
