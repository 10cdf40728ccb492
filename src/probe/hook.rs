//! Modules, probes and their points, as the vCPUs share them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::plan::{LoadedObject, Planner, Point, Role, Watch, mechanism};
use crate::config::{Mechanism, Probe, Subject, When};
use crate::recording::{ModuleId, PlaceId, ProbeId, ProbeInfo, SiteId};
use crate::sync::lock;

pub(crate) struct LiveModule {
    pub name: String,
    pub id: ModuleId,
    /// How many modules were added before it.
    pub index: usize,
    /// A bit for each vCPU on which its probes record.
    pub vcpus: u64,
    pub max_hits: Option<u64>,
    /// How many more records `max_hits` allows. Nothing else is ordered by it.
    pub records_left: AtomicU64,
    /// Changed under a hold.
    pub is_enabled: AtomicBool,
    /// It is disabled for good, and its name is free. Nothing else is ordered by it.
    pub is_removed: AtomicBool,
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
        self.max_hits.is_some() && self.records_left.load(Relaxed) == 0
    }

    /// Takes one of the records that are left, which vCPUs may race for.
    pub fn claim_record(&self) -> bool {
        self.max_hits.is_none() || self.records_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }
}

pub(crate) struct LiveProbe {
    pub id: ProbeId,
    pub name: String,
    pub module: Arc<LiveModule>,
    pub spec: Probe,
    pub pairs_calls: bool,
    /// The kernel module or program that it lies in.
    pub object: Option<Arc<LoadedObject>>,
    pub planner: Mutex<Planner>,
    /// What the recording says of it, and how many of its hooks are jumps and traps.
    pub description: Mutex<(ProbeInfo, [usize; 2])>,
}

impl LiveProbe {
    /// Changes the counts of jumps and traps. If that changes its mechanism, `describe` gets the new description.
    pub fn recount(&self, change: impl FnOnce(&mut [usize; 2]), describe: impl FnOnce(ProbeId, ProbeInfo)) {
        let (info, counts) = &mut *lock(&self.description);
        change(counts);
        let mechanism = mechanism::name(counts[0], counts[1]);
        if self.spec.mechanism != Mechanism::Hardware
            && self.spec.subject == Subject::Code
            && info.mechanism != mechanism
        {
            info.mechanism = mechanism.into();
            describe(self.id, info.clone());
        }
    }

    pub fn is_in_guest_loaded(&self) -> bool {
        self.object.as_ref().is_some_and(|object| object.is_guest_loaded())
    }

    pub fn user_program(&self) -> Option<&Arc<LoadedObject>> {
        self.object.as_ref().filter(|object| object.program.is_user)
    }
}

/// One probe's stop at one instruction. It equals only itself.
pub(crate) struct Hook {
    pub probe: Arc<LiveProbe>,
    pub point: Point,
    pub place: Option<PlaceId>,
    /// Where hits before the instruction are counted.
    pub before: Option<SiteId>,
    /// Where those after it are. For an entry, those at the return or, under `blocks`, at a loop back to it. For a
    /// watchpoint, these are its reads and those above its writes.
    pub after: Option<SiteId>,
    /// The image does not hold this instruction, so the site counts as armed only once its page has run.
    pub awaits_its_code: bool,
    /// Set when a `once` site fires. Of several vCPUs, exactly one sees it change.
    pub is_spent: AtomicBool,
    /// Its span has had its traps since before its code first ran. This and the next change under a hold.
    pub is_armed_from_start: AtomicBool,
    /// It was planned as a jump, and cannot be one after all.
    pub has_fallen_back: AtomicBool,
}

impl PartialEq for Hook {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Hook {
    pub fn sites(&self) -> impl Iterator<Item = SiteId> {
        self.before.into_iter().chain(self.after)
    }

    /// Whether it has work to do once its instruction has completed.
    pub fn waits_for_completion(&self) -> bool {
        matches!((&self.point.role, self.after), (Role::Exit(..), _) | (Role::Instruction | Role::Copy, Some(_)))
    }

    pub fn is_trigger(&self) -> bool {
        matches!(self.point.role, Role::Trigger)
    }

    pub fn watch(&self) -> Option<&Watch> {
        if let Role::Watch(watch) = &self.point.role { Some(watch) } else { None }
    }

    pub fn when(&self) -> When {
        self.probe.spec.when
    }
}
