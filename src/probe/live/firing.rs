//! What one vCPU does at a hit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::calls::{Call, Chain, Jump, Nesting, Recorded, SlotKey};
use super::capture::{Moment, Room};
use super::markers::Context;
use super::subscriber::{Subscriber, UserData};
use super::{Engine, Hook, LiveModule};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::When;
use crate::error::Result;
use crate::hit::Hit;
use crate::probe::plan::{Captures, Role};
use crate::recording::{Detail, Phase, PlaceId, Row, SiteId, Unrecorded};
use crate::value::Value;
use crate::vm::Vcpu;
use crate::x86::graph::{Departure, Extent};
use crate::x86::{Cpu, paging};

const MAX_ADDED_VALUES: usize = 64;
const MAX_ERROR: usize = 4096;

pub(crate) struct Firing<'e> {
    pub(super) engine: &'e Engine,
    pub(super) index: u32,
    pub(super) subscribers: Vec<Arc<Subscriber>>,
    pub(super) context: Context,
    pub(super) ticks: u32,
    /// The hooks of the present hit that wait for its instruction to complete, and the registers before it.
    pending: Vec<Pending>,
    before: Cpu,
    /// Changes to the sites, which wait until the hit is over.
    spent: Vec<(PhysAddr, Arc<Hook>)>,
    exhausted: Vec<Arc<LiveModule>>,
    discovered: Vec<(Arc<Hook>, Arc<Extent>, VirtAddr)>,
    pairs: u64,
    chain: Chain,
    overhead: Duration,
    places: FxHashMap<(VirtAddr, bool), Option<PlaceId>>,
    places_valid_for: u64,
}

struct Pending {
    hook: Arc<Hook>,
    /// With `both`: the id and user data of the recorded `before`, or `None` if it was not recorded.
    pair: Option<(u64, UserData)>,
}

/// One record about to be made.
struct Shot<'a> {
    hook: &'a Hook,
    site: SiteId,
    phase: Phase,
    captures: &'a Captures,
    details: Vec<Detail>,
    /// The time of the entry that this return belongs to.
    since: Option<u64>,
}

impl<'a> Shot<'a> {
    fn new(hook: &'a Hook, site: SiteId, phase: Phase) -> Self {
        Self { hook, site, phase, captures: &hook.point.captures, details: Vec::new(), since: None }
    }
}

impl<'e> Firing<'e> {
    pub fn new(engine: &'e Engine, index: u32) -> Self {
        Self {
            engine,
            index,
            subscribers: engine.subscribers.list(),
            context: Context::default(),
            ticks: 0,
            pending: Vec::new(),
            before: Cpu::default(),
            spent: Vec::new(),
            exhausted: Vec::new(),
            discovered: Vec::new(),
            pairs: 0,
            chain: Chain::default(),
            overhead: Duration::ZERO,
            places: FxHashMap::default(),
            places_valid_for: 0,
        }
    }

    pub fn add_overhead(&mut self, time: Duration) {
        self.overhead += time;
    }

    /// Unique in the run, without asking the other vCPUs.
    fn next_id(&mut self) -> u64 {
        self.pairs += 1;
        (self.pairs - 1) * u64::from(self.engine.vm.layout.vcpus) + u64::from(self.index) + 1
    }

    /// Execution has reached the instruction of `hooks`.
    pub fn before(&mut self, hooks: &[Arc<Hook>], vcpu: &Vcpu<'_>) {
        let now = Moment { engine: self.engine, vcpu, cpu: &vcpu.cpu, entry: None };
        let mut entered_here = false;
        self.pending.clear();
        for hook in hooks.iter().filter(|hook| !hook.probe.module.is_exhausted()) {
            let mut pair = None;
            match (&hook.point.role, hook.first) {
                (Role::Entry(later), Some(site)) => entered_here |= self.enter(hook, site, later, now, entered_here),
                (_, None) => {}
                (_, Some(_)) if !self.takes_turn(hook, now) => continue,
                (role, Some(site)) if self.admits(hook, site, &hook.point.captures, now) => {
                    let mut shot =
                        Shot::new(hook, site, if matches!(role, Role::Block) { Phase::Block } else { Phase::Before });
                    let (id, mut user_data) = (hook.second.map(|_| self.next_id()), UserData::default());
                    shot.details.extend(id.map(Detail::Id));
                    self.record(shot, now, &mut user_data);
                    pair = id.map(|id| (id, user_data));
                }
                (_, Some(_)) => {}
            }
            match hook.point.role {
                Role::Exit(..) => self.pending.push(Pending { hook: hook.clone(), pair }),
                Role::Instruction if hook.second.is_some() => self.pending.push(Pending { hook: hook.clone(), pair }),
                _ => {}
            }
        }
        if !self.pending.is_empty() {
            self.before.clone_from(&vcpu.cpu);
        }
    }

    /// The instruction has completed, leaving the registers `cpu`.
    pub fn after(&mut self, vcpu: &Vcpu<'_>, cpu: &Cpu) {
        if self.pending.is_empty() {
            return;
        }
        let (mut pending, before) = (std::mem::take(&mut self.pending), self.before.clone());
        let now = Moment { engine: self.engine, vcpu, cpu, entry: None };
        let then = Moment { cpu: &before, ..now };
        for Pending { hook, pair } in pending.drain(..).filter(|pending| !pending.hook.probe.module.is_exhausted()) {
            match (&hook.point.role, hook.second, pair) {
                (Role::Exit(departure, extent), ..) => self.exit(&hook, *departure, extent, then, now),
                (_, Some(site), Some((id, mut user_data))) if self.claims(&hook) => {
                    self.record(
                        Shot { details: vec![Detail::Id(id)], ..Shot::new(&hook, site, Phase::After) },
                        now,
                        &mut user_data,
                    );
                }
                (_, Some(site), None) if hook.when() == When::Both => {
                    let holds = || {
                        hook.point
                            .captures
                            .condition
                            .as_ref()
                            .is_none_or(|condition| condition.holds(&then) == Ok(true))
                    };
                    self.pass_over(&hook, site, hook.probe.spec.count_only && holds());
                }
                (_, Some(site), None)
                    if self.takes_turn(&hook, then) && self.admits(&hook, site, &hook.point.captures, now) =>
                {
                    self.record(Shot::new(&hook, site, Phase::After), now, &mut UserData::default());
                }
                _ => {}
            }
        }
        self.pending = pending;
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

    fn slot(&self, hook: &Hook, cpu: &Cpu, below_top: u64) -> SlotKey {
        let slot = cpu.stack_top() + below_top.wrapping_neg();
        (hook.probe.id, paging::translate(cpu, &self.engine.view(), slot).unwrap_or(PhysAddr(slot.0)))
    }

    /// True if it recorded a new call. `after_another` says that another probe has just done so for the same call.
    fn enter(
        &mut self,
        hook: &Arc<Hook>,
        site: SiteId,
        later: &Captures,
        now: Moment<'_>,
        after_another: bool,
    ) -> bool {
        let (engine, cpu) = (self.engine, now.cpu);
        let key = self.slot(hook, cpu, 0);
        let return_address = paging::read_int(cpu, &engine.view(), cpu.stack_top(), cpu.bitness().word());
        let caller = cpu.code_address(return_address.unwrap_or(0));
        let jump = engine.calls.arrive(&engine.recorder, key, caller);
        if jump == Some(Jump::Loop) {
            if let Some(site) = hook.second.filter(|site| {
                hook.when() == When::Blocks && !hook.probe.spec.once && self.admits(hook, *site, later, now)
            }) {
                self.record(
                    Shot { captures: later, ..Shot::new(hook, site, Phase::Block) },
                    now,
                    &mut UserData::default(),
                );
            }
            return false;
        } else if !self.takes_turn(hook, now) {
            return false;
        }
        let is_admitted = self.admits(hook, site, &hook.point.captures, now);
        let (mut shot, mut user_data) = (Shot::new(hook, site, Phase::Enter), UserData::default());
        if !hook.probe.pairs_calls {
            if is_admitted {
                self.record(shot, now, &mut user_data);
            }
            return false;
        }
        let recorded = is_admitted.then(|| {
            let id = self.next_id();
            let nesting = self.chain.enter(id, cpu.stack_top(), after_another || jump.is_some());
            shot.details = self.call_details(&nesting, caller);
            let time_ns = self.record(shot, now, &mut user_data);
            Recorded { nesting, time_ns, at: Instant::now(), vcpu: self.index, overhead: self.overhead, user_data }
        });
        if !engine.calls.enter(
            &engine.recorder,
            key,
            Call { entry: hook.clone(), caller, registers: cpu.general, recorded },
        ) {
            engine.warn_once(
                "too many calls were open at once, and later ones are marked as never returned",
                hook.point.addr,
            );
        }
        is_admitted
    }

    fn call_details(&mut self, nesting: &Nesting, caller: VirtAddr) -> Vec<Detail> {
        let mut details = vec![
            Detail::Id(nesting.own.id),
            Detail::Depth(nesting.own.depth),
            Detail::Caller(caller, self.place(caller, true)),
        ];
        details.extend(nesting.parent.map(|parent| Detail::Parent(parent.id)));
        details
    }

    /// An instruction that may leave its function has led from `then` to `now`.
    fn exit(
        &mut self,
        hook: &Arc<Hook>,
        departure: Option<Departure>,
        extent: &Arc<Extent>,
        then: Moment<'_>,
        now: Moment<'_>,
    ) {
        let (calls, key) = (&self.engine.calls, self.slot(hook, then.cpu, 0));
        // The code may be running at an alias of the address at which it is probed.
        let target = now.cpu.pc() + (hook.point.addr - then.cpu.pc());
        let is_unknown = departure == Some(Departure::Unknown);
        if departure != Some(Departure::Return) && (extent.contains(target) || hook.when() == When::Call) {
            let goes_on = if target == extent.entry {
                !calls.jump(key, Jump::Loop)
            } else {
                extent.contains(target) || calls.jump(key, Jump::TailCall)
            };
            return self.discovered.extend((goes_on && is_unknown).then(|| (hook.clone(), extent.clone(), target)));
        }
        let mut ended = calls.leave(key);
        if ended.is_empty() && departure == Some(Departure::Return) && self.is_interrupt_return(then.cpu) {
            // The handler was entered with an error code on top of its frame.
            ended = calls.leave(self.slot(hook, then.cpu, then.cpu.bitness().word() as u64));
        }
        if let Some(site) = hook.second {
            let call = ended.pop();
            let registers = call.as_ref().map(|call| call.registers);
            let then = Moment { entry: registers.as_ref(), ..then };
            let is_admitted = self.takes_turn(hook, then) && self.admits(hook, site, &hook.point.captures, then);
            return self.leave(call, is_admitted.then(|| Shot::new(hook, site, Phase::Return)), then);
        }
        for call in ended.into_iter().rev() {
            let (entry, registers) = (call.entry.clone(), call.registers);
            let (Role::Entry(captures), Some(site)) = (&entry.point.role, entry.second) else { continue };
            if call.recorded.is_none() {
                self.engine.recorder.tally(self.index, site, Unrecorded::Filtered);
            }
            let shot = (call.recorded.is_some() && self.claims(&entry))
                .then(|| Shot { captures, ..Shot::new(&entry, site, Phase::Return) });
            self.leave(Some(call), shot, Moment { entry: Some(&registers), ..now });
        }
    }

    fn is_interrupt_return(&self, cpu: &Cpu) -> bool {
        use iced_x86::Mnemonic::{Iret, Iretd, Iretq};
        matches!(crate::x86::fetch(cpu, &self.engine.view()).0.mnemonic(), Iret | Iretd | Iretq)
    }

    /// Closes `call`, if it is known, and records `shot` as its return.
    fn leave(&mut self, call: Option<Call>, mut shot: Option<Shot<'_>>, now: Moment<'_>) {
        let mut user_data = UserData::default();
        if let Some(Call { caller, recorded: Some(recorded), .. }) = call {
            self.chain.leave(&recorded.nesting);
            let Some(shot) = &mut shot else { return self.engine.recorder.never_returned(recorded.nesting.own.id) };
            (shot.details, shot.since) = (self.call_details(&recorded.nesting, caller), Some(recorded.time_ns));
            let overhead =
                (recorded.vcpu == self.index).then(|| (self.overhead - recorded.overhead).min(recorded.at.elapsed()));
            shot.details.extend(overhead.map(|overhead| Detail::Overhead(overhead.as_nanos() as u64)));
            user_data = recorded.user_data;
        }
        if let Some(shot) = shot {
            self.record(shot, now, &mut user_data);
        }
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

    /// Whether this hit gets a record. If not, it is counted.
    fn admits(&mut self, hook: &Hook, site: SiteId, captures: &Captures, now: Moment<'_>) -> bool {
        let holds = || captures.condition.as_ref().map_or(Ok(true), |condition| condition.holds(&now));
        let why_not = match hook.probe.module.includes(self.index).then(holds) {
            Some(Ok(true)) if !hook.probe.spec.count_only => return self.claims(hook),
            Some(Ok(true)) => Unrecorded::Counted,
            Some(Err(_)) => Unrecorded::ConditionFaulted,
            Some(Ok(false)) | None => Unrecorded::Filtered,
        };
        self.engine.recorder.tally(self.index, site, why_not);
        false
    }

    /// Counts the second half of a pair whose first was not recorded.
    fn pass_over(&self, hook: &Hook, site: SiteId, counts: bool) {
        let was_counted = counts && hook.probe.module.includes(self.index);
        self.engine.recorder.tally(
            self.index,
            site,
            if was_counted { Unrecorded::Counted } else { Unrecorded::Filtered },
        );
    }

    /// False if the module has just reached `max_hits` on another vCPU, and so is as good as disabled.
    fn claims(&mut self, hook: &Hook) -> bool {
        let module = &hook.probe.module;
        let is_granted = module.claim_record();
        if is_granted && module.is_exhausted() {
            self.exhausted.push(module.clone());
        }
        is_granted
    }

    /// Returns the record's time.
    fn record(&mut self, shot: Shot<'_>, now: Moment<'_>, user_data: &mut UserData) -> u64 {
        let (engine, hook, spec) = (self.engine, shot.hook, &shot.hook.probe.spec);
        let (mut row, mut room) = (Row::new(self.index, shot.site, hook.point.addr, hook.place), Room::default());
        row.details = shot.details;
        for capture in &shot.captures.values {
            let value = room.admit(capture.compiled.expr.evaluate(&now).unwrap_or_else(Value::Fault));
            row.values.extend(capture.field.get().map(|field| (*field, value)));
        }
        if shot.phase != Phase::Return || spec.when == When::Blocks {
            self.add_stack(&mut row, now.cpu, spec.stack as usize);
        }
        let mut hit = Hit { stopped: &now, vcpu: self.index, addr: hook.point.addr, added: Vec::new() };
        if let Some(Err(error)) = spec.callback.as_ref().map(|callback| callback.0(&mut hit)) {
            row.details.push(Detail::Error(error.to_string().chars().take(MAX_ERROR).collect()));
        }
        let mut names = Vec::new();
        for (name, value) in std::mem::take(&mut hit.added).into_iter().take(MAX_ADDED_VALUES) {
            row.values.push((engine.recorder.field(&name, None), room.admit(value)));
            names.push(name);
        }
        if !self.subscribers.is_empty() {
            let captured = shot
                .captures
                .values
                .iter()
                .map(|capture| (capture.name.as_str(), capture.compiled.type_name.as_deref()));
            self.notify_probe(
                hook,
                shot.phase,
                &row,
                captured.chain(names.iter().map(|name| (name.as_str(), None))),
                &hit,
                user_data,
            );
        }
        self.context.stamp(&mut row);
        engine.recorder.record(row, shot.since)
    }

    pub(super) fn add_stack(&mut self, row: &mut Row, cpu: &Cpu, depth: usize) {
        if depth == 0 {
            return;
        }
        let addrs = self.engine.program.unwind(cpu, &self.engine.view(), depth);
        let frames =
            Vec::from_iter(addrs.into_iter().enumerate().map(|(index, addr)| (addr, self.place(addr, index > 0))));
        match self.engine.recorder.stack(&frames) {
            Some(stack) => row.details.push(Detail::Stack(stack)),
            None => self.engine.warn_once("there are too many different stacks, and later ones are left out", row.addr),
        }
    }

    pub(super) fn place(&mut self, addr: VirtAddr, is_return_address: bool) -> Option<PlaceId> {
        const MAX_CACHED: usize = 1 << 16;
        let changes = self.engine.places.changes();
        if std::mem::replace(&mut self.places_valid_for, changes) != changes || self.places.len() > MAX_CACHED {
            self.places.clear();
        }
        *self.places.entry((addr, is_return_address)).or_insert_with(|| self.engine.place(addr, is_return_address))
    }
}
