//! Adding modules to a tracer, and switching them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Tracer;
use crate::config::Module;
use crate::error::{Result, bail};
use crate::probe::hook::LiveModule;
use crate::probe::plan::{self, ModulePlan};
use crate::probe::session::Session;
use crate::recording::{ModuleId, Recording};

impl Tracer {
    /// Adds a module, also while the guest runs. If that fails, none of its sites is armed.
    pub fn add_module(&self, module: &Module) -> Result<ModuleHandle> {
        self.install(self.plan(std::slice::from_ref(module), &[])?.remove(0))
    }

    /// Adds all of `modules` in place of the `replaced` ones at one moment of the guest's run, or changes nothing.
    pub(crate) fn add_modules(&self, modules: &[Module], replaced: &[ModuleHandle]) -> Result<()> {
        let (plans, was_paused) = (self.plan(modules, replaced)?, self.is_paused());
        self.pause();
        let (enabled, known) = (Vec::from_iter(replaced.iter().filter(|it| it.is_enabled())), self.modules().len());
        let installed = replaced.iter().try_for_each(ModuleHandle::disable);
        let installed = installed.and_then(|()| plans.into_iter().try_for_each(|plan| self.install(plan).map(drop)));
        if installed.is_ok() {
            replaced.iter().for_each(|module| _ = module.remove());
        } else {
            self.modules().iter().skip(known).for_each(|module| _ = module.remove());
            enabled.into_iter().for_each(|module| _ = module.enable());
        }
        self.session.vm.pause.set_paused(was_paused);
        installed
    }

    /// Finds every mistake that can be found without touching the guest.
    fn plan(&self, modules: &[Module], replaced: &[ModuleHandle]) -> Result<Vec<ModulePlan>> {
        let mut names = BTreeSet::from_iter(self.session.arming.modules().iter().map(|module| module.name.clone()));
        names.retain(|name| replaced.iter().all(|module| module.name() != name));
        if let Some(taken) = modules.iter().find(|module| !names.insert(module.name.clone())) {
            bail!("there is a module called `{}` already; choose another name", taken.name);
        } else if self.session.flow.get().is_none() {
            plan::FlowPlan::refuse_switches(modules)?;
        }
        let plans = modules.iter().map(|module| plan::plan_module(module, &self.session.analysis, &self.guest));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        self.session.arming.debug_registers().claim_for(&plans).map(|()| plans)
    }

    pub(super) fn install(&self, plan: ModulePlan) -> Result<ModuleHandle> {
        let starts_enabled = plan.spec.enabled;
        let handle = ModuleHandle::new(&self.session, self.session.add_module(plan)?);
        if starts_enabled {
            handle.enable()?;
        }
        Ok(handle)
    }

    /// The module of that name. A probe file's `[trace]` is called `trace`.
    pub fn module(&self, name: &str) -> Option<ModuleHandle> {
        self.modules().into_iter().find(|module| module.name() == name)
    }

    /// Every module, in the order in which they were added.
    pub fn modules(&self) -> Vec<ModuleHandle> {
        self.session.arming.modules().into_iter().map(|module| ModuleHandle::new(&self.session, module)).collect()
    }
}

/// A module of a [`Tracer`]. Any thread may use it at any time, a probe's callback included.
#[derive(Clone)]
pub struct ModuleHandle {
    session: Arc<Session>,
    module: Arc<LiveModule>,
}

impl ModuleHandle {
    fn new(session: &Arc<Session>, module: Arc<LiveModule>) -> Self {
        Self { session: session.clone(), module }
    }

    /// The module's name.
    pub fn name(&self) -> &str {
        &self.module.name
    }

    /// Whether its probes fire.
    pub fn is_enabled(&self) -> bool {
        self.module.is_enabled()
    }

    /// Arms all its sites, or none if that fails. `max_hits` counts afresh.
    pub fn enable(&self) -> Result<()> {
        self.session.arming.enable(&self.session.vm.pause.hold(), &self.module)
    }

    /// Disarms its sites. Its open calls are marked with [`tracing_stopped`](crate::Record::tracing_stopped).
    pub fn disable(&self) -> Result<()> {
        self.session.disable(&self.module, || true)
    }

    /// Disables it for good, and frees its name for another module. Its records stay.
    pub fn remove(&self) -> Result<()> {
        self.disable().map(|()| self.module.is_removed.store(true, Relaxed))
    }

    pub(crate) fn id(&self) -> ModuleId {
        self.module.id
    }

    /// Discards its records so far. They count as evicted.
    pub fn clear(&self) {
        self.session.collect_logs();
        self.session.recorder.clear(self.module.id);
    }

    /// Its records so far, as a recording of their own.
    pub fn snapshot(&self) -> Result<Recording> {
        self.session.collect_logs();
        self.session.recorder.snapshot()?.of_module(self.name())
    }
}
