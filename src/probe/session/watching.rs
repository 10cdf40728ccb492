//! One vCPU's part in the watchpoints: finding their memory, the accesses that KVM emulates, and the records.

use std::sync::Arc;

use super::Session;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::Result;
use crate::expr::Space;
use crate::probe::breakpoint::Watchpoint;
use crate::probe::hit::{HitContext, HitHandler, Occurrence, Origin, Preceding};
use crate::probe::hook::Hook;
use crate::probe::patch::View;
use crate::probe::step::Stepper;
use crate::probe::watch::{Accessor, Observer, Owner, Watched};
use crate::recording::Phase;
use crate::sync::lock;
use crate::value::Value;
use crate::vm::{Event, Hold, Vcpu};
use crate::x86::{self, Cpu, access, cr0, paging};

pub(super) struct Watching<'a> {
    session: &'a Session,
    preceding: Preceding<'a>,
    /// [`Patches::changes_anywhere`](crate::probe::patch::Patches::changes_anywhere) when it last had nothing left to do.
    followed: u64,
}

impl<'a> Watching<'a> {
    pub fn new(session: &'a Session) -> Self {
        Self { session, preceding: Preceding::new(View(&session.patches), &session.places), followed: 0 }
    }

    fn hooks(&self) -> Vec<Arc<Hook>> {
        self.session.patches.hooks_anywhere().into_iter().filter(|hook| hook.watch().is_some()).collect()
    }

    /// Arms and disarms the watchpoints as the site table has them. True if that took a hold.
    pub fn follow(&mut self, now: HitContext<'_>) -> Result<bool> {
        let Session { vm, patches, watches, .. } = self.session;
        if self.followed == patches.changes_anywhere() {
            return Ok(false);
        }
        let is_due = |hook: &&Arc<Hook>| !watches.is_located(hook) && can_locate(hook, now);
        let hooks = self.hooks();
        if watches.has_armed(&hooks) && !hooks.iter().any(|hook| is_due(&hook)) {
            if hooks.iter().all(|hook| watches.is_located(hook)) {
                self.followed = patches.changes_anywhere();
            }
            return Ok(false);
        }
        let (hold, hooks) = (vm.pause.hold(), self.hooks());
        hooks.iter().filter(is_due).for_each(|hook| watches.locate(hook, self.find(hook, None, now)));
        self.arm(&hold, now.cpu).map(|()| true)
    }

    /// Gives the watchpoints among `hooks` the memory that they name at the site `trigger` of their `arm_at`.
    pub fn locate_at(
        &self,
        hold: &Hold<'_>,
        hooks: &[Arc<Hook>],
        trigger: VirtAddr,
        now: HitContext<'_>,
    ) -> Result<()> {
        let now = HitContext { entry: Some(&now.cpu.general), ..now };
        let watches = Vec::from_iter(hooks.iter().filter(|hook| hook.watch().is_some()));
        watches.iter().for_each(|hook| self.session.watches.locate(hook, self.find(hook, Some(trigger), now)));
        if watches.is_empty() { Ok(()) } else { self.arm(hold, now.cpu) }
    }

    fn arm(&self, hold: &Hold<'_>, cpu: &Cpu) -> Result<()> {
        self.session.watches.arm(hold, self.hooks())?;
        self.session.host_needs().map_or(Ok(()), |needs| needs.begin(hold, &self.session.places, cpu))
    }

    fn find(
        &self,
        hook: &Arc<Hook>,
        trigger: Option<VirtAddr>,
        now: HitContext<'_>,
    ) -> std::result::Result<Watched, String> {
        // With page-table isolation, the tables that map Linux lie a page below those of its user.
        let in_kernel = Cpu { cr3: now.cpu.cr3 & !PAGE_SIZE, ..now.cpu.clone() };
        self.find_through(hook, trigger, now).or_else(|why| match self.session.runs_linux() && now.cpu.ring() == 3 {
            true => self.find_through(hook, trigger, HitContext { cpu: &in_kernel, ..now }),
            false => Err(why),
        })
    }

    fn find_through(
        &self,
        hook: &Arc<Hook>,
        trigger: Option<VirtAddr>,
        now: HitContext<'_>,
    ) -> std::result::Result<Watched, String> {
        let (watch, program) = (hook.watch().ok_or("it is no watchpoint")?, lock(&hook.probe.planner).program.clone());
        let address =
            watch.address(trigger).evaluate(&now).map_err(|fault| format!("its address is not known ({fault})"))?;
        let address = address.as_u64().ok_or("its address is no number")?;
        let is_in_module = hook.probe.object.as_ref().is_some_and(|object| object.kernel_module().is_some());
        let is_ram = |addr: &PhysAddr| self.session.vm.ram.contains(*addr) && !self.session.vm.ram.is_read_only(*addr);
        let locate = |(addr, size): (VirtAddr, u64)| {
            let is_null = now.guest.layout.is_null(now.cpu, addr);
            let mapped = paging::translate(now.cpu, &now.guest.memory, addr).filter(|it| is_ram(it) && !is_null);
            let in_file = program.physical(addr).filter(|_| !is_in_module);
            let found = match watch.space {
                Space::Physical => Some(PhysAddr(addr.0)),
                // The guest may not have its own page tables yet.
                Space::Virtual if trigger.is_none() && hook.probe.object.is_none() => in_file.or(mapped),
                Space::Virtual => mapped.or(in_file),
            };
            let why = || format!("{addr} led to no RAM then; if it does later, say from where with `arm_at`");
            found.filter(is_ram).map(|start| (start, size)).ok_or_else(why)
        };
        let pieces =
            paging::pieces(VirtAddr(address), watch.size).map(locate).collect::<std::result::Result<_, _>>()?;
        Ok(Watched { owner: Owner::Probe(hook.clone()), address, pieces })
    }

    /// Deals with `event` if it is an access to a watched page that KVM has emulated.
    pub fn takes(&mut self, event: &Event, vcpu: &mut Vcpu<'_>, stepper: &mut Stepper<'_>) -> Result<bool> {
        match event {
            Event::RamRead { .. } => {
                let (instruction, _) = x86::fetch(&vcpu.cpu, &View(&self.session.patches));
                let is_taken =
                    access::repeats(&instruction) || stepper.observer.is_concerned_with(&instruction, &vcpu.cpu);
                if is_taken { stepper.finish_read(vcpu, event).map(|()| true) } else { Ok(false) }
            }
            Event::RamWrite { addr, bytes } if self.session.watches.has_page(addr.page()) => {
                self.finish_store(*addr, bytes, vcpu, stepper).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    fn finish_store(
        &mut self,
        addr: PhysAddr,
        bytes: &[u8],
        vcpu: &mut Vcpu<'_>,
        stepper: &mut Stepper<'_>,
    ) -> Result<()> {
        let (found, mut stores) = (self.preceding.store(&vcpu.cpu, addr, bytes), vec![(addr, bytes.to_vec())]);
        // `ins` stores many items at once.
        let is_whole = |(_, it): &(Cpu, iced_x86::Instruction)| {
            let size = it.memory_size().size().max(it.stack_pointer_increment().unsigned_abs() as usize);
            !it.is_string_instruction() && size == bytes.len()
        };
        if !found.as_ref().is_some_and(is_whole) {
            stores.extend(vcpu.rest_of_store());
            stores.retain(|(addr, _)| !self.session.vm.ram.is_read_only(*addr));
        }
        match found {
            Some((mut before, instruction)) if access::repeats(&instruction) && instruction.ip() == vcpu.cpu.rip => {
                let items =
                    stores.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() / instruction.memory_size().size();
                (1..items).for_each(|_| before = access::undo(&instruction, &before));
                stepper.finish_rep(vcpu, before, &stores)
            }
            Some((before, _)) => stepper.finish_store(&Accessor::Instruction(before.into()), &stores),
            None => stepper.finish_store(&Accessor::UnknownInstruction(vcpu.cpu.clone().into()), &stores),
        }
    }

    /// Makes the records of what `observer` has seen. Their captures have the registers after the access.
    ///
    /// Returns a watchpoint of the debugger's that has been hit.
    pub fn report(&self, observer: &Observer<'_>, vcpu: &Vcpu<'_>, hits: &mut HitHandler<'_>) -> Option<Watchpoint> {
        let mut of_debugger = None;
        hits.observe(&vcpu.cpu, &[]);
        observer.take_hits(|hit| {
            let hook = match &hit.watched.owner {
                Owner::Probe(hook) => hook,
                Owner::Debugger(it) if hit.is_write && !it.sees_writes => return,
                Owner::Debugger(it) => return of_debugger = Some(*it),
            };
            let (cpu, device) = match &hit.by {
                Accessor::Instruction(cpu) | Accessor::UnknownInstruction(cpu) => (self.session.registers(cpu), None),
                Accessor::Device(device) => (Cpu::default(), self.session.vm.devices.bus.name(*device)),
            };
            let values = [
                Value::Unsigned(hit.watched.address.wrapping_add(hit.bytes.start)),
                Value::Signed((hit.bytes.end - hit.bytes.start) as i64),
                device.unwrap_or_default().into(),
                Value::Signed(hit.has_changed.into()),
            ];
            let occurrence =
                Occurrence { values: &values, old_and_new: Some(hit.old_and_new.each_ref().map(Vec::as_slice)) };
            let now = HitContext { occurrence, ..HitContext::new(hits.guest, vcpu, &vcpu.cpu) };
            let is_exact = !matches!(hit.by, Accessor::UnknownInstruction(_));
            let origin = Origin { cpu: &cpu, is_exact, name: device, time_ns: hit.time_ns };
            hits.occur(hook, if hit.is_write { Phase::Write } else { Phase::Read }, origin, now);
        });
        of_debugger
    }
}

/// Whether this vCPU's page tables are the ones that the watchpoint means. One that waits to be started has none.
fn can_locate(hook: &Hook, now: HitContext<'_>) -> bool {
    match hook.probe.is_in_guest_loaded() {
        true => {
            lock(&hook.probe.planner).program.is_text(now.cpu.pc()) || now.cpu.cr0 & cr0::PG == 0 && now.guest.vcpu == 0
        }
        false => now.guest.vcpu == 0 || now.cpu.cr0 & cr0::PG != 0,
    }
}
