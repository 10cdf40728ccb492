//! Coordination between the vCPU threads: holding them still, interrupting them, and ending the run.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use super::Ending;
use crate::error::{Context, Result};
use crate::sync::lock;

/// A vCPU must be seen halted at this many ticks, since another may just have sent it an NMI or a start-up IPI.
const HALTED_TICKS: u32 = 3;
const RETIRED: u32 = u32::MAX;
const LONGEST_RESPITE: Duration = Duration::from_millis(2);

thread_local! {
    /// The crew and the vCPU that this thread runs. A callback may ask for a hold from a vCPU's thread.
    static MEMBERSHIP: Cell<Option<(*const Crew, u32)>> = const { Cell::new(None) };
}

pub(crate) struct Crew {
    state: Mutex<State>,
    changed: Condvar,
    ended: Condvar,
    // These mirror `state`, so that a vCPU takes no lock on its way into the guest. They are sequentially consistent with
    // `immediate_exit`: a kicker sets them and then it, a vCPU clears it and then reads them, so no kick is lost.
    is_held: AtomicBool,
    is_paused: AtomicBool,
    has_ended: AtomicBool,
    members: Vec<Member>,
}

#[derive(Default)]
#[repr(align(64))]
struct Member {
    tick_due: AtomicBool,
    halted_ticks: AtomicU32,
}

#[derive(Default)]
struct State {
    kickers: Vec<Kicker>,
    /// vCPUs that may be in the guest or handling an exit.
    running: u32,
    /// vCPUs that a hold has stopped and that have yet to wake.
    parked: u32,
    /// Holds are granted in the order of their tickets.
    next_ticket: u64,
    serving: u64,
    /// How long the last hold took, and when the last vCPU woke from it.
    last_hold: Duration,
    woke_at: Option<Instant>,
    ending: Option<Ending>,
}

struct Kicker {
    vcpu: u32,
    thread: libc::pthread_t,
    immediate_exit: usize,
}

impl Kicker {
    /// Makes the current or the next KVM_RUN return.
    fn kick(&self) {
        // SAFETY: a kicker is listed only between `join` and `leave`, when its thread and its `kvm_run` mapping are alive.
        unsafe {
            AtomicU8::from_ptr(self.immediate_exit as *mut u8).store(1, SeqCst);
            libc::pthread_kill(self.thread, SIGRTMIN());
        }
    }
}

/// Proof that no vCPU but the holder's own runs or handles an exit.
pub(crate) struct Hold<'a> {
    crew: &'a Crew,
    since: Instant,
}

impl Crew {
    pub(super) fn new(vcpus: u32) -> Result<Self> {
        extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), interrupt_only).context("cannot install a signal handler")?;
        Ok(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            ended: Condvar::new(),
            is_held: AtomicBool::new(false),
            is_paused: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            members: (0..vcpus).map(|_| Member::default()).collect(),
        })
    }

    fn wait_until<'s>(&self, state: MutexGuard<'s, State>, ready: impl Fn(&State) -> bool) -> MutexGuard<'s, State> {
        self.changed.wait_while(state, |state| !ready(state)).unwrap_or_else(PoisonError::into_inner)
    }

    /// The vCPU that this thread runs.
    pub fn own_vcpu(&self) -> Option<u32> {
        MEMBERSHIP.get().filter(|(crew, _)| std::ptr::eq(*crew, self)).map(|(_, vcpu)| vcpu)
    }

    /// Enlists this thread as `vcpu`.
    ///
    /// # Safety
    /// `immediate_exit` must stay valid until this thread has called [`Self::leave`], which it must do before it ends.
    pub(super) unsafe fn join(&self, vcpu: u32, immediate_exit: *mut u8) {
        let mut state = self.wait_until(lock(&self.state), |_| !self.is_held.load(SeqCst));
        // SAFETY: pthread_self has no preconditions.
        let thread = unsafe { libc::pthread_self() };
        state.kickers.push(Kicker { vcpu, thread, immediate_exit: immediate_exit as usize });
        state.running += 1;
        MEMBERSHIP.set(Some((self, vcpu)));
    }

    /// Takes `vcpu` out of the run for good.
    pub(super) fn leave(&self, vcpu: u32) {
        MEMBERSHIP.set(None);
        let mut state = lock(&self.state);
        state.kickers.retain(|kicker| kicker.vcpu != vcpu);
        state.running -= 1;
        drop(state);
        self.changed.notify_all();
        self.restart_halt_counts();
        self.members[vcpu as usize].halted_ticks.store(RETIRED, SeqCst);
        self.end_if_all_halted();
    }

    /// Waits out a pause, and any hold but this vCPU's own. False once the run has ended.
    pub(super) fn may_enter(&self, holds_itself: bool) -> bool {
        if !holds_itself && (self.is_held.load(SeqCst) || self.is_paused()) {
            let mut state = lock(&self.state);
            state.running -= 1;
            state.parked += 1;
            self.changed.notify_all();
            state = self.wait_until(state, |_| !self.is_held.load(SeqCst));
            state.parked -= 1;
            state.woke_at = Some(Instant::now());
            self.changed.notify_all();
            // A paused vCPU is neither running nor parked, so holds come and go around it.
            state = self.wait_until(state, |_| !self.is_held.load(SeqCst) && (!self.is_paused() || self.has_ended()));
            state.running += 1;
        }
        !self.has_ended.load(SeqCst)
    }

    /// Stops every other vCPU, each once it has dealt with its current exit. Holds do not nest.
    pub fn hold(&self) -> Hold<'_> {
        let own_vcpu = self.own_vcpu();
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        if own_vcpu.is_some() {
            state.running -= 1;
            self.changed.notify_all();
        }
        state = self.wait_until(state, |state| state.serving == ticket && state.parked == 0);
        // Without a respite, a vCPU that spins on a probed lock would keep the lock's owner from ever running.
        let respite = state.last_hold.min(LONGEST_RESPITE);
        if let Some(rest) = state.woke_at.and_then(|woke_at| respite.checked_sub(woke_at.elapsed())) {
            drop(state);
            std::thread::sleep(rest);
            state = lock(&self.state);
        }
        let since = Instant::now();
        self.is_held.store(true, SeqCst);
        state.kickers.iter().filter(|kicker| Some(kicker.vcpu) != own_vcpu).for_each(Kicker::kick);
        drop(self.wait_until(state, |state| state.running == 0));
        Hold { crew: self, since }
    }

    /// Keeps every vCPU out of the guest, or lets them back in.
    pub fn set_paused(&self, paused: bool) {
        self.is_paused.store(paused, SeqCst);
        drop(self.hold());
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.load(SeqCst)
    }

    /// Ends the run, unless something else already has.
    pub fn end(&self, ending: Ending) {
        let mut state = lock(&self.state);
        // A vCPU that fails counts as halted before its error gets here.
        state.ending.take_if(|earlier| matches!((earlier, &ending), (Ending::Halted, Ending::Failed(_))));
        state.ending.get_or_insert(ending);
        self.has_ended.store(true, SeqCst);
        state.kickers.iter().for_each(Kicker::kick);
        self.ended.notify_all();
        self.changed.notify_all();
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held.load(SeqCst)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn wait_for_end(&self, deadline: Instant) -> Option<Ending> {
        let patience = deadline.saturating_duration_since(Instant::now());
        let waited = self.ended.wait_timeout_while(lock(&self.state), patience, |state| state.ending.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.ending.clone()
    }

    pub(super) fn tick(&self) {
        self.members.iter().for_each(|member| member.tick_due.store(true, SeqCst));
        lock(&self.state).kickers.iter().for_each(Kicker::kick);
    }

    pub(super) fn tick_due(&self, vcpu: u32) -> &AtomicBool {
        &self.members[vcpu as usize].tick_due
    }

    /// Notes, at a tick, whether `vcpu` is in a halt that no interrupt can end, and whether it was at the tick before.
    pub(super) fn report_halt(&self, vcpu: u32, is_halted: bool, was_halted: bool) {
        let ticks = &self.members[vcpu as usize].halted_ticks;
        match (is_halted, was_halted) {
            (false, _) => ticks.store(0, SeqCst),
            (true, false) => self.restart_halt_counts(),
            (true, true) => {
                ticks.store((ticks.load(SeqCst) + 1).min(HALTED_TICKS), SeqCst);
                self.end_if_all_halted();
            }
        }
    }

    fn restart_halt_counts(&self) {
        for member in &self.members {
            let _ = member.halted_ticks.fetch_update(SeqCst, SeqCst, |ticks| (ticks != RETIRED).then_some(0));
        }
    }

    fn end_if_all_halted(&self) {
        if self.members.iter().all(|member| member.halted_ticks.load(SeqCst) >= HALTED_TICKS) {
            self.end(Ending::Halted);
        }
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.crew.state);
        state.serving += 1;
        state.running += u32::from(self.crew.own_vcpu().is_some());
        state.last_hold = self.since.elapsed();
        self.crew.is_held.store(false, SeqCst);
        self.crew.changed.notify_all();
    }
}
