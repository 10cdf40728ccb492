//! Trap probes: a patched byte, or a debug register, stops the vCPU at a site.
//!
//! The patch stays in place while the instruction under it is carried out some other way, so there is no moment in which
//! another vCPU could slip past. `route` recognises a patch's exit, `step` carries the instruction out, and the
//! loop here ties them to the probes in `live`.

mod cache;
mod route;
mod step;

use std::rc::Rc;

use iced_x86::Instruction;

use self::cache::{Cache, Site};
use self::route::Gate;
use self::step::Outcome;
use super::flow::Follower;
use super::jump::Log;
use super::live::{Engine, Firing};
use super::sites::{View, Way};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::vm::{Exit, Hold, MARKER_PORT, Vcpu};
use crate::x86::{self, Bitness, paging};

/// One vCPU's loop.
pub(crate) struct Runner<'e> {
    engine: &'e Engine,
    vcpu: Vcpu<'e>,
    firing: Firing<'e>,
    log: Log,
    cache: Cache,
    /// The generation whose hardware breakpoints this vCPU has, and whose jumps it is known not to stand in.
    applied_generation: Option<u64>,
    gate: Gate,
    flow: Option<Follower<'e>>,
}

impl<'e> Runner<'e> {
    pub fn new(engine: &'e Engine, vcpu: Vcpu<'e>) -> Self {
        let firing = Firing::new(engine, vcpu.index);
        Self {
            engine,
            log: Log::new(engine, vcpu.index),
            vcpu,
            firing,
            cache: Cache::default(),
            applied_generation: None,
            gate: Gate::default(),
            flow: None,
        }
    }

    pub fn run(mut self) -> Result<()> {
        self.flow = Follower::new(self.engine, &self.vcpu)?;
        loop {
            self.firing.resume();
            let exit = self.resume();
            let engine = self.engine;
            self.firing.stop();
            self.log.fire(&mut self.firing, engine, &self.vcpu);
            if engine.jumps.are_in_use() && matches!(exit, Ok(Exit::Tick | Exit::Held | Exit::Stop) | Err(_)) {
                self.log.tally(engine);
            }
            let exit = exit?;
            match exit {
                Exit::Stop => {
                    self.firing.finish(&self.vcpu.cpu)?;
                    return self.flow.map_or(Ok(()), |flow| flow.finish(self.vcpu.last_registers()));
                }
                Exit::Held => continue,
                Exit::Tick => {
                    self.watch_gate()?;
                    self.firing.tick(&self.vcpu);
                    self.firing.finish(&self.vcpu.cpu)?;
                    self.flow.as_mut().map_or(Ok(()), Follower::tick)?;
                    continue;
                }
                _ if self.rewind_to_trap(&exit) => self.arrive()?,
                // The patch may have given way to a jump, in whose span the vCPU now stands.
                _ if self.rewind_removed_trap(&exit) => self.applied_generation = None,
                Exit::Protected | Exit::CannotEmulate => self.touched_watched_page(&exit)?,
                _ => self.serve(&exit, None)?,
            }
            self.firing.finish(&self.vcpu.cpu)?;
            self.spare_stack()?;
        }
    }

    /// A host that emulates ring 0 cannot push an interrupt's frame onto a protected page, and loses the interrupt.
    fn spare_stack(&self) -> Result<()> {
        let (engine, cpu) = (self.engine, &self.vcpu.cpu);
        let page = (engine.host_emulates && cpu.ring() == 0).then(|| self.physical(cpu.stack_top().back(1))).flatten();
        let Some(page) = page.map(PhysAddr::page).filter(|page| engine.sites.is_guarded(*page)) else { return Ok(()) };
        engine.warn_once(
            "a stack shares its page with a probe, so on this host a rewrite of that code would end the probe",
            cpu.pc(),
        );
        engine.sites.unguard(&engine.vm.crew.hold(), &engine.vm.ram, page)
    }

    fn resume(&mut self) -> Result<Exit> {
        let (engine, sites, applied, log) =
            (self.engine, &self.engine.sites, &mut self.applied_generation, &mut self.log);
        self.vcpu.run(None, |vcpu| {
            log.expect(engine);
            if applied.replace(sites.generation()) == *applied {
                return Ok(());
            }
            let (pc, cpu) = (vcpu.cpu.pc(), &vcpu.cpu);
            let phys = engine.jumps.are_in_use().then(|| paging::translate(cpu, &engine.view(), pc)).flatten();
            if let Some(Way::Stub(entry)) = phys.map(|phys| sites.way(phys, pc)) {
                // Just past the `int3` of a one-byte instruction the vCPU stays, and that trap leads it to the stub.
                vcpu.divert(entry)?;
            }
            if sites.ever_had_breakpoints() { vcpu.set_breakpoints(sites.breakpoints()) } else { Ok(()) }
        })
    }

    /// Runs the guest in the middle of a step.
    fn proceed(&mut self, hold: Option<&Hold<'_>>) -> Result<Exit> {
        self.vcpu.run(hold, |_| Ok(()))
    }

    fn view(&self) -> View<'e> {
        self.engine.view()
    }

    fn physical(&self, addr: VirtAddr) -> Option<PhysAddr> {
        paging::translate(&self.vcpu.cpu, &self.view(), addr)
    }

    fn site(&mut self, ip: u64) -> Option<Rc<Site>> {
        self.cache.site(self.engine.view(), &self.vcpu.cpu, ip)
    }

    /// Deals with the site at rip, or hands it to its stub.
    fn arrive(&mut self) -> Result<()> {
        let (engine, pc) = (self.engine, self.vcpu.cpu.pc());
        let Some(site) = self.site(self.vcpu.cpu.rip) else { return Ok(()) };
        if let Some(fallback) = site.fallback {
            self.log.rewind(engine);
            self.vcpu.cpu.rip = fallback.site.0;
            self.site(fallback.site.0).map_or(Ok(()), |site| self.trap(site))?;
            if let Some((_, entry)) = fallback.next.filter(|(next, _)| *next == self.vcpu.cpu.pc()) {
                self.vcpu.cpu.rip = entry.0;
            }
            return Ok(());
        }
        let Some((span, phys)) = site.span.as_ref().and_then(|span| Some((span, self.physical(pc)?))) else {
            return self.trap(site);
        };
        match engine.sites.way(phys, pc) {
            Way::Trap => return self.trap(site),
            Way::Stub(entry) => self.vcpu.cpu.rip = entry.0,
            Way::Promote => engine.jumps.promote(engine, &self.vcpu, span, phys + (span.range().start - pc))?,
        }
        Ok(())
    }

    /// Fires the probes of `site`, around carrying out its instruction.
    fn trap(&mut self, mut site: Rc<Site>) -> Result<()> {
        let mut next = None;
        if site.concerns_os {
            next = self.engine.os.reached(self.engine, &mut self.vcpu)?;
            site = self.site(self.vcpu.cpu.rip).unwrap_or(site);
        }
        // Arming may add probes to this very instruction, so it starts over.
        if self.engine.pull_triggers(&site.hooks, &self.vcpu.cpu)? {
            return Ok(());
        }
        let mut fire = || self.firing.before(&site.hooks, &self.vcpu);
        match &mut self.flow {
            Some(flow) => flow.before(&self.vcpu.cpu, &site.instruction, fire)?,
            None => fire(),
        }
        let outcome = self.carry_out(&site)?;
        let completed = match &outcome {
            Outcome::Completed => Some(&self.vcpu.cpu),
            Outcome::CompletedAndTrapped(cpu) => Some(&**cpu),
            Outcome::Faulted => None,
        };
        match completed {
            Some(cpu) => self.firing.after(&self.vcpu, cpu),
            None => self.firing.expect_retry(&site.hooks),
        }
        if let Some((flow, cpu)) = self.flow.as_mut().zip(completed) {
            flow.after(cpu, &site.instruction)?;
        }
        if let Some(next) = next {
            self.firing.switch_to(next);
        }
        if site.loads_idt {
            self.watch_gate()?;
        }
        Ok(())
    }

    /// The guest ran into a page that is protected because it holds probes, or KVM cannot run its instruction.
    fn touched_watched_page(&mut self, exit: &Exit) -> Result<()> {
        let (sites, cpu) = (&self.engine.sites, &self.vcpu.cpu);
        let (instruction, _) = x86::fetch(cpu, &self.view());
        let code = self.code_pages(&instruction);
        let data = self.data_pages(&instruction);
        if sites.is_hidden(&code) || sites.has_worn_out(&data) {
            sites.reveal(&self.engine.vm.crew.hold(), &self.engine.vm.ram, &code, &data)?;
            self.watch_gate()
        } else if let Some(vector) = self.vcpu.vector_under_way() {
            self.deliver(vector)
        } else if self.physical(self.vcpu.cpu.pc()).is_some()
            && (*exit == Exit::Protected || code.iter().chain(&data).any(|page| sites.is_watched(*page)))
        {
            self.arrive()
        } else {
            self.serve(exit, None)
        }
    }

    /// Answers an exit that is not a probe's.
    fn serve(&mut self, exit: &Exit, hold: Option<&Hold<'_>>) -> Result<()> {
        let vm = &self.engine.vm;
        match (exit, hold) {
            (Exit::PortWrite { port: MARKER_PORT, size: 4, value }, _) => {
                self.firing.receive_marker(*value, &self.vcpu.cpu)
            }
            (Exit::RamWrite { addr, bytes }, _) if !vm.ram.is_sealed(*addr) => self.store(*addr, bytes, hold)?,
            (Exit::DiskRequests, _) => {
                let store = |addr, bytes: &[u8]| self.admits_transfer(addr) && self.store(addr, bytes, hold).is_ok();
                vm.devices.serve_disk(&self.view(), store)?
            }
            _ => self.vcpu.pass_on(exit, &self.engine.view())?,
        }
        // A subscriber may switch modules, so a marker met during a step waits until the step's hold is over.
        if hold.is_none() {
            self.firing.emit_marker(&self.vcpu);
        }
        Ok(())
    }

    /// Whether the disk may write to `addr`.
    fn admits_transfer(&self, addr: PhysAddr) -> bool {
        let (engine, is_stray) = (self.engine, self.engine.vm.layout.off_limits(addr).is_some());
        if is_stray {
            engine.warn_once("the guest asked the disk to write past the end of RAM, which failed", self.vcpu.cpu.pc());
        }
        !is_stray && engine.vm.ram.contains(addr)
    }

    /// Makes a write within one page on the guest's behalf, which may change probed code.
    fn store(&self, addr: PhysAddr, bytes: &[u8], hold: Option<&Hold<'_>>) -> Result<()> {
        let (vm, sites) = (&self.engine.vm, &self.engine.sites);
        match hold {
            _ if x86::Memory::write(&self.view(), addr, bytes) => Ok(()),
            Some(hold) => sites.write_code(hold, &vm.ram, addr, bytes),
            None => sites.write_code(&vm.crew.hold(), &vm.ram, addr, bytes),
        }
    }

    /// The pages from which the CPU fetches `instruction`, or the two bytes of a patch in its place.
    fn code_pages(&self, instruction: &Instruction) -> Vec<PhysAddr> {
        let pc = self.vcpu.cpu.pc();
        let length = instruction.len().max(self.engine.sites.patch.length());
        self.pages([pc, pc + (length as u64 - 1)])
    }

    fn data_pages(&self, instruction: &Instruction) -> Vec<PhysAddr> {
        self.pages(x86::step::accessed(instruction, &self.vcpu.cpu))
    }

    fn pages(&self, addrs: impl IntoIterator<Item = VirtAddr>) -> Vec<PhysAddr> {
        let mut pages = Vec::from_iter(addrs.into_iter().filter_map(|addr| self.physical(addr)).map(PhysAddr::page));
        pages.dedup();
        pages
    }

    fn is_64_bit(&self) -> bool {
        self.vcpu.cpu.bitness() == Bitness::Bits64
    }
}
