//! Keeping vCPUs out of the guest: for a moment by a [`Hold`], or until further notice by a pause.
//!
//! tests/pause.rs checks this file with loom, so it takes all that it uses from `crate::sync`.

use std::marker::PhantomData;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::sync::{AtomicBool, Condvar, Instant, Mutex, MutexGuard, lock, thread};

/// After a hold the vCPUs get as long to run as it took, up to this.
const LONGEST_GAP: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Pause {
    state: Mutex<State>,
    changed: Condvar,
    // Atomic, so that a vCPU takes no lock on its way into the guest. A kicker sets a flag and then kicks; a vCPU swaps
    // the kick away and then reads the flags. So it sees the flag or keeps the kick.
    is_held: AtomicBool,
    is_paused: AtomicBool,
    has_ended: AtomicBool,
}

#[derive(Default)]
struct State {
    vcpus: Vec<VcpuThread>,
    /// vCPUs that may be in the guest or handling an exit.
    running: u32,
    /// vCPUs that a hold has stopped and that have yet to wake. The next hold waits for them.
    parked: u32,
    /// Holds are granted in the order of their tickets.
    next_ticket: u64,
    serving: u64,
    /// How long the last hold took, and when the last vCPU woke from it.
    last_hold: Duration,
    woke_at: Option<Instant>,
}

struct VcpuThread {
    vcpu: u32,
    thread: thread::ThreadId,
    /// Makes the vCPU's current or next KVM_RUN return.
    kick: Box<dyn Fn() + Send>,
}

impl State {
    fn own_vcpu(&self) -> Option<u32> {
        let own = thread::current().id();
        self.vcpus.iter().find(|it| it.thread == own).map(|it| it.vcpu)
    }

    fn kick_others(&self) {
        let own = thread::current().id();
        self.vcpus.iter().filter(|it| it.thread != own).for_each(|it| (it.kick)());
    }
}

/// Proof that every other vCPU is between two exits, or is itself waiting for a hold.
pub(crate) struct Hold<'a> {
    pause: &'a Pause,
    since: Instant,
    /// Its end counts this thread as running again, so it stays on this thread.
    not_send: PhantomData<*const ()>,
}

impl Pause {
    fn wait<'s>(&self, mut state: MutexGuard<'s, State>, until: impl Fn(&State) -> bool) -> MutexGuard<'s, State> {
        while !until(&state) {
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state
    }

    /// Makes this thread that of `vcpu`. `kick` is called from other threads, and only until [`Self::leave`].
    pub(super) fn join(&self, vcpu: u32, kick: Box<dyn Fn() + Send>) {
        let mut state = self.wait(lock(&self.state), |_| !self.is_held());
        state.vcpus.push(VcpuThread { vcpu, thread: thread::current().id(), kick });
        state.running += 1;
    }

    pub(super) fn leave(&self, vcpu: u32) {
        let mut state = lock(&self.state);
        state.vcpus.retain(|it| it.vcpu != vcpu);
        state.running -= 1;
        self.changed.notify_all();
    }

    /// On a vCPU's thread, between two exits: waits out any hold or pause. False once the run has ended.
    ///
    /// A pause also ends for a vCPU that `is_wanted` elsewhere. Whoever makes that true takes a hold afterwards.
    pub fn wait_until_runnable(&self, is_wanted: impl Fn() -> bool) -> bool {
        if self.is_held() || self.is_paused() {
            let mut state = lock(&self.state);
            state.running -= 1;
            state.parked += 1;
            self.changed.notify_all();
            state = self.wait(state, |_| !self.is_held());
            state.parked -= 1;
            state.woke_at = Some(Instant::now());
            self.changed.notify_all();
            // A paused vCPU is neither running nor parked, so holds come and go around it.
            state = self.wait(state, |_| !self.is_held() && (!self.is_paused() || self.has_ended() || is_wanted()));
            state.running += 1;
        }
        !self.has_ended()
    }

    /// On a vCPU's thread, between two exits: lets holds come and go while `wait` blocks.
    pub fn while_waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        lock(&self.state).running -= 1;
        self.changed.notify_all();
        let outcome = wait();
        self.wait(lock(&self.state), |_| !self.is_held()).running += 1;
        outcome
    }

    /// Stops every other vCPU. Any thread may ask, but holds do not nest, and others may be granted first.
    pub fn hold(&self) -> Hold<'_> {
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        if state.own_vcpu().is_some() {
            state.running -= 1;
            self.changed.notify_all();
        }
        state = self.wait(state, |state| state.serving == ticket && state.parked == 0);
        // Without a gap, a vCPU that spins on a probed lock would keep the lock's owner from ever running.
        let gap = state.last_hold.min(LONGEST_GAP);
        if let Some(rest) = state.woke_at.and_then(|woke_at| gap.checked_sub(woke_at.elapsed())) {
            drop(state);
            thread::sleep(rest);
            state = lock(&self.state);
        }
        let since = Instant::now();
        self.is_held.store(true, SeqCst);
        state.kick_others();
        drop(self.wait(state, |state| state.running == 0));
        Hold { pause: self, since, not_send: PhantomData }
    }

    /// Keeps every vCPU out of the guest, or lets them back in.
    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, SeqCst);
        drop(self.hold());
    }

    /// Gets every vCPU out of the guest, and out of a pause, for good.
    pub(super) fn end(&self) {
        let state = lock(&self.state);
        self.has_ended.store(true, SeqCst);
        state.kick_others();
        self.changed.notify_all();
    }

    pub(super) fn kick_all(&self) {
        lock(&self.state).kick_others();
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held.load(SeqCst)
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.load(SeqCst)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.pause.state);
        state.serving += 1;
        state.running += u32::from(state.own_vcpu().is_some());
        state.last_hold = self.since.elapsed();
        self.pause.is_held.store(false, SeqCst);
        self.pause.changed.notify_all();
    }
}
