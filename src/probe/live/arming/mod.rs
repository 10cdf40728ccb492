//! Adding modules, and putting their hooks in place or taking them away.

mod hooks;
mod parts;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Engine, Method};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::Mechanism;
use crate::error::Result;
use crate::probe::hook::{Hook, LiveModule, LiveProbe};
use crate::probe::plan::{DebugRegisters, ModulePlan, Role};
use crate::probe::sites::{Location, Tenant};
use crate::recording::StopCause;
use crate::sync::lock;
use crate::vm::Hold;
use crate::x86::graph::Extent;
use crate::x86::{Cpu, paging};

/// It changes only under a hold, and its lock is taken after that.
pub(super) struct Arming {
    modules: Vec<ModuleState>,
    /// The probes in kernel modules and programs, and the hooks of the latter, which may be located any number of times.
    in_parts: Vec<Arc<LiveProbe>>,
    in_programs: Vec<Arc<Hook>>,
    /// Patched along with the first trap probe.
    idt_loads: Vec<(Location, Tenant)>,
}

struct ModuleState {
    module: Arc<LiveModule>,
    /// Hooks whose location is known. They are in the site table while the module is enabled and they are not spent.
    located: Vec<(Location, Arc<Hook>)>,
    /// Hooks that wait for their probe's `arm_at`.
    waiting: Vec<Arc<Hook>>,
}

impl Arming {
    pub fn new(method: &Method) -> Self {
        let idt_loads = method.idt_loads.iter().map(|addr| (Location::Memory(*addr), Tenant::IdtLoad)).collect();

        Self { modules: Vec::new(), in_parts: Vec::new(), in_programs: Vec::new(), idt_loads }
    }
}

impl ModuleState {
    fn unspent(&self) -> Vec<(Location, Arc<Hook>)> {
        self.located.iter().filter(|(_, hook)| !hook.spent.load(Relaxed)).cloned().collect()
    }
}

fn tenants(hooks: &[(Location, Arc<Hook>)]) -> impl Iterator<Item = (Location, Tenant)> {
    hooks.iter().flat_map(|(location, hook)| {
        let spanned = hook.point.jump.iter().flat_map(|jump| jump.span.addrs());
        let anchors = spanned.filter_map(move |addr| match location {
            Location::Memory(site) => Some(Location::Memory(*site + (addr - hook.point.stop))),
            Location::DebugRegister(_) => None,
        });
        anchors
            .map(|location| (location, Tenant::Anchor(hook.clone())))
            .chain([(*location, Tenant::Hook(hook.clone()))])
    })
}

impl Engine {
    pub fn module(&self, name: &str) -> Option<Arc<LiveModule>> {
        lock(&self.arming).modules.iter().map(|state| &state.module).find(|module| module.name == name).cloned()
    }

    pub fn modules(&self) -> Vec<Arc<LiveModule>> {
        lock(&self.arming).modules.iter().map(|state| state.module.clone()).collect()
    }

    /// Every hook of every module.
    pub(super) fn hooks(&self) -> Vec<Arc<Hook>> {
        let arming = lock(&self.arming);
        arming
            .modules
            .iter()
            .flat_map(|state| state.located.iter().map(|(_, hook)| hook).chain(&state.waiting))
            .cloned()
            .collect()
    }

    /// Adds a module, disabled.
    pub fn add_module(&self, plan: ModulePlan) -> Arc<LiveModule> {
        let mut arming = lock(&self.arming);
        let module = Arc::new(LiveModule {
            id: self.recorder.add_module(&plan.spec.name, plan.spec.max_records),
            name: plan.spec.name,
            index: arming.modules.len(),
            vcpus: plan.vcpus,
            max_hits: plan.spec.max_hits,
            allowance: 0.into(),
            is_enabled: false.into(),
        });
        let mut state = ModuleState { module: module.clone(), located: Vec::new(), waiting: Vec::new() };
        for probe in plan.probes {
            let (probe, triggers, hooks) = self.add_probe(&module, probe);
            if probe.part.is_some() {
                arming.in_parts.push(probe);
                arming.in_programs.extend(hooks);
                continue;
            }
            let (now, later) = if triggers.is_empty() { (hooks, Vec::new()) } else { (triggers, hooks) };
            state.located.extend(now.into_iter().filter_map(|hook| Some((self.locate(&hook, None)?, hook))));
            state.waiting.extend(later);
        }
        arming.modules.push(state);
        module
    }

    /// Through the page tables of `cpu` if there is one, else through the image.
    fn locate(&self, hook: &Hook, cpu: Option<&Cpu>) -> Option<Location> {
        let addr = hook.point.stop;
        if hook.probe.spec.mechanism == Mechanism::Hardware && !matches!(hook.point.role, Role::Trigger) {
            return Some(Location::DebugRegister(addr));
        }
        let is_ram = |phys: &PhysAddr| self.vm.ram.contains(*phys) && !self.vm.layout.area().contains(phys);
        let phys = match cpu {
            Some(cpu) => paging::translate(cpu, &self.view(), addr).filter(is_ram).or(self.program.physical(addr)),
            None => self.program.physical(addr).or(Some(PhysAddr(addr.0))),
        };
        phys.filter(|phys| is_ram(phys) && !self.os.has_freed(*phys)).map(Location::Memory)
    }

    /// The debug registers as they stand.
    pub fn debug_registers(&self) -> DebugRegisters {
        DebugRegisters::new(self.sites.breakpoints(), self.has_hardware_breakpoints)
    }

    /// Puts all of `hooks` in the site table, or none.
    fn place_hooks(&self, hold: &Hold<'_>, arming: &mut Arming, hooks: &[(Location, Arc<Hook>)]) -> Result<()> {
        let register = |(location, _): &(Location, _)| {
            if let Location::DebugRegister(addr) = location { Some(*addr) } else { None }
        };
        let wanted = Vec::from_iter(hooks.iter().filter_map(register));
        self.debug_registers().claim(wanted.iter().copied())?;
        let idt_loads = if wanted.len() < hooks.len() { std::mem::take(&mut arming.idt_loads) } else { Vec::new() };
        if let Err(error) = self.sites.add(hold, &self.vm.ram, tenants(hooks).chain(idt_loads)) {
            return self.sites.remove(hold, &self.vm.ram, tenants(hooks)).and(Err(error));
        }
        hooks.iter().for_each(|(_, hook)| hook.is_early.store(!self.jumps.has_started(), Relaxed));
        hooks
            .iter()
            .filter(|(location, hook)| !hook.awaits_its_code || matches!(location, Location::DebugRegister(_)))
            .for_each(|(_, hook)| hook.mark_armed());
        Ok(())
    }

    /// Whether `addr` is memory that may hold the guest's code.
    pub fn can_patch(&self, addr: PhysAddr) -> bool {
        self.vm.ram.contains(addr) && !self.vm.layout.area().contains(&addr) && !self.os.has_freed(addr)
    }

    /// Adds sites that belong to no probe.
    pub fn add_stops(&self, hold: &Hold<'_>, stops: impl IntoIterator<Item = (Location, Tenant)>) -> Result<()> {
        let idt_loads = std::mem::take(&mut lock(&self.arming).idt_loads);
        self.sites.add(hold, &self.vm.ram, stops.into_iter().chain(idt_loads))
    }

    pub fn enable(&self, module: &LiveModule) -> Result<()> {
        let hold = self.vm.crew.hold();
        let arming = &mut *lock(&self.arming);
        let state = &arming.modules[module.index];
        if !module.is_enabled() {
            let hooks = state.unspent();
            self.place_hooks(&hold, arming, &hooks)?;
            module.allowance.store(module.max_hits.unwrap_or(0), Relaxed);
            module.is_enabled.store(true, Relaxed);
        }
        Ok(())
    }

    /// Disables `module` if, with every vCPU held, it still `should` be.
    pub fn disable(&self, module: &LiveModule, should: impl FnOnce() -> bool) -> Result<()> {
        let hold = self.vm.crew.hold();
        let state = &lock(&self.arming).modules[module.index];
        if !should() || !module.is_enabled.swap(false, Relaxed) {
            return Ok(());
        }
        if !module.is_exhausted() {
            self.recorder.module_stopped(module.id, StopCause::Disabled);
        }
        self.calls.abandon(&self.recorder, |call| call.entry.probe.module.index == module.index);
        self.sites.remove(&hold, &self.vm.ram, tenants(&state.located))
    }

    /// Adds `hooks`, located through the page tables of `cpu`, to a module that is already there.
    fn extend(
        &self,
        hold: &Hold<'_>,
        arming: &mut Arming,
        module: &LiveModule,
        hooks: Vec<Arc<Hook>>,
        cpu: &Cpu,
    ) -> Result<()> {
        if hooks.iter().any(|hook| hook.probe.user_program().is_some()) {
            return self.extend_program(hold, arming, hooks);
        }
        let located = Vec::from_iter(hooks.into_iter().filter_map(|hook| Some((self.locate(&hook, Some(cpu))?, hook))));
        if module.is_enabled() {
            self.place_hooks(hold, arming, &located)?;
        }
        arming.modules[module.index].located.extend(located);
        Ok(())
    }

    /// Arms the probes whose `arm_at` is among `hooks`. False if there is none.
    pub fn pull_triggers(&self, hooks: &[Arc<Hook>], cpu: &Cpu) -> Result<bool> {
        let is_trigger = |hook: &Hook| matches!(hook.point.role, Role::Trigger);
        let mut pulled = false;
        for trigger in hooks.iter().filter(|hook| is_trigger(hook)) {
            pulled = true;
            let hold = self.vm.crew.hold();
            let (arming, probe) = (&mut *lock(&self.arming), &trigger.probe);
            let state = &mut arming.modules[probe.module.index];
            let is_ours = |hook: &Hook| hook.probe.id == probe.id;
            let triggers = Vec::from_iter(state.located.extract_if(.., |(_, hook)| is_ours(hook) && is_trigger(hook)));
            let waiting = Vec::from_iter(state.waiting.extract_if(.., |hook| is_ours(hook)));
            self.sites.remove(&hold, &self.vm.ram, tenants(&triggers))?;
            self.extend(&hold, arming, &probe.module, waiting, cpu)?;
        }
        Ok(pulled)
    }

    /// Takes away `once` hooks that have fired at the instruction at `phys`.
    pub(super) fn retire(&self, hooks: impl Iterator<Item = (PhysAddr, Arc<Hook>)>) -> Result<()> {
        let both = |(phys, hook): (PhysAddr, Arc<Hook>)| {
            [Location::Memory(phys), Location::DebugRegister(hook.point.stop)]
                .map(|location| (location, Tenant::Hook(hook.clone())))
        };
        self.sites.remove(&self.vm.crew.hold(), &self.vm.ram, hooks.flat_map(both))
    }

    /// Follows `jump`, whose targets the flow graph did not know, to where `cpu` now stands.
    pub(super) fn discover(&self, jump: &Hook, from: &Extent, target: VirtAddr, cpu: &Cpu) -> Result<()> {
        let probe = &jump.probe;
        let program = lock(&probe.planner).program.clone();
        if lock(&probe.planner).has_seen(jump.point.addr, target) || program.code(target).is_empty() {
            return Ok(());
        }
        let hold = self.vm.crew.hold();
        let mut planner = lock(&probe.planner);
        let points = planner.discover(&program, from, jump.point.addr, target)?;
        self.record_graphs(&mut planner.graphs, &program);
        let hooks = points.into_iter().map(|point| self.hook(probe, &program, point)).collect();
        if self.extend(&hold, &mut lock(&self.arming), &probe.module, hooks, cpu).is_err() {
            self.warn_once(
                "the exits of a tail-called function could not be probed, so returns are missing",
                jump.point.addr,
            );
        }
        Ok(())
    }
}
