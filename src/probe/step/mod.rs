//! Carrying out one instruction, by the cheapest of three ways that is exact for it.
//!
//! 1. In the VMM, with no further exit.
//! 2. From a copy, while the other vCPUs run on. Only under the VMM's own IDT, where no handler can see the copy's address.
//! 3. In place, with the other vCPUs held, interrupts blocked, and a trap wherever the instruction can lead.
//!
//! None uses the trap flag, which the guest could see and which not every host honours.

mod processor;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use iced_x86::{Instruction, Mnemonic};

use self::processor::Processor;
use super::notify::Warnings;
use super::patch::{DecodedSite, Patches, View};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::vm::{Event, Hold, Layout, PatchSet, Pause};
use crate::x86::{self, Bitness, Cpu, Emulated, Memory, flags, paging, tables};

/// A `rep` may cause any number of events within one step.
const MAX_DEFERRED: usize = 4096;

#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    Completed,
    /// The guest is single-stepping itself: these were the registers before its #DB handler was entered.
    CompletedAndTrapped(Box<Cpu>),
    Faulted,
}

/// Carries out instructions for one vCPU.
pub(crate) struct Stepper<'a> {
    patches: &'a Patches,
    pause: &'a Pause,
    layout: &'a Layout,
    warnings: &'a Warnings,
    /// Where copies run. `None` if the guest may have handlers, which could see that address.
    scratch: Option<PhysAddr>,
    /// Which of the events within a step are kept for afterwards, since whoever hears of them may want a hold.
    defers: &'a dyn Fn(&Event) -> bool,
    deferred: Vec<(Event, Cpu)>,
    has_run_in_place: bool,
}

impl<'a> Stepper<'a> {
    pub fn new(
        patches: &'a Patches,
        pause: &'a Pause,
        layout: &'a Layout,
        warnings: &'a Warnings,
        scratch: Option<PhysAddr>,
        defers: &'a dyn Fn(&Event) -> bool,
    ) -> Self {
        Self { patches, pause, layout, warnings, scratch, defers, deferred: Vec::new(), has_run_in_place: false }
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// The events that were kept, each with the registers as the guest would have them.
    pub fn take_deferred(&mut self) -> Vec<(Event, Cpu)> {
        std::mem::take(&mut self.deferred)
    }

    /// Whether an instruction has run in place since the last call. That clears the vCPU's hardware breakpoints, and may
    /// leave rip within the bytes of a jump.
    pub fn has_run_in_place(&mut self) -> bool {
        std::mem::take(&mut self.has_run_in_place)
    }

    /// Carries out the instruction at rip. Only the CPU knows to raise the watchpoints of a guest that `is_debugging`.
    pub fn step(&mut self, vcpu: &mut impl Processor, site: &DecodedSite, is_debugging: bool) -> Result<Outcome> {
        if is_debugging {
            // A breakpoint of the guest's at this instruction has had its turn before the patch.
            vcpu.cpu().rflags |= flags::RF;
        } else if self.emulate(vcpu, &site.instruction)? {
            return Ok(Outcome::Completed);
        } else if let Some(outcome) = self.run_copy(vcpu, site)? {
            return Ok(outcome);
        }
        let hold = self.pause.hold();
        let outcome = self.run_in_place(vcpu, &hold, !is_debugging);
        self.patches.end_step(&hold).and(outcome)
    }

    /// Lets the CPU deliver `vector`, which needs a protected page for its stack or its tables.
    pub fn deliver(&mut self, vcpu: &mut impl Processor, vector: u8) -> Result<()> {
        let (hold, view, cpu) = (self.pause.hold(), View(self.patches), vcpu.cpu());
        let handler = Vec::from_iter(tables::handler(cpu, &view, vector));
        self.patches.open(&hold, Some(&paging::pages(cpu, &view, [cpu.stack_top().back(1)])))?;
        let delivered = self.run_until(vcpu, &hold, &handler, Vec::new());
        self.patches.end_step(&hold).and(delivered)
    }

    /// Leaves `event` to the machine. `hold` is the vCPU's own, if it has one.
    pub fn forward(&self, vcpu: &mut impl Processor, event: &Event, hold: Option<&Hold<'_>>) -> Result<()> {
        let view = View(self.patches);
        let store = |addr, bytes: &[u8]| match hold {
            _ if view.write(addr, bytes) => Ok(()),
            Some(hold) => self.patches.write_code(hold, addr, bytes),
            None => self.patches.write_code(&self.pause.hold(), addr, bytes),
        };
        vcpu.forward(event, &view, &store)?.inspect(|warning| self.warnings.once(warning, vcpu.cpu().pc()));
        Ok(())
    }

    fn emulate(&self, vcpu: &mut impl Processor, instruction: &Instruction) -> Result<bool> {
        let emulated = x86::emulate(instruction, vcpu.cpu(), &View(self.patches));
        if emulated == Some(Emulated::Halted) {
            vcpu.halt()?;
        }
        Ok(emulated.is_some())
    }

    fn data_pages(&self, instruction: &Instruction, cpu: &Cpu) -> Vec<PhysAddr> {
        paging::pages(cpu, &View(self.patches), x86::step::accessed(instruction, cpu))
    }

    /// Runs the vCPU to its next event within the instruction that began with the registers `before`.
    fn next_event(&mut self, vcpu: &mut impl Processor, patches: &mut impl PatchSet, before: &Cpu) -> Result<Event> {
        let event = vcpu.run_within_step(patches)?;
        if (self.defers)(&event) && self.deferred.len() < MAX_DEFERRED {
            // A tick may find the vCPU in the copy or on its way to a trap, and belongs to the instruction.
            let cpu = if matches!(event, Event::Tick { .. }) { before } else { vcpu.cpu() };
            self.deferred.push((event.clone(), cpu.clone()));
        }
        Ok(event)
    }

    /// `None` if the instruction, or what is left of a `rep`, must run in place.
    fn run_copy(&mut self, vcpu: &mut impl Processor, site: &DecodedSite) -> Result<Option<Outcome>> {
        let (before, instruction) = (vcpu.cpu().clone(), &site.instruction);
        let is_unseen =
            self.layout.supplies_tables(&before) && before.bitness() == Bitness::Bits64 && !before.flag(flags::TF);
        let Some(scratch) = self.scratch.filter(|_| is_unseen) else { return Ok(None) };
        let touches_sites = || self.data_pages(instruction, &before).iter().any(|it| self.patches.may_have_sites(*it));
        let Some(copy) = x86::step::movable_copy(instruction, &site.bytes).filter(|_| !touches_sites()) else {
            return Ok(None);
        };
        let mut end = EndOfCopy { view: View(self.patches), ip: scratch.0 + copy.len() as u64 };
        self.patches.ram.write(scratch, &[&copy, self.patches.trap.bytes()].concat());
        vcpu.cpu().rip = scratch.0;
        loop {
            let event = self.next_event(vcpu, &mut end, &before)?;
            let outcome = match event {
                Event::Trap => Some(Outcome::Completed),
                Event::Exception { .. } => Some(Outcome::Faulted),
                Event::Blocked(_) => None,
                Event::Stop => return Ok(Some(Outcome::Faulted)),
                _ => {
                    self.forward(vcpu, &event, None)?;
                    continue;
                }
            };
            let has_run = outcome.is_some() && vcpu.cpu().rip == end.ip;
            vcpu.cpu().rip = if has_run { instruction.next_ip() } else { instruction.ip() };
            if outcome == Some(Outcome::Faulted) {
                self.forward(vcpu, &event, None)?;
            }
            return Ok(outcome);
        }
    }

    fn run_in_place(&mut self, vcpu: &mut impl Processor, hold: &Hold<'_>, may_emulate: bool) -> Result<Outcome> {
        let (view, before) = (&View(self.patches), vcpu.cpu().clone());
        // Another vCPU may have rewritten the instruction while this one waited for the hold.
        let (instruction, _) = x86::fetch(&before, view);
        let has_opened_pages = self.patches.open(hold, Some(&self.data_pages(&instruction, &before)))?;
        if has_opened_pages && may_emulate && self.emulate(vcpu, &instruction)? {
            return Ok(Outcome::Completed);
        }
        tracing::debug!(target: "guestflow::steps", "stepping in place at {}", before.pc());
        let successors = x86::step::successors(&instruction, &before, view, |index| vcpu.msr(index));
        let bytes =
            (0..instruction.len().max(1) as u64).filter_map(|at| paging::translate(&before, view, before.pc() + at));
        self.run_until(vcpu, hold, &successors, bytes.collect())?;

        let cpu = vcpu.cpu();
        if self.pause.has_ended() && cpu.pc() == before.pc() {
            return Ok(Outcome::Faulted);
        } else if successors.contains(&cpu.pc()) {
            let has_enabled_interrupts =
                instruction.mnemonic() == Mnemonic::Sti && !before.flag(flags::IF) && cpu.flag(flags::IF);
            cpu.interrupt_shadow = has_enabled_interrupts || x86::step::casts_shadow(&instruction);
            return Ok(Outcome::Completed);
        } else if self.patches.breakpoints().contains(&before.pc()) {
            rearm_for_retry(cpu, view, before.rip);
        }
        let in_debug_handler = tables::handler(cpu, view, tables::DEBUG) == Some(cpu.pc());
        let stepped =
            tables::interrupted(cpu, view, false).filter(|it| in_debug_handler && successors.contains(&it.pc()));
        vcpu.mark_own_fault();
        Ok(stepped.map_or(Outcome::Faulted, |cpu| Outcome::CompletedAndTrapped(cpu.into())))
    }

    /// Runs with `bytes` unpatched, until the vCPU stands at one of `goals` or at an exception's handler.
    fn run_until(
        &mut self,
        vcpu: &mut impl Processor,
        hold: &Hold<'_>,
        goals: &[VirtAddr],
        bytes: Vec<PhysAddr>,
    ) -> Result<()> {
        let (mut view, before) = (View(self.patches), vcpu.cpu().clone());
        let handlers = tables::EXCEPTIONS.iter().filter_map(|(vector, _)| tables::handler(&before, &view, *vector));
        let targets = goals.iter().copied().chain(handlers).filter(|addr| !self.layout.is_vector_stub(&before, *addr));
        let targets = BTreeSet::from_iter(targets.filter_map(|addr| paging::translate(&before, &view, addr)));
        self.patches.begin_step(hold, bytes, targets.clone());
        self.has_run_in_place = true;
        vcpu.set_breakpoints(Vec::new())?;
        vcpu.block_interrupts(true)?;
        loop {
            let event = self.next_event(vcpu, &mut view, &before)?;
            let (cpu, start) = (&*vcpu.cpu(), before.pc());
            let is_target = |addr| paging::translate(cpu, &view, addr).is_some_and(|addr| targets.contains(&addr));
            match &event {
                Event::Trap | Event::Stop => break,
                Event::Blocked(blocked) => {
                    let likely = [&blocked.code[..], &blocked.data].concat();
                    if !self.patches.open(hold, Some(&likely))? && !self.patches.open(hold, None)? {
                        self.forward(vcpu, &event, Some(hold))?;
                    }
                }
                // An instruction that leads to itself leaves no room for a trap.
                Event::Tick { .. } if cpu.pc() == start && goals.contains(&start) => break,
                Event::Tick { .. } if cpu.pc() == start || self.layout.is_vector_stub(cpu, cpu.pc()) => {}
                // The vCPU is at a trap, or just past an `int3` whose exception is on its way.
                Event::Tick { .. } if is_target(cpu.pc()) || is_target(cpu.pc().back(1)) => {}
                Event::Tick { .. } => {
                    tracing::debug!(%start, pc = %cpu.pc(), "a step missed its traps");
                    self.warnings.once("a stepped instruction led somewhere unforeseen, so hits may be missing", start);
                    break;
                }
                _ => self.forward(vcpu, &event, Some(hold))?,
            }
        }
        vcpu.block_interrupts(false)
    }
}

/// The one trap that a copy can meet.
struct EndOfCopy<'a> {
    view: View<'a>,
    ip: u64,
}

impl PatchSet for EndOfCopy<'_> {
    fn memory(&self) -> impl Memory {
        self.view
    }

    fn is_patched(&mut self, _: &Cpu, ip: u64) -> bool {
        ip == self.ip
    }
}

/// A fault sets RF in its frame, which would let the retry pass a hardware breakpoint unseen.
fn rearm_for_retry(cpu: &Cpu, memory: &impl Memory, faulted_at: u64) {
    let word = cpu.bitness().word();
    let slot = |index: usize| cpu.stack_top() + (index * word) as u64;
    // The saved rip comes first, or second after an error code; the flags are two slots on.
    let read = |index| paging::read_int(cpu, memory, slot(index), word);
    if let Some(rip) = [1, 0].into_iter().find(|index| read(*index) == Some(faulted_at))
        && let Some(saved) = read(rip + 2)
        && let Some(addr) = paging::translate(cpu, memory, slot(rip + 2))
        && addr.0.is_multiple_of(word as u64)
    {
        memory.write(addr, &(saved & !flags::RF).to_le_bytes()[..word]);
    }
}
