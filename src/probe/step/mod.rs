//! Carrying out one instruction, by the cheapest of three ways that is exact for it.
//!
//! 1. In the VMM, with no further exit.
//! 2. From a copy, while the other vCPUs run on. Only under the VMM's own IDT, where no handler can see the copy's address.
//! 3. In place, with the other vCPUs held, interrupts blocked, and a trap wherever the instruction can lead.
//!
//! None uses the trap flag, which the guest could see and which not every host honours. Whatever touches a watched page
//! comes through here, and is shown to the observer.

mod processor;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use iced_x86::{Instruction, Mnemonic};

use self::processor::Processor;
use super::notify::Warnings;
use super::patch::{DecodedSite, Patches, View};
use super::watch::{Accessor, Observer};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::vm::{Address, Event, Hold, Layout, PatchSet, Pause};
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
    pub observer: Observer<'a>,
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
        observer: Observer<'a>,
        scratch: Option<PhysAddr>,
        defers: &'a dyn Fn(&Event) -> bool,
    ) -> Self {
        Self {
            patches,
            pause,
            layout,
            warnings,
            observer,
            scratch,
            defers,
            deferred: Vec::new(),
            has_run_in_place: false,
        }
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
        let (hold, before) = (self.pause.hold(), vcpu.cpu().clone());
        self.in_place(vcpu, &hold, before, !is_debugging)
    }

    /// Lets the CPU try to fetch from rip, which is not mapped.
    pub fn fault(&mut self, vcpu: &mut impl Processor) -> Result<()> {
        let (hold, before) = (self.pause.hold(), vcpu.cpu().clone());
        self.in_place(vcpu, &hold, before, false).map(drop)
    }

    /// Carries out the instruction at rip, which KVM has begun to emulate and which waits at the read of `event`.
    pub fn finish_read(&mut self, vcpu: &mut impl Processor, event: &Event) -> Result<()> {
        let (hold, before) = (self.pause.hold(), vcpu.cpu().clone());
        self.forward(vcpu, event, Some(&hold))?;
        self.in_place(vcpu, &hold, before, false).map(drop)
    }

    /// Makes the `stores` that KVM has left of the first item of the `rep` at rip, and carries out the other items.
    pub fn finish_rep(&mut self, vcpu: &mut impl Processor, before: Cpu, stores: &[(PhysAddr, Vec<u8>)]) -> Result<()> {
        let hold = self.pause.hold();
        self.observer.keep(stores.iter().map(|(addr, _)| addr.page()));
        stores.iter().try_for_each(|(addr, bytes)| self.store(*addr, bytes, Some(&hold), None))?;
        self.in_place(vcpu, &hold, before, false).map(drop)
    }

    /// Makes the `stores` that KVM has left of an instruction that is otherwise done.
    pub fn finish_store(&mut self, by: &Accessor, stores: &[(PhysAddr, Vec<u8>)]) -> Result<()> {
        let (view, written) =
            (View(self.patches), stores.iter().map(|(addr, bytes)| (*addr, bytes.len() as u64, true)));
        let may_be_code = stores.iter().any(|(addr, _)| self.patches.may_have_sites(*addr));
        let hold = may_be_code.then(|| self.pause.hold());
        let store = |(addr, bytes): &(PhysAddr, Vec<u8>)| match &hold {
            Some(hold) => self.store(*addr, bytes, Some(hold), None),
            None => Ok(_ = view.write(*addr, bytes)),
        };
        self.observer.observe(&Vec::from_iter(written), by, || (true, stores.iter().try_for_each(store)))
    }

    /// Runs the instruction at rip, which began with the registers `before`.
    fn in_place(
        &mut self,
        vcpu: &mut impl Processor,
        hold: &Hold<'_>,
        before: Cpu,
        may_emulate: bool,
    ) -> Result<Outcome> {
        // Another vCPU may have rewritten the instruction while this one waited for the hold.
        let (instruction, _) = x86::fetch(vcpu.cpu(), &View(self.patches));
        let outcome = self.run_in_place(vcpu, hold, &instruction, may_emulate);
        let has_run = !matches!(outcome, Ok(Outcome::Faulted)) || x86::access::repeats(&instruction);
        self.observer.end_step(has_run.then_some(&instruction), before, vcpu.cpu());
        self.patches.end_step(hold).and(outcome)
    }

    /// As [`Patches::open`], with the observer told first.
    fn open(&mut self, hold: &Hold<'_>, pages: Option<&[PhysAddr]>) -> Result<bool> {
        self.observer.keep(pages.map_or_else(|| self.patches.ram.restricted_pages(), <[_]>::to_vec));
        self.patches.open(hold, pages)
    }

    /// Lets the CPU deliver `vector`, which needs a protected page for its stack or its tables.
    pub fn deliver(&mut self, vcpu: &mut impl Processor, vector: u8) -> Result<()> {
        let (hold, view, cpu) = (self.pause.hold(), View(self.patches), vcpu.cpu().clone());
        let handler = Vec::from_iter(tables::handler(&cpu, &view, vector));
        self.open(&hold, Some(&paging::pages(&cpu, &view, [cpu.stack_top().back(1)])))?;
        let delivered = self.run_until(vcpu, &hold, &handler, Vec::new());
        self.observer.end_step(None, cpu, vcpu.cpu());
        self.patches.end_step(&hold).and(delivered)
    }

    /// Leaves `event` to the machine. `hold` is the vCPU's own, if it has one.
    pub fn forward(&self, vcpu: &mut impl Processor, event: &Event, hold: Option<&Hold<'_>>) -> Result<()> {
        let device = match *event {
            Event::Dma(device) => Some(device),
            Event::PortWrite { port, .. } => Some(Address::Port(port)),
            _ => None,
        };
        let store = |addr, bytes: &[u8]| self.store(addr, bytes, hold, device);
        let warning = vcpu.forward(event, &self.observer.memory_for(device), &store)?;
        warning.inspect(|warning| self.warnings.once(warning, vcpu.cpu().pc()));
        Ok(())
    }

    /// Writes within one page, even over probed code. What a `device` writes is observed.
    fn store(&self, addr: PhysAddr, bytes: &[u8], hold: Option<&Hold<'_>>, device: Option<Address>) -> Result<()> {
        let write_code = |hold| {
            let write = || (true, self.patches.write_code(hold, addr, bytes));
            let written = [(addr, bytes.len() as u64, true)];
            device.map_or_else(|| write().1, |device| self.observer.observe(&written, &Accessor::Device(device), write))
        };
        match hold {
            _ if self.observer.memory_for(device).write(addr, bytes) => Ok(()),
            Some(hold) => write_code(hold),
            None => write_code(&self.pause.hold()),
        }
    }

    fn emulate(&self, vcpu: &mut impl Processor, instruction: &Instruction) -> Result<bool> {
        let emulate = |cpu: &mut Cpu| x86::emulate(instruction, cpu, &View(self.patches));
        let emulated = self.observer.observe_emulation(instruction, vcpu.cpu(), emulate);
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
            let cpu = match event {
                Event::Tick { .. } => before.clone(),
                Event::Exception { .. } => Cpu { rip: before.rip, ..vcpu.cpu().clone() },
                _ => vcpu.cpu().clone(),
            };
            self.deferred.push((event.clone(), cpu));
        }
        Ok(event)
    }

    /// `None` if the instruction, or what is left of a `rep`, must run in place.
    fn run_copy(&mut self, vcpu: &mut impl Processor, site: &DecodedSite) -> Result<Option<Outcome>> {
        let (before, instruction) = (vcpu.cpu().clone(), &site.instruction);
        let is_unseen =
            self.layout.supplies_tables(&before) && before.bitness() == Bitness::Bits64 && !before.flag(flags::TF);
        // A copy would make its accesses past the observer.
        let Some(scratch) = self.scratch.filter(|_| is_unseen && !self.observer.is_active()) else { return Ok(None) };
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

    fn run_in_place(
        &mut self,
        vcpu: &mut impl Processor,
        hold: &Hold<'_>,
        &instruction: &Instruction,
        may_emulate: bool,
    ) -> Result<Outcome> {
        let (view, before) = (&View(self.patches), vcpu.cpu().clone());
        let has_opened_pages = self.open(hold, Some(&self.data_pages(&instruction, &before)))?;
        if has_opened_pages && may_emulate && self.emulate(vcpu, &instruction)? {
            return Ok(Outcome::Completed);
        }
        tracing::debug!(target: "guestflow::steps", "stepping in place at {}", before.pc());
        let successors = x86::step::successors(&instruction, &before, view, |index| vcpu.msr(index));
        let bytes =
            (0..instruction.len().max(1) as u64).filter_map(|at| paging::translate(&before, view, before.pc() + at));
        self.run_until(vcpu, hold, &successors, bytes.collect())?;

        let (has_stopped, cpu) = (vcpu.has_stopped(), vcpu.cpu());
        if has_stopped && cpu.pc() == before.pc() {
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
                    if !self.open(hold, Some(&likely))? && !self.open(hold, None)? {
                        self.forward(vcpu, &event, Some(hold))?;
                    }
                }
                Event::RamWrite { addr, .. } | Event::RamRead { addr, .. } if self.observer.is_watched(addr.page()) => {
                    self.open(hold, Some(&[addr.page()]))?;
                    self.forward(vcpu, &event, Some(hold))?;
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
        vcpu.end_msr().and(vcpu.block_interrupts(false))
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
