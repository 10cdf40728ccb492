//! Pausing a running guest, and ending its run.

use super::Tracer;
use crate::vm::Ending;

impl Tracer {
    /// Stops every vCPU until [`resume`](Self::resume). The guest's clocks and the time-out run on.
    pub fn pause(&self) {
        self.session.vm.pause.set_paused(true);
    }

    /// Lets a paused guest go on.
    pub fn resume(&self) {
        self.session.vm.pause.set_paused(false);
    }

    /// Whether the guest is paused.
    pub fn is_paused(&self) -> bool {
        self.session.vm.pause.is_paused()
    }

    /// Makes [`run`](Self::run) return soon.
    pub fn stop(&self) {
        self.session.vm.control.end(Ending::Stopped);
        self.shutdown.start();
    }

    /// As [`stop`](Self::stop), on behalf of a signal.
    pub(crate) fn interrupt(&self, signal: u8) {
        self.session.vm.control.end(Ending::Signal(signal));
        self.shutdown.start();
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.session.vm.pause.has_ended()
    }
}
