//! Putting hooks in place and taking them away, as modules are switched and as code comes and goes.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashSet;

use super::hooks::HookMaker;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::Mechanism;
use crate::error::{Result, bail};
use crate::probe::hook::{Hook, LiveModule, LiveProbe};
use crate::probe::patch::{Location, Patches, StopReason, View};
use crate::probe::places::Places;
use crate::probe::plan::{DebugRegisters, LoadedObject, ModulePlan};
use crate::recording::{Recorder, StopCause};
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::Hold;
use crate::x86::graph::Extent;
use crate::x86::{Cpu, paging};

type Located = (Location, Arc<Hook>);

pub(crate) struct Arming {
    pub(super) patches: Arc<Patches>,
    pub(super) recorder: Arc<Recorder>,
    places: Arc<Places>,
    pub(super) maker: HookMaker,
    has_hardware_breakpoints: bool,
    /// Set before the vCPUs' threads start.
    has_started: AtomicBool,
    /// Its lock is never kept while waiting for a hold.
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) modules: Vec<ModuleState>,
    /// The probes in kernel modules and programs, and the hooks of the latter, which may be located any number of times.
    pub(super) in_objects: Vec<Arc<LiveProbe>>,
    pub(super) in_programs: Vec<Arc<Hook>>,
}

pub(super) struct ModuleState {
    module: Arc<LiveModule>,
    /// Hooks whose location is known. They are in the site table while the module is enabled and they are not spent.
    pub(super) located: Vec<Located>,
    /// Hooks that wait for their probe's `arm_at`.
    pub(super) waiting: Vec<Arc<Hook>>,
}

impl State {
    fn hooks_in_program(&self, name: &str) -> impl Iterator<Item = &Arc<Hook>> {
        self.in_programs.iter().filter(move |hook| hook.probe.user_program().is_some_and(|it| it.name == name))
    }
}

/// A hook that can be a jump starts with a trap on each instruction of its span.
pub(super) fn stops(hooks: &[Located]) -> impl Iterator<Item = (Location, StopReason)> {
    hooks.iter().flat_map(|(location, hook)| {
        let span = hook.point.jump.iter().flat_map(|jump| jump.span.addrs());
        let span = span.filter_map(|addr| Some(Location::Memory(location.in_memory()? + (addr - hook.point.stop))));
        let own = (*location, StopReason::Hook(hook.clone()));
        span.map(|location| (location, StopReason::InSpan(hook.clone()))).chain([own])
    })
}

/// The location of a hook that needs no patch.
pub(super) fn outside_memory(hook: &Hook) -> Option<Location> {
    let is_hardware = hook.probe.spec.mechanism == Mechanism::Hardware && !hook.is_trigger();
    let in_register = is_hardware.then_some(Location::DebugRegister(hook.point.stop));
    if hook.point.role.has_site() { in_register } else { Some(Location::Anywhere) }
}

/// Modules.
impl Arming {
    pub fn new(
        patches: Arc<Patches>,
        recorder: Arc<Recorder>,
        places: Arc<Places>,
        has_hardware_breakpoints: bool,
    ) -> Self {
        let maker = HookMaker { recorder: recorder.clone(), places: places.clone() };
        let (has_started, state) = Default::default();
        Self { patches, recorder, places, maker, has_hardware_breakpoints, has_started, state }
    }

    /// The guest is about to run for the first time.
    pub fn start(&self) {
        self.has_started.store(true, Relaxed);
    }

    pub fn modules(&self) -> Vec<Arc<LiveModule>> {
        lock(&self.state)
            .modules
            .iter()
            .map(|state| state.module.clone())
            .filter(|it| !it.is_removed.load(Relaxed))
            .collect()
    }

    /// Every hook of every module.
    pub fn hooks(&self) -> Vec<Arc<Hook>> {
        let modules = &lock(&self.state).modules;
        modules.iter().flat_map(|it| it.located.iter().map(|(_, hook)| hook).chain(&it.waiting)).cloned().collect()
    }

    /// The hardware breakpoints that are taken, and whether the host has any.
    pub fn debug_registers(&self) -> DebugRegisters {
        DebugRegisters::new(self.patches.breakpoints(), self.has_hardware_breakpoints)
    }

    /// Adds a module, disabled.
    pub fn add_module(&self, plan: ModulePlan) -> Arc<LiveModule> {
        let mut state = lock(&self.state);
        let module = Arc::new(LiveModule {
            id: self.recorder.add_module(&plan.spec.name, plan.spec.max_records),
            name: plan.spec.name,
            index: state.modules.len(),
            vcpus: plan.vcpus,
            max_hits: plan.spec.max_hits,
            records_left: 0.into(),
            is_enabled: false.into(),
            is_removed: false.into(),
        });
        let (mut located, mut waiting) = (Vec::new(), Vec::new());
        for probe in plan.probes {
            let (probe, triggers, hooks) = self.maker.probe(&module, probe);
            if probe.object.is_some() {
                state.in_objects.push(probe);
                state.in_programs.extend(hooks);
            } else if triggers.is_empty() {
                located.extend(self.locate(hooks, None));
            } else {
                located.extend(self.locate(triggers, None));
                waiting.extend(hooks);
            }
        }
        state.modules.push(ModuleState { module: module.clone(), located, waiting });
        module
    }

    /// Arms all sites of `module`, or none.
    pub fn enable(&self, hold: &Hold<'_>, module: &LiveModule) -> Result<()> {
        if module.is_removed.load(Relaxed) {
            bail!("the module `{}` has been removed; add it again", module.name);
        } else if !module.is_enabled() {
            self.place(hold, &lock(&self.state).modules[module.index].located)?;
            module.records_left.store(module.max_hits.unwrap_or(0), Relaxed);
            module.is_enabled.store(true, Relaxed);
        }
        Ok(())
    }

    pub fn disable(&self, hold: &Hold<'_>, module: &LiveModule) -> Result<()> {
        if !module.is_enabled.swap(false, Relaxed) {
            return Ok(());
        } else if !module.is_exhausted() {
            self.recorder.module_stopped(module.id, StopCause::Disabled);
        }
        self.patches.remove(hold, stops(&lock(&self.state).modules[module.index].located))
    }

    /// Arms the probe whose `arm_at` is `trigger`, through the page tables of `cpu`. Returns the hooks that have waited.
    pub fn pull_trigger(&self, hold: &Hold<'_>, trigger: &Hook, cpu: &Cpu) -> Result<Vec<Arc<Hook>>> {
        let (mut state, probe) = (lock(&self.state), &trigger.probe);
        let ModuleState { located, waiting, .. } = &mut state.modules[probe.module.index];
        let triggers =
            Vec::from_iter(located.extract_if(.., |(_, hook)| hook.probe.id == probe.id && hook.is_trigger()));
        let waiting = Vec::from_iter(waiting.extract_if(.., |hook| hook.probe.id == probe.id));
        self.patches.remove(hold, stops(&triggers))?;
        self.extend(hold, &mut state, &probe.module, self.locate(waiting.clone(), Some(cpu))).map(|()| waiting)
    }

    /// Takes away a `once` hook that has fired at the instruction at `phys`.
    pub fn retire(&self, hold: &Hold<'_>, hook: &Arc<Hook>, phys: PhysAddr) -> Result<()> {
        let locations = [Location::Memory(phys), Location::DebugRegister(hook.point.stop), Location::Anywhere];
        self.patches.remove(hold, locations.map(|location| (location, StopReason::Hook(hook.clone()))))
    }

    /// Extends a probe to `target`, where `cpu` stands after an indirect `jump` in the function `from`.
    ///
    /// False if the hooks for that could not be armed.
    pub fn follow_jump(
        &self,
        hold: &Hold<'_>,
        jump: &Hook,
        from: &Extent,
        target: VirtAddr,
        cpu: &Cpu,
    ) -> Result<bool> {
        let probe = &jump.probe;
        let points = lock(&probe.planner).discover(from, jump.point.addr, target)?;
        let (hooks, state) = (self.maker.hooks(probe, points), &mut *lock(&self.state));
        Ok(match probe.user_program() {
            Some(_) => self.extend_program(hold, state, hooks).is_ok(),
            None => {
                // Later copies of a program get them too.
                if probe.is_in_guest_loaded() && probe.spec.arm_at.is_none() {
                    state.in_programs.extend(hooks.iter().cloned());
                }
                self.extend(hold, state, &probe.module, self.locate(hooks, Some(cpu))).is_ok()
            }
        })
    }

    /// Tells the recording that `hooks` can fire.
    pub fn mark_armed<'a>(&self, hooks: impl IntoIterator<Item = &'a Arc<Hook>>) {
        hooks.into_iter().flat_map(|hook| hook.sites()).for_each(|site| self.recorder.site_armed(site));
    }

    /// Through the page tables of `cpu` if there is one, else through the image. Hooks outside RAM are left out.
    fn locate(&self, hooks: Vec<Arc<Hook>>, cpu: Option<&Cpu>) -> Vec<Located> {
        let location = |hook: &Hook| {
            let addr = hook.point.stop;
            if let Some(location) = outside_memory(hook) {
                return Some(location);
            }
            let program = match hook.probe.is_in_guest_loaded() {
                true => &lock(&hook.probe.planner).program.clone(),
                false => &self.places.program,
            };
            let (in_image, is_ram) = (program.physical(addr), |it: &_| self.patches.is_guest_ram(*it));
            let phys = match cpu {
                Some(cpu) => paging::translate(cpu, &View(&self.patches), addr).filter(is_ram).or(in_image),
                None => in_image.or(Some(PhysAddr(addr.0))),
            };
            phys.filter(|phys| self.patches.can_patch(*phys)).map(Location::Memory)
        };
        hooks.into_iter().filter_map(|hook| Some((location(&hook)?, hook))).collect()
    }

    /// Adds `hooks` to a module that is already there.
    pub(super) fn extend(
        &self,
        hold: &Hold<'_>,
        state: &mut State,
        module: &LiveModule,
        hooks: Vec<Located>,
    ) -> Result<()> {
        if module.is_enabled() {
            self.place(hold, &hooks)?;
        }
        state.modules[module.index].located.extend(hooks);
        Ok(())
    }

    /// The same in code that has yet to run, and so cannot have been interrupted.
    pub(super) fn extend_unrun(
        &self,
        hold: &Hold<'_>,
        state: &mut State,
        module: &LiveModule,
        hooks: Vec<Located>,
    ) -> Result<()> {
        self.extend(hold, state, module, hooks.clone())?;
        hooks.iter().for_each(|(_, hook)| hook.is_armed_from_start.store(true, Relaxed));
        Ok(())
    }

    /// Puts all of `hooks` that are not spent in the site table, or none.
    fn place(&self, hold: &Hold<'_>, hooks: &[Located]) -> Result<()> {
        let hooks = Vec::from_iter(hooks.iter().filter(|(_, hook)| !hook.is_spent.load(Relaxed)).cloned());
        self.debug_registers().claim(hooks.iter().filter_map(|(location, _)| location.in_debug_register()))?;
        if let Err(error) = self.patches.add(hold, stops(&hooks)) {
            return self.patches.remove(hold, stops(&hooks)).and(Err(error));
        }
        hooks.iter().for_each(|(_, hook)| hook.is_armed_from_start.store(!self.has_started.load(Relaxed), Relaxed));
        // A watchpoint has yet to find its memory.
        let can_fire = |(location, hook): &&Located| {
            hook.watch().is_none() && (!hook.awaits_its_code || location.in_memory().is_none())
        };
        self.mark_armed(hooks.iter().filter(can_fire).map(|(_, hook)| hook));
        Ok(())
    }
}

/// Kernel modules and programs.
impl Arming {
    fn probes_in(&self, name: &str, is_module: bool) -> Vec<Arc<LiveProbe>> {
        let is_chosen = |object: &Arc<LoadedObject>| {
            object.name == name && !object.is_guest_loaded() && object.kernel_module().is_some() == is_module
        };
        lock(&self.state).in_objects.iter().filter(|it| it.object.as_ref().is_some_and(is_chosen)).cloned().collect()
    }

    /// The kernel module or program of this name, if it has probes.
    pub fn object(&self, name: &str, is_module: bool) -> Option<Arc<LoadedObject>> {
        self.probes_in(name, is_module).first()?.object.clone()
    }

    /// Arms the probes in the kernel module `name`, which now lies where `placed` says, and notes those that cannot be.
    pub fn arm_kernel_module(&self, hold: &Hold<'_>, name: &str, placed: Arc<Program>, cpu: &Cpu) {
        self.places.set_module(name, Some(placed.clone()));
        for probe in self.probes_in(name, true) {
            let points = lock(&probe.planner).start_over(placed.clone());
            let hooks = points.map(|points| self.locate(self.maker.hooks(&probe, points), Some(cpu)));
            let armed = hooks.and_then(|hooks| self.extend_unrun(hold, &mut lock(&self.state), &probe.module, hooks));
            if let Err(error) = armed {
                let note = format!("the probe `{}` was not armed when `{name}` was loaded: {error}", probe.name);
                self.recorder.note(note);
            }
        }
    }

    /// Takes away the hooks of the probes in the kernel module `name`, those in the functions that it tail-calls too.
    pub fn disarm_kernel_module(&self, hold: &Hold<'_>, name: &str) -> Result<()> {
        self.places.set_module(name, None);
        self.probes_in(name, true).iter().try_for_each(|probe| {
            let located = &mut lock(&self.state).modules[probe.module.index].located;
            let gone = Vec::from_iter(located.extract_if(.., |(_, hook)| hook.probe.id == probe.id));
            self.patches.remove(hold, stops(&gone))
        })
    }

    /// The pages of the program `name` that have hooks, at the addresses that it was linked for.
    pub fn probed_pages(&self, name: &str) -> FxHashSet<VirtAddr> {
        lock(&self.state).hooks_in_program(name).map(|hook| hook.point.stop.page()).collect()
    }

    /// Arms the hooks on `page` of the program `name`, whose code lies in `frame`.
    pub fn arm_page(&self, hold: &Hold<'_>, name: &str, page: VirtAddr, frame: PhysAddr) -> Result<()> {
        let state = &mut *lock(&self.state);
        let hooks = Vec::from_iter(state.hooks_in_program(name).filter(|it| it.point.stop.page() == page).cloned());
        hooks.iter().try_for_each(|hook| self.extend_in_frame(hold, state, hook, frame))
    }

    /// Drops the sites in `memory`, which no longer holds their code.
    pub fn forget(&self, hold: &Hold<'_>, memory: Range<PhysAddr>) -> Result<()> {
        for state in &mut lock(&self.state).modules {
            state.located.retain(|(location, _)| !location.in_memory().is_some_and(|addr| memory.contains(&addr)));
        }
        self.patches.remove_within(hold, memory)
    }

    /// Adds `hooks` to their program. It fails if one has to wait for a later fault to show where its page is.
    fn extend_program(&self, hold: &Hold<'_>, state: &mut State, hooks: Vec<Arc<Hook>>) -> Result<()> {
        state.in_programs.extend(hooks.iter().cloned());
        let mut has_placed_all = true;
        for hook in &hooks {
            let shares_page =
                |other: &Hook| other.probe.id == hook.probe.id && other.point.stop.page() == hook.point.stop.page();
            let neighbours = state.modules[hook.probe.module.index].located.iter().filter(|(_, it)| shares_page(it));
            let frames =
                FxHashSet::from_iter(neighbours.filter_map(|(location, _)| Some(location.in_memory()?.page())));
            has_placed_all &= !frames.is_empty();
            frames.into_iter().try_for_each(|frame| self.extend_in_frame(hold, state, hook, frame))?;
        }
        if has_placed_all { Ok(()) } else { bail!("the code lies on a page that has no sites yet") }
    }

    fn extend_in_frame(&self, hold: &Hold<'_>, state: &mut State, hook: &Arc<Hook>, frame: PhysAddr) -> Result<()> {
        let location = Location::Memory(frame + hook.point.stop.page_offset());
        self.extend(hold, state, &hook.probe.module, vec![(location, hook.clone())])
    }
}
