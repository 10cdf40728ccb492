//! The changes to the sites that one vCPU makes as the guest runs, each under a hold.

use super::Session;
use crate::addr::PhysAddr;
use crate::config::Machine;
use crate::error::Result;
use crate::probe::hit::{FollowUp, RowBuilder};
use crate::probe::jump::Promoter;
use crate::probe::patch::{Location, StopReason, View};
use crate::probe::plan::Span;
use crate::sync::lock;
use crate::vm::Vcpu;
use crate::x86::Cpu;

pub(super) struct Patching<'a> {
    session: &'a Session,
    /// The guest's handler that has a patch for this vCPU's sake.
    user_trap_handler: Option<PhysAddr>,
}

impl<'a> Patching<'a> {
    pub fn new(session: &'a Session) -> Self {
        Self { session, user_trap_handler: None }
    }

    /// Gives `span` its jump, if it can have one. `vcpu` stands in it, at `phys`.
    pub fn promote(&self, span: &Span, phys: PhysAddr, vcpu: &Vcpu<'_>, rows: &RowBuilder<'_>) -> Result<()> {
        let Session { vm, stubs, patches, places, os, watches, flow, .. } = self.session;
        let (hold, start) = (vm.pause.hold(), phys + (span.range().start - vcpu.cpu.pc()));
        let promoter = Promoter {
            stubs,
            patches,
            places,
            subscribers: &rows.subscribers,
            has_shared_tsc: vm.clock.is_shared(),
            guest_has_breakpoints: os.may_debug() == Some(true),
            has_watchpoints: watches.is_active() || patches.hooks_anywhere().iter().any(|hook| hook.watch().is_some()),
            has_branch_trace: flow.get().is_some(),
        };
        promoter.promote(&hold, vcpu.index, &vcpu.cpu, span, start)
    }

    /// Makes the changes that the last hits have called for.
    pub fn follow_up(&self, due: &mut Vec<FollowUp>, cpu: &Cpu) -> Result<()> {
        let Session { vm, arming, warnings, .. } = self.session;
        for follow_up in due.drain(..) {
            match follow_up {
                FollowUp::Retire(hook, phys) => arming.retire(&vm.pause.hold(), &hook, phys)?,
                FollowUp::Disable(module) => self.session.disable(&module, || module.is_exhausted())?,
                FollowUp::FollowJump(hook, from, target) => {
                    let is_known = lock(&hook.probe.planner).knows(hook.point.addr, target);
                    if !is_known && !arming.follow_jump(&vm.pause.hold(), &hook, &from, target, cpu)? {
                        let warning = "the exits of a tail-called function could not be probed, so returns are missing";
                        warnings.once(warning, hook.point.addr);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn keep_stack_writable(&self, vcpu: &Vcpu<'_>) -> Result<()> {
        let (Session { vm, patches, arming, warnings, .. }, cpu) = (self.session, &vcpu.cpu);
        // A boot sector has its stack just below itself, where the BIOS makes a hundred pushes at each interrupt.
        let used_by_bios = (vm.layout.machine == Machine::Pc && !cpu.is_protected()).then(|| cpu.stack_top().back(1));
        let page = vcpu.page_needed_writable(&View(patches)).or(used_by_bios.map(|top| PhysAddr(top.0).page()));
        if let Some(needs) = self.session.host_needs().filter(|it| page.is_some_and(|page| it.watches.has_page(page))) {
            needs.check(cpu)?;
        }
        if let Some(page) = page.filter(|page| patches.is_protected(*page)) {
            let warning = "a stack shares its page with a probe, so a rewrite of that code would end the probe";
            warnings.once(warning, cpu.pc());
            arming.mark_armed(&patches.unprotect(&vm.pause.hold(), page)?);
        }
        Ok(())
    }

    /// A drive may have delivered code to a page whose writes go unseen.
    pub fn patch_loaded_code(&self) -> Result<()> {
        let Session { vm, patches, finder, .. } = self.session;
        patches.unprotected_pages().into_iter().try_for_each(|page| {
            finder.as_ref().map_or(Ok(()), |finder| finder.drop_overwritten(&[page]))?;
            patches.patch_again(&vm.pause.hold(), page)
        })
    }

    /// Keeps a patch on the handler in the present IDT of `vcpu` that traps in ring 3 go to.
    pub fn follow_user_trap_handler(&mut self, vcpu: &Vcpu<'_>) -> Result<()> {
        let Session { vm, patches, os, .. } = self.session;
        let is_needed = patches.ever_had_traps() && os.probes_user_mode();
        let handler = is_needed.then(|| vcpu.user_trap_handler(&View(patches))).flatten();
        if handler.is_none() || handler == self.user_trap_handler {
            return Ok(());
        }
        let hold = vm.pause.hold();
        let stop = |addr| (Location::Memory(addr), StopReason::UserTrapHandler(vcpu.index));
        patches.remove(&hold, std::mem::replace(&mut self.user_trap_handler, handler).map(stop))?;
        patches.add(&hold, handler.map(stop))
    }
}
