//! Records that no probe makes: the guest's markers, a program's, and samples.

use std::collections::VecDeque;
use std::sync::OnceLock;

use iced_x86::Register;

use super::capture::Moment;
use super::subscriber::{Event, Kind};
use super::{Engine, Firing};
use crate::addr::VirtAddr;
use crate::hit::Hit;
use crate::probe::os::Running;
use crate::recording::{Argument, Change, Detail, ImageInfo, ModuleId, Phase, ProbeInfo, Row, SiteId};
use crate::value::Value;
use crate::vm::Vcpu;
use crate::x86::Cpu;

/// By their numbers in eax, from 1.
pub(super) const OPERATIONS: [&str; 7] = ["text", "push", "pop", "correlate", "uncorrelate", "code", "forget"];
const MAX_NESTING: usize = 1024;
const MAX_NAME: usize = 256;
const MAX_TEXT: usize = 4096;
const SAMPLE_FRAMES: usize = 64;

/// The pseudo-probes that markers and samples are accounted to. Each appears in the recording when first used.
#[derive(Default)]
pub(super) struct Builtins {
    module: OnceLock<ModuleId>,
    marker: OnceLock<SiteId>,
    sample: OnceLock<SiteId>,
}

/// What one vCPU runs, and what the guest has pushed on it.
#[derive(Default)]
pub(super) struct Context {
    pub running: Running,
    ranges: VecDeque<String>,
    correlations: VecDeque<u64>,
    /// A marker's operation and the registers just after its `out`.
    received: Option<(u32, Cpu)>,
}

impl Context {
    pub fn is_empty(&self) -> bool {
        self.running.task.is_none() && self.ranges.is_empty() && self.correlations.is_empty()
    }

    pub fn stamp(&self, row: &mut Row) {
        row.details.extend(self.running.task.clone().map(Detail::Task));
        row.details.extend(self.ranges.back().cloned().map(Detail::Range));
        row.details.extend(self.correlations.back().copied().map(Detail::Correlation));
    }
}

/// A guest that never pops loses its outermost entries, not its run.
fn push<T>(stack: &mut VecDeque<T>, item: T) {
    if stack.len() == MAX_NESTING {
        stack.pop_front();
    }
    stack.push_back(item);
}

impl Engine {
    fn builtin(&self, phase: Phase) -> SiteId {
        let (site, name) =
            if phase == Phase::Marker { (&self.builtins.marker, "marker") } else { (&self.builtins.sample, "sample") };
        *site.get_or_init(|| {
            let module = *self.builtins.module.get_or_init(|| self.recorder.add_module("guestflow", None));
            let mechanism = if phase == Phase::Marker { "port" } else { "timer" };
            let probe = self.recorder.add_probe(ProbeInfo {
                module,
                name: name.into(),
                when: name.into(),
                mechanism: mechanism.into(),
            });
            let site = self.recorder.add_site(probe, VirtAddr(0), None, phase);
            self.recorder.site_armed(site);
            site
        })
    }

    fn marker_row(&self, vcpu: u32, addr: VirtAddr, values: &[(&str, Value)]) -> Row {
        let mut row = Row::new(vcpu, self.builtin(Phase::Marker), addr, None);
        row.values = values.iter().map(|(name, value)| (self.recorder.field(name, None), value.clone())).collect();
        row
    }

    /// A marker from the host's side.
    pub fn add_marker(&self, text: &str) {
        let values = [("op", "text".into()), ("text", String::from_iter(text.chars().take(MAX_TEXT)).into())];
        self.recorder.record_from_host(self.marker_row(0, VirtAddr(0), &values));
        self.subscribers.notify(Event { arguments: &arguments(&values), ..Event::new(Kind::Marker, "text") });
    }

    /// Tells the timeline and subscribers that `image` has come or gone.
    pub fn announce(&self, operation: &str, image: &ImageInfo) {
        let change = if operation == "load" { Change::Load } else { Change::Unload };
        self.recorder.transition(self.vm.crew.own_vcpu().unwrap_or(0), change(image.clone()));
        self.subscribers.notify(Event { image: Some(image), ..Event::new(Kind::Image, operation) });
    }

    /// Announces the end of all code that the guest has named.
    pub fn unload_generated_code(&self) {
        self.places.forget_all().for_each(|code| self.announce("unload", &code));
    }
}

fn arguments<'a>(values: &'a [(&'a str, Value)]) -> Vec<Argument<'a>> {
    values.iter().map(|(name, value)| Argument { name, type_name: value.type_name(), value }).collect()
}

impl Firing<'_> {
    pub fn receive_marker(&mut self, operation: u32, cpu: &Cpu) {
        self.context.received = Some((operation, cpu.clone()));
    }

    /// Records the marker that was last received, if any.
    pub fn emit_marker(&mut self, vcpu: &Vcpu<'_>) {
        let Some((number, cpu)) = self.context.received.take() else { return };
        let (engine, addr) = (self.engine, cpu.pc().back(1));
        let Some(&operation) = OPERATIONS.get((number as usize).wrapping_sub(1)) else {
            return engine.warn_once("the guest wrote an unknown operation to the marker port", addr);
        };
        let now = Moment::of(engine, vcpu, &cpu);
        let hit = Hit { stopped: &now, vcpu: self.index, addr, added: Vec::new() };
        let [pointer, number, size] =
            [Register::RSI, Register::RDI, Register::RCX].map(|register| cpu.get(register) & cpu.bitness().mask());
        let text = |limit| {
            crate::expr::read_string(|addr, bytes| hit.read(VirtAddr(addr), bytes), pointer, limit)
                .map_or_else(Value::Fault, Value::Text)
        };
        let mut values = vec![("op", operation.into())];
        match operation {
            "text" => values.push(("text", text(MAX_TEXT))),
            "push" => {
                values.push(("text", text(MAX_NAME)));
                push(&mut self.context.ranges, values[1].1.to_string());
            }
            "pop" => values.extend(self.context.ranges.pop_back().map(|name| ("text", name.into()))),
            "correlate" => {
                values.push(("id", number.into()));
                push(&mut self.context.correlations, number);
            }
            "uncorrelate" => values.extend(self.context.correlations.pop_back().map(|id| ("id", id.into()))),
            "code" => {
                values.extend([("text", text(MAX_NAME)), ("addr", number.into()), ("size", size.into())]);
                self.name_code(
                    ImageInfo { name: values[1].1.to_string(), build_id: None, base: VirtAddr(number), size },
                    addr,
                );
            }
            _ => {
                values.push(("addr", number.into()));
                engine.places.forget(VirtAddr(number)).inspect(|code| engine.announce("unload", code));
            }
        }
        self.observe(&cpu);
        let mut row = engine.marker_row(self.index, addr, &values);
        row.place = self.place(addr, false);
        self.context.stamp(&mut row);
        engine.recorder.record(row);
        self.notify(Event { arguments: &arguments(&values), hit: Some(&hit), ..Event::new(Kind::Marker, operation) });
    }

    fn name_code(&self, code: ImageInfo, marker: VirtAddr) {
        let engine = self.engine;
        if !engine.places.name(code.clone()) {
            return engine
                .warn_once("the guest has named too much generated code, and later names are ignored", marker);
        }
        engine.announce("load", &code);
        engine.recorder.add_symbols(vec![(code.name.clone(), code.base, code.size)]);
        engine.recorder.add_image(code);
    }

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
