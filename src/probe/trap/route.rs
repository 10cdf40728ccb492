//! Recognising a patch's exit, by whichever route it came, and putting the vCPU back at the site.

use super::Runner;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::probe::sites::{Location, Patch, Tenant};
use crate::vm::Exit;
use crate::x86::{Cpu, flags, paging, tables};

/// In ring 3 an `out` patch raises #GP, so the first instruction of the guest's #GP handler gets a patch of its own.
#[derive(Default)]
pub(super) struct Gate {
    patched: Option<Location>,
    /// Where a step left the vCPU with a fault that is really the guest's: the handler and the top of its stack.
    pub genuine: Option<(VirtAddr, VirtAddr)>,
    retried_generation: u64,
}

impl Runner<'_> {
    /// If `exit` came from a site, undoes whatever the patch did and returns true.
    pub(super) fn rewind_to_trap(&mut self, exit: &Exit) -> bool {
        if let Exit::Debug { dr6 } = exit {
            return dr6 & 0xf != 0 && self.engine.sites.breakpoints().contains(&self.vcpu.cpu.pc());
        }
        let is_trap = self.rewind(exit, |runner, ip| runner.site(ip).is_some_and(|site| site.is_patched));
        if is_trap && let Some(user) = self.interrupted_by_gate() {
            let is_genuine = self.gate.genuine.take() == Some((self.vcpu.cpu.pc(), self.vcpu.cpu.stack_top()));
            // If the patch has gone since the fault, the instruction is carried out all the same, with no probe to fire.
            if !is_genuine && (self.is_patched(&user) || self.may_have_met_removed_patch()) {
                self.vcpu.cpu = user;
            }
        }
        is_trap
    }

    /// As [`Self::rewind_to_trap`], while a step has patches in place that the cache must not learn of.
    pub(super) fn rewind_within_step(&mut self, exit: &Exit) -> bool {
        let is_trap = self.rewind(exit, |runner, ip| runner.is_patched(&Cpu { rip: ip, ..runner.vcpu.cpu.clone() }));
        if is_trap && let Some(user) = self.interrupted_by_gate().filter(|user| self.is_patched(user)) {
            self.vcpu.cpu = user;
        }
        is_trap
    }

    /// Moves rip back to the patch that caused `exit`, if `is_patched` knows of one there.
    pub(super) fn rewind(&mut self, exit: &Exit, is_patched: impl FnOnce(&mut Self, u64) -> bool) -> bool {
        let cpu = &self.vcpu.cpu;
        let executed = match (self.engine.sites.patch, exit) {
            (Patch::Int3, Exit::Breakpoint | Exit::CannotEmulate) => 0,
            (Patch::Int3, Exit::Exception { vector: tables::BREAKPOINT, .. }) => 1,
            (Patch::Out, Exit::Exception { vector: tables::GENERAL_PROTECTION, .. }) if cpu.ring() == 3 => 0,
            (Patch::Out, Exit::PortWrite { port, .. }) if self.raw_byte_before(1) == Some((*port).into()) => 2,
            _ => return false,
        };
        let ip = cpu.rip.wrapping_sub(executed) & cpu.bitness().mask();
        if !is_patched(self, ip) {
            return false;
        }
        self.vcpu.cpu.rip = ip;
        if executed == 2 && self.vcpu.cpu.flag(flags::TF) {
            self.vcpu.cancel_exception();
        }
        true
    }

    /// By the gate route, a patch can be removed between its `int3` and the exit. The instruction then just runs again.
    pub(super) fn rewind_removed_trap(&mut self, exit: &Exit) -> bool {
        const INT_N: u64 = 0xcd;
        let is_breakpoint = matches!(exit, Exit::Exception { vector: tables::BREAKPOINT, .. }) && self.is_64_bit();
        let is_guests_own = || {
            self.raw_byte_before(1) == Some(Patch::Int3.opcode().into())
                || (self.raw_byte_before(2), self.raw_byte_before(1)) == (Some(INT_N), Some(3))
        };
        let was_removed =
            is_breakpoint && self.raw_byte_before(1).is_some() && !is_guests_own() && self.may_have_met_removed_patch();
        self.vcpu.cpu.rip -= u64::from(was_removed);
        was_removed
    }

    /// True at most once per change of the sites, so that a fault of the guest's own gets through on its second try.
    fn may_have_met_removed_patch(&mut self) -> bool {
        let generation = self.engine.sites.generation();
        std::mem::replace(&mut self.gate.retried_generation, generation) != generation
    }

    fn raw_byte_before(&self, distance: u64) -> Option<u64> {
        let cpu = &self.vcpu.cpu;
        paging::read_int(cpu, &self.engine.vm.ram, cpu.code_address(cpu.rip.wrapping_sub(distance)), 1)
    }

    fn is_patched(&self, cpu: &Cpu) -> bool {
        paging::translate(cpu, &self.view(), cpu.pc()).is_some_and(|addr| self.engine.sites.is_patched(addr))
    }

    /// The ring-3 registers behind the frame, if the vCPU stands at the start of the guest's #GP handler.
    fn interrupted_by_gate(&self) -> Option<Cpu> {
        let (cpu, memory) = (&self.vcpu.cpu, &self.view());
        let may_be_gate = self.engine.sites.patch == Patch::Out && cpu.is_protected() && cpu.ring() == 0;
        if !may_be_gate || tables::handler(cpu, memory, tables::GENERAL_PROTECTION) != Some(cpu.pc()) {
            return None;
        }
        let has_no_error_code = paging::read_int(cpu, memory, cpu.stack_top(), 4) == Some(0);
        tables::interrupted(cpu, memory, true).filter(|user| user.ring() == 3 && has_no_error_code)
    }

    /// Keeps a patch on the #GP handler of this vCPU's present IDT.
    pub(super) fn watch_gate(&mut self) -> Result<()> {
        let (engine, cpu) = (self.engine, &self.vcpu.cpu);
        if engine.sites.patch != Patch::Out
            || !engine.sites.ever_had_patches()
            || !cpu.is_protected()
            || !engine.os.probes_user_mode()
        {
            return Ok(());
        }
        let handler = tables::handler(cpu, &self.view(), tables::GENERAL_PROTECTION)
            .filter(|addr| !engine.vm.layout.is_vector_stub(cpu, *addr));
        let Some(location) = handler
            .and_then(|addr| self.physical(addr))
            .filter(|addr| engine.vm.ram.contains(*addr))
            .map(Location::Memory)
        else {
            return Ok(());
        };
        if self.gate.patched != Some(location) {
            let (hold, tenant) = (engine.vm.crew.hold(), Tenant::Gate(self.vcpu.index));
            if let Some(old) = self.gate.patched.replace(location) {
                engine.sites.remove(&hold, &engine.vm.ram, [(old, tenant.clone())])?;
            }
            engine.sites.add(&hold, &engine.vm.ram, [(location, tenant)])?;
        }
        Ok(())
    }
}
