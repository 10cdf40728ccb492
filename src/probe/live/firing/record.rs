//! Making one record: its captures, its stack, and what callbacks add.

use super::{Firing, Shot};
use crate::addr::VirtAddr;
use crate::config::{Hit, When};
use crate::probe::live::calls::Nesting;
use crate::probe::live::capture::{Moment, Room};
use crate::probe::live::subscriber::UserData;
use crate::recording::{Detail, Phase, PlaceId, Row};
use crate::value::Value;
use crate::x86::Cpu;

const MAX_ADDED_VALUES: usize = 64;
const MAX_ERROR: usize = 4096;

impl Firing<'_> {
    /// Returns the record's time.
    pub(super) fn record(&mut self, shot: Shot<'_>, now: Moment<'_>, user_data: &mut UserData) -> u64 {
        let (engine, hook, spec) = (self.engine, shot.hook, &shot.hook.probe.spec);
        let (mut row, mut room) = (self.begin_row(&shot), Room::default());
        let is_past_prologue = hook.point.stop != hook.point.addr && now.cpu.pc() == hook.point.stop;
        let at_entry = is_past_prologue.then(|| Cpu { rip: hook.point.addr.0, ..now.cpu.clone() });
        let now = Moment { cpu: at_entry.as_ref().unwrap_or(now.cpu), ..now };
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
        if let Some(is_on) = spec.flow {
            engine.switch_flow_from_probe(self.index, is_on);
        }
        self.context.stamp(&mut row);
        let time_ns = engine.recorder.record_hit(&mut row, now.logged.map(|logged| logged.time_ns), shot.since);
        self.row = row;
        time_ns
    }

    /// A row with no values yet, in the memory of the last one.
    fn begin_row(&mut self, shot: &Shot<'_>) -> Row {
        let Row { mut values, mut details, .. } = std::mem::take(&mut self.row);
        values.clear();
        details.clear();
        details.extend(shot.id.map(Detail::Id));
        if let Some((Nesting { own, parent, .. }, caller)) = shot.call {
            let place = self.place(caller, true);
            details.extend([Detail::Id(own.id), Detail::Depth(own.depth), Detail::Caller(caller, place)]);
            details.extend(parent.map(|parent| Detail::Parent(parent.id)));
        }
        details.extend(shot.overhead_ns.map(Detail::Overhead));
        Row { values, details, ..Row::new(self.index, shot.site, shot.hook.point.addr, shot.hook.place) }
    }

    pub(in crate::probe::live) fn add_stack(&mut self, row: &mut Row, cpu: &Cpu, depth: usize) {
        if depth == 0 {
            return;
        }
        let (modules, view) = (self.engine.places.modules(), self.engine.view());
        let stack = match &self.user {
            Some((program, slide)) => program.unwind_moved(*slide, cpu, &view, depth),
            None => self.engine.program.unwind_through(
                &Vec::from_iter(modules.iter().map(|module| &**module)),
                cpu,
                &view,
                depth,
            ),
        };
        let frames = Vec::from_iter(
            stack.frames.iter().map(|frame| (frame.addr, self.place(frame.addr, frame.is_return_address))),
        );
        match self.engine.recorder.stack(&frames) {
            Some(id) => {
                row.details.extend([Detail::Stack(id)].into_iter().chain(stack.is_cut.then_some(Detail::StackCut)))
            }
            None => self.engine.warn_once("there are too many different stacks, and later ones are left out", row.addr),
        }
    }

    pub(in crate::probe::live) fn place(&mut self, addr: VirtAddr, is_return_address: bool) -> Option<PlaceId> {
        const MAX_CACHED: usize = 1 << 16;
        if let Some((program, slide)) = &self.user {
            return self.engine.place_in(program, addr.back(*slide), is_return_address);
        }
        let changes = self.engine.places.changes();
        if std::mem::replace(&mut self.places_valid_for, changes) != changes || self.places.len() > MAX_CACHED {
            self.places.clear();
        }
        *self.places.entry((addr, is_return_address)).or_insert_with(|| self.engine.place(addr, is_return_address))
    }
}
