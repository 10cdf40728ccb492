//! The memory of stubs and logs as the guest sees it, and the layout of a log.
//!
//! Only its own vCPU writes a log, but the guest can reach it all the same, so nothing in it is trusted. The cursor, the
//! counters and each entry's tag have values that a stray write is unlikely to leave, which shows damage at no cost to a stub.

use std::ops::Range;

use iced_x86::Code;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::probe::plan::{Environment, GuestCode, JumpSpace, Obstacle, first_obstacle};
use crate::vm::{self, LARGE_PAGE, Layout, OWN_LOG, Ram};
use crate::x86::paging::entry::{ACCESSED, DIRTY, LARGE, NO_EXECUTE, PRESENT, WRITABLE};
use crate::x86::{Bitness, Cpu, Memory, paging};

/// A stub compares each pointer with the bounds of so many segments at most.
const MAX_SEGMENTS: usize = 4;

/// Linux uses nothing above this. Its very last page must stay unmapped, for error pointers to fault.
const LINUX_HOLE: VirtAddr = VirtAddr(0xffff_ffff_ff80_0000);

/// Where the next entry goes, from the [`StubRegion::limit`]. So it is negative while there is room, and a stub takes a trap at once
/// if it is anything else.
pub(super) const CURSOR: u64 = 0;
/// A byte that is 1 while a stub that could be interrupted has the log.
pub(super) const BUSY: u64 = 8;
/// The guest's IF, while a stub keeps interrupts off across an instruction.
pub(super) const INTERRUPT_FLAG: u64 = 12;
/// The registers that a stub has borrowed.
pub(super) const SAVED: u64 = 16;
/// Operands of a condition that wait their turn.
pub(super) const SPILLED: u64 = 128;
/// Words that count hits with no record. They fill the first quarter, and entries the rest.
pub(super) const COUNTERS: u64 = 512;
/// What a counter starts from.
pub(super) const NO_HITS: u64 = 0x5b5a_c3a7_9e37_79b9;
/// Room past the limit, for the entries of the hit that reaches it.
pub(super) const SLACK: u64 = 4096;

/// Before its first stub, the code has two words that the guest cannot write: the start and the end of the probed pages.
pub(super) const FIRST_STUB: u64 = 16;

/// The memory that stays mapped for the whole run.
pub(super) enum Readable {
    Vmm(VmmMemory),
    /// The data of the guest's image.
    Image(Vec<Range<VirtAddr>>),
}

/// Memory that the VMM's page tables map as it lies.
pub(super) struct VmmMemory {
    /// It lacks the first page if reading that counts as a fault.
    pub low_ram: Range<u64>,
    /// The first vCPU's stack, the distance from each to the next, and how many there are.
    pub stack: Range<u64>,
    pub stride: u64,
    pub stacks: u64,
}

impl VmmMemory {
    fn new(layout: &Layout, cpu: &Cpu) -> Self {
        let (start, stack) = (if layout.is_null(cpu, VirtAddr(0)) { PAGE_SIZE } else { 0 }, layout.stack(0));
        let (stride, stacks) = (layout.stack(1).start - stack.start, layout.vcpus.into());
        Self { low_ram: start..layout.area().start.0, stack: stack.start.0..stack.end.0, stride, stacks }
    }
}

pub(super) struct StubRegion {
    pub environment: Environment,
    pub bitness: Bitness,
    pub code: Range<VirtAddr>,
    /// On the VMM's page tables each vCPU's own log, else the first's.
    pub log: VirtAddr,
    pub log_size: u64,
    /// Where the code and the first log lie.
    physical: [PhysAddr; 2],
    /// The instruction that tells a stub its vCPU, if it needs one.
    pub reads_vcpu_id: Option<Code>,
    pub readable: Readable,
    /// The registers that no stub logs. Stubs serve only its ring.
    pub template: Cpu,
}

impl StubRegion {
    /// Makes empty logs. Linux gets the region in its page tables now; other guests have had it from their start.
    pub fn map(guest: &GuestCode, cpu: &Cpu, layout: &Layout, ram: &Ram) -> Result<Self, Obstacle> {
        let (code, start) = (layout.generated_code(), layout.generated_code_address());
        let mut region = Self {
            environment: guest.environment?,
            bitness: guest.program.bitness(),
            code: start..start + (code.end - code.start),
            log: OWN_LOG,
            log_size: layout.log_size(),
            physical: [code.start, layout.log(0)],
            reads_vcpu_id: None,
            readable: Readable::Vmm(VmmMemory::new(layout, cpu)),
            template: cpu.clone(),
        };
        match region.environment {
            Environment::Linux { root, last_table, .. } => region.move_to_linux(root, last_table, ram),
            Environment::OwnTables(space) => {
                region.move_to(space, layout, ram)?;
                region.readable = Readable::Image(guest.data().take(MAX_SEGMENTS).collect());
                let is_open = |page| paging::walk(cpu, ram, VirtAddr(page)).is_ok_and(|it| it.allows(cpu, 3, false));
                let mut pages =
                    guest.data().flat_map(|data| (data.start.page().0..data.end.0).step_by(PAGE_SIZE as usize));
                first_obstacle([(
                    cpu.ring() == 3 && !pages.all(is_open),
                    "it runs in ring 3, where not all data can be read",
                )])?;
            }
            Environment::VmmTables | Environment::OwnIdt => {}
        }
        for log in (0..layout.vcpus).map(|vcpu| region.log_of(vcpu)) {
            ram.write(log + COUNTERS, &NO_HITS.to_le_bytes().repeat(region.counters()));
            region.reset_log(ram, log);
        }
        Ok(region)
    }

    fn move_to_linux(&mut self, root: PhysAddr, last_table: PhysAddr, ram: &Ram) {
        let [code, logs] = self.physical.map(|start| start.0);
        let pages = [code, code + LARGE_PAGE, logs | WRITABLE | DIRTY | NO_EXECUTE];
        for (index, page) in (LINUX_HOLE.0 / LARGE_PAGE % 512..).zip(pages) {
            let mut old = [0; 8];
            if ram.read(last_table + 8 * index, &mut old) && old == [0; 8] {
                ram.write(last_table + 8 * index, &(page | PRESENT | ACCESSED | LARGE).to_le_bytes());
            }
        }
        self.log = LINUX_HOLE + 2 * LARGE_PAGE;
        (self.code, self.template.cr3) = (LINUX_HOLE..self.log, root.0);
    }

    fn move_to(&mut self, space: JumpSpace, layout: &Layout, ram: &Ram) -> Result<(), Obstacle> {
        let cpu = &self.template;
        let locate = |start: VirtAddr, size: u64, allows: &dyn Fn(&paging::Mapping) -> bool| {
            let first = paging::translate(cpu, ram, start)?;
            let is_usable = |offset| {
                let found = paging::walk(cpu, ram, start + offset).ok().filter(allows).map(|it| it.phys);
                found == Some(first + offset)
                    && layout.is_guest_ram(first + offset)
                    && !ram.is_read_only(first + offset)
            };
            (0..size).step_by(PAGE_SIZE as usize).all(is_usable).then_some(first)
        };
        let code = locate(space.stubs, space.stubs_size, &|it| it.allows_fetch(cpu, cpu.ring()));
        let logs = locate(space.logs, space.log_size * u64::from(space.vcpus), &|it| it.allows(cpu, cpu.ring(), true));
        let both = code.zip(logs).ok_or("its jump space is not mapped in one piece, to be run and to be written")?;
        if space.vcpus > 1 {
            self.reads_vcpu_id = Some(vm::vcpu_id_reader().ok_or("the vCPUs have neither `rdpid` nor `rdtscp`")?);
        }
        (self.physical, self.code) = (both.into(), space.stubs..space.stubs + space.stubs_size);
        (self.log, self.log_size) = (space.logs, space.log_size);
        Ok(())
    }

    /// Where the generated code at `addr` lies.
    pub fn physical(&self, addr: VirtAddr) -> PhysAddr {
        self.physical[0] + (addr - self.code.start)
    }

    pub fn log_of(&self, vcpu: u32) -> PhysAddr {
        self.physical[1] + u64::from(vcpu) * self.log_size
    }

    pub fn reset_log(&self, ram: &Ram, log: PhysAddr) {
        ram.write(log + CURSOR, &self.room().wrapping_neg().to_le_bytes());
        ram.write(log + BUSY, &[0]);
    }

    pub fn first_entry(&self) -> u64 {
        self.log_size / 4
    }

    /// The offset from which a log counts as full.
    pub fn limit(&self) -> u64 {
        self.log_size - SLACK
    }

    pub fn room(&self) -> u64 {
        self.limit() - self.first_entry()
    }

    pub fn counters(&self) -> usize {
        ((self.first_entry() - COUNTERS) / 8) as usize
    }
}
