//! Hits at a function's entry and exits.

use std::cmp::Reverse;
use std::sync::Arc;

use iced_x86::FlowControl;

use super::{Firing, Shot};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::When;
use crate::probe::hook::Hook;
use crate::probe::live::calls::{Call, Nesting, Recorded, SlotKey, Transfer};
use crate::probe::live::capture::Moment;
use crate::probe::live::subscriber::UserData;
use crate::probe::plan::{Captures, Role};
use crate::recording::{Phase, SiteId, Unrecorded};
use crate::symbols::Thunk;
use crate::x86::graph::{Departure, Extent};
use crate::x86::{self, Cpu, paging};

impl Firing<'_> {
    fn slot(&self, hook: &Hook, cpu: &Cpu, below_top: u64) -> SlotKey {
        let slot = cpu.stack_top().back(below_top);
        if let Some(task) = self.context.running.task.as_ref().filter(|_| self.user.is_some()) {
            // A fork or the swap moves a user stack in physical memory, so the thread and the virtual address stand in.
            return (hook.probe.id, PhysAddr(slot.0 ^ u64::from(task.tid) << 42));
        }
        (hook.probe.id, paging::translate(cpu, &self.engine.view(), slot).unwrap_or(PhysAddr(slot.0)))
    }

    /// The instruction of `hooks` has faulted. In a user program that is routine paging, and the retry is no new call.
    pub fn expect_retry(&self, hooks: &[Arc<Hook>]) {
        let is_call = |hook: &&Arc<Hook>| matches!(hook.point.role, Role::Entry(_)) && hook.probe.pairs_calls;
        for hook in hooks.iter().filter(is_call).filter(|_| self.user.is_some()) {
            self.engine.calls.jump(self.slot(hook, &self.hit.before, 0), Transfer::Loop);
        }
    }

    /// `shared` is the call's place among the others, once any probe has recorded it: all its records get the same id.
    pub(super) fn enter(
        &mut self,
        hook: &Arc<Hook>,
        site: SiteId,
        later: &Captures,
        now: Moment<'_>,
        shared: &mut Option<Nesting>,
    ) {
        let (engine, cpu) = (self.engine, now.cpu);
        let key = self.slot(hook, cpu, 0);
        let caller = cpu.code_address(now.top_of_stack().unwrap_or(0));
        let jump = engine.calls.arrive(&engine.recorder, key, caller);
        if jump == Some(Transfer::Loop) {
            if let Some(site) = hook.second.filter(|site| {
                hook.when() == When::Blocks && !hook.probe.spec.once && self.admits(hook, *site, later, now)
            }) {
                self.record(
                    Shot { captures: later, ..Shot::new(hook, site, Phase::Block) },
                    now,
                    &mut UserData::default(),
                );
            }
            return;
        } else if !self.takes_turn(hook, now) {
            return;
        }
        let is_admitted = self.admits(hook, site, &hook.point.captures, now);
        let (mut shot, mut user_data) = (Shot::new(hook, site, Phase::Enter), UserData::default());
        if !hook.probe.pairs_calls {
            if is_admitted {
                self.record(shot, now, &mut user_data);
            }
            return;
        }
        let recorded = is_admitted.then(|| {
            let is_in_chain = shared.is_none();
            let nesting = *shared.get_or_insert_with(|| {
                let id = self.next_id();
                let is_tail_call = self.tail_call.take() == Some((cpu.stack_top(), hook.point.addr));
                self.chain.enter(id, cpu.stack_top(), jump.is_some() || is_tail_call)
            });
            shot.call = Some((nesting, caller));
            let time_ns = self.record(shot, now, &mut user_data);
            Recorded { nesting, is_in_chain, time_ns, vcpu: self.index, overhead: self.overhead_at(now), user_data }
        });
        let (task, arguments) = (self.context.running.identity, now.keep(hook.point.kept));
        let call = Call { entry: hook.clone(), caller, task, registers: cpu.general, arguments, recorded };
        if !engine.calls.enter(&engine.recorder, key, call) {
            engine.warn_once(
                "too many calls were open at once, and later ones are marked as never returned",
                hook.point.addr,
            );
        }
    }

    /// An instruction that may leave its function has led from `then` to `now`.
    pub(super) fn exit(
        &mut self,
        hook: &Arc<Hook>,
        departure: Option<Departure>,
        extent: &Arc<Extent>,
        then: Moment<'_>,
        now: Moment<'_>,
    ) {
        let (calls, key) = (&self.engine.calls, self.slot(hook, then.cpu, 0));
        let (departure, reached) = match departure {
            Some(Departure::Unknown) => self.past_thunk(then.cpu, now.cpu),
            known => (known, now.cpu.pc()),
        };
        // The code may be running at an alias of the address at which it is probed.
        let target = reached + (hook.point.addr - then.cpu.pc());
        let is_unknown = departure == Some(Departure::Unknown);
        if departure != Some(Departure::Return) && (extent.contains(target) || hook.when() == When::Call) {
            let goes_on = if target == extent.entry {
                !calls.jump(key, Transfer::Loop)
            } else {
                extent.contains(target) || calls.jump(key, Transfer::TailCall)
            };
            if goes_on && !extent.contains(target) {
                self.tail_call = Some((now.cpu.stack_top(), target));
            }
            return self.discovered.extend((goes_on && is_unknown).then(|| (hook.clone(), extent.clone(), target)));
        }
        let mut ended = calls.leave(key);
        if ended.is_empty() && departure == Some(Departure::Return) && self.is_interrupt_return(then.cpu) {
            // The handler was entered with an error code on top of its frame.
            ended = calls.leave(self.slot(hook, then.cpu, then.cpu.bitness().word() as u64));
        }
        if let Some(site) = hook.second {
            let mut call = ended.pop();
            let (registers, arguments) = call.as_mut().map(|call| (call.registers, call.arguments.take())).unzip();
            let then =
                Moment { entry: registers.as_ref(), arguments: arguments.as_ref().and_then(Option::as_deref), ..then };
            let is_admitted = self.takes_turn(hook, then) && self.admits(hook, site, &hook.point.captures, then);
            return self.leave(call, is_admitted.then(|| Shot::new(hook, site, Phase::Return)), then);
        }
        self.ended.extend(ended.into_iter().rev());
    }

    /// Records the returns that [`Self::exit`] has found, the innermost first, whichever probes they belong to.
    pub(super) fn return_ended(&mut self, now: Moment<'_>) {
        let mut ended = std::mem::take(&mut self.ended);
        ended.sort_by_key(|call| Reverse(call.recorded.as_ref().map(|recorded| recorded.nesting.own.depth)));
        for mut call in ended.drain(..) {
            let (entry, registers, arguments) = (call.entry.clone(), call.registers, call.arguments.take());
            let (Role::Entry(captures), Some(site)) = (&entry.point.role, entry.second) else { continue };
            if call.recorded.is_none() {
                self.engine.recorder.tally(self.index, site, Unrecorded::Filtered);
            }
            let shot = (call.recorded.is_some() && self.claims(&entry))
                .then(|| Shot { captures, ..Shot::new(&entry, site, Phase::Return) });
            self.leave(Some(call), shot, Moment { entry: Some(&registers), arguments: arguments.as_deref(), ..now });
        }
        self.ended = ended;
    }

    /// What an indirect jump has come to. Linux sends it through a thunk, or patches it into a return.
    fn past_thunk(&self, then: &Cpu, now: &Cpu) -> (Option<Departure>, VirtAddr) {
        let (next, _) = x86::fetch(now, &self.engine.view());
        let was_fence = || x86::fetch(then, &self.engine.view()).0.flow_control() == FlowControl::Next;
        match self.engine.program.thunk(now.pc()) {
            // In the thunk's place, the kernel may put `lfence` and a plain indirect jump.
            None if next.is_jmp_near_indirect() && next.op0_register().is_gpr64() && was_fence() => {
                (Some(Departure::Unknown), VirtAddr(now.get(next.op0_register())))
            }
            Some(Thunk::Through(register)) => (Some(Departure::Unknown), VirtAddr(now.get(register))),
            Some(Thunk::Return) => (Some(Departure::Return), now.pc()),
            _ if now.stack_top() == then.stack_top() + 8 => (Some(Departure::Return), now.pc()),
            _ => (Some(Departure::Unknown), now.pc()),
        }
    }

    fn is_interrupt_return(&self, cpu: &Cpu) -> bool {
        use iced_x86::Mnemonic::{Iret, Iretd, Iretq};
        matches!(x86::fetch(cpu, &self.engine.view()).0.mnemonic(), Iret | Iretd | Iretq)
    }

    /// Closes `call`, if it is known, and records `shot` as its return.
    fn leave(&mut self, call: Option<Call>, mut shot: Option<Shot<'_>>, now: Moment<'_>) {
        let mut user_data = UserData::default();
        if let Some(Call { entry, caller, recorded: Some(recorded), .. }) = call {
            if recorded.is_in_chain {
                self.chain.leave(&recorded.nesting);
            }
            let Some(shot) = &mut shot else { return recorded.give_up(&self.engine.recorder, &entry) };
            (shot.call, shot.since) = (Some((recorded.nesting, caller)), Some(recorded.time_ns));
            if recorded.vcpu == self.index {
                let time_ns = now.logged.map_or_else(|| self.engine.recorder.now(), |logged| logged.time_ns);
                let overhead_ns = self.overhead_at(now).saturating_sub(recorded.overhead).as_nanos() as u64;
                shot.overhead_ns = Some(overhead_ns.min(time_ns.saturating_sub(recorded.time_ns)));
            }
            user_data = recorded.user_data;
        }
        if let Some(shot) = shot {
            self.record(shot, now, &mut user_data);
        }
    }
}
