//! Following a Linux kernel, by stopping at a few of its own functions.

mod guard;
mod modules;
mod oops;
mod patchers;
mod programs;
mod stopped;
mod tasks;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use rustc_hash::FxHashMap;

use self::guard::Guards;
use self::modules::{Modules, Stage};
use self::patchers::Patcher;
use self::programs::{Programs, Use};
use self::stopped::Stopped;
use self::tasks::Tasks;
use super::{Os, Running};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Error, Result};
use crate::probe::live::Engine;
use crate::probe::sites::{Location, Tenant};
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::{Crash, Ending, Vcpu};
use crate::x86::Cpu;

/// Why a function of the kernel is watched.
#[derive(Clone, Copy)]
enum Stop {
    Switch,
    /// Hits that jump probes have logged are read here, while the task still has its old name.
    Rename,
    Death,
    Patch(Patcher),
    Module(Stage),
    FreeInit,
    Debug,
    /// The kernel prints code, patches and all.
    ShowCode,
    Panic,
    Restart,
}

const STOPS: &[(&str, Stop)] = &[
    ("__switch_to", Stop::Switch),
    ("__set_task_comm", Stop::Rename),
    ("do_task_dead", Stop::Death),
    ("free_initmem", Stop::FreeInit),
    ("arch_install_hw_breakpoint", Stop::Debug),
    ("show_opcodes", Stop::ShowCode),
    ("panic", Stop::Panic),
    ("vpanic", Stop::Panic),
    ("emergency_restart", Stop::Restart),
];

/// The tenant of the stops that last the whole run.
const WATCHER: Tenant = Tenant::Os(0);

pub(super) struct Linux {
    stops: FxHashMap<VirtAddr, Stop>,
    tasks: Option<Tasks>,
    guards: Guards,
    modules: Modules,
    /// Set with the first probe in user space, and the stops for it.
    programs: OnceLock<(Programs, FxHashMap<VirtAddr, Use>)>,
    /// A vCPU that runs into a user page sees this, since the page is armed under a hold.
    has_user_sites: AtomicBool,
    freed: OnceLock<Range<PhysAddr>>,
    /// Set by a vCPU before it loads its own debug registers, so nothing else is ordered by it.
    may_debug: AtomicBool,
    /// Set while only one vCPU runs.
    has_switched: AtomicBool,
    panic: Mutex<Option<Crash>>,
}

fn watch<'a>(engine: &Engine, stops: impl Iterator<Item = &'a VirtAddr>) -> Result<()> {
    let stops = stops.filter_map(|addr| engine.program.physical(*addr));
    engine.sites.add(&engine.vm.crew.hold(), &engine.vm.ram, stops.map(|addr| (Location::Memory(addr), WATCHER)))
}

impl Linux {
    pub fn new(kernel: &Program, vcpus: u32) -> Self {
        let patchers = patchers::ALL.iter().map(|(name, patcher)| (*name, Stop::Patch(*patcher)));
        let modules = modules::STOPS.iter().map(|(name, stage)| (*name, Stop::Module(*stage)));
        let stops = STOPS.iter().copied().chain(patchers).chain(modules);
        let located = |(name, stop)| Some((kernel.stop_for(kernel.address(name)?), stop));
        Self {
            stops: stops.filter_map(located).collect(),
            tasks: Tasks::new(kernel, vcpus),
            guards: Guards::default(),
            modules: Modules::default(),
            programs: OnceLock::new(),
            has_user_sites: false.into(),
            freed: OnceLock::new(),
            may_debug: false.into(),
            has_switched: false.into(),
            panic: Mutex::default(),
        }
    }

    fn free_init_text(&self, engine: &Engine) -> Result<()> {
        let kernel = &engine.program;
        let physical = |name| kernel.physical(kernel.address(name)?);
        let Some((start, end)) = physical("_sinittext").zip(physical("_einittext")) else { return Ok(()) };
        engine.vacate(&engine.vm.crew.hold(), self.freed.get_or_init(|| start..end).clone())
    }
}

impl Os for Linux {
    fn attach(&self, engine: &Engine) -> Result<()> {
        if self.stops.is_empty() {
            engine.recorder.note("this kernel has no symbols, so probes may disturb its patching of itself".into());
        } else if let Some(name) = patchers::ESSENTIAL.iter().find(|name| engine.program.address(name).is_none()) {
            engine.recorder.note(format!("this kernel has no `{name}`, so probes may disturb its patching of itself"));
        }
        if self.tasks.is_none() && !self.stops.is_empty() {
            engine.recorder.note("this kernel has no BTF or DWARF types, so records have no pid, tid or comm".into());
        }
        engine.program.unused_tables().for_each(|note| engine.recorder.note(format!("this kernel's {note}")));
        watch(engine, self.stops.keys())
    }

    fn watch_user_space(&self, engine: &Engine) -> Result<()> {
        let kernel = &engine.program;
        if self.programs.get().is_some() {
            return Ok(());
        }
        let programs = Programs::new(kernel).map_err(|missing| {
            Error::new(format!(
                "probes in user space need Linux 5.17 or later, with BTF and CONFIG_KALLSYMS_ALL; this kernel lacks `{missing}`"
            ))
        })?;
        let located = |(name, what): &(&str, Use)| Some((kernel.stop_for(kernel.address(name)?), *what));
        watch(
            engine,
            self.programs.get_or_init(|| (programs, programs::STOPS.iter().filter_map(located).collect())).1.keys(),
        )
    }

    fn reached(&self, engine: &Engine, vcpu: &mut Vcpu<'_>) -> Result<Option<Running>> {
        let cpu = vcpu.cpu.clone();
        let at = Stopped { engine, cpu: &cpu };
        let mappings = self.guards.reached(at, vcpu)?;
        if let Some((programs, stops)) = self.programs.get() {
            for mapping in mappings {
                self.has_user_sites.store(true, Relaxed);
                programs.arm(&mapping, at)?;
            }
            stops.get(&cpu.pc()).map_or(Ok(()), |what| programs.reached(*what, &self.guards, at, vcpu))?;
        }
        match self.stops.get(&cpu.pc()) {
            Some(Stop::Switch) => {
                self.has_switched.store(true, Relaxed);
                return Ok(self.tasks.as_ref().and_then(|tasks| tasks.switch(at, vcpu.index)));
            }
            Some(Stop::Death) => self
                .tasks
                .iter()
                .filter_map(|tasks| tasks.current(at, vcpu.index))
                .for_each(|it| engine.end_task(it.identity)),
            Some(Stop::Patch(patcher)) => self.guard_patcher(*patcher, at, vcpu)?,
            Some(Stop::Module(stage)) => self.modules.reached(*stage, at)?,
            Some(Stop::FreeInit) => self.free_init_text(engine)?,
            // A breakpoint on an instruction would miss its copy.
            Some(Stop::Debug) if !self.may_debug.swap(true, Relaxed) => {
                engine.sites.remove_detours(&engine.vm.crew.hold(), &engine.vm.ram)
            }
            Some(Stop::ShowCode) => oops::note_patches(at),
            Some(Stop::Panic) => {
                let advice = Some("The kernel's own report is at the end of its console output.");
                let crash = Crash { cause: "kernel panic".into(), advice, vcpu: vcpu.index, cpu: Some(cpu.clone()) };
                lock(&self.panic).get_or_insert(crash);
            }
            Some(Stop::Restart) => {
                lock(&self.panic).take().into_iter().for_each(|crash| engine.vm.crew.end(Ending::Crash(crash.into())))
            }
            Some(Stop::Rename | Stop::Debug) | None => {}
        }
        Ok(None)
    }

    fn running(&self, engine: &Engine, vcpu: u32, cpu: &Cpu) -> Running {
        let known = self.tasks.as_ref().and_then(|tasks| tasks.current(Stopped { engine, cpu }, vcpu));
        known.unwrap_or_else(|| Running { space: cpu.page_table_root().page(), ..Running::default() })
    }

    fn has_freed(&self, addr: PhysAddr) -> bool {
        self.freed.get().is_some_and(|freed| freed.contains(&addr))
    }

    fn may_debug(&self) -> Option<bool> {
        Some(self.may_debug.load(Relaxed))
    }

    fn probes_user_mode(&self) -> bool {
        self.has_user_sites.load(Relaxed)
    }
}
