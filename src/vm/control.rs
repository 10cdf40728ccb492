//! Control of the vCPUs as a whole: their ticks, and the end of the run.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Instant;

use super::{Ending, Pause};
use crate::sync::lock;

/// A vCPU must be seen halted at this many ticks, since another may just have sent it an NMI or a start-up IPI.
const HALTED_TICKS: u32 = 3;
const RETIRED: u32 = u32::MAX;

pub(crate) struct VcpuControl {
    pause: Arc<Pause>,
    ending: Mutex<Option<Ending>>,
    ended: Condvar,
    vcpus: Vec<Ticks>,
}

#[derive(Default)]
#[repr(align(64))]
struct Ticks {
    is_due: AtomicBool,
    /// At how many in a row the vCPU was halted, or [`RETIRED`].
    halted: AtomicU32,
}

impl VcpuControl {
    pub(super) fn new(pause: Arc<Pause>, vcpus: u32) -> Self {
        let vcpus = (0..vcpus).map(|_| Ticks::default()).collect();
        Self { pause, ending: Mutex::default(), ended: Condvar::new(), vcpus }
    }

    /// Ends the run, unless something else already has.
    pub fn end(&self, ending: Ending) {
        let mut first = lock(&self.ending);
        // A vCPU that fails counts as halted before its error gets here.
        first.take_if(|earlier| matches!((earlier, &ending), (Ending::Halted, Ending::Failed(_))));
        first.get_or_insert(ending);
        self.pause.end();
        self.ended.notify_all();
    }

    pub(super) fn wait_for_end(&self, deadline: Instant) -> Option<Ending> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited = self.ended.wait_timeout_while(lock(&self.ending), timeout, |ending| ending.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    pub(super) fn tick(&self) {
        self.vcpus.iter().for_each(|ticks| ticks.is_due.store(true, SeqCst));
        self.pause.kick_all();
    }

    pub(super) fn tick_due(&self, vcpu: u32) -> &AtomicBool {
        &self.vcpus[vcpu as usize].is_due
    }

    /// Notes, at a tick, whether `vcpu` is in a halt that no interrupt can end, and whether it was at the tick before.
    pub(super) fn report_halt(&self, vcpu: u32, is_halted: bool, was_halted: bool) {
        let ticks = &self.vcpus[vcpu as usize].halted;
        match (is_halted, was_halted) {
            (false, _) => ticks.store(0, SeqCst),
            (true, false) => self.restart_halt_counts(),
            (true, true) => {
                ticks.store((ticks.load(SeqCst) + 1).min(HALTED_TICKS), SeqCst);
                self.end_if_all_halted();
            }
        }
    }

    /// Counts `vcpu` as halted from now on.
    pub(super) fn retire(&self, vcpu: u32) {
        self.restart_halt_counts();
        self.vcpus[vcpu as usize].halted.store(RETIRED, SeqCst);
        self.end_if_all_halted();
    }

    fn restart_halt_counts(&self) {
        for ticks in &self.vcpus {
            let _ = ticks.halted.fetch_update(SeqCst, SeqCst, |ticks| (ticks != RETIRED).then_some(0));
        }
    }

    fn end_if_all_halted(&self) {
        if self.vcpus.iter().all(|ticks| ticks.halted.load(SeqCst) >= HALTED_TICKS) {
            self.end(Ending::Halted);
        }
    }
}
