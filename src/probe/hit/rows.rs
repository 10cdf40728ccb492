//! Making one record: its captures, its stack, and what callbacks add.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::chain::Nesting;
use super::context::HitContext;
use super::stamp::Stamp;
use crate::addr::VirtAddr;
use crate::config::{Hit, When};
use crate::probe::hook::Hook;
use crate::probe::notify::{Event, Kind, SubscriberList, UserData, Warnings};
use crate::probe::places::Places;
use crate::probe::plan::{Capture, Captures};
use crate::recording::{Argument, Detail, Phase, PlaceId, Recorder, Row, Since, SiteId};
use crate::symbols::Program;
use crate::value::{FaultKind, Value};
use crate::x86::Cpu;

/// What all the values of one record may take together, in bytes.
const MAX_RECORD: usize = 512 << 10;
const MAX_ADDED_VALUES: usize = 64;
const MAX_ERROR: usize = 4096;
const MAX_CACHED_PLACES: usize = 1 << 16;
const INEXACT: &str = "this is the address after the instruction, whose start is not known";

/// One record about to be made.
pub(super) struct RecordRequest<'a> {
    pub hook: &'a Hook,
    pub site: SiteId,
    pub phase: Phase,
    pub captures: &'a Captures,
    /// Shared by a `before` and its `after`.
    pub id: Option<u64>,
    /// The call's place among the others, and its caller.
    pub call: Option<(Nesting, VirtAddr)>,
    pub since: Option<Since>,
    /// Set for a hook that has no site.
    pub origin: Option<Origin<'a>>,
}

/// What has caused an event or an access to watched memory.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    /// The registers at its instruction, which give the record's address and its stack.
    pub cpu: &'a Cpu,
    /// False if they are those after an instruction that could not be told from others.
    pub is_exact: bool,
    /// What to show in place of the instruction's symbol.
    pub name: Option<&'a str>,
    pub time_ns: Option<u64>,
}

impl<'a> Origin<'a> {
    pub fn at(cpu: &'a Cpu) -> Self {
        Self { cpu, is_exact: true, name: None, time_ns: None }
    }
}

impl<'a> RecordRequest<'a> {
    pub fn new(hook: &'a Hook, site: SiteId, phase: Phase) -> Self {
        Self { hook, site, phase, captures: &hook.point.captures, id: None, call: None, since: None, origin: None }
    }
}

/// Makes the records of one vCPU.
pub(crate) struct RowBuilder<'a> {
    pub recorder: &'a Recorder,
    pub places: &'a Places,
    pub warnings: &'a Warnings,
    pub subscribers: SubscriberList,
    pub stamp: Stamp,
    /// Whether the branch trace is to be on, as each recorded probe has asked since this was last emptied.
    pub flow_switches: Vec<bool>,
    /// The name of a probe with `stop` that has had a record since this was last taken.
    pub stopping_probe: Option<String>,
    /// The user program that the present hit is in, and how far it lies from where it was linked.
    pub(super) user: Option<(Arc<Program>, u64)>,
    /// The last row, kept for its memory.
    spare: Row,
    /// [`Places::changes`] when the cache was begun, and the places found since.
    place_cache: (u64, FxHashMap<(VirtAddr, bool), Option<PlaceId>>),
}

impl<'a> RowBuilder<'a> {
    pub fn new(
        recorder: &'a Recorder,
        places: &'a Places,
        warnings: &'a Warnings,
        subscribers: SubscriberList,
    ) -> Self {
        let (stamp, flow_switches, stopping_probe, user, spare, place_cache) = Default::default();
        Self { recorder, places, warnings, subscribers, stamp, flow_switches, stopping_probe, user, spare, place_cache }
    }

    /// Returns the record's time.
    pub(super) fn record(&mut self, request: RecordRequest<'_>, now: HitContext<'_>, user_data: &mut UserData) -> u64 {
        let (point, spec) = (&request.hook.point, &request.hook.probe.spec);
        let is_past_prologue = point.stop != point.addr && now.cpu.pc() == point.stop;
        let at_entry = is_past_prologue.then(|| Cpu { rip: point.addr.0, ..now.cpu.clone() });
        let now = HitContext { cpu: at_entry.as_ref().unwrap_or(now.cpu), ..now };
        let (mut row, mut room) = (self.begin_row(&request, now.guest.vcpu), MAX_RECORD);
        let mut fit = |value: Value| match room.checked_sub(value.payload_size()) {
            Some(rest) => {
                room = rest;
                value
            }
            None => Value::Fault(FaultKind::TooLong.into()),
        };
        for capture in &request.captures.values {
            let value = fit(capture.compiled.expr.evaluate(&now).unwrap_or_else(Value::Fault));
            let is_empty =
                || matches!(&value, Value::Fault(_)) || matches!(&value, Value::Text(text) if text.is_empty());
            if let Some(field) = capture.field.get().filter(|_| !capture.is_optional || !is_empty()) {
                row.values.push((*field, value));
            }
        }
        if request.phase != Phase::Return || spec.when == When::Blocks {
            let cpu = request.origin.map_or(now.cpu, |origin| origin.cpu);
            self.add_stack(&mut row, HitContext { cpu, ..now }, spec.stack as usize);
        }
        let mut hit = now.as_hit(row.addr);
        if let Some(Err(error)) = spec.callback.as_ref().map(|callback| callback.0(&mut hit)) {
            row.details.push(Detail::Error(error.to_string().chars().take(MAX_ERROR).collect()));
        }
        let mut added_names = Vec::new();
        for (name, value) in std::mem::take(&mut hit.added).into_iter().take(MAX_ADDED_VALUES) {
            row.values.push((self.recorder.field(&name, None), fit(value)));
            added_names.push(name);
        }
        self.flow_switches.extend(spec.flow);
        if spec.stop {
            self.stopping_probe = Some(request.hook.probe.name.clone());
        }
        self.stamp.apply(&mut row);
        let time_ns = match request.origin {
            Some(origin) => self.recorder.record_elsewhere(&mut row, origin.time_ns, request.since),
            None => self.recorder.record_hit(&mut row, now.logged.map(|logged| logged.time_ns), request.since),
        };
        if self.subscribers.want_any(Kind::of(spec)) {
            self.notify(&request, (&row, time_ns), &added_names, &hit, user_data);
        }
        self.spare = row;
        time_ns
    }

    /// A row with no values yet.
    fn begin_row(&mut self, request: &RecordRequest<'_>, vcpu: u32) -> Row {
        let Row { mut values, mut details, .. } = std::mem::take(&mut self.spare);
        values.clear();
        details.clear();
        details.extend(request.id.map(Detail::Id));
        if let Some((Nesting { own, parent, .. }, caller)) = request.call {
            let place = self.place(caller, true);
            details.extend([Detail::Id(own.id), Detail::Depth(own.depth), Detail::Caller(caller, place)]);
            details.extend(parent.map(|parent| Detail::Parent(parent.id)));
        }
        let (mut addr, mut place) = (request.hook.point.addr, request.hook.place);
        if let Some(origin) = request.origin {
            addr = origin.cpu.pc();
            place = origin.name.map(|name| self.places.place_called(name)).or_else(|| self.place(addr, false));
            details.extend((!origin.is_exact).then(|| Detail::Error(INEXACT.into())));
        }
        Row { values, details, ..Row::new(vcpu, request.site, addr, place) }
    }

    fn notify(
        &self,
        request: &RecordRequest<'_>,
        (row, time_ns): (&Row, u64),
        added: &[String],
        hit: &Hit<'_>,
        user_data: &mut UserData,
    ) {
        let (hook, own_values) = (request.hook, &row.values[..row.values.len().saturating_sub(added.len())]);
        let is_present = |capture: &&Capture| own_values.iter().any(|(field, _)| capture.field.get() == Some(field));
        let captured = request.captures.values.iter().filter(is_present);
        let captured = captured.map(|capture| (&capture.name, capture.compiled.type_name.as_deref()));
        let labelled = captured.chain(added.iter().map(|name| (name, None))).zip(&row.values);
        let arguments = labelled.map(|((name, type_name), (_, value))| Argument {
            name,
            type_name: type_name.unwrap_or(value.type_name()),
            value,
        });
        let operation = self.places.operation(hook, request.phase);
        let event = Event {
            phase: Some(request.phase),
            probe: Some(&hook.probe.name),
            id: request.id.or(request.call.map(|(nesting, _)| nesting.own.id)),
            duration_ns: row.duration_ns(),
            net_ns: row.net_ns(),
            depth: row.depth(),
            arguments: &Vec::from_iter(arguments),
            hit: Some(hit),
            ..Event::new(Kind::of(&hook.probe.spec), &operation, time_ns)
        };
        self.subscribers.notify_of_pair(event, user_data);
    }

    pub fn add_stack(&mut self, row: &mut Row, at: HitContext<'_>, depth: usize) {
        if depth == 0 {
            return;
        }
        let memory = &at.guest.memory;
        let stack = match (&self.user, at.logged) {
            (_, Some(logged)) => {
                let word_at = |addr| logged.stack_word(addr, at.cpu.bitness().word());
                self.places.program_at(at.cpu.pc()).unwind_by(0, at.cpu, &word_at, depth)
            }
            (Some((program, slide)), _) => program.unwind_moved(*slide, at.cpu, memory, depth),
            (None, _) => self.places.unwind(at.cpu, memory, depth),
        };
        let frames = Vec::from_iter(stack.frames.iter().map(|it| (it.addr, self.place(it.addr, it.is_return_address))));
        let Some(id) = self.recorder.stack(&frames) else {
            return self.warnings.once("there are too many different stacks, and later ones are left out", row.addr);
        };
        row.details.push(Detail::Stack(id));
        row.details.extend(stack.is_cut.then_some(Detail::StackCut));
    }

    /// What [`Self::place`] would give, if that needs no search.
    #[inline]
    pub(super) fn known_place(&self, addr: VirtAddr, is_return_address: bool) -> Option<Option<PlaceId>> {
        let (cached_at, cache) = &self.place_cache;
        cache
            .get(&(addr, is_return_address))
            .copied()
            .filter(|_| *cached_at == self.places.changes() && self.user.is_none())
    }

    pub fn place(&mut self, addr: VirtAddr, is_return_address: bool) -> Option<PlaceId> {
        if let Some((program, slide)) = &self.user {
            return self.places.place_in(program, addr.back(*slide), is_return_address);
        }
        let (changes, (cached_at, cache)) = (self.places.changes(), &mut self.place_cache);
        if std::mem::replace(cached_at, changes) != changes || cache.len() > MAX_CACHED_PLACES {
            cache.clear();
        }
        *cache.entry((addr, is_return_address)).or_insert_with(|| self.places.place(addr, is_return_address))
    }
}
