//! Modules, probes and their points, as the vCPUs share them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::addr::VirtAddr;
use crate::config::{Probe, When};
use crate::probe::plan::{Part, Planner, Point};
use crate::recording::{ModuleId, PlaceId, ProbeId, Recorder, SiteId};

pub(crate) struct LiveModule {
    pub name: String,
    pub id: ModuleId,
    /// Its place in the engine's list.
    pub(super) index: usize,
    pub(super) vcpus: u64,
    pub(super) max_hits: Option<u64>,
    /// How many more records `max_hits` allows. Nothing else is ordered by it.
    pub(super) allowance: AtomicU64,
}

impl LiveModule {
    pub(super) fn includes(&self, vcpu: u32) -> bool {
        self.vcpus >> vcpu & 1 == 1
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.max_hits.is_some() && self.allowance.load(Relaxed) == 0
    }

    /// Takes one record from the allowance, which vCPUs may race for.
    pub(super) fn claim_record(&self) -> bool {
        self.max_hits.is_none() || self.allowance.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }
}

pub(crate) struct LiveProbe {
    pub id: ProbeId,
    pub name: String,
    pub module: Arc<LiveModule>,
    pub spec: Probe,
    pub pairs_calls: bool,
    /// The module or program that it lies in.
    pub part: Option<Arc<Part>>,
    pub planner: Mutex<Planner>,
    pub recorder: Arc<Recorder>,
}

impl LiveProbe {
    pub fn user_program(&self) -> Option<&Arc<Part>> {
        self.part.as_ref().filter(|part| part.program.is_user)
    }
}

/// One probe's stop at one instruction.
pub(crate) struct Hook {
    pub probe: Arc<LiveProbe>,
    pub point: Point,
    /// Where the vCPU stops for it: at the point, or past a prologue that changes nothing.
    pub stop: VirtAddr,
    pub place: Option<PlaceId>,
    /// Where hits before the instruction are counted, and where those after it or at its function's return are.
    pub first: Option<SiteId>,
    pub second: Option<SiteId>,
    /// The image does not hold this instruction, so the site counts as armed only once its page has run.
    pub awaits_its_code: bool,
    /// A `once` site or a trigger that has fired. Of several vCPUs, exactly one sees it change.
    pub spent: AtomicBool,
}

impl Hook {
    pub fn mark_armed(&self) {
        self.first.iter().chain(&self.second).for_each(|site| self.probe.recorder.site_armed(*site));
    }

    pub(super) fn when(&self) -> When {
        self.probe.spec.when
    }
}
