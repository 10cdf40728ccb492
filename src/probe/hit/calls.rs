//! Following one vCPU's calls: what a function's entry or exit means for the calls that are open.

use iced_x86::{FlowControl, Mnemonic};

use super::chain::{Chain, Link, Nesting};
use super::context::{GuestAccess, HitContext};
use super::logged;
use super::open_calls::{Call, OpenCalls, SlotKey, Transfer};
use super::stamp::Running;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::When;
use crate::probe::hook::Hook;
use crate::probe::places::Places;
use crate::recording::ProbeId;
use crate::symbols::Thunk;
use crate::x86::graph::{Departure, Extent};
use crate::x86::{self, Cpu, paging};

pub(crate) struct CallTracker<'a> {
    pub open: &'a OpenCalls,
    places: &'a Places,
    /// The kernel has promised that no two of its stacks have the same address.
    has_distinct_stacks: bool,
    pub(super) chain: Chain,
    /// The thread whose user program the present hit is in.
    pub(super) user_thread: Option<u32>,
    /// The slot and the target of the last tail call, which another probe may be on.
    tail_call: Option<(VirtAddr, VirtAddr)>,
}

/// A call that is being entered.
pub(super) struct Entry {
    pub slot: SlotKey,
    pub caller: VirtAddr,
    is_tail_call: bool,
}

/// What an instruction that may leave its function has done.
pub(super) enum Exit {
    /// It has ended these calls, outermost first. None if they began before the probe was armed.
    Returned(Vec<Call>),
    /// An open call goes on at an address that the flow graph did not know.
    JumpedToUnknown(VirtAddr),
    Jumped,
}

impl<'a> CallTracker<'a> {
    pub fn new(open: &'a OpenCalls, places: &'a Places, has_distinct_stacks: bool) -> Self {
        Self { open, places, has_distinct_stacks, chain: Chain::default(), user_thread: None, tail_call: None }
    }

    fn slot(&self, hook: &Hook, at: HitContext<'_>, below_top: u64) -> SlotKey {
        self.slot_at(hook.probe.id, at.cpu.stack_top().back(below_top), at.cpu, at.guest)
    }

    /// The key of the slot at this address, by the page tables of `cpu`.
    pub(super) fn slot_at(&self, probe: ProbeId, slot: VirtAddr, cpu: &Cpu, guest: &GuestAccess<'_>) -> SlotKey {
        let identity = match self.user_thread {
            // A fork or the swap moves a user stack in physical memory, so the thread and the virtual address stand in.
            Some(thread) => PhysAddr(slot.0 ^ u64::from(thread) << 42),
            // By the time that a stub's log is read, such a kernel may have unmapped the stack.
            None if self.has_distinct_stacks && cpu.ring() == 0 => PhysAddr(slot.0),
            None => paging::translate(cpu, &guest.memory, slot).unwrap_or(PhysAddr(slot.0)),
        };
        (probe, identity)
    }

    /// Whether the slot has no open call, and no jump on its way to an entry.
    pub(super) fn is_free(&self, probe: ProbeId, slot: VirtAddr, cpu: &Cpu, guest: &GuestAccess<'_>) -> bool {
        !self.open.has(self.slot_at(probe, slot, cpu, guest))
    }

    /// The id and depth of the call around a logged one at `slot`. `None` unless it simply lies within the innermost.
    #[inline]
    pub(super) fn plain_parent(&self, slot: VirtAddr, space: Option<PhysAddr>) -> Option<Option<(u64, u32)>> {
        let innermost = self.chain.innermost();
        let is_around = |link: &Link| slot < link.slot && (space.is_none() || space == link.space);
        let is_plain = self.tail_call.is_none() && innermost.is_none_or(is_around);
        is_plain.then(|| innermost.map(|link| (link.id, link.depth)))
    }

    /// The instruction at an entry has faulted, and its retry is no new call.
    pub(super) fn expect_retry(&self, hook: &Hook, at: HitContext<'_>) {
        self.open.jump(self.slot(hook, at, 0), Transfer::Loop);
    }

    /// Execution is at the entry that `hook` is on. `None` if it has only looped back there.
    pub(super) fn arrive(&self, hook: &Hook, now: HitContext<'_>) -> Option<Entry> {
        let (slot, caller) = (self.slot(hook, now, 0), now.cpu.code_address(now.top_of_stack().unwrap_or(0)));
        let transfer = self.open.arrive(slot, caller);
        (transfer != Some(Transfer::Loop)).then_some(Entry { slot, caller, is_tail_call: transfer.is_some() })
    }

    /// Gives the call, which gets a record with `id`, its place among the others.
    pub(super) fn nest(
        &mut self,
        id: u64,
        entry: &Entry,
        hook: &Hook,
        running: &Running,
        now: HitContext<'_>,
    ) -> Nesting {
        let is_other_probes_tail_call = self.tail_call.take() == Some((now.cpu.stack_top(), hook.point.addr));
        let space = now.logged.map_or(Some(running.space), |it| logged::space(it.needs, it.words));
        let space = space.filter(|_| running.task.is_none());
        self.chain.enter(id, now.cpu.stack_top(), space, entry.is_tail_call || is_other_probes_tail_call)
    }

    /// The instruction of `hook`, in the function with `extent`, has led from `then` to `now`.
    pub(super) fn depart(
        &mut self,
        hook: &Hook,
        planned: Option<Departure>,
        extent: &Extent,
        then: HitContext<'_>,
        now: HitContext<'_>,
    ) -> Exit {
        let is_indirect = planned == Some(Departure::Unknown);
        let reached = if is_indirect { self.indirect_target(then, now) } else { Some(now.cpu.pc()) };
        let Some(reached) = reached.filter(|_| planned != Some(Departure::Return)) else {
            return Exit::Returned(self.pop(hook, then));
        };
        // The code may be running at an alias of the address at which it is probed.
        let (target, slot) = (reached + (hook.point.addr - then.cpu.pc()), self.slot(hook, then, 0));
        let is_news = if target == extent.entry {
            !self.open.jump(slot, Transfer::Loop)
        } else if extent.contains(target) {
            true
        } else if hook.when() != When::Call {
            // Under `blocks`, a tail call is the function's end.
            return Exit::Returned(self.open.leave(slot));
        } else {
            let is_open = self.open.jump(slot, Transfer::TailCall);
            self.tail_call = is_open.then_some((now.cpu.stack_top(), target)).or(self.tail_call);
            is_open
        };
        if is_indirect && is_news { Exit::JumpedToUnknown(target) } else { Exit::Jumped }
    }

    /// The calls that the return at `then` ends.
    fn pop(&self, hook: &Hook, then: HitContext<'_>) -> Vec<Call> {
        let mnemonic = || x86::fetch(then.cpu, &then.guest.memory).0.mnemonic();
        let ended = self.open.leave(self.slot(hook, then, 0));
        if ended.is_empty() && matches!(mnemonic(), Mnemonic::Iret | Mnemonic::Iretd | Mnemonic::Iretq) {
            // The handler was entered with an error code on top of its frame.
            return self.open.leave(self.slot(hook, then, then.cpu.bitness().word() as u64));
        }
        ended
    }

    /// Where an indirect jump is going, which Linux sends through a thunk. `None` if Linux has made it a return.
    fn indirect_target(&self, then: HitContext<'_>, now: HitContext<'_>) -> Option<VirtAddr> {
        let (memory, then, now) = (&then.guest.memory, then.cpu, now.cpu);
        let (next, _) = x86::fetch(now, memory);
        let was_fence = || x86::fetch(then, memory).0.flow_control() == FlowControl::Next;
        match self.places.program_at(now.pc()).thunk(now.pc()) {
            // In the thunk's place, the kernel may put `lfence` and a plain indirect jump.
            None if next.is_jmp_near_indirect() && next.op0_register().is_gpr64() && was_fence() => {
                Some(VirtAddr(now.get(next.op0_register())))
            }
            Some(Thunk::Through(register)) => Some(VirtAddr(now.get(register))),
            Some(Thunk::Return) => None,
            _ => (now.stack_top() != then.stack_top() + 8).then(|| now.pc()),
        }
    }
}
