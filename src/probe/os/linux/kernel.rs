//! The kernel's functions at which guestflow stops, and what it does at each.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use super::guards::Guards;
use super::modules::{self, Modules, Stage};
use super::oops;
use super::patchers::{self, Patcher};
use super::programs::{self, Programs, Use};
use super::stopped::Stopped;
use super::tasks::TaskReader;
use crate::addr::VirtAddr;
use crate::error::{Error, Result};
use crate::probe::arm::Arming;
use crate::probe::hit::{Running, Tasks};
use crate::probe::notify::{Images, Warnings};
use crate::probe::os::{Os, TaskChange};
use crate::probe::patch::{Location, Patches, StopReason, View};
use crate::probe::places::Places;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::{Crash, Pause, Signal, Vcpu};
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

/// What following a kernel takes.
#[derive(Clone)]
pub(crate) struct Parts {
    pub vcpus: u32,
    pub pause: Arc<Pause>,
    pub patches: Arc<Patches>,
    pub arming: Arc<Arming>,
    pub places: Arc<Places>,
    pub images: Images,
    pub warnings: Arc<Warnings>,
}

pub(crate) struct Linux {
    kernel: Arc<Program>,
    pause: Arc<Pause>,
    patches: Arc<Patches>,
    arming: Arc<Arming>,
    places: Arc<Places>,
    images: Images,
    stops: FxHashMap<VirtAddr, Stop>,
    tasks: Option<TaskReader>,
    guards: Guards,
    modules: Modules,
    /// Set with the first probe in user space, and the stops for it.
    programs: OnceLock<(Programs, FxHashMap<VirtAddr, Use>)>,
    /// A vCPU that runs into a user page sees this, since the page is armed under a hold.
    has_user_sites: AtomicBool,
    /// Set by a vCPU before it loads its own debug registers, so nothing else is ordered by it.
    may_debug: AtomicBool,
    /// Set while only one vCPU runs.
    has_switched: AtomicBool,
    panic: Mutex<Option<Crash>>,
}

impl Linux {
    /// Places its stops, before the `kernel` starts.
    pub fn attach(kernel: Arc<Program>, parts: Parts) -> Result<Self> {
        let Parts { vcpus, pause, patches, arming, places, images, warnings } = parts;
        let patchers = patchers::ALL.iter().map(|(name, patcher)| (*name, Stop::Patch(*patcher)));
        let modules = modules::STOPS.iter().map(|(name, stage)| (*name, Stop::Module(*stage)));
        let located = |(name, stop)| Some((kernel.stop_for(kernel.address(name)?), stop));
        let (programs, has_user_sites, may_debug, has_switched, panic) = Default::default();
        let linux = Self {
            stops: STOPS.iter().copied().chain(patchers).chain(modules).filter_map(located).collect(),
            tasks: TaskReader::new(&kernel, vcpus),
            guards: Guards::new(pause.clone(), patches.clone(), warnings),
            modules: Modules::new(kernel.clone(), pause.clone(), arming.clone(), images.clone()),
            kernel,
            pause,
            patches,
            arming,
            places,
            images,
            programs,
            has_user_sites,
            may_debug,
            has_switched,
            panic,
        };
        linux.note_what_is_missing();
        linux.stop_at(linux.stops.keys()).map(|()| linux)
    }

    fn note_what_is_missing(&self) {
        let kernel = &self.kernel;
        let note = |text: &str| self.images.recorder.note(format!("this kernel{text}"));
        if self.stops.is_empty() {
            note(" has no symbols, so probes may disturb its patching of itself");
        } else if let Some(name) = patchers::ESSENTIAL.iter().find(|name| kernel.address(name).is_none()) {
            note(&format!(" has no `{name}`, so probes may disturb its patching of itself"));
        }
        if self.tasks.is_none() && !self.stops.is_empty() {
            note(" has no BTF or DWARF types, so records have no pid, tid or comm");
        }
        kernel.unused_tables().for_each(|table| note(&format!("'s {table}")));
    }

    /// For the rest of the run.
    fn stop_at<'a>(&self, addrs: impl Iterator<Item = &'a VirtAddr>) -> Result<()> {
        let addrs = addrs.filter_map(|addr| self.kernel.physical(*addr));
        self.patches.add(&self.pause.hold(), addrs.map(|addr| (Location::Memory(addr), StopReason::Os(0))))
    }

    fn free_init_text(&self) -> Result<()> {
        let kernel = &self.kernel;
        let physical = |name| kernel.physical(kernel.address(name)?);
        let Some((start, end)) = physical("_sinittext").zip(physical("_einittext")) else { return Ok(()) };
        self.patches.mark_freed(start..end);
        self.arming.forget(&self.pause.hold(), start..end)
    }

    /// Ends the guards of functions that have returned, and follows what they and this one do with probed programs.
    fn follow_programs(&self, at: Stopped<'_>, vcpu: &mut Vcpu<'_>) -> Result<()> {
        let mappings = self.guards.reached(at, vcpu)?;
        let Some((programs, stops)) = self.programs.get() else { return Ok(()) };
        for mapping in mappings {
            self.has_user_sites.store(true, Relaxed);
            programs.arm(&mapping, at)?;
        }
        let guard = stops.get(&at.cpu.pc()).map_or(Ok(None), |what| programs.reached(*what, at))?;
        guard.map_or(Ok(()), |guard| self.guards.begin(guard, at, vcpu))
    }
}

impl Tasks for Linux {
    fn running(&self, vcpu: u32, cpu: &Cpu) -> Running {
        let at = Stopped { vcpu, cpu, memory: View(&self.patches) };
        let known = self.tasks.as_ref().and_then(|tasks| tasks.current(at));
        known.unwrap_or_else(|| Running::without_task(cpu))
    }

    fn per_cpu_offset(&self, vcpu: u32, cpu: &Cpu) -> Option<VirtAddr> {
        self.tasks.as_ref()?.per_cpu_offset(vcpu, cpu)
    }
}

impl Os for Linux {
    fn watch_user_space(&self) -> Result<()> {
        let kernel = &self.kernel;
        if self.programs.get().is_some() {
            return Ok(());
        }
        let programs = Programs::new(kernel, self.pause.clone(), self.arming.clone(), self.images.clone());
        let programs = programs.map_err(|missing| {
            Error::new(format!(
                "probes in user space need Linux 5.17 or later, with BTF and CONFIG_KALLSYMS_ALL; this kernel lacks `{missing}`"
            ))
        })?;
        let located = |(name, what): &(&str, Use)| Some((kernel.stop_for(kernel.address(name)?), *what));
        let (_, stops) = self.programs.get_or_init(|| (programs, programs::STOPS.iter().filter_map(located).collect()));
        self.stop_at(stops.keys())
    }

    fn reached(&self, vcpu: &mut Vcpu<'_>) -> Result<Option<TaskChange>> {
        let (cpu, tasks) = (vcpu.cpu.clone(), self.tasks.as_ref());
        let at = Stopped { vcpu: vcpu.index, cpu: &cpu, memory: View(&self.patches) };
        self.follow_programs(at, vcpu)?;
        match self.stops.get(&cpu.pc()) {
            Some(Stop::Switch) => {
                self.has_switched.store(true, Relaxed);
                return Ok(tasks.and_then(|tasks| tasks.switch(at)).map(TaskChange::Switch));
            }
            Some(Stop::Death) => {
                return Ok(tasks.and_then(|it| it.current(at)).map(|it| TaskChange::Exit(it.identity)));
            }
            Some(Stop::Patch(patcher)) => {
                let guard = patcher.guard(at, &self.kernel, &self.places, !self.has_switched.load(Relaxed));
                guard.map_or(Ok(()), |guard| self.guards.begin(guard, at, vcpu))?;
            }
            Some(Stop::Module(stage)) => self.modules.reached(*stage, at)?,
            Some(Stop::FreeInit) => self.free_init_text()?,
            // A breakpoint on an instruction would miss its copy.
            Some(Stop::Debug) if !self.may_debug.swap(true, Relaxed) => self.patches.remove_jumps(&self.pause.hold()),
            Some(Stop::ShowCode) if let Some(note) = oops::describe_patches(at, &self.kernel) => {
                self.images.recorder.note(note)
            }
            Some(Stop::Panic) => {
                let advice = Some("The kernel's own report is at the end of its console output.");
                let crash = Crash {
                    cause: "kernel panic".into(),
                    advice: advice.map(String::from),
                    vcpu: vcpu.index,
                    signal: Signal::Abort,
                    cpu: Some(cpu.clone()),
                };
                lock(&self.panic).get_or_insert(crash);
            }
            Some(Stop::Restart) => _ = lock(&self.panic).take().map(|crash| vcpu.end_with(crash)),
            Some(Stop::Rename | Stop::Debug | Stop::ShowCode) | None => {}
        }
        Ok(None)
    }

    fn may_debug(&self) -> Option<bool> {
        Some(self.may_debug.load(Relaxed))
    }

    fn probes_user_mode(&self) -> bool {
        self.has_user_sites.load(Relaxed)
    }
}
