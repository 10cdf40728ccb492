//! Jump probes: a site leads to generated code that logs the hit and goes back, with no exit.
//!
//! Every site starts as a trap, with further traps on the rest of its span. The first of them to fire builds a *stub*
//! from the bytes that are there by then, and puts a jump to it in place. The stub logs the registers and variables that
//! the probes need. At its next exit the vCPU's own thread reads the log and fires the same code as a trap does, so the
//! records are the same. Whatever a stub cannot do, such as log to a full log, it hands to a trap.

mod assembler;
mod condition;
mod entries;
mod frame;
mod log;
mod promote;
mod shortcut;
mod stub;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

pub(crate) use self::log::{Event, Half, Log};
use self::stub::Stub;
use super::plan::Ground;
use crate::addr::VirtAddr;
use crate::recording::{SiteId, Unrecorded};
use crate::sync::lock;
use crate::x86::Cpu;

/// The stubs of a run. None is ever freed, since the guest may sit interrupted in any of them.
#[derive(Default)]
pub(crate) struct Jumps {
    /// Set under a hold, before the first jump is in place.
    annex: OnceLock<Annex>,
    built: Mutex<Built>,
    /// Set before the vCPUs join, and read under a hold.
    has_started: AtomicBool,
}

/// The stubs' memory as the guest sees it.
struct Annex {
    ground: Ground,
    code: Range<VirtAddr>,
    /// For Linux the first vCPU's log, else each vCPU's own.
    log: VirtAddr,
    log_size: u64,
    /// The registers that no stub logs.
    template: Cpu,
}

#[derive(Default)]
struct Built {
    /// By address.
    stubs: Vec<Arc<Stub>>,
    /// For use again when a module is enabled once more.
    by_span: FxHashMap<VirtAddr, Vec<Arc<Stub>>>,
    /// What the numbers in a log stand for.
    events: Vec<Arc<Event>>,
    counters: Vec<(SiteId, Unrecorded)>,
}

impl Jumps {
    pub fn start(&self) {
        self.has_started.store(true, Relaxed);
    }

    pub fn has_started(&self) -> bool {
        self.has_started.load(Relaxed)
    }

    pub fn are_in_use(&self) -> bool {
        self.annex.get().is_some()
    }

    /// `cpu` as it would be without jumps. `None` in the midst of a stub that has moved rsp.
    pub fn without_stubs(&self, cpu: &Cpu) -> Option<Cpu> {
        let Some(annex) = self.annex.get().filter(|annex| annex.code.contains(&cpu.pc())) else {
            return Some(cpu.clone());
        };
        let stubs = &lock(&self.built).stubs;
        let stub = stubs.get(stubs.partition_point(|stub| stub.code.end <= cpu.pc()))?;
        let station = stub.stations.iter().rfind(|station| station.entry <= cpu.pc())?;
        let is_exact = annex.ground == Ground::Quiet || [station.entry, station.copy].contains(&cpu.pc());
        is_exact.then(|| Cpu { rip: station.original.0, ..cpu.clone() })
    }
}
