//! One vCPU's part in debugging: when it stops, getting it to where the guest would be, and what it does while stopped.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::Session;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::debug::{Cause, Inspection, Order};
use crate::probe::flow::Stream;
use crate::probe::hit::HitContext;
use crate::probe::patch::{DecodedSite, Location, SiteCache, StopReason, View};
use crate::probe::step::Stepper;
use crate::vm::{Crash, PatchSet, Vcpu};
use crate::x86::{Cpu, tables};

/// More instructions than any stub runs from one of the guest's to the next.
const MAX_STUB_STEPS: usize = 10_000;

/// Told of a crash on a thread of its own, while every vCPU is stopped.
pub(crate) type CrashHandler<'a> = &'a (dyn Fn(&Inspection<'_>, &Crash) + Sync);

#[derive(Clone, Copy, PartialEq)]
enum Step {
    None,
    /// The instruction at rip is to be carried out, before any interrupt.
    Due,
    /// The same once the vCPU is back at this one, since it is halted or an interrupt is already on its way.
    Awaited(VirtAddr, PhysAddr),
}

pub(super) struct Stopping<'a> {
    session: &'a Session,
    vcpu: u32,
    /// Why it is to stop by itself, before its next instruction.
    cause: Option<Cause>,
    step: Step,
    /// It has asked KVM to finish the present instruction, so as to stop.
    is_arriving: bool,
    /// It could not stop there, and is to run once more.
    runs_on: bool,
}

impl<'a> Stopping<'a> {
    pub fn new(session: &'a Session, vcpu: u32) -> Self {
        Self { session, vcpu, cause: None, step: Step::None, is_arriving: false, runs_on: false }
    }

    pub fn is_wanted(&self) -> bool {
        self.cause.is_some() || self.session.stops.wants(self.vcpu)
    }

    /// Whether the vCPU is to stop, and not to enter the guest.
    pub fn begins(&mut self) -> bool {
        self.is_arriving = !std::mem::take(&mut self.runs_on) && self.is_wanted();
        self.is_arriving
    }

    pub fn is_arriving(&self) -> bool {
        self.is_arriving
    }

    pub fn is_stepping(&self) -> bool {
        self.step == Step::Due
    }

    /// Makes the vCPU stop before its next instruction, if a debugger is attached. False if none is.
    pub fn stop(&mut self, cause: Cause) -> bool {
        let has_debugger = self.session.stops.has_debugger();
        // A debugger that misses a watchpoint's stop shows a stale value, while the other causes only need some stop.
        if has_debugger && (self.cause.is_none() || matches!(cause, Cause::Watchpoint(_))) {
            self.cause = Some(cause);
        }
        has_debugger
    }

    /// The vCPU has carried out an instruction, or taken its fault.
    pub fn end_instruction(&mut self) {
        if self.is_stepping() {
            self.step = Step::None;
            self.stop(Cause::Stepped);
        }
    }

    /// Whether the vCPU is to stop at `site`, before its instruction and its probes.
    pub fn breaks_at(&mut self, site: &DecodedSite, now: HitContext<'_>) -> Result<bool> {
        if matches!(self.step, Step::Awaited(addr, _) if addr == now.cpu.pc()) {
            self.set_step(Step::Due)?;
        }
        // A debugger does not know the code by its other addresses, and would never step past the breakpoint there.
        let mut breakpoints = site.breakpoints.iter().filter(|it| it.addr == now.cpu.pc());
        let holds = breakpoints.any(|breakpoint| {
            breakpoint.exits.fetch_add(1, Relaxed);
            breakpoint.condition.as_ref().is_none_or(|condition| condition.holds(&now) != Ok(false))
        });
        Ok(holds && !self.is_stepping() && self.stop(Cause::Breakpoint))
    }

    fn set_step(&mut self, step: Step) -> Result<()> {
        let Session { vm, patches, .. } = self.session;
        let stop = |site| [(Location::Memory(site), StopReason::AwaitedStep(self.vcpu))];
        if let Step::Awaited(_, site) = std::mem::replace(&mut self.step, step) {
            patches.remove(&vm.pause.hold(), stop(site))?;
        }
        if let Step::Awaited(_, site) = step { patches.add(&vm.pause.hold(), stop(site)) } else { Ok(()) }
    }

    /// Whether the vCPU can stop where KVM has left it. If it is on its way to a trap, it runs on to that.
    pub fn can_stop(&mut self, vcpu: &mut Vcpu<'_>, sites: &mut SiteCache<'_>) -> Result<bool> {
        let (Session { vm, patches, stubs, .. }, cpu) = (self.session, vcpu.cpu.clone());
        let (vector, handler) = (vcpu.vector_under_way(), vcpu.user_trap_handler(&View(patches)));
        let is_in_handler = vm.layout.is_vector_stub(&cpu, cpu.pc())
            || handler.is_some() && handler == self.session.physical_pc(&cpu) && sites.is_patched(&cpu, cpu.rip);
        let is_raising = vector.is_some_and(|it| [tables::BREAKPOINT, tables::GENERAL_PROTECTION].contains(&it))
            || (cpu.ring() == 3 && sites.is_patched(&cpu, cpu.rip) || sites.is_patched(&cpu, cpu.rip.wrapping_sub(1)))
                && vcpu.has_pending_exception()?;
        self.runs_on =
            self.cause.is_none() && (is_in_handler || is_raising) || vector.is_some() && stubs.contains(cpu.pc());
        self.is_arriving = false;
        Ok(!self.runs_on)
    }

    /// Steps through a stub to the guest's next instruction, and puts rip at that instruction's own address.
    pub fn leave_stub(&self, vcpu: &mut Vcpu<'_>, sites: &mut SiteCache<'_>, stepper: &mut Stepper<'_>) -> Result<()> {
        let stubs = &self.session.stubs;
        for _ in 0..MAX_STUB_STEPS {
            if !stubs.contains(vcpu.cpu.pc()) || vcpu.has_stopped() {
                break;
            } else if let Some(original) = stubs.instruction_before(vcpu.cpu.pc()) {
                vcpu.cpu.rip = original.0;
            } else if let Some(site) = sites.site(&vcpu.cpu, vcpu.cpu.rip) {
                stepper.step(vcpu, &site, false)?;
            }
        }
        Ok(())
    }

    /// Stays stopped, and carries out the debugger's orders, until the vCPU is to go on.
    pub fn wait(&mut self, vcpu: &mut Vcpu<'_>, stream: &mut Option<Stream<'a>>) -> Result<()> {
        let Session { vm, stops, stubs, patches, flow, .. } = self.session;
        stubs.tally(self.vcpu);
        vm.devices.console.flush_line();
        self.set_step(Step::None)?;
        if let Some(cause) = self.cause.take() {
            let holds_others = !matches!(cause, Cause::Stepped) && vm.layout.vcpus > 1;
            stops.report(self.vcpu, cause);
            drop(holds_others.then(|| vm.pause.hold()));
        }
        let (mut outcome, mut flush) = (Ok(()), |cpu: &Cpu| stream.as_mut().map_or(Ok(()), |it| it.suspend(cpu)));
        let steps = loop {
            outcome = match stops.await_order(self.vcpu, vcpu.registers()?, outcome) {
                Order::Resume { steps } => break steps,
                Order::FlushTrace => flush(&vcpu.cpu),
                Order::Write(new) if new.cpu.pc() == vcpu.cpu.pc() => vcpu.set_registers(&new),
                Order::Write(new) => flush(&vcpu.cpu).and_then(|()| vcpu.set_registers(&new)),
            };
        };
        if vcpu.has_stopped() {
            return Ok(());
        }
        vcpu.excuse_stop();
        if stream.is_none() {
            *stream = flow.get().map(|flow| Stream::new(flow, vcpu)).transpose()?;
        }
        stream.as_mut().map_or(Ok(()), |stream| stream.go_on(&vcpu.cpu))?;
        if steps && (vcpu.is_halted()? || vcpu.vector_under_way().is_some()) {
            match self.session.physical_pc(&vcpu.cpu).filter(|site| patches.can_patch(*site)) {
                Some(site) => self.set_step(Step::Awaited(vcpu.cpu.pc(), site))?,
                None => _ = self.stop(Cause::Stepped),
            }
        } else if steps {
            self.step = Step::Due;
        }
        Ok(())
    }

    /// Shows the vCPU's crash, if it has had one, to `handler` and to the debugger.
    pub fn show_crash(
        &mut self,
        vcpu: &mut Vcpu<'_>,
        stream: &mut Option<Stream<'a>>,
        handler: Option<CrashHandler<'_>>,
    ) -> Result<()> {
        let Session { vm, stops, .. } = self.session;
        let Some(crash) = vcpu.crash.clone().filter(|_| handler.is_some() || stops.has_debugger()) else {
            return Ok(());
        };
        // The trace leads to where the vCPU really is, which after a panic is not where it is shown.
        stream.as_mut().map_or(Ok(()), |stream| stream.suspend(&vcpu.cpu))?;
        if let Some(cpu) = &crash.cpu {
            vcpu.cpu = self.session.registers(cpu);
        }
        self.cause = Some(Cause::Crash(crash.clone()));
        let (inspection, crash) = (handler.map(|handler| (handler, stops.inspect())), &crash);
        drop(vm.pause.hold());
        thread::scope(|scope| {
            let handle = move || inspection.into_iter().for_each(|(handler, inspection)| handler(&inspection, crash));
            thread::Builder::new().spawn_scoped(scope, handle)?;
            self.wait(vcpu, &mut None)
        })
    }
}
