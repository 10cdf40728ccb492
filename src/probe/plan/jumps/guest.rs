//! What kind of guest generated code would run in.

use std::ops::Range;
use std::sync::Arc;

use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Config, CpuMode, Guest, Ring, Subject};
use crate::image::Protocol;
use crate::symbols::Program;
use crate::x86::Bitness;

/// Why a site needs a trap, in words that go on from "because".
pub(crate) type Obstacle = &'static str;

/// Fails with the first of `obstacles` that applies.
pub(crate) fn first_obstacle<const N: usize>(obstacles: [(bool, Obstacle); N]) -> Result<(), Obstacle> {
    obstacles.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, obstacle)| Err(obstacle))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Environment {
    /// The guest keeps the VMM's page tables and IDT, so nothing interrupts it and any fault ends the run.
    VmmTables,
    /// It keeps the page tables, but has handlers of its own.
    OwnIdt,
    Linux {
        /// Where gs has the number of the CPU.
        cpu_number: u64,
        /// The page tables that map the kernel alone.
        root: PhysAddr,
        /// The table for the last GiB of addresses, whose end the kernel leaves unused.
        last_table: PhysAddr,
    },
}

pub(crate) struct GuestCode {
    /// An error rules out all jumps.
    pub environment: Result<Environment, Obstacle>,
    pub program: Arc<Program>,
    /// Memory that is mapped for the whole run.
    data: Vec<Range<VirtAddr>>,
}

impl GuestCode {
    pub fn new(config: &Config, program: &Arc<Program>) -> Self {
        let guest = &config.guest;
        let (environment, data) = if program.image.protocol == Protocol::Linux {
            // The rest is code, or is freed after the boot.
            let bounds = [("__start_rodata", "__end_rodata"), ("_sdata", "_edata"), ("__bss_start", "__bss_stop")];
            let range = |(start, end)| Some(program.address(start)?..program.address(end)?);
            let known = first_obstacle([(!program.knows_all_edges(), "a table of the kernel's has an unknown layout")]);
            let environment = linux(program).ok_or("the kernel lacks the symbols of its data (CONFIG_KALLSYMS_ALL)");
            (known.and(environment), bounds.into_iter().filter_map(range).collect())
        } else {
            let segments = program.image.segments.iter().map(|segment| segment.virt..segment.virt + segment.size);
            (bare_metal(guest, program), segments.collect())
        };
        // Its traps could lie under any jump, and generated code would run displaced branches unseen.
        let environment = if config.flow.is_some() { Err("the run has a branch trace") } else { environment };
        let mut probes = config.modules.iter().filter(|module| module.enabled).flat_map(|module| &module.probes);
        let has_watchpoint = probes.any(|probe| probe.subject == Subject::Memory);
        // Generated code has accesses of its own, and would make the guest's from another address.
        let environment = if has_watchpoint { Err("the run has a watchpoint") } else { environment };
        Self { environment, program: program.clone(), data }
    }

    /// Whether these bytes can always be read, and hold no patch.
    pub(super) fn is_data(&self, addr: VirtAddr, size: usize) -> bool {
        let ends = [addr, addr + (size.max(1) as u64 - 1)];
        self.data.iter().any(|data| ends.iter().all(|end| data.contains(end)))
            && !ends.iter().any(|end| self.program.is_text(*end))
    }
}

fn bare_metal(guest: &Guest, program: &Program) -> Result<Environment, Obstacle> {
    const OWN_TABLES: Obstacle = "the guest has page tables of its own";
    if !matches!(program.image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long)) {
        return Err(OWN_TABLES);
    } else if program.bitness() != Bitness::Bits64 {
        return Err("the code is not 64-bit");
    } else if program.image.segments.iter().any(|segment| segment.executable && segment.virt.0 != segment.phys.0) {
        return Err("the code can run at its physical address too, and a jump leads right from only one");
    } else if guest.ring == Ring::User {
        return Ok(Environment::VmmTables);
    }
    match program.table_instructions() {
        found if found.touches_page_tables => Err(OWN_TABLES),
        found if found.sets_debug_registers => Err("the guest has breakpoints of its own"),
        _ if program.has_code_outside_image() => Err("code that is unpacked later may bring page tables of its own"),
        found if !found.manages_tables => Ok(Environment::VmmTables),
        _ if program.steps_itself() => Err("the guest single-steps itself"),
        _ => Ok(Environment::OwnIdt),
    }
}

fn linux(kernel: &Program) -> Option<Environment> {
    let in_hot_data = || Some(kernel.address("pcpu_hot")? + kernel.member_offset("pcpu_hot", "cpu_number")?);
    let physical = |name| kernel.physical(kernel.address(name)?);
    let cpu_number = kernel.address("cpu_number").or_else(in_hot_data)?.0;
    Some(Environment::Linux { cpu_number, root: physical("init_top_pgt")?, last_table: physical("level2_fixmap_pgt")? })
}
