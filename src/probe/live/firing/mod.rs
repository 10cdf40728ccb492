//! What one vCPU does at a hit.

mod pairing;
mod record;
mod replay;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::replay::Unfinished;
use super::Engine;
use super::calls::{Call, Chain, Nesting};
use super::capture::Moment;
use super::context::Context;
use super::subscriber::{Subscriber, UserData};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::When;
use crate::error::Result;
use crate::probe::hook::{Hook, LiveModule};
use crate::probe::plan::{Captures, Role};
use crate::recording::{Phase, PlaceId, Row, SiteId, StopCause, Unrecorded};
use crate::symbols::Program;
use crate::vm::Vcpu;
use crate::x86::graph::Extent;
use crate::x86::{Cpu, paging};

pub(crate) struct Firing<'e> {
    pub(super) engine: &'e Engine,
    pub(super) index: u32,
    pub(super) subscribers: Vec<Arc<Subscriber>>,
    pub(super) context: Context,
    /// A marker's operation and the registers just after its `out`.
    pub(super) received_marker: Option<(u32, Cpu)>,
    pub(super) ticks: u32,
    hit: Unfinished,
    logged_hit: Unfinished,
    /// Kept from one record to the next for its memory.
    row: Row,
    /// The user program that the present hit is in, and its slide.
    pub(super) user: Option<(Arc<Program>, u64)>,
    /// Changes to the sites, which wait until the hit is over.
    spent: Vec<(PhysAddr, Arc<Hook>)>,
    exhausted: Vec<Arc<LiveModule>>,
    discovered: Vec<(Arc<Hook>, Arc<Extent>, VirtAddr)>,
    pairs: u64,
    pub(super) chain: Chain,
    /// The slot and the target of the last tail call, which another probe may be on.
    tail_call: Option<(VirtAddr, VirtAddr)>,
    /// The calls that end with the present hit.
    ended: Vec<Call>,
    /// What tracing has cost this vCPU up to its present exit, and when that began.
    overhead: Duration,
    stopped_at: Instant,
    places: FxHashMap<(VirtAddr, bool), Option<PlaceId>>,
    places_valid_for: u64,
}

struct Pending {
    hook: Arc<Hook>,
    /// With `both`: the id and user data of the recorded `before`, or `None` if it was not recorded.
    pair: Option<(u64, UserData)>,
    /// Why it was not.
    why_not: Unrecorded,
}

/// One record about to be made.
struct Shot<'a> {
    hook: &'a Hook,
    site: SiteId,
    phase: Phase,
    captures: &'a Captures,
    /// Shared by the two records of a pair.
    id: Option<u64>,
    /// The call's place among the others, and its caller.
    call: Option<(Nesting, VirtAddr)>,
    overhead_ns: Option<u64>,
    /// The time of the entry that this return belongs to.
    since: Option<u64>,
}

impl<'a> Shot<'a> {
    fn new(hook: &'a Hook, site: SiteId, phase: Phase) -> Self {
        Self { hook, site, phase, captures: &hook.point.captures, id: None, call: None, overhead_ns: None, since: None }
    }
}

/// Of the record for reaching a point.
fn arrival_phase(role: &Role) -> Phase {
    match role {
        Role::Block => Phase::Block,
        Role::Copy => Phase::Enter,
        _ => Phase::Before,
    }
}

impl<'e> Firing<'e> {
    pub fn new(engine: &'e Engine, index: u32) -> Self {
        Self {
            engine,
            index,
            subscribers: engine.subscribers.list(),
            context: Context::default(),
            received_marker: None,
            ticks: 0,
            hit: Unfinished::default(),
            logged_hit: Unfinished::default(),
            row: Row::default(),
            user: None,
            spent: Vec::new(),
            exhausted: Vec::new(),
            discovered: Vec::new(),
            pairs: 0,
            chain: Chain::default(),
            tail_call: None,
            ended: Vec::new(),
            overhead: Duration::ZERO,
            stopped_at: Instant::now(),
            places: FxHashMap::default(),
            places_valid_for: 0,
        }
    }

    /// The vCPU has left the guest.
    pub fn stop(&mut self) {
        self.stopped_at = Instant::now();
    }

    /// The vCPU is about to enter the guest again.
    pub fn resume(&mut self) {
        self.overhead += self.stopped_at.elapsed() + self.engine.exit_cost;
    }

    /// What tracing had cost by `moment`. A trap's lies halfway through its exit.
    fn overhead_at(&self, moment: Moment<'_>) -> Duration {
        let present = || self.stopped_at.elapsed() + self.engine.exit_cost / 2;
        self.overhead + moment.logged.map_or_else(present, |_| Duration::ZERO)
    }

    /// Unique in the run, without asking the other vCPUs.
    fn next_id(&mut self) -> u64 {
        self.pairs += 1;
        (self.pairs - 1) * u64::from(self.engine.vm.layout.vcpus) + u64::from(self.index) + 1
    }

    /// Execution has reached the instruction of `hooks`.
    pub fn before(&mut self, hooks: &[Arc<Hook>], vcpu: &Vcpu<'_>) {
        self.user = hooks
            .iter()
            .find_map(|hook| Some((hook.probe.user_program()?.program.clone(), vcpu.cpu.pc() - hook.point.stop)));
        if !hooks.is_empty() {
            self.observe(&vcpu.cpu);
        }
        let now = Moment::of(self.engine, vcpu, &vcpu.cpu);
        self.fire_before(hooks.iter(), Moment { entry: Some(&vcpu.cpu.general), slide: self.slide(), ..now });
    }

    fn fire_before<'h>(&mut self, hooks: impl Iterator<Item = &'h Arc<Hook>>, now: Moment<'_>) {
        let mut call = None;
        self.hit.pending.clear();
        for hook in hooks.filter(|hook| !hook.probe.module.is_exhausted()) {
            let (mut pair, mut why_not) = (None, Unrecorded::Filtered);
            match (&hook.point.role, hook.first) {
                (Role::Entry(later), Some(site)) => self.enter(hook, site, later, now, &mut call),
                (_, None) => {}
                (_, Some(_)) if !self.takes_turn(hook, now) => continue,
                (role, Some(site)) => match self.turns_away(hook, site, &hook.point.captures, now) {
                    Some(Unrecorded::Counted) => why_not = Unrecorded::Counted,
                    None if self.claims(hook) => {
                        let phase = arrival_phase(role);
                        let (id, mut user_data) = (hook.second.map(|_| self.next_id()), UserData::default());
                        self.record(Shot { id, ..Shot::new(hook, site, phase) }, now, &mut user_data);
                        pair = id.map(|id| (id, user_data));
                    }
                    _ => {}
                },
            }
            if hook.waits_for_completion() {
                self.hit.pending.push(Pending { hook: hook.clone(), pair, why_not });
            }
        }
        if !self.hit.pending.is_empty() || self.user.is_some() {
            self.hit.before.clone_from(now.cpu);
        }
    }

    /// The instruction has completed, leaving the registers `cpu`.
    pub fn after(&mut self, vcpu: &Vcpu<'_>, cpu: &Cpu) {
        if !self.hit.pending.is_empty() {
            self.fire_after(Moment { slide: self.slide(), ..Moment::of(self.engine, vcpu, cpu) });
        }
    }

    fn fire_after(&mut self, now: Moment<'_>) {
        let (mut pending, before) = (std::mem::take(&mut self.hit.pending), self.hit.before.clone());
        let now = Moment { entry: Some(&before.general), ..now };
        let then = Moment { cpu: &before, ..now };
        for Pending { hook, pair, why_not } in pending.drain(..).filter(|it| !it.hook.probe.module.is_exhausted()) {
            match (&hook.point.role, hook.second, pair) {
                (Role::Exit(departure, extent), ..) => self.exit(&hook, *departure, extent, then, now),
                (role, Some(site), _) if hook.point.is_on_edge => {
                    // The code may be running at an alias of the address at which it is probed.
                    let has_arrived = now.cpu.pc() - then.cpu.pc() == hook.point.addr - hook.point.stop;
                    let there = Moment { entry: Some(&now.cpu.general), ..now };
                    if has_arrived
                        && self.takes_turn(&hook, then)
                        && self.admits(&hook, site, &hook.point.captures, there)
                    {
                        self.record(Shot::new(&hook, site, arrival_phase(role)), there, &mut UserData::default());
                    }
                }
                (_, Some(site), Some((id, mut user_data))) if self.claims(&hook) => {
                    let shot = Shot { id: Some(id), ..Shot::new(&hook, site, Phase::After) };
                    self.record(shot, now, &mut user_data);
                }
                (_, Some(site), None) if hook.when() == When::Both => {
                    self.engine.recorder.tally(self.index, site, why_not)
                }
                (_, Some(site), None)
                    if self.takes_turn(&hook, then) && self.admits(&hook, site, &hook.point.captures, now) =>
                {
                    self.record(Shot::new(&hook, site, Phase::After), now, &mut UserData::default());
                }
                _ => {}
            }
        }
        self.hit.pending = pending;
        self.return_ended(now);
    }

    /// Makes the changes to the sites that this hit has called for.
    pub fn finish(&mut self, cpu: &Cpu) -> Result<()> {
        if !self.spent.is_empty() {
            self.engine.retire(self.spent.drain(..))?;
        }
        for (jump, from, target) in self.discovered.drain(..) {
            self.engine.discover(&jump, &from, target, cpu)?;
        }
        self.exhausted.drain(..).try_for_each(|module| self.engine.disable(&module, || module.is_exhausted()))
    }

    fn slide(&self) -> u64 {
        self.user.as_ref().map_or(0, |(_, slide)| *slide)
    }

    /// False if `hook` fires only once, and has.
    fn takes_turn(&mut self, hook: &Arc<Hook>, at: Moment<'_>) -> bool {
        if !hook.probe.spec.once || !hook.probe.module.includes(self.index) {
            return true;
        }
        let is_first = !hook.spent.swap(true, Relaxed);
        self.spent.extend(paging::translate(at.cpu, &self.engine.view(), at.cpu.pc()).map(|phys| (phys, hook.clone())));
        is_first
    }

    /// Whether this hit gets a record.
    fn admits(&mut self, hook: &Hook, site: SiteId, captures: &Captures, now: Moment<'_>) -> bool {
        self.turns_away(hook, site, captures, now).is_none() && self.claims(hook)
    }

    /// Counts a hit that is to have no record, and says why.
    fn turns_away(&self, hook: &Hook, site: SiteId, captures: &Captures, now: Moment<'_>) -> Option<Unrecorded> {
        let holds = || captures.condition.as_ref().map_or(Ok(true), |condition| condition.holds(&now));
        let why_not = match hook.probe.module.includes(self.index).then(holds) {
            Some(Ok(true)) if !hook.probe.spec.count_only => return None,
            Some(Ok(true)) => Unrecorded::Counted,
            Some(Err(_)) => Unrecorded::ConditionFaulted,
            Some(Ok(false)) | None => Unrecorded::Filtered,
        };
        self.engine.recorder.tally(self.index, site, why_not);
        Some(why_not)
    }

    /// False if the module has just reached `max_hits` on another vCPU, and so is as good as disabled.
    fn claims(&mut self, hook: &Hook) -> bool {
        let module = &hook.probe.module;
        let is_granted = module.claim_record();
        if is_granted && module.is_exhausted() {
            self.engine.recorder.module_stopped(module.id, StopCause::MaxHits);
            self.exhausted.push(module.clone());
        }
        is_granted
    }
}
