//! Markers: the guest's, which it writes to a port, and a program's.

use iced_x86::Register;

use crate::addr::VirtAddr;
use crate::config::Hit;
use crate::probe::live::capture::Moment;
use crate::probe::live::subscriber::{Event, Kind};
use crate::probe::live::{Engine, Firing};
use crate::recording::{Argument, ImageInfo, Phase, Row};
use crate::value::Value;
use crate::vm::Vcpu;
use crate::x86::Cpu;

/// By their numbers in eax, from 1.
pub(in crate::probe::live) const OPERATIONS: [&str; 7] =
    ["text", "push", "pop", "correlate", "uncorrelate", "code", "forget"];

const MAX_NAME: usize = 256;
const MAX_TEXT: usize = 4096;

impl Engine {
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
}

fn arguments<'a>(values: &'a [(&'a str, Value)]) -> Vec<Argument<'a>> {
    values.iter().map(|(name, value)| Argument { name, type_name: value.type_name(), value }).collect()
}

impl Firing<'_> {
    pub fn receive_marker(&mut self, operation: u32, cpu: &Cpu) {
        self.received_marker = Some((operation, cpu.clone()));
    }

    /// Records the marker that was last received, if any.
    pub fn emit_marker(&mut self, vcpu: &Vcpu<'_>) {
        let Some((number, cpu)) = self.received_marker.take() else { return };
        let (engine, addr) = (self.engine, cpu.pc().back(1));
        let Some(&operation) = OPERATIONS.get((number as usize).wrapping_sub(1)) else {
            return engine.warn_once("the guest wrote an unknown operation to the marker port", addr);
        };
        let now = Moment::of(engine, vcpu, &cpu);
        let hit = Hit { stopped: &now, vcpu: self.index, addr, added: Vec::new() };
        let [pointer, number, size] =
            [Register::RSI, Register::RDI, Register::RCX].map(|register| cpu.get(register) & cpu.bitness().mask());
        let text = |limit| {
            let read = |limit| crate::expr::read_string(|addr, bytes| hit.read(VirtAddr(addr), bytes), pointer, limit);
            let text = read(limit);
            if text.as_ref().is_ok_and(|text| text.len() >= limit && read(limit + 1).is_ok_and(|more| more != *text)) {
                engine.warn_once("markers' names are cut at 256 bytes, and their texts at 4,096", addr);
            }
            text.map_or_else(Value::Fault, Value::Text)
        };
        let warn_of_loss =
            || engine.warn_once("markers were nested more than 1,024 deep, and the outermost are forgotten", addr);
        let mut values = vec![("op", operation.into())];
        match operation {
            "text" => values.push(("text", text(MAX_TEXT))),
            "push" => {
                values.push(("text", text(MAX_NAME)));
                self.context.ranges.push(values[1].1.to_string()).inspect(|_| warn_of_loss());
            }
            "pop" => values.extend(self.context.ranges.pop().map(|name| ("text", name.into()))),
            "correlate" => {
                values.push(("id", number.into()));
                self.context.correlations.push(number).inspect(|_| warn_of_loss());
            }
            "uncorrelate" => values.extend(self.context.correlations.pop().map(|id| ("id", id.into()))),
            "code" => {
                values.extend([("text", text(MAX_NAME)), ("addr", number.into()), ("size", size.into())]);
                self.name_code(
                    ImageInfo { name: values[1].1.to_string(), build_id: None, base: VirtAddr(number), size },
                    addr,
                );
            }
            _ => {
                values.push(("addr", number.into()));
                engine.places.forget(VirtAddr(number)).inspect(|code| engine.announce_unload(code));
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
                .warn_once("generated code has come and gone 65,536 times, and later names are ignored", marker);
        }
        engine.announce_load(&code);
        engine.recorder.add_symbols(vec![(code.name.clone(), code.base, code.size)]);
        engine.recorder.add_image(code);
    }
}
