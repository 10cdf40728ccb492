//! Samples, which a vCPU takes at its ticks.

use crate::config::Hit;
use crate::probe::live::capture::Moment;
use crate::probe::live::{Event, Firing, Kind};
use crate::recording::{Phase, Row};
use crate::vm::Vcpu;

const SAMPLE_FRAMES: usize = 64;

impl Firing<'_> {
    /// Takes a sample, if one is due.
    pub fn tick(&mut self, vcpu: &Vcpu<'_>) {
        let (engine, cpu) = (self.engine, &vcpu.cpu);
        self.ticks = self.ticks.wrapping_add(1);
        self.user = None;
        if !vcpu.is_dormant() {
            self.observe(cpu);
        }
        let is_due = engine.sample_every.is_some_and(|every| self.ticks.is_multiple_of(every));
        if !is_due || vcpu.is_dormant() || engine.vm.layout.is_vector_stub(cpu, cpu.pc()) {
            return;
        }
        let Some(cpu) = &engine.jumps.without_stubs(cpu) else { return };
        let mut row = Row::new(self.index, engine.builtin(Phase::Sample), cpu.pc(), self.place(cpu.pc(), false));
        self.add_stack(&mut row, cpu, SAMPLE_FRAMES);
        self.context.stamp(&mut row);
        engine.recorder.record(row);
        let now = Moment::of(engine, vcpu, cpu);
        let hit = Hit { stopped: &now, vcpu: self.index, addr: cpu.pc(), added: Vec::new() };
        self.notify(Event { hit: Some(&hit), ..Event::new(Kind::Sample, "sample") });
    }
}
