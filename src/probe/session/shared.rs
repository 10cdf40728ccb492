//! What all vCPUs share, and what other threads can ask of it.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use super::TrapStrategy;
use crate::addr::PhysAddr;
use crate::error::{Result, bail};
use crate::probe::arm::Arming;
use crate::probe::breakpoint::Watchpoint;
use crate::probe::debug::{Breakpoints, DebugMemory, Stops};
use crate::probe::events::{self, EventKind, PseudoProbes, SharedEvents};
use crate::probe::find::Finder;
use crate::probe::flow::{self, BranchTrace};
use crate::probe::hit::{HitCounts, OpenCalls};
use crate::probe::hook::{Hook, LiveModule};
use crate::probe::jump::Stubs;
use crate::probe::notify::{Images, Kind, Warnings};
use crate::probe::os::{AwaitedLinux, BareMetal, Linux, Os, Parts};
use crate::probe::patch::{Patches, View};
use crate::probe::places::Places;
use crate::probe::plan::{JumpAnalysis, ModulePlan};
use crate::probe::watch::{HostNeeds, Watches};
use crate::recording::{Phase, Recorder, Recording};
use crate::symbols::Program;
use crate::vm::Vm;
use crate::x86::{Cpu, Memory, paging};

pub(crate) struct Session {
    pub vm: Arc<Vm>,
    pub program: Arc<Program>,
    pub analysis: Arc<JumpAnalysis>,
    pub recorder: Arc<Recorder>,
    pub images: Images,
    pub arming: Arc<Arming>,
    /// A debugger may start one that the run was not configured with.
    pub flow: OnceLock<BranchTrace>,
    pub stops: Stops,
    pub breakpoints: Breakpoints,
    pub debug_memory: DebugMemory,
    pub(super) strategy: TrapStrategy,
    pub(super) patches: Arc<Patches>,
    pub places: Arc<Places>,
    pub(super) warnings: Arc<Warnings>,
    pub(super) calls: OpenCalls,
    pub(super) hits: Arc<HitCounts>,
    pub(super) stubs: Arc<Stubs>,
    pub(super) os: Box<dyn Os>,
    pub(super) finder: Option<Finder>,
    pub(super) event_kinds: Vec<Box<dyn EventKind>>,
    pub(super) pseudo_probes: PseudoProbes,
    pub(super) events: SharedEvents,
    pub(super) watches: Watches,
}

impl Session {
    /// `sample_every` is the number of ticks from one sample to the next, if any are taken.
    pub fn new(
        vm: Arc<Vm>,
        analysis: Arc<JumpAnalysis>,
        recorder: Arc<Recorder>,
        strategy: TrapStrategy,
        flow: Option<flow::Prepared>,
        sample_every: Option<u32>,
    ) -> Result<Self> {
        let (program, hits) = (analysis.guest.program.clone(), Arc::new(HitCounts::default()));
        let patches =
            Arc::new(Patches::new(vm.ram.clone(), vm.layout.clone(), strategy.trap, strategy.idt_loads.clone()));
        let places = Arc::new(Places::new(program.clone(), recorder.clone()));
        let warnings = Arc::new(Warnings::new(recorder.clone(), places.clone()));
        let images = Images { recorder: recorder.clone(), subscribers: Arc::default() };
        let has_breakpoints = strategy.host.has_hardware_breakpoints;
        let arming = Arc::new(Arming::new(patches.clone(), recorder.clone(), places.clone(), has_breakpoints));
        let stubs = Arc::new(Stubs::new(vm.ram.clone(), vm.layout.clone(), vm.options, recorder.clone(), hits.clone()));
        places.record_symbols(&program);
        let parts = Parts {
            vcpus: vm.layout.vcpus,
            pause: vm.pause.clone(),
            patches: patches.clone(),
            arming: arming.clone(),
            places: places.clone(),
            images: images.clone(),
            warnings: warnings.clone(),
        };
        let os: Box<dyn Os> = match program.linux_kernel() {
            Some(_) if program.is_linux() => Box::new(Linux::attach(program.clone(), parts)?),
            Some(_) => Box::new(AwaitedLinux::new(parts)),
            None => Box::new(BareMetal),
        };
        if program.linux_kernel().is_none() && !program.guest_loaded.is_empty() {
            patches.expect_copies();
        }
        let finder = || Finder::new(vm.pause.clone(), patches.clone(), arming.clone(), places.clone(), images.clone());
        let finder = (!program.guest_loaded.is_empty()).then(finder);
        // The VMM may have loaded a program itself, as a module or within the firmware.
        finder.iter().try_for_each(|finder| finder.search(&vm.write_log().take()?))?;
        let (layout, pause) = (vm.layout.clone(), vm.pause.clone());
        let debug_memory = DebugMemory { patches: patches.clone(), places: places.clone(), layout, pause };
        let session = Self {
            flow: OnceLock::new(),
            stops: Stops::new(vm.pause.clone(), vm.layout.vcpus),
            // A host that emulates the guest takes longer for a stub than for an exit.
            breakpoints: Breakpoints::new(debug_memory.clone(), (!vm.options.is_emulated).then(|| analysis.clone())),
            debug_memory,
            calls: OpenCalls::new(recorder.clone()),
            event_kinds: events::kinds(images.clone(), stubs.clone(), sample_every),
            pseudo_probes: PseudoProbes::new(recorder.clone(), hits.clone()),
            events: SharedEvents::new(vm.clone(), patches.clone(), places.clone(), stubs.clone(), warnings.clone()),
            watches: Watches::new(vm.ram.clone(), recorder.clone()),
            vm,
            program,
            analysis,
            recorder,
            images,
            arming,
            strategy,
            patches,
            places,
            warnings,
            hits,
            stubs,
            os,
            finder,
        };
        flow.map_or(Ok(()), |flow| session.start_flow(flow)).map(|()| session)
    }

    /// Gives the run its branch trace. No vCPU may be running.
    pub fn start_flow(&self, flow: flow::Prepared) -> Result<()> {
        let (program, patches, pause) = (self.program.clone(), self.patches.clone(), self.vm.pause.clone());
        self.patches.remove_jumps(&pause.hold());
        let (recorder, warnings, analysis) = (self.recorder.clone(), self.warnings.clone(), self.analysis.clone());
        let trace = flow.start(flow::Target { program, analysis, patches, pause, recorder, warnings })?;
        self.flow.get_or_init(|| trace);
        Ok(())
    }

    /// Watches memory for a debugger, through the page tables of `cpu`.
    pub fn add_watchpoint(&self, watchpoint: Watchpoint, cpu: &Cpu) -> Result<()> {
        let Watchpoint { addr, size, .. } = watchpoint;
        let pieces = self.debug_memory.pieces(cpu, addr, size.min(self.vm.ram.end().0));
        let pieces = Vec::from_iter(pieces.filter(|(start, _)| !self.vm.ram.is_read_only(*start)));
        if size == 0 || pieces.iter().map(|(_, size)| size).sum::<u64>() != size {
            bail!("{addr} cannot be watched, since it is not in RAM");
        }
        let hold = self.vm.pause.hold();
        self.patches.remove_jumps(&hold);
        self.watches.set_for_debugger(&hold, watchpoint, Some(pieces))?;
        self.host_needs().map_or(Ok(()), |needs| needs.begin(&hold, &self.places, cpu))?;
        self.watches.take_refusal().map_or(Ok(()), |why| bail!("{why}"))
    }

    pub fn remove_watchpoint(&self, watchpoint: Watchpoint) -> Result<()> {
        self.watches.set_for_debugger(&self.vm.pause.hold(), watchpoint, None)
    }

    /// Adds a module, disabled.
    pub fn add_module(&self, plan: ModulePlan) -> Result<Arc<LiveModule>> {
        if plan.probes.iter().any(|probe| probe.planner.program.is_user) {
            self.os.watch_user_space()?;
        }
        let Some(finder) = &self.finder else { return Ok(self.arming.add_module(plan)) };
        let hold = self.vm.pause.hold();
        let module = self.arming.add_module(plan);
        finder.arm(&hold, &module);
        Ok(module)
    }

    /// What this host needs of watched pages, if there are some and it needs anything.
    pub(super) fn host_needs(&self) -> Option<HostNeeds<'_>> {
        let (Self { vm, patches, watches, .. }, is_needed) =
            (self, self.vm.options.is_emulated && self.strategy.has_own_tables());
        (is_needed && watches.is_active()).then_some(HostNeeds { pause: &vm.pause, patches, watches })
    }

    pub(super) fn physical_pc(&self, cpu: &Cpu) -> Option<PhysAddr> {
        paging::translate(cpu, &View(&self.patches), cpu.pc())
    }

    /// Whether the guest is Linux, or has got as far as a Linux kernel that guestflow has the symbols of.
    pub fn runs_linux(&self) -> bool {
        self.debug_memory.runs_linux()
    }

    /// Disables `module` if, with every vCPU held, it still `should` be.
    pub fn disable(&self, module: &LiveModule, should: impl FnOnce() -> bool) -> Result<()> {
        let hold = self.vm.pause.hold();
        if should() { self.arming.disable(&hold, module).map(|()| self.calls.abandon_module(module)) } else { Ok(()) }
    }

    pub fn switch_flow(&self, vcpu: Option<u32>, is_on: bool) -> Result<()> {
        self.branch_trace()?.switch(vcpu, is_on)
    }

    pub fn branch_trace(&self) -> Result<&BranchTrace> {
        let Some(flow) = self.flow.get() else {
            bail!("this run has no branch trace; start it with --flow GLOB or a [flow] table")
        };
        Ok(flow)
    }

    pub fn add_marker(&self, text: &str) {
        events::markers::add(text, &self.pseudo_probes, &self.recorder, &self.images.subscribers.list());
    }

    /// The operations that events of `kind` can have, given the probes so far.
    pub fn operations(&self, kind: Kind) -> Vec<String> {
        let fixed = self.event_kinds.iter().map(|it| it.operations()).chain([(Kind::Image, Images::OPERATIONS)]);
        let fixed =
            fixed.filter(|(own, _)| *own == kind).flat_map(|(_, names)| names.iter().map(|name| name.to_string()));
        let hooks = self
            .arming
            .hooks()
            .into_iter()
            .filter(|it| Kind::of(&it.probe.spec) == kind && it.sites().next().is_some());
        // Only a watchpoint's operation depends on the phase.
        let phases = |hook: &Hook| [hook.before.and(Some(Phase::Write)), hook.after.and(Some(Phase::Read))];
        let probed =
            hooks.flat_map(|hook| phases(&hook).into_iter().flatten().map(move |it| self.places.operation(&hook, it)));
        fixed.chain(BTreeSet::from_iter(probed)).collect()
    }

    /// Gets all that jump probes have logged and counted so far to the recorder.
    pub fn collect_logs(&self) {
        if self.stubs.are_in_use() {
            // Each vCPU reads its log's entries straight after an exit, and so before it can wait for this hold.
            let _hold = self.vm.pause.hold();
            (0..self.vm.layout.vcpus).for_each(|vcpu| self.stubs.tally(vcpu));
        }
    }

    /// The guest has ended: its open calls never returned, and the code that it has named is gone.
    pub fn finish(&self) {
        self.calls.abandon_all();
        self.events.abandon_system_calls(&self.recorder);
        self.finder.iter().for_each(Finder::finish);
        self.places.forget_all_generated().for_each(|code| self.images.unloaded(0, &code));
    }

    /// Logs how many hits the vCPUs have counted for each probe of `recording`, apart from its own accounts.
    pub fn log_hits(&self, recording: &Recording) {
        let hits = || Vec::from_iter(recording.accounts().iter().map(|account| self.hits.of(account.probe)));
        tracing::debug!(target: "guestflow::hits", "hits of each probe: {:?}; runs of stubs: {:?}", hits(), self.stubs.runs);
    }

    /// Guest memory as it would be without probes.
    pub fn memory(&self) -> impl Memory {
        View(&self.patches)
    }

    /// The registers as they would be without jump probes, as far as they can be told.
    pub fn registers(&self, cpu: &Cpu) -> Cpu {
        self.stubs.unwind(cpu).unwrap_or_else(|| cpu.clone())
    }
}
