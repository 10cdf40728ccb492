//! The event probes that are armed, and what they ask of the machine. Two other files add how each kind fires.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};

use iced_x86::Mnemonic;

use super::backlog::Backlog;
use super::gates::Gates;
use super::system_calls::OpenSystemCalls;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::expr::Expr;
use crate::probe::hit::{HitContext, HitHandler, Occurrence, Origin, Preceding};
use crate::probe::hook::Hook;
use crate::probe::jump::Stubs;
use crate::probe::notify::Warnings;
use crate::probe::patch::{Location, Patches, StopReason, View};
use crate::probe::places::Places;
use crate::probe::plan::{Input, Role, Source};
use crate::recording::{Phase, Recorder};
use crate::symbols::Program;
use crate::sync::lock;
use crate::value::Value;
use crate::vm::{Access, FilteredMsrs, Logged, Reason, Vcpu, Vm};
use crate::x86::{Cpu, msr, paging};

/// What the vCPUs' event probes share.
pub(crate) struct SharedEvents {
    pub(super) vm: Arc<Vm>,
    pub(super) patches: Arc<Patches>,
    pub(super) places: Arc<Places>,
    pub(super) stubs: Arc<Stubs>,
    pub(super) warnings: Arc<Warnings>,
    /// The console's unfinished line, and the registers at its last byte.
    pub(super) line: Mutex<(Vec<u8>, Cpu)>,
    pub(super) system_calls: OpenSystemCalls,
    pub(super) system_call_names: OnceLock<Vec<Option<String>>>,
    /// The pages of each vCPU's IDT, whose writes exit.
    gate_pages: Mutex<BTreeMap<u32, Vec<PhysAddr>>>,
}

impl SharedEvents {
    pub fn new(
        vm: Arc<Vm>,
        patches: Arc<Patches>,
        places: Arc<Places>,
        stubs: Arc<Stubs>,
        warnings: Arc<Warnings>,
    ) -> Self {
        let (line, system_calls, system_call_names, gate_pages) = Default::default();
        Self { vm, patches, places, stubs, warnings, line, system_calls, system_call_names, gate_pages }
    }

    pub fn abandon_system_calls(&self, recorder: &Recorder) {
        self.system_calls.abandon(recorder, |_| true);
    }

    /// The image, and the programs that have been found in ring 0.
    pub(super) fn programs(&self) -> impl Iterator<Item = Arc<Program>> {
        [self.places.program.clone()].into_iter().chain(self.places.modules())
    }

    fn protect_gates(&self, vcpu: u32, pages: Vec<PhysAddr>) -> Result<()> {
        let mut all = lock(&self.gate_pages);
        let before = all.insert(vcpu, pages.clone()).unwrap_or_default();
        before.iter().chain(&pages).try_for_each(|page| {
            let is_used = all.values().flatten().any(|it| it == page);
            self.vm.ram.restrict(*page, Reason::Gates, if is_used { Access::Read } else { Access::All })
        })
    }
}

/// One vCPU's.
pub(crate) struct EventProbes<'a> {
    pub(super) shared: &'a SharedEvents,
    index: u32,
    hooks: Vec<(Source, Arc<Hook>)>,
    /// How often the armed hooks and the loaded programs had changed when these were taken.
    followed: (u64, u64),
    pub(super) preceding: Preceding<'a>,
    /// Whether the records of accesses to devices may go through the backlog.
    pub(super) can_wait: bool,
    pub(super) backlog: Backlog,
    pub(super) gates: Gates,
    /// Where `syscall` leads, and the instructions that may return from one.
    pub(super) system_call_entry: Option<VirtAddr>,
    pub(super) system_call_exits: BTreeSet<VirtAddr>,
    /// The guest has written the former's MSR.
    pub(super) has_new_entry: bool,
    /// Its stops at those, at each `lidt`, and at the handlers; and the pages of its IDT.
    fixed_stops: Vec<PhysAddr>,
    stops: BTreeSet<PhysAddr>,
    gate_pages: Vec<PhysAddr>,
    /// The page tables were these when a handler could not be found through them.
    unmapped_in: Option<u64>,
}

impl<'a> EventProbes<'a> {
    pub fn new(shared: &'a SharedEvents, index: u32) -> Self {
        let (hooks, followed, gates, system_call_entry, system_call_exits, has_new_entry) = Default::default();
        let (can_wait, backlog, fixed_stops, stops, gate_pages, unmapped_in) = Default::default();
        let preceding = Preceding::new(View(&shared.patches), &shared.places);
        Self {
            shared,
            index,
            hooks,
            followed,
            preceding,
            can_wait,
            backlog,
            gates,
            system_call_entry,
            system_call_exits,
            has_new_entry,
            fixed_stops,
            stops,
            gate_pages,
            unmapped_in,
        }
    }

    pub(super) fn hooks(&self, source: Source) -> impl Iterator<Item = &Arc<Hook>> {
        self.hooks.iter().filter(move |(own, _)| *own == source).map(|(_, hook)| hook)
    }

    pub(super) fn has(&self, source: Source) -> bool {
        self.hooks(source).next().is_some()
    }

    fn has_vectors(&self) -> bool {
        self.has(Source::Exception) || self.has(Source::Interrupt)
    }

    pub fn hears_of_accesses(&self) -> bool {
        !self.hooks.is_empty()
    }

    /// Gives each hook of `source` a hit with these `values`, whose captures have the registers `cpu`.
    pub(super) fn fire(
        &self,
        source: Source,
        values: &[Value],
        origin: Origin<'_>,
        now: HitContext<'_>,
        hits: &mut HitHandler<'_>,
    ) {
        let now = HitContext { occurrence: Occurrence { values, old_and_new: None }, ..now };
        self.hooks(source).for_each(|hook| _ = hits.occur(hook, Phase::Event, origin, now));
    }

    /// Brings the machine in line with the armed hooks, the IDT and the entry of system calls. True if that took a hold.
    pub fn follow(&mut self, vcpu: &mut Vcpu<'_>, recorder: &Recorder) -> Result<bool> {
        let SharedEvents { vm, patches, places, .. } = self.shared;
        let (memory, changes) = (&View(patches), (patches.changes_anywhere(), places.changes()));
        let mut has_changed = std::mem::replace(&mut self.followed, changes) != changes;
        if has_changed {
            self.take_hooks(vcpu, recorder)?;
        }
        if std::mem::take(&mut self.has_new_entry) || has_changed {
            let entry = self.has(Source::SystemCall).then(|| vcpu.msr(msr::LSTAR)).flatten();
            (self.system_call_entry, has_changed) = (entry.filter(|addr| *addr != 0).map(VirtAddr), true);
        }
        // A host that emulates ring 0 loses an interrupt whose frame it cannot push.
        let stack = (!self.gate_pages.is_empty()).then(|| vcpu.page_needed_writable(memory)).flatten();
        has_changed |= self.has_vectors() && self.gates.update(&vcpu.cpu, memory)
            || self.unmapped_in.is_some_and(|root| root != vcpu.cpu.cr3)
            || stack.is_some_and(|page| self.gate_pages.contains(&page));
        if !has_changed {
            return Ok(false);
        }
        let (stops, mut pages) = (self.wanted_stops(&vcpu.cpu), self.gates.pages(&vcpu.cpu, memory));
        pages.retain(|page| patches.is_guest_ram(*page) && Some(*page) != vcpu.page_needed_writable(memory));
        if (&stops, &pages) == (&self.stops, &self.gate_pages) {
            return Ok(false);
        }
        let (hold, stop) =
            (vm.pause.hold(), |addr: &PhysAddr| (Location::Memory(*addr), StopReason::Crossing(self.index)));
        patches.add(&hold, stops.difference(&self.stops).map(stop))?;
        patches.remove(&hold, self.stops.difference(&stops).map(stop))?;
        (self.stops, self.gate_pages) = (stops, pages.clone());
        self.shared.protect_gates(self.index, pages).map(|()| true)
    }

    fn take_hooks(&mut self, vcpu: &mut Vcpu<'_>, recorder: &Recorder) -> Result<()> {
        let source =
            |hook: Arc<Hook>| if let Role::Event(source, _) = hook.point.role { Some((source, hook)) } else { None };
        self.hooks = self.shared.patches.hooks_anywhere().into_iter().filter_map(source).collect();
        self.shared.system_calls.abandon(recorder, |hook| !self.hooks(Source::SystemCall).any(|it| **it == *hook));
        let [ports, memory, console] = [Source::Port, Source::Mmio, Source::Console].map(|source| self.has(source));
        vcpu.accesses.logged = Logged { ports, memory, console };
        let can_wait =
            !console && self.hooks(Source::Port).chain(self.hooks(Source::Mmio)).all(|it| needs_only_values(it));
        self.can_wait = can_wait;
        if !self.has_vectors() {
            self.gates = Gates::default();
        }
        (self.fixed_stops, self.system_call_exits) = Default::default();
        let wants_returns = self.hooks(Source::SystemCall).any(|hook| hook.after.is_some());
        for program in self.shared.programs().filter(|program| std::ptr::eq(program.kernel(), &**program)) {
            let exits = match program.is_linux() {
                _ if !wants_returns => Vec::new(),
                true => Vec::from_iter(program.system_call_return()),
                false => program.find_instructions(|it| matches!(it.mnemonic(), Mnemonic::Sysretq | Mnemonic::Iretq)),
            };
            let loads = if self.has_vectors() { program.idt_loads() } else { &[] };
            self.fixed_stops.extend(exits.iter().chain(loads).filter_map(|addr| program.physical(*addr)));
            self.system_call_exits.extend(exits);
        }
        self.shared.vm.msr_filter.set(match () {
            () if self.has(Source::Msr) => FilteredMsrs::All,
            () if self.has(Source::SystemCall) => FilteredMsrs::SystemCallEntry,
            () => FilteredMsrs::None,
        })
    }

    fn wanted_stops(&mut self, cpu: &Cpu) -> BTreeSet<PhysAddr> {
        let SharedEvents { vm, patches, places, warnings, .. } = self.shared;
        let mut stops = BTreeSet::from_iter(self.fixed_stops.iter().copied());
        self.unmapped_in = None;
        for addr in self.gates.handlers().chain(self.system_call_entry).filter(|it| !vm.layout.is_vector_stub(cpu, *it))
        {
            // A gate may point anywhere, and a patch belongs only on what is known to start an instruction.
            if places.starts_instruction(addr) {
                let found = paging::translate(cpu, &View(patches), addr).filter(|it| patches.is_guest_ram(*it));
                self.unmapped_in = self.unmapped_in.or(found.is_none().then_some(cpu.cr3));
                stops.extend(found);
            } else if paging::translate(cpu, &View(patches), addr).is_some() {
                warnings.once(
                    "a handler lay outside the code that guestflow has files for, so its events are missing",
                    addr,
                );
            }
        }
        stops.retain(|addr| patches.can_patch(*addr));
        stops
    }
}

/// Whether a hit of `hook` looks at nothing but the event's own values, and changes nothing.
fn needs_only_values(hook: &Hook) -> bool {
    fn is_own(expr: &Expr<Input>) -> bool {
        match expr {
            Expr::Input(input) => matches!(input, Input::Number(_) | Input::Text(_) | Input::Vcpu),
            Expr::Load(..) | Expr::Bytes(..) | Expr::String(_) => false,
            _ => expr.operands().iter().all(is_own),
        }
    }
    let (spec, captures) = (&hook.probe.spec, &hook.point.captures);
    let acts = spec.once || spec.callback.is_some() || spec.flow.is_some() || hook.probe.module.max_hits.is_some();
    !acts
        && spec.stack == 0
        && captures.values.iter().map(|it| &it.compiled.expr).chain(&captures.condition).all(is_own)
}
