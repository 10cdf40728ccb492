//! What one vCPU does with the hooks of an instruction, before it and after it.

use std::cmp::Reverse;
use std::sync::Arc;

use super::admission::{Admission, FollowUp};
use super::calls::{CallTracker, Exit};
use super::chain::Nesting;
use super::context::{GuestAccess, HitContext};
use super::open_calls::{Call, Recorded, SlotKey};
use super::overhead::Overhead;
use super::rows::{RecordRequest, RowBuilder};
use super::stamp::Running;
use super::tracepoint;
use crate::config::When;
use crate::probe::hook::Hook;
use crate::probe::notify::UserData;
use crate::probe::plan::{ObjectKind, Role};
use crate::recording::{Change, Phase, SiteId, Unrecorded};
use crate::sync::lock;
use crate::x86::Cpu;

pub(crate) struct HitHandler<'a> {
    pub guest: &'a GuestAccess<'a>,
    pub admission: Admission<'a>,
    pub calls: CallTracker<'a>,
    pub rows: RowBuilder<'a>,
    pub overhead: Overhead,
    /// How many ids this vCPU has given out.
    ids: u64,
}

/// A hit whose instruction has yet to complete. It is kept from one hit to the next for its memory.
#[derive(Default)]
pub(crate) struct Unfinished {
    pending: Vec<(Arc<Hook>, FirstHalf)>,
    /// The registers before the instruction.
    before: Cpu,
    /// The calls that it has ended.
    ended: Vec<Call>,
}

impl Unfinished {
    /// The registers before the instruction. They are kept only if the hit is waiting, or is in a user program.
    pub fn before(&self) -> &Cpu {
        &self.before
    }

    pub fn is_waiting(&self) -> bool {
        !self.pending.is_empty()
    }
}

/// What became of a hook's hit before the instruction.
enum FirstHalf {
    NoHit,
    Recorded { id: u64, user_data: UserData },
    Unrecorded(Unrecorded),
}

/// The phase of the record for reaching a point with this role.
fn arrival_phase(role: &Role) -> Phase {
    match role {
        Role::Block => Phase::Block,
        Role::Copy => Phase::Enter,
        _ => Phase::Before,
    }
}

impl<'a> HitHandler<'a> {
    pub fn new(
        guest: &'a GuestAccess<'a>,
        admission: Admission<'a>,
        calls: CallTracker<'a>,
        rows: RowBuilder<'a>,
        overhead: Overhead,
    ) -> Self {
        Self { guest, admission, calls, rows, overhead, ids: 0 }
    }

    /// Finds out which task `cpu` runs, and whether `hooks`, at which it stands, lie in a user program.
    pub fn observe(&mut self, cpu: &Cpu, hooks: &[Arc<Hook>]) {
        self.switch_to(self.guest.tasks.running(self.guest.vcpu, cpu));
        self.locate(cpu, hooks);
    }

    /// The second half of [`Self::observe`], for going on with a hit after other events have been observed.
    pub fn locate(&mut self, cpu: &Cpu, hooks: &[Arc<Hook>]) {
        let in_program = |hook: &Arc<Hook>| {
            let program = match &hook.probe.object.as_ref()?.kind {
                ObjectKind::UserProgram => hook.probe.user_program()?.program.clone(),
                // Several may have the same addresses.
                ObjectKind::GuestLoaded if cpu.ring() == 3 => lock(&hook.probe.planner).program.clone(),
                _ => return None,
            };
            Some((program, cpu.pc() - hook.point.stop))
        };
        self.rows.user = hooks.iter().find_map(in_program);
        self.calls.user_thread =
            self.rows.user.as_ref().and(self.rows.stamp.running.task.as_ref()).map(|task| task.tid);
    }

    pub fn switch_to(&mut self, next: Running) {
        let running = &mut self.rows.stamp.running;
        if next.identity != running.identity {
            self.calls.open.switch_chain(&mut self.calls.chain, running.identity, next.identity);
        }
        if next != *running {
            let change = Change::Switch { task: next.task.clone(), space: next.space };
            self.rows.recorder.transition(self.guest.vcpu, change);
            *running = next;
        }
    }

    /// Execution has reached the instruction of `hooks`, which have been [observed](Self::observe).
    pub fn before(&mut self, hit: &mut Unfinished, hooks: &[Arc<Hook>], now: HitContext<'_>) {
        let (now, mut nesting) = (HitContext { entry: Some(&now.cpu.general), slide: self.slide(), ..now }, None);
        hit.pending.clear();
        // A stub may have been interrupted while its module was disabled.
        for hook in hooks.iter().filter(|hook| hook.probe.module.is_enabled() && !hook.probe.module.is_exhausted()) {
            let first_half = match (&hook.point.role, hook.before) {
                (_, None) => FirstHalf::NoHit,
                (Role::Entry(_), Some(site)) => {
                    self.enter(hook, site, now, &mut nesting);
                    continue;
                }
                (_, Some(_)) if !self.admission.may_fire(hook, now) => continue,
                (Role::Tracepoint(tracepoint), Some(site)) => {
                    let request = RecordRequest::new(hook, site, Phase::Event);
                    tracepoint::with_arguments(tracepoint, now, |now| self.single(request, now));
                    continue;
                }
                (_, Some(site)) => self.reach(hook, site, now),
            };
            if hook.waits_for_completion() {
                hit.pending.push((hook.clone(), first_half));
            }
        }
        if hit.is_waiting() || self.rows.user.is_some() {
            hit.before.clone_from(now.cpu);
        }
    }

    /// The instruction has completed.
    pub fn after(&mut self, hit: &mut Unfinished, now: HitContext<'_>) {
        let now = HitContext { entry: Some(&hit.before.general), slide: self.slide(), ..now };
        let then = HitContext { cpu: &hit.before, ..now };
        for (hook, first_half) in hit.pending.drain(..) {
            // A module may be disabled while the vCPU waits to step. Only a pair that has begun is then completed.
            let is_in_pair = matches!(first_half, FirstHalf::Recorded { .. } | FirstHalf::Unrecorded(_));
            if hook.probe.module.is_exhausted() || !hook.probe.module.is_enabled() && !is_in_pair {
                continue;
            }
            match (&hook.point.role, hook.after) {
                (Role::Exit(planned, extent), _) => match self.calls.depart(&hook, *planned, extent, then, now) {
                    Exit::Returned(mut calls) if let Some(site) = hook.after => {
                        self.leave_blocks(&hook, site, calls.pop(), then)
                    }
                    Exit::Returned(calls) => hit.ended.extend(calls.into_iter().rev()),
                    Exit::JumpedToUnknown(target) => {
                        self.admission.follow_ups.push(FollowUp::FollowJump(hook.clone(), extent.clone(), target));
                    }
                    Exit::Jumped => {}
                },
                (_, Some(site)) if hook.point.is_on_edge => self.take_edge(&hook, site, then, now),
                _ => self.complete(&hook, first_half, then, now),
            }
        }
        // The innermost returns first, whichever probe it belongs to.
        hit.ended.sort_by_key(|call| Reverse(call.recorded.as_ref().map(|recorded| recorded.nesting.own.depth)));
        hit.ended.drain(..).for_each(|call| self.leave_call(call, now));
    }

    /// The instruction of `hooks` has faulted. In a user program that is routine paging, and the retry is no new call.
    pub fn faulted(&self, hit: &Unfinished, hooks: &[Arc<Hook>], now: HitContext<'_>) {
        let is_call = |hook: &&Arc<Hook>| matches!(hook.point.role, Role::Entry(_)) && hook.probe.pairs_calls;
        for hook in hooks.iter().filter(is_call).filter(|_| self.rows.user.is_some()) {
            self.calls.expect_retry(hook, HitContext { cpu: &hit.before, ..now });
        }
    }

    fn slide(&self) -> u64 {
        self.rows.user.as_ref().map_or(0, |(_, slide)| *slide)
    }

    /// Unique in the run, without asking the other vCPUs.
    pub(super) fn next_id(&mut self) -> u64 {
        self.ids += 1;
        (self.ids - 1) * u64::from(self.guest.layout.vcpus) + u64::from(self.guest.vcpu) + 1
    }

    /// Counts a hit that is paired with no other, and records it if it is admitted.
    fn single(&mut self, request: RecordRequest<'_>, now: HitContext<'_>) {
        if self.admission.admits(request.hook, request.site, request.captures, now) {
            self.rows.record(request, now, &mut UserData::default());
        }
    }

    /// A hit before an instruction, a block or an inlined copy.
    fn reach(&mut self, hook: &Hook, site: SiteId, now: HitContext<'_>) -> FirstHalf {
        let why_not = self.admission.judge(hook, &hook.point.captures, now);
        if !self.admission.count(hook, site, why_not) {
            let is_counted = why_not == Some(Unrecorded::Counted);
            return FirstHalf::Unrecorded(if is_counted { Unrecorded::Counted } else { Unrecorded::Filtered });
        }
        let (id, mut user_data) = (hook.after.map(|_| self.next_id()), UserData::default());
        let request = RecordRequest { id, ..RecordRequest::new(hook, site, arrival_phase(&hook.point.role)) };
        self.rows.record(request, now, &mut user_data);
        id.map_or(FirstHalf::NoHit, |id| FirstHalf::Recorded { id, user_data })
    }

    /// A hit after an instruction. Under `both`, it fares as the one before did.
    fn complete(&mut self, hook: &Arc<Hook>, first: FirstHalf, then: HitContext<'_>, now: HitContext<'_>) {
        let Some(site) = hook.after else { return };
        let request = RecordRequest::new(hook, site, Phase::After);
        match first {
            FirstHalf::NoHit if self.admission.may_fire(hook, then) => self.single(request, now),
            FirstHalf::Unrecorded(why) => _ = self.admission.count(hook, site, Some(why)),
            FirstHalf::Recorded { id, mut user_data } if self.admission.count(hook, site, None) => {
                self.rows.record(RecordRequest { id: Some(id), ..request }, now, &mut user_data);
            }
            _ => {}
        }
    }

    /// A hit only if the branch at `then` has led to the hook's own address.
    fn take_edge(&mut self, hook: &Arc<Hook>, site: SiteId, then: HitContext<'_>, now: HitContext<'_>) {
        // The code may be running at an alias of the address at which it is probed.
        let has_arrived = now.cpu.pc() - then.cpu.pc() == hook.point.addr - hook.point.stop;
        if has_arrived && self.admission.may_fire(hook, then) {
            let request = RecordRequest::new(hook, site, arrival_phase(&hook.point.role));
            self.single(request, HitContext { entry: Some(&now.cpu.general), ..now });
        }
    }

    /// A hit at a function's entry. Of several probes there, the first that records it sets `nesting` for all.
    fn enter(&mut self, hook: &Arc<Hook>, site: SiteId, now: HitContext<'_>, nesting: &mut Option<Nesting>) {
        let request = RecordRequest::new(hook, site, Phase::Enter);
        let Some(entry) = self.calls.arrive(hook, now) else {
            let records_loops = hook.when() == When::Blocks && !hook.probe.spec.once;
            if records_loops && let (Role::Entry(later), Some(site)) = (&hook.point.role, hook.after) {
                self.single(RecordRequest { site, phase: Phase::Block, captures: later, ..request }, now);
            }
            return;
        };
        if !self.admission.may_fire(hook, now) {
            return;
        } else if !hook.probe.pairs_calls {
            return self.single(request, now);
        }
        let recorded = self.admission.admits(hook, site, request.captures, now).then(|| {
            let (is_in_chain, mut user_data) = (nesting.is_none(), UserData::default());
            let nesting = *nesting.get_or_insert_with(|| {
                let id = self.next_id();
                self.calls.nest(id, &entry, hook, &self.rows.stamp.running, now)
            });
            let time_ns =
                self.rows.record(RecordRequest { call: Some((nesting, entry.caller)), ..request }, now, &mut user_data);
            let guest_time = self.overhead.guest_time(now.logged.map(|logged| logged.time_ns));
            Recorded { nesting, is_in_chain, time_ns, vcpu: self.guest.vcpu, guest_time, user_data }
        });
        let (task, arguments) = (self.rows.stamp.running.identity, now.keep(hook.point.kept));
        let call =
            Call { entry: hook.clone(), caller: entry.caller, task, registers: now.cpu.general, arguments, recorded };
        self.open(entry.slot, call);
    }

    pub(super) fn open(&self, slot: SlotKey, call: Call) {
        let function = call.entry.point.addr;
        if !self.calls.open.enter(slot, call) {
            let warning = "too many calls were open at once, and later ones are marked as never returned";
            self.rows.warnings.once(warning, function);
        }
    }

    /// The return of a `call` probe's call, which fares as its entry did.
    fn leave_call(&mut self, call: Call, now: HitContext<'_>) {
        let hook = call.entry.clone();
        let (Role::Entry(captures), Some(site)) = (&hook.point.role, hook.after) else { return };
        let is_admitted = self.admission.count(&hook, site, call.recorded.is_none().then_some(Unrecorded::Filtered));
        let request = RecordRequest { captures, ..RecordRequest::new(&hook, site, Phase::Return) };
        self.close(call, is_admitted.then_some(request), now);
    }

    /// An exit of a `blocks` probe, which is a hit of its own even if its `call` is not known.
    fn leave_blocks(&mut self, hook: &Arc<Hook>, site: SiteId, call: Option<Call>, then: HitContext<'_>) {
        let entry = call.as_ref().map(|call| &call.registers);
        let arguments = call.as_ref().and_then(|call| call.arguments.as_deref());
        let (request, at) = (RecordRequest::new(hook, site, Phase::Return), HitContext { entry, arguments, ..then });
        let is_admitted = self.admission.may_fire(hook, at) && self.admission.admits(hook, site, request.captures, at);
        match call {
            Some(call) => self.close(call, is_admitted.then_some(request), then),
            None if is_admitted => _ = self.rows.record(request, at, &mut UserData::default()),
            None => {}
        }
    }

    /// Takes `call` off the chain, and records its return if there is a `request` for that.
    fn close(&mut self, mut call: Call, request: Option<RecordRequest<'_>>, now: HitContext<'_>) {
        if let Some(recorded) = call.recorded.as_ref().filter(|recorded| recorded.is_in_chain) {
            self.calls.chain.leave(&recorded.nesting);
        }
        let Some(mut request) = request else { return self.calls.open.give_up(&call) };
        let mut user_data = UserData::default();
        if let Some(recorded) = call.recorded.take() {
            let guest_time = self.overhead.guest_time(now.logged.map(|logged| logged.time_ns));
            let since =
                recorded.guest_time.until((recorded.vcpu == self.guest.vcpu).then_some(guest_time), recorded.time_ns);
            (request.call, request.since) = (Some((recorded.nesting, call.caller)), Some(since));
            user_data = recorded.user_data;
        }
        let at = HitContext { entry: Some(&call.registers), arguments: call.arguments.as_deref(), ..now };
        self.rows.record(request, at, &mut user_data);
    }
}
