//! Samples, which a vCPU takes at its ticks.

use std::sync::Arc;

use super::kind::{EventKind, PseudoProbe, PseudoProbes};
use crate::probe::hit::{HitContext, RowBuilder};
use crate::probe::jump::Stubs;
use crate::probe::notify::{self, Kind};
use crate::recording::Phase;
use crate::vm::Event;

const PROBE: PseudoProbe = PseudoProbe { name: "sample", mechanism: "timer", phase: Phase::Sample };
const FRAMES: usize = 64;

pub(super) struct Samples {
    pub stubs: Arc<Stubs>,
    /// The number of ticks from one sample to the next, if any are taken.
    pub every: Option<u32>,
}

impl EventKind for Samples {
    fn operations(&self) -> (Kind, &'static [&'static str]) {
        (Kind::Sample, &["sample"])
    }

    fn wants(&self, event: &Event) -> bool {
        let is_due = |number: u64| self.every.is_some_and(|every| number.is_multiple_of(every.into()));
        matches!(*event, Event::Tick { number, is_idle: false } if is_due(number))
    }

    fn record(&self, _: &Event, now: HitContext<'_>, rows: &mut RowBuilder<'_>, probes: &PseudoProbes) {
        let is_in_guests_code = !now.guest.layout.is_vector_stub(now.cpu, now.cpu.pc());
        let Some(cpu) = &self.stubs.unwind(now.cpu).filter(|_| is_in_guests_code) else { return };
        let (now, mut row) = (HitContext { cpu, ..now }, probes.hit(&PROBE, now.guest.vcpu, cpu.pc()));
        row.place = rows.place(cpu.pc(), false);
        rows.add_stack(&mut row, now, FRAMES);
        rows.stamp.apply(&mut row);
        let time_ns = rows.recorder.record(row);
        let hit = now.as_hit(cpu.pc());
        rows.subscribers
            .notify(notify::Event { hit: Some(&hit), ..notify::Event::new(Kind::Sample, "sample", time_ns) });
    }
}
