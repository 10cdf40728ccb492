//! Probes while the guest runs: arming them, firing them, and turning their hits into records.

mod arming;
mod builtin;
mod calls;
mod capture;
mod context;
mod firing;

mod method;
mod places;
mod subscriber;
mod tasks;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use self::arming::Arming;
use self::builtin::Builtins;
use self::calls::OpenCalls;
pub(crate) use self::capture::Logged;
pub(crate) use self::firing::Firing;
use self::places::Places;
use self::subscriber::Subscribers;
use super::jump::Jumps;
use super::os::{self, Os};
use super::plan::Terrain;
use super::sites::{Sites, View};
use crate::addr::VirtAddr;
use crate::recording::Recorder;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::Vm;
use crate::vm::host::Route;

pub(crate) use self::method::Method;
pub use self::subscriber::{Event, Kind, Subscription};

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
    has_hardware_breakpoints: bool,
    arming: Mutex<Arming>,
    calls: OpenCalls,
    parked: tasks::Parked,
    places: Places,
    builtins: Builtins,
    warned: Mutex<BTreeSet<&'static str>>,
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
            has_hardware_breakpoints: method.host.has_hardware_breakpoints,
            arming: Arming::new(&method).into(),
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

    /// Marks the calls that are still open as never returned: the guest has ended, or their returns may be lost.
    pub fn abandon_calls(&self) {
        self.calls.abandon(&self.recorder, |_| true);
    }
}
