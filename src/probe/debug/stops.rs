//! Where vCPUs and a debugger meet. A stopped vCPU leaves its registers here, and waits to be told what to do next.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Result, bail};
use crate::probe::breakpoint::Watchpoint;
use crate::sync::lock;
use crate::vm::{Crash, Pause, Registers};

/// The longest that a thread waits before it looks whether the run has ended.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

/// Why a vCPU has stopped by itself.
pub(crate) enum Cause {
    Stepped,
    Breakpoint,
    Watchpoint(Watchpoint),
    /// Something that the user is to be told of, in these words.
    Notice(String),
    Crash(Box<Crash>),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Action {
    Stay,
    #[default]
    Continue,
    Step,
}

/// What a stopped vCPU does next.
pub(crate) enum Order {
    Write(Box<Registers>),
    /// Writes out its branch trace so far.
    FlushTrace,
    Resume {
        steps: bool,
    },
}

pub(crate) struct Stops {
    pause: Arc<Pause>,
    /// A bit for each vCPU that is to stop, so that the others take no lock.
    wanted: AtomicU64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    vcpus: Vec<Slot>,
    inspections: usize,
    /// Wakes the debugger, while one is attached.
    listener: Option<Box<dyn Fn() + Send>>,
    /// For how long the whole guest has been stopped before, and since when it is now.
    stopped: (Duration, Option<Instant>),
    /// False while the guest has waited at its first instruction, and nowhere else.
    has_guest_run: bool,
    exit_code: Option<u8>,
}

impl State {
    fn time_stopped(&self) -> Duration {
        let (before, since) = self.stopped;
        before + since.map(|it| it.elapsed()).unwrap_or_default()
    }
}

#[derive(Default)]
struct Slot {
    action: Action,
    /// Set while it is stopped, and once it has ended.
    registers: Option<Registers>,
    has_ended: bool,
    /// Until the debugger has taken it; with whether the vCPU was stepping.
    cause: Option<(Cause, bool)>,
    order: Option<Order>,
    outcome: Option<Result<()>>,
}

/// Keeps every vCPU stopped, whatever a debugger says.
pub(crate) struct Inspection<'a>(&'a Stops);

impl Stops {
    pub fn new(pause: Arc<Pause>, vcpus: u32) -> Self {
        let state = State { vcpus: (0..vcpus).map(|_| Slot::default()).collect(), ..State::default() };
        Self { pause, wanted: 0.into(), state: state.into(), changed: Condvar::new() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *lock(&self.state);
        let outcome = change(state);
        let is_wanted = |slot: &Slot| state.inspections > 0 || slot.action == Action::Stay;
        self.wanted.store(state.vcpus.iter().rfold(0, |bits, slot| bits << 1 | u64::from(is_wanted(slot))), SeqCst);
        state.stopped = (state.time_stopped(), state.vcpus.iter().all(is_wanted).then(Instant::now));
        self.changed.notify_all();
        outcome
    }

    /// Waits until `is_done`, the run has ended, or `limit` has passed.
    fn wait(&self, limit: Duration, is_done: impl Fn(&State) -> bool) -> Option<MutexGuard<'_, State>> {
        let waited = self.changed.wait_timeout_while(lock(&self.state), limit, |state| !is_done(state));
        let state = waited.unwrap_or_else(PoisonError::into_inner).0;
        (is_done(&state) || self.pause.has_ended()).then_some(state)
    }

    fn wait_until(&self, is_done: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        loop {
            if let Some(state) = self.wait(LONGEST_WAIT, &is_done) {
                return state;
            }
        }
    }

    /// The time for which the guest has been stopped, which no time-out counts.
    pub fn time_stopped(&self) -> Duration {
        lock(&self.state).time_stopped()
    }

    pub fn is_guest_stopped(&self) -> bool {
        lock(&self.state).stopped.1.is_some()
    }

    /// The run has ended with this exit status.
    pub fn finish(&self, exit_code: u8) {
        self.change(|state| {
            state.exit_code = Some(exit_code);
            state.listener.iter().for_each(|wake| wake());
        });
    }
}

/// For the vCPUs' threads.
impl Stops {
    pub fn wants(&self, vcpu: u32) -> bool {
        self.wanted.load(SeqCst) >> vcpu & 1 == 1
    }

    pub fn has_debugger(&self) -> bool {
        lock(&self.state).listener.is_some()
    }

    /// Tells the debugger, if there is one, that `vcpu` is about to stop.
    pub fn report(&self, vcpu: u32, cause: Cause) {
        self.change(|State { vcpus, listener, .. }| {
            let Some(wake) = listener else { return };
            // At a step the others run on until the debugger has woken, or a long series of steps would starve them.
            let (stops_all, slot) = (!matches!(cause, Cause::Stepped), &mut vcpus[vcpu as usize]);
            slot.cause = Some((cause, std::mem::replace(&mut slot.action, Action::Stay) == Action::Step));
            vcpus.iter_mut().filter(|_| stops_all).for_each(|slot| slot.action = Action::Stay);
            wake();
        });
    }

    /// Stops `vcpu` until it has something to do. `outcome` is that of its last order.
    pub fn await_order(&self, vcpu: u32, registers: Registers, outcome: Result<()>) -> Order {
        let index = vcpu as usize;
        self.pause.while_waiting(|| {
            self.change(|state| {
                let slot = &mut state.vcpus[index];
                (slot.registers, slot.outcome) = (Some(registers), Some(outcome));
            });
            let mut state = self.wait_until(|state| state.vcpus[index].order.is_some() || !self.wants(vcpu));
            let slot = &mut state.vcpus[index];
            slot.registers = None;
            let order = slot.order.take().unwrap_or(Order::Resume { steps: slot.action == Action::Step });
            state.has_guest_run |= matches!(order, Order::Resume { .. });
            order
        })
    }

    /// `vcpu` will not run again.
    pub fn leave(&self, vcpu: u32, registers: Registers) {
        let was_stepping = self.change(|state| {
            let slot = &mut state.vcpus[vcpu as usize];
            (slot.registers, slot.has_ended) = (Some(registers), true);
            slot.action == Action::Step && state.vcpus.iter().any(|other| !other.has_ended)
        });
        if was_stepping {
            self.report(vcpu, Cause::Stepped);
        }
    }
}

/// For the other threads.
impl Stops {
    /// From now on, vCPUs stop for the debugger that `wake` tells of it.
    pub fn attach(&self, wake: impl Fn() + Send + 'static) {
        lock(&self.state).listener = Some(Box::new(wake));
    }

    /// Forgets the debugger, and makes `action` that of every vCPU.
    pub fn detach(&self, action: Action) {
        self.change(|state| {
            state.listener = None;
            state.vcpus.iter_mut().for_each(|slot| (slot.action, slot.cause) = (action, None));
        });
    }

    /// Asks every vCPU to stop.
    pub fn inspect(&self) -> Inspection<'_> {
        self.change(|state| state.inspections += 1);
        Inspection(self)
    }

    /// Returns once every vCPU has stopped, or the run has ended.
    pub fn stop_all(&self) {
        self.change(|state| state.vcpus.iter_mut().for_each(|slot| slot.action = Action::Stay));
        drop(self.all_stopped());
    }

    fn all_stopped(&self) -> MutexGuard<'_, State> {
        // A vCPU that is on its way to a trap runs on, and may have to be fetched out of the guest again.
        let mut limit = Duration::ZERO;
        loop {
            if let Some(state) = self.wait(limit, |state| state.vcpus.iter().all(|slot| slot.registers.is_some())) {
                return state;
            }
            drop(self.pause.hold());
            limit = (limit * 2).clamp(Duration::from_millis(1), LONGEST_WAIT);
        }
    }

    /// Lets the vCPUs do what `actions` has for each.
    pub fn resume(&self, actions: &[Action]) {
        self.change(|state| state.vcpus.iter_mut().zip(actions).for_each(|(slot, action)| slot.action = *action));
    }

    /// Those of a vCPU that has stopped or ended.
    pub fn registers(&self, vcpu: u32) -> Option<Registers> {
        lock(&self.state).vcpus.get(vcpu as usize)?.registers.clone()
    }

    pub fn has_ended(&self, vcpu: u32) -> bool {
        lock(&self.state).vcpus.get(vcpu as usize).is_none_or(|slot| slot.has_ended)
    }

    pub fn has_guest_run(&self) -> bool {
        lock(&self.state).has_guest_run
    }

    /// For a guest that was started before any debugger could stop it.
    pub fn mark_running(&self) {
        lock(&self.state).has_guest_run = true;
    }

    pub fn exit_code(&self) -> Option<u8> {
        lock(&self.state).exit_code
    }

    /// Has the stopped `vcpu` carry out `order`, and waits for that.
    pub fn order(&self, vcpu: u32, order: Order) -> Result<()> {
        let index = vcpu as usize;
        if self.has_ended(vcpu) {
            bail!("vCPU {vcpu} has ended");
        }
        self.change(|state| (state.vcpus[index].order, state.vcpus[index].outcome) = (Some(order), None));
        let is_done = |state: &State| state.vcpus[index].outcome.is_some() || state.vcpus[index].has_ended;
        self.wait_until(is_done).vcpus[index].outcome.take().unwrap_or_else(|| bail!("the guest has ended"))
    }

    pub fn drop_causes(&self, is_stale: impl Fn(&Cause) -> bool) {
        lock(&self.state).vcpus.iter_mut().for_each(|slot| _ = slot.cause.take_if(|(cause, _)| is_stale(cause)));
    }

    /// Whether a vCPU that `is_chosen` has stopped by itself.
    pub fn has_cause(&self, is_chosen: impl Fn(u32) -> bool) -> bool {
        (0..).zip(&lock(&self.state).vcpus).any(|(vcpu, slot)| slot.cause.is_some() && is_chosen(vcpu))
    }

    /// Of the vCPUs that `is_chosen`, the one whose stop matters most. Those at a breakpoint will meet it again.
    pub fn take_cause(&self, is_chosen: impl Fn(u32) -> bool) -> Option<(u32, Cause)> {
        let vcpus = &mut lock(&self.state).vcpus;
        let rank = |(cause, was_stepping): &(Cause, bool)| (matches!(cause, Cause::Crash(_)), *was_stepping);
        let chosen = (0..).zip(vcpus.iter_mut()).filter(|(vcpu, _)| is_chosen(*vcpu));
        let (vcpu, slot) = chosen.max_by_key(|(_, slot)| slot.cause.as_ref().map(rank))?;
        let (cause, _) = slot.cause.take()?;
        for slot in vcpus {
            slot.cause.take_if(|(cause, _)| matches!(cause, Cause::Breakpoint | Cause::Stepped));
        }
        Some((vcpu, cause))
    }
}

impl Inspection<'_> {
    /// Those of each vCPU, once all have stopped.
    pub fn registers(&self) -> Result<Vec<Registers>> {
        let all = Option::from_iter(self.0.all_stopped().vcpus.iter().map(|slot| slot.registers.clone()));
        all.map_or_else(|| bail!("the guest has ended"), Ok)
    }
}

impl Drop for Inspection<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.inspections -= 1);
    }
}
