//! Every guest-physical address that the VMM chooses.
//!
//! ```text
//! 0x0          the guest's RAM, up to 3 GiB; boot information at 0x9000, ACPI tables at 0xe0000
//! end of RAM   the VMM's area: a gap of 2 MiB, stubs, IDT, page tables,
//!              and per vCPU a GDT and TSS, a scratch page and two stacks
//!              then, at a multiple of 2 MiB, the code of jump probes and a log per vCPU
//! 0xfd000000   on a PC the frame buffer, and below it the other PCI devices, until firmware moves them
//! 0xfe000000   on `micro`, the disk's registers
//! 0xfec00000   I/O APIC, local APIC, KVM's own pages
//! below 4 GiB  the firmware's ROM
//! 4 GiB        the rest of the guest's RAM
//! ```
//! The VMM's area is not part of the RAM that the guest is told of, yet a guest that maps low memory keeps it in reach.
//! Only the stacks are the guest's to write. Firmware needs nothing of that area, and so its machine has none.

use std::ops::Range;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::config::{CpuMode, Guest, Machine};
use crate::error::Result;
use crate::image::{Image, Protocol};
use crate::x86::{Cpu, Segment};

pub(super) const BOOT_INFO: PhysAddr = PhysAddr(0x9000);
pub(super) const CONVENTIONAL_END: PhysAddr = PhysAddr(0x9_fc00);
pub(super) const ACPI_TABLES: PhysAddr = PhysAddr(0xe_0000);
pub(super) const REAL_MODE_STUBS: PhysAddr = PhysAddr(0xf_0000);
pub(super) const MP_TABLE: PhysAddr = PhysAddr(0xf_8000);
pub(super) const EXTENDED_START: PhysAddr = PhysAddr(0x10_0000);
const LOW_RAM_LIMIT: u64 = 0xc000_0000;
pub(super) const FRAME_BUFFER: PhysAddr = PhysAddr(0xfd00_0000);
pub(super) const IO_APIC: u32 = 0xfec0_0000;
pub(super) const LOCAL_APIC: u32 = 0xfee0_0000;
/// A page table and a TSS, with which some hosts run real mode.
pub(super) const KVM_PAGES: Range<PhysAddr> = PhysAddr(0xfeff_c000)..PhysAddr(0xff00_0000);
pub(super) const HIGH_RAM: PhysAddr = PhysAddr(1 << 32);

const GAP_SIZE: u64 = LARGE_PAGE;
const PAGE_TABLES_SIZE: u64 = 8 << 20;
const STACK_SIZE: u64 = 1 << 20;
const PER_VCPU_SIZE: u64 = 6 * PAGE_SIZE + STACK_SIZE;
pub(crate) const LARGE_PAGE: u64 = 2 << 20;
const GENERATED_CODE_SIZE: u64 = 16 << 20;

/// Where each vCPU of a guest that keeps the VMM's page tables sees its own log.
pub(crate) const OWN_LOG: VirtAddr = VirtAddr(0x7e80_0000_0000);

/// Each vector's handler in the VMM's IDT is an `out` to this port. Its address tells the vector.
pub(super) const STUB_PORT: u16 = 0xeb;
pub(super) const STUB_SIZE: u64 = 4;
pub(super) const RETURN_STUB: u64 = 256;
pub(super) const TSS_SELECTOR: u16 = 0x28;
pub(super) const TSS_SIZE: u32 = 104;
/// All zeros, which opens every port to ring 3 on hosts that ignore IOPL.
const PORT_BITMAP_SIZE: u32 = 0x2001;

pub(super) enum Stub {
    Vector(u8),
    /// The image's entry point has returned.
    Return,
}

/// What is known of a guest from its code, before it runs.
#[derive(Clone, Copy, Default)]
pub(crate) struct GuestTraits {
    /// It may get jump probes whose stubs lie in the VMM's memory, or in memory that it has set aside itself.
    pub has_jumps: bool,
    pub has_jump_space: bool,
    /// Its exceptions may go to handlers of its own.
    pub has_own_idt: bool,
    /// It uses cr3, so a write to the page tables that it was given is no accident.
    pub edits_page_tables: bool,
}

pub(crate) struct Layout {
    memory: u64,
    pub vcpus: u32,
    pub machine: Machine,
    pub(super) rom: Option<Range<PhysAddr>>,
    /// Where the guest's low RAM ends.
    area: PhysAddr,
    pub(super) image_has_page_zero: bool,
    pub traits: GuestTraits,
    /// The guest starts on the VMM's page tables.
    has_page_tables: bool,
    /// Where the image's code starts.
    text: VirtAddr,
}

impl Layout {
    pub fn new(guest: &Guest, image: &Image, traits: GuestTraits) -> Result<Self> {
        let text = image.segments.iter().find(|segment| segment.executable);
        let text = text.map(|segment| segment.virt).unwrap_or_default();
        let area = PhysAddr(guest.memory.min(LOW_RAM_LIMIT));
        let image_has_page_zero = image.segments.iter().any(|segment| segment.virt.0 < PAGE_SIZE);
        let has_page_tables =
            matches!(image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long) | Protocol::Linux);
        let rom = image.segments.last().filter(|_| image.protocol == Protocol::Firmware).map(|it| it.phys..HIGH_RAM);
        let (memory, vcpus, machine) = (guest.memory, guest.cpus, image.machine(guest)?);
        Ok(Self { memory, vcpus, machine, rom, area, image_has_page_zero, traits, has_page_tables, text })
    }

    /// The RAM that is the guest's to use.
    pub(super) fn guest_ram(&self) -> Vec<Range<PhysAddr>> {
        let ranges = [PhysAddr(0)..self.area, HIGH_RAM..HIGH_RAM + (self.memory - self.area.0)];
        ranges.into_iter().filter(|range| !range.is_empty()).collect()
    }

    /// All memory, with the VMM's area or the ROM.
    pub fn regions(&self) -> Vec<Range<PhysAddr>> {
        let mut regions = self.guest_ram();
        regions[0].end = self.area().end;
        regions.splice(1..1, self.rom.clone());
        regions
    }

    pub fn area(&self) -> Range<PhysAddr> {
        self.area..if self.rom.is_some() { self.area } else { self.generated_code().end + LARGE_PAGE }
    }

    pub fn generated_code(&self) -> Range<PhysAddr> {
        let start = PhysAddr(self.gdt(self.vcpus).0.next_multiple_of(LARGE_PAGE));
        start..start + GENERATED_CODE_SIZE
    }

    /// Where the VMM's page tables map it, which must be within a near jump of the image: perhaps below zero.
    pub fn generated_code_address(&self) -> VirtAddr {
        const REACH: u64 = 3 << 29;
        let own = VirtAddr(self.generated_code().start.0);
        if own.0.abs_diff(self.text.0) < REACH { own } else { self.text.back(REACH).page() }
    }

    pub fn log_size(&self) -> u64 {
        LARGE_PAGE / u64::from(self.vcpus.next_power_of_two())
    }

    pub fn log(&self, vcpu: u32) -> PhysAddr {
        self.generated_code().end + u64::from(vcpu) * self.log_size()
    }

    fn logs(&self) -> Range<PhysAddr> {
        self.log(0)..self.area().end
    }

    pub(super) fn stubs(&self) -> PhysAddr {
        self.area + GAP_SIZE
    }

    pub(super) fn idt(&self) -> PhysAddr {
        self.stubs() + PAGE_SIZE
    }

    pub(super) fn page_tables(&self) -> Range<PhysAddr> {
        let start = self.idt() + PAGE_SIZE;
        start..start + PAGE_TABLES_SIZE
    }

    pub(super) fn gdt(&self, vcpu: u32) -> PhysAddr {
        self.page_tables().end + u64::from(vcpu) * PER_VCPU_SIZE
    }

    pub(super) fn task_state(&self, vcpu: u32) -> Segment {
        const PRESENT_AND_BUSY: u16 = 0x8b;
        let (base, limit) = (self.gdt(vcpu).0 + 0x100, TSS_SIZE + PORT_BITMAP_SIZE - 1);
        Segment { selector: TSS_SELECTOR, base, limit, attributes: PRESENT_AND_BUSY }
    }

    /// A page in which `vcpu` can run a copy of an instruction.
    pub fn scratch(&self, vcpu: u32) -> PhysAddr {
        self.gdt(vcpu) + 3 * PAGE_SIZE
    }

    /// Exceptions get a stack of their own, so that they spare the red zone and survive a stack overflow.
    pub(super) fn exception_stack_top(&self, vcpu: u32) -> PhysAddr {
        self.stack_guard(vcpu)
    }

    pub(super) fn stack_guard(&self, vcpu: u32) -> PhysAddr {
        self.gdt(vcpu) + 5 * PAGE_SIZE
    }

    pub(super) fn stack_top(&self, vcpu: u32) -> PhysAddr {
        self.gdt(vcpu + 1)
    }

    /// The stack that `vcpu` starts on.
    pub fn stack(&self, vcpu: u32) -> Range<PhysAddr> {
        self.stack_guard(vcpu) + PAGE_SIZE..self.stack_top(vcpu)
    }

    fn stacks(&self) -> impl Iterator<Item = Range<PhysAddr>> {
        (0..self.vcpus).flat_map(|vcpu| {
            let guard = self.stack_guard(vcpu);
            [guard.back(PAGE_SIZE)..guard, self.stack(vcpu)]
        })
    }

    /// What the VMM's area has besides the stacks and `open`, in order.
    fn area_without(&self, open: impl IntoIterator<Item = Range<PhysAddr>>) -> Vec<Range<PhysAddr>> {
        let mut open = Vec::from_iter(self.stacks().chain(open));
        open.sort_by_key(|range| range.start);
        let starts = [self.area].into_iter().chain(open.iter().map(|range| range.end));
        let ends = open.iter().map(|range| range.start).chain([self.area().end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect()
    }

    /// What the guest may not write, by whatever address.
    ///
    /// Page tables that are in use cannot be among it, since nested paging counts every walk as a write.
    pub fn write_protected(&self) -> Vec<Range<PhysAddr>> {
        let open = [self.has_page_tables.then(|| self.page_tables()), self.traits.has_jumps.then(|| self.logs())];
        if self.rom.is_some() { Vec::new() } else { self.area_without(open.into_iter().flatten()) }
    }

    /// What the VMM's page tables map read-only at its own address. Stubs reach their log by another.
    ///
    /// A page fault names its instruction on every host, but would go to a guest's own handler. So for such a guest, only
    /// what [`Self::write_protected`] leaves out is mapped so.
    pub(super) fn mapped_read_only(&self) -> Vec<Range<PhysAddr>> {
        let GuestTraits { has_jumps, has_own_idt, edits_page_tables, .. } = self.traits;
        if !has_own_idt {
            return self.area_without(edits_page_tables.then(|| self.page_tables()));
        }
        let unprotected = [(!edits_page_tables).then(|| self.page_tables()), has_jumps.then(|| self.logs())];
        unprotected.into_iter().flatten().collect()
    }

    /// Whether `addr` lies in the RAM that the guest is told of, or in its ROM.
    pub fn is_guest_ram(&self, addr: PhysAddr) -> bool {
        let high_start = self.rom.as_ref().map_or(HIGH_RAM, |rom| rom.start);
        addr < self.area || (high_start..HIGH_RAM + (self.memory - self.area.0)).contains(&addr)
    }

    /// The memory that the guest may know of: its RAM, its ROM, and the tables and stacks that it was started with.
    pub fn known_to_guest(&self) -> Vec<Range<PhysAddr>> {
        let starts = [self.stubs()].into_iter().chain((0..self.vcpus).map(|vcpu| self.scratch(vcpu) + PAGE_SIZE));
        let ends = (0..self.vcpus).map(|vcpu| self.scratch(vcpu)).chain([self.gdt(self.vcpus)]);
        let given = starts.zip(ends).map(|(start, end)| start..end).filter(|_| self.rom.is_none());
        self.guest_ram().into_iter().chain(self.rom.clone()).chain(given).collect()
    }

    /// What lies at `addr`, if that is not the guest's to write.
    pub fn describe_reserved(&self, addr: PhysAddr) -> Option<&'static str> {
        if !self.area().contains(&addr) || self.stacks().any(|stack| stack.contains(&addr)) {
            None
        } else if addr < self.stubs() {
            Some("past the end of RAM")
        } else if (0..self.vcpus).any(|vcpu| addr.page() == self.stack_guard(vcpu)) {
            Some("below the stack")
        } else {
            Some("in guestflow's own memory")
        }
    }

    /// Whether `cpu` still runs on the page tables and the IDT that the VMM supplied.
    pub fn supplies_tables(&self, cpu: &Cpu) -> bool {
        cpu.is_long_mode() && self.page_tables().contains(&cpu.page_table_root()) && cpu.idt.base.0 == self.idt().0
    }

    /// Whether `addr` is a null pointer, which only the VMM's identity mapping makes readable.
    pub fn is_null(&self, cpu: &Cpu, addr: VirtAddr) -> bool {
        addr.0 < PAGE_SIZE && !self.image_has_page_zero && self.page_tables().contains(&cpu.page_table_root())
    }

    /// Whether `addr` is in one of the stubs that the VMM's vectors lead to.
    pub fn is_vector_stub(&self, cpu: &Cpu, addr: VirtAddr) -> bool {
        matches!(self.stub_at(cpu, addr), Some(Stub::Vector(_)))
    }

    pub(super) fn stub_at(&self, cpu: &Cpu, addr: VirtAddr) -> Option<Stub> {
        let stubs = if cpu.is_protected() { self.stubs() } else { REAL_MODE_STUBS };
        match (addr - VirtAddr(stubs.0)) / STUB_SIZE {
            _ if self.rom.is_some() => None,
            RETURN_STUB => Some(Stub::Return),
            index => index.try_into().ok().map(Stub::Vector),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stacks_and_what_the_cpu_must_write_stay_open() {
        for (protocol, has_jumps) in [(Protocol::Elf64, true), (Protocol::Linux, true), (Protocol::Multiboot, false)] {
            let guest = Guest { cpus: 3, memory: (5 << 20) + PAGE_SIZE, ..Guest::default() };
            let traits = GuestTraits { has_jumps, has_own_idt: true, ..GuestTraits::default() };
            let layout = Layout::new(&guest, &Image::new(protocol, 0, Vec::new()), traits).unwrap();
            let (protected, read_only) = (layout.write_protected(), layout.mapped_read_only());
            let mut open_pages = 0;
            for page in (guest.memory..layout.area().end.0).step_by(PAGE_SIZE as usize).map(PhysAddr) {
                let [is_protected, is_read_only] =
                    [&protected, &read_only].map(|it| it.iter().any(|it| it.contains(&page)));
                let is_closed = is_protected || is_read_only && protocol != Protocol::Multiboot;
                assert_eq!(is_closed, layout.describe_reserved(page).is_some(), "{protocol:?} at {page}");
                open_pages += u64::from(!is_closed);
            }
            assert_eq!(open_pages, 3 * (256 + 1), "each vCPU has a stack of 1 MiB, and a page for exceptions");
            assert_eq!(layout.describe_reserved(PhysAddr(guest.memory - 1)), None);
        }
    }
}
