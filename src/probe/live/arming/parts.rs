//! Arming the probes in modules and programs as their code comes, and dropping them as it goes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::{Arming, tenants};
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::{Error, Result};
use crate::probe::hook::{Hook, LiveProbe};
use crate::probe::live::Engine;
use crate::probe::plan::Part;
use crate::probe::sites::Location;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::Hold;
use crate::x86::Cpu;

impl Engine {
    fn probes_in(&self, name: &str, is_module: bool) -> Vec<Arc<LiveProbe>> {
        let is_chosen = |part: &Arc<Part>| part.name == name && part.module.is_some() == is_module;
        lock(&self.arming).in_parts.iter().filter(|probe| probe.part.as_ref().is_some_and(is_chosen)).cloned().collect()
    }

    /// The module or program of this name, if it has probes.
    pub fn part(&self, name: &str, is_module: bool) -> Option<Arc<Part>> {
        self.probes_in(name, is_module).first()?.part.clone()
    }

    /// Arms the probes in the module `name`, which now lies where `placed` says, and notes those that cannot be.
    pub fn arm_kernel_module(&self, name: &str, placed: Arc<Program>, cpu: &Cpu) {
        let hold = self.vm.crew.hold();
        self.places.set_module(name, Some(placed.clone()));
        for probe in self.probes_in(name, true) {
            let mut planner = lock(&probe.planner);
            let armed = planner.start_over(placed.clone()).and_then(|points| {
                self.record_graphs(&mut planner.graphs, &placed);
                let hooks = points.into_iter().map(|point| self.hook(&probe, &placed, point)).collect();
                self.extend(&hold, &mut lock(&self.arming), &probe.module, hooks, cpu)
            });
            if let Err(error) = armed {
                self.recorder
                    .note(format!("the probe `{}` was not armed when `{name}` was loaded: {error}", probe.name));
            }
        }
    }

    /// Takes away the hooks of the probes in the module `name`, those in the kernel's functions that it tail-calls too.
    pub fn disarm_kernel_module(&self, hold: &Hold<'_>, name: &str) -> Result<()> {
        self.places.set_module(name, None);
        for probe in self.probes_in(name, true) {
            let located = &mut lock(&self.arming).modules[probe.module.index].located;
            let gone = Vec::from_iter(located.extract_if(.., |(_, hook)| hook.probe.id == probe.id));
            self.sites.remove(hold, &self.vm.ram, tenants(&gone))?;
        }
        Ok(())
    }

    /// The pages of the program `name` that have hooks, at the addresses that it was linked for.
    pub fn probed_pages(&self, name: &str) -> FxHashSet<VirtAddr> {
        lock(&self.arming).hooks_in_program(name).map(|hook| hook.point.stop.page()).collect()
    }

    /// Arms the hooks on `page` of the program `name`, whose code lies in `frame`.
    pub fn arm_page(&self, hold: &Hold<'_>, name: &str, page: VirtAddr, frame: PhysAddr) -> Result<()> {
        let arming = &mut *lock(&self.arming);
        let hooks =
            Vec::from_iter(arming.hooks_in_program(name).filter(|hook| hook.point.stop.page() == page).cloned());
        hooks.into_iter().try_for_each(|hook| self.place_in_frame(hold, arming, hook, frame))
    }

    /// Adds `hooks` to their program. It fails if one has to wait for a later fault to show where its page is.
    pub(super) fn extend_program(&self, hold: &Hold<'_>, arming: &mut Arming, hooks: Vec<Arc<Hook>>) -> Result<()> {
        arming.in_programs.extend(hooks.iter().cloned());
        let mut has_placed_all = true;
        for hook in hooks {
            let frame = |(location, other): &(Location, Arc<Hook>)| match location {
                Location::Memory(addr)
                    if other.probe.id == hook.probe.id && other.point.stop.page() == hook.point.stop.page() =>
                {
                    Some(addr.page())
                }
                _ => None,
            };
            let frames = FxHashSet::from_iter(arming.modules[hook.probe.module.index].located.iter().filter_map(frame));
            has_placed_all &= !frames.is_empty();
            frames.into_iter().try_for_each(|frame| self.place_in_frame(hold, arming, hook.clone(), frame))?;
        }
        if has_placed_all { Ok(()) } else { Err(Error::new("the code lies on a page that has no sites yet")) }
    }

    fn place_in_frame(&self, hold: &Hold<'_>, arming: &mut Arming, hook: Arc<Hook>, frame: PhysAddr) -> Result<()> {
        let index = hook.probe.module.index;
        let located = [(Location::Memory(frame + hook.point.stop.page_offset()), hook)];
        if arming.modules[index].module.is_enabled() && !located[0].1.spent.load(Relaxed) {
            self.place_hooks(hold, arming, &located)?;
        }
        arming.modules[index].located.extend(located);
        Ok(())
    }

    /// Drops the sites in `memory`, which no longer holds their code.
    pub fn vacate(&self, hold: &Hold<'_>, memory: Range<PhysAddr>) -> Result<()> {
        for state in &mut lock(&self.arming).modules {
            state.located.retain(|(location, _)| !matches!(location, Location::Memory(addr) if memory.contains(addr)));
        }
        self.sites.vacate(hold, &self.vm.ram, memory)
    }

    pub fn vacate_page(&self, hold: &Hold<'_>, frame: PhysAddr) -> Result<()> {
        self.vacate(hold, frame..frame + PAGE_SIZE)
    }
}

impl Arming {
    fn hooks_in_program(&self, name: &str) -> impl Iterator<Item = &Arc<Hook>> {
        self.in_programs.iter().filter(move |hook| hook.probe.user_program().is_some_and(|part| part.name == name))
    }
}
