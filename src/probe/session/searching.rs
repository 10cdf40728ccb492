//! Which of a vCPU's events bear on the search for the programs that the guest loads.

use std::sync::Arc;

use super::Session;
use crate::error::Result;
use crate::probe::patch::{CopiedTrap, Location, StopReason, View};
use crate::symbols::Program;
use crate::vm::{Event, Vcpu};
use crate::x86::{Cpu, Memory};

impl Session {
    /// Before `event` is handled. True if the vCPU stands in a program that has just been found.
    pub(super) fn finds_program(&self, event: &Event, vcpu: &Vcpu<'_>) -> Result<bool> {
        let Some(finder) = self.finder.as_ref().filter(|_| self.vm.ram.logs_writes()) else { return Ok(false) };
        let found = match event {
            Event::Blocked(_) | Event::Tick { .. } => finder.recognise(vcpu.index, &vcpu.cpu)?,
            _ => None,
        };
        if found.is_some() && !finder.is_searching() {
            let _hold = self.vm.pause.hold();
            self.vm.write_log().stop()?;
        }
        found.map_or(Ok(false), |program| self.follow(&program, &vcpu.cpu).map(|()| true))
    }

    /// After it has been handled.
    pub(super) fn search_after(&self, event: &Event, vcpu: &Vcpu<'_>) -> Result<()> {
        let Some(finder) = &self.finder else { return Ok(()) };
        let is_due = match event {
            Event::Blocked(blocked) => finder.touched(&[&blocked.code[..], &blocked.data].concat())?,
            Event::RamWrite { addr, .. } => finder.touched(&[addr.page()])?,
            Event::Loaded | Event::Dma(_) => {
                finder.loaded();
                true
            }
            Event::PortWrite { .. } | Event::Tick { .. } => true,
            _ => false,
        };
        if is_due && self.vm.ram.logs_writes() {
            finder.search(&self.vm.write_log().take()?)?;
        }
        vcpu.page_needed_writable(&View(&self.patches)).map_or(Ok(()), |page| finder.give_up(page))
    }

    /// What a tick would do, before a debugger's step.
    pub(super) fn search_before_step(&self, vcpu: &Vcpu<'_>) -> Result<()> {
        let tick = Event::Tick { number: 0, is_idle: false };
        self.search_after(&tick, vcpu).and_then(|()| self.finds_program(&tick, vcpu)).map(drop)
    }

    /// The vCPU stands at a trap that the guest has copied, which is one of `explanations`.
    pub(super) fn leave_copied_trap(&self, explanations: &[CopiedTrap], vcpu: &Vcpu<'_>) -> Result<()> {
        for (finder, copied) in self.finder.iter().flat_map(|finder| explanations.iter().map(move |it| (finder, it))) {
            if let Some(program) = finder.recognise_copy(&copied.hook, &vcpu.cpu)? {
                return self.follow(&program, &vcpu.cpu);
            }
        }
        let _hold = self.vm.pause.hold();
        explanations[0].originals.iter().for_each(|(addr, byte)| _ = self.vm.ram.write(*addr, &[*byte]));
        self.warnings.once("the guest ran a copy of probed code, in which nothing is recorded", vcpu.cpu.pc());
        Ok(())
    }

    /// Adds the stops that guestflow itself and a debugger need in a program that has been found.
    fn follow(&self, program: &Arc<Program>, cpu: &Cpu) -> Result<()> {
        self.breakpoints.place_the_rest(cpu)?;
        let idt_loads = self.strategy.idt_loads_in(program).into_iter();
        let stops = idt_loads.map(|addr| (Location::Memory(addr), StopReason::IdtLoad));
        if self.patches.ever_had_traps() {
            self.patches.add(&self.vm.pause.hold(), stops)?;
        }
        self.os.found(program)
    }
}
