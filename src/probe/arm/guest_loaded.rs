//! Arming the probes of a program that the guest has loaded by itself.

use std::sync::Arc;

use super::arming::{Arming, State, outside_memory, stops};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::hook::{Hook, LiveModule, LiveProbe};
use crate::probe::patch::Location;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::Hold;

/// One copy of such a program in memory.
pub(crate) struct Instance<'a> {
    pub linked: &'a Arc<Program>,
    pub placed: &'a Arc<Program>,
    /// Otherwise it stands at its first instruction.
    pub has_run: bool,
    /// Where the instruction at an address of `placed` lies, if it is there.
    pub locate: Box<dyn Fn(VirtAddr) -> Option<PhysAddr> + 'a>,
}

impl Arming {
    /// Arms the probes in `instance`, or `only` those of one module, and notes those that cannot be.
    pub fn arm_instance(&self, hold: &Hold<'_>, instance: &Instance<'_>, only: Option<&LiveModule>) {
        let state = &mut *lock(&self.state);
        let is_chosen = |probe: &&Arc<LiveProbe>| {
            probe.object.as_ref().is_some_and(|object| Arc::ptr_eq(&object.program, instance.linked))
                && only.is_none_or(|module| module.id == probe.module.id)
        };
        for probe in Vec::from_iter(state.in_objects.iter().filter(is_chosen).cloned()) {
            if let Err(error) = self.arm_probe(hold, state, &probe, instance) {
                let (probe, program) = (&probe.name, instance.linked.file_name());
                self.recorder.note(format!("the probe `{probe}` was not armed when {program} was found: {error}"));
            }
        }
    }

    fn arm_probe(
        &self,
        hold: &Hold<'_>,
        state: &mut State,
        probe: &Arc<LiveProbe>,
        instance: &Instance<'_>,
    ) -> Result<()> {
        let is_own = |hook: &Arc<Hook>| hook.probe.id == probe.id;
        let mut hooks = Vec::from_iter(state.in_programs.iter().filter(|hook| is_own(hook)).cloned());
        // Copies at the same addresses share their hooks.
        if hooks.is_empty() || !Arc::ptr_eq(&lock(&probe.planner).program, instance.placed) {
            let module = &mut state.modules[probe.module.index];
            self.patches
                .remove(hold, stops(&Vec::from_iter(module.located.extract_if(.., |(_, hook)| is_own(hook)))))?;
            [&mut module.waiting, &mut state.in_programs].into_iter().for_each(|hooks| hooks.retain(|it| !is_own(it)));
            let points = lock(&probe.planner).start_over(instance.placed.clone())?;
            let triggers = lock(&probe.planner).triggers()?;
            hooks = self.maker.hooks(probe, points);
            if triggers.is_empty() {
                state.in_programs.extend(hooks.iter().cloned());
            } else {
                module.waiting.extend(std::mem::replace(&mut hooks, self.maker.triggers(probe, triggers)));
            }
        }
        let located = hooks.iter().filter_map(|hook| {
            let in_memory = || (instance.locate)(hook.point.stop).filter(|it| self.patches.can_patch(*it));
            let location = outside_memory(hook).or_else(|| in_memory().map(Location::Memory))?;
            Some((location, hook.clone()))
        });
        let located = Vec::from_iter(located);
        if located.len() < hooks.len() {
            let (probe, program) = (&probe.name, instance.linked.file_name());
            self.recorder.note(format!(
                "the probe `{probe}` lacks the sites at which the guest's {program} is not as in the file"
            ));
        }
        let extend = if instance.has_run { Self::extend } else { Self::extend_unrun };
        extend(self, hold, state, &probe.module, located)
    }
}
