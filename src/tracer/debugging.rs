//! Core files, and what a debugger needs beside the session.

use std::path::Path;

use super::{Tracer, core_file};
use crate::config::{Config, Flow};
use crate::error::{Result, bail};
use crate::probe::debug::Inspection;
use crate::probe::flow;
use crate::probe::plan::FlowPlan;
use crate::probe::session::Session;
use crate::sync::lock;
use crate::vm::Crash;

impl Tracer {
    /// Writes an ELF core with every vCPU's registers and the guest's memory. A running guest is stopped meanwhile.
    pub fn write_core(&self, path: impl AsRef<Path>) -> Result<()> {
        if !self.has_started() {
            bail!("the guest has not started; call `run` on another thread first");
        }
        let inspection = self.session.stops.inspect();
        core_file::write(path.as_ref(), &self.session.debug_memory, &inspection.registers()?, None)
    }

    pub(super) fn write_core_of_crash(&self, inspection: &Inspection<'_>, crash: &Crash) {
        let Some(path) = lock(&self.core).take() else { return };
        let write = |registers: Vec<_>| core_file::write(&path, &self.session.debug_memory, &registers, Some(crash));
        self.session.recorder.note(match inspection.registers().and_then(write) {
            Ok(()) => format!("the core of the crash is in {}", path.display()),
            Err(error) => format!("the crash has no core: {error}"),
        });
    }

    pub(crate) fn has_started(&self) -> bool {
        lock(&self.booted).is_none()
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    /// Gives a stopped guest a branch trace of all its functions, switched off, unless it has one.
    pub(crate) fn provide_flow(&self) -> Result<()> {
        let Session { flow, program, .. } = &*self.session;
        let needs_ranges = program.is_linux() || !program.guest_loaded.is_empty() || program.symbols().is_empty();
        if flow.get().is_some() || needs_ranges {
            return self.session.branch_trace().map(drop);
        }
        let config = Config { flow: Some(Flow::ranges(["*"]).disabled()), ..Config::new(self.guest.clone()) };
        let prepared = FlowPlan::new(&config, program)?.map(|plan| flow::Prepared::new(plan, program)).transpose()?;
        prepared.map_or(Ok(()), |prepared| self.session.start_flow(prepared))
    }
}
