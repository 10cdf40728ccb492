//! Carrying out one instruction, by the cheapest of three ways that is exact for it.
//!
//! 1. In the VMM, with no further exit.
//! 2. From a copy, while the other vCPUs run on. Only under the VMM's own IDT, where no handler can see the copy's address.
//! 3. In place, with the other vCPUs held, interrupts blocked, and a trap wherever the instruction can lead.
//!
//! None uses the trap flag, which the guest could see and which not every host honours.

use std::collections::BTreeSet;

use iced_x86::{Instruction, Mnemonic};

use super::{Runner, Site};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::vm::{Exit, Hold};
use crate::x86::{self, Cpu, Emulated, Memory, flags, paging, tables};

pub(super) enum Outcome {
    Completed,
    /// The guest is single-stepping itself: these were the registers before its #DB handler was entered.
    CompletedAndTrapped(Box<Cpu>),
    Faulted,
}

impl Runner<'_> {
    pub(super) fn carry_out(&mut self, site: &Site) -> Result<Outcome> {
        // Only the CPU knows to raise the guest's own watchpoints.
        let guest_is_debugging =
            self.engine.os.may_debug().unwrap_or(self.engine.guest_may_debug) && self.vcpu.guest_is_debugging()?;
        if guest_is_debugging {
            // A breakpoint of the guest's at this instruction has had its turn before the patch.
            self.vcpu.cpu.rflags |= flags::RF;
        } else if self.emulate(&site.instruction)? {
            return Ok(Outcome::Completed);
        } else if let Some(outcome) = self.run_copy(site)? {
            return Ok(outcome);
        }
        let hold = self.engine.vm.crew.hold();
        let outcome = self.run_in_place(&hold, !guest_is_debugging);
        self.engine.sites.end_step(&hold, &self.engine.vm.ram)?;
        drop(hold);
        self.firing.emit_marker(&self.vcpu);
        outcome
    }

    fn emulate(&mut self, instruction: &Instruction) -> Result<bool> {
        let emulated = x86::emulate(instruction, &mut self.vcpu.cpu, &self.engine.view());
        if emulated == Some(Emulated::Halted) {
            self.vcpu.halt()?;
        }
        Ok(emulated.is_some())
    }

    /// `None` if the instruction, or what is left of a `rep`, must run in place.
    fn run_copy(&mut self, site: &Site) -> Result<Option<Outcome>> {
        let (engine, cpu, instruction) = (self.engine, &self.vcpu.cpu, &site.instruction);
        let scratch = engine.vm.layout.scratch(self.vcpu.index);
        let is_safe = !engine.guest_manages_tables
            && engine.vm.layout.supplies_tables(cpu)
            && self.is_64_bit()
            && !cpu.flag(flags::TF);
        let Some(mut copy) = x86::step::movable_copy(instruction, &site.bytes).filter(|_| is_safe) else {
            return Ok(None);
        };
        if self.data_pages(instruction).iter().any(|page| engine.sites.is_watched(*page)) {
            return Ok(None);
        }
        let end = scratch.0 + copy.len() as u64;
        copy.push(engine.sites.patch.opcode());
        engine.vm.ram.write(scratch, &copy);
        self.vcpu.cpu.rip = scratch.0;
        loop {
            let exit = self.proceed(None)?;
            if self.rewind(&exit, |_, ip| ip == end) {
                self.vcpu.cpu.rip = instruction.next_ip();
                return Ok(Some(Outcome::Completed));
            }
            match exit {
                Exit::Stop => return Ok(Some(Outcome::Faulted)),
                Exit::Protected | Exit::CannotEmulate => {
                    self.vcpu.cpu.rip = instruction.ip();
                    return Ok(None);
                }
                Exit::Exception { .. } => {
                    self.vcpu.cpu.rip = if self.vcpu.cpu.rip == end { instruction.next_ip() } else { instruction.ip() };
                    return self.serve(&exit, None).map(|()| Some(Outcome::Faulted));
                }
                _ => self.serve(&exit, None)?,
            }
        }
    }

    fn run_in_place(&mut self, hold: &Hold<'_>, may_emulate: bool) -> Result<Outcome> {
        let (engine, before) = (self.engine, self.vcpu.cpu.clone());
        // Another vCPU may have rewritten the instruction while this one waited for the hold.
        let (instruction, _) = x86::fetch(&before, &self.view());
        if engine.sites.open(hold, &engine.vm.ram, Some(&self.data_pages(&instruction)))?
            && may_emulate
            && self.emulate(&instruction)?
        {
            return Ok(Outcome::Completed);
        }
        let successors = x86::step::successors(&instruction, &before, &self.view(), |index| self.vcpu.msr(index));
        let bare =
            (0..instruction.len().max(1) as u64).filter_map(|offset| self.physical(before.pc() + offset)).collect();
        let at_breakpoint = engine.sites.ever_had_breakpoints() && engine.sites.breakpoints().contains(&before.pc());
        self.run_until(hold, &successors, bare)?;

        let (cpu, memory) = (&mut self.vcpu.cpu, &engine.view());
        if engine.vm.crew.has_ended() && cpu.pc() == before.pc() {
            return Ok(Outcome::Faulted);
        } else if successors.contains(&cpu.pc()) {
            let has_enabled_interrupts =
                instruction.mnemonic() == Mnemonic::Sti && !before.flag(flags::IF) && cpu.flag(flags::IF);
            cpu.interrupt_shadow = has_enabled_interrupts || x86::step::casts_shadow(&instruction);
            return Ok(Outcome::Completed);
        }
        self.gate.genuine = Some((cpu.pc(), cpu.stack_top()));
        if at_breakpoint {
            rearm_for_retry(cpu, memory, before.rip);
        }
        let in_debug_handler = tables::handler(cpu, memory, tables::DEBUG) == Some(cpu.pc());
        let stepped = tables::interrupted(cpu, memory, false)
            .filter(|stepped| in_debug_handler && successors.contains(&stepped.pc()));
        Ok(stepped.map_or(Outcome::Faulted, |cpu| Outcome::CompletedAndTrapped(cpu.into())))
    }

    /// Lets the CPU deliver `vector`, which needs a watched page for its stack or its tables.
    pub(super) fn deliver(&mut self, vector: u8) -> Result<()> {
        let (engine, cpu) = (self.engine, &self.vcpu.cpu);
        let hold = engine.vm.crew.hold();
        let handler = Vec::from_iter(tables::handler(cpu, &self.view(), vector));
        engine.sites.open(&hold, &engine.vm.ram, Some(&self.pages([cpu.stack_top().back(1)])))?;
        let delivered = self.run_until(&hold, &handler, Vec::new());
        engine.sites.end_step(&hold, &engine.vm.ram).and(delivered)
    }

    /// Runs with the bytes `bare` unpatched, until the vCPU stands at one of `goals` or at an exception's handler.
    fn run_until(&mut self, hold: &Hold<'_>, goals: &[VirtAddr], bare: Vec<PhysAddr>) -> Result<()> {
        let (engine, cpu) = (self.engine, &self.vcpu.cpu);
        let (ram, start) = (&engine.vm.ram, cpu.pc());
        let handlers =
            tables::EXCEPTIONS.iter().filter_map(|(vector, _)| tables::handler(cpu, &engine.view(), *vector));
        let stops = goals.iter().copied().chain(handlers).filter(|addr| !engine.vm.layout.is_vector_stub(cpu, *addr));
        let traps = BTreeSet::from_iter(stops.filter_map(|addr| self.physical(addr)));
        engine.sites.begin_step(hold, ram, bare, traps.clone());
        self.vcpu.set_breakpoints([])?;
        self.applied_generation = None;
        self.vcpu.block_interrupts(true)?;
        loop {
            let exit = self.proceed(Some(hold))?;
            if exit == Exit::Stop || self.rewind_within_step(&exit) {
                break;
            }
            let pc = self.vcpu.cpu.pc();
            match exit {
                Exit::Protected | Exit::CannotEmulate => {
                    let (instruction, _) = x86::fetch(&self.vcpu.cpu, &self.view());
                    let likely = [self.code_pages(&instruction), self.data_pages(&instruction)].concat();
                    if !engine.sites.open(hold, ram, Some(&likely))? && !engine.sites.open(hold, ram, None)? {
                        self.serve(&exit, Some(hold))?;
                    }
                }
                // An instruction that leads to itself leaves no room for a trap.
                Exit::Tick if pc == start && goals.contains(&start) => break,
                Exit::Tick if pc == start || engine.vm.layout.is_vector_stub(&self.vcpu.cpu, pc) => {}
                // The vCPU is at a trap, or just past an `int3` whose exception is on its way.
                Exit::Tick
                    if [pc, pc.back(1)]
                        .iter()
                        .any(|pc| self.physical(*pc).is_some_and(|addr| traps.contains(&addr))) => {}
                Exit::Tick => {
                    tracing::debug!(%start, %pc, "a step went astray");
                    engine.warn_once("a stepped instruction led somewhere unforeseen, so hits may be missing", start);
                    break;
                }
                _ => self.serve(&exit, Some(hold))?,
            }
        }
        self.vcpu.block_interrupts(false)
    }
}

/// A fault sets RF in its frame, which would let the retry pass a hardware breakpoint unseen.
fn rearm_for_retry(cpu: &Cpu, memory: &impl Memory, faulted_at: u64) {
    let word = cpu.bitness().word();
    let slot = |index: usize| cpu.stack_top() + (index * word) as u64;
    // The saved rip comes first, or second after an error code; the flags are two slots on.
    if let Some(rip) =
        [1, 0].into_iter().find(|index| paging::read_int(cpu, memory, slot(*index), word) == Some(faulted_at))
        && let Some(saved) = paging::read_int(cpu, memory, slot(rip + 2), word)
        && let Some(addr) =
            paging::translate(cpu, memory, slot(rip + 2)).filter(|addr| addr.0.is_multiple_of(word as u64))
    {
        memory.write(addr, &(saved & !flags::RF).to_le_bytes()[..word]);
    }
}
