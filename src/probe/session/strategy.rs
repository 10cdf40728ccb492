//! Choosing how this guest is trapped on this host.

use crate::addr::PhysAddr;
use crate::config::{CpuMode, Guest, Ring};
use crate::image::Protocol;
use crate::probe::plan::JumpAnalysis;
use crate::symbols::Program;
use crate::vm::host::Behaviour;
use crate::vm::{GuestTraits, Options, TrapInstruction};

/// The trap instruction, and what the guest's code shows that bears on trapping it.
pub(crate) struct TrapStrategy {
    pub host: Behaviour,
    pub(super) trap: TrapInstruction,
    /// The guest may replace the descriptor tables that the VMM supplied, or never had them.
    pub(super) has_own_idt: bool,
    edits_page_tables: bool,
    /// Its code can switch on debug registers.
    pub(super) may_debug: bool,
    /// The `lidt` instructions that need a stop.
    pub(super) idt_loads: Vec<PhysAddr>,
    /// Memory is to be searched for programs.
    searches: bool,
}

impl TrapStrategy {
    pub fn choose(guest: &Guest, program: &Program, host: Behaviour) -> Self {
        let is_linux = program.image.protocol == Protocol::Linux;
        // A ROM is mostly packed, and what looks like code there may be anything.
        let is_firmware = program.image.protocol == Protocol::Firmware;
        let found = (guest.ring == Ring::Kernel && !is_linux && !is_firmware).then(|| program.table_instructions());
        let starts_in_long_mode = matches!(program.image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long));
        // A separate symbol file may describe code that is unpacked later, and that cannot be searched now.
        let has_unseen_code = program.has_code_outside_image() || !program.guest_loaded.is_empty();
        let may_do_anything = is_linux || is_firmware || found.is_some() && has_unseen_code;
        let has_own_idt = may_do_anything || found.as_ref().is_some_and(|it| it.manages_tables || !starts_in_long_mode);
        let edits_page_tables = may_do_anything || found.as_ref().is_some_and(|found| found.touches_page_tables);
        let mut others = program.guest_loaded.iter().filter(|other| !other.is_linux());
        let may_debug = is_linux
            || found.as_ref().is_some_and(|found| found.sets_debug_registers)
            || others.any(|other| other.table_instructions().sets_debug_registers);
        let trap = host.trap_instruction(has_own_idt);
        let idt_loads = found.into_iter().filter(|_| trap == TrapInstruction::Out).flat_map(|found| found.lidt_sites);
        let idt_loads = idt_loads.filter_map(|addr| program.physical(addr)).collect();
        Self {
            host,
            trap,
            has_own_idt,
            edits_page_tables,
            may_debug,
            idt_loads,
            searches: !program.guest_loaded.is_empty(),
        }
    }

    /// The `lidt` instructions that need a stop in a program that the guest has loaded.
    pub(super) fn idt_loads_in(&self, program: &Program) -> Vec<PhysAddr> {
        let found = (self.trap == TrapInstruction::Out && !program.is_linux()).then(|| program.table_instructions());
        found.into_iter().flat_map(|found| found.lidt_sites).filter_map(|addr| program.physical(addr)).collect()
    }

    pub(super) fn has_own_tables(&self) -> bool {
        self.has_own_idt || self.edits_page_tables
    }

    /// What the machine has to allow for.
    pub fn machine(&self, jumps: &JumpAnalysis) -> (GuestTraits, Options) {
        let traits = GuestTraits {
            has_jumps: jumps.needs_vmm_memory(),
            has_jump_space: jumps.has_jump_space(),
            has_own_idt: self.has_own_idt,
            edits_page_tables: self.edits_page_tables,
        };
        (traits, Options { trap: self.trap, is_emulated: self.host.emulates_guest(), logs_writes: self.searches })
    }

    /// The route by which a trap reaches the VMM.
    pub fn route(&self) -> String {
        if self.trap == TrapInstruction::Out { "port".into() } else { self.host.route.to_string() }
    }
}
