//! Pausing a running guest, and ending its run.

use super::Tracer;
use crate::vm::Ending;

impl Tracer {
    /// Stops every vCPU until [`resume`](Self::resume). The guest's clocks and the time-out run on.
    pub fn pause(&self) {
        self.engine.vm.crew.set_paused(true);
    }

    /// Lets a paused guest go on.
    pub fn resume(&self) {
        self.engine.vm.crew.set_paused(false);
    }

    /// Whether the guest is paused.
    pub fn is_paused(&self) -> bool {
        self.engine.vm.crew.is_paused()
    }

    /// Makes [`run`](Self::run) return soon.
    pub fn stop(&self) {
        self.engine.vm.crew.end(Ending::Stopped);
        self.hurry.start();
    }

    /// As [`stop`](Self::stop), on behalf of a signal.
    pub(crate) fn interrupt(&self, signal: u8) {
        self.engine.vm.crew.end(Ending::Signal(signal));
        self.hurry.start();
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.engine.vm.crew.has_ended()
    }
}
