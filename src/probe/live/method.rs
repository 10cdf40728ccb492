//! Choosing how this guest is trapped on this host.

use crate::addr::PhysAddr;
use crate::config::{CpuMode, Guest, Ring};
use crate::image::Protocol;
use crate::probe::sites::Patch;
use crate::symbols::Program;
use crate::vm::Traits;
use crate::vm::host::{Behaviour, Route};

/// The kind of patch, and what the guest does that bears on it.
pub(crate) struct Method {
    pub patch: Patch,
    pub host: Behaviour,
    pub(super) manages_tables: bool,
    touches_page_tables: bool,
    pub(super) may_debug: bool,
    pub(super) idt_loads: Vec<PhysAddr>,
}

impl Method {
    pub fn choose(guest: &Guest, program: &Program, host: Behaviour) -> Self {
        if program.image.protocol == Protocol::Linux {
            let patch = if host.route == Route::DebugExit { Patch::Int3 } else { Patch::Out };
            return Self {
                patch,
                host,
                manages_tables: true,
                touches_page_tables: true,
                may_debug: true,
                idt_loads: Vec::new(),
            };
        }
        let in_ring_0 = guest.ring == Ring::Kernel;
        let found = in_ring_0.then(|| program.table_instructions());
        let starts_in_long_mode = matches!(program.image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long));
        // A separate symbol file may describe code that is unpacked later, and that cannot be searched now.
        let manages_tables = found
            .as_ref()
            .is_some_and(|found| found.manages_tables || !starts_in_long_mode || program.has_code_outside_image());
        let patch = if manages_tables && host.route != Route::DebugExit { Patch::Out } else { Patch::Int3 };
        let touches_page_tables =
            found.as_ref().is_some_and(|found| found.touches_page_tables || program.has_code_outside_image());
        let may_debug = found.as_ref().is_some_and(|found| found.sets_debug_registers);
        let idt_loads = found.into_iter().filter(|_| patch == Patch::Out).flat_map(|found| found.lidt_sites);
        let idt_loads = idt_loads.filter_map(|addr| program.physical(addr)).collect();
        Self { patch, host, manages_tables, touches_page_tables, may_debug, idt_loads }
    }

    /// What the machine has to allow for.
    pub fn traits(&self, has_jumps: bool) -> Traits {
        Traits { has_jumps, has_handlers: self.manages_tables, edits_page_tables: self.touches_page_tables }
    }

    /// The route by which a trap reaches the VMM.
    pub fn route(&self) -> String {
        if self.patch == Patch::Out { "port".into() } else { self.host.route.to_string() }
    }
}
