//! Markers: the guest's, which it writes to a port, and a program's.

use iced_x86::Register;

use super::kind::{EventKind, PseudoProbe, PseudoProbes};
use crate::addr::VirtAddr;
use crate::config::Hit;
use crate::probe::hit::{HitContext, RowBuilder};
use crate::probe::notify::{self, Images, Kind, SubscriberList};
use crate::recording::{Argument, FieldId, ImageInfo, Phase, Recorder};
use crate::value::Value;
use crate::vm::Event;

const PROBE: PseudoProbe = PseudoProbe { name: "marker", mechanism: "port", phase: Phase::Marker };
/// By their numbers in eax, from 1.
const OPERATIONS: &[&str] = &["text", "push", "pop", "correlate", "uncorrelate", "code", "forget"];
const MAX_NAME: usize = 256;
const MAX_TEXT: usize = 4096;

type Values = Vec<(&'static str, Value)>;

pub(super) struct Markers {
    pub images: Images,
}

impl EventKind for Markers {
    fn operations(&self) -> (Kind, &'static [&'static str]) {
        (Kind::Marker, OPERATIONS)
    }

    fn wants(&self, event: &Event) -> bool {
        matches!(event, Event::Marker(_))
    }

    fn record(&self, event: &Event, now: HitContext<'_>, rows: &mut RowBuilder<'_>, probes: &PseudoProbes) {
        let (&Event::Marker(number), addr) = (event, now.cpu.pc().back(1)) else { return };
        let Some(&operation) = OPERATIONS.get((number as usize).wrapping_sub(1)) else {
            return rows.warnings.once("the guest wrote an unknown operation to the marker port", addr);
        };
        let (values, mut row) = (self.carry_out(operation, now, addr, rows), probes.hit(&PROBE, now.guest.vcpu, addr));
        (row.values, row.place) = (fields(&values, rows.recorder), rows.place(addr, false));
        rows.stamp.apply(&mut row);
        let time_ns = rows.recorder.record(row);
        notify(&rows.subscribers, operation, time_ns, &values, Some(&now.as_hit(addr)));
    }
}

impl Markers {
    /// Does what the marker at `addr` asks for, and gives the values of its record.
    fn carry_out(&self, operation: &str, now: HitContext<'_>, addr: VirtAddr, rows: &mut RowBuilder<'_>) -> Values {
        let (hit, warnings, stamp) = (now.as_hit(addr), rows.warnings, &mut rows.stamp);
        let [pointer, number, size] = [Register::RSI, Register::RDI, Register::RCX]
            .map(|register| now.cpu.get(register) & now.cpu.bitness().mask());
        let text = |limit| {
            let read = |limit| crate::expr::read_string(|addr, bytes| hit.read(VirtAddr(addr), bytes), pointer, limit);
            let text = read(limit);
            if text.as_ref().is_ok_and(|text| text.len() >= limit && read(limit + 1).is_ok_and(|more| more != *text)) {
                warnings.once("markers' names are cut at 256 bytes, and their texts at 4,096", addr);
            }
            text.map_or_else(Value::Fault, Value::Text)
        };
        let warn_of_loss =
            || warnings.once("markers were nested more than 1,024 deep, and the outermost are forgotten", addr);
        let mut values = vec![("op", operation.into())];
        match operation {
            "text" => values.push(("text", text(MAX_TEXT))),
            "push" => {
                values.push(("text", text(MAX_NAME)));
                stamp.ranges.push(values[1].1.to_string()).inspect(|_| warn_of_loss());
            }
            "pop" => values.extend(stamp.ranges.pop().map(|name| ("text", name.into()))),
            "correlate" => {
                values.push(("id", number.into()));
                stamp.correlations.push(number).inspect(|_| warn_of_loss());
            }
            "uncorrelate" => values.extend(stamp.correlations.pop().map(|id| ("id", id.into()))),
            "code" => {
                values.extend([("text", text(MAX_NAME)), ("addr", number.into()), ("size", size.into())]);
                let code = ImageInfo { name: values[1].1.to_string(), build_id: None, base: VirtAddr(number), size };
                if rows.places.name_generated(code.clone()) {
                    self.images.loaded(hit.vcpu, &code);
                    rows.recorder.add_symbols(vec![(code.name.clone(), code.base, code.size)]);
                    rows.recorder.add_image(code);
                } else {
                    warnings.once("generated code has come and gone 65,536 times, and later names are ignored", addr);
                }
            }
            _ => {
                values.push(("addr", number.into()));
                rows.places.forget_generated(VirtAddr(number)).inspect(|code| self.images.unloaded(hit.vcpu, code));
            }
        }
        values
    }
}

/// Records a marker from the host's side.
pub(crate) fn add(text: &str, probes: &PseudoProbes, recorder: &Recorder, subscribers: &SubscriberList) {
    let values = vec![("op", "text".into()), ("text", String::from_iter(text.chars().take(MAX_TEXT)).into())];
    let mut row = probes.hit(&PROBE, 0, VirtAddr(0));
    row.values = fields(&values, recorder);
    let time_ns = recorder.record_from_host(row);
    notify(subscribers, "text", time_ns, &values, None);
}

fn fields(values: &Values, recorder: &Recorder) -> Vec<(FieldId, Value)> {
    values.iter().map(|(name, value)| (recorder.field(name, None), value.clone())).collect()
}

fn notify(subscribers: &SubscriberList, operation: &str, time_ns: u64, values: &Values, hit: Option<&Hit<'_>>) {
    let arguments =
        Vec::from_iter(values.iter().map(|(name, value)| Argument { name, type_name: value.type_name(), value }));
    subscribers.notify(notify::Event {
        arguments: &arguments,
        hit,
        ..notify::Event::new(Kind::Marker, operation, time_ns)
    });
}
