//! The protocol for holding and pausing vCPUs, under loom: in every order in which its threads can run.

#[allow(dead_code)]
#[path = "../src/vm/pause.rs"]
mod pause;

/// What that file takes from the crate.
mod sync {
    use std::time::Duration;

    pub use loom::sync::atomic::AtomicBool;
    pub use loom::sync::{Condvar, Mutex, MutexGuard};

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub mod thread {
        pub use loom::thread::{ThreadId, current};

        pub fn sleep(_: std::time::Duration) {}
    }

    /// Time stands still, since loom needs every run of one order to be the same.
    #[derive(Clone, Copy)]
    pub struct Instant;

    impl Instant {
        pub fn now() -> Self {
            Self
        }

        pub fn elapsed(&self) -> Duration {
            Duration::ZERO
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use loom::cell::UnsafeCell;
use loom::thread::{self, JoinHandle};
use pause::Pause;
use sync::{AtomicBool, Condvar, Mutex, lock};

#[derive(Default)]
struct Machine {
    pause: Pause,
    /// Holders write it, and running vCPUs read it. loom fails a run in which the two are not ordered.
    patches: UnsafeCell<u32>,
}

#[expect(unsafe_code)]
// SAFETY: loom checks every access to the cell.
unsafe impl Sync for Machine {}

impl Machine {
    fn patch(&self) {
        let _hold = self.pause.hold();
        self.patches.with_mut(|_| ());
    }
}

/// A guest that never exits by itself, so that a lost kick is a deadlock.
#[derive(Default)]
struct Kvm {
    immediate_exit: AtomicBool,
    signal: (Mutex<()>, Condvar),
}

impl Kvm {
    fn kick(&self) {
        self.immediate_exit.swap(true, SeqCst);
        let _guard = lock(&self.signal.0);
        self.signal.1.notify_all();
    }

    fn run(&self) {
        let mut guard = lock(&self.signal.0);
        while !self.immediate_exit.load(SeqCst) {
            guard = self.signal.1.wait(guard).unwrap();
        }
    }
}

/// A vCPU's thread, in the order of the real loop. It does `at_first_exit` before it first enters the guest.
fn vcpu(machine: &Arc<Machine>, index: u32, at_first_exit: fn(&Machine)) -> JoinHandle<()> {
    let machine = machine.clone();
    thread::spawn(move || {
        let (pause, kvm) = (&machine.pause, Arc::new(Kvm::default()));
        let kicked = kvm.clone();
        pause.join(index, Box::new(move || kicked.kick()));
        at_first_exit(&machine);
        while pause.wait_until_runnable(|| false) {
            machine.patches.with(|_| ());
            kvm.immediate_exit.swap(false, SeqCst);
            if !pause.is_held() && !pause.has_ended() {
                kvm.run();
            }
        }
        pause.leave(index);
    })
}

fn check(preemptions: usize, scenario: fn(&Arc<Machine>) -> Vec<JoinHandle<()>>) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let machine = Arc::new(Machine::default());
        let vcpus = scenario(&machine);
        machine.pause.end();
        vcpus.into_iter().for_each(|vcpu| vcpu.join().unwrap());
    });
}

#[test]
fn a_hold_stops_a_vcpu_wherever_it_is() {
    check(4, |machine| {
        let vcpus = vec![vcpu(machine, 0, |_| {})];
        machine.patch();
        machine.patch();
        vcpus
    });
}

#[test]
fn vcpus_and_another_thread_take_turns_to_hold() {
    check(2, |machine| {
        let vcpus = vec![vcpu(machine, 0, Machine::patch), vcpu(machine, 1, |_| {})];
        machine.patch();
        vcpus
    });
}

#[test]
fn a_paused_vcpu_stays_out_of_the_guest_and_lets_holds_and_the_end_through() {
    check(3, |machine| {
        let vcpus = vec![vcpu(machine, 0, Machine::patch)];
        machine.pause.set_paused(true);
        machine.patch();
        vcpus
    });
    check(3, |machine| {
        let vcpus = vec![vcpu(machine, 0, |_| {})];
        machine.pause.set_paused(true);
        machine.patches.with_mut(|_| ());
        machine.pause.set_paused(false);
        vcpus
    });
}
