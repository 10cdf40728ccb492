//! One vCPU's loop: which part each event is for.
//!
//! A trap's patch stays in place while the instruction under it is carried out some other way, so there is no moment in
//! which another vCPU could slip past.

use std::rc::Rc;

use super::Session;
use super::patching::Patching;
use super::stopping::{CrashHandler, Stopping};
use super::watching::Watching;
use crate::addr::VirtAddr;
use crate::error::Result;
use crate::probe::debug::Cause;
use crate::probe::events::EventProbes;
use crate::probe::flow::Stream;
use crate::probe::hit::*;
use crate::probe::jump::LogReader;
use crate::probe::os::TaskChange;
use crate::probe::patch::{DecodedSite, Fallback, SiteCache, SpanEntry, View};
use crate::probe::step::{Outcome, Stepper};
use crate::probe::watch::Observer;
use crate::vm::{Blocked, Event, Vcpu};
use crate::x86::Cpu;

struct VcpuLoop<'a> {
    session: &'a Session,
    vcpu: Vcpu<'a>,
    sites: SiteCache<'a>,
    stepper: Stepper<'a>,
    hits: HitHandler<'a>,
    hit: Unfinished,
    log: LogReader<'a>,
    stream: Option<Stream<'a>>,
    patching: Patching<'a>,
    watching: Watching<'a>,
    events: EventProbes<'a>,
    stopping: Stopping<'a>,
    stopped_hit: Option<StoppedHit>,
    /// Whether KVM has told its registers yet, and whether it has left an instruction half done.
    has_registers: bool,
    is_within_instruction: bool,
    /// The generation of the site table for which this vCPU has its hardware breakpoints, and its rip outside any jump.
    generation: Option<u64>,
}

/// A hit that has stopped in the debugger with its record made and its instruction still to run.
struct StoppedHit {
    /// The instruction, and the top of the stack. The debugger may call a function before it goes on from there.
    at: [VirtAddr; 2],
    hit: Unfinished,
    next_task: Option<Running>,
}

/// Runs `vcpu` until it stops for good.
pub(crate) fn run_vcpu(session: &Session, vcpu: Vcpu<'_>, on_crash: Option<CrashHandler<'_>>) -> Result<()> {
    let Session { vm, patches, recorder, warnings, strategy, .. } = session;
    let guest = &GuestAccess { vcpu: vcpu.index, memory: View(patches), layout: &vm.layout, tasks: &*session.os };
    let defers = &|event: &Event| {
        matches!(event, Event::Tick { .. } | Event::Exception { .. })
            || session.event_kinds.iter().any(|it| it.wants(event))
    };
    let observer = Observer::new(&session.watches, View(patches), recorder, vcpu.index);
    let scratch = (!strategy.has_own_idt).then(|| vm.layout.scratch(vcpu.index));
    let admission = Admission::new(vcpu.index, recorder, &session.hits);
    let calls = CallTracker::new(&session.calls, &session.places, vm.layout.traits.has_jump_space);
    let rows = RowBuilder::new(recorder, &session.places, warnings, session.images.subscribers.list());
    let overhead =
        Overhead::new(strategy.host.exit_cost, session.flow.get().is_some_and(|it| it.has_stream(vcpu.index)));
    let mut vcpu_loop = VcpuLoop {
        session,
        sites: SiteCache::new(patches),
        stepper: Stepper::new(patches, &vm.pause, &vm.layout, warnings, observer, scratch, defers),
        hits: HitHandler::new(guest, admission, calls, rows, overhead),
        hit: Unfinished::default(),
        log: LogReader::new(&session.stubs, &vm.clock, vcpu.index),
        stream: session.flow.get().map(|flow| Stream::new(flow, &vcpu)).transpose()?,
        patching: Patching::new(session),
        watching: Watching::new(session),
        events: EventProbes::new(&session.events, vcpu.index),
        stopping: Stopping::new(session, vcpu.index),
        stopped_hit: None,
        has_registers: false,
        is_within_instruction: false,
        generation: None,
        vcpu,
    };
    let outcome = vcpu_loop.run();
    session.stubs.tally(guest.vcpu);
    vcpu_loop.hits.overhead.mark(recorder.now());
    recorder.add_guest_times(guest.vcpu, vcpu_loop.hits.overhead.take_marks());
    outcome?;
    let VcpuLoop { mut vcpu, mut stream, mut stopping, .. } = vcpu_loop;
    stopping.show_crash(&mut vcpu, &mut stream, on_crash)?;
    let mut last = vcpu.last_registers().clone();
    last.rip = session.stubs.instruction_before(last.pc()).map_or(last.rip, |addr| addr.0);
    stream.map_or(Ok(()), |stream| stream.finish(&last))?;
    vcpu.registers().map(|registers| session.stops.leave(vcpu.index, registers))
}

impl VcpuLoop<'_> {
    fn run(&mut self) -> Result<()> {
        loop {
            let event = self.next_event()?;
            let has_found_program = self.session.finds_program(&event, &self.vcpu)?;
            match &event {
                Event::Trap | Event::Msr => self.arrive()?,
                Event::Blocked(_) if has_found_program => self.patching.follow_user_trap_handler(&self.vcpu)?,
                Event::Blocked(blocked) => self.unblock(blocked, &event)?,
                Event::Held if self.stopping.is_arriving() => self.stop_for_debugger()?,
                Event::Held | Event::Stop | Event::Accessed => {}
                _ if self.watching.takes(&event, &mut self.vcpu, &mut self.stepper)? => self.end_step(None)?,
                _ => {
                    self.stepper.forward(&mut self.vcpu, &event, None)?;
                    self.observe(&event, &self.vcpu.cpu.clone())?;
                }
            }
            self.report(None);
            self.stops_at_record();
            self.patching.follow_up(&mut self.hits.admission.follow_ups, &self.vcpu.cpu)?;
            self.session.search_after(&event, &self.vcpu)?;
            match event {
                Event::Stop => {
                    self.events.end_line(&self.vcpu, &mut self.hits);
                    return self.session.host_needs().map_or(Ok(()), |it| it.check(self.vcpu.last_registers()));
                }
                Event::Tick { is_idle: false, .. } if let Some(needs) = self.session.host_needs() => {
                    needs.check(&self.vcpu.cpu)?
                }
                Event::Held | Event::Tick { .. } | Event::Accessed => {}
                Event::Loaded => self.patching.patch_loaded_code()?,
                _ => self.patching.keep_stack_writable(&self.vcpu)?,
            }
        }
    }

    /// Runs the guest, and handles the hits that it has logged on the way.
    fn next_event(&mut self) -> Result<Event> {
        let mut event = self.enter_guest();
        while matches!(event, Ok(Event::Accessed)) && self.events.put_off(&mut self.vcpu, &self.hits.rows) {
            event = self.vcpu.run(&mut self.sites);
        }
        self.hits.overhead.leave_guest(self.session.recorder.now(), matches!(event, Ok(Event::Trap)));
        self.events.catch_up(&self.vcpu, &mut self.hits);
        self.read_log();
        self.has_registers = true;
        self.is_within_instruction = matches!(event, Ok(Event::Accessed | Event::RamRead { .. }));
        event
    }

    fn read_log(&mut self) {
        self.log
            .read(&mut self.hits, &self.vcpu, &mut |passage| self.stream.iter_mut().for_each(|it| it.logged(&passage)));
    }

    fn enter_guest(&mut self) -> Result<Event> {
        let (patches, pc) = (&self.session.patches, self.vcpu.cpu.pc());
        if self.vcpu.has_stopped() || !self.session.vm.pause.wait_until_runnable(|| self.stopping.is_wanted()) {
            return Ok(Event::Stop);
        }
        let has_siteless_probes = patches.changes_anywhere() > 0;
        let is_out_of_date = self.generation != Some(patches.generation());
        if self.stopping.begins()
            || has_siteless_probes && !self.has_registers
            || self.is_within_instruction && is_out_of_date
        {
            self.vcpu.stop_between_instructions();
            return self.run_guest();
        } else if has_siteless_probes && self.follow_siteless_probes()?
            || is_out_of_date && self.stream.as_mut().map_or(Ok(false), Stream::follow_sites)?
        {
            return Ok(Event::Held);
        } else if self.stopping.is_stepping() {
            // No fetch will show that the vCPU has come to a program that is being searched for.
            return self.session.search_before_step(&self.vcpu).map(|()| Event::Trap);
        }
        self.log.expect_entries(self.session.patches.extent());
        self.generation = Some(patches.generation());
        if self.stepper.has_run_in_place() || is_out_of_date {
            let phys = self.session.stubs.are_in_use().then(|| self.session.physical_pc(&self.vcpu.cpu)).flatten();
            if let Some(SpanEntry::Stub(entry)) = phys.map(|phys| patches.span_entry(phys, pc)) {
                // Just past the `int3` of a one-byte instruction the vCPU stays, and that trap leads it to the stub.
                self.vcpu.divert(entry)?;
            }
            self.vcpu.set_breakpoints(patches.breakpoints())?;
        }
        self.run_guest()
    }

    fn run_guest(&mut self) -> Result<Event> {
        self.hits.overhead.enter_guest(self.session.recorder.now());
        self.vcpu.run(&mut self.sites)
    }

    /// KVM has left the vCPU between two instructions, because it is wanted stopped.
    fn stop_for_debugger(&mut self) -> Result<()> {
        if !self.stopping.can_stop(&mut self.vcpu, &mut self.sites)? {
            return Ok(());
        }
        self.log.expect_entries(self.session.patches.extent());
        self.stopping.leave_stub(&mut self.vcpu, &mut self.sites, &mut self.stepper)?;
        self.read_log();
        self.end_step(None)?;
        if self.vcpu.has_stopped() {
            return Ok(());
        }
        self.stopping.wait(&mut self.vcpu, &mut self.stream)?;
        // rip may be within the bytes of a jump now.
        self.generation = None;
        self.patching.follow_user_trap_handler(&self.vcpu)?;
        let here = [self.vcpu.cpu.pc(), self.vcpu.cpu.stack_top()];
        if let Some((stopped, site)) = self.stopped_hit.take_if(|stopped| stopped.at == here).zip(self.site()) {
            self.hit = stopped.hit;
            self.hits.observe(&self.vcpu.cpu, &site.hooks);
            self.complete(&site, stopped.next_task)?;
        }
        // An interrupt within a span that has only its traps would later return into the midst of its jump.
        let span = self.site().and_then(|site| site.span.clone()).zip(self.session.physical_pc(&self.vcpu.cpu));
        span.map_or(Ok(()), |(span, phys)| self.patching.promote(&span, phys, &self.vcpu, &self.hits.rows))
    }

    /// Brings the machine in line with the watchpoints and event probes. True if that took a hold.
    fn follow_siteless_probes(&mut self) -> Result<bool> {
        let now = HitContext::new(self.hits.guest, &self.vcpu, &self.vcpu.cpu);
        Ok(self.watching.follow(now)? || self.events.follow(&mut self.vcpu, self.hits.rows.recorder)?)
    }

    /// Records the accesses to watched memory and to devices so far. Those in a step were made from the registers `before` it.
    fn report(&mut self, before: Option<&Cpu>) {
        if self.stepper.observer.has_hits()
            && let Some(watchpoint) = self.watching.report(&self.stepper.observer, &self.vcpu, &mut self.hits)
        {
            self.stopping.stop(Cause::Watchpoint(watchpoint));
        }
        if !self.vcpu.accesses.entries.is_empty() {
            self.events.report_accesses(&mut self.vcpu, before, &mut self.hits);
        }
    }

    /// Whether the vCPU is to stop for a record that it has just made.
    fn stops_at_record(&mut self) -> bool {
        // One that is stepping stops anyway.
        let probe = self.hits.rows.stopping_probe.take().filter(|_| !self.stopping.is_stepping());
        probe.is_some_and(|probe| self.stopping.stop(Cause::Notice(format!("the probe `{probe}` has a record"))))
    }

    fn end_step(&mut self, before: Option<&Cpu>) -> Result<()> {
        self.report(before);
        self.stepper.take_deferred().iter().try_for_each(|(event, cpu)| self.observe(event, cpu))
    }

    fn site(&mut self) -> Option<Rc<DecodedSite>> {
        self.sites.site(&self.vcpu.cpu, self.vcpu.cpu.rip)
    }

    /// Deals with the site at rip, or hands it to its stub.
    fn arrive(&mut self) -> Result<()> {
        let Some(site) = self.site() else {
            if self.stopping.is_stepping() {
                self.stepper.fault(&mut self.vcpu)?;
                self.stopping.end_instruction();
            }
            return self.end_step(None);
        };
        if let Some(fallback) = site.fallback {
            return self.trap_from_stub(fallback);
        } else if !site.copied.is_empty() {
            return self.session.leave_copied_trap(&site.copied, &self.vcpu);
        }
        let span = site.span.as_ref().filter(|_| !self.stopping.is_stepping());
        let Some((span, phys)) = span.and_then(|span| Some((span, self.session.physical_pc(&self.vcpu.cpu)?))) else {
            return self.trap(site);
        };
        match self.session.patches.span_entry(phys, self.vcpu.cpu.pc()) {
            SpanEntry::Trap => return self.trap(site),
            SpanEntry::Stub(entry) => self.vcpu.cpu.rip = entry.0,
            SpanEntry::NoStubYet => self.patching.promote(span, phys, &self.vcpu, &self.hits.rows)?,
        }
        Ok(())
    }

    /// A stub could not log its hit. The instruction is trapped at its own address, and the stub goes on with the next.
    fn trap_from_stub(&mut self, fallback: Fallback) -> Result<()> {
        self.log.empty();
        self.vcpu.cpu.rip = fallback.site.0;
        self.site().map_or(Ok(()), |site| self.trap(site))?;
        if let Some((_, entry)) = fallback.next.filter(|(next, _)| *next == self.vcpu.cpu.pc()) {
            self.vcpu.cpu.rip = entry.0;
        }
        Ok(())
    }

    /// Tells [`Os`](crate::probe::os::Os) of `site` and pulls its triggers, and then carries its instruction out.
    fn trap(&mut self, mut site: Rc<DecodedSite>) -> Result<()> {
        let (session, mut next_task) = (self.session, None);
        if self.stopping.breaks_at(&site, HitContext::new(self.hits.guest, &self.vcpu, &self.vcpu.cpu))? {
            return Ok(());
        } else if site.concerns_os {
            match session.os.reached(&mut self.vcpu)? {
                Some(TaskChange::Switch(next)) => next_task = Some(next),
                Some(TaskChange::Exit(task)) => session.calls.abandon_task(task),
                None => {}
            }
            site = self.site().unwrap_or(site);
        }
        let mut triggers = site.hooks.iter().filter(|hook| hook.is_trigger()).peekable();
        // Arming may add probes to this very instruction, so it starts over.
        if triggers.peek().is_some() {
            return triggers.try_for_each(|trigger| {
                let (hold, now) =
                    (session.vm.pause.hold(), HitContext::new(self.hits.guest, &self.vcpu, &self.vcpu.cpu));
                let armed = session.arming.pull_trigger(&hold, trigger, now.cpu)?;
                self.watching.locate_at(&hold, &armed, trigger.point.addr, now)
            });
        }
        if let Some(needs) = session.host_needs().filter(|_| site.uses_pages) {
            needs.check_before(&site.instruction, &self.vcpu.cpu)?;
        }
        if site.is_crossing {
            self.events.cross(&self.vcpu, &mut self.hits);
        }
        self.begin(&site)?;
        if self.stops_at_record() {
            let at = [self.vcpu.cpu.pc(), self.vcpu.cpu.stack_top()];
            self.stopped_hit = Some(StoppedHit { at, hit: std::mem::take(&mut self.hit), next_task });
            return Ok(());
        }
        self.complete(&site, next_task)
    }

    /// The rest of a trap, once its hit has begun.
    fn complete(&mut self, site: &DecodedSite, next_task: Option<Running>) -> Result<()> {
        self.carry_out(site)?;
        self.stopping.end_instruction();
        next_task.into_iter().for_each(|next| self.hits.switch_to(next));
        if site.loads_idt { self.patching.follow_user_trap_handler(&self.vcpu) } else { Ok(()) }
    }

    /// The probes and the branch trace before the instruction of `site`.
    fn begin(&mut self, site: &DecodedSite) -> Result<()> {
        let (guest, instruction) = (self.hits.guest, &site.instruction);
        let is_traced = self.is_traced(site);
        self.stream
            .as_mut()
            .filter(|_| is_traced)
            .map_or(Ok(()), |stream| stream.before(&self.vcpu.cpu, instruction))?;
        if !site.hooks.is_empty() {
            self.hits.observe(&self.vcpu.cpu, &site.hooks);
        }
        self.hits.before(&mut self.hit, &site.hooks, HitContext::new(guest, &self.vcpu, &self.vcpu.cpu));
        self.switch_flow()?;
        self.stream.as_mut().filter(|_| is_traced).map_or(Ok(()), |stream| stream.resume(&self.vcpu.cpu, instruction))
    }

    /// Steps that instruction, with the probes and the branch trace after it.
    fn carry_out(&mut self, site: &DecodedSite) -> Result<()> {
        let (guest, instruction) = (self.hits.guest, &site.instruction);
        let may_debug = self.session.os.may_debug().unwrap_or(self.session.strategy.may_debug);
        let is_debugging = may_debug && self.vcpu.guest_is_debugging()?;
        let before = self.events.hears_of_accesses().then(|| self.vcpu.cpu.clone());
        let after = match self.stepper.step(&mut self.vcpu, site, is_debugging)? {
            Outcome::Completed => None,
            Outcome::CompletedAndTrapped(cpu) => Some(cpu),
            Outcome::Faulted => {
                self.hits.faulted(&self.hit, &site.hooks, HitContext::new(guest, &self.vcpu, &self.vcpu.cpu));
                return self.end_step(before.as_ref());
            }
        };
        if self.stepper.has_deferred() || self.stepper.observer.has_hits() || !self.vcpu.accesses.entries.is_empty() {
            self.end_step(before.as_ref())?;
            self.hits.locate(self.hit.before(), &site.hooks);
        }
        let cpu = after.as_deref().unwrap_or(&self.vcpu.cpu);
        self.hits.after(&mut self.hit, HitContext::new(guest, &self.vcpu, cpu));
        self.switch_flow()?;
        let cpu = after.as_deref().unwrap_or(&self.vcpu.cpu);
        let is_traced = self.is_traced(site);
        self.stream.as_mut().filter(|_| is_traced).map_or(Ok(()), |stream| stream.after(cpu, instruction))
    }

    /// Whether the branch trace is to hear of a step of `site`. One in a stub was only blocked, and the stub logs it.
    fn is_traced(&self, site: &DecodedSite) -> bool {
        self.stream.is_some() && !self.session.stubs.contains(VirtAddr(site.instruction.ip()))
    }

    /// The instruction at rip cannot run, most likely for a page that is protected because it holds sites.
    fn unblock(&mut self, blocked: &Blocked, event: &Event) -> Result<()> {
        let Session { vm, patches, arming, .. } = self.session;
        let due = patches.pages_due(&blocked.code, &blocked.data);
        if !due.is_empty() {
            arming.mark_armed(&patches.patch_pages(&vm.pause.hold(), &due)?);
            self.patching.follow_user_trap_handler(&self.vcpu)
        } else if let Some(vector) = blocked.vector {
            self.stepper.deliver(&mut self.vcpu, vector)?;
            self.end_step(None)
        } else if blocked.by_protection {
            self.arrive()
        } else {
            self.stepper.forward(&mut self.vcpu, event, None)
        }
    }

    /// Offers `event`, at which the registers were `cpu`, to each kind of event, and does what is due at a tick.
    fn observe(&mut self, event: &Event, cpu: &Cpu) -> Result<()> {
        let session = self.session;
        if let Event::Exception { vector, error_code } = *event {
            self.events.report_vector(&[vector], error_code, cpu, None, &self.vcpu, &mut self.hits);
        }
        let mut kinds = session.event_kinds.iter().filter(|kind| kind.wants(event)).peekable();
        if kinds.peek().is_some() || matches!(event, Event::Tick { is_idle: false, .. }) {
            self.hits.observe(cpu, &[]);
        }
        let now = HitContext::new(self.hits.guest, &self.vcpu, cpu);
        kinds.for_each(|kind| kind.record(event, now, &mut self.hits.rows, &session.pseudo_probes));
        if let Event::Tick { .. } = event {
            session.stubs.tally(self.vcpu.index);
            session.recorder.add_guest_times(self.vcpu.index, self.hits.overhead.take_marks());
            session.breakpoints.place_the_rest(cpu)?;
            session.watches.take_refusal().into_iter().for_each(|why| _ = self.stopping.stop(Cause::Notice(why)));
            self.patching.follow_user_trap_handler(&self.vcpu)?;
            self.stream.as_mut().map_or(Ok(()), Stream::tick)?;
        }
        Ok(())
    }

    /// Does what recorded probes have asked of the branch trace. On a vCPU that is not traced, that is nothing.
    fn switch_flow(&mut self) -> Result<()> {
        let (vcpu, mut switches) = (self.vcpu.index, self.hits.rows.flow_switches.drain(..));
        let flow = self.session.flow.get().filter(|flow| flow.has_stream(vcpu));
        flow.map_or(Ok(()), |flow| switches.try_for_each(|is_on| flow.switch(Some(vcpu), is_on)))
    }
}
