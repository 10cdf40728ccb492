//! Pairing entries with returns.
//!
//! A call is known by its *slot*: the physical address of its return address. That stays the same across stack switches,
//! address spaces and vCPUs, and a `ret` that pops the slot is the call's return. A call whose slot is used afresh, as
//! after a `longjmp`, never returned.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::capture::Arguments;
use super::subscriber::UserData;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::probe::hook::Hook;
use crate::recording::{ProbeId, Recorder};
use crate::sync::lock;

/// Stacks lie on different pages, so vCPUs seldom meet at a shard.
const SHARDS: usize = 61;
const MAX_PER_SHARD: usize = 16_384;
const MAX_DEPTH: usize = 1 << 20;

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
    /// The vCPU's tracing overhead so far.
    pub overhead: Duration,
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

pub(super) struct OpenCalls(Vec<Mutex<Shard>>);

impl Recorded {
    /// Marks the call, which came in by `entry`, as one that gets no return record.
    pub fn give_up(&self, recorder: &Recorder, entry: &Hook) {
        let (module, id) = (&entry.probe.module, self.nesting.own.id);
        if module.is_enabled() && !module.is_exhausted() {
            recorder.never_returned(id)
        } else {
            recorder.tracing_stopped(module.id, id)
        }
    }
}

fn give_up(recorder: &Recorder, calls: impl IntoIterator<Item = Call>) {
    for call in calls {
        call.recorded.inspect(|recorded| recorded.give_up(recorder, &call.entry));
    }
}

impl OpenCalls {
    pub fn new() -> Self {
        Self((0..SHARDS).map(|_| Mutex::default()).collect())
    }

    fn shard(&self, key: SlotKey) -> MutexGuard<'_, Shard> {
        lock(&self.0[(key.1.0 / PAGE_SIZE) as usize % SHARDS])
    }

    /// Notes a jump by the code that owns the slot. False if that code is no open call.
    pub fn jump(&self, key: SlotKey, jump: Transfer) -> bool {
        let mut shard = self.shard(key);
        let slot = match jump {
            Transfer::Loop => Some(shard.slots.entry(key).or_default()),
            Transfer::TailCall => shard.slots.get_mut(&key),
        };
        slot.map(|slot| slot.jump = Some(jump)).is_some()
    }

    /// How execution got to an entry, if not by a call. A call abandons whatever was open in the slot.
    pub fn arrive(&self, recorder: &Recorder, key: SlotKey, caller: VirtAddr) -> Option<Transfer> {
        let mut shard = self.shard(key);
        let slot = shard.slots.get_mut(&key)?;
        let jump = slot.jump.take().filter(|_| slot.calls.iter().take(1).all(|call| call.caller == caller));
        if jump.is_none() || slot.calls.is_empty() {
            drop(shard);
            give_up(recorder, self.leave(key));
        }
        jump
    }

    /// False if too many calls are open to remember this one.
    pub fn enter(&self, recorder: &Recorder, key: SlotKey, call: Call) -> bool {
        let mut shard = self.shard(key);
        if shard.calls >= MAX_PER_SHARD {
            give_up(recorder, [call]);
            return false;
        }
        shard.calls += 1;
        shard.slots.entry(key).or_insert_with(|| Slot { calls: Vec::with_capacity(1), jump: None }).calls.push(call);
        true
    }

    /// The calls that end now that the slot is popped, outermost first.
    pub fn leave(&self, key: SlotKey) -> Vec<Call> {
        let mut shard = self.shard(key);
        let calls = shard.slots.remove(&key).unwrap_or_default().calls;
        shard.calls -= calls.len();
        calls
    }

    /// Gives up on the calls that are `chosen`.
    pub fn abandon(&self, recorder: &Recorder, chosen: impl Fn(&Call) -> bool) {
        for shard in &self.0 {
            let shard = &mut *lock(shard);
            for (_, slot) in shard.slots.extract_if(|_, slot| slot.calls.first().is_some_and(&chosen)) {
                shard.calls -= slot.calls.len();
                give_up(recorder, slot.calls);
            }
        }
    }
}

/// A recorded call, as seen from those within it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Link {
    pub id: u64,
    pub depth: u32,
    slot: VirtAddr,
}

/// Where a call stands among the others.
#[derive(Clone, Copy)]
pub(super) struct Nesting {
    pub own: Link,
    pub parent: Option<Link>,
    /// The vCPU's innermost call before this one, which differs from the parent if an interrupt switched stacks.
    previous: Option<Link>,
}

/// The calls that one vCPU is inside of, outermost first.
#[derive(Default)]
pub(super) struct Chain(Vec<Link>);

impl Chain {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `shares_slot` says that the innermost call at this slot is still open, as when it has tail-called this one.
    pub fn enter(&mut self, id: u64, slot: VirtAddr, shares_slot: bool) -> Nesting {
        let previous = self.0.last().copied();
        while self.0.pop_if(|link| link.slot < slot || link.slot == slot && !shares_slot).is_some() {}
        let parent = self.0.last().copied();
        let own = Link { id, depth: parent.map_or(0, |parent| parent.depth.saturating_add(1)), slot };
        if self.0.len() >= MAX_DEPTH {
            self.0.drain(..MAX_DEPTH / 2);
        }
        self.0.push(own);
        Nesting { own, parent, previous }
    }

    /// After a switch of stack or vCPU the call is not in this chain, which then starts again from the call's surroundings.
    pub fn leave(&mut self, nesting: &Nesting) {
        self.0.truncate(self.0.iter().rposition(|link| *link == nesting.own).unwrap_or(0));
        for link in [nesting.parent, nesting.previous].into_iter().flatten() {
            if self.0.last() != Some(&link) {
                self.0.push(link);
            }
        }
    }
}
