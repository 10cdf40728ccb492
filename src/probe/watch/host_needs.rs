//! The pages that a host which emulates ring 0 must itself be able to access, and that so cannot be watched.
//!
//! It makes no exit when it fails to push an interrupt's frame or to mark a page-table entry, but gives the guest a fault.

use iced_x86::{Instruction, Mnemonic, Register};

use super::table::Watches;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::patch::{Location, Patches, StopReason, View};
use crate::probe::places::Places;
use crate::vm::{Hold, Pause};
use crate::x86::{Cpu, paging};

pub(crate) struct HostNeeds<'a> {
    pub pause: &'a Pause,
    pub patches: &'a Patches,
    pub watches: &'a Watches,
}

/// Whether `instruction` may bring other page tables into use, or by going to ring 3 the stack that the TSS names.
fn brings_pages_into_use(instruction: &Instruction) -> bool {
    use Mnemonic::{Iretd, Iretq, Mov, Sysexit, Sysretq};
    matches!(instruction.mnemonic(), Iretd | Iretq | Sysretq | Sysexit)
        || instruction.mnemonic() == Mov && matches!(instruction.op0_register(), Register::CR0 | Register::CR3)
}

impl HostNeeds<'_> {
    /// Watchpoints have just been armed. Puts stops where the needs may change.
    pub fn begin(&self, hold: &Hold<'_>, places: &Places, cpu: &Cpu) -> Result<()> {
        for program in places.modules().iter().chain([&places.program]) {
            let found = program.find_instructions(brings_pages_into_use).into_iter();
            let is_new = |(addr, phys): &(_, _)| !self.patches.reasons(*phys, *addr).contains(&StopReason::PageUse);
            let found = Vec::from_iter(found.filter_map(|addr| Some((addr, program.physical(addr)?))).filter(is_new));
            self.patches.add(hold, found.into_iter().map(|(_, phys)| (Location::Memory(phys), StopReason::PageUse)))?;
        }
        self.in_the_way(cpu).into_iter().try_for_each(|(page, why)| self.watches.refuse(hold, page, &why))
    }

    /// Ends the watchpoints that are in the way of `cpu`.
    pub fn check(&self, cpu: &Cpu) -> Result<()> {
        self.in_the_way(cpu).into_iter().try_for_each(|(page, why)| self.watches.refuse(&self.pause.hold(), page, &why))
    }

    /// The same for the registers that `instruction` is about to leave.
    pub fn check_before(&self, instruction: &Instruction, cpu: &Cpu) -> Result<()> {
        let loaded = || cpu.get(instruction.op1_register());
        self.check(&match instruction.op0_register() {
            Register::CR0 => Cpu { cr0: loaded(), ..cpu.clone() },
            Register::CR3 => Cpu { cr3: loaded(), ..cpu.clone() },
            _ => cpu.clone(),
        })
    }

    fn in_the_way(&self, cpu: &Cpu) -> Vec<(PhysAddr, String)> {
        let (memory, word) = (&View(self.patches), if cpu.is_long_mode() { 8 } else { 4 });
        let has_task = cpu.is_protected() && cpu.task.base.0 != 0;
        let from_ring_3 = has_task.then(|| paging::read_int(cpu, memory, cpu.task.base + 4, word)).flatten();
        let tops = [(cpu.ring() == 0).then(|| cpu.stack_top()), from_ring_3.map(VirtAddr)];
        let mut descriptors = paging::pages(cpu, memory, [cpu.idt.base, cpu.gdt.base, cpu.task.base]);
        descriptors.retain(|page| self.watches.watches_reads(*page));
        let needs = [
            (paging::pages(cpu, memory, tops.into_iter().flatten().map(|top| top.back(1))), "has a stack"),
            (paging::tables(cpu, memory), "is a page table"),
            (descriptors, "has a descriptor table, and its reads are watched"),
        ];
        let pages = needs.into_iter().flat_map(|(pages, what)| pages.into_iter().map(move |page| (page, what)));
        let why = |what| format!("its page {what}, which a host that emulates ring 0 cannot protect");
        pages.filter(|(page, _)| self.watches.has_page(*page)).map(|(page, what)| (page, why(what))).collect()
    }
}
