//! The memory of stubs and logs as the guest sees it, and the layout of a log.
//!
//! Only its own vCPU writes a log, but the guest can reach it all the same, so nothing in it is trusted. The cursor, the
//! counters and each entry's tag have values that a stray write is unlikely to leave, which shows damage at no cost to a stub.

use std::ops::Range;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::probe::plan::Environment;
use crate::vm::{LARGE_PAGE, Layout, OWN_LOG, Ram};
use crate::x86::paging::entry::{ACCESSED, DIRTY, LARGE, NO_EXECUTE, PRESENT, WRITABLE};
use crate::x86::{Cpu, Memory};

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

/// Memory that the VMM's page tables map, as it lies, for the whole run.
pub(super) struct Readable {
    /// It lacks the first page if reading that counts as a fault.
    pub low_ram: Range<u64>,
    /// The first vCPU's stack, the distance from each to the next, and how many there are.
    pub stack: Range<u64>,
    pub stride: u64,
    pub stacks: u64,
}

impl Readable {
    fn new(layout: &Layout, cpu: &Cpu) -> Self {
        let (start, stack) = (if layout.is_null(cpu, VirtAddr(0)) { PAGE_SIZE } else { 0 }, layout.stack(0));
        let (stride, stacks) = (layout.stack(1).start - stack.start, layout.vcpus.into());
        Self { low_ram: start..layout.area().start.0, stack: stack.start.0..stack.end.0, stride, stacks }
    }
}

pub(super) struct StubRegion {
    pub environment: Environment,
    pub code: Range<VirtAddr>,
    /// For Linux the first vCPU's log, else each vCPU's own.
    pub log: VirtAddr,
    pub log_size: u64,
    pub readable: Readable,
    /// The registers that no stub logs.
    pub template: Cpu,
}

impl StubRegion {
    /// Makes empty logs. Linux gets the region in its page tables now; other guests have had it from their start.
    pub fn map(environment: Environment, cpu: &Cpu, layout: &Layout, ram: &Ram) -> Self {
        let (code, start) = (layout.generated_code(), layout.generated_code_address());
        let (log_size, template) = (layout.log_size(), cpu.clone());
        let (addresses, readable) = (start..start + (code.end - code.start), Readable::new(layout, cpu));
        let mut region = Self { environment, code: addresses, log: OWN_LOG, log_size, readable, template };
        if let Environment::Linux { root, last_table, .. } = environment {
            let pages = [code.start.0, code.start.0 + LARGE_PAGE, layout.log(0).0 | WRITABLE | DIRTY | NO_EXECUTE];
            for (index, page) in (LINUX_HOLE.0 / LARGE_PAGE % 512..).zip(pages) {
                let mut old = [0; 8];
                if ram.read(last_table + 8 * index, &mut old) && old == [0; 8] {
                    ram.write(last_table + 8 * index, &(page | PRESENT | ACCESSED | LARGE).to_le_bytes());
                }
            }
            region.log = LINUX_HOLE + 2 * LARGE_PAGE;
            (region.code, region.template.cr3) = (LINUX_HOLE..region.log, root.0);
        }
        for log in (0..layout.vcpus).map(|vcpu| layout.log(vcpu)) {
            ram.write(log + COUNTERS, &NO_HITS.to_le_bytes().repeat(region.counters()));
            region.reset_log(ram, log);
        }
        region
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
