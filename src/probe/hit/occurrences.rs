//! Hits of the hooks that have no site: events, and accesses to watched memory.

use std::sync::Arc;

use super::context::HitContext;
use super::handler::HitHandler;
use super::overhead::GuestTime;
use super::rows::{Origin, RecordRequest};
use crate::probe::hook::Hook;
use crate::probe::notify::UserData;
use crate::probe::plan::Role;
use crate::recording::{Phase, Unrecorded};

/// The record of a system call that has yet to return.
pub(crate) struct Begun {
    pub id: u64,
    time_ns: u64,
    vcpu: u32,
    guest_time: GuestTime,
    user_data: UserData,
}

impl HitHandler<'_> {
    /// Counts a hit, and records it if it is admitted. Only an `enter` that has got a record has begun something.
    pub fn occur(&mut self, hook: &Arc<Hook>, phase: Phase, origin: Origin<'_>, now: HitContext<'_>) -> Option<Begun> {
        let (module, site) = (&hook.probe.module, if phase == Phase::Read { hook.after } else { hook.before }?);
        let is_admitted = module.is_enabled()
            && !module.is_exhausted()
            && self.admission.may_fire(hook, now)
            && self.admission.admits(hook, site, &hook.point.captures, now);
        if !is_admitted {
            return None;
        }
        let (id, mut user_data) = ((phase == Phase::Enter).then(|| self.next_id()), UserData::default());
        let request = RecordRequest { id, origin: Some(origin), ..RecordRequest::new(hook, site, phase) };
        let time_ns = self.rows.record(request, now, &mut user_data);
        Some(Begun { id: id?, time_ns, vcpu: self.guest.vcpu, guest_time: self.overhead.guest_time(None), user_data })
    }

    /// The return of a system call, which fares as its entry did.
    pub fn conclude(&mut self, hook: &Hook, begun: Option<Begun>, origin: Origin<'_>, now: HitContext<'_>) {
        let (Role::Event(_, Some(captures)), Some(site)) = (&hook.point.role, hook.after) else { return };
        let is_admitted = self.admission.count(hook, site, begun.is_none().then_some(Unrecorded::Filtered));
        match begun {
            Some(Begun { id, time_ns, vcpu, guest_time, mut user_data }) if is_admitted => {
                let since =
                    guest_time.until((vcpu == self.guest.vcpu).then(|| self.overhead.guest_time(None)), time_ns);
                let (id, since, origin) = (Some(id), Some(since), Some(origin));
                let request =
                    RecordRequest { captures, id, since, origin, ..RecordRequest::new(hook, site, Phase::Return) };
                self.rows.record(request, now, &mut user_data);
            }
            Some(Begun { id, .. }) => self.rows.recorder.tracing_stopped(hook.probe.module.id, id),
            None => {}
        }
    }
}
