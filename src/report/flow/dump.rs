//! A branch trace's packets and sideband records, as they are.

use std::io::Write;

use serde_json::{Value, json};

use super::{Listing, Style};
use crate::error::Result;
use crate::pt::input::Token;
use crate::pt::{SidebandEvent, Space};
use crate::report::filter::Matcher;
use crate::report::render::json::{self, Shown};
use crate::text::printable;
use crate::units;

fn hex(number: u64) -> Value {
    format!("{number:#x}").into()
}

impl Listing<'_> {
    /// The first `limit` packets, one stream after the other.
    pub fn write_packets(&self, limit: usize, out: &mut dyn Write) -> Result<()> {
        let (trace, matcher) = (self.recording.branch_trace()?, Matcher::new(self.recording, &self.filter)?);
        let tokens = trace.streams().filter(|stream| matcher.may_include_vcpu(stream.vcpu())).flat_map(|stream| {
            let mut input = stream.packets();
            std::iter::from_fn(move || input.next().map(|token| (stream.vcpu(), token)))
        });
        for (vcpu, (offset, token)) in tokens.take(limit) {
            let (name, fields) = match token {
                Token::Packet(packet) => packet.describe(),
                Token::Bad => ("(bad packet)", Vec::new()),
                Token::Gap => ("(lost trace)", Vec::new()),
            };
            let fields = fields.into_iter().map(|(key, value)| (key, hex(value))).collect();
            let head = json!({"vcpu": vcpu, "offset": offset, "packet": name});
            self.write_line(&format!("{vcpu:>4}  {offset:08x}  {name:<9}"), head, fields, out)?;
        }
        Ok(())
    }

    /// The first `limit` sideband records.
    pub fn write_sideband(&self, limit: usize, out: &mut dyn Write) -> Result<()> {
        let trace = self.recording.branch_trace()?;
        let log = &trace.spaces.log;
        for record in log.records.iter().take(limit) {
            let (name, fields) = match &record.event {
                SidebandEvent::Map { space, start, size, code, offset } => {
                    let owner = match space {
                        Space::Shared => json!({}),
                        Space::Paging(root) => json!({"cr3": Shown(root)}),
                        Space::Process(pid) => json!({"pid": pid}),
                    };
                    let file = log.sections.get(code).map(|section| &section.name);
                    let place =
                        json!({"start": Shown(start), "size": hex(*size), "offset": hex(*offset), "file": file});
                    ("map", json::joined(owner, place))
                }
                SidebandEvent::Fork { pid, parent } => ("fork", json!({"pid": pid, "parent": parent})),
                SidebandEvent::Exec { pid, name } => ("exec", json!({"pid": pid, "name": name})),
                SidebandEvent::Switch { vcpu, pid, tid } => ("switch", json!({"vcpu": vcpu, "pid": pid, "tid": tid})),
                SidebandEvent::Lost => ("lost", json!({})),
                SidebandEvent::Probed(addr) => ("probed", json!({"addr": Shown(addr)})),
            };
            let head = json!({"time_ns": record.time_ns, "event": name});
            self.write_line(&format!("{:>11}  {name:<6}", units::seconds(record.time_ns, 9)), head, fields, out)?;
        }
        Ok(())
    }

    /// Writes the object `fields` after the text `start`, or in JSON after the keys of `head`.
    fn write_line(&self, start: &str, head: Value, fields: Value, out: &mut dyn Write) -> Result<()> {
        if self.style == Style::Jsonl {
            return json::write_line(out, &json::joined(head, fields));
        }
        let mut line = format!("{start} ");
        for (key, value) in fields.as_object().into_iter().flatten() {
            line += &format!(" {key}={}", value.as_str().map_or_else(|| value.to_string(), Into::into));
        }
        Ok(writeln!(out, "{}", printable(&line).trim_end())?)
    }
}
