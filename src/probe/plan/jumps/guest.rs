//! What kind of guest generated code would run in.

use std::ops::Range;
use std::sync::Arc;

use super::jump_space::JumpSpace;
use super::obstacle::{Obstacle, first_obstacle};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{CpuMode, Guest, Ring};
use crate::image::Protocol;
use crate::symbols::Program;
use crate::x86::Bitness;

const OWN_TABLES: Obstacle = "the guest has page tables of its own, and no GUESTFLOW_JUMP_SPACE";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Environment {
    /// The guest keeps the VMM's page tables and IDT, so nothing interrupts it and any fault ends the run.
    VmmTables,
    /// It keeps the page tables, but has handlers of its own.
    OwnIdt,
    /// It has page tables of its own, which map the memory that it has set aside.
    OwnTables(JumpSpace),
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
    /// Of the guest's image.
    pub(super) fn new(guest: &Guest, program: &Arc<Program>) -> Self {
        let environment = match program.is_linux() {
            true => linux(program),
            false => on_vmm_tables(guest, program).or_else(|why| on_own_tables(program, guest.cpus, true, why)),
        };
        Self::with(environment, program)
    }

    /// Of a module or a program that comes into this guest later.
    pub(super) fn of_object(&self, program: &Arc<Program>, vcpus: u32) -> Self {
        let environment = match () {
            _ if program.is_user => Err("the site is in a user program"),
            _ if program.is_kernel_module() && self.program.is_linux() => self.environment,
            _ if program.is_linux() => Err("a boot loader has started this Linux"),
            _ => on_own_tables(program, vcpus, false, OWN_TABLES),
        };
        Self::with(environment, program)
    }

    fn with(environment: Result<Environment, Obstacle>, program: &Arc<Program>) -> Self {
        let data = match environment {
            Ok(Environment::Linux { .. }) => program.lasting_data(),
            Ok(Environment::OwnTables(space)) => space.mapped(program),
            _ => program.image.segments.iter().map(|segment| segment.virt..segment.virt + segment.size).collect(),
        };
        Self { environment, program: program.clone(), data }
    }

    pub fn has_own_tables(&self) -> bool {
        matches!(self.environment, Ok(Environment::OwnTables(_)))
    }

    /// The memory that can always be read, and holds no patch. It leaves out data that lies before or among code.
    pub fn data(&self) -> impl Iterator<Item = Range<VirtAddr>> {
        let past_text = |data: &Range<VirtAddr>| {
            let last = self.program.text().iter().rfind(|text| text.start < data.end);
            last.map_or(data.start, |text| text.end.max(data.start))..data.end
        };
        self.data.iter().map(past_text).filter(|data| !data.is_empty())
    }

    /// The VMM's page tables let the guest write to all its data, and Linux's code never writes to what it has made read-only.
    pub(super) fn is_writable(&self, addr: VirtAddr) -> bool {
        !self.has_own_tables()
            || self.program.image.segments.iter().any(|it| it.writable && it.offset_of(addr).is_some())
    }

    /// Whether these bytes can always be read, and hold no patch.
    pub(super) fn is_data(&self, addr: VirtAddr, size: usize) -> bool {
        let ends = [addr, addr + (size.max(1) as u64 - 1)];
        self.data.iter().any(|data| ends.iter().all(|end| data.contains(end)))
            && !ends.iter().any(|end| self.program.is_text(*end))
    }
}

fn on_vmm_tables(guest: &Guest, program: &Program) -> Result<Environment, Obstacle> {
    const TWO_ADDRESSES: Obstacle =
        "the code can run at its physical address too, and the guest has no GUESTFLOW_JUMP_SPACE";
    let has_two_addresses = program.image.segments.iter().any(|it| it.executable && it.virt.0 != it.phys.0);
    first_obstacle([
        (!matches!(program.image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long)), OWN_TABLES),
        (program.bitness() != Bitness::Bits64, "the code is not 64-bit"),
        (has_two_addresses, TWO_ADDRESSES),
    ])?;
    if guest.ring == Ring::User {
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

/// It fails with `otherwise` if the program has set no memory aside.
fn on_own_tables(program: &Program, vcpus: u32, is_image: bool, otherwise: Obstacle) -> Result<Environment, Obstacle> {
    first_obstacle([(!JumpSpace::is_in(program), otherwise)])?;
    first_obstacle([
        (program.table_instructions().sets_debug_registers, "the guest has breakpoints of its own"),
        (program.steps_itself(), "the guest single-steps itself"),
    ])?;
    JumpSpace::of(program, vcpus, is_image).map(Environment::OwnTables)
}

fn linux(kernel: &Program) -> Result<Environment, Obstacle> {
    first_obstacle([(!kernel.knows_all_edges(), "a table of the kernel's has an unknown layout")])?;
    let in_hot_data = || Some(kernel.address("pcpu_hot")? + kernel.member_offset("pcpu_hot", "cpu_number")?);
    let physical = |name| kernel.physical(kernel.address(name)?);
    let environment = || {
        let cpu_number = kernel.address("cpu_number").or_else(in_hot_data)?.0;
        let (root, last_table) = (physical("init_top_pgt")?, physical("level2_fixmap_pgt")?);
        Some(Environment::Linux { cpu_number, root, last_table })
    };
    environment().ok_or("the kernel lacks the symbols of its data (CONFIG_KALLSYMS_ALL)")
}
