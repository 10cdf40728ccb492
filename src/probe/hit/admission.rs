//! Whether an arrival at a hook is a hit, and whether that gets a record.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::context::HitContext;
use crate::addr::{PhysAddr, VirtAddr};
use crate::probe::hook::{Hook, LiveModule};
use crate::probe::plan::Captures;
use crate::recording::{ProbeId, Recorder, SiteId, StopCause, Unrecorded};
use crate::sync::lock;
use crate::x86::graph::Extent;
use crate::x86::paging;

/// A change that a hit calls for, and that needs a hold.
pub(crate) enum FollowUp {
    /// A `once` hook has fired at the instruction at this address.
    Retire(Arc<Hook>, PhysAddr),
    /// The module has reached `max_hits`.
    Disable(Arc<LiveModule>),
    /// An indirect jump, in the function with this extent, has led to this address.
    FollowJump(Arc<Hook>, Arc<Extent>, VirtAddr),
}

/// Each probe's hits, counted where they happen. The recording has its own account, which tests compare with this one.
#[derive(Default)]
pub(crate) struct HitCounts(Mutex<FxHashMap<ProbeId, u64>>);

impl HitCounts {
    pub fn add(&self, probe: ProbeId, hits: u64) {
        *lock(&self.0).entry(probe).or_default() += hits;
    }

    pub fn of(&self, probe: ProbeId) -> u64 {
        lock(&self.0).get(&probe).copied().unwrap_or(0)
    }
}

/// Judges and counts the hits of one vCPU.
pub(crate) struct Admission<'a> {
    vcpu: u32,
    recorder: &'a Recorder,
    /// Its own counts join the shared ones at its end, so that a hit takes no lock.
    hits: FxHashMap<ProbeId, u64>,
    /// The last probe to be hit, and how often in a row. Those are not among `hits` yet.
    streak: (ProbeId, u64),
    all_hits: &'a HitCounts,
    pub follow_ups: Vec<FollowUp>,
}

impl<'a> Admission<'a> {
    pub fn new(vcpu: u32, recorder: &'a Recorder, all_hits: &'a HitCounts) -> Self {
        Self {
            vcpu,
            recorder,
            hits: FxHashMap::default(),
            streak: Default::default(),
            all_hits,
            follow_ups: Vec::new(),
        }
    }

    /// False if `hook` fires only once, and has.
    pub(super) fn may_fire(&mut self, hook: &Arc<Hook>, at: HitContext<'_>) -> bool {
        if !hook.probe.spec.once || !hook.probe.module.includes(self.vcpu) {
            return true;
        }
        let phys = paging::translate(at.cpu, &at.guest.memory, at.cpu.pc());
        let phys = phys.or((!hook.point.role.has_site()).then(PhysAddr::default));
        self.follow_ups.extend(phys.map(|phys| FollowUp::Retire(hook.clone(), phys)));
        !hook.is_spent.swap(true, Relaxed)
    }

    /// Why a hit is to have no record, if it is not.
    pub(super) fn judge(&self, hook: &Hook, captures: &Captures, now: HitContext<'_>) -> Option<Unrecorded> {
        let holds = || captures.condition.as_ref().map_or(Ok(true), |condition| condition.holds(&now));
        match hook.probe.module.includes(self.vcpu).then(holds) {
            Some(Ok(true)) => hook.probe.spec.count_only.then_some(Unrecorded::Counted),
            Some(Ok(false)) | None => Some(Unrecorded::Filtered),
            Some(Err(_)) => Some(Unrecorded::ConditionFaulted),
        }
    }

    /// Counts a hit, and says whether the caller is to record it: if there is no reason `why_not`.
    pub(super) fn count(&mut self, hook: &Hook, site: SiteId, why_not: Option<Unrecorded>) -> bool {
        let module = &hook.probe.module;
        match why_not {
            Some(why) => self.recorder.tally(self.vcpu, site, why),
            // The module has just reached `max_hits` on another vCPU, and so is as good as disabled.
            None if !module.claim_record() => return false,
            None if module.is_exhausted() => {
                self.recorder.module_stopped(module.id, StopCause::MaxHits);
                self.follow_ups.push(FollowUp::Disable(module.clone()));
            }
            None => {}
        }
        self.add_hits(hook.probe.id, 1);
        why_not.is_none()
    }

    /// Only counts them, for hits whose fate is decided.
    #[inline]
    pub(super) fn add_hits(&mut self, probe: ProbeId, hits: u64) {
        if self.streak.0 != probe {
            self.end_streak(probe);
        }
        self.streak.1 += hits;
    }

    fn end_streak(&mut self, next: ProbeId) {
        let (probe, hits) = std::mem::replace(&mut self.streak, (next, 0));
        *self.hits.entry(probe).or_default() += hits;
    }

    /// Judges a hit and counts it.
    pub(super) fn admits(&mut self, hook: &Hook, site: SiteId, captures: &Captures, now: HitContext<'_>) -> bool {
        self.count(hook, site, self.judge(hook, captures, now))
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.end_streak(ProbeId::default());
        self.hits.drain().for_each(|(probe, hits)| self.all_hits.add(probe, hits));
    }
}
