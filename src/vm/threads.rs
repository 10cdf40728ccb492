//! A thread for each vCPU, and the timer that ticks them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use super::{Booted, Ending, Vcpu, Vm};
use crate::error::{Error, Result};

/// Runs `drive` on a thread per vCPU until the guest ends. Each vCPU gets a tick every `tick`, and `watch` may
/// end the run then.
pub(crate) fn run(
    vm: &Vm,
    booted: Booted,
    tick: Duration,
    watch: impl Fn() -> Option<Ending>,
    drive: impl Fn(Vcpu<'_>) -> Result<()> + Sync,
) -> Ending {
    let (started, control, drive) = (Instant::now(), &vm.control, &drive);
    let fail = |message: String| control.end(Ending::Failed(Error::new(message)));
    let first = std::thread::scope(|scope| {
        for (index, fd) in (0..).zip(booted.0) {
            let work = move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| drive(Vcpu::new(vm, fd, index)?)));
                if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::new("its thread panicked"))) {
                    fail(format!("vCPU {index}: {error}"));
                }
            };
            if let Err(error) = std::thread::Builder::new().name(format!("vcpu{index}")).spawn_scoped(scope, work) {
                fail(format!("cannot start the thread of vCPU {index}: {error}"));
            }
        }
        let mut next_tick = started;
        loop {
            // A fixed schedule keeps the rate exact; after a stall it starts afresh instead of catching up.
            next_tick = (next_tick + tick).max(Instant::now() + tick / 2);
            if let Some(ending) = control.wait_for_end(next_tick) {
                return ending;
            } else if let Some(ending) = watch() {
                control.end(ending);
            }
            control.tick();
        }
    });
    // Only now has every thread told of its error.
    control.wait_for_end(started).unwrap_or(first)
}
