//! What tracing has cost one vCPU.

use std::time::{Duration, Instant};

pub(crate) struct Overhead {
    /// From the guest to the VMM and back.
    exit_cost: Duration,
    /// The overhead up to the present exit, and when that began.
    total: Duration,
    stopped_at: Instant,
}

impl Overhead {
    pub fn new(exit_cost: Duration) -> Self {
        Self { exit_cost, total: Duration::ZERO, stopped_at: Instant::now() }
    }

    pub fn leave_guest(&mut self) {
        self.stopped_at = Instant::now();
    }

    pub fn enter_guest(&mut self) {
        self.total += self.stopped_at.elapsed() + self.exit_cost;
    }

    /// The overhead up to a hit. One that `is_logged` came before the present exit, and a trap's lies halfway through it.
    pub(super) fn until(&self, is_logged: bool) -> Duration {
        if is_logged { self.total } else { self.total + self.stopped_at.elapsed() + self.exit_cost / 2 }
    }
}
