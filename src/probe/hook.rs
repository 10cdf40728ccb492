//! Modules, probes and their points, as the vCPUs share them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::plan::{self, Part, Planner, Point, Role};
use crate::config::{Mechanism, Probe, When};
use crate::recording::{ModuleId, PlaceId, ProbeId, ProbeInfo, Recorder, SiteId};
use crate::sync::lock;

pub(crate) struct LiveModule {
    pub name: String,
    pub id: ModuleId,
    /// Its place in the engine's list.
    pub index: usize,
    pub vcpus: u64,
    pub max_hits: Option<u64>,
    /// How many more records `max_hits` allows. Nothing else is ordered by it.
    pub allowance: AtomicU64,
    /// Changed under a hold.
    pub is_enabled: AtomicBool,
}

impl LiveModule {
    pub fn includes(&self, vcpu: u32) -> bool {
        self.vcpus >> vcpu & 1 == 1
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    /// Whether a probe's condition alone decides what becomes of a hit.
    pub fn takes_every_hit(&self) -> bool {
        self.vcpus == u64::MAX && self.max_hits.is_none()
    }

    pub fn is_exhausted(&self) -> bool {
        self.max_hits.is_some() && self.allowance.load(Relaxed) == 0
    }

    /// Takes one record from the allowance, which vCPUs may race for.
    pub fn claim_record(&self) -> bool {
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
    /// What the recording says of it, and how many of its hooks are jumps and traps.
    pub description: Mutex<(ProbeInfo, [usize; 2])>,
}

impl LiveProbe {
    /// Changes the counts of jumps and traps, and the mechanism in the recording if that follows.
    pub fn recount(&self, change: impl FnOnce(&mut [usize; 2])) {
        let (info, counts) = &mut *lock(&self.description);
        change(counts);
        let mechanism = plan::mechanism(counts[0], counts[1]);
        if self.spec.mechanism != Mechanism::Hardware && info.mechanism != mechanism {
            info.mechanism = mechanism.into();
            self.recorder.describe_probe(self.id, info.clone());
        }
    }

    pub fn user_program(&self) -> Option<&Arc<Part>> {
        self.part.as_ref().filter(|part| part.program.is_user)
    }
}

/// One probe's stop at one instruction.
pub(crate) struct Hook {
    pub probe: Arc<LiveProbe>,
    pub point: Point,
    pub place: Option<PlaceId>,
    /// Where hits before the instruction are counted, and where those after it or at its function's return are.
    pub first: Option<SiteId>,
    pub second: Option<SiteId>,
    /// The image does not hold this instruction, so the site counts as armed only once its page has run.
    pub awaits_its_code: bool,
    /// A `once` site or a trigger that has fired. Of several vCPUs, exactly one sees it change.
    pub spent: AtomicBool,
    /// Its span has had its traps since before the guest started. This and the next change under a hold.
    pub is_early: AtomicBool,
    pub has_fallen_back: AtomicBool,
}

impl Hook {
    pub fn mark_armed(&self) {
        self.first.iter().chain(&self.second).for_each(|site| self.probe.recorder.site_armed(*site));
    }

    /// Whether it has work to do once its instruction has completed.
    pub fn waits_for_completion(&self) -> bool {
        matches!((&self.point.role, self.second), (Role::Exit(..), _) | (Role::Instruction | Role::Copy, Some(_)))
    }

    /// The hook was planned as a jump, and cannot be one after all.
    pub fn fall_back_to_trap(&self) {
        self.is_early.store(false, Relaxed);
        if !self.has_fallen_back.swap(true, Relaxed) {
            self.probe.recount(|[jumps, traps]| (*jumps, *traps) = (*jumps - 1, *traps + 1));
        }
    }

    pub fn when(&self) -> When {
        self.probe.spec.when
    }
}
