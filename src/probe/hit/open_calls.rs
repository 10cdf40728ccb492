//! The calls that have been entered and have not returned, on all vCPUs.
//!
//! A call is known by its *slot*: the physical address of its return address. That stays the same across stack switches,
//! address spaces and vCPUs, and a `ret` that pops the slot is the call's return. A call whose slot is used afresh, as
//! after a `longjmp`, never returned.

use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::chain::{Chain, Nesting};
use super::context::Arguments;
use super::overhead::GuestTime;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::probe::hook::{Hook, LiveModule};
use crate::probe::notify::UserData;
use crate::recording::{ProbeId, Recorder};
use crate::sync::lock;

/// Stacks lie on different pages, so vCPUs seldom meet at a shard.
const SHARDS: usize = 61;
const MAX_PER_SHARD: usize = 16_384;
/// A task that ends within a traced call leaves its chain behind.
const MAX_WAITING_TASKS: usize = 1 << 16;

pub(super) type SlotKey = (ProbeId, PhysAddr);

/// A call that has been entered.
pub(super) struct Call {
    pub entry: Arc<Hook>,
    pub caller: VirtAddr,
    /// The identity of the task that made it.
    pub task: u64,
    /// The general registers at the entry.
    pub registers: [u64; 16],
    pub arguments: Option<Box<Arguments>>,
    /// `None` if the entry was filtered out.
    pub recorded: Option<Recorded>,
}

pub(super) struct Recorded {
    pub nesting: Nesting,
    /// Of several probes that record one call, the first keeps the chain.
    pub is_in_chain: bool,
    pub time_ns: u64,
    pub vcpu: u32,
    /// On that vCPU.
    pub guest_time: GuestTime,
    pub user_data: UserData,
}

/// How execution is about to reach an entry without a call instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transfer {
    TailCall,
    /// The function's first instruction heads a loop.
    Loop,
}

#[derive(Default)]
struct Slot {
    /// The first was called; each later one was tail-called by the one before.
    calls: Vec<Call>,
    jump: Option<Transfer>,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    slots: FxHashMap<SlotKey, Slot>,
    calls: usize,
}

pub(crate) struct OpenCalls {
    recorder: Arc<Recorder>,
    shards: Vec<Mutex<Shard>>,
    /// The chains of the tasks that are on no vCPU, by their identity.
    waiting: Mutex<FxHashMap<u64, Chain>>,
}

impl OpenCalls {
    pub fn new(recorder: Arc<Recorder>) -> Self {
        Self { recorder, shards: (0..SHARDS).map(|_| Mutex::default()).collect(), waiting: Mutex::default() }
    }

    fn shard(&self, key: SlotKey) -> MutexGuard<'_, Shard> {
        lock(&self.shards[(key.1.0 / PAGE_SIZE) as usize % SHARDS])
    }

    /// Marks `call` as one that gets no return record.
    pub(super) fn give_up(&self, call: &Call) {
        let (module, Some(recorded)) = (&call.entry.probe.module, &call.recorded) else { return };
        if module.is_enabled() && !module.is_exhausted() {
            self.recorder.never_returned(recorded.nesting.own.id)
        } else {
            self.recorder.tracing_stopped(module.id, recorded.nesting.own.id)
        }
    }

    pub(super) fn has(&self, key: SlotKey) -> bool {
        self.shard(key).slots.contains_key(&key)
    }

    /// Notes a jump by the code that owns the slot. False if that code is no open call.
    pub(super) fn jump(&self, key: SlotKey, jump: Transfer) -> bool {
        let mut shard = self.shard(key);
        let slot = match jump {
            Transfer::Loop => Some(shard.slots.entry(key).or_default()),
            Transfer::TailCall => shard.slots.get_mut(&key),
        };
        slot.map(|slot| slot.jump = Some(jump)).is_some()
    }

    /// How execution got to an entry, if not by a call. A call abandons whatever was open in the slot.
    pub(super) fn arrive(&self, key: SlotKey, caller: VirtAddr) -> Option<Transfer> {
        let mut shard = self.shard(key);
        let slot = shard.slots.get_mut(&key)?;
        let jump = slot.jump.take().filter(|_| slot.calls.iter().take(1).all(|call| call.caller == caller));
        if jump.is_none() || slot.calls.is_empty() {
            drop(shard);
            self.leave(key).iter().for_each(|call| self.give_up(call));
        }
        jump
    }

    /// False if too many calls are open to remember this one.
    pub(super) fn enter(&self, key: SlotKey, call: Call) -> bool {
        let mut shard = self.shard(key);
        if shard.calls >= MAX_PER_SHARD {
            self.give_up(&call);
            return false;
        }
        shard.calls += 1;
        shard.slots.entry(key).or_insert_with(|| Slot { calls: Vec::with_capacity(1), jump: None }).calls.push(call);
        true
    }

    /// The calls that end now that the slot is popped, outermost first.
    pub(super) fn leave(&self, key: SlotKey) -> Vec<Call> {
        let mut shard = self.shard(key);
        let calls = shard.slots.remove(&key).unwrap_or_default().calls;
        shard.calls -= calls.len();
        calls
    }

    /// Puts aside `chain`, which is that of the task `from`, and replaces it with that of the task `to`.
    pub(super) fn switch_chain(&self, chain: &mut Chain, from: u64, to: u64) {
        let mut waiting = lock(&self.waiting);
        let old = std::mem::replace(chain, waiting.remove(&to).unwrap_or_default());
        if waiting.len() >= MAX_WAITING_TASKS {
            waiting.clear();
            let note = "tasks were waiting within traced calls, so their next calls lack a parent";
            self.recorder.note(format!("{MAX_WAITING_TASKS} {note}"));
        }
        waiting.extend((!old.is_empty()).then_some((from, old)));
    }

    /// Gives up all open calls, for when the guest has ended or returns may have been lost.
    pub fn abandon_all(&self) {
        self.abandon(|_| true);
    }

    pub fn abandon_module(&self, module: &LiveModule) {
        self.abandon(|call| call.entry.probe.module.index == module.index);
    }

    /// For a task that has ended, since the next one on its stack could seem to return from its calls.
    pub fn abandon_task(&self, identity: u64) {
        self.abandon(|call| call.task == identity);
    }

    fn abandon(&self, chosen: impl Fn(&Call) -> bool) {
        for shard in &self.shards {
            let shard = &mut *lock(shard);
            for (_, slot) in shard.slots.extract_if(|_, slot| slot.calls.first().is_some_and(&chosen)) {
                shard.calls -= slot.calls.len();
                slot.calls.iter().for_each(|call| self.give_up(call));
            }
        }
    }
}
