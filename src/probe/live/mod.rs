//! Probes while the guest runs: arming them, firing them, and turning their hits into records.

mod arming;
mod calls;
mod capture;
mod firing;
mod hook;
mod markers;
mod places;
mod subscriber;
mod tasks;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use self::arming::Arming;
use self::calls::OpenCalls;
pub(crate) use self::capture::Logged;
pub(crate) use self::firing::Firing;
pub(crate) use self::hook::{Hook, LiveModule};
use self::markers::Builtins;
use self::places::Places;
use self::subscriber::Subscribers;
pub use self::subscriber::{Event, Kind, Subscription};
use super::jump::Jumps;
use super::os::{self, Os};
use super::plan::Terrain;
use super::trap::{Patch, Sites, View};
use crate::addr::VirtAddr;
use crate::config::{CpuMode, Guest, Ring};
use crate::image::Protocol;
use crate::recording::Recorder;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::Vm;
use crate::vm::host::{Behaviour, Route};

/// What all vCPUs share.
pub(crate) struct Engine {
    pub vm: Arc<Vm>,
    pub program: Arc<Program>,
    pub os: Box<dyn Os>,
    pub recorder: Arc<Recorder>,
    pub sites: Sites,
    pub terrain: Arc<Terrain>,
    pub jumps: Jumps,
    pub exit_cost: Duration,
    /// KVM runs the guest's ring 0 in its instruction emulator.
    pub host_emulates: bool,
    /// The guest may replace the tables that the VMM supplied, or never had them.
    pub guest_manages_tables: bool,
    /// The guest's code can switch on debug registers.
    pub guest_may_debug: bool,
    /// On every how-manieth tick to take a sample.
    pub sample_every: Option<u32>,
    pub subscribers: Subscribers,
    pub flow: OnceLock<super::flow::Flow>,
    arming: Mutex<Arming>,
    calls: OpenCalls,
    parked: tasks::Parked,
    places: Places,
    builtins: Builtins,
    warned: Mutex<BTreeSet<&'static str>>,
}

/// How this guest is trapped on this host.
pub(crate) struct Method {
    pub patch: Patch,
    pub host: Behaviour,
    manages_tables: bool,
    may_debug: bool,
    idt_loads: Vec<VirtAddr>,
}

impl Method {
    pub fn choose(guest: &Guest, program: &Program, host: Behaviour) -> Self {
        if program.image.protocol == Protocol::Linux {
            let patch = if host.route == Route::DebugExit { Patch::Int3 } else { Patch::Out };
            return Self { patch, host, manages_tables: true, may_debug: true, idt_loads: Vec::new() };
        }
        let in_ring_0 = guest.ring == Ring::Kernel;
        let found = in_ring_0.then(|| program.table_instructions());
        let starts_in_long_mode = matches!(program.image.protocol, Protocol::Elf64 | Protocol::Flat(CpuMode::Long));
        // A separate symbol file often describes code that is unpacked later, and that cannot be searched now.
        let manages_tables =
            found.as_ref().is_some_and(|found| found.manages_tables || !starts_in_long_mode || guest.symbols.is_some());
        let patch = if manages_tables && host.route != Route::DebugExit { Patch::Out } else { Patch::Int3 };
        let may_debug = found.as_ref().is_some_and(|found| found.sets_debug_registers);
        let idt_loads = found.filter(|_| patch == Patch::Out).map(|found| found.lidt_sites.clone()).unwrap_or_default();
        Self { patch, host, manages_tables, may_debug, idt_loads }
    }

    /// The route by which a trap reaches the VMM.
    pub fn route(&self) -> String {
        if self.patch == Patch::Out { "port".into() } else { self.host.route.to_string() }
    }
}

impl Engine {
    pub fn new(
        vm: Arc<Vm>,
        terrain: Arc<Terrain>,
        recorder: Recorder,
        method: Method,
        sample_every: Option<u32>,
    ) -> Self {
        let program = terrain.program.clone();
        Self {
            terrain,
            jumps: Jumps::default(),
            sites: Sites::new(method.patch, &vm.ram),
            exit_cost: method.host.exit_cost,
            host_emulates: method.host.route == Route::EmulationFailure,
            guest_manages_tables: method.manages_tables,
            guest_may_debug: method.may_debug,
            sample_every,
            subscribers: Subscribers::default(),
            flow: OnceLock::new(),
            arming: Arming::new(method.idt_loads, method.host.has_hardware_breakpoints).into(),
            calls: OpenCalls::new(),
            parked: Default::default(),
            os: os::recognise(&program, vm.layout.vcpus),
            places: Places::default(),
            builtins: Builtins::default(),
            warned: Mutex::default(),
            recorder: recorder.into(),
            vm,
            program,
        }
    }

    pub fn view(&self) -> View<'_> {
        View { ram: &self.vm.ram, sites: &self.sites }
    }

    /// Puts `warning` in the recording, the first time that it is due.
    pub fn warn_once(&self, warning: &'static str, addr: VirtAddr) {
        if lock(&self.warned).insert(warning) {
            self.recorder
                .note(format!("{warning} (first at {})", self.program.label(addr).unwrap_or_else(|| addr.to_string())));
        }
    }

    /// Gets all that jump probes have logged so far to the recorder. Each vCPU reads its log before it waits out a hold.
    pub fn collect_logs(&self) {
        if self.jumps.are_in_use() {
            drop(self.vm.crew.hold());
        }
    }

    /// Marks the calls that are still open, now that the guest has ended.
    pub fn abandon_calls(&self) {
        self.calls.abandon(&self.recorder, |_| true);
    }
}
