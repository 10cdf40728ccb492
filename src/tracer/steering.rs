//! Pausing a running guest, and giving it several modules at once.

use std::collections::BTreeSet;
use std::time::Instant;

use super::{ModuleHandle, Tracer};
use crate::config::Module;
use crate::error::{Result, bail};
use crate::probe::plan::{self, ModulePlan};
use crate::vm::{Ending, host};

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

    pub(crate) fn has_ended(&self) -> bool {
        self.engine.vm.crew.has_ended()
    }

    /// Whether [`stop`](Self::stop) is what ended the run.
    pub(crate) fn was_stopped(&self) -> bool {
        matches!(self.engine.vm.crew.wait_for_end(Instant::now()), Some(Ending::Stopped))
    }

    /// Every module, in the order in which they were added.
    pub fn modules(&self) -> Vec<ModuleHandle> {
        self.engine.modules().into_iter().map(|module| ModuleHandle::new(&self.engine, module)).collect()
    }

    /// Adds all of `modules` at one moment of the guest's run, or none.
    pub(crate) fn add_modules(&self, modules: &[Module]) -> Result<()> {
        let mut names = BTreeSet::from_iter(self.engine.modules().iter().map(|module| module.name.clone()));
        if let Some(taken) = modules.iter().find(|module| !names.insert(module.name.clone())) {
            bail!("there is a module called `{}` already; choose another name", taken.name);
        }
        if self.engine.flow.get().is_none() {
            plan::FlowPlan::refuse_switches(modules)?;
        }
        let plans = modules.iter().map(|module| plan::plan_module(module, &self.engine.terrain, &self.guest));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        self.check_debug_registers(&plans)?;
        let was_paused = self.is_paused();
        self.pause();
        let installed = plans.into_iter().try_for_each(|plan| self.install(plan).map(drop));
        if installed.is_err() {
            modules.iter().filter_map(|module| self.module(&module.name)).for_each(|module| _ = module.disable());
        }
        self.engine.vm.crew.set_paused(was_paused);
        installed
    }

    fn check_debug_registers(&self, plans: &[ModulePlan]) -> Result<()> {
        let mut needed = BTreeSet::from_iter(self.engine.sites.breakpoints());
        let enabled = plans.iter().filter(|plan| plan.spec.enabled).flat_map(|plan| &plan.probes);
        for probe in enabled.filter(|probe| probe.is_hardware()) {
            needed.extend(probe.points.iter().map(|point| point.addr));
            if !host::behaviour(self.guest.ring)?.has_hardware_breakpoints {
                return Err(probe.error(plan::NO_HARDWARE_BREAKPOINTS));
            } else if needed.len() > plan::DEBUG_REGISTERS {
                return Err(probe.error(&plan::too_many_breakpoints(needed.len())));
            }
        }
        Ok(())
    }
}
